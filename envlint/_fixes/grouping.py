"""Group the targets that one fix can serve: by their faulty helper, directory, module or class."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial

from envlint._fixes.candidate_fix import CandidateFix, RestorePoint
from envlint._fixes.editing.edit_buffer import UnfixableError
from envlint._fixes.fix_targets import get_restoring_nodes
from envlint._fixes.rewrites import existing_restore
from envlint._fixes.rewrites.rewrite import FunctionKind, Rewrite
from envlint._fixes.rewrites.shared_guard import MIN_GROUP_SIZE, add_shared_guard, group_by_scope
from envlint._fixes.rewrites.standard_guards import RESTORE_FUNCTION_NAME, register_cleanups
from envlint._fixes.rewrites.write_context import is_overwritten_by_monkeypatch
from envlint._syntax.modules import OutlineNode
from envlint._syntax.operations import Site

type OwnFixes = dict[Rewrite, CandidateFix | None]
"""The safe fix that each function has on its own, if it has one."""
type Groups = Iterator[tuple[list[Rewrite], Callable[[], CandidateFix]]]
"""Each group, with the function that builds its shared fix or raises `UnfixableError`."""
type Sites = Collection[Site]
"""The other leaking writes that a shared guard may also undo."""


def _group_by_faulty_helper(own_fixes: OwnFixes, _: Sites) -> Groups:
    """Group the tests that rely on the faulty restore of one helper, fixture or teardown."""
    groups = defaultdict(list)
    for test in (test for test in own_fixes if test.kind is FunctionKind.TEST):
        match get_restoring_nodes(test.leaks):
            case [OutlineNode() as helper] if helper is not test.function.outline_node:
                groups[helper].append(test)
    return ((group, partial(_repair_helper, group, helper)) for helper, group in groups.items())


def _repair_helper(tests: list[Rewrite], helper: OutlineNode) -> CandidateFix:
    file = tests[0].file.get_other_file(helper.module)
    if not file.context.suite.is_test_node(helper) or not (function := file.get_function(helper)):
        raise UnfixableError
    rewrite = replace(Rewrite.merge(tests), function=function, file=file)
    if function.is_context_manager and all(leak.needs == "failure" for leak in rewrite.leaks):
        return existing_restore.move_into_finally(rewrite)  # No passing test behaves differently.
    return existing_restore.complete_restore(rewrite)._replace(shared_helper=helper)


def _can_share_guard(test: Rewrite, fix: CandidateFix | None) -> bool:
    """Return whether a guard outside `test` may replace its own `fix`."""
    is_test = test.kind is FunctionKind.TEST and not test.file.count_references(test.function.name)
    if not is_test or test.patches:
        return False
    if test.is_observed:
        return not is_overwritten_by_monkeypatch(test.target, RestorePoint.CLEANUP)
    # A guard at the end of a teardown is already outside the test, and covers the others too.
    is_inner = fix and fix.restores_snapshot and fix.restore_point is not RestorePoint.TEARDOWN_END
    return bool(is_inner or test.is_test_case) and test.has_variables


def _group_by_scope(own_fixes: OwnFixes, safe_sites: Sites, *, uses_snapshot: bool) -> Groups:
    """Group the tests of each class or module."""
    tests = [test for test, fix in own_fixes.items() if fix and _can_share_guard(test, fix)]
    for scope, group in group_by_scope(tests).items():
        # A decorator on each test is shorter than a shared guard for the leaked variables.
        snapshots = (fix for fix in map(own_fixes.get, group) if fix and fix.restores_snapshot)
        has_decorator = any(fix.restore_point is RestorePoint.FUNCTION_END for fix in snapshots)
        if uses_snapshot or group[0].is_observed or not has_decorator:
            variants = [replace(test, uses_snapshot=uses_snapshot) for test in group]
            yield group, partial(add_shared_guard, variants, scope, safe_sites)


def _group_by_directory(own_fixes: OwnFixes, _: Sites, *, is_last_resort: bool) -> Groups:
    """Group the observed pytest tests that leak a common resource, for their nearest conftest.py.

    A group must span several files. As a last resort, it has the tests without a fix of their own:
    a teardown that needs the change may still precede a guard in `conftest.py`.
    """
    groups: list[tuple[set[object], list[Rewrite]]] = []
    for test, fix in own_fixes.items():
        is_pytest = test.is_observed and (test.may_use_pytest or not test.file.is_unittest)
        if is_pytest and not (is_last_resort and fix) and _can_share_guard(test, fix):
            keys, members = {leak.resource_key for leak in test.target.observed_leaks}, [test]
            for group in [group for group in groups if not keys.isdisjoint(group[0])]:
                keys, members = keys | group[0], group[1] + members
                groups.remove(group)
            groups.append((keys, members))
    for tests in (members for _, members in groups):
        paths = {leak.test.path for test in tests for leak in test.target.observed_leaks}
        directory = os.path.commonpath(list(map(os.path.dirname, paths)))
        conftests = tests[0].file.project.get_conftests(os.path.join(directory, "_"))
        if conftests and (is_last_resort or len({test.file for test in tests}) >= MIN_GROUP_SIZE):
            nearest = max(conftests, key=lambda module: len(module.path))
            variants = [replace(test, uses_snapshot=False) for test in tests]
            yield tests, partial(add_shared_guard, variants, nearest)


def _match_cleanup_style(own_fixes: OwnFixes, _: Sites) -> Groups:
    """Replace the cleanups of snapshots in a file where another cleanup restores by name."""
    cleanups = {
        test: fix.restores_snapshot
        for test, fix in own_fixes.items()
        if fix and fix.restore_point is RestorePoint.CLEANUP and test.can_add_cleanup
    }
    files = {
        test.file
        for test in cleanups
        if test.has_variables and not (cleanups[test] or test.has_putenv)
    }
    for test in filter(cleanups.get, cleanups):
        if test.file in files or test.file.find_member(None, RESTORE_FUNCTION_NAME):
            yield [test], partial(register_cleanups, replace(test, uses_snapshot=False))


GROUPINGS: list[Callable[[OwnFixes, Sites], Groups]] = [
    _group_by_faulty_helper,
    partial(_group_by_directory, is_last_resort=False),
    partial(_group_by_scope, uses_snapshot=True),
    partial(_group_by_scope, uses_snapshot=False),
    partial(_group_by_directory, is_last_resort=True),
    _match_cleanup_style,
]
"""In order of preference. Each one gets the targets that no earlier one has fixed."""
