"""Read pytest's options from the configuration file that pytest would select."""

import os
import re
from collections.abc import Iterable
from functools import partial
from itertools import chain
from typing import NamedTuple
lazy import shlex

from envlint._base.errors import SettingsError, attribute_errors_to
from envlint._settings.config_files import ConfigFiles, TomlTable, get_table
from envlint._settings.model import PytestOptions
from envlint._settings.project_root import PYTEST_FILES, MarkedDirectory
from envlint._settings.session_variables import (
    DJANGO_SETTINGS_VARIABLE,
    find_pytest_env_table,
    find_scripted_django_settings,
    iter_django_variables,
    iter_dotenv_variables,
    iter_pytest_env_variables,
    merge_variables,
)

_REQUIREMENT_PATTERN = r"""(?m)(?:^|["'=])[ \t]*%s(?![\w.])"""
_DEPENDENCY_TOOLS = ("poetry", "pdm", "hatch", "uv", "pixi", "tox", "flit", "rye")


class PytestConfig(NamedTuple):
    path: str
    values: TomlTable


def find_pytest_config(
    marked_directories: tuple[MarkedDirectory, ...], files: ConfigFiles
) -> PytestConfig | None:
    for marked_directory in marked_directories:
        for path in marked_directory.get_marker_paths(PYTEST_FILES):
            values = _read_pytest_section(path, files)
            if values is not None:
                return PytestConfig(path, values)
    return None


def load_pytest_options(
    config: PytestConfig | None,
    project_directory: str,
    marked_directories: tuple[MarkedDirectory, ...],
    files: ConfigFiles,
) -> PytestOptions:
    """Return the options in `config`, and those that the project's other files imply."""
    entry_points = _find_plugin_entry_points(project_directory, files)
    has_dependency = partial(_has_dependency, project_directory, files)
    configured = bool(config or entry_points) or has_dependency("pytest")
    config_path, values = config or (os.path.join(project_directory, "pyproject.toml"), {})
    directory, values = os.path.dirname(config_path), dict(values)

    def get_list(key: str, default: tuple[str, ...] = ()) -> tuple[str, ...]:
        if key not in values:
            return default
        with attribute_errors_to(config_path, key):
            return _split_arguments(values[key], f"{config_path}: {key}")

    def resolve_paths(relative_paths: Iterable[str]) -> tuple[str, ...]:
        return tuple(os.path.normpath(os.path.join(directory, path)) for path in relative_paths)

    addopts = get_list("addopts")
    for override in _get_option_values(addopts, "-o") + _get_option_values(
        addopts, "--override-ini"
    ):
        key, _, values[key] = override.partition("=")
    addopts_plugins = tuple(
        name for name in _get_option_values(addopts, "-p") if not name.startswith("no:")
    )
    env_table = find_pytest_env_table(marked_directories, files)
    variables = merge_variables(
        chain(
            iter_dotenv_variables(
                values | (env_table or {}),
                _get_option_values(addopts, "--envfile"),
                directory,
                files,
                partial(has_dependency, "pytest-dotenv"),
            ),
            iter_pytest_env_variables(values, env_table),
            iter_django_variables(
                values, _get_option_values(addopts, "--ds"), _get_option_values(addopts, "--dc")
            ),
        )
    )
    values_by_name = {variable.name: variable.value for variable in variables}
    defaults = PytestOptions()
    return PytestOptions(
        python_files=get_list("python_files", defaults.python_files),
        python_classes=get_list("python_classes", defaults.python_classes),
        python_functions=get_list("python_functions", defaults.python_functions),
        testpaths=resolve_paths(get_list("testpaths")),
        pythonpath=resolve_paths(get_list("pythonpath")),
        usefixtures=get_list("usefixtures"),
        norecursedirs=get_list("norecursedirs"),
        ignore=resolve_paths(_get_option_values(addopts, "--ignore")),
        ignore_glob=resolve_paths(_get_option_values(addopts, "--ignore-glob")),
        plugins=tuple(dict.fromkeys(addopts_plugins + entry_points)),
        session_variables=variables,
        django_settings_module=values_by_name.get(DJANGO_SETTINGS_VARIABLE)
        or find_scripted_django_settings(project_directory, files),
        configured=configured,
        is_nose_only=not configured
        and any(map(has_dependency, ("nose", "nose2", "pynose", "nosetests"))),
    )


