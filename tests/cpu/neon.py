"""The aarch64 kernels under qemu-user. Not collected by default: run `make test-neon`.

It needs Debian's qemu-user and binutils-aarch64-linux-gnu. Each launch becomes a program with no C library, which
maps an image of its arrays and runs the kernel on that.
"""

import functools
import struct
import subprocess
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from attnloom.backends.cpu import jit, kernels, target
from attnloom.backends.cpu.launch import ENTRY
from attnloom.backends.cpu.memory import aligned
from tests.cpu.support import EDGES, NAMED, as_output, byte_count, conforms, running, span

_IMAGE_ADDRESS = 2**36
_START = f"""
.global _start, madvise, attnloom_yield
_start:
    mov x0, 0; mov x1, 0; mov x2, 2; mov x8, 62; svc 0  // lseek to the end of standard input
    mov x1, x0; mov x0, {_IMAGE_ADDRESS}; mov x2, 3; mov x3, 17; mov x4, 0; mov x5, 0; mov x8, 222; svc 0  // mmap it
    bl {ENTRY}
    mov x0, 0; mov x8, 93; svc 0  // exit
madvise:
attnloom_yield:
    ret
"""
_SAMPLE = "causal-f16-d128 window documents neighborhood integers softcap every-float-operation gqa sinks dims-576-512"


def _emulated(folder):
    def run(bound, inputs):
        launch, constants, allocations, _ = bound
        (folder / "kernel.o").write_bytes(jit.object_code(launch.identity.program.module))
        subprocess.run(["aarch64-linux-gnu-as", "-o", "start.o"], input=_START, text=True, cwd=folder, check=True)
        subprocess.run(["aarch64-linux-gnu-ld", "-o", "program", "start.o", "kernel.o"], cwd=folder, check=True)
        arrays = [span(x).numpy().tobytes() for x in inputs] + [b"\xff" * byte_count(*x) for x in allocations]
        offsets = [aligned(8 * (1 + len(arrays)) + len(constants), 64)]
        for raw in arrays[:-1]:
            offsets.append(aligned(offsets[-1] + len(raw), 64))
        words = struct.pack(f"{1 + len(arrays)}q", 0, *(_IMAGE_ADDRESS + offset for offset in offsets))
        with open(folder / "image", "w+b") as image:
            for offset, raw in zip([0, *offsets], [words + constants, *arrays], strict=True):
                image.seek(offset)
                image.write(raw)
            image.flush()
            subprocess.run(["qemu-aarch64", "-cpu", "cortex-a72", folder / "program"], stdin=image, check=True)
        memory = torch.frombuffer(bytearray((folder / "image").read_bytes()), dtype=torch.uint8)
        places = zip(offsets[len(inputs) :], allocations, strict=True)
        return [as_output(memory[offset : offset + byte_count(*output)], *output) for offset, output in places]

    return run


@pytest.mark.parametrize("name", [*EDGES, *_SAMPLE.split()])
def test_conforms_under_qemu(name, tmp_path):
    def unlinked(program):
        return SimpleNamespace(program=program, entry=0, run=None)

    with (
        mock.patch.object(kernels, "Kernel", unlinked),
        mock.patch.object(kernels, "_built", functools.cache(kernels._built.__wrapped__)),
        running(target.NEON, run=_emulated(tmp_path)),
    ):
        for case in EDGES.get(name) or [NAMED[name]]:
            conforms(case)
