"""Search for the largest set of fixes with which the suite ends as it did without them."""

from collections.abc import Mapping
from typing import NamedTuple

from envlint._base.disk import WriteError
from envlint._base.nodeids import strip_parameter_id
from envlint._base.printable import format_count
from envlint._base.trial_edits import Patch
from envlint._facade import (
    DefinitionRef,
    FixPlanner,
    LeakFix,
    LeakId,
    SessionPath,
    get_leak_id,
    resolve_nodeid,
)
from envlint._hunt.autofix.measurement import FixRunner, LeakMeasurement, ReportedRun
from envlint._hunt.autofix.protective_leaks import (
    LeakDependents,
    RequiredLeak,
    describe_leaked_resource,
)
from envlint._hunt.runs import PytestRun
from envlint._pytest_plugin.report.messages import format_resource
from envlint._pytest_plugin.report.records import PytestOutcome


class Rejection(NamedTuple):
    reason: str
    is_protective: bool = False


class Trial(NamedTuple):
    """A patch, and the run of the suite with it."""

    fixes: tuple[LeakFix, ...]
    session_paths: tuple[SessionPath, ...]
    patch: Patch
    result: ReportedRun | WriteError


class SearchResult(NamedTuple):
    accepted: Trial
    rejections: dict[LeakFix, Rejection]
    remaining: LeakMeasurement
    """The leaks of the suite with the `accepted` patch."""


class _TrialFailure(NamedTuple):
    rejection: Rejection
    suspected_ids: set[LeakId]
    """The leaks that the failing tests used, or that they own."""
    refused_keys: frozenset[str] = frozenset()
    """The resources whose changed value led to a refusal by the sandbox."""
    may_be_unrelated: bool = False
    """Whether the suite could fail in this way without any edit."""
    suspected_tests: frozenset[str] = frozenset()
    """The tests that fail or start to leak, so that an edit to their own code is suspected."""

    def implicates(self, fix: LeakFix, root: str) -> bool:
        """Return whether `fix` is a likely cause. `root` is the base of the node IDs."""
        definitions = (resolve_nodeid(root, test) for test in self.suspected_tests)
        is_edited = DefinitionRef(fix.path, tuple(fix.scope.split("."))) in definitions
        return is_edited or bool(fix.leak_ids & self.suspected_ids)


