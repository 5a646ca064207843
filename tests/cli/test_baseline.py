import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.cli.project import CHDIR, CLEAN, FIXED, LEAK, NEW_TEST
from tests.fork_server import run_pytest

VERSION_1 = Path(__file__).with_name("baseline-v1.json").read_text()
"""Never change this file: every later release must open it."""
VERSION_2 = Path(__file__).with_name("baseline-v2.json").read_text()
"""Never change this file either."""


@pytest.fixture
def baselined_project(project):
    project.configure('baseline = "known.json"')
    project.write("tests/test_a.py", LEAK)
    project.write("tests/test_b.py", CHDIR)
    project.write("known.json", VERSION_1)
    return project


def list_baseline_files(project):
    return list(json.loads(project.read("known.json"))["files"])


@pytest.mark.parametrize("content", [VERSION_1, VERSION_2], ids=["1", "2"])
def test_each_version_opens(baselined_project, content):
    baselined_project.write("known.json", content)
    result = baselined_project.run()
    assert (result.status, result.out) == (0, "")
    assert "The baseline hides 2 findings." in result.err
    assert baselined_project.run("--no-baseline").codes == ["ENV101", "ENV102"]


def test_update_writes_one_entry_a_line_and_exits_0(baselined_project):
    result = baselined_project.run("--baseline", "new.json", "--update-baseline")
    assert result[:2] == (0, b"")
    assert result.err.splitlines() == [
        "Added tests/test_a.py::test_key ENV101 API_KEY",
        "Added tests/test_b.py::test_cwd ENV102",
        "The baseline new.json now holds 2 findings.",
    ]
    assert baselined_project.read("new.json") == VERSION_2


def test_a_clean_project_gets_an_empty_baseline(project):
    assert project.run("--baseline=known.json", "--update-baseline").status == 0
    assert json.loads(project.read("known.json")) == {"version": 2, "files": {}}
    project.write("test_a.py")
    assert project.run("--baseline=known.json").codes == ["ENV101"]


def test_entries_survive_moving_and_reformatting(baselined_project):
    unformatted = "\n\n# moved\n" + LEAK.replace('"API_KEY"] = ', "\n  'API_KEY'\n]=")
    baselined_project.write("tests/test_a.py", unformatted)
    assert baselined_project.run().status == 0
    assert baselined_project.spawn(sys.executable, "-m", "ruff", "format", "--no-cache").status == 0
    assert baselined_project.read("tests/test_a.py") != unformatted
    assert baselined_project.run().status == 0


def test_baseline_applies_in_a_copy_and_from_any_directory(baselined_project, monkeypatch):
    copy = shutil.copytree(
        baselined_project.root, baselined_project.root.with_name("copy"), copy_function=shutil.copy
    )
    monkeypatch.chdir(copy / "tests")
    assert (
        baselined_project.run().status
        == baselined_project.run("--baseline=../known.json").status
        == 0
    )


def test_the_same_write_in_a_new_test_is_new_and_only_it_is_fixed(baselined_project):
    baselined_project.write("tests/test_a.py", LEAK + NEW_TEST)
    assert baselined_project.run().locations == ["tests/test_a.py:10 ENV101"]
    assert baselined_project.run("--fix").status == 0
    fixed_test = FIXED.removeprefix("import os\n").replace("test_key", "test_new")
    assert baselined_project.read("tests/test_a.py") == LEAK + fixed_test
    assert baselined_project.read("tests/test_b.py") == CHDIR
    assert baselined_project.run("--fix", "--no-baseline").status == 0
    assert baselined_project.read("tests/test_a.py") == FIXED + fixed_test


def test_finding_beyond_the_baselined_count_is_reported(baselined_project):
    source = LEAK + '    os.environ["API_KEY"] = "2"\n    assert os.environ["API_KEY"]\n'
    baselined_project.write("tests/test_a.py", source)
    assert baselined_project.run().locations == ["tests/test_a.py:7 ENV101"]
    result = baselined_project.run("--fix")
    assert baselined_project.read("tests/test_a.py") == source
    assert "(not fixed: the fix would rewrite a change that the baseline hides" in result.out


@pytest.mark.parametrize(("variable", "fixes"), [("API_KEY", 0), ("OTHER", 1)])
def test_fixable_count_excludes_fixes_of_baselined_lines(baselined_project, variable, fixes):
    baselined_project.write(
        "tests/test_a.py",
        LEAK.replace("    assert", f'    os.environ["{variable}"] = "2"\n    assert'),
    )
    assert f"Found 1 finding ({fixes} fixable" in baselined_project.run("--output-format=json").err
    assert f"Found 1 finding ({fixes} fixed" in baselined_project.run("--fix").err
    assert 'os.environ["API_KEY"] = "test-key"' in baselined_project.read("tests/test_a.py")


