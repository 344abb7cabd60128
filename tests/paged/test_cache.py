"""PagedCache, against plain lists of tokens."""

import random

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import attnloom
from attnloom import PagedCache, masks
from tests import oracle
from tests.conformance.targets import HAS_GPU
from tests.paged.batches import noise


def contents(cache, pool):
    step = cache.append(dict.fromkeys(cache.lengths, 0))
    rows = zip(cache.lengths, step.page_table, step.kv_lengths, strict=True)
    return {name: pool[row].reshape(-1)[:length].tolist() for name, row, length in rows}


@pytest.mark.parametrize("page_size", [1, 4])
def test_any_history_keeps_every_sequence(page_size):
    pools = np.zeros((2, 14, page_size), np.int64)
    cache, expected, choose, refusals = PagedCache(*pools), {}, random.Random(page_size), 0
    for turn in range(1500):
        action, known = choose.choice(["append", "append", "fork", "truncate", "free"]), list(expected)
        if action == "append" or not known:
            counts = {name: choose.randrange(2 * page_size + 1) for name in choose.sample(range(6), 3)}
            tokens = 100 * turn + np.arange(sum(counts.values()))
            try:
                step = cache.append(counts, tokens, -tokens)
            except MemoryError:
                refusals += 1
            else:
                positions = []
                for name, new in zip(counts, np.split(tokens, np.cumsum(list(counts.values()))), strict=False):
                    old = expected.get(name, [])
                    expected[name], positions = old + new.tolist(), [*positions, *range(len(old), len(old) + len(new))]
                assert step.positions.tolist() == positions
                assert step.q_lengths.tolist() == list(counts.values())
        elif action == "fork" and (child := choose.randrange(6)) not in expected:
            cache.fork(parent := choose.choice(known), child)
            expected[child] = expected[parent]
        elif action == "truncate":
            name = choose.choice(known)
            cache.truncate(name, length := choose.randint(0, len(expected[name])))
            expected[name] = expected[name][:length]
        elif action == "free":
            cache.free(name := choose.choice(known))
            del expected[name]
        assert contents(cache, pools[0]) == contents(cache, -pools[1]) == expected
    assert 20 < refusals < 600
    for name in expected:
        cache.free(name)
    assert cache.free_pages == 14


def test_a_fork_copies_only_the_page_that_it_writes_to():
    cache = PagedCache(np.zeros((4, 4)))
    cache.append({"parent": 10})
    cache.fork("parent", "child")
    assert cache.free_pages == 1
    child, parent = cache.append({"child": 1, "parent": 1}).page_table.tolist()
    assert (child[:2], cache.free_pages) == (parent[:2], 0)
    assert child[2] != parent[2]


def test_a_full_cache_changes_nothing():
    pool = np.zeros((3, 2))
    cache = PagedCache(pool)
    cache.append({"a": 3}, np.array([1.0, 2, 3]))
    cache.fork("a", "b")
    before = pool.copy()
    with pytest.raises(MemoryError, match="needs 2 more pages, and 1 are free"):
        cache.append({"b": 1, "c": 1}, np.array([8.0, 9]))
    assert (cache.lengths, cache.free_pages) == ({"a": 3, "b": 3}, 1)
    np.testing.assert_array_equal(pool, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn])
def test_serves_paged_attention_after_a_fork_and_a_rejected_guess(dtype):
    device = "cuda" if HAS_GPU else "cpu"
    q, k, v = noise(3, 30, 2, 32).to(device)
    k, v = k.to(dtype), v.to(dtype)
    pools = torch.full((2, 6, 8, 2, 32), torch.nan, device=device).to(dtype)
    cache = PagedCache(*pools)
    cache.append({"a": 20}, k[:20], v[:20])
    cache.fork("a", "b")
    cache.truncate("b", 13)
    step = cache.append({"a": 4, "b": 6}, k[20:], v[20:])
    got = attnloom.paged_attention(
        q[20:], *pools, step.page_table, step.kv_lengths, q_lengths=step.q_lengths, mask=masks.causal()
    )
    for rows, tokens in (slice(4), [*range(24)]), (slice(4, 10), [*range(13), *range(24, 30)]):
        arrays = (x.cpu().float()[None, tokens] for x in (q, k, v))
        expected, _ = oracle.attention(*arrays, mask=lambda b, h, i, j: j <= i, layout="bshd")
        torch.testing.assert_close(got[rows].cpu(), expected[0, -len(got[rows]) :])


MISTAKES = {
    "no pool": (lambda cache: PagedCache(), TypeError, "needs the arrays"),
    "sizes for pools": (lambda cache: PagedCache(16, 4), TypeError, "must be a NumPy, torch or JAX array"),
    "JAX": (lambda cache: PagedCache(jnp.zeros((2, 2))), TypeError, "in place"),
    "unequal pools": (lambda cache: PagedCache(np.zeros((2, 2)), np.zeros((3, 2))), ValueError, "pool 1 has shape"),
    "a bare name": (lambda cache: cache.append("a", 1), TypeError, "takes a dict"),
    "negative count": (lambda cache: cache.append({"b": 1, "a": -1}), ValueError, "must not be negative"),
    "float count": (lambda cache: cache.append({"a": 1.5}), TypeError, "must be an int"),
    "too few arrays": (lambda cache: cache.append({"a": 1}, np.zeros((1, 3))), TypeError, "each of the 2 pools"),
    "shape": (lambda cache: cache.append({"a": 2}, *np.zeros((2, 1, 3))), ValueError, r"need \(2, 3\)"),
    "dtype": (lambda cache: cache.append({"a": 1}, *np.zeros((2, 1, 3), int)), TypeError, "pool is of float64"),
    "kind": (lambda cache: cache.append({"a": 1}, *torch.zeros(2, 1, 3).double()), TypeError, "torch array"),
    "unknown parent": (lambda cache: cache.fork("b", "c"), ValueError, "no sequence 'b'"),
    "child exists": (lambda cache: cache.fork("a", "a"), ValueError, "already"),
    "truncate to more": (lambda cache: cache.truncate("a", 4), ValueError, "has 3 tokens"),
    "free unknown": (lambda cache: cache.free("b"), ValueError, "no sequence 'b'"),
}


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES.values(), ids=MISTAKES)
def test_mistakes_raise_and_change_nothing(mistake, error, message):
    cache = PagedCache(*np.zeros((2, 4, 2, 3)))
    cache.append({"a": 3})
    with pytest.raises(error, match=message):
        mistake(cache)
    assert (cache.lengths, cache.free_pages) == ({"a": 3}, 2)


@pytest.mark.parametrize("kind", ["read-only", "inference"])
def test_an_append_whose_write_fails_changes_nothing(kind):
    with torch.inference_mode(kind == "inference"):
        pools = torch.zeros(2, 4, 4, 1) if kind == "inference" else np.zeros((2, 4, 4, 1), np.float32)
        cache, new = attnloom.PagedCache(pools[0], locked := pools[1]), pools[0, 0, :3] + 1
        cache.append({"a": 3}, new, new)
    cache.fork("a", "b")
    if kind == "read-only":
        locked.flags.writeable = False
    for counts in {"a": 3}, {"c": 3}:
        with pytest.raises((ValueError, RuntimeError), match=r"read-only|InferenceMode"):
            cache.append(counts, new * 2, new * 2)
        assert (cache.lengths, cache.free_pages) == ({"a": 3, "b": 3}, 3)
    assert (pools[:, 0, :3] == 1).all()
    cache.free("a"), cache.free("b")
    assert cache.free_pages == 4
