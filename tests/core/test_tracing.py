import functools
import math
import operator
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import attnloom
from attnloom import TraceError, masks, scores
from attnloom.expr import stock
from attnloom.expr.nodes import MAX_DEPTH, MAX_NODES, SCORE, const
from attnloom.expr.stock import apply_to_arrays
from attnloom.expr.tracing import Role, trace
from tests.oracle import grid

INDICES = grid(2, 3, 9, 11)
SCORES = torch.linspace(-30, 30, 2 * 3 * 9 * 11, dtype=torch.float64).reshape(2, 3, 9, 11)
TABLE = torch.linspace(-1, 2, 2 * 3 * 11 * 4, dtype=torch.float64).reshape(2, 3, 11, 4)
IDS = torch.tensor([3, 0, 2, 2, -1, 1, 0, -4, 3, 1, 2])
GENERATOR = np.random.default_rng(0)
ZERO_D = torch.tensor(1.5, dtype=torch.float64)


def traced_score(function, scores=SCORES):
    return apply_to_arrays(trace(function, Role.SCORE, SCORES), Role.SCORE, (scores, *INDICES))


def run(**options):
    return attnloom.attention(*np.ones((3, 2, 3, 9, 4)), **options)


SPELLINGS = {
    "arithmetic": lambda s, b, h, i, j: (2 - s) * 3 / (j + 1).double() + -s + abs(s) + (+s) + s % -7,
    "integers": lambda s, b, h, i, j: (i - j) // 3 + (i - j) % -4 + 17 // (j + 1) + 17 % (i + 2) + 2**h + (i - 4) ** 3,
    "bits": lambda s, b, h, i, j: (i & j | h ^ 5) + ~i + (i << h) + (1 << j) + ((i - 70) >> h) + (-99 >> j),
    "powers": lambda s, b, h, i, j: s**2 + abs(s) ** 0.5 + 1.1**s + (s * s + 1) ** -1.3 + s**h + (j - 5) ** h,
    "extremes": lambda s, b, h, i, j: torch.minimum(s, i) + torch.max(i, j) + s.clamp(min=-2) + torch.clamp(i, 2, 5),
    "comparisons": lambda s, b, h, i, j: 1 * (i < j) + 2 * (i <= h) + 4 * (s > 0) + 8 * (i >= 3) + 16 * (i != j),
    "logic": lambda s, b, h, i, j: torch.logical_xor(i, j > 2).long() + torch.logical_not(h) + ((i > 1) + (j > 1)),
    "where": lambda s, b, h, i, j: torch.where(i > j, s, -math.inf).where(h > 0, 2.0).masked_fill(j == 3, 7),
    "tensor-where": lambda s, b, h, i, j: ZERO_D.where(i > j, s),
    "casts": lambda s, b, h, i, j: s.long() + s.to(torch.int32) + (i > j).float() + j.bool() + i.to(s.dtype) / 4,
    "exponentials": lambda s, b, h, i, j: torch.exp(s / 9) + torch.exp2(s / 7) + torch.expm1(s / 50),
    "logarithms": lambda s, b, h, i, j: (s * s).log() + abs(s).log2() + abs(s).log10() + torch.log1p(s * s / 99),
    "roots": lambda s, b, h, i, j: torch.sqrt(abs(s)) + torch.rsqrt(s * s + 1) + s.square() + s.reciprocal(),
    "sigmoids": lambda s, b, h, i, j: torch.tanh(s) + torch.sigmoid(s) + F.logsigmoid(s) + torch.erf(s / 9),
    "activations": lambda s, b, h, i, j: F.silu(s) + F.relu(s) + F.gelu(s) + F.gelu(s, approximate="tanh"),
    "leaky": lambda s, b, h, i, j: F.leaky_relu(s) + F.leaky_relu(s - 3, 0.2),
    "softplus": lambda s, b, h, i, j: F.softplus(s, threshold=40) + F.softplus(s, beta=0.5, threshold=3),
    "waves": lambda s, b, h, i, j: torch.sin(s) + torch.cos(s) + torch.tan(s / 31),
    "rounding": lambda s, b, h, i, j: s.floor() + s.ceil() + s.trunc() + (i / 2).round() + s.sign() + 1.5 * i // 4,
    "division": lambda s, b, h, i, j: torch.div(i - j, 3, rounding_mode="trunc") + torch.fmod(i - j, 3) + s.fmod(4),
    "tensor-first": lambda s, b, h, i, j: ZERO_D * s + (ZERO_D - i) + ZERO_D / (s + 99) + (s < ZERO_D) + ZERO_D**h,
    "reads": lambda s, b, h, i, j: TABLE[b, h, j, IDS[i]] + TABLE[1, h, i - j, -1] + IDS[IDS[IDS[j]]],
    "constructors": lambda s, b, h, i, j: torch.full_like(s, 2.5) + torch.zeros_like(i) + s.new_ones(()),
}


