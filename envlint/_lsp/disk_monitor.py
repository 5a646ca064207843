"""Detect changes to the files and directories that this process has read.

Editors report only some changes: none outside the workspace, and none at all without a file
watcher. The monitor therefore compares `stat` results. It gets the paths from an audit hook, which
covers source files, settings files and a baseline of any name alike.
"""

import os
import sys
import time
from collections.abc import Collection, Iterable
from itertools import batched
from pathlib import Path
from typing import Any

from envlint._settings.project_root import ROOT_MARKERS

type _Signature = tuple[int, ...]

_ABSENT: _Signature = ()
_UNRELIABLE: _Signature = (-1,)
"""Differs from every real signature."""
_ANCESTOR_FILES = (ROOT_MARKERS - {".git"}) | {"conftest.py", "__init__.py"}
_READ_EVENTS = frozenset({"open", "os.scandir", "os.listdir"})
_PATHS_PER_POLL = 500
_POLL_DELAY_SECONDS = 3
"""Limits how often a directory that changes constantly makes the server reread the project."""


class DiskMonitor:
    def __init__(self) -> None:
        self._signatures: dict[str, _Signature] = {}
        self._settings_paths: set[str] = set()
        self._poll_batches: list[tuple[str, ...]] = []
        self._cleared_at = time.monotonic()

    def install_audit_hook(self) -> None:
        """Record each path that this process reads from now on, before the read happens."""

        def record_read(event: str, arguments: tuple[Any, ...]) -> None:
            if event not in _READ_EVENTS or not isinstance(arguments[0], str | Path):
                return
            path = str(arguments[0])
            if event != "open" or path.endswith(".py"):
                self.record_path(path)
            elif not (path.endswith(".pyc") or arguments[2] & (os.O_WRONLY | os.O_RDWR)):
                self._record_settings_path(path)

        sys.addaudithook(record_read)

    def clear(self) -> None:
        self._signatures, self._settings_paths, self._poll_batches = {}, set(), []
        self._cleared_at = time.monotonic()

    def record_ancestors(self, path: str) -> None:
        """Record the files, present or not, that determine the project and fixtures of `path`."""
        for directory in Path(path).parents:
            for name in _ANCESTOR_FILES:
                self._record_settings_path(os.path.join(directory, name))

    def _record_settings_path(self, path: str) -> None:
        self._settings_paths.add(path)
        self.record_path(path)

    def record_path(self, path: str, query_time_ns: int | None = None) -> None:
        """Record the current signature of `path`, unless it has one.

        If `path` was queried before this call, `query_time_ns` is the earliest possible time.
        """
        if path not in self._signatures:
            signature = _read_signature(path)
            is_recent = _is_modified_since(signature, query_time_ns or time.time_ns())
            self._signatures[path] = _UNRELIABLE if is_recent else signature

    def update_path(self, path: str) -> None:
        self._signatures.pop(path, None)
        self.record_path(path)

    def list_all_paths(self) -> list[str]:
        return list(self._signatures)

    def list_settings_paths(self) -> list[str]:
        """Return the few paths that are cheap enough to compare before every analysis."""
        return list(self._settings_paths)

    def take_poll_batch(self) -> list[str]:
        """Return the settings paths and the next batch of all paths, in rotation."""
        if time.monotonic() - self._cleared_at < _POLL_DELAY_SECONDS:
            return self.list_settings_paths()
        if not self._poll_batches:
            self._poll_batches = list(batched(self.list_all_paths(), _PATHS_PER_POLL, strict=False))
        return [*self._settings_paths, *(self._poll_batches.pop() if self._poll_batches else ())]

    def list_affected_paths(self, reported_paths: Collection[str]) -> list[str]:
        """Return the paths to compare after the editor reported a change of `reported_paths`.

        A new module or directory may have no signature, but changes that of a listed parent.
        """
        entries = (path for path in reported_paths if path.endswith(".py") or os.path.isdir(path))
        return [*reported_paths, *map(os.path.dirname, entries)]

    def has_changed(self, paths: Iterable[str], ignored_paths: Collection[str]) -> bool:
        """Return whether one of `paths` is recorded, and has changed since."""
        return any(
            self._signatures[path] != _read_signature(path)
            for path in paths
            if path in self._signatures and path not in ignored_paths
        )


def _read_signature(path: str) -> _Signature:
    try:
        status = os.stat(path)
    except OSError, ValueError:
        return _ABSENT
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino


def _is_modified_since(signature: _Signature, start_ns: int) -> bool:
    """Return whether a write between `start_ns` and now could have the timestamp of `signature`."""
    if signature == _ABSENT:
        return False
    modified_ns = signature[0]
    # Most file systems use a clock with a tick of up to 16 ms. FAT rounds to two seconds.
    resolution_ns = 20_000_000 if modified_ns % 1_000_000_000 else 2_000_000_000
    return start_ns - resolution_ns < modified_ns < time.time_ns() + resolution_ns
