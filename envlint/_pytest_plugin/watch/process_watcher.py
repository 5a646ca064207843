"""Route intercepted accesses to the leak tracker, the use log and the cached value detector."""

import re
from collections import defaultdict
from enum import Enum, auto
from types import FrameType
from typing import NamedTuple

from envlint._pytest_plugin.report.records import LeakAccessKind
from envlint._pytest_plugin.watch import bytecode
from envlint._pytest_plugin.watch.cached_values import CachedValueDetector
from envlint._pytest_plugin.watch.fork_server import iter_fork_server_values
from envlint._pytest_plugin.watch.interception import Interceptor
from envlint._pytest_plugin.watch.leak_tracker import LeakTracker
from envlint._pytest_plugin.watch.origins import (
    AccessOrigin,
    CallSite,
    FrameResolver,
    get_frame_module,
    iter_user_frames,
)
from envlint._pytest_plugin.watch.owner_changes import (
    ALL_VARIABLES,
    RuntimeLeak,
    RuntimeOwner,
    RuntimeOwnerKind,
)
from envlint._pytest_plugin.watch.process_state import DIRECTORY_KEY, ENVIRON_KEY, ProcessState
from envlint._pytest_plugin.watch.uses import LeakUseLog

_SETUP_FUNCTIONS = frozenset(
    {"setUp", "asyncSetUp", "setUpClass", "tearDown", "asyncTearDown", "__enter__"}
)
_MAX_INDIRECT_ACCESSES = 3
# The stack is inspected for this many reads of a variable between two writes, to bound the overhead
# in a loop.
_MAX_TRACED_READS = 200


class RuntestPhase(Enum):
    SETUP = auto()
    CALL = auto()
    TEARDOWN = auto()


class LeakAccess(NamedTuple):
    """A test's access to state that `leak` had changed."""

    leak: RuntimeLeak
    kind: LeakAccessKind
    site: CallSite | None


