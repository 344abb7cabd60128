"""Processes that start once and then run one check after another, all of them together."""

import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import traceback

import pytest

_PATIENCE = 240  # seconds


def _serve(connection, set_up, *args):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", JAX_PLATFORMS="cpu")
    faulthandler.enable(2)
    set_up(*args)
    while task := connection.recv():
        try:
            task[0](*task[1:])
            connection.send(None)
        except BaseException:
            connection.send(traceback.format_exc())


def on(*counts):
    """Adds a test to a check's module, which runs it on the `groups` of these sizes."""

    def register(check):
        @pytest.mark.parametrize("count", counts)
        def test(groups, count):
            groups[count].run(check)

        check.__globals__[f"test_{check.__name__}"] = test
        return check

    return register


class Workers:
    def __init__(self, count, set_up):
        """Each runs `set_up(rank, count, path)` first, where the path is of a file that they may share."""
        self.count, self.set_up, self.running = count, set_up, {}

    def run(self, check, *args):
        """A failure on one rank may leave the others waiting, so it stops them all; the next check starts new ones."""
        if not self.running:
            self._start()
        for connection in self.running:
            connection.send((check, *args))
        waiting = list(self.running)
        while waiting:
            ready = multiprocessing.connection.wait(waiting, _PATIENCE)
            try:
                failure = ready[0].recv() if ready else "It hangs."
            except (EOFError, ConnectionError):
                failure = "It died."
            if failure:
                rank = list(self.running).index((ready or waiting)[0])
                self.stop()
                pytest.fail(f"Rank {rank}: {failure}", pytrace=False)
            waiting.remove(ready[0])

    def stop(self):
        for process in self.running.values():
            process.kill()
            process.join()
        if self.running:
            self.folder.cleanup()
        self.running = {}

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch.distributed.tensor", "attnloom", "pytest"])  # to import them just once
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(self.count):
            ours, theirs = context.Pipe()
            args = theirs, self.set_up, rank, self.count, f"{self.folder.name}/store"
            self.running[ours] = context.Process(target=_serve, args=args, daemon=True)
            self.running[ours].start()
            theirs.close()
