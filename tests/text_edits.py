"""Apply envlint's edits as a client would, with no code of envlint's."""

import io


def split_lines(text):
    """Split `text` at CR, LF and CRLF only, and keep the line endings."""
    return io.StringIO(text, newline="").readlines()


def apply_edits(source, edits):
    """Return `source` with the `(start, end, text)` edits applied. Offsets count characters."""
    pieces, offset = [], 0
    for start, end, text in sorted(edits, key=lambda edit: edit[:2]):
        assert start >= offset, f"edits overlap at offset {start}"
        pieces += [source[offset:start], text]
        offset = end
    return "".join(pieces) + source[offset:]
