"""Record the addresses that the reference run used, and refuse any others in later runs."""

import sys
lazy from types import FrameType
lazy from typing import Any

from envlint._sandbox import log, operations
from envlint._sandbox.run_state import RunState
from envlint._sandbox.system import list_listening_ports, real_os, resolve_path

SEND_EVENTS = frozenset({"socket.connect", "socket.sendto", "socket.sendmsg"})
_LOCAL_HOSTS = frozenset({"", "localhost", "0.0.0.0", "::", "::1"})
_MIN_EPHEMERAL_PORT = 32768
_SOCK_STREAM = 1
_HAS_PORT_TABLE = real_os.access("/proc/net/tcp", real_os.R_OK)


class NetworkRules:
    def __init__(self, state: RunState) -> None:
        self._state = state
        self._hosts_by_port: dict[str, str] = {}
        self._is_bind_wrapped = False

    def record_lookup(self, host: object, port: object) -> None:
        """Remember that `host` was resolved for `port`, as its IP address may vary between runs."""
        if isinstance(host, str | bytes):
            self._hosts_by_port[str(port)] = real_os.fsdecode(host)

    def wrap_bind(self) -> None:
        """Make `socket.bind` log its address. Its audit event precedes the choice of a port."""
        socket_class = getattr(sys.modules.get("socket"), "socket", None)
        if self._is_bind_wrapped or not isinstance(socket_class, type):
            return
        self._is_bind_wrapped = True
        original_bind, state = socket_class.bind, self._state  # type: ignore[attr-defined]

        def bind(socket: Any, address: Any, /) -> None:
            __tracebackhide__ = True
            original_bind(socket, address)
            bound = socket.getsockname()
            if isinstance(bound, str | bytes):
                state.add_record(log.BOUND, _resolve_socket_path(bound))
            elif _is_internet_address(bound):
                host = "localhost" if _is_local_host(bound[0]) else bound[0]
                state.add_record(log.BOUND, (int(socket.type), host, bound[1]))

        socket_class.bind = bind  # type: ignore[attr-defined]

    def check_address(self, socket: Any, address: Any, frame: FrameType) -> str | None:
        """Record or check that `socket` is about to reach `address`.

        Return the address as text if it is external, that is, not served by this run.
        """
        __tracebackhide__ = True
        state = self._state
        state.synchronize()
        targets = self._list_external_targets(socket, address)
        if not targets:
            return None
        if state.is_reference:
            for target in targets:
                state.add_right(operations.CONNECT, target)
        elif not any((operations.CONNECT, target) in state.rights for target in targets):
            state.refuse_operation(operations.CONNECT, targets[0], frame)
        elif state.taint_keys and not _is_closed_port(socket, address):
            # The server is the same, but the database, bucket or account may not be.
            state.refuse_operation(operations.CONNECT, targets[0], frame, state.taint_keys)
        return targets[0]

    def _list_external_targets(self, socket: Any, address: Any) -> list[str]:
        """Return the names of `address`, most readable first, or none if this run serves it."""
        state = self._state
        if isinstance(address, str | bytes):
            path = _resolve_socket_path(address)
            return [] if path in state.bound_addresses or state.is_exempt(path) else [path]
        if not _is_internet_address(address):
            return []
        host, port = real_os.fsdecode(address[0]), address[1]
        if (int(socket.type), host, port) in state.bound_addresses:
            return []
        name = self._hosts_by_port.get(str(port), host)
        if not (_is_local_host(host) or _is_own_host_name(name)):
            return [f"{name}:{port}", f"{host}:{port}"]
        if (int(socket.type), "localhost", port) in state.bound_addresses:
            return []
        # A server that is not written in Python may have chosen a port since the first run began.
        is_new_port = port >= _MIN_EPHEMERAL_PORT and port not in state.initial_ports
        return [] if is_new_port and port in list_listening_ports() else [f"{host}:{port}"]


def _is_internet_address(address: object) -> bool:
    match address:
        case (str() | bytes(), int(), *_):
            return True
    return False


def _is_closed_port(socket: Any, address: Any) -> bool:
    """Return whether `address` is known to be a local TCP port on which nothing listens."""
    return (
        _HAS_PORT_TABLE
        and socket.type == _SOCK_STREAM
        and _is_internet_address(address)
        and _is_local_host(real_os.fsdecode(address[0]))
        and address[1] not in list_listening_ports()
    )


def _is_local_host(host: str) -> bool:
    return host in _LOCAL_HOSTS or host.removeprefix("::ffff:").startswith("127.")


def _is_own_host_name(name: str) -> bool:
    socket_module = sys.modules.get("_socket")
    return socket_module is not None and name == socket_module.gethostname()


def _resolve_socket_path(address: str | bytes) -> str:
    """Return the resolved path of a Unix socket, or `@name` for an abstract one."""
    path = real_os.fsdecode(address)
    return path.replace("\0", "@") if "\0" in path or not path else resolve_path(path)
