"""The sandbox within one process: the audit hook, which passes each event to its rule."""

import _thread
import gc
import sys
from _weakref import ref
lazy from collections.abc import Callable
lazy from types import FrameType
lazy from typing import Any

from envlint._sandbox import callers, log, operations
from envlint._sandbox.child_rules import SPAWN_EVENTS, ChildRules
from envlint._sandbox.differences import DifferenceTracker
from envlint._sandbox.file_rules import check_file_operation
from envlint._sandbox.monitoring import CodeMonitor
from envlint._sandbox.network_rules import SEND_EVENTS, NetworkRules
from envlint._sandbox.operations import FileOperation
from envlint._sandbox.run_state import RunState
from envlint._sandbox.shared_files import LISTING_EVENTS, SharedFileTracker
from envlint._sandbox.system import real_os, resolve_path

type AuditHandler = Callable[[str, tuple[Any, ...], FrameType], None]

PUTENV_EVENTS = ("os.putenv", "os.unsetenv", "os._clearenv")
# (function, index of its path argument, operation)
_READLINE_WRITERS = (
    ("write_history_file", 0, operations.OVERWRITE),
    ("append_history_file", 1, operations.APPEND),
)
_SQLITE_OK, _SQLITE_DENY, _SQLITE_ATTACH = 0, 1, 24


def add_audit_handlers(handlers: dict[str, AuditHandler]) -> None:
    """Call `handlers[event]` for each audit event, except those that a handler itself raises."""
    busy_threads: set[int] = set()
    get_thread_id, get_frame = _thread.get_ident, sys._getframe

    # This runs for every audit event in the process, so the common path is one dict lookup.
    def audit_hook(event: str, arguments: tuple[Any, ...]) -> None:
        __tracebackhide__ = True
        if event in handlers and (thread_id := get_thread_id()) not in busy_threads:
            busy_threads.add(thread_id)
            try:
                # This frame in its own local variable would be a cycle, which keeps the locals of
                # every caller alive, such as a file that is flushed only when it is released.
                handlers[event](event, arguments, get_frame().f_back or get_frame())
            finally:
                busy_threads.discard(thread_id)

    sys.addaudithook(audit_hook)


