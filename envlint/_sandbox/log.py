"""The append-only file through which the processes of one run share their records."""

import marshal
lazy from typing import Any

from envlint._sandbox.system import read_bytes, real_os

RUN_VARIABLE = "ENVLINT_SANDBOX"
"""The environment variable that holds the directory of the current run."""
POLICY_FILE, LOG_FILE = "policy", "log"

# The kinds of record, with their payloads.
CREATED = "created"  # a path that did not exist
RIGHT = "right"  # (operation, target), as the reference run performed it
BOUND = "bound"  # the address of a socket that the run bound
INHERITED = "inherited"  # (scope, state), in the reference run
FAILED = "failed"  # a node ID, in the reference run
TAINT = "taint"  # a differing key that was read
READ = "read"  # (key, node ID)
EXECUTED = "executed"  # (path, qualified name, node ID, replaced keys)
SHARED = "shared"  # (node ID, path, node ID that changed the path earlier)
REFUSAL = "refusal"  # the fields of a `Refusal`
# These two are followed by the name of the xdist worker.
NODE = "node:"  # the node ID of the running test or file
CONTEXT = "context:"  # what a child process needs to know about its parent's scope


class RunLog:
    """A file with one record on each line: its kind, a space, and its marshalled payload in hex.

    Unlike `json`, `marshal` is built in, and accepts sets, tuples and undecodable file names.
    """

    def __init__(self, run_directory: str) -> None:
        self._path = real_os.path.join(run_directory, LOG_FILE)
        self._offset = 0

    def append_record(self, kind: str, payload: Any) -> None:
        """Append a record in one write. The file is reopened, as a child may close descriptors."""
        line = f"{kind} {marshal.dumps(payload).hex()}\n".encode()
        flags = real_os.O_WRONLY | real_os.O_APPEND | getattr(real_os, "O_BINARY", 0)
        try:
            descriptor = real_os.open(self._path, flags)
        except FileNotFoundError:
            return  # A daemon has outlived `envlint-hunt`, which deleted the directory.
        try:
            real_os.write(descriptor, line)
        finally:
            real_os.close(descriptor)

    def read_new_records(self) -> list[tuple[str, Any]]:
        """Return the (kind, payload) records that were completed since the previous call."""
        offset = self._offset
        data = read_bytes(self._path, offset)
        end = data.rfind(b"\n") + 1
        self._offset = offset + end
        return [record for line in data[:end].splitlines() if (record := _parse_line(line))]

    def find_last_payload(self, kind: str) -> Any:
        """Return the payload of the last record of `kind`, or None, without parsing the others."""
        data = b"\n" + read_bytes(self._path)
        start = data.rfind(f"\n{kind} ".encode(), 0, data.rfind(b"\n")) + 1
        record = _parse_line(data[start : data.index(b"\n", start)]) if start else None
        return record and record[1]


def _parse_line(line: bytes) -> tuple[str, Any] | None:
    """Return the record on `line`, or None if a full disk truncated it."""
    kind, _, payload = line.decode().partition(" ")
    try:
        return kind, marshal.loads(bytes.fromhex(payload))
    except ValueError, EOFError:
        return None