@pytest.mark.parametrize("function", SPELLINGS.values(), ids=SPELLINGS)
def test_values_and_slopes_agree_with_torch(function):
    from attnloom.expr.derivative import score_slope

    scores = SCORES.clone().requires_grad_()
    wanted = function(scores, *INDICES).double().expand(SCORES.shape)
    torch.testing.assert_close(traced_score(function).expand(SCORES.shape), wanted, rtol=1e-9, atol=1e-9)
    if wanted.requires_grad:
        traced = trace(function, Role.SCORE, SCORES)
        slope = apply_to_arrays(traced._replace(root=score_slope(traced.root)), Role.SCORE, (SCORES, *INDICES))
        (wanted_slope,) = torch.autograd.grad(wanted, scores, torch.ones_like(wanted))
        torch.testing.assert_close(slope.expand(SCORES.shape), wanted_slope, rtol=1e-8, atol=1e-8)


def test_numpy_spellings():
    slopes, lookup = np.array([0.5, 2.0, -1.0]), attnloom.table([4, 5, 6, 7])

    def function(s, b, h, i, j):
        wave = np.where(np.logical_and(i > 2, j < 7), np.tanh(s), np.exp2(-np.abs(s))) * attnloom.table(slopes)[h]
        return wave + np.clip(i - j, -2, 3) + np.maximum(s, np.float32(2)) + s.astype(np.int64) + lookup[j % 4]

    wanted = function(SCORES.numpy(), *(x.numpy() for x in INDICES))
    np.testing.assert_allclose(traced_score(function).numpy(), wanted)


def test_chained_partial_and_short_axes():
    def function(s, b, h, i, j):
        row, other = TABLE[b][h][i], TABLE[b, h, j, :]
        found = (IDS[:4] == j).any() + 2 * (row > 0).all(-1) + TABLE[:, h, i, 1:3].sum() + TABLE[..., j, 0].amax()
        return found + torch.dot(row, other) + ((row - other) ** 2).sum(dim=-1) + row[2]

    b, h, i, j = INDICES
    row, other = TABLE[b, h, i], TABLE[b, h, j]
    found = (IDS[:4] == j[..., None]).any(-1) + 2 * (row > 0).all(-1) + TABLE[:, h, i, 1:3].sum((0, -1))
    wanted = found + TABLE[..., 0].amax((0, 1))[j] + (row * other + (row - other) ** 2).sum(-1) + row[..., 2]
    torch.testing.assert_close(traced_score(function), wanted)


def test_built_ins_and_embeddings():
    embedding = torch.nn.Embedding.from_pretrained(TABLE[0, 0])
    _, h, i, j = INDICES
    wanted = embedding.weight[j, h] + i % 4 + (j / 2).round()
    found = traced_score(lambda s, b, h, i, j: embedding(j)[h] + divmod(i, 4)[1] + round(j / 2))
    torch.testing.assert_close(found, wanted)
    with pytest.raises(TraceError, match="an embedding that has `max_norm`"):
        traced_score(lambda s, b, h, i, j: torch.nn.Embedding(11, 3, max_norm=1)(j)[h])


