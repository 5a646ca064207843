"""Text searches that let the analysis skip code without parsing it.

The searches over-approximate: no match proves that the code is irrelevant, but a match may be in a
comment or a string.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import cache
lazy from unicodedata import is_normalized, normalize

NAME = r"[^\0-/:-@\[-^`{-\x7f]+"
r"""An identifier as Python tokenizes it: ASCII letters, digits, `_`, and all that is not ASCII.

`\w` omits combining marks, as in Thai. A class with a large range takes milliseconds to compile.
"""
RELATIVE_IMPORT_MARKER = "."
_ASCII_NAME_ALPHABET = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ_abcdefghijklmnopqrstuvwxyz"
_ASCII_NAME_CHARACTERS = frozenset(_ASCII_NAME_ALPHABET)
_ASCII_NAME_SUFFIX = re.compile(r"\w*", re.ASCII)
_IMPORT_CLAUSE = (
    rb"import\b(?:[ \t\f]|\\\r?\n?)*"
    rb"(?:\((?:[^()#]+|#[^\r\n]*)*\)?|(?:[\w\x80-\xff.,* \t\f]+|\\\r?\n?)*)"
)
_IMPORT_BLOCK = rb"%s(?:\s++(?:from [\w.]++ )?%s)*+" % (_IMPORT_CLAUSE, _IMPORT_CLAUSE)
"""An import clause and the plain import statements that follow it."""
_FROM_CLAUSE = re.compile(rb"from\b(?<!\wfrom)(?:[\w.\x80-\xff \t\f]++|\\\r?\n?)*+\Z")
_NAME_SEPARATORS = bytes(
    byte if byte > 0x7F or chr(byte) in _ASCII_NAME_CHARACTERS else ord(" ") for byte in range(256)
)
"""A table for `bytes.translate` that replaces all but the characters of names with spaces."""
_COMMON_STEMS = ("nv", "cwd", "chdir", "isolat", "Temp", "Patch", "Replace", "fakefs")
"""Substrings that several names of the library table share. Each costs one scan of a text."""
_MAX_FROM_CLAUSE_LENGTH = 300
_ALIAS_STATEMENT = r"[ \t]*(?:return|yield|[^=(\n]+=)[ \t]*[\w.]+(?:\(\))?[ \t]*(?:[#\r\n]|\Z)"
_READ = (
    r"environb?\.(?:get|copy|items|keys|values)\("
    r"|(?:(?<= in os\.)|(?<=\*\*os\.)|(?<=[ (]dict\(os\.))environ[,:)}\n]"
    r"|\w+\[[^][\n#]*\](?: [=!]=| is | not in |[.[])"
)
_EXPRESSION_PREFIX = r"[ \t]*(?:assert |return |if |self\.assert\w*\()[^;:]*\Z"
_ASSIGNED_VALUE = r"[ \t]*[\w.]+ = [^=;\\\n]*[])]\n"
_WITH_HEADER = r"[ \t]*with (?:[\w.]*(?<!os)\.)?(\w+)\([^()#\n]*\)(?: as \w+)?:"
_FSTRING_PREFIXES = ("f", "t", "fr", "tr")
_PATCH_DICT_PREFIX = r"""\n[ \t]*{}(?:mock\.)?patch\.dict\(\s*["']?os\.\Z"""
_MAX_PATCH_DICT_PREFIX_LENGTH = 100
_MANUAL_PATCH_START = r"\)[\s\\]*\.[\s\\]*(?:start|__enter__)\b"
_CUSTOM_MONKEYPATCH_PATTERNS = (
    r"MonkeyPatch(?![,)])|MonkeyPatch(?<!: MonkeyPatch)(?<!: pytest.MonkeyPatch)",
    r"monkeypatch(?=[^.,):]|[,:][^()\n]*=|\)[^:\n]*=)|monkeypatch(?<=as monkeypatch)",
)
_RENAME_SUFFIX = r"[\s\\]+as\b|[ \t)]*(?:[#;\r\n]|\Z)"
_STAR_IMPORT = r"import[\s\\]*\*"


@cache
def compile_pattern[TextT: (str, bytes)](pattern: TextT) -> re.Pattern[TextT]:
    """Compile `pattern` on first use. A run without findings needs few of the patterns."""
    return re.compile(pattern)


def normalize_identifiers(text: str) -> str:
    """Return `text` in NFKC form, which Python applies to identifiers before comparing them."""
    if text.isascii():
        return text
    lines = text.split("\n")  # Most lines are ASCII, and `isascii` is faster than `normalize`.
    return "\n".join([line if line.isascii() else normalize("NFKC", line) for line in lines])


def may_normalize_to_ascii(data: bytes) -> bool:
    """Return whether the source `data` may spell an ASCII name with other characters."""
    if data.isascii():
        return False
    characters = data.translate(None, bytes(range(128))).decode("utf-8", "replace")
    return "\ufffd" in characters or not is_normalized("NFKC", characters)


def extract_words(text: str) -> frozenset[str]:
    if text.isascii():  # Several times as fast as the regular expression.
        return frozenset(text.encode().translate(_NAME_SEPARATORS).decode().split())
    return frozenset(re.findall(NAME, normalize_identifiers(text)))


def find_substring_offsets(word: str, text: str) -> Iterator[int]:
    offset = text.find(word)
    while offset >= 0:
        yield offset
        offset = text.find(word, offset + 1)


def find_word_offsets(word: str, text: str) -> list[int]:
    """Return the offsets of `word` in `text` that adjoin no ASCII letter, digit or underscore."""
    offsets, length = [], len(word)
    offset = text.find(word)
    while offset >= 0:
        end = offset + length
        if (
            text[end : end + 1] not in _ASCII_NAME_CHARACTERS
            and text[offset - 1 : offset] not in _ASCII_NAME_CHARACTERS
        ):
            offsets.append(offset)
        offset = text.find(word, offset + 1)
    return offsets


@cache
def _select_stems(words: frozenset[str]) -> set[str]:
    """Return the first of `_COMMON_STEMS` in each of `words`, or else the word itself."""
    stems = {
        next((stem for stem in _COMMON_STEMS if stem in word and word.isascii()), word)
        for word in words
    }
    # "nv" also matches `convert` and `invalid`, so it is used only if some word has "Env".
    is_lowercase = all("env" in word for word in words if "nv" in word)
    return {"env" if stem == "nv" and is_lowercase else stem for stem in stems}


def _iter_word_spans(words: frozenset[str], text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each of `words` in `text`, with one scan for each stem."""
    max_length = max(map(len, words), default=0)
    for stem in _select_stems(words):
        for offset in find_substring_offsets(stem, text):
            prefix = text[max(offset - max_length, 0) : offset]
            start = offset - len(prefix) + len(prefix.rstrip(_ASCII_NAME_ALPHABET))
            suffix = _ASCII_NAME_SUFFIX.match(text, offset + len(stem), offset + max_length + 1)
            if suffix and text[start : suffix.end()] in words:
                yield start, suffix.end()


def find_offsets_of_words(words: frozenset[str], text: str) -> list[int]:
    """Return `find_word_offsets` of all `words`, in no particular order."""
    return [start for start, _ in _iter_word_spans(words, text)]


def find_mutated_name_offsets(substring: str, text: str, methods: Iterable[str]) -> Iterator[int]:
    """Yield the offsets of `substring` in names of `text` that may be mutated, ignoring case.

    A name may be mutated if `[`, `|=` or one of `methods` follows it, as in `my_env["A"]` or
    `my_env.update(...)`. `substring` must be lowercase.
    """
    lowercase_text = text.encode("ascii", "replace").lower()  # preserves offsets
    gap = r"(?:[\s\\)]|#[^\n]{,400}+\n){,400}+"
    write_pattern = (
        rf"{substring}[\w?]{{,200}}{gap}(?:[\[#]|\|=|\.{gap}(?:#|(?:{'|'.join(methods)})\b))"
    )
    return (match.start() for match in re.finditer(write_pattern.encode(), lowercase_text))


def find_escape_offsets(text: str, words: frozenset[str]) -> Iterator[int]:
    """Yield the offsets in `text` where one of `words` may escape under another name.

    `env = os.environ` and `f(os.chdir)` escape. Calls, subscripts, attribute accesses, `x in
    os.environ`, `dict(os.environ)` and `**os.environ` do not. A capitalized word is a class, whose
    instance escapes, so it matches only where it is called.
    """
    for offset, end in _iter_word_spans(words, text):
        next_character = text[end : end + 1]
        is_class = text[offset].isupper()
        is_used = next_character != "(" if is_class else next_character in ("(", "[", ".", '"', "'")
        if not is_used and not text.endswith((" in os.", "dict(os.", "**os."), 0, offset):
            yield offset


def is_in_alias_statement(text: str, offset: int) -> bool:
    """Return whether the line at `offset` assigns, returns or yields a dotted name or `name()`."""
    return bool(compile_pattern(_ALIAS_STATEMENT).match(text, text.rfind("\n", 0, offset) + 1))


def exclude_reads_and_patches(text: str, offsets: list[int]) -> Iterator[int]:
    """Yield the `offsets` in `text`, except those of an `environ` that cannot leak there.

    Excluded are plain reads of any mapping, and `patch.dict(os.environ)` as a decorator or `with`
    item. A `with` item is kept if `text` also calls `.start()` or `.__enter__()` on a call.
    """
    is_with_safe = "patch.dict(" in text and not re.search(_MANUAL_PATCH_START, text)
    search_patch_prefix = re.compile(
        _PATCH_DICT_PREFIX.format("(?:@|with )" if is_with_safe else "@")
    ).search
    for offset in offsets:
        is_whole_argument = text.startswith(
            ("environ,", "environ)", 'environ"', "environ'"), offset
        )
        is_patched = is_whole_argument and search_patch_prefix(
            text, max(offset - _MAX_PATCH_DICT_PREFIX_LENGTH, 0), offset
        )
        if not is_patched and not _is_read(text, offset):
            yield offset


def _is_read(text: str, offset: int) -> bool:
    """Return whether the mapping whose name has the character at `offset` is only read there."""
    if compile_pattern(_READ).match(text, offset):
        return True
    suffix = _ASCII_NAME_SUFFIX.match(text, offset)
    if not suffix or not text.startswith("[", end := suffix.end()):
        return False
    line_start = text.rfind("\n", 0, offset) + 1
    return bool(compile_pattern(_EXPRESSION_PREFIX).match(text, line_start, end)) or bool(
        compile_pattern(_ASSIGNED_VALUE).match(text, line_start)
    )


def is_entered_by_with(text: str, offset: int) -> bool:
    """Return whether the name at `offset` is called for the only item of a `with` statement."""
    line_start = text.rfind("\n", 0, offset) + 1
    match = compile_pattern(_WITH_HEADER).match(text, line_start)
    return bool(match and match.start(1) == offset)


def is_inert_text(text: str, masked: str, offset: int) -> bool:
    """Return whether the name at `offset` is in a comment or a string, and names no patch target.

    `masked` is `text` after `outline.mask_strings_and_comments`.
    """
    suffix = _ASCII_NAME_SUFFIX.match(text, offset)
    if masked[offset] != " " or not suffix or text.startswith(("'", '"'), suffix.end()):
        return False
    quote = masked.rfind('"', 0, offset)
    is_formatted = quote > 0 and masked[max(quote - 2, 0) : quote].lower().endswith(
        _FSTRING_PREFIXES
    )
    return not (is_formatted and masked[quote + 1 : offset + 1].isspace())


def find_custom_monkeypatch_offsets(text: str) -> Iterator[int]:
    """Yield the offsets where `text` may create a `MonkeyPatch` or bind the name `monkeypatch`.

    pytest undoes only the changes of its own `monkeypatch` fixture, so these instances can leak.
    """
    return (
        match.start()
        for pattern in _CUSTOM_MONKEYPATCH_PATTERNS
        for match in re.finditer(pattern, text)
    )


def find_star_import_offsets(text: str) -> Iterator[int]:
    return (match.start() for match in re.finditer(_STAR_IMPORT, text))


def may_contain_name(data: bytes, names: Iterable[str]) -> bool:
    """Return whether the source `data` may contain one of `names`; "*" means a star import.

    A non-ASCII name always matches, because the file may use another encoding or Unicode form.
    """
    for name in names:
        if name == "*":
            if b"*" in data and re.search(_STAR_IMPORT.encode(), data):
                return True
        elif name.encode("utf-8", "surrogatepass") in data or not name.isascii():
            return True
    return False


def may_define(data: bytes, names: Collection[str]) -> bool:
    """Return whether the source `data` may have a `def` or `class` for one of `names`."""
    if not names or not all(map(str.isascii, names)):
        return bool(names)
    pattern = rf"(?:def|class)[\s\\]+(?:{'|'.join(sorted(names))})\b"
    return may_contain_name(data, names) and re.search(pattern.encode(), data) is not None


def may_rename(data: bytes, name: str) -> bool:
    """Return whether the source `data` may have `name as other` or `other = name`."""
    if not name.isascii():
        return True
    text = data.decode("latin-1")
    return any(
        compile_pattern(_RENAME_SUFFIX).match(text, offset + len(name))
        for offset in find_word_offsets(name, text)
    )


def find_import_statements(data: bytes, pattern: bytes = _IMPORT_CLAUSE) -> Iterator[bytes]:
    """Yield the text of each import statement in `data`, including any in strings or comments.

    `pattern` matches from the keyword `import` to the end of the text to yield.
    """
    end, match_clause = 0, compile_pattern(pattern).match
    # `find` scans several times as fast as a regular expression does.
    while (offset := data.find(b"import", end)) >= 0:
        if not (match := match_clause(data, offset)):
            end = offset + 1
            continue
        end, earliest = match.end(), max(offset - _MAX_FROM_CLAUSE_LENGTH, 0)
        line_start = data.rfind(b"\n", earliest, offset)
        is_continued = line_start < 0 or b"\\" in data[max(line_start - 2, 0) : line_start]
        from_clause = _FROM_CLAUSE.search(data, earliest if is_continued else line_start, offset)
        yield data[from_clause.start() if from_clause else offset : end]


def find_import_words(data: bytes) -> set[str]:
    """Return a superset of the identifiers in the import statements of the source `data`.

    The set includes `RELATIVE_IMPORT_MARKER` if an import is relative, and "*" for a star import.
    If `data` mentions `pytest_plugins`, which names modules in strings, all its words are returned.
    """
    statements = b" ".join(find_import_statements(data, _IMPORT_BLOCK))
    names = (data if b"pytest_plugins" in data else statements).translate(_NAME_SEPARATORS)
    words = set(normalize_identifiers(names.decode("utf-8", "replace")).split())
    if re.search(rb"from[\s\\]*\.", statements):
        words.add(RELATIVE_IMPORT_MARKER)
    if b"*" in statements:
        words.add("*")
    return words
