"""Verify fixes by analyzing the fixed text: their leaks must be gone, and no leak may be new."""

from collections import defaultdict
from collections.abc import Set
from enum import StrEnum
from typing import NamedTuple

from envlint._analysis.analysis import Analysis
from envlint._fixes.candidate_fix import CandidateFix, RestorePoint
from envlint._fixes.checked_file import CheckedFile, FixedModules, get_entered_nodes, list_leaks
from envlint._fixes.editing.snippets import parse_line
from envlint._fixes.fix_targets import FixTarget
from envlint._fixes.rewrites.write_context import is_overwritten_by_monkeypatch
from envlint._interpreter.entry_points import EntryPointRole
from envlint._interpreter.state import Resource, ResourceKind
from envlint._interpreter.values import get_string
from envlint._library_specs.scopes import Scope

type Candidates = dict[FixTarget, CandidateFix]


class Rejection(StrEnum):
    """Why a candidate does not remove its leak. The value is the `no_fix` reason."""

    UNVERIFIED = "verifying a fix exceeded the analysis limits; add the restore manually"
    STILL_LEAKS = "every rewrite still leaks in some test; add the restore manually"
    RESTORE_ORDER = "every rewrite conflicts with the existing restore; correct that first"
    MONKEYPATCH_ORDER = (
        "monkeypatch is undone last, and restores the leaked value; "
        "change the variable through monkeypatch before this call"
    )


class _RemainingChanges(NamedTuple):
    """The labels of the resources left changed by the owners in which one function runs."""

    unattributed: set[str]
    """The resources whose change is not explained by a leak of another function."""
    by_test: set[tuple[str, str]]
    """The `(owner label, resource label)` pairs for those owners and the owners nested in them."""


def verify_fixes(
    file: CheckedFile, modules: FixedModules, candidates: Candidates
) -> dict[FixTarget, Rejection]:
    """Return why each failing one of `candidates`, which produce `modules` from `file`, fails.

    The write behind an observed leak is not analyzed, so only its order of restores is checked.
    """
    names, rejections = {}, {}
    for target, fix in candidates.items():
        if target.observed_leaks and is_overwritten_by_monkeypatch(target, fix.restore_point):
            rejections[target] = Rejection.MONKEYPATCH_ORDER
        elif not target.observed_leaks and not _is_only_monkeypatched(target, fix):
            names[target] = target.outline_nodes[0].qualified_name
    if not names:
        return rejections
    all_names = frozenset(names.values())
    untraced = next((target for target in names if not target.is_fully_traced), None)
    traced_names = _find_witness_name(untraced) if untraced else all_names
    fixed = file.analyze(
        modules.get(file.module, file.module), traced_names, tuple(modules.values())
    )
    after, before = _collect_changes(fixed, all_names), _collect_changes(file.analysis, all_names)
    worse = {name for name in after if not untraced and after[name].by_test - before[name].by_test}
    if worse:
        # The original analysis skipped the resources that the file only patches or does not write.
        # Analyze them too, or a change that was always there would count as a new leak.
        before = _collect_changes(file.analyze(file.module, frozenset(worse)), worse)
    for target, name in names.items():
        is_new = name in worse and after[name].by_test - before[name].by_test
        labels = set(map(_get_label, target.resources))
        # The fix of a function is not verified if no owner has executed that function.
        is_unverified = name not in after and target.function and not untraced
        if is_new or is_unverified or (name in after and after[name].unattributed & labels):
            has_restore = any(leak.restore for leak in target.leaks)
            rejections[target] = Rejection.RESTORE_ORDER if has_restore else Rejection.STILL_LEAKS
    return rejections


def _is_only_monkeypatched(target: FixTarget, fix: CandidateFix) -> bool:
    """Return whether `fix` leaves the `monkeypatch` fixture as the only writer of the resources.

    Its teardown then restores them on every path, so the fixed test need not be executed. It must
    be the last parameter: an earlier one changes the order in which other patches are undone.
    """
    function, edits = target.function, fix.parts[0].edits
    is_test = target.roles == {EntryPointRole.TEST} and target.is_fully_traced
    uses_fixture = fix.restore_point is RestorePoint.MONKEYPATCH_TEARDOWN
    if not (target.file.context.shortcuts and function and is_test and uses_fixture):
        return False
    headers = (edit.output_lines[-1].code for edit in edits if edit.line is function.header)
    if any(parse_line(header).parameters[-1:] != ["monkeypatch"] for header in headers):
        return False
    converted = {statement.line for statement in function.own_statements}.intersection(
        line
        for line, outputs in edits
        if all(new.is_new and new.code.startswith("monkeypatch.") for new in outputs if new.code)
    )
    resources = (*target.resources, Resource(ResourceKind.BINDING))
    labels = {_get_label(resource).upper() for resource in resources}
    for resource, write in target.iter_writes():
        line = target.contains_site(write.site) and target.file.get_statement(write.site).line
        if line not in converted and _get_label(resource).upper() in labels:
            return False
        if line in converted and resource not in target.resources:
            return False  # A deleted restore may have covered another resource too.
    return True


def _find_witness_name(target: FixTarget) -> frozenset[str] | None:
    """Return the name of a test in the file of `target` that shows its leak, if there is one."""
    functions = (getattr(report.owner.steps[-1], "function", None) for report in target.reports)
    tests = (function.site.definition.outline_node for function in functions if function)
    names = frozenset(test.qualified_name for test in tests if test.module is target.file.module)
    return names or None


def _get_label(resource: Resource) -> str:
    """Return a name for `resource` that is the same before and after a fix edits the file."""
    return (get_string(resource.key) or "<variable>") if resource.key else f"<{resource.kind}>"


def _collect_changes(analysis: Analysis, names: Set[str]) -> dict[str, _RemainingChanges]:
    """Return the remaining changes for each qualified name in `names` that `analysis` executed.

    The empty name stands for the code that runs at import time.
    """
    changes = defaultdict[str, _RemainingChanges](lambda: _RemainingChanges(set(), set()))
    names_by_owner = {}
    for report in analysis.reports:
        own = (node for node in get_entered_nodes(report) if node.module is analysis.module)
        entered = {node.qualified_name for node in own}
        entered.update([""] if report.owner.scope == Scope.IMPORT else [])
        names_by_owner[report.owner] = entered & names
    for report in analysis.reports:
        owner, labels = report.owner, set(map(_get_label, report.left_changed))
        test = owner.scope == Scope.FUNCTION and getattr(owner.steps[-1], "definition", None)
        writers = [(leak.site.definition.outline_node, leak.resource) for leak in report.leaks]
        for name in names_by_owner[owner]:
            own_leaks = {resource for node, resource in writers if node.qualified_name == name}
            other_leaks = {leak.resource for leak in list_leaks(report)} - own_leaks
            changes[name].unattributed.update(labels.difference(map(_get_label, other_leaks)))
        for outer in [owner, *owner.list_outer_owners()]:
            for name in names_by_owner.get(outer, ()):
                changes[name].by_test.update((f"{owner.scope} {test}", label) for label in labels)
    return changes
