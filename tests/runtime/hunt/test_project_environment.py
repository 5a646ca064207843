"""`envlint-hunt` runs the tests in the project's environment, not in its own."""

import re
import site
import sys
import venv
from pathlib import Path

import pytest

import envlint


def create_environment(directory, *, has_packages):
    """Create a virtual environment without pip, as uv does, and return its site-packages."""
    venv.create(directory, symlinks=True)
    [site_packages] = directory.glob("lib/python3.*/site-packages")
    if has_packages:
        paths = [*site.getsitepackages(), str(Path(envlint.__file__).parents[1])]
        (site_packages / "shared.pth").write_text("\n".join(paths))
    return site_packages


def test_tests_run_in_the_projects_environment(project):
    site_packages = create_environment(project.root / ".venv", has_packages=True)
    (site_packages / "project_dependency.py").touch()
    project.write(
        "test_a.py",
        """
        import shutil, sys
        pytest.importorskip("project_dependency")
        def test_a(): assert shutil.which("python") == sys.executable
        """,
    )
    result = project.run([Path(sys.executable).with_name("envlint-hunt"), "--runs=0"])
    assert f"Running the tests with {project.root}/.venv/bin/python\n" in result.output, result
    assert result.status == 0 and "usual order: 1 passed\n" in result.output


@pytest.mark.parametrize(
    ("uv", "expected"), [("uv", "uv pip install --python"), (None, "ensurepip")]
)
def test_install_command_needs_no_pip(project, tmp_path, uv, expected):
    create_environment(tmp_path / "active", has_packages=False)
    if uv:
        (tmp_path / uv).touch(mode=0o755)
    project.environ.pop("PYTHONPATH", None)
    result = project.run_hunt(VIRTUAL_ENV=str(tmp_path / "active"), PATH=str(tmp_path))
    pattern = f"lacks pytest and envlint .*\n.*{expected}.*flake8-envlint"
    assert result.status == 2 and re.search(pattern, result.output), result


def test_tool_environment_uses_the_pytest_on_path_or_stops(project, tmp_path):
    (tmp_path / "tool").mkdir()
    (tmp_path / "tool" / "pipx_metadata.json").touch()
    create_environment(tmp_path / "other", has_packages=True)
    scripts_directory = tmp_path.resolve() / "other" / "bin"
    project.environ["PATH"] = str(scripts_directory)
    project.write("test_a.py", "def test_a(): pass\n")
    prelude = f"import sys; sys.prefix = {str(tmp_path / 'tool')!r}"
    result = project.run_hunt("--runs=0", prelude=prelude)
    assert result.status == 2 and "the project's was not found" in result.output, result
    (scripts_directory / "pytest").touch(mode=0o755)
    result = project.run_hunt("--runs=0", prelude=prelude)
    assert f"Running the tests with {scripts_directory}/python\n" in result.output, result
