"""Remove the existing restores that a fix makes redundant, and the `try` around them.

Before, with the write already converted:

    monkeypatch.setenv("MODE", "fast")
    try:
        run()
    finally:
        del os.environ["MODE"]

After:

    monkeypatch.setenv("MODE", "fast")
    run()
"""

import ast
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from envlint._fixes.dead_code.independence import is_independent
from envlint._fixes.editing.definition import EditableFunction, SourceStatement
from envlint._fixes.editing.edit_buffer import EditBuffer
from envlint._fixes.editing.snippets import count_name_reads, is_pure
from envlint._fixes.editing.source_lines import LogicalLine
from envlint._fixes.fix_targets import FixTarget, is_faulty_restore
from envlint._interpreter import values as v
from envlint._interpreter.state import Resource, ResourceKind, WriteKind
from envlint._syntax.accesses import find_accesses
from envlint._syntax.facts import Facts, format_dotted_name, get_callee_last_name, get_callee_name
from envlint._syntax.lowering_expressions import get_dotted_name
from envlint._syntax.operations import Site

_TESTCASE_REGISTRARS = ("addCleanup", "addClassCleanup", "addModuleCleanup", "addAsyncCleanup")
CLEANUP_REGISTRARS = (*_TESTCASE_REGISTRARS, "addfinalizer")
_WRITING_CALLS = ("pop", "chdir", "putenv", "unsetenv", "update", "clear")
_RESTORING_CALLS = (*_WRITING_CALLS, "difference", "tzset", *CLEANUP_REGISTRARS)
_WRITING_STATEMENTS = (ast.Expr, ast.Assign, ast.AugAssign, ast.Delete)
_REMOVING_CALLS = ("pop", "__delitem__", "unsetenv")
_TEMPFILE_MANAGERS = ("TemporaryDirectory", "TemporaryFile", "NamedTemporaryFile")
_NON_PROJECT_PACKAGES = {"pytest", "mock", *sys.stdlib_module_names} - {"importlib", "runpy"}


def find_restores(
    target: FixTarget, function: EditableFunction
) -> dict[SourceStatement, set[Resource]]:
    """Map each statement of `function` that restores directly, and never leaks, to resources."""
    write_sites, restored = set[Site](), dict[Site, set[Resource]]()
    restore_sites, definition = {leak.restore for leak in target.leaks}, function.definition
    for report in target.reports:
        write_sites |= {leak.site for leak in report.leaks if not is_faulty_restore(leak)}
        for resource, accesses in report.touched.items():
            for access in accesses:
                if access.is_plain_set and access.site not in restore_sites:
                    write_sites.add(access.site)  # a write that other code restores
                elif access.mechanism == "direct":
                    restored.setdefault(access.site, set()).add(resource)
    own_sites = (site for site in restored if site.definition is definition.parsed_definition)
    sites = (site for site in own_sites if site not in write_sites)
    return {definition.find_statement(site.node): restored[site] for site in sites}


def find_patchers(target: FixTarget) -> set[str]:
    """Return the dotted names of the patchers that `target` leaks; "" for an unnamed one."""
    calls = (leak.site.node for leak in target.leaks if leak.verb is WriteKind.PATCHED)
    return {get_dotted_name(getattr(call, "func", call)).rpartition(".")[0] for call in calls}


def find_patch_ends(target: FixTarget, function: EditableFunction) -> Iterator[SourceStatement]:
    """Yield the statements that end a leaked patch: by `stop`, `undo`, or `delenv` of its key."""
    setters = function.facts.find_calls("setenv")
    keys = {ast.unparse(key) for call in setters for key in call.args[:1]}
    for statement in function.own_statements:
        match statement.tree if statement.has_own_line else None:
            case ast.Expr(ast.Call(ast.Attribute(patcher, method), arguments)):
                is_removal = method == "delenv" and keys.intersection(map(ast.unparse, arguments))
                is_end = is_removal or method in ("stop", "undo")
                if is_end and format_dotted_name(patcher) in find_patchers(target):
                    yield statement


def is_pure_restore(statement: SourceStatement) -> bool:
    """Return whether the restore `statement` has no other effect, so that it can be deleted."""
    targets = (format_dotted_name(target) for target, _ in statement.facts.assignments)
    is_simple = statement.has_own_line and isinstance(statement.tree, _WRITING_STATEMENTS)
    has_local = not all(target.endswith(("[]", "os.environ")) for target in targets)
    return is_simple and not has_local and is_pure(statement.facts, _RESTORING_CALLS)


def is_restore_only(facts: Facts) -> bool:
    """Return whether the code in `facts` accesses the state and has no other side effect."""
    return bool(find_accesses(facts)) and is_pure(facts, allowed_calls=_RESTORING_CALLS)


