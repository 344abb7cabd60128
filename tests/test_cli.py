import functools
import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch

from attnloom.cli import check, main, sample

NUMPY_CPU = ["check", "--framework", "numpy", "--backend", "cpu"]


def test_check_passes_and_writes_both_reports(tmp_path, capsys):
    assert main([*NUMPY_CPU, "--json", "--junit", str(tmp_path / "report.xml")]) == 0
    printed = capsys.readouterr()
    assert "on cpu: cpu, portable" in printed.err
    assert [(x["case"], x["status"]) for x in json.loads(printed.out)["cases"]] == [(x, "passed") for x in sample.CASES]
    suite = ElementTree.parse(tmp_path / "report.xml").getroot()
    assert (len(suite), suite.get("failures")) == (len(sample.CASES), "0")


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_the_samples_gradients(name):
    framework = sample.FRAMEWORKS[name]()
    assert sample.run_case(framework, "cpu", sample.CASES["alibi, gqa"])[0] == "passed"
    assert sample.run_case(framework, "hopper", sample.CASES["window"])[0] == "refused"


FAULTY_CHILD = """
import ctypes, sys, time
from attnloom.cli import sample

cases = sample.CASES
cases["window"] = cases["window"]._replace(options=lambda put: ctypes.string_at(0))
cases["padding"] = cases["padding"]._replace(options=lambda put: time.sleep(999))
cases["softcap"] = cases["softcap"]._replace(options=lambda put: print("chatter") or {})
sample.serve(*sys.argv[1:])
"""


def test_a_crash_a_hang_and_a_wrong_answer_each_cost_one_case(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(check, "CHILD", [sys.executable, "-c", FAULTY_CHILD])
    arguments = ["check", "--framework", "numpy", "--backend", "portable", "--timeout", "6"]
    assert main([*arguments, "--junit", str(tmp_path / "report.xml")]) == 1
    printed = capsys.readouterr().out
    for line in ("window: crashed: Segmentation", "padding: gave no answer in 6 s", "softcap: bfloat16 error"):
        assert f"failed: {line}" in printed
    assert printed.endswith("4 passed, 3 failed\n")
    assert len(ElementTree.parse(tmp_path / "report.xml").findall("testcase/failure")) == 3


WAITING_CHILD = """
import os, sys, time
from attnloom.cli import sample

run_case = sample.run_case

def waiting(framework, backend, case):
    while case is not sample.CASES["causal"] and not os.path.exists("go"):
        time.sleep(0.01)
    return run_case(framework, backend, case)

sample.run_case = waiting
sample.serve(*sys.argv[1:])
"""


def test_a_pipe_gets_a_result_before_the_next_has_ended(tmp_path):
    script = f"from attnloom import cli; cli.check.CHILD[1:] = '-c', {WAITING_CHILD!r}; exit(cli.main())"
    command = [sys.executable, "-c", script, "check", "--framework", "numpy", "--backend", "portable"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONUNBUFFERED": ""}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=tmp_path, env=environment) as process:
        first = next(line for line in process.stdout if line.startswith(("passed", "failed")))
        (tmp_path / "go").touch()
        assert first.split()[:6] == ["passed", "numpy", "on", "cpu:", "portable", "causal"]
        assert process.stdout.read().endswith("7 passed, 0 failed\n")


def test_flex_runs_a_mask_from_a_file(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))  # C++ takes a minute
    (tmp_path / "mine.py").write_text(
        "import torch\nWIDTH = 9\ndef near(b, h, i, j):\n    return torch.abs(i - j) < WIDTH\n"
    )
    assert main(["bench", "--length", "32", "--backend", "portable", "--mask", f"{tmp_path}/mine.py:near"]) == 0
    (row,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("flex_attention"))
    assert float(row.split()[-1]) < 1e-5


def test_bench_times_a_users_own_function_beside_a_peer(tmp_path, capsys):
    (tmp_path / "mine.py").write_text("def even(b, h, q_idx, kv_idx):\n    return (q_idx - kv_idx) % 2 == 0\n")
    shape = ["--framework", "numpy", "--length", "40", "--kv-length", "64", "--kv-heads", "2"]
    assert main(["bench", *shape, "--mask", "causal", "--mask", f"{tmp_path}/mine.py:even", "--score", "alibi"]) == 0
    ours, peer = capsys.readouterr().out.splitlines()[-2:]
    assert ours.startswith("attnloom")
    assert peer.startswith("plain NumPy")
    assert float(peer.split()[-1]) < 1e-5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "--junit", "/no/such/folder/report.xml"], "cannot write a report"),
        (["check", "--framework", "numpy", "--backend", "hopper"], "no device here"),
        (["bench", "--framework", "numpy", "--mask", "casual"], "must be one of causal, sliding_window=N"),
        (["bench", "--framework", "numpy", "--score", "missing.py:f"], "cannot find `f` in missing.py"),
        (["bench", "--framework", "numpy", "--backward"], "needs torch or JAX"),
        (["bench", "--framework", "numpy", "--kv-heads", "3"], "must be a multiple"),
        (["bench", "--length", "0"], "not a positive whole number"),
    ],
)
def test_wrong_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err
