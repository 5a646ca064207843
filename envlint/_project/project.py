"""Load the modules of a project, and resolve the imports between them."""

import os
import sys
from collections.abc import Iterable, Iterator

from envlint._project.changes import iter_writing_nodes
from envlint._project.constants import StringListEvaluator
from envlint._project.files import DependencyKind, PathKind, ProjectFiles
from envlint._project.import_paths import find_added_paths
from envlint._project.test_paths import ProjectLayout, get_module_stem
from envlint._syntax.byte_search import (
    RELATIVE_IMPORT_MARKER,
    find_import_statements,
    may_contain_name,
)
from envlint._syntax.facts import ImportBinding, get_call_argument, get_string_constant
from envlint._syntax.modules import Module, OutlineNode
from envlint._syntax.python_tree import parse_import_statement

# These have models, so their source is never read, even in the project that ships them.
_MODELED_LIBRARIES = {
    "pytest",
    "_pytest",
    "mock",
    "unittest",
    "os",
    "contextlib",
    "functools",
    "pathlib",
}


class Project:
    """The modules that one check sees. All reads go through `files`, which records them."""

    def __init__(self, layout: ProjectLayout, files: ProjectFiles) -> None:
        self.layout, self.files, self.settings = layout, files, layout.settings
        self._modules: dict[str, Module | None] = {}
        self._checked_paths: set[str] = set()
        self._has_modifications = False
        self._string_lists = StringListEvaluator(self.get_imported_module, with_conditional=True)

    def add_checked_module(self, module: Module) -> None:
        """Use `module` in place of the file at its path, and treat that file as test code."""
        path = module.path
        is_same = self.layout.may_be_test_code(path) and self.files.load_module(path) is module
        self._has_modifications |= not is_same
        self._checked_paths.add(path)
        self._modules[path] = module

    def replace_modules(self, modules: Iterable[Module]) -> Project:
        """Return a copy of this project in which `modules` replace the files at their paths."""
        project = Project(self.layout, self.files)
        project._modules, project._checked_paths = dict(self._modules), set(self._checked_paths)
        project._has_modifications = self._has_modifications
        for module in modules:
            project.add_checked_module(module)
        return project

    def mark_unparsable(self, path: str) -> None:
        """Treat the file at `path` as unknown code."""
        self._modules[path], self._has_modifications = None, True

    def is_shared(self, module: Module) -> bool:
        """Return whether `module` is a dependency that every check sees as this one does."""
        is_dependency = module.path not in self._checked_paths
        return (
            is_dependency
            and self._modules.get(module.path) is module
            and not self._has_modifications
        )

    def get_module(self, path: str) -> Module | None:
        """Return the module at `path`, or None if it cannot be read or outlined."""
        self.files.dependency_keys.add((DependencyKind.CONTENT, path))
        if path not in self._modules:
            self._modules[path] = self.files.load_module(path)
        return self._modules[path]

    def get_writing_nodes(self, module: Module) -> list[OutlineNode]:
        """Return the innermost outline nodes of `module` that may leak a write."""
        known = self.layout.known
        return module.memoize(("changes", known), lambda: list(iter_writing_nodes(module, known)))

    def find_binders(self, outline_nodes: list[OutlineNode], name: str) -> list[OutlineNode]:
        """Return those of `outline_nodes`, a module or class body, that bind `name`, in order."""
        return [
            outline_node
            for outline_node in self.find_possible_binders(outline_nodes, name)
            if outline_node.binds_name(name)
        ]

    def find_possible_binders(
        self, outline_nodes: list[OutlineNode], name: str
    ) -> list[OutlineNode]:
        """Return a superset of `find_binders(outline_nodes, name)`, without parsing."""
        if not outline_nodes:
            return []
        first = outline_nodes[0]
        if first.sibling_index is None:
            first.sibling_index = _build_bound_name_index(outline_nodes)
        return first.sibling_index.get(name, [])

    def resolve_import(self, importer: str, name: str, level: int = 0) -> str | None:
        """Return the file or namespace package that the file `importer` imports as `name`.

        `level` is the number of leading dots. Return None if the module is not in the project.
        """
        module = None if level else self.get_module(importer)
        added_paths = find_added_paths(module) if module else ()
        key = (self.layout, importer.rpartition(os.sep)[0], name, level, added_paths)
        return self.files.memoize(
            key, lambda: self._resolve_import(importer, name.split("."), level, added_paths)
        )

    def get_imported_module(self, importer: Module, imported: ImportBinding) -> Module | None:
        path = self.resolve_import(importer.path, imported.module, imported.level)
        return self.get_module(path) if path else None

    def _resolve_import(
        self, importer: str, parts: list[str], level: int, added_paths: tuple[str, ...]
    ) -> str | None:
        if level:
            base = importer
            for _ in range(level):
                base = os.path.dirname(base)
            return self._locate_module(os.path.join(base, *filter(None, parts)))
        if parts[0] in _MODELED_LIBRARIES or (
            parts[0] in sys.stdlib_module_names and parts[0] != "test"
        ):
            return None
        key = (self.layout, os.path.dirname(importer), added_paths)
        bases = self.files.memoize(key, lambda: self._build_search_path(importer, added_paths))
        candidates = [self._locate_module(os.path.join(base, *parts)) for base in bases]
        files = (path for path in candidates if path and path.endswith(".py"))
        return next(files, None) or next(filter(None, candidates), None)

    def _build_search_path(self, importer: str, added_paths: tuple[str, ...]) -> list[str]:
        """Return the directories that are probably on `sys.path` when `importer` is loaded.

        `added_paths` are those that `importer` itself adds, each relative to an unknown ancestor.
        """
        root, ancestors = self.settings.root, self.layout.list_ancestor_directories(importer)
        packages = list(filter(self._is_package, ancestors))
        bases = [ancestor for ancestor in ancestors if ancestor not in packages]
        bases += [*self.settings.pytest.pythonpath, root]
        bases += [os.path.join(root, "src"), os.path.join(root, "lib")]
        if root in packages:
            bases.append(os.path.dirname(root))
        bases += filter(self.layout.is_in_test_directory, packages)
        for ancestor in ancestors:
            conftest = self.files.read(path := os.path.join(ancestor, "conftest.py")) or b""
            if b"sys.path" in conftest and (module := self.files.load_module(path)):
                added_paths += find_added_paths(module)
        added = (os.path.join(ancestor, path) for path in added_paths for ancestor in ancestors)
        bases += (path for path in added if self.files.get_kind(path) is PathKind.DIRECTORY)
        return list(dict.fromkeys(bases))

    def _is_package(self, directory: str) -> bool:
        return self.files.get_kind(os.path.join(directory, "__init__.py")) is PathKind.FILE

    def _locate_module(self, stem: str) -> str | None:
        """Return the package, module or namespace directory at `stem`, a path without `.py`."""
        below_root = stem[len(self.settings.root) :].split(os.sep)
        is_external = any(name.startswith((".", "site-packages")) for name in below_root)
        if is_external or not self.layout.is_inside(stem):
            return None
        is_directory = self.files.get_kind(stem) is PathKind.DIRECTORY
        if is_directory and self._is_package(stem):
            return os.path.join(stem, "__init__.py")
        if self.files.get_kind(stem + ".py") is PathKind.FILE:
            return stem + ".py"
        return stem if is_directory else None

    def find_submodule(self, package: str, name: str) -> str | None:
        directory = package.removesuffix(os.sep + "__init__.py")
        return (
            None
            if directory.endswith(".py")
            else self.resolve_import(directory + os.sep, name, level=1)
        )

    def get_dotted_name(self, path: str) -> str:
        """Return the module name under which the file at `path` is imported."""
        parts = (
            [] if get_module_stem(path) != os.path.basename(path)[:-3] else [get_module_stem(path)]
        )
        for directory in self.layout.list_ancestor_directories(path):
            if not self._is_package(directory):
                break
            parts.insert(0, os.path.basename(directory))
        return ".".join(parts)

    def get_conftests(self, path: str) -> list[Module]:
        """Return the `conftest.py` modules that apply to `path`, outermost first."""
        directories = self.layout.list_ancestor_directories(path)[::-1]
        modules = (
            self.get_module(os.path.join(directory, "conftest.py")) for directory in directories
        )
        return [module for module in modules if module]

    def get_declared_plugins(self, module: Module) -> list[str]:
        """Return the paths of the plugins that `module` loads by `pytest_plugins` or
        `import_plugin`.
        """
        items = self._string_lists.evaluate_strings(module, "pytest_plugins")
        names = [name for item in items for name in item.split(",")]
        for hook in module.find_nodes_with_word("import_plugin"):
            calls = hook.facts.find_calls("import_plugin")
            names += filter(
                None, (get_string_constant(get_call_argument(call, 0, "modname")) for call in calls)
            )
        return [path for name in names if (path := self.resolve_import(module.path, name))]

    def get_plugins(self, module: Module) -> list[Module]:
        """Return the project's own pytest plugins that are loaded when `module` is run."""
        paths = [self.resolve_import(module.path, name) for name in self.settings.pytest.plugins]
        for source in [*self.get_conftests(module.path), module]:
            paths += self.get_declared_plugins(source)
        plugins: list[Module] = []
        for path in paths:
            if path and (plugin := self.get_module(path)) and plugin not in plugins:
                plugins.append(plugin)
                paths += self.get_declared_plugins(plugin)
        return plugins

    def iter_importers(self, path: str, names: set[str] | None = None) -> Iterator[Module]:
        """Yield the modules of possible test code that import the file at `path`.

        With `names`, yield only those that may contain one of them. "*" matches a star import.
        """
        stem = get_module_stem(path)
        # A `TestCase` outside the test paths may have subclasses outside them too.
        anywhere = not self.layout.may_be_test_code(path)
        candidates = set(self.files.find_importing(stem, anywhere=anywhere))
        if path.endswith("__init__.py"):
            package = os.path.join(os.path.dirname(path), "")
            relative = self.files.find_importing(RELATIVE_IMPORT_MARKER)
            candidates.update(
                importer_path for importer_path in relative if importer_path.startswith(package)
            )
        for candidate in sorted(candidates - {path}):
            is_named = names is None or may_contain_name(self.files.read(candidate) or b"", names)
            if is_named and (module := self.get_module_if_importing(candidate, path)):
                yield module

    def get_module_if_importing(self, candidate: str, path: str) -> Module | None:
        """Return the module at `candidate` if it imports the file at `path`, else None."""
        module = self.get_module(candidate) if self._may_import(candidate, path) else None
        return (
            module if module and self._imports_file(module, path, get_module_stem(path)) else None
        )

    def _may_import(self, candidate: str, path: str) -> bool:
        """Return whether `candidate` may import `path`, by a text search that needs no outline."""
        data, stem = self.files.read(candidate) or b"", get_module_stem(path)
        if b"pytest_plugins" in data or not stem.isascii():
            return True
        for statement in find_import_statements(data):
            if stem.encode() in statement or (path.endswith("__init__.py") and b"." in statement):
                imports = parse_import_statement(statement.decode("utf-8", "replace"))
                if imports is None or any(
                    self._loads_file(candidate, imported, path) for imported in imports
                ):
                    return True
        return False

    def _imports_file(self, module: Module, path: str, stem: str) -> bool:
        is_package = path.endswith("__init__.py")
        for outline_node in module.find_nodes_with_word("import" if is_package else stem):
            if outline_node.may_contain("import") or outline_node.may_contain("pytest_plugins"):
                if outline_node.facts.is_opaque and stem in outline_node.text_words:
                    return True
                if any(
                    self._loads_file(module.path, imported, path)
                    for imported in outline_node.facts.imports
                ):
                    return True
        return path in self.get_declared_plugins(module)

    def _loads_file(self, importer: str, imported: ImportBinding, path: str) -> bool:
        """Return whether the import `imported`, in the file `importer`, loads the file at `path`.

        `from a.b import c` loads `a`, `a.b`, and `a.b.c` if that is a module.
        """
        parts = [part for part in [*imported.loaded_module.split("."), imported.attribute] if part]
        ends = [index + 1 for index, part in enumerate(parts) if part == get_module_stem(path)]
        if not imported.loaded_module:
            ends.append(0)
        names = (".".join(parts[:end]) for end in ends)
        return any(self.resolve_import(importer, name, imported.level) == path for name in names)

    def may_be_test_code(self, path: str) -> bool:
        """Return whether `path` may be test code. Any other file is code under test."""
        has_test_path = path in self._checked_paths or self.layout.may_be_test_code(path)
        return has_test_path or self.is_behave_environment(path)

    def is_behave_environment(self, path: str) -> bool:
        directory, _, name = path.rpartition(os.sep)
        if name != "environment.py" or self.files.get_kind(path) is not PathKind.FILE:
            return False
        return self.files.get_kind(os.path.join(directory, "steps")) is PathKind.DIRECTORY


def _build_bound_name_index(outline_nodes: list[OutlineNode]) -> dict[str, list[OutlineNode]]:
    index: dict[str, list[OutlineNode]] = {}
    for outline_node in outline_nodes:
        for word in outline_node.candidate_bound_names:
            index.setdefault(word, []).append(outline_node)
    return index
