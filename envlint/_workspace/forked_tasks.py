"""Share short tasks between this process and forks of it.

Importing and starting a `ProcessPoolExecutor` takes as long as the prefilter of several hundred
files, so this calls `os.fork` directly.
"""

import mmap
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import BinaryIO
lazy import pickle
lazy import signal


def create_shared_flag() -> mmap.mmap:
    """Return one zero byte that this process shares with the workers that it forks."""
    return mmap.mmap(-1, 1)


def share_with_workers[ResultT](
    tasks: Sequence[Callable[[], ResultT]], worker_count: int, before_task: Callable[[], None]
) -> list[ResultT | None]:
    """Run `tasks` in forked workers and in this process, and return their results in order.

    This process calls `before_task` before it claims each task. A result is None if the worker
    that claimed the task failed. Tasks are claimed without a lock, so one may run twice.
    """
    is_claimed = mmap.mmap(-1, len(tasks))

    def run_unclaimed(indices: Iterable[int]) -> dict[int, ResultT]:
        task_results = {}
        for index in indices:
            if not is_claimed[index]:
                is_claimed[index] = True
                task_results[index] = tasks[index]()
        return task_results

    indices, outputs = range(len(tasks)), []
    results: dict[int, ResultT] = {}
    with ExitStack() as workers:
        with suppress(OSError):  # This process runs the tasks that no worker claims.
            for _ in range(worker_count):
                outputs.append(_fork_worker(lambda: run_unclaimed(indices), workers))
        for index in reversed(indices):
            before_task()
            results |= run_unclaimed([index])
        for output in outputs:
            with suppress(EOFError, pickle.UnpicklingError):
                results |= pickle.load(output)
    return [results.get(index) for index in indices]


def _fork_worker(function: Callable[[], object], stack: ExitStack) -> BinaryIO:
    """Return a pipe with the pickled result of `function`, from a worker that ends with `stack`."""
    assert sys.platform != "win32"
    read_descriptor, write_descriptor = os.pipe()
    reader = stack.enter_context(os.fdopen(read_descriptor, "rb"))
    with os.fdopen(write_descriptor, "wb") as writer:
        parent_id = os.getpid()
        try:
            if not (worker_id := os.fork()):
                reader.close()  # The write then fails, and does not block, if the parent has died.
                pickle.dump(function(), writer)
                writer.flush()
        finally:
            if os.getpid() != parent_id:
                os._exit(0)
    stack.callback(_stop_worker, worker_id)
    return reader


def _stop_worker(worker_id: int) -> None:
    assert sys.platform != "win32"
    # A parent that ignores SIGCHLD has no zombie to signal or to wait for.
    with suppress(ProcessLookupError, ChildProcessError):
        os.kill(worker_id, signal.SIGKILL)
        os.waitpid(worker_id, 0)
