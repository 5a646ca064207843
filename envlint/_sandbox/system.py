"""The operating system functions that the sandbox uses, out of reach of a test's mocks."""

import os
import sys

TYPE_CHECKING = False
IS_WINDOWS = os.name == "nt"


def _copy_module(module: object, **overrides: object) -> object:
    """Return a namespace like `module`, whose functions look up their globals in the copy."""
    function_type = type(_copy_module)
    namespace = type(sys.implementation)(**{**vars(module), **overrides})
    for name, value in vars(module).items():
        if type(value) is function_type and value.__globals__ is vars(module):
            copy = function_type(
                value.__code__, vars(namespace), name, value.__defaults__, value.__closure__
            )
            copy.__kwdefaults__ = value.__kwdefaults__
            setattr(namespace, name, copy)
    return namespace


if TYPE_CHECKING:
    import os as real_os
else:
    # Tests patch `os.getcwd` and `os.path.exists`, and pyfakefs replaces `os` in every module. The
    # sandbox would then check the wrong paths, and a mock would count the sandbox's calls.
    real_os = _copy_module(os)
    real_os.path = _copy_module(os.path, os=real_os)
    for _name, _function in vars(_copy_module(sys.modules["genericpath"], os=real_os)).items():
        if getattr(vars(os.path).get(_name), "__module__", None) == "genericpath":
            setattr(real_os.path, _name, _function)

__all__ = ["IS_WINDOWS", "real_os"]


def resolve_path(path: str, *, follow_last: bool = True) -> str:
    """Return the absolute, case-normalized `path` with its symbolic links resolved.

    Without `follow_last`, a link in the last component is kept, as `unlink` and `rename` keep it.
    """
    parent, name = real_os.path.split(path)
    if follow_last or name in ("", ".", ".."):
        return real_os.path.normcase(real_os.path.realpath(path))
    return real_os.path.normcase(real_os.path.join(real_os.path.realpath(parent or "."), name))


def list_ancestors(path: str) -> list[str]:
    """Return the absolute `path` and its parent directories, nearest first."""
    ancestors = [path]
    while (parent := real_os.path.dirname(ancestors[-1])) != ancestors[-1]:
        ancestors.append(parent)
    return ancestors


def read_bytes(path: str, offset: int = 0, limit: int | None = None) -> bytes:
    """Return the file `path` from `offset` on, or empty bytes if it is unreadable.

    A positive `limit` is the most bytes to read.
    """
    chunks: list[bytes] = []
    try:
        descriptor = real_os.open(path, real_os.O_RDONLY | getattr(real_os, "O_BINARY", 0))
        try:
            real_os.lseek(descriptor, offset, real_os.SEEK_SET)
            while chunk := real_os.read(descriptor, limit or 1 << 20):
                chunks.append(chunk)
                if limit:
                    break
        finally:
            real_os.close(descriptor)
    except OSError:
        pass
    return b"".join(chunks)


def find_descriptor_path(descriptor: int) -> str | None:
    """Return the path of the open file `descriptor`, if the platform can tell."""
    try:
        if sys.platform == "darwin":
            import fcntl

            buffer = fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024))
            return real_os.fsdecode(buffer.rstrip(b"\0"))
        path = real_os.readlink(f"/proc/self/fd/{descriptor}")
    except OSError:
        return None
    return path if real_os.path.isabs(path) else None


def list_open_directories() -> list[str]:
    """Return the directories for which this process has an open file descriptor."""
    try:
        paths = [find_descriptor_path(int(name)) for name in real_os.listdir("/dev/fd")]
    except OSError:
        return []
    return [path for path in paths if path and real_os.path.isdir(path)]


def list_listening_ports() -> set[int]:
    """Return the TCP ports on which this machine listens. Only Linux reports any."""
    rows = [
        line.split()
        for name in ("tcp", "tcp6")
        for line in read_bytes(f"/proc/net/{name}").splitlines()[1:]
    ]
    return {int(row[1].rpartition(b":")[2], 16) for row in rows if row[3] == b"0A"}
