"""The variables that pytest-env, pytest-dotenv and pytest-django set for the session."""

import pytest

from envlint._base.variables import parse_dotenv
from envlint._settings.load import load_settings
from envlint._settings.model import SessionVariable

SET, DEFAULT = SessionVariable("A", "1"), SessionVariable("A", "1", is_default=True)
COMPUTED, REMOVED = SessionVariable("A", None), SessionVariable("A", None, is_removed=True)
INI_OPTIONS = "[tool.pytest.ini_options]\n"
DOTENV_DEPENDENCY = '[dependency-groups]\ndev = ["pytest-dotenv>=0.5"]\n'


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("pytest.ini", "[pytest]\nenv =\n  # B=2\n  A = 1\n", [SET]),
        ("tox.ini", "[pytest]\nenv =\n  d:A=1\n", [DEFAULT]),
        ("setup.cfg", "[tool:pytest]\nenv =\n  U:A\n", [REMOVED]),
        ("pyproject.toml", INI_OPTIONS + 'env = ["A={HOME}/a", "no value", 3]', [COMPUTED]),
        ("pyproject.toml", INI_OPTIONS + 'env = ["D:R:A={}"]', [DEFAULT._replace(value="{}")]),
        ("pyproject.toml", INI_OPTIONS + 'env = ["A=1", "D:A=2"]', [SET]),
        ("pyproject.toml", INI_OPTIONS + 'env = ["U:A", "D:A=1"]', [SET]),
        ("pyproject.toml", INI_OPTIONS + 'env = ["B=2"]\n[tool.pytest_env]\nA = 1', [SET]),
        ("pyproject.toml", "[tool.pytest_env]\nA = {value = 1, skip_if_set = true}", [DEFAULT]),
        ("pyproject.toml", '[tool.pytest_env]\nA = {value = "{B}", transform = true}', [COMPUTED]),
        ("pytest.toml", "[pytest_env]\nA = {unset = true}", [REMOVED]),
        ("pyproject.toml", '[tool.pytest_env]\nenv_files = [".env", "absent"]', [SET]),
        ("pytest.ini", "[pytest]\nenv_files = .env\nenv_files_skip_if_set = true", [DEFAULT]),
        ("pytest.ini", "[pytest]\nenv_override_existing_values = 1", [SET]),
        ("pyproject.toml", DOTENV_DEPENDENCY, [DEFAULT]),
        ("pyproject.toml", INI_OPTIONS, []),
        ("pytest.ini", "[pytest]\naddopts = --envfile .env", [SET]),
        ("pytest.ini", "[pytest]\nenv_files = .env\naddopts = --envfile=absent", []),
        ("pytest.ini", "[pytest]\nenv_files = .env\naddopts = --envfile=+absent", [SET]),
        ("pyproject.toml", DOTENV_DEPENDENCY + INI_OPTIONS + 'addopts = "--envfile=.env"', [SET]),
    ],
)
def test_configuration_sets_session_variables(project, name, content, expected):
    project.write("pyproject.toml", "")
    project.write(".env", "A=1\n")
    project.write(name, content)
    assert list(load_settings(".").pytest.session_variables) == expected


@pytest.mark.parametrize(
    ("line", "is_default"),
    [
        ("DJANGO_SETTINGS_MODULE = shop.test", True),
        ("DJANGO_SETTINGS_MODULE = other\naddopts = --ds=shop.test", False),
        ("DJANGO_SETTINGS_MODULE = other\nenv = DJANGO_SETTINGS_MODULE=shop.test", False),
    ],
)
def test_django_settings_module_follows_the_precedence_of_pytest_django(project, line, is_default):
    project.write("pytest.ini", f"[pytest]\n{line}\n")
    options = load_settings(".").pytest
    assert options.django_settings_module == "shop.test"
    assert options.session_variables == (
        SessionVariable("DJANGO_SETTINGS_MODULE", "shop.test", is_default),
    )


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("manage.py", 'os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.test")', "shop.test"),
        ("tests/conftest.py", "os.environ['DJANGO_SETTINGS_MODULE'] = 'shop.test'", "shop.test"),
        ("tox.ini", "[testenv]\nsetenv =\n  DJANGO_SETTINGS_MODULE = shop.test\n", "shop.test"),
        ("runtests.py", '# os.environ["DJANGO_SETTINGS_MODULE"] = "shop.test"', None),
        ("runtests.py", 'os.environ["DJANGO_SETTINGS_MODULE"] = options.settings', None),
    ],
)
def test_django_settings_module_is_found_without_pytest_django(project, name, content, expected):
    project.write(name, content)
    assert load_settings(".").pytest.django_settings_module == expected


def test_parse_dotenv_handles_quotes_comments_and_references():
    text = "# X=1\rexport A=1 # note\r\nB='x # y'\nC=\"one\nY=two\"\nD=${A}\nE=\nF\n"
    assert parse_dotenv(text) == {"A": "1", "B": "x # y", "C": "one\nY=two", "D": None, "E": ""}
