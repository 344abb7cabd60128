"""Time the public call on an H100 or H200, schedule included, beside its peers in the same run. Prints Markdown.

    python benchmarks/gpu.py --seed 7 --save results.json
    python benchmarks/gpu.py --rows llama3-70b,swin-t --contenders cudnn,deterministic
    python benchmarks/gpu.py --rows variants --contenders flex

The peers fa4 and flex-fa4 need the flash-attn-4 package. Contenders compile side by side in processes of their own, and
are checked against dense attention. Then each has the GPU to itself in turn, and its best round counts.
"""

import argparse
import contextlib
import dataclasses
import json
import math
import os
import select
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from gpu_cases import HOST, MODELS, TRAINING, VARIANTS, drawn
from gpu_report import OURS, PASSES, fastest_peer, is_right, report, save_rows, times

ROUNDS = 3
COOLING_S = 1
GRACE_S = 25  # for a case that is compiling when the time for that ends
COMPILE_COSTS = {"sdpa": 0.15}  # of a case, beside the other families'
BEHIND = 1.2  # a peer that is this much slower than another gets no more rounds
SUITES = {"models": MODELS, "training": TRAINING, "variants": VARIANTS, "host": HOST}
DEFAULT = "fa4", "cudnn", "fa2", "efficient"
# Contenders of one family share processes, so that a peer's crash never costs another family's rows.
FAMILIES = dict.fromkeys(OURS, "attnloom") | dict.fromkeys(DEFAULT[1:], "sdpa")
FAMILIES |= {peer: peer for peer in ("fa4", "flex", "flex-fa4")}


def can_express(contender, case):
    is_half = case.dtype != "float32"
    match contender:
        case "fa4":
            return case.kind in ("dense", "causal", "window", "docs", "softcap") and is_half and not case.dropout
        case "invariant":
            return not case.dropout
        case "fa2":
            return case.kind in ("dense", "causal", "window", "docs") and is_half and not case.v_dim
        case "cudnn":
            return case.kind in ("dense", "causal", "bias") and is_half
        case "efficient":
            return case.kind in ("dense", "causal", "bias")
        case "flex" | "flex-fa4":
            return case.kind not in ("dense", "causal", "bias") and case.heads == case.kv_heads
    return True


class Worker:
    def __init__(self, environment):
        command = [sys.executable, Path(__file__).with_name("gpu_worker.py")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, **pipes, text=True, env=environment)

    def ask(self, task, case, *args, seconds=20):
        """None if the process dies or hangs."""
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([task, dataclasses.asdict(case), *args]), file=self._process.stdin, flush=True)
            if select.select([self._process.stdout], [], [], seconds)[0] and (line := self._process.stdout.readline()):
                return json.loads(line)
        self.stop()
        return None

    def stop(self):
        self._process.kill()
        self._process.wait()


