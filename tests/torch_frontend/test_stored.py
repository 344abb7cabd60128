"""The call inside an exported model: every version stays readable, and nothing in it is trusted.

The fixtures stand for the models that users have saved, so they are never written again.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import attnloom
from attnloom.call import stored
from attnloom.expr import serial
from attnloom.expr.nodes import MAX_DEPTH, Type
from attnloom.expr.tracing import Role, trace
from attnloom.frontends.torch import operators
from tests import oracle
from tests.properties.expressions import ALL_OPERATIONS, Sample
from tests.torch_frontend.support import assert_same, dense, operands

FIXTURES = Path(__file__).parent / "fixtures"
VERSIONS = range(1, stored.VERSION + 1)
ARRAYS = {
    "slopes": torch.linspace(0.1, 0.6, 6),
    "ids": torch.arange(19) // 7,
    "starts": torch.tensor([0, 3]).int(),
    "visible": torch.arange(19 * 19).view(19, 19) % 7 > 0,
    "table": torch.tensor([[3, 0], [1, 2]]).int(),
    "kv_lengths": torch.tensor([7, 5]),
    "q_lengths": torch.tensor([2, 3]).int(),
    "k_scale": torch.tensor([0.5, 1.0, 2.0]),
    "times": 1.7e9 + 0.7 * torch.arange(19, dtype=torch.float64),
    "spots": torch.sin(torch.arange(19 * 10.0)).view(19, 10),
    "lists": (torch.arange(3 * 19 * 3) * 5 % 7).view(1, 3, 19, 3),
}
CODE = "__import__('pathlib').Path('evaluated').touch()"


def calls(version):
    """{name: text, integers and the names of the captures}, as the release that introduced the version wrote them."""
    return json.loads((FIXTURES / f"version_{version}.json").read_text())


def run(call, q, k, v, sinks=None, text=None):
    captures = [ARRAYS[name] for name in call["captures"]]
    return operators.attention(q, k, v, sinks, captures, call["integers"], text or json.dumps(call["text"]))[0]


def mask_of_every_operation(b, h, i, j):
    bits = ((i << 2) ^ (j >> 1) | ~h) & 5
    return (ARRAYS["ids"][j] <= i // 7) & ~(bits == 4) | (abs(-i + j * 2) % 5 < b)


def score_of_every_operation(s, b, h, i, j):
    waves = torch.sin(s) * torch.cos(s / 3) - torch.erf(s) + torch.exp2(-torch.tanh(s))
    slope = torch.sqrt(ARRAYS["slopes"][h]) + torch.log2(1.5 + j) + torch.floor(j * 0.75) + (j * 0.25).long()
    return torch.where(j == 5, -torch.inf, torch.clamp(waves, -0.5, 1.25) * slope)


@pytest.mark.parametrize("version", VERSIONS)
def test_every_operation_keeps_its_meaning(version, monkeypatch):
    """These calls were stored with an earlier rule for dropout, and keep its draws."""
    monkeypatch.setattr(oracle, "draw", lambda query, key: oracle.scramble(query ^ key))
    q, k, v, *_ = operands(19)
    expected = dense(
        q,
        k,
        v,
        mask=lambda b, h, i, j: mask_of_every_operation(b, h, i, j) & ARRAYS["visible"],
        score=score_of_every_operation,
        scale=0.3,
        q_offset=ARRAYS["starts"],
        sinks=ARRAYS["slopes"],
        dropout=0.25,
        seed=2**40 + 9,
    )
    assert_close(run(calls(version)["dense"], q, k, v, ARRAYS["slopes"]), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_paged_call_keeps_its_meaning(version):
    q, (k, v) = torch.randn(1, 5, 6, 8), torch.randn(2, 4, 4, 3, 8)
    expected = []
    for queries, pages, length in zip(q.split([2, 3], 1), ARRAYS["table"], ARRAYS["kv_lengths"], strict=True):
        keys, values = (x[pages].flatten(0, 1)[None, :length] for x in (k * ARRAYS["k_scale"][:, None], v * 0.5))
        options = {"mask": lambda b, h, i, j: j <= i, "q_offset": length - queries.shape[1], "layout": "bshd"}
        expected.append(dense(queries, keys, values, **options))
    assert_close(run(calls(version)["paged"], q, k, v), torch.cat(expected, 1))


@pytest.mark.parametrize("version", VERSIONS)
def test_a_saved_model_still_runs(version):
    """It was saved by the oldest torch that its release supported, from 19 tokens."""
    q, k, v, _, ids = operands(33)
    expected = dense(
        q,
        k,
        v,
        mask=lambda b, h, i, j: (ids[i] == ids[j]) & (j <= i) & (i - j < 33 // 8),
        score=lambda s, b, h, i, j: 7.3 * torch.tanh(s / 7.3) - ARRAYS["slopes"][h] * abs(i - j),
        sinks=ARRAYS["slopes"],
        scale=0.3,
    )
    assert_close(torch.export.load(FIXTURES / f"version_{version}.pt2").module()(q, k, v, ids), expected)


def mask_of_version_2(b, h, i, j):
    gap = ARRAYS["times"][i] - ARRAYS["times"][j]
    return (gap % 2.1 < 1.3) & (((i + j) * 1103515245).int() > -(2**30)) | (j == 0)


def score_of_version_2(s, b, h, i, j):
    rounded = (j + 256.0).bfloat16().float() - 256 + (10.0 ** (j % 3)).long()
    return s * s.detach() + rounded / 99 + (ARRAYS["spots"][i] * ARRAYS["spots"][j]).sum(-1)


def test_what_version_2_added_keeps_its_meaning():
    """The call is also invariant, and made for a backward pass."""
    q, k, v, *_ = operands(19)

    def mask(b, h, i, j):
        return mask_of_version_2(b, h, i, j) & (ARRAYS["lists"][0, h // 2, i] == (j // 3)[..., None]).any(-1)

    assert_same(run(calls(2)["added"], q, k, v), dense(q, k, v, mask=mask, score=score_of_version_2), (q, k, v), 1e-4)


def test_the_newest_fixture_holds_all_that_can_be_stored():
    """So an operation, a type or an option cannot be added without a new version."""
    texts = [call["text"] for call in calls(stored.VERSION).values()]
    assert {text["version"] for text in texts} == {stored.VERSION}
    assert {row[0] for text in texts for row in text["nodes"]} == set(serial._STORED_OPS)
    assert {row[1] for text in texts for row in text["nodes"]} == {kind.value for kind in Type}
    assert all(any(text[name] for text in texts) for name in stored._OPTIONS)


def test_whatever_is_traced_is_read_back():
    for seed in range(200):
        sample = Sample(seed, 50, ALL_OPERATIONS)
        role, kind = (Role.MASK, "b") if seed % 2 else (Role.SCORE, "f")
        function = sample.function(sample.grow(kind, 4), SimpleNamespace(**sample.arrays), is_traced=True)
        root, scalars, arrays = trace(function, role)
        types = [Type.INT if type(x) is int else Type.FLOAT for x in scalars]
        assert serial.from_rows(json.loads(serial.to_text(root)), types, len(arrays))[-1] is root, seed


def replaced(data, is_chosen, new):
    """Yields a copy of JSON data for each chosen value in it, with `new` in that place."""
    if is_chosen(data):
        yield new
    elif isinstance(data, dict):
        yield from ({**data, key: x} for key, value in data.items() for x in replaced(value, is_chosen, new))
    elif isinstance(data, list):
        yield from ([*data[:i], x, *data[i + 1 :]] for i, y in enumerate(data) for x in replaced(y, is_chosen, new))


@pytest.mark.parametrize("name", ["dense", "paged"])
def test_code_is_refused_in_place_of_any_value(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    call = calls(stored.VERSION)[name]
    texts = list(replaced(call["text"], lambda x: not isinstance(x, dict | list), CODE))
    assert len(texts) > 50
    for text in texts:
        with pytest.raises(ValueError, match="damaged"):
            stored.read(json.dumps(text), len(call["integers"]), len(call["captures"]))
    assert not list(tmp_path.iterdir())


def test_the_only_free_text_never_reaches_a_back_end():
    """That is the name of a stock variant's argument, kept for error messages."""
    call, (q, k, v, *_) = calls(stored.VERSION)["dense"], operands(19)
    text = json.dumps(call["text"])
    assert '"visible"' in text
    captures = tuple(ARRAYS[name] for name in call["captures"])
    inputs = operators.Inputs(q, k, v, None, captures)
    first, second = (
        operators._RUNTIME.problem(stored.Stored(call["integers"], x).call(captures), inputs)
        for x in (text, text.replace('"visible"', '"breakpoint"'))
    )
    assert first == second


