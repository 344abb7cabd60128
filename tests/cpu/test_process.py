"""Threads, forks and exits. Each script has a process of its own, so that a crash or a hang is one failure."""

import os
import textwrap
from unittest import mock

import pytest
import torch

import attnloom
from attnloom.backends.cpu import kernels
from attnloom.frontends.cores import cgroup_quota
from tests.cpu.support import succeeds

pytestmark = pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="counts threads as Linux shows them")

_NUMPY = """
    import os, sys, threading
    import numpy as np
    import attnloom

    x = np.random.default_rng(0).standard_normal((1, 2, 300, 64), np.float32)
    weights = np.exp(x @ x.swapaxes(2, 3) / 8)
    truth = weights / weights.sum(-1, keepdims=True) @ x

    def is_right():
        return np.allclose(attnloom.attention(x, x, x, backend="cpu"), truth, atol=1e-4)

    def thread_count():
        return len(os.listdir("/proc/self/task"))

    def child_succeeds(work):
        if (child := os.fork()) == 0:
            __import__("signal").alarm(100)
            os._exit(0 if work() else 1)
        return os.waitpid(child, 0)[1] == 0
"""
_FOUR_CORES = (
    "    os.sched_getaffinity = lambda pid: range(4)\n    attnloom.frontends.cores.cgroup_quota = lambda: None\n"
)


def run(script, prelude=_FOUR_CORES, **environment):
    text = textwrap.dedent(_NUMPY + "    import attnloom.frontends.cores\n" + prelude) + textwrap.dedent(script)
    return succeeds(text, **environment)


def test_many_threads_with_small_stacks_share_one_compilation():
    run("""
        from attnloom.backends import cpu
        threading.stack_size(64 * 1024)
        outcomes = []
        callers = [threading.Thread(target=lambda: outcomes.extend(is_right() for _ in range(20))) for _ in range(8)]
        for caller in callers: caller.start()
        for caller in callers: caller.join()
        assert outcomes == [True] * 160 and cpu.compilations() == 1
    """, ATTNLOOM_CACHE_DIR="")  # fmt: skip


def test_forks_while_another_thread_computes():
    run("""
        assert is_right()
        def keep_busy():
            while is_right(): pass
        threading.Thread(target=keep_busy, daemon=True).start()
        assert all(child_succeeds(lambda: is_right() and thread_count() >= 4) for _ in range(10))
    """)


def test_forks_while_another_thread_compiles():
    run("""
        from attnloom.backends.cpu import jit
        import attnloom.frontends.numpy
        compiler = threading.Thread(target=is_right)
        compiler.start()
        while compiler.is_alive() and jit.LOCK.acquire(timeout=0.01): jit.LOCK.release(); compiler.join(0.01)
        assert child_succeeds(is_right)
    """, ATTNLOOM_CACHE_DIR="")  # fmt: skip


def test_calls_at_exit_and_exits_during_calls():
    output = run("""
        import atexit
        atexit.register(lambda: print("at exit:", is_right(), flush=True))
        def keep_busy():
            while True: attnloom.attention(x, x, x)
        for _ in range(3): threading.Thread(target=keep_busy, daemon=True).start()
    """)
    assert "at exit: True" in output


def test_the_first_call_may_be_at_exit():
    assert "True" in run("import atexit; atexit.register(lambda: print(is_right()))")


def test_thread_count_follows_affinity_quota_and_environment():
    run("""
        def started():
            before = thread_count()
            assert is_right()
            return thread_count() - before

        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        assert started() == 0
        os.sched_getaffinity = lambda pid: range(6)
        attnloom.frontends.cores.cgroup_quota = lambda: 2
        assert started() == 1
        attnloom.frontends.cores.cgroup_quota = lambda: None
        os.environ["OMP_NUM_THREADS"] = "3"
        assert started() == 1
        del os.environ["OMP_NUM_THREADS"]
        assert started() == 3
    """, prelude="")  # fmt: skip


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "max 100000", "pod/cpu.max": "250000 100000", "pod/job/cpu.max": "800000 100000"}, 3),
        ({"cpu/pod/job/cpu.cfs_quota_us": "50000", "cpu/pod/job/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_cgroup_quota(tmp_path, files, cores):
    for name, text in {**files, "membership": "0::/pod/job"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cgroup_quota(tmp_path, tmp_path / "membership") == cores


def test_torch_lends_its_threads_but_not_to_a_forked_child():
    run("""
        import torch

        t = torch.from_numpy(x)
        def torch_is_right(_=None):
            return np.allclose(attnloom.attention(t, t, t, backend="cpu").numpy(), truth, atol=1e-4)

        torch.set_num_threads(3)
        torch.ones(2**20).exp()  # starts OpenMP's workers
        assert "attnloom.backends.cpu.threads" not in sys.modules
        assert child_succeeds(torch_is_right), "in a child that imports the back end itself"
        before = thread_count()
        assert torch_is_right() and thread_count() == before
        assert child_succeeds(lambda: torch_is_right() and thread_count() == 3)
        assert list(torch.utils.data.DataLoader(range(4), num_workers=2, collate_fn=torch_is_right)) == [True] * 4
    """, prelude="")  # fmt: skip


@pytest.mark.long
def test_ctrl_c_stops_a_long_call():
    """Either pass would take many minutes. A handler that does not raise runs once, and the result is still right."""
    succeeds(
        """
        import os, signal, threading, pytest, torch, attnloom
        from attnloom.backends.cpu import interrupts

        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.alarm(120)
        run = interrupts.run_interruptibly

        def press(delay):
            def once(launch):
                interrupts.run_interruptibly = run
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
                run(launch)

            interrupts.run_interruptibly = once

        attend = lambda x, **more: attnloom.attention(x, x, x, backend="cpu", **more)
        short, long = torch.randn(1, 1, 6000, 8), torch.randn(1, 1, 1_000_000, 8, requires_grad=True)
        expected = attend(short)
        press(0.1)
        with pytest.raises(KeyboardInterrupt):
            attend(long)

        reach = torch.zeros(1, dtype=torch.int32)
        out = attend(long, mask=lambda b, h, i, j: abs(i - j) <= reach[0])
        reach.data.fill_(2**30)  # behind autograd's back, so that only the backward pass is long
        press(0.1)
        with pytest.raises(KeyboardInterrupt):
            out.backward(out.detach())

        calls = []
        signal.signal(signal.SIGINT, lambda *_: calls.append(1))
        press(0.005)
        while not calls:
            assert torch.equal(attend(short), expected)
        assert calls == [1]
        """,
        OMP_NUM_THREADS="2",
    )


def test_windows_falls_back_with_a_reason(monkeypatch):
    x = torch.randn(1, 1, 40, 8)
    monkeypatch.setattr(kernels, "sys", mock.Mock(platform="win32"))
    monkeypatch.delenv("ATTNLOOM_CPU_TARGET", raising=False)
    explanation = attnloom.explain(x, x, x)
    assert explanation.backend == "portable" and "Windows" in explanation.refusals["cpu"]
