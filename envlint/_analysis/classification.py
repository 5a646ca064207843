"""Classify the writes of one resource, from the final states of an owner's executions.

A variable is executed twice, initially set and initially unset. A change that is still in the write
log of a final state leaks. Its rule code depends on the restore attempts that follow it:

    no attempt on any path                                 ENV101, ENV102, ENV105 or ENV203
    an attempt on only some paths                          ENV201
    an attempt on every path, yet it leaks                 ENV202
    the same, but only if the variable was initially set   ENV204
"""

import ast
from dataclasses import dataclass, field
from typing import NamedTuple

import libcst as cst

from envlint._base.findings import Precondition
from envlint._base.rules import RuleCode
from envlint._interpreter import values as v
from envlint._interpreter.entry_points import EntryPoint, EntryPointRole
from envlint._interpreter.execution import EffectLog
from envlint._interpreter.state import (
    AbstractState,
    CallTrace,
    LoggedWrite,
    Resource,
    ResourceKind,
    UnresolvedRestore,
    WriteKind,
    WriteRole,
)
from envlint._library_specs.scopes import Scope
from envlint._project.suite import Framework
from envlint._syntax import operations as ir

# Every shell has these, so a restore need not provide for their absence.
ALWAYS_SET = (v.Const("PATH"), v.Const("HOME"))

type InconclusiveWrites = dict[ir.Site, tuple[Resource, UnresolvedRestore]]
"""The writes that are not reported only because unresolved code may restore them."""


class StaticLeak(NamedTuple):
    """A write at `site` that leaves `resource` changed at the end of its owner."""

    site: ir.Site
    resource: Resource
    code: RuleCode
    verb: WriteKind
    entry_point: EntryPoint
    restore: ir.Site | None = None
    leaks_when_set: bool = True
    """Whether the write leaks if the variable was initially set."""
    framework: Framework | None = None
    """The BDD framework, if a step or hook of a scenario makes the write."""
    trace: CallTrace = CallTrace()
    needs: Precondition | None = None
    related_patch: ir.Site | None = None
    """The enclosing patch, if `verb` is `MISORDERED`. Otherwise a `monkeypatch.delenv` that
    restores the variable only if it was initially set."""
    rebinding_restore: ir.Site | None = None
    """The `os.environ = saved` that was meant to undo the write."""


@dataclass
class _WriteOutcome:
    """What happened to `write` on the leaking paths of one execution."""

    write: LoggedWrite
    has_path_without_attempt: bool = False
    attempts: list[ir.Site] = field(default_factory=list)
    setup_variants: set[int] = field(default_factory=set)
    early_exits: list[ir.Site] = field(default_factory=list)
    """The early exits of the paths that make no restore attempt."""
    is_misrestored_when_passing: bool = False
    is_missed_when_passing: bool = False
    """Whether a path with no failure and no early exit makes no restore attempt."""


class ExecutionResult(NamedTuple):
    """The result of executing an owner with the resource initially set (`is_set`) or unset."""

    is_set: bool
    final_states: list[AbstractState]
    effect_log: EffectLog
    outer_writer: EntryPoint | None = None
    """The entry point that last wrote the resource for a higher scope."""


def classify_writes(
    resource: Resource, results: list[ExecutionResult]
) -> tuple[list[StaticLeak], dict[ir.Site, UnresolvedRestore]]:
    """Return the leaks of `resource` in `results`, which has one item for each initial state.

    The second item has the inconclusive writes, each with the unresolved code that may restore it.
    """
    inconclusive = {
        site: restore
        for result in results
        for site, restore in result.effect_log.assumed_restores.items()
    }
    outcomes = [
        _find_spurious_restores(result, results) | _collect_outcomes(result) for result in results
    ]
    leaks = []
    for site in dict.fromkeys(site for site_outcomes in outcomes for site in site_outcomes):
        leaking = [
            (result, site_outcomes[site])
            for result, site_outcomes in zip(results, outcomes, strict=True)
            if site in site_outcomes
        ]
        if not (leak := _classify_write(resource, site, results, leaking)):
            continue
        if not (restore := _find_unresolved_restore(site, results, leaking)):
            leaks.append(leak)
        elif (
            leak.code != RuleCode.RUN_WIDE_SETTING
            and leak.entry_point.role is not EntryPointRole.MANAGER
        ):
            inconclusive.setdefault(site, restore)
    if not any(result.effect_log.has_change for result in results):
        leaks += _find_written_defaults(resource, results) + _find_removed_outer_variables(
            resource, results
        )
    return leaks, inconclusive