def with_rows(*rows):
    return lambda text: {**text, "nodes": [["kv", "int", []], ["score", "float", []], *rows]}


DAMAGE = {
    "not JSON": lambda text: CODE,
    "it is not JSON": lambda text: "[" * 100_000,
    "longer than": lambda text: " " * 2**21,
    "has no version": lambda text: [text],
    "'extra' is unknown or missing": lambda text: {**text, "extra": 1},
    "integers, but comes with": lambda text: {**text, "scalars": [None] * 99},
    "mask does not name a node": lambda text: {**text, "mask": text["score"]},
    "q_offset does not name a node": lambda text: {**text, "q_offset": text["nodes"].index(["kv_idx", "int", []])},
    "dropout is invalid": lambda text: {**text, "dropout": 1.0},
    "known operation": with_rows(["load", "int", [0], 0, "int64"]),  # a read that nothing would clamp
    "not earlier nodes": with_rows(["neg", "int", [2]]),
    "does not give int": with_rows(["add", "int", [0, 1]]),
    "shift count": with_rows(["shl", "int", [0, 0]]),
    "float of any size": with_rows(["cast", "int", [1]]),
    "slot, dtype or name": with_rows(["read", "int", [0], 99, "int64"]),
    f"more than {MAX_DEPTH}": with_rows(*(["sin", "float", [place]] for place in range(1, MAX_DEPTH + 2))),
    f"at most {serial.MAX_ROWS}": with_rows(*[["h", "int", []]] * serial.MAX_ROWS),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_damage_is_named(words):
    call = calls(stored.VERSION)["dense"]
    text = DAMAGE[words](call["text"])
    with pytest.raises(ValueError, match=f"damaged: .*{words}"):
        run(call, *operands(19)[:3], text=text if isinstance(text, str) else json.dumps(text))


def test_arrays_that_do_not_suit_the_text_are_refused():
    dense_call, paged = (calls(stored.VERSION)[name] for name in ("dense", "paged"))
    with pytest.raises(TypeError, match="when it was traced"):
        run(dense_call | {"captures": dense_call["captures"][::-1]}, *operands(19)[:3])
    q, pages = torch.randn(1, 5, 6, 8), torch.randn(4, 4, 3, 8)
    captures = ["visible" if name == "table" else name for name in paged["captures"]]
    with pytest.raises(ValueError, match=r"table names an array of torch\.bool"):
        run(paged | {"captures": captures}, q, pages, pages)


def test_a_later_version_asks_for_an_upgrade():
    call = calls(stored.VERSION)["dense"]
    with pytest.raises(attnloom.UnsupportedError, match="Upgrade attnloom"):
        run(call, *operands(19)[:3], text=json.dumps({"version": stored.VERSION + 1}))
