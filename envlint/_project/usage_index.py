"""An index of which definition names which other one, shared by all files of a run."""

import ast
import io
import os
import pathlib
import re
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from typing import Any, NamedTuple

from envlint._project.files import DependencyKey, PathKind, ProjectFiles
from envlint._project.project import Project
from envlint._project.resolution import NameResolver, ResolvedNode
from envlint._project.test_paths import ProjectLayout, get_module_stem
from envlint._syntax.byte_search import NAME, find_import_words, find_word_offsets
from envlint._syntax.facts import (
    ImportBinding,
    format_dotted_name,
    get_callee_name,
    get_string_constant,
)
from envlint._syntax.limits import NotAnalyzed
from envlint._syntax.modules import Module, OutlineNode

_SEARCHES_BEFORE_WORD_TABLE = 32
"""Building the table of all words costs about as much as this many byte searches."""
_WORD_BYTES = bytes(
    byte if byte > 127 or chr(byte).isalnum() or chr(byte) == "_" else 32 for byte in range(256)
)
_MAX_FILES_OF_SPECIFIC_NAME = 20
"""A common method name in more files than this says nothing about the class of its receiver."""
_BUILTIN_METHODS = {
    name for cls in (str, dict, list, set, io.StringIO, pathlib.Path) for name in dir(cls)
}
_PLAIN_PACKAGES = {*sys.stdlib_module_names, "pytest", "mock", "click", "attr", "attrs", "six"}
"""Their decorators register nothing, so only code that names a decorated function can call it."""
_PLAIN_BASES = ("builtins.", "abc.", "typing.", "enum.")
_IMPORT_FUNCTIONS = ("reload", "import_module", "__import__", "run_module", "run_path")
_DATA_FILE_SUFFIXES = (
    *(".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".txt", ".xml"),
    *(".sh", ".j2", ".tmpl", ".template", ".conf"),
)
_MAX_FILE_NAME_LENGTH = 80
_QUALIFIER = re.compile(r"(?:\b(\w+)[.:]|\)\.)\Z")
_METHOD_DECORATORS = {"classmethod", "staticmethod", "abstractmethod", "override"}
"""With any other decorator, such as `property`, loading the attribute may run the method."""
_VALUE_CONTEXTS = (ast.Compare, ast.BinOp, ast.UnaryOp, ast.FormattedValue, ast.Assert)
_VALUE_FUNCTIONS = ("str", "repr", "len", "int", "isinstance", "print", "self.assertEqual")
_STORING_METHODS = ("append", "add", "insert", "setdefault", "update", "register", "setattr")


class IncompleteSearchError(Exception):
    """A search exceeded a limit or needs an unreadable file. The message says which."""


class Reference(NamedTuple):
    """A definition that may run another one, at `line`; 0 if no line of its body does."""

    node: OutlineNode
    line: int = 0


class UsageIndex:
    """Finds the callers of a definition by name, and caches each result that derives from that.

    A byte search selects the files, their outline selects the definitions, and only those are
    parsed to confirm a hit. `edited_module` replaces the file of the same path.
    """

    def __init__(
        self, layout: ProjectLayout, files: ProjectFiles, edited_module: Module | None = None
    ) -> None:
        self.layout, self.files, self.project = layout, files, Project(layout, files)
        self.resolver = NameResolver(self.project)
        self._edited_paths = [edited_module.path] if edited_module else []
        if edited_module:
            self.project.add_checked_module(edited_module)
        self._dependency_keys: set[DependencyKey] = set()
        self._paths_by_word: dict[str, list[str]] = {}
        self._results: dict[Hashable, Any] = {}
        self._find_global_uses = cache(self._search_global_uses)
        self._find_member_uses = cache(_search_member_uses)
        self.is_common_member_name = cache(self._is_common_member_name)
        self.is_registered = cache(self._is_registered)
        self._get_stem = cache(get_module_stem)
        self._get_dotted_name = cache(self.project.get_dotted_name)

    @staticmethod
    def get_shared(layout: ProjectLayout, files: ProjectFiles) -> UsageIndex:
        """Return the index of the current contents of `files`."""
        if layout not in files.derived:
            files.derived[layout] = UsageIndex(layout, files)
        index: UsageIndex = files.derived[layout]
        return index

    @contextmanager
    def track_dependencies(self) -> Iterator[None]:
        """Make the current check depend on all that the index has read, also for earlier checks."""
        outer_keys, self.files.dependency_keys = self.files.dependency_keys, self._dependency_keys
        try:
            yield
        finally:
            self.files.dependency_keys = outer_keys
            outer_keys |= self._dependency_keys

    def memoize[ResultT](self, key: Hashable, compute: Callable[[], ResultT]) -> ResultT:
        if key not in self._results:
            self._results[key] = compute()
        result: ResultT = self._results[key]
        return result

    def format_location(self, path: str, line: int = 0) -> str:
        relative_path = os.path.relpath(path, self.layout.settings.root).replace(os.sep, "/")
        return f"{relative_path}:{line}" if line else relative_path

    def format_node(self, node: OutlineNode) -> str:
        return self.format_location(node.module.path, get_header_line(node))

    def get_version(self, module: Module) -> UsageIndex:
        """Return an index with the text of `module`: this one, unless that file has been edited."""
        indexed = module.path in self.find_paths("") and self.project.get_module(module.path)
        is_current = indexed and indexed.source == module.source
        return self if is_current else UsageIndex(self.layout, self.files, module)

    def require_readable_files(self) -> None:
        """Raise `IncompleteSearchError` if a Python file cannot be read."""
        if path := self._unreadable_path:
            raise IncompleteSearchError(f"{self.format_location(path)} is unreadable")

    @cached_property
    def _unreadable_path(self) -> str | None:
        """A Python file that cannot be read, and so may contain any test."""
        paths = self.files.find_containing_anywhere("")
        unread = (path for path in paths if self.files.read_untracked(path) is None)
        for path in (path for path in unread if self.files.get_kind(path) is PathKind.FILE):
            self.files.read(path)
            return path
        return None

    def find_paths(self, word: str) -> list[str]:
        """Return the files that contain `word`, or all files if it is empty.

        Test code comes first, and the last file first: it most likely runs after a given leak.
        Vendored code is left out like any other library, since it cannot name the project's code.
        """
        if word not in self._paths_by_word:
            needle = word.encode("utf-8", "replace")
            if not word or len(self._paths_by_word) < _SEARCHES_BEFORE_WORD_TABLE:
                escaped = re.escape(needle)
                search = re.compile(rb"%s(?<!\w%s)\b" % (escaped, escaped) if word else b"").search
                paths = self.files.find_containing_anywhere(word)
                paths = [path for path in paths if not word or search(self.files.read(path) or b"")]
            else:
                paths = self._word_table.get(needle, [])
            found = {*paths, *self._edited_paths} & self._ranks.keys()
            self._paths_by_word[word] = sorted(found, key=self._ranks.__getitem__)
        return self._paths_by_word[word]

    @cached_property
    def _ranks(self) -> dict[str, int]:
        """The index of each searched file in the order of `find_paths`."""
        return self._share(self._rank_paths)

    def _share[ResultT](self, compute: Callable[[], ResultT]) -> ResultT:
        """Return `compute()`, cached for the indexes of all packages of a monorepo."""
        return self.files.memoize((compute.__name__, self.layout.key, *self._edited_paths), compute)

    def _rank_paths(self) -> dict[str, int]:
        layout, paths = self.layout, self.files.find_containing_anywhere("")
        own = {
            *self._edited_paths,
            *(p for p in paths if layout.is_test_module(p) or not layout.is_vendored(p)),
        }
        ordered = sorted(own, key=lambda path: (layout.may_be_test_code(path), path.split(os.sep)))
        return {path: rank for rank, path in enumerate(reversed(ordered))}

    def find_paths_named(self, name: str) -> list[str]:
        """Return the project's files and directories, of any kind, whose base name is `name`."""
        paths = self._paths_by_name.get(name, [])
        return [path for path in paths if self.files.get_kind(path) is not PathKind.ABSENT]

    @cached_property
    def _paths_by_name(self) -> dict[str, list[str]]:
        self.find_paths("")  # It fills `listings`.
        paths: dict[str, list[str]] = {}
        for directory in sorted(self.files.listings):
            with suppress(OSError):
                for name in os.listdir(directory):
                    paths.setdefault(name, []).append(os.path.join(directory, name))
        return paths

    def iter_data_file_users(self, word: str) -> Iterator[Reference]:
        """Yield the lines that name a data file or a shell script which contains `word`."""
        pattern = re.compile(rb"(?<!\w)%s\b" % re.escape(word.encode("utf-8", "replace")))
        for name in self._share(self._find_named_data_files):
            texts = (self.files.read(path) or b"" for path in self.find_paths_named(name))
            if any(
                word.encode("utf-8", "replace") in text and pattern.search(text) for text in texts
            ):
                for node in self.iter_nodes(name):
                    for constant in node.facts.find_nodes(ast.Constant):
                        if (
                            name in (text := get_string_constant(constant) or "")
                            and text in node.facts.strings
                        ):
                            yield Reference(node, node.facts.get_line_number(constant))

    def _find_named_data_files(self) -> list[str]:
        """Return the base names of the data files that some string in the project may name."""
        names, suffixes = set(), "|".join(map(re.escape, _DATA_FILE_SUFFIXES))
        pattern = re.compile(rf"""(?:{suffixes})["' ]""".encode())
        # The searches and reads record a dependency on each file that names one now or later.
        paths = set().union(*map(self.files.find_containing_anywhere, _DATA_FILE_SUFFIXES))
        for path in paths & self._ranks.keys():
            data = self.files.read(path) or b""
            for match in pattern.finditer(data):
                text = data[max(match.start() - _MAX_FILE_NAME_LENGTH, 0) : match.end() - 1]
                names.add(os.fsdecode(re.split(rb"""["'/\\\s]""", text)[-1]))
        return sorted(names)

    @cached_property
    def _word_table(self) -> dict[bytes, list[str]]:
        return self._share(self._build_word_table)

    def _build_word_table(self) -> dict[bytes, list[str]]:
        table: dict[bytes, list[str]] = {}
        for path in self.files.find_containing_anywhere(""):
            for word in set((self.files.read(path) or b"").translate(_WORD_BYTES).split()):
                table.setdefault(word, []).append(path)
        return table

    def iter_modules(self, word: str, directory: str = "") -> Iterator[Module]:
        """Yield the modules whose path starts with `directory` and that contain `word`."""
        for path in self.find_paths(word):
            if path.startswith(directory):
                if module := self.project.get_module(path):
                    yield module
                elif self.files.read(path) and self.layout.may_be_test_code(path):
                    yield self._load_undecodable_module(path)

    def _load_undecodable_module(self, path: str) -> Module:
        """Return the module at `path`, decoded as UTF-8 with each invalid byte replaced.

        Python 3.13 runs a file with such a byte in a comment, so it may hold a dependent test.
        """
        text = (self.files.read(path) or b"").decode("utf-8-sig", "replace")
        try:
            return self.memoize(("undecodable", path), lambda: Module(path, text))
        except NotAnalyzed:
            raise IncompleteSearchError(f"{self.format_location(path)} is unreadable") from None

    def iter_nodes(self, *words: str) -> Iterator[OutlineNode]:
        """Yield the definitions whose text contains one of `words`, once for each word."""
        for word in words:
            for module in self.iter_modules(max(re.findall(r"\w+", word), key=len, default="")):
                yield from module.find_nodes_with_word(word)

    def find_nodes_matching(self, word: str, pattern: str) -> list[OutlineNode]:
        """Return the definitions whose text matches `pattern`, in the files that contain `word`."""

        def iter_matches() -> Iterator[OutlineNode]:
            for module in self.iter_modules(word):
                offsets = [match.start() for match in re.finditer(pattern, module.text)]
                yield from module.find_nodes_at(offsets) if offsets else ()

        return self.memoize(("matches", word, pattern), lambda: list(iter_matches()))

    def iter_library_users(self, *words: str) -> Iterator[OutlineNode]:
        """Yield the definitions that name a library of `words`, or a name imported from one."""
        for word in words:
            for module in self.iter_modules(word):
                imports = (i for node in module.find_nodes_with_word(word) for i in node.imports)
                names = {word, *(i.name for i in imports if word in i.origin.split("."))}
                for name in sorted(names):
                    yield from (
                        module.iter_all_nodes()
                        if name == "*"
                        else module.find_nodes_with_word(name)
                    )

    def find_callers_by_text(self, functions: tuple[str, ...]) -> list[OutlineNode]:
        """Return the definitions whose text may call one of the qualified library `functions`."""

        def iter_callers() -> Iterator[OutlineNode]:
            for library, _, name in (function.partition(".") for function in functions):
                # Nearly every file has `os` or `run`, so the longer word selects the files.
                for module in self.iter_modules(max(library, name, key=len)):
                    yield from module.find_nodes_containing(f"{name}(")

        return self.memoize(functions, lambda: list(dict.fromkeys(iter_callers())))

    def find_subclasses(self, cls: OutlineNode) -> list[OutlineNode]:
        """Return the direct and indirect subclasses of `cls`."""

        def search() -> list[OutlineNode]:
            classes = [cls]
            for base in classes:
                users = (
                    user
                    for user in self.iter_nodes(base.name)
                    if user.is_class and user not in classes
                )
                classes += [
                    user for user in users if cls in self.resolver.find_class_hierarchy(user)
                ]
            return classes[1:]

        return self.memoize(("subclasses", cls), search)

    def iter_used(self, node: OutlineNode) -> Iterator[OutlineNode]:
        """Yield the project's definitions that `node` names."""
        for chain in sorted(node.facts.attribute_chains):
            yield from self.resolver.find_definitions(node, chain)

    def collect_strings(self, node: OutlineNode) -> set[str]:
        """Return the strings in `node` and in the constants that it names."""
        constants = (used for used in self.iter_used(node) if not used.name)
        return {text for user in (node, *constants) for text in user.facts.strings}

    def is_test_code(self, node: OutlineNode) -> bool:
        return self.layout.may_be_test_code(node.module.path)

    def iter_references(self, node: OutlineNode) -> Iterator[Reference]:
        """Yield the definitions that may run `node`, or use the value that it binds.

        A class stands for its instances: a reference from the class means that any code which
        gets an instance may run the member `node`.
        """
        if node.fixture:
            yield from self._iter_fixture_requests(node, node.fixture.name)
        for name in sorted(node.bound_names | node.facts.mutated_names):
            yield from self._iter_dispatchers(node, name)
            if node.parent:
                yield from self._iter_member_uses(node, node.parent, name)
            else:
                yield from self._iter_global_uses(node, name)
        for name in node.decorator_names:
            # `@cli.command()` stores the function in `cli`.
            root, _, method = name.partition(".")
            owners = self.resolver.find_definitions(node, root) if method else []
            yield from map(Reference, owners)

    def _iter_fixture_requests(self, fixture: OutlineNode, name: str) -> Iterator[Reference]:
        for module in self.iter_modules(name, get_conftest_directory(fixture.module)):
            # In the code under test, only a plugin's parameters request fixtures.
            is_user = self.layout.may_be_test_code(module.path) or "ixture" in module.masked
            is_visible = (
                module.path == fixture.module.path
                or not self.layout.is_test_module(fixture.module.path)
                or get_module_stem(fixture.module.path) in _get_import_words(module)
            )
            for user in module.find_nodes_with_word(name) if is_user and is_visible else ():
                is_requested = name in user.facts.parameters or name in user.facts.strings
                if is_requested and not self._are_unrelated(fixture.parent, user.parent):
                    yield Reference(user)

    def _are_unrelated(self, first: OutlineNode | None, second: OutlineNode | None) -> bool:
        """Return whether no test can use the members of both classes, `first` and `second`."""
        if not (first and second) or first is second:
            return False
        families = [{cls, *self.find_subclasses(cls)} for cls in (first, second)]
        # A nested class also uses the fixtures of its enclosing class.
        is_nested = any(cls.parent for family in families for cls in family)
        return not is_nested and families[0].isdisjoint(families[1])

    def _iter_global_uses(self, node: OutlineNode, original_name: str) -> Iterator[Reference]:
        names = [original_name]
        for name in names:
            for module in self.iter_modules(name):
                if module is node.module or self._may_name(module, name, node.module):
                    uses, aliases = self._find_global_uses(node, name, module)
                    names += sorted(aliases.difference(names))
                    yield from uses

    def _may_name(self, user: Module, name: str, owner: Module) -> bool:
        """Return whether `name` in `user` may be the global of `owner`, judging by the imports.

        This spares parsing the many namesakes of `main` or `run`.
        """
        sources = self.memoize((user, name), lambda: self._find_sources(user, name))
        return sources is None or owner in sources or self._get_stem(owner.path) in sources

    def _find_sources(self, user: Module, name: str) -> set[Module | str] | None:
        """Return the modules, or their stems, that `name` in `user` is from; None if unknown."""
        imported = _get_import_words(user)
        accesses = _find_qualifiers(user, name)
        if self.layout.may_be_test_code(user.path):  # A target of `patch` is no reference.
            accesses = [(at, word) for at, word in accesses if not _is_string_end(user, at, name)]
        qualifiers = {word for _, word in accesses}
        if user.star_imports or "" in qualifiers or not imported.isdisjoint(qualifiers):
            return None
        sources: set[Module | str] = {*qualifiers}
        for node in user.find_nodes_with_word(name) if name in imported else ():
            if node.may_contain("import") and node.facts.is_opaque:
                return None
            for binding in node.facts.imports if node.may_contain("import") else ():
                if name in (binding.name, binding.attribute):
                    source = self.project.get_imported_module(user, binding)
                    if not source or name in _get_import_words(source) or source.star_imports:
                        return None
                    sources.add(source)
        return sources

    def _search_global_uses(
        self, node: OutlineNode, name: str, module: Module
    ) -> tuple[list[Reference], set[str]]:
        """Return the uses of `node` under `name` in `module`, and the aliases that it imports."""
        stem, imported = get_module_stem(node.module.path), _get_import_words(module)
        if module is node.module or name in imported or module.star_imports:
            users = module.find_nodes_with_word(name)
        else:
            accesses = _find_qualifiers(module, name)
            qualified = (at for at, word in accesses if word in (stem, "") or word in imported)
            users = module.find_nodes_at(qualified)
        if self.layout.may_be_test_code(module.path):  # A target of `patch` is no reference.
            users = [user for user in users if _has_identifier(user, name)]
        uses: list[Reference] = []
        aliases: set[str] = set()
        suffixes = (f"{stem}.{name}", f"{stem}:{name}")
        for user in (user for user in users if user is not node):
            facts = user.facts
            aliases |= {binding.name for binding in facts.imports if binding.attribute == name}
            resolutions = (
                resolution
                for chain in facts.attribute_chains
                if name in chain.split(".")
                for resolution in self.resolver.iter_resolutions(user, chain)
            )
            # The import may need a `sys.path` entry, or be a call of `import_module`.
            if (name in facts.attributes and stem in get_words(user)) or any(
                found.outline_node is node
                if isinstance(found, ResolvedNode)
                else found.endswith(suffixes)
                for found in resolutions
            ):
                loads = _iter_loads(user, name, ast.Name, ast.Attribute)
                uses += (Reference(user, facts.get_line_number(use)) for use in loads)
            elif facts.is_opaque or (
                not self.is_test_code(user) and any(s.endswith(suffixes) for s in facts.strings)
            ):
                uses.append(Reference(user))
        return uses, aliases

    def _iter_member_uses(
        self, member: OutlineNode, cls: OutlineNode, name: str
    ) -> Iterator[Reference]:
        if name.startswith("__") and name.endswith("__"):
            yield Reference(cls)
            return
        if self.is_common_member_name(name):
            yield Reference(cls)
            return
        has_caller = False
        needle, paths = f"self.{name} = ".encode(), self.find_paths(name)
        under_test = (path for path in paths if not self.layout.may_be_test_code(path))
        is_also_field = any(needle in (self.files.read(path) or b"") for path in under_test)
        for module in self.iter_modules(name):
            uses = self._find_member_uses(member, name, module, is_also_field=is_also_field)
            has_caller |= bool(uses) and not self.layout.may_be_test_code(module.path)
            yield from uses
        is_field = not member.name and (bool(member.facts.calls) or not has_caller)
        if not self.is_test_code(member) and (
            is_field or (not has_caller and self._may_dispatch(cls))
        ):
            yield Reference(cls)

    def _is_common_member_name(self, name: str) -> bool:
        """Return whether a use of the attribute `name` says nothing about its receiver's class."""
        paths, needle = self.find_paths(name), f"def {name}(".encode()
        return len(paths) > _MAX_FILES_OF_SPECIFIC_NAME and (
            name in _BUILTIN_METHODS
            or sum(needle in (self.files.read(path) or b"") for path in paths) != 1
        )

    def _may_dispatch(self, cls: OutlineNode) -> bool:
        """Return whether a framework base or a computed `getattr` may call a method of `cls`."""
        classes = self.resolver.find_class_hierarchy(cls)
        bases = (
            self.resolver.find_library_name(base, name)
            for base in classes
            for name in base.facts.bases
        )
        return any(name and not name.startswith(_PLAIN_BASES) for name in bases) or any(
            _has_computed_getattr(member, "self", "cls")
            for base in classes
            for member in base.members
        )

    def _iter_dispatchers(self, node: OutlineNode, name: str) -> Iterator[Reference]:
        """Yield the definitions that may look up `name` by a computed string, like `"do_" + x`."""
        prefix = name[: name.find("_", 1) + 1] if node.is_function else ""
        for user in self.iter_nodes(prefix) if prefix.strip("_") else ():
            if not user.facts.names.isdisjoint(("getattr", "globals")) and any(
                text.startswith(prefix) for text in user.facts.strings
            ):
                yield Reference(user)
        if node.name and not node.parent:
            stem = get_module_stem(node.module.path)
            yield from self.memoize(
                ("getattr", stem),
                lambda: [
                    Reference(user)
                    for module in self.iter_modules("getattr")
                    for user in module.find_nodes_containing(f"getattr({stem},")
                    if _has_computed_getattr(user, stem)
                ],
            )
            for user in node.module.find_nodes_containing("globals()[", "globals().get("):
                if "globals" in user.facts.names:
                    yield Reference(user)

    def _is_registered(self, node: OutlineNode) -> bool:
        """Return whether a decorator may store `node` where code that never names it can run it."""
        for name in node.decorator_names:
            if library_name := self.resolver.find_library_name(node, name):
                package = library_name.partition(".")[0]
                if package == "atexit" or package not in _PLAIN_PACKAGES:
                    return True
            for decorator in self.resolver.find_definitions(node, name):
                facts = decorator.facts
                if decorator.is_class or facts.find_calls(*_STORING_METHODS):
                    return True
                if any(isinstance(target, ast.Subscript) for target, _ in facts.assignments):
                    return True
        return False

    def is_entry_point(self, node: OutlineNode) -> bool:
        """Return whether a library or a registry may run the top-level `node` without naming it."""
        if node.parent or self.is_registered(node):
            return not node.parent
        if self.is_test_code(node) or any(self.iter_references(node)):
            return False
        if node.is_function:
            return not any(self.iter_importers(node.module))
        return not node.is_class or bool(node.facts.bases)

    def iter_reimports(self, module: Module) -> Iterator[Reference]:
        """Yield the test code that may run the top level of `module` again, as `reload` does."""
        names = {get_module_stem(module.path), self.get_package_name(module.path)}
        for user in self.memoize(
            "reimports",
            lambda: list(filter(self.is_test_code, self.iter_nodes(*_IMPORT_FUNCTIONS, "modules"))),
        ):
            if any(map(user.may_contain, names)) and not names.isdisjoint(get_words(user)):
                lines = list(
                    map(user.facts.get_line_number, user.facts.find_calls(*_IMPORT_FUNCTIONS))
                )
                chains = user.facts.attribute_chains - {"sys.modules.get"}
                if any(chain.startswith("sys.modules") for chain in chains):
                    lines = [user.module.get_line_number(user.end - 1)]
                yield from (Reference(user, line) for line in lines)

    def iter_importers(self, module: Module, *, eager_only: bool = False) -> Iterator[Module]:
        """Yield the modules that import `module`; with `eager_only`, while they are imported."""
        stem = get_module_stem(module.path)
        for user in self.iter_modules(stem):
            if user is module or stem not in _get_import_words(user):
                continue
            nodes = (node for node in user.find_nodes_with_word(stem) if node.may_contain("import"))
            if any(
                module in find_loaded_modules(self.project, user, imported)
                for node in nodes
                if not eager_only or (node.imports and not is_deferred_import(node))
                for imported in node.facts.imports
            ):
                yield user

    def is_loaded_at_collection(self, module: Module) -> bool:
        """Return whether pytest imports `module` before it runs the first test."""
        seen = set()

        def search(imported: Module) -> bool:
            seen.add(imported)
            importers = self.iter_importers(imported, eager_only=True)
            return self.layout.is_always_test_code(imported.path) or any(
                search(importer) for importer in importers if importer not in seen
            )

        return self.memoize(("collected", module), lambda: search(module))

    def get_package_name(self, path: str) -> str:
        """Return the top-level package or module name under which `path` is imported."""
        return self._get_dotted_name(path).partition(".")[0]

    def find_package_users(self, module: Module) -> list[Module]:
        """Return the test modules and conftests that import the package of `module`.

        The import may be indirect, through a helper or another package.
        """
        if self.layout.is_always_test_code(module.path):
            return [module]
        packages = [self.get_package_name(module.path)]

        def iter_users() -> Iterator[Module]:
            for package in packages:
                for path in (path for path in self.find_paths("") if package in path):
                    is_test_code = self.layout.is_always_test_code(path)
                    if is_test_code and self.get_package_name(path) == package:
                        yield from filter(None, [self.project.get_module(path)])
                for user in self.iter_modules(package):
                    is_test_code = self.layout.is_always_test_code(user.path)
                    own_package = package if is_test_code else self.get_package_name(user.path)
                    if not is_test_code and own_package in packages:
                        continue
                    if package in _get_import_words(user) or user.may_contain("importorskip"):
                        yield from [user] if is_test_code else []
                        packages.extend([] if is_test_code else [own_package])

        return self.memoize(("users", packages[0]), lambda: list(dict.fromkeys(iter_users())))


def find_loaded_modules(
    project: Project, importer: Module, imported: ImportBinding
) -> list[Module]:
    """Return the project modules that an import runs: each parent package, and the module."""
    parts = [part for part in [*imported.loaded_module.split("."), imported.attribute] if part]
    names = (".".join(parts[:end]) for end in range(not imported.level, len(parts) + 1))
    paths = (project.resolve_import(importer.path, name, imported.level) for name in names)
    return [module for path in paths if path and (module := project.get_module(path))]


def get_conftest_directory(module: Module) -> str:
    """Return the directory of a `conftest.py` with a trailing separator; "" for other modules."""
    directory, name = os.path.split(module.path)
    return os.path.join(directory, "") if name == "conftest.py" else ""


def get_header_line(node: OutlineNode) -> int:
    return node.module.get_line_number(node.header_start)


def get_words(node: OutlineNode) -> frozenset[str]:
    """Return the names and attributes in `node`, and the words in its strings."""
    return node.facts.words.union(*(re.findall(NAME, text) for text in node.facts.strings))


def _get_import_words(module: Module) -> set[str]:
    return module.memoize(
        "import words", lambda: find_import_words(module.source.encode("utf-8", "replace"))
    )


def is_deferred_import(node: OutlineNode) -> bool:
    """Return whether the import statement `node` may not run when its module is imported."""
    masked = node.module.masked
    is_lazy = masked.startswith("lazy", node.start) or "__lazy_modules__" in masked
    return is_lazy or "TYPE_CHECKING" in node.facts.words


def _find_qualifiers(module: Module, name: str) -> list[tuple[int, str]]:
    """Return the offset of each `a.name` or `a:name` with its `a`, which is empty after a call."""
    text, qualifiers = module.text, []
    for offset in find_word_offsets(name, text):
        if match := _QUALIFIER.search(text, max(offset - _MAX_FILE_NAME_LENGTH, 0), offset):
            qualifiers.append((offset, match[1] or ""))
    return qualifiers


def _is_string_end(module: Module, offset: int, name: str) -> bool:
    return module.text.startswith(("'", '"'), offset + len(name))


def _has_identifier(node: OutlineNode, name: str) -> bool:
    """Return whether `name` may occur in `node` outside a plain string."""
    module = node.module
    return (
        not module.is_normalized
        or module.masked.find(name, node.start, node.end) >= 0
        or re.compile(rf"\{{.*{re.escape(name)}").search(module.text, node.start, node.end)
        is not None
    )


def _may_call(user: OutlineNode, use: ast.expr, *, is_also_field: bool) -> bool:
    """Return whether the attribute `use` may be a method that is called, now or by other code.

    `is_also_field` says that some instances have data of that name, which is the likelier meaning.
    """
    parent = user.facts.parents[use]
    if isinstance(parent, ast.Call) and parent.func is use:
        return True
    is_own = format_dotted_name(use).startswith(("self.", "cls.")) or not is_also_field
    is_shown = isinstance(parent, ast.Call) and get_callee_name(parent) in _VALUE_FUNCTIONS
    is_subscripted = isinstance(parent, ast.Subscript)
    return is_own and not (is_shown or is_subscripted or isinstance(parent, _VALUE_CONTEXTS))


def _search_member_uses(
    member: OutlineNode, name: str, module: Module, *, is_also_field: bool
) -> list[Reference]:
    """Return the uses of the attribute `name` in `module`, whatever their receiver."""
    uses: list[Reference] = []
    is_method = member.is_function and _METHOD_DECORATORS.issuperset(member.decorator_names)
    has_use = module is member.module or any(map(module.may_contain, (f".{name}", "getattr")))
    for user in module.find_nodes_with_word(name) if has_use else ():
        is_sibling = user.parent is member.parent and not user.is_function
        is_looked_up = user.may_contain("getattr") and name in user.facts.strings
        if user is not member and (is_sibling or is_looked_up or user.may_contain(f".{name}")):
            uses += (
                Reference(user, user.facts.get_line_number(use))
                for use in _iter_loads(user, name, ast.Name if is_sibling else ast.Attribute)
                if is_sibling or not is_method or _may_call(user, use, is_also_field=is_also_field)
            )
            if user.facts.is_opaque or (is_looked_up and "getattr" in user.facts.names):
                uses.append(Reference(user))
    return uses


def _iter_loads(
    user: OutlineNode, name: str, *kinds: type[ast.Name | ast.Attribute]
) -> Iterator[ast.expr]:
    for use in user.facts.find_nodes(*kinds):
        is_named = (use.id if isinstance(use, ast.Name) else use.attr) == name
        if is_named and isinstance(use.ctx, ast.Load):
            yield use


def _has_computed_getattr(node: OutlineNode, *receivers: str) -> bool:
    return node.may_contain("getattr") and any(
        get_callee_name(call) == "getattr"
        and len(call.args) > 1
        and format_dotted_name(call.args[0]) in receivers
        and get_string_constant(call.args[1]) is None
        for call in node.facts.calls
    )
