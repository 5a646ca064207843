"""Limits that bound the time, memory and stack use of LibCST and the analysis.

The size limits are several times the largest values measured in real code, which docs/limits.md
lists. `MAX_BRACKETS` is CPython's own limit.
"""

import re
from collections.abc import Iterable
from itertools import islice

MAX_CHARACTERS = 4_000_000
MAX_TOKENS = 500_000
MAX_DEFINITION_TOKENS = 100_000
MAX_BRACKETS = 200
MAX_OPERATORS = 2_000
MAX_ELIFS = 500
MAX_CALL_DEPTH = 100
MAX_STEPS_PER_EXECUTION = 250_000
"""Interpreter steps for one test or fixture and one resource. Path explosion hits this first."""
MAX_STEPS = 1_000_000
STEPS_PER_OWNER = 20_000
"""Steps that each test or fixture adds to the remaining budget, which `MAX_STEPS` caps."""

_UTF8_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_TOKEN = r"\w+|[^\w \t]"
_MASKED_FSTRING = r'[fFtT][rR]?(" +)'
_NESTING_TOKEN = r"\\\n|[][(){},;:\n]|[-+*/%@&|^~.]|\b(?:and|or|not|if|for|lambda|await)\b"


class NotAnalyzed(Exception):
    """Raised when a file cannot be parsed or exceeds a limit. Reported as ENV901 at `line`."""

    def __init__(self, cause: str, line: int = 1, path: str | None = None) -> None:
        super().__init__(cause)
        self.cause, self.line, self.path = cause, line, path


class UnparsableCode(NotAnalyzed):
    """Raised when LibCST rejects a definition, which may be valid Python."""


class ResourcesExhausted(NotAnalyzed):
    """Raised when the system has no memory or thread left. Another run may succeed."""


def has_too_many_characters(data: bytes) -> bool:
    """Return whether the UTF-8 source `data` exceeds `MAX_CHARACTERS`, without decoding it."""
    return len(data) > MAX_CHARACTERS < len(data.translate(None, _UTF8_CONTINUATION_BYTES))


def has_more_tokens(limit: int, text: str, masked: str) -> bool:
    """Return whether `text` has more than `limit` tokens.

    `masked` is `text` after `outline.mask_strings_and_comments`. A word, a punctuation character, a
    newline and a string literal each count as one token. The contents of an f-string count as code.
    """
    if len(text) <= limit:
        return False
    return _has_more_items(
        limit, re.finditer(_TOKEN, " ".join([masked, *_find_fstrings(text, masked)]))
    )


def _find_fstrings(text: str, masked: str) -> list[str]:
    """Return the f-string and t-string literals of `text`, located through its mask `masked`."""
    return [text[slice(*match.span(1))] for match in re.finditer(_MASKED_FSTRING, masked)]


def _has_more_items(limit: int, items: Iterable[object]) -> bool:
    return next(islice(items, limit, None), None) is not None


def describe_exceeded_limit(text: str, masked: str) -> str | None:
    """Return a message for the first size limit that the definition `text` exceeds, or None.

    `masked` is `text` after `outline.mask_strings_and_comments`. Call this before passing `text` to
    LibCST, whose recursive parser can overflow the stack and crash the process.
    """
    if has_more_tokens(MAX_DEFINITION_TOKENS, text, masked):
        return f"a definition exceeds the limit of {MAX_DEFINITION_TOKENS:,} tokens"
    if masked.count("elif") > MAX_ELIFS and _has_more_items(
        MAX_ELIFS, re.finditer(r"\belif\b", masked)
    ):
        return f"a definition has more than {MAX_ELIFS:,} elif branches"
    if len(masked) <= MAX_OPERATORS and sum(map(masked.count, "([{")) <= MAX_BRACKETS:
        return None
    bracket_depth, operator_count = _measure_nesting(masked)
    if bracket_depth > MAX_BRACKETS:
        return f"brackets are nested more than {MAX_BRACKETS} deep"
    fstring_operator_counts = (
        _measure_nesting(fstring)[1] for fstring in _find_fstrings(text, masked)
    )
    if max([operator_count, *fstring_operator_counts]) > MAX_OPERATORS:
        return f"an expression chains more than {MAX_OPERATORS:,} operations"
    return None


def _measure_nesting(code: str) -> tuple[int, int]:
    """Return the maximum bracket depth and the longest operator chain in `code`.

    A chain counts the operators, attribute accesses and opening brackets of one expression,
    including those of the enclosing expressions. It estimates the depth of the syntax tree.
    """
    chain_lengths = [0]
    lambda_levels: set[int] = set()  # Levels at which a comma separates lambda parameters.
    max_depth = max_chain_length = 0
    for token in re.findall(_NESTING_TOKEN, code):
        level = len(chain_lengths)
        if token in "([{":
            chain_lengths[-1] += 1
            chain_lengths.append(chain_lengths[-1])
            max_depth = max(max_depth, level)
        elif token in ")]}":
            del chain_lengths[max(level - 1, 1) :]
        elif token == ":":
            lambda_levels.discard(level)
        elif token in ",;" or (token == "\n" and level == 1):
            if level not in lambda_levels:
                chain_lengths[-1] = chain_lengths[-2] if level > 1 else 0
        elif token[-1] != "\n":
            chain_lengths[-1] += 1
            if token == "lambda":
                lambda_levels.add(level)
        max_chain_length = max(max_chain_length, chain_lengths[-1])
    return max_depth, max_chain_length