def link_rebinding_restore(leaks: list[StaticLeak]) -> list[StaticLeak]:
    """Return `leaks`, which have one owner, with `rebinding_restore` set where there is one."""
    sites = (leak.site for leak in leaks if leak.code is RuleCode.ENVIRON_REBOUND)
    restore = next(filter(_assigns_saved_environ, sites), None)
    return [
        leak._replace(rebinding_restore=restore)
        if restore and leak.code is RuleCode.ENV_NOT_RESTORED
        else leak
        for leak in leaks
    ]


def _assigns_saved_environ(site: ir.Site) -> bool:
    """Return whether the statement at `site` assigns a variable, rather than a new mapping."""
    facts, line = site.definition.outline_node.facts, site.definition.get_span(site.node).line
    return any(
        facts.get_line_number(target) == line and isinstance(value, ast.Name | ast.Attribute)
        for target, value in facts.assignments
    )


def _find_unresolved_restore(
    site: ir.Site,
    results: list[ExecutionResult],
    leaking: list[tuple[ExecutionResult, _WriteOutcome]],
) -> UnresolvedRestore | None:
    """Return the unresolved code that may be the missing restore of the write at `site`.

    Return None if a known restore runs on every path, since that one is then at fault.
    """
    has_restore = any(site in result.effect_log.restore_sites for result in results)
    is_restore_missing = any(
        outcome.has_path_without_attempt
        and (not has_restore or outcome.attempts or site in result.effect_log.restore_sites)
        for result, outcome in leaking
    )
    restores = (
        result.effect_log.unresolved_restores.get(key) for key in (site, None) for result in results
    )
    return next(filter(None, restores), None) if is_restore_missing else None


def _collect_outcomes(result: ExecutionResult) -> dict[ir.Site, _WriteOutcome]:
    """Return the outcome of each change that leaks on some path of `result`, by its site."""
    outcomes: dict[ir.Site, _WriteOutcome] = {}
    changes = {
        write.site
        for end in result.final_states
        for write in end.writes
        if write.role is WriteRole.CHANGE
    }
    for state in result.final_states:
        attempts: list[LoggedWrite] = []
        for write in reversed(state.writes if state.value != state.initial_value else ()):
            if write.role is WriteRole.RESTORE_ATTEMPT and not (
                write.kind is WriteKind.LAST_IN_TEST and write.site in changes
            ):
                attempts.append(write)
            elif write.role is WriteRole.CHANGE:
                outcome = outcomes.setdefault(write.site, _WriteOutcome(write))
                was_restored = write.site in result.effect_log.restore_sites
                sites = [
                    later.site
                    for later in attempts
                    if was_restored or later.kind is not WriteKind.REAPPLIED
                ]
                outcome.attempts += sites[-1:]
                outcome.has_path_without_attempt = outcome.has_path_without_attempt or not sites
                outcome.early_exits += () if sites else state.early_exits
                if not state.has_failed:
                    # If another path restores the write, this one may have suppressed a failure.
                    outcome.is_misrestored_when_passing |= bool(sites) and not was_restored
                    outcome.is_missed_when_passing |= not sites and not state.early_exits
                outcome.setup_variants.add(state.setup_variant)
    return {
        site: outcome for site, outcome in outcomes.items() if not _may_be_guarded(result, outcome)
    }


def _find_spurious_restores(
    result: ExecutionResult, results: list[ExecutionResult]
) -> dict[ir.Site, _WriteOutcome]:
    """Return the changes that do nothing in `result`, while their restore changes the resource.

    An example is `setdefault` followed by `del`, if the variable is initially set.
    """
    sole_attempt_sites = {
        end.writes[0].site
        for end in result.final_states
        if end.value != end.initial_value
        and [write.role for write in end.writes] == [WriteRole.RESTORE_ATTEMPT]
        if end.value is v.UNSET or isinstance(end.value, v.Const)
    }
    return {
        site: _WriteOutcome(other.effect_log.restored_changes[site], attempts=attempts)
        for other in results
        if other is not result
        for site, restores in other.effect_log.restore_sites.items()
        if site in other.effect_log.restored_changes and site not in result.effect_log.restore_sites
        if (attempts := [restore for restore in restores if restore in sole_attempt_sites])
    }


def _may_be_guarded(result: ExecutionResult, outcome: _WriteOutcome) -> bool:
    """Return whether the write leaks only on some paths through the setup.

    A guard that an option or another condition in the setup can disable is assumed to be enabled.
    """
    is_restored = (
        outcome.write.entry_point.role is EntryPointRole.TEST
        and outcome.write.site in result.effect_log.restore_sites
    )
    return is_restored and len(outcome.setup_variants) < result.effect_log.setup_variant_count


