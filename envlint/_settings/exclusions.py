"""Decide which files and directories are excluded from checking and fixing."""

import os
from collections import deque
from collections.abc import Callable, Collection, Iterator
from enum import Enum
from fnmatch import fnmatchcase
from functools import cached_property
lazy from glob import glob

from envlint._base.paths import is_at_or_below
from envlint._settings.gitignore import extend_ignore_files, is_ignored, load_ancestor_ignore_files
from envlint._settings.model import Settings
from envlint._settings.patterns import compile_patterns

TEST_DIRECTORIES = ("test", "tests")
INSTALLED_DIRECTORIES = frozenset(
    {"__pypackages__", "dist-packages", "node_modules", "site-packages"}
)
_BUILD_DIRECTORIES = ("__pycache__", "_build", "buck-out")
_EXCLUDED_UNLESS_PACKAGE = ("dist", "venv")
_VENDORED_DIRECTORIES = ("_vendor", "vendor", "third_party")
_ENVIRONMENT_DIRECTORIES = ("bin", "lib", "Lib", "Scripts")


class ExclusionReason(Enum):
    """Why a path is skipped. Each value completes the phrase "test code that ..."."""

    BY_DEFAULT = "is in a hidden, built or installed directory"
    BY_GITIGNORE = "git ignores"
    VENDORED = "is vendored"
    BY_SETTING = "matches extend-exclude"
    BY_RUFF = "the project excludes from ruff"
    BY_PYTEST = "pytest is configured to ignore"
    NESTED_CHECKOUT = "is in a submodule, a worktree or another repository"
    SYMLINK = "is behind a symbolic link"


def is_virtual_environment(directory: str, names: Collection[str]) -> bool:
    """Return whether `directory`, with the entries `names`, is a virtual or conda environment.

    `conda-meta/history` is sufficient, as it is for pytest. `pyvenv.cfg` alone may be test data.
    """
    if "conda-meta" in names and os.path.isfile(os.path.join(directory, "conda-meta", "history")):
        return True
    return (
        "pyvenv.cfg" in names
        and any(name in names for name in _ENVIRONMENT_DIRECTORIES)
        and not any(name.endswith(".py") for name in names)
        and os.path.basename(directory) not in TEST_DIRECTORIES
    )


def is_excluded_by_default(directory: str, name: str) -> bool:
    """Return whether `directory`, whose basename is `name`, is hidden, built or installed."""
    if name in _EXCLUDED_UNLESS_PACKAGE:
        return not os.path.exists(os.path.join(directory, "__init__.py"))
    return name[0] == "." or name in INSTALLED_DIRECTORIES or name in _BUILD_DIRECTORIES


def is_vendored(name: str) -> bool:
    return name in _VENDORED_DIRECTORIES


