"""Decide what the worker process does next.

In order: a fix that the user is applying; the findings of a changed document, or only of its edited
test; after a pause in the typing, the findings of all documents; their quick fixes; their fix on
save; a poll of the disk. An edit interrupts background work. Most steps only confirm a result in
the worker's cache.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from envlint._lsp.document import Document
from envlint._lsp.session import AnalysisSession, DocumentResult, Stage
from envlint._lsp.worker import AnalysisWorker, WorkerExitError

_DEBOUNCE_SECONDS = 0.25
_POLL_SECONDS = 1


class AnalysisScheduler:
    def __init__(self, publish_result: Callable[[Document], None]) -> None:
        self.documents: dict[str, Document] = {}
        """The open documents by URI, with the most recently edited one last."""
        self.worker = AnalysisWorker(
            lambda: {uri: document.buffer for uri, document in self.documents.items()}
        )
        self._publish_result = publish_result
        self._revision = 0
        """Increases with every change of a buffer or of a file that was read."""
        self._project_version = self.worker.project_version
        self._last_edit_time = 0.0
        self._reported_paths: set[str] = set()
        self._needs_full_scan = False
        self._has_disk_event = asyncio.Event()
        self._background_task: asyncio.Task[None] | None = None
        self._background_job: tuple[Document, Stage] | None = None
        self._requests: dict[asyncio.Task[DocumentResult], Document] = {}

    def replace_document(self, uri: str, document: Document | None) -> None:
        """Make `document` the current version of `uri`, or close `uri` if it is None."""
        previous = self.documents.pop(uri, None)
        for request, requested_document in self._requests.items():
            if requested_document is previous:
                request.cancel()
        if document:
            self.documents[uri] = document
        self._last_edit_time = time.monotonic()
        self._invalidate_documents()
        self._cancel_background_task()
        self._resume_background_task()

    def report_changed_paths(self, paths: Iterable[str]) -> None:
        if self.documents:
            self._reported_paths.update(paths)
        else:
            self._needs_full_scan = True  # One scan replaces a set that would grow without limit.
        self._has_disk_event.set()

    def report_save(self) -> None:
        """Compare the whole project with the disk, and publish all diagnostics again."""
        self._needs_full_scan = True
        self._has_disk_event.set()

    def stop(self) -> None:
        for uri in list(self.documents):
            self.replace_document(uri, None)

    async def fetch_verified_result(
        self, document: Document, stage: Stage
    ) -> DocumentResult | None:
        """Return the result at `stage` for the buffers and files as they are on return.

        Return None if `document` is edited or closed meanwhile.
        """
        job = self._background_job
        if not (job and job[0] is document and job[1] <= stage):
            self._cancel_background_task()
        request = asyncio.create_task(self._analyze_until_stable(document, stage))
        self._requests[request] = document
        try:
            return await request
        except asyncio.CancelledError:
            if self.documents.get(document.uri) is document:
                raise  # The client cancelled the request.
            return None
        finally:
            del self._requests[request]
            self._resume_background_task()

    async def _analyze_until_stable(self, document: Document, stage: Stage) -> DocumentResult:
        await self._call_worker(AnalysisSession.verify_all_files)
        while True:
            revision = self._revision
            result = await self._analyze_document(document, stage)
            if not result.is_cached:  # A file may have changed during the analysis.
                await self._call_worker(AnalysisSession.verify_all_files)
            if revision == self._revision:
                return result

    async def _analyze_document(self, document: Document, stage: Stage) -> DocumentResult:
        revision = self._revision
        changed_lines = document.find_changed_lines() if stage is Stage.FINDINGS else None
        result = await self._call_worker(
            AnalysisSession.analyze_buffer, document.uri, stage, changed_lines
        )
        document.accept_result(result)
        if revision == self._revision:
            document.stage = result.stage
        self._publish_result(document)
        return result

    async def _call_worker[*Arguments, ResultT](
        self, method: Callable[[AnalysisSession, *Arguments], ResultT], *arguments: *Arguments
    ) -> ResultT:
        result = await self.worker.call(method, *arguments)
        if self.worker.project_version != self._project_version:
            self._project_version = self.worker.project_version
            self._invalidate_documents()
        return result

    def _invalidate_documents(self) -> None:
        self._revision += 1
        for document in self.documents.values():
            if not document.has_crashed_worker:
                document.stage = Stage.NONE

    def _cancel_background_task(self) -> None:
        if self._background_task:
            self._background_task.cancel()
        self._background_task = self._background_job = None

    def _resume_background_task(self) -> None:
        if self._background_task is None or self._background_task.done():
            self._background_task = asyncio.create_task(self._run_background_jobs())

    async def _run_background_jobs(self) -> None:
        while self.documents and not self._requests:
            try:
                await self._run_next_job()
            except WorkerExitError as error:
                logging.getLogger(__name__).error("envlint: %s", error)
                if self._background_job:
                    document, _ = self._background_job
                    document.accept_worker_exit(str(error))
                    self._publish_result(document)
            self._background_job = None

    async def _run_next_job(self) -> None:
        document = min(
            reversed(self.documents.values()),
            key=lambda document: (document.stage, document.result is not None),
        )
        delay = self._last_edit_time + _DEBOUNCE_SECONDS - time.monotonic()
        if self._has_disk_event.is_set():
            await self._handle_disk_events()
        elif document.stage is Stage.FIX_ALL:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_disk_event.wait(), _POLL_SECONDS)
                return
            await self._call_worker(AnalysisSession.run_idle_work)
        elif document.result is not None and delay > 0:
            await asyncio.sleep(delay)
        else:
            self._background_job = document, Stage(document.stage + 1)
            await self._analyze_document(*self._background_job)

    async def _handle_disk_events(self) -> None:
        paths, needs_full_scan = self._reported_paths, self._needs_full_scan
        self._reported_paths, self._needs_full_scan = set(), False
        self._has_disk_event.clear()
        try:
            if needs_full_scan:
                await self._call_worker(AnalysisSession.verify_all_files)
                self._invalidate_documents()
                for document in self.documents.values():
                    document.must_publish = True
            else:
                await self._call_worker(AnalysisSession.verify_reported_files, paths)
        except asyncio.CancelledError:  # The call may not have been sent.
            self._needs_full_scan |= needs_full_scan
            self.report_changed_paths(paths)
            raise
