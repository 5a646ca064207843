"""The entry point of `envlint-lsp`."""

import argparse
import gc
import signal
import sys

from envlint import __version__
from envlint._base.trial_edits import recover_trial_edits
from envlint._lsp.client_process import exit_with_process


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="envlint-lsp", description="envlint's language server, on standard input and output."
    )
    parser.add_argument("--version", action="store_true", help="print it, if the server can start")
    parser.add_argument("--stdio", action="store_true", help="accepted because clients pass it")
    parser.add_argument(
        "--clientProcessId", type=int, metavar="PID", help="exit when this process has ended"
    )
    arguments = parser.parse_args()
    try:
        from envlint._lsp.server import create_server  # eager, to detect a missing extra
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("pygls", "lsprotocol"):
            raise
        print(
            "envlint-lsp: error: the language server needs pygls 3 or later. Install"
            ' flake8-envlint with its `lsp` extra, or run: python -m pip install "pygls>=3"',
            file=sys.stderr,
        )
        return 2
    if arguments.version:
        print(f"envlint-lsp {__version__}")
        return 0
    for message in recover_trial_edits(["."]):
        print(f"envlint-lsp: {message}", file=sys.stderr)
    if arguments.clientProcessId:
        exit_with_process(arguments.clientProcessId)
    # On Ctrl-C, pygls would wait for more input. There is no state to save, so exit at once.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    server = create_server()
    gc.freeze()  # Exclude lsprotocol's many classes from garbage collections.
    try:
        server.start_io()
    finally:
        server.scheduler.worker.stop()
    return 0 if server.was_shut_down else 1  # as the LSP specification requires