def _classify_write(
    resource: Resource,
    site: ir.Site,
    results: list[ExecutionResult],
    leaking: list[tuple[ExecutionResult, _WriteOutcome]],
) -> StaticLeak | None:
    """Return the leak of the write at `site`, given the results in which it is `leaking`."""
    write = leaking[0][1].write
    failed = [attempt for _, outcome in leaking for attempt in outcome.attempts]
    restores = failed + [
        restore for result in results for restore in result.effect_log.restore_sites.get(site, ())
    ]
    skipped = [
        restore
        for result, outcome in leaking
        if outcome.has_path_without_attempt
        for restore in [*outcome.attempts, *result.effect_log.restore_sites.get(site, ())]
    ]
    initial_states = {result.is_set for result, _ in leaking}
    is_directory = resource.kind is ResourceKind.DIRECTORY
    if write.kind is WriteKind.ENTERED and not (
        restores and _is_unconditional_fault(site, results)
    ):
        return None  # The code under test may be meant to leave this change.
    if not restores and write.kind is WriteKind.CALLED:
        code = RuleCode.CALL_NOT_RESTORED
    elif not restores:
        code = (
            RuleCode.PATCH_NEVER_UNDONE
            if write.kind is WriteKind.PATCHED
            else RuleCode.CWD_NOT_RESTORED
            if is_directory
            else RuleCode.ENV_NOT_RESTORED
        )
    elif skipped:
        code, restores = RuleCode.RESTORE_SKIPPED, skipped
    elif is_directory:
        code = (
            RuleCode.RESTORE_INCOMPLETE
            if _is_restored_to_entered_directory(leaking) or _ends_at_relative_path(leaking)
            else RuleCode.RESTORE_LOSES_ORIGINAL
        )
    else:
        code = (
            RuleCode.RESTORE_INCOMPLETE
            if False in initial_states
            else RuleCode.RESTORE_LOSES_ORIGINAL
        )
    if (
        code == RuleCode.RESTORE_INCOMPLETE
        and initial_states == {False}
        and resource.key in ALWAYS_SET
    ):
        return None
    if write.kind not in (WriteKind.PATCHED, WriteKind.CALLED, WriteKind.MISORDERED):
        code = {
            ResourceKind.PUTENV: RuleCode.PUTENV_NOT_RESTORED,
            ResourceKind.BINDING: RuleCode.ENVIRON_REBOUND,
        }.get(resource.kind, code)
    if write.entry_point.is_run_wide or (
        write.entry_point.role is EntryPointRole.IMPORT and code != RuleCode.CALL_NOT_RESTORED
    ):
        code = (
            RuleCode.RUN_WIDE_SETTING
            if write.entry_point.is_run_wide
            else RuleCode.IMPORT_TIME_CHANGE
        )
    restore = (
        restores[0]
        if code
        in (RuleCode.RESTORE_SKIPPED, RuleCode.RESTORE_INCOMPLETE, RuleCode.RESTORE_LOSES_ORIGINAL)
        else None
    )
    trace = CallTrace(write.trace.calls, _find_early_exit(leaking, skipped[0]) if skipped else None)
    leaks_when_set = True in initial_states
    needs = _get_precondition(resource, code, results, leaking, is_skipped=bool(skipped))
    if not needs and _is_asserted_restored(site, leaking):
        needs = "failure"
    is_misordered = write.kind is WriteKind.MISORDERED
    related_patches = (result.effect_log.related_patches.get(site) for result in results)
    has_related_patch = is_misordered or (code == RuleCode.RESTORE_INCOMPLETE and not failed)
    return StaticLeak(
        site,
        resource,
        code,
        write.kind,
        write.entry_point,
        None if is_misordered else restore,
        leaks_when_set,
        None,
        trace,
        needs,
        next(filter(None, related_patches), None) if has_related_patch else None,
    )


def _is_asserted_restored(
    site: ir.Site, leaking: list[tuple[ExecutionResult, _WriteOutcome]]
) -> bool:
    """Return whether an assertion shows that a passing run has undone the write at `site`."""
    return any(site in result.effect_log.asserted_restored for result, _ in leaking)


def _get_precondition(
    resource: Resource,
    code: RuleCode,
    results: list[ExecutionResult],
    leaking: list[tuple[ExecutionResult, _WriteOutcome]],
    *,
    is_skipped: bool,
) -> Precondition | None:
    """Return what the leak depends on, or None if a passing run from a clean shell has it."""
    if is_skipped and all(outcome.is_missed_when_passing for _, outcome in leaking):
        return None
    if resource.kind is ResourceKind.DIRECTORY:
        return (
            "failure"
            if is_skipped
            else "preset"
            if code == RuleCode.RESTORE_LOSES_ORIGINAL
            else None
        )
    # A test that cannot pass without the variable always runs with it.
    may_be_unset = resource.key not in ALWAYS_SET and any(
        not end.has_failed for result in results if not result.is_set for end in result.final_states
    )
    default_outcomes = [
        outcome for result, outcome in leaking if not (result.is_set and may_be_unset)
    ]
    if is_skipped:
        is_certain = may_be_unset and any(
            outcome.is_misrestored_when_passing for outcome in default_outcomes
        )
        return None if is_certain else "failure"
    return None if default_outcomes else "preset"


