"""Run a function on many files in worker processes, and recover when a worker dies."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from typing import Any

from envlint._workspace.workspace import CheckTarget

_USES_FORK = sys.platform == "linux"
_MAX_WORKERS_ON_WINDOWS = 61
"""The largest `max_workers` that `ProcessPoolExecutor` accepts on Windows."""

_worker_job: tuple[Callable[[Any], Any], Sequence[Any]]
"""The function and its items. Set once per worker, so that a task is only an index."""


class _PoolUnavailableError(Exception):
    """The system cannot create the processes, threads or semaphores of a pool."""


def run_in_workers[ResultT](
    function: Callable[[CheckTarget], ResultT],
    targets: Sequence[CheckTarget],
    worker_count: int,
    on_result: Callable[[CheckTarget, ResultT | None], None],
) -> None:
    """Call `on_result(target, function(target))` for each target, using a process pool.

    After a worker dies, the remaining targets run in a single worker, which identifies the target
    that causes the crash. Its result is None. If no pool can be created, `function` runs in this
    process.
    """
    if sys.platform == "win32":
        worker_count = min(worker_count, _MAX_WORKERS_ON_WINDOWS)
    unfinished = {target.path: target for target in targets}
    while unfinished:
        batch = list(unfinished.values())
        try:
            with _submit_to_pool(function, batch, worker_count) as futures:
                for target, future in zip(batch, futures, strict=False):
                    with suppress(BrokenProcessPool):
                        on_result(target, future.result())
                        del unfinished[target.path]
        except _PoolUnavailableError:
            for target in batch:
                on_result(target, function(target))
            return
        if unfinished and worker_count == 1:
            # A single worker runs the targets in order, so the first unfinished one crashed it.
            on_result(unfinished.pop(next(iter(unfinished))), None)
        worker_count = 1


@contextmanager
def _submit_to_pool[ItemT, ResultT](
    function: Callable[[ItemT], ResultT], items: Sequence[ItemT], worker_count: int
) -> Iterator[list[Future[ResultT]]]:
    """Yield a future of `function(item)` for each item, and shut down the pool on exit.

    The list is shorter than `items` if a worker dies during submission.
    """
    context = multiprocessing.get_context("fork" if _USES_FORK else None)
    futures: list[Future[ResultT]] = []
    pool = None
    try:
        try:
            pool = ProcessPoolExecutor(worker_count, context, _initialize_worker, (function, items))
            with _defer_sigint(), suppress(BrokenProcessPool):
                for index in range(len(items)):
                    futures.append(pool.submit(_process_item, index))
        except (OSError, RuntimeError) as error:
            raise _PoolUnavailableError from error
        yield futures
    except BaseException:
        for process in multiprocessing.active_children():
            process.kill()  # workers write no files, and `shutdown` would wait for them
        raise
    finally:
        if pool:
            with suppress(RuntimeError):  # the pool's manager thread failed to start
                pool.shutdown()


@contextmanager
def _defer_sigint() -> Iterator[None]:
    """Block SIGINT while workers start, or one could print a traceback before it ignores SIGINT."""
    if sys.platform == "win32":
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _initialize_worker(function: Callable[[Any], object], items: Sequence[object]) -> None:
    global _worker_job
    _worker_job = function, items
    gc.freeze()  # inherited objects are never freed, so exclude them from collections
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent process handles Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Exit this worker when its parent dies. It would otherwise wait for tasks forever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _process_item(index: int) -> Any:
    function, items = _worker_job
    return function(items[index])
