"""Format the summary that follows the findings of a run."""

from envlint._base.printable import format_count
from envlint._base.rules import RuleCode
from envlint._cli.terminal import OutputStream
from envlint._facade import CheckReport
from envlint._settings.exclusions import ExclusionReason

_MAX_LISTED_PATHS = 3


def format_summary(report: CheckReport, stream: OutputStream, *, is_diff: bool) -> list[str]:
    lines = [stream.apply_style(_format_counts(report, is_diff), "bold")]
    if report.findings:
        lines += _format_shared_restores(report) + _format_certainty(report)
        lines += _format_fix_hint(report)
    if report.uncertain_omitted_count:
        lines.append(f"Omitted {_format_uncertain_count(report.uncertain_omitted_count)}.")
    if report.hidden_count:
        lines.append(f"The baseline hides {format_count(report.hidden_count, 'finding')}.")
    if report.stale_entry_count:
        entries = format_count(report.stale_entry_count, "baseline entry", "baseline entries")
        verb = "applies" if report.stale_entry_count == 1 else "apply"
        lines.append(f"{entries} no longer {verb}; run --prune-baseline to update it.")
    return lines + format_skips(report)


def format_skips(report: CheckReport) -> list[str]:
    """Return the summary lines that name what was not checked."""
    lines = []
    if report.non_test_files:
        verb = "is" if len(report.non_test_files) == 1 else "are"
        files = format_count(len(report.non_test_files), "file")
        names = _format_paths(report, report.non_test_files)
        lines.append(f"Skipped {files} that {verb} not test code: {names}")
    if report.excluded_paths:
        paths = format_count(len(report.excluded_paths), "excluded path")
        lines.append(f"Skipped {paths}: {_format_paths(report, report.excluded_paths)}")
    for exclusion in ExclusionReason:
        if skipped := sorted(report.skipped_paths.get(exclusion, ())):
            names = ", ".join(map(report.format_path, skipped))
            lines.append(f"Skipped test code that {exclusion.value}: {names}")
    return lines


def _format_counts(report: CheckReport, is_diff: bool) -> str:
    remaining_count = len(report.findings)
    if report.fixed_contents:
        fixed_count = max(report.initial_finding_count - remaining_count, 0)
        verb = "would be fixed" if is_diff else "fixed"
        total, files = (
            format_count(fixed_count + remaining_count, "finding"),
            format_count(len(report.fixed_contents), "file"),
        )
        return f"Found {total} ({fixed_count} {verb} in {files}, {remaining_count} remaining)."
    if remaining_count and not report.has_planned_fixes:
        return f"Found {format_count(remaining_count, 'finding')}."
    if remaining_count:
        fix_status = (
            "0 fixed"
            if report.has_applied_fixes
            else f"{len(report.fixable_findings)} fixable with --fix"
        )
        return f"Found {format_count(remaining_count, 'finding')} ({fix_status})."
    if not report.checked_file_count and not report.skipped_paths:
        return "Found 0 findings: there is no test code to check."
    return f"Found 0 findings in {format_count(report.checked_file_count, 'file')}."


def _format_shared_restores(report: CheckReport) -> list[str]:
    return [
        f"{len(findings)} findings come from one {findings[0].restore_kind}: "
        f"{report.format_path(restore.path)}:{restore.line}"
        for restore, findings in report.group_by_shared_restore().items()
    ]


def _format_certainty(report: CheckReport) -> list[str]:
    leaks = [finding for finding in report.findings if finding.code.is_leak]
    uncertain_count = sum(finding.needs is not None for finding in leaks)
    if not uncertain_count:
        return []
    certain = format_count(len(leaks) - uncertain_count, "certain leak")
    uncertain = _format_uncertain_count(uncertain_count)
    return [f"{certain}, and {uncertain}; --certain-only shows only the former."]


def _format_fix_hint(report: CheckReport) -> list[str]:
    if not report.has_planned_fixes:
        has_leaks = any(finding.code != RuleCode.NOT_ANALYZED for finding in report.findings)
        return ["Run with --diff to see the fixes, or --fix to apply them."] if has_leaks else []
    if not report.withheld_count:
        return []
    subject = "1 fix is" if report.withheld_count == 1 else f"{report.withheld_count} fixes are"
    return [
        f"{subject} withheld as unsafe. `envlint-hunt --fix` decides by running the tests; "
        "--unsafe-fixes skips that check."
    ]


def _format_paths(report: CheckReport, paths: list[str]) -> str:
    names = ", ".join(map(report.format_path, paths[:_MAX_LISTED_PATHS]))
    return (
        f"{names} and {len(paths) - _MAX_LISTED_PATHS} more" if paths[_MAX_LISTED_PATHS:] else names
    )


def _format_uncertain_count(count: int) -> str:
    return f"{count} that {'needs' if count == 1 else 'need'} a preset variable or a failure"
