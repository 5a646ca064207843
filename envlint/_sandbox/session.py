"""The sandbox as `envlint-hunt` sees it: prepare each run, and read its result."""

import marshal
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from envlint._sandbox import inheritance, log
from envlint._sandbox.inheritance import InheritedValue
from envlint._sandbox.listing import list_project, list_temporary_roots
from envlint._sandbox.system import list_listening_ports, resolve_path


@dataclass(frozen=True)
class Refusal:
    """An operation that the sandbox prevented."""

    nodeid: str
    """The running test or the file being imported; "" at startup and at exit."""
    operation: str
    target: str
    """A path, an address or a command."""
    site: str | None
    """The innermost calling line in the project, as `path:line`."""
    keys: tuple[str, ...]
    """The variables, or `=directory`, whose difference from the reference run is implicated."""
    leaked_by: dict[str, str] = field(default_factory=dict, compare=False)
    """By key, the test, file or fixture that set the value in one of the two runs."""

    def describe(self) -> str:
        """Return a phrase such as "delete /home/user/.app, at app.py:9"."""
        return f"{self.operation} {self.target}" + (f", at {self.site}" if self.site else "")


class Executions:
    """The tests in which each watched function, a (path, qualified name), has executed."""

    def __init__(self) -> None:
        self.replaced_keys: dict[tuple[str, str], dict[str, frozenset[str]]] = {}
        """By function and node ID, the leaked keys that the test had replaced before every call."""

    def add_call(self, function: tuple[str, str], nodeid: str, keys: frozenset[str]) -> None:
        keys_by_test = self.replaced_keys.setdefault(function, {})
        keys_by_test[nodeid] = keys_by_test.get(nodeid, keys) & keys

    def list_tests(self, function: tuple[str, str], inherited_key: str | None = None) -> set[str]:
        """Return the tests that executed `function`, except those that replaced `inherited_key`."""
        keys_by_test = self.replaced_keys.get(function, {})
        return {test for test, keys in keys_by_test.items() if inherited_key not in keys}


@dataclass
class SandboxResult:
    refusals: list[Refusal] = field(default_factory=list)
    executions: Executions = field(default_factory=Executions)
    differing_reads: dict[str, set[str]] = field(default_factory=dict)
    """By variable, the node IDs that read it while it differed from the reference run."""
    shared_files: dict[str, dict[str, str]] = field(default_factory=dict)
    """By node ID, each path that it used, and the other node that had changed that path before."""


@dataclass(frozen=True)
class SandboxRun:
    directory: Path
    is_reference: bool
    watched_functions: dict[tuple[str, str], tuple[str, str]]
    """The functions as the caller named them, by (resolved path, qualified name)."""

    @property
    def environ(self) -> dict[str, str]:
        """The variables to add to the environment of the pytest process."""
        return {log.RUN_VARIABLE: str(self.directory)}


class Sandbox:
    """Accumulates the rights of the reference runs, and grants only those to the other runs.

    Create it before the first run, since it lists what exists. Its files go in `directory`.
    """

    def __init__(self, directory: Path, project_root: Path) -> None:
        self._directory = directory.absolute()
        self._run_count = 0
        root = os.path.realpath(project_root)
        temporary_listings = list_temporary_roots(root)
        self._created_paths = {resolve_path(str(directory))}
        self._rights: set[tuple[str, str]] = set()
        self._policy = {
            "project_root": root,
            "temporary_roots": set(temporary_listings),
            "listings": list_project(root) | temporary_listings,
            "initial_ports": list_listening_ports(),
            "created_paths": self._created_paths,
            "rights": self._rights,
            "guard_lines": set(),
        }
        self._states: dict[str, dict[str, Any]] = {}
        self._failed_nodeids: set[str] = set()

    def set_guard_lines(self, lines_by_path: dict[str, set[int]]) -> None:
        """Declare the lines that a trial edit adds to save and restore variables, for later runs.

        Their reads do not taint a run. Otherwise a fix would be refused for its own save.
        """
        self._policy["guard_lines"] = {
            (resolve_path(path), line) for path, lines in lines_by_path.items() for line in lines
        }

    def prepare_run(
        self, *, is_reference: bool = False, watched_functions: Iterable[tuple[str, str]] = ()
    ) -> SandboxRun:
        """Write the policy of a run. `watched_functions` are (path, qualified name) pairs."""
        self._run_count += 1
        directory = self._directory / f"run-{self._run_count}"
        directory.mkdir(parents=True)
        functions = {(resolve_path(path), name): (path, name) for path, name in watched_functions}
        policy = self._policy | {"is_reference": is_reference, "watched_functions": set(functions)}
        (directory / log.LOG_FILE).touch()
        (directory / log.POLICY_FILE).write_bytes(marshal.dumps(policy))
        scopes = marshal.dumps((self._states, self._failed_nodeids))
        (directory / inheritance.SCOPES_FILE).write_bytes(scopes)
        return SandboxRun(directory, is_reference, functions)

    def finish_run(self, run: SandboxRun) -> SandboxResult:
        """Return the result of `run`, whose pytest process has ended, and delete its files."""
        result = SandboxResult()
        for kind, payload in log.RunLog(str(run.directory)).read_new_records():
            if kind == log.REFUSAL:
                result.refusals.append(Refusal(*payload))
            elif kind == log.READ:
                result.differing_reads.setdefault(payload[0], set()).add(payload[1])
            elif kind == log.SHARED:
                result.shared_files.setdefault(payload[0], {})[payload[1]] = payload[2]
            elif kind == log.EXECUTED:
                result.executions.add_call(run.watched_functions[payload[:2]], *payload[2:])
            elif kind == log.CREATED:
                # A later run must be able to clean up after this one, whichever kind this is.
                self._created_paths.add(payload)
            elif run.is_reference:
                self._apply_reference_record(kind, payload)
        result.refusals = list(dict.fromkeys(result.refusals))
        shutil.rmtree(run.directory, ignore_errors=True)
        return result

    def get_value_kinds(self, key: str) -> set[str]:
        """Return the kinds of the values of `key` that tests leaked in the reference run.

        The kinds are "temporary" (a directory), "temporary-path", "path", "address" and "other".
        """
        return {value.kind for value in self._list_values(key) if not _is_default(value)}

    def has_temporary_default(self, key: str) -> bool:
        """Return whether a conftest or a session fixture sets `key` to a temporary directory."""
        return any(
            _is_default(value) and value.kind == inheritance.TEMPORARY_DIRECTORY
            for value in self._list_values(key)
        )

    def _list_values(self, key: str) -> list[InheritedValue]:
        return [InheritedValue(*state[key]) for state in self._states.values() if key in state]

    def _apply_reference_record(self, kind: str, payload: Any) -> None:
        if kind == log.RIGHT:
            self._rights.add(payload)
        elif kind == log.INHERITED:
            self._states[payload[0]] = payload[1]
        elif kind == log.FAILED:
            self._failed_nodeids.add(payload)


def _is_default(value: InheritedValue) -> bool:
    return value.source == inheritance.CONFIGURATION
