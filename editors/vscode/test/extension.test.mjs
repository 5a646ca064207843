// One session with the packaged extension, in a project of 1,000 test files. Each step builds on
// those before it. With SERVER, the path of an envlint-lsp, the steps that install it are omitted,
// and STEPS may select others by a regular expression.
import assert from "node:assert/strict";
import { execFileSync, execSync } from "node:child_process";
import * as fs from "node:fs";
import { tmpdir } from "node:os";
import * as path from "node:path";
import process from "node:process";
import { test } from "node:test";
import { createVSIX } from "@vscode/vsce";
import { Editor, waitUntil } from "./editor.mjs";

const buildLeakingSource = (name) => `import os


def test_key():
    os.environ["${name}"] = "test-key"
    assert os.environ["${name}"]
`;
const buildFixedSource = (name) => `import os


def test_key(monkeypatch):
    monkeypatch.setenv("${name}", "test-key")
    assert os.environ["${name}"]
`;
const SKIPPED_RESTORE = `import os

from shop import checkout


def test_checkout():
    os.environ["CURRENCY"] = "EUR"
    assert checkout().total == "12,00"
    del os.environ["CURRENCY"]
`;
const buildReadingSource = (name) => `import os


def test_reads():
    assert os.environ["${name}"]
`;
const TEST_FILE_COUNT = 1000;
const KEY_PRESS_COUNT = 10;
const QUIET_SETTINGS = {
  "workbench.startupEditor": "none",
  "workbench.colorTheme": "Light Modern",
  "workbench.secondarySideBar.defaultVisibility": "hidden",
  "chat.disableAIFeatures": true,
  "editor.minimap.enabled": false,
  "editor.quickSuggestions": { other: "off" },
  "files.autoSave": "off",
  "explorer.autoReveal": false,
  "editor.cursorBlinking": "solid",
  "workbench.reduceMotion": "on",
  "editor.autoClosingBrackets": "never",
  "editor.autoClosingQuotes": "never",
  "security.workspace.trust.startupPrompt": "never",
};
const manual = fs.readFileSync("../../docs/editors.md", "utf8");
const FIX_ON_SAVE = JSON.parse(/```json\n([^`]*codeActionsOnSave[^`]*)```/.exec(manual)[1]);

const home = fs.mkdtempSync(path.join(tmpdir(), "envlint-"));
const projectDirectory = path.join(home, "shop");
const toolDirectory = path.join(home, "tools");
const editor = new Editor(home, toolDirectory);
const readFile = (name) => fs.readFileSync(path.resolve(projectDirectory, name), "utf8");

function readLog() {
  const logs = path.join(home, ".local/share/code-server/logs");
  const names = fs.readdirSync(logs, { recursive: true });
  const extensionLogs = names.filter((name) => name.endsWith("envlint.log"));
  return extensionLogs.map((name) => readFile(path.join(logs, name))).join("");
}

/** Return the ID of the server's worker process, a descendant of this test's code-server. */
function findWorkerProcess() {
  const listing = execFileSync("pgrep", ["--list-full", "--session", String(editor.server.pid)]);
  return Number(/^(\d+) .*envlint._lsp.worker_main/m.exec(listing.toString())[1]);
}

function writeFile(name, content, mode) {
  const file = path.resolve(projectDirectory, name);
  fs.mkdirSync(path.dirname(file), { recursive: true });
  fs.writeFileSync(file, typeof content === "string" ? content : JSON.stringify(content), { mode });
}

/**
 * Install a stub of one of Microsoft's extensions, which are only available from a marketplace.
 * It reports the first of `pythons`, and its command moves to the next.
 */
async function installExtensionStub(name, pythons) {
  const cwd = path.join(home, name);
  writeFile(`${cwd}/package.json`, {
    publisher: "ms-python",
    name,
    version: "1.0.0",
    engines: { vscode: "^1.110.0" },
    main: "main.js",
    pythons,
    files: ["main.js"],
    activationEvents: ["onLanguage:python"],
    contributes: { commands: [{ command: `${name}.select`, title: `Next selection of ${name}!` }] },
  });
  writeFile(`${cwd}/main.js`, fs.readFileSync("test/python-extension.cjs", "utf8"));
  const packagePath = `${cwd}/stub.vsix`;
  const lenient = { dependencies: false, allowMissingRepository: true, skipLicense: true };
  await createVSIX({ cwd, packagePath, ...lenient });
  editor.install(packagePath);
}

async function readInstallCommand(text) {
  const message = editor.getNotification(text).locator("[class$=message]");
  return /run: (.*)/.exec(await message.innerText())[1];
}

