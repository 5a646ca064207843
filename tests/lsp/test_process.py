"""The server's JSON-RPC behavior: responses, cancellation and shutdown."""

import json
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack

import pytest

from tests.cli.project import LEAK
from tests.entry_points import build_command

NO_LIMITS = """\
from envlint._syntax import limits
limits.MAX_STEPS = limits.MAX_STEPS_PER_EXECUTION = 1e18
"""
NON_TERMINATING_SOURCE = (
    "import os\ndef test_it():\n    step_0('')\ndef step_60(text):\n    os.environ['A'] = text\n"
) + "".join(
    f"def step_{n}(text):\n    step_{n + 1}(text + 'a')\n    step_{n + 1}(text + 'b')\n"
    for n in range(60)
)
FIRST_POSITION = {"line": 0, "character": 0}


class ServerProcess:
    def __init__(self, process):
        self.process = process

    def write(self, body):
        self.process.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self.process.stdin.flush()

    def send(self, method, params=None, **more):
        self.write(
            json.dumps({"jsonrpc": "2.0", "method": method, "params": params, **more}).encode()
        )

    def receive(self):
        headers = dict(line.split(b": ") for line in iter(self._read_header, b""))
        return json.loads(self.process.stdout.read(int(headers[b"Content-Length"])))

    def _read_header(self):
        return self.process.stdout.readline().strip()

    def receive_error(self):
        message = self.receive()
        return message["id"], message["error"]["code"]

    def initialize(self, **params):
        self.send("initialize", {"capabilities": {}, **params}, id=1)
        assert "result" in self.receive()
        return self


@pytest.fixture
def start_server():
    with ExitStack() as stack:

        def start_server(*arguments):
            restore = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
            command = [*build_command("envlint-lsp", restore), *arguments]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.enter_context(process)
            stack.callback(process.kill)
            timeout = threading.Timer(120, process.kill)
            timeout.start()
            stack.callback(timeout.cancel)
            return ServerProcess(process)

        yield start_server


def test_every_request_is_answered(start_server):
    server = start_server("--stdio")
    server.send("shutdown", id="early")
    assert server.receive_error() == ("early", -32002)
    server.initialize()
    for body, answer in [
        (b"{", (None, -32700)),
        (b'"\xff"', (None, -32700)),
        (b"[]", (None, -32600)),
        (b'{"jsonrpc": "2.0", "id": [], "method": "shutdown"}', (None, -32600)),
        (b'{"id": 2, "method": "shutdown"}', (2, -32600)),
        (b'{"jsonrpc": "2.0", "id": 3}', (3, -32600)),
        (b'{"jsonrpc": "2.0", "id": 4, "method": "unheard/of"}', (4, -32601)),
        (b'{"jsonrpc": "2.0", "id": 5, "method": "textDocument/codeAction"}', (5, -32602)),
    ]:
        server.write(body)
        assert server.receive_error() == answer, body
    server.send("textDocument/didOpen", {"textDocument": 1})  # a notification gets no answer
    for method, params in [
        ("textDocument/codeAction", {"textDocument": {}}),
        ("textDocument/codeAction", None),
        ("codeAction/resolve", {"title": "no data"}),
        ("codeAction/resolve", {"title": "", "data": ["file:///a.py", 1, "unheard-of", 1, ""]}),
        ("workspace/executeCommand", {"command": "envlint.applyAction", "arguments": [1]}),
        ("envlint/explain", {"code": "ENV999"}),
        ("workspace/executeCommand", {"command": "unheard.of"}),
    ]:
        server.send(method, params, id=6)
        assert server.receive_error() == (6, -32602), params
    server.send("shutdown", id=7)
    assert server.receive()["result"] is None
    server.send("envlint/explain", {"code": "ENV101"}, id=8)
    assert server.receive_error() == (8, -32600)
    server.send("exit")
    assert server.process.wait() == 0


