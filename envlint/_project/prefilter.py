"""Decide cheaply whether a file needs the analysis: by a byte search, then by its facts."""

import os
import re
from collections.abc import Sequence
from functools import cache, cached_property
from typing import NamedTuple

from envlint._base.rules import RuleCode
from envlint._base.source import DecodeError, decode_source
from envlint._library_specs.lookup import LibrarySpecs, compute_stems
from envlint._project.alias_index import AliasIndex
from envlint._project.files import DependencyKey
from envlint._project.test_paths import ProjectLayout
from envlint._project.write_names import ALIAS_STEM, WRITING_GUARDS, Aliases, NamedPatch
from envlint._syntax.byte_search import (
    find_import_words,
    may_contain_name,
    may_define,
    may_normalize_to_ascii,
    normalize_identifiers,
)
lazy from envlint._project.aliases import find_alias_users
lazy from envlint._project.changes import iter_writing_nodes
lazy from envlint._project.overlapping_patches import find_overlapping_nodes
lazy from envlint._syntax.limits import NotAnalyzed, has_too_many_characters
lazy from envlint._syntax.module_cache import cache_module, peek_module
lazy from envlint._syntax.modules import Module

_DEFERRING_WORDS = (b"enter_context", b"enterContext", b"addCleanup", b"addfinalizer", b"mocker")
_TEST_CASE_WORDS = (b"Test", b"setUp", b"tearDown")
_MONKEYPATCH_WORDS = (b"monkeypatch", b".setenv(", b".delenv(")


class PrefilterResult(NamedTuple):
    needs_analysis: bool
    """False if the file certainly has no finding."""
    may_leak: bool = False
    """Whether the text has a sign of a write. A `noqa` comment also needs the analysis."""
    aliases: Aliases = Aliases()
    """The names through which other files give this one a resource."""
    dependency_keys: Sequence[DependencyKey] = ()
    """The queries about other files on which this result depends."""


_NOT_TEST_CODE = PrefilterResult(needs_analysis=False)


class Prefilter:
    """Rules out most files without LibCST. With `shortcuts=False`, all test code passes."""

    def __init__(self, layout: ProjectLayout, aliases: AliasIndex, *, shortcuts: bool) -> None:
        self._layout, self._aliases, self._shortcuts = layout, aliases, shortcuts
        self._checks_noqa = RuleCode.UNUSED_NOQA in layout.settings.enabled
        self._leaking_sources: dict[str, tuple[bytes, Aliases]] = {}
        """The last input of each file that may leak, which its check filters again."""

    def is_quick_to_check(self, path: str) -> bool:
        """Return whether `path` passed only for a context manager, whose summary is shared."""
        if path not in self._leaking_sources:
            return False
        data, aliases = self._leaking_sources[path]
        return bool(aliases.managers) and not may_leak(
            path, data, self._layout.known, aliases._replace(managers=frozenset())
        )

    def filter_file(self, path: str, data: bytes) -> PrefilterResult:
        """Return the result for `data` as the content of `path`."""
        if not self._layout.may_be_test_code(path) and not may_define_tests(path, data):
            return _NOT_TEST_CODE
        aliases, dependency_keys = self._aliases.find_aliases(path, data)
        is_known = self._leaking_sources.get(path) == (data, aliases)
        is_leaking = is_known or may_leak(path, data, self._layout.known, aliases)
        if is_leaking:
            self._leaking_sources[path] = data, aliases
        has_noqa = self._checks_noqa and b"ENV" in data and b"noqa" in data.lower()
        needs_analysis = is_leaking or has_noqa or not self._shortcuts
        return PrefilterResult(needs_analysis, is_leaking, aliases, dependency_keys)


def may_leak(path: str, data: bytes, known: LibrarySpecs, aliases: Aliases) -> bool:
    """Return whether the source `data` may leak a resource. False is certain.

    If it may, the outlined module is cached for the analysis.
    """
    source = _Source(path, data, known)
    if source.may_write() or source.may_use_alias(aliases) or source.may_overlap(aliases):
        if source.module:
            cache_module(source.module)
        return True
    return False


