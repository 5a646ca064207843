"""Build references to `os`, `mock` and `pytest` from the imports that a file has."""

import os
import re
from functools import cache, cached_property
from itertools import product

from envlint._fixes.editing.edit_buffer import EditBuffer, UnfixableError
from envlint._fixes.editing.source_lines import SourceLines
from envlint._project.resolution import NameResolver
from envlint._syntax.facts import ImportBinding, iter_import_bindings

_PATCH_NAMES = ("unittest.mock.patch", "mock.patch", "mock.mock.patch")
_MOCK_WORDS = frozenset(["mock", "patch"])
_PUBLIC_NAMES = {"_pytest.monkeypatch.MonkeyPatch": "pytest.MonkeyPatch"}
_PYTHON_3_NAMES = ("unittest.mock", "pytest.MonkeyPatch", "os.fsdecode")
_MAX_SAMPLED_FILES = 12
"""This many of the nearest files that mention `patch` stand for the style of the project."""
_IMPORT_STYLES = (rb"import [\w ,]*\bpatch\b", rb"import [\w ,]*\bmock\b")
_TARGET_STYLES = (rb"""patch\.dict\(\s*["']os\.environ""", rb"patch\.dict\(\s*(os\.)?environ")


class FileImports:
    """The imports of one file, and the way in which it, or else its project, uses `mock.patch`."""

    def __init__(self, source: SourceLines, resolver: NameResolver) -> None:
        self.source, self._module, self._resolver = source, source.module, resolver
        self.prefers_first = cache(self._prefers_first)

    @cached_property
    def top_level_imports(self) -> dict[ImportBinding, int]:
        """The unconditional top-level imports, each with the index of its first logical line."""
        lines = (line for line in self.source.top_level_lines if "import" in line.masked)
        nodes = [(node, line.index) for line in lines for node in line.facts.tree]
        return {bound: index for node, index in nodes[::-1] for bound in iter_import_bindings(node)}

    @cached_property
    def by_origin(self) -> dict[str, ImportBinding]:
        """The first in the file of `top_level_imports` for each imported dotted name."""
        imports = self.top_level_imports
        return {_PUBLIC_NAMES.get(bound.origin, bound.origin): bound for bound in imports}

    def is_name_used(self, name: str) -> bool:
        """Return whether the file uses or binds `name`, in any scope."""
        return bool(re.search(rf"(?<![\w.])(?<!from ){name}\b", self._module.masked))

    @cached_property
    def patch_import(self) -> tuple[ImportBinding, str] | None:
        """The import that provides `patch` with the fewest dots, and the attribute path to it.

        For `from unittest import mock` the path is `.patch`. Re-exports through a compatibility
        module are resolved.
        """
        nodes = self._module.find_nodes_with_words(_MOCK_WORDS)
        for suffix, node in product(("", ".patch", ".mock.patch"), nodes):
            for imported in () if node.parent else node.imports:
                if _MOCK_WORDS & {imported.attribute, *imported.loaded_module.split(".")}:
                    origins = self._resolver.iter_resolutions(node, imported.name + suffix)
                    if any(origin in _PATCH_NAMES for origin in origins):
                        return imported, suffix
        return None

    @cached_property
    def _nearby_contents(self) -> list[bytes]:
        """The contents of the test modules that mention `patch`, nearest directory first."""
        directory, files = os.path.dirname(self._module.path), self._resolver.project.files
        paths = [path for path in files.find_containing("patch") if path != self._module.path]
        paths.sort(key=lambda path: os.path.relpath(path, directory).count(os.sep))
        return [files.read(path) or b"" for path in paths[:_MAX_SAMPLED_FILES]]

    def _prefers_first(self, patterns: tuple[bytes, bytes]) -> bool:
        """Return whether the first of `patterns` prevails in this file, or else in nearby ones."""
        text = self._module.source.encode("utf-8", "replace")
        if not any(re.search(pattern, text) for pattern in patterns):
            text = b"\n".join(self._nearby_contents)
        return len(re.findall(patterns[0], text)) > len(re.findall(patterns[1], text))


