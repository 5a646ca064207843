"""Add or extend fixtures, setups and teardowns, in the style of the function that leaks."""

import ast
import re
from itertools import count

from envlint._fixes.checked_file import CheckedFile
from envlint._fixes.editing.definition import EditableFunction, SourceStatement
from envlint._fixes.editing.edit_buffer import UnfixableError
from envlint._fixes.editing.snippets import indent_code, is_pure
from envlint._fixes.editing.source_lines import LogicalLine
from envlint._fixes.rewrites.fix_builder import FileFixBuilder, FixBuilder
from envlint._fixes.rewrites.rewrite import TEARDOWNS_BY_SETUP, Rewrite
from envlint._syntax.facts import Facts, FunctionNode
from envlint._syntax.modules import OutlineNode

_TESTCASE_METHODS = ("setUp", "tearDown", "tearDownClass")


def format_definition(
    model: EditableFunction | None, signature: str, body: list[str], return_type: str = "None"
) -> list[str]:
    """Return the lines of `def signature`, annotated and documented if `model` is.

    A project whose linters require annotations or docstrings has them on `model` too.
    """
    annotation = f" -> {return_type}" if needs_annotation(model) else ""
    if model and model.node.get_docstring() is not None:
        body = ['"""Restore the environment after the tests."""', *body]
    return [f"def {signature}{annotation}:", *indent_code(body)]


def needs_annotation(model: EditableFunction | None) -> bool:
    """Return whether `model` has a return type, or tells a type checker to accept its absence."""
    return bool(model and (model.node.returns or "type: ignore" in model.header.tail))


def find_first_definition(file: CheckedFile, cls: OutlineNode | None) -> LogicalLine | None:
    """Return the start of the first definition in `cls`, or else in `file`, with its comments.

    Class-level setup and teardown are skipped, so that a new method goes below them.
    """
    nodes = [node for node in (cls.members if cls else file.module.outline_nodes) if node.name]
    nodes.sort(key=lambda node: bool(cls) and node.name.endswith(("Class", "_class")))
    lines = (file.source.get_line_at(node.start) for node in nodes)
    return next(map(file.source.find_comment_start, lines), None)


def insert_definition(
    builder: FileFixBuilder, code: list[str], cls: OutlineNode | None = None
) -> None:
    """Insert `code` above the first definition of `cls` or the file, or else at the file's end."""
    if start := find_first_definition(builder.file, cls):
        gap = [] if builder.is_removed(start) else [""] if cls else ["", ""]
        builder.prepend_before(start, code + gap, start.indent)
    elif builder.source.top_level_lines:
        builder.insert_after(builder.source.last_line, ["", "", *code], "")
    else:
        raise UnfixableError


def define_function(
    builder: FileFixBuilder,
    model: EditableFunction | None,
    preferred_name: str,
    body: list[str],
    fixture_options: str | None = None,
    cls: OutlineNode | None = None,
    parameters: str = "",
) -> str:
    """Add a function to `cls` or the file, or reuse one with the same code. Return its name.

    With `fixture_options`, the arguments of the `fixture` decorator, it is a generator fixture.
    `model` sets the style.
    """
    file, decorators, return_type = builder.file, [], "None"
    if fixture_options is not None:
        decorators = [f"@{builder.require('pytest.fixture')}({fixture_options})".removesuffix("()")]
        return_type = f"{builder.require_iterator()}[None]" if needs_annotation(model) else ""
    for number in count(1):
        name = preferred_name if number == 1 else f"{preferred_name}_{number}"
        signature = f"{name}({'self' if cls else parameters})"
        code = decorators + format_definition(model, signature, body, return_type)
        old = file.find_member(cls, name)
        if old and _dump_code(*old.facts.tree) == _dump_code(*ast.parse("\n".join(code)).body):
            break
        if not file.module.may_contain_word(name) and not file.fixtures.find_by_name(name):
            insert_definition(builder, code, cls)
            break
    return name


