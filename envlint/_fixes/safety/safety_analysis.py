"""The entry point of the safety analysis: a fix is unsafe if any check finds a reason."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from itertools import islice

from envlint._analysis.classification import StaticLeak
from envlint._fixes.candidate_fix import CandidateFix, RestorePoint
from envlint._fixes.checked_file import CheckedFile
from envlint._fixes.fix_targets import FixTarget
from envlint._fixes.observed import LaterTestStatus, ObservedLeak, RunEvidence
from envlint._fixes.safety import snapshot_effects
from envlint._fixes.safety.collected_tests import SuiteTest
from envlint._fixes.safety.dependent_tests import DependentTests, LeakEffect
from envlint._fixes.safety.hazards import find_external_base, find_hazards
from envlint._fixes.safety.leak_removal import LeakRemovalCheck
from envlint._fixes.safety.lifecycle_comparison import RESTORED_BEFORE_TEARDOWN, ProjectVersion
from envlint._fixes.safety.order_dependence import Dependence
from envlint._fixes.safety.reaching_tests import CallPath
from envlint._fixes.safety.unsafe_reason import (
    UnsafeReason,
    describe_protective_leak,
    get_resource_name,
)
from envlint._interpreter.entry_points import DefinitionRef
from envlint._interpreter.state import Resource, ResourceKind
from envlint._project.usage_index import IncompleteSearchError, UsageIndex
from envlint._syntax.limits import NotAnalyzed

_LIMIT_EXCEEDED = UnsafeReason("the analysis of the fixed tests exceeded a limit", kind="limit")
_RUN_ADVICE = "run pytest with --envlint-restore to find out"


class SafetyAnalysis:
    """Checks the fixes for one version of `file`.

    `check_target` considers the other tests, which lose the leak whichever rewrite is used.
    `check_candidate` considers the tests that run the rewritten code.
    """

    def __init__(self, file: CheckedFile) -> None:
        self._file, self._before = file, ProjectVersion(file.analysis)
        self._index = UsageIndex.get_shared(file.project.layout, file.project.files)
        self._removal = LeakRemovalCheck(self._index, file.analysis, file.requested_sites)
        self._check_leaks = cache(self._check_leaks_uncached)
        self._check_unobserved_tests = cache(self._check_unobserved_tests_uncached)

    @cached_property
    def _current_removal(self) -> LeakRemovalCheck:
        """The check with an index that has this version of the file, if the shared one does not."""
        if (index := self._index.get_version(self._file.module)) is self._index:
            return self._removal
        return LeakRemovalCheck(index, self._file.analysis, self._file.requested_sites)

    def _check_leaks_uncached(self, *leaks: StaticLeak) -> UnsafeReason | None:
        # Earlier rounds of fixes add no reader, but they move lines and may remove a reason.
        reason, path = self._removal.find_unsafe_reason(leaks), self._file.module.path
        is_stale = reason and (reason.path == path or not self._index.layout.is_test_module(path))
        is_new = path not in self._index.find_paths("")
        return self._current_removal.find_unsafe_reason(leaks) if is_stale or is_new else reason

    def check_target(self, target: FixTarget) -> UnsafeReason | None:
        """Return why any fix of `target` is unsafe for other tests, or None."""
        with self._index.track_dependencies():
            is_static = target.function and not target.observed_leaks
            return self._check_leaks(*target.leaks) if is_static else None

    def check_observed_leak(self, leak: ObservedLeak) -> UnsafeReason | None:
        """Return why any fix of a leak that a run observed is unsafe, or None."""
        evidence = leak.evidence
        if reason := self.check_run_evidence(leak):
            return reason
        reason = self._check_unobserved_tests(leak.resource, leak.is_removal, evidence)
        if (test := evidence.reading_test) and not (reason and reason.kind == "protective-leak"):
            text = f"{test} may depend on the leaked {get_resource_name(leak.resource)}"
            return UnsafeReason(text, _RUN_ADVICE, kind="dependent-test")
        if evidence.inconclusive_reason and not reason:
            advice = "run the whole suite with --envlint-restore"
            return UnsafeReason(evidence.inconclusive_reason, advice)
        return reason

    def _check_unobserved_tests_uncached(
        self, resource: Resource, is_removal: bool, evidence: RunEvidence
    ) -> UnsafeReason | None:
        """Return what the source shows and the run could not: an untaken branch, a skipped test."""
        if resource.kind is ResourceKind.BINDING:
            return None
        get_status = cache(evidence.get_test_status)

        def is_undecided(test: SuiteTest, path: CallPath) -> bool:
            status = get_status(test.reference)
            is_cleared = status is LaterTestStatus.PASSES_WITHOUT_LEAK and not path.side_effect
            return not (status is LaterTestStatus.UNAFFECTED or is_cleared or path.is_dynamic)

        effect = LeakEffect(resource, DefinitionRef(self._file.module.path), is_removal)
        search, first = DependentTests(self._index, effect), None
        with suppress(IncompleteSearchError):  # The run has recorded the tests that it ran.
            for affected in search.iter_affected(is_undecided):
                status, dependence = get_status(affected.test.reference), affected.dependence
                if dependence is Dependence.MODIFIES:
                    return search.describe(affected)
                is_unclear = status is LaterTestStatus.INCONCLUSIVE
                fails = status is LaterTestStatus.NOT_RUN and dependence is Dependence.FAILS
                if fails or (is_unclear and dependence is not Dependence.VICTIM):
                    first = first or search.describe(affected)
        return first

    @staticmethod
    def check_run_evidence(leak: ObservedLeak) -> UnsafeReason | None:
        """Return the reason that a run has proved, which also applies to a static finding."""
        if test := leak.evidence.protected_test:
            return describe_protective_leak(test, leak.resource)
        if test := leak.evidence.failed_test:
            reason = f"{test} fails without the leaked {get_resource_name(leak.resource)}"
            return UnsafeReason(reason, "set it in that test too")
        return None

    def is_needed_in_teardown(self, target: FixTarget) -> bool:
        """Return whether a teardown may use a resource of `target` while it is changed."""
        with suppress(NotAnalyzed, IncompleteSearchError), self._index.track_dependencies():
            return self._before.is_read_in_teardown(target)
        return True

    def check_candidate(
        self, target: FixTarget, candidate_fix: CandidateFix, fixed: ProjectVersion
    ) -> UnsafeReason | None:
        """Return the most severe reason why `candidate_fix`, as applied in `fixed`, is unsafe."""
        try:
            with self._index.track_dependencies():
                reasons = list(self._iter_unsafe_reasons(target, candidate_fix, fixed))
        except NotAnalyzed, IncompleteSearchError:
            return _LIMIT_EXCEEDED
        return max(reasons, key=lambda reason: reason.is_incorrect, default=None)

    def _iter_unsafe_reasons(
        self, target: FixTarget, candidate_fix: CandidateFix, fixed: ProjectVersion
    ) -> Iterator[UnsafeReason]:
        point, is_observed = candidate_fix.restore_point, bool(target.observed_leaks)
        # The write of an observed leak is not in the function, so most hazards do not apply.
        if not is_observed or point is RestorePoint.MONKEYPATCH_TEARDOWN:
            yield from find_hazards(self._index, target, candidate_fix)
        if target.function is None:
            return
        # If every fix is unsafe, only a reason that makes this one incorrect is of interest.
        is_unsafe = not target.is_fully_traced or bool(self.check_target(target))
        yield from self._before.compare(fixed, target, point, only_errors=is_unsafe)
        if candidate_fix.restores_snapshot and not is_observed:
            if snapshot_effects.is_needed_by_teardown(target, point):
                yield RESTORED_BEFORE_TEARDOWN
            elif not is_unsafe:
                others = snapshot_effects.find_other_restored_leaks(target, candidate_fix)
                yield from filter(None, [self._check_leaks(*others)])
                reasons = snapshot_effects.iter_unsafe_reasons(self._index, self._removal, target)
                yield from islice(reasons, 1)
        base = point is RestorePoint.CLEANUP and not is_observed and find_external_base(target)
        if base and self.is_needed_in_teardown(target):
            reason = f"{base} may run cleanups before the teardown, which needs the change"
            yield UnsafeReason(reason, "restore it at the end of that teardown")
