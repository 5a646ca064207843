"""Search for the best fix of each target, whether a run or the analysis found its leaks."""

from collections.abc import Collection
from contextlib import suppress
from functools import cache

from envlint._base.findings import Fix
from envlint._fixes.candidate_check import CandidateChecker, CheckResult
from envlint._fixes.candidate_fix import CandidateFix, apply_candidates, merge_edits
from envlint._fixes.editing.edit_buffer import UnfixableError
from envlint._fixes.editing.wrapping import finalize_edits
from envlint._fixes.fix_targets import FixTarget
from envlint._fixes.grouping import GROUPINGS
from envlint._fixes.no_fix_reasons import find_manual_remedy
from envlint._fixes.rewrite_selection import generate_candidates
from envlint._fixes.rewrites.rewrite import Rewrite
from envlint._fixes.safety.unsafe_reason import UnsafeReason
from envlint._fixes.verification import Candidates, Rejection
from envlint._interpreter.entry_points import EntryPointRole

_MAX_REJECTED_OWNERS = 500
"""The limit on the owners that the rejected candidates of one target may execute in all.

Each candidate executes them all again, so a widely used fixture gets only a few candidates.
"""


class TargetPlan:
    """The search for the best fix of one target: the first safe one, else the first unsafe one."""

    def __init__(self, target: FixTarget) -> None:
        self.target, self._candidates = target, generate_candidates(target)
        self.candidate: CandidateFix | None = None
        """The next candidate fix to verify, or None once the search has ended."""
        self.selected_fix: CandidateFix | None = None
        self.unsafe_reason: UnsafeReason | None = None
        self.no_fix_reason = find_manual_remedy(target)
        self.is_groupable = target.function and target.is_fully_traced and not self.no_fix_reason
        self._rejected_owner_count = 0
        self._error: UnsafeReason | None = None
        """Why the safety analysis last found a candidate incorrect."""
        if not self.no_fix_reason:
            self._advance_candidate()

    def _advance_candidate(self) -> None:
        try:
            self.candidate = next(self._candidates, None)
        except UnfixableError as error:
            self.candidate, self.no_fix_reason = None, self.no_fix_reason or str(error)

    @property
    def current_fix(self) -> CandidateFix | None:
        return self.candidate or self.selected_fix

    @property
    def safe_fix(self) -> CandidateFix | None:
        return None if self.unsafe_reason else self.selected_fix

    def select_safe_fix(self, fix: CandidateFix | None) -> None:
        self.selected_fix, self.unsafe_reason, self.candidate = fix, None, None

    def record_result(self, result: CheckResult) -> None:
        """Record the check of the current candidate. A safe one ends the search."""
        if result is None:
            self.select_safe_fix(self.candidate)
            return
        if isinstance(result, Rejection):
            self._rejected_owner_count += len(self.target.reports)
            self.no_fix_reason = str(self._error or result)  # The safety analysis is more specific.
        elif result.is_incorrect:
            self.no_fix_reason, self._error = str(result), result
        elif self.selected_fix is None:
            self.selected_fix, self.unsafe_reason = self.candidate, result
        self._advance_candidate()
        is_exhausted = self.candidate and self._rejected_owner_count > _MAX_REJECTED_OWNERS
        if is_exhausted or result is Rejection.UNVERIFIED:
            self.candidate, self.no_fix_reason = None, str(Rejection.UNVERIFIED)


