"""The launch of `statistics`. Inputs: q, k, k again, sinks, captures. Outputs: max_score, entropy, key_mass.

A panel sweeps its keys twice: for each row's maximum and sum, and then for the weights. Panels add to a key's mass in
fixed point, so that their order does not change its bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from attnloom.backends.cpu.elementary import exp2_weight, log2
from attnloom.backends.cpu.forward import FIRST_CAPTURE, ForwardJob, each_panel, sink_of
from attnloom.backends.cpu.launch import Program
from attnloom.backends.cpu.module import writing
from attnloom.backends.cpu.panels import Panel
from attnloom.backends.cpu.signature import TILE, Signature
from attnloom.backends.cpu.softmax import QueryBlocks, Scales, apply_score, block_stack, write_lanes
from attnloom.backends.cpu.sweep import Patch, Tile, TileBuffer
from attnloom.backends.cpu.vector import (
    F32,
    I64,
    Value,
    Variable,
    constant,
    fma,
    fold,
    loop,
    maximum,
    when,
    where,
)

_MAX, _SUM, _SHIFT, _LOG_TOTAL, _ENTROPY, _IS_ROW = range(6)
_NOT_A_NUMBER = -(2**63)  # a bit that no sum reaches
_LEAST_POWER = -200.0  # of 2. Its weight is 0, as that of -inf is, but their product is not NaN


def max_blocks(signature: Signature) -> int:
    return signature.max_blocks(signature.dim)


class _Masses:
    """One head's keys, in fixed point. A mass is at most the number of queries."""

    def __init__(self, program: Program[ForwardJob], head: Value) -> None:
        """`head` counts through the batch."""
        self.count = program.integer(lambda job: job.problem.kv_len)
        everyone = program.shared("masses", I64, lambda job: math.prod(job.problem.key_mass.shape))
        self.words, self._one = (
            everyone.offset(head * self.count),
            program.integer(lambda job: 2**62 // job.problem.q_len).to(F32),
        )

    def add(self, key: Value, mass: Value) -> None:
        is_number = mass < math.inf
        with when(is_number & (mass > 0.0)):
            self.words.atomic("add", key, (mass * self._one).to(I64), "monotonic")
        with when(~is_number):
            self.words.atomic("or", key, _NOT_A_NUMBER, "monotonic")

    def read(self, key: Value) -> Value:
        word = self.words.load(key)
        return where(word < 0, math.nan, word.to(F32) / self._one)


def write_statistics(signature: Signature) -> Program[ForwardJob]:
    position = FIRST_CAPTURE + signature.capture_count
    with writing(signature.module()) as module:
        program: Program[ForwardJob] = Program(module, position + 3)
        with program.phase(lambda job: job.problem.batch * job.problem.heads) as worker, worker.tasks() as task:
            masses = _Masses(program, task)
            masses.words.fill(0, masses.count, 0)

        with each_panel(program, signature, FIRST_CAPTURE, max_blocks(signature)) as (panel, head):
            sweeps = _Sweeps(panel)
            sweeps.sum_rows()
            sweeps.normalise()
            sweeps.weigh(head)
            max_score, entropy = (
                panel.row_of(program.tensor(label, position + number, "float32", 3, lambda job: job.problem.lse))
                for number, label in enumerate(("max_score", "entropy"))
            )
            with loop(0, panel.sweep.block_count) as block:
                largest, nats = (sweeps.state.of(block).load(line, 0, signature.block) for line in (_MAX, _ENTROPY))
                write_lanes(panel.sweep, block, (largest, max_score), (nats, entropy))

        with program.phase(lambda job: job.problem.batch * job.problem.heads) as worker, worker.tasks() as task:
            masses, heads = _Masses(program, task), program.integer(lambda job: job.problem.heads)
            key_mass = program.tensor("key_mass", position + 2, "float32", 3, lambda job: job.problem.key_mass)
            with loop(0, masses.count) as key:
                key_mass.at(task // heads, task % heads, key).store(0, masses.read(key))
        program.finish()
    return program


class _Sweeps:
    """Logits are held transposed, with a row in each lane, as in the forward pass."""

    def __init__(self, panel: Panel) -> None:
        self._panel, self._sweep, self._lanes = panel, (sweep := panel.sweep), panel.sweep.signature.block
        self._scales, self._degree = Scales.of(sweep.program, sweep.signature), sweep.signature.exp2_degree
        self._keys = TileBuffer(sweep.products, sweep.scratch, "keys", sweep.signature.dim, is_summed=False)
        self._queries = QueryBlocks(sweep, panel.queries)
        self._logits = sweep.scratch.matrix("logits", F32, TILE, self._lanes)
        self.state = block_stack(sweep, "row values", 6)
        with loop(0, sweep.block_count) as block:
            for line, neutral in ((_MAX, -math.inf), (_SUM, 0.0), (_ENTROPY, 0.0), (_IS_ROW, 0.0)):
                self.state.of(block).store(line, 0, constant(neutral, F32, self._lanes))
            with sweep.each_row(block) as (lane, _):
                self.state.of(block).store(_IS_ROW, lane, 1.0)

    @contextmanager
    def _patches(self, tile: Tile, begin: Callable[[], None] = lambda: None) -> Iterator[Patch]:
        """Each comes with its logits. `begin` precedes the first."""
        sweep = self._sweep

        def load() -> None:
            self._panel.load_each(tile, [(self._keys, self._panel.keys)])
            begin()

        with sweep.patches(tile, load) as patch:
            with when(patch.is_first):
                self._queries.load(patch.block)
            operands = self._logits.at(patch.start), self._keys.by_feature(patch.start), self._queries.of(patch.block)
            shape = patch.size, self._lanes, sweep.signature.dim
            sweep.products.multiply(*operands, shape, adds=False, meanwhile=sweep.lookahead.among_keys)
            apply_score(sweep, patch, self._logits, self._scales)
            sweep.hide(self._logits, patch)
            yield patch

    def sum_rows(self) -> None:
        with self._sweep.tiles() as tile, self._patches(tile) as patch:
            state, binary = self.state.of(patch.block), self._scales.binary
            row_max = Variable(old_max := state.load(_MAX, 0, self._lanes))
            with loop(patch.start, patch.stop, 4) as key:
                a, b, c, d = (self._logits.load(key + line, 0, self._lanes) for line in range(4))
                row_max.value = maximum(maximum(maximum(a, b), maximum(c, d)), row_max.value)
            shift, total = _shift(row_max.value), Variable(constant(0, F32, self._lanes))
            with loop(patch.start, patch.stop, 2) as key:
                a, b = (
                    exp2_weight((self._logits.load(key + line, 0, self._lanes) - shift) * binary, self._degree)
                    for line in (0, 1)
                )
                total.value += a + b
            state.store(_MAX, 0, row_max.value)
            state.store(
                _SUM, 0, fma(state.load(_SUM, 0, self._lanes), exp2_weight((old_max - shift) * binary), total.value)
            )

    def normalise(self) -> None:
        """Find what turns a row's logits into weights, and turn its maximum into a score."""
        sweep, scales = self._sweep, self._scales
        with loop(0, sweep.block_count) as block:
            sink = sink_of(sweep.program, sweep.rows.head(block * self._lanes, self._lanes)) * scales.inverse
            state = self.state.of(block)
            row_max, row_sum = (state.load(line, 0, self._lanes) for line in (_MAX, _SUM))
            shift = _shift(maximum(row_max, sink))
            of_keys, of_sink = (exp2_weight((x - shift) * scales.binary) for x in (row_max, sink))
            state.store(_SHIFT, 0, shift)
            state.store(_LOG_TOTAL, 0, where(row_sum.equals(0.0), 0.0, log2(fma(row_sum, of_keys, of_sink))))
            state.store(_MAX, 0, where(row_sum.equals(row_sum), row_max * scales.natural, row_sum))

    def weigh(self, head: Value) -> None:
        """`head` is the panel's first, counted through the batch."""
        sweep, lanes, mixes_heads = self._sweep, self._lanes, self._sweep.signature.mixes_heads
        # A key's weights: summed over the blocks, or with each row apart where rows are of several heads.
        columns = sweep.scratch.matrix("columns", F32, TILE, lanes * (sweep.max_blocks if mixes_heads else 1))
        with sweep.tiles() as tile:
            with self._patches(tile, lambda: columns.pointer.fill(0, tile.size * columns.stride, 0, lanes)) as patch:
                state, own = self.state.of(patch.block), columns.at(0, patch.block * lanes if mixes_heads else 0)
                shift, log_total, is_row = (state.load(line, 0, lanes) for line in (_SHIFT, _LOG_TOTAL, _IS_ROW))
                total = Variable(constant(0, F32, lanes))
                with loop(*patch.seen) as key:
                    power = fma(self._logits.load(key, 0, lanes) - shift, self._scales.binary, -log_total)
                    weight = where(is_row > 0.0, exp2_weight(power, self._degree), 0.0)
                    total.value = fma(weight, maximum(_LEAST_POWER, power), total.value)
                    own.at(key).pointer.add(0, weight)
                state.at(_ENTROPY).pointer.add(0, total.value * -math.log(2))
            heads = sweep.program.integer(lambda job: job.cut.heads)
            with when(sweep.was_seen), loop(0, heads) as member:
                masses = _Masses(sweep.program, head + member)
                with loop(0, tile.size) as key:
                    mass = Variable(0.0 if mixes_heads else fold(columns.load(key, 0, lanes)))
                    if mixes_heads:
                        with loop(member, sweep.rows.size, heads) as row:
                            mass.value += columns.load(key, row)
                    masses.add(sweep.token(tile.first + key), mass.value)


def _shift(row_max: Value) -> Value:
    """A row that has seen nothing must not get inf - inf."""
    return where(row_max.equals(-math.inf), 0.0, row_max)
