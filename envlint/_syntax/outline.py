"""Split source text into statements without parsing, so that only relevant ones are parsed.

Most functions take `masked`, the result of `mask_strings_and_comments`. It has the same offsets as
the source, and no bracket, colon or newline inside a string or a comment.
"""

import re

from envlint._syntax.byte_search import NAME, compile_pattern, normalize_identifiers

_STRING = (
    r'"""[^"\\]*+(?:(?:\\.|"(?!""))[^"\\]*+)*+"""'
    r"|'''[^'\\]*+(?:(?:\\.|'(?!''))[^'\\]*+)*+'''"
    r'|"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"'
    r"|'[^'\\\n]*+(?:\\.[^'\\\n]*+)*+'"
)
_HASH = ord("#")
_OPENERS_TO_HASH = bytes.maketrans(b"\"'", b"##")
_COMMENT_OR_STRING = re.compile(rf"#[^\n]*|{_STRING}|\"|'", re.S)
_SIMPLE_FIELDS = re.compile(r"""[^{]*+(?:\{[^{}"'#]*+\}[^{]*+)*+""")
"""Matches a string literal in which each replacement field, if any, is closed and has no string."""
_FSTRING_TOKEN = r"(?s)\\N\{[^}\"']*\}|\\[^{}]|\{\{|[{}\"']"
_FIELD_TOKEN = r"[][(){}:\"'#]"
_CLAUSE = r"(?:else|elif|except|finally)\b"
_HEADER_TOKEN = r"[][(){}:]"
_DEFINITION = rf"(?:async[\s\\]+)?(def|class)[\s\\]+({NAME})"
_BODY_INDENT = r"[ \t]*\n(?:[ \t\f]*\n)*(?:[ \t]*\f)*([ \t]+)"
_BINDING_KEYWORD = r"(?:import|from|lazy|if|try|with|for|while|match|async|del)\b"
_MAX_FIELD_DEPTH = 50

UNTERMINATED_STRING = "'"
"""The character that `mask_strings_and_comments` leaves for a quote that is never closed."""


def mask_strings_and_comments(text: str) -> str:
    """Return `text` with comments and string contents replaced by spaces, at the same offsets.

    A string literal keeps its prefix and becomes one double quote followed by spaces.
    """
    pieces: list[str] = []
    position = 0
    # `find` scans for one byte many times as fast as a regular expression does for three.
    find_opener = text.encode("ascii", "replace").translate(_OPENERS_TO_HASH).find
    match_token = _COMMENT_OR_STRING.match
    may_nest = True
    while (start := find_opener(_HASH, position)) >= 0 and (match := match_token(text, start)):
        end = match.end()
        if may_nest and text[start - 1] in "fFrRtT" and text[start] != "#":
            nested_end = _find_string_end(text, match, 0)
            # An unclosed field is scanned to the end of the file. Repeating that is quadratic.
            end, may_nest = nested_end or end, nested_end is not None
        placeholder = " " if text[start] == "#" else '"' if end - start > 1 else UNTERMINATED_STRING
        pieces += (text[position:start], placeholder.ljust(end - start))
        position = end
    return "".join([*pieces, text[position:]])


def _find_string_end(text: str, match: re.Match[str], level: int) -> int | None:
    """Return the end offset of the string literal that starts at `match`, or None if unclosed.

    Since Python 3.12, a replacement field of an f-string may contain the enclosing quote, so
    `match.end()` can be too early. `level` is the number of enclosing replacement fields.
    """
    start = match.start()
    if len(match[0]) > 1 and _SIMPLE_FIELDS.fullmatch(match[0]):
        return match.end()
    prefix = compile_pattern(r"(?i)(?<!\w)(?:[ft]r?|r[ft])$")
    if not prefix.search(text, max(start - 3, 0), start):
        return match.end()
    quote = text[start] * 3 if text.startswith(text[start] * 3, start) else text[start]
    return _find_fstring_end(text, start + len(quote), quote, level)


def _find_fstring_end(text: str, position: int, closing_delimiter: str, level: int) -> int | None:
    """Return the offset after the `closing_delimiter` of an f-string or format spec, or None.

    The scan starts at `position` and skips replacement fields. `level` is their nesting depth.
    """
    while level < _MAX_FIELD_DEPTH and (
        token := compile_pattern(_FSTRING_TOKEN).search(text, position)
    ):
        if text.startswith(closing_delimiter, token.start()):
            return token.start() + len(closing_delimiter)
        if token[0] != "{":
            position = token.end()
        elif (field_end := _find_field_end(text, token.end(), level + 1)) is None:
            break
        else:
            position = field_end
    return None


