"""The aarch64 kernels under qemu-user. Not collected by default: run `pytest tests/cpu/neon.py`.

It needs Debian's qemu-user and binutils-aarch64-linux-gnu. Each launch becomes a program with no C library, which
reads an image of its arrays, runs the kernel and writes the image back.
"""

import struct
import subprocess
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from attnloom.backends.cpu import jit, kernels, target
from attnloom.backends.cpu.launch import ENTRY
from attnloom.backends.cpu.memory import aligned
from attnloom.backends.cpu.module import Module
from tests.cpu.support import EDGES, NAMED, as_output, byte_count, conforms, running, span

_IMAGE_ADDRESS = 2**36
_START = f"""
declare void @{ENTRY}(ptr)
define i32 @madvise() {{ ret i32 0 }}
define void @attnloom_yield() {{ ret void }}
define void @_start() {{
  %size = call i64 asm sideeffect "svc 0", "={{x0}},{{x8}},{{x0}},{{x1}},{{x2}}"(i64 62, i64 0, i64 0, i64 2) ; lseek
  %image = call ptr asm sideeffect "svc 0", "={{x0}},{{x8}},{{x0}},{{x1}},{{x2}},{{x3}},{{x4}},{{x5}}"
    (i64 222, i64 {_IMAGE_ADDRESS}, i64 %size, i64 3, i64 17, i64 0, i64 0) ; mmap standard input, shared and fixed
  call void @{ENTRY}(ptr %image)
  call void asm sideeffect "svc 0", "{{x8}},{{x0}}"(i64 93, i64 0) ; exit
  unreachable
}}
"""
_SAMPLE = "causal-f16-d128 window documents neighborhood integers softcap every-float-operation gqa sinks dims-576-512"


def _emulated(folder):
    def run(launch, inputs):
        start = Module(target.NEON)
        start.definitions.append(_START)
        for name, module in (("start.o", start), ("kernel.o", launch.kernel.program.module)):
            (folder / name).write_bytes(jit.object_code(module))
        subprocess.run(["aarch64-linux-gnu-ld", "-o", "program", "start.o", "kernel.o"], cwd=folder, check=True)
        arrays = [span(x).numpy().tobytes() for x in inputs] + [b"\xff" * byte_count(*x) for x in launch.outputs]
        offsets = [aligned(8 * (1 + len(arrays)) + len(launch.constants), 64)]
        for raw in arrays[:-1]:
            offsets.append(aligned(offsets[-1] + len(raw), 64))
        words = struct.pack(f"{1 + len(arrays)}q", 0, *(_IMAGE_ADDRESS + offset for offset in offsets))
        with open(folder / "image", "w+b") as image:
            for offset, raw in zip([0, *offsets], [words + launch.constants, *arrays], strict=True):
                image.seek(offset)
                image.write(raw)
            image.flush()
            subprocess.run(["qemu-aarch64", "-cpu", "cortex-a72", folder / "program"], stdin=image, check=True)
        memory = torch.frombuffer(bytearray((folder / "image").read_bytes()), dtype=torch.uint8)
        places = zip(offsets[len(inputs) :], launch.outputs, strict=True)
        return [as_output(memory[offset : offset + byte_count(*output)], *output) for offset, output in places]

    return run


@pytest.mark.parametrize("name", [*EDGES, *_SAMPLE.split()])
def test_conforms_under_qemu(name, tmp_path):
    def unlinked(program):
        return SimpleNamespace(program=program, entry=0, run=None)

    with (
        mock.patch.object(kernels, "Kernel", unlinked),
        mock.patch.dict(kernels._kernels, clear=True),
        running(target.NEON, run=_emulated(tmp_path)),
    ):
        for case in EDGES.get(name) or [NAMED[name]]:
            conforms(case)
