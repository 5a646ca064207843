"""`envlint-hunt` reports only causes that it verified, and needs few runs."""

import pytest

STATE_SEARCH_RUN_COUNT = 5
"""Nothing restored, one change restored, both once more, and the fixture."""


def test_unrelated_leak_is_not_reported_as_the_cause(project):
    project.write(
        "test_a.py",
        """
        seen = []
        def test_polluter(): seen.append(1); os.environ["APP_HARMLESS"] = "1"
        def test_victim(): os.getenv("APP_HARMLESS"); assert not seen
        """,
    )
    result = project.run_hunt("--failing-test=test_a.py::test_victim")
    assert result.status == 1 and "fails after test_a.py::test_polluter" in result.output
    assert "with test_a.seen restored, it passes" in result.output
    assert "APP_HARMLESS" not in result.output


def test_of_several_leaks_only_the_needed_one_is_named(project):
    project.write("lazy.py", "os.environ['APP_ON_IMPORT'] = '1'\n")
    project.write(
        "test_a.py",
        """
        import ctypes
        def test_state_setter():
            import lazy
            os.environ.update(APP_HARMLESS="1", APP_NEEDED="1")
        def test_brittle():
            import lazy
            os.getenv("APP_HARMLESS"), os.environ["APP_ON_IMPORT"]
            assert ctypes.CDLL(None).getenv(b"APP_NEEDED")
        """,
    )
    result = project.run_hunt("--failing-test=test_a.py::test_brittle")
    assert "BRITTLE" in result.output
    assert 'with os.environ["APP_NEEDED"] restored, it fails' in result.output
    assert "APP_HARMLESS" not in result.output and "APP_ON_IMPORT" not in result.output


def test_bisection_takes_at_most_twice_log_n_runs(project):
    project.log_runs()
    tests = [f"def test_{number}(): pass\n" for number in range(128)]
    tests[3] = "def test_broken(): assert False\n"
    tests[40] = "def test_victim(): assert not seen\n"
    tests[90] = "def test_polluter(): seen.append(1)\n"
    project.write("test_a.py", "seen = []\n" + "".join(tests))
    result = project.run_hunt("--failing-test", "./test_a.py::test_victim")
    assert "fails after test_a.py::test_polluter" in result.output
    assert (
        "test_broken" not in result.output
        and project.count_runs() <= 2 * 7 + STATE_SEARCH_RUN_COUNT
    )


def test_a_test_that_never_fails_is_said_to_pass(project):
    project.write("test_a.py", "def test_a(): pass\n")
    result = project.run_hunt("--runs=0", "--failing-test=test_a.py::test_a")
    assert result.status == 0 and "passed alone and in each of these orders" in result.output


@pytest.mark.parametrize("state", ["os.environ", "registry"])
def test_the_victims_of_one_polluter_share_its_search(project, state):
    project.log_runs()
    project.write(
        "test_a.py",
        f"""
        registry = {{}}
        def test_polluter(): {state}["APP_A"] = "1"
        @pytest.mark.parametrize("n", range(12))
        def test_victim(n): assert "APP_A" not in {state}
        def test_broken(): assert False
        """,
    )
    result = project.run_hunt("--runs=0")
    assert result.output.count("VICTIM test_a.py::test_victim") == 12
    assert "FAILS ALONE test_a.py::test_broken" in result.output
    assert "12 tests depend on the order" in result.output
    assert (
        project.count_runs() <= 15 + STATE_SEARCH_RUN_COUNT + 2
    )  # the shared proof, the shell's variables
    assert " 11 failed, 1 passed" in project.run_shell_command(result.replay_commands[1]).output
