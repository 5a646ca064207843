"""The flake8 plugin. flake8 loads it on every run, so it imports the checker on first use."""

import atexit
import os
import re
import time
from collections.abc import Iterator
from typing import ClassVar
lazy from argparse import Namespace

from envlint import __version__
lazy from envlint._base.baseline import Baseline
lazy from envlint._base.disk import read_bytes
lazy from envlint._base.errors import SettingsError
lazy from envlint._base.findings import Finding
lazy from envlint._base.printable import escape_unprintable
lazy from envlint._base.rules import RULES, RuleCode
lazy from envlint._base.source import DecodeError, decode_source
lazy from envlint._facade import CheckTarget, FileResult, ResultCache, Workspace
lazy from envlint._settings.load import SettingsLoader, are_shortcuts_enabled
lazy from envlint._settings.model import Settings
lazy from envlint._settings.options import SettingsLayer


class Plugin:
    name = "flake8-envlint"
    version = __version__
    _run: ClassVar[_Flake8Run | None] = None

    def __init__(self, tree: object, filename: str, lines: list[str]) -> None:
        self._filename = filename
        self._lines = lines

    @classmethod
    def parse_options(cls, options: Namespace) -> None:
        Plugin._run = _Flake8Run(
            selected_codes=[*(options.select or ()), *(options.extend_select or ())],
            stdin_name=options.stdin_display_name if "-" in options.filenames else None,
            disable_noqa=options.disable_noqa,
        )

    def run(self) -> Iterator[tuple[int, int, str, type[Plugin]]]:
        try:
            run = Plugin._run or _Flake8Run([], None, disable_noqa=False)
            findings = run.check_file(self._filename, "".join(self._lines))
            reports = [
                (finding.line, finding.column - 1, f"{finding.code} {finding.message}")
                for finding in findings
            ]
        except Exception as error:  # an exception would abort the flake8 run
            reports = [(1, 0, f"ENV901 not analyzed: internal error: {error!r}")]
        for line, column, text in reports:
            yield line, column, escape_unprintable(text), Plugin


class _Flake8Run:
    """The settings, checkers, caches and baselines that the files of one flake8 run share."""

    def __init__(
        self, selected_codes: list[str], stdin_name: str | None, disable_noqa: bool
    ) -> None:
        # flake8 filters by prefix afterwards. A rule that is off by default needs its full code.
        opt_in_codes = [
            code for code in selected_codes if code in RULES and not RULES[code].is_default
        ]
        self._loader = SettingsLoader(
            overrides=[SettingsLayer({"extend-select": opt_in_codes}, os.curdir)]
        )
        self._isolated_loader = SettingsLoader(isolated=True)
        self._stdin_name = stdin_name
        self._disable_noqa = disable_noqa
        self._start_time_ns = time.time_ns()
        self._workspace = Workspace(
            shortcuts=are_shortcuts_enabled(), plans_fixes=False, certain_only=False
        )
        self._cache_directory = os.environ.get("ENVLINT_CACHE_DIR")
        self._caches: dict[Settings, ResultCache] = {}
        self._new_results: dict[Settings, dict[str, FileResult]] = {}
        self._baselines: dict[str, Baseline] = {}

    def check_file(self, filename: str, text: str) -> list[Finding]:
        path = os.path.abspath(filename)
        try:
            if filename == self._stdin_name and filename in ("stdin", "-"):
                path, settings = self._loader.load_for_unnamed_source()
            else:
                settings = self._loader.load_for_file(path)
            if not self._should_check(settings, path, text):
                return []
            baseline = self._get_baseline(settings)
        except SettingsError as error:
            if not self._should_check(self._isolated_loader.load_for_file(path), path, text):
                return []
            return [Finding(path, 1, 1, 1, 1, RuleCode.NOT_ANALYZED, f"not analyzed: {error}")]
        checker = self._workspace.get_checker(settings)
        if self._disable_noqa:
            text = re.sub(r"(?i)(#\s*(?:(?:flake8|ruff)\s*[:=]\s*)?)noqa", r"\1----", text)
        if filename == self._stdin_name:
            checker.overlay_source(path, text)
        if filename != self._stdin_name and self._workspace.shortcuts and _is_on_disk(path, text):
            findings = self._check_with_cache(CheckTarget(path, settings))
        else:
            findings = checker.check(path, _read_if_undecodable(path, text) or text).findings
        return findings if baseline is None else baseline.filter_visible(findings)

    def _check_with_cache(self, target: CheckTarget) -> list[Finding]:
        """Return the findings of `target` from the command's cache, or else by checking it."""
        path, settings = target
        if settings not in self._caches:
            self._caches[settings] = self._load_cache(settings)
        result = self._caches[settings].get_result(path)
        if result is None:
            if not self._new_results:  # flake8 has no hook for the end of a run.
                atexit.register(self._save_new_results)
            result = self._workspace.check_file(target)
            self._new_results.setdefault(settings, {})[path] = result
        return result.findings

    def _save_new_results(self) -> None:
        for settings, results in self._new_results.items():
            if os.path.isdir(settings.root):
                cache = self._load_cache(settings)  # Another worker may have written it meanwhile.
                for path, result in results.items():
                    if cache.get_result(path) is None:
                        cache.store_result(path, result)
                cache.save()

    def _load_cache(self, settings: Settings) -> ResultCache:
        checker = self._workspace.get_checker(settings)
        return ResultCache(settings, checker, self._cache_directory, self._start_time_ns)

    def _should_check(self, settings: Settings, path: str, text: str) -> bool:
        """Return whether `path` passes the prefilter and is not excluded by `extend-exclude`."""
        checker = self._workspace.get_checker(settings)
        return checker.prefilter(path, text).needs_analysis and not settings.matches_patterns(
            path, settings.extend_exclude
        )

    def _get_baseline(self, settings: Settings) -> Baseline | None:
        if settings.baseline is None:
            return None
        if settings.baseline not in self._baselines:
            self._baselines[settings.baseline] = Baseline(settings.baseline)
        return self._baselines[settings.baseline]


def _is_on_disk(path: str, text: str) -> bool:
    """Return whether the file at `path` has `text`, in which flake8 has normalized the newlines."""
    try:
        return re.sub(r"\r\n?", "\n", decode_source(read_bytes(path))) == text
    except OSError, DecodeError:
        return False


def _read_if_undecodable(path: str, text: str) -> bytes | None:
    """Return the bytes of `path` if Python cannot decode them, else None.

    flake8 falls back to Latin-1 for such a file. Checking its bytes reports ENV901, as the command
    does.
    """
    if not text.isascii():
        try:
            decode_source(data := read_bytes(path))
        except DecodeError:
            return data
        except OSError:
            pass  # the lines did not come from a file
    return None
