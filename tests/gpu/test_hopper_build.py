"""The Hopper kernels compile well on the oldest Triton and on the installed one. Bad code is right, only slow."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import triton

from attnloom.backends.gpu.arguments import type_name
from attnloom.backends.gpu.hopper import strips
from tests.gpu.hopper_build import ROUTES

ROOT = Path(__file__).parents[2]
OLDEST = Path(sys.prefix, "triton-oldest")  # `make test` puts it there

# The most bytes that the forward and the backward kernel may spill, a little above what they do.
SPILLS = {
    "causal-128": {"oldest": (0, 160), "newest": (0, 288)},
    "causal-192": {"oldest": (0, 224), "newest": (0, 480)},
    "causal-576": {"oldest": (32, 32), "newest": (160, 32)},
    "documents-64": {"oldest": (32, 96), "newest": (96, 320)},  # three programs share the registers
    "learned-128": {"oldest": (256, 1600), "newest": (128, 1600)},
    "softcap-256": {"oldest": (64, 576), "newest": (832, 704)},
}


def check(release, name, limits):
    is_installed = triton.__version__.startswith("3.6") == (release == "oldest")
    if not is_installed and release == "newest":
        pytest.skip("the installed Triton is the oldest")
    paths = [ROOT / "src", ROOT] if is_installed else [OLDEST, ROOT / "src", ROOT]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))}
    printed = subprocess.check_output([sys.executable, "-m", "tests.gpu.hopper_build", name], env=environment)
    found = json.loads(printed)
    assert found["version"].startswith("3.6") == (release == "oldest"), "run `make test`, which installs both"
    for kernel, limit in limits.items():
        report = found[name][kernel]
        assert "serializ" not in report and "setmaxnreg" not in report, report
        assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= limit, report


def test_triton_can_tell_the_arrangements_of_tokens_apart():
    """It names a function's code by the types of its arguments, so a kernel that held both would use one's for both."""
    assert [*map(type_name, strips.Plain())] != [*map(type_name, strips.Packed(1))]


@pytest.mark.sampled(0.2)
@pytest.mark.parametrize("name", SPILLS)
@pytest.mark.parametrize("release", ["oldest", "newest"])
def test_no_product_is_serialised_and_little_spills(release, name):
    check(release, name, dict(zip(("forward", "backward"), SPILLS[name][release], strict=True)))


@pytest.mark.sampled(0.15)
@pytest.mark.parametrize("name", ROUTES)
@pytest.mark.parametrize("release", ["oldest", "newest"])
def test_each_route_of_the_forward_kernel_compiles_well(release, name):
    check(release, name, {"forward": 160})
