"""List devices and back ends, and test each against float64.

Cases run in child processes, so a crash or a hang costs one case. The exit status is 1 if any case failed.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from attnloom.backends.registry import BACKENDS
from attnloom.cli.children import Child, ChildError
from attnloom.cli.frameworks import FRAMEWORKS, installed
from attnloom.cli.sample import CASES
from attnloom.frontends.cores import usable_cores

CHILD = [sys.executable, "-m", "attnloom.cli.sample"]
_MOST_CHILDREN = 16  # each holds a framework in memory, and on a GPU a context
_ACCELERATOR_COST = 8  # of a case, beside one on the CPU


class Route(NamedTuple):
    framework: str
    device: str
    backend: str

    def __str__(self) -> str:
        return f"{self.framework} on {self.device}: {self.backend}"


class Outcome(NamedTuple):
    target: Route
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
    targets: list[Route] = []

    def report(outcome: Outcome) -> None:
        outcomes.append(outcome)
        text.write(
            f"{outcome.status:8}{outcome.target!s:28}{outcome.case:16}{outcome.seconds:5.1f} s  {outcome.detail}\n"
        )
        text.flush()

    with ThreadPoolExecutor() as pool:
        surveys = {name: pool.submit(_survey, name, options.timeout) for name in options.framework or installed()}
        for name, survey in surveys.items():
            try:
                found[name] = survey.result()
            except ChildError as error:
                report(Outcome(Route(name, "any device", "import"), "start", "failed", str(error)))
                continue
            for device, (kind, model) in found[name]["devices"].items():
                backends = [backend for backend, entry in BACKENDS.items() if kind in (entry.devices or (kind,))]
                place = f"{device} ({model})" if model else device
                print(f"{name} {found[name]['version']} on {place}: {', '.join(backends)}", file=text, flush=True)
                targets += [Route(name, device, x) for x in backends if x in (options.backend or BACKENDS)]
    if not targets and not outcomes:
        options.parser.error(f"no device here has the back end {' or '.join(options.backend)}")

    print(file=text)
    work = _Work(targets, options.timeout, report)
    with ThreadPoolExecutor(workers := min(usable_cores(), _MOST_CHILDREN)) as pool:
        try:
            for done in [pool.submit(work.serve) for _ in range(workers)]:
                done.result()
        finally:
            work.cancel()
    order = {pair: place for place, pair in enumerate(itertools.product(targets, CASES))}
    outcomes.sort(key=lambda outcome: order.get(outcome[:2], -1))
    print(_summary(outcomes), file=text)
    for path, content in ((options.json, _json(found, outcomes)), (options.junit, _junit(outcomes))):
        if path == "-":
            print(content)
        elif path:
            Path(path).write_text(content + "\n", encoding="utf-8")
    return int(any(outcome.status == "failed" for outcome in outcomes))


def _survey(framework: str, seconds: float) -> Any:
    with Child([*CHILD, framework]) as child:
        return child.ask("", seconds)


class _Work:
    """The cases still to run. Nearly all their time goes into compiling, so a free core joins the slowest target."""

    def __init__(self, targets: list[Route], seconds: float, report: Callable[[Outcome], None]) -> None:
        self._seconds, self._report, self._lock = seconds, report, threading.Lock()
        # The frameworks share compiled kernels on disk, so they start from opposite ends.
        self._left = {target: list(CASES)[:: -1 if target.framework == "jax" else 1] for target in targets}
        self._children = dict.fromkeys(targets, 0)

    def serve(self) -> None:
        while target := self._join():
            self._run(target)

    def cancel(self) -> None:
        for cases in self._left.values():
            cases.clear()

    def _join(self) -> Route | None:
        def wait(target: Route) -> float:
            cost = 1 if target.device == "cpu" else _ACCELERATOR_COST / (2 if target.backend == "portable" else 1)
            return cost * len(self._left[target]) / (self._children[target] + 1)

        with self._lock:
            # A new child takes seconds to start, in which each of the others takes another case.
            target = max(
                (x for x, cases in self._left.items() if len(cases) > self._children[x]), key=wait, default=None
            )
            if target:
                self._children[target] += 1
            return target

    def _next(self, target: Route) -> str | None:
        with self._lock:
            return self._left[target].pop(0) if self._left[target] else None

    def _run(self, target: Route) -> None:
        """Until no case is left or the child is lost. A new child then takes up the next case."""
        with Child([*CHILD, *target], only_cpu=target.device == "cpu") as child:
            while case := self._next(target):
                try:
                    self._report(Outcome(target, case, **child.ask(case, self._seconds)))
                except ChildError as error:
                    self._report(Outcome(target, case, "failed", str(error)))
                    break
        with self._lock:
            self._children[target] -= 1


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
