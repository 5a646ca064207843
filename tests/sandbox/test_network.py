"""A later run reaches only its own servers, and the reference run's while nothing differs."""

import socket
from contextlib import suppress

import pytest


@pytest.fixture
def server():
    """A listener that stands for the user's real service."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


def receive_messages(server):
    messages = []
    while True:
        try:
            connection, _ = server.accept()
        except BlockingIOError:
            return messages
        with connection, suppress(ConnectionResetError):
            connection.setblocking(True)
            messages.append(connection.recv(100))


@pytest.mark.parametrize(
    "statements",
    [
        "number = os.getenv('APP_DB', '0'); client = connect()",
        "number = dict(os.environ).get('APP_DB', '0'); client = connect()",
        "client = connect(); number = os.getenv('APP_DB', '0')",
        "number = cached; client = connect()",
    ],
    ids=["by name", "by scan", "after connecting", "into a global"],
)
def test_the_same_server_is_refused_once_a_difference_is_read(project, server, statements):
    project.write_module(
        "test_a.py",
        f"""
def connect(): return socket.create_connection({server.getsockname()})
def test_leak(): os.environ["APP_DB"] = "15"
def test_ping():
    with connect() as client: client.sendall(b"ping")
def test_load():
    global cached
    if {"cached" in statements}: cached = os.getenv("APP_DB", "0")
def test_flush():
    {statements}
    with client: client.sendall(number.encode())
""",
    )
    project.run_reference()
    assert receive_messages(server) == [b"ping", b"15"]

    result = project.run_sandboxed("--envlint-restore")

    assert list(filter(None, receive_messages(server))) == [b"ping"]
    assert list(result.refusals) == ["test_flush"]
    refusal = result.refusals["test_flush"]
    assert refusal.target == f"127.0.0.1:{server.getsockname()[1]}" and refusal.keys == ("APP_DB",)


def test_a_datagram_to_a_new_address_is_refused(project):
    with (
        socket.socket(type=socket.SOCK_DGRAM) as real,
        socket.socket(type=socket.SOCK_DGRAM) as stub,
    ):
        real.bind(("127.0.0.1", 0))
        stub.bind(("127.0.0.1", 0))
        project.write_module(
            "test_a.py",
            f"""
def test_leak(): os.environ["APP_PORT"] = "{stub.getsockname()[1]}"
def test_send():
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        client.sendto(b"x", ("127.0.0.1", int(os.getenv("APP_PORT", {real.getsockname()[1]}))))
""",
        )
        project.run_reference()

        result = project.run_sandboxed("--envlint-order=reverse")

        assert list(result.refusals) == ["test_send"]
        real.setblocking(False)
        with pytest.raises(BlockingIOError):
            real.recv(1)
