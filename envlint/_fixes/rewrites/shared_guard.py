"""Add one guard for all tests of a class, module or directory, in a setup or a fixture.

Before, with several such tests:

    def test_mode(self):
        os.environ["MODE"] = "fast"

After:

    def setUp(self):
        self.enterContext(mock.patch.dict(os.environ))

    def test_mode(self):
        os.environ["MODE"] = "fast"
"""

import os
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from envlint._fixes.candidate_fix import CandidateFix, RestorePoint, combine_fixes
from envlint._fixes.checked_file import get_entered_nodes, list_leaks
from envlint._fixes.dead_code.saves import remove_empty_teardown
from envlint._fixes.editing.definition import EditableFunction
from envlint._fixes.editing.edit_buffer import UnfixableError
from envlint._fixes.fix_targets import get_restoring_nodes
from envlint._fixes.rewrites import definitions, fixture_guards, standard_guards, write_context
from envlint._fixes.rewrites.fix_builder import FixBuilder
from envlint._fixes.rewrites.rewrite import Rewrite
from envlint._interpreter.entry_points import UnittestStatus, is_lifecycle_name
from envlint._interpreter.state import ResourceKind
from envlint._library_specs.scopes import Scope
from envlint._syntax.modules import Module, OutlineNode
from envlint._syntax.operations import Site

MIN_GROUP_SIZE = 3
"""With fewer tests, one guard for each is a smaller diff than a shared guard."""
_FAULTY_TEARDOWN_MESSAGE = (
    "a teardown deletes the variable last; save the original value in its setup, and restore that"
)
_SETUP_BY_TEARDOWN = {"teardown_method": "setup_method", "tearDown": "setUp"}
type GuardScope = OutlineNode | Module
"""The class, test module or `conftest.py` that gets a shared guard."""


def group_by_scope(tests: list[Rewrite]) -> dict[GuardScope, list[Rewrite]]:
    """Group `tests` by the class or module whose guard would cover them; omit small groups.

    A module's fixture also covers its classes that are not a `TestCase`. A group of any size is
    kept if its `tearDown` has the faulty restore, since that runs for every test of the class.
    """
    functions = [test for test in tests if not test.function.outline_node.parent]
    modules, groups = {test.file.module for test in functions}, defaultdict(list)
    for test in dict.fromkeys([*functions, *tests]):
        module, cls = test.file.module, test.function.outline_node.parent
        is_covered = module in modules and test.unittest_statuses == {UnittestStatus.NO}
        groups[module if is_covered or not cls else cls].append(test)

    def is_shared(group: list[Rewrite]) -> bool:
        teardown = group[0].find_sibling("tearDown")
        restores = filter(None, (leak.restore for test in group for leak in test.leaks))
        is_in_teardown = teardown is not None and any(map(teardown.contains_site, restores))
        return is_in_teardown or len(group) >= MIN_GROUP_SIZE

    return {scope: group for scope, group in groups.items() if is_shared(group)}


def add_shared_guard(
    tests: list[Rewrite], scope: GuardScope, safe_sites: Collection[Site] = ()
) -> CandidateFix:
    """Add one guard for `tests` to `scope`, and delete their redundant restores.

    `safe_sites` are other leaking writes that the guard may also undo.
    """
    group = Rewrite.merge(tests)
    is_setup = group.is_test_case and isinstance(scope, OutlineNode)
    # A static leak of the directory is restored next to its write, before any cleanup deletes it.
    if not group.is_observed and not all(test.has_variables for test in tests):
        raise UnfixableError
    _check_remaining_leaks(group, scope, safe_sites)
    if group.needs_snapshot or not group.is_observed:  # A run shows what the other tests leave.
        _check_unanalyzed_writes(group, tests, scope)
    shared = _guard_class(group, "tearDown") if is_setup else _add_fixture(group, scope)
    builders = list(map(FixBuilder, tests))
    for builder in builders:
        if builder.rewrite.needs_snapshot:
            standard_guards.prepare_snapshot(builder)
        if not group.is_observed:
            standard_guards.remove_guarded_restores(builder, is_cleanup=is_setup)
            standard_guards.register_other_cleanups(builder)
    title, point = "Restore it once for all these tests", RestorePoint.CLEANUP
    fixes = [builder.build_fix(title, point) for builder in [shared, *builders]]
    return combine_fixes(title, point, fixes)


