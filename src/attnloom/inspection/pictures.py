"""Pictures of masks and scores: as text, as a PNG in notebooks, and with matplotlib."""

from __future__ import annotations

import abc
import struct
import zlib
from typing import Any

import numpy as np

from attnloom.arrays import library_of
from attnloom.expr.evaluate import Evaluator
from attnloom.expr.lowering import lower, wide_slots
from attnloom.expr.nodes import BATCH, HEAD, KV_INDEX, Q_INDEX, SCORE, SMALL, Type
from attnloom.expr.stock import PAINTERS, number_argument
from attnloom.expr.tracing import Function, Role, trace
from attnloom.expr.variant import ALL_VISIBLE, UNCHANGED, Traced, gather, scalar_node
from attnloom.schedule.tiles import Grid, Tiles

_TEXT_CELLS, _IMAGE_CELLS, _IMAGE_PIXELS = 40, 128, 384  # along the longer side; a cell must span several pixels
_SAMPLES = 7  # along each side of a cell; odd, so that it does not keep step with a dilation
_SCAN_LIMIT = 2**30  # pairs tested for one picture: all of 32k x 32k, in a few seconds
_PAPER, _TINT, _INK, _WARM, _GREY = np.array(
    [(245, 245, 242), (243, 176, 72), (31, 84, 140), (178, 54, 44), (128, 128, 128)], float
)


