"""Select the rewrites that may apply to a leaking function, in order of preference.

The fixer tries them in that order, and takes the first whose result is verified and safe. One
selector serves a function that makes the writes, a caller of a leaking helper, and a function that
leaked in a run.
"""

import ast
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import libcst as cst

from envlint._fixes.candidate_fix import CandidateFix, RestorePoint
from envlint._fixes.editing.definition import SourceStatement
from envlint._fixes.editing.edit_buffer import UnfixableError
from envlint._fixes.external_wrappers import find_external_with_block
from envlint._fixes.fix_targets import FixTarget
from envlint._fixes.rewrites import (
    callers,
    existing_restore,
    fixture_guards,
    import_time,
    monkeypatch_rewrites,
    shared_guard,
    standard_guards,
    started_patches,
)
from envlint._fixes.rewrites.rewrite import FixProposer, FunctionKind, Rewrite
from envlint._fixes.rewrites.write_context import may_be_written_in_setup
from envlint._fixes.visible_fixtures import has_setup
from envlint._interpreter.entry_points import EntryPointRole

_DEFAULT_REMEDY = "save the original value in the setup, and restore it in the teardown"
_MAX_INDENTED_LINES = 20
_REPEATING_TYPES = (cst.For, cst.While, cst.FunctionDef)


def generate_candidates(target: FixTarget) -> Iterator[CandidateFix]:
    """Yield the distinct candidate fixes for `target`, best first.

    Each rewrite is tried with and without the removal of existing restores, and then with a guard
    of only the leaked variables. A rewrite that is hard to review ranks below the function's other
    fixes. After the last one, raise `UnfixableError` if a rewrite gave a reason why it does not
    apply.
    """
    if target.function is None:
        yield import_time.move_into_setup(target)
        return
    rewrite, seen_parts, deferred = Rewrite.from_target(target), [], list[CandidateFix]()
    variants, deferred_proposer, reason = [rewrite], None, None
    if rewrite.removes_restores:
        variants.append(replace(rewrite, removes_restores=False))
    if rewrite.has_variables:
        variants += [replace(variant, uses_snapshot=False) for variant in variants]
    for propose, variant in product(select_rewrites(rewrite), variants):
        try:
            candidate = propose(variant)
        except UnfixableError as error:
            if error.args and (variant.uses_snapshot or variant.is_observed):
                reason = error
            continue
        if candidate.parts and candidate.parts not in seen_parts:
            seen_parts.append(candidate.parts)
            suffix = "" if variant.uses_snapshot else ", for just these variables"
            candidate = candidate._replace(title=candidate.title + suffix)
            if propose is deferred_proposer or _is_hard_to_review(candidate):
                deferred, deferred_proposer = [*deferred, candidate], propose
                continue
            while deferred and candidate.restore_point is RestorePoint.CALLER_END:
                yield deferred.pop(0)
            yield candidate
    yield from deferred
    if reason or not seen_parts:
        raise reason or UnfixableError(_DEFAULT_REMEDY)


def _is_hard_to_review(candidate: CandidateFix) -> bool:
    """Return whether `candidate` indents many lines, or leaves a function with only `pass`."""
    edits = (edit for part in candidate.parts for edit in part.edits)
    pairs = [(edit.line, output) for edit in edits for output in edit.output_lines]
    indented = (new for old, new in pairs if not new.is_new and len(new.indent) > len(old.indent))
    has_pass = any(new.is_new and new.code == "pass" for _, new in pairs)
    return has_pass or sum(line.code.count("\n") + 1 for line in indented) > _MAX_INDENTED_LINES


