"""Writes the figures in `benchmarks/results` into the manual, between comments that name what goes there.

    <!-- means cpu: peers, peak -->    the geometric mean and the worst row of those suites of cpu.json
    <!-- end -->

`rows` gives every row instead, and `costs` the times of rows that have no peer. A suite is named by how it begins. The
first line under the comment says how and where the figures were taken.
"""

import json
import re
from pathlib import Path
from statistics import geometric_mean

ROOT = Path(__file__).parents[1]
PAGES = ROOT / "README.md", ROOT / "docs/performance.md"
_BLOCK = re.compile(r"(<!-- (means|rows|costs) ([\w-]+): ([^>]*?) -->\n).*?(<!-- end -->)", re.S)


def load(name: str, suites: list[str]) -> tuple[str, list[dict]]:
    """How the rows were taken, and those of the suites. Each row with a peer gets its `ratio`."""
    saved = json.loads((ROOT / "benchmarks/results" / f"{name}.json").read_text())
    rows = [row for suite in suites for row in saved["rows"] if row["suite"].startswith(suite)]
    if not rows:
        raise LookupError(f"{name}.json has none of the suites {suites}")
    rows = [row | {"ratio": row["peer_ms"] and row["peer_ms"] / row["ms"]} for row in rows]
    return f"`{saved['command']}`, on {saved['machine']}.", rows


def grouped(rows: list[dict], *keys: str) -> dict[tuple, list[dict]]:
    groups: dict[tuple, list[dict]] = {}
    for row in rows:
        groups.setdefault(tuple(row[key] for key in keys), []).append(row)
    return groups


def table(head: list[str], lines: list[list[str]]) -> str:
    is_figure = [all(re.fullmatch(r"[\d.,]*x?", cell) for cell in column) for column in zip(*lines, strict=True)]
    rule = ["--:" if figure else "---" for figure in is_figure]
    return "\n".join(f"| {' | '.join(line)} |" for line in (head, rule, *lines))


def means(rows: list[dict]) -> str:
    lines = []
    for (suite, step), own in grouped([row for row in rows if row["ratio"]], "suite", "step").items():
        worst, mean = min(own, key=lambda row: row["ratio"]), geometric_mean(row["ratio"] for row in own)
        figures = str(len(own)), f"{mean:.2f}x", f"{worst['ratio']:.2f}x"
        lines.append([f"{suite}, {step}", *figures, f"{worst['title']}, against {worst['peer']}"])
    return table(["Suite", "Rows", "Mean", "Worst", "The worst row"], lines)


def every_row(rows: list[dict]) -> str:
    """A case's steps stand side by side, so each case must have them all."""
    lines = [
        [title, *(cell for row in own for cell in (f"{row['ms']:.3g}", f"{row['ratio']:.2f}x {row['peer']}"))]
        for (title,), own in grouped(rows, "title").items()
    ]
    steps = (cell for (step,) in grouped(rows, "step") for cell in (f"{step.capitalize()}, ms", "Speed"))
    return table(["Case", *steps], lines)


def costs(rows: list[dict]) -> str:
    lines = [[title, *(f"{row['ms'] / 1e3:.1f}" for row in own)] for (title,), own in grouped(rows, "title").items()]
    return table(["Case", *(f"{step.capitalize()}, s" for (step,) in grouped(rows, "step"))], lines)


def filled(page: Path) -> str:
    def block(match: re.Match) -> str:
        opening, kind, name, suites, closing = match.groups()
        method, rows = load(name, suites.split(", "))
        text = {"means": means, "rows": every_row, "costs": costs}[kind](rows)
        return f"{opening}\n{method}\n\n{text}\n\n{closing}"

    return _BLOCK.sub(block, page.read_text())


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(filled(page))
