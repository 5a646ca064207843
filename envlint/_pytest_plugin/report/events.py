"""The messages from an xdist worker to its controller, and between pytest and `envlint-hunt`."""

import json
from collections.abc import Callable
from enum import Enum
from typing import Any

from envlint._pytest_plugin.report.records import (
    CachedValueRecord,
    LeakRecord,
    MissingSetup,
    PytestOutcome,
    UseRecord,
    VictimRecord,
)
from envlint._pytest_plugin.report.serializing import deserialize_value, to_json


class PluginEvent(Enum):
    """An event type. Each value is a pair of a unique label and the type of the event's payload."""

    LEAK = "leak", LeakRecord
    COLLECTION_ERROR = "collection error", LeakRecord
    VICTIM = "victim", VictimRecord
    PASSED_WITH_LEAK = "passed with leak", VictimRecord
    USE = "use", UseRecord
    CACHED_VALUE = "cached value", CachedValueRecord
    MISSING_SETUP = "missing setup", MissingSetup
    # Only envlint-hunt receives the following events.
    FILE = "file", str
    UNCOLLECTED = "uncollected", dict[str, PytestOutcome]
    DESELECTED = "deselected", list[str]
    TOTAL = "total", int
    START = "start", str
    TEARDOWN_ERROR = "teardown error", str
    PERMISSION_ERROR = "permission error", str
    RERUN = "rerun", str
    END = "end", PytestOutcome
    SHUTDOWN = "shutdown", bool
    """Sent last. The payload is whether a shutdown hook raised an exception."""
    LOADED = "loaded", list[str]
    ROOT = "root", str
    OPTIONS = "options", list[str]


type EventEmitter = Callable[[PluginEvent, Any], None]


def serialize_event(event: PluginEvent, payload: object) -> str:
    return to_json([event.name, payload])


def parse_event(line: str | bytes) -> tuple[PluginEvent, Any]:
    name, data = json.loads(line)
    _, payload_type = PluginEvent[name].value
    return PluginEvent[name], deserialize_value(payload_type, data)
