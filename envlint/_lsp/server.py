"""The language server: handle the editor's messages, and publish the scheduler's results."""

from json import JSONDecodeError
from pathlib import Path
from typing import Any

from lsprotocol import types
from pygls.exceptions import JsonRpcInvalidParams
from pygls.lsp.server import LanguageServer

from envlint import __version__
from envlint._base.printable import escape_unprintable
from envlint._base.rules import RULES
from envlint._lsp.client_process import exit_with_process
from envlint._lsp.code_actions import (
    FIX_ALL_KIND,
    QUICK_FIX_KIND,
    ActionData,
    ActionType,
    ActionUnavailableError,
    build_edits,
    is_kind_requested,
    list_actions,
    select_findings,
    select_fix_all_type,
)
from envlint._lsp.document import Document
from envlint._lsp.document_settings import SettingsProblem
from envlint._lsp.protocol import ValidatingProtocol
from envlint._lsp.scheduler import AnalysisScheduler
from envlint._lsp.session import DocumentResult, Stage
from envlint._lsp.translator import ProtocolTranslator, create_settings_diagnostic
from envlint._lsp.uris import convert_uri_to_path
from envlint._lsp.worker import WorkerExitError

_APPLY_COMMAND = "envlint.applyAction"
_EXPLAIN_METHOD = "envlint/explain"


