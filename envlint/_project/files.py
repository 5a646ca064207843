"""Read the project's files, and record each query as a dependency of the cached result."""

import os
import stat
from collections.abc import Callable, Hashable, Iterable
from enum import StrEnum
from functools import cached_property
from typing import Any, cast
lazy from hashlib import blake2b

from envlint._settings.exclusions import is_virtual_environment
from envlint._syntax.byte_search import find_import_words
lazy from envlint._base.source import DecodeError, decode_source
lazy from envlint._syntax.limits import NotAnalyzed, has_too_many_characters
lazy from envlint._syntax.module_cache import get_cached_module
lazy from envlint._syntax.modules import Module


class DependencyKind(StrEnum):
    """The kinds of query that a check makes about other files."""

    CONTENT = "content"
    """The bytes of the file at a path."""
    PATH_KIND = "path kind"
    WORD_IN_TESTS = "word in tests"
    """The files of possible test code that contain a word."""
    WORD_ANYWHERE = "word anywhere"
    IMPORT_IN_TESTS = "import in tests"
    """The files of possible test code with a word in an import statement."""
    IMPORT_ANYWHERE = "import anywhere"
    TEST_ALIASES = "test aliases"
    """The aliases that the test modules of a directory see without an import."""
    HELPER_ALIASES = "helper aliases"
    """The same for its other modules."""
    EXPORTS = "exports"
    """The aliases that can be imported from the modules with a stem."""
    IS_TEST_CODE = "is test code"


type DependencyKey = tuple[DependencyKind, str]
"""A query and its argument, such as `(DependencyKind.CONTENT, "/project/conftest.py")`."""
type Dependencies = dict[DependencyKey, str]
"""The value of each query. A cached result is valid while they are all unchanged."""
type DirectoryListing = tuple[list[str], list[str]]
"""The names of a directory's subdirectories, and of its Python files."""

_SKIPPED_DIRECTORIES = {"node_modules", "site-packages", "__pycache__"}
_IMPORT_KINDS = (DependencyKind.IMPORT_IN_TESTS, DependencyKind.IMPORT_ANYWHERE)
_ANYWHERE_KINDS = (DependencyKind.WORD_ANYWHERE, DependencyKind.IMPORT_ANYWHERE)
_SEARCHES_BEFORE_INDEX = 4
_MAX_NAMESPACE_PACKAGE_DEPTH = 2
"""The depth, as of `src/app`, to which a directory is importable without an `__init__.py`."""
_MAX_FILE_SIZE = 16_000_000


class PathKind(StrEnum):
    FILE = "file"
    DIRECTORY = "directory"
    ABSENT = "absent"


_KINDS = {stat.S_IFREG: PathKind.FILE, stat.S_IFDIR: PathKind.DIRECTORY}


def compute_digest(data: bytes) -> str:
    return blake2b(data, digest_size=16).hexdigest()


def get_read_paths(keys: Iterable[DependencyKey]) -> set[str]:
    return {argument for kind, argument in keys if kind is DependencyKind.CONTENT}


def _read_regular_file(path: str) -> bytes | None:
    """Return the bytes of `path`, or None if it is not a regular file or is too large.

    This makes half as many system calls as `open`, which matters for thousands of files.
    """
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_FILE_SIZE:
        return None
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        return os.read(descriptor, status.st_size)
    finally:
        os.close(descriptor)


