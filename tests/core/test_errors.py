"""Wrong calls raise before any kernel runs, and say what to do."""

from unittest import mock

import numpy as np
import pytest
import torch

import attnloom
from attnloom import masks, scores
from attnloom.frontends.base import Frontend


def tensor(*shape, **options):
    return torch.zeros(shape, **options)


Q, K = tensor(2, 4, 8, 16), tensor(2, 2, 8, 16)
LONG_K = {"k": tensor(2, 2, 12, 16), "v": tensor(2, 2, 12, 16)}
IDS = tensor(8, dtype=torch.long)

CALLS = [
    (TypeError, "q must be a NumPy, torch or JAX array, but is a list", {"q": [1.0]}),
    (TypeError, "q is a torch array but k is a numpy array", {"k": K.numpy()}),
    (ValueError, r"q must have the four axes \[batch, head, token, dim\]", {"q": Q[0]}),
    (TypeError, "q is of int64. Convert", {"q": Q.long()}),
    (TypeError, "q is of float32 but v is of float16", {"v": K.half()}),
    (TypeError, "dense tensor", {"v": K.to_sparse()}),
    (ValueError, "q is on cpu but k is on meta", {"k": K.to("meta")}),
    (ValueError, "batch size 2, or 1", {"k": tensor(3, 2, 8, 16)}),
    (ValueError, 'same length.*8 and 9.*layout="bshd"', {"v": tensor(2, 2, 9, 16)}),
    (ValueError, "same number of heads", {"v": tensor(2, 1, 8, 16)}),
    (ValueError, "4 heads must be a multiple of the 3", {"k": tensor(2, 3, 8, 16), "v": tensor(2, 3, 8, 16)}),
    (ValueError, "same head dim", {"k": tensor(2, 2, 8, 32)}),
    (ValueError, "from 1 to 576", {"v": tensor(2, 2, 8, 577), "backend": "cpu"}),
    (ValueError, "layout must be", {"layout": "sbhd"}),
    (ValueError, "backend must be", {"backend": "cuda"}),
    (
        attnloom.UnsupportedError,
        'backend="cpu" cannot run',
        {"backend": "cpu", "q": Q.double(), "k": K.double(), "v": K.double()},
    ),
    (attnloom.UnsupportedError, 'backend="hopper" cannot run', {"backend": "hopper"}),
    (ValueError, "q_offset=0 lines up the starts; q_offset=4", {"mask": masks.causal(), **LONG_K}),
    (ValueError, "q_offset=4", {"score": scores.alibi(tensor(4)), **LONG_K}),
    (TypeError, "q_offset must be an int", {"q_offset": 1.5}),
    (ValueError, r"q_offset has shape \(3,\), but the call has 2 batch entries", {"q_offset": [1, 2, 3]}),
    (TypeError, "kv_offset must be an array of ints", {"kv_offset": tensor(2)}),
    (ValueError, "one logit per query head", {"sinks": tensor(2)}),
    (TypeError, "sinks must be an array of floats", {"sinks": tensor(4).long()}),
    (ValueError, "dropout must be at least 0 and below 1", {"dropout": 1.0}),
    (TypeError, "dropout must be a number", {"dropout": None}),
    (TypeError, "seed must be an int", {"dropout": 0.1, "seed": 0.5}),
    (ValueError, "needs a seed", {"dropout": 0.1, "q": Q.numpy(), "k": K.numpy(), "v": K.numpy()}),
    (ValueError, "scale must be finite", {"scale": float("nan")}),
    (TypeError, "scale must be a number", {"scale": "1"}),
    (TypeError, r"masks.dense\(array\)", {"mask": tensor(8, 8).bool()}),
    (TypeError, r"scores.bias\(array\)", {"score": tensor(8, 8)}),
    (TypeError, r"must take \(b, h, q_idx, kv_idx\)", {"mask": lambda i, j: i > j}),
    (TypeError, "`causal`.*call it first", {"mask": masks.causal}),
    (TypeError, "Combine several with `&`", {"mask": [masks.causal()]}),
    (TypeError, "take one from attnloom.masks", {"mask": "causal"}),
    (TypeError, "is a mask, but was passed as `score`", {"score": masks.causal()}),
    (TypeError, "is a score, but was passed as a mask", {"mask": scores.softcap(1.0)}),
    (IndexError, "at h, which runs from 0 to 3", {"mask": lambda b, h, i, j: IDS[:2][h] > 0}),
    (IndexError, r"from 4 to 11.*attnloom.index\(q_idx\)", {"mask": lambda b, h, i, j: IDS[i] > 0, "q_offset": 4}),
    (IndexError, "at kv_idx, which runs from 0 to 11", {"mask": masks.documents(IDS), "q_offset": 0, **LONG_K}),
    (IndexError, "must have 1 to", {"mask": lambda b, h, i, j: IDS[:0][i // 2] > 0}),
    (ValueError, "kv_ids has shape.*12 keys.*layout", {"mask": masks.documents(IDS, IDS), **LONG_K}),
    (ValueError, "kv_lengths has shape.*2 batch entries", {"mask": masks.padding(IDS)}),
    (ValueError, "slopes has shape.*4 query heads", {"score": scores.alibi(tensor(2))}),
    (ValueError, "axis 1 must have size 3", {"mask": masks.blocks(tensor(2, 2).bool(), (4, 3))}),
    (ValueError, "axis 0 must have size 8", {"mask": masks.dense(tensor(9, 8).bool())}),
    (ValueError, "is on meta, but q is on cpu", {"mask": masks.documents(IDS.to("meta"))}),
    (
        TypeError,
        "is a torch array, but q is a numpy",
        {"mask": masks.documents(IDS), **dict.fromkeys("qkv", K.numpy())},
    ),
]


@pytest.mark.parametrize(("error", "message", "changes"), CALLS, ids=[call[1] for call in CALLS])
def test_wrong_calls(error, message, changes):
    with (
        mock.patch.object(Frontend, "launch", side_effect=AssertionError("a kernel ran")),
        pytest.raises(error, match=message),
    ):
        attnloom.attention(**{"q": Q, "k": K, "v": K, **changes})


BUILDS = [
    (ValueError, "size must be finite and above 0", lambda: masks.sliding_window(0)),
    (TypeError, "size must be an int", lambda: masks.chunked(2.5)),
    (TypeError, "q_ids must be an array of ints", lambda: masks.documents(tensor(4))),
    (ValueError, r"\[token\] or \[batch, token\]", lambda: masks.documents(np.zeros((1, 1, 4), int))),
    (ValueError, "real keys, use masks.dense", lambda: masks.padding(tensor(2, 8).bool())),
    (ValueError, "kv_positions alone", lambda: masks.causal(kv_positions=IDS)),
    (TypeError, "visible must be an array of bools", lambda: masks.dense(tensor(4, 4))),
    (ValueError, "larger than the grid", lambda: masks.neighborhood((4, 4), 5)),
    (ValueError, "1, 2 or 3 axes", lambda: masks.neighborhood((4, 4), (3,))),
    (ValueError, "cap must be finite and above 0", lambda: scores.softcap(0.0)),
    (ValueError, "odd number of columns", lambda: scores.relative_bias(tensor(2, 4))),
    (TypeError, "Mask takes a function", lambda: masks.causal() & tensor(4, 4)),
    (TypeError, "table takes an array", lambda: attnloom.table({})),
    (ValueError, "one lse for each output", lambda: attnloom.merge([Q], [])),
    (ValueError, r"lses\[0\] has shape", lambda: attnloom.merge([Q], [Q])),
    (TypeError, r"outs\[1\] is of float16", lambda: attnloom.merge([Q, Q.half()], [Q[..., 0]] * 2)),
]


@pytest.mark.parametrize(("error", "message", "build"), BUILDS, ids=[build[1] for build in BUILDS])
def test_wrong_arguments(error, message, build):
    with pytest.raises(error, match=message):
        build()
