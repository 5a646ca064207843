import errno
import json
import os
import signal
import stat

import pytest

from envlint._fixes.fixer import Fixer
from envlint._workspace.workspace import Workspace
from tests.cli.project import (
    AT_IMPORT,
    CALLER,
    CHDIR,
    ENVLINT,
    FIXED,
    HELPER,
    LEAK,
    LEAKY_FIXTURE,
    limit_resource,
)
from tests.entry_points import build_command

FILE_ENCODERS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "mixed": lambda text: text.replace("\n", "\r\n", 2).encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "latin-1": lambda text: f"# coding: latin-1\n# caf\xe9\n{text}".encode("latin-1"),
    "cp932": lambda text: b"# coding: cp932\n" + text.encode().replace(b"test-key", b"\x87\x90"),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "form feed": lambda text: text.replace("\n\n\n", "\n\f\n\n").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "line separator": lambda text: f"# a\u2028b\x85c\n{text}".encode(),
}


def test_fix_exits_0_and_a_second_run_changes_nothing(project):
    path = project.write("test_a.py")
    assert project.run("--fix") == (0, b"", "Found 1 finding (1 fixed in 1 file, 0 remaining).\n")
    assert project.read("test_a.py") == FIXED
    before = path.stat()
    assert project.run("--fix", "--exit-non-zero-on-fix").status == 0
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    project.write("test_a.py")
    assert project.run("--fix", "--exit-non-zero-on-fix").status == 1


@pytest.mark.parametrize("form", FILE_ENCODERS)
def test_a_fix_keeps_every_other_byte_by_each_route(project, form):
    before, after = FILE_ENCODERS[form](LEAK), FILE_ENCODERS[form](FIXED)
    path = project.write("test_with space.py", before)
    assert project.run("--fix", "-", stdin=before).raw == after
    diff = project.run("--diff")
    assert (diff.status, path.read_bytes()) == (1, before)
    project.run_git(
        "-c", "core.autocrlf=false", "apply", "-p0", project.write("fix.diff", diff.raw)
    )
    assert path.read_bytes() == after
    path.write_bytes(before)
    assert project.run("--fix").status == 0
    assert path.read_bytes() == after


def test_diff_keeps_other_findings_off_stdout(project):
    project.write("test_a.py")
    project.write("test_b.py", AT_IMPORT)
    result = project.run("--diff")
    assert result.out.startswith("--- test_a.py\n+++ test_a.py\n@@")
    assert "test_b.py" not in result.out
    assert "test_b.py:3:1: ENV301" in result.err
    assert "1 would be fixed in 1 file, 1 remaining" in result.err


def test_unsafe_fixes_must_be_asked_for(project):
    project.write("test_a.py", AT_IMPORT)
    result = project.run("--fix")
    assert (result.status, project.read("test_a.py")) == (1, AT_IMPORT)
    assert 0 < result.err.index("envlint-hunt --fix") < result.err.index("--unsafe-fixes")
    project.configure("unsafe-fixes = true")
    assert project.run("--fix", "--no-unsafe-fixes").status == 1
    assert project.run("--fix").status == 0
    project.configure("")
    project.write("test_a.py", AT_IMPORT)
    assert project.run("--fix", "--unsafe-fixes").status == 0


def test_unfixed_finding_includes_the_reason(project):
    project.write("tests/support.py", HELPER)
    project.write("tests/test_a.py", CALLER)
    plain = project.run().out.rstrip("\n")
    assert project.run("--fix", "tests/support.py").out.startswith(f"{plain} (not fixed: ")


def test_noqa_stops_the_fix(project):
    source = LEAK.replace('"test-key"', '"test-key"  # noqa: ENV101')
    project.write("test_a.py", source)
    assert project.run("--fix").status == 0
    assert project.read("test_a.py") == source


def test_interdependent_files_reach_a_fixpoint_in_one_run(project):
    project.write("tests/conftest.py", LEAKY_FIXTURE)
    for name in "abc":
        project.write(f"tests/test_{name}.py", LEAK.replace("()", "(key)"))
    assert project.run().err.startswith("Found 4 findings")
    result = project.run("--fix", "--jobs=2")
    assert result == (0, b"", "Found 4 findings (4 fixed in 1 file, 0 remaining).\n")
    assert "monkeypatch.setenv" in project.read("tests/conftest.py")
    assert project.run("--diff", "--no-cache")[:2] == (0, b"")


def test_each_version_of_a_file_is_planned_once(project, monkeypatch):
    planned, plan = [], Fixer.__init__

    def record_plan(fixer, targets):
        planned.append(targets[0].file.module.source)
        plan(fixer, targets)

    monkeypatch.setattr(Fixer, "__init__", record_plan)
    # Each file's safety analysis reads the other two, but their fixes do not invalidate it.
    for name in "abc":
        project.write(f"test_{name}.py", LEAK + f"# {name}\n")
    assert project.run("--fix", "--jobs=1").status == 0
    assert sorted(planned) == [LEAK + f"# {name}\n" for name in "abc"]


def test_fix_safety_is_rechecked_after_the_blocking_file_is_fixed(project):
    project.write("test_b.py", CHDIR)
    project.write(
        "test_a.py",
        "import os\nimport tempfile\n\n\ndef test_gone():\n"
        "    with tempfile.TemporaryDirectory() as directory:\n        os.chdir(directory)\n",
    )
    assert "may leave a deleted directory" in project.run("--fix", "test_b.py").out
    assert project.run("--fix", "--no-cache").status == 0
    assert "monkeypatch.chdir" in project.read("test_b.py")