async function closeAllWithoutSaving(page) {
  await editor.runCommand("View: Close All Editors");
  await page.getByRole("button", { name: "Don't Save" }).click();
}

const installationSteps = {
  async "an untrusted workspace starts nothing"(page) {
    await editor.openFile("test_save.py");
    await page.locator(".statusbar-item", { hasText: "Restricted Mode" }).waitFor();
    // The language comes from a built-in extension, so all extensions are now registered.
    await page.locator(".statusbar-item", { hasText: "Python" }).waitFor();
    const command = await editor.search(">envlint: Fix all", "envlint: Fix all");
    await page.locator(".quick-input-list .monaco-list-row").first().waitFor();
    assert.equal(await command.count(), 0);
    assert.ok(!fs.existsSync(`${projectDirectory}/trap.ran`));
    await editor.runCommand("Manage Workspace Trust");
    await page.getByRole("button", { name: /^Trust\b/ }).first().click();
    await editor.getNotification("trap, which cannot be started").waitFor();
    assert.ok(fs.existsSync(`${projectDirectory}/trap.ran`));
    await page.keyboard.press("Escape");
  },

  async "without an environment, the install command creates one, and is shown once"() {
    writeFile(".vscode/settings.json", {});
    const command = await readInstallCommand("no Python environment is selected");
    const venv = `${projectDirectory}/.venv`;
    assert.ok(command.startsWith(`python3 -m venv ${venv} && ${venv}/bin/python -m pip install `), command);
    await editor.waitForStoredState("is not installed");
    await editor.reload();
    await editor.openFile("test_save.py");
    await waitUntil("a second search", () => readLog().includes("already reported"));
    assert.equal(await editor.getNotification("is not installed").count(), 0);
  },

  async "the install command works in an environment made by uv"() {
    const venv = `${projectDirectory}/.venv`;
    execFileSync(process.env.UV, ["venv", "--quiet", "--python", process.env.PYTHON, venv]);
    await editor.runCommand("envlint: Restart server");
    const commandWithoutUv = await readInstallCommand("ensurepip");
    assert.ok(commandWithoutUv.startsWith(`${venv}/bin/python -m ensurepip && `), commandWithoutUv);
    fs.mkdirSync(toolDirectory);
    fs.symlinkSync(process.env.UV, `${toolDirectory}/uv`);
    await editor.getNotification("ensurepip").getByRole("button", { name: "Try again" }).click();
    const command = await readInstallCommand("uv pip install");
    const env = { ...process.env, PATH: `${toolDirectory}:${process.env.PATH}`, UV_COMPILE_BYTECODE: "1" };
    execSync(command, { stdio: "pipe", env });
    await editor.getNotification("uv pip install").getByRole("button", { name: "Try again" }).click();
    await editor.waitForSquiggles(1);
  },
};

