"""Decide which files a test run loads, and which definitions in them are test code."""

import ast
import os
from enum import Enum, auto
from fnmatch import fnmatch

from envlint._base.paths import is_at_or_below
from envlint._library_specs.callables import is_test_case_class
from envlint._library_specs.lookup import get_last_name
from envlint._project.constants import StringListEvaluator
from envlint._project.project import Project
from envlint._project.resolution import NameResolver
from envlint._project.test_paths import get_module_stem, is_named_for_tests
from envlint._syntax.facts import format_dotted_name, get_callee_name
from envlint._syntax.modules import Module, OutlineNode


class Framework(Enum):
    """A BDD framework. Each member's name is that of the framework's package."""

    pytest_bdd = auto()
    behave = auto()


_STEP_DECORATORS = ("given", "when", "then", "step")


class SuiteIndex:
    def __init__(self, project: Project) -> None:
        self.project, self.layout, self.settings = project, project.layout, project.settings
        self._resolver = NameResolver(project)
        self._string_lists = StringListEvaluator(
            project.get_imported_module, with_conditional=False
        )
        self._ignored_directories: dict[str, str | None] = {}
        self._ignore_lists: dict[str, tuple[list[str], list[str]]] = {}
        """The paths and the globs that pytest ignores in each directory."""

    def is_test_code(self, path: str) -> bool:
        """Return whether a test run loads `path`, directly or through the imports of test code."""
        if not self.layout.may_be_test_code(path):
            return self._is_loaded_by_runner(path)
        seen, pending = {path}, [path]
        for helper in pending:
            if self._is_loaded_by_runner(helper) or self._is_imported_by_sibling(helper):
                return True
            for user in (module.path for module in self.project.iter_importers(helper)):
                if self.layout.is_always_test_code(user) and not self.is_ignored(user):
                    return True
                if user not in seen:
                    seen.add(user)
                    pending.append(user)
        return False

    def _is_imported_by_sibling(self, path: str) -> bool:
        """Return whether a test module or `conftest.py` in the same directory imports `path`.

        That is true of most helpers, and avoids a search of the whole project.
        """
        files, stem = self.project.files, get_module_stem(path).encode("utf-8", "replace")
        users = files.memoize(
            ("test siblings", self.layout, os.path.dirname(path)),
            lambda: list(filter(self.layout.is_always_test_code, files.list_siblings(path))),
        )
        return any(
            stem in (files.read_untracked(user) or b"")
            and self.project.get_module_if_importing(user, path)
            and not self.is_ignored(user)
            for user in users
        )

    def _is_loaded_by_runner(self, path: str) -> bool:
        """Return whether the test runner itself imports `path`, as tests, a plugin or a package."""
        if self.layout.is_always_test_code(path):
            return not self.is_ignored(path)
        if self.layout.may_be_test_code(path):
            if path.endswith(os.sep + "__init__.py") and self._is_test_package(path):
                return True
            if any(
                self.project.resolve_import(path, name) == path
                for name in self.settings.pytest.plugins
            ):
                return True
        if self.layout.is_vendored(path):
            return False
        module = self.project.get_module(path)
        has_tests = module is not None and any(
            map(self._is_test_case_or_step, module.outline_nodes)
        )
        return (has_tests or self.project.is_behave_environment(path)) and not self.is_ignored(path)

    def _is_test_package(self, path: str) -> bool:
        package = os.path.join(os.path.dirname(path), "")
        package_files = (
            file_path
            for file_path in self.project.files.find_containing("")
            if file_path.startswith(package)
        )
        return any(map(self.layout.is_always_test_code, package_files))

    def is_test_node(self, outline_node: OutlineNode) -> bool:
        """Return whether `outline_node` is test code. In code under test, only a `TestCase` is."""
        module = outline_node.module
        if self.layout.may_be_test_code(module.path) or is_named_for_tests(module.path):
            return True
        while outline_node.parent:
            outline_node = outline_node.parent
        if self._is_test_case_or_step(outline_node) or self.project.is_behave_environment(
            module.path
        ):
            return True
        return any(map(self.get_step_framework, module.outline_nodes))

    def may_be_collected(self, outline_node: OutlineNode) -> bool:
        """Return whether `outline_node` is in a test module, or is a `TestCase`."""
        return self.layout.is_test_module(outline_node.module.path) or self.is_test_case(
            outline_node
        )

    def _is_test_case_or_step(self, outline_node: OutlineNode) -> bool:
        return self.is_test_case(outline_node) or self.get_step_framework(outline_node) is not None

    def is_test_case(self, outline_node: OutlineNode) -> bool:
        """Return whether `outline_node` is a `TestCase`, or defines one under `if` or `try`."""
        if (
            outline_node.is_function
            or not outline_node.may_contain("class")
            or not outline_node.may_contain("(")
        ):
            return False
        nested = [] if outline_node.is_class else outline_node.facts.find_nodes(ast.ClassDef)
        bases = [(outline_node, format_dotted_name(base)) for cls in nested for base in cls.bases]
        named = [
            cls for _, base in bases for cls in self._resolver.find_definitions(outline_node, base)
        ]
        classes = (
            cls
            for subclass in [outline_node, *named]
            for cls in self._resolver.find_class_hierarchy(subclass)
        )
        bases += [(cls, base) for cls in classes for base in cls.facts.bases]
        names = (self._resolver.find_library_name(*base) or "" for base in bases)
        return any(map(is_test_case_class, names))

    def get_step_framework(self, outline_node: OutlineNode) -> Framework | None:
        """Return the BDD framework for which `outline_node` is a step function, or None."""
        if not outline_node.is_function or outline_node.parent or not outline_node.is_decorated:
            return None
        is_in_steps = os.path.basename(os.path.dirname(outline_node.module.path)) == "steps"
        if not is_in_steps and not any(map(outline_node.module.may_contain, Framework.__members__)):
            return None
        for name in map(get_callee_name, outline_node.facts.decorators):
            full_name = self._resolver.find_library_name(outline_node, name)
            if get_last_name(full_name or name).lower() not in _STEP_DECORATORS:
                continue
            if full_name:
                return Framework.__members__.get(full_name.partition(".")[0])
            if is_in_steps and not self._resolver.find_definitions(outline_node, name):
                return Framework.behave  # behave injects its decorators into step modules.
        return None

    def is_ignored(self, path: str) -> bool:
        """Return whether pytest's configuration certainly excludes `path` or a parent directory."""
        if os.path.basename(path) == "conftest.py":
            return self._find_ignored_directory(os.path.dirname(path)) is not None
        return self.find_ignored_path(path) is not None

    def find_ignored_path(self, path: str) -> str | None:
        """Return the file `path`, or its highest parent directory, if pytest ignores that."""
        if path in self.settings.pytest.testpaths:
            return None
        directory = self._find_ignored_directory(os.path.dirname(path))
        return directory or (path if self._is_ignored_entry(path) else None)

    def _find_ignored_directory(self, directory: str) -> str | None:
        if directory not in self._ignored_directories:
            options, root, ignored = self.settings.pytest, self.settings.root, None
            if directory != root and directory not in options.testpaths:
                if is_at_or_below(directory, root):
                    ignored = self._find_ignored_directory(os.path.dirname(directory))
                if not ignored and (
                    self._is_ignored_entry(directory)
                    or any(
                        _matches_norecursedirs(glob, directory) for glob in options.norecursedirs
                    )
                ):
                    ignored = directory
            self._ignored_directories[directory] = ignored
        return self._ignored_directories[directory]

    def _is_ignored_entry(self, path: str) -> bool:
        """Return whether an option or a `conftest.py` lists `path` itself."""
        directory, options = os.path.dirname(path), self.settings.pytest
        if directory not in self._ignore_lists:
            conftests = self.project.get_conftests(path)[::-1]
            self._ignore_lists[directory] = (
                [*options.ignore, *self._get_listed_paths(conftests, "collect_ignore")],
                [*options.ignore_glob, *self._get_listed_paths(conftests, "collect_ignore_glob")],
            )
        paths, globs = self._ignore_lists[directory]
        return path in paths or any(fnmatch(path, glob) for glob in globs)

    def _get_listed_paths(self, conftests: list[Module], name: str) -> list[str]:
        """Return the paths in the variable `name` of the first of `conftests` that defines it."""
        for conftest in conftests:
            if conftest.may_contain(name) and self.project.find_binders(
                conftest.outline_nodes, name
            ):
                directory = os.path.dirname(conftest.path)
                items = self._string_lists.evaluate_strings(conftest, name)
                return [os.path.normpath(os.path.join(directory, item)) for item in items]
        return []


def _matches_norecursedirs(glob: str, directory: str) -> bool:
    """Return whether `directory` matches `glob`, by pytest's rule for `norecursedirs`."""
    glob = glob.replace("/", os.sep)
    if os.sep not in glob:
        return fnmatch(os.path.basename(directory), glob)
    return fnmatch(directory, glob if os.path.isabs(glob) else f"*{os.sep}{glob}")
