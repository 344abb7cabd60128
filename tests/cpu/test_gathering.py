"""Tiles of gathered keys: for selections, and for grids in an order of the schedule's."""

import functools

import pytest
import torch

import attnloom
from attnloom import masks, scores
from attnloom.backends.cpu import kernels
from tests import oracle
from tests.conformance.targets import differentiate
from tests.cpu.support import running
from tests.paged.batches import Batch, check, run
from tests.paged.edges import CPU


@pytest.fixture
def gathers(monkeypatch):
    """Fails unless every kernel that the test runs gathers its keys."""
    keys, kernel = [], kernels.kernel
    monkeypatch.setattr(kernels, "kernel", lambda write, *key: keys.append(key[0]) or kernel(write, *key))
    yield
    assert keys and all(getattr(key, "core", key).gathers for key in keys)


def assert_right(arrays, mask, truly, options=lambda a: {}):
    """`truly` is the mask again, for the oracle."""
    dtype, shape = arrays["q"].dtype, (*arrays["q"].shape[:3], arrays["v"].shape[3])
    cotangents = {"out": torch.randn(shape).to(dtype), "lse": torch.randn(shape[:3])}

    def results(function, precision):
        converted = {
            name: x.to(precision) if name in "qkv" or precision.itemsize > 4 else x for name, x in arrays.items()
        }
        return differentiate(lambda a: function(a.q, a.k, a.v, **options(a)), converted, cotangents)

    got = results(functools.partial(attnloom.attention, mask=mask, return_lse=True, backend="cpu"), dtype)
    truth, plain = (results(functools.partial(oracle.attention, mask=truly), x) for x in (torch.float64, dtype))
    for name in got:
        oracle.assert_as_good_as_plain(name, got[name], truth[name], plain[name], dtype)


def qkv(batch, heads, lengths, dims=(19, 33), dtype=torch.float32):
    shapes = (heads[0], lengths[0], dims[0]), (heads[1], lengths[1], dims[0]), (heads[1], lengths[1], dims[1])
    return {name: torch.randn(batch, *shape).to(dtype) for name, shape in zip("qkv", shapes, strict=True)}


def draw_lists(shape, keys, block):
    """With repeats, and entries on both sides of the keys."""
    lists = torch.randint(-2, keys // block + 3, shape)
    lists[..., 0] = torch.tensor([-(2**62), 2**62, 2**32])[torch.randint(3, shape[:-1])]
    return lists


def listed(lists, heads, block, q_block):
    def mask(b, h, i, j):
        blocks = int(j.max()) // block + 1
        table = torch.zeros(*lists.shape[:3], blocks + 1, dtype=torch.bool)
        table.scatter_(3, lists.where((lists >= 0) & (lists < blocks), blocks), True)
        return table[b, h // (heads // lists.shape[1]), i // q_block, j // block]

    return mask


@pytest.mark.parametrize(
    ("heads", "groups", "block", "q_block", "count"),
    [
        ((32, 2), 2, 1, 1, 200),
        pytest.param((16, 1), 1, 24, 1, 7, marks=pytest.mark.long),
        pytest.param((12, 4), 1, 50, 4, 3, marks=pytest.mark.long),
        ((6, 1), 2, 7, 70, 30),
        pytest.param((96, 2), 2, 1, 1, 9, marks=pytest.mark.long),
    ],
)
def test_selected_keys(gathers, heads, groups, block, q_block, count):
    torch.manual_seed(0)
    q_len, kv_len = (90, 500) if q_block > 1 else (5, 4300 if count > 100 else 900)
    lists = draw_lists((2, groups, -(-q_len // q_block), count), kv_len, block)
    with running(checks_bounds=True, threads=5):
        assert_right(
            qkv(2, heads, (q_len, kv_len)),
            masks.selected(lists, block, q_block),
            listed(lists, heads[0], block, q_block),
        )


@pytest.mark.parametrize("q_block", [1, pytest.param(20, marks=pytest.mark.long)])
def test_selected_keys_within_and_beside_other_masks(gathers, q_block):
    torch.manual_seed(0)
    lists, ids = draw_lists((1, 2, 300 // q_block, 20), 300, 8), torch.arange(300) // 170
    is_listed = listed(lists, 8, 8, q_block)
    mask = (masks.selected(lists, 8, q_block) & masks.causal() | masks.sliding_window(30)) & masks.documents(ids)
    arrays = qkv(1, (8, 2), (300, 300), dtype=torch.bfloat16) | {"table": torch.randn(8, 9), "sinks": torch.randn(8)}

    def options(a):
        return {
            "score": lambda s, b, h, i, j: s + a.table[h, (i - j).clamp(0, 8)],
            "sinks": a.sinks,
            "dropout": 0.2,
            "seed": 3,
        }

    with running(threads=3):
        assert_right(
            arrays,
            mask,
            lambda b, h, i, j: (is_listed(b, h, i, j) | (i - j < 30)) & (j <= i) & (ids[i] == ids[j]),
            options,
        )


@pytest.mark.parametrize("q_lengths", [None, (1, 40, 3)])
def test_selected_keys_in_pages(gathers, q_lengths):
    """Whatever no list names holds NaN."""
    torch.manual_seed(0)
    batch = Batch((900, 70, 300), q_lengths, heads=(16, 1), dims=(40, 32), is_latent=True)
    counts = q_lengths or (1, 1, 1)
    by_token = draw_lists((sum(counts), 1, 150), 900, 1)
    lists = torch.nn.utils.rnn.pad_sequence(by_token.split(counts), batch_first=True).transpose(1, 2)
    clean, poisoned = batch.arrays(), batch.arrays()
    hidden = torch.arange(900)[~torch.isin(torch.arange(900), by_token[0])]
    poisoned["k_pages"][clean["page_table"][0, hidden // 16], hidden % 16] = torch.nan
    first, is_listed = torch.tensor(batch.kv_lengths) - torch.tensor(counts), listed(lists, 16, 1, 1)
    with running(checks_bounds=True, threads=3):
        got = run(CPU, poisoned, mask=masks.selected(by_token) & masks.causal())
    check(got, clean, mask=lambda b, h, i, j: is_listed(b, h, i - first[b], j) & (j <= i))


@pytest.mark.parametrize(("rows", "columns", "reach"), [(37, 45, 3), pytest.param(20, 70, 5, marks=pytest.mark.long)])
def test_a_grid_that_is_no_whole_number_of_boxes(gathers, rows, columns, reach):
    torch.manual_seed(0)

    def mask(b, h, i, j):
        return (abs(i // columns - j // columns) <= reach) & (abs(i % columns - j % columns) <= reach)

    arrays = qkv(1, (2, 1), (rows * columns,) * 2)
    with running(checks_bounds=True, threads=3):
        assert_right(arrays, mask, mask, lambda a: {"score": scores.alibi(torch.tensor([0.01, 0.1]))})


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("selects", [False, True])
def test_a_batch_that_shares_its_keys_gets_one_gradient(selects, threads):
    torch.manual_seed(0)
    arrays, lists = qkv(1, (32, 2), (40, 300)) | {"q": torch.randn(5, 32, 40, 19)}, draw_lists((5, 2, 40, 50), 300, 1)
    outputs, launch = [], kernels.NativeLaunch
    with running(checks_bounds=True, threads=threads), pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "NativeLaunch", lambda *args, **more: outputs.append(args[2]) or launch(*args, **more))
        assert_right(arrays, *((masks.selected(lists), listed(lists, 32, 1, 1)) if selects else (None, None)))
    assert [shape[0] for shape, _ in outputs[-1][1:3]] == [1, 1]
