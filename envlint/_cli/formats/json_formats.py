"""The `json` and `sarif` output formats."""

import os
from collections.abc import Callable
from functools import cache
lazy from pathlib import Path
lazy from urllib.parse import quote

from envlint import __version__
from envlint._base.findings import Finding, Location
from envlint._base.printable import decode_path
from envlint._base.rules import RULES
from envlint._base.source import LineIndex
from envlint._cli.formats.one_line import count_by_rule
from envlint._facade import CheckReport

type JsonObject = dict[str, object]


def build_statistics(report: CheckReport) -> object:
    return [
        {
            "code": code,
            "name": name,
            "count": total,
            "fixable": fixable == total,
            "fixable_count": fixable,
        }
        for code, name, total, fixable in count_by_rule(report)
    ]


def build_findings(report: CheckReport) -> object:
    """Return one JSON object per finding, with ruff's fields followed by envlint's."""
    get_line_index = _create_line_index_cache(report)

    def format_filename(path: str) -> str:
        return "-" if path == report.unnamed_stdin_path else decode_path(path)

    def build_location(location: Location) -> JsonObject:
        return {"filename": format_filename(location.path), "row": location.line}

    def build_span(start: tuple[int, int], end: tuple[int, int]) -> JsonObject:
        return {
            "location": {"row": start[0], "column": start[1]},
            "end_location": {"row": end[0], "column": end[1]},
        }

    def build_fix(finding: Finding) -> JsonObject | None:
        if finding.fix is None:
            return None
        get_position = get_line_index(finding.path).get_position
        return {
            "applicability": "safe" if finding.fix.safe else "unsafe",
            "message": finding.fix.title,
            "edits": [
                {"content": text, **build_span(get_position(start), get_position(end))}
                for start, end, text in _get_sorted_edits(finding)
            ],
        }

    return [
        {
            "cell": None,
            "code": finding.code,
            "name": RULES[finding.code].name,
            "severity": "error",
            "message": finding.message,
            "filename": format_filename(finding.path),
            **build_span((finding.line, finding.column), (finding.end_line, finding.end_column)),
            "noqa_row": finding.line,
            "url": None,
            "fix": build_fix(finding),
            "no_fix": finding.no_fix,
            "unsafe_kind": finding.unsafe_kind,
            "variable": finding.variable,
            "scope": finding.scope,
            "restore": finding.restore and build_location(finding.restore),
            "calls": [build_location(call) for call in finding.calls],
            "skipped_by": finding.skipped_by and build_location(finding.skipped_by),
            "needs": finding.needs,
        }
        for finding in report.findings
    ]


def build_sarif(report: CheckReport) -> object:
    get_line_index = _create_line_index_cache(report)

    def build_artifact(path: str) -> JsonObject:
        relative = report.get_relative_path(path)
        if os.path.isabs(relative):
            return {"uri": Path(path).as_uri()}
        return {"uri": quote(os.fsencode(relative.replace(os.sep, "/"))), "uriBaseId": "SRCROOT"}

    def build_region(start: tuple[int, int], end: tuple[int, int]) -> JsonObject:
        names = ("startLine", "startColumn", "endLine", "endColumn")
        return dict(zip(names, (*start, *end), strict=True))

    def build_location(path: str, source_region: JsonObject) -> JsonObject:
        return {
            "physicalLocation": {"artifactLocation": build_artifact(path), "region": source_region}
        }

    def build_result(finding: Finding) -> JsonObject:
        source_region = build_region(
            (finding.line, finding.column), (finding.end_line, finding.end_column)
        )
        row: JsonObject = {
            "ruleId": finding.code,
            "ruleIndex": list(RULES).index(finding.code),
            "level": "error",
            "message": _build_sarif_message(finding.message),
            "locations": [build_location(finding.path, source_region)],
        }
        related = [
            {**build_location(path, {"startLine": line}), "message": {"text": label}}
            for (path, line), label in finding.why
        ]
        if related:
            row["relatedLocations"] = related[::-1]  # the restore first
        if finding.calls or finding.skipped_by:
            change: JsonObject = {
                **build_location(finding.path, source_region),
                "message": {"text": "the change"},
            }
            steps = [*related[: len(finding.calls)], change, *related[len(finding.calls) :]]
            flow = {"locations": [{"location": step} for step in steps]}
            row["codeFlows"] = [{"threadFlows": [flow]}]
        if finding.needs:
            row["properties"] = {"needs": finding.needs}
        if finding.fix and finding in report.fixable_findings:
            get_position = get_line_index(finding.path).get_position
            replacements = [
                {
                    "deletedRegion": build_region(get_position(start), get_position(end)),
                    "insertedContent": {"text": text},
                }
                for start, end, text in _get_sorted_edits(finding)
            ]
            change = {
                "artifactLocation": build_artifact(finding.path),
                "replacements": replacements,
            }
            description = _build_sarif_message(finding.fix.title)
            row["fixes"] = [{"description": description, "artifactChanges": [change]}]
        return row

    rules = [
        {
            "id": rule.code,
            "name": rule.name,
            "shortDescription": {"text": rule.summary},
            "fullDescription": {"text": " ".join(rule.description.split())},
            "help": {"text": rule.explanation, "markdown": rule.explanation},
            "defaultConfiguration": {"enabled": rule.is_default, "level": "error"},
        }
        for rule in RULES.values()
    ]
    run = {
        "tool": {"driver": {"name": "envlint", "version": __version__, "rules": rules}},
        "originalUriBaseIds": {"SRCROOT": {"uri": Path.cwd().as_uri().rstrip("/") + "/"}},
        "columnKind": "unicodeCodePoints",
        "newlineSequences": ["\r\n", "\n", "\r"],
        "results": [build_result(finding) for finding in report.findings],
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return {"$schema": schema, "version": "2.1.0", "runs": [run]}


def _build_sarif_message(text: str) -> JsonObject:
    """Return a SARIF message for `text`, escaping placeholders (`{0}`) and links (`[a](b)`)."""
    text = text.replace("{", "{{").replace("}", "}}")
    if "](" in text:
        text = text.replace("\\", "\\\\").replace("[", "\\[").replace("]", "\\]")
    return {"text": text}


def _get_sorted_edits(finding: Finding) -> list[tuple[int, int, str]]:
    return sorted(finding.fix.edits if finding.fix else (), key=lambda edit: edit[:2])


def _create_line_index_cache(report: CheckReport) -> Callable[[str], LineIndex]:
    return cache(lambda path: LineIndex(report.get_text(path)))
