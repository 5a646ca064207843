"""Report the operations that the sandbox of `--envlint-restore` and `--envlint-fail` refused."""

from collections.abc import Generator
from typing import Any

import pytest

from envlint._pytest_plugin.report import messages
from envlint._pytest_plugin.report.outcomes import add_error
from envlint._sandbox.restore_sandbox import RestoreSandbox


class RefusalReporter:
    """A plugin that fails each test or import with a refusal, even if it swallowed the error."""

    def __init__(self, sandbox: RestoreSandbox) -> None:
        self._sandbox = sandbox

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        self._sandbox.start_node(collector.nodeid)
        report = yield
        self._add_refusals(report)
        return report

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._sandbox.start_node(nodeid)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.failed or report.when != "setup":
            self._add_refusals(report)
        return report

    def _add_refusals(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if refusals := self._sandbox.pop_refusals():
            add_error(report, messages.join_printable_lines(messages.format_refusals(refusals)))
