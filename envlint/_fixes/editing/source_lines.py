"""Split a file into logical lines, and detect its quote, indentation and newline style."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, count
from operator import attrgetter

from envlint._base.source import split_lines
from envlint._fixes.editing.snippets import find_comments, parse_line
from envlint._settings.model import CodeStyle
from envlint._syntax.facts import Facts
from envlint._syntax.modules import Module
from envlint._syntax.outline import count_open_brackets
from envlint._syntax.parsed_definition import Span


@dataclass(eq=False)
class LogicalLine:
    """A simple statement or clause header on one or more rows, a comment, or a blank line.

    `index` is the position in `SourceLines.lines`. `first_row` and `last_row` are 1-based line
    numbers, and `start` is an offset into `Module.text`. `masked` is `text` with its comments and
    string contents blanked out.
    """

    index: int
    first_row: int
    last_row: int
    start: int
    text: str
    masked: str

    @cached_property
    def indent(self) -> str:
        return self.text[len(self.form_feed_prefix) : self.code_start]

    @property
    def form_feed_prefix(self) -> str:
        """The leading text up to the last form feed, where Python restarts the indentation."""
        return self.text[: self.text.rfind("\f", 0, self.code_start) + 1]

    @cached_property
    def code_start(self) -> int:
        return len(self.text) - len(self.text.lstrip(" \t\f"))

    @property
    def is_blank(self) -> bool:
        return not self.text.strip()

    @cached_property
    def code(self) -> str:
        """The text without its indentation and trailing comment; empty for a comment line."""
        body = self.text[self.code_start :]
        end = next((start for start in self.comments if "\n" not in body[start:]), None)
        return body[:end].rstrip()

    @cached_property
    def comments(self) -> dict[int, str]:
        """The text of each comment, by its offset from the end of the indentation."""
        return find_comments(self.text[self.code_start :])

    @property
    def facts(self) -> Facts:
        return parse_line(self.code)

    @property
    def tail(self) -> str:
        """The trailing comment, with the whitespace before it."""
        return self.text[self.code_start + len(self.code) :]

    @property
    def is_definition(self) -> bool:
        """Whether the line starts a function or class, with a decorator or a header."""
        return self.code.startswith(("@", "def ", "async def ", "class "))

    @property
    def is_header(self) -> bool:
        """Whether the line ends with a colon, and so opens an indented block."""
        return self.masked.rstrip().endswith(":")


class SourceLines:
    def __init__(self, module: Module, style: CodeStyle) -> None:
        self.module, self.style = module, style
        self.raw_rows = ["", *split_lines(module.source)]
        """The physical lines with their line endings, indexed by 1-based line number."""
        self.offsets = [0, *accumulate(map(len, self.raw_rows))]
        self._row_starts = [0, *accumulate(len(line) + 1 for line in module.text.split("\n"))]
        self.lines = list(self._iter_logical_lines())

    def _iter_logical_lines(self) -> Iterator[LogicalLine]:
        text, masked, starts = self.module.text, self.module.masked, self._row_starts
        indexes, first, depth = count(), 1, 0
        for last in range(1, len(self.raw_rows)):
            row = masked[starts[last] : starts[last + 1]]
            depth += count_open_brackets(row)
            if depth <= 0 and row.endswith("\n") and not row.endswith("\\\n"):
                span = slice(starts[first], starts[last + 1] - 1)
                yield LogicalLine(next(indexes), first, last, span.start, text[span], masked[span])
                first, depth = last + 1, 0

    @cached_property
    def top_level_lines(self) -> list[LogicalLine]:
        return [line for line in self.lines if not line.indent and line.code]

    @property
    def last_line(self) -> LogicalLine:
        """The last line that is not blank."""
        return next(line for line in reversed(self.lines) if not line.is_blank)

    def get_line(self, line_number: int) -> LogicalLine:
        """Return the logical line that contains the physical line `line_number`."""
        return self.lines[bisect_left(self.lines, line_number, key=attrgetter("last_row"))]

    def get_line_at(self, offset: int) -> LogicalLine:
        """Return the logical line that contains `offset`, an offset into `Module.text`."""
        return self.get_line(self.module.get_line_number(offset))

    def get_text(self, span: Span) -> str:
        start = self._row_starts[span.line] + span.column
        return self.module.text[start : self._row_starts[span.end_line] + span.end_column]

    def get_code_offset(self, line: LogicalLine, line_number: int, column: int) -> int:
        """Convert a position in the file to an offset into `line.code`."""
        return self._row_starts[line_number] + column - line.start - line.code_start

    @cached_property
    def quote(self) -> str:
        """The quote character of most of the file's strings, ignoring triple-quoted ones."""
        text, starts = self.module.text, map(re.Match.start, re.finditer('"', self.module.masked))
        quotes = [text[start] for start in starts if not text.startswith(('"""', "'''"), start)]
        return "'" if 2 * quotes.count("'") > len(quotes) else '"'

    def format_string_literal(self, text: str) -> str:
        needs_no_escape = text.isascii() and ascii(text)[1:-1] == text and self.quote not in text
        return self.quote + text + self.quote if needs_no_escape else ascii(text)

    @cached_property
    def indent_unit(self) -> str:
        indented = (line.indent for line in self.lines if line.masked.strip() and line.indent)
        return next(indented, "    ")

    def find_comment_start(self, line: LogicalLine) -> LogicalLine:
        """Return the first of the comment lines directly above `line`, or else `line`."""
        while line.index:
            above = self.lines[line.index - 1]
            if above.code or above.is_blank or above.indent != line.indent:
                break
            line = above
        return line

    def get_body_lines(self, header: LogicalLine) -> list[LogicalLine]:
        """Return the lines of the block under `header`, including trailing indented comments."""
        end = header.index
        for line in (self.lines[index] for index in range(header.index + 1, len(self.lines))):
            is_inside = len(line.indent) > len(header.indent)
            if line.masked.strip() and not is_inside:
                break
            if is_inside and not line.is_blank:
                end = line.index
        return self.lines[header.index + 1 : end + 1]
