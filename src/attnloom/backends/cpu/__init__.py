"""The `cpu` back end: Python that writes LLVM IR. docs/cpu.md describes it."""

from attnloom.backends.cpu.kernels import compilations, prepare, refusal

__all__ = ["compilations", "prepare", "refusal"]
