// code-server on loopback, and a headless Chromium that drives it.
import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { existsSync, writeFileSync } from "node:fs";
import * as path from "node:path";
import process from "node:process";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import { chromium } from "playwright-core";

const TIMEOUT_MS = 90_000;
// These two are constants of VS Code's `CodeActionOracle` and `CodeActionModel`.
const AUTOMATIC_REQUEST_DELAY_MS = 250;
const POSTPONEMENT_MS = 500;

export async function waitUntil(description, condition) {
  for (const deadline = Date.now() + TIMEOUT_MS; !(await condition()); await sleep(100)) {
    if (Date.now() > deadline) throw new Error(`timed out waiting for ${description}`);
  }
}

export class Editor {
  /** `toolDirectory` is added to the editor's `PATH`, which has neither the server nor uv. */
  constructor(home, toolDirectory) {
    const { CODE_SERVER, PATH } = process.env;
    const directories = PATH.split(":").filter(
      (bin) => !existsSync(`${bin}/envlint-lsp`) && !existsSync(`${bin}/uv`),
    );
    this.extensions = `--extensions-dir=${home}/extensions`;
    this.env = {
      HOME: home,
      PATH: [path.dirname(CODE_SERVER), toolDirectory, ...directories].join(":"),
      EXTENSIONS_GALLERY: "{}",
    };
    // Extensions get the environment of a login shell, in which /etc/profile has replaced `PATH`.
    writeFileSync(`${home}/.profile`, `PATH='${this.env.PATH}'\n`);
  }

  install(vsix) {
    const options = [this.extensions, "--install-extension", vsix];
    execFileSync(process.env.CODE_SERVER, options, { env: this.env });
  }

  async start(projectDirectory) {
    const offline = ["--disable-telemetry", "--disable-update-check", "--disable-proxy"];
    this.password = randomUUID();
    const options = [this.extensions, "--bind-addr=127.0.0.1:0", ...offline];
    this.server = spawn(process.env.CODE_SERVER, options, {
      env: { ...this.env, PASSWORD: this.password },
      stdio: ["ignore", "pipe", "ignore"],
      detached: true, // so that its children can be ended with it
    });
    let address;
    createInterface(this.server.stdout).on("line", (line) => {
      address ??= /listening on (http:\S+)/.exec(line)?.[1];
    });
    await waitUntil("code-server", () => address);
    this.browser = await chromium.launch({
      executablePath: process.env.CHROMIUM,
      args: ["--disable-gpu", "--disable-quic"],
    });
    this.page = await this.browser.newPage({ viewport: { width: 1000, height: 520 } });
    this.page.setDefaultTimeout(TIMEOUT_MS);
    await this.page.request.post(`${address}login`, { form: { password: this.password } });
    await this.page.goto(`${address}?folder=${encodeURIComponent(projectDirectory)}`);
    await this.waitForWorkbench();
  }

  async reload() {
    await this.page.reload();
    await this.waitForWorkbench();
  }

  /** VS Code sets this performance mark when it has restored its views and handles keys. */
  waitForWorkbench() {
    const mark = "code/didStartWorkbench";
    return this.page.waitForFunction((name) => globalThis.performance.getEntriesByName(name).length, mark);
  }

  async stop() {
    await this.browser?.close();
    if (this.server?.exitCode === null) {
      process.kill(-this.server.pid);
      await once(this.server, "exit");
    }
  }

  /** Types into the box of Ctrl+P, and returns the first row that contains `label`. */
  async search(text, label) {
    const box = this.page.locator(".quick-input-box input");
    await this.page.keyboard.press("F1");
    await box.fill(text);
    return this.page.locator(".quick-input-list .monaco-list-row", { hasText: label }).first();
  }

  async runCommand(command) {
    await (await this.search(`>${command}`, command)).click();
  }

  async openFile(name) {
    await (await this.search(name, name)).click();
    await this.page.locator(`.monaco-editor[data-uri$="${name}"] .view-line`).first().waitFor();
  }

  async goToLine(line) {
    await (await this.search(`:${line}:5`, `line ${line}`)).click();
  }

  async getText() {
    const lines = await this.page.locator(".editor-instance .view-line").allTextContents();
    return lines.join("\n").replaceAll("\u00a0", " ");
  }

  waitForText(text) {
    return waitUntil(text, async () => (await this.getText()).includes(text));
  }

  waitForSquiggles(count) {
    const marks = this.page.locator(".editor-instance .squiggly-warning");
    return waitUntil(`${count} squiggles`, async () => (await marks.count()) === count);
  }

  getNotification(text) {
    return this.page.locator(".notifications-toasts .notification-list-item", { hasText: text });
  }

  /** The browser writes an extension's state a moment later, and a reload before that loses it. */
  waitForStoredState(text) {
    return waitUntil(`${text} to be stored`, async () => {
      const state = await this.page.context().storageState({ indexedDB: true });
      return JSON.stringify(state).includes(text);
    });
  }

  /**
   * Moves the cursor down to `line` and presses Ctrl+. once, without a pause between the two.
   * Returns the menu's preselected entry. VS Code drops the request if its own automatic one,
   * which follows a cursor move, finds it still pending.
   */
  async openQuickFixes(line) {
    await this.goToLine(line - 1);
    await this.page.locator(".editor-instance .monaco-editor.focused").waitFor();
    await this.page.keyboard.press("ArrowDown");
    await this.page.keyboard.press("Control+.");
    const entry = this.page.locator(".action-widget .monaco-list-row.focused");
    const message = this.page.locator(".monaco-editor-overlaymessage .message");
    await entry.or(message).waitFor();
    assert.deepEqual(await message.allInnerTexts(), [], `Ctrl+. on line ${line} opened no menu`);
    await this.waitForPostponedRequests();
    return entry;
  }

  /**
   * After Ctrl+., VS Code postpones its automatic requests. When their timers expire, they cancel
   * any pending request, even that of a later Ctrl+. in another file, however fast the server is.
   * The page's own timers expire in order with those, whatever the machine's speed.
   */
  async waitForPostponedRequests() {
    // Requests are postponed until the first postponed one expires, hence the second interval.
    for (const delay of [AUTOMATIC_REQUEST_DELAY_MS, POSTPONEMENT_MS, POSTPONEMENT_MS]) {
      await this.page.evaluate((ms) => new Promise((resolve) => globalThis.setTimeout(resolve, ms)), delay);
    }
  }

  getProblem(text) {
    return this.page.locator(".markers-panel .monaco-list-row", { hasText: text });
  }
}