def has_other_cleanup(function: EditableFunction, *registrars: str) -> bool:
    """Return whether `function` passes one of `registrars` a callback that is not a restore.

    A restore may be a library function, a lambda, or a function nested in `function`.
    """
    for callback in (call.args[:1] for call in function.facts.find_calls(*registrars)):
        nested = function.body_facts.find_definitions("".join(map(format_dotted_name, callback)))
        is_restore = all(is_restore_only(Facts(*node.body)) for node in nested)
        if not (is_restore if nested else find_accesses(Facts(*callback))):
            return True
    return False


def is_recorded_by_monkeypatch(
    target: FixTarget, resource: Resource, restore: SourceStatement
) -> bool:
    """Return whether `monkeypatch` records `resource` whenever `restore` would have changed it."""
    function = target.function
    if not function or resource.key is v.ANY_KEY or restore.facts.find_calls("update", "clear"):
        return False
    for leak in target.leaks:
        write, is_removal = target.file.get_statement(leak.site), leak.verb is WriteKind.REMOVED
        is_same = (leak.resource.key or leak.resource) == (resource.key or resource)
        # Removing a variable that is absent records nothing, and code under test may set it later.
        if is_same and not (is_removal and _may_remove(restore)):
            presence_check = find_presence_check(write) if is_removal else None
            if function.is_unconditional(presence_check or write):
                return not _may_run_tested_code_before(function, write)
    return False


def find_presence_check(removal: SourceStatement) -> SourceStatement | None:
    """Return the statement around `removal` that only provides for an unset variable.

    That is an `if` that tests the variable, or a `try` or `suppress` for `KeyError`.
    """
    outer = removal.parent
    keys = {ast.unparse(access.key) for access in find_accesses(removal.facts) if access.key}
    if not outer or len(keys) != 1 or not all(child.has_own_line for child in outer.children):
        return None
    if not isinstance(removal.tree, ast.Delete | ast.Expr) or outer.children[0] is not removal:
        return None
    match outer.tree:
        case ast.Try([_], [ast.ExceptHandler(ast.Name("KeyError"), None, [ast.Pass()])], [], []):
            return outer
        case ast.With([ast.withitem(ast.Call(args=[ast.Name("KeyError")]))], [_]):
            return outer if _has_only_managers(outer, "suppress") else None
        case ast.If(ast.Compare(key, [ast.In()], [environ]), [_], []):
            is_environ = format_dotted_name(environ).endswith("environ")
            return outer if is_environ and ast.unparse(key) in keys else None
        case ast.If(ast.Compare(test, [ast.IsNot()], [ast.Constant(None)]) | test, [_], []):
            match removal.definition.find_values(test):
                case [ast.Call(function, [key], [])] if ast.unparse(key) in keys:
                    if format_dotted_name(function).endswith(("environ.get", "getenv")):
                        return outer
    return None


def _may_remove(restore: SourceStatement) -> bool:
    """Return whether `restore`, or another branch of its enclosing `if`, deletes a variable."""
    outer = restore.parent
    facts = outer.facts if outer and isinstance(outer.tree, ast.If) else restore.facts
    return bool(facts.find_nodes(ast.Delete)) or not facts.words.isdisjoint(_REMOVING_CALLS)


def _may_run_tested_code_before(function: EditableFunction, write: SourceStatement) -> bool:
    """Return whether code under test may run between the first save in `function` and `write`.

    If that code changes the resource, `monkeypatch` records the changed value, so the existing
    restore is still needed.
    """
    called, is_saved = set[str](), False
    for facts in (line.facts for line in function.lines if line.index < write.line.index):
        called.update(get_callee_name(call).partition(".")[0] for call in facts.calls if is_saved)
        is_stored = any(not isinstance(node, ast.Subscript) for node, _ in facts.assignments)
        is_saved |= is_stored and bool(find_accesses(facts) or facts.find_calls("abspath"))
    imports = (each for node in function.source.module.outline_nodes for each in node.imports)
    origins = (imported.origin for imported in imports if imported.name in called)
    return any(origin.partition(".")[0] not in _NON_PROJECT_PACKAGES for origin in origins)


