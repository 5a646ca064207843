"""Tell the sandbox of `envlint-hunt` which test, import or fixture is running."""

import os
from collections.abc import Generator
from functools import partial
from typing import Any

import pytest

from envlint._pytest_plugin.owner_code import get_fixture_name, is_session_configuration
from envlint._sandbox.inheritance import CONFIGURATION, InheritanceTracker
from envlint._sandbox.startup import start_sandbox


def register_sandbox_scopes(config: pytest.Config) -> None:
    """Register `SandboxScopes`, unless `config` belongs to a pytest that a test has started."""
    sandbox = start_sandbox()
    if sandbox is None or sandbox.state.owner_pid is not None:
        return
    # xdist sets this variable inside a worker, whereas a test's child process inherits it.
    worker = os.environ.get("PYTEST_XDIST_WORKER", "")
    if not sandbox.is_child or worker != sandbox.state.worker:
        sandbox.state.worker = worker
        config.pluginmanager.register(SandboxScopes(InheritanceTracker(sandbox)), "envlint-sandbox")


class SandboxScopes:
    """A plugin that starts a sandbox scope for each test, import and higher-scoped fixture.

    A fixture's setup and teardown are scopes of their own, because another order runs them during
    other tests.
    """

    def __init__(self, tracker: InheritanceTracker) -> None:
        self._tracker = tracker
        self._nodeid = ""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        if not isinstance(collector, pytest.File):
            return (yield)
        nodeid = collector.nodeid
        self._tracker.enter_scope(nodeid, nodeid, nodeid, is_test=False)
        try:
            return (yield)
        finally:
            self._enter_configuration(f"{nodeid} imported")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        self._nodeid = item.nodeid
        self._enter_test()
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: Any
    ) -> Generator[None, Any, Any]:
        if request.scope == "function":
            return (yield)
        name = get_fixture_name(fixturedef, request)
        source = CONFIGURATION if is_session_configuration(fixturedef, request) else name
        scope = f"{name}[{request.param_index}]"
        self._tracker.enter_scope(scope, self._nodeid, source, is_test=False)
        try:
            return (yield)
        finally:
            self._enter_test()
            request.addfinalizer(partial(self._enter_teardown, name))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._tracker.record_failure(report.nodeid)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None, Any, Any]:
        """Leave the last test before other hooks run, and any late fixture teardown after them."""
        self._enter_configuration("session finish")
        try:
            return (yield)
        finally:
            self._enter_configuration("exit")

    def _enter_test(self) -> None:
        self._tracker.enter_scope(self._nodeid, self._nodeid, self._nodeid, is_test=True)

    def _enter_teardown(self, name: str) -> None:
        self._tracker.enter_scope(f"{name} teardown", self._nodeid, name, is_test=True)

    def _enter_configuration(self, scope: str) -> None:
        self._tracker.enter_scope(scope, "", CONFIGURATION, is_test=False)
