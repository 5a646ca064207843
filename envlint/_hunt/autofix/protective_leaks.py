"""Find the leaks whose fix is unsafe even if a trial run passes with no refusal.

There are two cases. A test that depends on the leak did not run. Or the leak is protective: a later
test may write, delete, connect or start a process through the leaked resource, although it did no
harm on this machine:

    def test_a(tmp_path):
        os.environ["HOME"] = str(tmp_path)

    def test_b():
        if (path := Path.home() / ".app").exists():  # false here, true on another machine
            shutil.rmtree(path)
"""

import fnmatch
import os
from collections.abc import Collection, Iterator, Mapping
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

from envlint._base.nodeids import strip_parameter_id
from envlint._facade import (
    DefinitionRef,
    FixPlanner,
    LeakId,
    LeakUsage,
    get_leak_id,
    resolve_nodeid,
)
from envlint._hunt.autofix.measurement import FunctionKey
from envlint._hunt.runs import PytestRun
from envlint._pytest_plugin.report.messages import format_resource
from envlint._pytest_plugin.report.records import (
    LeakRecord,
    PytestOutcome,
    RecordedResourceKind,
)
from envlint._sandbox.inheritance import is_formatting_variable
from envlint._sandbox.session import Executions

_SIDE_EFFECT = "may write, delete, connect or start a process through"
_MODULE_NAME = "<module>"
"""The qualified name of a module's top-level code."""


class RequiredLeak(NamedTuple):
    """A leak that must stay, with the `reason` for the user."""

    record: LeakRecord
    reason: str
    is_protective: bool
    """Whether a session-wide temporary value, in place of the leak, would serve as well."""


