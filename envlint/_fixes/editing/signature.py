"""Add a fixture parameter to a test or fixture, or remove one."""

import ast
import re

import libcst as cst

from envlint._base.findings import Edit
from envlint._fixes.editing.definition import EditableFunction, find_assigned_values
from envlint._fixes.editing.edit_buffer import UnfixableError
from envlint._fixes.editing.imports import ImportingBuffer
from envlint._fixes.editing.snippets import count_name_reads
from envlint._syntax.facts import Facts, get_call_argument, get_callee_name

_FIXTURE_TYPES = {"monkeypatch": "MonkeyPatch", "request": "FixtureRequest"}
_FIXTURE_METHODS = {"setenv", "delenv", "setattr", "delattr", "setitem", "delitem", "addfinalizer"}


def add_fixture_parameter(
    function: EditableFunction, buffer: ImportingBuffer, name: str, *, is_first: bool = False
) -> None:
    """Make `function` request the fixture `name`, or raise `UnfixableError`.

    By default it becomes the last required parameter, so pytest tears it down before the other
    fixtures. With `is_first`, pytest tears it down after them.
    """
    if name not in function.used_names:
        insert_parameter(function, buffer, name, is_first=is_first)
    elif not any(p.name.value == name and not (p.default or p.star) for p in function.parameters):
        raise UnfixableError(f"the name {name} is already in use; rename that variable")
    elif _is_supplied_by_decorator(function, name):
        raise UnfixableError(f"a decorator, not pytest's fixture, supplies the parameter {name}")
    elif is_first or find_assigned_values(function.body_facts, name):
        raise UnfixableError(f"the parameter {name} is reassigned, or would be torn down too early")


def insert_parameter(
    function: EditableFunction, buffer: ImportingBuffer, name: str, *, is_first: bool = False
) -> None:
    """Add the parameter `name` to `function`, without checking whether that name is in use."""
    parameters, text = function.node.params, name
    has_default = any(parameter.default for parameter in parameters.params)
    is_variable = has_default or isinstance(parameters.star_arg, cst.Param)
    if _count_mock_arguments(function) and (is_first or is_variable):
        raise UnfixableError("a new parameter would displace the arguments of mock.patch")
    index = len(parameters.posonly_params) + 1 if parameters.posonly_params else 0
    if is_first:
        index = max(index, 1 if function.receiver else 0)
    else:
        index += sum(not parameter.default for parameter in parameters.params)
    if function.node.returns or any(parameter.annotation for parameter in function.parameters):
        type_name = _FIXTURE_TYPES.get(name)
        text += f": {buffer.require_pytest_type(type_name) if type_name else None}"
    edit = _build_parameter_edit(function, index, text, buffer.indent_unit)
    buffer.add_inline_edit(function.header, edit)


def remove_unused_request(function: EditableFunction, buffer: ImportingBuffer) -> None:
    """Remove the unannotated `request` parameter if the edited body no longer reads it.

    A multi-line header is left unchanged, because it may contain comments.
    """
    (code,) = buffer.get_statements(function.header)
    new_code = re.sub(r"(?<=[( ])request, |(, |(?<=\())request(?=\))", "", code, count=1)
    is_read = count_name_reads(buffer.get_facts(function.lines))["request"]
    if "request" in function.facts.names and not is_read and "\n" not in code and new_code != code:
        buffer.replace_line(function.header, [new_code])


def _count_mock_arguments(function: EditableFunction) -> int:
    """Return an upper bound on the leading parameters that `@mock.patch` decorators supply."""
    names = (get_callee_name(decorator).split(".") for decorator in function.all_decorators)
    return sum("patch" in parts and parts[-1] != "dict" for parts in names)


def _is_supplied_by_decorator(function: EditableFunction, name: str) -> bool:
    """Return whether `parametrize` or `mock.patch`, not a fixture, supplies parameter `name`."""
    mocks = function.facts.parameters[bool(function.receiver) :][: _count_mock_arguments(function)]
    marks = Facts(*function.all_decorators).find_calls("parametrize")
    argnames = Facts(ast.Tuple([get_call_argument(mark, 0, "argnames") or mark for mark in marks]))
    is_used_as_fixture = not _FIXTURE_METHODS.isdisjoint(function.facts.attributes)
    return not is_used_as_fixture and name in [
        *mocks,
        *re.findall(r"\w+", " ".join(argnames.strings)),
    ]


def _build_parameter_edit(
    function: EditableFunction, index: int, text: str, indent_unit: str
) -> Edit:
    """Return the edit to the header of `function` that inserts parameter `text` at `index`.

    The layout follows the existing parameters: one per line, or all on one line.
    """
    header, get_span = function.header, function.definition.get_span
    code, masked = header.code, header.masked[header.code_start :]

    def get_end(node: cst.CSTNode) -> int:
        if isinstance(node, cst.Param) and node.annotation:
            node = [node.annotation.annotation, *node.annotation.annotation.rpar][-1]
        return function.source.get_code_offset(header, *get_span(node)[2:])

    def get_indent_before(start: int) -> str | None:
        """Return the whitespace before offset `start`, or None if code precedes it in its row."""
        before = code[code.rfind("\n", 0, start) + 1 : start]
        return None if before.strip() else before

    if not (nodes := function.node.params.children):
        opening = masked.index("(", get_end(function.node.type_parameters or function.node.name))
        closing = masked.index(")", opening)
        if (indent := get_indent_before(closing)) is None:
            return Edit(opening + 1, opening + 1, text)
        return Edit(closing - len(indent), closing - len(indent), f"{indent}{indent_unit}{text},\n")
    starts = [function.source.get_code_offset(header, *get_span(node)[:2]) for node in nodes]
    indents = list(map(get_indent_before, starts[1:] or starts))
    separator = " " if None in indents else f"\n{indents[-1]}"
    if index < len(starts):
        return Edit(starts[index], starts[index], f"{text},{separator}")
    end = starts[-1] + 1 if isinstance(nodes[-1], cst.ParamSlash) else get_end(nodes[-1])
    closing = masked.index(")", end)
    if (comma := masked.find(",", end, closing)) < 0:
        return Edit(end, end, f",{separator if len(starts) > 1 else ' '}{text}")
    # Insert after a trailing comment, so that it stays with the last parameter.
    end = comma + 1 if separator == " " else max(code.find("\n", comma, closing), comma + 1)
    return Edit(end, end, f"{separator}{text},")
