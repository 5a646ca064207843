import json
import shutil
from pathlib import Path

import pytest

from tests.run_reports.helpers import APP, LOG_IN, generate_report

FROM = "--from=leaks.json"
READER = "\n\ndef test_greeting():\n    assert app.greeting().startswith('hello')\n"


@pytest.fixture
def leaky_project(project):
    project.write("app.py", APP)
    project.write("test_app.py", LOG_IN)
    generate_report(project.root)
    return project


def list_no_fix_reasons(project, *arguments):
    findings = json.loads(project.run(*arguments, "--output-format=json").out)
    return [finding["no_fix"] for finding in findings]


def test_the_message_names_the_writer(leaky_project):
    assert leaky_project.run().status == 0
    assert leaky_project.run(FROM).out.startswith(
        "test_app.py:5:5: ENV401 APP_USER is set by app.log_in at app.py:5, and never restored"
    )


@pytest.mark.parametrize("output_format", ["full", "json", "github", "sarif"])
def test_every_format_shows_the_runtime_finding(leaky_project, output_format):
    result = leaky_project.run(FROM, f"--output-format={output_format}")
    assert result.status == 1 and "ENV401" in result.out
    assert ("monkeypatch.delenv" in result.out) == (output_format != "github")


def test_diff_writes_nothing(leaky_project):
    assert '+    monkeypatch.delenv("APP_USER")' in leaky_project.run(FROM, "--diff").out
    assert leaky_project.read("test_app.py") == LOG_IN


def test_parameters_workers_and_reports_are_merged(project):
    project.write("app.py", APP)
    marked = (
        '@pytest.mark.parametrize("user", "abc")\ndef test_log_in(user):\n    app.log_in(user)\n'
    )
    project.write("test_app.py", f"import pytest\n\nimport app\n\n\n{marked}")
    generate_report(project.root, "-pxdist.plugin", "-n2")
    generate_report(project.root, name="plain.json", mode="--envlint")
    assert project.run(FROM, "--from=plain.json").locations == ["test_app.py:8 ENV401"]


def test_a_noqa_that_is_added_after_the_run_counts(leaky_project):
    leaky_project.write("test_app.py", LOG_IN.replace("log_in()\n", "log_in()  # noqa: ENV401\n"))
    assert leaky_project.run(FROM, "--fix").status == 0
    assert "patch" not in leaky_project.read("test_app.py")


def test_statically_detected_leak_is_not_reported_twice(project):
    project.write("test_a.py")
    generate_report(project.root)
    assert project.run(FROM).codes == ["ENV101"]
    assert project.run(FROM, "--ignore=ENV101").codes == []


@pytest.mark.parametrize("setting", ['allow = ["APP_*"]', 'ignore = ["ENV401"]'])
def test_settings_hide_the_runtime_finding(leaky_project, setting):
    leaky_project.configure(setting)
    assert leaky_project.run(FROM).status == 0


def test_baselined_runtime_finding_applies_to_the_command_and_the_plugin(leaky_project):
    assert generate_report(leaky_project.root, mode="--envlint-fail") == 1
    assert leaky_project.run(FROM, "--update-baseline").status == 0
    assert (
        leaky_project.run(FROM, "--fix").status == 0 and leaky_project.read("test_app.py") == LOG_IN
    )
    assert generate_report(leaky_project.root, mode="--envlint-fail") == 0
    assert leaky_project.run("--prune-baseline").status == 0

    leaky_project.write(
        "test_app.py", "def test_log_in():\n    pass\n\n\ndef test_other():\n    pass\n"
    )
    generate_report(leaky_project.root, "-k", "other")
    assert leaky_project.run(FROM, "--prune-baseline").status == 0
    generate_report(leaky_project.root)
    assert leaky_project.run(FROM, "--prune-baseline").status == 1


def test_a_plain_run_clears_no_reader_and_says_what_to_do(project):
    project.write("app.py", APP)
    project.write("test_app.py", LOG_IN + READER)
    generate_report(project.root, mode="--envlint")
    assert "--envlint-restore" in project.run(FROM).err
    [reason] = list_no_fix_reasons(project, FROM)
    assert "test_app.py::test_greeting may depend on the leaked APP_USER" in reason
    generate_report(project.root, name="restored.json")
    assert list_no_fix_reasons(project, FROM, "--from=restored.json") == [None]


def test_a_test_that_fails_in_both_runs_is_no_dependent(project):
    project.write("app.py", APP)
    project.write("test_app.py", LOG_IN + READER.replace("hello", "bye"))
    generate_report(project.root)
    assert "fails without the leak" in list_no_fix_reasons(project, FROM)[0]
    generate_report(project.root, name="plain.json", mode="--envlint")
    assert list_no_fix_reasons(project, FROM, "--from=plain.json") == [None]


