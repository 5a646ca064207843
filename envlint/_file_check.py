"""Check or fix one file that passed the prefilter. Any error becomes an ENV901 finding."""

import os
from collections.abc import Callable, Collection
from typing import NamedTuple

from envlint._analysis.analysis import Analysis, analyze_module
from envlint._analysis.classification import StaticLeak
from envlint._analysis.messages import AttributedFinding
from envlint._analysis.unused_noqa import find_unused_noqa
from envlint._base.findings import Finding, InconclusiveWrite, apply_edits
from envlint._base.noqa import NoqaComments
from envlint._base.rules import RuleCode
from envlint._base.source import DecodeError, decode_source
from envlint._project.check_results import CheckResult, FileFixResult
from envlint._project.files import DependencyKey, ProjectFiles, get_read_paths
from envlint._project.prefilter import PrefilterResult
from envlint._project.test_paths import ProjectLayout
from envlint._syntax.deep_stack import run_with_deep_stack
from envlint._syntax.limits import NotAnalyzed, ResourcesExhausted
from envlint._syntax.module_cache import collect_evicted_modules, get_cached_module
from envlint._syntax.modules import OutlineNode
lazy from envlint._fixes.file_plan import FileFixPlan

_MAX_ROUNDS = 100
"""Stops a fix loop that does not converge. One round fixes all functions that share no test."""
type FindingFilter = Callable[[list[Finding]], Collection[Finding]]


class _AnalysisResult(NamedTuple):
    """An analysis of one file, with its findings split by how they are fixed."""

    analysis: Analysis
    leaks: list[AttributedFinding]
    unused_noqa_findings: list[Finding]
    """The ENV902 findings, each with its fix."""
    hidden_findings: list[Finding]
    """The findings that get no fix, because the `hidden` filter selected them."""
    inconclusive_writes: list[InconclusiveWrite]
    untraced_nodes: Collection[OutlineNode] = ()
    """The leaking functions with too many callers to trace them all."""

    @property
    def findings_without_fixes(self) -> list[Finding]:
        return _sort_by_position(
            [
                *self.hidden_findings,
                *(leak.finding for leak in self.leaks),
                *self.unused_noqa_findings,
            ]
        )


