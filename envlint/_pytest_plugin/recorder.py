"""The pytest hooks that delimit each owner (test, higher-scoped fixture or test file import)."""

import json
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import pytest

from envlint._pytest_plugin.owner_code import (
    OwnerCodeLocator,
    get_fixture_name,
    is_session_configuration,
)
from envlint._pytest_plugin.record_builder import RecordBuilder
from envlint._pytest_plugin.report import messages
from envlint._pytest_plugin.report.events import EventEmitter, PluginEvent
from envlint._pytest_plugin.report.outcomes import add_error, is_rerun, merge_outcome
from envlint._pytest_plugin.report.records import LeakRecord, PytestOutcome
from envlint._pytest_plugin.report.replay import ReplayCommandBuilder
from envlint._pytest_plugin.watch.cached_values import CachedValue
from envlint._pytest_plugin.watch.owner_changes import RuntimeLeak, RuntimeOwner, RuntimeOwnerKind
from envlint._pytest_plugin.watch.process_state import DIRECTORY_KEY, ENVIRON_KEY
from envlint._pytest_plugin.watch.process_watcher import ProcessWatcher, RuntestPhase
from envlint._settings.model import Settings
lazy from envlint._pytest_plugin.known_leaks import KnownLeaks
lazy from envlint._sandbox.restore_sandbox import RestoreSandbox


