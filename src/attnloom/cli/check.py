"""List devices and back ends, and test each against float64.

Each back end runs in a child process, so a crash or a hang costs one case. The exit status is 1 if any case failed.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from attnloom.backends.registry import BACKENDS
from attnloom.cli.children import ChildError, answers
from attnloom.cli.frameworks import FRAMEWORKS, installed
from attnloom.cli.sample import CASES
from attnloom.frontends.cores import usable_cores

CHILD = [sys.executable, "-m", "attnloom.cli.sample"]


class Target(NamedTuple):
    framework: str
    device: str
    backend: str

    def __str__(self) -> str:
        return f"{self.framework} on {self.device}: {self.backend}"


class Outcome(NamedTuple):
    target: Target
    case: str
    status: str  # "passed", "failed" or "refused"
    detail: str
    seconds: float = 0.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--framework", action="append", choices=FRAMEWORKS, help="only this one; may be repeated")
    parser.add_argument("--backend", action="append", choices=BACKENDS, help="only this one; may be repeated")
    parser.add_argument("--timeout", type=float, default=120, metavar="SECONDS", help="for each case (default: 120)")
    parser.add_argument(
        "--json", nargs="?", const="-", metavar="FILE", help="write a report; alone, to standard output"
    )
    parser.add_argument("--junit", metavar="FILE", help="write a JUnit XML report")


def run(options: argparse.Namespace) -> int:
    for path in filter(None, (options.json, options.junit)):
        if path != "-" and (Path(path).is_dir() or not os.access(Path(path).parent, os.W_OK)):
            options.parser.error(f"cannot write a report to {path}; name a file in a folder that exists")
    if not options.timeout > 0:
        options.parser.error("--timeout must be positive")
    text = sys.stderr if "-" in (options.json, options.junit) else sys.stdout
    found: dict[str, Any] = {}
    outcomes: list[Outcome] = []
    targets: list[Target] = []
    for name in dict.fromkeys(options.framework or installed()):
        try:
            (found[name],) = answers([*CHILD, name], 1, options.timeout)
        except ChildError as error:
            outcomes.append(Outcome(Target(name, "any device", "import"), "start", "failed", str(error)))
            continue
        for device, (kind, model) in found[name]["devices"].items():
            backends = [backend for backend, (_, kinds) in BACKENDS.items() if kinds is None or kind in kinds]
            place = f"{device} ({model})" if model else device
            print(f"{name} {found[name]['version']} on {place}: {', '.join(backends)}", file=text, flush=True)
            targets += [Target(name, device, x) for x in backends if x in (options.backend or BACKENDS)]
    if not targets and not outcomes:
        options.parser.error(f"no device here has the back end {' or '.join(options.backend)}")

    progress = _Progress(len(targets) * len(CASES))
    with ThreadPoolExecutor(usable_cores()) as pool:
        for some in pool.map(lambda target: list(map(progress.count, _outcomes(target, options.timeout))), targets):
            outcomes += some
    print(_summary(outcomes), file=text)
    for path, report in ((options.json, _json(found, outcomes)), (options.junit, _junit(outcomes))):
        if path == "-":
            print(report)
        elif path:
            Path(path).write_text(report + "\n", encoding="utf-8")
    return int(any(outcome.status == "failed" for outcome in outcomes))


def _outcomes(target: Target, seconds: float) -> Iterator[Outcome]:
    """After a child is lost, a new one takes up the next case."""
    remaining = list(CASES)
    while remaining:
        try:
            for answer in answers([*CHILD, *target, *remaining], len(remaining), seconds):
                yield Outcome(target, remaining.pop(0), **answer)
        except ChildError as error:
            yield Outcome(target, remaining.pop(0), "failed", str(error))


class _Progress:
    WIDTH = 30

    def __init__(self, total: int) -> None:
        self.total, self.done, self.lock = total, 0, threading.Lock()
        self._show()

    def count(self, outcome: Outcome) -> Outcome:
        with self.lock:
            self.done += 1
            self._show()
        return outcome

    def _show(self) -> None:
        if sys.stderr.isatty() and self.total:
            bar = f"[{'#' * (self.WIDTH * self.done // self.total):{self.WIDTH}}] {self.done}/{self.total}"
            print(
                "\r" + (bar if self.done < self.total else " " * len(bar) + "\r"), end="", file=sys.stderr, flush=True
            )


def _tally(outcomes: list[Outcome]) -> str:
    counts = Counter(outcome.status for outcome in outcomes)
    return ", ".join(f"{counts[x]} {x}" for x in ("passed", "failed", "refused") if counts[x] or x != "refused")


def _summary(outcomes: list[Outcome]) -> str:
    lines = [""]
    for target in dict.fromkeys(outcome.target for outcome in outcomes):
        own = [outcome for outcome in outcomes if outcome.target == target]
        lines.append(f"{target!s:32} {_tally(own)}")
        lines += [f"    {x.status}: {x.case}: {x.detail}" for x in own if x.status != "passed"]
    return "\n".join([*lines, "", _tally(outcomes)])


def _json(found: dict[str, Any], outcomes: list[Outcome]) -> str:
    cases = [
        {**x.target._asdict(), "case": x.case, "status": x.status, "detail": x.detail, "seconds": x.seconds}
        for x in outcomes
    ]
    return json.dumps({"frameworks": found, "cases": cases}, indent=2)


def _junit(outcomes: list[Outcome]) -> str:
    counts = Counter(outcome.status for outcome in outcomes)
    totals = {"tests": len(outcomes), "failures": counts["failed"], "errors": 0, "skipped": counts["refused"]}
    suite = ElementTree.Element(
        "testsuite", {name: str(count) for name, count in totals.items()}, name="attnloom check"
    )
    for outcome in outcomes:
        case = ElementTree.SubElement(suite, "testcase", classname=".".join(outcome.target), name=outcome.case)
        case.set("time", str(outcome.seconds))
        if outcome.status != "passed":
            message = "".join(filter(str.isprintable, outcome.detail))  # XML has no control characters
            ElementTree.SubElement(case, "failure" if outcome.status == "failed" else "skipped", message=message)
    ElementTree.indent(suite)
    return ElementTree.tostring(suite, "unicode")
