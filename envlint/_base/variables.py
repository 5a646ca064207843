"""Environment variables: compare their names as `os.environ` does, and parse dotenv files."""

import os
import re

IGNORE_CASE = os.name == "nt"
_ASSIGNMENT_PATTERN = r"""(?mx)
    ^[ \t]* (?:export[ \t]+)? (?P<name>[^=\#\s]+) [ \t]* = [ \t]*
    (?: '(?P<single>(?:\\'|[^'])*)' | "(?P<double>(?:\\"|[^"])*)" | (?P<bare>[^\n]*) )
"""


def normalize_name(name: str) -> str:
    """Return the comparison key of `name`. Messages and stored data keep the original case."""
    return name.upper() if IGNORE_CASE else name


def get_case_variants(name: str) -> list[str]:
    """Return `name` and, on Windows, its common case variants, for a text search."""
    variants = (name.upper(), name.lower(), name.title()) if IGNORE_CASE else ()
    return list(dict.fromkeys((name, *variants)))


def parse_dotenv(text: str) -> dict[str, str | None]:
    """Return the value of each variable that `text` assigns.

    The value is None if it has an escape or a `${NAME}` reference, which are not evaluated.
    """
    variables: dict[str, str | None] = {}
    for match in re.finditer(_ASSIGNMENT_PATTERN, re.sub(r"\r\n?", "\n", text)):
        value = match["single"] or match["double"] or ""
        if match["bare"]:
            value = re.sub(r"\s+#.*", "", match["bare"]).rstrip()
        variables[match["name"]] = None if "${" in value or "\\" in value else value
    return variables