class Picture(abc.ABC):
    """Queries run down and keys across. A long side is drawn in cells of several tokens."""

    def __init__(
        self, function: Function, role: Role, lengths: tuple[int, int], b: int, h: int, q_offset: int, tile: int
    ) -> None:
        for name, value in {"q_len": lengths[0], "kv_len": lengths[1], "tile": tile}.items():
            if number_argument(name, value, above=0) > SMALL:
                raise ValueError(f"{name} may be at most {SMALL}, but is {value}.")
        self._b, self._h = (number_argument(name, value, above=-1) for name, value in (("b", b), ("h", h)))
        self._title, self._lengths, self._tile = repr(function), lengths, tile
        traced = trace(function, role)
        offsets = (Traced(scalar_node(0, Type.INT), (int(x),)) for x in (number_argument("q_offset", q_offset), 0))
        parts = (traced, UNCHANGED) if role is Role.MASK else (ALL_VISIBLE, traced)
        variant, scalars, arrays = gather(*parts, ALL_VISIBLE, *offsets)
        self._variant = lower(variant, wide_slots(scalars))
        self._evaluate = Evaluator(scalars, [library_of(x).to_numpy(x) for x in arrays])

    @abc.abstractmethod
    def _cells(self, cell: tuple[int, int]) -> np.ndarray:
        """One number for each cell."""

    @abc.abstractmethod
    def _text(self, cells: np.ndarray, cell: tuple[int, int]) -> str: ...

    @abc.abstractmethod
    def _colours(self, cells: np.ndarray) -> np.ndarray: ...

    @abc.abstractmethod
    def _add_key(self, axes: Any, cells: np.ndarray, cell: tuple[int, int]) -> None: ...

    def _cell(self, most: int) -> tuple[int, int]:
        """The fewest whole tiles along each side that leave at most `most` cells."""
        rows, columns = (self._tile * -(-length // (most * self._tile)) for length in self._lengths)
        return rows, columns

    def _samples(self, cell: tuple[int, int], count: int) -> tuple[np.ndarray, np.ndarray]:
        """Query and key indices spread over each cell, which broadcast to `[row, sample, column, sample]`."""
        sides = []
        for length, size in zip(self._lengths, cell, strict=True):
            starts, points = np.arange(0, length, size)[:, None], min(count, size)
            sides.append(starts + (np.minimum(size, length - starts) * (np.arange(points) + 0.5) // points).astype(int))
        return sides[0][:, :, None, None], sides[1][None, None]

    def __repr__(self) -> str:
        cell = self._cell(_TEXT_CELLS)
        return self._text(self._cells(cell), cell)

    def _repr_png_(self) -> bytes:
        colours = self._colours(self._cells(self._cell(_IMAGE_CELLS)))
        zoom = -(-_IMAGE_PIXELS // max(colours.shape[:2]))
        pixels = colours.repeat(zoom, 0).repeat(zoom, 1)
        if zoom >= 8:
            pixels[zoom - 1 :: zoom] = pixels[:, zoom - 1 :: zoom] = 255
        return _png(pixels)

    def plot(self, axes: Any = None) -> Any:
        """Draw on matplotlib axes, new ones by default, and return them."""
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError("plot needs matplotlib. Install it, or use draw, which needs nothing.") from error
        axes = axes or pyplot.subplots(figsize=(5.5, 4), layout="constrained")[1]
        cell = self._cell(_IMAGE_CELLS)
        cells = self._cells(cell)
        bottom, right = np.multiply(cells.shape, cell) - 0.5
        aspect = "equal" if max(self._lengths) <= 4 * min(self._lengths) else "auto"
        # On small axes the nearest cell would skip some, and the frame would cover the outermost.
        image = {"extent": (-0.5, right, bottom, -0.5), "aspect": aspect, "interpolation": "antialiased"}
        axes.imshow(self._colours(cells), **image)
        axes.spines[:].set_position(("outward", 2))
        axes.set(xlabel="key", ylabel="query", xlim=(-0.5, self._lengths[1] - 0.5), ylim=(self._lengths[0] - 0.5, -0.5))
        axes.locator_params(integer=True, nbins=4)
        axes.set_title(self._title, fontsize="medium", wrap=True)
        self._add_key(axes, cells, cell)
        return axes


class MaskPicture(Picture):
    """A cell is 0 if empty and 1 if full. A partial cell lies between, at the sampled share of visible pairs."""

    def __init__(self, mask: Function, lengths: tuple[int, int], b: int, h: int, q_offset: int, tile: int) -> None:
        super().__init__(mask, Role.MASK, lengths, b, h, q_offset, tile)

    def _cells(self, cell: tuple[int, int]) -> np.ndarray:
        grid = Grid(self._variant.mask, self._evaluate, self._lengths, cell, self._b, self._h)
        tiles, share = grid.visited(scan=False), grid.visible(*self._samples(cell, _SAMPLES)).mean((1, 3))
        is_mixed = share[tiles.q, tiles.kv] % 1 > 0  # which proves a cell partial
        mixed, others = (Tiles(*(x[chosen] for x in tiles)) for chosen in (is_mixed, ~is_mixed))
        if grid.scan_cost(others) <= _SCAN_LIMIT:
            others = grid.scanned(others)
        cells = np.zeros(grid.counts)
        for q, kv, full in mixed, others:
            cells[q, kv] = np.where(full, 1, share[q, kv].clip(0.01, 0.99))
        return cells

    def _text(self, cells: np.ndarray, cell: tuple[int, int]) -> str:
        marks = np.array(list(".-+*#"))[np.digitize(cells, [0.005, 0.25, 0.75, 0.995])]
        key = f"\n{cell[0]} x {cell[1]} pairs each: . empty  - + * partial  # full"
        return "\n".join(map(" ".join, marks)) + (key if cell != (1, 1) else "")

    def _colours(self, cells: np.ndarray) -> np.ndarray:
        share = cells[..., None]
        partial = _TINT + (_WARM - _TINT) * share * 0.6
        return np.asarray(np.where(share == 0, _PAPER, np.where(share == 1, _INK, partial)), np.uint8)

    def _add_key(self, axes: Any, cells: np.ndarray, cell: tuple[int, int]) -> None:
        from matplotlib.patches import Patch

        names = {"visible": 1, "hidden": 0} if cell == (1, 1) else {"full": 1, "partial": 0.3, "empty": 0}
        colours = self._colours(np.array(list(names.values()))) / 255
        patches = [Patch(facecolor=x, edgecolor="0.7", label=name) for name, x in zip(names, colours, strict=True)]
        title = None if cell == (1, 1) else f"{cell[0]} x {cell[1]}"
        axes.legend(handles=patches, title=title, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


class ScorePicture(Picture):
    """A cell shows what the given score becomes at its middle pair."""

    def __init__(self, function: Function, lengths: tuple[int, int], b: int, h: int, q_offset: int, score: float):
        super().__init__(function, Role.SCORE, lengths, b, h, q_offset, 1)
        self._score = number_argument("score", score, Type.FLOAT)

    def _cells(self, cell: tuple[int, int]) -> np.ndarray:
        q_idx, kv_idx = self._samples(cell, 1)
        known = {SCORE: self._score, BATCH: self._b, HEAD: self._h, Q_INDEX: q_idx, KV_INDEX: kv_idx}
        values = self._evaluate([self._variant.score], {leaf: np.asarray(x) for leaf, x in known.items()})[0]
        return np.broadcast_to(values, (len(q_idx), 1, kv_idx.shape[2], 1))[:, 0, :, 0]

    @staticmethod
    def _range(cells: np.ndarray) -> tuple[float, float]:
        finite = cells[np.isfinite(cells)]
        return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)

    def _text(self, cells: np.ndarray, cell: tuple[int, int]) -> str:
        if cell == (1, 1) and cells.shape[1] <= 16:
            numbers = [[f"{x + 0.0:.3g}" for x in row] for row in cells.tolist()]
            width = max(len(x) for row in numbers for x in row)
            return "\n".join(" ".join(x.rjust(width) for x in row) for row in numbers)
        low, high = self._range(cells)
        marks = np.array(list("0123456789"))[np.digitize(cells, np.linspace(low, high, 11)[1:-1])]
        marks[~np.isfinite(cells)] = "."
        key = f"{cell[0]} x {cell[1]} pairs each: 0 is {low:.3g}, 9 is {high:.3g}, . is not finite"
        return "\n".join([*map(" ".join, marks), key])

    def _colours(self, cells: np.ndarray) -> np.ndarray:
        level = cells[..., None] / (max(map(abs, self._range(cells))) or 1)
        with np.errstate(invalid="ignore"):
            shade = _PAPER + abs(level) * (np.where(level < 0, _INK, _WARM) - _PAPER)
        return np.asarray(np.where(np.isfinite(level), shade, _GREY), np.uint8)

    def _add_key(self, axes: Any, cells: np.ndarray, cell: tuple[int, int]) -> None:
        from matplotlib import cm, colors

        low, high = self._range(cells)
        scale = colors.ListedColormap(self._colours(np.linspace(low, high, 128)) / 255)
        axes.figure.colorbar(cm.ScalarMappable(colors.Normalize(low, high), scale), ax=axes)


def _png(pixels: np.ndarray) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 8, 2, 0, 0, 0)  # 8-bit RGB
    rows = b"".join(b"\0" + row.tobytes() for row in pixels)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


PAINTERS.update({Role.MASK: MaskPicture, Role.SCORE: ScorePicture})
