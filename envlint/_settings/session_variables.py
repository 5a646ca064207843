"""Read the variables that pytest-env, pytest-dotenv and pytest-django set for a whole session.

Invalid entries are skipped, because the plugin that owns them reports the error.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator

from envlint._settings.config_files import ConfigFiles, TomlTable, get_table
from envlint._settings.model import SessionVariable
from envlint._settings.project_root import MarkedDirectory
lazy from envlint._base.variables import parse_dotenv

DJANGO_SETTINGS_VARIABLE = "DJANGO_SETTINGS_MODULE"
_DJANGO_SETTINGS_FILES = (
    "conftest.py",
    "tests/conftest.py",
    "runtests.py",
    "tests/runtests.py",
    "tox.ini",
    "manage.py",
)
_DJANGO_ASSIGNMENT = (
    rf"""(?m)^[^#\n]*{DJANGO_SETTINGS_VARIABLE}"""
    r"""(?:["'](?:\]\s*=|,)\s*["']([\w.]+)["']| *= *([\w.]+) *$)"""
)
"""Matches `os.environ[NAME] = "a.b"`, `setdefault(NAME, "a.b")` and tox's `NAME = a.b`."""
_PYTEST_ENV_FILES = ("pytest.toml", ".pytest.toml", "pyproject.toml")
_PYTEST_ENV_OPTIONS = ("env_files", "env_files_skip_if_set", "merge_nested")


def find_pytest_env_table(
    marked_directories: Iterable[MarkedDirectory], files: ConfigFiles
) -> TomlTable | None:
    """Return the nearest `[tool.pytest_env]`, or `[pytest_env]` of a `pytest.toml`, if any."""
    for marked_directory in marked_directories:
        for path in marked_directory.get_marker_paths(_PYTEST_ENV_FILES):
            if "pytest_env" in files.read_text(path):
                document = files.read_toml_if_valid(path)
                if os.path.basename(path) == "pyproject.toml":
                    document = get_table(document, "tool")
                if isinstance(document.get("pytest_env"), dict):
                    return get_table(document, "pytest_env")
    return None


def iter_dotenv_variables(
    options: TomlTable,
    envfile_option: list[str],
    directory: str,
    files: ConfigFiles,
    has_pytest_dotenv: Callable[[], bool],
) -> Iterator[SessionVariable]:
    """Yield the variables of the `env_files` in `options`, which are relative to `directory`.

    Both pytest-env and pytest-dotenv define that option. Only pytest-dotenv loads `.env` by
    default, and only pytest-env overrides the shell by default. `has_pytest_dotenv` reads the
    project's requirements, so it is called only if a file exists.

    `envfile_option` has the values of `--envfile` in `addopts`. That file is loaded last. For
    pytest-env it replaces `env_files`, unless its name starts with "+".
    """

    def list_paths(names: Iterable[str]) -> list[str]:
        return [path for name in names if os.path.isfile(path := os.path.join(directory, name))]

    paths = list_paths(_split_lines(options.get("env_files", ".env")))
    option_paths = list_paths(name.removeprefix("+") for name in envfile_option[-1:])
    if not paths and not option_paths:
        return
    if "env_override_existing_values" in options or has_pytest_dotenv():
        is_default = not _is_true(options.get("env_override_existing_values"))
        sources = [(path, is_default) for path in paths] + [(path, False) for path in option_paths]
    else:
        is_replaced = envfile_option and not envfile_option[-1].startswith("+")
        paths = paths if "env_files" in options and not is_replaced else []
        is_default = _is_true(options.get("env_files_skip_if_set"))
        sources = [(path, is_default) for path in paths + option_paths]
    for path, is_default in sources:
        for name, value in parse_dotenv(files.read_text(path)).items():
            yield SessionVariable(name, value, is_default=is_default)


def iter_pytest_env_variables(
    ini_options: TomlTable, table: TomlTable | None
) -> Iterator[SessionVariable]:
    """Yield the entries of pytest-env's `table` or, without one, of `env` in `ini_options`."""
    if table is None:
        yield from filter(None, map(_parse_ini_entry, _split_lines(ini_options.get("env"))))
        return
    for name, entry in table.items():
        if name in _PYTEST_ENV_OPTIONS:
            continue
        fields = entry if isinstance(entry, dict) else {"value": entry}
        if fields.get("unset"):
            yield SessionVariable(name, None, is_removed=True)
        elif "value" in fields:
            value = _evaluate(str(fields["value"]), is_template=bool(fields.get("transform")))
            yield SessionVariable(name, value, is_default=bool(fields.get("skip_if_set")))


def iter_django_variables(
    ini_options: TomlTable, settings_option: list[str], configuration_option: list[str]
) -> Iterator[SessionVariable]:
    """Yield what pytest-django exports, given the values of `--ds` and `--dc` in `addopts`.

    An option overrides the shell, and the shell overrides `ini_options`.
    """
    for name, option_values in (
        (DJANGO_SETTINGS_VARIABLE, settings_option),
        ("DJANGO_CONFIGURATION", configuration_option),
    ):
        value = option_values[-1] if option_values else ini_options.get(name)
        if isinstance(value, str) and value:
            yield SessionVariable(name, value, is_default=not option_values)


def find_scripted_django_settings(directory: str, files: ConfigFiles) -> str | None:
    """Return the settings module that a script, `conftest.py` or `tox.ini` in `directory` names."""
    for name in _DJANGO_SETTINGS_FILES:
        text = files.read_text(os.path.join(directory, name))
        if DJANGO_SETTINGS_VARIABLE in text and (match := re.search(_DJANGO_ASSIGNMENT, text)):
            return match[1] or match[2]
    return None


def merge_variables(variables: Iterable[SessionVariable]) -> tuple[SessionVariable, ...]:
    """Return the net effect on each name of applying `variables` in order."""
    merged: dict[str, SessionVariable] = {}
    for variable in variables:
        previous = merged.get(variable.name)
        if previous is None or not variable.is_default:
            merged[variable.name] = variable
        elif previous.is_removed:
            merged[variable.name] = variable._replace(is_default=False)
    return tuple(merged.values())


def _parse_ini_entry(line: str) -> SessionVariable | None:
    """Parse `FLAG:NAME=VALUE`, where the flags are `D` (default), `R` (raw) and `U` (unset)."""
    prefix, separator, value = line.partition("=")
    *flags, name = (part.strip() for part in prefix.split(":"))
    flags = [flag.upper() for flag in flags]
    if not name or line.startswith(("#", ";")) or not (separator or "U" in flags):
        return None
    if "U" in flags:
        return SessionVariable(name, None, is_removed=True)
    constant = _evaluate(value.strip(), is_template="R" not in flags)
    return SessionVariable(name, constant, is_default="D" in flags)


def _evaluate(value: str, *, is_template: bool) -> str | None:
    """Return `value`, or None if it is a template that may refer to other variables."""
    return None if is_template and ("{" in value or "}" in value) else value


def _split_lines(value: object) -> list[str]:
    """Return the items of a `linelist` option, which is a list or a multi-line string."""
    items = value.splitlines() if isinstance(value, str) else value
    if not isinstance(items, list):
        return []
    return [item.strip() for item in items if isinstance(item, str) and item.strip()]


def _is_true(value: object) -> bool:
    return str(value).lower() in ("1", "on", "t", "true", "y", "yes")
