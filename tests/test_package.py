"""The package as users install it: into a new environment, outside the checkout, with no compiler in reach."""

import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from uv import find_uv_bin

ROOT = Path(__file__).parents[1]
ATTEND = """
import importlib.util, shutil, sys
import attnloom, {module} as xp
assert not any(map(shutil.which, ["cc", "gcc", "clang"]))
assert "site-packages" in attnloom.__file__ and not any(map(importlib.util.find_spec, {absent}))
v = xp.arange(1, 5, dtype="float32").reshape(1, 1, 4, 1)
print(attnloom.attention(0 * v, v, v, mask=attnloom.masks.causal(), layout="bhsd", backend="cpu").ravel().tolist())
"""


def uv(*arguments, cwd):
    subprocess.run([find_uv_bin(), "--quiet", *map(str, arguments)], cwd=cwd, check=True)


def install_and_attend(folder, requirement, module, absent):
    uv("venv", "--python", sys.executable, "env", cwd=folder)
    uv("pip", "install", "--python", "env/bin/python", requirement, cwd=folder)
    environment = {"PATH": str(folder / "env/bin"), "HOME": str(folder), "JAX_PLATFORMS": "cpu"}

    def output(*command):
        return subprocess.check_output(command, cwd=folder, env=environment, text=True)

    assert output("python", "-c", ATTEND.format(module=module, absent=absent)) == "[1.0, 1.5, 2.0, 2.5]\n"
    assert "check" in output("attnloom", "--help")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--out-dir", folder, cwd=ROOT)  # the sdist, then the wheel from that
    return next(folder.glob("*.tar.gz")), next(folder.glob("*.whl"))


def test_the_wheel_runs_with_no_framework(built, tmp_path):
    sdist, wheel = built
    assert "attnloom/py.typed" in zipfile.ZipFile(wheel).namelist()
    with tarfile.open(sdist) as archive:
        assert any(name.endswith("/LICENSE") for name in archive.getnames())
    install_and_attend(tmp_path, wheel, "numpy", ["torch", "jax"])


def test_a_git_url_runs_with_only_jax(tmp_path):
    install_and_attend(tmp_path, f"attnloom[jax] @ git+{ROOT.as_uri()}", "jax.numpy", ["torch"])
