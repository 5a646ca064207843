"""envlint as users get it. These tests install packages, so they need a package index."""

import shutil
import sys
import venv

import pytest
from pre_commit.clientlib import load_manifest

from tests.cli.project import FIXED, LEAK, REPOSITORY, CliProject
from tests.fork_server import run_pytest

REPORT = "tests/test_api.py:5:5: ENV101 API_KEY is set and never restored; use monkeypatch.setenv"
DISTRIBUTED_FILES = (
    "pyproject.toml",
    "README.md",
    "LICENSE",
    ".pre-commit-hooks.yaml",
    "envlint-sandbox.pth",
)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the package as it now stands, committed or not."""
    copy = CliProject(tmp_path_factory.mktemp("repository"))
    no_caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(REPOSITORY / "envlint", copy.root / "envlint", ignore=no_caches)
    for name in DISTRIBUTED_FILES:
        shutil.copy(REPOSITORY / name, copy.root)
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "envlint"]):
        copy.run_git(*arguments, cwd=copy.root)
    return copy.root


@pytest.fixture(autouse=True)
def compile_on_import(monkeypatch):
    """Compile only the modules that run, and each once."""
    monkeypatch.setenv("PIP_COMPILE", "false")
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)


def test_installed_outside_the_checkout_from_a_wheel_and_from_git(project, repository, tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    scripts_directory = tmp_path / "venv" / "bin"

    def run_pip(*arguments):
        result = project.spawn(
            sys.executable, "-m", "pip", "--python", scripts_directory / "python", "-q", *arguments
        )
        assert result.status == 0, result.err

    run_pip("wheel", "--no-deps", "--wheel-dir", tmp_path, repository)
    [wheel] = tmp_path.glob("flake8_envlint-*.whl")
    for source in (wheel, f"git+{repository.as_uri()}"):
        assert not (scripts_directory / "envlint").exists()
        run_pip("install", source)
        project.write("tests/test_api.py")
        assert project.spawn(scripts_directory / "envlint", "--no-cache").out == f"{REPORT}\n"
        assert project.spawn(scripts_directory / "flake8", "tests").out == f"{REPORT}\n"
        assert project.spawn(scripts_directory / "envlint", "--fix").status == 0
        assert project.read("tests/test_api.py") == FIXED
        without_extra = project.spawn(scripts_directory / "envlint-lsp")
        assert without_extra.status == 2
        assert "`lsp` extra" in without_extra.err
        if source == wheel:
            run_pip("uninstall", "--yes", "flake8-envlint")
    assert "1 passed" in run_pytest([], project.root)[1]


def test_pre_commit_hooks(project, repository, tmp_path, monkeypatch):
    monkeypatch.setenv("PRE_COMMIT_HOME", str(tmp_path / "pre-commit"))
    project.configure('extend-exclude = ["old"]')
    for name in ("tests/test_api.py", "old/test_api.py", "app.py", "-app.py"):
        project.write(name)
    deleted = project.write("tests/test_deleted.py")
    project.run("--update-baseline", str(deleted))
    deleted.unlink()
    project.run_git("init", "-q")
    project.run_git("add", ".")
    result = project.spawn(sys.executable, "-m", "pre_commit", "try-repo", repository)
    check, fix, prune = result.out.split("- hook id: ")[1:]
    assert (result.status, (check + fix).count("ENV101")) == (1, 1)
    assert check.startswith("envlint\n")
    assert REPORT in check
    assert fix.startswith("envlint-fix\n- files were modified by this hook")
    assert "Dropped tests/test_deleted.py::test_key" in prune
    assert project.read("tests/test_api.py") == FIXED
    assert project.read("old/test_api.py") == project.read("app.py") == LEAK
    assert project.run_git("ls-files", "--others", "--exclude-standard") == ""


def test_no_hook_runs_on_checkout_or_for_a_commit_message():
    stages = {
        hook["id"]: set(hook["stages"])
        for hook in load_manifest(str(REPOSITORY / ".pre-commit-hooks.yaml"))
    }
    assert stages["envlint-prune-baseline"] == {"pre-commit", "manual"}
    expected = {"pre-commit", "pre-merge-commit", "pre-push", "manual"}
    assert stages["envlint"] == stages["envlint-fix"] == expected