def _dump_code(function: ast.AST) -> list[str]:
    """Return the decorators and statements of `function`, without its docstring."""
    assert isinstance(function, FunctionNode)
    statements = function.body[ast.get_docstring(function) is not None :]
    return [*map(ast.unparse, function.decorator_list + statements)]


def add_teardown_guard(
    builder: FixBuilder, statement: SourceStatement, saves: list[str], restores: list[str]
) -> None:
    """Insert `saves` above `statement` and every `return`, and `restores` in the teardown."""
    function = builder.function
    first = function.first_statement if function.return_statements else statement
    builder.prepend_to_statement(first, saves)
    append_to_teardown(builder, builder.rewrite.teardown, restores)


def append_to_teardown(
    builder: FixBuilder, teardown: EditableFunction | None, statements: list[str]
) -> None:
    """Append `statements` to `teardown`, or add a teardown for `builder.function` if it is None."""
    function = builder.function
    statements = [*statements, *(f"{name}()" for name in builder.require_refresh_functions())]
    if not teardown:
        code = _format_override(builder, TEARDOWNS_BY_SETUP[function.name][0], [], statements)
        gap = [""] if function.receiver else ["", ""]
        builder.insert_after(function.lines[-1], gap + code, function.header.indent)
        return
    old, new = rf"\b{function.receiver}\.", f"{teardown.receiver}."
    statements = [re.sub(old, new, code) for code in statements]
    if _replace_pass(builder, teardown, statements):
        return
    if teardown.name in _TESTCASE_METHODS and teardown.returns_value:
        raise UnfixableError(f"{teardown.name} may return a pending result; restore it afterwards")
    if teardown.return_statements == teardown.body[-1:] and is_pure(teardown.last_line.facts):
        builder.insert_before(teardown.last_line, statements, teardown.body_indent)
    else:
        builder.insert_after(teardown.last_line, statements, teardown.body_indent)


def _replace_pass(builder: FixBuilder, function: EditableFunction, statements: list[str]) -> bool:
    """Make `statements` the body of `function` if that is only `pass`; return whether it was."""
    if is_empty := builder.get_code(function.lines) == ["pass"]:
        builder.replace_line(next(filter(builder.get_statements, function.lines)), statements)
    return is_empty


def _format_override(builder: FixBuilder, name: str, head: list[str], tail: list[str]) -> list[str]:
    """Return a new setup or teardown `name`, for the class or module of `builder.function`.

    It calls the method that it overrides, if any, between the statements `head` and `tail`.
    """
    rewrite, function, cls = builder.rewrite, builder.function, builder.function.outline_node.parent
    scope = cls.members if cls else builder.file.module.outline_nodes
    if builder.file.project.find_binders(scope, name):
        raise UnfixableError(f"{name} is an alias or an import; restore the value in that function")
    decorators = [own for own in function.decorator_names if own == "classmethod"]
    inherited = _find_inherited_method(rewrite, name, decorators) if cls else None
    forwarded = inherited.facts.parameters[1:] if inherited else []
    is_in_hierarchy = function.has_custom_base or rewrite.subclasses
    if inherited or (name in _TESTCASE_METHODS and is_in_hierarchy):
        is_python_2 = builder.source.style.oldest_python < (3, 0)
        arguments = f"{cls.name}, {function.receiver}" if cls and is_python_2 else ""
        head = [*head, f"super({arguments}).{name}({', '.join(forwarded)})"]
    signature = f"{name}({', '.join(filter(None, [function.receiver, *forwarded]))})"
    return [f"@{own}" for own in decorators] + format_definition(function, signature, head + tail)


