"""The pytest plugin that carries out one `TrialRequest`. Only a trial loads it, with `-p`."""

import contextlib
import importlib
import json
import os
import sys
from collections.abc import Generator
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

import _pytest.timing
import pytest

from envlint._hunt.state.heap import HeapSnapshot
from envlint._hunt.state.records import TrialReport, TrialRequest
from envlint._hunt.state.write_locator import WriteLocator
from envlint._pytest_plugin.report.serializing import deserialize_value, to_json
from envlint._pytest_plugin.watch.origins import FrameResolver
from envlint._sandbox.monitoring import acquire_tool_id


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--envlint-trial", help="the path of a TrialRequest, as JSON")


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None]:
    text = Path(early_config.known_args_namespace.envlint_trial).read_bytes()
    trial = TrialPlugin(early_config, deserialize_value(TrialRequest, json.loads(text)))
    early_config.pluginmanager.register(trial, "envlint-trial")
    return (yield)


class TrialPlugin:
    """Takes a snapshot before the polluter, and restores the requested slots before the victim.

    A higher-scoped fixture that the victim shares is part of the initial state, so the snapshot is
    taken after it: just before the polluter's first other fixture, or else its call.
    """

    def __init__(self, config: pytest.Config, request: TrialRequest) -> None:
        self._request, self._report = request, TrialReport()
        root = str(config.rootpath)
        self._get_project_path = FrameResolver(root, root).get_relative_path
        self._snapshot: HeapSnapshot | None = None
        self._locator: WriteLocator | None = None
        self._is_snapshot_due = self._has_restored = False
        self._fixture_values: dict[str, object] = {}
        self._known_modules: set[str] = set()
        self._pending_files = set(request.polluter_files)
        self._pytest_clock = dict(vars(_pytest.timing))
        # Opened early, because the polluter may patch `open`.
        self._report_file = open(request.report_path, "w", encoding="ascii")  # noqa: SIM115
        if request.records_reads:
            self._record_reads()

    def pytest_configure(self, config: pytest.Config) -> None:
        if self._request.fixture_source:
            module = ModuleType("envlint_fixture")
            exec(self._request.fixture_source, vars(module))
            config.pluginmanager.register(module)

    def pytest_unconfigure(self) -> None:
        with self._report_file:
            self._report_file.write(to_json(self._report))

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        if collector.nodeid not in self._pending_files:
            return (yield)
        self._pending_files.remove(collector.nodeid)
        self._is_snapshot_due = not self._snapshot
        self._take_due_snapshot()
        collect_report = yield
        # Preloading the polluter itself would put its changes into the snapshot.
        module = getattr(collector, "_obj", None)
        self._known_modules.update(name for name, value in sys.modules.items() if value is module)
        if not self._pending_files and not self._request.has_polluter_tests:
            self._restore_slots()
        return collect_report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if item is self._get_victim(item.session):
            self._restore_slots()
        elif not self._snapshot and not self._has_restored:
            self._is_snapshot_due = True

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Generator[None, Any, Any]:
        victim: Any = self._get_victim(request.session)
        name = fixturedef.argname
        if request.node not in victim.listchain()[:-1] or name not in victim.fixturenames:
            self._take_due_snapshot()
            return (yield)
        self._fixture_values[name] = value = yield
        self._is_snapshot_due |= bool(self._snapshot) and not self._request.polluter_files
        return value

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self) -> None:
        self._take_due_snapshot()

    def _get_victim(self, session: pytest.Session) -> pytest.Item:
        return session.items[-self._request.victim_count :][0]

    def _take_due_snapshot(self) -> None:
        if not (self._is_snapshot_due and self._request.takes_snapshot):
            return
        self._is_snapshot_due = False
        for name in self._request.preloaded_modules:
            with contextlib.suppress(Exception):  # The polluter may have made the import possible.
                importlib.import_module(name)
        self._stop_locator()
        self._known_modules = set(sys.modules)
        self._snapshot = HeapSnapshot(
            self._fixture_values,
            lambda file: self._get_project_path(file) is not None,
            self._request.restored_changes + self._request.located_changes,
        )
        if changes := self._request.located_changes:
            slots = [self._snapshot.find_slot(change) for change in changes]
            self._locator = WriteLocator(slots, self._get_project_path)

    def _stop_locator(self) -> None:
        if self._locator:
            self._locator.stop()
            self._report.locations, self._locator = self._locator.locations, None

    def _restore_slots(self) -> None:
        snapshot, self._snapshot, self._is_snapshot_due = self._snapshot, None, False
        self._has_restored = True
        if not snapshot:
            return
        self._stop_locator()
        self._report.new_modules = [name for name in sys.modules if name not in self._known_modules]
        slots = {snapshot.describe_change(slot): slot for slot in snapshot.iter_changed_slots()}
        self._report.changes = list(slots)
        for change in self._request.restored_changes:
            if change in slots:
                slots[change].restore()
        # A frozen clock that outlives the library state behind it would crash pytest.
        vars(_pytest.timing).update(self._pytest_clock)

    def _record_reads(self) -> None:
        """Record the key of each `os.environ` lookup. A wrapper would mislead the leak tracker."""

        def record_key(code: CodeType, _offset: int) -> None:
            frame: FrameType | None = sys._getframe(1)
            key = sys._getframe(1).f_locals.get(code.co_varnames[1])
            if type(key) is str and key not in self._report.read_variables:
                while frame and self._get_project_path(frame.f_code.co_filename) is None:
                    frame = frame.f_back
                self._report.read_variables += [key] if frame else []

        tool_id, event = acquire_tool_id(), sys.monitoring.events.PY_START
        sys.monitoring.register_callback(tool_id, event, record_key)
        sys.monitoring.set_local_events(tool_id, type(os.environ).__getitem__.__code__, event)
