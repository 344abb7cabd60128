"""Child processes that answer in lines of JSON, and that may crash or hang instead."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import signal
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from typing import Any, Self


class ChildError(Exception):
    """The child died or fell silent before its next answer."""


class Child:
    """A process that answers each line with a line of JSON. It is killed at the end of its `with` block."""

    def __init__(self, command: Sequence[str], only_cpu: bool = False) -> None:
        # Children share the cores and the GPU.
        environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "OMP_NUM_THREADS": "2", **os.environ}
        environment |= {"JAX_PLATFORMS": "cpu"} if only_cpu else {}
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, bufsize=0, env=environment
        )
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        assert self._process.stdin is not None
        with self._log, self._process.stdin:
            self._process.kill()
            self._process.wait()

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as pipe:
            for line in pipe:
                self._lines.put(line)
        self._lines.put(b"")

    def ask(self, question: str, seconds: float) -> Any:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # its status tells more
            self._process.stdin.write(f"{question}\n".encode())
        try:
            if line := self._lines.get(timeout=seconds):
                return json.loads(line)
            code = self._process.wait(seconds)
        except (queue.Empty, subprocess.TimeoutExpired):
            raise ChildError(f"gave no answer in {seconds:g} s, and was stopped") from None
        self._log.seek(0)
        ending = f"crashed: {signal.strsignal(-code)}" if code < 0 else f"exited with status {code}"
        raise ChildError(". ".join([ending, *self._log.read().strip().splitlines()[-1:]]))
