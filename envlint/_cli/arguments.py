"""Definition and validation of the `envlint` command-line arguments."""

import argparse
import os
import re
from collections.abc import Sequence
from enum import Enum
from functools import partial

from envlint import __version__
from envlint._cli.terminal import ColorMode

_OPTION_PATTERN = r"-[Vehnq]*(j(\d+|auto)?)?|--[a-z-]*(=.*)?"
"""Matches a cluster of the short options, and anything with the form of a long option."""


class OutputFormat(Enum):
    CONCISE = "concise"
    FULL = "full"
    JSON = "json"
    GITHUB = "github"
    SARIF = "sarif"

    @property
    def includes_fixes(self) -> bool:
        """Whether the format prints each finding's fix, so that fixes must be planned."""
        return self is OutputFormat.FULL or self.is_json

    @property
    def is_json(self) -> bool:
        return self in (OutputFormat.JSON, OutputFormat.SARIF)


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Parse `argv`, or exit with status 2 if it is invalid.

    The namespace also gets the derived flags `reads_stdin` and `writes_baseline`.
    """
    parser = _build_parser()
    arguments = parser.parse_intermixed_args(list(map(_disambiguate, argv)))
    arguments.reads_stdin = "-" in arguments.paths or arguments.stdin_filename is not None
    arguments.writes_baseline = arguments.update_baseline or arguments.prune_baseline
    if conflict := _find_conflict(arguments):
        parser.error(conflict)
    arguments.output_format = OutputFormat(arguments.output_format)
    arguments.color = ColorMode(arguments.color)
    return arguments


def _disambiguate(argument: str) -> str:
    """Return `argument` in a form that argparse does not misread.

    pre-commit appends file names without `--`, so an existing file is a path even if it
    starts with `-`. A bare `--add-noqa` must not take the next path as its reason.
    """
    if argument == "--add-noqa":
        return "--add-noqa="
    is_file = argument.startswith("-") and os.path.isfile(argument)
    if is_file and not re.fullmatch(_OPTION_PATTERN, argument):
        return os.path.join(os.curdir, argument)
    return argument


def is_stdin_filter(argv: Sequence[str]) -> bool:
    """Return whether `argv` asks for the fixed standard input on standard output.

    This inspects the raw arguments, so it also works when `argv` cannot be parsed.
    """
    option_names = {argument.partition("=")[0] for argument in argv}
    return (
        "--fix" in option_names
        and "--diff" not in option_names
        and bool(option_names & {"-", "--stdin-filename"})
    )


def _find_conflict(arguments: argparse.Namespace) -> str | None:
    """Return an error message if `arguments` combines incompatible options, else None."""
    if "-" in arguments.paths and len(set(arguments.paths)) > 1:
        return "standard input (-) cannot be checked together with other paths"
    if arguments.reports and arguments.reads_stdin:
        return "--from cannot be used with standard input"
    if arguments.update_baseline and arguments.prune_baseline:
        return "--update-baseline cannot be used with --prune-baseline"
    if arguments.add_noqa is not None:
        incompatible_options = {
            "--fix": arguments.fix,
            "--diff": arguments.diff,
            "--statistics": arguments.statistics,
            "--update-baseline": arguments.update_baseline,
            "--prune-baseline": arguments.prune_baseline,
            "standard input": arguments.reads_stdin,
        }
        if conflict := _describe_conflict("--add-noqa", incompatible_options):
            return conflict
    if arguments.writes_baseline:
        option = "--update-baseline" if arguments.update_baseline else "--prune-baseline"
        incompatible_options = {
            "--certain-only": arguments.certain_only,
            "--fix": arguments.fix,
            "--diff": arguments.diff,
            "--no-baseline": arguments.no_baseline,
            "standard input": arguments.reads_stdin,
        }
        if conflict := _describe_conflict(option, incompatible_options):
            return conflict
    if arguments.statistics and arguments.output_format in ("github", "sarif"):
        return f"--statistics cannot be used with --output-format {arguments.output_format}"
    return None


def _describe_conflict(option: str, incompatible_options: dict[str, bool]) -> str | None:
    names = [name for name, is_set in incompatible_options.items() if is_set]
    return f"{option} cannot be used with {names[0]}" if names else None


def _parse_reason(text: str) -> str:
    if not text.isprintable():
        raise argparse.ArgumentTypeError(f"expected one line of printable text, not {text!r}")
    return text


def _split_commas(text: str) -> list[str]:
    # A comma within braces is part of a pattern, as in `*.{py,pyi}`.
    return [item.strip() for item in re.split(r",(?![^{]*\})", text) if item.strip()]


def _parse_codes(text: str) -> list[str]:
    # An unset variable in `--select "$CODES"` would otherwise disable every rule.
    if codes := _split_commas(text):
        return codes
    raise argparse.ArgumentTypeError(f"expected codes, not {text!r}")


def _parse_job_count(text: str) -> int | None:
    """Parse the value of `--jobs`. Return None for `auto`."""
    if text != "auto" and not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"expected a number above 0 or 'auto', not {text!r}")
    return None if text == "auto" else int(text)


def _parse_path(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("expected a path, not an empty string")
    return text


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="envlint",
        usage="%(prog)s [OPTIONS] [PATH ...]",
        description="Find and fix tests that leak environment variables or the working directory.",
        epilog="Exit status: 0 clean or all fixed; 1 findings or a diff to show; 2 an error.",
        allow_abbrev=False,
        # Without `width`, argparse imports shutil and the compression modules on every run.
        formatter_class=partial(argparse.HelpFormatter, width=80),
    )
    parser.add_argument(
        "paths",
        nargs="*",
        metavar="PATH",
        help="files and directories to check, or - for standard input (default: .)",
    )
    parser.add_argument("-V", "--version", action="version", version=f"envlint {__version__}")
    parser.add_argument("--explain", metavar="CODE", help="print a rule's documentation")
    parser.add_argument(
        "--from",
        dest="reports",
        action="append",
        type=_parse_path,
        metavar="REPORT",
        help="add the leaks in a report of `pytest --envlint-json`; may be given more than once",
    )

    add_argument = parser.add_argument_group("fixes").add_argument
    add_argument("--fix", action="store_true", help="apply the safe fixes")
    add_argument(
        "--unsafe-fixes",
        action=argparse.BooleanOptionalAction,
        help="include fixes that may break a test that depends on a leak",
    )
    add_argument("--diff", action="store_true", help="print the fixes as a diff and write nothing")
    add_argument(
        "--add-noqa",
        nargs="?",
        type=_parse_reason,
        metavar="=REASON",
        help="add a `# noqa` comment, with the optional reason, to each line that has a finding",
    )

    add_argument = parser.add_argument_group("rules").add_argument
    for flag, help_text in (
        ("--select", "report only these codes or prefixes, separated by commas"),
        ("--extend-select", "also report these codes"),
        ("--ignore", "do not report these codes"),
    ):
        add_argument(flag, action="extend", type=_parse_codes, metavar="CODES", help=help_text)
    add_argument(
        "--certain-only",
        action="store_true",
        help="omit leaks that need a preset variable or a failure",
    )

    add_argument = parser.add_argument_group("files and settings").add_argument
    add_argument(
        "--extend-exclude",
        action="extend",
        type=_split_commas,
        metavar="PATTERNS",
        help="skip these files and directories too",
    )
    add_argument("--force-exclude", action="store_true", help="apply exclusions to named paths too")
    add_argument(
        "--stdin-filename",
        type=_parse_path,
        metavar="PATH",
        help="check standard input as the content of this file",
    )
    add_argument(
        "--config",
        action="append",
        metavar="FILE",
        help="a TOML file of settings, or one setting as 'KEY = VALUE'",
    )
    add_argument("--isolated", action="store_true", help="ignore [tool.envlint]")

    add_argument = parser.add_argument_group("output").add_argument
    add_argument(
        "--output-format",
        choices=[output_format.value for output_format in OutputFormat],
        default="concise",
        help="default: concise",
    )
    add_argument(
        "--color",
        choices=[color.value for color in ColorMode],
        default="auto",
        help="default: auto, which obeys NO_COLOR",
    )
    add_argument("--statistics", action="store_true", help="count the findings by code")
    add_argument("-q", "--quiet", action="store_true", help="print no summary and no progress")
    add_argument("-e", "--exit-zero", action="store_true", help="exit 0 even with findings")
    add_argument("--exit-non-zero-on-fix", action="store_true", help="exit 1 if a file was fixed")

    add_argument = parser.add_argument_group("baseline").add_argument
    add_argument(
        "--baseline",
        type=_parse_path,
        metavar="FILE",
        help="hide the findings listed in this file (default: envlint-baseline.json, if it exists)",
    )
    add_argument(
        "--update-baseline", action="store_true", help="write the current findings to the baseline"
    )
    add_argument(
        "--prune-baseline",
        action="store_true",
        help="remove the entries that no longer apply, add none, and exit 1 if the file changed",
    )
    add_argument("--no-baseline", action="store_true", help="show and fix hidden findings too")

    add_argument = parser.add_argument_group("speed").add_argument
    add_argument(
        "-j",
        "--jobs",
        type=_parse_job_count,
        metavar="N",
        help="number of processes (default: auto)",
    )
    add_argument("-n", "--no-cache", action="store_true", help="neither read nor write the cache")
    add_argument(
        "--cache-dir",
        type=_parse_path,
        metavar="DIR",
        help="default: $ENVLINT_CACHE_DIR, or .envlint_cache in the project's root",
    )
    return parser
