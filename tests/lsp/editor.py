"""A client of the real language server that acts as an editor."""

import asyncio
import os
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from unittest import mock

import pytest
import pytest_asyncio
import pytest_lsp
from lsprotocol import types
from pygls.protocol import default_converter

from tests.entry_points import build_command
from tests.text_edits import split_lines

SERVER_COMMAND = build_command("envlint-lsp")
CODECS = {"utf-8": ("utf-8", 1), "utf-16": ("utf-16-le", 2), "utf-32": ("utf-32-le", 4)}
READER = 'import os\n\n\ndef test_reads():\n    assert os.environ["API_KEY"]\n'
_TIMEOUT_SECONDS = 90


async def wait_until(condition):
    async with asyncio.timeout(_TIMEOUT_SECONDS):
        while not condition():
            await asyncio.sleep(0.02)


def create_client():
    client = pytest_lsp.LanguageClient(converter_factory=default_converter)
    client.publish_counts, client.published_versions = Counter(), {}
    client.open_uris, client.is_initialized = set(), False
    client.watched_patterns, client.first_diagnostics = [], {}

    @client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
    def store_diagnostics(params):
        client.diagnostics[params.uri] = params.diagnostics
        client.first_diagnostics.setdefault((params.uri, params.version), params.diagnostics)
        client.published_versions[params.uri] = params.version
        client.publish_counts[params.uri] += 1

    @client.feature(types.WINDOW_SHOW_MESSAGE)
    def store_message(params):
        client.messages.append(params)

    @client.feature(types.CLIENT_REGISTER_CAPABILITY)
    def store_watchers(params):
        watchers = params.registrations[0].register_options["watchers"]
        client.watched_patterns += [watcher["globPattern"] for watcher in watchers]

    return client


@asynccontextmanager
async def start_client():
    client = create_client()
    await client.start_io(*SERVER_COMMAND)
    yield client
    await client.shutdown_session()
    await client.stop()


@pytest_asyncio.fixture(loop_scope="session")
async def client(project, customize_server):
    """A client of a new server, which inherits the environment that the two fixtures set.

    It is not in conftest.py, since test_process.py also runs where pytest-lsp is not installed.
    """
    async with start_client() as client:
        yield client


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def session_client():
    async with AsyncExitStack() as stack:
        with mock.patch.dict(os.environ, ENVLINT_DEBUG="1"):
            client = await stack.enter_async_context(start_client())
        yield client


@pytest.fixture
def shared_client(session_client):
    """A client for a test with `Editor`'s default capabilities that expects no message.

    Its server has served other tests' projects, which saves a second of imports for each.
    """
    yield session_client
    for uri in session_client.open_uris:
        identifier = types.TextDocumentIdentifier(uri)
        session_client.text_document_did_close(types.DidCloseTextDocumentParams(identifier))
    session_client.open_uris.clear()


class Editor:
    """One open buffer. Each step waits for the diagnostics that it causes, and returns their codes.

    By default the client can neither resolve actions nor apply edits, so actions contain edits.
    """

    def __init__(
        self,
        client,
        project,
        name="tests/test_a.py",
        encoding="utf-16",
        *,
        workspace=None,
        resolves_actions=False,
        watches_files=False,
    ):
        self.client, self.encoding = client, encoding
        self.uri = (project.root / name).as_uri()
        self.version = 1
        code_action = types.CodeActionClientCapabilities(
            data_support=True, resolve_support=types.ClientCodeActionResolveOptions(["edit"])
        )
        watcher = types.DidChangeWatchedFilesClientCapabilities(watches_files)
        capabilities = types.ClientCapabilities(
            general=types.GeneralClientCapabilities(position_encodings=[encoding]),
            text_document=types.TextDocumentClientCapabilities(
                code_action=code_action if resolves_actions else None
            ),
            workspace=types.WorkspaceClientCapabilities(did_change_watched_files=watcher),
        )
        root_uri = workspace and (project.root / workspace).as_uri()
        self._initialize_params = types.InitializeParams(capabilities, root_uri=root_uri)

    @property
    def diagnostics(self):
        return self.client.diagnostics[self.uri]

    @property
    def codes(self):
        return [diagnostic.code for diagnostic in self.diagnostics]

    async def open(self, text):
        if not self.client.is_initialized:
            await self.client.initialize_session(self._initialize_params)
            self.client.is_initialized = True
        return await self.open_document(text)

    async def open_document(self, text):
        self.text = text
        self.client.open_uris.add(self.uri)
        item = types.TextDocumentItem(self.uri, "python", self.version, text)
        self.client.text_document_did_open(types.DidOpenTextDocumentParams(item))
        return await self._wait_for_version(self.version)

    def send_change(self, text):
        self.text, self.version = text, self.version + 1
        self.client.text_document_did_change(
            types.DidChangeTextDocumentParams(
                types.VersionedTextDocumentIdentifier(self.version, self.uri),
                [types.TextDocumentContentChangeWholeDocument(text)],
            )
        )

    async def change(self, text):
        self.send_change(text)
        return await self._wait_for_version(self.version)

    async def close(self):
        self.client.open_uris.remove(self.uri)
        identifier = types.TextDocumentIdentifier(self.uri)
        self.client.text_document_did_close(types.DidCloseTextDocumentParams(identifier))
        return await self._wait_for_version(None)

    async def save(self, path):
        identifier = types.TextDocumentIdentifier(path.as_uri())
        publish_count = self.client.publish_counts[self.uri]
        self.client.text_document_did_save(types.DidSaveTextDocumentParams(identifier))
        await wait_until(lambda: self.client.publish_counts[self.uri] > publish_count)
        # That publish may predate the save. This request is answered after the current result.
        await self.request_actions(0, ["source.fixAll"])
        return self.codes

    def report_changes(self, *paths):
        events = [types.FileEvent(path.as_uri(), types.FileChangeType.Changed) for path in paths]
        self.client.workspace_did_change_watched_files(types.DidChangeWatchedFilesParams(events))

    async def _wait_for_version(self, version):
        await wait_until(lambda: self.client.published_versions.get(self.uri, -1) == version)
        return self.codes

    async def wait_for_codes(self, expected):
        await wait_until(lambda: self.codes == expected)

    async def wait_for_message(self, text):
        await wait_until(lambda: any(text in item.message for item in self.diagnostics))

    async def request_actions(self, line, only=None, trigger=None, last_line=None):
        selection = types.Range(types.Position(line, 0), types.Position(last_line or line, 0))
        context = types.CodeActionContext([], only, trigger)
        params = types.CodeActionParams(types.TextDocumentIdentifier(self.uri), selection, context)
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            return list(await self.client.text_document_code_action_async(params))

    async def resolve_action(self, action):
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            return await self.client.code_action_resolve_async(action)

    def list_related_locations(self):
        return [
            (
                f"{step.location.uri.rpartition('/')[2]}:{step.location.range.start.line + 1}",
                step.message,
            )
            for step in self.diagnostics[0].related_information
        ]

    def get_offset(self, position):
        lines = [*split_lines(self.text), ""]
        codec, width = CODECS[self.encoding]
        before = lines[position.line].encode(codec)[: position.character * width].decode(codec)
        return len("".join(lines[: position.line]) + before)

    def apply_action(self, action):
        """Return the text with the edit of `action` applied. The buffer does not change."""
        text = self.text
        [change] = action.edit.document_changes
        assert (change.text_document.uri, change.text_document.version) == (self.uri, self.version)
        for edit in reversed(change.edits):
            start, end = self.get_offset(edit.range.start), self.get_offset(edit.range.end)
            text = text[:start] + edit.new_text + text[end:]
        return text
