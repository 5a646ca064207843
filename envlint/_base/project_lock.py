"""The lock that lets only one `envlint-hunt` work in a project at a time."""

import hashlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

_TIMEOUT_SECONDS = 1
"""Covers brief holders: a killed hunt that is still exiting, or a command that writes a file."""


class ProjectLockedError(Exception):
    """Another `envlint-hunt` is running in the project."""


@contextmanager
def lock_project(root: str) -> Iterator[None]:
    """Hold the exclusive lock of the project directory `root`, or raise `ProjectLockedError`.

    The operating system releases the lock when its process dies, so it is never stale.
    """
    descriptor = _open_lock_target(root)
    try:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not _try_lock(descriptor):
            if time.monotonic() > deadline:
                raise ProjectLockedError(f"another envlint-hunt is running in {root}")
            time.sleep(0.05)
        yield
    finally:
        os.close(descriptor)


def _open_lock_target(root: str) -> int:
    """Open `root` itself, or a temporary file on Windows, which cannot lock a directory."""
    if sys.platform != "win32":
        return os.open(root, os.O_RDONLY)
    digest = hashlib.sha256(os.fsencode(os.path.normcase(os.path.realpath(root)))).hexdigest()
    path = os.path.join(tempfile.gettempdir(), f"envlint-{digest[:16]}.lock")
    return os.open(path, os.O_RDWR | os.O_CREAT)


def _try_lock(descriptor: int) -> bool:
    """Lock `descriptor` without blocking; return False only if another process holds the lock."""
    try:
        if sys.platform == "win32":
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError, PermissionError:
        return False
    except OSError:
        pass  # Some network file systems cannot lock a directory.
    return True