def test_no_fix_relies_on_one_that_could_not_be_written(project):
    project.write("tests/conftest.py", LEAKY_FIXTURE)
    project.write("tests/test_a.py", LEAK.replace("()", "(key)") + '    os.environ["B"] = "1"\n')
    project.write("tests/test_b.py", LEAK.replace("()", "(key)"))
    isolated_results = [
        project.run("--fix", "--stdin-filename", name, stdin=project.read(name)).out
        for name in ("tests/test_a.py", "tests/test_b.py")
    ]
    (project.root / "tests/conftest.py").chmod(0o444)
    result = project.run("--fix")
    assert (result.status, result.files) == (2, ["tests/conftest.py"])
    assert project.read("tests/conftest.py") == LEAKY_FIXTURE
    assert [project.read("tests/test_a.py"), project.read("tests/test_b.py")] == isolated_results


def test_permissions_and_links_survive(project):
    path = project.write("tests/test_a.py")
    path.chmod(0o751)
    link = path.with_name("test_link.py")
    link.symlink_to("test_a.py")
    assert project.run("--diff").out.count("+++") == 1
    assert project.run("--fix").status == 0
    path.write_text(LEAK)
    assert project.run("--fix", "tests/test_link.py").status == 0
    assert link.is_symlink()
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == (FIXED, 0o751)


def test_a_failed_write_exits_2_and_the_other_files_are_fixed(project):
    long = LEAK + "# padding\n" * 300
    project.write("tests/test_a.py", long)
    project.write("tests/test_b.py")

    environ = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    result = project.spawn(*ENVLINT, "--fix", preexec_fn=limit_resource("FSIZE", 1000), env=environ)
    assert (result.status, result.files) == (2, ["tests/test_a.py"])
    assert f"tests/test_a.py: not fixed: {os.strerror(errno.EFBIG)}" in result.err
    assert (project.read("tests/test_a.py"), project.read("tests/test_b.py")) == (long, FIXED)
    assert sorted(os.listdir("tests")) == ["test_a.py", "test_b.py"]


def test_ctrl_c_during_a_write_loses_nothing(project, monkeypatch):
    project.write("tests/test_a.py")

    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    assert project.run("--fix") == (130, b"", "")
    assert (os.listdir("tests"), project.read("tests/test_a.py")) == (["test_a.py"], LEAK)


def test_fix_removes_temporary_files_of_a_killed_run(project):
    project.write("tests/test_a.py")
    project.write("tests/.envlint-notes.tmp", "")
    command = build_command("envlint", "import os; os.fsync = lambda _: os.kill(os.getpid(), 9)")
    assert project.spawn(*command, "--fix").status == -signal.SIGKILL
    assert (len(os.listdir("tests")), project.read("tests/test_a.py")) == (3, LEAK)
    project.write("tests/test_a.py", FIXED)
    assert project.run("--fix").status == 0
    assert sorted(os.listdir("tests")) == [".envlint-notes.tmp", "test_a.py"]


def test_a_fix_leaves_the_temporary_file_of_a_running_one(project, monkeypatch):
    project.write("test_a.py")
    project.write("test_b.py", FIXED)
    others = []
    monkeypatch.setattr(os, "fsync", lambda _: others.append(project.run("--fix", "test_b.py")))
    assert project.run("--fix", "test_a.py").status == others[0].status == 0
    assert project.read("test_a.py") == FIXED


def test_a_file_that_changed_meanwhile_is_not_overwritten(project, monkeypatch):
    project.write("test_a.py")
    check_file = Workspace.check_file

    def rewrite_while_the_user_saves(workspace, target):
        result = check_file(workspace, target)
        project.write("test_a.py", LEAK + "# new work\n")
        return result

    monkeypatch.setattr(Workspace, "check_file", rewrite_while_the_user_saves)
    outcome = project.run("--fix")
    assert outcome.status == 2
    assert "test_a.py: not fixed: it changed after envlint read it" in outcome.err
    assert project.read("test_a.py") == LEAK + "# new work\n"


@pytest.mark.parametrize("name", ["tests/test_a.py", "tests/linked/test_a.py"])
def test_file_outside_the_project_is_not_edited_through_a_link(project, name):
    target = project.write("../shared/test_a.py").resolve()
    project.write("tests/test_b.py")
    (project.root / "tests/test_a.py").symlink_to(target)
    (project.root / "tests/linked").symlink_to(target.parent)
    result = project.run("--fix", "--unsafe-fixes", name, "tests/test_b.py")
    assert (result.status, result.files) == (1, [name])
    assert f"is a link to {target}, outside the project" in result.out
    assert (target.read_text(), project.read("tests/test_b.py")) == (LEAK, FIXED)
    assert "---" not in project.run("--diff", name).out
    assert (project.run("--add-noqa", name).status, target.read_text()) == (2, LEAK)


def test_diff_reports_remaining_findings_at_their_present_lines(project):
    project.write(
        "test_a.py",
        """\
import os
import unittest


class TestFirst(unittest.TestCase):
    def test_fixed(self):
        os.environ["OTHER"] = "1"


def test_state_setter():
    os.environ["MODE"] = "1"
    try:
        assert work()
    finally:
        os.environ["MODE"] = "2"


def test_dependent():
    assert os.environ["MODE"]
""",
    )
    expected = json.loads(project.run("--output-format=json").out)[1:]
    result = project.run("--diff", "--output-format=json")
    assert "+from unittest import mock" in result.out
    assert (json.loads(result.err), len(expected)) == (expected, 1)
    full = project.run("--diff", "--output-format=full").err
    assert '11 |     os.environ["MODE"] = "1"' in full
