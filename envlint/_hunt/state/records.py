"""The request and the report that `envlint-hunt` and a pytest trial exchange as JSON."""

from dataclasses import dataclass, field
from enum import Enum


class SlotKind(Enum):
    """What a slot holds, which determines how it is read and restored."""

    ATTRIBUTE = "attribute"
    CLASS_ATTRIBUTE = "class attribute"
    ENTRY = "entry"
    """One key of `sys.modules` or of logging's table of loggers."""
    DICT = "dict"
    LIST = "list"
    SET = "set"
    DEQUE = "deque"
    CACHE = "cache"
    RANDOM = "random"
    CONTEXT_VARIABLE = "context variable"
    VARIABLE = "variable"
    DIRECTORY = "directory"


@dataclass(frozen=True)
class AccessPath:
    """How to reach an object. It is the same in each trial, and contains no secret key."""

    root: str
    """The name of a module or, if `is_fixture`, of a higher-scoped fixture."""
    template: str
    """The expression for the object, with `{}` for the root, as in `{}.Wiring`."""
    name: str
    """The dotted name to print, as in `shop.wiring.Wiring`."""
    is_fixture: bool = False


@dataclass(frozen=True)
class StateChange:
    """A slot whose value differs after the polluter. The values are never recorded."""

    kind: SlotKind
    path: AccessPath
    key: str | None = None
    """The attribute or entry; None if the slot is the object's whole content."""
    was_absent: bool = False
    """Whether the key did not exist, or the content was empty, before the polluter."""
    is_in_project: bool = True
    leak_key: str | None = None
    """The key for `--envlint-undo`, if the plugin's leak tracker restores this slot."""

    @property
    def name(self) -> str:
        if self.key is None:
            return self.path.name
        is_item = self.kind in (SlotKind.ENTRY, SlotKind.VARIABLE)
        return f'{self.path.name}["{self.key}"]' if is_item else f"{self.path.name}.{self.key}"


@dataclass(frozen=True)
class TrialRequest:
    """What to do between the polluter and the victims, which are the last tests of the trial."""

    report_path: str = ""
    victim_count: int = 1
    takes_snapshot: bool = False
    polluter_files: list[str] = field(default_factory=list)
    """The test files that pollute when they are imported."""
    has_polluter_tests: bool = True
    preloaded_modules: list[str] = field(default_factory=list)
    """Modules to import before the snapshot, so that it includes their state."""
    restored_changes: list[StateChange] = field(default_factory=list)
    located_changes: list[StateChange] = field(default_factory=list)
    """The changes for which to find the line that makes them."""
    fixture_source: str | None = None
    """A module to register as a plugin, as if it were a `conftest.py`."""
    records_reads: bool = False


@dataclass
class TrialReport:
    changes: list[StateChange] = field(default_factory=list)
    """All changes on the heap, unless the request names changes to restore or to locate."""
    new_modules: list[str] = field(default_factory=list)
    locations: list[list[str]] = field(default_factory=list)
    """For each located change, the project's frames as "path:line", innermost first."""
    read_variables: list[str] = field(default_factory=list)
    """The environment variables that were read while the project's code was on the stack."""