def _read_pytest_section(path: str, files: ConfigFiles) -> TomlTable | None:
    """Return pytest's options in `path`, or None if that file does not configure pytest."""
    name = os.path.basename(path)
    if name == "pyproject.toml":
        if "pytest" not in files.read_text(path):
            return None
        table = get_table(files.read_toml(path), "tool", "pytest")
        native = {key: value for key, value in table.items() if key != "ini_options"}
        return native or (get_table(table, "ini_options") if table else None)
    if name.endswith(".toml"):
        return get_table(files.read_toml(path), "pytest")
    section = files.read_ini_section(path, "tool:pytest" if name == "setup.cfg" else "pytest")
    return {} if section is None and name.endswith("pytest.ini") else section


def _split_arguments(value: object, error_prefix: str) -> tuple[str, ...]:
    """Return `value`, a list or a shell-quoted string, as a tuple of arguments."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return tuple(value)
    if not isinstance(value, str):
        raise SettingsError(f"{error_prefix} must be a string or a list of strings, not {value!r}")
    if not any(char in value for char in "\"'\\"):
        return tuple(value.split())
    try:
        return tuple(shlex.split(value))
    except ValueError as error:
        raise SettingsError(f"{error_prefix} cannot be split into words: {error}") from None


def _get_option_values(argv: tuple[str, ...], flag: str) -> list[str]:
    """Return each value of `flag` in `argv`, given as `-p name`, `-pname` or `--flag=name`."""
    values = []
    for token, next_token in zip(argv, (*argv[1:], ""), strict=False):
        if token.startswith(flag) and not token.startswith(f"{flag}-"):
            values.append((next_token if token == flag else token[len(flag) :].lstrip("=")).strip())
    return [argument for argument in values if argument]


def _find_plugin_entry_points(project_directory: str, files: ConfigFiles) -> tuple[str, ...]:
    """Return the modules that the project declares as `pytest11` entry points."""
    document = files.read_toml_if_valid(os.path.join(project_directory, "pyproject.toml"))
    targets = [
        *get_table(document, "project", "entry-points", "pytest11").values(),
        *get_table(document, "tool", "poetry", "plugins", "pytest11").values(),
    ]
    for name, pattern in (
        ("setup.cfg", r"(?m)^pytest11\s*=(.*(?:\n[ \t]+.*)*)"),
        ("setup.py", r"""pytest11["']?\s*[:=]\s*[\[(]?([^\])}]*)"""),
    ):
        text = files.read_text(os.path.join(project_directory, name))
        if "pytest11" in text and (match := re.search(pattern, text)):
            targets += re.findall(r"=\s*([\w.]+)", match[1])
    return tuple(target.partition(":")[0].strip() for target in targets if isinstance(target, str))


def _has_dependency(project_directory: str, files: ConfigFiles, package: str) -> bool:
    """Return whether the project lists `package` in its metadata or a requirements file."""
    document = files.read_toml_if_valid(os.path.join(project_directory, "pyproject.toml"))
    declared = [
        get_table(document, "project").get("dependencies"),
        get_table(document, "project", "optional-dependencies"),
        get_table(document, "dependency-groups"),
        *(get_table(document, "tool", tool) for tool in _DEPENDENCY_TOOLS),
    ]
    names = ["setup.py", "setup.cfg", "tox.ini", "noxfile.py", "Pipfile"]
    for directory in ("", "requirements", "tests", "test"):
        try:
            listing = os.listdir(os.path.join(project_directory, directory))
        except OSError:
            continue  # Most projects lack some of these directories.
        names += [
            os.path.join(directory, name)
            for name in listing
            if name.endswith((".txt", ".in")) and "requirements" in directory + name
        ]
    paths = (os.path.join(project_directory, name) for name in names)
    texts = [repr(declared), *(files.read_text(path) for path in paths if os.path.isfile(path))]
    return any(
        package in text and re.search(_REQUIREMENT_PATTERN % package, text) for text in texts
    )
