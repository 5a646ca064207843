"""The output formats with one line per finding or rule: concise, GitHub and statistics."""

import os
from collections import Counter
from typing import NamedTuple

from envlint._base.printable import decode_path, escape_unprintable
from envlint._base.rules import RULES
from envlint._cli.terminal import OutputStream
from envlint._facade import CheckReport


class RuleCount(NamedTuple):
    code: str
    name: str
    total: int
    fixable: int


def format_concise(report: CheckReport, stream: OutputStream) -> list[str]:
    lines = []
    for finding in report.findings:
        path = stream.apply_style(report.format_path(finding.path), "bold")
        location = f"{path}:{finding.line}:{finding.column}"
        code = stream.apply_style(finding.code, "bold", "red")
        line = f"{location}: {code} {escape_unprintable(finding.message)}"
        if report.has_applied_fixes and finding.no_fix:
            line += stream.apply_style(f" (not fixed: {escape_unprintable(finding.no_fix)})", "dim")
        lines.append(line)
    return lines


def format_github(report: CheckReport) -> list[str]:
    lines = []
    for finding in report.findings:
        path = decode_path(report.get_relative_path(finding.path)).replace(os.sep, "/")
        properties: dict[str, object] = {
            "title": f"envlint ({finding.code})",
            "file": path,
            "line": finding.line,
            "endLine": finding.end_line,
        }
        if finding.line == finding.end_line:  # GitHub accepts columns only for a single line
            properties |= {"col": finding.column, "endColumn": finding.end_column}
        property_list = ",".join(
            f"{key}={_escape_workflow_data(str(value)).replace(':', '%3A').replace(',', '%2C')}"
            for key, value in properties.items()
        )
        message = f"{path}:{finding.line}:{finding.column}: {finding.code} {finding.message}"
        lines.append(f"::error {property_list}::{_escape_workflow_data(message)}")
    return lines


def _escape_workflow_data(text: str) -> str:
    """Escape `text` for a GitHub Actions workflow command."""
    return escape_unprintable(text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A"))


def count_by_rule(report: CheckReport) -> list[RuleCount]:
    totals = Counter(finding.code for finding in report.findings)
    fixable = Counter(finding.code for finding in report.fixable_findings)
    codes = sorted(totals, key=lambda code: (-totals[code], code))
    return [RuleCount(code, RULES[code].name, totals[code], fixable[code]) for code in codes]


def format_statistics(report: CheckReport, stream: OutputStream) -> list[str]:
    """Return a table like ruff's: `[*]` if all findings are fixable, `[-]` if some are."""
    rows = count_by_rule(report)
    width = max((len(str(row.total)) for row in rows), default=0)
    lines = []
    for code, name, total, fixable in rows:
        marker = "*" if fixable == total else "-" if fixable else " "
        lines.append(
            f"{total:>{width}}\t{stream.apply_style(code, 'bold', 'red')}\t[{marker}] {name}"
        )
    return lines
