"""Read, compare and restore the variables, the working directory and the `os.environ` binding."""

import os
import sys
from typing import Any, NamedTuple

from envlint._sandbox.differences import DIRECTORY_KEY as DIRECTORY_KEY

# A key is a variable name, `DIRECTORY_KEY` or this constant; no variable name contains "=".
ENVIRON_KEY = "=environ"
CURRENT_TEST = "PYTEST_CURRENT_TEST"
# pytest and pytest-cov rewrite these around every test.
IGNORED_VARIABLES = frozenset({CURRENT_TEST, "COV_CORE_CONTEXT"})
DELETED_DIRECTORY = "<deleted>"


class ProcessValue(NamedTuple):
    """A key's value as `os.environ` shows it (`visible`) and as a subprocess gets it (`inherited`).

    The two differ only after a direct call of `putenv` or `unsetenv`.
    """

    visible: str | None
    inherited: str | None

    @classmethod
    def from_text(cls, text: str | None) -> ProcessValue:
        return cls(text, text)


class ProcessSnapshot(NamedTuple):
    variables: dict[Any, Any]
    """The raw storage of `os.environ`, which is far cheaper to copy than to decode."""
    putenv: dict[str, str | None]
    directory: str
    environ: int
    """The identity of the object bound to `os.environ`."""


class ProcessState:
    """Access to the real process state.

    It keeps references to the original `os` functions, because tests mock them and pyfakefs
    replaces the module.
    """

    def __init__(self) -> None:
        self.os: Any = os
        self._bindings: dict[int, Any] = {id(os.environ): os.environ}
        self.environ: Any = _get_real_environ()
        self.storage: dict[Any, Any] = self.environ._data
        self.putenv: dict[str, str | None] = {}
        self.getpid = os.getpid
        self._getcwd, self._chdir = os.getcwd, os.chdir
        self._putenv, self._unsetenv = os.putenv, os.unsetenv
        self._encoding = sys.getfilesystemencoding()
        self._is_case_insensitive = os.name == "nt"
        self.last_directory = DELETED_DIRECTORY
        self.last_chdir_argument: object = None
        self.get_directory()

    def decode_text(self, raw: str | bytes) -> str:
        return raw.decode(self._encoding, "surrogateescape") if isinstance(raw, bytes) else raw

    def decode_name(self, raw: str | bytes) -> str:
        return self.decode_text(raw).upper() if self._is_case_insensitive else self.decode_text(raw)

    def get_directory(self) -> str:
        """Return the working directory, or its last known path if it has been deleted."""
        try:
            self.last_directory = self._getcwd()
        except OSError:
            return self.last_directory
        return self.last_directory

    def get_binding_id(self) -> int:
        """Return the `id` of the object bound to `os.environ`, and retain it for a restore."""
        bound = getattr(self.os, "environ", None)
        self._bindings[id(bound)] = bound
        return id(bound)

    def take_snapshot(self) -> ProcessSnapshot:
        return ProcessSnapshot(
            self.storage.copy(), self.putenv.copy(), self.get_directory(), self.get_binding_id()
        )

    def matches_snapshot(self, snapshot: ProcessSnapshot) -> bool:
        return snapshot == (self.storage, self.putenv, self.get_directory(), self.get_binding_id())

    def get_value(self, key: str, snapshot: ProcessSnapshot | None = None) -> ProcessValue:
        """Return the value of `key` in `snapshot`, or its current value if `snapshot` is None."""
        if key == DIRECTORY_KEY:
            return ProcessValue.from_text(snapshot.directory if snapshot else self.get_directory())
        if key == ENVIRON_KEY:
            return ProcessValue.from_text(
                str(snapshot.environ if snapshot else self.get_binding_id())
            )
        storage, putenv = (
            (snapshot.variables, snapshot.putenv) if snapshot else (self.storage, self.putenv)
        )
        raw = storage.get(self.environ.encodekey(key))
        visible = None if raw is None else self.decode_text(raw)
        return ProcessValue(visible, putenv.get(key, visible))

    def is_stub_bound(self) -> bool:
        """Return whether `os.environ` is bound to an object that does not use the real storage.

        Identity is not enough: reloading `os` binds a new object, which on POSIX shares that
        storage.
        """
        bound = self._bindings[self.get_binding_id()]
        return getattr(bound, "__dict__", {}).get("_data") is not self.storage

    def has_stub_value(self, name: str, value: str | None) -> bool:
        """Return whether `os.environ` is bound to a plain dict in which `name` has `value`."""
        bound = self._bindings[self.get_binding_id()]
        return isinstance(bound, dict) and dict.get(bound, name) == value

    def find_changed_keys(self, old: ProcessSnapshot, new: ProcessSnapshot) -> list[str]:
        if old == new:  # the usual case, and much cheaper than the set operations
            return []
        names = {self.decode_name(raw) for raw, _ in old.variables.items() ^ new.variables.items()}
        names.update(name for name, _ in old.putenv.items() ^ new.putenv.items())
        keys = (*sorted(names - IGNORED_VARIABLES), DIRECTORY_KEY, ENVIRON_KEY)
        return [key for key in keys if self.get_value(key, old) != self.get_value(key, new)]

    def restore_value(self, key: str, value: ProcessValue) -> bool:
        """Set `key` to `value`. Return False if `value` is a directory that cannot be entered."""
        if key == DIRECTORY_KEY:
            try:
                self._chdir(str(value.visible))
            except OSError:
                return False
        elif key == ENVIRON_KEY:
            current_test = getattr(self.os, "environ", {}).get(CURRENT_TEST)
            self.os.environ = self._bindings[int(str(value.visible))]
            # pytest is about to remove this variable, and raises KeyError if it is absent.
            if current_test is not None:
                self.os.environ[CURRENT_TEST] = current_test
        else:
            self._restore_variable(key, value)
        return True

    def _restore_variable(self, name: str, value: ProcessValue) -> None:
        if value.visible is None:
            self.environ.pop(name, None)
        else:
            self.environ[name] = value.visible
        if value.inherited is None:
            self._unsetenv(name)
        else:
            self._putenv(name, value.inherited)


def _get_real_environ() -> Any:
    """Return `os.environ`, or a new `os._Environ` if the name is already bound to a stub."""
    if isinstance(os.environ, os._Environ):
        return os.environ
    return (vars(os).get("_createenviron") or vars(os)["_create_environ_mapping"])()