class ProcessWatcher:
    """Handles intercepted accesses, and records which leaks the running test accessed."""

    def __init__(self, resolver: FrameResolver) -> None:
        self.resolver = resolver
        self.state = ProcessState()
        self.tracker = LeakTracker(self.state)
        self.cached_values = CachedValueDetector(resolver)
        self.uses = LeakUseLog(resolver, self.state, self.tracker)
        self.interceptor = Interceptor(self.state, self)
        self.current_test: RuntimeOwner | None = None
        self.phase = RuntestPhase.TEARDOWN
        self._reads: dict[str, LeakAccess] = {}
        self._fixture_reads: dict[RuntimeOwner, dict[str, LeakAccess]] = {}
        """Reads by higher-scoped fixtures, which count for every test that uses the fixture."""
        self._indirect_accesses: dict[str, LeakAccess] = {}
        self._traced_read_counts: defaultdict[tuple[str, RuntestPhase], int] = defaultdict(int)
        self._interned_values: dict[tuple[str, str], str] = {}

    def begin_test(self, owner: RuntimeOwner) -> None:
        self.current_test, self.phase = owner, RuntestPhase.SETUP
        self._reads, self._indirect_accesses = {}, {}
        self._traced_read_counts.clear()
        self.interceptor.wrap_reloaded_environ()
        self.tracker.enter_owner(owner)

    def register_leak(self, leak: RuntimeLeak) -> None:
        self.uses.register_leak(leak)
        self.interceptor.enable_file_events()

    def on_write(self, key: str, value: str | None, frame: FrameType, *, putenv: bool) -> None:
        origin = self.resolver.get_origin(frame)
        is_written_back = value is not None and self._interned_values.get((key, value)) is value
        change = self.tracker.record_write(
            key,
            value,
            origin,
            putenv=putenv,
            is_restore=origin.is_patch_undo or is_written_back,
            in_cleanup=self._is_in_cleanup(origin),
        )
        if key == DIRECTORY_KEY and key in self.tracker.history:
            change.was_read_before |= any(
                map(bytecode.may_have_read_directory, self._get_responsible_frames(frame))
            )
        self._traced_read_counts.pop((key, self.phase), None)
        self.cached_values.flush_globals()

    def on_read(
        self, name: str, value: str | None, frame: FrameType, *, by_name: bool
    ) -> str | None:
        owner = self.tracker.current_owner
        if owner.kind is RuntimeOwnerKind.CONFIGURATION and self.current_test is None:
            return value
        if value is None and _is_read_by_delenv(frame):
            owner.ineffective_delenv_sites[name] = self.resolver.get_origin(frame).site
        if value is not None:
            value = self.intern_value(name, value)
        if by_name:
            self.uses.requested_names.add(name)
        may_be_leaked = name in self.tracker.history
        has_leaked = by_name and self.uses.has_leaked(name)
        is_own_value = self.cached_values.is_watching(name) or self._is_set_by_current_test(
            name, value
        )
        if may_be_leaked or has_leaked or is_own_value:
            self._traced_read_counts[name, self.phase] += 1
            if self._traced_read_counts[name, self.phase] > _MAX_TRACED_READS:
                return value
        if may_be_leaked:
            self._handle_leaked_read(name, value, frame, by_name)
        if has_leaked:
            origin = self.resolver.get_origin(frame)
            if origin.is_use and (origin.method != "pop" or _is_result_used(frame)):
                self.uses.record_read(name, origin, frame)
        if is_own_value:
            self._handle_own_value_read(name, value, frame, by_name)
        return value

    def intern_value(self, name: str, value: str) -> str:
        """Return one unique string object per (`name`, `value`), if `name` has been changed.

        Its identity later shows that a write restores a saved value, or that a cache holds the
        value.
        """
        if name not in self.tracker.history and name not in self.tracker.current_owner.changes:
            return value
        # CPython caches one-character strings; `join` creates a distinct object.
        return self._interned_values.setdefault((name, value), "".join((value, "")))

    def on_scan(self, frame: FrameType) -> None:
        owner = self.tracker.current_owner
        owner.has_scanned = True
        if not self.tracker.history:
            return
        origin = self.resolver.get_origin(frame)
        if self._may_remove_variable(frame):
            owner.removable_names.add(ALL_VARIABLES)
        if self._is_in_cleanup(origin):
            for change in list(owner.changes.values()):  # another thread may write
                change.was_checked_after = True
        elif origin.is_use and not self._is_snapshot(origin):
            self._record_indirect_access(LeakAccessKind.SCANNED, origin)

    def on_path_access(self, path: str, access_kind: LeakAccessKind, frame: FrameType) -> None:
        self.uses.record_path_access(path, access_kind, frame)

    def on_spawn(self, frame: FrameType, *, with_variables: bool, in_directory: bool) -> None:
        self.uses.record_spawn(frame, with_variables=with_variables, in_directory=in_directory)
        if with_variables and self.tracker.history:
            self._record_indirect_access(LeakAccessKind.INHERITED, self.resolver.get_origin(frame))

    def on_fork_server_start(self, frame: FrameType) -> None:
        if self.current_test and (site := self.resolver.get_origin(frame).site):
            values = iter_fork_server_values(self.current_test, self.state, site)
            self.cached_values.add_values(values)

    def find_leak_accesses(
        self, error: BaseException | None, failure_text: str, *, allow_indirect: bool
    ) -> list[LeakAccess]:
        """Return the accesses to leaked state by the running test or by its fixtures.

        `error` and `failure_text` describe the test's failure, if any. Iterating over `os.environ`
        or starting a subprocess accesses every variable indirectly. Those accesses count only if no
        leaked variable was read by name, and only for variables that `failure_text` mentions,
        unless `allow_indirect` is set.
        """
        if not self.tracker.history:
            return []
        reads = dict(self._reads)
        fixture_names = getattr(self.current_test and self.current_test.node, "fixturenames", ())
        for fixture in self.tracker.active_fixtures:
            if fixture.argname in fixture_names:
                reads |= self._fixture_reads.get(fixture, {})
        # `del os.environ[name]` and `monkeypatch.delenv` fail without an ordinary read.
        missing_key = error.args[0] if isinstance(error, KeyError) and error.args else None
        if isinstance(missing_key, str) and (leak := self._find_foreign_leak(missing_key)):
            reads.setdefault(missing_key, LeakAccess(leak, LeakAccessKind.READ, None))
        directory_leak = self._find_foreign_leak(DIRECTORY_KEY)
        accesses = list(reads.values()) or self._find_indirect_accesses(
            failure_text, allow_indirect=allow_indirect and not directory_leak
        )
        return (
            [*accesses, LeakAccess(directory_leak, LeakAccessKind.RAN_IN, None)]
            if directory_leak
            else accesses
        )

    def find_replay_leaks(self, accesses: list[LeakAccess]) -> list[RuntimeLeak]:
        """Return the leaks that a replay needs in order to reproduce `accesses`, oldest first.

        The result includes indirectly accessed leaks, since one of them may be the real cause, and
        the leaks that each polluter itself accessed.
        """
        pending = [access.leak for access in (*accesses, *self._indirect_accesses.values())]
        if self.state.is_stub_bound() and (rebinding_leak := self._find_foreign_leak(ENVIRON_KEY)):
            pending.append(rebinding_leak)
        # A polluter may also leak a variable that the test read and that a cleaner restored. The
        # replay needs that cleaner too.
        last_leaks = [self.tracker.history.get(name, [])[-1:] for name in self.uses.requested_names]
        cleaner_writes = [
            leak for last in last_leaks for leak in last if leak.final_value == leak.clean_value
        ]
        required_leaks: dict[int, RuntimeLeak] = {}
        while pending:
            leak = pending.pop()
            if id(leak) not in required_leaks:
                required_leaks[id(leak)] = leak
                pending += leak.owner.accessed_leaks.values()
                pending += [
                    cleaner_write
                    for cleaner_write in cleaner_writes
                    if cleaner_write.has_predecessor_owned_by(leak.owner)
                ]
        return sorted(required_leaks.values(), key=lambda leak: leak.time)

    def _find_indirect_accesses(
        self, failure_text: str, *, allow_indirect: bool
    ) -> list[LeakAccess]:
        """Return the accesses made through a stub of `os.environ`, an iteration or a subprocess."""
        if self.state.is_stub_bound() and (leak := self._find_foreign_leak(ENVIRON_KEY)):
            return [LeakAccess(leak, LeakAccessKind.REPLACED, None)]
        candidates = sorted(self._indirect_accesses.values(), key=lambda access: -access.leak.time)
        mentioned = [access for access in candidates if _mentions_leak(failure_text, access.leak)]
        return (mentioned or (candidates if allow_indirect else []))[:_MAX_INDIRECT_ACCESSES]

    def _handle_leaked_read(
        self, name: str, value: str | None, frame: FrameType, by_name: bool
    ) -> None:
        """Record a read of `name`, a variable that has leaked, for the current owner.

        The read may be a use of the leak, a save for a later restore, or a masked write.
        """
        owner, origin = self.tracker.current_owner, self.resolver.get_origin(frame)
        leak = self._find_foreign_leak(name)
        is_saving_pop = origin.method == "pop" and origin.is_use and _is_result_used(frame)
        if (
            leak
            and origin.method == ("pop" if value is None else "setdefault")
            and not is_saving_pop
        ):
            # This call would write if the earlier leak were absent: record a masked write.
            if (leak.clean_value.visible is None) != (value is None):
                self.tracker.record_write(
                    name, value, origin, in_cleanup=self._is_in_cleanup(origin)
                )
        elif origin.method != "pop" or origin.is_use:
            owner.read_names.add(name)
            if origin.method != "__contains__":
                owner.saved_names.add(name)
            if self._may_remove_variable(frame):
                owner.removable_names.add(name)
            if name in owner.changes and self._is_in_cleanup(origin):
                owner.changes[name].was_checked_after = True
        is_use = origin.is_use and by_name
        # In setup, or with its result discarded, `pop` is a removal and not a use.
        if is_use and origin.method == "pop":
            is_use = (
                is_saving_pop
                and self.phase == RuntestPhase.CALL
                and origin.function not in _SETUP_FUNCTIONS
            )
        if leak and is_use and leak.final_value.visible != leak.clean_value.visible:
            access = self._reads.setdefault(
                name, LeakAccess(leak, LeakAccessKind.READ, origin.site)
            )
            owner.accessed_leaks[name] = leak
            if owner.argname:
                self._fixture_reads.setdefault(owner, {})[name] = access

    def _is_set_by_current_test(self, name: str, value: str | None) -> bool:
        """Return whether the running test itself changed the variable `name` to `value`."""
        if value is None or self.current_test is not self.tracker.current_owner:
            return False
        change = self.current_test.changes.get(name)
        return change is not None and change.initial_value.visible != value

    def _handle_own_value_read(
        self, name: str, value: str | None, frame: FrameType, by_name: bool
    ) -> None:
        """Pass a read of `name`, which the running test changed, to the cached value detector."""
        origin = self.resolver.get_origin(frame)
        if not origin.is_use:
            return
        frames = list(iter_user_frames(frame))
        if value is not None and self._is_set_by_current_test(name, value):
            self.cached_values.record_read(name, value, frames, by_name=by_name)
        else:
            self.cached_values.record_read_after_restore(name, frames)

    def _find_foreign_leak(self, key: str) -> RuntimeLeak | None:
        """Return another owner's leak that determines the value of `key` for the running test.

        Return None if the test has set that value itself.
        """
        if key not in self.tracker.history:
            return None
        value = self.state.get_value(key)
        change = self.current_test.changes.get(key) if self.current_test else None
        # After a `chdir` that failed or was reverted, the test is still in the leaked directory.
        if (
            change
            and change.is_deliberate
            and (key != DIRECTORY_KEY or change.writes[-1].origin.is_patch)
        ):
            return None
        leak = self.tracker.find_active_leak(key, value)
        return None if leak is None or self._belongs_to_current_test(leak) else leak

    def _belongs_to_current_test(self, leak: RuntimeLeak) -> bool:
        """Return whether `leak` is by the running test or by the top level of the test's module.

        When leaks are undone, a test's own leaks are collected before its teardown ends.
        """
        site = leak.write.origin.site if leak.write else None
        if (
            self.current_test
            and leak.owner.kind is RuntimeOwnerKind.IMPORT
            and site
            and site.path == leak.owner.name
        ):
            return str(getattr(self.current_test.node, "nodeid", "")).startswith(f"{site.path}::")
        return leak.owner is self.current_test

    def _record_indirect_access(self, access_kind: LeakAccessKind, origin: AccessOrigin) -> None:
        """Record an access to every leaked variable, by an iteration or subprocess at `origin`."""
        for name in list(self.tracker.history):
            leak = None if name in (DIRECTORY_KEY, ENVIRON_KEY) else self._find_foreign_leak(name)
            if leak and (
                access_kind is LeakAccessKind.INHERITED
                or leak.final_value.visible != leak.clean_value.visible
            ):
                self._indirect_accesses.setdefault(name, LeakAccess(leak, access_kind, origin.site))

    def _get_responsible_frames(self, frame: FrameType) -> list[FrameType]:
        """Return the frame that made the access in `frame`, then its callers in the project."""
        frames = list(iter_user_frames(frame))
        return frames[:1] + [outer for outer in frames[1:] if self.resolver.get_site(outer)]

    def _may_remove_variable(self, frame: FrameType) -> bool:
        """Return whether the code that made the read in `frame` may also remove a variable.

        A setup function counts, because its teardown is a separate function.
        """
        frames = self._get_responsible_frames(frame)
        return any(
            caller.f_code.co_name in _SETUP_FUNCTIONS or bytecode.may_remove_variable(caller)
            for caller in frames
        )

    def _is_in_cleanup(self, origin: AccessOrigin) -> bool:
        return origin.is_cleanup or (
            self.current_test is not None and self.phase == RuntestPhase.TEARDOWN
        )

    def _is_snapshot(self, origin: AccessOrigin) -> bool:
        """Return whether the iteration at `origin` is setup code copying `os.environ` for a
        restore.
        """
        if origin.library or origin.function in _SETUP_FUNCTIONS:
            return origin.function in _SETUP_FUNCTIONS
        return self.phase == RuntestPhase.SETUP and len(origin.sites) == 1


def _is_result_used(frame: FrameType) -> bool:
    """Return whether the caller of the `os.environ` method in `frame` uses the return value."""
    return bytecode.is_call_result_used(next(iter_user_frames(frame), frame))


def _mentions_leak(text: str, leak: RuntimeLeak) -> bool:
    """Return whether `text` contains the name or value of `leak`, or a setting named after it.

    For example, `settings.debug` counts as a mention of `APP_DEBUG`.
    """
    patterns = [
        re.escape(word) for word in (leak.key, leak.final_value.inherited) if word and len(word) > 2
    ]
    setting = re.escape(leak.key.partition("_")[2] or leak.key)
    patterns.append(f"[.'\"](?i:{setting})")
    return bool(re.search(rf"(?:{'|'.join(patterns)})(?!\w)", text))


def _is_read_by_delenv(frame: FrameType) -> bool:
    caller = frame.f_back and frame.f_back.f_back
    if caller is None or get_frame_module(caller) != "_pytest.monkeypatch":
        return False
    return caller.f_code.co_name == "delitem"
