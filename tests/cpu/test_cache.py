"""The disk cache: whatever happens to it costs only time."""

import errno
import os
from unittest import mock

import pytest

from attnloom.backends import cache
from attnloom.backends.cpu import jit, target
from attnloom.backends.cpu.memory import Pointer
from attnloom.backends.cpu.module import Module, function, writing
from attnloom.backends.cpu.vector import I64
from tests.cpu.support import finish, start_python


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNLOOM_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def builds(key=b"key", content=b"content"):
    """Whether asking for the entry had to build it."""
    build = mock.Mock(return_value=content)
    assert cache.cached(key, build) == content
    return build.called


def test_an_entry_is_built_once_and_is_private(folder):
    assert [builds(), builds(), builds(b"another", b"more")] == [True, False, True]
    assert {path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())} == {0}


@pytest.mark.parametrize(
    "damage", [lambda raw: b"", lambda raw: raw[:-1], lambda raw: raw[:-1] + b"?"], ids=["empty", "short", "changed"]
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    builds()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [builds(), builds()] == [True, False]


def test_an_entry_under_another_name_is_rebuilt(folder):
    builds(b"first", b"one")
    builds(b"second", b"two")
    one, other = folder.iterdir()
    contents = one.read_bytes(), other.read_bytes()
    one.write_bytes(contents[1])
    other.write_bytes(contents[0])
    assert [builds(b"first", b"one"), builds(b"second", b"two")] == [True, True]


@pytest.mark.parametrize("what", ["open folder", "open entry", "another owner"])
def test_what_others_could_have_written_is_not_used(folder, what, monkeypatch):
    builds()
    if what == "another owner":
        monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    else:
        (folder if what == "open folder" else next(folder.iterdir())).chmod(0o777)
    assert builds()


@pytest.mark.parametrize(("step", "code"), [("tempfile.mkstemp", errno.EROFS), ("os.replace", errno.ENOSPC)])
def test_a_disk_that_refuses_leaves_nothing_behind(folder, step, code):
    with mock.patch(step, side_effect=OSError(code, os.strerror(code))):
        assert [builds(), builds()] == [True, True]
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("name", ["", "file/kernels"], ids=["turned off", "cannot be made"])
def test_without_a_folder(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    monkeypatch.setenv("ATTNLOOM_CACHE_DIR", name)
    assert [builds(), builds()] == [True, True]
    assert os.listdir() == ["file"]


def test_the_least_recently_used_entries_make_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    content = bytes(1000)
    assert builds(b"used", content) and builds(b"unused", content)
    (folder / "notes").write_bytes(bytes(5000))
    for entry in folder.iterdir():
        os.utime(entry, (1, 1))
    assert [builds(key, content) for key in (b"used", b"new", b"used", b"unused")] == [False, True, False, True]
    assert len(list(folder.iterdir())) == 3 and (folder / "notes").exists()


def test_the_key_holds_the_code_the_target_and_the_compiler(folder, monkeypatch):
    def entries_after(chosen, number):
        with writing(Module(chosen)) as module, function("store"):
            Pointer("%words", I64).store(0, number)
        jit.object_code(module)
        return len(list(folder.iterdir()))

    neon = target.NEON
    counts = [entries_after(*case) for case in [(neon, 1), (neon, 1), (neon, 2), (neon._replace(cpu="apple-m1"), 1)]]
    monkeypatch.setattr(jit.llvm, "llvm_version_info", (99, 0, 0))
    assert [*counts, entries_after(neon, 1)] == [1, 1, 2, 3, 4]


@pytest.mark.long
def test_eight_processes_fill_it_at_once_and_a_ninth_compiles_nothing(folder):
    script = """
        import numpy as np, attnloom
        from attnloom.backends import cache
        for turn in range(300):
            content = bytes([turn % 50]) * 20_000
            assert cache.cached(content[:1], lambda: content) == content
        x = np.ones((1, 1, 40, 8), np.float32)
        assert np.allclose(attnloom.attention(x, x, x, backend="cpu"), 1)
    """
    for status, output in [finish(process) for process in [start_python(script) for _ in range(8)]]:
        assert status == 0, output
    assert [path.suffix for path in folder.iterdir()] == [".kernel"] * 51
    cannot_compile = "\n        from attnloom.backends.cpu import jit; jit._optimised = None"
    assert finish(start_python(cannot_compile + script)) == (0, "")
