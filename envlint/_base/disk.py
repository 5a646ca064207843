"""Read files, and replace them atomically."""

import os
import re
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
lazy import fcntl

_TEMPORARY_NAME_PATTERN = r"\.envlint-[0-9a-f]{12}\.tmp"
_MAX_WRITE_SECONDS = 3600
"""The age at which a temporary file is assumed to be abandoned, if no lock can confirm it."""
_RETRY_TIMEOUT_SECONDS = 3
_ANY_WRITE_PERMISSION = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


class WriteError(Exception):
    """A write failed, and the file is unchanged. The message states the cause."""


def read_bytes(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()


def write_atomically(path: str, data: bytes, *, expected: bytes | None) -> None:
    """Replace the content of `path`, or of its symlink target, with `data`.

    Raise `WriteError` if the write fails or the current content is not `expected`, where None means
    that the file must not exist. After an error the file is unchanged and the temporary file is
    removed.
    """
    target = os.path.realpath(path)
    temporary_path = os.path.join(os.path.dirname(target), f".envlint-{os.urandom(6).hex()}.tmp")
    try:
        with (
            _lock_directory(os.path.dirname(target), exclusive=False),
            _remove_on_exit(temporary_path),
        ):
            stat_result = os.stat(target) if expected is not None else None
            # `os.access` is always true for root, so check the permission bits too.
            if stat_result and not (
                stat_result.st_mode & _ANY_WRITE_PERMISSION and os.access(target, os.W_OK)
            ):
                raise WriteError("it is read-only")
            mode = 0o600 if stat_result else 0o666
            with open(
                temporary_path, "xb", opener=lambda name, how: os.open(name, how, mode)
            ) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if stat_result:
                _copy_attributes(target, stat_result, temporary_path)
            _retry_while_locked(lambda: _replace_if_unchanged(temporary_path, target, expected))
    except OSError as error:
        hint = "; if a program has it open, close that" if _may_be_sharing_violation(error) else ""
        raise WriteError((error.strerror or str(error)).rstrip(".") + hint) from None


def _replace_if_unchanged(temporary_path: str, target: str, expected: bytes | None) -> None:
    if (read_bytes(target) if os.path.exists(target) else None) != expected:
        raise WriteError("it changed after envlint read it")
    os.replace(temporary_path, target)


def _retry_while_locked(action: Callable[[], None]) -> None:
    """Call `action`, retrying on a sharing violation for up to `_RETRY_TIMEOUT_SECONDS`.

    Windows cannot rename or delete a file that an editor, indexer or virus scanner has open.
    """
    deadline = time.monotonic() + _RETRY_TIMEOUT_SECONDS
    while True:
        try:
            return action()
        except OSError as error:
            if not _may_be_sharing_violation(error) or time.monotonic() > deadline:
                raise
        time.sleep(0.05)


def _may_be_sharing_violation(error: OSError) -> bool:
    return sys.platform == "win32" and isinstance(error, PermissionError)


def remove_stale_temporary_files(directory: str) -> None:
    """Remove the temporary files that killed runs left in `directory`.

    A file that cannot be removed is harmless, and must not fail the run that tries.
    """
    with suppress(OSError):
        names = [
            name for name in os.listdir(directory) if re.fullmatch(_TEMPORARY_NAME_PATTERN, name)
        ]
        if not names:
            return
        with _lock_directory(directory, exclusive=True) as is_locked:
            for path in (os.path.join(directory, name) for name in names):
                if is_locked or os.path.getmtime(path) < time.time() - _MAX_WRITE_SECONDS:
                    os.unlink(path)


@contextmanager
def _lock_directory(directory: str, *, exclusive: bool) -> Iterator[bool]:
    """Try to lock `directory` without blocking, and yield whether the lock was acquired.

    Writers take a shared lock, so an exclusive lock proves that no write is in progress. The system
    releases the lock of a killed process. On Windows this always yields False.
    """
    with ExitStack() as stack:
        is_locked = False
        if sys.platform != "win32":
            with suppress(OSError):
                descriptor = os.open(directory, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(
                    descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB
                )
                is_locked = True
        yield is_locked


@contextmanager
def _remove_on_exit(path: str) -> Iterator[None]:
    try:
        yield
    finally:
        if os.path.lexists(path):
            _retry_while_locked(lambda: os.unlink(path))


def _copy_attributes(source: str, stat_result: os.stat_result, destination: str) -> None:
    """Copy the mode and, where permitted, the owner and extended attributes to `destination`."""
    if hasattr(os, "chown"):
        # Set the group separately, because only root may change the owner.
        for owner, group in ((-1, stat_result.st_gid), (stat_result.st_uid, -1)):
            with suppress(OSError):
                os.chown(destination, owner, group)
    if sys.platform == "linux":
        with suppress(OSError):  # extended attributes include access control lists
            for name in os.listxattr(source):
                os.setxattr(destination, name, os.getxattr(source, name))
    os.chmod(destination, stat.S_IMODE(stat_result.st_mode))
