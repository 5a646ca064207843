import json
import os
import shutil
import sysconfig
from pathlib import Path

import pytest

from tests.cli.project import FIXED, LEAK, find_doc_code_block

NEOVIM = shutil.which("nvim")


@pytest.mark.skipif(not NEOVIM and not os.environ.get("CI"), reason="Neovim is not installed")
def test_a_leak_in_an_unsaved_buffer_is_shown_and_fixed(project, tmp_path, monkeypatch):
    assert NEOVIM, "CI must have Neovim 0.11 or later on the PATH"
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    for kind in ("STATE", "CACHE", "DATA"):
        monkeypatch.setenv(f"XDG_{kind}_HOME", str(tmp_path / kind))
    prefix = '    "\u00e9\U0001f600"; '
    fixed = FIXED.replace("    monkeypatch.", f"{prefix}monkeypatch.")
    project.write("leak.txt", LEAK.replace("    os.", f"{prefix}os."))
    project.write("tests/test_a.py", "")
    other = LEAK.replace("API_KEY", "OTHER")
    project.write("tests/test_stale.py", other)
    project.write("tests/test_untouched.py", LEAK.replace("API_KEY", "THIRD"))
    parts = [
        find_doc_code_block("editors.md", "lua", word) for word in ("vim.lsp.enable", "BufWritePre")
    ]
    script = project.write(
        "run.lua", "".join([*parts, Path(__file__).with_name("session.lua").read_text()])
    )
    result = project.spawn(NEOVIM, "--headless", "--clean", "-l", script)
    assert result.status == 0, result.err
    assert json.loads(result.out) == {
        "code": "ENV101",
        "marked": 'os.environ["API_KEY"] = "test-key"',
        "after_quick_fix": fixed,
        "on_disk_meanwhile": [],
        "after_stale_fixes": other.replace("    os.", "    # second\n    # first\n    os."),
        "untouched_after_fix": FIXED.replace("API_KEY", "THIRD"),
    }
    assert project.read("tests/test_a.py") == fixed
