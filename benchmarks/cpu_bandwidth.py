"""The fastest that the cores can read memory: loads, and nothing else."""

import ctypes
import functools

import torch

from attnloom.backends.cpu import jit, target, threads
from attnloom.backends.cpu.memory import LINE, Pointer
from attnloom.backends.cpu.module import Module, function, writing
from attnloom.backends.cpu.vector import I32, I64, Variable, constant, fold, loop, while_

PIECE = 2**21  # bytes that a thread takes at a time
# How many places a thread reads at once, and how many bytes ahead it fetches. Which is best depends on the processor.
PATTERNS = [(1, 0), (4, 0), (8, 0), (1, 8192), (4, 4096), (8, 2048)]


@functools.cache
def _reader(streams, ahead):
    with writing(Module(target.chosen())) as module, function("read"):
        words = Pointer("%words", I64)  # the address, the size, the next piece and the result
        data, size, start = Pointer.at(words.load(0), I32), words.load(1) // 4, Variable(0)
        total, part = Variable(constant(0, I32, LINE // 4)), PIECE // 4 // streams

        def has_piece():
            start.value = words.atomic("add", 2, PIECE // 4)
            return start.value + PIECE // 4 <= size

        with while_(has_piece), loop(start.value, start.value + part, LINE // 4) as index:
            for stream in range(streams):
                if ahead:
                    data.prefetch(index + (stream * part + ahead // 4))
                total.value += data.load(index + stream * part, LINE // 4)
        words.store(3, fold(total.value))
    return jit.load(module, ["read"])[0]


def readers(size, thread_count):
    """{pattern: callable}, each of which reads that many bytes on that many of torch's threads."""
    data = torch.ones(size // PIECE * PIECE, dtype=torch.uint8)
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    run = signature(threads.runner(thread_count, openmp=True))

    def read(entry):
        run(entry, (ctypes.c_int64 * 4)(data.data_ptr(), len(data)), thread_count, 0)

    return {pattern: functools.partial(read, _reader(*pattern)) for pattern in PATTERNS}
