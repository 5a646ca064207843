"""The summary of a suite with many leaks."""

import pytest


def extract_summary_lines(result):
    return result.output.partition("= envlint: ")[2].partition("\n=")[0].splitlines()


def test_victims_come_first_then_one_entry_for_each_writing_line(project):
    project.write("app.py", "def put(name): os.environ[name] = '1'\n")
    polluters = "".join(f"def test_{n}(): app.put('APP_{n % 20}')\n" for n in range(169))
    project.write(
        "test_a.py",
        f"import app\ndef test_direct(): os.environ['APP_A'] = '1'\n{polluters}"
        "@pytest.mark.parametrize('n', range(12))\n"
        "def test_victim(n): assert 'APP_A' not in os.environ\n",
    )
    lines = extract_summary_lines(project.run_pytest("--envlint", "--tb=no"))
    assert lines[0].startswith("170 leaks") and len(lines) < 24
    assert lines[1] == "FAILED test_a.py::test_victim[0]" and lines[5].endswith(" and 9 more")
    assert lines[6].endswith(" and 12 more: set at app.py:2 [169 leaks]")
    assert lines[9] == "  by test_a.py::test_2, called from test_a.py:6, and 166 more"
    assert lines[-1] == "  envlint-hunt --fix -- --tb=no"

    lines = extract_summary_lines(project.run_pytest("--envlint", "--tb=no", "-v"))
    assert sum(line.startswith("  by test_a.py::") for line in lines) == 170
    assert sum(line.startswith("FAILED") for line in lines) == 12


def test_as_many_writing_lines_still_fit_on_a_screen(project):
    tests = "".join(f"def test_{n}(): os.environ['APP_{n}'] = '1'\n" for n in range(170))
    project.write("test_a.py", tests)
    lines = extract_summary_lines(project.run_pytest("--envlint"))
    assert len(lines) < 30 and "... and 158 more write sites; -v lists all" in lines


@pytest.mark.parametrize("clears", [False, True])
def test_cached_values_are_merged_and_shown_only_if_a_test_could_read_them(project, clears):
    project.write(
        "test_a.py",
        f"""
        @functools.cache
        def setting(name): return os.getenv(name)
        @pytest.fixture(autouse={clears})
        def fresh(): setting.cache_clear()
        @pytest.mark.parametrize("name", ["APP_A", "APP_B", "APP_C"])
        def test_it(name, monkeypatch):
            monkeypatch.setenv(name, "1")
            setting(name)
        """,
    )
    warning = [
        "WARNING test_a.py::test_it[APP_A] and 2 more",
        "  its value of APP_A, APP_B, APP_C is still in the functools cache of test_a.setting",
        "  read at test_a.py:3",
    ]
    assert extract_summary_lines(project.run_pytest("--envlint"))[1:] == ([] if clears else warning)
