"""Inspect the code around a leaking write for conditions that restrict its rewrite."""

import ast
from itertools import takewhile

from envlint._fixes import reachability
from envlint._fixes.candidate_fix import RestorePoint
from envlint._fixes.checked_file import CheckedFile
from envlint._fixes.dead_code.independence import is_release
from envlint._fixes.dead_code.restores import is_restore_only
from envlint._fixes.editing.definition import EditableDefinition, EditableFunction, SourceStatement
from envlint._fixes.editing.monkeypatch_calls import is_string_expression
from envlint._fixes.editing.snippets import is_pure
from envlint._fixes.fix_targets import FixTarget
from envlint._fixes.safety.snapshot_effects import find_import_with_side_effect
from envlint._fixes.visible_fixtures import may_run_per_test
from envlint._interpreter.entry_points import EntryPointRole
from envlint._interpreter.state import ResourceKind
from envlint._library_specs.lookup import READERS, get_last_name
from envlint._library_specs.spec_types import AccessKind, ReadEffect, StatePart
from envlint._syntax.accesses import find_accesses, iter_mapping_accesses
from envlint._syntax.facts import Facts, format_dotted_name
from envlint._syntax.modules import OutlineNode

_FUNCTION_SETUPS = ("setUp", "asyncSetUp", "setup_method", "setup_function")


def may_expect_type_error(function: EditableFunction, statement: SourceStatement) -> bool:
    """Return whether `function` may expect the write `statement` to raise `TypeError`.

    `os.environ` raises it for a value that is not a string, but `monkeypatch.setenv` does not.
    """
    facts, path = statement.facts, function.get_path(statement)
    has_string = any(is_string_expression(value) for _, value in facts.assignments)
    if has_string or facts.find_nodes(ast.Delete) or facts.find_calls("pop", "chdir", "fchdir"):
        return False
    for handler in (handler for outer in path for handler in getattr(outer.tree, "handlers", ())):
        caught, body = Facts(handler.type or ast.Name("BaseException")), Facts(*handler.body)
        propagates = body.find_nodes(ast.Raise) or body.find_calls("fail", "skip", "skipTest")
        if not propagates and not caught.words.isdisjoint(("Exception", "BaseException")):
            return True
    return "TypeError" in function.facts.words


def is_restore_from_copy(function: EditableFunction, statement: SourceStatement) -> bool:
    """Return whether `statement` is a final `os.environ = saved` of an unmodified copy."""
    match statement.tree:
        case ast.Assign(
            [ast.Attribute(attr="environ")],
            ast.Call(ast.Attribute(saved, "copy"), []) | (ast.Name() | ast.Attribute() as saved),
        ):
            facts, name = function.body_facts, get_last_name(format_dotted_name(saved))
        case _:
            return False
    nodes: list[ast.Name | ast.Attribute] = facts.find_nodes(ast.Name, ast.Attribute)
    reads = (node for node in nodes if isinstance(node.ctx, ast.Load))
    uses = (node for node in reads if get_last_name(format_dotted_name(node)) == name)
    accesses = [access for use in uses for access in iter_mapping_accesses(facts, use)]
    for line in (line for line in function.lines if line.index > statement.line.index):
        later = find_accesses(line.facts)
        accesses += (access for access in later if access.part is StatePart.VARIABLES)
    is_final = statement.has_own_line and not any(access.is_write for access in accesses)
    return is_final and is_saved_copy(function.definition, saved)


def is_saved_copy(definition: EditableDefinition, saved: ast.expr) -> bool:
    """Return whether the variable or attribute `saved` is only assigned copies of `os.environ`.

    `copy.copy(os.environ)` does not count: it shares its storage with `os.environ`.
    """
    for value in definition.find_values(saved):
        match value:
            case ast.Call(keywords=[]) | ast.Dict([_]) if value is not saved:
                actions = [access.action for access in find_accesses(Facts(value))]
                if actions == [AccessKind.BULK_READ]:
                    continue
        return False
    return True


def has_code_after_teardown(target: FixTarget, file: CheckedFile, teardown: OutlineNode) -> bool:
    """Return whether a method calls `teardown`, and then runs code that may need its restores."""
    name, find_hierarchy = teardown.name, file.resolver.find_class_hierarchy
    for module in [file.module, *file.importers]:
        for node in module.find_nodes_with_word(name):
            is_caller = node is not teardown and node.parent and name in node.facts.attributes
            if is_caller and teardown.parent in find_hierarchy(node.parent or node):
                body = getattr(node.facts.definition, "body", [])
                tail = takewhile(lambda tree: name not in Facts(tree).words, body[::-1])
                others = (tree for tree in tail if not is_release(tree, target, in_teardown=True))
                if node.name != name or not all(is_restore_only(Facts(tree)) for tree in others):
                    return True
    return False


def find_first_writer(
    target: FixTarget, file: CheckedFile, function: EditableFunction, block: list[SourceStatement]
) -> SourceStatement | None:
    """Return the first of `block` through which code under test may set a leaked variable.

    A patch that starts after that statement would record and restore the changed value.
    """
    # If the function deletes a variable, a write to an unknown name (None) may have set it.
    actions = {access.action for access in find_accesses(function.body_facts)}
    variables = {*target.variables, *([None] if AccessKind.DELETE in actions else [])}
    for statement in block if ResourceKind.VARIABLE in target.resource_kinds else ():
        if not is_pure(statement.facts):
            used = reachability.find_used(file, function.outline_node, statement.facts)
            if variables & reachability.find_indirect_writes(file, used):
                return statement
    return None