class FixSearch:
    """Tries all fixes in one run, and splits them only if that run fails.

    For example, with fixes for the leaks of A, B and C, where test_x needs the leaked B:

        A B C   test_x fails, and it read B in the plain run, so B is tried last
        A C     passes, and is accepted
        A C B   is the first patch again, so it needs no run; B is rejected

    Where no leak is suspected, the fixes are bisected. `before` measures the suite without them.
    `session_paths` holds the variables whose leaked value a session fixture can replace.
    """

    def __init__(
        self,
        runner: FixRunner,
        planner: FixPlanner,
        dependents: LeakDependents,
        before: LeakMeasurement,
        session_paths: Mapping[str, SessionPath],
    ) -> None:
        self._runner, self._planner, self._dependents = runner, planner, dependents
        self._before = before
        self._available_paths = dict(session_paths)
        self._refused_keys: set[str] = set()
        self._session_failures: dict[str, str] = {}
        """Why a session fixture was rejected, by its variable."""
        self._required_leaks: dict[LeakId, RequiredLeak] = {}
        self._results: dict[Patch, ReportedRun | WriteError] = {(): before.plain}
        self._failed_on: dict[LeakFix, set[LeakFix]] = {}
        """For each fix whose own trial failed, the fixes that were accepted at that time."""
        self._empty_trial = Trial((), (), (), before.plain)
        self._accepted = self._empty_trial
        """The largest trial that has passed so far."""
        self._rejections: dict[LeakFix, Rejection] = {}

    def find_fixes(self, fixes: list[LeakFix]) -> SearchResult:
        """Accept or reject each of `fixes`, by running the suite."""
        self._runner.watched_functions |= {
            (fix.path, fix.scope) for fix in fixes if fix.scope and not fix.leak_ids
        }
        self._update_required_leaks()
        # A test that needs a variable objects to many of its fixes, so keep those in one half.
        pending = sorted(fixes, key=lambda fix: (sorted(fix.keys), fix.path, fix.scope))
        while True:
            self._accept_until_stable(pending)
            accepted = self._accepted
            if not accepted.patch and not self._has_kept_unprotective_leak():
                return SearchResult(accepted, self._rejections, self._before)
            assert isinstance(accepted.result, ReportedRun)
            after = LeakMeasurement(accepted.result, None)
            if (pending := self._replace_unconfirmed_fixes(after)) == [*accepted.fixes]:
                if not self._may_mask_leaks():
                    return SearchResult(accepted, self._rejections, after)
                kept_ids = self._dependents.find_active_protections(self._runner.executions)
                after = self._runner.measure_leaks(accepted.result, accepted.patch, kept_ids)
                if (pending := self._replace_unconfirmed_fixes(after)) == [*accepted.fixes]:
                    return SearchResult(accepted, self._rejections, after)
            self._accepted = self._empty_trial

    def _may_mask_leaks(self) -> bool:
        """Return whether a leak that remains may mask another, given what `before` has shown."""
        before = self._before
        is_measured = before.undone is not None and before.undone.run.is_complete
        has_masked_leak = len(before.leaks) > len(before.plain.run.leaks)
        return not is_measured or has_masked_leak or self._has_kept_unprotective_leak()

    def _has_kept_unprotective_leak(self) -> bool:
        """Return whether `before` did not undo a leak that has turned out not to be protective."""
        kept_ids = self._dependents.find_active_protections(self._runner.executions)
        return not self._before.kept_ids <= kept_ids

    def get_confirmed_trial(self) -> Trial:
        """Return `_accepted` if its own run confirms each fix in it, or else the empty trial."""
        result = self._accepted.result
        assert isinstance(result, ReportedRun)
        leak_ids = set(map(get_leak_id, result.run.leaks))
        is_confirmed = not any(
            fix.leak_ids <= leak_ids if fix.leak_ids else not self._has_executed(fix)
            for fix in self._accepted.fixes
        )
        return self._accepted if is_confirmed else self._empty_trial

    def _replace_unconfirmed_fixes(self, after: LeakMeasurement) -> list[LeakFix]:
        """Return the accepted fixes, without those for which the passing run is no evidence.

        A rewrite whose leaks are all still in `after` is replaced by a guard for their owners.
        """
        leak_ids, fixes = set(map(get_leak_id, after.leaks)), []
        for fix in self._accepted.fixes:
            if fix.leak_ids and fix.leak_ids <= leak_ids:
                if fix.is_guard:
                    reason = "the leak remains with its fix applied; restore it manually"
                    self._rejections[fix] = Rejection(reason)
                else:
                    fixes.append(fix._replace(is_guard=True))
            elif not (fix.leak_ids or self._has_executed(fix)) and (
                unsafe_reason := self._planner.find_static_unsafe_reason(fix)
            ):
                self._rejections[fix] = Rejection(f"{fix.scope} did not run, and {unsafe_reason}")
            else:
                fixes.append(fix)
        return list(dict.fromkeys(fixes))

    def _has_executed(self, fix: LeakFix) -> bool:
        """Return whether the function that `fix` edits has run in a test that was not skipped."""
        if not fix.scope:
            return True
        run = self._before.plain.run
        results = zip(map(strip_parameter_id, run.tests), run.outcomes, strict=True)
        tests = self._runner.executions.list_tests((fix.path, fix.scope))
        return any(test in tests and each is not PytestOutcome.SKIPPED for test, each in results)

    def _accept_until_stable(self, fixes: list[LeakFix]) -> None:
        """Accept what passes of `fixes`, retrying each that was rejected before another passed.

        Without the retry, a second `envlint-hunt --fix` could accept more.
        """
        self._accept_fixes(fixes)
        while outdated := [
            fix for fix, base in self._failed_on.items() if base != set(self._accepted.fixes)
        ]:
            del self._failed_on[outdated[0]]
            self._accept_fixes(outdated[:1])

    def _accept_fixes(self, fixes: list[LeakFix]) -> None:
        """Add to `_accepted` those of `fixes` that pass with it, and reject the others."""
        fixes = self._select_applicable_fixes(fixes)
        if not fixes:
            return
        all_fixes = (*self._accepted.fixes, *fixes)
        trial = self._run_trial(all_fixes, self._list_session_paths(all_fixes))
        if self._update_required_leaks() or self._extend_session_paths(trial):
            self._accepted = self._empty_trial
            self._accept_fixes(list(all_fixes))
            return
        failure = self._find_failure(trial)
        if failure is None:
            self._accepted = trial
            for fix in fixes:
                self._rejections.pop(fix, None)
                self._failed_on.pop(fix, None)
            return
        root = self._before.plain.run.root
        implicated_fixes = [fix for fix in fixes if failure.implicates(fix, root)]
        others = [fix for fix in fixes if fix not in implicated_fixes]
        if new_keys := (failure.refused_keys & self._available_paths.keys()) - self._refused_keys:
            self._refused_keys |= new_keys
            self._accept_fixes(fixes)
        elif implicated_fixes and others and trial.session_paths == self._accepted.session_paths:
            self._accept_fixes(others)
            self._accept_fixes(implicated_fixes)
        elif self._check_failure_is_unrelated(trial, failure) or self._reject_session_path(trial):
            self._accept_fixes(fixes)
        elif len(fixes) == 1:
            self._rejections[fixes[0]] = failure.rejection
            self._failed_on[fixes[0]] = set(self._accepted.fixes)
        elif implicated_fixes:
            self._accept_fixes(others)
            for fix in implicated_fixes:
                self._accept_fixes([fix])
        else:
            self._accept_fixes(fixes[: len(fixes) // 2])
            self._accept_fixes(fixes[len(fixes) // 2 :])

    def _select_applicable_fixes(self, fixes: list[LeakFix]) -> list[LeakFix]:
        """Return `fixes`, after rejecting those of required leaks and those with no rewrite."""
        applicable_fixes = []
        for fix in fixes:
            rejections = map(self._find_requirement, sorted(fix.leak_ids))
            if rejection := next(filter(None, rejections), None):
                self._rejections[fix] = rejection
            else:
                applicable_fixes.append(fix)
        if not applicable_fixes:
            return []
        planned = self._planner.build_patch([*self._accepted.fixes, *applicable_fixes])
        for fix in applicable_fixes:
            if fix in planned.no_fix_reasons:
                # The advice for a manual fix would be harmful for a protective leak.
                required = (self._required_leaks.get(each) for each in sorted(fix.leak_ids))
                protections = (Rejection(each.reason, True) for each in required if each)
                self._rejections[fix] = next(protections, Rejection(planned.no_fix_reasons[fix]))
        return [fix for fix in applicable_fixes if fix not in planned.no_fix_reasons]

    def _find_requirement(self, leak_id: LeakId) -> Rejection | None:
        """Return why the leak `leak_id` must stay, or None if it need not."""
        required = self._required_leaks.get(leak_id)
        if required is None or (required.is_protective and leak_id[1] in self._available_paths):
            return None
        reason = required.reason
        if failure := self._session_failures.get(leak_id[1]):
            reason += f"; a session-wide temporary value was reverted, because {failure}"
        return Rejection(reason, required.is_protective)

    def _update_required_leaks(self) -> bool:
        """Apply what the runs so far have shown, and return whether another leak must stay."""
        required_leaks = self._dependents.find_required_leaks(self._runner.executions)
        leaks = {(leak.owner, leak.key): leak for leak in self._before.plain.run.leaks}
        for use in self._before.plain.run.uses:
            leak = leaks.get((use.leaked_by or "", use.key))
            if leak and strip_parameter_id(use.nodeid) in self._runner.unstable_tests:
                reason = (
                    f"{use.nodeid} uses {describe_leaked_resource(leak)}, and its outcome varies "
                    "without any edit, so no run can test the fix"
                )
                required_leaks.setdefault(get_leak_id(leak), RequiredLeak(leak, reason, False))
        has_new_leak = not required_leaks.keys() <= self._required_leaks.keys()
        self._required_leaks |= required_leaks
        return has_new_leak

    def _list_session_paths(self, fixes: tuple[LeakFix, ...]) -> tuple[SessionPath, ...]:
        """Return the session-wide values that replace the protective leaks among `fixes`."""
        keys = {
            leak_id[1]
            for fix in fixes
            for leak_id in fix.leak_ids
            if leak_id[1] in self._refused_keys
            or (leak_id in self._required_leaks and self._required_leaks[leak_id].is_protective)
        }
        return tuple(path for key, path in sorted(self._available_paths.items()) if key in keys)

    def _extend_session_paths(self, trial: Trial) -> bool:
        """Replace each session fixture that ends too early in `trial` with an assignment.

        Return whether there was one.
        """
        if isinstance(trial.result, WriteError):
            return False
        run = trial.result.run
        extended_paths = {
            path.variable: path._replace(is_assignment=True)
            for path in trial.session_paths
            if not path.is_assignment and self._find_late_reader(run, path)
        }
        self._available_paths |= extended_paths
        return bool(extended_paths)

    def _find_late_reader(self, run: PytestRun, path: SessionPath) -> str | None:
        """Return a function with side effects that reads the real value as the session ends."""
        # Session teardown runs within the last test, or else after it, with the node ID "".
        late_tests = run.differing_reads.get(path.variable, set()) & {"", *run.tests[-1:]}
        functions = sorted(self._dependents.side_effect_functions)
        return next(
            (each[1] for each in functions if late_tests & run.executions.list_tests(each)), None
        )

    def _reject_session_path(self, trial: Trial) -> bool:
        """Test each new session fixture of the failed `trial` alone; return whether one fails.

        Otherwise a fixture that breaks a test would cost one run for each leak that it replaces.
        """
        for path in trial.session_paths:
            if path not in self._accepted.session_paths:
                paths = tuple(sorted((*self._accepted.session_paths, path)))
                if failure := self._find_failure(self._run_trial(self._accepted.fixes, paths)):
                    del self._available_paths[path.variable]
                    self._session_failures[path.variable] = failure.rejection.reason
                    return True
        return False

    def _check_failure_is_unrelated(self, trial: Trial, failure: _TrialFailure) -> bool:
        """Return whether a run without edits changes the `failure` of `trial`.

        That run is not needed once a trial has passed, which shows that the suite is repeatable.
        """
        if self._runner.control_run or self._accepted.patch or not failure.may_be_unrelated:
            return False
        self._runner.run_control()
        return self._find_failure(trial) != failure

    def _run_trial(self, fixes: tuple[LeakFix, ...], paths: tuple[SessionPath, ...]) -> Trial:
        """Return the trial of `fixes` and the session fixtures for `paths`. No patch runs twice."""
        try:
            patch = self._planner.build_patch(fixes, paths).patch
        except WriteError as error:
            return Trial(fixes, paths, (), error)
        if patch not in self._results:
            label = f"with {format_count(len(fixes), 'edit')}"
            if paths:
                label += f" and a temporary {', '.join(path.variable for path in paths)}"
            try:
                self._results[patch] = self._runner.run_with_patch(label, patch)
            except WriteError as error:
                self._results[patch] = error
        return Trial(fixes, paths, patch, self._results[patch])

    def _find_failure(self, trial: Trial) -> _TrialFailure | None:
        """Return why `trial` must be reverted, or None if it has passed."""
        if isinstance(trial.result, WriteError):
            return _TrialFailure(Rejection(str(trial.result)), set())
        run = trial.result.run
        if refusals := self._runner.find_refusals(run):
            first = refusals[0]
            reason = f"with the edit, {first.nodeid or 'pytest'} would {first.describe()}"
            keys = frozenset(key for refusal in refusals for key in refusal.keys)
            suspected_ids = {
                (strip_parameter_id(owner), key)
                for refusal in refusals
                for key, owner in refusal.leaked_by.items()
            }
            return _TrialFailure(Rejection(reason, True), suspected_ids, keys, not keys)
        if regressions := self._runner.find_regressions(run):
            tests = {regression.test for regression in regressions}
            suspected_ids = {
                (strip_parameter_id(use.leaked_by), use.key)
                for use in self._before.plain.run.uses
                if use.leaked_by and use.nodeid in tests
            }
            suspected_ids |= {
                get_leak_id(leak) for leak in self._before.leaks if leak.trigger in tests
            }
            rejection = Rejection(f"with the edit, {regressions[0].description}")
            return _TrialFailure(
                rejection,
                suspected_ids,
                may_be_unrelated=True,
                suspected_tests=frozenset(filter(None, tests)),
            )
        for path in trial.session_paths:
            if function := self._find_late_reader(run, path):
                reason = f"{function} uses {path.variable} after the session-wide value has ended"
                return _TrialFailure(Rejection(reason, True), set())
        # A snapshot that fixes one variable also restores the others that its owner leaks.
        leak_ids = set(map(get_leak_id, run.leaks))
        session_keys = {path.variable for path in trial.session_paths}
        for leak_id, required in self._required_leaks.items():
            if leak_id not in leak_ids and not (
                required.is_protective and leak_id[1] in session_keys
            ):
                reason = f"the edit also removes a leak that must stay: {required.reason}"
                owned_ids = {
                    each for fix in trial.fixes for each in fix.leak_ids if each[0] == leak_id[0]
                }
                return _TrialFailure(Rejection(reason), owned_ids)
        known_keys = {leak.key for leak in self._before.leaks}
        # With a complete run with leaks undone, a leak of another resource was not merely masked.
        if self._before.undone is None or self._before.undone.run.is_complete:
            for leak in run.leaks:
                if leak.key not in known_keys:
                    reason = f"with the edit, {leak.owner} leaks {format_resource(leak)}"
                    owners = frozenset([leak.owner])
                    return _TrialFailure(Rejection(reason), set(), suspected_tests=owners)
        return None