def test_server_responds_during_analysis_and_drops_stale_requests(
    start_server, project, customize_server
):
    customize_server(NO_LIMITS)
    server = start_server().initialize()
    document = {"uri": (project.root / "test_a.py").as_uri()}

    def change_text(text, version):
        change = {"textDocument": {**document, "version": version}}
        server.send("textDocument/didChange", {**change, "contentChanges": [{"text": text}]})

    def request_actions(request_id, **context):
        params = {
            "textDocument": document,
            "range": {"start": FIRST_POSITION, "end": FIRST_POSITION},
        }
        params["context"] = {"diagnostics": [], **context}
        server.send("textDocument/codeAction", params, id=request_id)
        time.sleep(0.3)  # for the work to be under way

    opened = {**document, "languageId": "python", "version": 1, "text": LEAK}
    server.send("textDocument/didOpen", {"textDocument": opened})
    assert server.receive()["params"]["version"] == 1
    change_text(NON_TERMINATING_SOURCE, 2)
    request_actions("light bulb", triggerKind=2)
    assert server.receive()["result"] == []
    server.send("envlint/explain", {"code": "ENV101"}, id="page")
    assert server.receive()["result"].startswith("# env-not-restored (ENV101)")
    request_actions("cancelled", only=["source.fixAll"])
    server.send("$/cancelRequest", {"id": "cancelled"})
    assert server.receive_error() == ("cancelled", -32800)
    request_actions("overtaken", only=["source.fixAll"])
    change_text(LEAK, 3)
    assert server.receive() == {"jsonrpc": "2.0", "id": "overtaken", "result": []}
    published = server.receive()["params"]
    assert (published["version"], published["diagnostics"][0]["code"]) == (3, "ENV101")
    change_text(NON_TERMINATING_SOURCE, 4)
    request_actions("never answered", only=["source.fixAll"])
    server.process.stdin.close()
    assert server.process.wait() == 1


def test_a_request_that_follows_a_cancelled_one_gets_its_quick_fix(start_server, project):
    server = start_server().initialize()
    document = {"uri": (project.root / "test_a.py").as_uri()}
    opened = {**document, "languageId": "python", "version": 1, "text": LEAK}
    server.send("textDocument/didOpen", {"textDocument": opened})
    (diagnostic,) = server.receive()["params"]["diagnostics"]

    def request_actions(request_id, trigger):
        params = {"textDocument": document, "range": diagnostic["range"]}
        params["context"] = {"diagnostics": [diagnostic], "triggerKind": trigger}
        server.send("textDocument/codeAction", params, id=request_id)

    for milliseconds in range(20):  # to interrupt the work at different points
        request_actions(f"light bulb {milliseconds}", 2)
        time.sleep(milliseconds / 1000)
        server.send("$/cancelRequest", {"id": f"light bulb {milliseconds}"})
        request_actions(milliseconds, 1)
        while (answer := server.receive()).get("id") != milliseconds:
            pass
        assert "quickfix" in [action["kind"] for action in answer["result"]]


def test_a_client_that_cannot_resolve_actions_gets_commands(start_server, project):
    server = start_server().initialize(capabilities={"workspace": {"applyEdit": True}})
    document = {"uri": (project.root / "test_a.py").as_uri()}
    opened = {**document, "languageId": "python", "version": 1, "text": LEAK}
    server.send("textDocument/didOpen", {"textDocument": opened})
    (diagnostic,) = server.receive()["params"]["diagnostics"]
    params = {"textDocument": document, "range": diagnostic["range"]}
    server.send("textDocument/codeAction", {**params, "context": {"diagnostics": []}}, id=2)
    fix = server.receive()["result"][0]
    assert "edit" not in fix
    server.send("workspace/executeCommand", fix["command"], id=3)
    request = server.receive()
    assert request["method"] == "workspace/applyEdit"
    assert "monkeypatch.setenv" in json.dumps(request["params"]["edit"])


def test_exit_without_shutdown_is_a_failure(start_server):
    server = start_server().initialize()
    server.send("exit")
    assert server.process.wait() == 1


@pytest.mark.parametrize("named_by", ["argument", "request"])
def test_server_exits_with_its_client_although_stdin_stays_open(start_server, named_by):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as client:
        if named_by == "argument":
            server = start_server(f"--clientProcessId={client.pid}").initialize()
        else:
            server = start_server().initialize(processId=client.pid)
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(0.7)
        assert client.poll() is None
        client.communicate(b"\n")
    assert server.process.wait() == 1


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a console of its own there")
def test_ctrl_c_terminates_the_server(start_server):
    server = start_server().initialize()
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait() == -signal.SIGINT
