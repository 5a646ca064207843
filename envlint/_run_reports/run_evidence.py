"""Derive from run reports whether later tests depend on a leak."""

import os
from collections import defaultdict
from functools import cached_property

from envlint._fixes.observed import LaterTestStatus, RunEvidence
from envlint._interpreter.entry_points import DefinitionRef
from envlint._pytest_plugin.report.records import PytestOutcome, RecordedResourceKind, UseRecord
from envlint._run_reports.observed_leaks import LoadedReport, LocatedLeak

_FAILURES = (PytestOutcome.FAILED, PytestOutcome.ERROR)


class RunEvidenceIndex:
    def __init__(self, runs: list[LoadedReport]) -> None:
        self._runs = [_IndexedReport(run) for run in runs]
        self._evidence_by_variable: dict[str, RunEvidence] = {}

    def get_evidence(self, leaks: list[LocatedLeak]) -> RunEvidence:
        """Return what the reports show about the dependents of `leaks` (one owner, one resource).

        For a variable, all of its leaks count, whatever their owner, because a reader may get its
        value from any of them.
        """
        record = leaks[0].record
        if record.state is not RecordedResourceKind.VARIABLE:
            return self._build_evidence(record.key, {leak.record.owner for leak in leaks})
        if record.key not in self._evidence_by_variable:
            self._evidence_by_variable[record.key] = self._build_evidence(record.key, None)
        return self._evidence_by_variable[record.key]

    def _build_evidence(self, key: str, owners: set[str] | None) -> RunEvidence:
        """Combine all runs in which `owners` leaked the resource `key`; None means any owner."""
        views = [view for run in self._runs if (view := _ResourceRunView(run, key, owners)).leaks]
        restoring_views = [view for view in views if view.is_undone]
        plain_views = [view for view in views if not view.is_undone]
        uses = [use for view in views for use in view.uses]
        protected_tests = (use.nodeid for use in uses if use.is_protected)
        failing_tests = (
            use.nodeid
            for view in restoring_views
            for use in view.uses
            if use.outcome in _FAILURES
            if not any(other.run.outcomes.get(use.nodeid) in _FAILURES for other in plain_views)
        )
        readers = (
            use.nodeid
            for view in plain_views
            for use in view.uses
            if use.leaked_by
            and not any(use.nodeid in other.run.outcomes for other in restoring_views)
        )
        inconclusive_reasons = [view.inconclusive_reason for view in views]
        return RunEvidence(
            lambda test: _classify_test_across_runs(test, views),
            next(protected_tests, None),
            next(failing_tests, None),
            next(readers, None),
            inconclusive_reasons[0] if all(inconclusive_reasons) else None,
        )


class _IndexedReport:
    """A report with lookup tables for its outcomes, test order and uses of leaked state."""

    def __init__(self, run: LoadedReport) -> None:
        self.run, self.report = run, run.report
        self.outcomes: dict[str, PytestOutcome] = {}
        self.last_indexes: dict[DefinitionRef, int] = {}
        """The last index of each test in its worker's order; skipped parameters are ignored."""
        for tests in self.report.workers.values():
            for index, test in enumerate(tests):
                self.outcomes[test.nodeid] = test.outcome
                if test.outcome is not PytestOutcome.SKIPPED:
                    self.last_indexes[run.resolve_test(test.nodeid)] = index
        self.uses: dict[str, list[UseRecord]] = defaultdict(list)
        for use in self.report.uses:
            self.uses[use.key].append(use)

    @cached_property
    def first_indexes(self) -> dict[str, int]:
        """The first index of each node ID in its worker's order."""
        workers = self.report.workers.values()
        return {
            test.nodeid: index for tests in workers for index, test in [*enumerate(tests)][::-1]
        }


class _ResourceRunView:
    """The leaks and uses of the resource `key` in one run, limited to `owners` unless None."""

    def __init__(self, run: _IndexedReport, key: str, owners: set[str] | None) -> None:
        self.run = run
        resource_leaks = [leak for leak in run.report.leaks if leak.key == key]
        self.leaks = [leak for leak in resource_leaks if owners is None or leak.owner in owners]
        self.uses = [use for use in run.uses[key] if owners is None or use.leaked_by in owners]
        self.is_undone = all(leak.restored for leak in self.leaks)
        ordered = sorted(resource_leaks, key=lambda leak: leak.time)
        self._chronological_leaks = [(leak, run.run.resolve_test(leak.owner)) for leak in ordered]
        self._leak_owners = {leak_owner for _, leak_owner in self._chronological_leaks}

    @property
    def inconclusive_reason(self) -> str | None:
        """Why this run cannot show which tests depend on the leaks, or None if it can."""
        report = self.run.report
        if report.complete is False:
            return "the report's run did not finish, so later tests may depend on the leak"
        has_uses = report.version > 1 and self.leaks[0].state is not RecordedResourceKind.ENVIRON
        has_failure = any(outcome in _FAILURES for outcome in self.run.outcomes.values())
        if not has_uses and (has_failure or not self.is_undone):
            return "the report does not record which tests depend on the leak"
        return None

    def _is_superseded(self, test: DefinitionRef) -> bool:
        """Return whether the last working directory leaked before `test` is another owner's."""
        if any(
            leak.state is not RecordedResourceKind.DIRECTORY or leak.is_by_fixture
            for leak in self.leaks
        ):
            return False
        index, path_parts = self.run.last_indexes.get(test), test.path.split(os.sep)
        for leak, leak_owner in reversed(self._chronological_leaks):
            if index is not None:
                is_earlier = self.run.last_indexes.get(leak_owner, index) < index
            else:  # The test did not run; assume pytest's default order of files.
                is_earlier = leak_owner.path.split(os.sep) < path_parts
                if leak_owner.path == test.path and leak in self.leaks:
                    return False
            if is_earlier and not leak.is_by_fixture:
                return leak not in self.leaks
        return False

    def classify_test(self, test: DefinitionRef) -> LaterTestStatus:
        """Return what this run shows about the dependence of `test` on the leaks."""
        is_serial = len(self.run.report.workers) == 1
        if is_serial and self._is_superseded(test):
            return LaterTestStatus.UNAFFECTED
        if test not in self.run.last_indexes:
            return LaterTestStatus.NOT_RUN
        first_leak_index = min(self.run.first_indexes.get(leak.trigger, -1) for leak in self.leaks)
        if test in self._leak_owners or (
            is_serial and self.run.last_indexes[test] < first_leak_index
        ):
            return LaterTestStatus.UNAFFECTED
        # The plugin records every read of a variable, but not a relative `os.path.exists`.
        is_conclusive = self.is_undone or (
            is_serial and self.leaks[0].state is RecordedResourceKind.VARIABLE
        )
        return (
            LaterTestStatus.PASSES_WITHOUT_LEAK if is_conclusive else LaterTestStatus.INCONCLUSIVE
        )


def _classify_test_across_runs(
    test: DefinitionRef, views: list[_ResourceRunView]
) -> LaterTestStatus:
    """Return the most informative classification of `test` among `views`."""
    statuses = {view.classify_test(test) for view in views}
    precedence = (
        LaterTestStatus.PASSES_WITHOUT_LEAK,
        LaterTestStatus.INCONCLUSIVE,
        LaterTestStatus.UNAFFECTED,
        LaterTestStatus.NOT_RUN,
    )
    return next(status for status in precedence if status in statuses)
