"""A generated test sees and does the same after its fix, and leaks in no run."""

import pytest

from tests.analysis.generated import KEYS, generate_test_module, run_all_scenarios
from tests.fixes.helpers import fix_text

SEEDS = range(200)
STATE = f"os.getcwd(), *map(os.getenv, {KEYS})"


def run_and_capture(source, directory, capsys):
    """Return the result of `source` in each scenario, and the state that it printed."""
    outcomes = run_all_scenarios(source, directory)
    return outcomes, capsys.readouterr().out


def collect_leaks(outcomes):
    return set().union(*(result.leaked for result in outcomes.values()))


@pytest.mark.parametrize("reads_state", [False, True], ids=["plain", "assertions read the state"])
def test_fixed_test_behaves_the_same(reads_state, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("ENVLINT_DEBUG", "1")
    directory, leaky_count, fixed_count = tmp_path.resolve(), 0, 0
    for seed in SEEDS:
        source = generate_test_module(seed + len(SEEDS) * reads_state)
        if reads_state:
            source = source.replace("assert PASSES", f"assert not print({STATE}) and PASSES")
        result = fix_text(directory, source)
        failure_message = f"seed {seed}:\n{source}\nbecame\n{result.source}"
        leaky_count += bool(result.fixed or result.remaining)
        if result.source == source:
            continue
        before, seen_before = run_and_capture(source, directory, capsys)
        after, seen_after = run_and_capture(result.source, directory, capsys)
        assert all(after[scenario].passed for scenario in before if before[scenario].passed), (
            failure_message
        )
        assert seen_after == seen_before, failure_message
        assert collect_leaks(after) <= (collect_leaks(before) if result.remaining else set()), (
            failure_message
        )
        assert fix_text(directory, result.source).source == result.source, failure_message
        fixed_count += not result.remaining
    assert fixed_count > 0.8 * leaky_count > 0
