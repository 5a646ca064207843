"""Expand the paths on the command line into the files to check."""

import os
import stat
import sys
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple
lazy from glob import glob

from envlint._base.errors import UsageError
from envlint._base.paths import is_at_or_below
from envlint._settings.exclusions import (
    ExclusionReason,
    RuffExclusions,
    is_excluded,
    is_excluded_by_default,
    is_skipped_directory,
    is_vendored,
    is_virtual_environment,
)
from envlint._settings.git import find_checkout_root
from envlint._settings.gitignore import (
    IgnoreFile,
    extend_ignore_files,
    is_ignored,
    load_ancestor_ignore_files,
)
from envlint._settings.load import SettingsError, SettingsLoader
from envlint._settings.model import Settings
from envlint._workspace.skipped_tests import SkippedTests
from envlint._workspace.workspace import CheckTarget, Workspace


class _PendingDirectory(NamedTuple):
    """A directory to scan, with the state inherited from its parent."""

    directory: str
    settings: Settings
    """The settings of the parent directory."""
    ignore_files: tuple[IgnoreFile, ...]
    settings_error: SettingsError | None
    """The error from loading an ancestor's settings, raised only if test code is found."""
    applies_ruff_excludes: bool
    """False below a directory that is named on the command line although ruff excludes it."""
    matches_ruff_pattern: bool
    """Whether one of ruff's patterns matches the directory or a parent, which is still scanned."""
    is_in_checkout: bool
    """Whether the directory or a parent has a `.git` entry."""


