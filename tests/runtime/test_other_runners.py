"""Suites that were written for unittest's or Django's runner. The recipes come from the manual."""

import re
import shutil
import sys

import pytest

from tests.cli.project import REPOSITORY
from tests.runtime.project import HUNT_COMMAND, PluginProject

MANUAL = REPOSITORY / "docs" / "without-pytest.md"
CODE_UNDER_TEST = "def log_in(): os.environ['APP_USER'] = 'admin'\n"
LEAK = "LEAKED APP_USER: set at {}/auth.py:2"


def read_manual_section(heading):
    """Return the commands (except `pip install`) and the TOML block under `heading`."""
    section = MANUAL.read_text(encoding="utf-8").partition(f"## {heading}\n")[2]
    commands = re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1].splitlines()
    configuration = re.search(r"```toml\n(.*?)```", section, re.DOTALL)[1]
    return [line for line in commands if "pip install" not in line], configuration


def extract_suggested_command(result):
    return re.findall(r"^  ((?:python -m pytest|envlint-hunt) .*)", result.output, re.MULTILINE)[0]


@pytest.fixture
def unconfigured_project(project):
    (project.root / "pyproject.toml").unlink()
    project.environ["PYTEST_ADDOPTS"] = "-p envlint"
    project.environ.pop("DJANGO_SETTINGS_MODULE", None)
    return project


@pytest.fixture
def plain(unconfigured_project):
    unconfigured_project.write("kit/__init__.py", "")
    unconfigured_project.write("kit/auth.py", CODE_UNDER_TEST)
    unconfigured_project.write("kit/tests/__init__.py", "")
    unconfigured_project.write("run_all.py", "raise SystemExit('a script')\n")
    unconfigured_project.write(
        "kit/tests/auth_tests.py",
        """
        from kit import auth
        def testing_server(directory): pass
        class AuthTests(unittest.TestCase):
            def test_guest(self): self.assertIsNone(os.getenv("APP_USER"))
            def test_log_in(self):
                auth.log_in()
        """,
    )
    return unconfigured_project


@pytest.fixture(scope="session")
def site_template(tmp_path_factory):
    """The directory of a new site with one app, as Django generates it."""
    project = PluginProject(tmp_path_factory.mktemp("site"))
    (project.root / "pyproject.toml").unlink()
    project.environ.pop("DJANGO_SETTINGS_MODULE", None)
    for command in ("-m django startproject mysite .", "manage.py startapp shop"):
        assert project.run([sys.executable, "-B", *command.split()]).status == 0
    return project.root


def write_django_site(project, template, directory="."):
    site = shutil.copytree(template, project.root / directory, dirs_exist_ok=True)
    with open(site / "mysite" / "settings.py", "a") as settings:
        settings.write("INSTALLED_APPS = ['shop']\nMIDDLEWARE = []\n")
    project.write(f"{directory}/mysite/urls.py", "urlpatterns = []\n")
    (site / "shop" / "migrations" / "__init__.py").unlink()
    project.write(f"{directory}/shop/auth.py", CODE_UNDER_TEST)
    project.write(
        f"{directory}/shop/models.py",
        "from django.db import models\nclass Item(models.Model): pass\n",
    )
    project.write(
        f"{directory}/shop/tests.py",
        """
        from django.test import TestCase
        from shop import auth, models
        class ShopTests(TestCase):
            @classmethod
            def setUpTestData(cls): models.Item.objects.create()
            def test_guest(self): self.assertIsNone(os.getenv("APP_USER"))
            def test_log_in(self):
                auth.log_in()
                models.Item.objects.create()
                self.assertEqual(models.Item.objects.count(), 2)
        """,
    )


@pytest.fixture
def site(unconfigured_project, site_template):
    write_django_site(unconfigured_project, site_template)
    return unconfigured_project


