"""Run a function on a large stack, since LibCST and the analysis recurse on nested code."""

import gc
import sys
import threading
from collections.abc import Callable

from envlint._syntax.limits import ResourcesExhausted

_STACK_BYTES = (12 if sys.platform == "win32" else 48) * 1024 * 1024
"""LibCST's parser needs up to 6 MB within the limits, and recursion through C code the rest.

The stack is smaller on Windows, which commits the memory instead of only reserving it.
"""
_THREAD_NAME = "envlint-analysis"
_RECURSION_LIMIT = 30_000
_ALLOCATIONS_PER_COLLECTION = 200_000
"""Syntax trees are large and long-lived, so the default threshold causes useless collections."""
_RESERVED_FRAME_SLOTS = 2**16


class _InterpreterLimits:
    """Raises the process-wide recursion limit and GC threshold while any deep-stack thread runs.

    Threads can overlap, so the first one saves the host's values and the last restores them.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread_count = 0
        self._saved_values = sys.getrecursionlimit(), gc.get_threshold()

    def acquire(self) -> None:
        with self._lock:
            if self._thread_count == 0:
                limit, thresholds = self._saved_values = sys.getrecursionlimit(), gc.get_threshold()
                sys.setrecursionlimit(max(limit, _RECURSION_LIMIT))
                if thresholds[0]:  # 0 disables collection
                    gc.set_threshold(max(thresholds[0], _ALLOCATIONS_PER_COLLECTION))
            self._thread_count += 1

    def release(self) -> None:
        with self._lock:
            self._thread_count -= 1
            if self._thread_count == 0:
                limit, thresholds = self._saved_values
                sys.setrecursionlimit(limit)
                gc.set_threshold(*thresholds)

    def start_thread(self, thread: threading.Thread) -> None:
        """Start `thread` with a stack of `_STACK_BYTES`, which is also a process-wide setting."""
        with self._lock:
            original_size = threading.stack_size(_STACK_BYTES)
            try:
                thread.start()
            finally:
                threading.stack_size(original_size)


_INTERPRETER_LIMITS = _InterpreterLimits()


def _call_in_large_frame[ResultT](function: Callable[[], ResultT]) -> ResultT:
    """Call `function` from a frame whose `co_stacksize` is inflated to `_RESERVED_FRAME_SLOTS`.

    CPython stores frames in small chunks, and maps a new chunk on every call that crosses a chunk
    boundary. That took a fifth of the time of a long execution. A large frame forces a large chunk,
    whose free space holds the frames of later calls.
    """
    return function()


_call_in_large_frame.__code__ = _call_in_large_frame.__code__.replace(
    co_stacksize=_RESERVED_FRAME_SLOTS
)


def run_with_deep_stack[ResultT](function: Callable[[], ResultT]) -> ResultT:
    """Call `function` on a thread whose stack fits any code within `limits.py`, and wait for it.

    Return its result or re-raise its exception. Raise `ResourcesExhausted` if no thread starts.
    """
    if threading.current_thread().name == _THREAD_NAME:
        return function()  # Each further thread would keep its own arena of freed memory.
    results: list[ResultT] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(_call_in_large_frame(function))
        except BaseException as error:
            errors.append(error)
        finally:
            # Released by this thread, which keeps running after a Ctrl-C in the caller.
            _INTERPRETER_LIMITS.release()

    _INTERPRETER_LIMITS.acquire()
    thread = threading.Thread(target=run, name=_THREAD_NAME, daemon=True)
    try:
        _INTERPRETER_LIMITS.start_thread(thread)
    except RuntimeError:
        _INTERPRETER_LIMITS.release()
        cause = "cannot start a thread: no thread or memory is available"
        raise ResourcesExhausted(cause) from None
    thread.join()
    if errors:
        raise errors.pop()
    return results[0]
