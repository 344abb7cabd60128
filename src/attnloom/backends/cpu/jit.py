"""From a module's text to code in this process."""

from __future__ import annotations

import atexit
import ctypes
import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import llvmlite
import llvmlite.binding as llvm

from attnloom.backends.cache import cached
from attnloom.backends.cpu.module import Module
from attnloom.backends.cpu.target import Target
from attnloom.backends.protocol import KernelError

# A fork waits for a compilation in another thread, so that the child finds neither this lock nor LLVM's held.
LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK._at_fork_reinit)  # type: ignore[attr-defined]

_PIPELINE = 1  # part of the cache key: raise it when `_optimised` or `_machine` changes
_STACK_BYTES = 16 * 2**20
_library_numbers = itertools.count()
T = TypeVar("T")


@atexit.register
def _await_compilation() -> None:
    """LLVM's globals must not be destroyed under a daemon thread that is compiling."""
    with LOCK:
        pass


@functools.cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    family = llvm.Target.from_triple(target.triple)
    return family.create_target_machine(target.cpu, target.features, opt=2, reloc="pic", codemodel="small", jit=True)


def _optimised(text: str, target: Target) -> Any:
    machine = _machine(target)
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    return module


def _with_a_large_stack(task: Callable[[], T]) -> T:
    """LLVM needs far more stack than a kernel does, and any thread but the main one may have little."""
    if threading.current_thread() is threading.main_thread():
        return task()
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(task())
        except BaseException as error:
            outcome.set_exception(error)

    usual = threading.stack_size(_STACK_BYTES)
    try:
        threading.Thread(target=run, name="attnloom-compiler", daemon=True).start()
    except RuntimeError:  # Python is exiting, or the system has no more threads to give
        run()
    finally:
        threading.stack_size(usual)
    return outcome.result()


def assembly(module: Module) -> str:
    with LOCK:
        return str(_machine(module.target).emit_assembly(_optimised(str(module), module.target)))


def object_code(module: Module) -> bytes:
    text, target = str(module), module.target
    key = repr((_PIPELINE, llvmlite.__version__, llvm.llvm_version_info, target, text))

    def build() -> bytes:
        return bytes(_machine(target).emit_object(_optimised(text, target)))

    with LOCK:
        return cached(key.encode(), lambda: _with_a_large_stack(build))


def _immortal(value: Any) -> Any:
    """Code is unmapped when its owner is collected, and other threads may be running it while Python exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


@functools.cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # LLVM's older linker maps code and constants separately, and aborts if a large array leaves them 2 GiB apart.
    return _immortal(llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32"))


def address_of(function: Any) -> int:
    """The address of a ctypes function."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def _yield_address() -> int:
    if sys.platform == "win32":
        return address_of(ctypes.windll.kernel32.SwitchToThread)
    return address_of(ctypes.CDLL(None).sched_yield)


def load(module: Module, exports: Sequence[str], imports: Mapping[str, int] | None = None) -> list[int]:
    """Compile and link a module, and return the addresses of its exports. It stays loaded for good."""
    try:
        with LOCK:
            builder = llvm.JITLibraryBuilder().add_object_img(object_code(module)).add_current_process()
            for name, address in {"attnloom_yield": _yield_address(), **(imports or {})}.items():
                builder.import_symbol(name, address)
            for name in exports:
                builder.export_symbol(name)
            name = f"attnloom{next(_library_numbers)}"
            library = _immortal(_with_a_large_stack(lambda: builder.link(_linker(), name)))
    except RuntimeError as error:
        raise KernelError(f"LLVM could not build a kernel for {module.target.name}: {error}") from error
    return [library[name] for name in exports]