@cache
def _get_write_stems(known: LibrarySpecs) -> tuple[bytes, ...]:
    names = [ALIAS_STEM, *known.write_names, *WRITING_GUARDS]
    stems = compute_stems(["_cwd", "isolat", *map(str.lower, names)])
    return tuple(sorted(stems, key=lambda stem: stem != ALIAS_STEM.encode()))  # likeliest first


@cache
def _list_deferring_calls(patches: frozenset[NamedPatch]) -> set[bytes]:
    """Return `name(` for each helper among `patches` whose patch outlasts the call."""
    return {f"{named.name}(".encode() for named in patches if named.patch.may_outlast_call}


class _Source:
    """The bytes of one file, which are outlined only after a byte search has matched."""

    def __init__(self, path: str, data: bytes, known: LibrarySpecs) -> None:
        self._path, self._known = path, known
        self._data = data.replace(b"\0", b"") if 0 in data else data  # UTF-16 and UTF-32

    @cached_property
    def _text(self) -> str:
        return self._data.decode() if self._data.isascii() else _decode_lossy(self._data)

    @cached_property
    def module(self) -> Module | None:
        """The outline, or None if the file exceeds a limit."""
        try:
            return peek_module(self._path, self._text)
        except NotAnalyzed:
            return None

    @cached_property
    def _has_write_stem(self) -> bool:
        searched = self._data
        if may_normalize_to_ascii(searched):
            searched = normalize_identifiers(self._text).encode("utf-8", "replace")
        return any(map(searched.lower().__contains__, _get_write_stems(self._known)))

    def may_write(self) -> bool:
        known = self._known
        if not self._has_write_stem:
            return False
        if not (module := self.module):
            return any(stem in self._data for stem in known.write_stems)
        return bool(next(iter_writing_nodes(module, known), None)) or (
            module.has_outline
            and module.is_unbalanced
            and any(map(module.may_contain_word, known.write_names))
        )

    def may_use_alias(self, aliases: Aliases) -> bool:
        """Return whether the file may use a holder or a manager, or define a receiver."""
        has_name = may_contain_name(self._data, aliases.holders | aliases.managers)
        if not has_name and not may_define(self._data, aliases.receivers):
            return False
        return not self.module or bool(find_alias_users(self.module, aliases))

    def may_overlap(self, aliases: Aliases) -> bool:
        """Return whether two patches may end in the wrong order."""
        data = self._data
        has_patch = b".dict(" in data or (self._has_write_stem and b"chdir(" in data)
        has_deferred_patch = (
            (has_patch and any(word in data for word in _DEFERRING_WORDS))
            or (self._has_write_stem and any(word in data for word in _MONKEYPATCH_WORDS))
            or any(call in data for call in _list_deferring_calls(aliases.patches))
        )
        module = self.module if has_deferred_patch else None
        return bool(module and find_overlapping_nodes(module, aliases))


def may_define_tests(path: str, data: bytes) -> bool:
    """Return whether a file outside the test paths may define a `TestCase` or BDD steps."""
    if not path.endswith(".py") or has_too_many_characters(data):
        return False
    if b"class" in data and (any(word in data for word in _TEST_CASE_WORDS) or _names_test(data)):
        return True
    directory, name = os.path.split(path)
    has_behave_path = name == "environment.py" or os.path.basename(directory) == "steps"
    return has_behave_path or b"behave" in data or b"pytest_bdd" in data


def _names_test(data: bytes) -> bool:
    """Return whether the source `data` may define a test method, or import test code."""
    return b"test" in data and bool(
        re.search(rb"def\s+test", data) or any("test" in word for word in find_import_words(data))
    )


def _decode_lossy(data: bytes) -> str:
    try:
        return decode_source(data)
    except DecodeError:
        return data.decode("utf-8", "replace").removeprefix("\ufeff")
