"""Track the variables and the working directory that differ from the reference run's."""

import os
import sys
lazy from collections.abc import Callable, Iterator
lazy from hashlib import blake2b
lazy from types import FrameType
lazy from typing import Any

from envlint._sandbox import callers
from envlint._sandbox.exemptions import PathExemptions
from envlint._sandbox.system import IS_WINDOWS, real_os, resolve_path

DIRECTORY_KEY = "=directory"
"""The key of the working directory. Any other key is a variable name, which cannot contain "="."""

# When a difference makes it unsafe to start a child process that is not sandboxed.
BLOCKS_ALWAYS, BLOCKS_IF_USED, BLOCKS_NEVER = "always", "if used", "never"

TEMPORARY_MASK = "<temporary>"
"""Replaces a temporary path in a value, so that any two such paths compare equal."""

type Entries = frozenset[str | None]
"""The digests of the entries of a search list such as PATH."""
type Difference = tuple[str | None, str, str, Entries, Entries]
"""The digest of the inherited value, a `BLOCKS_` constant, and the owner that leaked the key.

For a search list, the inherited entries and the lost entries that may have held a stub follow.
"""


def compute_digest(value: str | None) -> str | None:
    """Return a digest that stands for `value` in files, since a value may be a secret."""
    if value is None:
        return None
    return blake2b(value.encode(errors="surrogatepass"), digest_size=12).hexdigest()


def compute_entries(search_list: str, exemptions: PathExemptions) -> Entries:
    """Return the digests of the entries of `search_list`, with temporary directories masked."""

    def is_temporary(entry: str) -> bool:
        return real_os.path.isabs(entry) and exemptions.is_temporary(resolve_path(entry))

    return frozenset(
        compute_digest(TEMPORARY_MASK if is_temporary(entry) else entry)
        for entry in search_list.split(real_os.pathsep)
        if entry
    )


def decode_name(raw_name: str | bytes) -> str:
    name = real_os.fsdecode(raw_name)
    return name.upper() if IS_WINDOWS else name


