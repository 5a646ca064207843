"""Find out which of the paths that a scan skipped contain test code, so that the run names them."""

import os
from collections.abc import Iterator
from functools import cache

from envlint._base.paths import is_at_or_below
from envlint._project.test_paths import ProjectLayout
from envlint._settings.exclusions import (
    INSTALLED_DIRECTORIES,
    ExclusionReason,
    is_virtual_environment,
)
from envlint._settings.git import find_checkout_root, list_index

_MAX_PROBED_DIRECTORIES = 500
"""How many subdirectories of a skipped directory are searched for test code.

This bounds the time spent on a large excluded tree, which is then assumed to contain tests.
"""
_NEVER_TEST_CODE = frozenset({".git", "__pycache__", *INSTALLED_DIRECTORIES})


class SkippedTests:
    """Collects skipped paths that contain test code in `paths_by_reason`.

    Builds and tool directories are full of copied tests that nobody expects to be checked. So
    outside the test directories, a hidden or ignored directory counts only if git tracks its tests.
    """

    def __init__(self) -> None:
        self.paths_by_reason: dict[ExclusionReason, list[str]] = {}
        self._list_index = cache(list_index)

    def add(self, path: str, reason: ExclusionReason, layout: ProjectLayout) -> None:
        """Record that `path` was skipped for `reason`, if it is or contains test code."""
        is_usually_generated = reason in (ExclusionReason.BY_DEFAULT, ExclusionReason.BY_GITIGNORE)
        if not os.path.isdir(path):
            has_test_code = layout.is_always_test_code(path)
        elif is_usually_generated and not layout.is_in_test_directory(path):
            # The walk is cheaper than starting git, and usually finds nothing.
            has_test_code = _may_contain_tests(
                _walk_without_environments(path), layout
            ) and self._has_tracked_tests(path, layout)
        else:
            has_test_code = _may_contain_tests(os.walk(path), layout)
        if has_test_code:
            self.paths_by_reason.setdefault(reason, []).append(path)

    def _has_tracked_tests(self, directory: str, layout: ProjectLayout) -> bool:
        checkout_root = find_checkout_root(os.path.dirname(directory))
        index = self._list_index(checkout_root) if checkout_root else None
        return any(
            is_at_or_below(entry.path, directory) and layout.is_always_test_code(entry.path)
            for entry in index or ()
        )


def _may_contain_tests(
    walker: Iterator[tuple[str, list[str], list[str]]], layout: ProjectLayout
) -> bool:
    for count, (directory, _, names) in enumerate(walker):
        paths = (os.path.join(directory, name) for name in names if name.endswith(".py"))
        if count == _MAX_PROBED_DIRECTORIES or any(map(layout.is_always_test_code, paths)):
            return True
    return False


def _walk_without_environments(top: str) -> Iterator[tuple[str, list[str], list[str]]]:
    """Like `os.walk`, but skip virtual environments, installed packages and caches."""
    if os.path.basename(top) in _NEVER_TEST_CODE:
        return
    for directory, subdirectories, names in os.walk(top):
        if "CACHEDIR.TAG" in names or is_virtual_environment(directory, [*subdirectories, *names]):
            subdirectories.clear()
        else:
            subdirectories[:] = set(subdirectories) - _NEVER_TEST_CODE
            yield directory, subdirectories, names
