"""The kinds of order dependence, and what only looks like it."""

import re

import pytest

from envlint._hunt.bisection import bisect_multiple_causes, bisect_single_cause


def extract_diagnoses(result):
    matches = re.findall(r"^([A-Z][A-Z -]+) \S+::(\S+)$", result.output, re.M)
    return {test: heading for heading, test in matches}


def assert_commands_fail(project, result):
    assert result.replay_commands, result
    for command in result.replay_commands:
        assert project.run_shell_command(command).status in (1, 2, 4), command


def test_clean_suite_reports_the_miss_probability(project):
    project.write("test_a.py", "def test_a(): pass\n")
    result = project.run_hunt("--seed=7")
    assert result.status == 0
    assert re.findall(r"seed (\d+)", result.output) == ["7", "8", "9", "10", "11"]
    assert result.output.endswith(
        "8 of 8 runs passed; the chance of missing a 1-in-10 flaky test is 43%\n"
    )
    assert not (project.root / ".pytest_cache/v/cache/nodeids").exists()


def test_broken_and_flaky_tests_do_not_depend_on_the_order(project):
    project.write(
        "test_a.py",
        """
        @pytest.mark.parametrize("period", [2, 3])
        def test_flaky(period):
            with open(f"count{period}", "a") as count:
                count.write("x")
                assert count.tell() % period
        def test_broken(): assert False
        """,
    )
    result = project.run_hunt("--runs=0", "--", "-x")
    assert extract_diagnoses(result) == {
        "test_broken": "FAILS ALONE",
        "test_flaky[2]": "FLAKY",
        "test_flaky[3]": "FLAKY",
    }
    assert result.status == 0 and "0 of 3 runs passed\n" in result.output


def test_the_plugins_own_modes_carry_over(project):
    project.write("test_a.py", "def test_leak(): os.environ['APP_A'] = '1'\n")
    result = project.run_hunt("--runs=0", "--", "--envlint-fail")
    assert extract_diagnoses(result) == {"test_leak": "FAILS ALONE"} and result.status == 0
    assert_commands_fail(project, result)


def test_brittle_test_and_its_state_setter_are_reported(project):
    project.write(
        "test_a.py",
        """
        def test_state_setter(): os.environ["APP_A"] = "1"
        def test_other(): pass
        def test_brittle(): assert os.environ["APP_A"]
        """,
    )
    result = project.run_hunt("--runs=0")
    assert extract_diagnoses(result) == {"test_brittle": "BRITTLE"} and result.status == 1
    assert "passes only after test_a.py::test_state_setter" in result.output
    assert_commands_fail(project, result)


def test_each_file_option_exposes_dependence_on_an_import(project):
    project.write("app.py", "plugins = []\n")
    project.write("test_a.py", "import app\napp.plugins.append(1)\ndef test_a(): pass\n")
    project.write("test_b.py", "import app\ndef test_b(): assert app.plugins\n")
    project.write("test_c.py", "import app\napp.plugins[0]\ndef test_c(): pass\n")
    assert project.run_hunt("--runs=0").status == 0
    result = project.run_hunt("--runs=0", "--each-file")
    assert extract_diagnoses(result) == {"test_b": "BRITTLE", "test_c": "BRITTLE"}
    assert result.output.count("only after the import of test_a.py") == 2
    assert "1 of 3 files passed alone" in result.output
    assert_commands_fail(project, result)


def test_an_import_that_breaks_a_test_in_every_order(project):
    project.write("app.py", "plugins = []\n")
    project.write("test_a.py", "import app\ndef test_a(): assert not app.plugins\n")
    project.write("test_b.py", "import app\napp.plugins.append(1)\ndef test_b(): pass\n")
    result = project.run_hunt("--runs=0")
    assert "fails after the import of test_b.py" in result.output
    assert_commands_fail(project, result)


def test_crash_caused_by_two_polluters_together(project):
    project.write(
        "test_a.py",
        """
        seen = set()
        def test_victim():
            if len(seen) == 2:
                os._exit(1)
        def test_one(): seen.add(1)
        def test_between(): pass
        def test_two(): seen.add(2)
        """,
    )
    result = project.run_hunt("--runs=0")
    assert "fails after test_a.py::test_two and test_a.py::test_one" in result.output
    assert_commands_fail(project, result)


def test_cached_value_is_named(project):
    project.write(
        "test_a.py",
        """
        @functools.cache
        def mode(): return os.getenv("APP_MODE")
        def test_victim(): assert mode() is None
        def test_polluter(monkeypatch):
            monkeypatch.setenv("APP_MODE", "1")
            mode()
        """,
    )
    assert "left its value of APP_MODE in test_a.mode" in project.run_hunt("--runs=0").output


@pytest.mark.parametrize("size", [1, 2, 7, 20])
def test_bisection_finds_every_single_cause_and_every_pair(size):
    steps = list(range(size))
    for first in steps:
        assert bisect_single_cause(steps, lambda some, first=first: first in some) == [first]
        for second in steps[first:]:
            needed = {first, second}
            assert bisect_multiple_causes(steps, needed.issubset) == sorted(needed)


def test_the_leak_of_a_fixture_that_is_still_set_up_is_named(project):
    project.write(
        "test_it.py",
        """
        @pytest.fixture(scope="session")
        def higher_scoped():
            os.environ["APP_A"] = "1"  # sets
        def test_victim(): assert "APP_A" not in os.environ
        def test_user(higher_scoped): pass
        """,
    )
    result = project.run_hunt("--runs=0")
    assert result.status == 1 and "VICTIM test_it.py::test_victim" in result.output, result
    assert f"APP_A: set at {project.find_marked_line('test_it.py', 'sets')}" in result.output