const editingSteps = {
  async "the quick fix appears at the first key press after a cursor move"(page) {
    for (let index = 0; index < KEY_PRESS_COUNT; index++) {
      await editor.openFile(`test_module_${index}.py`);
      await editor.waitForText(`KEY_${index}"`);
      await editor.waitForSquiggles(1);
      const entry = await editor.openQuickFixes(5);
      assert.match(await entry.innerText(), new RegExp(`ENV101. KEY_${index}:`));
      await page.keyboard.press("Enter");
      await editor.waitForText(`monkeypatch.setenv("KEY_${index}"`);
    }
    await closeAllWithoutSaving(page);
  },

  async "saving fixes the file, where the settings ask for it"(page) {
    await editor.openFile("test_save.py");
    await editor.waitForSquiggles(1);
    await editor.goToLine(7);
    await page.keyboard.type("# typed");
    await page.keyboard.press("Control+s");
    const expected = buildFixedSource("SAVE") + "# typed";
    await waitUntil("the fixed file", () => readFile("tests/test_save.py") === expected);
    await editor.waitForSquiggles(0);
  },

  async "a key typed right after Ctrl+S does not cancel the save"(page) {
    await editor.openFile("test_typed_during_save.py");
    await editor.waitForSquiggles(1);
    await editor.goToLine(7);
    // With its worker process stopped, the server cannot plan the fix however long the save waits.
    const workerId = findWorkerProcess();
    process.kill(workerId, "SIGSTOP");
    try {
      await page.keyboard.type("# first");
      await page.keyboard.press("Control+s");
      await page.keyboard.type(" second");
      await waitUntil("the save", () => readFile("tests/test_typed_during_save.py").includes("# first"));
    } finally {
      process.kill(workerId, "SIGCONT");
    }
    // VS Code drops a save of the version that it is still saving, so this makes a new version.
    await page.keyboard.type(" third");
    await page.keyboard.press("Control+s");
    const expected = buildFixedSource("SLOW") + "# first second third";
    await waitUntil("the fixed file", () => readFile("tests/test_typed_during_save.py") === expected);
  },

  async "Save All does not break a test that is saved with it, and Problems says why"(page) {
    await editor.openFile("test_shared.py");
    await editor.goToLine(7);
    await page.keyboard.type("# typed");
    await editor.openFile("test_uses_shared.py");
    await editor.goToLine(5);
    await page.keyboard.press("End");
    await page.keyboard.type(' and os.environ["SHARED"]');
    await editor.runCommand("File: Save All");
    await waitUntil("the saves", () => readFile("tests/test_uses_shared.py").includes("SHARED"));
    await editor.runCommand("Problems: Focus on Problems View");
    await editor.getProblem(/The fix is unsafe.*test_reads.*envlint-hunt --fix/).waitFor();
    await editor.getProblem(/test_uses_shared.py.*this makes the fix unsafe/).waitFor();
    await editor.openFile("test_shared.py");
    await editor.runCommand("envlint: Fix all");
    await editor.getNotification(/No finding in this file has a safe fix.*test_reads/).waitFor();
    assert.equal(readFile("tests/test_shared.py"), buildLeakingSource("SHARED") + "# typed");
    await editor.runCommand("Notifications: Clear All Notifications");
    await editor.runCommand("View: Close All Editors");
  },

  async "half-typed settings are marked in pyproject.toml, and the findings stay"() {
    await editor.openFile("test_stale.py");
    await editor.waitForSquiggles(1);
    await editor.runCommand("Problems: Focus on Problems View");
    const valid = readFile("pyproject.toml");
    writeFile("pyproject.toml", `${valid}[tool.envlint]\nsel`);
    await editor.getProblem("is not valid TOML").waitFor();
    writeFile("pyproject.toml", `${valid}[tool.envlint]\nsel = []`);
    await editor.getProblem("unknown setting 'sel'").waitFor();
    await editor.waitForSquiggles(1);
    assert.equal(await editor.getNotification("envlint").count(), 0);
    writeFile("pyproject.toml", valid);
    await editor.getProblem("unknown setting").waitFor({ state: "detached" });
    await editor.runCommand("View: Toggle Panel Visibility");
  },

  async "a squiggle follows the typing, and a quick fix removes it"(page) {
    await editor.openFile("test_typed.py");
    await editor.goToLine(4);
    await page.keyboard.press("End");
    await page.keyboard.type('\nos.environ["TYPED"] = "test-key"');
    await editor.waitForSquiggles(1);
    await editor.openQuickFixes(5);
    await page.keyboard.press("Enter");
    await editor.waitForText('monkeypatch.setenv("TYPED", "test-key")');
    await editor.waitForSquiggles(0);
  },

  async "a quick fix for an older text is not applied"(page) {
    await editor.openFile("test_stale.py");
    await editor.waitForSquiggles(1);
    await editor.openQuickFixes(5);
    writeFile("tests/test_stale.py", "# one\n# two\n" + buildLeakingSource("STALE"));
    await editor.waitForText("# two");
    await page.keyboard.press("Enter");
    await editor.getNotification("The file has changed").waitFor();
    assert.doesNotMatch(await editor.getText(), /monkeypatch/);
  },

  async "an unsafe fix is explained in the hover, and is not preselected"(page) {
    await editor.openFile("test_import.py");
    await editor.waitForSquiggles(1);
    await editor.runCommand("Problems: Focus on Problems View");
    await editor.getProblem("The fix is unsafe").waitFor();
    await editor.runCommand("View: Toggle Panel Visibility");
    await editor.goToLine(3);
    await editor.runCommand("Show or Focus Hover");
    await page.locator(".monaco-hover", { hasText: "The fix is unsafe" }).waitFor();
    assert.match(await (await editor.openQuickFixes(3)).innerText(), /noqa/);
    await page.keyboard.press("ArrowDown");
    await page.locator(".action-widget .focused", { hasText: "(unsafe)" }).waitFor();
    await page.keyboard.press("Enter");
    await editor.waitForSquiggles(0);
    await editor.waitForText("fixture");
  },

  async "the command fixes all"() {
    await editor.openFile("test_all.py");
    await editor.waitForSquiggles(2);
    await editor.runCommand("envlint: Fix all");
    await editor.waitForText('monkeypatch.setenv("FIRST"');
    await editor.waitForText('monkeypatch.setenv("SECOND"');
    await editor.waitForSquiggles(0);
  },

  async "Problems lists the finding and the lines that explain it"(page) {
    await closeAllWithoutSaving(page);
    await editor.openFile("test_checkout.py");
    await editor.runCommand("Problems: Focus on Problems View");
    await editor.getProblem(/CURRENCY.*ENV201/).waitFor();
    await editor.getProblem("here skips the restore").waitFor();
    await editor.getProblem("the faulty restore").waitFor();
    if (process.env.SCREENSHOT) {
      await editor.runCommand("Notifications: Clear All Notifications");
      await editor.runCommand("View: Toggle Primary Side Bar Visibility");
      await editor.openQuickFixes(7);
      await page.screenshot({ path: process.env.SCREENSHOT });
      await page.keyboard.press("Escape");
    }
  },

  async "the code links to the rule's page"(page) {
    await page.locator(".markers-panel a", { hasText: "ENV201" }).click();
    const preview = page.frameLocator("iframe.webview").frameLocator("#active-frame");
    await preview.getByRole("heading", { name: "restore-skipped (ENV201)" }).waitFor();
    await page.locator(".editor-instance .view-lines").click(); // The preview's frame has the focus.
    await editor.runCommand("View: Close Editors in Other Groups");
  },
};

