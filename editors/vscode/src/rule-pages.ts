// Links a diagnostic's code to the rule's page, which is requested from the server.
import * as vscode from "vscode";
import type { LanguageClient } from "vscode-languageclient/node";

const SCHEME = "envlint-rule";
const SHOW = "envlint.showRule";

export function linkToRule(diagnostic: vscode.Diagnostic): vscode.Diagnostic {
  const code = diagnostic.code;
  if (typeof code === "string") {
    const target = vscode.Uri.from({ scheme: "command", path: SHOW, query: JSON.stringify([code]) });
    diagnostic.code = { value: code, target };
  }
  return diagnostic;
}

export function registerRulePages(getClient: () => LanguageClient | undefined): vscode.Disposable {
  return vscode.Disposable.from(
    vscode.workspace.registerTextDocumentContentProvider(SCHEME, {
      provideTextDocumentContent: (uri) =>
        getClient()?.sendRequest<string>("envlint/explain", { code: uri.query }),
    }),
    vscode.commands.registerCommand(SHOW, (code: string) =>
      vscode.commands.executeCommand(
        "markdown.showPreviewToSide",
        vscode.Uri.from({ scheme: SCHEME, path: `/${code}.md`, query: code }),
      ),
    ),
  );
}
