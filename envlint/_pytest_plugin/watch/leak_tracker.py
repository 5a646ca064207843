"""Attribute each change of process state to the running owner, and detect leaks when it ends."""

import time
from collections.abc import Callable, Container

from envlint._pytest_plugin.watch.origins import AccessOrigin
from envlint._pytest_plugin.watch.owner_changes import (
    ALL_VARIABLES,
    RuntimeChange,
    RuntimeLeak,
    RuntimeOwner,
    RuntimeOwnerKind,
    RuntimeWrite,
)
from envlint._pytest_plugin.watch.process_state import (
    DIRECTORY_KEY,
    ENVIRON_KEY,
    ProcessState,
    ProcessValue,
)


class LeakTracker:
    """Keeps a stack of running owners and the changes that each has made.

    An owner is a test, a fixture with a scope above `function`, or a test file's import. A key is a
    variable name, `DIRECTORY_KEY` or `ENVIRON_KEY`. For a test that sets MODE and does not restore
    it:

        enter_owner(test)               stack: [configuration, test]
        record_write("MODE", "a", ...)  test.changes["MODE"]: initial None, one write
        leave_owner(test)               flush_changes() sets the final value, "a"
        collect_leaks(test, ...)        None != "a": one leak, added to history["MODE"]

    If a later test also sets MODE to "a", its initial and final values are equal. That leak is
    masked by the first. It is detected from the recorded writes, and is not added to `history`.

    Snapshots determine what changed; the writes determine which line is responsible.
    """

    def __init__(self, state: ProcessState) -> None:
        self._state = state
        self._snapshot = state.take_snapshot()
        self._owner_stack = [RuntimeOwner(RuntimeOwnerKind.CONFIGURATION, "")]
        self._written_keys: set[str] = set()
        self._reset_times: dict[str, float] = {}
        """By key, the last time that a higher-scoped fixture ended with it restored."""
        self._clock = time.perf_counter
        self.active_fixtures: list[RuntimeOwner] = []
        """The higher-scoped fixtures that are set up, oldest first."""
        self.history: dict[str, list[RuntimeLeak]] = {}
        """The leaks that may still be in effect, by key."""

    @property
    def current_owner(self) -> RuntimeOwner:
        return self._owner_stack[-1]

    def enter_owner(self, owner: RuntimeOwner) -> None:
        # Between tests only pytest runs, so skip the snapshot unless a write was intercepted.
        if self._written_keys or owner.kind is not RuntimeOwnerKind.TEST:
            self.flush_changes()
        if not owner.start_time:
            owner.start_time = self._clock()
            if owner.scope:
                owner.start_snapshot = self._snapshot
        self._owner_stack.append(owner)

    def leave_owner(self, owner: RuntimeOwner) -> None:
        if owner in self._owner_stack:
            self.flush_changes()
            self._owner_stack.remove(owner)

    def record_write(
        self,
        key: str,
        value: str | None,
        origin: AccessOrigin,
        *,
        putenv: bool = False,
        is_restore: bool = False,
        in_cleanup: bool = False,
    ) -> RuntimeChange:
        """Append a write of `value` to the current owner's change of `key`; return the change."""
        change = self._get_or_create_change(key)
        if key == DIRECTORY_KEY:
            self._resolve_chdir_target(change)
        change.writes.append(
            RuntimeWrite(value, origin, self._clock(), putenv, is_restore, in_cleanup)
        )
        owner = self.current_owner
        # Cleanup code that removes a variable only if it was absent does not run after an earlier
        # leak of it. Assume that it would have, or a correct test would get a masked leak.
        may_remove = key in owner.removable_names or ALL_VARIABLES in owner.removable_names
        change.was_checked_after = may_remove and (
            key not in owner.saved_names or origin.method == "setdefault"
        )
        self._written_keys.add(key)
        return change

    def _get_or_create_change(self, key: str) -> RuntimeChange:
        owner = self.current_owner
        if key not in owner.changes:
            initial_value = self._state.get_value(key, self._snapshot)
            previous_leak = self.find_active_leak(key, initial_value)
            could_save = key in owner.read_names or (owner.has_scanned and key != DIRECTORY_KEY)
            owner.changes[key] = RuntimeChange(
                initial_value, initial_value, self._clock(), previous_leak, could_save
            )
        return owner.changes[key]

    def _resolve_chdir_target(self, change: RuntimeChange) -> None:
        """Set the value of the last `chdir` in `change` to the current directory, if still unset.

        The audit event precedes the call, which may fail or receive a file descriptor, so its
        argument does not determine the resulting directory.
        """
        if change.writes and change.writes[-1].value is None:
            change.writes[-1].value = self._state.get_directory()

    def flush_changes(self) -> None:
        """Record each change since the previous snapshot in `self.current_owner.changes`."""
        state = self._state
        if not self._written_keys and state.matches_snapshot(self._snapshot):
            return
        snapshot = state.take_snapshot()
        written_keys, self._written_keys = self._written_keys, set()
        for key in (*state.find_changed_keys(self._snapshot, snapshot), *written_keys):
            change = self._get_or_create_change(key)
            change.final_value, change.time = state.get_value(key, snapshot), self._clock()
            if key == DIRECTORY_KEY:
                self._resolve_chdir_target(change)
            if (
                self.current_owner.kind is RuntimeOwnerKind.CONFIGURATION
                and change.final_value != change.initial_value
            ):
                self.history.pop(key, None)
        self._snapshot = snapshot
        self._owner_stack[0].changes.clear()

    def find_active_leak(self, key: str, value: ProcessValue) -> RuntimeLeak | None:
        """Return the latest leak that left `key` with `value`.

        Return None if `value` is the value from before any leak, or an active fixture has set it
        since.
        """
        leak = next(
            (
                candidate
                for candidate in reversed(self.history.get(key, ()))
                if candidate.final_value == value
            ),
            None,
        )
        if leak is None or value == leak.clean_value:
            return None
        return (
            None
            if any(self._was_set_after_leak(fixture, key, leak) for fixture in self.active_fixtures)
            else leak
        )

    @staticmethod
    def _was_set_after_leak(fixture: RuntimeOwner, key: str, leak: RuntimeLeak) -> bool:
        """Return whether `fixture` set `key` to the final value of `leak` after that leak."""
        write = (
            fixture.changes[key].find_last_non_restoring_write() if key in fixture.changes else None
        )
        return (
            write is not None
            and write.time > leak.time
            and write.value == leak.final_value.inherited
        )

    def collect_leaks(
        self, owner: RuntimeOwner, is_allowed: Callable[[str], bool]
    ) -> list[RuntimeLeak]:
        """Return the leaks of `owner`, a test or an import, as of the last `flush_changes`.

        Clear the owner's changes, so that a rerun of the test does not report them again.
        """
        if not owner.changes:
            return []
        changes, owner.changes = owner.changes, {}
        leaks = (
            self._detect_leak(owner, key, change, is_allowed)
            for key, change in list(changes.items())
        )
        return [leak for leak in leaks if leak]

    def end_fixture(self, owner: RuntimeOwner, teardown_start_time: float) -> None:
        """Deactivate the fixture `owner` after its teardown, and note the keys that are restored.

        If a key has its value from before the fixture's setup and the teardown wrote anything, the
        fixture has not leaked that key, even if a test had already restored it.
        """
        self.flush_changes()
        self.active_fixtures.remove(owner)
        has_teardown_write = any(
            write.time >= teardown_start_time
            for change in list(owner.changes.values())
            for write in change.writes
        )
        for key, change in list(owner.changes.items()):
            if self._state.get_value(key) == (
                start_value := self._state.get_value(key, owner.start_snapshot)
            ):
                if has_teardown_write:
                    change.final_value = start_value
                self._reset_times[key] = self._clock()
                if older_leaks := [
                    leak for leak in self.history.pop(key, ()) if leak.time < owner.start_time
                ]:
                    self.history[key] = older_leaks
            elif self._was_restored_in_stub(owner, key, start_value):
                del owner.changes[key]

    def _was_restored_in_stub(
        self, owner: RuntimeOwner, key: str, start_value: ProcessValue
    ) -> bool:
        """Return whether `owner` restored `key` in a dict that another owner bound to `os.environ`.

        Such a teardown is correct, although it does not reach the real environment.
        """
        state = self._state
        if key == DIRECTORY_KEY or ENVIRON_KEY in owner.changes:
            return False
        is_rebound = state.get_value(ENVIRON_KEY) != state.get_value(
            ENVIRON_KEY, owner.start_snapshot
        )
        return is_rebound and state.has_stub_value(key, start_value.visible)

    def collect_fixture_leaks(
        self, owners: list[RuntimeOwner], is_allowed: Callable[[str], bool]
    ) -> list[RuntimeLeak]:
        """Return the leaks of `owners`, the fixtures of one scope.

        They are checked together, because one fixture may undo the write of another.
        """
        self.flush_changes()
        leaks = [
            self._detect_leak(owner, key, change, is_allowed)
            for owner in sorted(owners, key=lambda owner: owner.start_time)
            for key, change in list(owner.changes.items())
            if owner.kind is not RuntimeOwnerKind.CONFIGURATION
            and not self._is_exempt(owner, key, owners)
        ]
        for owner in owners:
            owner.start_snapshot = None
        return [leak for leak in leaks if leak]

    def _is_exempt(self, owner: RuntimeOwner, key: str, siblings: list[RuntimeOwner]) -> bool:
        """Return whether the change of `key` by the fixture `owner` is not a leak.

        It is not if it restores the value from before the fixture or from before a test's leak, or
        if one of `siblings`, the fixtures of the same scope, restored the key later.
        """
        change = owner.changes[key]
        if change.final_value != change.initial_value:
            if change.final_value == self._state.get_value(key, owner.start_snapshot):
                return True
            previous_leak = change.previous_leak
            if (
                previous_leak
                and previous_leak.owner.kind is RuntimeOwnerKind.TEST
                and change.final_value == previous_leak.initial_value
            ):
                return True  # it cleans up after a test
        start_values = {
            self._state.get_value(key, other.start_snapshot)
            for other in siblings
            if other.start_time <= owner.start_time
        }
        sibling_changes = (other.changes.get(key) for other in siblings if other is not owner)
        return any(
            sibling_change
            and sibling_change.time > change.time
            and sibling_change.final_value in start_values
            for sibling_change in sibling_changes
        )

    def _detect_leak(
        self,
        owner: RuntimeOwner,
        key: str,
        change: RuntimeChange,
        is_allowed: Callable[[str], bool],
    ) -> RuntimeLeak | None:
        """Return the leak that `change` constitutes, or None, and update `history` for `key`."""
        previous_leak, is_masked = change.previous_leak, change.final_value == change.initial_value
        if previous_leak and not is_masked and change.is_reload_only:
            # `os.environ` now shows the earlier `putenv` or `unsetenv`, which is the real leak.
            continued_leak = previous_leak._replace(final_value=change.final_value)
            self.history.setdefault(key, []).append(continued_leak)
            return None
        if not is_masked:
            write = change.find_leaking_write()
        else:
            write = (
                change.find_masked_write(key, previous_leak.clean_value)
                if previous_leak and key != ENVIRON_KEY
                else None
            )
            if write is None:
                return None
            if change.writes[0].origin.is_delenv and write.value is not None:
                owner.ineffective_delenv_sites[key] = change.writes[0].origin.site
        if is_allowed(key) or (write and write.origin.is_configuration):
            if not is_masked:
                self.history.pop(key, None)
            return None
        leak_time = write.time if write else change.time
        leak = RuntimeLeak(
            key, owner, change.initial_value, change.final_value, write, leak_time, previous_leak
        )
        if not is_masked and change.time > self._reset_times.get(key, 0.0):
            self.history.setdefault(key, []).append(leak)
        return leak

    def undo_leaks(self, leaks: list[RuntimeLeak]) -> list[RuntimeLeak]:
        """Restore the initial values of `leaks`, newest first; return updated copies."""
        if not leaks:
            return []
        undo_owner = RuntimeOwner(RuntimeOwnerKind.CONFIGURATION, "")
        self.enter_owner(undo_owner)
        try:
            undone = [leak._replace(restored=self._undo_leak(leak)) for leak in reversed(leaks)]
        finally:
            self.leave_owner(undo_owner)
        return undone[::-1]

    def undo_fixture_changes(
        self, keys: Container[str], kept_fixtures: Container[str | None]
    ) -> None:
        """Undo the changes of `keys` by active fixtures, except those named in `kept_fixtures`."""
        self.undo_leaks(
            [
                RuntimeLeak(
                    key, fixture, change.initial_value, change.final_value, None, change.time, None
                )
                for fixture in self.active_fixtures
                if fixture.kind is RuntimeOwnerKind.FIXTURE and fixture.argname not in kept_fixtures
                for key, change in fixture.changes.items()
                if key in keys
            ]
        )

    def _undo_leak(self, leak: RuntimeLeak) -> bool:
        """Restore the initial value of `leak`, unless a later owner has overwritten the leaked
        value.

        Return False if the leaked value is still in effect.
        """
        if self._state.get_value(leak.key) != leak.final_value:
            return True
        return leak.initial_value != leak.final_value and self._state.restore_value(
            leak.key, leak.initial_value
        )
