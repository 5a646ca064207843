"""Path patterns with ruff's semantics: `*` matches `/`, and a bare name matches at any depth."""

import os
import re
from functools import cache

from envlint._base.printable import decode_path

_TOKEN_PATTERN = r"(?s)/\*\*(?=/)|\*+|\[[!^]?\]?[^\]]*\]|."


class PathPatterns:
    def __init__(self, directory: str, patterns: tuple[str, ...]) -> None:
        self._prefix = _normalize_separators(directory).rstrip("/") + "/"
        self._name_regex = _compile_alternatives(
            [_normalize_separators(pattern).rstrip("/") for pattern in patterns]
        )
        self._path_regex = _compile_alternatives(
            [anchor_pattern(pattern, directory) for pattern in patterns]
        )

    def matches_path(self, path: str) -> bool:
        """Return whether a pattern matches `path` or its basename."""
        path = _normalize_separators(path)
        return bool(
            self._name_regex.fullmatch(path.rpartition("/")[2]) or self._path_regex.fullmatch(path)
        )

    def matches_path_or_parent(self, path: str) -> bool:
        """Return whether a pattern matches `path` or one of its parent directories."""
        path = _normalize_separators(path)
        if self.matches_path(path):
            return True
        while path := path.rpartition("/")[0]:
            # A bare name must not match a directory above the project, such as `/build`.
            if (
                self.matches_path(path)
                if path.startswith(self._prefix)
                else self._matches_absolute_path(path)
            ):
                return True
        return False

    def _matches_absolute_path(self, path: str) -> bool:
        return bool(self._path_regex.fullmatch(path))


@cache
def compile_patterns(directory: str, patterns: tuple[str, ...]) -> PathPatterns:
    return PathPatterns(directory, patterns)


def anchor_pattern(pattern: str, directory: str) -> str:
    """Return `pattern` made absolute against `directory`, whose glob characters are escaped."""
    literal = "".join(f"[{char}]" if char in "*?[{}," else char for char in directory)
    return _normalize_separators(os.path.normpath(os.path.join(literal, pattern)))


def rebase_pattern(pattern: str, origin: str, directory: str) -> str:
    """Convert `pattern`, which is relative to `origin`, for use from `directory`."""
    if origin == directory or "/" not in pattern.rstrip("/"):
        return pattern
    negation = "!" if pattern.startswith("!") else ""
    return negation + anchor_pattern(pattern.removeprefix("!"), origin)


def find_pattern_error(pattern: str) -> str | None:
    """Return why `pattern` is invalid, or None if it is valid."""
    if not pattern:
        return "it is empty"
    if "[" in pattern or "{" in pattern:
        try:
            _compile_alternatives([pattern])
        except re.error:
            return "a bracket or brace is not closed, or a range is reversed"
    return None


def _normalize_separators(path: str) -> str:
    return decode_path(path, "surrogateescape").replace(os.sep, "/")


def _compile_alternatives(patterns: list[str]) -> re.Pattern[str]:
    return re.compile(
        "|".join(f"(?:{_translate_to_regex(pattern)})" for pattern in patterns), re.DOTALL
    )


def _translate_to_regex(pattern: str) -> str:
    pieces = []
    brace_depth = 0
    for token in re.findall(_TOKEN_PATTERN, pattern):
        if token == "/**":
            pieces.append("(?:/.*)?")
        elif token[0] == "*":
            pieces.append(".*")
        elif token == "?":
            pieces.append(".")
        elif token[0] == "[" and len(token) > 2:
            is_negated = token[1] in "!^"
            members = re.escape(token[2:-1] if is_negated else token[1:-1]).replace("\\-", "-")
            pieces.append(f"[^{members}]" if is_negated else f"[{members}]")
        elif token == "{":
            brace_depth += 1
            pieces.append("(?:")
        elif token == "}" and brace_depth:
            brace_depth -= 1
            pieces.append(")")
        elif token == "," and brace_depth:
            pieces.append("|")
        else:
            pieces.append(re.escape(token))
    return "".join(pieces)
