"""Detect the files through which one test may affect another."""

lazy from collections.abc import Callable
lazy from typing import Any

from envlint._sandbox.exemptions import is_cache_or_device
from envlint._sandbox.system import list_ancestors, real_os, resolve_path

LISTING_EVENTS = ("os.listdir", "os.scandir")


class SharedFileTracker:
    """Calls `on_share(node ID, path, writer)` when a test uses a path that another test changed."""

    def __init__(self, on_share: Callable[[str, str, str], None]) -> None:
        self._on_share = on_share
        self._writers: dict[str, str] = {}
        """By path, the node ID that last changed it."""
        self._last_changed_entries: dict[str, dict[str, str]] = {}
        """By directory and by node ID, the entry that the node changed last."""
        self._names: set[str] = set()
        self._tool_directories: set[str] = set()

    def exclude_directory(self, path: str) -> None:
        """Ignore everything under `path`, which pytest has created for `tmp_path` or the like."""
        self._tool_directories.add(path)

    def record_change(self, nodeid: str, path: str) -> None:
        if is_cache_or_device(path) or not self._tool_directories.isdisjoint(list_ancestors(path)):
            return
        self._report_access(nodeid, path)
        self._writers[path] = nodeid
        directory, name = real_os.path.split(path)
        self._last_changed_entries.setdefault(directory, {})[nodeid] = path
        self._names.add(name)

    def record_read(self, nodeid: str, raw_path: Any, *, is_listing: bool) -> None:
        """Handle the path argument of `open` or, if `is_listing`, of `listdir` or `scandir`."""
        if not self._writers:
            return
        try:
            path = real_os.path.normcase(real_os.fsdecode("." if raw_path is None else raw_path))
            # Resolving a path costs a system call for each component, so test the name first.
            if not is_listing and real_os.path.basename(path) not in self._names:
                return
            path = resolve_path(path)
        except OSError, TypeError, ValueError:
            return
        entries = self._last_changed_entries.get(path, {}) if is_listing else {}
        for each in (path, *entries.values()):
            self._report_access(nodeid, each)

    def _report_access(self, nodeid: str, path: str) -> None:
        if (writer := self._writers.get(path, nodeid)) != nodeid:
            self._on_share(nodeid, path, writer)
