"""The handler for CPU launches, in native code: XLA's buffers reach a kernel with no copy and no Python."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import jax

from attnloom.backends.cpu import jit, threads
from attnloom.backends.cpu.launch import Kernel, NativeLaunch
from attnloom.backends.cpu.memory import Pointer
from attnloom.backends.cpu.module import Module, declare, function, instruction, statement, writing
from attnloom.backends.cpu.target import available
from attnloom.backends.cpu.vector import I32, I64, Value, Variable, emit, loop, when, while_
from attnloom.frontends.jax import frames

_TARGET = "attnloom_on_cpu"
# The table is a list that only grows at its head, so a handler needs no lock. These are the words of an entry.
_KEY, _ENTRY, _NEXT = range(3)
_HEAD, _RUNNER, _REBUILDER = range(3)
_entries: dict[int, Any] = {}


def register(rebuilder: Any) -> str:
    """The name of the custom call's target. The handler calls `rebuilder(frame)` for a digest that it does not know."""
    with jit.LOCK:
        _registered()[_REBUILDER] = jit.address_of(rebuilder)
    return _TARGET


def enrol(launch: NativeLaunch, key: int | None = None) -> int:
    """Enter a kernel under its digest, or under the one that another process gave it."""
    key = _digest(launch.identity) if key is None else key
    with jit.LOCK:
        state = _registered()
        if launch.threads > 1:
            state[_RUNNER] = threads.runner(launch.threads)
        if key not in _entries:
            _entries[key] = (ctypes.c_int64 * 3)(key, launch.entry, state[_HEAD])
            state[_HEAD] = ctypes.addressof(_entries[key])
    return key


@functools.lru_cache(maxsize=256)
def _digest(kernel: Kernel[Any]) -> int:
    return frames.digest(str(kernel.program.module))


@functools.cache
def _registered() -> Any:
    with writing(Module(list(available().values())[-1])) as module:
        _write_handler(module)
    state, handler = jit.load(module, ("state", "handler"))
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(ctypes.c_void_p(handler)), platform="cpu")
    return (ctypes.c_int64 * 3).from_address(state)


def _follow(pointer: Pointer, word: Value | int) -> Pointer:
    return Pointer.at(pointer.load(word), I64)


def _write_handler(module: Module) -> None:
    declare("@state = global [3 x i64] zeroinitializer")
    frame = Pointer("%frame", I64)
    with function("handle", "ptr %frame, ptr %error"):
        asks = Variable(0)
        with when(frame.load(frames.EXTENSION).differs(0)):
            kind = _follow(frame, frames.EXTENSION).offset(frames.EXTENSION_KIND).view(I32).load()
            asks.value = kind.equals(frames.ASKS_FOR_METADATA).to(I64)
        with when(asks.value.differs(0)):
            metadata = _follow(_follow(frame, frames.EXTENSION), frames.EXTENSION_METADATA)
            for field, value in enumerate((0, frames.DECLARED_MINOR, 0)):
                metadata.offset(frames.METADATA_VERSION).view(I32).store(field, value)
        with when(asks.value.equals(0)):
            _write_call(frame, Pointer("%error", I64))
    # The language has only functions that return nothing.
    module.definitions.append(
        "define i64 @handler(ptr %frame) nounwind {\n%error = alloca i64\nstore i64 0, ptr %error\n"
        "call void @handle(ptr %frame, ptr %error)\n%result = load i64, ptr %error\nret i64 %result\n}"
    )


def _write_call(frame: Pointer, error: Pointer) -> None:
    state = Pointer("@state", I64)
    attribute = _follow(_follow(frame, frames.ATTRIBUTES[1]), 0)
    given, entry = _follow(attribute, frames.ARRAY_DATA), Variable(0)
    constant_count = given.load(frames.CONSTANT_COUNT)

    def look_up() -> None:
        candidate = Variable(state.atomic_load(_HEAD))
        with while_(lambda: candidate.value.differs(0) & entry.value.equals(0)):
            words = Pointer.at(candidate.value, I64)
            with when(words.load(_KEY).equals(given.load(frames.DIGEST))):
                entry.value = words.load(_ENTRY)
            candidate.value = words.load(_NEXT)

    look_up()
    with when(entry.value.equals(0)):
        statement(f"call void {_follow(state, _REBUILDER).name}({frame.argument})")
        look_up()
    with when(entry.value.equals(0)):
        error.store(0, _new_error(frame, frames.OTHER_RELEASE))
    with when(entry.value.differs(0)):
        array_count = frame.load(frames.ARGUMENTS[0]) + frame.load(frames.RESULTS[0])
        block = Pointer(instruction(f"alloca i64, {array_count + constant_count + 1}"), I64)
        block.store(0, state.load(_RUNNER))
        rest = block.offset(1)
        for count, buffers in (frames.ARGUMENTS, frames.RESULTS):
            with loop(0, frame.load(count)) as number:
                rest.store(number, _follow(_follow(frame, buffers), number).load(frames.BUFFER_DATA))
            rest = rest.offset(frame.load(count))
        with loop(0, constant_count) as number:
            rest.store(number, given.load(number + frames.CONSTANTS))
        statement(f"call void {Pointer.at(entry.value, I64).name}({block.argument})")


def _new_error(frame: Pointer, message: str) -> Value:
    text = "".join(f"\\{byte:02X}" for byte in message.encode() + b"\0")
    declare(f'@message = private constant [{len(text) // 3} x i8] c"{text}"')
    request = Pointer.on_stack(I64, 4)
    fields: list[Value | int] = [frames.REQUEST_BYTES, 0, Pointer("@message", I64).address, frames.INTERNAL_ERROR]
    for field, value in enumerate(fields):
        request.store(field, value)
    create = _follow(_follow(frame, frames.API), frames.CREATE_ERROR)
    return emit(f"call i64 {create.name}({request.argument})", I64)
