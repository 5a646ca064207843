// Bundles the client and packs envlint.vsix.
import { cpSync, rmSync } from "node:fs";
import { createVSIX } from "@vscode/vsce";
import { buildSync } from "esbuild";

rmSync("dist", { recursive: true, force: true });
buildSync({
  entryPoints: ["src/extension.ts"],
  outfile: "dist/extension.js",
  bundle: true,
  minify: true,
  platform: "node",
  target: "node22", // The bundle runs on the Node.js inside VS Code 1.110, not on the one that builds it.
  external: ["vscode"],
});
// The server is not on PyPI, so the install command that the extension gives names this copy.
for (const name of ["envlint", "envlint-sandbox.pth", "pyproject.toml", "README.md", "LICENSE"]) {
  cpSync(`../../${name}`, `dist/flake8-envlint/${name}`, {
    recursive: true,
    filter: (path) => !path.endsWith("__pycache__"),
  });
}
await createVSIX({
  packagePath: "envlint.vsix",
  dependencies: false,
  allowMissingRepository: true,
  skipLicense: true,
});