def test_json_fix_skips_a_baselined_line_regardless_of_the_cache(baselined_project):
    source = LEAK.replace("    assert", '    os.environ["OTHER"] = "2"\n    assert')
    baselined_project.write("tests/test_a.py", source)

    def is_rewritten(*arguments):
        rows = json.loads(
            baselined_project.run("--output-format=json", "tests/test_a.py", *arguments).out
        )
        return "API_KEY" in "".join(edit["content"] for edit in rows[-1]["fix"]["edits"])

    assert [is_rewritten(), is_rewritten("--no-baseline"), is_rewritten()] == [False, True, False]


@pytest.mark.parametrize("is_marked", [True, False])
def test_after_adoption_every_tool_passes_with_no_setting(project, monkeypatch, is_marked):
    project.write("tests/test_a.py")
    if not is_marked:
        (project.root / "pyproject.toml").unlink()
    assert project.run("--update-baseline").status == 0
    assert project.read("envlint-baseline.json")
    assert project.run().status == project.run_flake8().status == 0
    assert project.run("--force-exclude", "tests/test_a.py").status == 0
    assert run_pytest(["-penvlint", "--envlint-fail"], project.root)[0] == 0
    project.write("tests/test_a.py", LEAK + NEW_TEST.replace("API_KEY", "OTHER"))
    assert run_pytest(["-penvlint", "--envlint-fail"], project.root)[0] == 1
    monkeypatch.chdir(project.root / "tests")
    assert project.run().locations == ["test_a.py:10 ENV101"]


def test_only_inner_projects_with_findings_get_a_file_of_their_own(project):
    for name, source in (("clean", CLEAN), ("leaky", LEAK)):
        project.write(f"{name}/pyproject.toml", "")
        project.write(f"{name}/test_a.py", source)
    assert "Added leaky/test_a.py::test_key" in project.run("--update-baseline").err
    written = {path.parent.name for path in project.root.rglob("envlint-baseline.json")}
    assert (written, project.run().status) == ({"leaky"}, 0)


def test_baseline_applies_to_stdin(baselined_project):
    arguments = ("--stdin-filename", "tests/test_a.py", "-")
    assert baselined_project.run(*arguments, stdin=LEAK + NEW_TEST).locations == [
        "tests/test_a.py:10 ENV101"
    ]
    assert baselined_project.run("--fix", *arguments, stdin=LEAK)[:2] == (0, LEAK.encode())


def test_entries_that_no_longer_apply_are_counted_and_dropped(baselined_project):
    baselined_project.write("tests/test_a.py", CLEAN)
    assert "1 baseline entry no longer applies" in baselined_project.run().err
    assert "no longer" not in baselined_project.run("tests/test_b.py").err
    assert "no longer" not in baselined_project.run("--select=ENV102").err
    (baselined_project.root / "tests/test_b.py").unlink()
    result = baselined_project.run()
    assert (result.status, baselined_project.read("known.json")) == (0, VERSION_1)
    assert "2 baseline entries no longer apply" in result.err
    baselined_project.run("--update-baseline")
    assert list_baseline_files(baselined_project) == []


def test_a_file_that_cannot_be_parsed_keeps_its_entries(baselined_project):
    baselined_project.write("tests/test_a.py", LEAK.replace("():", "("))
    assert "no longer" not in baselined_project.run().err
    baselined_project.run("--update-baseline")
    baselined_project.write("tests/test_a.py", LEAK)
    assert baselined_project.run().status == 0


@pytest.mark.parametrize("argument", ["other", "--select=ENV101", "--extend-exclude=tests"])
def test_a_partial_update_keeps_the_other_entries(baselined_project, argument):
    baselined_project.write("other/test_c.py")
    baselined_project.run("--update-baseline", argument)
    assert list_baseline_files(baselined_project) == [
        "other/test_c.py",
        "tests/test_a.py",
        "tests/test_b.py",
    ]
    assert baselined_project.run().status == 0


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "invalid"),
        (VERSION_1[:-9], "invalid"),
        ("[]", "invalid"),
        ('{"version": 1}', "invalid"),
        ('{"version": 1, "files": {"a.py": 1}}', "invalid"),
        (VERSION_1.replace('"count": 1', '"count": "1"'), "invalid"),
        (VERSION_1.replace('"version": 1', '"version": 3'), "upgrade envlint"),
        (VERSION_2.replace('"directory"', "[]"), "invalid"),
    ],
    ids=range(8),
)
@pytest.mark.parametrize("argument", ["--fix", "--update-baseline", "--prune-baseline"])
def test_an_invalid_or_newer_file_is_an_error_and_is_kept(
    baselined_project, content, cause, argument
):
    baselined_project.write("known.json", content)
    result = baselined_project.run(argument)
    assert (result.status, baselined_project.read("known.json")) == (2, content)
    assert "known.json" in result.err
    assert cause in result.err


def test_a_missing_or_unwritable_file_is_an_error(project):
    assert "create it with `envlint --update-baseline`" in project.run("--baseline=no.json").err
    result = project.run("--baseline=absent/known.json", "--update-baseline")
    assert result.status == 2
    assert "absent/known.json: the baseline was not written" in result.err
