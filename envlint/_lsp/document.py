"""One version of an open file, with what the server knows about it."""

from dataclasses import dataclass, field
from functools import cached_property

from envlint._base.findings import Finding, Location
from envlint._base.rules import RuleCode
from envlint._base.source import LineIndex, split_lines
from envlint._lsp.session import Buffer, DocumentResult, Stage

_BYTE_ORDER_MARK = "\ufeff"


@dataclass(eq=False)
class Document:
    uri: str
    version: int
    buffer: Buffer
    has_bom: bool
    findings: list[Finding] = field(default_factory=list)
    """The latest known findings and plans. They are for display: a fix is applied from `result`."""
    result: DocumentResult | None = None
    """The last result for this version. Until there is one, `findings` are from an earlier one."""
    stage: Stage = Stage.NONE
    """The stage that has been reached since the last change of any buffer or file."""
    must_publish: bool = True
    """Whether to publish the next diagnostics even if they equal the last ones."""
    checked_text: str | None = None
    """The text of the earlier version that `findings` are from, if they are complete."""
    has_crashed_worker: bool = False
    """Whether the worker exited while it analyzed this version, which is then not tried again."""

    @classmethod
    def from_text(
        cls, uri: str, version: int, path: str, text: str, workspace_directory: str | None
    ) -> Document:
        buffer = Buffer(path, text.removeprefix(_BYTE_ORDER_MARK), workspace_directory)
        return cls(uri, version, buffer, has_bom=text.startswith(_BYTE_ORDER_MARK))

    @cached_property
    def lines(self) -> LineIndex:
        return LineIndex(self.buffer.text)

    def create_next_version(self, version: int, text: str) -> Document:
        """Return the version with `text`. It inherits the findings, on their new lines."""
        path, old_text, workspace_directory = self.buffer
        document = Document.from_text(self.uri, version, path, text, workspace_directory)
        if self.findings:
            document.findings = _move_findings(self.findings, old_text, document.buffer.text)
        if all(finding.code is not RuleCode.NOT_ANALYZED for finding in self.findings):
            document.checked_text = old_text if self.result else self.checked_text
        return document

    def find_changed_lines(self) -> range | None:
        """Return the lines that differ from `checked_text`, until this version has a result."""
        if self.result or self.checked_text is None:
            return None
        return _compare_texts(self.checked_text, self.buffer.text)[1]

    def accept_result(self, result: DocumentResult) -> None:
        """Store `result`. Until it has plans, the old ones stay, so that no reason flickers."""
        findings = result.findings
        if (previewed_lines := result.previewed_lines) is not None:
            kept = (old for old in self.findings if old.line not in previewed_lines)
            by_key = {(finding.line, finding.code): finding for finding in (*findings, *kept)}
            findings = sorted(by_key.values(), key=lambda finding: (finding.line, finding.column))
        if result.stage < Stage.QUICK_FIXES:
            previous = {(old.line, old.code, old.resources): old for old in self.findings}
            findings = [
                _copy_plan(previous.get((new.line, new.code, new.resources)), new)
                for new in findings
            ]
        self.result, self.findings = result, findings

    def accept_worker_exit(self, cause: str) -> None:
        """Keep the findings of this version, if it has any, and add an ENV901 for `cause`."""
        message = f"not analyzed: {cause}"
        failure = Finding(self.buffer.path, 1, 1, 1, 1, RuleCode.NOT_ANALYZED, message)
        findings = self.findings if self.result else []
        self.accept_result(DocumentResult(Stage.FIX_ALL, [failure, *findings]))
        self.stage, self.has_crashed_worker = Stage.FIX_ALL, True


def _copy_plan(source: Finding | None, target: Finding) -> Finding:
    if source is None:
        return target
    return target._replace(
        fix=source.fix,
        spanning_fix=source.spanning_fix,
        no_fix=source.no_fix,
        unsafe_location=source.unsafe_location,
    )


def _move_findings(findings: list[Finding], old_text: str, new_text: str) -> list[Finding]:
    """Return `findings` on their lines in `new_text`, without those whose line was replaced."""
    old_lines, new_lines = _compare_texts(old_text, new_text)
    line_shift, path = new_lines.stop - old_lines.stop, findings[0].path
    if line_shift == 0:
        return findings

    def move_line(line: int) -> int:
        return line + line_shift if line >= old_lines.stop else line

    def move_location(location: Location) -> Location:
        return Location(path, move_line(location.line)) if location.path == path else location

    return [
        finding._replace(
            line=move_line(finding.line),
            end_line=move_line(finding.end_line),
            calls=tuple(map(move_location, finding.calls)),
            restore=finding.restore and move_location(finding.restore),
            skipped_by=finding.skipped_by and move_location(finding.skipped_by),
            unsafe_location=finding.unsafe_location and move_location(finding.unsafe_location),
        )
        for finding in findings
        if finding.line not in old_lines
    ]


def _compare_texts(old_text: str, new_text: str) -> tuple[range, range]:
    """Return the 1-based lines of each text that are between their common prefix and suffix."""
    old_lines, new_lines = split_lines(old_text), split_lines(new_text)
    prefix_count = _count_common_lines(old_lines, new_lines)
    suffix_count = _count_common_lines(
        old_lines[prefix_count:][::-1], new_lines[prefix_count:][::-1]
    )
    return (
        range(prefix_count + 1, len(old_lines) + 1 - suffix_count),
        range(prefix_count + 1, len(new_lines) + 1 - suffix_count),
    )


def _count_common_lines(first: list[str], second: list[str]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    mismatches = (index for index, (left, right) in pairs if left.rstrip() != right.rstrip())
    return next(mismatches, min(len(first), len(second)))