class ImportingBuffer(EditBuffer):
    """An `EditBuffer` that also records the imports which its new code needs.

    `require("os.environ")` returns `environ` after `from os import environ`. In a file with no
    import from `os`, it returns `os.environ` and records `import os`.
    """

    def __init__(self, imports: FileImports, indent_unit: str | None = None) -> None:
        super().__init__(imports.source, indent_unit)
        self._imports, self._existing = imports, imports.by_origin
        self.new_imports: set[str] = set()
        """The import statements to add."""
        self.required_names: set[str] = set()
        """The imported names, existing or new, that the new code references."""
        self.first_use_index = len(self.source.lines)
        """The index of the line before which `required_names` must have been imported."""

    def _check_available(self, origin: str) -> None:
        if self.source.style.oldest_python < (3, 0) and origin.startswith(_PYTHON_3_NAMES):
            raise UnfixableError(f"the project supports Python 2, which lacks {origin}")

    def _use_import(self, imported: ImportBinding) -> str:
        name = imported.name
        if self._imports.top_level_imports.get(imported, 0) >= self.first_use_index:
            raise UnfixableError(f"{name} is imported below this code; move that import up")
        self.required_names.add(name)
        return name

    def _add_import(self, module: str, name: str = "") -> str:
        self._check_available(f"{module}.{name}")
        self.new_imports.add(f"from {module} import {name}" if name else f"import {module}")
        self.required_names.add(name or module)
        return name or module

    def require(self, origin: str) -> str:
        """Return an expression for `origin`, which is `module` or `module.attribute`."""
        self._check_available(origin)
        module, dot, attribute = origin.partition(".")
        direct = self._existing.get(origin)
        if direct and (module == "pytest" or module not in self._existing):
            return self._use_import(direct)
        imported = self._existing.get(module)
        prefix = self._use_import(imported) if imported else self._add_import(module)
        return prefix + dot + attribute

    def require_pytest_type(self, name: str) -> str:
        """Return an annotation for `pytest.<name>`, reusing an import under `TYPE_CHECKING`."""
        blocks = self.source.module.find_nodes_with_word("TYPE_CHECKING")
        if "pytest" in self._existing or not any(block.binds_name("pytest") for block in blocks):
            return self.require(f"pytest.{name}")
        quote = "" if "__future__.annotations" in self._existing else self.source.quote
        return f"{quote}pytest.{name}{quote}"

    def require_iterator(self) -> str:
        """Return the name of a generic `Iterator` type, for the annotation of a fixture."""
        for origin in ("collections.abc.Iterator", "typing.Iterator"):
            if origin in self._existing:
                return self._use_import(self._existing[origin])
        if self._imports.is_name_used("Iterator"):
            return self.require("typing.Iterator")
        module = "collections.abc" if self.source.style.oldest_python >= (3, 9) else "typing"
        return self._add_import(module, "Iterator")

    def format_getcwd_call(self) -> str:
        """Return `os.getcwd()`, or `Path.cwd()` if the project's ruff rules prefer `pathlib`."""
        path_class = self._existing.get("pathlib.Path")
        if path_class and re.search("PTH|'ALL'", self.source.style.ruff_settings):
            return f"{self._use_import(path_class)}.cwd()"
        return f"{self.require('os.getcwd')}()"

    def require_patch(self) -> str:
        """Return an expression for `mock.patch`, in the style of the file or its project."""
        imports = self._imports
        if imports.patch_import:
            return self._use_import(imports.patch_import[0]) + imports.patch_import[1]
        can_add_mock = not imports.is_name_used("mock")
        if not imports.is_name_used("patch"):
            for imported in imports.top_level_imports:
                if imported.attribute and f"{imported.module}.patch" in _PATCH_NAMES:
                    return self._add_import(imported.module, "patch")
            # Only the standard library is certain to be installed, whatever other files import.
            if not can_add_mock or imports.prefers_first(_IMPORT_STYLES):
                return self._add_import("unittest.mock", "patch")
        if not can_add_mock:
            raise UnfixableError("the names mock and patch are already in use; rename one")
        return self._add_import("unittest", "mock") + ".patch"

    def format_snapshot_call(self) -> str:
        """Return `patch.dict(os.environ)`, in the style of the file or else of its project."""
        is_string = self._imports.prefers_first(_TARGET_STYLES)
        format_target = self.source.format_string_literal if is_string else self.require
        return f"{self.require_patch()}.dict({format_target('os.environ')})"
