"""Format the runs and diagnoses of `envlint-hunt` for the terminal."""

from collections import Counter
from collections.abc import Iterator, Sequence

from envlint._base.printable import format_count
from envlint._hunt.diagnosis import select_leaks_of_steps
from envlint._hunt.diagnosis_types import DiagnosisKind, OrderDiagnosis
from envlint._hunt.runs import PytestRun
from envlint._hunt.state import messages as state_messages
from envlint._hunt.state.search import StateProof
from envlint._hunt.suite_runs import SuiteRunner
from envlint._pytest_plugin.report import messages
from envlint._pytest_plugin.report.records import PytestOutcome
from envlint._pytest_plugin.report.shell_commands import is_file_nodeid

OUTCOME_VERBS = {
    PytestOutcome.PASSED: "passes",
    PytestOutcome.FAILED: "fails",
    PytestOutcome.SKIPPED: "is skipped",
    None: "does not run",
}
_UNCOLLECTED_DESCRIPTIONS = {
    PytestOutcome.SKIPPED: "skipped at import",
    PytestOutcome.FAILED: "failed to import",
}
_FLAKE_ODDS = 10


def format_run_summary(label: str, run: PytestRun) -> str:
    """Return one line with `label` and the number of tests in `run` for each outcome."""
    results = zip(run.tests, run.outcomes, strict=True)
    counts = Counter(outcome for test, outcome in results if not run.is_refused(test))
    refused_count = len(run.tests) - counts.total()
    outcomes = (PytestOutcome.FAILED, PytestOutcome.PASSED, PytestOutcome.SKIPPED)
    parts = [f"{counts[outcome]} {outcome.value}" for outcome in outcomes if counts[outcome]]
    if refused_count:
        parts.append(f"{refused_count} stopped by the sandbox")
    elif run.refusals:
        parts.append(f"{format_count(len(run.refusals), 'operation')} refused")
    if not run.tests:
        parts.append("no test ran")
    if run.deselected:
        parts.append(f"{len(run.deselected)} deselected")
    if run.rerun_tests:
        parts.append(f"{len(run.rerun_tests)} rerun")
    for outcome, description in _UNCOLLECTED_DESCRIPTIONS.items():
        if files := [file for file, actual in run.uncollected.items() if actual is outcome]:
            count = format_count(len(files), "file")
            parts.append(f"{count} {description} ({messages.format_names(files, 3)})")
    if not_run_count := max(run.collected_count - len(run.tests), 0):
        parts.append(f"{not_run_count} not run")
    summary = f"{label}: {', '.join(parts)}"
    if early_end := run.describe_early_end():
        return f"{summary}; {early_end}"
    if run.has_passed and run.tests and run.exit_status:
        return f"{summary}; pytest exits with status {run.exit_status}"
    return summary


def format_diagnosis(diagnosis: OrderDiagnosis) -> Iterator[str]:
    """Yield the heading, the replay command, the proof and the fixture of `diagnosis`."""
    heading, explanation = _format_heading_and_explanation(diagnosis)
    yield from (f"{heading} {test}" for test in diagnosis.tests)
    yield f"  {explanation}" + (f" (seen in: {diagnosis.run_label})" if diagnosis.run_label else "")
    details = [f"replay: {diagnosis.command}"] if diagnosis.command else []
    if diagnosis.proof and diagnosis.reproducing_run:
        details += _format_state(diagnosis, diagnosis.proof, diagnosis.reproducing_run)
    details += state_messages.format_shared_files(diagnosis.shared_files)
    if names := messages.format_names(diagnosis.inherited_variables, None):
        details.append(f"with {names} from your shell removed, it passes")
    yield from (f"  {line}" for line in details)
    if diagnosis.fixture:
        yield from state_messages.format_fixture_advice(diagnosis.fixture, diagnosis.run_label)


