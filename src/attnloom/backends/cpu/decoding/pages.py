"""Where a request's keys and values lie, and how what is stored becomes float32."""

from __future__ import annotations

from collections.abc import Callable

from attnloom.backends.cpu.decoding.job import FIRST_CAPTURE, DecodingJob, DecodingSignature, Stored, scales_of
from attnloom.backends.cpu.decoding.requests import Request, captured
from attnloom.backends.cpu.launch import Program, Tensor
from attnloom.backends.cpu.memory import LINE, Pointer, Scratch
from attnloom.backends.cpu.module import current
from attnloom.backends.cpu.products import Row, Source
from attnloom.backends.cpu.signature import TILE
from attnloom.backends.cpu.vector import (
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
    while_,
)
from attnloom.call.problem import Spec

_RUN = 8  # keys located at once
_COPY_AHEAD = 8


class Located:
    """An array of `[page, kv_head, slot, ...]`, with the offset of each key of the tile and of the next."""

    def __init__(self, tensor: Tensor, scratch: Scratch) -> None:
        self.tensor, self.offsets = tensor, scratch.array("key offsets", I64, 2 * TILE + _RUN)

    def of_head(self, kv_head: Value) -> Pointer:
        return self.tensor.pointer.offset(kv_head * self.tensor.strides[1])


class Pool(Located):
    """The keys or the values. A number is what `decoded` gives, times `scale`."""

    def __init__(self, program: Program[DecodingJob], scratch: Scratch, stored: Stored, side: int, dim: int) -> None:
        """`side` is 0 for the keys and 1 for the values."""

        def spec(job: DecodingJob) -> Spec:
            return job.problem.v if side else job.problem.k

        self._is_float8, self._is_scaled = stored.dtype == "float8_e4m3fn", stored.is_scaled
        dtype = "int8" if self._is_float8 else stored.dtype
        super().__init__(program.tensor("kv"[side], 1 + side, dtype, 3, spec), scratch)
        self.dim, self.line = dim, LINE // self.tensor.pointer.kind.size
        self.is_paired = dtype == "bfloat16"
        self._factor = program.real(lambda job: scales_of(job.problem)[side].factor * (256 if self._is_float8 else 1))
        self.scales = None
        if stored.scales is not None:
            slot, scale_dtype = stored.scales

            def scales_spec(job: DecodingJob) -> Spec:
                page, slot, head = scales_of(job.problem)[side].strides
                return Spec(spec(job).shape[:3], (page, head, slot), scale_dtype)

            self.scales = Located(program.tensor("scales", FIRST_CAPTURE + slot, scale_dtype, 3, scales_spec), scratch)

    def decoded(self, stored: Value) -> Value:
        if not self._is_float8:
            return stored.to(F32)
        # Moved into a float16, it is 256 times too small. Of the sign's two copies, the lower one must become the top
        # bit of the exponent: 0, or 1 for a NaN, which is the only number whose increment carries that far.
        bits = stored.to(I16) << 7
        return (bits ^ ((bits + 0x80) & 0x4000)).view(F16).to(F32)

    def registers(self, token: Pointer, first: Index, count: int, lanes: int) -> list[Value]:
        """Two registers of features, zero past `count`. If `is_paired`, they hold the even ones and the odd ones."""
        stored = token.load(first, count).padded(2 * lanes)
        if self.is_paired:  # one operation for each register, where keeping the order takes two
            words = stored.view(I32)
            return [(words << 16).view(F32), (words & -0x10000).view(F32)]
        numbers = self.decoded(stored)
        return [numbers[:lanes], numbers[lanes:]]

    def prefetch(self, token: Pointer, first: Index, count: int) -> None:
        for feature in range(0, count, self.line):
            token.prefetch(first + feature, current().target.stream_level)

    def scale(self, kv_head: Value, key: Value) -> Value:
        if self.scales is None:
            return self._factor
        return self.scales.of_head(kv_head).load(self.scales.offsets.load(key)).to(F32) * self._factor

    def source(self, kv_head: Value) -> Source:
        """The tile's tokens, for a tile step."""
        head = self.of_head(kv_head)

        def of_token(key: Value) -> Row:
            token, later = (head.offset(self.offsets.load(key + ahead)) for ahead in (0, _COPY_AHEAD))
            scale = self.scale(kv_head, key)

            def features(first: Index, lanes: int) -> Value:
                self.prefetch(later, first, lanes)
                return self.decoded(token.load(first, lanes)) * scale if self._is_scaled else token.load(first, lanes)

            return features

        return of_token


class Pages:
    def __init__(
        self, program: Program[DecodingJob], signature: DecodingSignature, scratch: Scratch, request: Request
    ) -> None:
        self.keys = Pool(program, scratch, signature.k, 0, signature.core.dim)
        self.values = Pool(program, scratch, signature.v, 1, signature.core.v_dim)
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
        for array in self._arrays:
            array.offsets.fill(0, start, array.offsets.load(start))
            array.offsets.fill(stop, 2 * TILE, array.offsets.load(stop - 1), _RUN)