def _guard_class(group: Rewrite, teardown_name: str) -> FixBuilder:
    """Start a guard in the class's setup, and delete the restores it replaces from the teardown.

    The guard ends in a cleanup, or at the end of `group.function` if that is the teardown.
    """
    builder, setup_name = FixBuilder(group), _SETUP_BY_TEARDOWN[teardown_name]
    setup, teardown = group.find_sibling(setup_name), group.find_sibling(teardown_name)
    # A new setup could override that of another base, and a subclass may override an existing one
    # without calling it.
    may_override = group.subclasses or (setup_name != "setUp" and group.function.has_custom_base)
    if may_override and (not setup or group.file.has_override_without_super(setup)):
        raise UnfixableError(_FAULTY_TEARDOWN_MESSAGE)
    if teardown:
        variables = replace(group, leaks=[leak for leak in group.leaks if leak.resource.key])
        is_covered = partial(standard_guards.is_guarded, variables)
        builder.remove_dead_code(is_covered, *filter(None, [setup, teardown]))
    if group.function.is_teardown:
        saves, restores = standard_guards.build_teardown_guard(builder)
        definitions.append_to_teardown(builder, teardown, restores)
    else:
        saves = standard_guards.build_variable_cleanups(builder)
        others = sorted(group.guarded_kinds - {ResourceKind.VARIABLE}) if group.is_observed else []
        saves += (standard_guards.build_cleanup(builder, kind) for kind in others)
        if teardown:
            remove_empty_teardown(group.file, builder, teardown)
    definitions.prepend_to_setup(builder, saves, setup_name)
    return builder


def _add_fixture(group: Rewrite, scope: GuardScope) -> FixBuilder:
    """Add an autouse fixture to `scope`."""
    cls = scope if isinstance(scope, OutlineNode) else None
    file = group.file.get_other_file(scope.module if isinstance(scope, OutlineNode) else scope)
    is_plain = group.unittest_statuses == {UnittestStatus.NO} or group.is_observed
    lacks_pytest = not (is_plain and (group.may_use_pytest or file is not group.file))
    # A test that another file imports or inherits would not get the fixture of this module.
    is_imported = file is group.file and file.importers and (group.uses_snapshot or not cls)
    is_covered = group.has_only_variables or (group.is_observed and not group.uses_snapshot)
    if lacks_pytest or is_imported or file.is_script or not is_covered:
        raise UnfixableError
    builder = FixBuilder(group, file)
    fixture_guards.define_restoring_fixture(builder, "autouse=True", cls)
    return builder


def _list_members(group: Rewrite, scope: GuardScope) -> list[OutlineNode]:
    if isinstance(scope, Module):
        return list(scope.iter_all_nodes())
    return [node for cls in group.file.resolver.find_class_hierarchy(scope) for node in cls.members]


def _check_remaining_leaks(group: Rewrite, scope: GuardScope, safe_sites: Collection[Site]) -> None:
    """Raise `UnfixableError` if the guard of `scope` could undo a leak that must stay."""
    file, retained_leaks = group.file, group.target.retained_leaks
    if group.is_observed and retained_leaks is None:
        raise UnfixableError
    prefix = file.module.path
    if isinstance(scope, Module) and scope is not file.module:
        prefix = os.path.dirname(scope.path) + os.sep
    per_test = (leak for leak in retained_leaks or () if leak.scope == Scope.FUNCTION)
    remaining = [leak.resource for leak in per_test if leak.test.path.startswith(prefix)]
    tests = set(filter(file.is_test, _list_members(group, scope)))
    fixed_sites = {*safe_sites, *(leak.site for leak in group.leaks)}
    for report in file.analysis.reports:
        if report.owner.scope == Scope.FUNCTION and not tests.isdisjoint(get_entered_nodes(report)):
            leaked = (leak.resource for leak in list_leaks(report) if leak.site not in fixed_sites)
            remaining += (each for each in leaked if each.kind is not ResourceKind.DIRECTORY)
            if file.writes_allowed_variable(report):
                raise UnfixableError
    for resource in remaining:
        if standard_guards.is_guarded(group, resource) or (resource.key and group.needs_snapshot):
            raise UnfixableError