def _find_field_end(text: str, start: int, level: int) -> int | None:
    """Return the offset after the `}` of the replacement field at `start`, or None if unclosed."""
    bracket_depth = 0
    position: int | None = start
    while position and (token := compile_pattern(_FIELD_TOKEN).search(text, position)):
        position = token.end()
        if nested_match := _COMMENT_OR_STRING.match(text, token.start()):
            position = (
                nested_match.end()
                if token[0] == "#"
                else _find_string_end(text, nested_match, level)
            )
        elif bracket_depth == 0 and token[0] in ":}":
            return position if token[0] == "}" else _find_fstring_end(text, position, "}", level)
        else:
            bracket_depth += (token[0] in "([{") - (token[0] in ")]}")
    return None


def count_open_brackets(code: str) -> int:
    """Return the number of opening brackets in `code` minus the number of closing brackets."""
    count = code.count
    return count("(") + count("[") + count("{") - count(")") - count("]") - count("}")


def split_statements(masked: str, start: int, end: int, indent: str) -> list[tuple[int, int, int]]:
    """Return `(start, header_start, end)` offsets for each statement of a block of `masked`.

    The block extends from `start`, the offset of the newline before it, to `end`, and its
    statements are indented by `indent`. A statement's `start` is at its first decorator, and its
    `header_start` at the first token after the decorators.
    """
    starts: list[list[int]] = []
    bracket_depth, counted_until, is_after_decorator = 0, start, False
    form_feeds = r"(?:[ \t]*\f)*" if masked.find("\f", start, end) >= 0 else ""  # twice as slow
    line_start = compile_pattern(
        rf"\n{form_feeds}{indent}(?=[^\s\\])(?=(def |class )|({_CLAUSE})|)"
    )
    for match in line_start.finditer(masked, start, end):
        is_definition, is_clause = match.groups()
        # No bracket is open at a `def` or `class`, so the preceding text need not be counted.
        bracket_depth = (
            0
            if is_definition
            else bracket_depth + count_open_brackets(masked[counted_until : match.start()])
        )
        counted_until = match.start()
        if bracket_depth > 0 or is_clause or masked[counted_until - 1] == "\\":
            continue
        if is_after_decorator:
            starts[-1][1] = match.end()
        else:
            starts.append([counted_until + 1, match.end()])
        is_after_decorator = masked[match.end()] == "@"
    limits = [*(statement_start for statement_start, _ in starts[1:]), end]
    return [
        (
            statement_start,
            header_start,
            _find_line_end(masked, statement_start + len(masked[statement_start:limit].rstrip())),
        )
        for (statement_start, header_start), limit in zip(starts, limits, strict=False)
    ]


def _find_line_end(masked: str, position: int) -> int:
    return masked.find("\n", position) + 1 or len(masked)


def find_header_end(masked: str, header_start: int, end: int) -> int:
    """Return the offset after the colon that ends the `def` or `class` header, or else `end`."""
    bracket_depth = 0
    for token in compile_pattern(_HEADER_TOKEN).finditer(masked, header_start, end):
        if token[0] == ":" and bracket_depth == 0:
            return token.end()
        bracket_depth += (token[0] in "([{") - (token[0] in ")]}")
    return end


def match_definition(masked: str, header_start: int) -> tuple[str, str]:
    """Return the keyword (`def` or `class`) and name at `header_start`, or two empty strings."""
    match = compile_pattern(_DEFINITION).match(masked, header_start)
    return (match[1], normalize_identifiers(match[2])) if match else ("", "")


def find_body_indent(masked: str, body_start: int, end: int) -> str:
    """Return the indentation of the block at `body_start`, or "" if it is on the header's line."""
    match = compile_pattern(_BODY_INDENT).match(masked, body_start, end)
    return match[1] if match else ""


def extract_binding_text(statement: str) -> str:
    """Return a part of the masked `statement` that includes every name it binds or mutates.

    This is the text before the last top-level `=`, or else the first name, as in `names.append(x)`.
    Imports, compound statements and statements with `;` or `:=` are returned whole.
    """
    statement = statement.lstrip()
    if ";" in statement or ":=" in statement or compile_pattern(_BINDING_KEYWORD).match(statement):
        return statement
    end = counted_until = bracket_depth = 0
    for equals_sign in compile_pattern(r"=(?<![=!]=)(?!=)").finditer(statement):
        bracket_depth += count_open_brackets(statement[counted_until : equals_sign.start()])
        counted_until = equals_sign.start()
        end = end if bracket_depth else counted_until
    first_name = compile_pattern(NAME).search(statement)
    return statement[:end] or (first_name[0] if first_name else "")
