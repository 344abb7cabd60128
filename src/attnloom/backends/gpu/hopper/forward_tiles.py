"""The tile shapes of the forward pass. The choices were measured on an H100 and an H200."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from attnloom.backends.gpu.chips import KNOWN
from attnloom.backends.gpu.hopper.bias import shared_read
from attnloom.backends.gpu.hopper.masking import pair_reads
from attnloom.backends.gpu.hopper.tiles import PART
from attnloom.backends.gpu.hopper.uniform import uniform_tiles
from attnloom.backends.gpu.variant import variant_code
from attnloom.call.problem import Problem
from attnloom.expr.nodes import SCORE, TRUE, Axes
from attnloom.schedule.cuts import cuts_of
from attnloom.schedule.grain import band_width, grain

LEAST_STRIP = 8  # the rows that one swizzle spans
_REGISTER_FILE = 512  # for one thread of each warpgroup
_MOST_REGISTERS = 248
_SHARED_MEMORY = 228 * 1024  # of a multiprocessor
_RESERVED = 2560  # for each program: 1024 by the driver, and the rest for barriers, messages and reductions
_CHUNK = 64  # the columns that one swizzle spans
_WGMMA_DEPTH = 16
_VALUE_COLUMNS = 32, 64, 80, 96, 128, 160, 192, 256  # that one or two products take
_SHORT = 512  # tokens
_THIN_BAND, _NARROW_BAND = 384, 1536  # keys for each query
_FILLING_ROWS = 2**15  # of queries. Fewer fill the chip only if items are split, which small tiles' are not
_FEW_PAIRS = 2**29
_SMALL_COSTS = {64: 105, 96: 130, 128: 145}  # by dim, a pair's time in tiles of 64 as a percentage of that in 128


@dataclass(frozen=True)
class ForwardTiles:
    dim: int  # rounded up to what a product takes
    v_width: int  # in shared memory
    v_used: int  # the columns of that which the first warpgroup's products take
    keys: int = 128
    stages: int = 2
    parts: int = 2  # of 64 queries, one for each warpgroup that runs a softmax
    heads: int = 1  # with two, the parts are the same queries of neighbours in a group
    group: int = 1  # with more, the rows are that many heads of a single query
    halves: int = 1  # of the values; with two, a follower takes the second
    programs: int = 1  # on a multiprocessor
    q_slots: int = 2
    takes_turns: bool = True
    spare_registers: int = 40  # for each thread that loads; those that compute have the rest
    out_width: int = 128  # a wider output leaves shared memory in pieces
    overlaps: bool = False  # the exponentials run during P.V, which takes a register more for each score
    holds_queries: bool = False  # in registers, which spares shared memory's bandwidth
    copies_rows: bool = False  # of keys, one by one, which takes room for their offsets
    dequantising_registers: int = 0  # for each thread of the warpgroup that 8-bit pages need

    @property
    def queries(self) -> int:
        return self.parts // self.heads * PART

    @property
    def awaits_queries(self) -> bool:
        """Whether the next item's can only be loaded once this one's last Q.K is done."""
        return self.q_slots == 1 and not self.holds_queries

    @property
    def used_rows(self) -> int:
        """Of a part."""
        return PART if self.group == 1 else self.group

    @property
    def warpgroups(self) -> int:
        return self.parts * self.halves

    @property
    def dequantises(self) -> bool:
        return self.dequantising_registers > 0

    @property
    def width(self) -> int:
        """Of q and k in shared memory."""
        return 32 if self.dim <= 32 else -(-self.dim // _CHUNK) * _CHUNK

    @property
    def piece(self) -> int:
        """Gluon's tiles are powers of two, so q and k are kept in pieces of this many columns."""
        return min(self.width & -self.width, 256)

    @property
    def segments(self) -> tuple[tuple[int, int], ...]:
        """The first column and the depth of each product that makes up Q.K."""
        found, start = [], 0
        while start < self.dim:
            found.append((start, min(self.piece, 1 << (self.dim - start).bit_length() - 1)))
            start += found[-1][1]
        return tuple(found)

    @property
    def registers_at_launch(self) -> int:
        """The single warps count as one more warpgroup. A product of 256 columns assembles only with 158 or more."""
        wanted = _MOST_REGISTERS * self.warpgroups + self.spare_registers + self.dequantising_registers
        return min(_REGISTER_FILE // self.programs, wanted) // (self.warpgroups + 1 + self.dequantises) // 8 * 8

    @property
    def registers(self) -> int:
        total = (self.warpgroups + 1 + self.dequantises) * self.registers_at_launch
        return (total - self.spare_registers - self.dequantising_registers) // self.warpgroups // 8 * 8

    @property
    def fits(self) -> bool:
        rows = self.q_slots * self.parts * PART * self.width + self.stages * self.keys * (self.width + self.v_width)
        passed = PART * self.keys * (self.halves - 1)
        size = 2 * (rows + self.warpgroups * PART * self.out_width + passed)
        size += self.keys * (self.dequantises * (self.width + self.v_width + 8) + self.copies_rows * 16)
        return (size + _RESERVED) * self.programs <= _SHARED_MEMORY


def forward_tiles(problem: Problem, for_singles: bool = False) -> ForwardTiles:
    """`for_singles` asks for those of an invariant call's requests that have one query."""
    for_singles = for_singles or (problem.invariant and not has_q_lengths(problem) and problem.q_len == 1)
    group = _rows_of_heads(problem) if for_singles else 1
    dim = -(-problem.dim // _WGMMA_DEPTH) * _WGMMA_DEPTH
    v_width = max(32, 1 << (problem.v_dim - 1).bit_length())
    copies_rows = problem.paging is not None and problem.paging.table is not None and not page_strip(problem)
    if max(dim, v_width) > 256:
        # Two stages of 32 keys are 1.3 times as fast as one of 64.
        half = max(v_width // 2, 64)
        wide = ForwardTiles(dim, 2 * half, half, 32, parts=1, halves=2, q_slots=1, takes_turns=False, overlaps=True)
        return _fitted(replace(wide, out_width=64, group=group, copies_rows=copies_rows))
    v_used = next(used for used in _VALUE_COLUMNS if used >= problem.v_dim)
    tiles = ForwardTiles(dim, v_width, v_used, out_width=min(v_width, 64 if copies_rows else 128))
    tiles = replace(tiles, copies_rows=copies_rows)
    if problem.k.dtype != problem.dtype:
        tiles = replace(tiles, dequantising_registers=40, out_width=min(v_width, 64))
    if max(dim, v_width) <= 64:  # a third warpgroup that computes makes these slower, not faster
        tiles = replace(tiles, stages=4, takes_turns=False, overlaps=not tiles.dequantises)
    elif dim > (128 if tiles.dequantises else 192) or v_width > 128:
        tiles = replace(tiles, keys=64, stages=3 if v_width <= 128 else 2)

    if tiles.dequantises and v_width > 128:  # a fourth warpgroup would leave too few `registers_at_launch`
        return _fitted(replace(tiles, parts=1, takes_turns=False, dequantising_registers=168, spare_registers=88))
    is_square = tiles.keys == PART and problem.variant.has_mask  # once heads are paired, which wastes less at its edges
    if problem.invariant:  # then the keys in a tile follow from the dims alone
        tiles = _fitted(tiles)
        if group > 1:
            return _fitted(
                replace(tiles, parts=1, group=group, takes_turns=False, stages=max(tiles.stages, 3), spare_registers=88)
            )
        wants_pairs = bool(problem.paging) or problem.q_len <= PART or is_square
        return replace(tiles, heads=1 + (wants_pairs and _pairs_heads(problem)))

    if not problem.paging and (read := shared_read(problem)) is not None:  # whose next tile waits in registers
        tiles = replace(tiles, overlaps=False)
        if v_width == 128 and dim <= 192 and problem.captures[read.attr.slot].dtype == "float32":
            tiles = replace(tiles, keys=64, stages=3)

    # Blocks of 16 leave few tiles of 64 empty, and at dim 128 those take 1.45 times as long for each pair.
    is_fine, is_narrow = PART // 2 <= grain(problem) <= PART, max(dim, v_width) <= 64
    is_small = not problem.paging and (
        (problem.kv_len <= _SHORT and _suits_small_tiles(problem, max(dim, problem.v_dim)))
        or (is_narrow and _suits_three_programs(problem))
        or (max(dim, v_width) <= 128 and (_is_thin(problem) or _is_small_pack(problem)))
    )
    wants_pairs = problem.q_len <= PART or _is_packed(problem) or is_square
    if (problem.paging or is_fine or (wants_pairs and not is_small)) and _pairs_heads(problem):
        return _fitted(replace(tiles, heads=2, keys=64) if is_fine else replace(tiles, heads=2))
    if max(dim, v_width) <= 128 and not problem.paging and (is_fine or is_small):
        # Each warpgroup is a program of its own, with its own keys.
        single = replace(tiles, keys=64, parts=1, takes_turns=False)
        if is_narrow:
            return _fitted(replace(single, programs=3, stages=3, overlaps=False, spare_registers=32))
        return _fitted(replace(single, programs=2, q_slots=1, overlaps=True, holds_queries=True))
    return _fitted(tiles)


def _suits_small_tiles(problem: Problem, dim: int) -> bool:
    """For short rows. Small tiles waste less at the ends, and three programs hide an item's first and last step."""
    has_few_steps = problem.kv_len <= 2 * PART or (problem.q_len <= _SHORT and (dim <= 32 or problem.variant.has_mask))
    if dim <= 64 and has_few_steps:
        return True
    small, large = (-(-problem.q_len // n) * -(-problem.kv_len // n) * n * n for n in (PART, 2 * PART))
    return any(dim <= widest and small * cost < 100 * large for widest, cost in _SMALL_COSTS.items())


def _suits_three_programs(problem: Problem) -> bool:
    """At dims up to 64, where they lose 3% on long plain rows. They gain at a mask's edges, and hide a score's work."""
    if pair_reads(problem.variant.score):  # which would spill
        return False
    has_mask, is_brief = problem.variant.has_mask, band_width(problem) <= _NARROW_BAND
    if (_is_packed(problem) and _fills_chip(problem)) or (has_mask and is_brief):
        return True
    is_busy = problem.variant.score is not SCORE or (problem.dropout > 0 and (has_mask or is_brief))
    return is_busy and _fills_chip(problem)


def _fills_chip(problem: Problem) -> bool:
    return problem.batch * problem.heads * problem.q_len >= _FILLING_ROWS


def _is_thin(problem: Problem) -> bool:
    """Whether the mask is a window that is mostly edges."""
    return band_width(problem) <= _THIN_BAND < problem.kv_len and not pair_reads(problem.variant.score)


def _is_packed(problem: Problem) -> bool:
    """Documents begin anywhere, so tiles with fewer queries waste less at their edges."""
    cuts = cuts_of(problem.variant.mask)
    return cuts is not None and bool(cuts.ids)


def _is_small_pack(problem: Problem) -> bool:
    """Its documents are short or its items few, and small tiles gain up to 14%. On larger packs they lose up to 9%."""
    pairs = problem.batch * problem.heads * problem.q_len * problem.kv_len
    is_small = pairs <= _FEW_PAIRS and _fills_chip(problem)
    return _is_packed(problem) and is_small and not pair_reads(problem.variant.score)


def has_q_lengths(problem: Problem) -> bool:
    return problem.paging is not None and problem.paging.q_lengths is not None


def page_strip(problem: Problem) -> int:
    """The most keys that lie together in every tile of a call with a page table; 0 if too few for a strip."""
    size = problem.k.shape[2]
    begins_anywhere = problem.invariant and cuts_of(problem.variant.mask) is not None
    return 0 if size % LEAST_STRIP or begins_anywhere else size & -size


def _rows_of_heads(problem: Problem) -> int:
    """Invariant decoding runs on this kernel too, and must read the keys once for as many heads as it can."""
    mask, score = problem.variant.mask, problem.variant.score
    is_capped_by_head = Axes.HEAD in score.axes and variant_code(problem, KNOWN["sm_90"]).is_bounded
    if Axes.HEAD in mask.axes or is_capped_by_head:
        return 1
    return max(size for size in range(1, PART + 1) if problem.group % size == 0)


def _pairs_heads(problem: Problem) -> bool:
    """Whether neighbouring heads have the same keys, and the same kind of every tile."""
    uniform = uniform_tiles(problem.variant.score, PART, PART) or TRUE
    return problem.group % 2 == 0 and Axes.HEAD not in problem.variant.mask.axes | uniform.axes


def _fitted(tiles: ForwardTiles) -> ForwardTiles:
    """Give up what matters least, until the rest fits in shared memory."""
    changes: list[dict[str, Any]] = [{"q_slots": 1}, {"out_width": min(tiles.out_width, 64)}, {"out_width": 32}]
    for change in (*changes, {"stages": 2}, {"keys": 32}):
        if not tiles.fits:
            tiles = replace(tiles, **change)
    return tiles