def _find_inherited_method(setup: Rewrite, name: str, decorators: list[str]) -> OutlineNode | None:
    """Return the project's method that a new method `name` with `decorators` would override.

    Raise `UnfixableError` if it is unknown, differs among the test classes, or cannot be called
    through `super`. The new method would also discard a result, such as a Twisted `Deferred`.
    """
    methods, subclasses, is_callable = set[OutlineNode | None](), setup.subclasses, True
    for cls in setup.target.test_classes - {None} or [setup.function.outline_node.parent]:
        members, has_unknown = setup.file.find_inherited(cls, name)
        methods.add(next((member for member in members if member.parent not in subclasses), None))
        facts = Facts(*(tree for member in members for tree in member.facts.tree))
        is_callable &= not any(node.value for node in facts.find_nodes(ast.Return))
        is_callable &= not facts.find_nodes(ast.Yield, ast.AsyncFunctionDef)
        is_callable &= name in _TESTCASE_METHODS or not has_unknown
    if method := methods.pop():
        is_bound = bool(decorators) == name.lower().endswith("class")
        is_callable &= is_bound and method.is_function and method.decorator_names == decorators
    if methods or not is_callable:
        raise UnfixableError(f"a new {name} could not call that of a base class; restore it there")
    return method


def prepend_to_setup(builder: FixBuilder, statements: list[str], name: str) -> None:
    """Insert `statements` at the start of the class's setup method `name`, adding it if absent."""
    function, names = builder.function, builder.required_names
    if not (setup := builder.rewrite.find_sibling(name)):
        code = _format_override(builder, name, statements, [])
        insert_definition(builder, code, function.outline_node.parent)
    elif setup.receiver != function.receiver or any(map(setup.find_binding_line, names)):
        raise UnfixableError
    elif not _replace_pass(builder, setup, statements):
        builder.prepend_before(setup.first_line, statements, setup.body_indent)


def allocate_shared_variable(rewrite: Rewrite, preferred_name: str) -> str:
    """Choose an attribute or global in which the setup stores a value for the teardown.

    Return its expression in the setup. `append_to_teardown` adapts it to the teardown's receiver.
    """
    function, teardown, file = rewrite.function, rewrite.teardown, rewrite.file
    # A prefix keeps the saved values of two setups in one module or class apart.
    level = re.search("function|class", function.name.lower())
    name = f"{level[0]}_{preferred_name}" if level else preferred_name
    if (parent := function.outline_node.parent) is None:
        if file.count_references(name := f"_{name}"):
            raise UnfixableError(f"the name {name} is already in use; rename that variable")
        return name
    if not function.receiver or (teardown and not teardown.receiver):
        raise UnfixableError("a static method has no self on which to save the original value")
    if _rejects_new_attributes(parent):
        raise UnfixableError("the class is frozen or has __slots__; restore the value manually")
    if rewrite.subclasses and file.has_override_without_super(function):
        raise UnfixableError(f"a subclass may override {function.name}; restore the value manually")
    is_name_used = any(name in member.facts.attributes for member in parent.members)
    if function.has_custom_base or rewrite.subclasses or is_name_used:
        name = f"__{name}"  # Name mangling keeps a related class from overwriting the value.
    return f"{function.receiver}.{name}"


def initialize_shared_variable(builder: FixBuilder, name: str, value: str) -> list[str]:
    """Return the statements with which the setup assigns `value` to `name`.

    A global is assigned at module level instead, and the result is empty.
    """
    statement = f"{name} = {value}"
    if builder.function.receiver:
        return [statement]
    first = builder.source.find_comment_start(builder.function.statement.lines[0])
    builder.insert_above_definition(first, statement)
    return []


def _rejects_new_attributes(cls: OutlineNode) -> bool:
    """Return whether the class `cls` is frozen, has slots or is a `NamedTuple`."""
    header = " ".join([*map(ast.unparse, cls.facts.decorators), *cls.facts.bases])
    has_slots = any(member.binds_name("__slots__") for member in cls.members)
    return has_slots or bool(re.search(r"\b(frozen|slots|define|NamedTuple)\b", header))
