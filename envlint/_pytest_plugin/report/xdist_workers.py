"""Transfer events from an xdist worker to the controller.

Events are attached to the next test report, so a worker crash loses few of them. They are sent as
JSON text, because xdist cannot serialize a string that contains surrogate escapes.
"""

import os
from typing import Any

import pytest

from envlint._pytest_plugin.report.events import (
    EventEmitter,
    PluginEvent,
    parse_event,
    serialize_event,
)
from envlint._pytest_plugin.report.records import MAIN_WORKER

_EVENTS_KEY = "envlint_findings"
_SHELL_NAMES_KEY = "envlint_shell_names"


class WorkerEventSender:
    def __init__(self, workeroutput: dict[str, Any]) -> None:
        self._workeroutput = workeroutput
        self._pending_events: list[str] = []

    def queue_event(self, event: PluginEvent, record: object) -> None:
        self._pending_events.append(serialize_event(event, record))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._attach_events(vars(report))

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        self._attach_events(self._workeroutput)

    def _attach_events(self, message: dict[str, Any]) -> None:
        if self._pending_events:
            message[_EVENTS_KEY], self._pending_events = self._pending_events, []


class WorkerEventReceiver:
    def __init__(self, emit: EventEmitter, shell_environ: dict[str, str]) -> None:
        self._emit = emit
        self._shell_environ = shell_environ

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """Tell the worker `node` which of its variables come unchanged from the user's shell."""
        node.workerinput[_SHELL_NAMES_KEY] = [
            name
            for name, value in self._shell_environ.items()
            if name.isascii() and os.environ.get(name) == value
        ]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._dispatch_events(vars(report))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: object) -> None:
        self._dispatch_events(getattr(node, "workeroutput", {}))  # absent after a crash

    def _dispatch_events(self, message: dict[str, Any]) -> None:
        for line in message.pop(_EVENTS_KEY, ()):
            self._emit(*parse_event(line))


def get_shell_environ(config: pytest.Config, initial_environ: dict[str, str]) -> dict[str, str]:
    """Return the variables of `initial_environ` that the user's shell has.

    A worker also inherits what the controller's plugins exported, such as pytest-django's `--ds`.
    """
    names = getattr(config, "workerinput", {}).get(_SHELL_NAMES_KEY, initial_environ)
    return {name: initial_environ[name] for name in names if name in initial_environ}


def get_worker_id(report: pytest.TestReport) -> str:
    node = vars(report).get("node")
    return MAIN_WORKER if node is None else str(node.gateway.id)