class EnvlintServer(LanguageServer):
    protocol: ValidatingProtocol

    def __init__(self) -> None:
        # pygls's incremental sync counts a form feed as a line end, and corrupts its copy.
        full = types.TextDocumentSyncKind.Full
        super().__init__(
            "envlint", __version__, text_document_sync_kind=full, protocol_cls=ValidatingProtocol
        )
        self.was_shut_down = False
        self.client_name = ""
        self.scheduler = AnalysisScheduler(self._publish_result)
        self._published_diagnostics: dict[str, list[types.Diagnostic]] = {}
        self._settings_problems: dict[str, SettingsProblem] = {}
        """The problem with the settings of each open document that has one, by URI."""
        self._published_problems: dict[str, SettingsProblem] = {}
        self._notified_settings_paths: set[str] = set()

    def open_document(self, item: types.TextDocumentItem) -> None:
        if (path := convert_uri_to_path(item.uri)) and path.endswith(".py"):
            directory = self._find_workspace_directory(path)
            document = Document.from_text(item.uri, item.version, path, item.text, directory)
            self.scheduler.replace_document(item.uri, document)

    def close_document(self, uri: str) -> None:
        if uri in self.scheduler.documents:
            self.scheduler.replace_document(uri, None)
            self._published_diagnostics.pop(uri, None)
            self._update_settings_problem(uri, None)
            self.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, []))

    async def get_code_actions(self, params: types.CodeActionParams) -> list[types.CodeAction]:
        """Return the actions at once, unless the client has no means to get their edits later."""
        document = self.scheduler.documents.get(params.text_document.uri)
        if document is None:
            return []
        context = params.context
        # An editor always states the trigger. A script that fixes on save expects the edits.
        is_script = context.trigger_kind is None and not is_kind_requested(QUICK_FIX_KIND, context)
        if is_script or not (self._can_resolve_edits or self._can_apply_edits):
            return await self._list_actions_with_edits(document, params)
        actions = list_actions(document, params, self._create_translator(document))
        if not self._can_resolve_edits:
            for action in actions:
                action.command = _create_apply_command(action)
        return actions

    async def _list_actions_with_edits(
        self, document: Document, params: types.CodeActionParams
    ) -> list[types.CodeAction]:
        context, stage = params.context, Stage.QUICK_FIXES
        is_automatic = context.trigger_kind == types.CodeActionTriggerKind.Automatic
        if select_fix_all_type(document, context):
            stage = Stage.FIX_ALL
        elif not is_kind_requested(QUICK_FIX_KIND, context) or (
            # The editor repeats an automatic request when the diagnostics arrive.
            (document.result or is_automatic) and not select_findings(document, params.range)
        ):
            return []
        elif document.result is None and not context.only:
            stage = Stage.FIX_ALL
        result = await self.scheduler.fetch_verified_result(document, stage)
        if result is None:
            return []
        translator = self._create_translator(document)
        actions = list_actions(document, params, translator)
        for action in actions:
            data = ActionData.from_json(action.data)
            try:
                action.edit = translator.create_workspace_edit(build_edits(document, data, result))
            except ActionUnavailableError as error:
                if data.action_type is ActionType.FIX_ALL and context.only:
                    self._show_message(types.MessageType.Warning, str(error))
        return [action for action in actions if action.edit]

    async def resolve_code_action(self, action: types.CodeAction) -> types.CodeAction:
        if action.edit or action.command:
            return action
        data = ActionData.from_json(action.data)
        action.edit = await self.build_verified_edit(data)
        if action.edit and self.client_name == "Neovim" and data.version == 0:
            # Neovim applies an edit of version 0 unchecked. Before it runs a command, it sends the
            # changes that were typed during this request, and the server rejects the action.
            action.edit, action.command = None, _create_apply_command(action)
        return action

    async def build_verified_edit(self, data: ActionData) -> types.WorkspaceEdit | None:
        """Return the edit of the action `data`, or tell the user why there is none."""
        document, stage = self.scheduler.documents.get(data.uri), data.action_type.required_stage
        try:
            if document and document.version == data.version:
                result: DocumentResult | None = DocumentResult(stage, [])
                if stage is not Stage.NONE:
                    result = await self.scheduler.fetch_verified_result(document, stage)
                if result is not None:
                    edits = build_edits(document, data, result)
                    return self._create_translator(document).create_workspace_edit(edits)
            reason = "The file has changed, so the action was not applied."
        except ActionUnavailableError as error:
            reason = str(error)
        except WorkerExitError as error:
            reason = f"The action was not applied: {error}."
        if data.action_type is not ActionType.FIX_ON_SAVE:
            self._show_message(types.MessageType.Warning, reason)
        return None

    def report_server_error(self, error: Exception, source: Any) -> None:
        if isinstance(error, JSONDecodeError | UnicodeDecodeError):
            self.protocol.send_error(None, types.ErrorCodes.ParseError, "not JSON in UTF-8")
        else:
            super().report_server_error(error, source)

    @property
    def _can_resolve_edits(self) -> bool:
        text_document = self.client_capabilities.text_document
        capability = text_document and text_document.code_action
        if not (capability and capability.data_support and capability.resolve_support):
            return False
        return "edit" in capability.resolve_support.properties

    @property
    def _can_apply_edits(self) -> bool:
        workspace = self.client_capabilities.workspace
        return bool(workspace and workspace.apply_edit)

    @property
    def _position_encoding(self) -> str:
        return self.workspace.position_encoding or "utf-16"

    def _create_translator(self, document: Document) -> ProtocolTranslator:
        return ProtocolTranslator(document, self._position_encoding)

    def _publish_result(self, document: Document) -> None:
        assert document.result is not None
        problem = document.result.settings_problem
        self._update_settings_problem(document.uri, problem)
        if problem and not document.result.is_checked:
            self._notify_invalid_settings(problem)
        translator = self._create_translator(document)
        diagnostics = list(map(translator.create_diagnostic, document.findings))
        # Editors request code actions after each publish, so resending equal diagnostics loops.
        if document.must_publish or diagnostics != self._published_diagnostics.get(document.uri):
            document.must_publish, self._published_diagnostics[document.uri] = False, diagnostics
            self.text_document_publish_diagnostics(
                types.PublishDiagnosticsParams(document.uri, diagnostics, document.version)
            )

    def _update_settings_problem(self, uri: str, problem: SettingsProblem | None) -> None:
        """Set the `problem` of the document `uri`, and publish one diagnostic per settings file."""
        self._settings_problems.pop(uri, None)
        if problem:
            self._settings_problems[uri] = problem
        previous = self._published_problems
        current = {problem.path: problem for problem in self._settings_problems.values()}
        self._published_problems = current
        for path in previous | current:
            if (problem := current.get(path)) != previous.get(path):
                encoding = self._position_encoding
                diagnostics = [create_settings_diagnostic(problem, encoding)] if problem else []
                self.text_document_publish_diagnostics(
                    types.PublishDiagnosticsParams(Path(path).as_uri(), diagnostics)
                )

    def _notify_invalid_settings(self, problem: SettingsProblem) -> None:
        if problem.path not in self._notified_settings_paths:
            self._notified_settings_paths.add(problem.path)
            self._show_message(
                types.MessageType.Error,
                f"No file is checked until the settings are valid. {problem.path}: "
                + problem.message,
            )

    def _show_message(self, message_type: types.MessageType, text: str) -> None:
        # VS Code would render "[text](target)" as a link.
        message = "envlint: " + escape_unprintable(text).replace("](", "] (")
        self.window_show_message(types.ShowMessageParams(message_type, message))

    def _find_workspace_directory(self, path: str) -> str | None:
        """Return the innermost workspace directory that contains `path`, or None."""
        uris = [directory.uri for directory in self.workspace.folders.values()]
        directories = filter(
            None, map(convert_uri_to_path, uris or [self.workspace.root_uri or ""])
        )
        return max(filter(Path(path).is_relative_to, directories), key=len, default=None)