class FileDiscovery:
    """Collects the files to check in `targets`, and records what was skipped and why."""

    def __init__(self, loader: SettingsLoader, workspace: Workspace, force_exclude: bool) -> None:
        self._loader = loader
        self._workspace = workspace
        self._force_exclude = force_exclude
        self._explicit_paths: set[str] = set()
        self.targets: dict[str, CheckTarget] = {}
        self.explicit_directories: dict[str, Settings] = {}
        """The settings of each directory named on the command line."""
        self.non_test_files: dict[str, Settings] = {}
        """The settings of each file that is named on the command line and is not test code."""
        self.excluded_paths: list[str] = []
        """Paths named on the command line that `--force-exclude` excludes."""
        self._skipped_tests = SkippedTests()
        self._ruff_exclusions: dict[int, RuffExclusions] = {}
        self._is_skipped = cache(is_skipped_directory)
        self.external_links: dict[str, str] = {}
        """The real path of each target outside its project. Set by `freeze_external_links`."""
        self.unlisted_directories: list[str] = []
        """Directories that a scan could not list."""
        self.warnings: list[str] = []
        self.errors: list[str] = []
        """Why test code could not be scanned. The run continues, but must not succeed."""

    @property
    def skipped_paths(self) -> dict[ExclusionReason, list[str]]:
        """The paths that contain test code and that a directory scan excluded, by reason."""
        return self._skipped_tests.paths_by_reason

    def add_paths(self, names: Sequence[str]) -> None:
        names = [match for name in names for match in _expand_wildcards(name)]
        modes = {_normalize_path(name): _get_file_mode(name) for name in names}
        self._explicit_paths = set(modes)
        for path, mode in modes.items():
            if stat.S_ISDIR(mode):
                self._add_directory(path)
            elif stat.S_ISREG(mode):
                self._add_explicit_file(path)
            else:
                self.non_test_files[path] = self._loader.load_for_file(path)
        self._record_ignored_tests()
        if self._workspace.plans_fixes or self._workspace.applies_fixes:
            self.freeze_external_links()

    def _record_ignored_tests(self) -> None:
        """Record the tests that pytest ignores. They stay targets, for the helpers among them."""
        targets_by_settings: dict[int, list[CheckTarget]] = {}
        for target in self.targets.values():
            targets_by_settings.setdefault(id(target.settings), []).append(target)
        for targets in targets_by_settings.values():
            checker = self._workspace.get_checker(targets[0].settings)
            if ignored := checker.find_ignored_tests([target.path for target in targets]):
                self.skipped_paths.setdefault(ExclusionReason.BY_PYTEST, []).extend(ignored)

    def freeze_external_links(self) -> None:
        """Prevent fixes to the targets that a symbolic link leads out of their project."""
        resolve_directory = cache(os.path.realpath)
        for path, settings in self.targets.values():
            directory, name = os.path.split(path)
            real_path = os.path.join(resolve_directory(directory), name)
            if os.path.islink(path):
                real_path = os.path.realpath(path)
            is_internal = is_at_or_below(real_path, resolve_directory(settings.root))
            # A file that this run checks under its own name may be fixed anyway.
            if not is_internal and real_path not in self.targets:
                self.external_links[path] = real_path
        self._workspace.frozen_paths.update(self.external_links)

    def _get_ruff_exclusions(self, settings: Settings) -> RuffExclusions:
        if id(settings) not in self._ruff_exclusions:
            self._ruff_exclusions[id(settings)] = RuffExclusions(settings)
        return self._ruff_exclusions[id(settings)]

    def _is_force_excluded(self, path: str, settings: Settings) -> bool:
        return self._force_exclude and is_excluded(
            path, settings, os.getcwd(), self._get_ruff_exclusions(settings), self._is_skipped
        )

    def _add_explicit_file(self, path: str) -> None:
        try:
            self.add_file(path, self._loader.load_for_file(path))
        except SettingsError:
            # pre-commit also passes files of sample projects with invalid settings. As in a
            # directory scan, raise the error only if the file is test code.
            if not path.startswith(os.path.join(os.getcwd(), "")):
                raise
            self.add_file(path, self._loader.load_for_directory(os.getcwd()))
            if path in self.targets:
                raise

    def add_file(self, path: str, settings: Settings) -> None:
        if self._is_force_excluded(path, settings):
            self.excluded_paths.append(path)
        elif self._workspace.get_checker(settings).is_test_code(path):
            self.targets[path] = CheckTarget(path, settings)
        else:
            self.non_test_files[path] = settings

    def _add_directory(self, path: str) -> None:
        settings = self._loader.load_for_directory(path)
        if self._is_force_excluded(path, settings):
            self.excluded_paths.append(path)
            return
        self.explicit_directories[path] = settings
        pending = [
            _PendingDirectory(
                path,
                settings,
                load_ancestor_ignore_files(path, settings.root),
                settings_error=None,
                applies_ruff_excludes=not self._get_ruff_exclusions(settings).is_excluded(path),
                matches_ruff_pattern=settings.ruff_excludes.matches_path_or_parent(path),
                is_in_checkout=find_checkout_root(path) is not None,
            )
        ]
        while pending:
            pending += self._scan_directory(pending.pop())

    def _scan_directory(self, pending: _PendingDirectory) -> list[_PendingDirectory]:
        """Add the Python files of `pending.directory`, and return its subdirectories to scan."""
        directory, settings, ignore_files, settings_error = pending[:4]
        entries = self._list_directory(pending)
        if not entries:
            return []
        if settings_error is None:
            try:
                settings = self._loader.load_for_directory(directory, entries)
            except SettingsError as error:
                settings_error = error  # raised below, only for test code
        ignore_files = extend_ignore_files(
            directory,
            ignore_files,
            is_repository=".git" in entries,
            has_gitignore=".gitignore" in entries,
        )
        subdirectories: list[_PendingDirectory] = []
        for name, entry in entries.items():
            path = entry.path
            is_directory = entry.is_dir(follow_symlinks=False)
            if not (is_directory or (name.endswith(".py") and _is_file(entry))):
                if entry.is_symlink() and os.path.isdir(path):
                    self._record_directory_link(path, settings, ignore_files)
                continue
            matches_ruff_pattern = pending.applies_ruff_excludes and (
                pending.matches_ruff_pattern or settings.ruff_excludes.matches_path(path)
            )
            reason = _find_exclusion_reason(path, name, is_directory, settings, ignore_files)
            if not reason and matches_ruff_pattern:
                is_vendored_code = self._get_ruff_exclusions(settings).is_excluded(path)
                reason = ExclusionReason.BY_RUFF if is_vendored_code else None
            if reason:
                self._record_skipped_path(path, reason, settings)
            elif is_directory:
                subdirectories.append(
                    _PendingDirectory(
                        path,
                        settings,
                        ignore_files,
                        settings_error,
                        pending.applies_ruff_excludes,
                        matches_ruff_pattern,
                        pending.is_in_checkout or ".git" in entries,
                    )
                )
            elif settings_error is None:
                self.targets[path] = CheckTarget(path, settings)
            elif self._workspace.get_checker(settings).is_test_code(path):
                raise settings_error
        return subdirectories

    def _list_directory(self, pending: _PendingDirectory) -> dict[str, os.DirEntry[str]]:
        """Return the entries of `pending.directory` by name; none if it must not be scanned."""
        directory, settings = pending[:2]
        try:
            with os.scandir(directory) as listing:
                entries = {entry.name: entry for entry in listing}
        except OSError as error:
            message = f"{directory}: cannot be listed: {error.strerror}"
            if directory in self._explicit_paths:
                raise UsageError(message) from None
            layout = self._workspace.get_checker(settings).layout
            has_tests = layout.is_in_test_directory(directory) or any(
                is_at_or_below(path, directory) for path in settings.pytest.testpaths
            )
            (self.errors if has_tests else self.warnings).append(message)
            self.unlisted_directories.append(directory)
            return {}
        if directory in self._explicit_paths:
            return entries
        if is_virtual_environment(directory, entries):
            self._record_skipped_path(directory, ExclusionReason.BY_DEFAULT, settings)
            return {}
        # Clones side by side in a plain directory are all checked. A `.git` file marks a submodule
        # or a linked worktree.
        if ".git" in entries and (pending.is_in_checkout or _is_file(entries[".git"])):
            self._record_skipped_path(directory, ExclusionReason.NESTED_CHECKOUT, settings)
            return {}
        return entries

    def _record_directory_link(
        self, path: str, settings: Settings, ignore_files: tuple[IgnoreFile, ...]
    ) -> None:
        """Record the symbolic link `path` as skipped, unless its target is scanned anyway."""
        real_path = os.path.realpath(path)
        scanned = map(os.path.realpath, self._explicit_paths)
        if not any(is_at_or_below(real_path, directory) for directory in scanned):
            name = os.path.basename(path)
            reason = _find_exclusion_reason(path, name, True, settings, ignore_files)
            self._record_skipped_path(path, reason or ExclusionReason.SYMLINK, settings)

    def _record_skipped_path(self, path: str, reason: ExclusionReason, settings: Settings) -> None:
        if path not in self._explicit_paths:
            self._skipped_tests.add(path, reason, self._workspace.get_checker(settings).layout)