const environmentSteps = {
  async "the environment comes from Python Environments, then Python, then the folder"() {
    await installExtensionStub("vscode-python-envs", ["/first/bin/python"]);
    await installExtensionStub("python", ["/second/bin/python"]);
    await editor.reload();
    await editor.openFile("test_checkout.py");
    await editor.getNotification("run: /first/bin/python -m pip").waitFor();
    await editor.runCommand("Next selection of vscode-python-envs!");
    await editor.getNotification("run: /second/bin/python -m pip").waitFor();
    await editor.runCommand("Next selection of python!");
    await editor.waitForSquiggles(1);
  },

  async "the setting overrides the environment"() {
    writeFile(".vscode/settings.json", { "envlint.path": "absent" });
    await editor.waitForSquiggles(0);
    writeFile(".vscode/settings.json", { "envlint.path": "~/shop/.venv/bin/envlint-lsp" });
    await editor.waitForSquiggles(1);
  },
};

test("the extension in code-server", async (session) => {
  session.after(async () => {
    await editor.stop();
    fs.rmSync(home, { recursive: true, force: true, maxRetries: 5 });
  });
  const { SERVER, STEPS } = process.env;
  const trust = { "security.workspace.trust.enabled": !SERVER };
  writeFile("../.local/share/code-server/User/settings.json", { ...QUIET_SETTINGS, ...FIX_ON_SAVE, ...trust });
  writeFile(".vscode/settings.json", { "envlint.path": SERVER ?? "trap" });
  writeFile("trap", '#!/bin/sh\ntouch "$0.ran"\nexit 1\n', 0o755);
  writeFile("pyproject.toml", "[tool.pytest.ini_options]\n");
  writeFile("tests/test_save.py", buildLeakingSource("SAVE"));
  writeFile("tests/test_typed.py", "import os\n\n\ndef test_key():\n    assert os.name\n");
  writeFile("tests/test_stale.py", buildLeakingSource("STALE"));
  writeFile("tests/test_all.py", buildLeakingSource("FIRST") + buildLeakingSource("SECOND").replace(/.*\n([^]*)_key\(/, "$1_two("));
  writeFile("tests/test_import.py", 'import os\n\nos.environ["MODE"] = "1"\n\n\ndef test_it(): ...\n');
  writeFile("tests/test_checkout.py", SKIPPED_RESTORE);
  writeFile("tests/test_typed_during_save.py", buildLeakingSource("SLOW"));
  writeFile("tests/test_shared.py", buildLeakingSource("SHARED"));
  writeFile("tests/test_uses_shared.py", buildReadingSource("PATH"));
  for (let index = 0; index < TEST_FILE_COUNT; index++) {
    const otherTests = Array.from({ length: 30 }, (_, number) => `\n\ndef test_${number}(tmp_path):\n    assert tmp_path\n`);
    writeFile(`tests/unit/test_module_${index}.py`, buildLeakingSource(`KEY_${index}`) + otherTests.join(""));
  }
  editor.install(path.resolve("envlint.vsix"));
  await editor.start(projectDirectory);

  const steps = SERVER ? editingSteps : { ...installationSteps, ...editingSteps, ...environmentSteps };
  for (const [name, step] of Object.entries(steps)) {
    if (SERVER && STEPS && !new RegExp(STEPS).test(name)) continue;
    let hasPassed = false;
    await session.test(name, async () => {
      await step(editor.page);
      hasPassed = true;
    });
    if (!hasPassed) return editor.page.screenshot({ path: "failure.png" });
  }
});
