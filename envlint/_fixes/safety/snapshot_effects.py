"""Check a fix that restores the whole environment, and so undoes more than its own leak.

If this finds a reason, the fixer tries the same rewrite for only the leaked variables.
"""

import sys
from collections.abc import Iterator
from itertools import chain

from envlint._analysis.classification import StaticLeak
from envlint._fixes import reachability
from envlint._fixes.candidate_fix import CandidateFix, RestorePoint
from envlint._fixes.fix_targets import FixTarget
from envlint._fixes.safety.dependent_tests import DependentTests
from envlint._fixes.safety.leak_removal import LeakRemovalCheck
from envlint._fixes.safety.order_dependence import Dependence
from envlint._fixes.safety.reads import find_dotenv_keys, is_guard
from envlint._fixes.safety.unsafe_reason import UnsafeReason
from envlint._fixes.safety.variable_reads import may_raise_if_unset
from envlint._interpreter import values as v
from envlint._interpreter.entry_points import EntryPointRole
from envlint._interpreter.state import Resource, ResourceKind, WriteMechanism
from envlint._library_specs.spec_types import AccessKind
from envlint._project.project import Project
from envlint._project.usage_index import UsageIndex, find_loaded_modules, is_deferred_import
from envlint._syntax.facts import format_dotted_name
from envlint._syntax.modules import Module, OutlineNode

_MAX_MODULES = 200
"""An import that loads more of the project's modules is assumed to write a variable."""
_ADVICE = "restore only the leaked variables"
_PACKAGES_WITHOUT_WRITES = ("pytest", "_pytest", "mock", *sys.stdlib_module_names)
_INNER_RESTORE_POINTS = (RestorePoint.FUNCTION_END, RestorePoint.CALLER_END)


def find_other_restored_leaks(target: FixTarget, fix: CandidateFix) -> Iterator[StaticLeak]:
    """Yield the leaks outside `target` that the snapshot of `fix` would restore too."""
    file, point = target.file, fix.restore_point
    owners = {report.owner for report in target.reports}
    if point is RestorePoint.TEARDOWN_END:
        sites = (leak.related_patch or leak.restore for leak in target.leaks)
        for teardown in {site.definition for site in sites if site}:
            owners |= {report.owner for report in file.reports_by_definition.get(teardown, ())}
    is_inside_test = point in _INNER_RESTORE_POINTS and not _wraps_tests(target)
    for report in file.analysis.reports:
        if not owners.isdisjoint([report.owner, *report.owner.list_outer_owners()]):
            for leak in (*report.leaks, *report.cross_file_leaks):
                is_covered = leak.entry_point in target.entry_points or not is_inside_test
                if is_covered and leak.resource.key and leak not in target.leaks:
                    yield from [] if _precedes_snapshot(leak, target, fix) else [leak]


def _precedes_snapshot(leak: StaticLeak, target: FixTarget, fix: CandidateFix) -> bool:
    """Return whether a `super().setUp()` makes `leak` before the first line that `fix` edits."""
    calls = [call for call in leak.trace.calls if target.contains_site(call)]
    if not calls or fix.restore_point is not RestorePoint.CLEANUP:
        return False
    caller = calls[-1].definition
    edits = (edit for part in fix.parts if part.file is target.file for edit in part.edits)
    rows = [edit.line.first_row for edit in edits if edit.line.start >= caller.outline_node.start]
    is_override = leak.site.definition.outline_node.name == caller.outline_node.name
    return is_override and min(rows, default=0) > caller.get_span(calls[-1].node).line


def _wraps_tests(target: FixTarget) -> bool:
    return not target.roles.isdisjoint((EntryPointRole.FIXTURE, EntryPointRole.SETUP))


def iter_unsafe_reasons(
    index: UsageIndex, check: LeakRemovalCheck, target: FixTarget
) -> Iterator[UnsafeReason]:
    """Yield a reason for each unreported write that a snapshot would undo."""
    file, nodes = target.file, _find_covered_definitions(index, target)
    for node in nodes:
        if imported := node.is_function and find_import_with_side_effect(file.project, node):
            yield UnsafeReason(f"a snapshot would undo what importing {imported} sets", _ADVICE)
    conftests = file.project.get_conftests(file.module.path)
    setups = (node for module in conftests for node in module.find_nodes_containing("tenv"))
    for node in (node for node in (*nodes, *setups) if _has_hidden_write(target, node)):
        reason = f"a snapshot would remove what {index.format_node(node)} sets in C"
        yield UnsafeReason(reason, _ADVICE)
    has_alternative = all(v.get_string(each.key) for each in target.resources if each.key)
    # The analysis has reported the writes in this file, but not those in other files.
    others = (node for node in nodes if node.module.path != file.module.path)
    for node, written in reachability.iter_written_variables(file, others):
        variables = (
            {written} if written else set(() if node.accesses else find_dotenv_keys(index, node))
        )
        if has_alternative and not (variables or index.is_test_code(node) or is_guard(node)):
            reason = f"a snapshot would also undo what {index.format_node(node)} sets"
            yield UnsafeReason(reason, _ADVICE)
        for variable in sorted(variables - target.variables):
            resource = Resource(ResourceKind.VARIABLE, v.Const(variable))
            effect = check.describe_effect(target.leaks[0], resource)
            search = DependentTests(index, effect, max_executions=0)
            affected = (a for a in search.iter_affected() if a.dependence is not Dependence.VICTIM)
            for found in map(search.describe, affected):
                yield found._replace(
                    reason=f"a snapshot would also restore {variable}: {found.reason}"
                )


