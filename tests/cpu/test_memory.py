"""No kernel reads or writes outside its arrays, and the tests that say so would notice."""

import signal

import pytest

from attnloom.backends.cpu import target
from attnloom.backends.cpu.products import Products
from attnloom.backends.cpu.sweep import Sweep
from tests.cpu.guard_pages import one_token_too_many, planted
from tests.cpu.support import EDGES, conforms, finish, running, start_python, succeeds


@pytest.mark.parametrize("name", ["amx", "avx512bf16", "avx512", "avx2", "neon"])
def test_between_guard_pages(name):
    if name not in target.available():
        pytest.skip(f"this processor lacks {name}")
    succeeds(f"from tests.cpu.guard_pages import check_edges; check_edges({name!r})", OMP_NUM_THREADS="1")


@pytest.mark.long
def test_guard_pages_catch_an_off_by_one():
    script = """
        import resource
        from tests.cpu.guard_pages import check_planted
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        check_planted()
    """
    status, output = finish(start_python(script, ATTNLOOM_CACHE_DIR=""))
    assert "planted" in output
    assert -status in (signal.SIGSEGV, signal.SIGBUS), output


@pytest.mark.parametrize("name", ["everything-f32", pytest.param("bf16", marks=pytest.mark.long)])
def test_with_bounds_checks(name):
    for case in EDGES[name]:
        with running(checks_bounds=True, threads=3):
            conforms(case)


def _one_key_too_many(hide, sweep, scores, patch):
    hide(sweep, scores, patch._replace(stop=patch.stop + 1))


@pytest.mark.parametrize(
    ("fault", "lengths", "label"),
    [((Products, "load", one_token_too_many), 1, "[kv]"), ((Sweep, "hide", _one_key_too_many), 3, "logits")],
    ids=["in an input", "within the workspace"],
)
def test_bounds_checks_catch_an_off_by_one(fault, lengths, label, monkeypatch):
    monkeypatch.setenv("ATTNLOOM_CACHE_DIR", "")
    with planted(*fault), running(checks_bounds=True), pytest.raises(AssertionError, match=rf"outside {label}\."):
        conforms(EDGES["bf16"][lengths])