class ProjectFiles:
    """Cached access to the files under `root`, which records the queries in `dependency_keys`.

    A cached result stays valid while `get_dependency_value` is unchanged for each of its keys.
    """

    def __init__(self, root: str, is_searched: Callable[[str], bool]) -> None:
        self.root = root
        self.dependency_keys: set[DependencyKey] = set()
        self._is_searched = is_searched
        self._contents: dict[str, bytes | None] = {}
        self._kinds: dict[str, PathKind] = {}
        self.derived: dict[Hashable, Any] = {}
        """Results that other layers compute from the contents. `set_overlay` discards them."""
        self._search_results: dict[DependencyKey, list[str]] = {}
        self._paths_by_needle: dict[tuple[bytes, bool], set[str]] = {}
        self._dependency_values: dict[DependencyKey, str] = {}
        self._import_words: dict[str, set[str]] = {}
        self._import_search_count = 0
        self.overlays: dict[str, str] = {}
        self.listings: dict[str, DirectoryListing] = {}
        """Listings by directory. A caller may add one that it knows is current, to save a scan."""

    def set_overlay(self, path: str, source: str) -> None:
        """Use `source` in place of the file at `path`, and update the search caches."""
        data = source.encode("utf-8", "surrogatepass")
        previous_data = self._contents.get(path)
        self.overlays[path] = source
        self._contents[path], self._kinds[path] = data, PathKind.FILE
        if previous_data == data:
            return
        self._search_results.clear()
        self.derived.clear()
        self._dependency_values.clear()
        if "python_files" in vars(self) and path not in self.python_files:
            self.python_files.append(path)
            vars(self).pop("_paths_by_is_test", None)
        is_searched = self._is_searched(path)
        for (needle, among_tests), paths in self._paths_by_needle.items():
            if among_tests == is_searched:
                (paths.add if needle in data else paths.discard)(path)
        imported = self._import_words.pop(path, set())
        if "_index" in vars(self) and is_searched:
            for word in imported:
                self._index[word].discard(path)
            for word in self.get_import_words(path):
                self._index.setdefault(word, set()).add(path)

    def memoize[ValueT](self, key: Hashable, compute: Callable[[], ValueT]) -> ValueT:
        """Return `compute()`, cached under `key` for all checks until a file changes.

        Each call records the dependency keys that `compute` recorded.
        """
        if key not in self.derived:
            outer_keys, self.dependency_keys = self.dependency_keys, set()
            try:
                self.derived[key] = compute(), self.dependency_keys
            finally:
                outer_keys |= self.dependency_keys
                self.dependency_keys = outer_keys
        value, dependency_keys = self.derived[key]
        self.dependency_keys.update(dependency_keys)
        return cast(ValueT, value)

    def read(self, path: str) -> bytes | None:
        self.dependency_keys.add((DependencyKind.CONTENT, path))
        return self.read_untracked(path)

    def read_untracked(self, path: str) -> bytes | None:
        """Read `path` without recording it. The caller must record a dependency that covers it."""
        if path not in self._contents:
            try:
                self._contents[path] = _read_regular_file(path)
            except OSError, ValueError:
                # The check of `path` reports the error. Other files treat it as unknown code.
                self._contents[path] = None
        return self._contents[path]

    def load_module(self, path: str) -> Module | None:
        """Return the module at `path`, or None if it cannot be read or outlined.

        The caller must record a dependency that covers the file.
        """
        if (data := self.read_untracked(path)) is None or has_too_many_characters(data):
            return None
        try:
            return get_cached_module(path, self.overlays.get(path) or decode_source(data))
        except DecodeError, NotAnalyzed:
            return None

    def get_kind(self, path: str) -> PathKind:
        self.dependency_keys.add((DependencyKind.PATH_KIND, path))
        return self._get_kind_untracked(path)

    def _get_kind_untracked(self, path: str) -> PathKind:
        if path not in self._kinds:
            try:
                self._kinds[path] = _KINDS.get(stat.S_IFMT(os.stat(path).st_mode), PathKind.ABSENT)
            except OSError, ValueError:
                self._kinds[path] = PathKind.ABSENT
        return self._kinds[path]

    def find_containing(self, word: str) -> list[str]:
        """Return the sorted paths of the possible test code that contains `word`."""
        return self._search_tracked((DependencyKind.WORD_IN_TESTS, word))

    def _search_tracked(self, key: DependencyKey) -> list[str]:
        self.dependency_keys.add(key)
        return self._search(key)

    def _search(self, key: DependencyKey) -> list[str]:
        if key not in self._search_results:
            kind, word = key
            self._import_search_count += kind is DependencyKind.IMPORT_IN_TESTS
            has_index = self._import_search_count > _SEARCHES_BEFORE_INDEX
            if kind is DependencyKind.IMPORT_IN_TESTS and has_index:
                paths = self._index.get(word, set())
            else:
                needle = word.encode("utf-8", "replace")
                paths = self._search_bytes(needle, among_tests=True)
                if kind in _ANYWHERE_KINDS:
                    paths = paths | self._search_bytes(needle, among_tests=False)
                if kind in _IMPORT_KINDS:
                    paths = {path for path in paths if word in self.get_import_words(path)}
            self._search_results[key] = sorted(paths)
        return self._search_results[key]

    def _search_bytes(self, needle: bytes, *, among_tests: bool) -> set[str]:
        """Return the files that contain `needle`, among possible test code or among the rest.

        A project's variables often share a prefix such as `APP_`, so that is searched only once.
        """
        if (needle, among_tests) not in self._paths_by_needle:
            prefix = needle[: needle.find(b"_") + 1]
            paths: Iterable[str] = self._paths_by_is_test[among_tests]
            if prefix.isupper() and prefix != needle:
                paths = self._search_bytes(prefix, among_tests=among_tests)
            read = self.read_untracked
            matches = {path for path in paths if needle in (read(path) or b"")}
            self._paths_by_needle[needle, among_tests] = matches
        return self._paths_by_needle[needle, among_tests]

    def find_containing_anywhere(self, word: str) -> list[str]:
        """Return the sorted paths of all the project's Python files that contain `word`."""
        return self._search_tracked((DependencyKind.WORD_ANYWHERE, word))

    def find_importing(self, word: str, *, anywhere: bool = False) -> list[str]:
        """Return the files that may contain `word` in an import statement or in `pytest_plugins`.

        Only possible test code is searched, unless `anywhere` is set.
        """
        kind = DependencyKind.IMPORT_ANYWHERE if anywhere else DependencyKind.IMPORT_IN_TESTS
        return self._search_tracked((kind, word))

    def get_dependency_value(self, key: DependencyKey) -> str:
        """Return a string that changes whenever the result of the query `key` changes."""
        if key not in self._dependency_values:
            kind, argument = key
            if kind is DependencyKind.CONTENT:
                data = self.read_untracked(argument)
                value = "absent" if data is None else compute_digest(data)
            elif kind is DependencyKind.PATH_KIND:
                value = str(self._get_kind_untracked(argument))
            else:
                value = compute_digest(os.fsencode("\0".join(self._search(key))))
            self._dependency_values[key] = value
        return self._dependency_values[key]

    @cached_property
    def python_files(self) -> list[str]:
        return self.list_python_files(self.root)

    @cached_property
    def _paths_by_is_test(self) -> dict[bool, list[str]]:
        """The project's Python files, keyed by whether they may be test code."""
        paths_by_is_test: dict[bool, list[str]] = {True: [], False: []}
        for path in self.python_files:
            paths_by_is_test[self._is_searched(path)].append(path)
        return paths_by_is_test

    def list_siblings(self, path: str) -> list[str]:
        """Return the Python files in the directory of `path`.

        No dependency is recorded, so the result may only determine the order of a search.
        """
        return self.list_python_files(os.path.dirname(path), lambda directory: False)

    def list_importable_files(self) -> list[str]:
        """Return the Python files near the root or in a package. Data directories are skipped."""
        max_depth = os.path.join(self.root, "").count(os.sep) + _MAX_NAMESPACE_PACKAGE_DEPTH - 1

        def is_importable(directory: str) -> bool:
            marker = directory + os.sep + "__init__.py"
            return (
                directory.count(os.sep) <= max_depth
                or self._get_kind_untracked(marker) is PathKind.FILE
            )

        return self.list_python_files(self.root, is_importable)

    def list_python_files(self, top: str, should_enter: Callable[[str], bool] = bool) -> list[str]:
        """Return the Python files under `top`, in the directories that `should_enter` accepts."""
        paths = {path for path in self.overlays if path.startswith(os.path.join(top, ""))}
        directories = [top]
        for directory in directories:
            if directory not in self.listings:
                self.listings[directory] = self._list_directory(directory)
            subdirectories, names = self.listings[directory]
            prefix = directory if directory.endswith(os.sep) else directory + os.sep
            directories += filter(should_enter, [prefix + name for name in subdirectories])
            paths.update([prefix + name for name in names])
        return sorted(paths)

    def _list_directory(self, directory: str) -> DirectoryListing:
        subdirectories, names = [], []
        try:
            with os.scandir(directory) as listing:
                children = {child.name: child for child in listing}
                # The files of a nested checkout are copies, not callers.
                is_foreign = ".git" in children or is_virtual_environment(directory, children)
                if is_foreign and directory != self.root:
                    return [], []
                for child in children.values():
                    name = child.name
                    if child.is_dir(follow_symlinks=False):
                        if name[0] != "." and name not in _SKIPPED_DIRECTORIES:
                            subdirectories.append(name)
                    elif name.endswith(".py"):
                        names.append(name)
        except OSError:
            return [], []
        return subdirectories, names

    @cached_property
    def _index(self) -> dict[str, set[str]]:
        """The possible test code by imported word. It is built only after many searches."""
        index: dict[str, set[str]] = {}
        for path in self._paths_by_is_test[True]:
            for word in self.get_import_words(path):
                index.setdefault(word, set()).add(path)
        return index

    def get_import_words(self, path: str) -> set[str]:
        """Return `find_import_words` of the file at `path`, without recording a dependency."""
        if path not in self._import_words:
            self._import_words[path] = find_import_words(self.read_untracked(path) or b"")
        return self._import_words[path]
