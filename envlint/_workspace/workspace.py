"""The files of one run, on disk or overlaid with fixed text, and the checkers that read them."""

import os
from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

from envlint._base.disk import read_bytes
from envlint._base.findings import Finding, InconclusiveWrite
from envlint._base.rules import RuleCode
from envlint._checker import Checker
from envlint._project.check_results import CheckResult
from envlint._project.files import Dependencies, DependencyKey, compute_digest, get_read_paths
from envlint._settings.model import Settings
from envlint._settings.project_root import BASELINE_FILE
lazy from envlint._base.baseline import Baseline
lazy from envlint._base.source import DecodeError, decode_source
lazy from envlint._fixes.safety.unsafe_reason import UnsafeReason


class CheckTarget(NamedTuple):
    path: str
    settings: Settings


class FileResult(NamedTuple):
    """The result of checking one file."""

    findings: list[Finding]
    dependencies: Dependencies
    """The queries that the check made about other files, with their values."""
    source_digest: str | None
    """The digest of the checked bytes; None if the result must not be cached."""
    is_partial: bool = False
    """Whether findings may be missing, because some code was not analyzed."""
    inconclusive_writes: Sequence[InconclusiveWrite] = ()
    safety_only_paths: Collection[str] = ()
    """Test modules that were read only to check that they do not depend on this file's leaks.

    A fix never makes a test depend on a leak, so fixing them does not invalidate this result.
    """
    rewrite: FileRewrite | None = None
    """The fixed file, if fixes were applied. `findings` is then from before, and has no fixes."""


class FileRewrite(NamedTuple):
    """A file's text with all applicable fixes, not yet accepted as its overlay."""

    original_source: str | bytes
    """The input of the fixes: an overlay's text, or the bytes on disk."""
    text: str
    result: FileResult
    """The result of checking `text`."""
    dependencies: Dependencies
    """The queries about other files that planning the fixes made, with their values."""
    prerequisite_paths: set[str]
    """The subset of `dependency_paths` whose own fixes invalidate this rewrite."""

    @property
    def dependency_paths(self) -> set[str]:
        """The other files that were read to plan the fixes."""
        return get_read_paths(self.dependencies)


PREFILTERED_RESULT = FileResult([], {}, "")
"""The result for a file that the prefilter rejects, which has no findings."""


