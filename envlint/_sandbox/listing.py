"""List what exists before the first run, for `PathExemptions`."""

import contextlib
import os
import tempfile
from collections import deque

from envlint._sandbox.system import IS_WINDOWS, resolve_path

# Every process of a run loads the listing. Nothing in a directory beyond this limit is exempt.
_MAX_PROJECT_ENTRIES = 50_000
_UNLISTED_DIRECTORIES = frozenset({".git", "node_modules", "site-packages", "__pycache__"})


def find_temporary_directory() -> str:
    """Return the temporary directory without caching it, since a conftest may yet set TMPDIR."""
    cached_directory = tempfile.tempdir
    try:
        return os.path.realpath(tempfile.gettempdir())
    except OSError:  # No candidate directory is writable.
        return os.devnull
    finally:
        tempfile.tempdir = cached_directory


def list_temporary_roots(project_root: str) -> dict[str, set[str]]:
    """Map each temporary directory to the case-folded names in it.

    `tempfile` falls back to the working directory, but neither the project nor HOME is temporary.
    """
    candidates = [find_temporary_directory(), *(() if IS_WINDOWS else ("/tmp", "/var/tmp"))]
    excluded = {resolve_path(project_root), resolve_path(os.path.expanduser("~"))}
    listings = {}
    for root in set(map(resolve_path, candidates)) - excluded:
        with contextlib.suppress(OSError):
            listings[root] = {name.casefold() for name in os.listdir(root)}
    return listings


def list_project(project_root: str) -> dict[str, set[str]]:
    """Map the directories under `project_root`, breadth first, to the case-folded names in them."""
    listings = {}
    pending, entry_count = deque([resolve_path(project_root)]), 0
    while pending and entry_count < _MAX_PROJECT_ENTRIES:
        directory = pending.popleft()
        with contextlib.suppress(OSError):
            entries = list(os.scandir(directory))
            listings[directory] = {entry.name.casefold() for entry in entries}
            entry_count += len(entries)
            pending += (
                os.path.normcase(entry.path)
                for entry in entries
                if entry.is_dir(follow_symlinks=False) and entry.name not in _UNLISTED_DIRECTORIES
            )
    return listings
