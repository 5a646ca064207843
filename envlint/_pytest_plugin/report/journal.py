"""Stream events from a pytest subprocess to `envlint-hunt`, through `--envlint-journal`.

Each event is one unbuffered JSON line, so `envlint-hunt` can show progress and can identify the
test that was running at a crash.
"""

from collections.abc import Generator, Sequence

import pytest

from envlint._pytest_plugin.report.events import PluginEvent, serialize_event
from envlint._pytest_plugin.report.outcomes import is_rerun, merge_outcome
from envlint._pytest_plugin.report.records import PytestOutcome
from envlint._pytest_plugin.report.replay import ReplayCommandBuilder, iter_imported_modules


class JournalWriter:
    def __init__(self, config: pytest.Config, replay: ReplayCommandBuilder) -> None:
        self._config = config
        self._replay = replay
        self._outcome = PytestOutcome.PASSED
        self._is_rerun_pending = False
        self._file = open(config.option.envlint_journal, "ab", buffering=0)  # noqa: SIM115
        config.add_cleanup(self._file.close)

    def write_event(self, event: PluginEvent, payload: object) -> None:
        self._file.write(serialize_event(event, payload).encode() + b"\n")

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        """Unregister `--lf`, `--nf` and `--sw`, whose cache must not affect or record this run."""
        plugins = self._config.pluginmanager
        for name in ("lfplugin", "lfplugin-collwrapper", "nfplugin", "stepwiseplugin"):
            if plugin := plugins.get_plugin(name):
                plugins.unregister(plugin)

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.File):
            self.write_event(PluginEvent.FILE, collector.nodeid)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.write_event(
                PluginEvent.UNCOLLECTED, {report.nodeid: PytestOutcome(report.outcome)}
            )

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self.write_event(PluginEvent.DESELECTED, [item.nodeid for item in items])

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.write_event(PluginEvent.TOTAL, len(session.items))
        self._write_replay_options()

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._outcome = PytestOutcome.PASSED
        # pytest-rerunfailures logs each attempt as a test, but only the last one counts.
        self.write_event(PluginEvent.RERUN if self._is_rerun_pending else PluginEvent.START, nodeid)
        self._is_rerun_pending = False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield  # For a unittest test, this sets `call.excinfo`.
        if call.excinfo and call.excinfo.errisinstance(PermissionError):
            self.write_event(PluginEvent.PERMISSION_ERROR, item.nodeid)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if is_rerun(report):
            self._is_rerun_pending = True
        if self._is_rerun_pending:
            return
        if report.when == "teardown" and report.failed and self._outcome is PytestOutcome.PASSED:
            self.write_event(PluginEvent.TEARDOWN_ERROR, report.nodeid)
        self._outcome = merge_outcome(report, self._outcome)

    def pytest_runtest_logfinish(self) -> None:
        if not self._is_rerun_pending:
            self.write_event(PluginEvent.END, self._outcome)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_unconfigure(self) -> Generator[None]:
        has_error = True
        try:
            yield
            has_error = False
        finally:
            self.write_event(PluginEvent.SHUTDOWN, has_error)

    def pytest_sessionfinish(self) -> None:
        self._write_replay_options()
        # `envlint-hunt --fix` edits only files that the run loaded.
        if self._config.option.envlint_json is not None:
            # One conftest.py replaces another in `sys.modules`, but each is a plugin named by its
            # path.
            plugins = (name for name, _ in self._config.pluginmanager.list_name_plugin())
            self.write_event(
                PluginEvent.LOADED, [*plugins, *(file for _, file in iter_imported_modules())]
            )

    def _write_replay_options(self) -> None:
        self.write_event(PluginEvent.ROOT, str(self._config.rootpath))
        self.write_event(PluginEvent.OPTIONS, self._replay.build_options())