def select_rewrites(rewrite: Rewrite) -> Iterator[FixProposer]:
    """Yield the rewrites to try for `rewrite`, best first.

    Raise `UnfixableError` if the leaks can only be fixed manually.
    """
    kind, name, is_own = rewrite.kind, rewrite.function.name, rewrite.has_own_writes
    if rewrite.is_misordered:
        yield from _select_for_misordered_patch(rewrite)
        return
    is_called_test = kind is FunctionKind.HELPER and EntryPointRole.TEST in rewrite.roles
    if is_called_test and not (rewrite.can_add_cleanup or rewrite.target.has_own_restore):
        yield monkeypatch_rewrites.pass_fixture_to_test
        return
    if is_own and name == "run":
        yield started_patches.enter_in_with_block
    if rewrite.patches:
        yield from [] if name == "run" else _select_for_patches(rewrite)
        return
    if rewrite.copy_restores and is_own:
        yield existing_restore.update_in_place
    if is_own and rewrite.is_helper:
        yield existing_restore.complete_restore
    if is_own and kind is FunctionKind.TEST and not rewrite.can_add_cleanup:
        yield shared_guard.guard_clearing_fixture
    yield from _select_conversions(rewrite) if is_own else []
    yield from _select_recorders(rewrite)
    yield from _select_guards(rewrite)
    # A context manager with no restore is meant to leave the change in effect.
    has_restore = all(leak.restore for leak in rewrite.leaks)
    is_manager = kind is FunctionKind.CONTEXT_MANAGER and has_restore
    has_callers = is_manager and EntryPointRole.MANAGER not in rewrite.target.roles
    if is_own and (kind is FunctionKind.HELPER or has_callers):
        yield from _CALLER_GUARDS


_CALLER_GUARDS = [
    partial(callers.guard_callers, select_rewrites, shares_guards=True),
    partial(callers.guard_callers, select_rewrites),
    partial(callers.guard_callers, select_rewrites, restores_last=True),
]


def _select_for_misordered_patch(rewrite: Rewrite) -> Iterator[FixProposer]:
    """End the inner patch earlier, or else add a guard that restores after both patches."""
    if rewrite.kind is FunctionKind.HELPER and rewrite.has_own_writes:
        # A block in a helper would end before the test has used the value.
        yield from _CALLER_GUARDS
        return
    if rewrite.has_own_writes and rewrite.kind in (FunctionKind.TEST, FunctionKind.FIXTURE):
        yield from [monkeypatch_rewrites.end_misordered_patch, started_patches.enter_in_with_block]
        yield from [monkeypatch_rewrites.undo_in_finalizer] if rewrite.may_request_fixtures else []
    yield from _select_guards(rewrite)


def _select_for_patches(rewrite: Rewrite) -> list[FixProposer]:
    """Select the rewrites for a function that starts a patch and never stops it."""
    if rewrite.can_add_cleanup:
        return [standard_guards.register_cleanups]
    if rewrite.is_paired_setup:
        return [started_patches.stop_in_teardown]
    if not rewrite.may_request_fixtures:
        raise UnfixableError(started_patches.MANUAL_STOP_MESSAGE)
    local = [monkeypatch_rewrites.replace_local_instance] if rewrite.is_function_scoped else []
    return [*local, started_patches.stop_in_finalizer]


def _select_conversions(rewrite: Rewrite) -> Iterator[FixProposer]:
    """Select the rewrites that convert the function's own writes to `MonkeyPatch` calls."""
    function, is_test = rewrite.function, rewrite.kind is FunctionKind.TEST
    has_finalizer = "request.addfinalizer" in function.facts.attribute_chains
    if rewrite.is_helper and has_finalizer and "request" in function.facts.parameters:
        yield monkeypatch_rewrites.undo_in_finalizer
    # Only a snapshot can replace a helper's restore that refills the environment.
    is_refilled = rewrite.is_helper and "os.environ.clear" in function.facts.attribute_chains
    # A new variable would appear in the result of `locals()`.
    reads_locals = any(not call.args for call in function.facts.find_calls("locals", "vars"))
    if not rewrite.may_use_pytest or is_refilled or reads_locals:
        return
    if rewrite.is_paired_setup and rewrite.may_have_pytest_tests:
        yield monkeypatch_rewrites.undo_in_teardown
    if not _may_enclose_body(rewrite):
        return
    # An unknown context manager may restore the same variable, so the patch must end inside it.
    if block := find_external_with_block(rewrite.target, function):
        is_repeated = any(isinstance(outer.node, _REPEATING_TYPES) for outer in block.path[1:])
        has_all_writes = all(block in write.path for write in rewrite.target.write_statements)
        is_last = is_test or block.facts.find_nodes(ast.Yield) or _has_own_restores(rewrite, block)
        if has_all_writes and is_last and not is_repeated:
            yield partial(monkeypatch_rewrites.use_context, block=block)
    # The setup of the project's own `monkeypatch` fixture may have side effects.
    is_overridden = any(map(has_setup, rewrite.file.fixtures.find_by_name("monkeypatch")))
    if is_test and is_overridden and "monkeypatch" not in function.facts.parameters:
        yield monkeypatch_rewrites.use_context
    if rewrite.may_request_fixtures and rewrite.is_function_scoped:
        yield monkeypatch_rewrites.use_fixture
        yield partial(monkeypatch_rewrites.use_fixture, is_first=True)
    yield monkeypatch_rewrites.use_context
    has_request = rewrite.kind is FunctionKind.FIXTURE and "request" in function.used_names
    if has_request or rewrite.may_request_fixtures:
        yield monkeypatch_rewrites.undo_in_finalizer