class Fixer:
    """Searches for the fixes of all `targets`.

    There is one target for each leaking function. Given

        def test_a():
            os.environ["A"] = "1"

        def test_b():
            os.chdir("data")

    there are two targets, each with a `TargetPlan`. They share no test, so they form one batch. The
    first candidate of each, here the `monkeypatch` fixture, is applied to one copy of the text,
    which `CandidateChecker` checks. A plan whose candidate fails or is unsafe moves to its next
    candidate, and the batch is checked again. Last, each of `GROUPINGS` may replace the fixes of
    several targets with a shared one.
    """

    def __init__(self, targets: list[FixTarget]) -> None:
        self.plans = {target: TargetPlan(target) for target in targets}
        self.applied_targets: list[FixTarget] = []
        """The targets whose fixes are in the result of `apply_next_batch`."""
        self._checker = CandidateChecker()
        self._check_target = cache(self._checker.check_target)

    def get_unsafe_reason(self, plan: TargetPlan) -> UnsafeReason | None:
        return self._check_target(plan.target) or plan.unsafe_reason

    def _group_into_batches(self, plans: list[TargetPlan]) -> list[list[TargetPlan]]:
        """Group `plans` into batches in which only independent fixes share an owner.

        So each fix in a batch is valid with or without the others. Plans for tests come last, since
        the fix of a fixture or helper may also fix the tests that use it. A function with untraced
        callers may share any owner, so it has a batch of its own.
        """
        batches: list[tuple[list[TargetPlan], dict[int, TargetPlan]]] = []
        untraced = [[plan] for plan in plans if not plan.target.is_fully_traced]
        plans = [plan for plan in plans if plan.target.is_fully_traced]

        @cache
        def is_independent(plan: TargetPlan) -> bool:
            fix = plan.current_fix
            return fix is not None and self._checker.is_independent(plan.target, fix)

        for plan in sorted(plans, key=lambda plan: plan.target.roles == {EntryPointRole.TEST}):
            owners = set(map(id, plan.target.reports if plan.current_fix else ()))
            for batch in batches:
                sharing = {batch[1][owner] for owner in owners if owner in batch[1]}
                if not sharing or all(map(is_independent, [plan, *sharing])):
                    break
            else:
                batches.append(batch := ([], {}))
            batch[0].append(plan)
            batch[1].update(dict.fromkeys(owners, plan))
        return untraced + [plans for plans, _ in batches]

    def _share_fixes(
        self, plans: list[TargetPlan], editable_paths: Collection[str], *, unsafe: bool
    ) -> list[TargetPlan]:
        """Replace the fixes of groups of `plans` with shared fixes, where that is safe.

        Return the plans that can be applied now. A shared fix may make another plan's snapshot
        unnecessary, so that plan waits for the next round.
        """
        allowed = {target for target in self.plans if unsafe or not self._check_target(target)}
        fixable = (key for key in allowed if self.plans[key].safe_fix or self.plans[key].candidate)
        safe_sites = {leak.site for target in fixable for leak in target.leaks}
        own_fixes, shared = dict[Rewrite, CandidateFix | None](), set[FixTarget]()
        for plan in (plan for plan in plans if plan.target in allowed and plan.is_groupable):
            own_fixes[Rewrite.from_target(plan.target)] = plan.safe_fix
        for grouping in GROUPINGS:
            proposed: Candidates = {}
            for group, propose in grouping(own_fixes, safe_sites):
                with suppress(UnfixableError):
                    if (fix := propose()).parts and fix.paths.issubset(editable_paths):
                        proposed |= {member.target: fix for member in group}
            results = self._checker.check_candidates(proposed, safe_only=proposed)
            rejected = [proposed[target] for target, reason in results.items() if reason]
            for target in (target for target in proposed if proposed[target] not in rejected):
                self.plans[target].select_safe_fix(proposed[target])
                shared.add(target)
            own_fixes = {test: fix for test, fix in own_fixes.items() if test.target not in shared}
        deferred = {test.target for test, fix in own_fixes.items() if fix and fix.restores_snapshot}
        return [plan for plan in plans if not (shared and plan.target in deferred)]

    def _search_fixes(self, plans: list[TargetPlan]) -> None:
        """Check one batch of candidates at a time, until each of `plans` has ended its search."""
        while batches := self._group_into_batches([plan for plan in plans if plan.candidate]):
            candidates = {plan.target: plan.candidate for plan in batches[0] if plan.candidate}
            safe_only = {plan.target for plan in batches[0] if plan.selected_fix}
            for target, result in self._checker.check_candidates(candidates, safe_only).items():
                self.plans[target].record_result(result)

    def search_all(self) -> dict[FixTarget, Fix]:
        """End the search of the targets, which are in one file. Return the fixes within it."""
        plans, file = list(self.plans.values()), next(iter(self.plans)).file
        self._search_fixes(plans)
        self._share_fixes(plans, paths := {file.module.path}, unsafe=False)
        fixes = {plan: fix for plan in plans if (fix := plan.selected_fix) and fix.paths == paths}
        all_edits = finalize_edits(file.source, [merge_edits(fix.parts) for fix in fixes.values()])
        return {
            plan.target: Fix(fix.title, edits, safe=not self.get_unsafe_reason(plan))
            for (plan, fix), edits in zip(fixes.items(), all_edits, strict=True)
        }

    def apply_next_batch(self, editable_paths: Collection[str], *, unsafe: bool) -> dict[str, str]:
        """Apply the first batch that has verified fixes, and return the new texts by path.

        Only fixes within `editable_paths` are applied, and unsafe fixes only if `unsafe` is true.
        An empty result means that nothing is left to fix.
        """
        plans = [plan for plan in self.plans.values() if unsafe or not self.get_unsafe_reason(plan)]
        for batch in self._group_into_batches(plans):
            self._search_fixes(batch)
            fixes = {
                plan: fix
                for plan in self._share_fixes(batch, editable_paths, unsafe=unsafe)
                if (fix := plan.selected_fix if unsafe else plan.safe_fix)
                and fix.paths.issubset(editable_paths)
            }
            # A later candidate of a fixture may no longer be independent of the others.
            ready = next(iter(self._group_into_batches([*fixes])), [])
            while ready:
                try:
                    texts = apply_candidates(fixes[plan] for plan in ready)
                except ValueError:  # Two fixes edit the same line, so defer half to the next round.
                    del ready[len(ready) // 2 :]
                    continue
                applied = {id(fixes[plan]) for plan in ready}
                self.applied_targets = [plan.target for plan in fixes if id(fixes[plan]) in applied]
                return {module.path: text for module, text in texts.items()}
        return {}
