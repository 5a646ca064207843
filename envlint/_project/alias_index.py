"""Collect the aliases of resources that a file sees: in its test directory, and by its imports."""

import os
import re
from collections.abc import Collection, Iterable
from functools import cache, cached_property

from envlint._library_specs.lookup import compute_stems
from envlint._project.files import DependencyKey, DependencyKind, ProjectFiles, compute_digest
from envlint._project.test_paths import ProjectLayout, get_module_stem
from envlint._project.write_names import (
    ALIASABLE_NAMES,
    WRITING_GUARDS,
    Aliases,
    Export,
    NamedPatch,
    PatchEnd,
    PatchStart,
)
from envlint._syntax.byte_search import (
    RELATIVE_IMPORT_MARKER,
    find_escape_offsets,
    find_import_words,
    find_offsets_of_words,
    is_in_alias_statement,
    may_contain_name,
    may_rename,
)
lazy from envlint._project.aliases import (
    expand_renamed_names,
    filter_importable_names,
    find_aliases,
    find_writing_managers,
)
lazy from envlint._project.autouse_order import may_set_up_monkeypatch
lazy from envlint._project.overlapping_patches import find_named_patches

_MANAGER_WORDS = (b"contextmanager", b"exit__")
_PATCH_WORDS = (
    b"os.chdir",
    b"environ",
    b"patch.dict",
    b".setenv(",
    b".delenv(",
    *compute_stems(WRITING_GUARDS),
)
_PLUGIN_LIST = re.compile(rb"pytest_plugins\b[^=]*=\s*(?:[\[(][^\])]*|.*)")


