"""What fixed code must conform to, from the settings of the linters and of the package."""

import os
import re
from contextlib import suppress

from envlint._base.errors import SettingsError
from envlint._settings.config_files import ConfigFiles, TomlTable, get_table
from envlint._settings.model import CodeStyle

_FLAKE8_LINE_LENGTH = 79
_PYTHON_2_PATTERN = re.compile(
    r"""(?m)^[^#\n]*(Programming Language :: Python :: 2|python_requires\s*=\s*["']>=\s*2)"""
)
_TOOL_LISTS = (".pre-commit-config.yaml", "tox.ini", "pyproject.toml", "noxfile.py", "Makefile")
_ISORT_FLAGS = ("force-single-line", "force-sort-within-sections", "no-sections", "from-first")
_ISORT_LISTS = ("known-first-party", "known-third-party")


def load_code_style(
    ruff_tables: list[TomlTable], project_directory: str, files: ConfigFiles
) -> CodeStyle:
    """Read the style of the project. `ruff_tables` are its ruff configurations, nearest first."""
    pyproject = files.read_toml_if_valid(os.path.join(project_directory, "pyproject.toml"))
    isort = _read_tool_settings("isort", pyproject, project_directory, files)
    for table in reversed(ruff_tables):
        isort |= get_table(table, "lint", "isort")
    source_roots = [project_directory, os.path.join(project_directory, "src")]
    return CodeStyle(
        line_length=_find_line_length(pyproject, ruff_tables, project_directory, files),
        oldest_python=_find_oldest_python(pyproject, ruff_tables, project_directory, files)
        or CodeStyle().oldest_python,
        ruff_settings=repr(ruff_tables) if ruff_tables else "",
        isort_settings=(
            f"src = {_format_toml_array(source_roots)}",
            *(
                f"lint.isort.{key} = true"
                for key in _ISORT_FLAGS
                if str(isort.get(key)).lower() == "true"
            ),
            *(
                f"lint.isort.{key} = {_format_toml_array(_split_list(isort[key]))}"
                for key in _ISORT_LISTS
                if key in isort
            ),
        ),
    )


def _format_toml_array(strings: list[str]) -> str:
    """Return `strings` as a TOML array. `json.dumps` would add its import to every run."""
    escaped = (
        re.sub(r'["\\\x00-\x1f\x7f]', lambda match: f"\\u{ord(match[0]):04x}", string)
        for string in strings
    )
    return "[" + ", ".join(f'"{string}"' for string in escaped) + "]"


def _read_tool_settings(
    tool: str, pyproject: TomlTable, project_directory: str, files: ConfigFiles
) -> TomlTable:
    """Return the settings of `tool` from its usual files, with hyphens in their keys."""
    settings = dict(get_table(pyproject, "tool", tool))
    sections = [("tox.ini", tool), ("setup.cfg", tool), (f".{tool}", tool)]
    for name, section in [*sections, (f".{tool}.cfg", "settings")]:
        with suppress(SettingsError):  # The tool reports the faults of its own configuration.
            settings |= files.read_ini_section(os.path.join(project_directory, name), section) or {}
    return {key.replace("_", "-"): value for key, value in settings.items()}


def _split_list(value: object) -> list[str]:
    """Return the names in a TOML array, or in an INI value with separators and comments."""
    return re.findall(r"[\w.]+", re.sub(r"#.*", "", str(value)))


def _find_line_length(
    pyproject: TomlTable, ruff_tables: list[TomlTable], project_directory: str, files: ConfigFiles
) -> int:
    """Return the longest line that the project's formatter and linters all accept."""
    default = CodeStyle().line_length
    texts = (files.read_text(os.path.join(project_directory, name)) for name in _TOOL_LISTS)
    text = " ".join(texts)
    tools = {
        name for name in ("black", "ruff", "flake8") if re.search(rf"{name}\b(?<!\w{name})", text)
    }
    black = get_table(pyproject, "tool", "black")
    lengths = [table.get("line-length") for table in ruff_tables]
    lengths += [black.get("line-length"), black.get("line_length")]
    valid_lengths = (length for length in lengths if type(length) is int and length > 0)
    has_formatter = bool(ruff_tables or tools & {"black", "ruff"})
    limits = [next(valid_lengths, default)] if has_formatter else []
    for linter in ("flake8", "pycodestyle"):
        settings = _read_tool_settings(linter, pyproject, project_directory, files)
        ignored = _split_list(f"{settings.get('ignore')}\n{settings.get('extend-ignore')}")
        if not any("E501".startswith(code) for code in ignored):
            if (length := str(settings.get("max-line-length"))).isdecimal() and int(length):
                limits.append(int(length))
            elif not has_formatter and (settings or linter in tools):
                limits.append(_FLAKE8_LINE_LENGTH)
    return min(limits, default=default)


def _find_oldest_python(
    pyproject: TomlTable, ruff_tables: list[TomlTable], project_directory: str, files: ConfigFiles
) -> tuple[int, int] | None:
    """Return the oldest Python version that the project declares support for, or None."""
    declared = [
        get_table(pyproject, "project").get("requires-python"),
        get_table(pyproject, "tool", "poetry", "dependencies").get("python"),
    ]
    setup_cfg = files.read_text(os.path.join(project_directory, "setup.cfg"))
    if "python_requires" in setup_cfg:
        declared += re.findall(r"(?m)^python_requires\s*[=:]\s*(.*)", setup_cfg)
    versions = [
        version
        for specifier in declared
        if isinstance(specifier, str)
        for alternative in specifier.split("|")
        if (version := _parse_lower_bound(alternative))
    ]
    target = next(
        (table["target-version"] for table in ruff_tables if "target-version" in table), None
    )
    if isinstance(target, str) and target.startswith("py3") and target[3:].isdecimal():
        versions.append((3, int(target[3:])))
    if versions:
        return min(versions)
    # A project that still runs on Python 2 often says so only in a classifier.
    metadata = setup_cfg + files.read_text(os.path.join(project_directory, "setup.py"))
    return (2, 7) if _PYTHON_2_PATTERN.search(metadata) else None


def _parse_lower_bound(specifier: str) -> tuple[int, int] | None:
    clauses = re.findall(r"([<>=!~^]*)\s*(\d+)(?:\.(\d+))?[\w.*]*", specifier)
    bounds = [
        (int(major), int(minor or 0))
        for operator, major, minor in clauses
        if not operator.startswith(("<", "!"))
    ]
    return max(bounds, default=None)
