"""The entry point of `envlint`. It converts every exception to a message and an exit status."""

import gc
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress

from envlint._base.errors import SettingsError, UsageError
from envlint._cli.arguments import is_stdin_filter, parse_arguments
from envlint._cli.terminal import OutputError, OutputStream
from envlint._facade import defer_libcst_initialization
lazy from envlint._base.rules import RULES
lazy from envlint._base.trial_edits import recover_trial_edits
lazy from envlint._cli.run import CheckRun
lazy from envlint._settings.options import suggest_code

_SIGINT_EXIT_STATUS = 130
_DEBUG_HINT = "set ENVLINT_DEBUG=1 to see where"


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status.

    Without `argv`, use `sys.argv` and tune the interpreter for a dedicated process.
    """
    if argv is not None:
        return _run_and_report_errors(argv)
    # Syntax trees are large and long-lived, so frequent garbage collection wastes time.
    # `gc.freeze` skips the collection at exit for the same reason.
    gc.set_threshold(500_000, 20, 100)
    defer_libcst_initialization()
    status = _run_and_report_errors(sys.argv[1:])
    gc.freeze()
    return status


def _run_and_report_errors(argv: Sequence[str]) -> int:
    stderr = OutputStream(sys.stderr)
    try:
        arguments = _parse_or_echo_stdin(argv)
        stderr = OutputStream(sys.stderr, arguments.color)
        return _run_command(arguments, OutputStream(sys.stdout, arguments.color), stderr)
    except (SystemExit, BrokenPipeError) as exit_request:
        # argparse has printed its help, perhaps into a closed pipe.
        with suppress(OutputError):
            OutputStream(sys.stdout).write("")
        return int(exit_request.code or 0) if isinstance(exit_request, SystemExit) else 0
    except KeyboardInterrupt:
        return _SIGINT_EXIT_STATUS
    except Exception as error:
        cause = _describe_expected_error(error)
        if cause is None and os.environ.get("ENVLINT_DEBUG"):
            raise
        with suppress(OutputError):
            stderr.print_error(cause or f"internal error: {error!r}; {_DEBUG_HINT}")
        return 2


def _parse_or_echo_stdin(argv: Sequence[str]) -> Namespace:
    try:
        return parse_arguments(argv)
    except SystemExit as exit_request:
        # An editor replaces its buffer with the output, so a mistyped option would empty it.
        if exit_request.code and is_stdin_filter(argv) and sys.stdin and not sys.stdin.isatty():
            OutputStream(sys.stdout).write_bytes(sys.stdin.buffer.read())
        raise


def _describe_expected_error(error: Exception) -> str | None:
    """Return the message for an `error` that is not a bug in envlint, else None."""
    if isinstance(error, UsageError | SettingsError | OutputError):
        return str(error)
    try:
        os.getcwd()
    except FileNotFoundError:
        return "the working directory does not exist"
    return None


def _run_command(arguments: Namespace, stdout: OutputStream, stderr: OutputStream) -> int:
    if arguments.explain is not None:
        stdout.write(_get_rule_explanation(arguments.explain))
        return 0
    stdin = None
    if arguments.reads_stdin:
        if sys.stdin is None:
            raise UsageError("standard input is closed")
        stdin = sys.stdin.buffer.read()
    stdin_output = stdin if arguments.fix and not arguments.diff else None
    try:
        for message in recover_trial_edits([os.curdir, *arguments.paths]):
            stderr.print_warning(message)
        run = CheckRun(arguments, stdout, stderr, stdin)
        report = run.execute()
        stdin_output = stdin_output and next(iter(report.fixed_contents.values()), stdin_output)
    finally:
        # An editor replaces its buffer with the output, so write it even after an error.
        if stdin_output:
            stdout.write_bytes(stdin_output)
    return run.print_results(report)


def _get_rule_explanation(code_or_name: str) -> str:
    for rule in RULES.values():
        if code_or_name.upper() == rule.code or code_or_name == rule.name:
            return rule.explanation
    raise UsageError(f"--explain: unknown code {code_or_name!r}; {suggest_code(code_or_name)}")
