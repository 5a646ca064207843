// Starts envlint-lsp. The manifest disables the extension in an untrusted workspace.
import * as vscode from "vscode";
import { LanguageClient } from "vscode-languageclient/node";
import { CodeActionApplier } from "./code-actions";
import { InterpreterFinder } from "./interpreters";
import { findServer } from "./locate";
import { linkToRule, registerRulePages } from "./rule-pages";

const LAST_PROBLEM = "lastProblem";
const COPY = "Copy command";
const RETRY = "Try again";

let client: LanguageClient | undefined;

export async function activate(context: vscode.ExtensionContext): Promise<void> {
  const log = vscode.window.createOutputChannel("envlint", { log: true });
  const actionApplier = new CodeActionApplier(() => client);
  const interpreterFinder = await InterpreterFinder.create(log);
  let starting = Promise.resolve();
  let pythons: string[] = [];

  function restartServer(): Promise<void> {
    starting = starting.then(startServer).catch((error) => log.appendLine(String(error)));
    return starting;
  }

  /** Both Python extensions report one selection, and also report those that change nothing. */
  async function restartIfPythonsChanged(): Promise<void> {
    await starting;
    if (String(await interpreterFinder.findPythons()) !== String(pythons)) await restartServer();
  }

  /** Restart the server for a user's command, and show its startup error again if it recurs. */
  async function restartOnRequest(): Promise<void> {
    await context.workspaceState.update(LAST_PROBLEM, undefined);
    await restartServer();
  }

  async function startServer(): Promise<void> {
    await deactivate();
    pythons = await interpreterFinder.findPythons();
    const result = await findServer(pythons, context.asAbsolutePath("dist/flake8-envlint"), log);
    if ("problem" in result) {
      void showProblemOnce(result.problem, result.installCommand);
      return;
    }
    await context.workspaceState.update(LAST_PROBLEM, undefined);
    client = new LanguageClient(
      "envlint",
      { command: result.server, args: ["--stdio"] },
      {
        documentSelector: [{ scheme: "file", language: "python" }],
        outputChannel: log,
        middleware: {
          ...actionApplier.middleware,
          handleDiagnostics: (uri, diagnostics, next) => next(uri, diagnostics.map(linkToRule)),
        },
      },
    );
    await client.start();
  }

  async function showProblemOnce(problem: string, installCommand?: string): Promise<void> {
    const message = installCommand ? `${problem} To install it, run: ${installCommand}` : problem;
    log.appendLine(message);
    if (context.workspaceState.get(LAST_PROBLEM) === message) {
      log.appendLine("This was already reported for the workspace.");
      return;
    }
    await context.workspaceState.update(LAST_PROBLEM, message);
    const choices = installCommand ? [COPY, RETRY] : [RETRY];
    // Unlike a warning, an error notification stays visible while pip runs.
    let choice = await vscode.window.showErrorMessage(message, ...choices);
    if (choice === COPY && installCommand) {
      await vscode.env.clipboard.writeText(installCommand);
      const next = "envlint: run the copied command in a terminal, then try again.";
      choice = await vscode.window.showErrorMessage(next, RETRY);
    }
    if (choice === RETRY) await restartOnRequest();
  }

  async function fixAll(): Promise<void> {
    const document = vscode.window.activeTextEditor?.document;
    await starting;
    if (!client?.isRunning()) await restartOnRequest();
    if (document && client?.isRunning()) await actionApplier.fixAll(document);
  }

  context.subscriptions.push(
    log,
    actionApplier.register(),
    interpreterFinder.onDidChangeSelection(restartIfPythonsChanged),
    registerRulePages(() => client),
    vscode.commands.registerCommand("envlint.fixAll", fixAll),
    vscode.commands.registerCommand("envlint.restart", restartOnRequest),
    vscode.workspace.onDidChangeWorkspaceFolders(restartServer),
    vscode.workspace.onDidChangeConfiguration((change) => {
      if (change.affectsConfiguration("envlint.path")) void restartServer();
    }),
  );
  await restartServer();
}

export async function deactivate(): Promise<void> {
  const stopping = client;
  client = undefined;
  await stopping?.dispose().catch(() => undefined); // The server may have crashed or never started.
}
