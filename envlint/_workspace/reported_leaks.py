"""`--from`: add the leaks in the pytest plugin's reports to a run's findings and fixes."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import partial

from envlint._base.errors import UsageError
from envlint._base.findings import Finding
from envlint._base.printable import escape_unprintable, format_count
from envlint._base.rules import RuleCode
from envlint._base.source import LineIndex
from envlint._pytest_plugin.report.reading import ReportError
from envlint._run_reports.leaking_lines import LeakingLine
from envlint._run_reports.observed_leaks import LoadedReport, load_report
from envlint._run_reports.runtime_findings import RuntimeFindings, RuntimeFixResult
from envlint._settings.load import SettingsLoader
from envlint._settings.model import Settings
from envlint._syntax.deep_stack import run_with_deep_stack
from envlint._workspace.discovery import FileDiscovery
from envlint._workspace.line_mapping import LineMapping
from envlint._workspace.report import CheckReport
from envlint._workspace.workspace import Workspace

_BLOCKED_BY_BASELINE = RuntimeFixResult(
    None, "the baseline hides another change that this line makes; add --no-baseline"
)
_MASKED_LEAKS_WARNING = (
    "the report is from a plain run, in which an earlier leak can mask a later `setdefault` of "
    "the same variable; to report every leak, run pytest with --envlint-restore"
)


class ReportedLeaks:
    """The ENV401 findings of the reports, tracked from before the fixes to the final output."""

    def __init__(
        self,
        report_paths: list[str],
        loader: SettingsLoader,
        workspace: Workspace,
        discovery: FileDiscovery,
    ) -> None:
        """Load `report_paths`. Call this before a fix invalidates their line numbers."""
        self._workspace, self._discovery = workspace, discovery
        self.baseline_findings: dict[str, list[Finding]] = defaultdict(list)
        """By path, one finding per leaked resource, which is how a baseline lists them."""
        self._visible_resources: dict[LeakingLine, list[str]] = {}
        """For each leaking line, the leaked resources that the baseline does not hide."""
        self._original_texts: dict[str, str] = {}
        self._hidden_count = 0
        self._planned_fixes: dict[LeakingLine, RuntimeFixResult] = {}
        self._fixed_lines: dict[LeakingLine, Collection[str]] = {}
        """For each fixed line, the changed files that may contain its fix."""
        try:
            self._findings_by_project = {
                settings: run_with_deep_stack(
                    partial(
                        RuntimeFindings, runs, workspace.get_checker(settings), workspace.get_text
                    )
                )
                for settings, runs in _group_runs_by_project(
                    report_paths, loader, discovery
                ).items()
            }
        except ReportError as error:
            raise UsageError(escape_unprintable(str(error))) from None
        for runtime_findings in self._findings_by_project.values():
            self._apply_baseline(
                [line for line in runtime_findings.lines if line.owner.path in discovery.targets]
            )
            discovery.warnings += _iter_warnings(runtime_findings)
            workspace.withheld_reasons |= runtime_findings.find_withheld_static_fixes()

    def _apply_baseline(self, lines: list[LeakingLine]) -> None:
        """Record which resources of `lines` are visible, and count the fully hidden lines."""
        findings = {}
        for line in lines:
            path = line.owner.path
            line_index = LineIndex(
                self._original_texts.setdefault(path, self._workspace.get_text(path))
            )
            for key in line.leaks:
                findings[line, key] = line.create_finding(line_index, line.owner.line, [key])
                self.baseline_findings[path].append(findings[line, key])
        visible_ids = {
            id(finding)
            for path, file_findings in self.baseline_findings.items()
            for finding in self._workspace.filter_visible(
                self._discovery.targets[path].settings, file_findings
            )
        }
        for line in lines:
            if keys := [key for key in line.leaks if id(findings[line, key]) in visible_ids]:
                self._visible_resources[line] = keys
            self._hidden_count += not keys

    @property
    def visible_count(self) -> int:
        return len(self._visible_resources)

    def is_file_covered(self, path: str, settings: Settings) -> bool:
        """Return whether the reports list every runtime leak of `path`.

        If so, a baseline entry that they do not list is stale.
        """
        is_test_module = self._workspace.get_checker(settings).layout.is_test_module
        test_files = set(filter(is_test_module, self._discovery.targets))
        is_in_scope = path in test_files or settings.root in self._discovery.explicit_directories
        runtime_findings = self._findings_by_project.get(settings)
        return bool(
            runtime_findings
            and is_in_scope
            and runtime_findings.has_full_coverage(path, test_files)
        )

    def _select_fixable_lines(self, runtime_findings: RuntimeFindings) -> list[LeakingLine]:
        """Return the fully visible lines, and give partly hidden ones a `no_fix` reason."""
        visible_lines = [line for line in runtime_findings.lines if line in self._visible_resources]
        partly_hidden_lines = [
            line for line in visible_lines if len(self._visible_resources[line]) < len(line.leaks)
        ]
        self._planned_fixes |= dict.fromkeys(partly_hidden_lines, _BLOCKED_BY_BASELINE)
        return [line for line in visible_lines if line not in partly_hidden_lines]

    def build_fixed_texts(self, editable_paths: Collection[str]) -> dict[str, str]:
        """Fix the visible leaks within `editable_paths`, and return the new texts by path."""
        texts: dict[str, str] = {}
        for runtime_findings in self._findings_by_project.values():
            lines = self._select_fixable_lines(runtime_findings)
            changed_texts, unfixed_lines = run_with_deep_stack(
                partial(runtime_findings.apply_fixes, lines, editable_paths)
            )
            texts |= changed_texts
            self._fixed_lines |= {
                line: changed_texts for line in lines if line not in unfixed_lines
            }
        return texts

    def add_to_report(self, report: CheckReport, unwritten_paths: Collection[str]) -> None:
        """Add the unfixed leaks to `report`, with the line numbers of the fixed files.

        A leak counts as unfixed if its fix is in one of `unwritten_paths`. Static findings whose
        fix the reports rule out lose that fix.
        """
        for line, paths in self._fixed_lines.items():
            conftest_paths = (path for path in paths if os.path.basename(path) == "conftest.py")
            if not any(path in unwritten_paths for path in (line.owner.path, *conftest_paths)):
                del self._visible_resources[line]
        if self._workspace.plans_fixes:
            for runtime_findings in self._findings_by_project.values():
                lines = self._select_fixable_lines(runtime_findings)
                self._planned_fixes |= run_with_deep_stack(
                    partial(runtime_findings.plan_fixes, lines)
                )
        for path, old_text in self._original_texts.items():
            new_text = self._workspace.get_text(path)
            line_mapping, line_index = LineMapping(old_text, new_text), LineIndex(new_text)
            for line in (line for line in self._visible_resources if line.owner.path == path):
                line_number = line_mapping.map_line(line.owner.line)
                fix, no_fix, kind = self._planned_fixes.get(line, RuntimeFixResult(None, None))
                finding = line.create_finding(
                    line_index, line_number, self._visible_resources[line]
                )
                finding = finding._replace(fix=fix, no_fix=no_fix, unsafe_kind=kind)
                report.findings.append(finding)
                if self._workspace.may_apply_fix(finding, self._discovery.targets[path].settings):
                    report.fixable_findings.add(finding)
        for index, finding in enumerate(report.findings):
            reason = self._workspace.withheld_reasons.get((finding.path, finding.scope))
            if reason and finding.code not in (
                RuleCode.LEAKED_AT_RUN_TIME,
                RuleCode.NOT_ANALYZED,
                RuleCode.UNUSED_NOQA,
            ):
                report.findings[index] = finding._replace(
                    fix=None, spanning_fix=None, no_fix=str(reason), unsafe_kind=reason.kind
                )
                report.fixable_findings.discard(finding)
        report.findings.sort(key=lambda finding: finding[:3])
        report.hidden_count += self._hidden_count


def _group_runs_by_project(
    report_paths: list[str], loader: SettingsLoader, discovery: FileDiscovery
) -> dict[Settings, list[LoadedReport]]:
    """Load each report and assign it to the first checked project that contains its files."""
    runs_by_project = defaultdict(list)
    for report_path in dict.fromkeys(report_paths):
        checked_settings = [
            *discovery.explicit_directories.values(),
            *(target.settings for target in discovery.targets.values()),
        ]
        projects = {settings.root: settings for settings in checked_settings}
        projects.setdefault(
            (cwd_settings := loader.load_for_directory(os.getcwd())).root, cwd_settings
        )
        root, run = load_report(report_path, list(projects))
        runs_by_project[projects[root]].append(run)
    return runs_by_project


def _iter_warnings(runtime_findings: RuntimeFindings) -> Iterator[str]:
    if runtime_findings.may_hide_leaks:
        yield _MASKED_LEAKS_WARNING
    if owners := sorted({record.owner for record in runtime_findings.unlocated_leaks}):
        suffix = f" and {format_count(len(owners) - 1, 'other')}" if owners[1:] else ""
        yield escape_unprintable(f"no line of test code leads to the leaks of {owners[0]}{suffix}")