class Workspace:
    """The overlays, baselines and checkers of one run. Each worker process has a copy."""

    def __init__(self, *, shortcuts: bool, plans_fixes: bool, certain_only: bool) -> None:
        self.shortcuts = shortcuts
        self.plans_fixes = plans_fixes
        self.certain_only = certain_only
        self.applies_fixes = False
        """Whether `check_file` also rewrites the file, which avoids planning its fixes twice."""
        self.records_dependencies = True
        """Whether results get the digests that a cache or a fix needs to tell if they are stale."""
        self.frozen_paths: set[str] = set()
        """Files that `check_file` must not rewrite, because they are saved or cannot be written."""
        self.baselines: dict[str, Baseline] = {}
        self.original_bytes: dict[str, bytes] = {}
        """By path, the bytes that fixes and source excerpts are based on, including standard input.
        """
        self.overlays: dict[str, str] = {}
        self.withheld_reasons: dict[tuple[str, str], UnsafeReason] = {}
        """By (path, scope), why a `--from` report rules out fixing that definition's leaks."""
        self._checkers: dict[int, tuple[Settings, Checker]] = {}

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_checkers": {}}

    def get_checker(self, settings: Settings) -> Checker:
        # Keyed by identity, because hashing the settings for each file slows a cached run.
        if id(settings) not in self._checkers:
            equal_checkers = (
                checker for other, checker in self._checkers.values() if other == settings
            )
            self._checkers[id(settings)] = (
                settings,
                next(equal_checkers, None) or self._create_checker(settings),
            )
        return self._checkers[id(settings)][1]

    def _create_checker(self, settings: Settings) -> Checker:
        others = [other for _, other in self._checkers.values()]
        checker = Checker(settings, shortcuts=self.shortcuts, others=others)
        for path, text in self.overlays.items():
            if _is_in_project(path, settings):
                checker.overlay_source(path, text)
        return checker

    def set_overlay(self, path: str, text: str) -> None:
        self.overlays[path] = text
        for settings, checker in self._checkers.values():
            if _is_in_project(path, settings):
                checker.overlay_source(path, text)

    def remove_overlay(self, path: str) -> None:
        del self.overlays[path]
        self._checkers.clear()

    def get_baseline(self, settings: Settings) -> Baseline | None:
        return self.baselines.get(get_baseline_path(settings))

    def filter_hidden(self, settings: Settings, findings: list[Finding]) -> list[Finding]:
        """Return those of one file's `findings` that must not be fixed: hidden or withheld ones."""
        visible_ids = set(map(id, self.filter_visible(settings, findings)))
        return [
            finding
            for finding in findings
            if id(finding) not in visible_ids
            or (finding.path, finding.scope) in self.withheld_reasons
        ]

    def filter_visible(self, settings: Settings, findings: list[Finding]) -> list[Finding]:
        """Return those of one file's `findings` that pass the baseline and `--certain-only`."""
        baseline = self.get_baseline(settings)
        new_findings = findings if baseline is None else baseline.filter_visible(findings)
        return [finding for finding in new_findings if not (self.certain_only and finding.needs)]

    def has_requested_fixes(self, settings: Settings, findings: list[Finding]) -> bool:
        """Return whether the cached `findings` have the fixes that this run needs.

        A run that plans fixes needs them for exactly the visible findings.
        """
        if not self.plans_fixes:
            return True
        planned = [finding for finding in findings if finding.fix or finding.no_fix]
        visible = self.filter_visible(settings, findings)
        return planned == [finding for finding in visible if finding.code != RuleCode.NOT_ANALYZED]

    def may_apply_fix(
        self, finding: Finding, settings: Settings, editable_paths: Collection[str] = ()
    ) -> bool:
        """Return whether `--fix` applies the fix of `finding` under `settings`.

        A multi-file fix counts only if all of its files are in `editable_paths`.
        """
        spanning_fix = finding.spanning_fix
        is_editable = spanning_fix and all(path in editable_paths for path in spanning_fix.paths)
        fix = spanning_fix if is_editable else finding.fix
        return fix is not None and (fix.safe or settings.unsafe_fixes)

    def get_text(self, path: str) -> str:
        """Return the overlay or original text of `path`; "" if it cannot be read or decoded."""
        if path in self.overlays:
            return self.overlays[path]
        try:
            return decode_source(self.original_bytes.setdefault(path, self._read_bytes(path)))
        except OSError, DecodeError:
            return ""

    def _read_bytes(self, path: str) -> bytes:
        return self.original_bytes[path] if path in self.original_bytes else read_bytes(path)

    def find_rejection_keys(self, target: CheckTarget) -> Sequence[DependencyKey] | None:
        """Return the dependency keys with which the prefilter rejects `target`; None if it passes.

        An unreadable file passes, so that `check_file` reports the error.
        """
        path, checker = target.path, self.get_checker(target.settings)
        try:
            # Read through the checker's cache, because its searches need the same bytes.
            data = None if path in self.original_bytes else checker.files.read_untracked(path)
            result = checker.prefilter(path, self._read_bytes(path) if data is None else data)
        except OSError, MemoryError:
            return None
        return None if result.needs_analysis else result.dependency_keys

    def check_file(self, target: CheckTarget) -> FileResult:
        """Check `target`, and rewrite it in memory if `applies_fixes` is set."""
        path = target.path
        if path in self.overlays:
            return self._check_source(target, self.overlays[path], None)
        try:
            data = self._read_bytes(path)
        except OSError as error:
            return self.build_error_result(target, f"it cannot be read: {error.strerror}")
        except MemoryError:
            return self.build_error_result(target, "it does not fit in memory")
        return self._check_source(
            target, data, compute_digest(data) if self.records_dependencies else None
        )

    def _check_source(
        self, target: CheckTarget, source: str | bytes, source_digest: str | None
    ) -> FileResult:
        path, settings = target
        checker, filter_hidden = self.get_checker(settings), partial(self.filter_hidden, settings)
        if not self.applies_fixes or path in self.frozen_paths:
            check = checker.check(path, source, fixes=self.plans_fixes, hidden=filter_hidden)
            return self._build_result(target, check, source_digest)
        fixed = checker.fix(path, source, unsafe=settings.unsafe_fixes, hidden=filter_hidden)
        is_test_module = checker.layout.is_test_module
        dependencies = checker.get_dependencies(path, fixed.planning_keys)
        read_paths = get_read_paths([*fixed.final_check.dependency_keys, *dependencies]) - {path}
        safety_only_paths = set(filter(is_test_module, read_paths)).difference(fixed.traced_paths)
        result = self._build_result(target, fixed.final_check, source_digest)
        result = result._replace(safety_only_paths=safety_only_paths)
        if fixed.text is None:
            return result
        # Any test may call a helper, so a helper's rewrite depends on every file that was read.
        prerequisite_paths = get_read_paths(dependencies)
        if is_test_module(path):
            prerequisite_paths -= safety_only_paths
        rewrite = FileRewrite(source, fixed.text, result, dependencies, prerequisite_paths)
        return FileResult(list(fixed.initial_findings), {}, None, rewrite=rewrite)

    def _build_result(
        self, target: CheckTarget, check: CheckResult, source_digest: str | None
    ) -> FileResult:
        keys = check.dependency_keys if self.records_dependencies else ()
        return FileResult(
            check.findings,
            self.get_checker(target.settings).get_dependencies(target.path, keys),
            None if check.has_transient_error else source_digest,
            check.is_partial,
            check.inconclusive_writes,
        )

    def build_error_result(self, target: CheckTarget, cause: str) -> FileResult:
        """Return a partial result, with an ENV901 for `cause` if that rule applies to `target`."""
        path, settings = target
        if RuleCode.NOT_ANALYZED in settings.get_enabled_codes(path) and self.get_checker(
            settings
        ).is_test_code(path):
            finding = Finding(path, 1, 1, 1, 1, RuleCode.NOT_ANALYZED, f"not analyzed: {cause}")
            return FileResult([finding], {}, None, is_partial=True)
        return FileResult([], {}, None, is_partial=True)

    def rewrite_across_files(
        self, target: CheckTarget, editable_paths: Collection[str]
    ) -> dict[str, str]:
        """Return the new texts by path after one round of fixes within `editable_paths`."""
        path, settings = target
        checker, filter_hidden = self.get_checker(settings), partial(self.filter_hidden, settings)
        texts = checker.fix_across_files(
            path,
            self.get_text(path),
            editable_paths,
            unsafe=settings.unsafe_fixes,
            hidden=filter_hidden,
        )
        for edited_path in texts.keys() - self.original_bytes.keys():
            # Use the bytes that were analyzed, so that a later edit on disk fails the write.
            self.original_bytes[edited_path] = checker.files.read_untracked(edited_path) or b""
        return texts


def get_baseline_path(settings: Settings) -> str:
    """Return the path of the baseline, or else the path that `--update-baseline` creates."""
    return settings.baseline or f"{settings.root}{os.sep}{BASELINE_FILE}"


def _is_in_project(path: str, settings: Settings) -> bool:
    return path.startswith(os.path.join(settings.root, ""))
