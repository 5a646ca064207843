"""What one process knows about the current run, and the check that every rule ends in."""

import marshal
lazy from collections.abc import Iterable
lazy from types import FrameType
lazy from typing import Any

from envlint._sandbox import callers, log
from envlint._sandbox.differences import DIRECTORY_KEY, DifferenceTracker
from envlint._sandbox.exemptions import PathExemptions
from envlint._sandbox.system import read_bytes, real_os

_EACCES = 13


def build_refusal_error(description: str) -> PermissionError:
    return PermissionError(_EACCES, f"envlint refused to {description}")


class RunState:
    """The policy that `Sandbox.prepare_run` wrote, and the records of the run's processes."""

    def __init__(self, run_directory: str, tracker: DifferenceTracker) -> None:
        policy = marshal.loads(read_bytes(real_os.path.join(run_directory, log.POLICY_FILE)))
        self.run_directory = run_directory
        self.tracker = tracker
        self.log = log.RunLog(run_directory)
        self.is_reference: bool = policy["is_reference"]
        self.project_root: str = policy["project_root"]
        self.exemptions = PathExemptions(policy["temporary_roots"], policy["listings"])
        self.exemptions.created_paths |= policy["created_paths"]
        self.rights: set[tuple[str, str]] = policy["rights"]
        """The (operation, target) pairs that the reference run performed."""
        self.initial_ports: set[int] = policy["initial_ports"]
        self.guard_lines: set[tuple[str, int]] = policy["guard_lines"]
        self.watched_functions: set[tuple[str, str]] = policy["watched_functions"]
        self.bound_addresses: set[object] = set()
        self.taint_keys: set[str] = set()
        """The differing variables that any process of the run has read."""
        self.worker = real_os.environ.get("PYTEST_XDIST_WORKER", "")
        self.nodeid = ""
        self.has_failed_in_reference = False
        self.owner_pid: int | None = None
        """The ID of the pytest process, if this is that process or a fork of it."""
        self._logged_records: set[tuple[str, object]] = set()

    def add_record(self, kind: str, payload: Any) -> None:
        """Log a record, unless this process has already logged an equal one."""
        if (kind, payload) not in self._logged_records:
            self._logged_records.add((kind, payload))
            self.log.append_record(kind, payload)

    def add_created_path(self, path: str) -> None:
        self.exemptions.created_paths.add(path)
        self.add_record(log.CREATED, path)

    def add_right(self, operation: str, target: str) -> None:
        self.add_record(log.RIGHT, (operation, target))

    def synchronize(self) -> None:
        """Apply what the other processes of the run have logged."""
        for kind, payload in self.log.read_new_records():
            if kind == log.CREATED:
                self.exemptions.created_paths.add(payload)
            elif kind == log.BOUND:
                self.bound_addresses.add(payload)
            elif kind == log.TAINT:
                self.taint_keys.add(payload)
            elif kind == log.NODE + self.worker and self.owner_pid != real_os.getpid():
                self.nodeid = payload

    def is_exempt(self, path: str) -> bool:
        if not self.exemptions.is_exempt(path):
            self.synchronize()
            return self.exemptions.is_exempt(path)
        return True

    def is_in_project(self, path: str) -> bool:
        root = real_os.path.normcase(self.project_root)
        return (path + real_os.sep).startswith(root + real_os.sep)

    def get_nodeid(self) -> str:
        """Return the node ID of the running test. A pool's process may outlive many tests."""
        if self.owner_pid != real_os.getpid():
            self.synchronize()
        return self.nodeid

    def refuse_operation(
        self, operation: str, target: str, frame: FrameType, keys: Iterable[str] = ()
    ) -> None:
        """Log a refusal and raise `PermissionError`, unless `frame` works for a trusted tool.

        The log is needed because the code under test may swallow the error. `keys` are the keys
        that caused the refusal; by default they are inferred from what the scope has read.
        """
        __tracebackhide__ = True
        if callers.is_called_by_tool(frame):
            return
        tracker = self.tracker
        differing_keys = tracker.list_differing_keys()
        if not keys:
            keys = tracker.read_keys or differing_keys or self.taint_keys
            if DIRECTORY_KEY in differing_keys:
                keys = {DIRECTORY_KEY, *keys}
        leaked_by = {key: tracker.differences[key][2] for key in keys if key in tracker.differences}
        site = callers.find_project_site(frame, self.project_root)
        refusal = self.get_nodeid(), operation, target, site, tuple(sorted(keys)), leaked_by
        self.log.append_record(log.REFUSAL, refusal)
        raise build_refusal_error(f"{operation} {target}, which the reference run did not do")
