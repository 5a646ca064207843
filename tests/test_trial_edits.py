"""The journal from which any command reverts the untested edits of a killed `envlint-hunt`."""

import json

import pytest

from envlint._base.disk import WriteError
from envlint._base.project_lock import lock_project
from envlint._base.trial_edits import JOURNAL_NAME, FileReplacement, TrialEdits
from tests.cli.project import FIXED, LEAK


@pytest.fixture
def trial_edits(project):
    """Two stacked edits of tests/test_a.py and a new conftest.py, applied and not kept."""
    path = project.write("tests/test_a.py")
    edits = TrialEdits(str(project.root))
    edits.apply((FileReplacement(path, LEAK.encode(), b"# \xe9"),))
    conftest = FileReplacement(project.root / "conftest.py", None, b"# new")
    edits.apply((FileReplacement(path, b"# \xe9", FIXED.encode()), conftest))
    return edits


def test_next_command_reverts_from_a_subdirectory(project, trial_edits, monkeypatch):
    monkeypatch.chdir("tests")
    result = project.run("--no-cache")
    assert (result.codes, result.err.count("reverted an untested edit")) == (["ENV101"], 2)
    assert sorted(path.name for path in project.root.iterdir()) == ["pyproject.toml", "tests"]


def test_kept_edits_stay(project, trial_edits):
    trial_edits.keep()
    assert "untested" not in project.run().err
    assert project.read("tests/test_a.py") == FIXED


def test_edits_of_a_running_hunt_stay(project, trial_edits):
    with lock_project(str(project.root)):
        assert "envlint-hunt is running" in project.run().err
    assert project.read("tests/test_a.py") == FIXED


def test_file_that_the_user_saved_is_named_once_and_not_overwritten(project, trial_edits):
    path = project.write("tests/test_a.py", FIXED + "# new work\n")
    assert f"an untested edit may be left in {path}" in project.run().err
    assert "untested" not in project.run().err
    assert project.read("tests/test_a.py") == FIXED + "# new work\n"


def test_only_other_content_of_the_same_size_waits_for_a_new_mtime(project, monkeypatch):
    path, edits = project.write("test_a.py"), TrialEdits(str(project.root))
    delays = []
    monkeypatch.setattr("time.sleep", delays.append)
    delay_counts = []
    for content in (b"# a", b"# a", b"# b", b"# longer"):
        edits.apply((FileReplacement(path, path.read_bytes(), content),))
        delay_counts.append(len(delays))
    assert delay_counts == [0, 0, 1, 1]


def test_patch_is_applied_whole_or_not_at_all(project):
    paths = [project.write(name) for name in ("test_a.py", "test_b.py")]
    paths[1].chmod(0o444)
    patch = tuple(FileReplacement(path, LEAK.encode(), b"") for path in paths)
    with pytest.raises(WriteError, match="read-only"):
        TrialEdits(str(project.root)).apply(patch)
    assert project.read("test_a.py") == LEAK and not (project.root / JOURNAL_NAME).exists()


@pytest.mark.parametrize("name", ["../outside.py", "notes.txt", None])
def test_invalid_journal_changes_no_file(project, trial_edits, name):
    journal = json.loads(project.read(JOURNAL_NAME))
    path = project.write(name or "other.py", "# new")
    project.write(JOURNAL_NAME, json.dumps({name: journal["conftest.py"]}) if name else "[")
    assert f"cannot use {project.root / JOURNAL_NAME}" in project.run().err
    assert path.read_text() == "# new"