class ProcessSandbox:
    """Applies the policy in `run_directory` to this process, until it exits."""

    def __init__(self, run_directory: str, *, has_startup_hook: bool) -> None:
        self.tracker = DifferenceTracker(self.record_use)
        self.state = state = RunState(run_directory, self.tracker)
        self.tracker.guard_lines = state.guard_lines
        self.initial_values = self.tracker.get_values()
        self._network = NetworkRules(state)
        self._children = ChildRules(state, has_startup_hook=has_startup_hook)
        self._monitor = CodeMonitor()
        self._shared_files = SharedFileTracker(lambda *share: state.add_record(log.SHARED, share))
        self._external_sockets: list[tuple[ref[Any], str]] = []
        self._external_databases: dict[int, str] = {}
        """By the `id` of an SQLite connection, its file, unless that is exempt."""
        self._opening_database: str | None = None
        self._is_readline_wrapped = False
        self.find_replaced_keys: Callable[[], frozenset[str]] = frozenset
        """Returns the leaked keys for which the running test has set a safe value of its own."""
        context = state.log.find_last_payload(log.CONTEXT + state.worker)
        self.is_child = context is not None
        """Whether another sandboxed process started this one."""
        if context is not None:
            self.tracker.differences, self.tracker.read_keys, state.has_failed_in_reference = (
                context
            )

    def install(self) -> None:
        state = self.state
        handlers: dict[str, AuditHandler] = {
            **dict.fromkeys(operations.FILE_EVENTS, self._handle_file_event),
            **dict.fromkeys(SEND_EVENTS, self._handle_send),
            **dict.fromkeys(SPAWN_EVENTS, self._handle_spawn),
            **dict.fromkeys(PUTENV_EVENTS, self.tracker.handle_putenv),
            **dict.fromkeys(LISTING_EVENTS, self._handle_read),
            "socket.__new__": lambda *_: self._network.wrap_bind(),
            "socket.getaddrinfo": lambda _, query, __: self._network.record_lookup(*query[:2]),
        }
        if not state.is_reference:
            self.tracker.intercept_reads()
        handlers["sqlite3.connect/handle"] = self._handle_database_connection
        if state.watched_functions:
            self._monitor.watch_functions(state.watched_functions, self._record_execution)
        add_audit_handlers(handlers)

    def wrap_readline(self) -> None:
        """Check the history files of `readline`, which writes them without an audit event."""
        readline = sys.modules.get("readline")
        if readline is not None and not self._is_readline_wrapped:
            self._is_readline_wrapped = True
            for name, index, operation in _READLINE_WRITERS:
                if hasattr(readline, name):
                    setattr(
                        readline, name, self._wrap_writer(getattr(readline, name), index, operation)
                    )

    def _wrap_writer(self, function: Any, path_index: int, operation: str) -> Callable[..., Any]:
        def wrapper(*arguments: Any) -> Any:
            __tracebackhide__ = True
            path = next(iter(arguments[path_index:]), None) or real_os.path.expanduser("~/.history")
            self._check_path(operation, real_os.fsdecode(path), sys._getframe(1))
            return function(*arguments)

        return wrapper

    def _check_path(self, operation: str, path: str, frame: FrameType) -> None:
        __tracebackhide__ = True
        is_relative = not real_os.path.isabs(path)
        file_operation = FileOperation(operation, resolve_path(path), is_relative=is_relative)
        check_file_operation(self.state, file_operation, frame)

    def record_use(self, keys: list[str], frame: FrameType) -> None:
        """Taint the run, since the code in `frame` reads the differing variables `keys`.

        A connection that is already open cannot be refused any more, so then the read is.
        """
        __tracebackhide__ = True
        state = self.state
        for key in keys:
            state.taint_keys.add(key)
            state.add_record(log.TAINT, key)
            state.add_record(log.READ, (key, state.get_nodeid()))
        if connection := self._find_open_connection():
            state.refuse_operation(*connection, frame, keys)

    def _find_open_connection(self) -> tuple[str, str] | None:
        """Return (operation, target) for an open external socket or database, if there is one."""
        self._external_sockets = [
            (reference, target)
            for reference, target in self._external_sockets
            if (socket := reference()) is not None and socket.fileno() != -1
        ]
        if self._external_sockets:
            return operations.CONNECT, self._external_sockets[0][1]
        if self._external_databases:
            # A connection cannot be weakly referenced, and a strong reference would keep it open.
            connection_class = sys.modules["_sqlite3"].Connection
            self._external_databases = {
                id(each): self._external_databases[id(each)]
                for each in gc.get_objects()
                if id(each) in self._external_databases
                and issubclass(type(each), connection_class)
                and _is_database_open(each)
            }
        return next(((operations.UPDATE, path) for path in self._external_databases.values()), None)

    def _record_execution(self, path: str, qualified_name: str) -> None:
        record = path, qualified_name, self.state.get_nodeid(), self.find_replaced_keys()
        self.state.add_record(log.EXECUTED, record)

    def _handle_read(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        # The import system lists each directory on `sys.path`, which no test depends on.
        if self.state.nodeid and not callers.get_module_prefix(frame).startswith("importlib."):
            is_listing = event in LISTING_EVENTS
            self._shared_files.record_read(self.state.nodeid, arguments[0], is_listing=is_listing)

    def _handle_file_event(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        __tracebackhide__ = True
        if event == "open" and not arguments[2] & operations.WRITE_FLAGS:
            self._handle_read(event, arguments, frame)
            return
        if frame.f_globals is vars(log):
            return
        file_operations = operations.list_file_operations(event, arguments, frame)
        for operation in file_operations:
            check_file_operation(self.state, operation, frame)
            if callers.is_called_by_tool(frame):
                if event == "os.mkdir":
                    self._shared_files.exclude_directory(operation.path)
            elif self.state.nodeid:
                self._shared_files.record_change(self.state.nodeid, operation.path)
        if event == "sqlite3.connect":
            self._opening_database = next((each.path for each in file_operations), None)

    def _handle_database_connection(
        self, _event: str, arguments: tuple[Any, ...], frame: FrameType
    ) -> None:
        [connection], path = arguments, self._opening_database
        if callers.is_called_by_tool(frame):
            return
        if path is None or self.state.is_exempt(path):
            self._external_databases.pop(id(connection), None)
        else:
            self._external_databases[id(connection)] = path
        # The connection rejects every method call until its constructor has returned.
        self._monitor.call_at_next_instruction(frame, lambda: self._watch_attach(connection))

    def _watch_attach(self, connection: Any) -> None:
        if _is_database_open(connection):
            sys.modules["_sqlite3"].Connection.set_authorizer(connection, self._authorize_sql)

    def _authorize_sql(self, action: int, database: str | None, *_: object) -> int:
        """Check the file of an ATTACH statement, which SQLite opens without an audit event."""
        if action != _SQLITE_ATTACH:
            return _SQLITE_OK
        state, frame = self.state, sys._getframe(1)
        try:
            if database is None:  # The name is a parameter or an expression.
                if state.tracker.read_keys:
                    state.refuse_operation(operations.UPDATE, "an attached database", frame)
            elif path := operations.parse_database_path(database):
                self._check_path(operations.UPDATE, path, frame)
        except PermissionError:
            return _SQLITE_DENY
        return _SQLITE_OK

    def _handle_send(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        __tracebackhide__ = True
        socket, address = arguments
        target = self._network.check_address(socket, address, frame)
        if target and event == "socket.connect" and hasattr(socket, "__weakref__"):
            self._external_sockets.append((ref(socket), target))

    def _handle_spawn(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        __tracebackhide__ = True
        self._children.check_spawn(event, arguments, frame)
        tracker, state = self.tracker, self.state
        context = dict(tracker.differences), set(tracker.read_keys), state.has_failed_in_reference
        state.log.append_record(log.CONTEXT + state.worker, context)


def _is_database_open(connection: Any) -> bool:
    try:
        return bool(connection.total_changes >= 0)
    except sys.modules["_sqlite3"].ProgrammingError:
        return False
