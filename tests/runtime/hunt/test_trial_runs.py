"""What `envlint-hunt --fix` counts as a passing trial of an edit."""

import pytest

LEAKS = "def test_leaks():\n    os.environ['APP_A'] = '1'\n"
IS_SET = "os.getenv('app_a'.upper())"
# Each project has `LEAKS` in test_a.py, and passes. The last item is why the fix is reverted.
DEPENDENT_PROJECTS = {
    "coverage": (
        "-p pytest_cov --cov=app --cov-fail-under=100",
        {
            "app.py": f"def run():\n    if {IS_SET}:\n        print()\n",
            "test_b.py": "import app\ndef test_b(): app.run()\n",
        },
        "pytest exits with status 1 instead of 0",
    ),
    "unconfigure": (
        "",
        {"conftest.py": f"def pytest_unconfigure(): assert {IS_SET}\n"},
        "pytest raises an exception while it shuts down",
    ),
    "random_id": (
        "",
        {
            "test_b.py": "import uuid\n@pytest.mark.parametrize('n', [str(uuid.uuid4())])\n"
            f"def test_b(n): assert {IS_SET}\n"
        },
        "] fails",
    ),
    "exit": (
        "",
        {"test_b.py": f"def test_b(): {IS_SET} or os._exit(0)\n"},
        "test_b.py::test_b ends the pytest process",
    ),
}


@pytest.mark.parametrize("name", DEPENDENT_PROJECTS)
def test_edit_that_fails_the_run_is_reverted(project, name):
    addopts, files, reason = DEPENDENT_PROJECTS[name]
    project.configure(addopts)
    for file, text in {"test_a.py": LEAKS, **files}.items():
        project.write(file, text)
    result = project.run_hunt("--fix")
    assert result.status == 1 and reason in result.output.partition("REMAINING")[2], result
    assert (project.root / "test_a.py").read_text().endswith(LEAKS)


def test_rerun_does_not_stop_the_fix(project):
    project.configure("-p rerunfailures")
    project.write("app.py", "def log_in(): os.environ['APP_A'] = '1'\n")
    project.write("test_a.py", "import app\ndef test_leaks():\n    app.log_in()\n")
    project.write(
        "test_b.py",
        """
        @pytest.mark.flaky(reruns=2)
        def test_retried(request): assert request.node.execution_count > 1
        """,
    )
    result = project.run_hunt("--fix")
    assert result.status == 0 and "plain run: 2 passed, 1 rerun\n" in result.output, result
    assert "FIXED APP_A" in result.output
