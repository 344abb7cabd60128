"""Compiles kernels for a named chip, with neither a GPU nor a framework. Triton keeps the results on disk."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import re
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

from attnloom.backends.gpu.arguments import Leaf, divisibility, like, type_name
from attnloom.backends.gpu.chips import Chip
from attnloom.backends.protocol import KernelError
from attnloom.call.symbols import pinned
from attnloom.version import __version__

T = TypeVar("T")
R = TypeVar("R")

_TENSOR_MEMORY, _THREADS = 512, 1024  # the most that one program may have


class TilingError(KernelError):
    """A kernel is too large for the chip, or would be assembled wrongly. Smaller tiles may do."""


class Signature(NamedTuple):
    """Everything that shapes a kernel's code, and nothing else."""

    function: Any
    types: tuple[Any, ...]  # by parameter, nested as the arguments are
    constants: tuple[tuple[int, Any], ...]
    multiples: tuple[tuple[tuple[int, ...], int], ...]  # the path to an argument, and a number that divides it
    options: tuple[tuple[str, Any], ...]


def is_constant(function: Any) -> list[bool]:
    """For each parameter of a jit function, whether it is known at compile time."""
    return [parameter.is_constexpr for parameter in function.params]


def bind(function: Any, args: Sequence[Any], options: dict[str, Any]) -> tuple[Signature, list[Leaf]]:
    """The signature of a call, and its run-time arguments in the order of the machine code's parameters."""
    if function.hash is None:
        _one_at_a_time(hash)(function)
    leaves: list[Leaf] = []
    multiples = []

    def visit(value: Any, path: tuple[int, ...]) -> Any:
        if isinstance(value, tuple):
            return like(value, [visit(item, (*path, index)) for index, item in enumerate(value)])
        leaves.append(value)
        if (multiple := divisibility(value)) > 1:
            multiples.append((path, int(multiple)))
        return type_name(value)

    marked = list(enumerate(zip(args, is_constant(function), strict=True)))
    types = tuple("constexpr" if constant else visit(arg, (index,)) for index, (arg, constant) in marked)
    constants = tuple((index, pinned(arg)) for index, (arg, constant) in marked if constant)
    # Triton's default for fusing a multiply with an add differs between releases, and our integers may wrap.
    settings = tuple(sorted({"enable_fp_fusion": True, "sanitize_overflow": False, **options}.items()))
    settings = pinned(settings)
    return Signature(function, types, constants, tuple(multiples), settings), leaves


_parser_lock, _cache_lock = threading.Lock(), threading.Lock()


@dataclasses.dataclass
class _Entry:
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    is_done: bool = False
    kernel: Any = None  # or the error that says why there is none


@functools.lru_cache(maxsize=2048)
def _entry(signature: Signature, chip_name: str) -> _Entry:
    return _Entry()


def compilations() -> int:
    """How many kernels this process has compiled, read from Triton's disk cache, or met in the interpreter."""
    return _entry.cache_info().misses


def compile_all(signatures: Sequence[Signature], chip: Chip, later: Sequence[Signature] = ()) -> list[Any]:
    """Triton's compiled kernels. Those that are missing compile side by side, with any that may be wanted `later`."""
    missing = [x for x in dict.fromkeys([*later, *signatures]) if not _entry(x, chip.name).is_done]
    if len(missing) > 1 and chip.kind != "interpreter":
        missing.sort(key=lambda x: "maxnreg" not in dict(x.options))  # the large ones are parsed first
        # No thread starts while Python exits; the loop below then does the work.
        with contextlib.suppress(RuntimeError), ThreadPoolExecutor(len(missing)) as pool:
            list(pool.map(lambda signature: _ensure(signature, chip), missing))
    kernels = [_ensure(signature, chip) for signature in signatures]
    for kernel in kernels:
        if isinstance(kernel, KernelError):
            raise type(kernel)(*kernel.args)  # a new one, as a traceback would keep the caller's arrays alive
        if kernel is not None:
            _check_limits(kernel, chip)
    return kernels


