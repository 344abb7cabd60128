"""Print the GPU benchmark's saved results as Markdown, with the losing rows first.

python benchmarks/gpu_report.py FILE, where FILE is from `gpu.py --json`
"""

import json
import math
import statistics
import sys

from saving import Row, save
from timing import print_head, print_row

PASSES = {"forward": 1.0, "training": 3.5}  # with their operations, in forward passes
OURS = "attnloom", "deterministic", "invariant", "triton"
_BASELINES = {"deterministic": "deterministic=False", "invariant": "invariant=False", "triton": "the default back end"}


def is_right(row, record):
    """Rounding to bfloat16 alone gives a relative error of 2e-3, and sharp logits a few times that."""
    return record.get("error", math.inf) < (1e-5 if row["case"]["dtype"] == "float32" else 2e-2)


def times(row, name):
    """{contender: ms} of those that gave the right answer."""
    records = {contender: passes.get(name, {}) for contender, passes in row["contenders"].items()}
    return {contender: record["ms"] for contender, record in records.items() if "ms" in record}


def fastest_peer(row, name):
    peers = {contender: ms for contender, ms in times(row, name).items() if contender not in OURS}
    return min(peers, key=peers.get, default=None)


def ratio(row, name):
    """The fastest peer's time over attnloom's; None if either is missing."""
    found, peer = times(row, name), fastest_peer(row, name)
    return found[peer] / found["attnloom"] if peer and "attnloom" in found else None


def summary(rows, name):
    """Softcap is left out: attnloom's tanh is the hardware's approximation, and the peers' is not."""
    ratios = [found for row in rows if row["case"]["kind"] != "softcap" and (found := ratio(row, name))]
    if not ratios:
        return None
    losing = sum(found < 0.97 for found in ratios)
    return {"rows": len(ratios), "mean": statistics.geometric_mean(ratios), "least": min(ratios), "losing": losing}


def _cells(row, name):
    found, peer = times(row, name), fastest_peer(row, name)
    if "attnloom" not in found:
        return "-", "-", "-", peer or "-"
    rate = PASSES[name] * row["operations"] / found["attnloom"] / 1e9
    return f"{found['attnloom']:.3f}", f"{rate:.0f}", f"{ratio(row, name):.2f}" if peer else "-", peer or "-"


def _print_suite(suite, rows):
    extras = [own for own in OURS[1:] if any(own in times(row, "training") for row in rows.values())]
    figures = [text for name in PASSES for text in (f"{name}, ms", "TFLOP/s", "ratio", "fastest peer")]
    print_head(suite.capitalize(), ["case", "batch x tokens, heads, dim"], [*figures, *extras])
    for title, row in sorted(rows.items(), key=lambda item: min(ratio(item[1], name) or 0 for name in PASSES)):
        found = times(row, "training")
        costs = [f"{found[own] / found['attnloom']:.2f}" if {own, "attnloom"} <= {*found} else "-" for own in extras]
        print_row(title, row["shape"], *(cell for name in PASSES for cell in _cells(row, name)), *costs)
    print()
    for name in PASSES:
        if found := summary(rows.values(), name):
            line = "{name}: geometric mean {mean:.3f}x over {rows} rows without softcap; least {least:.2f}x; {losing} under 0.97x."  # noqa: E501
            print(line.format(name=name.capitalize(), **found))


def _gaps(results):
    """{why a contender has no time: the cases}."""
    gaps = {}
    for title, row in results["rows"].items():
        for contender, passes in row["contenders"].items():
            for name, record in passes.items():
                if not {"ms", "rested_ms"} & record.keys():
                    is_wrong = "error" in record and not is_right(row, record)
                    reason = record.get("failure", "a wrong answer" if is_wrong else "no time was left")
                    gaps.setdefault(f"{contender}, {name}: {reason}", []).append(title)
    return gaps


def _machine(results):
    versions = dict(results["machine"])
    return ", ".join([versions.pop("card", "no GPU"), *(f"{name} {value}" for name, value in versions.items())])


def save_rows(path, results):
    """Softcap rows get a suite of their own, so that no mean counts them. So does the cost of each option."""
    rows = []
    for title, row in results["rows"].items():
        suite, label = "softcap" if row["case"]["kind"] == "softcap" else row["suite"], f"{title}: {row['shape']}"
        for name in PASSES:
            found, peer = times(row, name), fastest_peer(row, name)
            if "attnloom" in found:
                rows.append(Row(suite, label, name, found["attnloom"], peer or "none", found.get(peer)))
                for own, other in _BASELINES.items():
                    if own in found:
                        rows.append(Row(own, label, name, found[own], other, found["attnloom"]))
    save(path, _machine(results), rows)


def report(results):
    print(_machine(results))
    print("\nA ratio is the fastest right peer's time over attnloom's. Operations are counted on visible pairs.")
    for peer in results["missing"]:
        print(f"**{peer} is not installed, so no ratio counts it.**")
    for suite in dict.fromkeys(row["suite"] for row in results["rows"].values()):
        _print_suite(suite, {title: row for title, row in results["rows"].items() if row["suite"] == suite})
    print()
    for title, row in results["rows"].items():
        if row["case"]["dtype"] == "float32":
            errors = {name: passes.get("training", {}).get("error") for name, passes in row["contenders"].items()}
            print(f"- {title}, errors against float64:", ", ".join(f"{x} {e:.1e}" for x, e in errors.items() if e))
    for reason, titles in sorted(_gaps(results).items()):
        print(f"- {reason} ({', '.join(titles)})")


if __name__ == "__main__":
    with open(sys.argv[1]) as file:
        report(json.load(file))
