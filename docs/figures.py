"""Redraws the manual's pictures: two pages' from their own code, and the one of tiles."""

import contextlib
import re
from pathlib import Path

import numpy as np
from matplotlib import pyplot

from attnloom import masks

DOCS = Path(__file__).parent


def save(axes, name: str) -> None:
    axes.set_title("")
    axes.figure.savefig(DOCS / "figures" / name, dpi=72, bbox_inches="tight", metadata={"Software": None})
    pyplot.close(axes.figure)


def main() -> None:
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