class DifferenceTracker:
    """Holds the current scope's differences, and intercepts the reads of those variables.

    `on_use` receives the differing keys of each read, and the reading frame.
    """

    def __init__(self, on_use: Callable[[list[str], FrameType], None]) -> None:
        self._on_use = on_use
        self._environ: Any = os.environ
        self._putenv_values: dict[str, str | None] = {}
        """The values that `putenv` and `unsetenv` have set without changing `os.environ`."""
        self.differences: dict[str, Difference] = {}
        self.read_keys: set[str] = set()
        """The differing variables that the scope has read by name."""
        self.has_scanned = False
        self.guard_lines: set[tuple[str, int]] = set()
        """The (resolved path, line) pairs whose reads only save a value for its restore."""

    def set_differences(self, differences: dict[str, Difference]) -> None:
        """Start a scope that inherits `differences`."""
        self.differences, self.read_keys, self.has_scanned = differences, set(), False

    def get_raw_state(self) -> tuple[object, ...]:
        """Return a value that changes whenever `get_values` does, and is far cheaper."""
        stub = self._get_stub()
        storage = self._environ._data.copy()
        return storage, stub and stub.copy(), self._putenv_values.copy(), self._get_directory()

    def get_values(self) -> dict[str, str]:
        """Return the value of each key that is set."""
        names = [*map(decode_name, self._environ._data.copy()), *(self._get_stub() or ())]
        keys = (DIRECTORY_KEY, *names, *self._putenv_values)
        return {key: value for key in keys if (value := self.get_value(key)) is not None}

    def get_value(self, key: str) -> str | None:
        if key == DIRECTORY_KEY:
            return self._get_directory()
        if key in self._putenv_values:
            return self._putenv_values[key]
        if (stub := self._get_stub()) is not None:
            return str(stub[key]) if key in stub else None
        raw_value = self._environ._data.get(self._environ.encodekey(key))
        return None if raw_value is None else real_os.fsdecode(raw_value)

    def is_differing(self, key: str) -> bool:
        """Return whether `key` differed at the start of the scope, and still has that value."""
        difference = self.differences.get(key)
        return difference is not None and difference[0] == compute_digest(self.get_value(key))

    def list_differing_keys(self) -> list[str]:
        return [key for key in list(self.differences) if self.is_differing(key)]

    def has_used_difference(self, *, is_relative: bool) -> bool:
        """Return whether a path, relative if `is_relative`, may derive from a differing key."""
        is_in_other_directory = is_relative and self.is_differing(DIRECTORY_KEY)
        return is_in_other_directory or self.has_scanned or bool(self.read_keys)

    def handle_putenv(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        """Handle the audit event of `os.putenv`, `os.unsetenv` or `os._clearenv`."""
        if event == "os._clearenv":
            self._putenv_values.clear()
            return
        name = decode_name(arguments[0])
        value = real_os.fsdecode(arguments[1]) if event == "os.putenv" else None
        # A test that sets the value which it inherited has chosen that value itself. `update`
        # does not count, because it also writes back every variable of a saved copy.
        if name in self.differences and value == self.get_value(name) and not _is_update(frame):
            self.differences.pop(name, None)
        if callers.get_module_prefix(frame) == "os.":
            self._putenv_values.pop(name, None)
        else:
            self._putenv_values[name] = value

    def intercept_reads(self) -> Callable[[], None]:
        """Wrap the class of `os.environ`, and return a function that undoes that."""
        environ_class = type(self._environ)
        original_getitem, original_iter = environ_class.__getitem__, environ_class.__iter__
        # A lookup with the same key object that an iteration yielded is part of that iteration.
        iterated_keys: dict[Any, Any] = {}

        def __getitem__(environ: Any, key: Any) -> Any:
            __tracebackhide__ = True
            if self.differences and isinstance(key, str | bytes):
                name = decode_name(key)
                if name in self.differences and iterated_keys.pop(name, None) is not key:
                    self._handle_read(name, sys._getframe())
            return original_getitem(environ, key)

        def __iter__(environ: Any) -> Iterator[Any]:
            if self.differences:
                self._handle_scan(sys._getframe())
            for key in original_iter(environ):
                if self.differences:
                    iterated_keys[decode_name(key)] = key
                yield key

        def restore_methods() -> None:
            environ_class.__getitem__, environ_class.__iter__ = original_getitem, original_iter

        environ_class.__getitem__, environ_class.__iter__ = __getitem__, __iter__
        return restore_methods

    def _handle_read(self, name: str, frame: FrameType) -> None:
        if not self.is_differing(name) or callers.is_called_from(frame, self.guard_lines):
            return
        if callers.is_discarded_pop(frame):
            # The test removes whatever it inherited, so it has chosen the absence itself.
            self.differences.pop(name, None)
        elif callers.is_environ_use(frame, is_scan=False):
            self.read_keys.add(name)
            self._on_use([name], frame)
        elif self.get_value(name) is None and callers.is_called_by(
            frame, "_pytest.monkeypatch", "delitem"
        ):
            # `monkeypatch.delenv` writes nothing, but the test has chosen the absence itself.
            self.differences.pop(name, None)

    def _handle_scan(self, frame: FrameType) -> None:
        names = [key for key in self.list_differing_keys() if key != DIRECTORY_KEY]
        is_use = names and callers.is_environ_use(frame, is_scan=True)
        if is_use and not callers.is_called_from(frame, self.guard_lines):
            self.has_scanned = True
            self._on_use(names, frame)

    def _get_stub(self) -> dict[str, object] | None:
        """Return the plain dict that a test has bound to `os.environ`, if any."""
        environ: object = vars(sys.modules["os"]).get("environ")
        return environ if type(environ) is dict else None

    def _get_directory(self) -> str | None:
        try:
            return real_os.getcwd()
        except OSError:  # The directory has been deleted.
            return None


def _is_update(frame: FrameType | None) -> bool:
    """Return whether `frame`, or a caller in the implementation of `os.environ`, is `update`."""
    while frame is not None and callers.is_environ_frame(frame):
        if frame.f_code.co_name == "update":
            return True
        frame = frame.f_back
    return False
