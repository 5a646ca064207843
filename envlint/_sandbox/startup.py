"""Start the sandbox in a process of an `envlint-hunt` run."""

import os

from envlint._sandbox.log import POLICY_FILE, RUN_VARIABLE
from envlint._sandbox.process import ProcessSandbox

_sandbox: ProcessSandbox | None = None


def start_sandbox(*, is_from_site: bool = False) -> ProcessSandbox | None:
    """Return this process's sandbox, starting it if the environment requests one.

    envlint-sandbox.pth calls this with `is_from_site` as the interpreter starts. Where that file
    is not installed, the pytest plugin starts the sandbox, and Python children count as others.
    """
    global _sandbox
    run_directory = os.environ.get(RUN_VARIABLE) if _sandbox is None else None
    if run_directory and os.path.exists(os.path.join(run_directory, POLICY_FILE)):
        _sandbox = ProcessSandbox(run_directory, has_startup_hook=is_from_site)
        _sandbox.install()
    return _sandbox