def test_a_dependent_that_did_not_run_counts(project):
    project.write("app.py", APP)
    project.write("test_app.py", LOG_IN)
    project.write(
        "test_b.py", "import os\n\n\ndef test_user():\n    assert os.environ['APP_USER']\n"
    )
    generate_report(project.root, "test_app.py")
    assert "test_user" in list_no_fix_reasons(project, FROM)[0]
    assert project.run(FROM, "--fix", "--unsafe-fixes").status == 0


def test_a_run_that_stopped_early_proves_nothing(project):
    project.write("app.py", APP)
    project.write("test_app.py", LOG_IN + "\n\ndef test_b():\n    assert 0\n" + READER)
    generate_report(project.root, "-x")
    assert "did not finish" in list_no_fix_reasons(project, FROM)[0]


def test_remaining_finding_is_shown_at_its_new_line(project):
    project.write("app.py", APP + "\n\ndef start():\n    os.environ['APP_ON'] = '1'\n")
    dependent = READER.replace("hello", "hello ada")
    fixable = "def test_start():\n    app.start()\n\n\n"
    project.write("test_app.py", LOG_IN.replace("def ", fixable + "def ") + dependent)
    generate_report(project.root)
    [location] = project.run(FROM, "--fix").locations
    number = int(location.split(":")[1].split()[0])
    assert number > 9 and project.read("test_app.py").splitlines()[number - 1].endswith("log_in()")


def test_only_the_named_files_are_edited(project):
    project.write("app.py", APP)
    conftest = project.write("conftest.py", "collect_ignore = []\n")
    names = [project.write(f"test_{letter}.py", LOG_IN).name for letter in "abcd"]
    generate_report(project.root)
    assert project.run(FROM, "--fix", *names[:3]).status == 0
    assert conftest.read_text() == "collect_ignore = []\n" and project.read("test_d.py") == LOG_IN


def test_a_report_works_in_a_clone_with_other_line_ends(leaky_project, tmp_path, monkeypatch):
    clone = shutil.copytree(leaky_project.root, tmp_path.resolve() / "elsewhere")
    (clone / "test_app.py").write_bytes(LOG_IN.replace("\n", "\r\n").encode())
    (clone / "leaks.json").write_text(leaky_project.read("leaks.json"), encoding="utf-16")
    monkeypatch.chdir(clone)
    assert leaky_project.run(FROM, "--fix").status == 0
    fixed = (clone / "test_app.py").read_bytes()
    assert b"patch" in fixed and fixed.count(b"\n") == fixed.count(b"\r\n")
    assert leaky_project.read("test_app.py") == LOG_IN


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("test_app.py", "import app\n", "import app\n\n", "test_app.py has changed"),
        ("leaks.json", '"app.py', '"other.py', "another checkout"),
        ("leaks.json", '"app.py:5"', '"../app.py:5"', "outside the project"),
        ("leaks.json", '"app.py:5"', '"/app.py:5"', "outside the project"),
        ("leaks.json", '"app.py:5"', '"app.py"', "damaged"),
        ("leaks.json", '"function": "test_log_in"', '"function": "test_gone"', "damaged"),
        ("leaks.json", '"leaks"', '"leaks', "damaged"),
    ],
)
def test_mismatched_report_is_rejected(leaky_project, name, old, new, cause):
    assert old in leaky_project.read(name)
    leaky_project.write(name, leaky_project.read(name).replace(old, new))
    before = leaky_project.read("test_app.py")
    result = leaky_project.run(FROM, "--fix")
    assert result.status == 2 and cause in result.err
    assert leaky_project.read("test_app.py") == before


def test_version_1_report_is_located_by_function_name(project):
    """The report is as release 39cf73c wrote it for these files, before a line was added."""
    shutil.copy(Path(__file__).with_name("restored_version_1.json"), project.root / "leaks.json")
    project.write("app.py", APP)
    project.write("test_app.py", "# Added since.\n" + LOG_IN)
    assert project.run(FROM).codes == ["ENV401"]
    assert project.run(FROM, "--fix").status == 0
    assert "patch.dict(os.environ)\ndef test_log_in" in project.read("test_app.py")


def test_error_while_applying_a_fix_is_the_reason(leaky_project, monkeypatch):
    monkeypatch.delenv("ENVLINT_DEBUG")
    monkeypatch.setattr("envlint._fixes.fixer.Fixer.apply_next_batch", None)
    assert "internal error (TypeError)" in leaky_project.run(FROM, "--fix").out
    assert leaky_project.read("test_app.py") == LOG_IN
