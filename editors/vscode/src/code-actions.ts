// Applies code actions through a command, which asks the server for the edits at that moment.
// VS Code's own resolve step may run when an action is only highlighted, and drops the version.
import { setImmediate, setTimeout as sleep } from "node:timers/promises";
import * as vscode from "vscode";
import {
  type CodeAction,
  CodeActionRequest,
  CodeActionResolveRequest,
  CodeActionTriggerKind,
  type LanguageClient,
  type Middleware,
} from "vscode-languageclient/node";

const APPLY_ACTION = "envlint.applyListedAction";
const FIX_ON_SAVE = "envlint.fixOnSave";
const FIX_ALL_KIND = vscode.CodeActionKind.SourceFixAll.append("envlint");
/** How long a save waits for its fixes. Later ones are applied afterwards, with a second save. */
const SAVE_TIMEOUT_MS = 50;

export class CodeActionApplier {
  private readonly documentsToFixAfterSave = new WeakSet<vscode.TextDocument>();

  constructor(private readonly getClient: () => LanguageClient | undefined) {}

  readonly middleware: Middleware = {
    provideCodeActions: async (document, range, context, token, next) => {
      const isAutomatic = context.triggerKind === vscode.CodeActionTriggerKind.Automatic;
      if (isAutomatic && context.only?.contains(FIX_ALL_KIND)) {
        // A key typed while this request is pending cancels the save, so the server is not asked.
        token.onCancellationRequested(() => repeatCancelledSave(document));
        // A key typed a moment later skips the command, and VS Code saves the file without it.
        this.documentsToFixAfterSave.add(document);
        const action = new vscode.CodeAction("envlint: fix all", FIX_ALL_KIND);
        action.command = { title: action.title, command: FIX_ON_SAVE, arguments: [document] };
        return [action];
      }
      const version = document.version;
      const actions = await next(document, range, context, token);
      for (const action of actions ?? []) {
        if (action instanceof vscode.CodeAction) {
          const { title, data } = action as vscode.CodeAction & { data: unknown };
          const commandArguments = [document, version, { title, data }];
          action.command = { title, command: APPLY_ACTION, arguments: commandArguments };
        }
      }
      return actions;
    },
    resolveCodeAction: (action) => action,
  };

  register(): vscode.Disposable {
    return vscode.Disposable.from(
      vscode.commands.registerCommand(APPLY_ACTION, this.applyListedAction.bind(this)),
      vscode.commands.registerCommand(FIX_ON_SAVE, this.fixDuringSave.bind(this)),
      vscode.workspace.onDidSaveTextDocument(this.fixAfterSave.bind(this)),
    );
  }

  /** Apply the safe fixes of `document`. If there are none, the server says why. */
  async fixAll(document: vscode.TextDocument): Promise<void> {
    const version = document.version;
    const edit = this.requestFixAll(document, CodeActionTriggerKind.Invoked);
    await applyUnlessStale(document, version, await showProgress(edit));
  }

  private async applyListedAction(document: vscode.TextDocument, version: number, action: CodeAction) {
    await applyUnlessStale(document, version, await showProgress(this.resolveEdit(action)));
  }

  private async fixDuringSave(document: vscode.TextDocument): Promise<void> {
    const version = document.version;
    const request = this.requestFixAll(document, CodeActionTriggerKind.Automatic);
    const edit = await Promise.race([request, sleep(SAVE_TIMEOUT_MS, "timeout" as const)]);
    if (edit === "timeout" || document.version !== version) return;
    this.documentsToFixAfterSave.delete(document);
    await applyUnlessStale(document, version, edit);
  }

  private async fixAfterSave(document: vscode.TextDocument): Promise<void> {
    // A dirty document has text typed after the save, which the second save must not write.
    if (!this.documentsToFixAfterSave.delete(document) || document.isDirty) return;
    const version = document.version;
    const edit = await this.requestFixAll(document, CodeActionTriggerKind.Automatic);
    if (await applyUnlessStale(document, version, edit)) await document.save();
  }

  private async requestFixAll(document: vscode.TextDocument, triggerKind: CodeActionTriggerKind) {
    const client = this.getClient();
    const start = { line: 0, character: 0 };
    const actions = await client?.sendRequest(CodeActionRequest.type, {
      textDocument: client.code2ProtocolConverter.asTextDocumentIdentifier(document),
      range: { start, end: start },
      context: { diagnostics: [], only: [FIX_ALL_KIND.value], triggerKind },
    });
    return actions?.length ? this.resolveEdit(actions[0] as CodeAction) : undefined;
  }

  private async resolveEdit(action: CodeAction): Promise<vscode.WorkspaceEdit | undefined> {
    const client = this.getClient();
    const resolved = await client?.sendRequest(CodeActionResolveRequest.type, action);
    return client?.protocol2CodeConverter.asWorkspaceEdit(resolved?.edit);
  }
}

/** Save `document` after a key that followed Ctrl+S within one round trip has cancelled the save. */
async function repeatCancelledSave(document: vscode.TextDocument): Promise<void> {
  // VS Code ignores a save until it has received the cancelled request's reply, which is sent first.
  await setImmediate();
  await vscode.commands.executeCommand("noop");
  if (document.isDirty) await document.save();
}

function showProgress<Result>(request: Promise<Result>): Thenable<Result> {
  const options = { location: vscode.ProgressLocation.Window, title: "envlint: checking the fix" };
  return vscode.window.withProgress(options, () => request);
}

/** Apply `edit` if `document` still has `version`, and return whether it was applied. */
async function applyUnlessStale(
  document: vscode.TextDocument,
  version: number,
  edit: vscode.WorkspaceEdit | undefined,
): Promise<boolean> {
  if (!edit || document.isClosed || document.version !== version) return false;
  return vscode.workspace.applyEdit(edit);
}
