"""The worker process's state: the open buffers, the project as last read, and cached results.

A result is reused while the buffer's text, its settings and the values of its dependencies are
equal. For example, with a planned fix for `test_a.py`, which leaks `KEY`:

    1. `test_b.py` is edited. Its buffer replaces the file, and no dependency of the plan changes.
    2. `test_b.py` now reads `KEY`. The search for `KEY` has a new result, so the plan is redone.
    3. `git pull` changes a file. The project is read again, and the dependencies are compared.
"""

import gc
import time
from collections.abc import Collection, Iterable
from difflib import SequenceMatcher
from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple

from envlint._base.disk import read_bytes
from envlint._base.errors import Interrupted
from envlint._base.findings import Edit, Finding
from envlint._base.source import split_lines
from envlint._facade import (
    CheckTarget,
    Dependencies,
    DependencyKind,
    FileResult,
    Workspace,
    get_baseline_path,
)
from envlint._lsp.disk_monitor import DiskMonitor
from envlint._lsp.document_settings import DocumentSettings, DocumentSettingsCache, SettingsProblem
from envlint._lsp.edited_test import isolate_edited_test
from envlint._settings.load import are_shortcuts_enabled
from envlint._settings.model import Settings


class Stage(IntEnum):
    """How much is known about a buffer. Each stage includes the earlier ones."""

    NONE = 0
    FINDINGS = 1
    QUICK_FIXES = 2
    FIX_ALL = 3


class Buffer(NamedTuple):
    path: str
    text: str
    """Without a byte order mark."""
    workspace_directory: str | None


class DocumentResult(NamedTuple):
    stage: Stage
    findings: list[Finding]
    """Those that the baseline does not hide."""
    fix_all_edits: tuple[Edit, ...] = ()
    is_checked: bool = True
    """False if the buffer is excluded, or has no valid settings."""
    settings_problem: SettingsProblem | None = None
    is_cached: bool = False
    previewed_lines: range | None = None
    """If only one test was checked, its lines. `stage` is then `Stage.NONE`."""


class _CacheEntry(NamedTuple):
    text: str
    settings: Settings
    all_findings: list[Finding]
    dependencies: Dependencies
    result: DocumentResult