def find_refresh_functions(target: FixTarget) -> set[str]:
    """Return the functions, such as `time.tzset`, that the leaking code calls to cache a variable.

    Restoring the variable does not undo their effect, so the fix must call them again.
    """
    specs = (spec for spec in READERS.specs.values() if spec.effect is ReadEffect.CACHES)
    if not (names := {spec.name for spec in specs if target.variables & {*spec.variables}}):
        return names
    file, starts = target.file, [*target.outline_nodes, *target.entered_nodes]
    starts += [used for node in starts for used in reachability.find_used(file, node, node.facts)]
    reached = list(reachability.iter_reachable(file.resolver, starts))
    if None in reached:  # The search was cut off, so any use in the project counts.
        find_paths = file.project.files.find_containing_anywhere
        return {name for name in names if find_paths(get_last_name(name))}
    words = {word for node in filter(None, reached) for word in node.facts.words}
    return {name for name in names if get_last_name(name) in words}


def find_refresh_calls(function: EditableFunction, names: set[str]) -> dict[SourceStatement, str]:
    """Map each statement of `function` that only calls one of `names` to that qualified name."""
    calls, find_library_name = {}, function.definition.resolver.find_library_name
    for statement in function.own_statements if names else ():
        match statement.tree:
            case ast.Expr(ast.Call(callee, [], [])):
                name = format_dotted_name(callee)
                calls[statement] = find_library_name(function.outline_node, name)
    return {statement: name for statement, name in calls.items() if name in names}


def find_unanalyzed_writes(file: CheckedFile, node: OutlineNode) -> set[str | None]:
    """Return the variables that the code under test may write when `node` runs.

    None stands for an unknown variable, which the first import of a module may also set.
    """
    functions = find_reachable_functions(file, node)
    has_import = any(find_import_with_side_effect(file.project, used) for used in functions)
    return reachability.find_indirect_writes(file, functions) | ({None} if has_import else set())


def find_reachable_functions(file: CheckedFile, node: OutlineNode) -> list[OutlineNode]:
    """Return `node` and the functions that it, or a fixture that it uses, may call."""
    starts = [node, *reachability.find_used(file, node, node.facts)]
    reached = reachability.find_reachable_from(file.resolver, starts)
    return [function for function in reached if function.is_function]


def has_direct_variable_write(node: OutlineNode) -> bool:
    """Return whether `node` writes a variable other than by `setenv` or `delenv`."""
    writes = (access for access in node.accesses if access.is_write)
    accessors = (write.accessor for write in writes if write.part is StatePart.VARIABLES)
    return not all(format_dotted_name(name).endswith(("setenv", "delenv")) for name in accessors)


def is_run_conclusive_for_snapshot(target: FixTarget) -> bool:
    """Return whether a snapshot of the observed test would restore only the leaks being fixed."""
    tests = {leak.test for leak in target.observed_leaks}
    return (
        target.retained_leaks is not None
        and target.roles == {EntryPointRole.TEST}
        and not target.file.project.settings.allow
        and not any(leak.resource.key and leak.test in tests for leak in target.retained_leaks)
        and find_unanalyzed_writes(target.file, target.outline_nodes[0]) <= {*target.variables}
    )


def is_overwritten_by_monkeypatch(target: FixTarget, restore_point: RestorePoint) -> bool:
    """Return whether `monkeypatch` would bring back an observed leak after `restore_point`.

    It does if the function changes the leaked resource through `monkeypatch` too, which records the
    leaked value, and if an autouse fixture has set `monkeypatch` up before any guard.
    """
    if not target.is_also_monkeypatched or restore_point is RestorePoint.MONKEYPATCH_TEARDOWN:
        return False
    automatic = target.file.fixtures.find_automatic(target.outline_nodes[0])
    is_set_up = any("monkeypatch" in fixture.facts.parameters for fixture in automatic)
    return is_set_up or restore_point is RestorePoint.FUNCTION_END


def may_be_written_in_setup(target: FixTarget, *, is_automatic: bool) -> bool:
    """Return whether a fixture or setup method may write a leaked resource before `target` runs.

    A run attributes the leak to the last writer, so a guard there would restore the setup's value.
    With `is_automatic`, only count the setup that precedes a `usefixtures` mark, and named writes.
    """
    file, own = target.file, target.outline_nodes[0]
    classes = file.resolver.find_class_hierarchy(own.parent) if own.parent else []
    siblings = [*file.module.outline_nodes, *(member for cls in classes for member in cls.members)]
    fixtures = file.fixtures.find_automatic(own)
    if not is_automatic:
        fixtures += file.fixtures.declarations if own.fixture else file.fixtures.find_requested(own)
    setups = set(filter(may_run_per_test, fixtures))
    setups = setups.union(node for node in siblings if node.name in _FUNCTION_SETUPS) - {own}
    starts = sorted(setups, key=lambda node: (node.module.path, node.start))
    names = {*target.variables, *([] if is_automatic or not target.variables else [None])}
    reached = reachability.find_reachable_from(file.resolver, starts)
    accesses = (access for node in reached for access in node.accesses)
    return bool(names & reachability.find_indirect_writes(file, starts)) or any(
        write.part is StatePart.DIRECTORY or (write.variable and write.action is AccessKind.WRITE)
        for write in filter(target.may_be_written_by, accesses)
        if not format_dotted_name(write.accessor).endswith("delenv")
    )
