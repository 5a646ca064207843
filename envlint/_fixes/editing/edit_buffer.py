"""Collect changes to logical lines, and convert them to minimal text edits."""

import ast
import re
from dataclasses import dataclass, field
from itertools import groupby, takewhile
from operator import attrgetter
from typing import NamedTuple

from envlint._base.findings import Edit, apply_edits
from envlint._fixes.editing.comments import is_about_deleted_code, is_task, remove_obsolete_noqa
from envlint._fixes.editing.snippets import INDENT, find_comments, parse_line
from envlint._fixes.editing.source_lines import LogicalLine, SourceLines
from envlint._syntax.facts import Facts, get_string_constant
from envlint._syntax.outline import mask_strings_and_comments
from envlint._syntax.parsed_definition import Span


class UnfixableError(Exception):
    """A rewrite cannot be applied to this code. The message tells the user the reason.

    An instance without a message defers to the reason that another rewrite gives.
    """


class OutputLine(NamedTuple):
    """A logical line of the fixed text: a statement, a comment or a blank line.

    `tail` is the trailing comment with the whitespace before it. `is_new` is False for an existing
    line that is only reindented or edited inline.
    """

    indent: str
    code: str
    tail: str = ""
    is_new: bool = True

    @property
    def text(self) -> str:
        return self.indent + self.code + self.tail

    @staticmethod
    def from_line(line: LogicalLine) -> OutputLine:
        return OutputLine(line.text[: line.code_start], line.code, line.tail, is_new=False)


class LineEdit(NamedTuple):
    """The replacement of one logical line."""

    line: LogicalLine
    output_lines: tuple[OutputLine, ...]

    def build_text_edit(self, source: SourceLines) -> Edit:
        """Return the edit of `source`, without the leading and trailing rows that are unchanged.

        A row that is only reindented keeps its line ending, so mixed line endings are retained.
        """
        start, end = self.line.first_row, self.line.last_row + 1
        # The preceding row supplies the line ending if the last row of the file has none.
        rows = source.raw_rows[start - 1 : end]
        endings = {row.strip(): row.removeprefix(row.rstrip("\r\n")) for row in rows}
        default = endings[rows[-1].strip()] or endings[rows[0].strip()] or "\n"
        texts = [text for output in self.output_lines for text in output.text.split("\n")]
        new_rows = [text + (endings.get(text.strip()) or default) for text in texts]
        if texts and not rows[-1].endswith(("\r", "\n")):
            new_rows[-1] = texts[-1]
        while start < end and new_rows[:1] == [source.raw_rows[start]]:
            start, new_rows = start + 1, new_rows[1:]
        while start < end and new_rows[-1:] == [source.raw_rows[end - 1]]:
            end, new_rows = end - 1, new_rows[:-1]
        return Edit(source.offsets[start], source.offsets[end], "".join(new_rows))


@dataclass
class _LineChange:
    """The pending changes to one logical line. A `replacement` of `[]` deletes its code."""

    replacement: list[str] | None = None
    splices: list[Edit] = field(default_factory=list)
    indent_delta: int = 0
    keeps_comments: bool = True
    before: list[tuple[str | None, str]] = field(default_factory=list)
    after: list[tuple[str | None, str]] = field(default_factory=list)
    """Inserted statements, each with its final indentation, or None to follow the line's."""


