"""Which leak a baseline entry hides, and the migration of version 1 files."""

import json
import os
from pathlib import Path

import pytest

from tests.cli.project import CALLER, HELPER, LEAK, SKIPPED_RESTORE

BASELINE_NAME = "envlint-baseline.json"
LEGACY_SUITE = """\
import os
from unittest import mock

from dotenv import load_dotenv

os.environ["AT_IMPORT"] = "1"


def test_update():
    os.environ.update(B="1", C="2")


def test_twice():
    os.environ["A"] = "1"
    assert work()
    os.environ["A"] = "2"


def test_computed(name):
    os.environ[name] = "1"


def test_dotenv():
    load_dotenv()


def test_rebind():
    os.environ = {}


def test_putenv():
    os.putenv("P", "1")


class TestRestore:
    def test_directory(self, tmp_path):
        start = os.getcwd()
        os.chdir(tmp_path)
        assert work()
        os.chdir(start)

    def test_patch(self):
        mock.patch.dict(os.environ, D="1", E="2").start()
"""
"""The suite for which two earlier releases wrote `baseline-v1-*.json`."""
RESTORING_CALLER = """\
import os
from support import log_in


def test_restores():
    log_in()
    assert work()
    del os.environ["TOKEN"]
"""


def generate_test(*lines):
    return "import os\ndef test_a(name):\n" + "".join(f"    {line}\n" for line in lines)


def read_rows(project):
    files = json.loads(project.read(BASELINE_NAME))["files"]
    return [row for rows in files.values() for row in rows]


@pytest.fixture(params=["39cf73c", "5621880"])
def legacy_project(project, request):
    project.write("tests/test_legacy.py", LEGACY_SUITE)
    stored = Path(__file__).with_name(f"baseline-v1-{request.param}.json")
    project.write(BASELINE_NAME, stored.read_bytes())
    return project


@pytest.mark.parametrize(("option", "status"), [("--update-baseline", 0), ("--prune-baseline", 1)])
def test_version_1_hides_whole_lines_and_is_migrated_whole(legacy_project, option, status):
    visible = legacy_project.run().locations
    # The first release had no ENV105.
    assert visible in ([], ["tests/test_legacy.py:24 ENV105"])
    result = legacy_project.run(option)
    assert (result.status, "Dropped" in result.err) == (status, False)
    rows = read_rows(legacy_project)
    assert all("resource" in row for row in rows)
    assert {row["variable"] for row in rows} == {None, "AT_IMPORT", *"ABCDEP"}
    assert legacy_project.run().locations == (visible if status else [])
    assert legacy_project.run("--prune-baseline").status == 0
    legacy_project.write("tests/test_legacy.py", LEGACY_SUITE.replace('C="2"', 'C="2", Z="3"'))
    assert "tests/test_legacy.py:10 ENV101" in legacy_project.run().locations


def test_unchecked_version_1_entries_still_hide_whole_lines(legacy_project):
    visible = legacy_project.run().locations
    legacy_project.write("other/test_a.py")
    legacy_project.run("--update-baseline", "other")
    assert json.loads(legacy_project.read(BASELINE_NAME))["version"] == 2
    assert legacy_project.run().locations == visible


def test_version_1_entry_of_a_renamed_test_is_moved_whole(legacy_project):
    visible = legacy_project.run().locations
    legacy_project.write("tests/test_legacy.py", LEGACY_SUITE.replace("test_update", "test_new"))
    assert (
        "to tests/test_legacy.py::test_new ENV101 C" in legacy_project.run("--prune-baseline").err
    )
    assert legacy_project.run().locations == visible


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [
        (['os.environ.update(A="1")'], ['os.environ.update(A="1", SECRET_KEY="2")'], 1),
        (['os.environ.update(A="1")'], ['os.environ.update({"A": "1", name: "2"})'], 1),
        (['os.environ.update(A="1", B="2")'], ['os.environ.update(B="2")'], 0),
        (['os.environ["A"] = "1"; os.chdir("/")'], ['os.environ["A"] = "1"', 'os.chdir("/")'], 0),
        (['os.environ[name] = "1"'], ['os.chdir("/")'], 1),
    ],
)
def test_each_resource_of_a_line_needs_an_entry(project, before, after, status):
    project.write("test_a.py", generate_test(*before))
    project.run("--update-baseline")
    project.write("test_a.py", generate_test(*after))
    assert project.run().status == project.run_flake8("--select=ENV").status == status
    project.run("--prune-baseline")
    assert project.run().status == status


@pytest.mark.parametrize("version", [1, 2])
def test_entry_survives_a_change_of_rule_code_caused_by_another_file(project, version):
    project.write("tests/support.py", HELPER)
    project.write("tests/test_a.py", RESTORING_CALLER)
    caller = project.write("tests/test_b.py", CALLER)
    project.run("--update-baseline")
    if version == 1:
        text = project.read(BASELINE_NAME).replace('"resource": "variable", ', "")
        project.write(BASELINE_NAME, text.replace('"version": 2', '"version": 1'))
    assert project.run("--no-baseline").codes == ["ENV101"]
    caller.unlink()
    assert project.run("--no-baseline").codes == ["ENV201"]
    assert project.run().status == 0
    assert "Dropped" not in project.run("--prune-baseline").err
    assert project.run().status == 0


@pytest.mark.parametrize("option", ["--select=ENV101", "--ignore=ENV2"])
def test_entry_is_kept_if_its_leak_remains_under_a_disabled_rule(project, option):
    project.write("test_a.py", LEAK)
    project.run("--update-baseline")
    project.write("test_a.py", SKIPPED_RESTORE)
    assert project.run("--prune-baseline", option).status == project.run().status == 0
    project.write("test_a.py", generate_test('os.environ.get("API_KEY")'))
    assert (project.run("--prune-baseline", option).status, read_rows(project)) == (1, [])


@pytest.fixture
def helper_project(project):
    """A project whose only caller of a leaking helper is in `tests/api`."""
    project.write("tests/support.py", HELPER)
    project.write("tests/api/test_a.py", LEAK + CALLER)
    project.write("tests/unit/test_b.py", LEAK)
    project.run("--update-baseline")
    assert len(read_rows(project)) == 3
    return project


def test_sparse_checkout_keeps_the_entries_of_omitted_files_and_their_helpers(helper_project):
    for command in ("init -q", "add .", "commit -qm initial", "sparse-checkout set tests/unit"):
        helper_project.run_git(*command.split())
    assert not (helper_project.root / "tests/api").exists()
    assert helper_project.run("--prune-baseline").status == 0
    (helper_project.root / "tests/unit/test_b.py").unlink()
    assert helper_project.run("--prune-baseline").status == 1
    assert [row["scope"] for row in read_rows(helper_project)] == ["test_key", "log_in"]


def test_entries_below_an_unreadable_directory_are_kept(helper_project, monkeypatch):
    def deny_access(function):  # root ignores permissions
        def wrapper(path, **options):
            is_listing = function.__name__ == "scandir" and str(path).endswith(f"{os.sep}api")
            if is_listing or f"{os.sep}api{os.sep}" in str(path):
                raise PermissionError(13, "Permission denied")
            return function(path, **options)

        return wrapper

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", deny_access(os.scandir))
        patch.setattr(os, "stat", deny_access(os.stat))
        helper_project.run("--prune-baseline", "--no-cache")
    assert len(read_rows(helper_project)) == 3
