"""Parse and edit `# noqa` comments: inline on any line of a statement, or file-level."""

import re
import tokenize
import warnings
from collections.abc import Collection
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from envlint._base.findings import Edit
from envlint._base.source import split_lines

_INLINE_PATTERN = r"(?i)# noqa(?::\s?(?P<codes>(?:[A-Z]+[0-9]+[,\s]*)+))?"
_FILE_LEVEL_PATTERN = (
    r"#\s*(?:flake8\s*[:=]|ruff\s*:)\s*(?i:noqa)"
    r"(?:\s*:\s*(?P<codes>(?:[A-Z]+[0-9]+[,\s]*)*)|(?![^\s#]))"
)


class _TokenIndex(NamedTuple):
    """The results of tokenizing a file. Each field is keyed by line number."""

    joined_lines: dict[int, range]
    """The lines joined by backslashes or a multi-line string, which flake8 treats as one line."""
    statement_lines: dict[int, range]
    """The lines of the enclosing statement or, for a compound statement, of its header."""
    comments: dict[int, str]


class NoqaDirective(NamedTuple):
    """A `noqa` comment that lists codes."""

    line: int
    match: re.Match[str]
    """The regular expression match, with offsets relative to the start of `line`."""
    covered_lines: Collection[int] | None
    """The lines that the comment applies to; None for the whole file."""

    @property
    def codes(self) -> tuple[str, ...]:
        return _split_codes(self.match["codes"])

    @property
    def codes_end(self) -> int:
        return self.match.start("codes") + len(self.match["codes"].rstrip(", \t"))

    def matches_code(self, listed_code: str, code: str) -> bool:
        """Return whether `listed_code` matches `code`: exactly if file-level, else as a prefix."""
        return code == listed_code if self.covered_lines is None else code.startswith(listed_code)


