"""Locate a git checkout and its metadata, and list its index."""

import os
from typing import NamedTuple
lazy import subprocess

from envlint._base.disk import read_bytes

_SUBMODULE_MODE = "160000"


class IndexEntry(NamedTuple):
    """A path that git tracks."""

    path: str
    """The absolute path."""
    is_sparse: bool
    """Whether a sparse checkout omits the path from the working tree."""
    is_submodule: bool


def find_checkout_root(directory: str) -> str | None:
    """Return the nearest directory at or above `directory` that has a `.git` entry."""
    while not os.path.exists(os.path.join(directory, ".git")):
        if directory == (parent := os.path.dirname(directory)):
            return None
        directory = parent
    return directory


def get_git_directory(checkout_root: str) -> str:
    """Return the metadata directory, following the `.git` file of a worktree or a submodule."""
    path = os.path.join(checkout_root, ".git")
    return _follow_pointer_file(path, "gitdir:") or path


def get_exclude_file(checkout_root: str) -> str:
    """Return the path of `info/exclude`, which a linked worktree shares with the main one."""
    git_directory = get_git_directory(checkout_root)
    common_directory = _follow_pointer_file(os.path.join(git_directory, "commondir"))
    return os.path.join(common_directory or git_directory, "info", "exclude")


def list_index(checkout_root: str) -> list[IndexEntry] | None:
    """Return the entries of the index, or None if `git` is missing or fails."""
    # `core.fsmonitor` names a program, which a checked repository must not be able to start.
    command = ["git", "-c", "core.fsmonitor=false", "ls-files", "-z", "-t", "--stage"]
    # A git hook exports these, for a repository that need not be the one at `checkout_root`.
    hook_variables = ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
    environment = {name: value for name, value in os.environ.items() if name not in hook_variables}
    try:
        process = subprocess.run(
            command,
            cwd=checkout_root,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
        )
    except OSError, subprocess.CalledProcessError:
        return None
    entries = []
    for record in os.fsdecode(process.stdout).split("\0")[:-1]:
        fields, _, name = record.partition("\t")
        status, mode, *_ = fields.split()
        path = os.path.join(checkout_root, name.replace("/", os.sep))
        entries.append(IndexEntry(path, status == "S", mode == _SUBMODULE_MODE))
    return entries


def _follow_pointer_file(path: str, prefix: str = "") -> str | None:
    """Return the path that follows `prefix` in the file at `path`, or None if there is none."""
    try:
        target = os.fsdecode(read_bytes(path)).removeprefix(prefix).strip()
    except OSError:
        return None
    return os.path.join(os.path.dirname(path), target) if target and "\0" not in target else None
