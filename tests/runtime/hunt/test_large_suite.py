"""Injected order dependencies in a suite of 100 tests, with xdist and shuffling in `addopts`."""

import re

import pytest

FILLER = "".join(f"def test_{n}(): pass\n" for n in range(10))


@pytest.fixture
def suite(project):
    project.configure("-p xdist -p randomly -n2")
    project.write("app.py", "registry = []\ndef login(): os.environ['APP_KEY'] = 'hunter2'\n")
    project.log_runs()
    for number in range(10):
        project.write(f"tests/test_{number}.py", FILLER)
    return project


def insert_tests(suite, number, text):
    suite.write(f"tests/test_{number}.py", f"import app\n{text}\n{FILLER}")


def assert_commands_fail(suite, result, count):
    assert len(result.replay_commands) == count, result
    for command in result.replay_commands:
        replay_result = suite.run_shell_command(command)
        assert replay_result.status == 1 and " 1 failed, 1 passed" in replay_result.output, (
            replay_result
        )


def test_a_hidden_environment_leak_takes_five_runs(suite):
    insert_tests(suite, 2, "def test_victim(): assert 'APP_KEY' not in os.environ")
    insert_tests(suite, 7, "def test_polluter(): app.login()")
    result = suite.run_hunt("--runs=1", "--seed=3")
    assert result.status == 1
    assert "usual order: 102 passed" in result.output
    assert (
        "VICTIM tests/test_2.py::test_victim\n"
        "  passes alone, fails after tests/test_7.py::test_polluter"
    ) in result.output
    assert "read APP_KEY" in result.output and "set at app.py:3" in result.output
    assert "hunter2" not in result.output
    suite_run_count = 4
    assert suite.count_runs() == suite_run_count + 5
    assert_commands_fail(suite, result, 1)


def test_a_module_global_and_a_test_that_pollutes_itself(suite):
    insert_tests(suite, 1, "def test_victim(): assert 'x' not in app.registry")
    insert_tests(suite, 6, "def test_polluter(): app.registry.append('x')")
    insert_tests(
        suite,
        4,
        "class Case(unittest.TestCase):\n    def test_once(self):\n"
        "        assert 'y' not in app.registry\n        app.registry.append('y')",
    )
    result = suite.run_hunt("--runs=0")
    assert re.findall(r"^([A-Z][A-Z ]+) (\S+)$", result.output, re.M) == [
        ("VICTIM", "tests/test_1.py::test_victim"),
        ("POLLUTES ITSELF", "tests/test_4.py::Case::test_once"),
    ]
    assert "fails after tests/test_6.py::test_polluter" in result.output
    assert result.status == 1
    assert_commands_fail(suite, result, 2)


def test_a_failure_recorded_under_xdist_is_replayed_and_its_fix_proved(suite):
    polluter = "def test_polluter(): app.login()\n"
    victim = "def test_victim(): assert 'APP_KEY' not in os.environ"
    insert_tests(suite, 5, polluter + victim)
    recorded = suite.run_with_report("--dist=loadfile", "--randomly-dont-reorganize")
    [worker] = [victim["worker"] for victim in recorded.report["victims"]]
    tests = len(recorded.report["workers"][worker])
    assert tests < 102

    result = suite.run_hunt("--from", "report.json")
    assert result.status == 1
    assert f"the order of {worker}: 1 failed, {tests - 1} passed" in result.output
    assert_commands_fail(suite, result, 1)

    insert_tests(suite, 5, "@mock.patch.dict(os.environ)\n" + polluter + victim)
    fixed_result = suite.run_hunt("--from", "report.json")
    assert fixed_result.status == 0
    assert f"test_victim failed on {worker}; here it passed in that order" in fixed_result.output

    insert_tests(suite, 5, polluter)
    assert suite.run_hunt("--from", "report.json").status == 2
