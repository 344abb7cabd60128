"""Bad calls, bad values and empty calls."""

import pytest
import torch

import attnloom
from attnloom import masks, scores
from tests.paged.batches import Batch, check, moved, run

BATCH = Batch((40, 17), (3, 2))  # 7 pages of 16 slots, a table 4 wide, 4 heads over 2, dim 32


def with_entry(array, index, value):
    array = array.clone()
    array[index] = value
    return array


BAD_CALLS = {
    "q of four axes": (lambda a: {"q": a["q"][None]}, ValueError, r"\[token, head, dim\]"),
    "integer q": (lambda a: {"q": a["q"].int()}, TypeError, "q is of int32"),
    "pages of another dtype": (lambda a: {"v_pages": a["v_pages"].half()}, TypeError, "v_pages is of float16"),
    "e5m2": (lambda a: {"k_pages": a["k_pages"].to(torch.float8_e5m2)}, TypeError, "float8_e4m3fn or int8"),
    "pages of three axes": (lambda a: {"k_pages": a["k_pages"][0]}, ValueError, "four axes"),
    "unequal pools": (lambda a: {"v_pages": a["v_pages"][1:]}, ValueError, "agree in all but"),
    "heads": (lambda a: {"q": a["q"][:, :3]}, ValueError, "3 heads must be a multiple"),
    "dim": (lambda a: {"q": a["q"][..., :8]}, ValueError, "same head dim"),
    "mixed kinds": (lambda a: {"k_pages": a["k_pages"].numpy()}, TypeError, "k_pages is a numpy array"),
    "float lengths": (lambda a: {"kv_lengths": a["kv_lengths"].float()}, TypeError, "kv_lengths must be an array of"),
    "flat table": (lambda a: {"page_table": a["page_table"][0]}, ValueError, r"\[request, page\]"),
    "short table": (lambda a: {"page_table": a["page_table"][:1]}, ValueError, "one per request"),
    "short q_lengths": (lambda a: {"q_lengths": [5]}, ValueError, "one per request"),
    "no q_lengths": (lambda a: {"q_lengths": None}, ValueError, "or pass q_lengths"),
    "too few pages": (
        lambda a: {"page_table": None, "k_pages": a["k_pages"][:1], "v_pages": a["v_pages"][:1]},
        ValueError,
        "request r owns page r",
    ),
    "scale's shape": (lambda a: {"k_scale": torch.ones(3)}, ValueError, "k_scale has shape .* must broadcast"),
    "infinite scale": (lambda a: {"v_scale": float("inf")}, ValueError, "v_scale must be finite"),
    "scale as text": (lambda a: {"v_scale": "1"}, TypeError, "v_scale must be a number"),
    "sinks": (lambda a: {"sinks": torch.zeros(2)}, ValueError, "one logit per query head"),
    "slopes": (lambda a: {"score": scores.alibi(torch.ones(3))}, ValueError, "4 query heads"),
    "offsets": (lambda a: {"q_offset": torch.tensor([1, 2, 3])}, ValueError, "2 batch entries"),
    "no paged kernels": (lambda a: {"backend": "tpu"}, attnloom.UnsupportedError, "does not read paged caches"),
}
BAD_VALUES = {
    "entry too large": (lambda a: {"page_table": with_entry(a["page_table"], (1, 1), 7)}, IndexError, r"\[1, 1\] is 7"),
    "negative entry": (lambda a: {"page_table": with_entry(a["page_table"], (0, 2), -1)}, IndexError, r"\[0, 2\]"),
    "beyond the table": (lambda a: {"kv_lengths": torch.tensor([65, 1])}, ValueError, "holds 64 keys"),
    "beyond 32 bits": (lambda a: {"kv_lengths": torch.tensor([2**32 + 1, 1])}, ValueError, "holds 64 keys"),
    "beyond the page": (lambda a: {"page_table": None}, ValueError, r"kv_lengths\[0\] is 40. .* holds 16 keys"),
    "negative length": (lambda a: {"kv_lengths": torch.tensor([4, -1])}, ValueError, r"kv_lengths\[1\] is -1"),
    "too many queries": (lambda a: {"q_lengths": torch.tensor([3, 3]).int()}, ValueError, "adds up to 6"),
    "negative q_length": (lambda a: {"q_lengths": torch.tensor([-2, 5]).int()}, ValueError, r"q_lengths\[0\] is -2"),
    "empty table": (lambda a: {"page_table": a["page_table"][:, :0]}, ValueError, "holds 0 keys"),
    "empty pool": (lambda a: {"k_pages": a["k_pages"][:0], "v_pages": a["v_pages"][:0]}, IndexError, "has 0 pages"),
    "small tree": (lambda a: {"mask": masks.tree([-1, 0])}, ValueError, "entries for 2 queries"),
    "short ids": (lambda a: {"mask": masks.documents([0] * 39)}, ValueError, "entries for 39 keys"),
}


@pytest.mark.parametrize(("change", "error", "message"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_bad_calls_raise(change, error, message):
    arrays = BATCH.arrays()
    with pytest.raises(error, match=message):
        attnloom.paged_attention(**{"mask": None} | arrays | change(arrays))


def test_the_mask_must_be_named():
    with pytest.raises(TypeError, match="mask"):
        attnloom.paged_attention(**BATCH.arrays())


@pytest.mark.parametrize(("change", "error", "message"), BAD_VALUES.values(), ids=BAD_VALUES)
def test_bad_values_raise_on_the_cpu_and_are_harmless_elsewhere(target, change, error, message):
    arrays = BATCH.arrays()
    bad = arrays | change(arrays)
    mask = bad.pop("mask", None)
    if target.device == "cpu":
        with pytest.raises(error, match=message):
            run(target, bad, mask=mask)
        return
    for name in ("k_pages", "v_pages"):  # a pool of ones, in the middle of NaN
        around = torch.full((3, *bad[name].shape), torch.nan, device=target.device)
        bad[name] = around[1].fill_(1)
    assert not run(target, bad, mask=mask)[0].isnan().any()


@pytest.mark.parametrize(
    "batch",
    [Batch((0, 0)), Batch((5, 9), (0, 0)), Batch((5, 9), (0, 0), spare_rows=2), Batch((0,), spare_pages=0)],
    ids=["no keys", "no queries", "only spare rows", "no pages"],
)
def test_empty_calls(target, batch):
    arrays, sinks = batch.arrays(), torch.arange(4.0)
    check(run(target, arrays, mask=None, sinks=moved(sinks, target.device)), arrays, mask=None, sinks=sinks)


def test_no_requests():
    arrays = BATCH.arrays() | {"page_table": None, "kv_lengths": torch.arange(0), "q_lengths": torch.arange(0)}
    out, lse = attnloom.paged_attention(**arrays, mask=masks.causal(), return_lse=True)
    assert torch.equal(out, torch.zeros(5, 4, 32))
    assert torch.equal(lse, torch.full((5, 4), -torch.inf))
