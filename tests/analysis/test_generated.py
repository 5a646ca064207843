"""envlint reports a generated test exactly if some run of it leaks."""

import json

from tests.analysis.generated import DIRECTORY, generate_test_module, run_all_scenarios

SEEDS = range(400)


def collect_reported(project, source):
    """Return the resources that `source` leaks, which a baseline lists without planning fixes."""
    project.write("test_a.py", source)
    baseline_path = project.write("known.json", '{"version": 2, "files": {}}')
    result = project.run("--no-cache", "--baseline=known.json", "--update-baseline", "test_a.py")
    assert "ENV901" not in result.out + result.err, source
    entries = json.loads(baseline_path.read_text())["files"].get("test_a.py", [])
    return {entry["variable"] or DIRECTORY for entry in entries}


def test_findings_match_observed_leaks(project):
    clean_count = 0
    for seed in SEEDS:
        source = generate_test_module(seed)
        results = run_all_scenarios(source, project.root)
        assert all(result.passed for scenario, result in results.items() if all(scenario.passes))
        observed_leaks = set().union(*(result.leaked for result in results.values()))
        assert collect_reported(project, source) == observed_leaks, f"seed {seed}:\n{source}"
        clean_count += not observed_leaks
    assert len(SEEDS) / 5 < clean_count < len(SEEDS) * 4 / 5
