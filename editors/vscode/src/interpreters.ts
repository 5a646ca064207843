// Finds the Python interpreter of each workspace folder.
import { existsSync } from "node:fs";
import * as path from "node:path";
import { EXTENSION_ID, type PythonEnvironmentApi, PythonEnvironments } from "@vscode/python-environments";
import { PVSC_EXTENSION_ID, PythonExtension } from "@vscode/python-extension";
import * as vscode from "vscode";

export const IS_WINDOWS = process.platform === "win32";

export function getVenvPython(venvDirectory: string): string {
  return path.join(venvDirectory, IS_WINDOWS ? "Scripts/python.exe" : "bin/python");
}

export class InterpreterFinder {
  private constructor(
    private readonly environmentsApi: PythonEnvironmentApi | undefined,
    private readonly pythonApi: PythonExtension | undefined,
    private readonly log: vscode.LogOutputChannel,
  ) {}

  /** Activate those of Microsoft's two extensions that are installed. Either may export no API. */
  static async create(log: vscode.LogOutputChannel): Promise<InterpreterFinder> {
    const activateApi = <Api>(id: string, getApi: () => Promise<Api>) =>
      vscode.extensions.getExtension(id) && callLoggingErrors(getApi, log);
    return new InterpreterFinder(
      await activateApi(EXTENSION_ID, () => PythonEnvironments.api()),
      await activateApi(PVSC_EXTENSION_ID, () => PythonExtension.api()),
      log,
    );
  }

  onDidChangeSelection(listener: () => unknown): vscode.Disposable {
    const subscriptions = [
      this.environmentsApi?.onDidChangeEnvironment(listener),
      this.pythonApi?.environments.onDidChangeActiveEnvironmentPath(listener),
    ];
    return vscode.Disposable.from(...subscriptions.filter((item) => item !== undefined));
  }

  async findPythons(): Promise<string[]> {
    const folders = vscode.workspace.workspaceFolders ?? [];
    const uris = folders.length ? folders.map((folder) => folder.uri) : [undefined];
    return (await Promise.all(uris.map((uri) => this.findFolderPythons(uri)))).flat();
  }

  /** Ask the Python Environments extension, then the Python extension, then look in the folder. */
  private async findFolderPythons(folder: vscode.Uri | undefined): Promise<string[]> {
    const queries = [
      async () => (await this.environmentsApi?.getEnvironment(folder))?.execInfo.run.executable,
      async () => {
        const environments = this.pythonApi?.environments;
        const selected = environments?.getActiveEnvironmentPath(folder);
        return selected && (await environments?.resolveEnvironment(selected))?.executable.uri?.fsPath;
      },
    ];
    for (const query of queries) {
      const python = await callLoggingErrors(query, this.log);
      if (python && path.isAbsolute(python)) return [python];
    }
    const venvDirectories = folder ? [".venv", "venv"].map((name) => path.join(folder.fsPath, name)) : [];
    return venvDirectories.map(getVenvPython).filter((python) => existsSync(python));
  }
}

async function callLoggingErrors<Result>(call: () => Promise<Result>, log: vscode.LogOutputChannel) {
  try {
    return await call();
  } catch (error) {
    log.warn(String(error));
    return undefined;
  }
}
