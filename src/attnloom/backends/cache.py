"""A disk cache of compiled code. Whatever goes wrong with it costs only the time to compile again.

Entries are run, so the folder must belong to the user and be closed to others, and each entry carries a checksum.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from attnloom.version import __version__

MAX_BYTES = 256 * 2**20
_SUFFIX, _UNFINISHED = ".kernel", ".partial"
_DIGEST_BYTES = hashlib.sha256().digest_size


def cached(key: bytes, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, from the disk if it is there. `key` and the release are all that shapes the result."""
    folder = _private_folder()
    if folder is None:
        return build()
    path = folder / (hashlib.sha256(__version__.encode() + key).hexdigest() + _SUFFIX)
    content = _read(path)
    if content is None:
        content = build()
        with contextlib.suppress(OSError):
            _write(path, content)
            _trim(folder)
    return content


def _private_folder() -> Path | None:
    named = os.environ.get("ATTNLOOM_CACHE_DIR")
    if named == "":
        return None
    try:
        folder = Path(named or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "attnloom"))
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder if _is_private(folder.stat()) else None
    except (OSError, RuntimeError):  # the second: the user has no home
        return None


def _is_private(status: os.stat_result) -> bool:
    """Whether nobody else can write there. Windows has no such bits, and keeps a user's profile private."""
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _checksum(path: Path, content: bytes) -> bytes:
    """It covers the name, so that a sound entry under the wrong name is refused too."""
    return hashlib.sha256(path.name.encode() + content).digest()


def _read(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            checksum, content = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    if checksum != _checksum(path, content):
        return None
    with contextlib.suppress(OSError):
        path.touch()  # marks it as recently used
    return content


def _write(path: Path, content: bytes) -> None:
    descriptor, unfinished = tempfile.mkstemp(_UNFINISHED, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(_checksum(path, content) + content)
        os.replace(unfinished, path)
    finally:
        Path(unfinished).unlink(missing_ok=True)


def _trim(folder: Path) -> None:
    """Remove the least recently used entries beyond the limit, and no file that is not ours."""
    entries = []
    for entry in os.scandir(folder):
        if entry.name.endswith((_SUFFIX, _UNFINISHED)):
            with contextlib.suppress(FileNotFoundError):  # another process is trimming too
                status = entry.stat()
                entries.append((status.st_mtime_ns, status.st_size, entry.path))
    total = 0
    for _, size, name in sorted(entries, reverse=True):
        total += size
        if total > MAX_BYTES:
            Path(name).unlink(missing_ok=True)
