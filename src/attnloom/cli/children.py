"""Child processes that answer in lines of JSON, and that may crash or hang instead."""

from __future__ import annotations

import json
import os
import queue
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import Any


class ChildError(Exception):
    """The child died or fell silent before its next answer."""


def answers(command: Sequence[str], count: int, seconds: float) -> Iterator[Any]:
    """The child's first `count` answers, each within `seconds` of the one before."""
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}  # several children share a GPU
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment) as child,
    ):
        lines: queue.SimpleQueue[str] = queue.SimpleQueue()

        def forward() -> None:
            for line in child.stdout or ():
                lines.put(line)
            lines.put("")

        threading.Thread(target=forward, daemon=True).start()
        try:
            for _ in range(count):
                if not (line := lines.get(timeout=seconds)):
                    code = child.wait(seconds)
                    log.seek(0)
                    ending = f"crashed: {signal.strsignal(-code)}" if code < 0 else f"exited with status {code}"
                    raise ChildError(". ".join([ending, *log.read().strip().splitlines()[-1:]]))
                yield json.loads(line)
        except (queue.Empty, subprocess.TimeoutExpired):
            raise ChildError(f"gave no answer in {seconds:g} s, and was stopped") from None
        finally:
            child.kill()
