"""Record how each test uses resources that an earlier owner leaked, even if the leak was undone.

These records determine whether a fix is safe: a test may depend on the leaked value, or may modify
the user's real files or accounts without it.
"""

import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from envlint._library_specs import spec_types
from envlint._library_specs.lookup import find_variable_readers
from envlint._pytest_plugin.report.records import LeakAccessKind
from envlint._pytest_plugin.watch.leak_tracker import LeakTracker
from envlint._pytest_plugin.watch.origins import (
    AccessOrigin,
    CallSite,
    FrameResolver,
    get_frame_module,
    iter_user_frames,
)
from envlint._pytest_plugin.watch.owner_changes import RuntimeChange, RuntimeLeak, RuntimeOwnerKind
from envlint._pytest_plugin.watch.process_state import (
    DIRECTORY_KEY,
    ENVIRON_KEY,
    ProcessState,
    ProcessValue,
)
from envlint._sandbox.listing import find_temporary_directory


class LeakUse(NamedTuple):
    key: str
    kind: LeakAccessKind
    leak: RuntimeLeak | None
    site: CallSite | None = None
    reader: str | None = None


class LeakUseLog:
    def __init__(self, resolver: FrameResolver, state: ProcessState, tracker: LeakTracker) -> None:
        self._resolver, self._state, self._tracker = resolver, state, tracker
        self._is_absolute, self._normalize_path = os.path.isabs, os.path.normpath  # tests mock them
        self._separator = os.sep
        self._temporary_directory = find_temporary_directory()
        self._latest_leaks: dict[str, RuntimeLeak] = {}
        self._keys_by_directory: dict[str, set[str]] = {}
        self._directory_keys: set[str] = set()
        """The keys whose leaked value was an absolute path."""
        self._user_directory_keys: set[str] = set()
        self._uses: dict[tuple[str, LeakAccessKind], LeakUse] = {}
        self.requested_names: set[str] = set()
        """The variables that the running test has read by name."""

    def has_leaked(self, key: str) -> bool:
        return key in self._latest_leaks

    def register_leak(self, leak: RuntimeLeak) -> None:
        if leak.final_value == leak.initial_value or leak.key == ENVIRON_KEY:
            return
        self._latest_leaks[leak.key] = leak
        if self._is_absolute(leak.final_value.inherited or ""):
            self._directory_keys.add(leak.key)
        if any(
            row.effect is spec_types.ReadEffect.RETURNS_PATH
            for row in _get_sensitive_readers(leak.key)
        ):
            self._user_directory_keys.add(leak.key)
        directory = (leak.initial_value if leak.restored else leak.final_value).inherited
        if directory and self._is_absolute(directory):
            self._keys_by_directory.setdefault(self._normalize_path(directory), set()).add(leak.key)

    def record_read(self, name: str, origin: AccessOrigin, frame: FrameType) -> None:
        if leak := self._find_responsible_leak(name):
            self._add_use(LeakUse(name, LeakAccessKind.READ, leak, origin.site))
            if reader := self._find_known_reader(name, origin, frame):
                self._add_use(LeakUse(name, LeakAccessKind.KNOWN_READER, leak, origin.site, reader))

    def record_path_access(self, path: str, access_kind: LeakAccessKind, frame: FrameType) -> None:
        """Record a use of each leaked resource through which the accessed `path` was resolved."""
        if "__pycache__" in path:
            return
        if not self._is_absolute(path):
            keys = [DIRECTORY_KEY]
        elif access_kind is LeakAccessKind.READ:
            return
        else:
            keys = list(self._iter_keys_containing_path(self._normalize_path(path)))
        for key in keys:
            if (key, access_kind) not in self._uses and (leak := self._find_responsible_leak(key)):
                origin = self._resolver.get_origin(frame)
                if origin.site and origin.is_use and "importlib" not in (origin.library or ""):
                    self._add_use(LeakUse(key, access_kind, leak, origin.site))

    def record_spawn(self, frame: FrameType, *, with_variables: bool, in_directory: bool) -> None:
        keys = list(self._user_directory_keys) if with_variables else []
        if in_directory:
            keys.append(DIRECTORY_KEY)
        for key in keys:
            if leak := self._find_responsible_leak(key):
                self._add_use(
                    LeakUse(
                        key, LeakAccessKind.INHERITED, leak, self._resolver.get_origin(frame).site
                    )
                )

    def record_failure(self) -> None:
        """Record the resources that may have caused the running test or import to fail.

        A leaked working directory always counts, because `os.path.exists` raises no audit event.
        """
        changes = self._tracker.current_owner.changes
        initial_directory = (
            changes[DIRECTORY_KEY].initial_value if DIRECTORY_KEY in changes else None
        )
        if leak := self._find_responsible_leak(DIRECTORY_KEY, initial_directory):
            self._add_use(LeakUse(DIRECTORY_KEY, LeakAccessKind.RAN_IN, leak))
        # The test may depend on a leak that occurs on another worker or in another order.
        for name in sorted(self.requested_names):
            if name not in self._latest_leaks and not (
                name in changes and changes[name].is_deliberate
            ):
                self._add_use(LeakUse(name, LeakAccessKind.READ, None))

    def pop_uses(self) -> list[LeakUse]:
        uses, self._uses, self.requested_names = self._uses, {}, set()
        return list(uses.values())

    def _add_use(self, use: LeakUse) -> None:
        self._uses.setdefault((use.key, use.kind), use)
        if use.key == DIRECTORY_KEY and use.leak and not use.leak.restored:
            self._tracker.current_owner.accessed_leaks[DIRECTORY_KEY] = use.leak

    def _find_responsible_leak(
        self, key: str, value: ProcessValue | None = None
    ) -> RuntimeLeak | None:
        """Return the leak that determines the value of `key`, or would if it had not been undone.

        `value` defaults to the current value of `key`.
        """
        latest, owner = self._latest_leaks.get(key), self._tracker.current_owner
        if latest is None or latest.owner is owner or owner.kind is RuntimeOwnerKind.CONFIGURATION:
            return None
        # The owner's own change does not affect an earlier `value`.
        change = None if value else owner.changes.get(key)
        if change and change.is_deliberate and (key != DIRECTORY_KEY or self._is_own_chdir(change)):
            return None
        value = value or self._state.get_value(key)
        is_undone = latest.restored and value == latest.initial_value
        return self._tracker.find_active_leak(key, value) or (latest if is_undone else None)

    def _is_own_chdir(self, change: RuntimeChange) -> bool:
        """Return whether the last `chdir` of `change` chose the current directory by its own path.

        A `chdir` that failed, is relative, or returns to a saved directory depends on the leak.
        """
        argument = self._state.last_chdir_argument
        if not isinstance(argument, str | os.PathLike):
            return False
        is_restore = len(change.writes) > 1 and not change.writes[-1].origin.is_patch
        target = self._normalize_path(argument)
        return target == self._state.get_directory() and not is_restore

    def _iter_keys_containing_path(self, path: str) -> Iterator[str]:
        """Yield the leaked keys from whose value the absolute `path` may have been derived."""
        is_temporary = self._is_inside(path, self._temporary_directory)
        directory = path
        while directory and not (is_temporary and directory == self._temporary_directory):
            for key in tuple(self._keys_by_directory.get(directory, ())):
                current = self._normalize_path(self._state.get_value(key).inherited or "")
                # With the leak undone, a path under the real home directory may be unrelated to the
                # variable, so require a read of it.
                is_related = (
                    key == DIRECTORY_KEY
                    or key in self.requested_names
                    or not self._latest_leaks[key].restored
                )
                if current == directory and is_related:
                    yield key
            directory = directory.rpartition(self._separator)[0]
        # The test read an unset path variable, so `path` may be that variable's default.
        if not is_temporary:
            requested_keys = self.requested_names & self._directory_keys
            yield from (
                key for key in requested_keys if self._state.get_value(key).inherited is None
            )

    def _is_inside(self, path: str, directory: str) -> bool:
        return path.startswith(directory + self._separator)

    def _find_known_reader(self, name: str, origin: AccessOrigin, frame: FrameType) -> str | None:
        """Return the name of a library function known to act on the variable `name`, or None.

        Prefer one that is on the stack of `frame`. A read by code under test also counts, but a
        read within a single project file, such as a test's own assertion, does not.
        """
        readers = [
            spec.name.removeprefix("*.").removesuffix(".*")
            for spec in _get_sensitive_readers(name)
            # Without the client, a name such as AWS_SHOP_LABEL is the project's own variable.
            if spec.effect is spec_types.ReadEffect.RETURNS_PATH
            or spec.name.rpartition(".")[0] in sys.modules
        ]
        if not readers or (
            origin.library is None and len({site.path for site in origin.sites}) == 1
        ):
            return None
        stack_names = set()
        for outer in iter_user_frames(frame):
            stack_names |= {get_frame_module(outer).partition(".")[0], outer.f_code.co_name}
        running_readers = (reader for reader in readers if reader.partition(".")[0] in stack_names)
        return next(running_readers, readers[0])


def _get_sensitive_readers(variable: str) -> list[spec_types.ReaderSpec]:
    """Return the specs of the libraries that act on `variable` or locate files through it."""
    return [
        row
        for row in find_variable_readers(variable)
        if row.effect in (spec_types.ReadEffect.HAS_SIDE_EFFECT, spec_types.ReadEffect.RETURNS_PATH)
    ]