def _format_heading_and_explanation(diagnosis: OrderDiagnosis) -> tuple[str, str]:
    if diagnosis.kind is DiagnosisKind.FLAKY:
        return "FLAKY", "its outcome varies in a fixed order; check randomness, timing and files"
    if diagnosis.kind is DiagnosisKind.FAILS_IN_ISOLATION:
        reason = (
            "but files outlive a run" if diagnosis.shared_files else "so the order is not the cause"
        )
        return "FAILS ALONE", f"fails alone too, {reason}"
    if diagnosis.kind is DiagnosisKind.CANNOT_RUN_IN_ISOLATION:
        return "UNEXPLAINED", "failed or varied, but pytest cannot select it by its node ID"
    if diagnosis.kind is DiagnosisKind.REFUSED:
        return "UNEXPLAINED", "the sandbox refused a run that is needed to explain its outcome"
    in_isolation, after = (
        f"{OUTCOME_VERBS[diagnosis.isolated_outcome]} alone",
        OUTCOME_VERBS[diagnosis.outcome_after_causes],
    )
    if len(diagnosis.tests) > 1:
        in_isolation = f"each {OUTCOME_VERBS[diagnosis.isolated_outcome]} when only these run"
    if diagnosis.kind is DiagnosisKind.NOT_BISECTED:
        return "ORDER-DEPENDENT", f"{in_isolation}, {after} in that order; bisection found no cause"
    if diagnosis.causes == diagnosis.tests:
        return (
            "POLLUTES ITSELF",
            f"{OUTCOME_VERBS[diagnosis.isolated_outcome]} once, {after} when run again",
        )
    causes = " and ".join(
        f"the import of {cause}" if is_file_nodeid(cause) else cause for cause in diagnosis.causes
    )
    if diagnosis.outcome_after_causes is PytestOutcome.FAILED:
        return "VICTIM", f"{in_isolation}, fails after {causes}"
    if (
        diagnosis.isolated_outcome is PytestOutcome.FAILED
        and diagnosis.outcome_after_causes is PytestOutcome.PASSED
    ):
        return "BRITTLE", f"{in_isolation}, passes only after {causes}"
    return "ORDER-DEPENDENT", f"{in_isolation}, {after} after {causes}"


def _format_state(diagnosis: OrderDiagnosis, proof: StateProof, run: PytestRun) -> Iterator[str]:
    """Yield where the polluted state was changed in `run`, and then the proof."""
    leak_keys = {change.leak_key for change in proof.changes}
    index = run.find_last_index(diagnosis.tests[0]) or 0
    accesses = [access for access in run.accesses.get(index, ()) if access.leak.key in leak_keys]
    for access in accesses:
        yield from messages.format_access(access)
    # A leak has no recorded access if C code read it, or if its fixture was still active.
    unobserved_keys = leak_keys - {access.leak.key for access in accesses}
    leaks = select_leaks_of_steps(diagnosis.causes, run)
    yield from messages.format_leaks(leak for leak in leaks if leak.key in unobserved_keys)
    if not proof.changes or None in leak_keys:
        yield from dict.fromkeys(
            f"{value.owner} left its value of {value.variable} in {value.holder}, "
            f"read at {value.path}:{value.line}"
            for value in run.cached_values
            if value.owner in diagnosis.causes
        )
    yield from state_messages.format_locations(proof)
    if proof.changes:
        names = state_messages.format_state_names(proof.changes)
        yield f"with {names} restored, it {OUTCOME_VERBS[diagnosis.isolated_outcome]}"
    elif proof.is_inconclusive:
        yield "the polluted state is unknown: a trial crashed, timed out or was refused"
    elif not diagnosis.shared_files:
        yield "restoring the state in memory does not help; look for a thread, C code or a server"


def format_totals(suite_runner: SuiteRunner, diagnoses: Sequence[OrderDiagnosis]) -> Iterator[str]:
    """Yield the final lines: how many runs passed, and how many tests are order-dependent."""
    run_count = len(suite_runner.suite_runs)
    passed_count = sum(run.has_passed for run in suite_runner.suite_runs)
    summary = f"{passed_count} of {format_count(run_count, 'run')} passed"
    if run_count and passed_count == run_count and not diagnoses:
        miss_probability = (1 - 1 / _FLAKE_ODDS) ** run_count
        percentage = f"{miss_probability:.0%}" if miss_probability >= 0.01 else "less than 1%"
        summary += f"; the chance of missing a 1-in-{_FLAKE_ODDS} flaky test is {percentage}"
    if suite_runner.file_runs:
        passed_file_count = sum(run.has_passed for run in suite_runner.file_runs)
        file_count = format_count(len(suite_runner.file_runs), "file")
        yield f"{passed_file_count} of {file_count} passed alone"
    yield summary
    dependent_tests = {
        test for diagnosis in diagnoses if diagnosis.is_order_dependent for test in diagnosis.tests
    }
    if dependent_tests:
        verb = "depends" if len(dependent_tests) == 1 else "depend"
        yield f"{format_count(len(dependent_tests), 'test')} {verb} on the order"
