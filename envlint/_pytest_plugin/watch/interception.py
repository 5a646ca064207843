"""Intercept reads and writes of the environment and the working directory, transparently.

`os.environ` is intercepted through its class, so that aliases and `os.environb` are covered and the
object keeps its identity. `chdir`, `putenv` and new processes raise audit events. Rebinding
`os.environ` raises none, so the `os` module gets a subclass with a `__setattr__`.
"""

import importlib
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any, Protocol

from envlint._pytest_plugin.report.records import FORK_SERVER_HOLDER, LeakAccessKind
from envlint._pytest_plugin.watch.process_state import (
    DELETED_DIRECTORY,
    DIRECTORY_KEY,
    ENVIRON_KEY,
    IGNORED_VARIABLES,
    ProcessState,
)

_SPAWN_EVENTS = frozenset({"subprocess.Popen", "os.system"})
_STATE_EVENTS = _SPAWN_EVENTS | {
    "os.chdir",
    "os.putenv",
    "os.unsetenv",
    "os._clearenv",
    "exec",
    "_posixsubprocess.fork_exec",
}
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT
# By audit event, for each path argument: (its index, the index of its `dir_fd`, the access kind).
_FILE_EVENTS: dict[str, list[tuple[int, int | None, LeakAccessKind]]] = {
    "open": [(0, None, LeakAccessKind.READ)],
    "os.listdir": [(0, None, LeakAccessKind.READ)],
    "os.scandir": [(0, None, LeakAccessKind.READ)],
    "os.chdir": [(0, None, LeakAccessKind.READ)],
    "os.mkdir": [(0, 2, LeakAccessKind.WROTE)],
    "os.truncate": [(0, None, LeakAccessKind.WROTE)],
    "os.symlink": [(1, 2, LeakAccessKind.WROTE)],
    "os.link": [(1, 3, LeakAccessKind.WROTE)],
    "os.rename": [(0, 2, LeakAccessKind.DELETED), (1, 3, LeakAccessKind.WROTE)],
    "os.remove": [(0, 1, LeakAccessKind.DELETED)],
    "os.rmdir": [(0, 1, LeakAccessKind.DELETED)],
    "shutil.rmtree": [(0, 1, LeakAccessKind.DELETED)],
    "sqlite3.connect": [(0, None, LeakAccessKind.WROTE)],
}


class AccessListener(Protocol):
    def on_write(self, key: str, value: str | None, frame: FrameType, *, putenv: bool) -> None:
        """Handle a write of `value` to `key`.

        `value` is None for a removal, and for `chdir`, whose audit event precedes the change.
        """

    def on_read(
        self, name: str, value: str | None, frame: FrameType, *, by_name: bool
    ) -> str | None:
        """Handle a read, and return the string object that the caller receives.

        `by_name` is False if the read is part of an iteration over `os.environ`.
        """

    def intern_value(self, name: str, value: str) -> str:
        """Return the string object that a read of `name` from a copy of `os.environ` receives."""

    def on_scan(self, frame: FrameType) -> None: ...

    def on_spawn(self, frame: FrameType, *, with_variables: bool, in_directory: bool) -> None: ...

    def on_fork_server_start(self, frame: FrameType) -> None: ...

    def on_path_access(self, path: str, access_kind: LeakAccessKind, frame: FrameType) -> None: ...


