"""Every Python example of the manual runs. A page's blocks share one script."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)


SLOW = "forward_mode", "jax", "pretrained", "pytorch", "sharding"
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if examples(page)]


@pytest.mark.parametrize(
    "page", [pytest.param(x, id=x.name, marks=[pytest.mark.long] * (x.stem in SLOW)) for x in PAGES]
)
def test_the_examples_run(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(examples(page)))
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "src"), "MPLBACKEND": "agg"}
    done = subprocess.run([sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_the_tables_are_those_of_the_saved_results():
    script = runpy.run_path(ROOT / "docs/performance.py")
    for page in script["PAGES"]:
        assert script["filled"](page) == page.read_text(), "run docs/performance.py"


def test_the_demo_trains_and_agrees_with_sdpa():
    command = [sys.executable, ROOT / "examples/train.py", "--steps", "5", "--length", "512"]
    printed = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    (first, first_peer), (last, last_peer) = (
        map(float, x) for x in re.findall(r"^ +\d+ +(\S+) +(\S+)$", printed, re.M)
    )
    assert (first, last) == pytest.approx((first_peer, last_peer), abs=0.01)
    assert last < first - 1
