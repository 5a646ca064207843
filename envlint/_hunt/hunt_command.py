"""The `envlint-hunt` command line."""

import argparse
import io
import os
import random
import signal
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

lazy from envlint._base.install_command import format_install_command
lazy from envlint._hunt.session import run_session

_EXIT_BROKEN_PIPE = 141  # 128 + SIGPIPE, as a shell reports it


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe on Windows is often cp1252
    try:
        try:
            return _run_command(_parse_arguments(list(sys.argv[1:] if argv is None else argv)))
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes on exit
        return _EXIT_BROKEN_PIPE


def _run_command(options: argparse.Namespace) -> int:
    if missing := [name for name in ("pytest", "rich") if find_spec(name) is None]:
        print(
            f"envlint-hunt needs {' and '.join(missing)}: install flake8-envlint with its `hunt` "
            f"extra, or run `{format_install_command(sys.executable, missing)}`",
            file=sys.stderr,
        )
        return 2
    # pytest runs in its own session and does not receive these signals. Convert them to
    # KeyboardInterrupt, whose handler terminates pytest.
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"):
        signal_number = getattr(signal, name, None)
        if signal_number and (
            name == "SIGINT" or signal.getsignal(signal_number) == signal.SIG_DFL
        ):
            signal.signal(signal_number, signal.default_int_handler)
    return run_session(options)


def _parse_arguments(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="envlint-hunt",
        usage="%(prog)s [--runs N] [--seed S] [--each-file | --failing-test ID] [--from REPORT] "
        "[-- PYTEST_ARGS]\n       %(prog)s --fix [-- PYTEST_ARGS]",
        description="Run the tests in several orders, find those whose outcome depends on the "
        "order, and print a pytest command that fails every time.",
        epilog="Exit status: 0 if nothing depends on the order, 1 if something does, 2 if pytest "
        "could not run. With --fix: 0 if no leak is left, 1 if one is.",
    )
    parser.add_argument(
        "--runs",
        type=_parse_count,
        metavar="N",
        help="number of shuffles (default: 5); with --from, of replays (default: 1)",
    )
    parser.add_argument(
        "--seed",
        type=int,
        metavar="S",
        default=random.randrange(100_000),
        help="seed of the first shuffle; the next ones count up (default: random)",
    )
    mode_group = parser.add_mutually_exclusive_group()
    mode_group.add_argument("--each-file", action="store_true", help="also run each file alone")
    mode_group.add_argument(
        "--failing-test", metavar="ID", help="explain only this test, in as few runs as possible"
    )
    mode_group.add_argument(
        "--fix",
        action="store_true",
        help="fix the leaks that the linter and a run find, and keep the edits that break no test",
    )
    parser.add_argument(
        "--from",
        dest="report",
        type=Path,
        metavar="REPORT",
        help="replay just the order that failed in this --envlint-json report",
    )
    separator_index = arguments.index("--") if "--" in arguments else len(arguments)
    options, unknown = parser.parse_known_args(arguments[:separator_index])
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)} (pytest's go after `--`)")
    if options.fix and (options.report or options.runs is not None):
        parser.error("--fix runs the suite in its usual order, and takes no --from or --runs")
    options.hunt_args, options.pytest_args = (
        arguments[:separator_index],
        arguments[separator_index + 1 :],
    )
    return options


def _parse_count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected 0 or more, not {text!r}")
    return int(text)
