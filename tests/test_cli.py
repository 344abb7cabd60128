import json
import sys
from xml.etree import ElementTree

import pytest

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
    arguments = ["check", "--framework", "numpy", "--backend", "portable", "--timeout", "10"]
    assert main([*arguments, "--junit", str(tmp_path / "report.xml")]) == 1
    printed = capsys.readouterr().out
    for line in ("window: crashed: Segmentation", "padding: gave no answer in 10 s", "softcap: bfloat16 error"):
        assert f"failed: {line}" in printed
    assert printed.endswith("4 passed, 3 failed\n")
    assert len(ElementTree.parse(tmp_path / "report.xml").findall("testcase/failure")) == 3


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
