"""The writes, changes and leaks of an owner: a test, a higher-scoped fixture or an import.

A key is a variable name, `DIRECTORY_KEY` or `ENVIRON_KEY`. A leak is masked if an earlier leak had
already left the same value, so that a comparison of snapshots does not show it.
"""

from dataclasses import dataclass, field
from enum import Enum
from itertools import takewhile
from typing import NamedTuple

from envlint._pytest_plugin.watch.origins import AccessOrigin, CallSite
from envlint._pytest_plugin.watch.process_state import DIRECTORY_KEY, ProcessSnapshot, ProcessValue

ALL_VARIABLES = "=all"


class RuntimeOwnerKind(Enum):
    TEST = "test"
    FIXTURE = "fixture"
    IMPORT = "import"
    CONFIGURATION = "configuration"


@dataclass(slots=True)
class RuntimeWrite:
    value: str | None
    origin: AccessOrigin
    time: float
    putenv: bool
    is_restore: bool
    """Whether the write undoes a patch, or stores the string object that a read returned."""
    in_cleanup: bool


@dataclass(slots=True)
class RuntimeChange:
    """The initial value, the final value and the writes of one key, for one owner."""

    initial_value: ProcessValue
    final_value: ProcessValue
    time: float
    previous_leak: RuntimeLeak | None
    """The leak that produced `initial_value`, if any."""
    was_read_before: bool = False
    """Whether the owner read the key before its first write, and so may have saved it."""
    was_checked_after: bool = False
    """Whether cleanup code read the key after the last write, or may restore conditionally."""
    writes: list[RuntimeWrite] = field(default_factory=list)

    @property
    def is_deliberate(self) -> bool:
        """Whether the last write set the value regardless of the initial value."""
        last = self.writes[-1] if self.writes else None
        return last is not None and not last.is_restore and last.origin.method != "setdefault"

    @property
    def is_reload_only(self) -> bool:
        """Whether `os.reload_environ` made the only writes."""
        return {write.origin.method for write in self.writes} == {"reload_environ"}

    def find_last_non_restoring_write(self) -> RuntimeWrite | None:
        return next((write for write in reversed(self.writes) if not write.is_restore), None)

    def find_leaking_write(self) -> RuntimeWrite | None:
        """Return the first write of `final_value` since the key was last set to `initial_value`.

        Fall back to any write of `final_value`, then to the last write that is not a restore.
        """
        # After `unsetenv` of a variable in `os.environ`, only the visible value has changed.
        is_inherited = self.final_value.inherited != self.initial_value.inherited
        leaked_value = self.final_value.inherited if is_inherited else self.final_value.visible
        non_restoring = [write for write in self.writes if not write.is_restore]
        last_reset_index = max(
            (
                index
                for index, write in enumerate(non_restoring)
                if write.value == self.initial_value.inherited
            ),
            default=-1,
        )
        for writes in (non_restoring[last_reset_index + 1 :], non_restoring, self.writes):
            for write in writes:
                if write.value == leaked_value:
                    return write
        return self.find_last_non_restoring_write()

    def find_masked_write(self, key: str, clean_value: ProcessValue) -> RuntimeWrite | None:
        """Return the write that would leak if an earlier leak had not left the same value.

        `clean_value` is the value of `key` before any leak. A correct restore also writes the
        leaked value, so return None whenever the write may be a restore.
        """
        writes = self.writes
        if not writes:
            return None
        if clean_value.visible is None and (write := self._find_write_after_delenv()):
            return write
        first, last = writes[0], writes[-1]
        if last.in_cleanup and not last.origin.is_patch_undo:
            return None
        if key == DIRECTORY_KEY:
            # `getcwd` cannot be intercepted, so only a single `chdir` is certainly not a restore.
            is_only_write = len(writes) == 1 and not first.is_restore
            return first if is_only_write and not self.was_read_before else None
        if self.was_read_before:
            has_other_value = any(write.value != self.initial_value.inherited for write in writes)
            if has_other_value or self.was_checked_after or last.is_restore or last.value is None:
                return None
        elif last.is_restore and not last.origin.is_patch_undo:
            return None
        # Undoing a patch reinstates the value of the last write before that patch.
        if last.origin.is_patch_undo and not self.was_read_before:
            writes = list(takewhile(lambda write: not write.origin.is_patch, writes))
        write = next((write for write in reversed(writes) if not write.is_restore), None)
        return write if write and write.value == self.final_value.inherited else None

    def _find_write_after_delenv(self) -> RuntimeWrite | None:
        """Return an unguarded write between a `monkeypatch.delenv` and its undo, or None.

        `delenv` records nothing for an absent variable, so without the earlier leak its undo would
        not have reverted that write.
        """
        inner_writes = self.writes[1:-1]
        if not (
            inner_writes
            and self.writes[0].origin.is_delenv
            and self.writes[-1].origin.is_patch_undo
        ):
            return None
        is_unguarded = not any(write.origin.is_patch or write.is_restore for write in inner_writes)
        return inner_writes[-1] if is_unguarded and inner_writes[-1].value is not None else None


@dataclass(slots=True, eq=False)
class RuntimeOwner:
    kind: RuntimeOwnerKind
    name: str
    node: object = None
    """The pytest node to run in order to reproduce the owner's writes."""
    scope: str | None = None
    argname: str | None = None
    defined_at: CallSite | None = None
    start_snapshot: ProcessSnapshot | None = None
    """The state before a higher-scoped fixture's setup; released at the end of its scope."""
    start_time: float = 0.0
    changes: dict[str, RuntimeChange] = field(default_factory=dict)
    read_names: set[str] = field(default_factory=set)
    saved_names: set[str] = field(default_factory=set)
    """The subset of `read_names` whose values were read, as opposed to tested with `in`."""
    removable_names: set[str] = field(default_factory=set)
    """Variables read by code that may also remove one; `ALL_VARIABLES` for an iteration."""
    has_scanned: bool = False
    accessed_leaks: dict[str, RuntimeLeak] = field(default_factory=dict)
    """By key, the earlier leaks that the owner used, which a replay must reproduce too."""
    ineffective_delenv_sites: dict[str, CallSite | None] = field(default_factory=dict)
    """By variable, where `monkeypatch.delenv` found it absent and so recorded no undo."""


class RuntimeLeak(NamedTuple):
    key: str
    owner: RuntimeOwner
    initial_value: ProcessValue
    final_value: ProcessValue
    write: RuntimeWrite | None
    time: float
    previous_leak: RuntimeLeak | None
    """The leak that produced `initial_value`, if any."""
    restored: bool = False

    def has_predecessor_owned_by(self, owner: RuntimeOwner) -> bool:
        """Return whether the chain of `previous_leak` links contains a leak by `owner`."""
        leak = self.previous_leak
        while leak is not None and leak.owner is not owner:
            leak = leak.previous_leak
        return leak is not None

    @property
    def clean_value(self) -> ProcessValue:
        """The value of the key before the first leak in the chain of `previous_leak` links."""
        leak = self
        while leak.previous_leak is not None:
            leak = leak.previous_leak
        return leak.initial_value
