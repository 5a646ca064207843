"""Measure the language server's latency and memory, as an editor that resolves actions sees them.

Without a directory, the project is generated. Linux only. docs/performance.md has the results.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import libcst
from sample_projects import SampleProject, create_sample_project

SERVER = str(Path(sys.executable).with_name("envlint-lsp"))
CAPABILITIES = {
    "textDocument": {
        "codeAction": {"dataSupport": True, "resolveSupport": {"properties": ["edit"]}}
    }
}
INVOKED, AUTOMATIC = 1, 2
KEYSTROKE_INTERVAL_SECONDS = 0.05
LISTS_PER_EDIT = 20  # They span the check of the whole file and the planning.


class EditorClient:
    """A synchronous client with one open document, whose last line has a leak."""

    def __init__(self, process: subprocess.Popen[bytes], project: SampleProject) -> None:
        self._process, self._project = process, project
        self._document = {"uri": project.test_path.as_uri()}
        self._version = self._leak_line = 0
        self.request("initialize", capabilities=CAPABILITIES, rootUri=project.root.as_uri())

    def notify(self, method: str, request_id: int | None = None, **params) -> None:
        message = {"jsonrpc": "2.0", "method": method, "params": params}
        body = json.dumps(message | ({"id": request_id} if request_id else {})).encode()
        self._process.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self._process.stdin.flush()

    def receive(self) -> dict:
        stream = self._process.stdout
        headers = dict(line.split(b": ") for line in iter(lambda: stream.readline().strip(), b""))
        return json.loads(stream.read(int(headers[b"Content-Length"])))

    def request(self, method: str, **params):
        self.notify(method, 1, **params)
        while "id" not in (message := self.receive()):
            pass
        return message["result"]

    def edit_document(self) -> list[dict]:
        """Send a new text, and return its diagnostics."""
        self._version += 1
        text = self._project.build_leaking_text(self._version)
        self._leak_line = text.count("\n") - 1
        document = {**self._document, "version": self._version}
        if self._version == 1:
            document |= {"languageId": "python", "text": text}
            self.notify("textDocument/didOpen", textDocument=document)
        else:
            changes = [{"text": text}]
            self.notify("textDocument/didChange", textDocument=document, contentChanges=changes)
        while (params := self.receive()["params"]).get("version") != self._version:
            pass
        return params["diagnostics"]

    def list_actions(self, kind: str, trigger: int) -> list[dict]:
        position = {"line": self._leak_line, "character": 4}
        return self.request(
            "textDocument/codeAction",
            textDocument=self._document,
            range={"start": position, "end": position},
            context={"diagnostics": [], "only": [kind], "triggerKind": trigger},
        )

    def apply_first_action(self, kind: str, trigger: int) -> None:
        self.request("codeAction/resolve", **self.list_actions(kind, trigger)[0])

    def list_process_ids(self) -> list[int]:
        """Return the IDs of the server and of its worker process."""
        tasks = Path(f"/proc/{self._process.pid}/task").iterdir()
        children = " ".join((task / "children").read_text() for task in tasks)
        return [self._process.pid, *map(int, children.split())]

    def get_cpu_seconds(self) -> float:
        # The clock IDs are those that clock_getcpuclockid returns.
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in self.list_process_ids())

    def get_peak_megabytes(self) -> float:
        statuses = (Path(f"/proc/{pid}/status").read_text() for pid in self.list_process_ids())
        return sum(int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) for status in statuses) / 1024


def measure_project(project: SampleProject, rounds: int, *, includes_actions: bool) -> None:
    wall_samples, cpu_samples = defaultdict(list), defaultdict(list)

    @contextmanager
    def measure(name: str) -> Iterator[None]:
        cpu_start, wall_start = client.get_cpu_seconds(), time.perf_counter()
        yield
        wall_samples[name].append(1000 * (time.perf_counter() - wall_start))
        cpu_samples[name].append(1000 * (client.get_cpu_seconds() - cpu_start))

    with subprocess.Popen([SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        client = EditorClient(process, project)
        has_leak = bool(client.edit_document())
        parse_milliseconds = []
        for edit_number in range(3 * rounds):
            start = time.process_time()
            libcst.parse_module(project.build_leaking_text(edit_number))
            parse_milliseconds.append(1000 * (time.process_time() - start))
            time.sleep(KEYSTROKE_INTERVAL_SECONDS)
            with measure("diagnostics after a keystroke"):
                client.edit_document()
        for _ in range(rounds if includes_actions and has_leak else 0):
            client.edit_document()
            for _ in range(LISTS_PER_EDIT):
                with measure("list of actions, after an edit"):
                    client.list_actions("quickfix", INVOKED)
                time.sleep(KEYSTROKE_INTERVAL_SECONDS)
            client.apply_first_action("source.fixAll", AUTOMATIC)
            with measure("list and apply a planned quick fix"):
                client.apply_first_action("quickfix", INVOKED)
            with measure("fix on save, planned"):
                client.apply_first_action("source.fixAll", AUTOMATIC)
        megabytes = client.get_peak_megabytes()

    parse = statistics.median(parse_milliseconds)
    keystroke = statistics.median(cpu_samples["diagnostics after a keystroke"])
    print(
        f"{project.name}: a keystroke takes {keystroke / parse:.1f} parses ({keystroke:.0f} ms"
        f" against {parse:.0f} ms CPU, {project.original_text.count('\n')} lines)"
        + ("" if has_leak else "; the project's fixtures restore the write"),
        flush=True,
    )
    if includes_actions:
        for name, samples in wall_samples.items():
            print(
                f"  {name:<36} median {statistics.median(samples):6.1f} ms, max {max(samples):6.1f}"
                f" ms; CPU {statistics.median(cpu_samples[name]):6.1f} ms; {len(samples)} samples"
            )
        print(f"  peak memory of both processes: {megabytes:.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="*", type=Path, help="repositories; not modified")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keystrokes-only", action="store_true")
    options = parser.parse_args()
    for directory in options.directories or [None]:
        with create_sample_project(directory) as project:
            measure_project(project, options.rounds, includes_actions=not options.keystrokes_only)


if __name__ == "__main__":
    main()