def _find_covered_definitions(index: UsageIndex, target: FixTarget) -> list[OutlineNode]:
    """Return the project's definitions that may run between the snapshot and its restore."""
    file, writers = target.file, reachability.find_writers_under_test(index)
    entries = (entry.function for entry in target.entry_points if entry.function)
    own_nodes = [*target.outline_nodes, *(entry.site.definition.outline_node for entry in entries)]
    nodes, classes = [*own_nodes, *filter(index.is_registered, writers)], list[OutlineNode]()
    for node in own_nodes:
        # A test also runs the methods of the objects that its fixtures create.
        classes += chain.from_iterable(map(index.iter_used, file.fixtures.find_requested(node)))
        if not _wraps_tests(target):
            continue
        if node.parent:
            classes += [node.parent, *file.find_subclasses(node.parent)]
        elif node.fixture and not node.fixture.may_be_autouse:
            nodes += (user for user, _ in index.iter_references(node))
        elif index.layout.is_test_module(node.module.path):
            nodes += node.module.outline_nodes
        else:
            nodes += [*writers, *filter(index.is_test_code, index.iter_nodes("environ"))]
    nodes += (member for cls in classes for member in cls.members)
    return reachability.find_reachable_from(file.resolver, nodes)


def _has_hidden_write(target: FixTarget, node: OutlineNode) -> bool:
    """Return whether `node` sets another variable with `putenv` or C's `setenv`.

    `os.environ` lacks such a variable, so clearing or refilling it loses the value.
    """
    own = {*target.variables, *([None] if node in target.outline_nodes else [])}
    for access in node.accesses if node.may_contain("tenv") else ():
        name = format_dotted_name(access.accessor)
        is_foreign = (
            "ctypes" in node.module.masked and name.endswith("setenv") and "patch" not in name
        )
        if (is_foreign or name.endswith(("putenv", "unsetenv"))) and access.variable not in own:
            return True
    return False


def is_needed_by_teardown(target: FixTarget, point: RestorePoint) -> bool:
    """Return whether a teardown after `point` deletes a variable that the code under test set."""
    reports = target.reports if point in _INNER_RESTORE_POINTS else []
    for resource, writes in (pair for report in reports for pair in report.touched.items()):
        outer = (write for write in writes if write.entry_point.role is not EntryPointRole.TEST)
        direct = [write for write in outer if write.mechanism is WriteMechanism.DIRECT]
        is_unset = resource not in target.resources and not any(w.is_plain_set for w in direct)
        for node in (write.site.definition.outline_node for write in direct if is_unset):
            removals = (a for a in node.accesses if a.action is AccessKind.DELETE)
            keys = (a.key for a in removals if a.variable in (None, v.get_string(resource.key)))
            if any(key and may_raise_if_unset(node, key) for key in keys):
                return True
    return False


def find_import_with_side_effect(project: Project, function: OutlineNode) -> str | None:
    """Return a module that `function` may import first, and that may then write a variable.

    In test code, any third-party package counts.
    """
    module = function.module
    if not function.may_contain("import") and "lazy" not in module.masked:
        return None
    imports = [(node, imported) for node in module.outline_nodes for imported in node.imports]
    lazy = [i for node, i in imports if is_deferred_import(node) and i.name in function.facts.names]
    loaded = {imported.loaded_module for node, imported in imports if imported not in lazy}
    is_test_code = project.layout.may_be_test_code(function.module.path)
    for imported in (*function.facts.imports, *lazy):
        modules = find_loaded_modules(project, function.module, imported)
        name = imported.loaded_module
        is_new = name not in loaded and name.partition(".")[0] not in _PACKAGES_WITHOUT_WRITES
        if (is_test_code and is_new and not modules) or _may_write_on_import(project, modules):
            return imported.origin
    return None


def _may_write_on_import(project: Project, modules: list[Module]) -> bool:
    for module in modules:
        writers = {node.name for node in project.get_writing_nodes(module)}
        statements = [n for n in module.outline_nodes if not n.name and not n.is_main_guard]
        if "" in writers or (writers and any(n.facts.find_calls(*writers) for n in statements)):
            return True
        for imported in (imported for node in statements for imported in node.imports):
            loaded = find_loaded_modules(project, module, imported)
            modules += [inner for inner in loaded if inner not in modules]
        if len(modules) > _MAX_MODULES:
            return True
    return False