def _create_apply_command(action: types.CodeAction) -> types.Command:
    return types.Command(action.title, _APPLY_COMMAND, arguments=[action.data])


def create_server() -> EnvlintServer:
    server = EnvlintServer()
    scheduler = server.scheduler

    @server.feature(types.INITIALIZE)
    def handle_initialize(params: types.InitializeParams) -> None:
        server.client_name = params.client_info.name if params.client_info else ""
        if params.process_id:
            exit_with_process(params.process_id)

    @server.feature(types.INITIALIZED)
    def register_file_watcher(_: types.InitializedParams) -> None:
        workspace = server.client_capabilities.workspace
        watch_capability = workspace and workspace.did_change_watched_files
        if watch_capability and watch_capability.dynamic_registration:
            # No narrower pattern matches a renamed directory, or a baseline of any name.
            watchers = [types.FileSystemWatcher("**/*")]
            options = types.DidChangeWatchedFilesRegistrationOptions(watchers)
            method = types.WORKSPACE_DID_CHANGE_WATCHED_FILES
            registration = types.Registration("envlint-files", method, options)
            server.client_register_capability(types.RegistrationParams([registration]))

    @server.feature(types.SHUTDOWN)
    def handle_shutdown(_: None) -> None:
        server.was_shut_down = True
        scheduler.stop()

    @server.feature(types.TEXT_DOCUMENT_DID_OPEN)
    def handle_open(params: types.DidOpenTextDocumentParams) -> None:
        server.open_document(params.text_document)

    @server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
    def handle_change(params: types.DidChangeTextDocumentParams) -> None:
        uri, version = params.text_document.uri, params.text_document.version
        if (previous := scheduler.documents.get(uri)) and params.content_changes:
            text = params.content_changes[-1].text
            scheduler.replace_document(uri, previous.create_next_version(version, text))

    @server.feature(types.TEXT_DOCUMENT_DID_SAVE)
    def handle_save(_: types.DidSaveTextDocumentParams) -> None:
        scheduler.report_save()

    @server.feature(types.WORKSPACE_DID_CHANGE_WATCHED_FILES)
    def handle_disk_change(params: types.DidChangeWatchedFilesParams) -> None:
        paths = (convert_uri_to_path(change.uri) for change in params.changes)
        scheduler.report_changed_paths(filter(None, paths))

    @server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
    def handle_close(params: types.DidCloseTextDocumentParams) -> None:
        server.close_document(params.text_document.uri)

    @server.feature(
        types.TEXT_DOCUMENT_CODE_ACTION,
        types.CodeActionOptions([QUICK_FIX_KIND, FIX_ALL_KIND], resolve_provider=True),
    )
    async def handle_code_action(params: types.CodeActionParams) -> list[types.CodeAction]:
        return await server.get_code_actions(params)

    @server.feature(types.CODE_ACTION_RESOLVE)
    async def handle_resolve(action: types.CodeAction) -> types.CodeAction:
        return await server.resolve_code_action(action)

    @server.feature(_EXPLAIN_METHOD)
    def explain_rule(params: Any) -> str:
        """Return the Markdown explanation of the rule `params.code`."""
        if rule := RULES.get(str(getattr(params, "code", ""))):
            return rule.explanation
        raise JsonRpcInvalidParams("`code` must be the code of a rule")

    @server.command(_APPLY_COMMAND)
    async def apply_action(data: Any) -> None:
        if edit := await server.build_verified_edit(ActionData.from_json(data)):
            server.workspace_apply_edit(types.ApplyWorkspaceEditParams(edit))

    return server