class Benchmark(contextlib.ExitStack):
    """`suites` is {suite: {title: case}}. `keep` is called with the results whenever they have grown."""

    def __init__(self, suites, contenders, keep):
        super().__init__()
        self._keep, self._workers = keep, {}
        self._cases = {title: case for cases in suites.values() for title, case in cases.items()}
        flash4 = {found.name: found.version for found in metadata.distributions(name="flash-attn-4")}
        missing = [peer for peer in contenders if "fa4" in peer and not (flash4 or find_spec("flash_attn"))]
        present = [contender for contender in ("attnloom", *contenders) if contender not in missing]
        self.results = {"machine": flash4, "missing": missing, "rows": {}}
        for suite, cases in suites.items():
            for title, case in cases.items():
                able = {name: {"training": {}} for name in present if can_express(name, case)}
                row = {"suite": suite, "shape": str(case), "case": dataclasses.asdict(case), "contenders": able}
                self.results["rows"][title] = row
        self._environment = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
        self._environment |= {"FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "1"}

    def prepare(self, jobs, seconds):
        """Compile and check, in about `jobs` processes. None begins a case after `seconds`."""
        queues = {}
        for title, row in self.results["rows"].items():
            for family in dict.fromkeys(FAMILIES[contender] for contender in row["contenders"]):
                queues.setdefault(family, {}).setdefault(_code(family, self._cases[title]), []).append(title)
        weights = {family: len(groups) * COMPILE_COSTS.get(family, 1) for family, groups in queues.items()}
        deadline, tasks = time.time() + seconds, []
        for family, groups in queues.items():
            count = min(len(groups), max(1, round(jobs * weights[family] / sum(weights.values()))))
            tasks += [(family, iter(sorted(groups.values(), key=len, reverse=True)))] * count
        with ThreadPoolExecutor(len(tasks)) as pool:
            list(pool.map(lambda task: self._prepare(*task, deadline), tasks))
        self._keep(self.results)

    def _prepare(self, family, groups, deadline):
        """A process that crashes takes its compiled cases with it, so the next one prepares those again."""
        worker, done = None, []
        for titles in groups:
            while titles and time.time() < deadline:
                title = titles.pop(0)
                row, case = self.results["rows"][title], self._cases[title]
                if worker is None:
                    worker = Worker(self._environment)
                    self.callback(worker.stop)
                    self.results["machine"] |= worker.ask("describe", case, seconds=120) or {}
                own = [contender for contender in row["contenders"] if FAMILIES[contender] == family]
                patience = min(120, max(0, deadline - time.time()) + GRACE_S)
                if answer := worker.ask("prepare", case, own, seconds=patience):
                    row["operations"] = answer["operations"]
                    row["contenders"] |= answer["contenders"]
                    self._workers[title, family] = worker
                    done.append(title)
                else:
                    row["contenders"] |= {name: {"training": {"failure": "it crashed or hung"}} for name in own}
                    worker, titles, done = None, done + titles, []

    def measure(self, seconds):
        """Every case gets a round before any gets another, until `seconds` have passed."""
        deadline = time.time() + seconds
        for number in range(ROUNDS):
            for title, row in self.results["rows"].items():
                if time.time() > deadline:
                    return
                for name in PASSES:
                    clock = "host" if row["suite"] == "host" else "device"
                    is_sustained = self._cases[title].is_sustained and name == "training"
                    for contender in [] if is_sustained and number > 0 else _in_the_race(row, name):
                        self._time(title, contender, name, clock)
                    if is_sustained and number == 0:
                        self._sustain(title, row)
                self._keep(self.results)

    def _sustain(self, title, row):
        """A first round has found the fastest peer. Times from a rested card give way to those under load."""
        rivals = [contender for contender in ("attnloom", fastest_peer(row, "training")) if contender]
        for contender in times(row, "training"):
            record = row["contenders"][contender]["training"]
            record["rested_ms"] = record.pop("ms")
            if contender in rivals:
                self._time(title, contender, "training", "sustained")
        time.sleep(COOLING_S)

    def _time(self, title, contender, name, clock):
        record = self.results["rows"][title]["contenders"][contender][name]
        ms = self._workers[title, FAMILIES[contender]].ask("measure", self._cases[title], contender, name, clock)
        if ms is None:
            record["failure"] = "its process crashed or hung"
        else:
            record["ms"] = min(ms, record.get("ms", math.inf))


def _code(family, case):
    """Cases that agree in this share their kernels. FA4 compiles for each size of group, and cuDNN for each shape."""
    return case if family == "sdpa" else (case.code, case.heads // case.kv_heads if family == "fa4" else None)


def _in_the_race(row, name):
    found = times(row, name)
    limit = BEHIND * found.get(fastest_peer(row, name), math.inf)
    right = [contender for contender, passes in row["contenders"].items() if is_right(row, passes.get(name, {}))]
    return [contender for contender in right if contender in OURS or found.get(contender, 0) <= limit]


def chosen(names, seed=None, count=20):
    """{suite: {title: case}} for names of suites and of single cases, and for a seed."""
    suites = {
        suite: {title: case for title, case in cases.items() if suite in names or title in names}
        for suite, cases in SUITES.items()
    }
    return suites | ({} if seed is None else {f"seed {seed}": drawn(seed, count)})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", default="models", help=f"any of {[*SUITES]}, or cases of them, with commas")
    parser.add_argument("--seed", type=int, help="also time shapes drawn from this")
    parser.add_argument("--count", type=int, default=20, help="of drawn shapes")
    parser.add_argument("--contenders", default=",".join(DEFAULT), help=f"any of {[*FAMILIES][1:]}, with commas")
    parser.add_argument("--save", help="a file for the rows of the manual's tables")
    parser.add_argument("--json", help="a file for every figure, which gpu_report.py prints")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count(), 16), help="processes that compile")
    parser.add_argument("--seconds", type=float, default=900, help="for the whole run; timing gets at least a quarter")
    options, start = parser.parse_args(), time.time()
    rows, contenders = ([*filter(None, text.split(","))] for text in (options.rows, options.contenders))
    titles = [title for cases in SUITES.values() for title in cases]
    if unknown := {*rows} - {*SUITES, *titles} | {*contenders} - {*FAMILIES}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}. The cases are {titles}.")

    def keep(results):
        if options.json:
            Path(options.json).write_text(json.dumps(results, indent=1))
        if options.save:
            save_rows(options.save, results)

    with Benchmark(chosen(rows, options.seed, options.count), contenders, keep) as benchmark:
        benchmark.prepare(options.jobs, max(0.75 * options.seconds - GRACE_S, options.seconds / 2))
        print(f"Compiling and checking took {time.time() - start:.0f} s.", file=sys.stderr)
        benchmark.measure(start + options.seconds - time.time())
        report(benchmark.results)


if __name__ == "__main__":
    main()
