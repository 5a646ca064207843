"""Protect the user's files when `--envlint-restore` or `--envlint-fail` undoes a leak.

These options have no reference run. But each undone leak is known, so a test that inherits a
restored path is treated like one that inherits a difference.
"""

from types import FrameType
from typing import Any

from envlint._sandbox import callers, operations
from envlint._sandbox.differences import (
    BLOCKS_NEVER,
    DIRECTORY_KEY,
    Difference,
    DifferenceTracker,
    compute_digest,
)
from envlint._sandbox.exemptions import PathExemptions
from envlint._sandbox.inheritance import is_path_value
from envlint._sandbox.listing import list_temporary_roots
from envlint._sandbox.process import PUTENV_EVENTS, AuditHandler, add_audit_handlers
from envlint._sandbox.run_state import build_refusal_error
from envlint._sandbox.session import Refusal
from envlint._sandbox.system import resolve_path


class RestoreSandbox:
    """Refuses changes to existing files by a test that has used a restored path."""

    def __init__(self, project_root: str) -> None:
        self._project_root = project_root
        listings = list_temporary_roots(project_root)
        self._exemptions = PathExemptions(set(listings), listings)
        self._tracker = DifferenceTracker(self._record_use)
        self._restored: dict[str, Difference] = {}
        self._used_keys: set[str] = set()
        self._refusals: list[Refusal] = []
        self._nodeid = ""
        self._handlers: dict[str, AuditHandler] = dict.fromkeys(
            operations.FILE_EVENTS, self._check_file_event
        )
        self._restore_environ_methods = self._tracker.intercept_reads()
        add_audit_handlers(self._handlers)

    def uninstall(self) -> None:
        self._handlers.clear()  # An audit hook cannot be removed.
        self._restore_environ_methods()

    def exempt_directory(self, directory: str) -> None:
        self._exemptions.created_paths.add(resolve_path(directory))

    def record_restore(self, key: str, leaked_value: str | None, owner: str) -> None:
        """Note that `key` has just been restored, after `owner` leaked `leaked_value`."""
        if key == DIRECTORY_KEY or is_path_value(leaked_value or ""):
            self._restored[key] = (
                compute_digest(self._tracker.get_value(key)),
                BLOCKS_NEVER,
                owner,
                frozenset(),
                frozenset(),
            )
            self._tracker.differences[key] = self._restored[key]
            self._handlers.update(dict.fromkeys(PUTENV_EVENTS, self._tracker.handle_putenv))

    def start_node(self, nodeid: str) -> None:
        """Start the test or the import `nodeid`, which has not used any restored key yet."""
        self._nodeid = nodeid
        self._used_keys = set()
        self._tracker.set_differences(dict(self._restored))

    def pop_refusals(self) -> list[Refusal]:
        refusals, self._refusals = self._refusals, []
        return list(dict.fromkeys(refusals))

    def _record_use(self, keys: list[str], _frame: FrameType) -> None:
        self._used_keys.update(keys)

    def _check_file_event(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        __tracebackhide__ = True
        for operation in operations.list_file_operations(event, arguments, frame):
            if self._exemptions.is_exempt(operation.path):
                continue
            if operation.name == operations.CREATE:
                self._exemptions.created_paths.add(operation.path)
            keys = sorted(self._used_keys)
            if operation.is_relative and self._tracker.is_differing(DIRECTORY_KEY):
                keys = [DIRECTORY_KEY]
            if keys and operation.exists and not callers.is_called_by_tool(frame):
                site = callers.find_project_site(frame, self._project_root)
                leaked_by = {key: self._restored[key][2] for key in keys}
                self._refusals.append(
                    Refusal(self._nodeid, operation.name, operation.path, site, (*keys,), leaked_by)
                )
                raise build_refusal_error(f"{operation.name} {operation.path}")
