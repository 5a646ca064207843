"""`--diff` output: exact bytes in a pipe, for `patch -p0`, and escaped text on a terminal."""

import io
import os
from collections.abc import Iterator
from difflib import diff_bytes, unified_diff

from envlint._base.printable import escape_unprintable
from envlint._cli.terminal import OutputStream
from envlint._facade import CheckReport

_STYLES = {"+": ["green"], "-": ["red"], "@": ["cyan"]}


def print_diffs(stream: OutputStream, report: CheckReport) -> None:
    before, after = report.original_contents, report.fixed_contents
    # Print one diff per real file. The last path wins, so a symlink is used only if needed.
    symlinks_first = sorted(after, key=lambda path: (os.path.islink(path), path), reverse=True)
    for path in sorted({os.path.realpath(path): path for path in symlinks_first}.values()):
        lines = list(
            _iter_diff_lines(
                _format_header_path(report.get_relative_path(path)), before[path], after[path]
            )
        )
        if not (stream.is_terminal or stream.has_color):
            stream.write_bytes(b"".join(lines))
            continue
        for index, line in enumerate(lines):
            text = line.decode("utf-8", "backslashreplace").rstrip("\r\n")
            styles = ["bold"] if index < 2 else _STYLES.get(text[:1], [])
            stream.print(stream.apply_style(escape_unprintable(text, keep="\t"), *styles))


def _iter_diff_lines(label: bytes, before: bytes, after: bytes) -> Iterator[bytes]:
    # For `patch` and git, only LF ends a line.
    old, new = io.BytesIO(before).readlines(), io.BytesIO(after).readlines()
    for line in diff_bytes(unified_diff, old, new, label, label):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def _format_header_path(path: str) -> bytes:
    """Return `path` for a diff header, quoted as git does if it has special characters."""
    name = os.fsencode(path.replace(os.sep, "/"))
    special_bytes = {byte for byte in name if byte < 32 or byte in b'"\\\x7f'}
    if special_bytes:
        quoted = (b"\\%03o" % byte if byte in special_bytes else bytes([byte]) for byte in name)
        return b'"' + b"".join(quoted) + b'"'
    return name + b"\t" if b" " in name else name
