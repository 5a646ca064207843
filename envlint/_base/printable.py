"""Format counts, paths and untrusted text for output, without terminal escapes or extra lines."""

import sys
lazy from unicodedata import category


def escape_unprintable(text: str, keep: str = "") -> str:
    """Return `text` with control, bidirectional and line separator characters escaped.

    Characters in `keep` are not escaped.
    """
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or char in keep else _escape_character(char) for char in text
    )


def decode_path(path: str, errors: str = "backslashreplace") -> str:
    """Return `path` as a UTF-8 locale would decode it, regardless of the current locale.

    `errors` is the codec error handler for bytes that are not valid UTF-8.
    """
    if path.isascii() or sys.platform == "win32":
        return path
    try:
        path.encode()
    except UnicodeEncodeError:
        return path.encode("utf-8", "surrogateescape").decode("utf-8", errors)
    return path


def format_count(count: int, noun: str, plural: str = "") -> str:
    """Return `count` with the singular or plural of `noun`, as in "1 file" or "2 files"."""
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


def _escape_character(char: str) -> str:
    # Spaces, unassigned code points and private-use characters are harmless.
    return char if category(char) in ("Zs", "Cn", "Co") else ascii(char)[1:-1]
