"""Warp-specialised Gluon kernels for H100 and H200 GPUs, in float16 and bfloat16."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from attnloom.backends.gpu.chips import chip_of, unavailable
from attnloom.backends.gpu.hopper.gathered_shapes import is_latent
from attnloom.backends.gpu.hopper.tiles import unsupported, unsupported_kind
from attnloom.backends.gpu.triton import is_gathering
from attnloom.call.problem import Problem

if TYPE_CHECKING:
    from attnloom.backends.gpu.wrapped import GpuKernels

__all__ = ["prepare", "refusal"]


def refusal(problem: Problem) -> str | None:
    if problem.device.kind != "cuda":
        return "it needs an H100 or H200 GPU"
    if reason := unavailable(problem.device):
        return reason
    if (chip := chip_of(problem.device)).arch != 90:
        return f"it needs an H100 or H200 GPU (sm_90), and this is {chip.name}"
    if problem.invariant:  # another back end would give other bits, so other arrays raise
        return unsupported_kind(problem)
    return None if is_gathering(problem) and is_latent(problem) else unsupported(problem)


def prepare(problem: Problem) -> GpuKernels:
    # These import Triton, which may be missing.
    from attnloom.backends.gpu.hopper.forward_routes import Chunks, Invariant, following_order, has_chunks
    from attnloom.backends.gpu.hopper.gathering import HopperGathering
    from attnloom.backends.gpu.hopper.kernels import HopperKernels
    from attnloom.backends.gpu.reordering import in_best_order

    chip = chip_of(problem.device)
    if problem.invariant:
        others = prepare(dataclasses.replace(problem, invariant=False))
        return Invariant(problem, HopperKernels(problem, chip), others)
    if has_chunks(problem) and not is_latent(problem):
        return Chunks(problem, chip)
    if is_gathering(problem):
        return HopperGathering(problem, chip)
    return following_order(problem, chip, in_best_order(problem, chip, HopperKernels))
