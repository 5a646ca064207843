"""Detect decorators and `with` blocks whose code the analysis has not read.

Such a wrapper may restore the environment itself, or supply a test's parameters.
"""

import ast
import sys

from envlint._fixes.editing.definition import EditableFunction, SourceStatement
from envlint._fixes.fix_targets import FixTarget
from envlint._project.resolution import NameResolver
from envlint._syntax.facts import format_dotted_name, get_callee_name
from envlint._syntax.modules import OutlineNode

_TEST_PACKAGES = ("pytest", "mock", "pytest_asyncio", "unittest")
_TRANSPARENT_DECORATORS = ("builtins.staticmethod", "builtins.classmethod")
_NEUTRAL_DECORATORS = (
    *("responses.activate", "httpretty.activate", "respx.mock", "flaky.flaky"),
    *("freezegun.freeze_time", "time_machine.travel", "vcr.use_cassette"),
)
"""These keep the function's signature, and change neither the environment nor the directory."""
_NEUTRAL_PACKAGES = ("ddt.", "parameterized.", "hypothesis.", "django.test.", "requests_mock.")
"""Their decorators change no resource either, but may supply parameters."""
_BUILTIN_FIXTURES = ("caplog", "capsys", "capfd", "tmpdir", "tmp_path", "monkeypatch", "mocker")
_MAX_ALIAS_DEPTH = 3


def find_external_with_block(
    target: FixTarget, function: EditableFunction
) -> SourceStatement | None:
    """Return the innermost `with` around a write of `target` whose context manager is unknown."""
    for statement in target.write_statements:
        for outer in function.get_path(statement)[-2::-1]:
            items = outer.tree.items if isinstance(outer.tree, ast.With | ast.AsyncWith) else ()
            if not all(_is_known_context_manager(function, item.context_expr) for item in items):
                return outer
    return None


def _is_known_context_manager(function: EditableFunction, manager: ast.expr) -> bool:
    """Return whether `manager` is from the standard library, a test library or the project."""
    name, resolver = format_dotted_name(manager), function.definition.resolver
    is_builtin = name.partition(".")[0] in _BUILTIN_FIXTURES or name.endswith(".open()")
    if is_builtin or name.startswith(("self.assert", "self.subTest")):
        return True
    if library_name := resolver.find_library_name(function.outline_node, name):
        return library_name.partition(".")[0] in (*_TEST_PACKAGES, *sys.stdlib_module_names)
    definitions = resolver.find_definitions(function.outline_node, name)
    return not name.startswith(("self.", "cls.")) and any(node.name for node in definitions)


def find_external_decorators(function: EditableFunction) -> list[str]:
    """Return the names of the decorators of `function` that are not known to be transparent.

    Each may restore a leaked variable, or supply or hide the function's parameters.
    """
    resolver, names = function.definition.resolver, map(get_callee_name, function.all_decorators)
    return [name for name in names if not _is_transparent(resolver, function.outline_node, name)]


def has_unknown_decorator(target: FixTarget, function: EditableFunction) -> bool:
    """Return whether a decorator of `function` may write or restore an environment variable."""
    file, node = target.file, function.outline_node
    for name in find_external_decorators(function):
        if library_name := file.resolver.find_library_name(node, name):
            is_standard = library_name.partition(".")[0] in sys.stdlib_module_names
            if not is_standard and not library_name.startswith(_NEUTRAL_PACKAGES):
                return True
        else:
            definitions = file.resolver.find_definitions(node, name)
            if not definitions or any(map(file.may_access_resources, definitions)):
                return True
    return False


def _is_transparent(resolver: NameResolver, node: OutlineNode, name: str, depth: int = 0) -> bool:
    """Return whether the decorator `name` is a builtin, from a test library, or an alias of one."""
    if library_name := resolver.find_library_name(node, name):
        is_listed = library_name in (*_TRANSPARENT_DECORATORS, *_NEUTRAL_DECORATORS)
        return is_listed or library_name.partition(".")[0] in _TEST_PACKAGES
    # Resolve an alias such as `slow = pytest.mark.slow`.
    binders = resolver.find_definitions(node, name) if depth < _MAX_ALIAS_DEPTH else []
    is_alias = bool(binders) and all(not node.name and node.facts.assignments for node in binders)
    return is_alias and all(
        _is_transparent(resolver, binder, get_callee_name(value), depth + 1)
        for binder in binders
        for _, value in binder.facts.assignments
    )
