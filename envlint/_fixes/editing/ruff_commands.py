"""Run envlint's own copy of ruff on text in memory, to format it, sort its imports or lint it."""

import json
import os
import re
import subprocess
from functools import lru_cache

lazy import ruff  # type: ignore[import-untyped]

from envlint._settings.model import CodeStyle

TAB_WIDTH = 4
_TIMEOUT_SECONDS = 30
_FIX_ONLY = ("check", "--fix-only", "--no-force-exclude")


def format_code(code: str, path: str, style: CodeStyle, indent_unit: str) -> str | None:
    """Return `code` as ruff formats it for the file at `path`, or None if ruff fails.

    The formatter gets explicit settings, because the project may use black, or none at all.
    """
    settings = [
        f"line-length = {style.line_length}",
        f"target-version = 'py3{min(max(style.oldest_python[1], 7), 14)}'",
        f"indent-width = {len(indent_unit.expandtabs(TAB_WIDTH))}",
        f"format.indent-style = '{'tab' if indent_unit == '\t' else 'space'}'",
        "format.quote-style = 'preserve'",
        "format.line-ending = 'lf'",
    ]
    arguments = ("format", "--isolated", *(f"--config={setting}" for setting in settings))
    formatted = _run_ruff(code, path, style, *arguments)
    if formatted and formatted != code and re.search("COM|'ALL'", style.ruff_settings):
        # If the project requires trailing commas, they put each argument on its own line.
        with_commas = _run_ruff(formatted, path, style, *_FIX_ONLY, "--fixable=COM812")
        if with_commas and with_commas != formatted:
            return _run_ruff(with_commas, path, style, *arguments)
    return formatted


def sort_imports(code: str, path: str, style: CodeStyle) -> str | None:
    """Return the import statements `code` in the project's order, or None if ruff fails."""
    arguments = (*_FIX_ONLY, "--select=I001", "--fixable=I001")
    if style.ruff_settings:
        overrides = ("--per-file-ignores=_:I001", "--config=lint.extend-per-file-ignores = {}")
        if sorted_code := _run_ruff(code, path, style, *arguments, *overrides):
            return sorted_code
    # The project has no settings for ruff, or they are for another version of it.
    options = (f"--config={setting}" for setting in style.isort_settings)
    return _run_ruff(code, path, style, *arguments, "--isolated", *options)


def list_violations(code: str, path: str, style: CodeStyle) -> set[str]:
    """Return the rule codes that the project's ruff settings report for `code` at `path`."""
    arguments = ("check", "--no-fix", "--no-fix-only", "--force-exclude", "--output-format=json")
    output = style.ruff_settings and _run_ruff(code, path, style, *arguments)
    return {row["code"] or "" for row in json.loads(output or "[]")}


@lru_cache(maxsize=64)
def _run_ruff(code: str, path: str, style: CodeStyle, *arguments: str) -> str | None:
    """Return ruff's output for `code`, or None. `style` is part of the cache key."""
    # A variable such as RUFF_OUTPUT_FILE would redirect the result, and overwrite that file.
    environ = {name: value for name, value in os.environ.items() if not name.startswith("RUFF_")}
    try:
        command = [ruff.find_ruff_bin(), *arguments, "--no-cache", "--quiet"]
        command.append(f"--stdin-filename={path}")
        process = subprocess.run(
            command, input=code.encode(), capture_output=True, env=environ, timeout=_TIMEOUT_SECONDS
        )
        return process.stdout.decode() if process.returncode in (0, 1) else None
    except OSError, ValueError, subprocess.SubprocessError:
        return None
