"""The one form in which benchmarks save their results. `docs/performance.py` writes the manual's tables from it."""

import json
import sys
from pathlib import Path
from typing import NamedTuple


class Row(NamedTuple):
    suite: str  # rows that are averaged together, such as "models" or "seed 7"
    title: str
    step: str  # "forward", "training" and so on
    ms: float  # or another cost, with the peer's in the same unit
    peer: str  # the fastest one that was right, or what the time is set against
    peer_ms: float | None


def save(path: Path | str, machine: str, rows: list[Row]) -> None:
    """`machine` names the hardware and the releases."""
    script, *arguments = sys.argv
    kept = [x for i, x in enumerate(arguments) if not {"--save", "--json"} & {x, arguments[i - 1] if i else ""}]
    head = {"command": " ".join(["python", f"benchmarks/{Path(script).name}", *kept]), "machine": machine}
    lines = ",\n".join(
        json.dumps(row._replace(ms=_rounded(row.ms), peer_ms=row.peer_ms and _rounded(row.peer_ms))._asdict())
        for row in rows
    )
    Path(path).write_text(f'{json.dumps(head)[:-1]}, "rows": [\n{lines}\n]}}\n')


def _rounded(ms: float) -> float:
    return float(f"{ms:.4g}")