@pytest.mark.parametrize(
    ("suite", "heading", "package"),
    [("plain", "Plain unittest", "kit"), ("site", "Django", "shop")],
)
def test_the_manuals_recipe(request, suite, heading, package):
    project = request.getfixturevalue(suite)
    if suite == "site":
        project.environ["PYTEST_ADDOPTS"] += " -p django"  # plugin autoloading is disabled
    (watch, hunt), configuration = read_manual_section(heading)
    result = project.run_shell_command(watch)
    assert result.status == 0 and LEAK.format(package) in result.output, result

    result = project.run_shell_command(hunt.replace("envlint-hunt", "envlint-hunt --runs=0"))
    assert result.status == 1 and "1 test depends on the order" in result.output, result
    assert "Added for pytest: " in result.output and "POLLUTES" not in result.output
    assert " 1 failed, 1 passed" in project.run_shell_command(result.replay_commands[0]).output

    project.write("pyproject.toml", configuration)
    result = project.run_pytest("--envlint")
    assert result.status == 0 and LEAK.format(package) in result.output, result
    assert "Run:" not in result.output and not (project.root / "db.sqlite3").exists()


@pytest.mark.parametrize(
    ("suite", "runner"),
    [
        ("plain", ["-m", "unittest", "discover", "-p", "*_tests.py"]),
        ("site", ["manage.py", "test"]),
    ],
)
def test_the_fixed_suite_passes_under_its_own_runner(request, suite, runner):
    project = request.getfixturevalue(suite)
    result = project.run_hunt("--fix")
    assert result.status == 0 and "Leaking tests: 1 before, 0 after" in result.output, result
    assert not any("pytest." in path.read_text() for path in project.root.rglob("*.py"))
    result = project.run([sys.executable, *runner])
    assert result.status == 0 and "Ran 2 tests" in result.output, result


@pytest.mark.parametrize("workers", [[], ["-pxdist", "-n1"]])
def test_the_plugin_prints_a_command_that_collects_the_tests(plain, workers):
    result = plain.run_pytest("--envlint", *workers)
    assert result.status == 5 and "envlint: the suite needs setup" in result.output, result
    result = plain.run_shell_command(extract_suggested_command(result))
    assert result.status == 0 and LEAK.format("kit") in result.output, result


@pytest.mark.parametrize(("directory", "name"), [(".", "test_shop.py"), ("src", "tests.py")])
def test_the_plugin_prints_a_command_that_sets_django_up(
    unconfigured_project, site_template, directory, name
):
    write_django_site(unconfigured_project, site_template, directory)
    tests = unconfigured_project.root / directory / "shop" / "tests.py"
    tests.rename(tests.with_name(name))
    result = unconfigured_project.run_shell_command(
        extract_suggested_command(unconfigured_project.run_pytest("--envlint"))
    )
    assert "2 passed" in result.output and "LEAKED APP_USER" in result.output, result


def test_without_pytest_django_the_hunt_runs_no_test_and_says_what_to_install(site):
    site.write("hide/sitecustomize.py", "import sys; sys.modules['pytest_django'] = None\n")
    site.write("test_first.py", "def test_first(): open('ran', 'w').close()\n")
    result = site.run([*HUNT_COMMAND, "--runs=0"], PYTHONPATH=str(site.root / "hide"))
    assert result.status == 2 and " -m pip install pytest-django\n" in result.output, result
    assert extract_suggested_command(result).startswith(
        "envlint-hunt --runs=0 -- --ds=mysite.settings -o "
    )
    assert not (site.root / "ran").exists()


def test_the_hunt_does_not_run_with_settings_that_it_only_guessed(site):
    (site.root / "manage.py").unlink()
    result = site.run_hunt("--runs=0")
    assert result.status == 2 and "Check that --ds names" in result.output, result
    assert (
        "1 test depends on the order"
        in site.run_shell_command(extract_suggested_command(result)).output
    )


def test_project_that_sets_up_django_gets_no_suggestion(project):
    setup = "import django.conf; django.conf.settings.configure(); django.setup()\n"
    project.write("conftest.py", setup)
    project.write("test_a.py", "import django.test\ndef test_a(): pass\n")
    assert "Run:" not in project.run_pytest("--envlint").output


@pytest.mark.parametrize(("name", "is_named"), [("live_tests.py", False), ("tests.py", True)])
def test_beside_tests_that_pytest_finds_the_hunt_runs_no_others(project, name, is_named):
    project.write("test_a.py", "def test_a(): pass\n")
    project.write(name, "class Live(unittest.TestCase):\n    def test_live(self): pass\n")
    result = project.run_hunt("--runs=0")
    assert "usual order: 1 passed" in result.output and (name in result.output) == is_named