class Interceptor:
    def __init__(self, state: ProcessState, listener: AccessListener) -> None:
        self._state = state
        self._listener = listener
        self._module_class = type(state.os)
        self._originals: dict[object, dict[str, Any]] = {}
        """By class or module, the attributes that have been replaced with wrappers."""
        self._fspath = os.fspath
        self._os_source = os.makedirs.__code__.co_filename
        self._enabled_events: set[str] = set()

    def install(self) -> None:
        self._wrap_environ_class(type(self._state.environ))
        self._state.os.__class__ = self._build_module_class()
        self._wrap_create_environ()
        self._enabled_events.update(_STATE_EVENTS)
        sys.addaudithook(self._build_audit_hook())

    def uninstall(self) -> None:
        self._enabled_events.clear()  # an audit hook cannot be removed
        self._state.os.__class__ = self._module_class
        for target, originals in self._originals.items():
            for name, original in originals.items():
                setattr(target, name, original)

    def enable_file_events(self) -> None:
        """Start handling file system audit events, which are irrelevant before the first leak."""
        if self._enabled_events:
            self._enabled_events.update(_FILE_EVENTS)

    def wrap_reloaded_environ(self) -> bool:
        """Wrap the new `os._Environ` class if `os` was reloaded, and return whether it was."""
        environ_class = vars(self._state.os).get("_Environ")
        if environ_class in self._originals or not isinstance(environ_class, type):
            return False
        self._wrap_environ_class(environ_class)
        return True

    def _wrap_create_environ(self) -> None:
        """Report the changes of `os.reload_environ`, which bypasses the methods of `os.environ`.

        The helper that it calls is wrapped, so that `from os import reload_environ` is covered.
        """
        state = self._state
        create_environ = state.os._create_environ
        self._originals[state.os] = {"_create_environ": create_environ}

        def report_reload() -> Any:
            variables = create_environ()
            values = {
                state.decode_name(name): state.decode_text(raw) for name, raw in variables.items()
            }
            names = values.keys() | set(map(state.decode_name, state.storage))
            for name in sorted(names - IGNORED_VARIABLES):
                if values.get(name) != state.get_value(name).visible:
                    self._listener.on_write(name, values.get(name), sys._getframe(), putenv=False)
            state.putenv.clear()
            return variables

        state.os._create_environ = report_reload

    def _wrap_environ_class(self, environ_class: type) -> None:
        wrappers = self._build_environ_wrappers(environ_class)
        self._originals[environ_class] = {name: getattr(environ_class, name) for name in wrappers}
        for name, wrapper in wrappers.items():
            setattr(environ_class, name, wrapper)

    def _build_environ_wrappers(self, environ_class: Any) -> dict[str, Callable[..., Any]]:
        state, listener, storage = self._state, self._listener, self._state.storage
        original_getitem, original_setitem, original_delitem, original_iter = (
            environ_class.__getitem__,
            environ_class.__setitem__,
            environ_class.__delitem__,
            environ_class.__iter__,
        )
        original_clear, get_frame = environ_class.clear, sys._getframe
        # A lookup with the same key object that an iteration yielded is part of that iteration.
        iterated_keys: dict[Any, Any] = {}

        def __getitem__(environ: Any, key: Any) -> Any:
            __tracebackhide__ = True
            try:
                value = original_getitem(environ, key)
            except KeyError:
                if environ._data is storage:
                    listener.on_read(state.decode_name(key), None, get_frame(), by_name=True)
                raise
            if key in IGNORED_VARIABLES:
                return value
            if environ._data is not storage:
                return listener.intern_value(key, value) if isinstance(value, str) else value
            by_name = iterated_keys.pop(key, None) is not key
            interned = listener.on_read(
                state.decode_name(key), state.decode_text(value), get_frame(), by_name=by_name
            )
            return interned if isinstance(value, str) else value

        def __setitem__(environ: Any, key: Any, value: Any) -> None:
            __tracebackhide__ = True
            original_setitem(environ, key, value)
            if key not in IGNORED_VARIABLES:
                report_write(environ, state.decode_name(key), state.decode_text(value), get_frame())

        def __delitem__(environ: Any, key: Any) -> None:
            __tracebackhide__ = True
            original_delitem(environ, key)
            if key not in IGNORED_VARIABLES:
                report_write(environ, state.decode_name(key), None, get_frame())

        def clear(environ: Any) -> None:
            names = [*map(state.decode_name, environ._data)]
            original_clear(environ)
            if environ._data is storage:
                for name in names:
                    if name not in IGNORED_VARIABLES:
                        report_write(environ, name, None, get_frame())

        def __iter__(environ: Any) -> Iterator[Any]:
            if environ._data is storage:
                listener.on_scan(get_frame())
            for key in original_iter(environ):
                iterated_keys[key] = key
                yield key

        def report_write(environ: Any, name: str, value: str | None, frame: FrameType) -> None:
            # A deep copy of os.environ has storage of its own, yet still calls putenv.
            is_real_environ = environ._data is storage
            if is_real_environ:
                state.putenv.pop(name, None)
            listener.on_write(name, value, frame, putenv=not is_real_environ)

        wrappers: list[Callable[..., Any]] = [__getitem__, __setitem__, __delitem__, __iter__]
        # `clear` calls `clearenv` on the platforms that have it, and `__delitem__` elsewhere.
        if "clear" in vars(environ_class):
            wrappers.append(clear)
        return {wrapper.__name__: wrapper for wrapper in wrappers}

    def _build_audit_hook(self) -> Callable[[str, tuple[Any, ...]], None]:
        events, handle_event = self._enabled_events, self._handle_audit_event
        ignored = {self._state.environ.encodekey(name) for name in IGNORED_VARIABLES}

        # This runs for every audit event in the process, so the common path is one set lookup.
        def audit_hook(event: str, args: tuple[Any, ...]) -> None:
            if event in events and not (event.endswith("tenv") and args[0] in ignored):
                handle_event(event, args, sys._getframe().f_back)

        return audit_hook

    def _handle_audit_event(
        self, event: str, args: tuple[Any, ...], frame: FrameType | None
    ) -> None:
        if frame is None:
            return
        state, listener = self._state, self._listener
        if event in _FILE_EVENTS and "open" in self._enabled_events:
            self._handle_file_event(event, args, frame)
        if event == "os.chdir":
            listener.on_write(DIRECTORY_KEY, None, frame, putenv=False)
            state.last_directory = DELETED_DIRECTORY
            state.last_chdir_argument = args[0]
        elif event == "os.system":
            listener.on_spawn(frame, with_variables=True, in_directory=True)
        elif event == "subprocess.Popen":
            listener.on_spawn(frame, with_variables=args[3] is None, in_directory=args[2] is None)
        elif event == "_posixsubprocess.fork_exec":
            if frame.f_back and frame.f_back.f_globals.get("__name__") == FORK_SERVER_HOLDER:
                listener.on_fork_server_start(frame)
        elif event == "exec":
            # A reload of `os` rebinds `environ` as a global, which bypasses the module's
            # `__setattr__`.
            if getattr(args[0], "co_filename", None) == self._os_source:
                listener.on_write(ENVIRON_KEY, None, frame, putenv=False)
        elif event == "os._clearenv":
            self._handle_clearenv(frame)
        elif event in ("os.putenv", "os.unsetenv"):
            name = state.decode_name(args[0])
            if name and "=" not in name:
                self._handle_putenv(
                    name, state.decode_text(args[1]) if event == "os.putenv" else None, frame
                )

    def _handle_putenv(self, name: str, value: str | None, frame: FrameType) -> None:
        self._state.putenv[name] = value
        if frame.f_globals is not vars(self._state.os):
            self._listener.on_write(name, value, frame, putenv=True)
        elif self.wrap_reloaded_environ():
            # After a reload of `os`, no wrapper has reported this write.
            self._listener.on_write(name, value, frame, putenv=False)

    def _handle_clearenv(self, frame: FrameType) -> None:
        """Report a write for each variable that the `os._clearenv` call in `frame` removes.

        That call empties the process environment, including variables set with `putenv`.
        """
        state = self._state
        visible_names = {state.decode_name(raw) for raw in state.storage}
        by_environ = frame.f_globals is vars(state.os) and not self.wrap_reloaded_environ()
        by_real_environ = by_environ and frame.f_locals["self"]._data is state.storage
        for name in sorted((visible_names | state.putenv.keys()) - IGNORED_VARIABLES):
            # The wrapper of `clear` reports the variables that are in `os.environ`.
            if (
                not (by_real_environ and name in visible_names)
                and state.get_value(name).inherited is not None
            ):
                state.putenv[name] = None
                self._listener.on_write(name, None, frame, putenv=True)

    def _handle_file_event(self, event: str, args: tuple[Any, ...], frame: FrameType) -> None:
        """Report each path in the `args` of `event`, except those relative to a `dir_fd`."""
        for path_index, dir_fd_index, access_kind in _FILE_EVENTS[event]:
            if event == "open" and args[2] & _WRITING_FLAGS:
                access_kind = LeakAccessKind.WROTE
            elif event == "open" and args[1] is None:
                # This is `os.open`, whose event omits `dir_fd`, so the path cannot be resolved.
                return
            if dir_fd_index is not None and args[dir_fd_index:][:1] not in ((), (None,), (-1,)):
                continue
            try:
                path = self._state.decode_text(
                    self._fspath("." if args[path_index] is None else args[path_index])
                )
            except TypeError:  # a descriptor
                continue
            if path and not (event == "sqlite3.connect" and path.startswith((":memory:", "file:"))):
                self._listener.on_path_access(path, access_kind, frame)

    def _build_module_class(self) -> type:
        """Return a class for the `os` module that reports assignments to `os.environ`."""
        state, listener, base = self._state, self._listener, self._module_class

        class ModuleMetaclass(type(base)):  # type: ignore[misc]
            def __instancecheck__(cls, instance: object) -> bool:
                return isinstance(instance, ModuleType)  # keeps `isinstance(x, type(os))` true

        class module(base, metaclass=ModuleMetaclass):  # type: ignore[misc, valid-type]
            __slots__ = ()

            def __setattr__(self, name: str, value: object) -> None:
                super().__setattr__(name, value)
                if name == "environ" and self is state.os:
                    listener.on_write(
                        ENVIRON_KEY, str(state.get_binding_id()), sys._getframe(), putenv=False
                    )

            def __reduce__(self) -> tuple[Any, ...]:
                # cloudpickle and dill know how to pickle a module by its exact type only.
                return importlib.import_module, (self.__name__,)

        return module