class EditBuffer:
    """Pending changes to the logical lines of one file.

    Changes refer to the original lines, so one change never invalidates the position of another.
    For the line `os.environ["MODE"] = "fast"`:

        buffer.insert_before(line, ["with mock.patch.dict(os.environ):"], line.indent)
        buffer.shift_indent([line], 1)
        buffer.build_edits()

    returns one edit, which produces:

        with mock.patch.dict(os.environ):
            os.environ["MODE"] = "fast"

    New statements are strings. Each leading `INDENT` nests a statement one level deeper, and an
    empty string is a blank line.
    """

    def __init__(self, source: SourceLines, indent_unit: str | None = None) -> None:
        self.source = source
        self.indent_unit = indent_unit or source.indent_unit
        self._changes: dict[LogicalLine, _LineChange] = {}
        self._headings: list[tuple[list[LogicalLine], LogicalLine, str]] = []
        """The comment lines above each deleted statement, with its last line and its code."""

    def _get_change(self, line: LogicalLine) -> _LineChange:
        return self._changes.setdefault(line, _LineChange())

    def replace_line(self, line: LogicalLine, statements: list[str]) -> None:
        self._get_change(line).replacement = statements

    def remove_code(self, lines: list[LogicalLine]) -> None:
        """Delete the code of `lines`. Keep their comments, dedented to the first line's level."""
        for line in lines:
            if not line.is_blank:
                depth = (len(line.indent) - len(lines[0].indent)) // len(self.indent_unit)
                self._get_change(line).indent_delta -= max(depth, 0)
            if line.code:
                self.replace_line(line, [])

    def remove_with_comments(self, lines: list[LogicalLine]) -> None:
        """Delete `lines`, with those comments in and directly above them that describe no more."""
        source, code = self.source, " ".join(line.code for line in lines)
        above = source.lines[source.find_comment_start(lines[0]).index : lines[0].index]
        self.remove_code(lines)
        for line in lines:
            # A comment inside a deleted block has nothing else to describe.
            if not any(map(is_task, line.comments.values())):
                self.extract_lines([line])
        self._headings.append((above, lines[-1], code))

    def _remove_obsolete_headings(self) -> None:
        """Delete the comments above deleted code that describe no remaining statement."""
        for heading, last, code in self._headings:
            paragraph = takewhile(
                lambda line: line.code and line.indent.startswith(heading[0].indent),  # noqa: B023
                self.source.lines[last.index + 1 :] if heading else (),
            )
            comments = [comment for line in heading for comment in line.comments.values()]
            has_more = bool(self.get_code(list(paragraph)))
            if is_about_deleted_code(comments, code, may_describe_more=has_more):
                self.extract_lines(heading)

    def extract_lines(self, lines: list[LogicalLine]) -> list[str]:
        """Delete `lines`, and return their comments for the caller to insert elsewhere."""
        for line in lines:
            self.replace_line(line, [])
            self._get_change(line).keeps_comments = False
        return [comment for line in lines for comment in line.comments.values()]

    def replace_span(self, span: Span, text: str) -> None:
        """Replace `span`, which must lie within one logical line, with `text`."""
        line = self.source.get_line(span.line)
        start = self.source.get_code_offset(line, span.line, span.column)
        end = self.source.get_code_offset(line, span.end_line, span.end_column)
        self.add_inline_edit(line, Edit(start, end, text))

    def add_inline_edit(self, line: LogicalLine, edit: Edit) -> None:
        """Apply `edit`, which must not overlap an earlier one, to `line.code`."""
        self._get_change(line).splices.append(edit)

    def shift_indent(self, lines: list[LogicalLine], levels: int) -> None:
        for line in lines:
            if not line.is_blank:
                self._get_change(line).indent_delta += levels

    def insert_before(
        self, line: LogicalLine, statements: list[str], indent: str | None = None
    ) -> None:
        """Insert `statements` above `line`, at `indent` or else at the line's final indentation."""
        self._get_change(line).before += [(indent, code) for code in statements]

    def prepend_before(self, line: LogicalLine, statements: list[str], indent: str) -> None:
        """Insert `statements` above `line` and above everything already inserted before it."""
        self._get_change(line).before[:0] = [(indent, code) for code in statements]

    def insert_after(
        self, line: LogicalLine, statements: list[str], indent: str | None = None
    ) -> None:
        self._get_change(line).after += [(indent, code) for code in statements]

    def insert_above_definition(self, first: LogicalLine, statement: str) -> None:
        """Insert the top-level `statement` above the definition that starts at line `first`.

        Follow the formatter's layout: two blank lines before a definition, and one between
        top-level statements.
        """
        above = self.source.lines[max(first.index - 3, 0) : first.index]
        if [line.is_blank for line in above] == [False, True, True] and not above[0].indent:
            self.insert_after(above[1], [statement, ""], "")
        else:
            self.insert_before(first, [statement, "", ""], "")

    def is_unchanged(self, line: LogicalLine) -> bool:
        return self.get_statements(line) == [line.code]

    def is_removed(self, line: LogicalLine) -> bool:
        change = self._changes.get(line)
        return bool(change and change.replacement == [] and not change.before and not change.after)

    def get_statements(self, line: LogicalLine) -> list[str]:
        """Return the code of `line` with pending changes applied, excluding inserted statements."""
        change = self._changes.get(line) or _LineChange()
        if change.replacement is not None:
            return change.replacement
        return [apply_edits(line.code, change.splices)] if line.code else []

    def get_code(self, lines: list[LogicalLine]) -> list[str]:
        """Return the code of `lines` with pending changes, including inserted statements."""
        code: list[str] = []
        for line in lines:
            change = self._changes.get(line) or _LineChange()
            code += (statement for _, statement in change.before)
            code += self.get_statements(line)
            code += (statement for _, statement in change.after)
        return [statement for statement in code if statement]

    def get_facts(self, lines: list[LogicalLine]) -> list[Facts]:
        """Return the facts of each statement in `get_code(lines)`."""
        return list(map(parse_line, self.get_code(lines)))

    def build_edits(self) -> list[LineEdit]:
        self._remove_obsolete_headings()
        outputs = {line: list[OutputLine]() for line in self._find_surplus_blank_lines()}
        outputs |= {line: self._render_line(line, change) for line, change in self._changes.items()}
        changed = (line for line in outputs if [new.text for new in outputs[line]] != [line.text])
        lines = sorted(changed, key=attrgetter("index"))
        return [LineEdit(line, tuple(outputs[line])) for line in lines]

    def _is_deleted(self, line: LogicalLine) -> bool:
        return self.is_removed(line) and not (self._changes[line].keeps_comments and line.comments)

    def _find_surplus_blank_lines(self) -> set[LogicalLine]:
        """Return the blank lines to delete because the code between them is deleted.

        Of the runs of blank lines around deleted code, one is kept: normally the longest, or the
        last at the end of a block.
        """
        lines, surplus = self.source.lines, set[LogicalLine]()
        deleted = {line.index for line in filter(self._is_deleted, self._changes)}
        while deleted:
            start = first = end = min(deleted)
            while first and lines[first - 1].is_blank:
                first -= 1
            while end in deleted or (end < len(lines) and lines[end].is_blank):
                deleted.discard(end)
                end += 1
            runs = [[*run] for _, run in groupby(lines[first:end], attrgetter("is_blank"))]
            if not first or end == len(lines):
                kept = []
            elif len(lines[end].indent) < len(lines[start].indent):
                kept = runs[-1]
            elif self._starts_body(first, lines[end]):
                kept = runs[0]
            else:
                kept = max(runs[::-1], key=lambda run: run[0].is_blank * len(run))
            surplus.update(line for run in runs if run is not kept for line in run if line.is_blank)
        return surplus

    def _starts_body(self, index: int, next_line: LogicalLine) -> bool:
        """Return whether line `index` follows a header, or a function's docstring.

        Linters forbid a new blank line there, unless `next_line` starts a definition.
        """
        above = self.source.lines[index - 1]
        match above.facts.tree if above.indent else None:
            case [ast.Expr(ast.Constant(str()))]:
                is_function = self.source.lines[index - 2].code.startswith(("def ", "async def "))
                return is_function and not next_line.is_definition
        return above.is_header

    def _adjust_indent(self, indent: str, levels: int) -> str:
        if levels >= 0:
            return indent + self.indent_unit * levels
        return indent[: max(len(indent) + levels * len(self.indent_unit), 0)]

    def _render_line(self, line: LogicalLine, change: _LineChange) -> list[OutputLine]:
        indent = self._adjust_indent(line.indent, change.indent_delta)

        def render_inserted(statements: list[tuple[str | None, str]]) -> list[OutputLine]:
            pairs = ((code, indent if own is None else own) for own, code in statements)
            return [self._render_new_statement(*pair) for pair in pairs]

        if change.replacement is None:
            own_lines = [self._render_retained_line(line, change, indent)]
        else:
            own_lines = self._render_replacement(line, change, indent)
        if own_lines and not own_lines[0].indent.startswith(line.form_feed_prefix):
            own_lines[0] = own_lines[0]._replace(indent=line.form_feed_prefix + own_lines[0].indent)
        before = render_inserted(change.before)
        # The formatter requires a blank line between a statement and a definition.
        if own_lines and before and before[-1].code[:1] not in "@":
            following = next(filter(attrgetter("code"), self.source.lines[line.index :]), line)
            if following.is_definition and not self.is_removed(following):
                before.append(OutputLine("", ""))
        return [*before, *own_lines, *render_inserted(change.after)]

    def _render_new_statement(self, statement: str, indent: str, tail: str = "") -> OutputLine:
        code = statement.lstrip(INDENT)
        indent += self.indent_unit * (len(statement) - len(code))
        if code.startswith("#"):
            return OutputLine(indent, "", code)
        return OutputLine(indent if code else "", code, tail)

    def _render_replacement(
        self, line: LogicalLine, change: _LineChange, indent: str
    ) -> list[OutputLine]:
        """Render the statements that replace `line`, moving its inner comments above them."""
        statements = change.replacement or []
        if not change.keeps_comments:
            return [self._render_new_statement(code, indent) for code in statements]
        if not statements:
            return [OutputLine(indent, "", comment) for comment in line.comments.values()]
        starts = (start for start in line.comments if start < len(line.code))
        inner = [(_find_comment_target(start, line, statements), start) for start in starts]
        output_lines: list[OutputLine] = []
        for index, code in enumerate(statements):
            for start, comment in reversed(find_comments(code).items()) if inner else ():
                code = code[:start].rstrip(" ") + code[start + len(comment) :]
            heading = (line.comments[start] for target, start in inner if target == index)
            output_lines += (OutputLine(indent, "", comment) for comment in heading)
            tail = "" if index else remove_obsolete_noqa(line.tail)
            output_lines.append(self._render_new_statement(code, indent, tail))
        return output_lines

    def _render_retained_line(
        self, line: LogicalLine, change: _LineChange, indent: str
    ) -> OutputLine:
        """Render `line` with its inline edits, reindenting continuation rows outside strings."""
        code = "".join(self.get_statements(line))
        if not change.indent_delta:
            return OutputLine.from_line(line)._replace(code=code)
        masked = mask_strings_and_comments(code)

        def reindent(row: re.Match[str]) -> str:
            is_code = masked[row.start() - 1] == "\n"
            return self._adjust_indent(row[0], change.indent_delta) if is_code else row[0]

        code = re.sub(r"(?<=\n)[ \t]*+(?=.)", reindent, code)
        return OutputLine(indent, code, line.tail, is_new=False)


def _find_comment_target(offset: int, line: LogicalLine, statements: list[str]) -> int:
    """Return the index in `statements` above which the comment at `offset` in `line` belongs.

    When a multi-line `update({...})` becomes several `setenv` calls, that is the call for the key
    on or below the comment's row. The default is 0.
    """
    keys = [(node.lineno, node.arg) for node in line.facts.find_nodes(ast.keyword)]
    for mapping in line.facts.find_nodes(ast.Dict):
        keys += [(key.lineno, get_string_constant(key)) for key in mapping.keys if key]
    first_row = line.code.count("\n", 0, offset) + 1
    _, key = min(((row, key) for row, key in keys if key and row >= first_row), default=(0, ""))
    has_key = [key in parse_line(code).strings for code in statements]
    return has_key.index(max(has_key))
