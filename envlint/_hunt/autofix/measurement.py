"""The suite runs of `envlint-hunt --fix`, each in the usual order and with a JSON report."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from difflib import SequenceMatcher
from pathlib import Path
from typing import NamedTuple

from envlint._base.nodeids import strip_parameter_id
from envlint._base.trial_edits import Patch
from envlint._facade import LeakId, get_leak_id
from envlint._hunt.display import HuntConsole
from envlint._hunt.messages import format_run_summary
from envlint._hunt.run_comparison import Regression, find_regressions
from envlint._hunt.runs import HuntError, PytestRun
from envlint._hunt.suite_runs import SuiteRunner
from envlint._pytest_plugin.report import messages
from envlint._pytest_plugin.report.records import LeakRecord
from envlint._pytest_plugin.report.serializing import to_json
from envlint._sandbox.session import Executions, Refusal

type FunctionKey = tuple[str, str]
"""The absolute path and the qualified name of a function."""

_ASSIGNMENT_TARGET = re.compile(rb"^(?:del )?[\w.]*environ\[[^\]]*\](?:\s*=(?!=)|$)")
_TYPICAL_RUN_COUNT = 4
_MAX_LISTED_TESTS = 3


class ReportedRun(NamedTuple):
    run: PytestRun
    report_path: Path


class LeakMeasurement(NamedTuple):
    """The leaks of one version of the suite.

    One leak can mask another, as when two tests call the same `setdefault`. Only the run with leaks
    undone shows the second one.
    """

    plain: ReportedRun
    undone: ReportedRun | None
    """None if there was no leak to undo."""
    kept_ids: frozenset[LeakId] = frozenset()
    """The leaks that were not undone, because they may be protective."""

    @property
    def report_paths(self) -> list[Path]:
        runs = filter(None, (self.plain, self.undone))
        return [report_path for run, report_path in runs if run.is_complete]

    @property
    def leaks(self) -> list[LeakRecord]:
        """The leaks of the plain run, and those that they masked."""
        leaks = self.plain.run.leaks
        counts = Counter(map(get_leak_id, leaks))
        masked_leaks = []
        # Parameter IDs may be random, so the tests of one function are compared by their number.
        for leak in self.undone.run.leaks if self.undone else ():
            counts[get_leak_id(leak)] -= 1
            if counts[get_leak_id(leak)] < 0:
                masked_leaks.append(replace(leak, restored=False))
        return leaks + masked_leaks


class FixRunner:
    """Runs the suite with and without edits, and compares each run with the reference run."""

    def __init__(
        self, suite_runner: SuiteRunner, scratch_directory: Path, console: HuntConsole
    ) -> None:
        self._suite_runner, self._console = suite_runner, console
        self._scratch_directory = scratch_directory
        self._run_count = 0
        self.watched_functions: set[FunctionKey] = set()
        """The functions whose execution each later run records."""
        self.executions = Executions()
        """The tests in which each watched function has executed, without their parameter IDs."""
        self.control_run: PytestRun | None = None
        """A second run without the edits under trial, which shows what varies anyway."""
        self.unstable_tests: set[str] = set()
        """The tests that regress or are refused in `control_run`, without their parameter IDs."""

    def run_reference(self) -> ReportedRun:
        reported_run = self._run_suite("plain run", ())
        if not reported_run.run.is_complete:
            cause = reported_run.run.describe_early_end() or "pytest stopped early"
            raise HuntError(f"no edit can be tested, because the plain run is incomplete: {cause}")
        return reported_run

    def run_with_patch(self, label: str, patch: Patch) -> ReportedRun:
        """Run the suite with `patch` applied. Raise `WriteError` if it cannot be written."""
        return self._run_suite(label, patch)

    def measure_leaks(
        self, plain: ReportedRun, patch: Patch, kept_ids: Collection[LeakId]
    ) -> LeakMeasurement:
        """Add a run with leaks undone to `plain`, a run with `patch`. `kept_ids` are not undone."""
        kept_keys: dict[str, list[str]] = {}
        for leak in plain.run.leaks:
            # Undoing an import's leak would take the value from that file's own tests too.
            if leak.known_by or leak.is_by_import or get_leak_id(leak) in kept_ids:
                kept_keys.setdefault(leak.owner, []).append(leak.key)
        if sum(map(len, kept_keys.values())) == len(plain.run.leaks):
            return LeakMeasurement(plain, None, frozenset(kept_ids))
        keep_path = self._scratch_directory / "kept-leaks.json"
        keep_path.write_text(to_json(kept_keys), encoding="utf-8")
        options = "--envlint-restore", f"--envlint-keep={keep_path}"
        undone = self._run_suite("with leaks undone", patch, *options)
        return LeakMeasurement(plain, undone, frozenset(kept_ids))

    def run_control(self) -> PytestRun:
        """Return `control_run`, and make that run on the first call."""
        if self.control_run is None:
            run = self._run_suite("plain run again", ()).run
            if not run.is_complete:
                cause = run.describe_early_end() or "pytest stopped early"
                raise HuntError(f"no edit can be tested, because a second run fails: {cause}")
            tests = [regression.test for regression in self.find_regressions(run)]
            tests += [refusal.nodeid for refusal in run.refusals]
            self.control_run, self.unstable_tests = run, set(map(strip_parameter_id, tests))
            if names := messages.format_names(sorted(filter(None, tests)), _MAX_LISTED_TESTS):
                self._console.print_lines([f"not compared, as it varies without any edit: {names}"])
        return self.control_run

    def find_regressions(self, run: PytestRun) -> list[Regression]:
        """Return the regressions of `run` that `control_run`, if there is one, does not have."""
        regressions = find_regressions(self._suite_runner.first_run, run)
        if self.control_run is None:
            return regressions
        expected = find_regressions(self._suite_runner.first_run, self.control_run)
        # A hang or a crash is never ignored, because the tests after it did not run.
        return [
            regression
            for regression in regressions
            if regression not in expected
            and not (
                run.is_complete
                and regression.test
                and any(regression.test == each.test for each in expected)
            )
        ]

    def find_refusals(self, run: PytestRun) -> list[Refusal]:
        """Return the refusals in `run`, except those that `control_run` has too."""

        def get_identity(refusal: Refusal) -> tuple[object, ...]:
            return strip_parameter_id(refusal.nodeid), refusal.operation, refusal.site

        expected = set(map(get_identity, self.control_run.refusals if self.control_run else ()))
        return [refusal for refusal in run.refusals if get_identity(refusal) not in expected]

    def _run_suite(self, label: str, patch: Patch, *options: str) -> ReportedRun:
        total = max(_TYPICAL_RUN_COUNT, self._run_count + 1)
        self._console.show_run_progress(label, self._run_count, total)
        self._run_count += 1
        report_path = self._scratch_directory / f"run-{self._run_count}.json"
        options = ("--envlint-order=usual", f"--envlint-json={report_path}", *options)
        if not self._suite_runner.suite_runs:
            run = self._suite_runner.run_suite(label, *options)
        else:
            trial_edits = self._suite_runner.trial_edits
            self._suite_runner.sandbox.set_guard_lines(
                {str(edit.path): find_guard_lines(edit.before or b"", edit.after) for edit in patch}
            )
            trial_edits.apply(patch)
            try:
                run = self._suite_runner.run_with_options(
                    *options, watched_functions=sorted(self.watched_functions)
                )
            finally:
                self._suite_runner.sandbox.set_guard_lines({})
                trial_edits.revert()
        for function, keys_by_test in run.executions.replaced_keys.items():
            for test, keys in keys_by_test.items():
                self.executions.add_call(function, strip_parameter_id(test), keys)
        self._console.print_lines([format_run_summary(label, run)])
        return ReportedRun(run, report_path)


def find_guard_lines(before: bytes, after: bytes) -> set[int]:
    """Return the numbers of the new lines in `after`, a fixed version of the source `before`.

    Lines that replace a read of the environment are omitted, since they may still use its value.
    """
    old_lines, new_lines = (
        [line.strip() for line in data.splitlines()] for data in (before, after)
    )
    matcher = SequenceMatcher(None, old_lines, new_lines, autojunk=False)
    return {
        index + 1
        for tag, old_start, old_end, new_start, new_end in matcher.get_opcodes()
        if tag != "equal" and not any(map(_may_read_environment, old_lines[old_start:old_end]))
        for index in range(new_start, new_end)
    }


def _may_read_environment(line: bytes) -> bool:
    remainder = _ASSIGNMENT_TARGET.sub(b"", line)
    return b"environ" in remainder or b"getenv" in remainder