def _check_limits(kernel: Any, chip: Chip) -> None:
    """Triton's own launcher would check these, and for a chip that is not present nothing else does."""
    found = kernel.metadata
    for what, needed, limit in (
        ("bytes of shared memory", found.shared, chip.shared_memory),
        ("columns of tensor memory", getattr(found, "tmem_size", None) or 0, _TENSOR_MEMORY),
        ("threads", found.num_warps * chip.warp_size, _THREADS),
    ):
        if needed > limit:
            raise TilingError(f"the kernel {kernel.name} needs {needed} {what}, and {chip.name} has {limit}")


def first_fitting(choices: Sequence[T], build: Callable[[T], R]) -> R:
    for choice in choices[:-1]:
        try:
            return build(choice)
        except TilingError:
            continue
    return build(choices[-1])


def _ensure(signature: Signature, chip: Chip) -> Any:
    with (entry := _entry(signature, chip.name)).lock:
        if not entry.is_done:
            entry.kernel = None if chip.kind == "interpreter" else _kernel_or_error(signature, chip)
            entry.is_done = True
        return entry.kernel


def _kernel_or_error(signature: Signature, chip: Chip) -> Any:
    try:
        kernel = _compile(signature, chip)
    except MemoryError:
        raise
    except Exception as error:
        return KernelError(f"Triton cannot compile {signature.function.__name__} for {chip.name}: {_explain(error)}")
    if chip.is_nvidia(90) and confuses_assembler(kernel.asm["ptx"]):
        return TilingError(f"the assembler of this release of Triton would get the kernel {kernel.name} wrong")
    return kernel


def confuses_assembler(ptx: str) -> bool:
    """Whether two wgmma operands with different layouts have one address in shared memory, for a CUDA 12 assembler.

    ptxas 12.8 then builds the second operand's descriptors from registers that it never set, and results are wrong.
    """
    if "wgmma" not in ptx or not re.search(r"^\.version 8\.", ptx, re.MULTILINE):
        return False
    descriptors = re.findall(r"(?:or\.b64|add\.s64)\s+%rd\d+, (%rd\d+), (-?\d{15,});", ptx)
    layouts = {(address, int(constant) >> 32) for address, constant in descriptors}
    return len(layouts) > len(dict(layouts))


def _explain(error: BaseException) -> str:
    """Triton wraps an error once for each jit function on the way to it; the innermost says what went wrong."""
    message = f"{type(error).__name__}: {error}"
    if error.__cause__ is None:
        return message
    inner = _explain(error.__cause__)
    return inner if isinstance(error.__cause__, triton.CompilationError) else f"{message}\n{inner}"


def _compile(signature: Signature, chip: Chip) -> Any:
    function = signature.function
    source = (GluonASTSource if function.is_gluon() else ASTSource)(
        function,
        dict(zip(function.arg_names, signature.types, strict=True)),
        {(index,): value for index, value in signature.constants},
        {path: [["tt.divisibility", multiple]] for path, multiple in signature.multiples},
    )
    of_source = _one_at_a_time(source.hash)
    source.hash, source.make_ir = lambda: f"{of_source()}-{__version__}", _one_at_a_time(source.make_ir)
    target = GPUTarget(chip.kind, chip.arch, chip.warp_size)
    try:
        return triton.compile(source, target, dict(signature.options))
    except (OSError, json.JSONDecodeError):  # Triton's cache is read-only, full or damaged
        with _cache_lock, tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
            triton.knobs.cache.dir = folder
            return triton.compile(source, target, dict(signature.options))


def _one_at_a_time(stage: Callable[..., Any]) -> Callable[..., Any]:
    """For stages that parse Python, which two threads of Python 3.11 cannot do at once. They hold the GIL anyway."""

    def locked(*args: Any) -> Any:
        with _parser_lock:
            return stage(*args)

    return locked
