"""The worker process. It reads pickled calls from stdin, and writes their replies to stdout."""

import gc
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from envlint._base.errors import INTERRUPT_FLAG, Interrupted
from envlint._facade import defer_libcst_initialization
from envlint._lsp.disk_monitor import DiskMonitor
from envlint._lsp.session import AnalysisSession, Buffer

type Call = tuple[dict[str, Buffer | None], Callable[..., Any], tuple[Any, ...]]
"""The changed buffers by URI, a method of `AnalysisSession`, and its arguments."""


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches the whole process group.
    gc.set_threshold(50_000, 20, 100)  # Syntax trees are many small, long-lived objects.
    defer_libcst_initialization()
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    calls: SimpleQueue[Call] = SimpleQueue()
    threading.Thread(target=_read_calls, args=(calls,), daemon=True).start()
    monitor = DiskMonitor()
    monitor.install_audit_hook()
    session = AnalysisSession(monitor)
    while True:
        buffer_changes, method, arguments = calls.get()
        session.update_buffers(buffer_changes)
        try:
            result = method(session, *arguments)
        except Interrupted:
            result = None
        pickle.dump((result, session.disk_change_count), replies)
        replies.flush()


def _read_calls(calls: SimpleQueue[Call]) -> None:
    """Put each message into `calls`, except None, which interrupts the running call."""
    # Not `sys.stdin`, whose lock this thread would hold while a crashed process shuts down.
    with open(os.dup(sys.stdin.fileno()), "rb") as messages:
        while True:
            try:
                call = pickle.load(messages)
            except EOFError, pickle.UnpicklingError:
                os._exit(0)  # The server has exited. There is no state to save.
            INTERRUPT_FLAG.is_requested = call is None
            if call is not None:
                calls.put(call)


if __name__ == "__main__":
    main()
