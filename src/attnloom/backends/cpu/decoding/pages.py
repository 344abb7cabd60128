"""Where a request's keys and values lie, and how what is stored becomes float32."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from attnloom.backends.cpu import amx
from attnloom.backends.cpu.decoding.job import DecodingJob, DecodingSignature, scales_of
from attnloom.backends.cpu.decoding.requests import Request, captured
from attnloom.backends.cpu.forward import FIRST_CAPTURE
from attnloom.backends.cpu.launch import Program, Tensor
from attnloom.backends.cpu.lookahead import COPY_AHEAD, fetching
from attnloom.backends.cpu.memory import LINE, Pointer, Scratch
from attnloom.backends.cpu.products import Products, Row, Source
from attnloom.backends.cpu.signature import TILE
from attnloom.backends.cpu.vector import (
    BF16,
    F16,
    F32,
    I16,
    I32,
    I64,
    Index,
    Value,
    Variable,
    iota,
    loop,
    maximum,
    minimum,
    parted,
    while_,
)
from attnloom.call.problem import Spec

_RUN = 8  # keys located at once


class Heads(NamedTuple):
    """The KV heads of a task with few rows."""

    first: Value
    number: Value
    rows: Value  # for each, in whole passes of `rows_at_once`


class Located:
    """An array of `[page, kv_head, slot, ...]`, with the offset of each key of the tile and of the next."""

    def __init__(self, tensor: Tensor, scratch: Scratch) -> None:
        self.tensor, self.offsets = tensor, scratch.array("key offsets", I64, 2 * TILE + _RUN)

    def of_head(self, kv_head: Value) -> Pointer:
        return self.tensor.pointer.offset(kv_head * self.tensor.strides[1])


class Pool(Located):
    """The keys or the values. A number is what `load` gives, times `scale` if `scales_late`."""

    def __init__(
        self, program: Program[DecodingJob], signature: DecodingSignature, scratch: Scratch, side: int, is_copied: bool
    ) -> None:
        """`side` is 0 for the keys and 1 for the values. `is_copied` asks for the numbers that a tile would hold."""
        stored, self.dim = (signature.v, signature.core.v_dim) if side else (signature.k, signature.core.dim)

        def spec(job: DecodingJob) -> Spec:
            return job.problem.v if side else job.problem.k

        self._is_float8, self._element = stored.dtype == "float8_e4m3fn", Products(signature.core).element
        self._scales_early, self.scales_late = stored.is_scaled and is_copied, stored.is_scaled and not is_copied
        dtype = "int8" if self._is_float8 else stored.dtype
        super().__init__(program.tensor("kv"[side], 1 + side, dtype, 3, spec), scratch)
        self.line = LINE // self.tensor.pointer.kind.size
        self.is_paired = self._element is BF16 if self._scales_early else dtype == "bfloat16"
        self._factor = program.real(lambda job: scales_of(job.problem)[side].factor * (256 if self._is_float8 else 1))
        self.scales = None
        if stored.scales is not None:
            slot, scale_dtype = stored.scales

            def scales_spec(job: DecodingJob) -> Spec:
                page, slot, head = scales_of(job.problem)[side].strides
                return Spec(spec(job).shape[:3], (page, head, slot), scale_dtype)

            self.scales = Located(program.tensor("scales", FIRST_CAPTURE + slot, scale_dtype, 3, scales_spec), scratch)

    def _decoded(self, stored: Value) -> Value:
        if not self._is_float8:
            return stored.to(F32)
        # Moved into a float16, it is 256 times too small. Of the sign's two copies, the lower one must become the top
        # bit of the exponent: 0, or 1 for a NaN, which is the only number whose increment carries that far.
        bits = stored.to(I16) << 7
        return (bits ^ ((bits + 0x80) & 0x4000)).view(F16).to(F32)

    def load(self, token: Pointer, scale: Value, first: Index, count: int, lanes: int) -> Value:
        """That many features, and zeros past `count`: as bfloat16 if `is_paired`, else as float32."""
        stored = token.load(first, count).padded(lanes)
        if self._scales_early:
            return (self._decoded(stored) * scale).to(self._element)
        return stored if self.is_paired else self._decoded(stored)

    def registers(self, loaded: Value) -> Sequence[Value]:
        """Two of float32. If `is_paired`, they hold the even features and the odd ones, which is quicker."""
        return amx.halves(loaded.view(F32)) if self.is_paired else parted(loaded, loaded.lanes // 2)

    def scale(self, kv_head: Value, key: Value) -> Value:
        if self.scales is None:
            return self._factor
        return self.scales.of_head(kv_head).load(self.scales.offsets.load(key)).to(F32) * self._factor

    def source(self, kv_head: Value) -> Source:
        """The tile's tokens, for a tile step."""
        head = self.of_head(kv_head)

        def of_token(key: Value) -> Row:
            token, later = (head.offset(self.offsets.load(key + ahead)) for ahead in (0, COPY_AHEAD))
            scale = self.scale(kv_head, key)
            return fetching(lambda first, lanes: self.load(token, scale, first, lanes, lanes), later, level=1)

        return of_token


class Pages:
    def __init__(
        self,
        program: Program[DecodingJob],
        signature: DecodingSignature,
        scratch: Scratch,
        request: Request,
        *,
        is_copied: bool,
    ) -> None:
        self.keys, self.values = (Pool(program, signature, scratch, side, is_copied) for side in (0, 1))
        self._arrays = [x for pool in (self.keys, self.values) for x in (pool, pool.scales) if x is not None]
        self._page_size = program.integer(lambda job: job.problem.k.shape[2])
        self._page: Callable[[Value], Value] = lambda column: request.number
        if signature.table is not None:
            table = captured(program, "page_table", signature.table, 2)
            last = program.integer(lambda job: job.problem.k.shape[0] - 1)
            # The entries were checked, but another thread may have written to the table since.
            self._page = lambda column: maximum(minimum(table.at(request.number, column).load(), last), 0)

    def locate(self, first: Value, start: Value, stop: Value) -> None:
        """Find the keys `start .. stop - 1` of the tile that begins at `first`.

        The other offsets repeat the nearest of those, so that nothing else is ever read.
        """
        key = Variable(start)
        column, slot = Variable((first + start) // self._page_size), Variable((first + start) % self._page_size)
        with while_(lambda: key.value < stop):
            page, count = self._page(column.value), minimum(self._page_size - slot.value, stop - key.value)
            with loop(0, count, _RUN) as step:
                for array in self._arrays:
                    page_stride, _, slot_stride = array.tensor.strides
                    offset = page * page_stride + (slot.value + step) * slot_stride
                    array.offsets.store(key.value + step, iota(_RUN).to(I64) * slot_stride + offset)
            key.value, column.value, slot.value = key.value + count, column.value + 1, 0
        self._pad(start, stop)

    def locate_each(self, token: Callable[[Value], Value], count: Value) -> None:
        """The same for the first `count` keys of a gathered tile."""
        with loop(0, count) as key:
            index, size = token(key).to(I32), self._page_size.to(I32)
            page = self._page((index // size).to(I64))
            for array in self._arrays:
                array.offsets.store(key, array.tensor.strides[0] * page + array.tensor.strides[2] * (index % size))
        self._pad(0, count)

    def _pad(self, start: Index, stop: Value) -> None:
        for array in self._arrays:
            array.offsets.fill(0, start, array.offsets.load(start))
            array.offsets.fill(stop, 2 * TILE, array.offsets.load(stop - 1), _RUN)
