"""Decode Python source, index its lines, and encode an edit without changing the other bytes."""

import codecs
import io
from bisect import bisect_right
from itertools import accumulate
lazy import tokenize
lazy from difflib import SequenceMatcher

from envlint._base.disk import WriteError


class DecodeError(ValueError):
    """The bytes are not valid Python source. The message states the cause."""

    def __init__(self, cause: str, line: int = 1) -> None:
        super().__init__(cause)
        self.line = line


def split_lines(text: str) -> list[str]:
    """Split `text` at CR, LF and CRLF only, as Python's parser does, keeping the line endings."""
    return io.StringIO(text, newline="").readlines()


def decode_source(data: bytes) -> str:
    """Decode `data`, removing a byte order mark and keeping line endings. Raises `DecodeError`."""
    if b"\0" in data:
        line = len(data[: data.index(b"\0") + 1].splitlines())
        raise DecodeError(
            "it contains null bytes; if it is UTF-16 or UTF-32, save it as UTF-8", line
        )
    try:
        return data.decode(_detect_encoding(data))
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        advice = "; save it as UTF-8 or declare its encoding" if error.encoding == "utf-8" else ""
        raise DecodeError(f"line {line} is not valid {error.encoding}{advice}", line) from None
    except (SyntaxError, LookupError, UnicodeError) as error:
        has_bom = data.startswith(codecs.BOM_UTF8)
        cause = "it has a UTF-8 byte order mark" if has_bom else str(error).partition(";")[0]
        raise DecodeError(f"its coding comment is wrong: {cause}") from None


def encode_source(text: str, original: bytes) -> bytes:
    """Encode `text`, an edited `decode_source(original)`, keeping every unedited byte.

    Raise `WriteError` if the encoding of `original` makes that impossible.
    """
    encoding = _detect_encoding(original)
    original_text = original.decode(encoding)
    if text == original_text:
        return original
    message = f"the fixed text cannot be saved in {encoding} without other changes"
    try:
        is_reversible = original_text.encode(encoding) == original
        data = (
            text.encode(encoding)
            if is_reversible
            else _encode_preserving_bytes(text, original, encoding)
        )
        if decode_source(data) == text:
            return data
    except ValueError as error:
        raise WriteError(message) from error
    raise WriteError(message)


def _detect_encoding(data: bytes) -> str:
    # Python accepts invalid UTF-8 in the first two lines, but `tokenize` does not.
    bom = codecs.BOM_UTF8 if data.startswith(codecs.BOM_UTF8) else b""
    first_lines = b"\n".join(data.removeprefix(bom).split(b"\n", 2)[:2]).decode("ascii", "replace")
    if "coding" not in first_lines:
        return "utf-8-sig" if bom else "utf-8"
    lines = iter((bom + first_lines.encode("ascii", "replace")).splitlines(keepends=True))
    return tokenize.detect_encoding(lines.__next__)[0]


def _encode_preserving_bytes(text: str, original: bytes, encoding: str) -> bytes:
    """Encode `text`, reusing the byte sequences that `original` has for its characters.

    In encodings such as cp932 a character has several byte sequences, so `str.encode` could change
    bytes outside the edits.
    """
    old_bytes = original.splitlines(keepends=True)
    old = [line.decode(encoding) for line in old_bytes]
    new = split_lines(text)
    pieces = []
    file_sequences = _map_byte_sequences(original, encoding)
    for tag, start, end, new_start, new_end in SequenceMatcher(None, old, new).get_opcodes():
        block = b"".join(old_bytes[start:end])
        if tag == "equal":
            pieces.append(block)
            continue
        # Edits add only ASCII, so other characters come from the original, usually in order.
        block_sequences = _map_byte_sequences(block, encoding)
        for char in "".join(new[new_start:new_end]):
            if block_sequences.get(char):
                pieces.append(block_sequences[char].pop(0))
            else:
                pieces.append(
                    file_sequences[char][0] if char in file_sequences else char.encode(encoding)
                )
    return b"".join(pieces)


def _map_byte_sequences(data: bytes, encoding: str) -> dict[str, list[bytes]]:
    """Map each character in `data` to the bytes of each of its occurrences, in order."""
    decoder = codecs.getincrementaldecoder(encoding)()
    sequences: dict[str, list[bytes]] = {}
    start = 0
    for end in range(1, len(data) + 1):
        if char := decoder.decode(data[end - 1 : end]):
            sequences.setdefault(char, []).append(data[start:end])
            start = end
    return sequences


class LineIndex:
    """The lines of a text. Lines and columns start at 1, and columns count characters."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._lines = split_lines(text)
        if not text or text.endswith(("\r", "\n")):
            self._lines.append("")
        self._line_offsets = [0, *accumulate(map(len, self._lines[:-1]))]

    def get_position(self, offset: int) -> tuple[int, int]:
        """Return the (line, column) of the character `offset`."""
        line = bisect_right(self._line_offsets, offset)
        return line, offset - self._line_offsets[line - 1] + 1

    def get_offset(self, line_number: int) -> int:
        """Return the character offset at which the line starts."""
        return self._line_offsets[min(line_number, len(self._line_offsets)) - 1]

    def get_line(self, line_number: int) -> str:
        """Return the line without its line ending, or "" if `line_number` is out of range."""
        return (
            self._lines[line_number - 1].rstrip("\r\n")
            if 0 < line_number <= len(self._lines)
            else ""
        )
