"""The server's handle to the process that runs the analysis.

A thread would not do: parsing and garbage collection hold the GIL for longer than an editor waits
for its list of code actions.
"""

import asyncio
import pickle
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO, Any, cast

from envlint._lsp.session import AnalysisSession, Buffer


class WorkerExitError(Exception):
    """The worker process exited during a call. The next call starts a new process."""


class AnalysisWorker:
    def __init__(self, get_buffers: Callable[[], dict[str, Buffer]]) -> None:
        """`get_buffers` returns the open buffers by URI. Each call sends the changed ones."""
        self.project_version = 1, 0
        """Changes when the worker has discarded what it read from the disk, or was restarted."""
        self._start_count = 0
        self._get_buffers = get_buffers
        self._sent_buffers: dict[str, Buffer] = {}
        self._process: subprocess.Popen[bytes] | None = None
        self._reader, self._writer = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._lock = asyncio.Lock()

    def _start_process(self) -> subprocess.Popen[bytes]:
        """Return the worker process, after starting it if it is not running."""
        if self._process is None or self._process.poll() is not None:
            # Without -P, a module in the editor's working directory could shadow one of ours.
            command = [sys.executable, "-P", "-m", "envlint._lsp.worker_main"]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self._sent_buffers = {}
            self._start_count += 1
        return self._process

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.wait()

    async def call[*Arguments, ResultT](
        self, method: Callable[[AnalysisSession, *Arguments], ResultT], *arguments: *Arguments
    ) -> ResultT:
        """Call `method` on the worker's session after all earlier calls, and return its result.

        Cancelling the awaiting task interrupts the analysis.
        """
        await self._lock.acquire()
        try:
            process = self._start_process()
        except OSError as error:
            self._lock.release()
            raise WorkerExitError(f"the analysis process cannot start: {error}") from error
        self._writer.submit(_send_message, process, (self._take_changes(), method, arguments))
        reply = asyncio.wrap_future(self._reader.submit(_receive_reply, process))
        reply.add_done_callback(self._finish_call)
        try:
            await asyncio.wait([reply])
        finally:
            if not reply.done():
                self._writer.submit(_send_message, process, None)
        return cast(ResultT, reply.result()[0])

    def _take_changes(self) -> dict[str, Buffer | None]:
        previous, current = self._sent_buffers, self._get_buffers()
        self._sent_buffers = current
        return {
            uri: current.get(uri)
            for uri in previous | current
            if current.get(uri) != previous.get(uri)
        }

    def _finish_call(self, reply: asyncio.Future[tuple[Any, int]]) -> None:
        if reply.exception() is None:
            self.project_version = self._start_count, reply.result()[1]
        self._lock.release()


def _send_message(process: subprocess.Popen[bytes], message: object) -> None:
    stream = cast(IO[bytes], process.stdin)
    with suppress(OSError):  # The process has exited, which `_receive_reply` reports.
        pickle.dump(message, stream)
        stream.flush()


def _receive_reply(process: subprocess.Popen[bytes]) -> tuple[Any, int]:
    try:
        return cast(tuple[Any, int], pickle.load(cast(IO[bytes], process.stdout)))
    except EOFError, pickle.UnpicklingError:
        process.kill()
        raise WorkerExitError(f"the analysis process exited with status {process.wait()}") from None
