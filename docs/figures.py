"""Redraws the manual's pictures: two pages' from their own code, the one of tiles, and the one of speeds."""

import contextlib
import re
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from matplotlib import pyplot
from performance import grouped, load

from attnloom import masks

DOCS = Path(__file__).parent


def save(axes, name: str) -> None:
    axes.set_title("")
    axes.figure.savefig(DOCS / "figures" / name, dpi=72, bbox_inches="tight", metadata={"Software": None})
    pyplot.close(axes.figure)


def speed_lines() -> dict[str, list[dict]]:
    """The rows on each line of the picture."""
    sparse = grouped(load("gpu_sparse_peers", ["sparse"])[1], "title", "peer")
    return {
        "Dense: public models' shapes, vs FA4, cuDNN or SDPA": load("gpu", ["models"])[1],
        "Dense: shapes from a new seed, likewise": load("gpu", ["seed"])[1],
        **{f"{title}, vs {peer}": rows for (title, peer), rows in sparse.items()},
        "Paged serving steps, vs FA3 or FlashMLA": load("gpu_decoding", ["serving", "seed"])[1],
        "The same, vs cuDNN without pages": load("gpu_decoding", ["contiguous"])[1],
    }


def draw_speeds() -> None:
    lines, (figure, axes) = speed_lines(), pyplot.subplots(figsize=(9.5, 3.6), layout="constrained")
    for shift, name, colour in (-0.18, "forward", "C0"), (0.18, "training", "C1"):
        for place, rows in enumerate(lines.values()):
            own = [row["ratio"] for row in rows if row["ratio"] and (row["step"] == "training") == (name == "training")]
            if own:
                axes.scatter(own, [place + shift] * len(own), 12, colour, alpha=0.35, linewidths=0)
                axes.scatter(geometric_mean(own), place + shift, 45, colour, "D", label=None if place else name)
    ticks = 0.5, 0.75, 1, 1.5, 2, 3, 5, 10
    axes.set(xscale="log", xlabel="The peer's time over attnloom's, on an H100: each shape, and the mean")
    axes.set_xticks(ticks, [f"{x}x" for x in ticks])
    axes.set_yticks(range(len(lines)), lines)
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    figure.savefig(DOCS / "figures/speed.png", dpi=96, metadata={"Software": None})


def main() -> None:
    draw_speeds()
    names: dict = {}
    for code, picture in re.findall(
        r"```python\n(.*?)```\n(?:\n!\[.*?\]\(figures/(.*?)\))?", (DOCS / "gallery.md").read_text(), re.S
    ):
        exec(code, names)
        if picture:
            save(names["variant"].plot(32, 32, ax=pyplot.subplots(figsize=(3.6, 3))[1]), picture)
    ids = np.repeat(np.arange(5), [300_000, 50_000, 400_000, 100_000, 150_000])
    _, (left, right) = pyplot.subplots(1, 2, figsize=(11, 3.6), layout="constrained")
    masks.sliding_window(600).plot(2048, 2048, tile=128, ax=left).set_title("")
    save((masks.documents(ids) & masks.sliding_window(200_000)).plot(10**6, 10**6, ax=right), "tiles.png")
    with contextlib.chdir(DOCS / "figures"):
        exec("\n".join(re.findall(r"```python\n(.*?)```", (DOCS / "pretrained.md").read_text(), re.S)), {})


if __name__ == "__main__":
    main()