def _find_early_exit(
    leaking: list[tuple[ExecutionResult, _WriteOutcome]], restore: ir.Site
) -> ir.Site | None:
    """Return an early exit that skips `restore`, preferring one in the same definition."""
    sites = [
        site
        for _, outcome in leaking
        for site in outcome.early_exits
        if not is_test_runner_call(site)
    ]
    return min(sites, key=lambda site: site.definition is not restore.definition, default=None)


def is_test_runner_call(site: ir.Site) -> bool:
    """Return whether `site` is a definition, which stands for the test runner's call of it."""
    return isinstance(site.node, cst.FunctionDef | cst.ClassDef | cst.Module)


def _is_unconditional_fault(site: ir.Site, results: list[ExecutionResult]) -> bool:
    """Return whether the passing paths of each result agree on whether the write at `site` leaks.

    If they do not, the restore depends on an unknown condition.
    """

    def is_left_changed(end: AbstractState) -> bool:
        return end.value != end.initial_value and any(write.site is site for write in end.writes)

    passing = (
        {is_left_changed(end) for end in result.final_states if not end.has_failed}
        for result in results
    )
    return all(len(outcomes) < 2 for outcomes in passing)


def _is_restored_to_entered_directory(leaking: list[tuple[ExecutionResult, _WriteOutcome]]) -> bool:
    """Return whether the restore returns to a directory that the owner itself had entered.

    That happens if `getcwd` was saved after a `chdir`, or if a later restore repeats the `chdir`.
    Such a restore leaks in every run, so it is ENV202.
    """
    return any(
        write.previous_value == state.value or write.kind is WriteKind.REAPPLIED
        for result, _ in leaking
        for state in result.final_states
        for write in state.writes[1:]
    )


def _ends_at_relative_path(leaking: list[tuple[ExecutionResult, _WriteOutcome]]) -> bool:
    """Return whether constant relative paths lead from the initial directory to a final one."""
    for state in (state for result, _ in leaking for state in result.final_states):
        directory = state.value
        while isinstance(directory, v.TupleValue) and directory != state.initial_value:
            directory = directory.items[0]
        if directory == state.initial_value != state.value and not state.has_failed:
            return True
    return False


def _build_faulty_restore_leak(write: LoggedWrite, resource: Resource) -> StaticLeak:
    site = write.site
    return StaticLeak(
        site,
        resource,
        RuleCode.RESTORE_INCOMPLETE,
        write.kind,
        write.entry_point,
        site,
        trace=write.trace,
    )


def _find_written_defaults(resource: Resource, results: list[ExecutionResult]) -> list[StaticLeak]:
    """Return the restores that write a default to a variable that their owner never changed."""
    if resource.key in ALWAYS_SET:
        results = [result for result in results if result.is_set]
    leaks_by_site = {
        write.site: _build_faulty_restore_leak(write, resource)
        for result in results
        for state in result.final_states
        for write in state.writes[-1:]
        if write.kind is WriteKind.DEFAULTED and state.value != state.initial_value
        if not write.entry_point.is_run_wide and write.entry_point.role is not EntryPointRole.IMPORT
    }
    return list(leaks_by_site.values())


def _find_removed_outer_variables(
    resource: Resource, results: list[ExecutionResult]
) -> list[StaticLeak]:
    """Return the teardowns that remove a variable which the project sets for a higher scope."""
    leaks_by_site = {
        write.site: _build_faulty_restore_leak(write, resource)
        for result in results
        # A test module's change on import is reported itself, as ENV301.
        if result.outer_writer
        and (
            result.outer_writer.is_run_wide or result.outer_writer.role is not EntryPointRole.IMPORT
        )
        for state in result.final_states
        if state.value is v.UNSET and state.initial_value not in (v.UNSET, v.ORIGINAL)
        for write in state.writes[-1:]
        if write.role is WriteRole.RESTORE_ATTEMPT and write.kind is WriteKind.REMOVED
        if write.entry_point.scope != Scope.SESSION and not write.entry_point.is_run_wide
    }
    is_named = resource.kind is ResourceKind.VARIABLE and v.get_string(resource.key)
    return list(leaks_by_site.values()) if is_named else []