def test_integers_are_pythons_and_never_trap():
    for a, b in [(-7, 2), (7, -2), (-(2**63), -1), (2**62, 3), (5, 0)]:
        quotient, remainder = divmod(a, b) if b else (0, 0)
        quotient = (quotient + 2**63) % 2**64 - 2**63

        def mask(_, h, i, j, a=a, b=b, quotient=quotient, remainder=remainder):
            return ((i * 0 + a) // b == quotient) & ((i * 0 + a) % b == remainder)

        assert run(mask=mask).all()


def test_a_computed_index_wraps_once_and_is_then_clamped():
    values = attnloom.table(np.array([10.0, 20.0, 30.0]))
    found = traced_score(lambda s, b, h, i, j: values[j - 5]).flatten().tolist()
    assert found == [10, 10, 10, 20, 30, 10, 20, 30, 30, 30, 30]


def test_numbers_and_arrays_are_not_part_of_the_structure():
    def window(size, ids):
        return lambda b, h, i, j: (i - j < size) & (ids[i] == ids[j])

    assert trace(window(3, IDS), Role.MASK).root is trace(window(4096, IDS.repeat(3)), Role.MASK).root


def nearby(b, h, q_idx, kv_idx):
    return kv_idx <= q_idx and q_idx - kv_idx < 256


def forgets_parentheses(b, h, i, j):
    return j <= i & i - j < 8 | (h == 0)


def chains_over_bits(b, h, i, j):
    return 0 < (j & 3) < i


@pytest.mark.parametrize(
    ("function", "fix"),
    [(forgets_parentheses, "(j <= i) & (i - j < 8) | (h == 0)"), (chains_over_bits, "(0 < j & 3) & (j & 3 < i)")],
)
def test_the_fix_for_a_chain_of_comparisons_is_what_was_meant(function, fix):
    with pytest.raises(TraceError) as caught:
        run(mask=function)
    assert str(caught.value).endswith(f"return {fix}")


def test_and_points_at_the_line_and_shows_the_fix():
    with pytest.raises(TraceError) as caught:
        run(mask=nearby)
    message = str(caught.value)
    line = nearby.__code__.co_firstlineno + 1
    assert f"`nearby` needs a single True or False from a traced value (test_tracing.py, line {line})" in message
    assert "    return kv_idx <= q_idx and q_idx - kv_idx < 256\n" in message
    assert message.endswith("    return (kv_idx <= q_idx) & (q_idx - kv_idx < 256)")


def branching(b, h, i, j):
    if h == 0:
        return i > j
    return i < j


def chained(b, h, i, j):
    return 0 <= i - j < 4 if h > 0 else min(i, j) > 2


MISTAKES = {
    r"if h == 0:\n.*where\(condition": branching,
    r"torch.where\(h > 0, \(0 <= i - j\) & \(i - j < 4\), torch.minimum\(i, j\) > 2\)": chained,
    "uses `special_zeta`, which cannot": lambda b, h, i, j: torch.special.zeta(i, 2) > 0,
    "uses `unique`, which cannot": lambda b, h, i, j: TABLE[b, h, i].unique().any(),
    "uses `spacing`, which cannot": lambda b, h, i, j: np.spacing(i) > 0,
    "uses `frobnicate`, which cannot": lambda b, h, i, j: i.frobnicate() > 0,
    "with `rand`.*\n.*\n.*`dropout`": lambda b, h, i, j: torch.rand(()) < 0.5,
    "with `rand_like`": lambda b, h, i, j: torch.rand_like(i.float()) < 0.5,
    "with `dropout`": lambda b, h, i, j: F.dropout(i / 2) > 0,
    "draws a random number.\n.*`dropout`": lambda b, h, i, j: (j < i) & (np.random.rand() < 0.5),
    "draws a random number.\nThe": lambda b, h, i, j: (j < i) & (GENERATOR.random() < 0.5),
    "cannot take one": lambda b, h, i, j: (2**10).to_bytes(2, i),
    "shapes .4,. and .11,.": lambda b, h, i, j: (TABLE[b, h, i] > IDS).any(),
    "calls `reshape` in a way that fails": lambda b, h, i, j: TABLE[b, h, i].reshape(3, -1).any(),
    "slices at a traced value": lambda b, h, i, j: IDS[i:].any(),
    "changes a captured array in place": lambda b, h, i, j: TABLE.view_as(TABLE + i).add_(1).sum() > 0,
    "after changing it in place": lambda b, h, i, j: (x := torch.zeros(())).add_(i) > x,
    "casts to complex": lambda b, h, i, j: i.to(torch.complex64) > 0,
    r"attnloom.table\(array\)": lambda b, h, i, j: np.ones(9, bool)[i],
    "wrap it first": lambda b, h, i, j: [True, False, True][h],
    "not `math`": lambda b, h, i, j: math.sqrt(i) > 2,
    "must be boolean": lambda b, h, i, j: i - j,
    "returns NoneType": lambda b, h, i, j: None,
    "applies `&` to a float": lambda b, h, i, j: (i * 0.5) & j,
    "indexes an array with a float": lambda b, h, i, j: IDS[i / 2] > 0,
    r"array of shape \(4,\)": lambda b, h, i, j: TABLE[b, h, i] > 0,
    "bare q_idx": lambda b, h, i, j: attnloom.index(i + 1) > j,
    "64 bits": lambda b, h, i, j: i < 2**70,
    "cannot honour": lambda b, h, i, j: np.add(i, j, where=False) > 0,
    "array of complex64": lambda b, h, i, j: torch.zeros(9, dtype=torch.complex64)[i] > 0,
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises(TraceError, match=message) as caught:
        run(mask=MISTAKES[message])
    assert "test_tracing.py, line" in str(caught.value)


def test_a_users_own_error_passes_through():
    with pytest.raises(ZeroDivisionError):
        run(mask=lambda b, h, i, j: i < 1 // 0)


def test_limits_on_depth_and_size():
    def deep(s, b, h, i, j):
        for _ in range(10**9):
            s = s * s

    def wide(s, b, h, i, j):
        terms = [s * float(n) for n in range(MAX_NODES // 2)]
        while len(terms) > 1:
            terms = [x + y for x, y in zip(terms[::2], terms[1::2], strict=False)]
        return terms[0]

    with pytest.raises(TraceError, match=f"{MAX_DEPTH} operations deep"):
        run(score=deep)
    with pytest.raises(TraceError, match=f"more than {MAX_NODES} operations"):
        run(score=wide)


def test_masks_combine_with_functions_of_other_spellings_and_stay_callable():
    parity = attnloom.table(np.arange(11) % 2 == 0)
    mask = (lambda b, h, i, j: parity[j]) & ~masks.causal() | (lambda b, h, i, j: torch.abs(i - j) == h)
    b, h, i, j = (x.numpy() for x in INDICES)
    wanted = (j % 2 == 0) & (j > i) | (abs(i - j) == h)
    assert (apply_to_arrays(trace(mask, Role.MASK), Role.MASK, (b, h, i, j)) == wanted).all()
    assert torch.equal(
        (masks.sliding_window(2) | masks.chunked(4))(*INDICES)[0, 0, 4],
        torch.arange(11) // 4 + (torch.arange(11) == 3) == 1,
    )
    assert masks.causal()(0, 0, 3, 2) and not (~masks.causal())(0, 0, 3, 2)
    assert scores.softcap(2.0)(np.float32(100), 0, 0, 0, 0) == pytest.approx(2)
    with pytest.raises(TypeError, match="no truth value"):
        _ = masks.causal() and masks.chunked(2)


def test_hundreds_of_masks_join():
    stripes = [masks.Mask(lambda b, h, i, j, n=n: i - j == 3 * n) for n in range(300)]
    _, _, i, j = INDICES
    for joined in functools.reduce(operator.or_, stripes), functools.reduce(lambda a, b: b | a, stripes):
        assert torch.equal(apply_to_arrays(trace(joined, Role.MASK), Role.MASK, INDICES), (i >= j) & ((i - j) % 3 == 0))
        assert repr(joined).count("|") == 299
    with pytest.raises(TraceError, match="nested more deeply"):
        run(mask=functools.reduce(lambda a, b: ~a | b, stripes * 2))


def test_a_list_of_another_length_is_the_same_expression():
    def root(count):
        starts = torch.arange(count)
        return trace(lambda b, h, i, j: (starts <= i).sum() == (starts <= j).sum(), Role.MASK).root

    assert root(3) is root(1000)


def test_nodes_that_nothing_uses_are_freed():
    node = weakref.ref(const(1234567.5) * SCORE)
    assert node() is None


def test_a_block_of_indices_is_not_taken_for_a_tuple():
    found = traced_score(lambda s, b, h, i, j: TABLE[0, 0][torch.stack([i, j])].sum())
    torch.testing.assert_close(found, TABLE[0, 0].sum(-1)[INDICES[2]] + TABLE[0, 0].sum(-1)[INDICES[3]])


def test_a_stock_variant_is_traced_once_for_all_lengths(monkeypatch):
    lengths, record = (5, 9, 1, 7), mock.Mock(wraps=stock.record)
    monkeypatch.setattr(stock, "record", record)
    monkeypatch.setattr(stock, "_traces", {})
    for length in lengths:
        ids = np.arange(length * 4).reshape(length, 4) // 3
        assert masks.documents(ids)(length - 1, 0, 3, 3)
    assert record.call_count == 2  # a batch of 1 is shared
    for length in lengths:
        assert scores.relative_bias(np.arange(length * 1.0)[None])(0.0, 0, 0, 2, 2) == length // 2