class RuffExclusions:
    """Decides which of the paths that a project excludes from ruff are vendored code.

    Projects also exclude their own tests from ruff, to avoid style rules there. So a pattern is
    disregarded within a test directory that it covers as a whole, and everywhere if it matches all
    tests of the project. With `exclude = ["docs", "tests", "tests/data"]`:

        tests/test_a.py         checked
        tests/data/test_b.py    excluded by "tests/data"
        docs/tests/test_c.py    excluded by "docs" and "tests"
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._directory, self._patterns = settings.ruff_excludes

    def is_excluded(self, path: str) -> bool:
        """Return whether a scan must skip `path`, judging by it and its parent directories."""
        if not self._settings.ruff_excludes.matches_path_or_parent(path):
            return False
        patterns = self._find_matching_patterns(path, self._patterns)
        root = self._settings.root
        if root != self._directory and self._find_matching_patterns(root, patterns):
            return True  # an outer project excludes this whole project
        for test_path in self._test_paths:
            if is_at_or_below(test_path, path):
                return False
            if is_at_or_below(path, test_path):
                patterns -= self._find_covering_patterns(test_path)
        return bool(patterns and patterns - self._patterns_matching_all_tests)

    def _find_matching_patterns(self, path: str, patterns: Collection[str]) -> set[str]:
        return {
            pattern
            for pattern in patterns
            if compile_patterns(self._directory, (pattern,)).matches_path_or_parent(path)
        }

    def _find_covering_patterns(self, test_path: str) -> set[str]:
        """Return the patterns that match any test module in `test_path`, as `tests/*` does."""
        names = [name.replace("*", "any") for name in self._settings.pytest.python_files]
        samples = [os.path.join(test_path, name) for name in names]
        return set().union(
            *(self._find_matching_patterns(path, self._patterns) for path in samples)
        )

    @cached_property
    def _test_paths(self) -> list[str]:
        """The existing `testpaths` entries, and the root's `test` and `tests`."""
        settings = self._settings
        paths = [os.path.join(settings.root, name) for name in TEST_DIRECTORIES]
        for entry in settings.pytest.testpaths:
            paths += [entry] if os.path.exists(entry) else glob(entry, recursive=True)
        return list(filter(os.path.exists, paths))

    @cached_property
    def _patterns_matching_all_tests(self) -> set[str]:
        """The patterns that match every test module; none if one is in `_test_paths`."""
        patterns, has_tests = set(self._patterns), False
        for path in _iter_test_modules(self._settings):
            patterns, has_tests = self._find_matching_patterns(path, patterns), True
            if not patterns or any(is_at_or_below(path, top) for top in self._test_paths):
                return set()
        return patterns if has_tests else set()


def _iter_test_modules(settings: Settings) -> Iterator[str]:
    """Yield the files that match `python_files`, breadth first, without applying ruff's patterns.

    Nested projects and the directories that a scan skips for another reason are omitted.
    """
    root = settings.root
    name_patterns = [pattern.rpartition("/")[2] for pattern in settings.pytest.python_files]
    pending = deque([(root, load_ancestor_ignore_files(root, root))])
    while pending:
        directory, inherited = pending.popleft()
        _, subdirectories, files = next(os.walk(directory), (directory, [], []))
        names = {*subdirectories, *files}
        if directory != root and not names.isdisjoint(("pyproject.toml", ".git")):
            continue
        ignore_files = extend_ignore_files(
            directory, inherited, is_repository=".git" in names, has_gitignore=".gitignore" in names
        )
        for name in names:
            path, is_directory = os.path.join(directory, name), name in subdirectories
            if is_ignored(ignore_files, path, name, is_directory) or settings.is_entry_excluded(
                path
            ):
                continue
            if not is_directory:
                if any(fnmatchcase(name, pattern) for pattern in (*name_patterns, "tests.py")):
                    yield path
            elif not (os.path.islink(path) or is_skipped_directory(path, name)):
                pending.append((path, ignore_files))


def is_skipped_directory(directory: str, name: str) -> bool:
    """Return whether a scan skips `directory`, whose basename is `name`, whatever the settings."""
    if is_excluded_by_default(directory, name) or is_vendored(name):
        return True
    try:
        return is_virtual_environment(directory, os.listdir(directory))
    except OSError:
        return False


def is_excluded(
    path: str,
    settings: Settings,
    start: str | None,
    ruff_exclusions: RuffExclusions | None = None,
    is_skipped: Callable[[str, str], bool] = is_skipped_directory,
) -> bool:
    """Return whether a scan from the project root or from `start` would exclude `path`.

    `.gitignore` files and nested checkouts are not considered. A caller with many paths can pass
    a cached `is_skipped`, and one `ruff_exclusions` for `settings`, which caches its own searches.
    """
    if not INSTALLED_DIRECTORIES.isdisjoint(path.split(os.sep)):
        return True  # an installed package may have its own root marker
    roots = (settings.root, settings.config_directory, start)
    root_prefixes = tuple(os.path.join(root, "") for root in roots if root)
    directory = path if os.path.isdir(path) else os.path.dirname(path)
    while directory.startswith(root_prefixes) and directory not in root_prefixes:
        parent, name = os.path.split(directory)
        if is_skipped(directory, name):
            return True
        directory = parent
    if settings.matches_patterns(path, settings.extend_exclude):
        return True
    return (ruff_exclusions or RuffExclusions(settings)).is_excluded(path)