class AliasIndex:
    """Reads only the helpers of a file's test directory, and the modules that the file imports.

    Imports are followed by module stem: `from app.testing import chdir` leads to each `app`,
    `testing` and `chdir` module of the project. That needs no parser and no search path.
    """

    def __init__(self, layout: ProjectLayout, files: ProjectFiles) -> None:
        self._layout, self._files = layout, files
        self._directories: dict[str, str] = {}
        self._directory_aliases: dict[DependencyKey, Aliases] = {}
        self._aliases_by_path: dict[str, Aliases] = {}
        self._patches: dict[tuple[str, frozenset[NamedPatch]], set[NamedPatch]] = {}
        self._own_exports: dict[str, set[Export]] = {}
        self._exports_by_stem: dict[str, set[Export]] = {}

    def invalidate(self, path: str) -> None:
        """Discard everything that was derived from the file at `path`."""
        old_aliases = self._aliases_by_path.pop(path, None)
        self._patches = {key: value for key, value in self._patches.items() if key[0] != path}
        # A test module contributes only its receivers, and an editor changes it at each keystroke.
        if not self._layout.is_test_module(path) or self._get_defined_aliases(path) != (
            old_aliases or Aliases()
        ):
            self._directory_aliases.clear()
        is_new = "_paths_by_stem" in vars(self) and path not in self._list_modules(
            [get_module_stem(path)]
        )
        if is_new:
            del self._paths_by_stem
        if self._own_exports.pop(path, None) is not None or is_new:
            self._exports_by_stem.clear()

    def find_aliases(self, path: str, data: bytes) -> tuple[Aliases, list[DependencyKey]]:
        """Return the aliases of the source `data` at `path`, and the keys that they depend on."""
        directory_key = self._get_directory_key(path)
        aliases = self._get_directory_aliases(directory_key)
        is_on_disk = data == self._files.read_untracked(path)
        words = self._files.get_import_words(path) if is_on_disk else find_import_words(data)
        stems = self._get_imported_stems(path, words)
        local_stems = filter(self._paths_by_stem.__contains__, stems)
        exports = {export for stem in local_stems for export in self._get_exports(stem)}
        if imported := [export for export in exports if may_contain_name(data, [export.name])]:
            holders = (name for name, is_manager in imported if not is_manager)
            managers = frozenset(name for name, is_manager in imported if is_manager)
            aliases = aliases._replace(holders=aliases.holders.union(holders), managers=managers)
        kind = DependencyKind.EXPORTS
        return aliases, [directory_key, *[(kind, stem) for stem in stems]]

    def get_dependency_value(self, key: DependencyKey) -> str:
        """Return a digest of the result of a query that `find_aliases` returned, or "" if empty."""
        groups: Iterable[Collection[object]] = (
            [self._get_exports(key[1])]
            if key[0] is DependencyKind.EXPORTS
            else self._get_directory_aliases(key)
        )
        if not any(groups):
            return ""
        return compute_digest(ascii([sorted(map(repr, group)) for group in groups]).encode())

    def _get_directory_key(self, path: str) -> DependencyKey:
        """Return the key for the outermost test directory of `path`, or else its own directory."""
        directory = path.rpartition(os.sep)[0]
        if directory not in self._directories:
            ancestors = self._layout.list_ancestor_directories(path)
            test_directories = filter(self._layout.is_in_test_directory, ancestors)
            self._directories[directory] = [ancestors[0], *test_directories][-1]
        is_test_module = self._layout.is_test_module(path)
        kind = DependencyKind.TEST_ALIASES if is_test_module else DependencyKind.HELPER_ALIASES
        return kind, self._directories[directory]

    def _get_directory_aliases(self, key: DependencyKey) -> Aliases:
        """Return the aliases that the files with the directory key `key` see without an import.

        Test modules are assumed neither to provide holders in this way nor to define receivers.
        """
        if key not in self._directory_aliases:
            kind, directory = key
            holders: set[str] = set()
            receivers: set[str] = set()
            paths = self._list_paths(directory)
            for path in paths:
                if not self._layout.is_test_module(path):
                    holders |= self._get_defined_aliases(path).holders
                if kind is DependencyKind.HELPER_ALIASES:
                    receivers |= self._get_defined_aliases(path).receivers
            self._directory_aliases[key] = Aliases(
                frozenset(holders), frozenset(receivers), patches=self._find_patches(paths)
            )
        return self._directory_aliases[key]

    def _find_patches(self, paths: list[str]) -> frozenset[NamedPatch]:
        """Return the patches of the files at `paths` that are not test modules, and of plugins."""
        conftests = [path for path in paths if os.path.basename(path) == "conftest.py"]
        helpers = {path for path in paths if not self._layout.is_test_module(path)}
        helpers.update(plugin for path in conftests for plugin in self._find_plugins(path))
        patches = {path: self._read_patches(path, frozenset()) for path in helpers - {*conftests}}
        helper_patches = frozenset[NamedPatch]().union(*patches.values())
        patches |= {path: self._read_patches(path, helper_patches) for path in conftests}

        @cache
        def refine_start(name: str, start: PatchStart, path: str) -> PatchStart:
            """Return what starts the fixture `name` of `path`, given the other files."""
            if start is PatchStart.REQUEST:
                sources = (self._files.read_untracked(other) or b"" for other in helpers - {path})
                is_requested = name in self._layout.settings.pytest.usefixtures or any(
                    may_contain_name(data, [name]) for data in sources
                )
                return PatchStart.IMPLICIT if is_requested else start
            is_early = start is PatchStart.IMPLICIT and self._precedes_monkeypatch(name, path)
            return PatchStart.EARLY if is_early else start

        return frozenset(
            named
            if named.patch.end is PatchEnd.MONKEYPATCH or named.is_nested_safely
            else named._replace(start=refine_start(named.name, named.start, path))
            for path, named_patches in patches.items()
            for named in named_patches
        )

    def _precedes_monkeypatch(self, name: str, path: str) -> bool:
        """Return whether `name` is an autouse fixture of `path` that is set up first."""
        options = self._layout.settings.pytest
        if os.path.basename(path) != "conftest.py" or options.usefixtures or options.plugins:
            return False
        directories = self._layout.list_ancestor_directories(path)
        conftests = [self._files.load_module(os.path.join(d, "conftest.py")) for d in directories]
        nodes = conftests[0].find_nodes_with_word(name) if conftests[0] else []
        return any(
            node.fixture and node.fixture.name == name and node.fixture.autouse and not node.parent
            for node in nodes
        ) and not any(map(may_set_up_monkeypatch, filter(None, conftests)))

    def _find_plugins(self, conftest: str) -> list[str]:
        """Return a superset of the project's files that `conftest` lists in `pytest_plugins`."""
        declaration = _PLUGIN_LIST.search(self._files.read_untracked(conftest) or b"")
        if not declaration:
            return []
        return self._list_modules(map(bytes.decode, re.findall(rb"(\w+)[\"']", declaration[0])))

    def _read_patches(self, path: str, imported: frozenset[NamedPatch]) -> set[NamedPatch]:
        data = self._files.read_untracked(path) or b""
        imported = frozenset(named for named in imported if named.name.encode() in data)
        if (path, imported) not in self._patches:
            may_patch = imported or any(word in data for word in _PATCH_WORDS)
            module = self._files.load_module(path) if may_patch else None
            self._patches[path, imported] = (
                find_named_patches(module, imported) if module else set()
            )
        return self._patches[path, imported]

    @cached_property
    def _paths_by_stem(self) -> dict[str, list[str]]:
        paths_by_stem: dict[str, list[str]] = {}
        for path in self._files.list_importable_files():
            paths_by_stem.setdefault(get_module_stem(path), []).append(path)
        return paths_by_stem

    def _list_modules(self, stems: Iterable[str]) -> list[str]:
        paths_by_stem = self._paths_by_stem
        return [path for stem in stems for path in paths_by_stem.get(stem, ())]

    def _get_imported_stems(self, path: str, import_words: set[str]) -> set[str]:
        """Return a superset of the stems of the modules that the file at `path` imports."""
        if RELATIVE_IMPORT_MARKER not in import_words:
            return import_words
        packages = self._layout.list_ancestor_directories(path)
        return import_words.union(map(os.path.basename, packages))

    def _get_exports(self, stem: str) -> set[Export]:
        """Return what a file can import from the modules with `stem`, re-exports included."""
        if stem not in self._exports_by_stem:
            self._load_exports(stem)
        return self._exports_by_stem[stem]

    def _load_exports(self, first_stem: str) -> None:
        """Add `first_stem` to `_exports_by_stem`, with all that its modules import transitively."""
        exports_by_stem, importers_by_stem = self._exports_by_stem, dict[str, list[str]]()
        stems = [first_stem]
        for stem in stems:
            if stem not in exports_by_stem:
                exports_by_stem[stem] = set()
                for path in self._list_modules([stem]):
                    if path not in self._own_exports:
                        self._own_exports[path] = self._read_exports(path)
                    exports_by_stem[stem] |= self._own_exports[path]
                    sources = self._get_imported_stems(path, self._files.get_import_words(path))
                    for source in filter(self._paths_by_stem.__contains__, sources):
                        importers_by_stem.setdefault(source, []).append(path)
                        stems.append(source)
        pending = [(stem, export) for stem in importers_by_stem for export in exports_by_stem[stem]]
        for source, export in pending:
            for path in importers_by_stem.get(source, ()):
                stem = get_module_stem(path)
                new_exports = self._find_reexports(path, export) - exports_by_stem[stem]
                exports_by_stem[stem] |= new_exports
                pending += ((stem, new_export) for new_export in new_exports)

    def _find_reexports(self, path: str, export: Export) -> set[Export]:
        """Return the names under which the file at `path` may bind `export`, if it imports that."""
        data, name = self._files.read_untracked(path) or b"", export.name
        if not may_contain_name(data, [name]):
            return {export} if "*" in self._files.get_import_words(path) else set()
        module = self._files.load_module(path) if may_rename(data, name) else None
        names = expand_renamed_names(module, {name}) if module else [name]
        return {export._replace(name=new_name) for new_name in names}

    def _list_paths(self, directory: str) -> list[str]:
        ancestors = self._layout.list_ancestor_directories(os.path.join(directory, "conftest.py"))
        paths = [os.path.join(ancestor, "conftest.py") for ancestor in ancestors]
        return (
            paths + self._files.list_python_files(directory)
            if self._layout.is_in_test_directory(directory)
            else paths
        )

    def _get_defined_aliases(self, path: str) -> Aliases:
        if path not in self._aliases_by_path:
            self._aliases_by_path[path] = self._read_aliases(path)
        return self._aliases_by_path[path]

    def _read_aliases(self, path: str) -> Aliases:
        text = (self._files.read_untracked(path) or b"").decode("latin-1")
        may_pass = next(find_escape_offsets(text, ALIASABLE_NAMES), None) is not None
        module = self._files.load_module(path) if may_pass else None
        return find_aliases(module) if module else Aliases()

    def _read_exports(self, path: str) -> set[Export]:
        data = self._files.read_untracked(path) or b""
        text = data.decode("latin-1")
        if not find_offsets_of_words(ALIASABLE_NAMES, text):
            return set()
        is_code_under_test = not self._layout.may_be_test_code(path)
        may_define_manager = is_code_under_test and any(word in data for word in _MANAGER_WORDS)
        may_bind_resource = any(
            is_in_alias_statement(text, offset)
            for offset in find_escape_offsets(text, ALIASABLE_NAMES)
        )
        if not (may_define_manager or may_bind_resource) or not (
            module := self._files.load_module(path)
        ):
            return set()
        holders = (
            filter_importable_names(module, self._get_defined_aliases(path).holders)
            if may_bind_resource
            else set()
        )
        managers = find_writing_managers(module) if may_define_manager else set()
        return {Export(name, name not in holders) for name in holders | managers}
