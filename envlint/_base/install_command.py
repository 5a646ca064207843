"""Build the shell command that installs packages into a given Python environment."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path


def format_install_command(python: str, requirements: Sequence[str]) -> str:
    """Return a command that installs `requirements` for the interpreter at the path `python`.

    A virtual environment made by uv has no pip, so the command then uses uv, or else `ensurepip`.
    """
    join_arguments = subprocess.list2cmdline if os.name == "nt" else shlex.join
    pip_command = join_arguments([python, "-m", "pip", "install", *requirements])
    prefix = Path(python).parent.parent
    patterns = ("lib/python*/site-packages/pip", "Lib/site-packages/pip")
    if not (prefix / "pyvenv.cfg").is_file() or any(any(prefix.glob(glob)) for glob in patterns):
        return pip_command
    if shutil.which("uv"):
        return join_arguments(["uv", "pip", "install", "--python", python, *requirements])
    return f"{join_arguments([python, '-m', 'ensurepip'])} && {pip_command}"
