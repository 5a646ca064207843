// Finds the envlint-lsp executable, or builds the command that installs it.
import { execFile } from "node:child_process";
import { existsSync } from "node:fs";
import { homedir } from "node:os";
import * as path from "node:path";
import { promisify } from "node:util";
import * as vscode from "vscode";
import { getVenvPython, IS_WINDOWS } from "./interpreters";

const SERVER = IS_WINDOWS ? "envlint-lsp.exe" : "envlint-lsp";

export type ServerSearchResult = { server: string } | { problem: string; installCommand?: string };

/**
 * Find the server in the `envlint.path` setting, beside one of `pythons` or on `PATH`. If there is
 * none, return a command that installs it from `sourceDirectory`.
 */
export async function findServer(
  pythons: string[],
  sourceDirectory: string,
  log: vscode.OutputChannel,
): Promise<ServerSearchResult> {
  const folders = vscode.workspace.workspaceFolders ?? [];
  const configuredPath = vscode.workspace.getConfiguration("envlint", folders[0]).get<string>("path");
  if (configuredPath) {
    const root = folders[0]?.uri.fsPath ?? homedir();
    const expanded = configuredPath
      .replace(/^~(?=[/\\])/, homedir)
      .replace("${workspaceFolder}", () => root);
    const server = path.resolve(root, expanded);
    if (await canStart(server, log)) return { server };
    return { problem: `envlint.path names ${server}, which cannot be started.` };
  }

  const binDirectories = pythons.map((python) => path.dirname(python));
  const scriptDirectories = IS_WINDOWS ? binDirectories.map((bin) => path.join(bin, "Scripts")) : [];
  for (const directory of new Set([...binDirectories, ...scriptDirectories, ...listPathDirectories()])) {
    const server = path.join(directory, SERVER);
    if (await canStart(server, log)) return { server };
  }
  const problem = "envlint's language server is not installed";
  const requirement = `${sourceDirectory}[lsp]`;
  if (pythons.length) {
    return { problem: `${problem}.`, installCommand: buildInstallCommand(pythons[0], requirement) };
  }
  const noEnvironment = `${problem}, and no Python environment is selected.`;
  if (!folders.length) return { problem: `${noEnvironment} Select one, or set envlint.path.` };
  // A system Python may refuse to install packages, so create an environment that the search finds.
  const venvDirectory = path.join(folders[0].uri.fsPath, ".venv");
  const installCommand = formatShellCommands(
    [IS_WINDOWS ? "py" : "python3", "-m", "venv", venvDirectory],
    [getVenvPython(venvDirectory), "-m", "pip", "install", requirement],
  );
  return { problem: noEnvironment, installCommand };
}

/** Return a command that installs `requirement` for `python`. uv creates environments without pip. */
function buildInstallCommand(python: string, requirement: string): string {
  const hasProgram = (directory: string, name: string) =>
    existsSync(path.join(directory, IS_WINDOWS ? `${name}.exe` : name));
  const binDirectory = path.dirname(python);
  const isVenv = existsSync(path.join(binDirectory, "..", "pyvenv.cfg"));
  const pipCommand = [python, "-m", "pip", "install", requirement];
  if (!isVenv || hasProgram(binDirectory, "pip3")) return formatShellCommands(pipCommand);
  if (listPathDirectories().some((directory) => hasProgram(directory, "uv"))) {
    return formatShellCommands(["uv", "pip", "install", "--python", python, requirement]);
  }
  return formatShellCommands([python, "-m", "ensurepip"], pipCommand);
}

function listPathDirectories(): string[] {
  return (process.env.PATH ?? "").split(path.delimiter).filter((entry) => path.isAbsolute(entry));
}

/** Return whether `server --version` succeeds. It fails if the `lsp` extra is not installed. */
async function canStart(server: string, log: vscode.OutputChannel): Promise<boolean> {
  if (!existsSync(server)) return false;
  try {
    const { stdout } = await promisify(execFile)(server, ["--version"], { timeout: 60_000 });
    log.appendLine(`${server}: ${stdout.trim()}`);
    return stdout.startsWith("envlint-lsp ");
  } catch (error) {
    log.appendLine(String(error));
    return false;
  }
}

/** Quote and join commands for a POSIX shell, or for PowerShell, the editor's default on Windows. */
function formatShellCommands(...commands: string[][]): string {
  const quote = (word: string) =>
    /^[\w./:-]+$/.test(word) ? word : `'${word.replaceAll("'", IS_WINDOWS ? "''" : "'\\''")}'`;
  const formatCommand = (words: string[]) =>
    (IS_WINDOWS && quote(words[0]) !== words[0] ? "& " : "") + words.map(quote).join(" ");
  return commands.map(formatCommand).join(IS_WINDOWS ? "; " : " && "); // PowerShell 5 has no `&&`.
}