@dataclass(frozen=True)
class RestoreRemover:
    """Deletes the `dead` restores of `function` that no later statement depends on."""

    target: FixTarget
    function: EditableFunction
    buffer: EditBuffer
    dead: set[SourceStatement]
    restores: set[SourceStatement]
    """The function's restores of any resource, dead or not."""
    guarded_block: SourceStatement | None
    """The `with` statement inside which the guard ends, if it does not span the function."""

    def remove_restores(self, statements: list[SourceStatement], *, is_last: bool) -> None:
        """Delete the dead restores among `statements`.

        `is_last` tells that no code after their enclosing statement depends on the state.
        """
        for statement in statements:
            if not self.dead.isdisjoint([statement, *statement.iter_descendants()]):
                is_unread = is_last and all(map(self._is_state_independent, _list_later(statement)))
                is_cleanup = statement.line.facts.find_calls(*CLEANUP_REGISTRARS)
                if is_composed_of(statement, self.dead) and (is_unread or is_cleanup):
                    self.buffer.remove_with_comments(statement.lines)
                elif isinstance(statement.tree, ast.Try | ast.With | ast.AsyncWith):
                    is_inner_last = is_unread and self._has_independent_exit(statement)
                    is_inner_last |= statement is self.guarded_block
                    self.remove_restores(statement.children, is_last=is_inner_last)
                    self._remove_empty_finally(statement)

    def remove_cleanup_functions(self) -> None:
        """Delete each nested cleanup function with only dead restores, and its registrations."""
        statements = self.function.own_statements
        for statement in statements:
            is_edited = not self.dead.isdisjoint(statement.iter_descendants())
            is_dead = is_edited and all(is_composed_of(s, self.dead) for s in statement.children)
            if not is_dead or not isinstance(nested := statement.tree, ast.FunctionDef):
                continue
            registrations = find_registrations(statements, nested.name)
            decorators = set(map(get_callee_last_name, nested.decorator_list))
            is_registered = (registrations or decorators) and decorators <= {*CLEANUP_REGISTRARS}
            read_count = count_name_reads([self.function.facts])[nested.name]
            if is_registered and len(registrations) == read_count:
                for dead in [statement, *registrations]:
                    self.buffer.remove_with_comments(dead.lines)

    def _has_independent_exit(self, statement: SourceStatement) -> bool:
        is_directory = ResourceKind.DIRECTORY in self.target.resource_kinds
        managers = ("patch", "object", *([] if is_directory else _TEMPFILE_MANAGERS))
        return isinstance(statement.tree, ast.Try) or _has_only_managers(statement, *managers)

    def _is_state_independent(self, statement: SourceStatement) -> bool:
        is_restore = is_composed_of(statement, self.restores | self.dead)
        return is_restore or is_independent(statement.tree, self.function, self.target)

    def _remove_empty_finally(self, statement: SourceStatement) -> None:
        """Delete an emptied `finally` of `statement`, and its `try` if that has no other clause."""
        source, clauses = self.function.source, list_clause_headers(statement)
        is_finally = clauses[-1].code.startswith("finally")
        if is_finally and not self.buffer.get_code(source.get_body_lines(clauses[-1])):
            for header in clauses[-1:] if clauses[2:] else clauses:
                self.buffer.remove_code([header])
                self.buffer.shift_indent(source.get_body_lines(header), -1)


def list_clause_headers(statement: SourceStatement) -> list[LogicalLine]:
    """Return the lines that start the clauses of `statement`, such as `try:` and `finally:`."""
    return [line for line in statement.lines if line.code and line.indent == statement.line.indent]


def _list_later(statement: SourceStatement) -> list[SourceStatement]:
    """Return the statements that run after `statement` and before its parent ends."""
    clauses = statement.parent.children if statement.parent else []
    finals = (other for other in clauses if other.clause in ("else", "finally"))
    return [*statement.later_siblings, *(other for other in finals if other.span > statement.span)]


def find_registrations(statements: list[SourceStatement], name: str) -> list[SourceStatement]:
    """Return the `statements` that only register the function `name` as a cleanup."""
    pattern = rf"[\w.]*\b({'|'.join(CLEANUP_REGISTRARS)})\(\s*{re.escape(name)},?\s*\)"
    return [statement for statement in statements if re.fullmatch(pattern, statement.line.code)]


def is_composed_of(statement: SourceStatement, allowed: set[SourceStatement]) -> bool:
    """Return whether `statement` is `pass`, is `allowed`, or is pure control flow around those."""
    if not statement.children:
        return statement in allowed or isinstance(statement.tree, ast.Pass)
    if allowed.isdisjoint(statement.iter_descendants()):
        return False
    is_flow = isinstance(statement.tree, ast.If | ast.For | ast.Try)
    is_flow &= all(is_pure(line.facts) for line in statement.lines if line.is_header)
    is_transparent = is_flow or _has_only_managers(statement, "suppress")
    return is_transparent and all(is_composed_of(child, allowed) for child in statement.children)


def _has_only_managers(statement: SourceStatement, *managers: str) -> bool:
    """Return whether `statement` is a `with` whose context managers are all named in `managers`."""
    tree = statement.tree
    items = [item.context_expr for item in tree.items] if isinstance(tree, ast.With) else []
    return bool(items) and all(get_callee_last_name(node) in managers for node in items)
