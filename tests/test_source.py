import os
import stat

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envlint._base.disk import WriteError, write_atomically
from envlint._base.source import (
    DecodeError,
    LineIndex,
    decode_source,
    encode_source,
    split_lines,
)


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"", ""),
        (b"a\r\nb\rc\n", "a\r\nb\rc\n"),
        (b"\xef\xbb\xbf# coding: utf-8\n\xc3\xa9", "# coding: utf-8\n\xe9"),
        (b"# coding: latin-1 \xe9\n", "# coding: latin-1 \xe9\n"),
        (b"#!x\r# -*- coding: cp1252 -*-\r\x80", "#!x\r# -*- coding: cp1252 -*-\r\u20ac"),
        (b"x\n# coding: latin-1\n\xc3\xa9", "x\n# coding: latin-1\n\xe9"),
        (b"#\r#\r# coding: latin-1\r\xc3\xa9", "#\r#\r# coding: latin-1\r\xe9"),
    ],
)
def test_decoding_and_encoding_an_edit(data, text):
    assert decode_source(data) == text
    assert encode_source(text + "more", data) == data + b"more"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("x".encode("utf-16"), "UTF-16"),
        ("x".encode("utf-32"), "UTF-32"),
        ("x".encode("utf-16-le"), "null bytes"),
        (b"a\r\nb\r\xe9", "line 3 is not valid utf-8"),
        (b"# coding: ascii\n\xe9", "line 2 is not valid ascii"),
        (b"# coding: klingon\n", "klingon"),
        (b"# coding: hex\n", "coding comment is wrong: .*hex"),
        (b"\xef\xbb\xbf# coding: latin-1\n", "byte order mark"),
    ],
)
def test_undecodable_source_raises_decode_error(data, cause):
    with pytest.raises(DecodeError, match=cause):
        decode_source(data)


def test_duplicate_cp932_encodings_are_preserved():
    first, second = b"\x87\x90", b"\x81\xe0"
    assert first.decode("cp932") == second.decode("cp932")
    data = b"# coding: cp932\n# %s\nold('%s', '%s')\n" % (first, second, first)
    assert encode_source(decode_source(data).replace("old", "new"), data) == data.replace(
        b"old", b"new"
    )


def test_text_that_the_encoding_lacks_is_refused():
    with pytest.raises(WriteError, match="iso-8859-1"):
        encode_source("# coding: latin-1\n\u20ac", b"# coding: latin-1\n")


@settings(derandomize=True, database=None, deadline=None)
@given(st.sampled_from(["utf-8", "cp932", "euc-jp", "utf-7", "latin-1"]), st.binary(max_size=12))
def test_an_edit_keeps_the_other_bytes_or_is_refused(name, noise):
    data = b"# coding: %s\nold\n%s" % (name.encode(), noise)
    try:
        result = encode_source(decode_source(data).replace("old", "new", 1), data)
    except DecodeError, WriteError:
        return
    assert result == data.replace(b"old", b"new", 1)


def test_lines_split_only_at_python_line_endings():
    text = "a\fb\u2028c\r\nd\re\n"
    assert split_lines(text) == ["a\fb\u2028c\r\n", "d\r", "e\n"]
    assert [LineIndex(text).get_position(offset) for offset in (4, 7, 11)] == [
        (1, 5),
        (2, 1),
        (4, 1),
    ]


def test_a_new_file_gets_the_default_permissions_and_replaces_none(tmp_path):
    path, reference = tmp_path / "new", tmp_path / "reference"
    reference.touch()
    write_atomically(str(path), b"first", expected=None)
    assert stat.S_IMODE(path.stat().st_mode) == stat.S_IMODE(reference.stat().st_mode)
    with pytest.raises(WriteError, match="changed"):
        write_atomically(str(path), b"second", expected=None)
    assert (path.read_bytes(), sorted(os.listdir(tmp_path))) == (b"first", ["new", "reference"])


def test_a_file_that_was_deleted_stays_deleted(tmp_path):
    with pytest.raises(WriteError):
        write_atomically(str(tmp_path / "gone"), b"new", expected=b"old")
    assert os.listdir(tmp_path) == []


def test_read_only_file_is_not_overwritten(tmp_path):
    path = tmp_path / "locked"
    path.write_bytes(b"old")
    path.chmod(0o444)
    with pytest.raises(WriteError, match="read-only"):
        write_atomically(str(path), b"new", expected=b"old")
    assert path.read_bytes() == b"old"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may write another's file")
def test_write_as_root_preserves_file_owner(tmp_path):
    path = tmp_path / "theirs"
    path.write_bytes(b"old")
    path.chmod(0o640)
    os.chown(path, 1234, 1234)
    write_atomically(str(path), b"new", expected=b"old")
    assert (path.stat().st_uid, stat.S_IMODE(path.stat().st_mode)) == (1234, 0o640)
