"""How warps hand each other buffers and numbers in shared memory, and the names that differ between Triton releases."""

from typing import Any, NamedTuple

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma


@builtin
def _tma_add(descriptor, coordinates, source, _semantic=None):
    """Triton 3.6 has the operation, but no name for it."""
    indices = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, indices, source.handle)


@builtin
def reinterpret(buffers, dtype, shape, layout, _semantic=None):
    """The same shared memory as another array. Only newer releases have a public name for it."""
    method = getattr(buffers, "reinterpret", None) or buffers._reinterpret
    return method(dtype, shape, layout, _semantic=_semantic)


@builtin
def specialize(*roles, _semantic=None, _generator=None):
    """Each role is whether it exists, its warps, its registers, its function and that one's arguments."""
    _, warps, registers, functions, arguments = zip(*(role for role in roles if role[0]), strict=True)
    work = list(zip(functions, arguments, strict=True))
    gl.warp_specialize(work, warps[1:], registers[1:], _semantic=_semantic, _generator=_generator)


thread_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
tma_add = getattr(tma, "async_atomic_add", _tma_add)


class Ring(NamedTuple):
    """Slots that one side fills and the other releases, in turn. Use `n` of a ring is of slot `n % size`."""

    buffers: Any
    full: Any
    empty: Any


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    found = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(found.index(i), count=ARRIVALS)
    return found


@gluon.jit
def reserve(group):
    """Call this last, on any barriers that a kernel never uses.

    Triton would give their memory to others, and the hardware, which caches a barrier, later writes it back there.
    """
    COUNT: gl.constexpr = group.shape[0]
    for i in gl.static_range(COUNT):
        mbarrier.invalidate(group.index(i))


@gluon.jit
def clear(buffers):
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0])
    SHAPE: gl.constexpr = [buffers.shape[1], buffers.shape[2]]
    for i in range(buffers.shape[0]):
        buffers.index(i).store(gl.full(SHAPE, 0, buffers.dtype, LAYOUT))


@gluon.jit
def slot(ring, n):
    return (n.to(gl.uint32) % ring.full.shape[0]).to(gl.int32)


@gluon.jit
def _phase(ring, n):
    return (n.to(gl.uint32) // ring.full.shape[0]).to(gl.int32) & 1


@gluon.jit
def wait_empty(ring, n, condition=True):
    mbarrier.wait(ring.empty.index(slot(ring, n)), _phase(ring, n) ^ 1, pred=condition)


@gluon.jit
def wait_full(ring, n, condition=True):
    mbarrier.wait(ring.full.index(slot(ring, n)), _phase(ring, n), pred=condition)


@gluon.jit
def signal(ring, n, condition=True):
    mbarrier.arrive(ring.full.index(slot(ring, n)), pred=condition)


@gluon.jit
def publish(ring, n):
    """Pass on a slot that threads wrote, to a product or a bulk copy: those see shared memory through another proxy."""
    fence_async_shared()
    signal(ring, n)


@gluon.jit
def release(ring, n, condition=True):
    mbarrier.arrive(ring.empty.index(slot(ring, n)), pred=condition)


# A message is four integers. The next arrival of its writer on a barrier makes it visible.
@gluon.jit
def mailbox(MESSAGES: gl.constexpr):
    return gl.allocate_shared_memory(gl.int32, [4 * MESSAGES, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _field(box, n, FIELD: gl.constexpr):
    return box.index((n & (box.shape[0] // 4 - 1)) * 4 + FIELD)


@gluon.jit
def post(box, n, fields):
    for i in gl.static_range(len(fields)):
        _field(box, n, i).store(gl.full([1], fields[i], gl.int32, gl.BlockedLayout([1], [32], [1], [0])))


@gluon.jit
def read(box, n, FIELD: gl.constexpr):
    return cell(_field(box, n, FIELD))


@gluon.jit
def cell(buffer):
    """The one number in a buffer."""
    return gl.max(buffer.load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)


@gluon.jit
def instruction(CODE: gl.constexpr):
    """PTX with no operands, for which Gluon has no name."""
    gl.inline_asm_elementwise(CODE, "=r", [], gl.int32, False, 1)


# Two warpgroups meet, or take turns, at named barriers. Triton uses the low numbers, one for each partition.
@gluon.jit
def meet():
    instruction("bar.sync 11, 256;")


@gluon.jit
def wait_turn(PART: gl.constexpr):
    instruction(gl.constexpr(f"bar.sync {12 + PART}, 256;"))


@gluon.jit
def give_turn(PART: gl.constexpr):
    instruction(gl.constexpr(f"bar.arrive {12 + PART}, 256;"))
