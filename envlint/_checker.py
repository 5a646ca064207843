"""Check and fix one file: from source text to findings and fixed text.

It prints nothing and writes no file, and imports LibCST only for a file that may contain a write to
the environment or the working directory.
"""

import os
from collections.abc import Collection, Iterable

from envlint._project.alias_index import AliasIndex
from envlint._project.check_results import CheckResult, FileFixResult
from envlint._project.files import Dependencies, DependencyKey, DependencyKind, ProjectFiles
from envlint._project.prefilter import Prefilter, PrefilterResult, may_define_tests
from envlint._project.test_paths import ProjectLayout
from envlint._settings.model import Settings
lazy from envlint._analysis.classification import StaticLeak
lazy from envlint._file_check import FileCheck, FindingFilter
lazy from envlint._project.project import Project
lazy from envlint._project.suite import SuiteIndex

_ALIAS_KINDS = (DependencyKind.EXPORTS, DependencyKind.TEST_ALIASES, DependencyKind.HELPER_ALIASES)


class Checker:
    """Checks and fixes single files under one `Settings`.

    A checker caches everything that it reads from the disk, so create a new one when files may have
    changed. With `shortcuts=False` it skips the prefilter and the other optimizations, which must
    not change any finding.
    """

    def __init__(
        self, settings: Settings, *, shortcuts: bool = True, others: Iterable[Checker] = ()
    ) -> None:
        """Share the file cache of one of `others`, if it classifies the same files as test code."""
        self.settings, self.shortcuts = settings, shortcuts
        self.layout = ProjectLayout(settings)
        other = next((other for other in others if other.layout.key == self.layout.key), None)
        self.files: ProjectFiles = (
            other.files if other else ProjectFiles(settings.root, self.layout.may_use_test_code)
        )
        self._aliases: AliasIndex = other._aliases if other else AliasIndex(self.layout, self.files)
        self._prefilter = Prefilter(self.layout, self._aliases, shortcuts=shortcuts)

    def is_test_code(self, path: str) -> bool:
        """Return whether the file at `path` is test code, reading other files if necessary."""
        return self.layout.is_always_test_code(path) or self._is_loaded_by_test_runner(path)

    def _is_loaded_by_test_runner(self, path: str) -> bool:
        data = self.files.read(path) or b""
        if not self.layout.may_be_test_code(path) and not may_define_tests(path, data):
            return False
        return SuiteIndex(Project(self.layout, self.files)).is_test_code(path)

    def find_ignored_tests(self, paths: list[str]) -> list[str]:
        """Return the files and directories by which pytest ignores test modules among `paths`."""
        options = self.settings.pytest
        conftests = (path for path in paths if path.endswith(os.sep + "conftest.py"))
        if not (options.ignore or options.ignore_glob or options.norecursedirs) and not any(
            b"collect_ignore" in (self.files.read_untracked(path) or b"") for path in conftests
        ):
            return []
        suite = SuiteIndex(Project(self.layout, self.files))
        ignored = map(suite.find_ignored_path, filter(self.layout.is_test_module, paths))
        return list(dict.fromkeys(filter(None, ignored)))

    def prefilter(self, path: str, source: str | bytes) -> PrefilterResult:
        """Decide without LibCST whether `source`, the content of `path`, can have findings."""
        data = source if isinstance(source, bytes) else source.encode("utf-8", "replace")
        return self._prefilter.filter_file(path, data)

    def is_quick_to_check(self, path: str) -> bool:
        """Return whether the check of `path`, which has passed `prefilter`, is probably trivial."""
        return self._prefilter.is_quick_to_check(path)

    def overlay_source(self, path: str, source: str) -> None:
        """Use `source` in place of the content of the file at `path` from now on."""
        self.files.set_overlay(path, source)
        self._aliases.invalidate(path)

    def check(
        self,
        path: str,
        source: str | bytes,
        *,
        fixes: bool = False,
        hidden: FindingFilter | None = None,
    ) -> CheckResult:
        """Check `source` as the content of `path`. Any error becomes an ENV901 finding.

        With `fixes`, each finding gets a fix or a `no_fix` reason. The findings that `hidden`
        selects get no fix, and the fixes of other findings leave their writes in place.
        """
        if file_check := self._start_file_check(path, source):
            return file_check.check(source, fixes=fixes, hidden=hidden)
        return CheckResult([], frozenset(self.files.dependency_keys))

    def fix(
        self,
        path: str,
        source: str | bytes,
        *,
        unsafe: bool = False,
        hidden: FindingFilter | None = None,
    ) -> FileFixResult:
        """Apply fixes to `source` in memory until none is left.

        `unsafe` also applies unsafe fixes. The findings that `hidden` selects are not fixed.
        """
        if file_check := self._start_file_check(path, source):
            return file_check.fix(source, unsafe=unsafe, hidden=hidden)
        return FileFixResult(CheckResult([], frozenset(self.files.dependency_keys)))

    def fix_across_files(
        self,
        path: str,
        source: str,
        editable_paths: Collection[str],
        *,
        unsafe: bool = False,
        hidden: FindingFilter | None = None,
    ) -> dict[str, str]:
        """Run one round of the fixes for `path` that edit only `editable_paths`.

        Return the new text of each edited file, by path.
        """
        if file_check := self._start_file_check(path, source):
            return file_check.fix_across_files(source, editable_paths, unsafe=unsafe, hidden=hidden)
        return {}

    def find_leaks(self, path: str) -> list[StaticLeak]:
        """Return every statically found leak in `path`, also those that settings or `noqa` hide."""
        data = self.files.read(path) or b""
        file_check = self._start_file_check(path, data)
        return file_check.find_leaks(data) if file_check else []

    def _start_file_check(self, path: str, source: str | bytes) -> FileCheck | None:
        """Start recording dependencies. Return None if `source` can have no findings."""
        prefiltered = self.prefilter(path, source)
        self.files.dependency_keys.clear()
        self.files.dependency_keys.update(prefiltered.dependency_keys)
        if not prefiltered.needs_analysis or not self._is_loaded_by_test_runner(path):
            return None
        return FileCheck(path, self.layout, self.files, prefiltered, shortcuts=self.shortcuts)

    def get_dependencies(self, path: str, keys: Iterable[DependencyKey]) -> Dependencies:
        """Return the current values of the `keys` of a result for `path`, except its own bytes."""
        own_key = DependencyKind.CONTENT, path
        return {key: self.get_dependency_value(key) for key in sorted(keys) if key != own_key}

    def get_dependency_value(self, key: DependencyKey) -> str:
        """Return the current value of `key`, to compare with a cached value."""
        if key[0] in _ALIAS_KINDS:
            return self._aliases.get_dependency_value(key)
        if key[0] is DependencyKind.IS_TEST_CODE:
            return "yes" if self.is_test_code(key[1]) else ""
        return self.files.get_dependency_value(key)