def _find_exclusion_reason(
    path: str,
    name: str,
    is_directory: bool,
    settings: Settings,
    ignore_files: tuple[IgnoreFile, ...],
) -> ExclusionReason | None:
    """Return why a scan skips the entry `name` at `path`, apart from ruff's patterns."""
    if is_directory and is_excluded_by_default(path, name):
        return ExclusionReason.BY_DEFAULT
    if is_ignored(ignore_files, path, name, is_directory):
        return ExclusionReason.BY_GITIGNORE
    if settings.is_entry_excluded(path):
        return ExclusionReason.BY_SETTING
    return ExclusionReason.VENDORED if is_directory and is_vendored(name) else None


def _is_file(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_file()
    except OSError:  # a symlink loop
        return False


def _expand_wildcards(name: str) -> list[str]:
    """Expand `*` and `?` in `name`, because Windows shells pass them to the program."""
    if {"*", "?"}.isdisjoint(name) or os.path.lexists(name):
        return [name]
    if matches := sorted(glob(name.replace("[", "[[]"), recursive=True)):
        return matches
    raise UsageError(f"{name}: no path matches")


def _normalize_path(name: str) -> str:
    """Return `name` as an absolute path, on Windows in the letter case that it has on disk.

    Windows accepts a path in any case, but patterns and the baseline are case-sensitive.
    """
    path = os.path.abspath(name)
    real_path = os.path.realpath(path) if sys.platform == "win32" else path
    return real_path if os.path.normcase(real_path) == os.path.normcase(path) else path


def _get_file_mode(name: str) -> int:
    try:
        return os.stat(name).st_mode
    except OSError as error:
        hint = "; envlint has no subcommands" if name in ("check", "format") else ""
        raise UsageError(f"{name or repr(name)}: {error.strerror}{hint}") from None
