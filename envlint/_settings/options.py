"""Validate envlint's options from each source, and merge them into `Settings`."""

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple
lazy from difflib import SequenceMatcher

from envlint._base.errors import SettingsError, attribute_errors_to
from envlint._base.rules import RULES
from envlint._settings.config_files import TomlTable
from envlint._settings.model import Settings
from envlint._settings.patterns import find_pattern_error, rebase_pattern

_SELECTOR_KEYS = ("select", "extend-select", "ignore")
_PATTERN_KEYS = ("extend-exclude", "extend-test-files")
_NAME_KEYS = ("guards", "writers", "allow")
_PATH_KEYS = ("baseline", "venv", "extend")
SETTING_KEYS = (
    *_SELECTOR_KEYS,
    "per-file-ignores",
    *_PATTERN_KEYS,
    *_NAME_KEYS,
    "unsafe-fixes",
    *_PATH_KEYS,
)


class SettingsLayer(NamedTuple):
    """Validated options from one file or from the command line."""

    values: TomlTable
    directory: str
    """The directory that the paths and patterns in `values` are relative to."""


def validate_layer(table: object, origin: str, directory: str) -> SettingsLayer:
    """Return `table` as a layer, or raise a `SettingsError` that names `origin` and the key."""
    if not isinstance(table, dict):
        raise SettingsError(f"{origin}: [tool.envlint] must be a table", origin)
    for key, value in table.items():
        with attribute_errors_to(origin, key):
            _validate_option(key, value, origin)
    return SettingsLayer(table, directory)


def _validate_option(key: str, value: object, origin: str) -> None:
    error_prefix = f"{origin}: {key}"
    if key in _SELECTOR_KEYS:
        check_selectors(_validate_strings(value, error_prefix), error_prefix)
    elif key in _PATTERN_KEYS:
        check_patterns(_validate_strings(value, error_prefix), error_prefix)
    elif key == "writers":
        _check_dotted_names(_validate_strings(value, error_prefix), error_prefix)
    elif key in _NAME_KEYS:
        _validate_strings(value, error_prefix)
    elif key in _PATH_KEYS:
        if not isinstance(value, str) or not value or "\0" in value:
            raise SettingsError(f"{error_prefix} must be a path in a string, not {value!r}")
    elif key == "unsafe-fixes":
        if not isinstance(value, bool):
            raise SettingsError(f"{error_prefix} must be true or false, not {value!r}")
    elif key == "per-file-ignores":
        if not isinstance(value, dict):
            raise SettingsError(f"{error_prefix} must be a table of patterns and lists of codes")
        check_patterns(value, error_prefix)
        for pattern, codes in value.items():
            check_selectors(_validate_strings(codes, f"{error_prefix}: {pattern!r}"), error_prefix)
    else:
        raise SettingsError(
            f"{origin}: unknown setting {key!r}; {suggest_choice(key, SETTING_KEYS)}"
        )


def check_selectors(selectors: Iterable[str], error_prefix: str) -> None:
    for selector in selectors:
        if selector != "ALL" and not (selector.startswith("ENV") and _expand_selector(selector)):
            raise SettingsError(
                f"{error_prefix}: unknown code {selector!r}; {suggest_code(selector)}"
            )


def check_patterns(patterns: Iterable[str], error_prefix: str) -> None:
    for pattern in patterns:
        if error := find_pattern_error(pattern):
            raise SettingsError(f"{error_prefix}: cannot use the pattern {pattern!r}: {error}")


def _check_dotted_names(names: Iterable[str], error_prefix: str) -> None:
    for name in names:
        if "." not in name or not all(part.isidentifier() for part in name.split(".")):
            raise SettingsError(
                f"{error_prefix}: {name!r} is not a dotted name, such as 'kit.load_env'"
            )


def suggest_code(word: str) -> str:
    for rule in RULES.values():
        if word.lower() == rule.name:
            return f"did you mean {rule.code!r}?"
    return suggest_choice(word.upper(), list(RULES))


def suggest_choice(word: str, choices: Sequence[str]) -> str:
    """Return a hint with the choice closest to the misspelled `word`, or with all `choices`."""

    def compute_similarity(choice: str) -> float:
        return SequenceMatcher(None, word, choice).ratio()

    best = max(choices, key=compute_similarity)
    if compute_similarity(best) >= 0.6:
        return f"did you mean {best!r}?"
    return f"choose from {', '.join(choices)}"


def merge_layers(root: str, directory: str, layers: Sequence[SettingsLayer]) -> Settings:
    """Merge `layers` into settings whose patterns are relative to `directory`.

    Later layers take precedence. As in ruff, `extend-` options accumulate and the others replace.
    """
    enabled = {code for code, rule in RULES.items() if rule.is_default}
    settings = Settings(
        root, frozenset(), config_directory=None if directory == root else directory
    )
    for layer in layers:
        values = layer.values
        enabled = _apply_selectors(enabled, values)
        if "per-file-ignores" in values:
            ignores = tuple(
                (
                    rebase_pattern(pattern, layer.directory, directory),
                    frozenset().union(*map(_expand_selector, codes)),
                )
                for pattern, codes in values["per-file-ignores"].items()
            )
            settings = settings._replace(per_file_ignores=ignores)
        excluded, tests = (
            tuple(
                rebase_pattern(pattern, layer.directory, directory)
                for pattern in values.get(key, ())
            )
            for key in _PATTERN_KEYS
        )
        settings = settings._replace(
            extend_exclude=settings.extend_exclude + excluded,
            extend_test_files=settings.extend_test_files + tests,
            guards=tuple(values.get("guards", settings.guards)),
            writers=tuple(values.get("writers", settings.writers)),
            allow=tuple(values.get("allow", settings.allow)),
            unsafe_fixes=values.get("unsafe-fixes", settings.unsafe_fixes),
            baseline=_resolve_path(layer, "baseline") or settings.baseline,
            venv=_resolve_path(layer, "venv") or settings.venv,
        )
    return settings._replace(enabled=frozenset(enabled))


def _apply_selectors(inherited: set[str], values: TomlTable) -> set[str]:
    """Return the `inherited` codes after the `select`, `extend-select` and `ignore` in `values`.

    The longer selector takes precedence, and `ignore` does at equal length.
    """
    enabled = set() if "select" in values else set(inherited)
    steps = [
        (0 if selector == "ALL" else len(selector), key == "ignore", selector)
        for key in _SELECTOR_KEYS
        for selector in values.get(key, ())
    ]
    for _, is_ignore, selector in sorted(steps):
        codes = _expand_selector(selector)
        if is_ignore:
            enabled -= codes
        else:
            enabled |= {code for code in codes if RULES[code].is_default or code == selector}
    return enabled


def _expand_selector(selector: str) -> set[str]:
    return {code for code in RULES if selector == "ALL" or code.startswith(selector)}


def _resolve_path(layer: SettingsLayer, key: str) -> str | None:
    if key not in layer.values:
        return None
    path: str = layer.values[key]
    return os.path.normpath(os.path.join(layer.directory, os.path.expanduser(path)))


def _validate_strings(value: object, error_prefix: str) -> list[str]:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return value
    raise SettingsError(f"{error_prefix} must be a list of strings, not {value!r}")