class NoqaComments:
    """The `noqa` comments of one source text, which is tokenized only if necessary."""

    def __init__(self, text: str) -> None:
        self._text = text

    def is_suppressed(self, line: int, code: str) -> bool:
        if not self._may_suppress(code):
            return False
        _, statements, comments = self._token_index
        return (
            any(
                _has_inline_suppression(comments.get(line_number, ""), code)
                for line_number in statements.get(line, ())
            )
            or _has_inline_suppression(self._get_joined_text(line), code)
            or any(_has_file_suppression(comment, code) for comment in self._standalone_comments)
        )

    def build_suppression_edit(self, line: int, code: str, reason: str = "") -> Edit | None:
        """Return an edit that adds `code` to a `noqa` comment for `line`, or None if none can.

        `reason` follows the code if the comment is new.
        """
        lines = self._get_joined_lines(line)
        start = self._line_offsets[min(lines[0] - 1, len(self._lines))]
        joined_text = self._get_joined_text(line).rstrip("\r\n")
        match = re.search(_INLINE_PATTERN, joined_text)
        if match is None:
            end = start + len(joined_text)
            new_comment = f"  # noqa: {code} {reason}".rstrip()
            return Edit(start + len(joined_text.rstrip(" \t")), end, new_comment)
        # flake8 reads only the first `noqa`, which must not be edited if it is inside a string.
        comment = self._token_index.comments.get(lines[-1])
        if not match["codes"] or comment is None or match.start() < len(joined_text) - len(comment):
            return None
        end = start + match.start("codes") + len(match["codes"].rstrip(", \t"))
        return Edit(end, end, f", {code}")

    def find_directives(self) -> list[NoqaDirective]:
        """Return the `noqa` comments that list codes, or [] if no `noqa` line mentions ENV."""
        if not any("ENV" in text for text in self._noqa_lines):
            return []
        directives = []
        for line, comment in self._token_index.comments.items():
            text = self._lines[line - 1].rstrip("\r\n")
            column = len(text) - len(comment)
            file_level_match = not text[:column].strip() and re.compile(_FILE_LEVEL_PATTERN).match(
                text, column
            )
            match = file_level_match or re.compile(_INLINE_PATTERN).search(text, column)
            if match and match["codes"]:
                lines = {
                    *self._token_index.statement_lines.get(line, ()),
                    *self._get_joined_lines(line),
                }
                directives.append(NoqaDirective(line, match, None if file_level_match else lines))
        return directives

    def build_removal_edit(self, directive: NoqaDirective, codes: Collection[str]) -> Edit:
        """Return an edit that removes `codes` from `directive`.

        If no code remains, the `noqa` is removed too, because a bare one suppresses every finding.
        """
        line, match = directive.line, directive.match
        offset, start, end = self._line_offsets[line - 1], match.start("codes"), directive.codes_end
        listed_codes = re.findall(r"([^,\s]+)([,\s]*)", match.string[start:end])
        if kept := [(code, separator) for code, separator in listed_codes if code not in codes]:
            text = "".join(code + separator for code, separator in kept[:-1]) + kept[-1][0]
            return Edit(offset + start, offset + end, text)
        before, after = match.string[: match.start()], match.string[match.end() :]
        if after:  # a reason, or a comment for another tool
            comment_prefix = "" if after.startswith("#") else "# "
            return Edit(offset + len(before), offset + match.end(), comment_prefix)
        if before.strip() or len(self._get_joined_lines(line)) > 1:
            return Edit(offset + len(before.rstrip(" \t")), offset + match.end(), "")
        return Edit(offset, self._line_offsets[line], "")

    def _may_suppress(self, code: str) -> bool:
        """Return whether any line looks like a `noqa` for `code`. This avoids slow tokenizing."""
        return any(
            _has_inline_suppression(text, code) or _has_file_suppression(text.strip(), code)
            for text in self._noqa_lines
        )

    @cached_property
    def _noqa_lines(self) -> list[str]:
        if "noqa" not in self._text.lower():
            return []
        return [text for text in self._lines if "noqa" in text.lower()]

    @cached_property
    def _lines(self) -> list[str]:
        return split_lines(self._text)

    @cached_property
    def _line_offsets(self) -> list[int]:
        return [0, *accumulate(map(len, self._lines))]

    @cached_property
    def _standalone_comments(self) -> list[str]:
        return [
            comment
            for line, comment in self._token_index.comments.items()
            if "noqa" in comment.lower() and self._lines[line - 1].strip() == comment.strip()
        ]

    def _get_joined_lines(self, line: int) -> range:
        return self._token_index.joined_lines.get(line, range(line, line + 1))

    def _get_joined_text(self, line: int) -> str:
        lines = self._get_joined_lines(line)
        return "".join(self._lines[lines.start - 1 : lines.stop - 1])

    @cached_property
    def _token_index(self) -> _TokenIndex:
        index = _TokenIndex({}, {}, {})
        joined_start = statement_start = 0
        lines = (line.rstrip("\r\n") + "\n" for line in self._lines)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                for kind, text, start, end, _ in tokenize.generate_tokens(lines.__next__):
                    if kind == tokenize.COMMENT:
                        index.comments[start[0]] = text
                    if kind != tokenize.DEDENT:
                        joined_start = joined_start or start[0]
                    if kind not in (tokenize.DEDENT, tokenize.COMMENT, tokenize.NL):
                        statement_start = statement_start or start[0]
                    if kind in (tokenize.NL, tokenize.NEWLINE):
                        span = range(joined_start, end[0] + 1)
                        index.joined_lines.update(dict.fromkeys(span, span))
                        joined_start = 0
                    if kind == tokenize.NEWLINE:
                        span = range(statement_start, end[0] + 1)
                        index.statement_lines.update(dict.fromkeys(span, span))
                        statement_start = 0
        except tokenize.TokenError, SyntaxError, ValueError:
            pass  # lines after the error are treated as separate statements
        return index


def _has_inline_suppression(text: str, code: str) -> bool:
    match = re.search(_INLINE_PATTERN, text)
    if match is None:
        return False
    return match["codes"] is None or code.startswith(_split_codes(match["codes"]))


def _has_file_suppression(comment: str, code: str) -> bool:
    match = re.match(_FILE_LEVEL_PATTERN, comment)
    return match is not None and (match["codes"] is None or code in _split_codes(match["codes"]))


def _split_codes(codes: str) -> tuple[str, ...]:
    return tuple(codes.replace(",", " ").split())
