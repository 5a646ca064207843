"""Convert findings, settings errors and edits to their LSP types."""

from collections.abc import Iterable
from pathlib import Path

from lsprotocol import types

from envlint._base.findings import Edit, Finding, Location, merge_adjacent_edits
from envlint._base.printable import escape_unprintable
from envlint._lsp.document import Document
from envlint._lsp.document_settings import SettingsProblem

_SOURCE = "envlint"


def describe_missing_fix(finding: Finding) -> list[str]:
    """Return the sentences that say why `finding` has no safe fix here, and what to do."""
    fix = finding.fix or finding.spanning_fix
    if fix and not fix.safe:
        return [
            f"The fix is unsafe: {finding.no_fix}.",
            "To decide by running the tests, use `envlint-hunt --fix`.",
        ]
    if finding.spanning_fix:
        return ["The fix edits other files that call this function; run `envlint --fix`."]
    return [f"There is no automatic fix: {finding.no_fix}."] if finding.no_fix else []


def create_settings_diagnostic(problem: SettingsProblem, encoding: str) -> types.Diagnostic:
    line, length = problem.line - 1, _count_code_units(problem.line_text, encoding)
    return types.Diagnostic(
        types.Range(types.Position(line, 0), types.Position(line, length)),
        escape_unprintable(problem.message),
        types.DiagnosticSeverity.Error,
        source=_SOURCE,
    )


class ProtocolTranslator:
    """Converts the positions in `document` to the negotiated position `encoding`."""

    def __init__(self, document: Document, encoding: str) -> None:
        self._document, self._encoding = document, encoding

    def create_diagnostic(self, finding: Finding) -> types.Diagnostic:
        labelled_locations = finding.why
        if finding.unsafe_location:
            labelled_locations.append((finding.unsafe_location, "this makes the fix unsafe"))
        related = [
            types.DiagnosticRelatedInformation(self._convert_location(location), label)
            for location, label in labelled_locations
        ]
        sentences = [finding.message, *describe_missing_fix(finding)]
        return types.Diagnostic(
            range=types.Range(
                self._convert_position(finding.line, finding.column),
                self._convert_position(finding.end_line, finding.end_column),
            ),
            message="\n".join(map(escape_unprintable, sentences)),
            severity=types.DiagnosticSeverity.Warning,
            code=finding.code,
            source=_SOURCE,
            related_information=related or None,
        )

    def create_workspace_edit(self, edits: Iterable[Edit]) -> types.WorkspaceEdit:
        document = self._document

        def convert_offset(offset: int) -> types.Position:
            return self._convert_position(*document.lines.get_position(offset))

        changes = [
            types.TextEdit(types.Range(convert_offset(start), convert_offset(end)), text)
            for start, end, text in merge_adjacent_edits(edits)
        ]
        # With a version, the editor rejects the edits if the text has changed since.
        identifier = types.OptionalVersionedTextDocumentIdentifier(document.uri, document.version)
        return types.WorkspaceEdit(document_changes=[types.TextDocumentEdit(identifier, changes)])

    def _convert_location(self, location: Location) -> types.Location:
        is_local = location.path == self._document.buffer.path
        uri = self._document.uri if is_local else Path(location.path).as_uri()
        start = types.Position(location.line - 1, 0)
        return types.Location(uri, types.Range(start, start))

    def _convert_position(self, line: int, column: int) -> types.Position:
        """Convert a 1-based `line` and character `column`."""
        prefix = self._document.lines.get_line(line)[: column - 1]
        if line == 1 and self._document.has_bom:
            prefix = "\ufeff" + prefix
        return types.Position(line - 1, _count_code_units(prefix, self._encoding))


def _count_code_units(text: str, encoding: str) -> int:
    if encoding == types.PositionEncodingKind.Utf8:
        return len(text.encode("utf-8", "surrogatepass"))
    if encoding == types.PositionEncodingKind.Utf32:
        return len(text)
    return len(text.encode("utf-16-le", "surrogatepass")) // 2
