"""Launches whose every input, output and workspace touches a page that may not be read. A miss kills the process."""

import contextlib
import ctypes
import functools
import mmap
from unittest import mock

import torch

from attnloom.backends.cpu import kernels, target
from attnloom.backends.cpu.products import Products
from attnloom.backends.protocol import Context
from tests.cpu.support import EDGES, as_output, byte_count, conforms, running, span

_GUARD = 64 * mmap.PAGESIZE


def _protect(address, size, protection):
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), protection) == 0


def _guarded(size, at_end, content=None):
    """Bytes that end at a guard, or start at one. Without content they hold NaN; with it they are read-only."""
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, room + 2 * _GUARD), dtype=torch.uint8)
    inside = memory[_GUARD:-_GUARD].fill_(0xFF)
    raw = inside[room - size :] if at_end else inside[:size]
    if content is not None:
        raw.copy_(content)
        _protect(inside.data_ptr(), room, mmap.PROT_READ)
    for guard in (memory.data_ptr(), inside.data_ptr() + room):
        _protect(guard, _GUARD, 0)
    return raw


def between_guards(at_end):
    def run(bound, inputs):
        launch, constants, allocations, _ = bound
        copies = [_guarded(len(raw), at_end, raw) for raw in map(span, inputs)]
        outputs = [_guarded(byte_count(*output), at_end) for output in allocations]
        launch(constants, [raw.data_ptr() for raw in (*copies, *outputs)], Context())
        return [as_output(raw, *output) for raw, output in zip(outputs, allocations, strict=True)]

    return run


def check_edges(name):
    for case in (case for cases in EDGES.values() for case in cases):
        for at_end, threads in ((True, 1), (True, 3), (False, 3)):
            with running(target.available()[name], threads=threads, run=between_guards(at_end)):
                conforms(case)


@contextlib.contextmanager
def planted(owner, name, wrong):
    """Kernels are written afresh, with `wrong(the real method, ...)` in the method's place."""
    real = getattr(owner, name)
    with (
        mock.patch.object(kernels, "_built", functools.cache(kernels._built.__wrapped__)),
        mock.patch.object(owner, name, lambda *args: wrong(real, *args)),
    ):
        yield


def one_token_too_many(load, products, buffer, source, dim, count, padded_count):
    """Of a tile, whose buffer has room for it. A block of queries is padded to a fixed count."""
    load(products, buffer, source, dim, count + (not isinstance(padded_count, int)), padded_count)


def check_planted():
    print("planted", flush=True)
    with planted(Products, "load", one_token_too_many), running(run=between_guards(at_end=True)):
        conforms(EDGES["bf16"][1])
