"""Lists of keys: their meaning on seeded random calls, the form that kernels find in them, and bad lists."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import attnloom
from attnloom import masks, scores
from attnloom.call.parsing import parse
from attnloom.expr.nodes import FALSE, TRUE
from attnloom.frontends.base import frontend_of
from attnloom.schedule.selection import selection
from attnloom.sharding.lists import with_own_lists
from attnloom.sharding.parts import Part, place
from tests import oracle
from tests.conformance.cases import F32, Case
from tests.conformance.jax_targets import JAX_HAS_GPU, JaxTarget
from tests.conformance.targets import HAS_GPU, HAS_HOPPER, TorchTarget
from tests.conformance.test_cases import check, run
from tests.gpu.support import DEVICE, intercept, problem_of


def listed(indices, heads, block, q_block):
    """The definition, for the oracle. It takes indices, not positions."""

    def mask(b, h, i, j):
        lists = indices[b % len(indices), h // (heads // indices.shape[1]), i // q_block]
        return (lists == (j // block)[..., None]).any(-1)

    return mask


def random_case(seed, dtype=F32, dim=8, scale=1, blocks=None):
    rng = np.random.default_rng(seed)
    block, q_block, count = (int(rng.choice(x)) for x in ([1, 1, 3, 16, 64], [1, 1, 5, 16, 64], [1, 4, 9]))
    block, q_block = blocks or (block, q_block)
    heads, kv_heads, groups = 4, int(rng.choice([1, 2, 4])), int(rng.choice([1, 2, 4]))
    lengths = tuple(int(rng.integers(1, 100 * scale)) for _ in range(2))
    shape = int(rng.choice([1, 2])), groups, -(-lengths[0] // q_block), count
    indices = torch.from_numpy(rng.integers(-2, lengths[1] // block + 3, shape))
    indices[..., 0][rng.random(shape[:3]) < 0.1] = 2**32 if seed % 2 else -(2**31)
    join = [lambda x, c, w: x, lambda x, c, w: x & c, lambda x, c, w: (x | w) & c, lambda x, c, w: w | x][seed % 4]

    def captures(case):
        return {"indices": indices if seed % 2 else indices.int(), "table": torch.randn(4, 7), "sinks": torch.randn(4)}

    def options(a, xp):
        mask = join(masks.selected(a.indices, block, q_block), masks.causal(), masks.sliding_window(7))
        return {"mask": mask, "q_offset": 0} | (
            {"score": scores.relative_bias(a.table), "sinks": a.sinks} if seed % 3 else {}
        )

    def reference(a):
        def mask(b, h, i, j):
            return join(listed(a.indices, heads, block, q_block)(b, h, i, j), j <= i, (j <= i) & (i - j < 7))

        def score(s, b, h, i, j):
            return s + a.table[h, (j - i).clamp(-3, 3) + 3]

        return {"mask": mask} | ({"score": score, "sinks": a.sinks} if seed % 3 else {})

    layout, batches = str(rng.choice(["bhsd", "bshd"])), (2, int(rng.choice([1, 2])))
    return Case(
        f"selected-{seed}", options, reference, captures, lengths, (heads, kv_heads), (dim, dim), batches, dtype, layout
    )


@pytest.mark.sampled(0.5)
@pytest.mark.parametrize("seed", range(24))
def test_portable_matches_the_oracle(seed, monkeypatch):
    monkeypatch.setattr("attnloom.backends.portable.gathered._ELEMENTS_AT_ONCE", 2**14)
    check(random_case(seed), run(TorchTarget("portable"), random_case(seed)))


@pytest.mark.parametrize(
    ("backend", "seed"), [("cpu", 4), ("portable", 2), pytest.param("tpu", 6, marks=pytest.mark.long)]
)
def test_jax_matches_the_oracle(backend, seed):
    with (target := JaxTarget(backend)).session():
        check(random_case(seed), run(target, random_case(seed)))


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@pytest.mark.parametrize("backend", ["triton", "hopper"] if HAS_HOPPER else ["triton"])
@pytest.mark.parametrize("seed", range(8))
def test_a_gpu_matches_the_oracle(backend, seed):
    case = random_case(seed, torch.bfloat16, 64, scale=6)
    check(case, run(TorchTarget(backend, "cuda"), case))


@pytest.mark.gpu
@pytest.mark.skipif(not JAX_HAS_GPU, reason="needs JAX on a GPU")
@pytest.mark.parametrize("backend", ["triton", "hopper"] if HAS_HOPPER else ["triton"])
def test_jax_on_a_gpu_matches_the_oracle(backend):
    case = random_case(2, torch.bfloat16, 64, scale=6)
    check(case, run(JaxTarget(backend, "gpu"), case))


@pytest.mark.parametrize("backend", ["triton", "hopper"] if HAS_HOPPER else ["triton"])
@pytest.mark.parametrize("seed", range(4) if HAS_GPU else [3])
def test_lists_of_whole_tiles_match_the_oracle(backend, seed):
    case = (
        random_case(seed, torch.bfloat16, 64, 9, (64, 128)) if HAS_GPU else random_case(seed, scale=2, blocks=(64, 64))
    )
    with (target := TorchTarget(backend, DEVICE)).session():
        check(case, run(target, case))


@pytest.mark.parametrize("q_lengths", [None, [3, 0, 2]])
@pytest.mark.parametrize("window", [0, 3])
def test_a_paged_call_takes_a_list_for_each_token(q_lengths, window, monkeypatch):
    monkeypatch.setattr("attnloom.backends.portable.paged._KEYS_AT_ONCE", 5)
    generator, kv_lengths, counts = torch.Generator().manual_seed(0), [20, 4, 9], q_lengths or [1, 1, 1]
    q, k = torch.randn(sum(counts), 4, 8, generator=generator), torch.randn(3, 20, 1, 8, generator=generator)
    indices = torch.randint(-1, 11, (len(q), 2, 4), generator=generator)
    mask = masks.selected(indices, block=2) | (lambda b, h, i, j: j < window) if window else masks.selected(indices, 2)
    options = {"mask": mask, "q_lengths": q_lengths, "backend": "portable"}
    out = attnloom.paged_attention(q, k, k, None, kv_lengths, **options)
    for request, parts in enumerate(zip(*(x.split(counts) for x in (q, indices, out)), strict=True)):
        keys, mask = (
            k[request, None, : kv_lengths[request]],
            masks.Mask(listed(parts[1].transpose(0, 1)[None], 4, 2, 1)),
        )
        mask |= lambda b, h, i, j: j < window
        torch.testing.assert_close(
            parts[2], oracle.attention(parts[0][None], keys, keys, mask=mask, layout="bshd")[0][0]
        )
    found = selection(intercept(attnloom.paged_attention, q, k, k, None, kv_lengths, **options)[1])
    assert (found.by_token, found.strides, found.rows, found.heads) == (True, (0, 4, 8, 1), len(q), 2)


LISTS = torch.zeros(2, 2, 300, 300, dtype=torch.int32)


def found(mask, **options):
    return selection(problem_of(300, 300, heads=4, device="cpu", mask=mask, **options)[1])


def test_the_form_is_found_however_it_is_written():
    stock = found(masks.selected(LISTS[:, :, ::4], 16, 4))
    assert stock[:-1] == (0, 0, (180_000, 90_000, 1200, 1), 75, 300, 16, 4, 2, False, TRUE, FALSE)
    assert found(masks.selected(LISTS[:1, :1]) & masks.causal()).heads == 4
    assert found(masks.selected(LISTS) | masks.sliding_window(3)).within is TRUE


def test_what_is_not_a_list_of_visible_keys_is_left_alone():
    assert found(~masks.selected(LISTS)) is None
    assert found(masks.causal()) is None


@pytest.mark.parametrize("count", [3, 16])
def test_the_form_is_found_in_a_function_written_by_hand(count):
    lists = LISTS[..., :count].contiguous()
    by_hand = found(lambda b, h, i, j: (lists[b, h // 2, i] == j // 32).any() & (j <= i))
    assert (by_hand.count, by_hand.block, by_hand.q_block, by_hand.heads, by_hand.beside) == (count, 32, 1, 2, FALSE)
    assert found(lambda b, h, i, j: (lists[b, 1, i] == j).any(), kv_offset=1) is None


@pytest.mark.parametrize("seed", range(4))
def test_explain_counts_the_visible_pairs(seed):
    case = random_case(seed)
    a = SimpleNamespace(**case.arrays()[0])
    pairs = attnloom.explain(a.q, a.k, a.v, **case.options(a, torch), layout=case.layout).pairs
    assert pairs.visible == case.reference(a)["mask"](*oracle.grid(2, 4, *case.lengths)).sum() <= pairs.computed


@pytest.mark.long
def test_the_example_learns_which_blocks_to_choose():
    command = [sys.executable, Path(__file__).parents[2] / "examples/sparse_training.py", "--steps", "40"]
    first, *_, last = re.findall(r"(\d+)% +\d+%", subprocess.check_output(command, text=True))
    assert int(first) < 25 and int(last) > 60


@pytest.mark.parametrize("first", [int, np.int32], ids=["numbers", "arrays"])
@pytest.mark.parametrize(("block", "groups"), [(1, 1), (1, 4), (4, 2)])
def test_a_shard_gathers_by_lists_of_its_own(first, block, groups):
    generator = torch.Generator().manual_seed(0)
    q, indices = (
        torch.randn(3, 8, 24, 4, generator=generator),
        torch.randint(-1, 24 // block, (3, groups, 6, 5), generator=generator),
    )
    frontend, keys = frontend_of(q=q), 8 if block == 1 or first is int else 0
    call, inputs = parse(frontend, q, q, q, masks.selected(indices, block, 4), backend="portable")
    firsts = [x if first is int else torch.tensor(x, dtype=torch.int32) for x in (1, 4, 6, keys)]
    call, captures = place(call, inputs.captures, Part(*firsts[:3], firsts[3] if keys else None))
    own = inputs._replace(q=q[1:, 4:, 6:], k=q[1:, 4:, keys:], v=q[1:, 4:, keys:], captures=captures)
    call, own = with_own_lists(frontend, call, own, 4)
    assert selection(frontend.problem(call, own)).heads == min(4, 8 // groups)
    whole = listed(indices, 8, block, 4)
    expected = oracle.attention(*own[:3], mask=lambda b, h, i, j: whole(b + 1, h + 4, i + 6, j + keys))[0]
    torch.testing.assert_close(frontend.attend(call, own)[0], expected)


def test_no_entries_hide_everything():
    q = np.ones((1, 2, 3, 4), np.float32)
    assert not attnloom.attention(q, q, q, mask=masks.selected(np.zeros((1, 1, 3, 0), int)), backend="portable").any()


def call(mask, length=6):
    q = np.zeros((2, 4, length, 8), np.float32)
    return attnloom.attention(q, q, q, mask=mask, backend="portable")


def paged(mask):
    q, k = np.zeros((2, 4, 8), np.float32), np.zeros((2, 5, 1, 8), np.float32)
    return attnloom.paged_attention(q, k, k, None, [5, 5], mask=mask, backend="portable")


def lists(*shape):
    return np.zeros(shape, int)


@pytest.mark.parametrize(
    ("kind", "message", "attempt"),
    [
        (TypeError, "indices must be an array of ints", lambda: masks.selected(np.zeros((1, 1, 6, 2)))),
        (ValueError, r"must have shape \[batch, groups, row, n\]", lambda: masks.selected(lists(6, 2))),
        (ValueError, "block must be finite and above 0", lambda: masks.selected(lists(1, 1, 6, 2), 0)),
        (ValueError, "axis 2 must have size 3", lambda: call(masks.selected(lists(1, 1, 6, 2), q_block=2))),
        (ValueError, "axis 0 must have size 2", lambda: call(masks.selected(lists(3, 1, 6, 2)))),
        (ValueError, "3 groups.*4 query heads", lambda: call(masks.selected(lists(1, 3, 6, 2)))),
        (ValueError, "only paged_attention", lambda: call(masks.selected(lists(6, 1, 2)))),
        (ValueError, "but q has 2 tokens", lambda: paged(masks.selected(lists(3, 1, 2)))),
        (ValueError, "positions 0 to 3.*0 to 5", lambda: call(masks.neighborhood((2, 2), 1))),
        (ValueError, "positions 1 to 6", lambda: call(masks.neighborhood(6, 3, start=1))),
        (ValueError, "with dilation", lambda: masks.neighborhood(8, 3, dilation=3)),
        (ValueError, "larger than the kernel", lambda: masks.neighborhood(8, 3, stride=4)),
        (TypeError, "causal must be a bool", lambda: masks.neighborhood(8, 3, causal=1)),
    ],
)
def test_errors_name_the_cause(kind, message, attempt):
    with pytest.raises(kind, match=message):
        attempt()


def test_a_grid_that_is_joined_with_another_mask_may_leave_queries_out():
    for mask in masks.neighborhood(4, 3) & masks.padding(4, 4), masks.causal() | masks.neighborhood(4, 3):
        assert call(mask).shape == (2, 4, 6, 8)
