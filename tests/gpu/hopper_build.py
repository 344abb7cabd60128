"""Compiles Hopper kernels for sm_90 with the Triton on the path. Takes names, and prints ptxas's reports as JSON."""

import contextlib
import dataclasses
import io
import json
import sys

import ml_dtypes
import numpy as np
import triton

import attnloom
from attnloom import masks, scores
from attnloom.backends.gpu.chips import KNOWN
from attnloom.backends.gpu.compiler import compile_all
from attnloom.backends.gpu.hopper.backward_program import backward_launch
from attnloom.backends.gpu.hopper.backward_tiles import backward_tiles
from attnloom.backends.gpu.hopper.forward_program import forward_launch
from attnloom.backends.gpu.hopper.forward_tiles import forward_tiles
from attnloom.backends.protocol import Given

CHIP, LENGTH, HEADS = KNOWN["sm_90"], 512, 2
TABLE = np.ones((HEADS, 9), np.float32)
DOCUMENTS = masks.documents(np.arange(LENGTH)) & (lambda b, h, q_idx, kv_idx: h != 5)

# The dims, the dtype and the options.
VARIANTS = {
    "causal-128": ((128, 128), ml_dtypes.bfloat16, {"mask": masks.causal()}),
    "causal-192": ((192, 128), ml_dtypes.bfloat16, {"mask": masks.causal()}),
    "causal-576": ((576, 512), ml_dtypes.bfloat16, {"mask": masks.causal()}),
    "documents-64": ((64, 64), np.float16, {"mask": DOCUMENTS, "sinks": TABLE[:, 0]}),
    "learned-128": ((128, 128), ml_dtypes.bfloat16, {"score": scores.relative_bias(TABLE), "deterministic": True}),
    "softcap-256": ((256, 256), ml_dtypes.bfloat16, {"score": scores.softcap(30.0), "dropout": 0.1, "seed": 0}),
}


def _paged(page_size, dim, stored=ml_dtypes.bfloat16, tokens=LENGTH, **options):
    q, pages = np.zeros((tokens, 4, dim), ml_dtypes.bfloat16), np.zeros((LENGTH, page_size, 1, dim), stored)
    table, lengths = np.zeros((1, LENGTH), np.int32), np.full(1, LENGTH, np.int32)
    options |= {"page_table": table, "kv_lengths": lengths, "mask": masks.causal(), "backend": "portable"}
    return attnloom.explain(q, pages, pages.copy(), q_lengths=lengths if tokens > 1 else None, **options)._problem


def _plain(dim, **options):
    q = np.zeros((4, HEADS, LENGTH, dim), ml_dtypes.bfloat16)
    return attnloom.explain(q, q, q, **options, backend="portable")._problem


def _invariant(problem):
    return dataclasses.replace(problem, invariant=True, deterministic=True)


# The forward kernel's other ways to load and divide its work.
ROUTES = {
    "8-bit-rows": lambda: _paged(1, 64, np.int8, k_scale=0.1, v_scale=0.1),
    "8-bit-wide": lambda: _paged(64, 256, ml_dtypes.float8_e4m3fn),
    "pages": lambda: _paged(16, 128),
    "invariant-decoding": lambda: _invariant(_paged(16, 128, tokens=1)),
    "invariant-documents": lambda: _invariant(_plain(128, mask=DOCUMENTS)),
    "bias": lambda: _plain(64, score=scores.bias(np.zeros((1, HEADS, LENGTH, LENGTH), np.float16))),
    "wide": lambda: _plain(512),
}


def launches(name):
    if name in ROUTES:
        problem = ROUTES[name]()
        return [forward_launch(problem, CHIP, forward_tiles(problem))]
    dims, dtype, options = VARIANTS[name]
    q, v = (np.zeros((1, HEADS, LENGTH, dim), dtype) for dim in dims)
    problem = attnloom.explain(q, q, v, **options, backend="portable")._problem
    forward = forward_launch(problem, CHIP, forward_tiles(problem))
    slots = tuple(slot for slot, spec in enumerate(problem.captures) if spec.dtype == "float32")
    given = Given(problem.out, True, slots)
    backward = backward_launch(problem, CHIP, backward_tiles(problem), given)
    return [forward, backward]


def reports(name):
    for signature in (signature for launch in launches(name) for signature in launch.signatures):
        if signature.function.__module__.startswith("attnloom.backends.gpu.hopper"):
            with contextlib.redirect_stdout(io.StringIO()) as log:
                (kernel,) = compile_all([signature], CHIP)
            yield kernel.name, log.getvalue()


if __name__ == "__main__":
    triton.knobs.nvidia.dump_ptxas_log = triton.knobs.compilation.always_compile = True
    print(json.dumps({"version": triton.__version__, **{name: dict(reports(name)) for name in sys.argv[1:]}}))
