"""Aggregate the events of all workers for the terminal summary and the JSON report."""

from typing import Any

from envlint._pytest_plugin.report.events import PluginEvent
from envlint._pytest_plugin.report.records import (
    CachedValueRecord,
    LeakRecord,
    MissingSetup,
    PluginMode,
    UseRecord,
    VictimRecord,
)


class EventAggregator:
    def __init__(self, mode: PluginMode) -> None:
        self.mode = mode
        self.victims: list[VictimRecord] = []
        self.cached_values: list[CachedValueRecord] = []
        self.collection_errors: list[LeakRecord] = []
        self.missing_setup: MissingSetup | None = None
        self._leaks: list[LeakRecord] = []
        self._uses: list[UseRecord] = []
        self._seen_import_leaks: set[tuple[PluginEvent, str, str]] = set()

    def handle_event(self, event: PluginEvent, record: Any) -> None:
        if isinstance(record, LeakRecord) and record.is_by_import:
            if (event, record.owner, record.key) in self._seen_import_leaks:
                return  # every worker imports every module
            self._seen_import_leaks.add((event, record.owner, record.key))
        if event is PluginEvent.LEAK:
            self._leaks.append(record)
        elif event is PluginEvent.COLLECTION_ERROR:
            self.collection_errors.append(record)
        elif event is PluginEvent.VICTIM:
            self.victims.append(record)
        elif event is PluginEvent.USE:
            self._uses.append(record)
        elif event is PluginEvent.CACHED_VALUE:
            self.cached_values.append(record)
        elif event is PluginEvent.MISSING_SETUP:
            self.missing_setup = record

    def get_leaks(self) -> list[LeakRecord]:
        return sorted(self._leaks, key=lambda leak: leak.time)

    def get_uses(self) -> list[UseRecord]:
        """Return the distinct uses of keys that leaked on any worker.

        A worker reports every variable that a failed test read, because it cannot know which
        variables leak on other workers.
        """
        leaked_keys = {leak.key for leak in self._leaks}
        return [use for use in dict.fromkeys(self._uses) if use.key in leaked_keys]
