import sys

import pytest

from tests.cli.project import CALLER, CHDIR, CONFTEST_DEFAULT, GUARD, HELPER, LEAK, SKIPPED_RESTORE


@pytest.mark.parametrize("jobs", [1, 2])
def test_flake8_output_matches_the_command(project, jobs):
    project.configure(
        'extend-exclude = ["old"]\nallow = ["TZ"]\nper-file-ignores = {"test_lax.py" = ["ENV"]}'
    )
    files = {
        "test_a.py": SKIPPED_RESTORE.replace("\n", "\r\n").encode("utf-8-sig"),
        "test_b.py": CHDIR,
        "test_c.py": CALLER,
        "support.py": HELPER,
        "test_column.py": LEAK.replace("    os.", '    x = "\u00e9\U0001f600"; os.'),
        "test_escape.py": LEAK.replace("API_KEY", "A\\x1b\\n"),
        "test_undecodable.py": LEAK.encode() + b"# \xe9\n",
        "test_allowed.py": LEAK.replace("API_KEY", "TZ"),
        "test_noqa.py": LEAK.replace('"test-key"', '"1"  # noqa: ENV101'),
        "test_lax.py": LEAK,
        "old/test_a.py": LEAK,
        "guarded/conftest.py": GUARD,
        "guarded/test_a.py": LEAK,
        "unused.py": LEAK,
    }
    for name, source in files.items():
        project.write(f"tests/{name}", source)
    result = project.spawn(
        sys.executable, "-m", "flake8", "--select=ENV", f"--jobs={jobs}", "tests"
    )
    assert (result.out, result.err) == (project.run().out, "")
    assert len(result.codes) == 6


def test_a_second_run_uses_the_cache_until_a_dependency_changes(project):
    project.write("tests/test_a.py")
    project.write("tests/test_b.py", CHDIR)
    command = [sys.executable, "-Ximporttime", "-m", "flake8", "--select=ENV", "tests"]
    first = project.spawn(*command, "--jobs=2")
    assert first.codes == ["ENV101", "ENV102"]
    assert list(project.root.glob(".envlint_cache/*.json"))
    # Of two workers that exit together, one may overwrite the other. This run completes the cache.
    assert project.spawn(*command, "--jobs=1").out == first.out
    cached = project.spawn(*command, "--jobs=1")
    assert cached.out == first.out and " libcst" not in cached.err
    project.write("conftest.py", GUARD)
    assert project.run_flake8("--select=ENV", "--jobs=1", "tests").codes == ["ENV102"]


def test_stdin(project):
    project.write("guarded/conftest.py", GUARD)
    named = project.run_flake8("--stdin-display-name=tests/test_a.py", "-", stdin=LEAK)
    assert named.out == project.run("--stdin-filename=tests/test_a.py", stdin=LEAK).out != ""
    assert project.run_flake8("--stdin-display-name=guarded/test_a.py", "-", stdin=LEAK).out == ""
    assert project.run_flake8("-", stdin=LEAK).locations == ["stdin:5 ENV101"]


@pytest.mark.parametrize(
    ("table", "option", "codes"),
    [
        ("", "--select=ENV", []),
        ("", "--ignore=E501", []),
        ("", "--extend-select=ENV3", []),
        ("", "--extend-select=ENV302", ["ENV302"]),
        ("", "--select=ENV302", ["ENV302"]),
        ('extend-select = ["ENV302"]', "--jobs=1", ["ENV302"]),
        ('extend-select = ["ENV302"]', "--extend-ignore=ENV302", []),
    ],
)
def test_env302_only_when_named_in_full(project, table, option, codes):
    project.configure(table)
    project.write("conftest.py", CONFTEST_DEFAULT)
    assert project.run_flake8(option).codes == codes


def test_disable_noqa(project):
    project.write("test_a.py", "# flake8: noqa\n" + LEAK.replace('"test-key"', '"1"  # NOQA'))
    assert project.run_flake8("--disable-noqa").codes == ["ENV101"]


def test_baseline_setting_applies(project):
    project.configure('baseline = "known.json"')
    project.write("test_a.py")
    project.run("--update-baseline")
    project.write("test_b.py")
    assert project.run_flake8().files == ["test_b.py"]


@pytest.mark.parametrize(
    ("table", "cause"),
    [("selct = []", "did you mean 'select'"), ('baseline = "no.json"', "does not exist")],
)
def test_invalid_settings_are_reported_and_flake8_continues(project, table, cause):
    project.configure(table)
    project.write("test_a.py")
    project.write("app.py", "import os\n")
    result = project.run_flake8()
    assert (result.locations, result.err) == (["test_a.py:1 ENV901"], "")
    assert cause in result.out
    assert "F401" in result.out