def _check_unanalyzed_writes(group: Rewrite, tests: list[Rewrite], scope: GuardScope) -> None:
    """Raise `UnfixableError` if the guard of `scope` could undo a write that no report has."""
    file, own_nodes = group.file, {test.function.outline_node for test in tests}
    variables = {None, *(name for test in tests for name in test.target.variables)}
    if group.subclasses:
        raise UnfixableError
    for node in (node for node in _list_members(group, scope) if node not in own_nodes):
        if file.is_test(node) or node.fixture or is_lifecycle_name(node.name):
            written = write_context.find_unanalyzed_writes(file, node)
            # Only the writes in the target's file have been analyzed.
            functions = write_context.find_reachable_functions(file, node)
            untraced = (used for used in functions if used.module is not group.target.file.module)
            is_unknown = any(map(write_context.has_direct_variable_write, untraced))
            is_undone = written if group.needs_snapshot else written & variables
            if is_unknown or is_undone or node.facts.find_calls("getfixturevalue"):
                raise UnfixableError


def guard_teardown(test: Rewrite) -> CandidateFix:
    """Guard the teardown or fixture of this file with the faulty restores, or else `tearDown`.

        def reset_mode():                 ->  def reset_mode():
            yield                                 with mock.patch.dict(os.environ):
            os.environ.pop("MODE", None)              yield

    A teardown runs later than any guard in a test. Every affected test proposes the same edits.
    """
    match list(filter(None, get_restoring_nodes(test.leaks))):
        case [node] if node.module is test.file.module and test.has_only_variables:
            if node.name in _SETUP_BY_TEARDOWN or node.fixture:
                return _add_outer_guard(test, test.file.get_function(node))
    return _add_outer_guard(test, test.find_sibling("tearDown") if test.is_test_case else None)


def guard_clearing_fixture(test: Rewrite) -> CandidateFix:
    """Guard the fixture in this file whose `monkeypatch.delenv` fails to guard many tests.

    `delenv` records only a variable that is set, so it does not undo the tests' later writes.
    """
    file, (site, *other_sites) = test.file, {leak.related_patch for leak in test.leaks}
    if other_sites or not site or not file.project.layout.is_test_module(file.module.path):
        raise UnfixableError
    node, reports = site.definition.outline_node, file.analysis.reports
    test_count = sum(any(leak.related_patch == site for leak in report.leaks) for report in reports)
    is_shared = node.fixture and test_count >= MIN_GROUP_SIZE
    is_local = is_shared and node.module is file.module and not file.importers
    return _add_outer_guard(test, file.get_function(node) if is_local else None)


def _add_outer_guard(test: Rewrite, teardown: EditableFunction | None) -> CandidateFix:
    if not teardown:
        raise UnfixableError
    file, own, definition = test.file, teardown.outline_node, teardown.definition.parsed_definition
    reports = [report for report in file.analysis.reports if own in get_entered_nodes(report)]
    leaks = [leak for report in reports for leak in report.leaks]
    sites = ((leak, leak.related_patch or leak.restore) for leak in leaks)
    restored = [leak for leak, site in sites if site and site.definition is definition]
    outer = replace(test, function=teardown, leaks=[*dict.fromkeys(restored + test.leaks)])
    if outer.uses_snapshot:
        # The safety analysis covers other tests' leaks only if the teardown restores some of them.
        scope = own.parent or file.module
        _check_remaining_leaks(outer, scope, file.requested_sites if restored else ())
        _check_unanalyzed_writes(outer, [], scope)
    is_per_test = all(report.owner.scope == Scope.FUNCTION for report in reports)
    is_requested = file.requested_sites.issuperset(leak.site for leak in outer.leaks)
    can_yield = teardown.is_generator or all(leak.related_patch for leak in outer.leaks)
    has_finalizer = "addfinalizer" in teardown.facts.attributes
    if not (is_per_test and is_requested) or (own.fixture and (has_finalizer or not can_yield)):
        raise UnfixableError(_FAULTY_TEARDOWN_MESSAGE)
    guard = "mock.patch.dict(os.environ)" if outer.needs_snapshot else "a guard"
    title, point = f"Put {teardown.name} under {guard}", RestorePoint.TEARDOWN_END
    if own.fixture:
        fix = standard_guards.enclose_body(outer, teardown.first_statement)
        return fix._replace(title=title, restore_point=point)
    return _guard_class(outer, teardown.name).build_fix(title, point)