class AnalysisSession:
    def __init__(self, monitor: DiskMonitor) -> None:
        self.disk_change_count = 0
        """How often the project was discarded because it differed from the disk."""
        self._monitor = monitor
        self._buffers: dict[str, Buffer] = {}
        self._entries_by_uri: dict[str, dict[Stage, _CacheEntry]] = {}
        self._settings_cache = DocumentSettingsCache()
        self._document_settings: dict[str, DocumentSettings] = {}
        self._workspace = _create_workspace()
        self._has_garbage = False

    def update_buffers(self, changes: dict[str, Buffer | None]) -> None:
        """Apply `changes`, which has the new buffer of each URI, or None for a closed one."""
        for uri, buffer in changes.items():
            if buffer:
                self._buffers[uri] = buffer
                continue
            path = self._buffers.pop(uri).path
            self._entries_by_uri.pop(uri, None)
            self._document_settings.pop(uri, None)
            if path in self._workspace.overlays:
                # An overlay that equals the file can stay, until the monitor reports a change.
                self._monitor.update_path(path)
                if not _has_content(path, self._workspace.overlays[path]):
                    self._discard_project()

    def verify_all_files(self) -> None:
        self._verify_paths(self._monitor.list_all_paths())

    def verify_reported_files(self, paths: Collection[str]) -> None:
        self._verify_paths(self._monitor.list_affected_paths(paths))

    def run_idle_work(self) -> None:
        """Compare some files with the disk, and free the memory of a discarded project."""
        if self._has_garbage:
            # Reference cycles keep its files alive, and are too few to trigger a collection.
            self._has_garbage = False
            gc.collect()
        self._verify_paths(self._monitor.take_poll_batch())

    def _verify_paths(self, paths: Iterable[str]) -> None:
        open_paths = {buffer.path for buffer in self._buffers.values()}
        if self._monitor.has_changed(paths, open_paths & self._workspace.overlays.keys()):
            self._discard_project()

    def _discard_project(self) -> None:
        self.disk_change_count += 1
        self._monitor.clear()
        self._settings_cache.clear()
        self._document_settings.clear()
        self._workspace, self._has_garbage = _create_workspace(), True

    def analyze_buffer(
        self, uri: str, stage: Stage, changed_lines: range | None = None
    ) -> DocumentResult:
        """Return the result for the buffer `uri`, at `stage` or at a later one that is cached.

        If `changed_lines` are inside one test, return a preview of that test's findings instead.
        """
        start_ns = time.time_ns()
        self._verify_paths(self._monitor.list_settings_paths())
        try:
            for other_uri in (*self._buffers, uri):  # `uri` is last: two URIs may name one file.
                self._overlay_buffer(other_uri)
        except Interrupted:  # The checker's indexes may be partly updated.
            self._discard_project()
            raise
        settings, baseline, problem = self._document_settings[uri]
        if settings is None:
            return DocumentResult(Stage.FIX_ALL, [], is_checked=False, settings_problem=problem)
        self._workspace.baselines = {get_baseline_path(settings): baseline} if baseline else {}
        if changed_lines is not None and (
            preview := self._preview_edited_test(uri, settings, changed_lines)
        ):
            return preview._replace(settings_problem=problem)
        cached_entry = self._find_valid_entry(uri, settings, stage)
        entry = cached_entry or self._compute_entry(uri, settings, stage)
        # The monitor does not see a query that finds no file, or that only asks for its kind.
        for kind, path in entry.dependencies:
            if kind in (DependencyKind.CONTENT, DependencyKind.PATH_KIND):
                self._monitor.record_path(path, start_ns)
        return entry.result._replace(settings_problem=problem, is_cached=bool(cached_entry))

    def _overlay_buffer(self, uri: str) -> None:
        path, text, workspace_directory = self._buffers[uri]
        if uri not in self._document_settings:
            self._monitor.record_ancestors(path)
            self._document_settings[uri] = self._settings_cache.load_for_document(
                path, workspace_directory
            )
        is_checked = self._document_settings[uri].settings is not None
        if is_checked and self._workspace.overlays.get(path) != text:
            self._workspace.set_overlay(path, text)

    def _preview_edited_test(
        self, uri: str, settings: Settings, changed_lines: range
    ) -> DocumentResult | None:
        path, text, _ = self._buffers[uri]
        checker = self._workspace.get_checker(settings)
        if not checker.prefilter(path, text).needs_analysis:
            return None
        if (test := isolate_edited_test(text, changed_lines)) is None:
            return None
        check = checker.check(path, test.source)
        if check.is_partial:
            return None
        findings = self._workspace.filter_visible(settings, check.findings)
        return DocumentResult(Stage.NONE, findings, previewed_lines=test.lines)

    def _find_valid_entry(self, uri: str, settings: Settings, stage: Stage) -> _CacheEntry | None:
        """Return the valid entry with the latest stage, if that is at least `stage`."""
        entries, checker = self._entries_by_uri.get(uri, {}), self._workspace.get_checker(settings)
        for entry_stage, entry in sorted(entries.items(), reverse=True):
            if entry_stage < stage:
                break
            if (
                (entry.text, entry.settings) == (self._buffers[uri].text, settings)
                and self._workspace.filter_visible(settings, entry.all_findings)
                == entry.result.findings
                and all(
                    checker.get_dependency_value(key) == value
                    for key, value in entry.dependencies.items()
                )
            ):
                return entry
            del entries[entry_stage]
        return None

    def _compute_entry(self, uri: str, settings: Settings, stage: Stage) -> _CacheEntry:
        if stage is Stage.FIX_ALL:
            entry = self._find_valid_entry(uri, settings, Stage.QUICK_FIXES)
            entry = self._add_fix_all(
                uri, entry or self._compute_entry(uri, settings, Stage.QUICK_FIXES)
            )
        else:
            checked = self._check_buffer(uri, settings, stage)
            findings = self._workspace.filter_visible(settings, checked.findings)
            result = DocumentResult(stage if findings else Stage.FIX_ALL, findings)
            text = self._buffers[uri].text
            entry = _CacheEntry(text, settings, checked.findings, checked.dependencies, result)
        self._entries_by_uri.setdefault(uri, {})[entry.result.stage] = entry
        return entry

    def _add_fix_all(self, uri: str, entry: _CacheEntry) -> _CacheEntry:
        """Return the planned `entry` with the edits that `envlint --fix` would make."""
        result, settings = entry.result._replace(stage=Stage.FIX_ALL), entry.settings
        if not any(self._workspace.may_apply_fix(finding, settings) for finding in result.findings):
            return entry._replace(result=result)
        rewrite = self._check_buffer(uri, settings, Stage.FIX_ALL).rewrite
        if rewrite is None:
            return entry._replace(result=result)
        return entry._replace(
            dependencies=entry.dependencies | rewrite.dependencies | rewrite.result.dependencies,
            result=result._replace(fix_all_edits=_diff_lines(entry.text, rewrite.text)),
        )

    def _check_buffer(self, uri: str, settings: Settings, stage: Stage) -> FileResult:
        self._workspace.plans_fixes = stage >= Stage.QUICK_FIXES
        self._workspace.applies_fixes = stage is Stage.FIX_ALL
        try:
            return self._workspace.check_file(CheckTarget(self._buffers[uri].path, settings))
        except Interrupted:
            # An index of the safety analysis may be incomplete, which would hide a dependent test.
            self._workspace.get_checker(settings).files.derived.clear()
            raise


def _create_workspace() -> Workspace:
    return Workspace(shortcuts=are_shortcuts_enabled(), plans_fixes=False, certain_only=False)


def _has_content(path: str, text: str) -> bool:
    try:
        return read_bytes(path) == text.encode("utf-8", "surrogatepass")
    except OSError:
        return False


def _diff_lines(before: str, after: str) -> tuple[Edit, ...]:
    """Return minimal line edits that turn `before` into `after`.

    One edit of the whole file would lose the editor's cursor position, marks and folds.
    """
    old, new = split_lines(before), split_lines(after)
    offsets = [0, *accumulate(map(len, old))]
    return tuple(
        Edit(offsets[start], offsets[end], "".join(new[new_start:new_end]))
        for tag, start, end, new_start, new_end in SequenceMatcher(None, old, new).get_opcodes()
        if tag != "equal"
    )
