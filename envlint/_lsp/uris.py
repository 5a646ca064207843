"""Convert the editor's `file:` URIs to paths."""

import ntpath
import os
import posixpath
from urllib.parse import unquote, urlsplit


def convert_uri_to_path(uri: str, *, on_windows: bool = os.name == "nt") -> str | None:
    """Return the normalized path of `uri`, or None if it is not a file on this machine."""
    scheme, host, quoted, _, _ = urlsplit(uri)
    path = unquote(quoted, errors="surrogateescape")
    is_local = host.lower() in ("", "localhost")
    if scheme != "file" or not path.startswith("/") or "\0" in path:
        return None
    if not on_windows:
        return posixpath.normpath(path) if is_local else None
    path = path if is_local else f"/{unquote(host)}{path}"
    if path[2:3] == ":":  # Editors send drive letters in either case.
        return ntpath.normpath(path[1].upper() + path[2:])
    return ntpath.normpath(path if is_local else f"/{path}")