class LeakDependents:
    """Combines static analysis of each leak in the plain `run` with what the run executed.

    `location_keys` are the keys of the resources whose leaked value was a path or an address.
    `replaced_keys` are the variables that have a temporary value for the whole session, so that
    their leaks protect nothing. `known_usages` are the `usages` of an earlier round, which still
    hold because a fix adds no read.
    """

    def __init__(
        self,
        planner: FixPlanner,
        run: PytestRun,
        *,
        location_keys: Collection[str],
        replaced_keys: Collection[str],
        known_usages: Mapping[LeakId, LeakUsage],
    ) -> None:
        self._run, self._location_keys = run, location_keys
        self._planner = planner
        self._positions = {strip_parameter_id(test): index for index, test in enumerate(run.tests)}
        # Reverting a removal that only cleans up another test's leak brings back no real value.
        self._leaks = [
            leak
            for leak in run.leaks
            if not (leak.known_by or leak.cleans_up_after or leak.key in replaced_keys)
            and leak.state is not RecordedResourceKind.ENVIRON
        ]
        leaks_by_id = {get_leak_id(leak): leak for leak in self._leaks}
        self.usages = {
            leak_id: known_usages.get(leak_id) or self._find_usage(leak)
            for leak_id, leak in leaks_by_id.items()
        }
        self._readers = {(strip_parameter_id(use.nodeid), use.key) for use in run.uses}
        tests = [resolve_nodeid(run.root, test) for test in run.tests]
        self._is_in_file_order = all(Path(a.path) <= Path(b.path) for a, b in pairwise(tests))
        self._is_run_in_testpaths = all(map(self._is_in_testpaths, {test.path for test in tests}))
        self._executed_tests: set[tuple[str, ...]] = set()
        self._skipped_positions: dict[tuple[str, ...], int] = {}
        for position, (test, outcome) in enumerate(zip(tests, run.outcomes, strict=True)):
            if outcome is PytestOutcome.SKIPPED:
                self._skipped_positions[self._get_test_key(test)] = position
            else:
                self._executed_tests.add(self._get_test_key(test))
        for nodeid in run.deselected:
            self._executed_tests.discard(self._get_test_key(resolve_nodeid(run.root, nodeid)))

    def _find_usage(self, leak: LeakRecord) -> LeakUsage:
        path, names = resolve_nodeid(self._run.root, leak.trigger)
        usage = self._planner.find_usage(leak, DefinitionRef(path, names or (_MODULE_NAME,)))
        if is_formatting_variable(leak.key):
            return usage._replace(side_effect_functions={}, is_complete=True)
        return usage

    @property
    def side_effect_functions(self) -> set[FunctionKey]:
        """The functions that may write, delete, connect or start a process through a leak."""
        return {
            _get_function_key(function)
            for usage in self.usages.values()
            for function in usage.side_effect_functions
        }

    @property
    def possibly_protective_ids(self) -> set[LeakId]:
        """The leaks that may be protective, depending on which functions execute."""
        return {leak_id for leak_id, usage in self.usages.items() if usage.side_effect_functions}

    @property
    def protected_files(self) -> set[str]:
        """The files of the tests that may call one of `side_effect_functions`."""
        return {
            test.path
            for usage in self.usages.values()
            for tests in usage.side_effect_functions.values()
            for test in tests
        }

    def find_required_leaks(self, executions: Executions) -> dict[LeakId, RequiredLeak]:
        """Return the leaks that must stay, given the tests in which each function has executed."""
        required_leaks = {}
        for leak in self._leaks:
            usage = self.usages[get_leak_id(leak)]
            if test := next(self._iter_unexecuted_tests(leak, usage.dependent_tests), None):
                reason = f"{test} may depend on {describe_leaked_resource(leak)}, and did not run"
                required_leaks[get_leak_id(leak)] = RequiredLeak(leak, reason, False)
            side_effect_tests = set().union(*usage.side_effect_functions.values())
            reasons = chain(
                self._iter_protections(leak, usage, executions),
                (
                    f"{test} {_SIDE_EFFECT} {format_resource(leak)}, and did not run"
                    for test in self._iter_unexecuted_tests(leak, side_effect_tests)
                ),
            )
            if reason := next(reasons, ""):
                required_leaks[get_leak_id(leak)] = RequiredLeak(leak, reason, True)
        return required_leaks

    def find_active_protections(self, executions: Executions) -> set[LeakId]:
        """Return the leaks that protect a test that runs, so that no run may undo them.

        Any other leak that stays can be undone in a run, to reveal the leaks that it masks.
        """
        return {
            get_leak_id(leak)
            for leak in self._leaks
            if any(self._iter_protections(leak, self.usages[get_leak_id(leak)], executions))
        }

    def _iter_protections(
        self, leak: LeakRecord, usage: LeakUsage, executions: Executions
    ) -> Iterator[str]:
        """Yield a description of each test of the run that `leak` may keep from real files."""
        name = format_resource(leak)
        for function, tests in usage.side_effect_functions.items():
            test_keys = set(map(self._get_test_key, tests))
            for test in sorted(executions.list_tests(_get_function_key(function), leak.key)):
                if self._is_exposed(leak, test, test_keys):
                    subject = test or "the end of the session"
                    yield f"{subject} {_SIDE_EFFECT} {name}, in {self._format_definition(function)}"
        if not usage.is_complete and leak.key in self._location_keys:
            for use in self._run.uses:
                if (use.leaked_by, use.key) == (leak.owner, leak.key):
                    yield f"{use.nodeid} uses {name}, and the analysis of its effects is incomplete"

    def _is_exposed(self, leak: LeakRecord, test: str, test_keys: set[tuple[str, ...]]) -> bool:
        """Return whether a function that executed in `test` may have got the value of `leak`.

        `test` is "" outside all tests. `test_keys` are the tests that may call the function.
        """
        reference = resolve_nodeid(self._run.root, test)
        is_reaching = self._get_test_key(reference) in test_keys
        if test == strip_parameter_id(leak.trigger) and not leak.is_by_import:
            # The leaking test is among `test_keys` only for a higher-scoped teardown, which runs
            # within the last test of its scope.
            return is_reaching and not leak.is_by_fixture
        # A test that neither reads the leak nor reaches the function sets its own value.
        return (
            (is_reaching or not test or (test, leak.key) in self._readers)
            and not self._keeps_value(leak, reference)
            and self._find_last_leak(leak.key, test) is leak
        )

    def _find_last_leak(self, key: str, test: str) -> LeakRecord | None:
        """Return the leak of the resource `key` that is in effect when `test` starts."""
        position = self._positions.get(test, len(self._run.tests))
        earlier_leaks = (
            leak
            for leak in reversed(self._run.leaks)
            if leak.key == key and self._get_position(leak) < position
        )
        return next(earlier_leaks, None)

    def _iter_unexecuted_tests(
        self, leak: LeakRecord, tests: Collection[DefinitionRef]
    ) -> Iterator[str]:
        """Yield the names of those of `tests` that did not run, and that `leak` would reach."""
        for test in sorted(tests):
            is_unexecuted = self._get_test_key(test) not in self._executed_tests
            if (
                is_unexecuted
                and self._shares_process(test)
                and self._may_reach(leak, test)
                and not self._keeps_value(leak, test)
            ):
                yield self._format_definition(test)

    def _shares_process(self, test: DefinitionRef) -> bool:
        """Return False for a `test` outside `testpaths`, which pytest runs only on its own."""
        return self._is_in_testpaths(test.path) or not self._is_run_in_testpaths

    def _is_in_testpaths(self, path: str) -> bool:
        candidates = [path, *map(str, Path(path).parents)]
        patterns = self._planner.testpaths
        return any(fnmatch.filter(candidates, pattern) for pattern in patterns)

    def _keeps_value(self, leak: LeakRecord, test: DefinitionRef) -> bool:
        """Return whether `test` is in the scope of the owner of `leak`, so a fix spares it."""
        trigger = resolve_nodeid(self._run.root, leak.trigger)
        if leak.kind == "class fixture":
            return (trigger.path, trigger.names[:-1]) == (test.path, test.names[:-1])
        return leak.kind in ("import", "module fixture") and trigger.path == test.path

    def _may_reach(self, leak: LeakRecord, test: DefinitionRef) -> bool:
        """Return whether `leak` may be in effect for `test`, had it run in file order.

        Otherwise one test that did not run would withhold the fix of every leak of its resource.
        """

        def compare_to_test(other: LeakRecord) -> int:
            """Return -1 if `other` precedes `test`, 1 if it follows it, or 0 if unknown."""
            if other.is_by_import:
                return -1
            if (position := self._skipped_positions.get(self._get_test_key(test))) is not None:
                return -1 if self._get_position(other) < position else 1
            trigger = resolve_nodeid(self._run.root, other.trigger)
            return self._compare_definitions(trigger, test) if self._is_in_file_order else 0

        leaks = [other for other in self._run.leaks if other.key == leak.key]
        # A later leak hides this one, unless it builds on the value, as `PATH += ...` does.
        is_hidden = any(
            compare_to_test(later) < 0
            and not later.is_by_import
            and (later.hidden_by or (get_leak_id(later)[0], later.key) not in self._readers)
            for later in leaks[leaks.index(leak) + 1 :]
        )
        return compare_to_test(leak) <= 0 and not is_hidden

    def _compare_definitions(self, first: DefinitionRef, second: DefinitionRef) -> int:
        """Return -1 if the test `first` precedes `second`, 1 if it follows it, or 0 if unknown.

        The order within a class is unknown, since unittest sorts its methods by name.
        """
        if first.path != second.path:
            return -1 if Path(first.path) < Path(second.path) else 1
        if not (first.names and second.names):
            return 0
        starts = self._planner.get_definition_offsets(first.path)
        first_start, second_start = starts.get(first.names[0]), starts.get(second.names[0])
        if first_start is None or second_start is None or first_start == second_start:
            return 0
        return -1 if first_start < second_start else 1

    def _get_position(self, leak: LeakRecord) -> int:
        """Return the index of the test that triggered `leak`, or -1 for an import."""
        return self._positions.get(strip_parameter_id(leak.trigger), -1)

    @staticmethod
    def _get_test_key(test: DefinitionRef) -> tuple[str, ...]:
        """Omit the class of `test`, since an inherited test runs under its subclass's name."""
        return test.path, *test.names[-1:]

    def _format_definition(self, definition: DefinitionRef) -> str:
        path = os.path.relpath(definition.path, self._run.root).replace(os.sep, "/")
        return "::".join([path, *definition.names])


def describe_leaked_resource(leak: LeakRecord) -> str:
    """Return "the leaked HOME" or "the leaked working directory" for `leak`."""
    return f"the leaked {format_resource(leak).removeprefix('the ')}"


def _get_function_key(function: DefinitionRef) -> FunctionKey:
    return function.path, ".".join(function.names) or _MODULE_NAME