def _select_recorders(rewrite: Rewrite) -> Iterator[FixProposer]:
    """Select the pytest rewrites that record the state before a write that is not converted.

    A run attributes a leak to its last writer. If a setup also writes, the guard must precede it.
    """
    is_test, target = rewrite.kind is FunctionKind.TEST, rewrite.target
    needs_record = rewrite.is_observed or (is_test and not rewrite.has_only_variables)
    if rewrite.is_observed and may_be_written_in_setup(target, is_automatic=False):
        if is_test and may_be_written_in_setup(target, is_automatic=True):
            yield _add_outermost_guard
        yield from [fixture_guards.add_restoring_fixture] if is_test else []
    elif needs_record and rewrite.is_function_scoped and rewrite.may_request_fixtures:
        yield monkeypatch_rewrites.record_state


def _select_guards(rewrite: Rewrite) -> Iterator[FixProposer]:
    """Select the rewrites that leave the writes as they are."""
    is_test, is_observed = rewrite.kind is FunctionKind.TEST, rewrite.is_observed
    if rewrite.is_helper and rewrite.has_own_writes:
        yield existing_restore.move_into_finally
    if is_test:
        yield standard_guards.decorate_test
        # The fixture replaces a `try` around the body, but a `with` block is shorter.
        if not (rewrite.has_own_writes and rewrite.function.node.asynchronous):
            yield fixture_guards.add_restoring_fixture
    if rewrite.can_add_cleanup:
        yield standard_guards.register_cleanups
    if _may_enclose_body(rewrite) and (is_observed or not rewrite.can_add_cleanup):
        yield standard_guards.enclose_body
        yield from [standard_guards.decorate_test] if rewrite.kind is FunctionKind.HELPER else []
    if rewrite.is_paired_setup:
        yield standard_guards.restore_in_teardown
    if rewrite.has_own_writes and (is_test or rewrite.function.is_teardown):
        yield shared_guard.guard_teardown
    yield _add_outermost_guard if is_observed and is_test else fixture_guards.add_restoring_fixture


def _add_outermost_guard(test: Rewrite) -> CandidateFix:
    """Guard the module or `TestCase` of `test`, so that the restore follows every teardown."""
    scope = (test.is_test_case and test.function.outline_node.parent) or test.file.module
    return shared_guard.add_shared_guard([replace(test, uses_snapshot=False)], scope)


def _may_enclose_body(rewrite: Rewrite) -> bool:
    """Return whether no code needs the change after the function has ended."""
    function = rewrite.function
    if rewrite.kind is FunctionKind.SETUP:
        return function.name == "run" or (function.is_teardown and not rewrite.has_own_writes)
    if rewrite.kind is not FunctionKind.HELPER:
        return True
    return _has_own_restores(rewrite, function.statement) and not function.is_generator


def _has_own_restores(rewrite: Rewrite, block: SourceStatement) -> bool:
    """Return whether `block` has every write and restore, outside any nested function."""
    sites = (site for leak in rewrite.leaks for site in (leak.site, leak.restore) if site)
    own = {statement for statement in rewrite.function.own_statements if block in statement.path}
    return rewrite.target.has_own_restore and own.issuperset(map(rewrite.file.get_statement, sites))
