"""The risks of each restore point that the interpreter cannot see."""

import ast
import re
from collections.abc import Iterator

from envlint._fixes.candidate_fix import CandidateFix, RestorePoint
from envlint._fixes.external_wrappers import find_external_with_block, has_unknown_decorator
from envlint._fixes.fix_targets import FixTarget
from envlint._fixes.safety.collected_tests import TestCollection
from envlint._fixes.safety.leak_removal import NEVER_RESTORED_CODES
from envlint._fixes.safety.unsafe_reason import UnsafeReason
from envlint._fixes.visible_fixtures import has_teardown, may_run_per_test
from envlint._interpreter import values as v
from envlint._interpreter.entry_points import (
    EntryPointRole,
    UnittestStatus,
    get_reference,
    is_lifecycle_name,
)
from envlint._interpreter.state import ResourceKind
from envlint._project.usage_index import UsageIndex
from envlint._syntax.accesses import find_accesses
from envlint._syntax.facts import Facts
from envlint._syntax.modules import Module, OutlineNode

_CONCURRENCY_FUNCTIONS = (
    *("Thread", "Timer", "ThreadPool", "ThreadPoolExecutor", "start_new_thread", "submit"),
    *("gather", "create_task", "TaskGroup", "start_soon", "to_thread", "run_in_executor"),
)
_OBJECT_PATCH = re.compile(r"monkeypatch(\.(setattr|delattr|setitem))?")
"""An attribute chain that may patch an object. The fixture alone is passed to a helper."""
_KNOWN_BASES = ("unittest.", "django.test.", "builtins.")
_CONCURRENT = UnsafeReason(
    "concurrent threads or tasks may run this function, and save each other's value",
    "restore it around the test that starts them",
    is_incorrect=True,
)


def find_hazards(index: UsageIndex, target: FixTarget, fix: CandidateFix) -> Iterator[UnsafeReason]:
    """Yield the reasons that follow from where `fix` restores."""
    function, point = target.function, fix.restore_point
    if function is None:
        reason = "later imports and other modules' tests may depend on this import-time change"
        yield UnsafeReason(reason)
    if function is None or point is RestorePoint.UNCHANGED:
        return
    node = function.definition.outline_node
    yield from _iter_context_manager_hazards(target, node)
    is_local = point is not RestorePoint.CALLER_END and target.is_fully_traced
    if is_local and _may_run_concurrently(index, node):
        yield _CONCURRENT
    is_inside = point in (RestorePoint.INNER_BLOCK_END, RestorePoint.CALLER_END)
    if block := not (is_inside or fix.restores_snapshot) and find_external_with_block(
        target, function
    ):
        reason = f"the with block on line {block.span.line} may restore the same variable earlier"
        yield UnsafeReason(reason)
    # A cleanup runs after the decorator has exited, so its snapshot would bring those values back.
    is_variable = target.resource_kinds != {ResourceKind.DIRECTORY}
    if point is RestorePoint.CLEANUP and is_variable and has_unknown_decorator(target, function):
        yield UnsafeReason("a decorator may restore the environment before the cleanup does")
    if point is RestorePoint.MONKEYPATCH_TEARDOWN:
        yield from _iter_monkeypatch_hazards(TestCollection.get_shared(index), target, node)


def find_external_base(target: FixTarget) -> str | None:
    """Return a third-party base of the test class, which may run a cleanup before `tearDown`."""
    is_case = any(entry.unittest_status is not UnittestStatus.NO for entry in target.entry_points)
    resolver, nodes = target.file.resolver, [*target.outline_nodes, *target.entered_nodes]
    owners = {node.parent for node in nodes if node.parent and is_case}
    classes = (base for cls in owners for base in resolver.find_class_hierarchy(cls))
    names = (resolver.find_library_name(cls, base) for cls in classes for base in cls.facts.bases)
    return min((name for name in names if name and not name.startswith(_KNOWN_BASES)), default=None)


def _iter_context_manager_hazards(target: FixTarget, node: OutlineNode) -> Iterator[UnsafeReason]:
    """Yield the reasons against a restore in `node`, if it is a context manager without one."""
    leaks = (leak for leak in target.leaks if leak.code in NEVER_RESTORED_CODES)
    variables = {v.get_string(leak.resource.key) for leak in leaks}
    is_generator = any(name.endswith("contextmanager") for name in node.decorator_names)
    exits = Facts(*(step for block in node.facts.find_nodes(ast.Try) for step in block.finalbody))
    if is_generator and any(a.is_write and a.variable in variables for a in find_accesses(exits)):
        reason = "the context manager restores it on exit, but a caller never exits it"
        yield UnsafeReason(reason, "enter it in a with statement", is_incorrect=True)
    if variables and (is_generator or node.name == "__enter__"):
        yield UnsafeReason("code after the with block may depend on the change")


def _may_run_concurrently(index: UsageIndex, helper: OutlineNode) -> bool:
    """Return whether test code may call `helper`, directly or not, from a thread or a task."""
    if helper.fixture or helper.name.startswith("test") or is_lifecycle_name(helper.name):
        return False

    def is_searched(module: Module) -> bool:
        if index.layout.is_test_module(module.path):
            return any(map(module.may_contain, _CONCURRENCY_FUNCTIONS))
        return index.layout.may_be_test_code(module.path)

    names = [helper.parent.name if helper.parent and helper.name.startswith("__") else helper.name]
    for name in names:
        modules = (module for module in index.iter_modules(name) if is_searched(module))
        for caller in (node for module in modules for node in module.find_nodes_with_word(name)):
            facts, is_helper = caller.facts, caller.name and not caller.name.startswith("test")
            nested = [node for node in facts.definitions if node is not facts.definition]
            starts = facts.find_calls(*_CONCURRENCY_FUNCTIONS)
            if starts and name in Facts(*nested, *starts, *facts.find_calls("map")).words:
                return True
            if is_helper and name in facts.words and caller.name not in names:
                names.append(caller.name)
    return False


def _iter_monkeypatch_hazards(
    collection: TestCollection, target: FixTarget, node: OutlineNode
) -> Iterator[UnsafeReason]:
    """Yield the reasons why `node` cannot share the `monkeypatch` fixture with its tests."""
    users = [*target.outline_nodes, *target.entered_nodes]
    is_fixture = node.fixture or EntryPointRole.FIXTURE in target.roles
    for test in collection.iter_tests_in_scope(node.module) if is_fixture else ():
        has_patches = "monkeypatch" in test.module.text or "monkeypatch.set" in node.module.text
        nodes = [test.node, *collection.find_setups(test)] if has_patches else []
        is_requested = any(node.name in user.facts.parameters for user in nodes)
        if is_requested or get_reference(node) in map(get_reference, nodes):
            users.append(test.node)
            # Once `node` requests `monkeypatch`, pytest sets that up earlier and undoes it later.
            chains = (chain for user in nodes for chain in user.facts.attribute_chains)
            is_extended = "monkeypatch" not in node.facts.parameters and any(
                map(_OBJECT_PATCH.fullmatch, chains)
            )
            if is_extended and any(map(has_teardown, filter(may_run_per_test, nodes))):
                yield UnsafeReason(
                    "the tests' patches would stay in effect during fixture teardown"
                )
                return
    # A helper may receive the fixture under another name. An override undoes it in its teardown.
    for facts in (u.facts for u in users if not u.fixture or u.fixture.name != "monkeypatch"):
        if any(f"{name}.undo" in facts.attribute_chains for name in facts.parameters):
            yield UnsafeReason("monkeypatch.undo() would undo the change too early")
