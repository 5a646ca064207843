"""Decide which baseline entries a run has checked, and update or prune the baseline files."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from envlint._base.disk import WriteError
from envlint._base.errors import SettingsError
from envlint._base.findings import Finding
from envlint._base.paths import is_at_or_below
from envlint._base.printable import escape_unprintable, format_count
from envlint._base.rules import RULES, RuleCode
from envlint._settings.git import find_checkout_root, get_git_directory, list_index
from envlint._settings.load import SettingsLoader
from envlint._settings.model import Settings
from envlint._workspace.baseline_diff import BaselineDiff, diff_file
from envlint._workspace.discovery import FileDiscovery
from envlint._workspace.workspace import (
    PREFILTERED_RESULT,
    FileResult,
    Workspace,
    get_baseline_path,
)
lazy from envlint._workspace.reported_leaks import ReportedLeaks

_DEFAULT_CODES = frozenset(code for code, rule in RULES.items() if rule.is_default)


class BaselineUpdate(NamedTuple):
    summary_lines: list[str]
    has_changed: bool
    write_errors: dict[str, str]
    """The error message for each baseline that could not be written, by path."""


class BaselineAudit:
    """Compares the baselines of `workspace` with the results of a run.

    An entry is stale only if the run would have found its leak. So it is kept if its file was not
    checked in full, is missing only from this checkout, or still leaks under a disabled rule.
    """

    def __init__(
        self,
        workspace: Workspace,
        discovery: FileDiscovery,
        loader: SettingsLoader,
        reported_leaks: ReportedLeaks | None,
        format_path: Callable[[str], str],
    ) -> None:
        self._workspace, self._discovery, self._loader = workspace, discovery, loader
        self._reported_leaks, self._format_path = reported_leaks, format_path
        self._diffs = {
            path: BaselineDiff(baseline, format_path)
            for path, baseline in workspace.baselines.items()
        }

    @property
    def stale_entry_count(self) -> int:
        return sum(diff.stale_entries.total() for diff in self._diffs.values())

    def compare_results(self, results: dict[str, FileResult]) -> None:
        """Compare the baselines with `results`, and with the files that were deleted."""
        discovery = self._discovery
        for path, settings in (*discovery.targets.values(), *discovery.non_test_files.items()):
            if diff := self._diffs.get(get_baseline_path(settings)):
                self._compare_file(diff, path, settings, results.get(path, PREFILTERED_RESULT))
        prefixes = tuple(
            os.path.join(os.path.realpath(directory), "")
            for directory in discovery.explicit_directories
        )
        for diff in self._diffs.values():
            for relative_path in diff.baseline.get_relative_paths():
                path = diff.baseline.get_absolute_path(relative_path)
                if path.startswith(prefixes) and self._is_deleted(path):
                    with suppress(SettingsError):  # a sample project may have invalid settings
                        self._compare_deleted_file(diff, relative_path, path)

    def _compare_file(
        self, diff: BaselineDiff, path: str, settings: Settings, result: FileResult
    ) -> None:
        reported_leaks = self._reported_leaks
        runtime_findings = reported_leaks.baseline_findings[path] if reported_leaks else []
        findings = [*result.findings, *runtime_findings]
        relative_path = diff.baseline.get_relative_path(path)
        entries = diff.baseline.get_entries(relative_path)
        if not entries and not findings:
            return
        checked_codes = settings.enabled
        if not (reported_leaks and reported_leaks.is_file_covered(path, settings)):
            checked_codes -= {RuleCode.LEAKED_AT_RUN_TIME}
        file_diff = diff_file(entries, findings, checked_codes)
        if file_diff.stale_entries or file_diff.migrations:
            all_findings = self._find_all_findings(path, settings, result)
            complete_diff = diff_file(
                entries,
                [*(all_findings or ()), *runtime_findings],
                () if all_findings is None else checked_codes,
            )
            file_diff = complete_diff._replace(
                stale_entries=complete_diff.stale_entries & file_diff.stale_entries,
                new_entries=file_diff.new_entries,
            )
        diff.add_file(relative_path, file_diff, findings)

    def _find_all_findings(
        self, path: str, settings: Settings, result: FileResult
    ) -> list[Finding] | None:
        """Return the findings of `path` under every default rule; None if some may be missing."""
        is_test_module = self._workspace.get_checker(settings).layout.is_test_module(path)
        if result.is_partial or not (is_test_module or self._has_all_callers(settings.root)):
            return None
        if result is PREFILTERED_RESULT or settings.get_enabled_codes(path) >= _DEFAULT_CODES:
            return result.findings
        codes = settings.get_enabled_codes(path) | _DEFAULT_CODES
        checker = self._workspace.get_checker(settings._replace(enabled=codes, per_file_ignores=()))
        findings = checker.check(path, self._workspace.get_text(path)).findings
        return (
            None if any(finding.code == RuleCode.NOT_ANALYZED for finding in findings) else findings
        )

    def _compare_deleted_file(self, diff: BaselineDiff, relative_path: str, path: str) -> None:
        checked_codes = self._loader.load_for_file(path).enabled
        if not self._reported_leaks:
            # The file may have been renamed, and only a report shows where its entries belong.
            checked_codes -= {RuleCode.LEAKED_AT_RUN_TIME}
        entries = diff.baseline.get_entries(relative_path)
        diff.add_file(relative_path, diff_file(entries, [], checked_codes), [])

    def _is_deleted(self, path: str) -> bool:
        try:
            os.stat(path)
        except FileNotFoundError, NotADirectoryError:
            return not any(is_at_or_below(path, omitted) for omitted in self._omitted_paths)
        except OSError:
            pass  # such as a directory without search permission
        return False

    def _has_all_callers(self, root: str) -> bool:
        """Return whether every file that may call a helper of the project `root` is readable."""
        omitted_modules = (path for path in self._omitted_paths if path.endswith(".py"))
        missing_paths = (*self._discovery.unlisted_directories, *omitted_modules)
        return not any(is_at_or_below(path, os.path.realpath(root)) for path in missing_paths)

    @cached_property
    def _omitted_paths(self) -> list[str]:
        """The tracked paths that are not checked out: sparse files and empty submodules."""
        directories = {os.path.realpath(os.path.dirname(path)) for path in self._diffs}
        paths = []
        for root in filter(None, set(map(find_checkout_root, directories))):
            is_sparse = os.path.exists(f"{get_git_directory(root)}/info/sparse-checkout")
            if not (is_sparse or os.path.exists(f"{root}/.gitmodules")):
                continue
            index = list_index(root)
            if index is None and is_sparse:
                paths.append(root)
            paths += [
                entry.path
                for entry in index or ()
                if (entry.is_sparse and entry.path.endswith(".py"))
                or (entry.is_submodule and not os.path.exists(f"{entry.path}/.git"))
            ]
        return paths

    def save_baselines(self, *, is_pruning: bool) -> BaselineUpdate:
        lines: list[str] = []
        write_errors: dict[str, str] = {}
        has_changed = False
        for path, diff in self._diffs.items():
            baseline, get_text = diff.baseline, self._workspace.get_text
            changes = diff.prune_baseline(get_text) if is_pruning else diff.update_baseline()
            try:
                if changes or (not baseline.exists and self._needs_empty_file(path)):
                    baseline.save()
            except WriteError as error:
                write_errors[path] = f"the baseline was not written: {error}"
                continue
            has_changed |= bool(changes)
            if baseline.exists:
                verb = "now holds" if changes else "holds"
                size = format_count(len(baseline), "finding")
                lines += map(escape_unprintable, changes)
                lines.append(f"The baseline {self._format_path(path)} {verb} {size}.")
        if new_count := sum(diff.new_entries.total() for diff in self._diffs.values()):
            lines.append(f"Not in the baseline: {format_count(new_count, 'finding')}.")
        if not lines and not write_errors:
            lines.append("There are no findings, so no baseline was written.")
        return BaselineUpdate(lines, has_changed, write_errors)

    def _needs_empty_file(self, path: str) -> bool:
        """Return whether to create the baseline at `path` although it has no entries.

        A file that a setting names must exist. In a monorepo, the others would only be clutter.
        """
        discovery = self._discovery
        all_settings = [
            *discovery.explicit_directories.values(),
            *(target.settings for target in discovery.targets.values()),
        ]
        return len(self._diffs) == 1 or any(settings.baseline == path for settings in all_settings)
