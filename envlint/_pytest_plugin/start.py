"""Create and register the plugin's components according to the command-line options."""

import json
import os
from argparse import Namespace
from pathlib import Path

import pytest

from envlint._pytest_plugin.missing_setup import MissingSetupDetector
from envlint._pytest_plugin.recorder import LeakRecorder
from envlint._pytest_plugin.report.aggregation import EventAggregator
from envlint._pytest_plugin.report.events import EventEmitter, PluginEvent
from envlint._pytest_plugin.report.records import PluginMode
from envlint._pytest_plugin.report.replay import ReplayCommandBuilder
from envlint._pytest_plugin.report.terminal_summary import TerminalSummary
from envlint._pytest_plugin.report.xdist_workers import (
    WorkerEventReceiver,
    WorkerEventSender,
    get_shell_environ,
)
from envlint._pytest_plugin.watch.origins import FrameResolver
from envlint._pytest_plugin.watch.process_watcher import ProcessWatcher
from envlint._settings.load import SettingsError, load_settings
from envlint._settings.model import Settings
lazy from envlint._pytest_plugin.refusal_reporter import RefusalReporter
lazy from envlint._pytest_plugin.report.journal import JournalWriter
lazy from envlint._pytest_plugin.report.json_report import JsonReportWriter
lazy from envlint._sandbox.restore_sandbox import RestoreSandbox
lazy from envlint._sandbox.startup import start_sandbox

_SETTINGS_KEY = pytest.StashKey[Settings]()
_SANDBOX_KEY: pytest.StashKey[RestoreSandbox] = pytest.StashKey()
_WATCHER_KEY = pytest.StashKey[tuple[ProcessWatcher, dict[str, str]]]()


def get_settings(config: pytest.Config) -> Settings:
    if _SETTINGS_KEY not in config.stash:
        try:
            config.stash[_SETTINGS_KEY] = load_settings(str(config.rootpath))
        except SettingsError as error:
            raise pytest.UsageError(f"envlint: {error}") from None
    return config.stash[_SETTINGS_KEY]


def start_watching(
    config: pytest.Config, options: Namespace
) -> tuple[ProcessWatcher, dict[str, str]]:
    """Install the watcher once; return it and a copy of the environment at that time.

    Call this before any `conftest.py` is imported, if possible.
    """
    if _WATCHER_KEY not in config.stash:
        initial_environ = dict(os.environ)
        # The sandbox comes first: the watcher's wrappers must be outermost to see their callers.
        if (options.envlint_restore or options.envlint_fail) and start_sandbox() is None:
            sandbox = config.stash[_SANDBOX_KEY] = RestoreSandbox(get_settings(config).root)
            config.add_cleanup(sandbox.uninstall)
        watcher = ProcessWatcher(FrameResolver(str(config.rootpath), get_settings(config).root))
        watcher.interceptor.install()
        config.add_cleanup(watcher.interceptor.uninstall)
        config.stash[_WATCHER_KEY] = watcher, initial_environ
    return config.stash[_WATCHER_KEY]


def start_reporting(config: pytest.Config) -> None:
    watcher, initial_environ = start_watching(config, config.option)
    register, option = config.pluginmanager.register, config.option
    replay = ReplayCommandBuilder(config, get_shell_environ(config, initial_environ))
    settings, mode = get_settings(config), _get_mode(config)
    listeners: list[EventEmitter] = []

    def emit(event: PluginEvent, payload: object) -> None:
        for listener in listeners:
            listener(event, payload)

    if hasattr(config, "workeroutput"):
        sender = WorkerEventSender(config.workeroutput)
        register(sender, "envlint-outbox")
        listeners.append(sender.queue_event)
    else:
        aggregator = EventAggregator(mode)
        listeners.append(aggregator.handle_event)
        if option.envlint_journal is None:
            register(TerminalSummary(config, aggregator, replay), "envlint-summary")
        else:
            journal = JournalWriter(config, replay)
            register(journal, "envlint-journal")
            listeners.append(journal.write_event)
        if getattr(option, "tx", None):
            register(WorkerEventReceiver(emit, initial_environ), "envlint-inbox")
        if option.envlint_json is not None:
            path = config.invocation_params.dir / os.path.expanduser(option.envlint_json)
            register(
                JsonReportWriter(path, aggregator, config.rootpath, settings.root), "envlint-json"
            )
    keep_path = config.option.envlint_keep
    kept_keys = json.loads(Path(keep_path).read_bytes()) if keep_path else None
    if sandbox := config.stash.get(_SANDBOX_KEY, None):
        register(RefusalReporter(sandbox), "envlint-refusals")
        if option.basetemp:  # An xdist worker's directory was created before the worker started.
            sandbox.exempt_directory(str(config.invocation_params.dir / option.basetemp))
    register(MissingSetupDetector(config, emit), "envlint-setup-check")
    register(
        LeakRecorder(config, watcher, settings, replay, emit, kept_keys, sandbox),
        "envlint-recorder",
    )


def _get_mode(config: pytest.Config) -> PluginMode:
    if config.option.envlint_fail:
        return PluginMode.FAIL
    return PluginMode.RESTORE if config.option.envlint_restore else PluginMode.PLAIN