class LeakRecorder:
    """A plugin that tells the tracker when owners start and end, and emits their leaks as events.

    It runs in each process that executes tests, and undoes leaks if the options request that.
    """

    def __init__(
        self,
        config: pytest.Config,
        watcher: ProcessWatcher,
        settings: Settings,
        replay: ReplayCommandBuilder,
        emit: EventEmitter,
        kept_keys: dict[str, list[str]] | None,
        sandbox: RestoreSandbox | None,
    ) -> None:
        self._sandbox = sandbox
        self._watcher, self._tracker = watcher, watcher.tracker
        self._settings = settings
        self._replay = replay
        self._emit = emit
        self._locator = OwnerCodeLocator(watcher.resolver)
        self._record_builder = RecordBuilder(config, self._locator, replay)
        self._fails_on_leak: bool = config.option.envlint_fail
        self._kept_keys = kept_keys
        self._known_leaks = None
        self._is_hunt_run = config.option.envlint_journal is not None
        if self._fails_on_leak or (self._is_hunt_run and config.option.envlint_json):
            self._known_leaks = KnownLeaks(watcher.resolver, self._locator, settings)
        self._restores_all: bool = config.option.envlint_restore
        self._undo_keys = frozenset(json.loads(config.option.envlint_undo or "[]"))
        self._may_restore = self._fails_on_leak or self._restores_all or bool(self._undo_keys)
        self._pid = watcher.state.getpid()
        self._clock = time.perf_counter
        self._item: pytest.Item | None = None
        self._fixtures_by_node: dict[object, list[RuntimeOwner]] = {}
        """By scope node, the higher-scoped fixtures whose leaks have not been collected."""
        self._pending_errors: list[LeakRecord] = []
        self._attempt_errors: list[LeakRecord] = []
        """The errors of the running test's last attempt, which a rerun would discard."""
        self._attempt_leaks: set[tuple[str, str]] = set()
        """The (owner, key) of the leaks in the running test's earlier attempts."""
        self._emitted_leaks: set[tuple[str, str]] = set()
        self._is_failure_explained = False
        self._outcome = PytestOutcome.PASSED

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        if not isinstance(collector, pytest.File):
            return (yield)
        owner = RuntimeOwner(RuntimeOwnerKind.IMPORT, collector.nodeid, collector)
        self._tracker.enter_owner(owner)
        try:
            report = yield
            if not report.passed:
                self._watcher.uses.record_failure()
            self._emit_uses(collector.nodeid, PytestOutcome(report.outcome))
            return report
        finally:
            self._tracker.leave_owner(owner)
            self._handle_leaks(self._tracker.collect_leaks(owner, self._is_allowed))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, Any, Any]:
        original_indexes = {id(item): index for index, item in enumerate(items)}
        result = yield
        indexes = [original_indexes.get(id(item), -1) for item in items]
        self._replay.is_reordered = indexes != sorted(indexes)
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        watcher, owner = self._watcher, RuntimeOwner(RuntimeOwnerKind.TEST, "", item)
        self._item, self._is_failure_explained, self._outcome = item, False, PytestOutcome.PASSED
        self._attempt_errors, self._attempt_leaks, self._emitted_leaks = [], set(), set()
        if self._undo_keys:
            self._tracker.undo_fixture_changes(
                self._undo_keys, kept_fixtures=getattr(item, "fixturenames", ())
            )
        watcher.resolver.doctest = getattr(item, "dtest", None)
        watcher.begin_test(owner)
        try:
            # An interrupt skips the check, because the test's fixtures have not been torn down.
            result = yield
            self._tracker.leave_owner(owner)
            self._check_test()
            watcher.cached_values.end_test(item.nodeid)
            self._emit_uses(item.nodeid, self._outcome)
            return result
        finally:
            self._tracker.leave_owner(owner)
            watcher.current_test, watcher.phase, self._item = None, RuntestPhase.TEARDOWN, None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self) -> None:
        self._watcher.phase = RuntestPhase.TEARDOWN
        self._watcher.cached_values.flush_globals()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        # After the teardown, a plugin may rerun the test within the same protocol call.
        self._watcher.phase = RuntestPhase.SETUP if call.when == "teardown" else RuntestPhase.CALL
        if call.when == "setup" and report.passed:
            self._emit_cached_values(self._watcher.cached_values.pop_surviving_values())
        if not report.passed:
            self._outcome = merge_outcome(report, self._outcome)
            self._watcher.uses.record_failure()
        if (report.outcome == "failed" or self._is_hunt_run) and item is self._item:
            self._report_leak_accesses(item, call, report)
        if call.when == "teardown" and self._may_restore:
            self._tracker.flush_changes()
            self._check_test()
            self._add_leak_errors(report)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Carry an attempt's leaks over to its rerun, where code that runs once would not leak."""
        if is_rerun(report):
            self._pending_errors += self._attempt_errors
            self._attempt_errors, self._attempt_leaks = [], set(self._emitted_leaks)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: Any
    ) -> Generator[None, Any, Any]:
        defined_at = self._locator.register_fixture(fixturedef)
        if request.scope == "function":
            return (yield)
        node = request.node
        owner = RuntimeOwner(
            RuntimeOwnerKind.CONFIGURATION
            if is_session_configuration(fixturedef, request)
            else RuntimeOwnerKind.FIXTURE,
            get_fixture_name(fixturedef, request),
            self._item or node,
            request.scope,
            fixturedef.argname,
            defined_at,
        )
        with self._track_fixture_setup(owner, node, request.addfinalizer):
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._emit_cached_values(self._watcher.cached_values.pop_remaining_values())

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        """Wrap `Package.setup`, which calls a package's `setup_module` without a fixture."""
        if isinstance(collector, pytest.Package) and "setup" not in vars(collector):
            vars(collector)["setup"] = partial(self._set_up_package, collector, collector.setup)

    def _set_up_package(self, package: pytest.Package, setup: Callable[[], None]) -> None:
        __tracebackhide__ = True
        name = f"{package.nodeid}::setup_module"
        owner = RuntimeOwner(RuntimeOwnerKind.FIXTURE, name, self._item or package, "package")
        with self._track_fixture_setup(owner, package, package.addfinalizer):
            setup()

    @contextmanager
    def _track_fixture_setup(
        self, owner: RuntimeOwner, node: Any, addfinalizer: Callable[[Callable[[], None]], None]
    ) -> Iterator[None]:
        """Attribute writes in the `with` block, and in the matching teardown, to the fixture
        `owner`.

        `node` is the pytest node of the fixture's scope. `addfinalizer` registers a callback that
        runs in the fixture's teardown.
        """
        if node not in self._fixtures_by_node:
            self._fixtures_by_node[node] = []
            node.addfinalizer(partial(self._end_scope, node))
        self._fixtures_by_node[node].append(owner)
        # Finalizers run last in, first out, so these two enclose the fixture's own teardown.
        teardown_start_times: list[float] = []
        addfinalizer(partial(self._end_teardown, owner, node, teardown_start_times))
        self._tracker.enter_owner(owner)
        self._tracker.active_fixtures.append(owner)
        try:
            yield
        finally:
            self._tracker.leave_owner(owner)
            addfinalizer(partial(self._begin_teardown, owner, node, teardown_start_times))

    def _begin_teardown(
        self, owner: RuntimeOwner, node: object, teardown_start_times: list[float]
    ) -> None:
        """Make fixture `owner` the current owner for its teardown, and record the start time."""
        if (
            self._may_restore
            and self._watcher.phase == RuntestPhase.TEARDOWN
            and node is not self._item
        ):
            self._tracker.flush_changes()
            # Undo the test's leaks first, so the fixture's teardown sees the state that it set up.
            self._check_test()
        teardown_start_times.append(self._clock())
        self._tracker.leave_owner(owner)
        self._tracker.enter_owner(owner)

    def _end_teardown(
        self, owner: RuntimeOwner, node: object, teardown_start_times: list[float]
    ) -> None:
        """Finish the teardown of fixture `owner`, whose scope is `node`.

        Its leaks are normally collected by `_end_scope`. If pytest tears it down early, for a new
        parameter, they are collected here, provided no older fixture of the scope could undo them.
        """
        self._tracker.end_fixture(owner, teardown_start_times[0])
        if self._watcher.phase == RuntestPhase.TEARDOWN and node is not self._item:
            # The fixture stays the current owner for its `request.node.addfinalizer` callbacks.
            return
        self._tracker.leave_owner(owner)
        # Its parameter is changing. An older fixture of the scope may still undo its writes.
        siblings = self._fixtures_by_node.get(node, [])
        if next((other for other in siblings if other.argname or other.changes), None) is owner:
            siblings.remove(owner)
            self._handle_leaks(self._tracker.collect_fixture_leaks([owner], self._is_allowed))

    def _end_scope(self, node: object) -> None:
        """Collect and handle the leaks of all higher-scoped fixtures whose scope is `node`."""
        owners = self._fixtures_by_node.pop(node)
        for owner in owners:
            self._tracker.leave_owner(owner)
        self._handle_leaks(self._tracker.collect_fixture_leaks(owners, self._is_allowed))

    def _check_test(self) -> None:
        """Collect and handle the leaks that the running test has made so far."""
        owner, item = self._watcher.current_test, self._item
        if owner is not None and item is not None:
            leaks = self._tracker.collect_leaks(owner, self._is_allowed_for_test)
            if leaks:
                owner.name = item.nodeid
                self._handle_leaks(leaks)

    def _is_allowed(self, key: str) -> bool:
        """Return whether the project's settings allow the variable `key` to leak."""
        return key not in (DIRECTORY_KEY, ENVIRON_KEY) and self._settings.is_variable_allowed(key)

    def _is_allowed_for_test(self, key: str) -> bool:
        """Return whether an `envlint_allow` marker or the settings allow the test to leak `key`."""
        assert self._item is not None
        for mark in self._item.iter_markers("envlint_allow"):
            groups = (arg if isinstance(arg, list | tuple | set) else [arg] for arg in mark.args)
            patterns = [str(pattern) for group in groups for pattern in group]
            is_variable = key not in (DIRECTORY_KEY, ENVIRON_KEY)
            if not mark.args or (is_variable and any(fnmatchcase(key, glob) for glob in patterns)):
                return True
        return self._is_allowed(key)

    def _handle_leaks(self, leaks: list[RuntimeLeak]) -> None:
        """Undo those of `leaks` that the options select, and emit an event for each leak.

        Under `--envlint-fail`, also queue an error for each leak that is not suppressed.
        """
        if not leaks or self._watcher.state.getpid() != self._pid:
            # A forked child's leaks end with that process.
            return
        suppressions = [
            self._known_leaks.find_suppression(leak, leaks) if self._known_leaks else None
            for leak in leaks
        ]
        leaks_to_undo = [
            leak
            for leak, known_by in zip(leaks, suppressions, strict=True)
            if self._should_undo(leak, is_known=known_by is not None)
        ]
        undone = dict(
            zip(map(id, leaks_to_undo), self._tracker.undo_leaks(leaks_to_undo), strict=True)
        )
        for leak, known_by in zip(leaks, suppressions, strict=True):
            leak = undone.get(id(leak), leak)
            self._watcher.register_leak(leak)
            if self._sandbox and leak.restored:
                self._sandbox.record_restore(leak.key, leak.final_value.inherited, leak.owner.name)
            if (leak.owner.name, leak.key) in self._attempt_leaks:
                continue
            self._emitted_leaks.add((leak.owner.name, leak.key))
            record = self._record_builder.build_leak_record(leak, known_by)
            self._emit(PluginEvent.LEAK, record)
            if self._fails_on_leak and not known_by:
                if self._item is None:
                    self._emit(PluginEvent.COLLECTION_ERROR, record)
                else:
                    self._pending_errors.append(record)

    def _should_undo(self, leak: RuntimeLeak, *, is_known: bool) -> bool:
        if self._kept_keys is not None:
            return not is_known and leak.key not in self._kept_keys.get(leak.owner.name, ())
        return (
            self._restores_all
            or leak.key in self._undo_keys
            or (self._fails_on_leak and not is_known)
        )

    def _emit_uses(self, nodeid: str, outcome: PytestOutcome) -> None:
        for use in self._watcher.uses.pop_uses():
            self._emit(PluginEvent.USE, self._record_builder.build_use_record(use, nodeid, outcome))

    def _emit_cached_values(self, values: list[tuple[CachedValue, str]]) -> None:
        for value, test in values:
            self._emit(
                PluginEvent.CACHED_VALUE,
                self._record_builder.build_cached_value_record(value, test),
            )

    def _add_leak_errors(self, report: pytest.TestReport) -> None:
        """Add the queued leak errors to the teardown `report`, and mark it as failed."""
        self._attempt_errors, self._pending_errors = self._pending_errors, []
        if self._attempt_errors:
            add_error(report, messages.format_leak_error(self._attempt_errors))

    def _report_leak_accesses(
        self, item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport
    ) -> None:
        """Emit the leaks that test `item` accessed, and describe them in `report` if it failed."""
        if self._is_failure_explained or not (report.failed or call.when == "call"):
            return
        if not self._tracker.history:
            return
        error = call.excinfo.value if call.excinfo else None
        failure_text = "\n".join([str(report.longrepr), *(text for _, text in report.sections)])
        accesses = self._watcher.find_leak_accesses(
            error, failure_text, allow_indirect=self._is_hunt_run
        )
        if not accesses:
            return
        required_leaks = self._watcher.find_replay_leaks(accesses)
        victim = self._record_builder.build_victim_record(item.nodeid, accesses, required_leaks)
        if report.failed:
            self._is_failure_explained = True
            report.sections.append(
                ("envlint", messages.join_printable_lines(messages.format_victim(victim)))
            )
        self._emit(PluginEvent.VICTIM if report.failed else PluginEvent.PASSED_WITH_LEAK, victim)
