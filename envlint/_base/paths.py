"""Compare paths, and format them for stored data and printed commands."""

import os


def to_portable_path(path: str | os.PathLike[str], start: str | os.PathLike[str]) -> str:
    """Return `path` with forward slashes, relative to `start` unless it is on another drive."""
    try:
        native_path = os.path.relpath(path, start)
    except ValueError:
        native_path = os.path.abspath(path)
    return native_path.replace(os.sep, "/")


def is_at_or_below(path: str, ancestor: str) -> bool:
    """Return whether `path` equals `ancestor` or is inside it. Both must be normalized."""
    return path == ancestor or path.startswith(os.path.join(ancestor, ""))
