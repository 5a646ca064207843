"""Find a project's root directory from marker files such as `pyproject.toml` and `.git`."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from envlint._settings.exclusions import TEST_DIRECTORIES

PYTEST_FILES = (
    "pytest.toml",
    ".pytest.toml",
    "pytest.ini",
    ".pytest.ini",
    "pyproject.toml",
    "tox.ini",
    "setup.cfg",
)
"""pytest's configuration files, in its order of precedence."""
RUFF_FILES = (".ruff.toml", "ruff.toml", "pyproject.toml")
BASELINE_FILE = "envlint-baseline.json"
ROOT_MARKERS = frozenset({*PYTEST_FILES, *RUFF_FILES, BASELINE_FILE, "setup.py", ".git"})


class MarkedDirectory(NamedTuple):
    """A directory and the names in `ROOT_MARKERS` that it contains."""

    directory: str
    markers: frozenset[str]

    def get_marker_paths(self, names: Iterable[str]) -> list[str]:
        """Return the paths of those `names` that the directory contains, in the given order."""
        return [os.path.join(self.directory, name) for name in names if name in self.markers]


class RootMarkerIndex:
    def __init__(self) -> None:
        self._result_cache: dict[str, tuple[MarkedDirectory, ...]] = {}

    def find_marked_directories(
        self, directory: str, names: Iterable[str] | None = None
    ) -> tuple[MarkedDirectory, ...]:
        """Return the directories at or above `directory` that contain a root marker, nearest first.

        `names` optionally lists the entries of `directory`, which saves `stat` calls.
        """
        if directory not in self._result_cache:
            parent = os.path.dirname(directory)
            ancestors = self.find_marked_directories(parent) if parent != directory else ()
            markers = frozenset(
                name
                for name in (ROOT_MARKERS if names is None else ROOT_MARKERS.intersection(names))
                if (os.path.exists if name == ".git" else os.path.isfile)(
                    f"{directory}{os.sep}{name}"
                )
            )
            self._result_cache[directory] = (
                (MarkedDirectory(directory, markers), *ancestors) if markers else ancestors
            )
        return self._result_cache[directory]


def find_marked_root(
    marked_directories: tuple[MarkedDirectory, ...], pytest_directory: str | None
) -> str | None:
    """Return the project root according to `marked_directories`, or None if none qualifies.

    The nearest `pyproject.toml` in the repository takes precedence over `setup.py`, `setup.cfg`,
    `.git` and `pytest_directory`, which contains pytest's configuration file.
    """
    candidates = []
    for directory, markers in marked_directories:
        if "pyproject.toml" in markers:
            return directory
        if directory == pytest_directory or markers & {"setup.py", "setup.cfg", ".git"}:
            candidates.append(MarkedDirectory(directory, markers))
        if ".git" in markers:
            break
    for directory, markers in candidates:
        # A marker such as `tests/pytest.ini` or `package/setup.py` is not at the project root.
        if ".git" in markers or not _is_inside_project(directory):
            return directory
    if not candidates:
        return None
    directory = candidates[-1].directory
    return infer_root(directory) if _has_file(directory, "__init__.py") else directory


def infer_root(directory: str) -> str:
    """Return the project root for a `directory` that has no root marker above it.

    That is the outermost directory that contains a test directory, a package or a `conftest.py` on
    the path to `directory`.
    """
    home = os.path.expanduser("~")
    root = directory
    while directory != home and (parent := os.path.dirname(directory)) != directory:
        if _is_inside_project(directory):
            # Never use the file system root, which is too large to search.
            root = parent if os.path.dirname(parent) != parent else directory
        elif _has_file(directory, "conftest.py"):
            root = directory
        directory = parent
    return root


def has_shared_conftest(project_directory: str, pytest_directory: str) -> bool:
    """Return whether a `conftest.py` lies above `project_directory`, up to `pytest_directory`."""
    while len(project_directory) > len(pytest_directory):
        project_directory = os.path.dirname(project_directory)
        if _has_file(project_directory, "conftest.py"):
            return True
    return False


def _is_inside_project(directory: str) -> bool:
    """Return whether `directory` is a test directory or a package, and so not a project root."""
    return os.path.basename(directory) in TEST_DIRECTORIES or _has_file(directory, "__init__.py")


def _has_file(directory: str, name: str) -> bool:
    return os.path.isfile(os.path.join(directory, name))
