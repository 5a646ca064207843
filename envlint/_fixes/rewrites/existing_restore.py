"""The rewrites that correct an existing restore, so that no code is restructured."""

import ast
from itertools import takewhile
from operator import attrgetter

from envlint._fixes.candidate_fix import CandidateFix, RestorePoint
from envlint._fixes.checked_file import list_leaks
from envlint._fixes.dead_code.restores import is_restore_only, list_clause_headers
from envlint._fixes.editing.definition import SourceStatement
from envlint._fixes.editing.edit_buffer import UnfixableError
from envlint._fixes.editing.snippets import INDENT, get_leading_keyword, is_pure
from envlint._fixes.rewrites import standard_guards, write_context
from envlint._fixes.rewrites.fix_builder import FixBuilder
from envlint._fixes.rewrites.rewrite import Rewrite
from envlint._library_specs.spec_types import AccessKind
from envlint._syntax.accesses import find_accesses
from envlint._syntax.facts import Facts, format_dotted_name


def complete_restore(rewrite: Rewrite) -> CandidateFix:
    """Add the removal that a restore lacks.

        if old is not None:           ->  if old is not None:
            os.environ["MODE"] = old          os.environ["MODE"] = old
                                          else:
                                              os.environ.pop("MODE", None)

    Likewise, `os.environ.update(saved_copy)` gets an `os.environ.clear()` before it.
    """
    builder, sites = FixBuilder(rewrite), {leak.site for leak in rewrite.leaks}
    all_leaks = list_leaks(*rewrite.target.file.analysis.reports)
    shared = {leak.restore for leak in all_leaks if leak.site not in sites}
    for site in dict.fromkeys(leak.restore for leak in rewrite.leaks):
        # Another write that `site` fails to restore has had no safety analysis.
        if not site or site.definition.path != rewrite.file.module.path or site in shared:
            raise UnfixableError
        restore = rewrite.file.get_statement(site)
        outer, line = restore.parent, restore.line
        if not outer or not restore.has_own_line or not is_pure(restore.facts, ["update"]):
            raise UnfixableError
        match restore.tree, outer.tree:
            case ast.Assign([ast.Subscript(environ, key)]), ast.If(body=[_], orelse=[]):
                mapping, name = map(restore.get_text, (environ, key))
                removal = ["else:", f"{INDENT}{mapping}.pop({name}, None)"]
                builder.insert_after(line, removal, outer.line.indent)
            case ast.Expr(ast.Call(ast.Attribute(environ, "update"), [saved], [])), _:
                # A function that already removes variables would keep that code beside the `clear`.
                accesses = restore.definition.outline_node.accesses
                has_removal = any(access.action is AccessKind.DELETE for access in accesses)
                if has_removal or not write_context.is_saved_copy(restore.definition, saved):
                    raise UnfixableError
                standard_guards.prepare_snapshot(builder)
                builder.insert_before(line, [f"{format_dotted_name(environ)}.clear()"])
            case _:
                raise UnfixableError
    return builder.build_fix("Complete the existing restore", RestorePoint.UNCHANGED)


def move_into_finally(rewrite: Rewrite) -> CandidateFix:
    """Make a `finally` run a helper's correct restore, so that no failure or early exit skips it.

        os.chdir(path)     ->  os.chdir(path)
        build()                try:
        os.chdir(old_cwd)          build()
                               finally:
                                   os.chdir(old_cwd)

    If the restore is already in a `finally`, its `try` is extended up to the write.
    """
    builder, function, lines = FixBuilder(rewrite), rewrite.function, rewrite.file.source.lines
    first, last = _find_restoring_range(builder)
    start, end = function.body.index(first), function.body.index(last) + 1
    old_final = getattr(first.tree, "finalbody", []) if first is last else []
    final = Facts(*old_final or filter(None, (own.tree for own in function.body[start:end])))
    # The `try` starts below the writes, and below the assignments that the `finally` reads.
    protected = function.body[:start]
    for index, statement in enumerate(protected):
        assigned = Facts(*(target for target, _ in statement.facts.assignments)).attributes
        if _has_write(statement) or final.words & {*assigned, *statement.facts.bound_names}:
            protected = function.body[index + 1 : start]
    # Other code in the `finally` might fail where the function now exits early.
    if not protected or not is_restore_only(final) or final.find_nodes(ast.Return, ast.Assert):
        raise UnfixableError
    gap = lines[protected[-1].lines[-1].index + 1 : last.lines[-1].index + 1]
    builder.wrap_statements(protected, ["try:"], [] if old_final else ["finally:"])
    if not old_final:
        builder.shift_indent(gap, 1)
        builder.extract_lines(list(takewhile(attrgetter("is_blank"), gap)))
    else:  # With `except` clauses, the old `try` stays inside the new one.
        clauses = list_clause_headers(first)
        builder.shift_indent(gap[: gap.index(clauses[-1] if clauses[2:] else first.line)], 1)
        builder.remove_code([] if clauses[2:] else [first.line])
    return builder.build_fix("Restore it in a finally block", RestorePoint.UNCHANGED)


def _has_write(statement: SourceStatement) -> bool:
    return any(access.is_write for access in find_accesses(statement.facts))


def _find_restoring_range(builder: FixBuilder) -> tuple[SourceStatement, SourceStatement]:
    """Return the first and last restore in the body, below the leaking writes and the `yield`."""
    function, restores = builder.function, []
    writes = {outer for write in builder.rewrite.target.write_statements for outer in write.path}
    refreshes = write_context.find_refresh_calls(function, builder.refresh_functions)
    for statement in function.body:
        if statement in writes or get_leading_keyword(statement.line.code) == "yield":
            restores = [s for s in statement.later_siblings if s in refreshes or _has_write(s)]
    # A caller may skip the restore on purpose, through an early `return`.
    if not restores or (function.return_statements and not builder.rewrite.target.has_own_restore):
        raise UnfixableError
    return restores[0], restores[-1]


def update_in_place(rewrite: Rewrite) -> CandidateFix:
    """Fix ENV104 in a restore that rebinds `os.environ` to a copy, by updating the real mapping.

    os.environ = saved  ->  os.environ.clear()
                            os.environ.update(saved)
    """
    builder = FixBuilder(rewrite)
    builder.restore_in_place()
    return builder.build_fix("Update os.environ in place from the copy", RestorePoint.UNCHANGED)
