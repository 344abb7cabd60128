"""Redraws the manual's pictures: two pages' from their own code, the one of tiles, and the chart from its tables."""

import contextlib
import re
import textwrap
from pathlib import Path

import numpy as np
from matplotlib import pyplot

from attnloom import masks

DOCS = Path(__file__).parent
CHARTED = (
    *("dense, 8k", "causal, 8k", "causal, 8k, dim 64", "documents", "window", "softcap"),
    *("prefix LM, documents", "block diffusion", "ALiBi"),
)


def save(axes, name: str) -> None:
    axes.set_title("")
    axes.figure.savefig(DOCS / "figures" / name, dpi=72, bbox_inches="tight", metadata={"Software": None})
    pyplot.close(axes.figure)


def chart() -> None:
    """Each contender's speed over attnloom's, from the table of forward + backward times on the GPU."""
    table = (DOCS / "performance.md").read_text().split("### Forward + backward")[1].split("\n\n")[1]
    (_, _, _, *peers), _, *rows = ([x.strip() for x in line.split("|")[1:-1]] for line in table.splitlines())
    rows = [row for row in rows if row[0] in CHARTED]
    axes = pyplot.subplots(figsize=(11, 3.8))[1]
    colours = {"attnloom": "#1f5fbf", "FA4": "#e69f00", "cuDNN": "#009e73", "Flex": "#999999", "Flex on FA4": "#cc79a7"}
    for place, (_, _, rate, *ratios) in enumerate(rows):
        rates = {"attnloom": float(rate)}
        rates |= {name: float(rate) / float(x) for name, x in zip(peers, ratios, strict=True) if x and name in colours}
        for number, (name, height) in enumerate(rates.items()):
            axes.bar(place + (number - (len(rates) - 1) / 2) * 0.27, height, 0.25, color=colours[name])
    axes.set_xticks(range(len(rows)), [textwrap.fill(row[0], 11) for row in rows])
    axes.set_ylabel("TFLOP/s on visible pairs")
    axes.spines[["top", "right"]].set_visible(False)
    handles = [pyplot.Rectangle((0, 0), 1, 1, color=colour) for colour in colours.values()]
    title = "Forward + backward on an H100, bfloat16"
    axes.legend(handles, colours, ncols=5, frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), title=title)
    save(axes, "speed.png")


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
    chart()
    with contextlib.chdir(DOCS / "figures"):
        exec("\n".join(re.findall(r"```python\n(.*?)```", (DOCS / "pretrained.md").read_text(), re.S)), {})


if __name__ == "__main__":
    main()
