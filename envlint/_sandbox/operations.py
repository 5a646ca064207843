"""Translate audit events to operations on resolved paths."""

lazy from collections.abc import Iterator
lazy from types import FrameType
lazy from typing import Any
lazy from urllib.parse import parse_qs, unquote, urlsplit

from envlint._sandbox.system import (
    IS_WINDOWS,
    find_descriptor_path,
    list_open_directories,
    real_os,
    resolve_path,
)

# Each operation is a separate right, and is also the verb in the message of a refusal.
CREATE = "create"
CREATE_IN = "create a file in"
OVERWRITE = "overwrite"
APPEND = "append to"
UPDATE = "update"
SET_METADATA = "change the metadata of"
LINK = "make a hard link to"
MOVE = "move"
DELETE = "delete"
DELETE_TREE = "delete the directory"
CONNECT = "connect to"
START = "start"

# By event, for each path argument: its index, the index of its `dir_fd`, and the operation that
# applies if the path exists.
_PATH_ARGUMENTS: dict[str, list[tuple[int, int | None, str]]] = {
    "os.truncate": [(0, None, OVERWRITE)],
    "os.mkdir": [(0, 2, CREATE)],
    "os.symlink": [(1, 2, CREATE)],
    "os.link": [(0, 2, LINK), (1, 3, CREATE)],
    "os.chmod": [(0, 2, SET_METADATA)],
    "os.chown": [(0, 3, SET_METADATA)],
    "os.utime": [(0, 3, SET_METADATA)],
    "os.rename": [(0, 2, MOVE), (1, 3, OVERWRITE)],
    "os.remove": [(0, 1, DELETE)],
    "os.rmdir": [(0, 1, DELETE)],
    "shutil.rmtree": [(0, 1, DELETE_TREE)],
    "_winapi.CopyFile2": [(1, None, OVERWRITE)],
}
_EVENTS_ON_LINK_ITSELF = frozenset({"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.symlink"})
FILE_EVENTS = frozenset({"open", "sqlite3.connect", *_PATH_ARGUMENTS})
WRITE_FLAGS = real_os.O_WRONLY | real_os.O_RDWR | real_os.O_CREAT | real_os.O_TRUNC


class FileOperation:
    """An operation that is about to be performed on the resolved `path`."""

    def __init__(self, name: str, path: str, *, is_relative: bool) -> None:
        self.path = path
        self.is_relative = is_relative
        """Whether the caller gave the path relative to the working directory."""
        self.exists = real_os.path.lexists(path)
        self.name = CREATE if name in (OVERWRITE, APPEND, UPDATE) and not self.exists else name


def list_file_operations(
    event: str, arguments: tuple[Any, ...], frame: FrameType
) -> list[FileOperation]:
    """Return the changes that the audit `event` announces. `frame` is the caller's."""
    operations = []
    for name, raw_path, directories in _iter_raw_operations(event, arguments, frame):
        if isinstance(raw_path, int):
            # A descriptor that can be written was checked when it was opened.
            raw_path = find_descriptor_path(raw_path) if name == SET_METADATA else None
        try:
            path = real_os.fsdecode(raw_path)
            for directory in directories if path else ():
                resolved = resolve_path(
                    real_os.path.join(directory, path),
                    follow_last=event not in _EVENTS_ON_LINK_ITSELF,
                )
                is_relative = not directory and not real_os.path.isabs(path)
                operations.append(FileOperation(name, resolved, is_relative=is_relative))
        except OSError, TypeError, ValueError:
            continue  # The call itself will fail, as for a path with a null byte.
    if event == "open":
        # `tempfile` opens the directory itself, with O_TMPFILE or an opener, which changes nothing.
        operations = [each for each in operations if not real_os.path.isdir(each.path)]
    # `mkdir` and `link` never replace an existing path.
    return [each for each in operations if not (each.name == CREATE and each.exists)]


def _iter_raw_operations(
    event: str, arguments: tuple[Any, ...], frame: FrameType
) -> Iterator[tuple[str, Any, list[str]]]:
    """Yield (operation, path argument, directories to which the path may be relative)."""
    if event == "open":
        path, mode, flags = arguments
        if flags & WRITE_FLAGS and not (IS_WINDOWS and str(path).lower() == "nul"):
            # The event of `os.open`, which has no mode, omits `dir_fd`.
            has_dir_fd = mode is None and _has_keyword(frame, "dir_fd")
            directories = list_open_directories() if has_dir_fd else []
            yield _classify_open_flags(flags), path, directories or [""]
    elif event == "sqlite3.connect":
        yield UPDATE, parse_database_path(arguments[0]), [""]
    else:
        for path_index, dir_fd_index, name in _PATH_ARGUMENTS[event]:
            dir_fd = None if dir_fd_index is None else arguments[dir_fd_index]
            directory = "" if dir_fd is None or dir_fd < 0 else find_descriptor_path(dir_fd)
            yield name, arguments[path_index], [] if directory is None else [directory]


def _has_keyword(frame: FrameType, keyword: str) -> bool:
    """Return whether some call in the code of `frame` has the keyword argument `keyword`."""
    return any(type(names) is tuple and keyword in names for names in frame.f_code.co_consts)


def _classify_open_flags(flags: int) -> str:
    if flags & real_os.O_EXCL and flags & real_os.O_CREAT:
        return CREATE
    if flags & real_os.O_TRUNC:
        return OVERWRITE
    return APPEND if flags & real_os.O_APPEND else UPDATE


def parse_database_path(database: Any) -> str | None:
    """Return the file that SQLite may write for the name or URI `database`, if any."""
    try:
        name = real_os.fsdecode(database)
    except TypeError:
        return None
    if not name.startswith("file:"):
        return None if name == ":memory:" else name
    uri = urlsplit(name)
    if uri.path == ":memory:" or parse_qs(uri.query).get("mode") in (["memory"], ["ro"]):
        return None
    path = unquote(uri.path)
    return path[1:] if IS_WINDOWS and path[2:3] == ":" else path