class FileCheck:
    """Analyzes versions of the file at `path`: the original, and the text after each fix."""

    def __init__(
        self,
        path: str,
        layout: ProjectLayout,
        files: ProjectFiles,
        prefiltered: PrefilterResult,
        *,
        shortcuts: bool,
    ) -> None:
        self.path, self.layout, self.files, self.shortcuts = path, layout, files, shortcuts
        self._prefiltered = prefiltered
        self.codes = layout.settings.get_enabled_codes(path)

    def analyze(self, source: str) -> Analysis:
        """Analyze `source` as the content of `self.path`."""
        module, aliases = get_cached_module(self.path, source), self._prefiltered.aliases
        return analyze_module(
            module, self.layout, self.files, shortcuts=self.shortcuts, aliases=aliases
        )

    def _analyze_and_filter(self, source: str, hidden: FindingFilter | None) -> _AnalysisResult:
        """Analyze `source`, and split its findings by the `hidden` filter.

        The findings always come from the pruned search, so they do not depend on whether a fix is
        requested. The further callers that a fix needs only add leaks to those findings.
        """
        collect_evicted_modules()
        result = self._filter_findings(self.analyze(source), hidden)
        if not result.leaks:
            return result
        seeds = {node for attributed in result.leaks for node in _get_leaking_nodes(attributed)}
        analysis, over_limit = result.analysis.trace_callers(seeds)
        leaks_by_line = {
            finding.line: leaks for finding, leaks in analysis.build_findings(self.codes)
        }
        leaks = [
            AttributedFinding(finding, leaks_by_line.get(finding.line, witnessed))
            for finding, witnessed in result.leaks
        ]
        return result._replace(analysis=analysis, leaks=leaks, untraced_nodes=over_limit)

    def check(
        self, source: str | bytes, *, fixes: bool, hidden: FindingFilter | None = None
    ) -> CheckResult:
        """Check `source`. With `fixes`, the findings that `hidden` omits get a fix."""

        def run_check() -> CheckResult:
            text = _to_text(source)
            nodes = () if fixes else get_cached_module(self.path, text).iter_all_nodes()
            tests = [node for node in nodes if node.name.startswith("test") and not node.has_facts]
            result = self._analyze_and_filter(text, hidden if fixes else _hide_all)
            check_result = self._build_check_result(result, self._create_fix_plan(result))
            # Other checks rarely need a test, and its tree would evict the helpers that they need.
            # Only the planning of a fix keeps parts of a tree after the check that parsed it.
            for test in tests:
                test.discard_facts()
            return check_result

        return self._run_reporting_errors(source, run_check)

    def find_leaks(self, source: bytes) -> list[StaticLeak]:
        """Return every leak in `source`, ignoring `noqa` comments and the enabled rule codes."""
        leaks: list[StaticLeak] = []

        def collect_leaks() -> CheckResult:
            reports = self.analyze(decode_source(source)).reports
            leaks.extend(leak for report in reports for leak in report.leaks)
            return CheckResult([])

        self._run_reporting_errors(source, collect_leaks)
        return leaks

    def fix(
        self, source: str | bytes, *, unsafe: bool, hidden: FindingFilter | None
    ) -> FileFixResult:
        """Apply rounds of fixes to `source` until none is left.

        If the fixed text cannot be analyzed, all rounds are discarded.
        """
        dependency_keys = self.files.dependency_keys
        initial_dependency_keys = set(dependency_keys)
        initial_findings: list[Finding] = []
        planning_keys: set[DependencyKey] = set()
        traced_paths: set[str] = set()
        fixed_texts: list[str] = []

        def run_fix_rounds() -> CheckResult:
            text = _to_text(source)
            while True:
                result = self._analyze_and_filter(text, hidden)
                if not fixed_texts:
                    initial_findings.extend(result.findings_without_fixes)
                traced_paths.update(get_read_paths(dependency_keys))
                fix_plan = self._create_fix_plan(result)
                fixed_text = len(fixed_texts) < _MAX_ROUNDS and self._apply_fix_round(
                    result, fix_plan, unsafe
                )
                if not fixed_text:
                    final_check = self._build_check_result(result, fix_plan)
                    traced_paths.update(fix_plan.blocking_paths if fix_plan else ())
                    return final_check
                fixed_texts.append(text := fixed_text)
                planning_keys.update(dependency_keys)
                dependency_keys.intersection_update(initial_dependency_keys)

        final_check = self._run_reporting_errors(source, run_fix_rounds)
        codes = {finding.code for finding in final_check.findings}
        if fixed_texts and RuleCode.NOT_ANALYZED in codes:
            fixed_texts.clear()
            final_check = self.check(source, fixes=True, hidden=hidden)
        text = fixed_texts[-1] if fixed_texts else None
        return FileFixResult(final_check, text, initial_findings, planning_keys, traced_paths)

    def _apply_fix_round(
        self, result: _AnalysisResult, fix_plan: FileFixPlan | None, unsafe: bool
    ) -> str | None:
        """Return the text after one round of fixes, or None if there is nothing to fix.

        Unused `noqa` comments are removed last, once no leak fix applies.
        """
        if fix_plan and (
            text := fix_plan.apply_next_batch([self.path], unsafe=unsafe).get(self.path)
        ):
            return text
        fixes = filter(None, (finding.fix for finding in result.unused_noqa_findings))
        edits = [edit for fix in fixes for edit in fix.edits]
        return apply_edits(result.analysis.module.source, edits) if edits else None

    def fix_across_files(
        self,
        source: str,
        editable_paths: Collection[str],
        *,
        unsafe: bool,
        hidden: FindingFilter | None,
    ) -> dict[str, str]:
        """Return the new texts, by path, after one round of fixes within `editable_paths`."""

        def run_fix_round() -> dict[str, str]:
            fix_plan = self._create_fix_plan(self._analyze_and_filter(source, hidden))
            return fix_plan.apply_next_batch(editable_paths, unsafe=unsafe) if fix_plan else {}

        try:
            return run_with_deep_stack(run_fix_round)
        except NotAnalyzed:
            return {}

    def _filter_findings(self, analysis: Analysis, hidden: FindingFilter | None) -> _AnalysisResult:
        """Drop the findings that `noqa` suppresses, and set aside those that `hidden` selects."""
        noqa = NoqaComments(analysis.module.source)
        leaks = [
            attributed
            for attributed in analysis.build_findings(self.codes)
            if not noqa.is_suppressed(attributed.finding.line, attributed.finding.code)
        ]
        unused_noqa_findings = (
            find_unused_noqa(analysis, noqa) if RuleCode.UNUSED_NOQA in self.codes else []
        )
        findings = _sort_by_position(
            [*(attributed.finding for attributed in leaks), *unused_noqa_findings]
        )
        hidden_findings = set(hidden(findings) if hidden else ())
        return _AnalysisResult(
            analysis,
            [attributed for attributed in leaks if attributed.finding not in hidden_findings],
            [finding for finding in unused_noqa_findings if finding not in hidden_findings],
            [finding._replace(fix=None) for finding in findings if finding in hidden_findings],
            analysis.inconclusive_writes,
        )

    def _create_fix_plan(self, result: _AnalysisResult) -> FileFixPlan | None:
        if not result.leaks:
            return None
        aliases = self._prefiltered.aliases
        return FileFixPlan(result.analysis, result.leaks, aliases, result.untraced_nodes)

    def _build_check_result(
        self, result: _AnalysisResult, fix_plan: FileFixPlan | None
    ) -> CheckResult:
        findings = [*result.hidden_findings, *(fix_plan.build_findings() if fix_plan else ())]
        findings += result.unused_noqa_findings
        source, limit_errors = result.analysis.module.source, result.analysis.limit_errors
        for error in limit_errors:
            findings += self._report_not_analyzed(source, error.cause, error.line)
        return CheckResult(
            _sort_by_position(findings),
            frozenset(self.files.dependency_keys),
            is_partial=bool(limit_errors),
            inconclusive_writes=result.inconclusive_writes,
            has_transient_error=bool(fix_plan and fix_plan.error_reason),
        )

    def _run_reporting_errors(
        self, source: str | bytes, action: Callable[[], CheckResult]
    ) -> CheckResult:
        """Return the result of `action`, or one with an ENV901 finding if it raises."""
        is_transient = False
        try:
            return run_with_deep_stack(action)
        except DecodeError as error:
            cause, line = f"the file cannot be decoded: {error}", error.line
        except NotAnalyzed as error:
            cause, line = error.cause, error.line
            is_transient = isinstance(error, ResourcesExhausted)
        except (RecursionError, MemoryError) as error:
            cause, line = f"the file is too deeply nested or too large ({type(error).__name__})", 1
            is_transient = isinstance(error, MemoryError)
        except Exception as error:
            if os.environ.get("ENVLINT_DEBUG"):
                raise
            # Report only the type, since the exception's message may quote a secret from the file.
            cause, line = f"internal error ({type(error).__name__}); please report it", 1
            is_transient = True
        return CheckResult(
            self._report_not_analyzed(source, cause, max(line, 1)),
            frozenset(self.files.dependency_keys),
            is_partial=True,
            has_transient_error=is_transient,
        )

    def _report_not_analyzed(self, source: str | bytes, cause: str, line: int) -> list[Finding]:
        """Return an ENV901 finding at `line` that states `cause`.

        Return no finding if ENV901 is disabled or suppressed, or if the prefilter saw no write.
        """
        if RuleCode.NOT_ANALYZED not in self.codes or not self._prefiltered.may_leak:
            return []
        text = source if isinstance(source, str) else source.decode("utf-8", "replace")
        if NoqaComments(text).is_suppressed(line, RuleCode.NOT_ANALYZED):
            return []
        escaped_cause = "".join(
            character if character.isprintable() else ascii(character)[1:-1] for character in cause
        )
        return [
            Finding(
                self.path, line, 1, line, 1, RuleCode.NOT_ANALYZED, f"not analyzed: {escaped_cause}"
            )
        ]


def _get_leaking_nodes(attributed: AttributedFinding) -> set[OutlineNode]:
    return {leak.site.definition.outline_node for leak in attributed.leaks}


def _to_text(source: str | bytes) -> str:
    return decode_source(source) if isinstance(source, bytes) else source


def _hide_all(findings: list[Finding]) -> list[Finding]:
    return findings


def _sort_by_position(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (finding.line, finding.column))
