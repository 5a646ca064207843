"""Exit when the editor exits, even if one of its child processes keeps stdin open."""

import os
import sys
import threading
import time
lazy import _winapi

_POLL_SECONDS = 0.5
_MAX_PROCESS_ID = 2**31 - 1


def exit_with_process(process_id: int) -> None:
    """Start a thread that exits this process when the process `process_id` has ended.

    Do nothing if no such process exists now: the server may be in a container with its own process
    IDs.
    """

    def poll_process() -> None:
        while _is_running(process_id):
            time.sleep(_POLL_SECONDS)
        os._exit(1)  # There is no state to save, and the thread that reads stdin cannot be stopped.

    if 0 < process_id <= _MAX_PROCESS_ID and _is_running(process_id):
        threading.Thread(target=poll_process, daemon=True).start()


def _is_running(process_id: int) -> bool:
    try:
        if sys.platform == "win32":  # There, `os.kill(pid, 0)` sends a signal.
            handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, process_id)
            try:
                return _winapi.WaitForSingleObject(handle, 0) == _winapi.WAIT_TIMEOUT
            finally:
                _winapi.CloseHandle(handle)
        else:
            os.kill(process_id, 0)
            return True
    except OSError as error:
        return isinstance(error, PermissionError)  # The process belongs to another user.
