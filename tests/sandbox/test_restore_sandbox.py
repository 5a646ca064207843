"""`--envlint-restore` and `--envlint-fail` protect the files that an undone leak had protected."""

import pytest

from tests.sandbox.project import HOME_VARIABLE

SUITE = """
def test_leak():
    os.environ[HOME] = tempfile.mkdtemp()
    os.environ["APP_MODE"] = "fast"
    os.chdir(tempfile.mkdtemp())
def test_swallows(): shutil.rmtree(Path.home() / ".app", ignore_errors=True)
def test_raises(): Path.home().joinpath("history").write_text("")
def test_relative(): shutil.rmtree("data", ignore_errors=True)
def test_new_files(tmp_path):
    for directory in (Path.home(), Path(), tmp_path):
        (directory / "new").touch()
        (directory / "new").unlink()
def test_unrelated():
    os.getenv("APP_MODE")
    Path(__file__).with_name("output").write_text("")
def test_own_home(monkeypatch, tmp_path):
    monkeypatch.setenv(HOME, str(tmp_path))
    Path.home()
    Path(__file__).with_name("output").write_text("")
"""


@pytest.mark.parametrize("option", ["--envlint-restore", "--envlint-fail"])
def test_a_change_through_a_restored_path_is_refused_and_fails_the_test(project, option):
    project.write_module("test_a.py", SUITE)
    project.write("output", "")
    for path in (project.home / ".app/data", project.home / "history", project.root / "data/file"):
        project.add_user_file(path)

    result = project.run_with_report(option)

    assert project.list_damaged_files() == []
    failed = [name for name, outcome in result.outcomes.items() if outcome == "failed"]
    assert failed == ["test_swallows", "test_raises", "test_relative"], result
    assert "envlint: refused to delete the directory" in result.output
    assert f"PROTECTIVE LEAK {HOME_VARIABLE}, leaked by test_a.py::test_leak" in result.output
