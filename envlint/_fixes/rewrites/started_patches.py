"""Fix ENV203 by ending a patch that was started manually.

Before:

    def test_mode():
        mock.patch.dict(os.environ, MODE="fast").start()

After:

    def test_mode(request):
        patcher = mock.patch.dict(os.environ, MODE="fast")
        patcher.start()
        request.addfinalizer(patcher.stop)
"""

import ast
import re
from collections.abc import Iterator

import libcst as cst

from envlint._fixes.candidate_fix import CandidateFix, RestorePoint
from envlint._fixes.dead_code.restores import find_registrations
from envlint._fixes.editing import signature
from envlint._fixes.editing.definition import EditableFunction, SourceStatement
from envlint._fixes.editing.edit_buffer import UnfixableError
from envlint._fixes.editing.source_lines import LogicalLine
from envlint._fixes.rewrites import definitions
from envlint._fixes.rewrites.fix_builder import FixBuilder
from envlint._fixes.rewrites.rewrite import Rewrite
from envlint._syntax.facts import format_dotted_name, get_callee_last_name

MANUAL_STOP_MESSAGE = "undo the patch in a cleanup, or use it in a with block"


def stop_in_finalizer(rewrite: Rewrite) -> CandidateFix:
    builder = FixBuilder(rewrite)
    builder.request_fixture("request")
    register_stops(builder, "request.addfinalizer")
    builder.remove_dead_code(lambda *_: False)
    return builder.build_fix("Stop the patch in a finalizer", RestorePoint.CLEANUP)


def stop_in_teardown(rewrite: Rewrite) -> CandidateFix:
    builder, function = FixBuilder(rewrite), rewrite.function
    (statement, patcher, method), *others = _iter_patch_starts(rewrite)
    if others or statement.parent is not function.statement or function.return_statements:
        raise UnfixableError(MANUAL_STOP_MESSAGE)
    if not re.fullmatch(rf"{function.receiver}\.[\w.]+", name := patcher):
        name = definitions.allocate_shared_variable(rewrite, "env_patcher")
        code = [] if function.receiver else [f"global {name}"]
        builder.replace_line(statement.line, code + _name_patcher(statement, patcher, name))
    stop = f"{name}.{'stop' if method == 'start' else 'undo'}()"
    definitions.append_to_teardown(builder, rewrite.teardown, [stop])
    return builder.build_fix("Stop the patch in the teardown", RestorePoint.TEARDOWN_END)


def enter_in_with_block(rewrite: Rewrite) -> CandidateFix:
    """Replace a patch that a cleanup ends too late, or never, with a `with` block.

        self.addCleanup(patcher.stop)  ->  with patcher:
        patcher.start()                        return super().run(result)
        return super().run(result)

    A cleanup runs after the test's decorators have exited, and not at all if `run` skips the test.
    """
    builder, function = FixBuilder(rewrite), rewrite.function
    for start in rewrite.target.write_statements if rewrite.is_misordered else function.body:
        stops = list[SourceStatement]()
        match start.tree if start.has_own_line else None:
            case ast.Expr(ast.Call(ast.Attribute(_, "enter_context" | "enterContext"), [patch])):
                manager = start.get_text(patch)
            case ast.Expr(ast.Call(ast.Attribute(patch, "start"))) if stops := find_registrations(
                start.block, f"{format_dotted_name(patch)}.stop"
            ):
                manager = format_dotted_name(patch)
            case ast.Expr(ast.Call(callee)) if format_dotted_name(callee) == "mocker.patch.dict":
                manager = start.line.code.replace("mocker.patch", builder.require_patch(), 1)
            case _:
                continue
        # No later code of the function may lose the patch.
        *enclosing, _ = function.get_path(start)
        later = [statement for statement in start.later_siblings if statement not in stops]
        is_last = all(isinstance(s.node, cst.With) and not s.later_siblings for s in enclosing)
        if later and is_last:
            builder.remove_code([statement.line for statement in [start, *stops]])
            builder.enclose_block(later[0], manager, [], [])
            signature.remove_unused_request(function, builder)
            builder.restores_snapshot = not rewrite.is_misordered
            point = RestorePoint.INNER_BLOCK_END if enclosing else RestorePoint.FUNCTION_END
            point = point if rewrite.is_misordered else RestorePoint.UNCHANGED
            return builder.build_fix("Use the patch in a with block", point)
    raise UnfixableError


def _name_patcher(statement: SourceStatement, patcher: str, name: str) -> list[str]:
    """Return the replacement of `statement`, a `patcher.start()`, that keeps it in `name`."""
    tree = statement.tree
    if not isinstance(tree, ast.Expr) or get_callee_last_name(tree.value) != "start":
        raise UnfixableError(MANUAL_STOP_MESSAGE)
    return [f"{name} = {patcher}", f"{name}.start()"]


def _iter_patch_starts(rewrite: Rewrite) -> Iterator[tuple[SourceStatement, str, str]]:
    """Yield the statement, the patcher's code and the method of each call that starts a patch."""
    for site in dict.fromkeys(leak.site for leak in rewrite.patches):
        statement, node = rewrite.file.get_statement(site), site.node
        is_own = statement in rewrite.function.own_statements and statement.has_own_line
        is_whole = statement.is_only(node) or not isinstance(statement.node, cst.Expr)
        match node:
            case cst.Call(func=cst.Attribute(value=patcher, attr=method)) if is_own and is_whole:
                yield statement, statement.definition.get_text(patcher), method.value
            case _:
                raise UnfixableError(MANUAL_STOP_MESSAGE)


def register_stops(builder: FixBuilder, registrar: str) -> None:
    """Pass the `stop` or `undo` method of each leaked patch to the function `registrar`."""
    names = set[str]()
    for statement, patcher, method in _iter_patch_starts(builder.rewrite):
        name = patcher
        if method != "start":
            if name not in names:
                _register_undo_after_creation(builder, name, registrar)
        elif re.fullmatch(r"[\w.]+", name) and not statement.children:
            builder.insert_after(statement.line, [f"{registrar}({name}.stop)"])
        else:
            name = builder.function.generate_name("patcher", "env_patcher", reserved_names=names)
            code = _name_patcher(statement, patcher, name)
            builder.replace_line(statement.line, [*code, f"{registrar}({name}.stop)"])
        names.add(name)


def _register_undo_after_creation(builder: FixBuilder, name: str, registrar: str) -> None:
    """Register `<name>.undo` directly after each `<name> = MonkeyPatch()`, here or in `setUp`."""
    is_attribute = registrar == "self.addCleanup" and name.startswith("self.")
    setup = builder.rewrite.find_sibling("setUp") if is_attribute else None
    lines = find_creations(builder.function, name) or (setup and find_creations(setup, name))
    if not lines:
        raise UnfixableError("the MonkeyPatch is created elsewhere; undo it there, in a cleanup")
    for line in lines:
        builder.insert_after(line, [f"{registrar}({name}.undo)"])


def find_creations(function: EditableFunction, name: str) -> list[LogicalLine]:
    """Return the lines of `function` that assign a new `MonkeyPatch` to `name`."""
    return [
        statement.line
        for statement in function.own_statements
        if statement.has_own_line and not statement.children
        for target, value in statement.facts.assignments
        if format_dotted_name(target) == name and get_callee_last_name(value) == "MonkeyPatch"
    ]
