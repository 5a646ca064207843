"""`--envlint-check-venv`, with real virtual environments."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest

import envlint

REQUIRED_DISTRIBUTIONS = "pytest pluggy iniconfig packaging pygments"


class VirtualEnvironment:
    """Gets links to copies of the packages that run these tests, so that no index is needed."""

    def __init__(self, directory, packages):
        venv.create(directory, symlinks=sys.platform != "win32")
        self.directory = directory
        paths = {"base": str(directory), "platbase": str(directory)}
        scheme = "nt" if sys.platform == "win32" else "posix_prefix"
        self.python = Path(sysconfig.get_path("scripts", scheme, paths), "python")
        self.site = Path(sysconfig.get_path("purelib", scheme, paths))
        shutil.copytree(packages, self.site, copy_function=os.link, dirs_exist_ok=True)

    def install(self, name, version, source=None):
        info = self.site / f"{name}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        if source:
            shutil.copytree(source / "src" / name, self.site / name)
            origin = {"url": source.as_uri(), "dir_info": {}}
            (info / "direct_url.json").write_text(json.dumps(origin))


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    directory = tmp_path_factory.mktemp("packages")
    for distribution in metadata.distributions():
        if distribution.name.lower() in REQUIRED_DISTRIBUTIONS.split():
            for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                path = Path(distribution.locate_file(name))
                (shutil.copytree if path.is_dir() else shutil.copy)(path, directory / name)
    shutil.copytree(Path(envlint.__file__).parent, directory / "envlint")
    return directory


@pytest.fixture
def project_venv(project, packages):
    project.write("pyproject.toml", '[project]\nname = "shop"\n')
    project.write("src/shop/__init__.py", "")
    project.write("tests/test_a.py", "def test_a(): pass\n")
    return VirtualEnvironment(project.root / ".venv", packages)


@pytest.fixture(scope="module")
def other_venv(tmp_path_factory, packages):
    return VirtualEnvironment(tmp_path_factory.mktemp("other") / ".venv", packages)


def run_venv_check(project, python, **environ):
    options = ["-p", "envlint._pytest_plugin.plugin", "--envlint-check-venv"]
    environ = {name: str(value) for name, value in environ.items()}
    return project.run([python, "-m", "pytest", *options], **environ)


def assert_rejected(result, *parts):
    assert result.status == 4 and "collected" not in result.output, result
    for part in ("expected:", "found:", "to fix:", *map(str, parts)):
        assert part in result.output, result


def test_the_own_environment_passes_with_one_line(project, project_venv):
    for environ in ({}, {"VIRTUAL_ENV": project_venv.directory}):
        result = run_venv_check(project, project_venv.python, **environ)
        assert result.status == 0, result
        lines = [line for line in result.output.splitlines() if line.startswith("envlint")]
        assert lines == [f"envlint: environment {project_venv.directory}"]


def test_another_projects_environment_is_refused_before_any_conftest(
    project, project_venv, other_venv
):
    project.write("conftest.py", "import only_in_the_own_environment\n")
    result = run_venv_check(project, other_venv.python, VIRTUAL_ENV=other_venv.directory)
    assert_rejected(
        result, "not the project's environment", project_venv.directory, other_venv.directory
    )


def test_a_mixture_of_two_is_refused(project, project_venv, other_venv):
    assert_rejected(
        run_venv_check(project, project_venv.python, VIRTUAL_ENV=other_venv.directory),
        "VIRTUAL_ENV",
    )
    assert_rejected(
        run_venv_check(project, project_venv.python, PYTHONPATH=other_venv.site),
        f"pytest in {other_venv.site}",
    )


def test_which_environment_is_the_projects(project, project_venv, other_venv, packages):
    tox = VirtualEnvironment(project.root / ".tox" / "py", packages)
    assert run_venv_check(project, tox.python).status == 0
    project.write("pyproject.toml", f"[tool.envlint]\nvenv = '{other_venv.directory}'\n")
    assert run_venv_check(project, other_venv.python).status == 0
    assert_rejected(run_venv_check(project, project_venv.python), "`venv` setting")
    project.write("pyproject.toml", "")
    shutil.rmtree(project_venv.directory)
    assert run_venv_check(project, other_venv.python).status == 0


@pytest.mark.skipif(
    Path(sys.base_prefix, "conda-meta").is_dir(), reason="the base Python is an environment itself"
)
def test_a_container_without_an_environment_passes(project, project_venv, packages):
    command = [project_venv.python, "-c", "import sys; print(sys._base_executable)"]
    base_python = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    base_python = Path(base_python).resolve()
    assert_rejected(run_venv_check(project, base_python, PYTHONPATH=packages), "no environment")
    shutil.rmtree(project_venv.directory)
    project.write("pyproject.toml", "[tool.envlint]\nvenv = '.venv'\n")
    result = run_venv_check(project, base_python, PYTHONPATH=packages)
    assert result.status == 0 and "envlint: no virtual environment" in result.output, result


def test_the_package_must_come_from_this_checkout(project, project_venv, tmp_path):
    elsewhere = tmp_path.resolve() / "elsewhere"
    shutil.copytree(project.root, elsewhere, ignore=shutil.ignore_patterns(".venv"))
    link = project_venv.site / "shop.pth"
    link.write_text(str(project.root / "src"))
    assert run_venv_check(project, project_venv.python).status == 0
    link.write_text(str(elsewhere / "src"))
    assert_rejected(
        run_venv_check(project, project_venv.python), "imported from another checkout", elsewhere
    )
    link.unlink()
    project_venv.install("shop", "1", source=project.root)
    assert run_venv_check(project, project_venv.python).status == 0
    for directory in project_venv.site.glob("shop*"):
        shutil.rmtree(directory)
    project_venv.install("shop", "1", source=elsewhere)
    assert_rejected(
        run_venv_check(project, project_venv.python), "installed from another checkout", elsewhere
    )


@pytest.mark.parametrize(
    ("config", "text", "code"),
    [
        ("pyproject.toml", '[project]\nname = "other"\n', "src/acme/core/__init__.py"),
        ("pyproject.toml", '[project]\nname = "acme-core"\n', "lib/acme/core/__init__.py"),
        ("setup.cfg", "[metadata]\nname = single\n", "lib/single.py"),
    ],
)
def test_other_layouts_must_come_from_this_checkout_too(
    project, project_venv, tmp_path, config, text, code
):
    shutil.rmtree(project.root / "src")
    project.write("pyproject.toml", "")
    project.write(config, text)
    project.write(code, "")
    elsewhere = tmp_path.resolve() / "elsewhere"
    shutil.copytree(project.root, elsewhere, ignore=shutil.ignore_patterns(".venv"))
    (project_venv.site / "acme/sibling").mkdir(parents=True)
    link, directory = project_venv.site / "own.pth", code.partition("/")[0]
    link.write_text(str(project.root / directory))
    assert run_venv_check(project, project_venv.python).status == 0
    link.write_text(str(elsewhere / directory))
    assert_rejected(
        run_venv_check(project, project_venv.python), "imported from another checkout", elsewhere
    )


def test_flat_layout_is_checked_by_what_pytest_will_import(project, project_venv, tmp_path):
    (project.root / "src/shop").rename(project.root / "shop")
    elsewhere = tmp_path.resolve() / "elsewhere"
    shutil.copytree(project.root, elsewhere, ignore=shutil.ignore_patterns(".venv"))
    (project_venv.site / "shop.pth").write_text(str(elsewhere))
    script = tmp_path / "pytest_command.py"
    script.write_text("import pytest\nraise SystemExit(pytest.main())\n")
    command = [
        project_venv.python,
        script,
        "-p",
        "envlint._pytest_plugin.plugin",
        "--envlint-check-venv",
    ]
    assert_rejected(project.run(command), elsewhere)
    project.write("tests/__init__.py", "")
    assert project.run(command).status == 0


@pytest.mark.parametrize(
    ("name", "array"),
    [("uv.lock", "package"), ("pylock.toml", "packages"), ("poetry.lock", "package")],
)
def test_installed_versions_must_be_locked_ones(project, project_venv, name, array):
    def check_with_lock_file(*packages):
        entries = (
            f"[[{array}]]\nname = '{package_name}'\nversion = '{version}'\n"
            for package_name, version in packages
        )
        project.write(name, "".join(entries) + f"[[{array}]]\nname = 'pluggy'\n")
        return run_venv_check(project, project_venv.python)

    project_venv.install("Some_Lib", "2.0")
    matching_result = check_with_lock_file(
        ("some-lib", "1.0"), ("some-lib", "2.0.0"), ("not-installed", "1")
    )
    assert matching_result.status == 0 and f"matches {name}" in matching_result.output, (
        matching_result
    )
    assert_rejected(check_with_lock_file(("some-lib", "1.0")), name, "some-lib 1.0", "some-lib 2.0")
    project.write(name, "[[broken")
    invalid_result = run_venv_check(project, project_venv.python)
    assert (
        invalid_result.status == 4 and f"cannot read {project.root / name}" in invalid_result.output
    )
