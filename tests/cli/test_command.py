import re
import sys

import pytest

from envlint import __version__
from tests.cli.project import CHDIR, CLEAN, CONFTEST_DEFAULT, ENVLINT, LEAK, REPOSITORY
from tests.entry_points import build_command

SUBPROCESS_AUDIT_SCRIPT = """
import runpy, sys

def report_spawn(event, _):
    if event in ("subprocess.Popen", "os.posix_spawn", "os.exec", "os.system"):
        print("started a program", file=sys.stderr)

sys.addaudithook(report_spawn)
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


def test_reports_a_leak_in_flake8s_format(project):
    project.write("tests/test_api.py")
    result = project.spawn(*ENVLINT)
    assert result.status == 1
    assert result.out == (
        "tests/test_api.py:5:5: ENV101 API_KEY is set and never restored; use monkeypatch.setenv\n"
    )
    assert (
        result.err
        == "Found 1 finding.\nRun with --diff to see the fixes, or --fix to apply them.\n"
    )


def test_a_clean_project_exits_0(project):
    assert project.run() == (0, b"", "Found 0 findings: there is no test code to check.\n")
    project.write("test_a.py", CLEAN)
    assert project.run() == (0, b"", "Found 0 findings in 1 file.\n")
    assert project.run("--quiet") == (0, b"", "")


def test_exit_zero(project):
    project.write("test_a.py")
    result = project.run("--exit-zero")
    assert (result.status, result.codes) == (0, ["ENV101"])
    assert project.run("--exit-zero", "absent").status == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.py"], "absent.py: No such file"),
        (["check", "."], "no subcommands"),
        (["--fixx"], "--fixx"),
        (["--select", "ENV111"], "--select: unknown code 'ENV111'; did you mean"),
        (["--ignore", "cwd-not-restored"], "did you mean 'ENV102'"),
        (["--extend-select", "E"], "unknown code 'E'"),
        (["--select", ""], "--select: expected codes"),
        (["--select=,"], "--select: expected codes"),
        (["--extend-exclude", "{a"], "cannot use the pattern"),
        (["--jobs", "0"], "above 0"),
        (["--config", "absent.toml"], "absent.toml: cannot be read"),
        (["--config", "selct = []"], "did you mean 'select'"),
        (["--config", "pyproject.toml", "--isolated"], "--isolated cannot be used"),
        (["--explain", "ENV000"], "unknown code 'ENV000'"),
        (["-", "pyproject.toml"], "standard input"),
        (["--update-baseline", "--baseline=b.json", "--fix"], "cannot be used with --fix"),
        (["--statistics", "--output-format=sarif"], "cannot be used with --output-format"),
    ],
)
def test_usage_error_exits_2_and_names_the_cause(project, arguments, cause):
    result = project.run(*arguments)
    assert (result.status, result.out) == (2, "")
    assert cause in result.err


def test_bad_settings_stop_the_run_before_any_fix(project):
    project.write("test_a.py")
    project.configure("extend_select = []")
    result = project.run("--fix")
    assert result.status == 2
    assert "pyproject.toml: unknown setting 'extend_select'" in result.err
    assert project.read("test_a.py") == LEAK


@pytest.mark.parametrize(
    ("table", "arguments", "codes"),
    [
        ("", [], ["ENV101", "ENV102"]),
        ("", ["--select", "ENV102"], ["ENV102"]),
        ("", ["--select", "ENV101", "--select", "ENV102,ENV302"], ["ENV302", "ENV101", "ENV102"]),
        ("", ["--select", "ENV"], ["ENV101", "ENV102"]),
        ("", ["--ignore", "ENV101"], ["ENV102"]),
        ('ignore = ["ENV101"]', ["--select", "ENV101"], ["ENV101"]),
        ('ignore = ["ENV101"]', ["--extend-select", "ENV302"], ["ENV302", "ENV102"]),
        ('ignore = ["ENV101"]', ["--isolated"], ["ENV101", "ENV102"]),
        ("not toml", ["--isolated"], ["ENV101", "ENV102"]),
        ("", ["--config", 'allow = ["API_*"]'], ["ENV102"]),
        ('per-file-ignores = {"test_b.py" = ["ENV1"]}', [], ["ENV101"]),
    ],
)
def test_choosing_rules(project, table, arguments, codes):
    project.configure(table)
    project.write("tests/conftest.py", CONFTEST_DEFAULT)
    project.write("tests/test_a.py", LEAK)
    project.write("tests/test_b.py", CHDIR)
    assert project.run(*arguments).codes == codes


@pytest.mark.parametrize("text", ['ignore = ["ENV102"]', '[tool.envlint]\nignore = ["ENV102"]'])
def test_a_named_settings_file_replaces_the_projects(project, text):
    project.configure('ignore = ["ENV101"]')
    project.write("other.toml", text)
    project.write("test_a.py", LEAK)
    project.write("test_b.py", CHDIR)
    assert project.run("--config", "other.toml").codes == ["ENV101"]


def test_options_and_paths_mix(project):
    project.write("test_a.py")
    project.write("-b_test.py")
    result = project.run("test_a.py", "--color", "never", "--", "-b_test.py")
    assert result.files == ["-b_test.py", "test_a.py"]


@pytest.mark.parametrize(
    ("command", "plans_fixes"),
    [
        (["envlint"], False),
        (["envlint", "--output-format=github"], False),
        (["envlint", "--baseline=known.json", "--update-baseline"], False),
        (["flake8", "--jobs=1"], False),
        (["envlint", "--diff"], True),
    ],
)
def test_output_without_edits_plans_no_fix_and_starts_no_program(project, command, plans_fixes):
    project.write("test_a.py", LEAK.replace("test-key", "long" * 20))
    result = project.spawn(sys.executable, "-Ximporttime", "-c", SUBPROCESS_AUDIT_SCRIPT, *command)
    assert "envlint._analysis" in result.err
    assert ("envlint._fixes" in result.err) == plans_fixes
    assert plans_fixes or "started a program" not in result.err


def test_version(project):
    assert project.run("--version") == (0, f"envlint {__version__}\n".encode(), "")


@pytest.mark.parametrize("argument", ["ENV201", "env201", "restore-skipped"])
def test_explain(project, argument):
    explanation = project.list_rules()["ENV201"]["help"]["text"]
    assert explanation.startswith("# restore-skipped (ENV201)")
    assert project.run("--explain", argument) == (0, explanation.encode(), "")


def test_the_manual_lists_every_option(project):
    manual = (REPOSITORY / "docs/command.md").read_text(encoding="utf-8")
    options = set(re.findall(r"--[a-z][a-z-]+", project.run("--help").out)) - {"--help"}
    assert options - set(re.findall(r"--[a-z][a-z-]+", manual)) == set()


def test_checking_clean_files_imports_no_heavy_module(project):
    names = [str(project.write(f"tests/test_{n}.py", CLEAN)) for n in range(10)]
    project.write(".gitignore", "__pycache__/\n*.py[cod]\n*.egg-info/\n/build\n")
    project.write("build/a.py", "")
    project.write("app.egg-info/a.py", "")
    prelude = (
        "import atexit, sys; preloaded = set(sys.modules);"
        "atexit.register(lambda: print(*set(sys.modules) - preloaded))"
    )
    result = project.spawn(*build_command("envlint", prelude), "--force-exclude", ".", *names)
    imported = result.out.split()
    heavy = {"libcst", "pathspec", "json", "hashlib", "multiprocessing", "dataclasses"}
    heavy |= {"pathlib", "subprocess", "tokenize"}
    assert (result.err, "envlint" in imported) == ("Found 0 findings in 10 files.\n", True)
    assert heavy.intersection(imported) == set()
