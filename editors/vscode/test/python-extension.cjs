// As much of the APIs of Microsoft's Python and Python Environments extensions as envlint uses.
const vscode = require("vscode");

exports.activate = (context) => {
  const { name, pythons } = context.extension.packageJSON;
  const changed = new vscode.EventEmitter();
  vscode.commands.registerCommand(`${name}.select`, () => {
    pythons.shift();
    changed.fire({});
  });
  if (name === "vscode-python-envs") {
    return {
      getEnvironment: async () => pythons[0] && { execInfo: { run: { executable: pythons[0] } } },
      onDidChangeEnvironment: changed.event,
    };
  }
  return {
    environments: {
      getActiveEnvironmentPath: () => ({ id: "python", path: pythons[0] ?? "python" }),
      resolveEnvironment: async () => ({ executable: { uri: pythons[0] && vscode.Uri.file(pythons[0]) } }),
      onDidChangeActiveEnvironmentPath: changed.event,
    },
  };
};
