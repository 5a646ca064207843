"""One check of a project: discover its test code, check and fix it, and compare the baselines."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from enum import Enum, auto
from itertools import groupby
from typing import NamedTuple

from envlint._base.disk import WriteError, remove_stale_temporary_files
from envlint._base.findings import Finding
from envlint._settings.load import SettingsLoader, are_shortcuts_enabled
from envlint._settings.model import Settings
from envlint._workspace.discovery import FileDiscovery
from envlint._workspace.report import CheckReport, ProgressListener
from envlint._workspace.scheduler import CheckScheduler
from envlint._workspace.workspace import FileResult, Workspace, get_baseline_path
lazy from envlint._base.baseline import Baseline
lazy from envlint._base.source import DecodeError, decode_source
lazy from envlint._workspace.add_noqa import add_noqa_comments
lazy from envlint._workspace.baseline_audit import BaselineAudit, BaselineUpdate
lazy from envlint._workspace.line_mapping import LineMapping, map_finding, map_inconclusive_write
lazy from envlint._workspace.project_fixer import ProjectFixer
lazy from envlint._workspace.reported_leaks import ReportedLeaks

_BLOCKED_BY_BASELINE = "the fix would rewrite a change that the baseline hides; add --no-baseline"


class FixMode(Enum):
    NONE = auto()
    """Plan no fixes, which can take as long as finding the leaks."""
    PLAN = auto()
    """Give each finding its fix, and apply none."""
    DIFF = auto()
    """Apply the fixes in memory, and locate the remaining findings in the original texts."""
    APPLY = auto()
    """Apply the fixes, and save each file unless its source is standard input."""


class BaselineMode(Enum):
    IGNORE = auto()
    APPLY = auto()
    UPDATE = auto()
    PRUNE = auto()


class CheckOptions(NamedTuple):
    paths: Sequence[str]
    stdin: bytes | None
    """The source to check instead of `paths`."""
    stdin_filename: str | None
    fix_mode: FixMode
    baseline_mode: BaselineMode
    report_paths: list[str]
    """Reports of the pytest plugin, whose leaks become ENV401 findings."""
    certain_only: bool
    force_exclude: bool
    jobs: int | None
    use_cache: bool
    cache_directory: str | None


class ProjectCheck:
    """Call `execute` once. `add_noqa_comments` or `save_baselines` may then edit files."""

    def __init__(self, options: CheckOptions, loader: SettingsLoader) -> None:
        self._options, self._loader = options, loader
        plans_fixes = options.fix_mode is not FixMode.NONE
        self._workspace = Workspace(
            shortcuts=are_shortcuts_enabled(),
            plans_fixes=plans_fixes,
            certain_only=options.certain_only,
        )
        self._workspace.applies_fixes = options.fix_mode in (FixMode.DIFF, FixMode.APPLY)
        self._workspace.records_dependencies = options.use_cache or plans_fixes
        self._saves_fixes = options.fix_mode is FixMode.APPLY and options.stdin is None
        self._discovery = FileDiscovery(loader, self._workspace, options.force_exclude)
        self._report = CheckReport(self._workspace.get_text, has_planned_fixes=plans_fixes)
        self._unwritten_paths: set[str] = set()
        self._baseline_audit: BaselineAudit | None = None
        self._reported_leaks: ReportedLeaks | None = None

    def execute(self, progress: ProgressListener) -> CheckReport:
        """Discover and check the files, apply fixes if requested, and return the report."""
        options = self._options
        scheduler = CheckScheduler(self._workspace, progress, options.jobs)
        if options.stdin is None:
            self._discovery.add_paths(options.paths or [os.curdir])
        else:
            self._add_stdin(options.stdin)
        self._load_baselines()
        if options.report_paths:
            self._reported_leaks = ReportedLeaks(
                options.report_paths, self._loader, self._workspace, self._discovery
            )
        results = scheduler.check_all(
            list(self._discovery.targets.values()),
            use_cache=options.use_cache and options.stdin is None,
            cache_directory=options.cache_directory,
        )
        self._report.checked_file_count = scheduler.test_file_count
        if self._workspace.applies_fixes:
            self._report.has_applied_fixes = True
            if self._reported_leaks or any(result.findings for result in results.values()):
                results = self._fix_files(results, scheduler)
        if self._saves_fixes or options.baseline_mode in (BaselineMode.UPDATE, BaselineMode.PRUNE):
            written_paths = [*self._discovery.targets, *self._workspace.baselines]
            for directory in set(map(_get_real_directory, written_paths)):
                remove_stale_temporary_files(directory)
        self._populate_report(results)
        return self._report

    def add_noqa_comments(self, reason: str) -> int:
        """Suppress the findings, remove those from the report, and return their number."""
        report, remaining, write_errors = self._report, [], {}
        self._discovery.freeze_external_links()
        for path, group in groupby(report.findings, key=lambda finding: finding.path):
            findings = list(group)
            try:
                if target := self._discovery.external_links.get(path):
                    raise WriteError(f"it is a link to {target}, outside the project")
                findings = add_noqa_comments(self._workspace, path, findings, reason)
            except WriteError as error:
                write_errors[path] = f"no noqa was added: {error}"
            remaining += findings
        report.add_write_errors(write_errors)
        added_count, report.findings = len(report.findings) - len(remaining), remaining
        return added_count

    def save_baselines(self) -> BaselineUpdate:
        """Update or prune each baseline, as the options say."""
        if self._baseline_audit is None:
            message = "There is no baseline; `envlint --update-baseline` creates one."
            return BaselineUpdate([message], has_changed=False, write_errors={})
        is_pruning = self._options.baseline_mode is BaselineMode.PRUNE
        update = self._baseline_audit.save_baselines(is_pruning=is_pruning)
        self._report.add_write_errors(update.write_errors)
        return update

    def _add_stdin(self, data: bytes) -> None:
        name = self._options.stdin_filename
        if name is None:
            path, settings = self._loader.load_for_unnamed_source()
            self._report.unnamed_stdin_path = path
        else:
            path = os.path.abspath(name)
            settings = self._loader.load_for_file(path)
        if ignored_paths := [each for each in self._options.paths if each not in ("-", name)]:
            self._discovery.warnings.append(
                f"reading standard input, and not {', '.join(ignored_paths)}"
            )
        self._workspace.original_bytes[path] = data
        with suppress(DecodeError):  # the check reports this as ENV901
            self._workspace.set_overlay(path, decode_source(data))
        self._discovery.add_file(path, settings)

    def _iter_settings(self) -> Iterable[Settings]:
        discovery = self._discovery
        yield from discovery.explicit_directories.values()
        yield from discovery.non_test_files.values()
        yield from (target.settings for target in discovery.targets.values())

    def _load_baselines(self) -> None:
        mode = self._options.baseline_mode
        paths = {
            get_baseline_path(settings)
            for settings in self._iter_settings()
            if settings.baseline or mode is BaselineMode.UPDATE
        }
        if mode is not BaselineMode.IGNORE:
            for path in sorted(paths):
                baseline = Baseline(path, may_be_absent=mode is BaselineMode.UPDATE)
                self._workspace.baselines[path] = baseline

    def _fix_files(
        self, results: dict[str, FileResult], scheduler: CheckScheduler
    ) -> dict[str, FileResult]:
        report, workspace, targets = self._report, self._workspace, self._discovery.targets
        report.initial_finding_count = sum(
            len(workspace.filter_visible(targets[path].settings, result.findings))
            for path, result in results.items()
        )
        fixer = ProjectFixer(workspace, scheduler, targets, results)
        fixer.fix_until_stable()
        if self._reported_leaks:
            report.initial_finding_count += self._reported_leaks.visible_count
            fixer.apply_runtime_fixes(self._reported_leaks.build_fixed_texts)
        if self._saves_fixes:
            fixer.save_files()
        report.fixed_contents = fixer.fixed_contents
        report.original_contents = workspace.original_bytes
        self._unwritten_paths = set(fixer.failures)
        report.add_write_errors(
            {path: f"not fixed: {cause}" for path, cause in fixer.failures.items()}
        )
        return fixer.results

    def _populate_report(self, results: dict[str, FileResult]) -> None:
        report, discovery, workspace = self._report, self._discovery, self._workspace
        report.warnings += discovery.warnings
        report.errors += discovery.errors
        report.skipped_paths = discovery.skipped_paths
        report.non_test_files, report.excluded_paths = (
            list(discovery.non_test_files),
            discovery.excluded_paths,
        )
        for path in sorted(path for path, result in results.items() if result.findings):
            settings, findings = discovery.targets[path].settings, results[path].findings
            baseline = workspace.get_baseline(settings)
            baselined = [] if baseline is None else baseline.filter_hidden(findings)
            visible = workspace.filter_visible(settings, findings)
            visible = _explain_baseline_conflicts(visible, baselined)
            report.findings += visible
            report.hidden_count += len(baselined)
            report.uncertain_omitted_count += len(findings) - len(baselined) - len(visible)
            report.fixable_findings.update(
                finding
                for finding in visible
                if workspace.may_apply_fix(finding, settings, results)
            )
        if self._reported_leaks:
            self._reported_leaks.add_to_report(report, self._unwritten_paths)
        report.inconclusive_writes = sorted(
            write for result in results.values() for write in result.inconclusive_writes
        )
        self._withhold_external_fixes()
        report.withheld_count = sum(
            finding not in report.fixable_findings
            and any(fix and not fix.safe for fix in (finding.fix, finding.spanning_fix))
            for finding in report.findings
        )
        if self._options.fix_mode is FixMode.DIFF and report.fixed_contents:
            self._restore_line_numbers()
        if workspace.baselines:
            self._baseline_audit = BaselineAudit(
                workspace, discovery, self._loader, self._reported_leaks, report.format_path
            )
            self._baseline_audit.compare_results(results)
            report.stale_entry_count = self._baseline_audit.stale_entry_count

    def _restore_line_numbers(self) -> None:
        """Map the findings from the fixed texts, which `--diff` does not write, to the files."""
        report, workspace = self._report, self._workspace
        if not (report.findings or report.inconclusive_writes):
            return
        texts = {
            path: decode_source(workspace.original_bytes[path]) for path in report.fixed_contents
        }
        mappings = {
            path: LineMapping(workspace.get_text(path), text) for path, text in texts.items()
        }
        mapped = {finding: map_finding(finding, mappings) for finding in report.findings}
        report.findings = [mapped[finding] for finding in report.findings]
        report.fixable_findings = {mapped[finding] for finding in report.fixable_findings}
        report.inconclusive_writes = [
            map_inconclusive_write(write, mappings) for write in report.inconclusive_writes
        ]
        report.get_text = lambda path: texts[path] if path in texts else workspace.get_text(path)

    def _withhold_external_fixes(self) -> None:
        """Replace each fix that would edit a file outside the project with a `no_fix` reason."""
        report, links = self._report, self._discovery.external_links
        for index, finding in enumerate(report.findings if links else ()):
            paths = (finding.path, *(finding.spanning_fix.paths if finding.spanning_fix else ()))
            path = next((path for path in paths if path in links), None)
            if path and (finding.fix or finding.spanning_fix):
                link, target = report.get_relative_path(path), links[path]
                reason = f"{link} is a link to {target}, outside the project; fix that file itself"
                report.findings[index] = finding._replace(
                    fix=None, spanning_fix=None, no_fix=reason, unsafe_kind=None
                )
                report.fixable_findings.discard(finding)


def _explain_baseline_conflicts(visible: list[Finding], baselined: list[Finding]) -> list[Finding]:
    """Return `visible`, with a specific `no_fix` reason where the baseline prevents the fix.

    All writes to one variable in one definition are fixed together, so a finding has no fix if one
    in `baselined` has the same scope and variable.
    """
    baselined_keys = {
        (finding.scope, resource) for finding in baselined for resource in finding.resources
    }
    return [
        finding._replace(no_fix=_BLOCKED_BY_BASELINE)
        if finding.no_fix
        and not finding.fix
        and any((finding.scope, resource) in baselined_keys for resource in finding.resources)
        else finding
        for finding in visible
    ]


def _get_real_directory(path: str) -> str:
    return os.path.dirname(os.path.realpath(path) if os.path.islink(path) else path)
