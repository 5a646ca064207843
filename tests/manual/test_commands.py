"""Every command in the manual runs, and prints what the manual shows.

A `console` block has commands after `$ `, each with its output, in which `...` matches any text.
An `sh` block has only commands.
"""

import doctest
import os
import re
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.cases.loader import load_cases
from tests.cli.project import REPOSITORY
from tests.runtime.project import PluginProject

PROJECTS = {
    case.name.partition("/")[2]: case
    for case in load_cases(Path(__file__).with_name("examples.md"))
}
PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
BLOCK_PATTERN = re.compile(r"^(?:<!-- example: (\S+) -->\n)?```(\w*)\n(.*?)^```$", re.M | re.S)
COVERED_ELSEWHERE = {
    "pip install": "tests/test_install.py",
    "fixtures/test_api.py:": "tests/test_examples.py",
    "npm --prefix editors/vscode": "scripts/test-vscode",
    "python -m pytest --envlint": "tests/runtime/test_other_runners.py",
    "benchmarks/": "a benchmark, which is not a test",
    "[-- PYTEST_ARGS]": "a synopsis",
}
"""Text in a block that is not run here, with what runs it or why nothing does."""


class Block(NamedTuple):
    page: str
    project_name: str
    language: str
    text: str


BLOCKS = [
    Block(page.name, *groups)
    for page in PAGES
    for groups in BLOCK_PATTERN.findall(page.read_text(encoding="utf-8"))
]


def create_project(name, directory):
    project = PluginProject(directory / "project")
    if name in PROJECTS:
        for path, text in PROJECTS[name].files.items():
            (project.root / path).parent.mkdir(parents=True, exist_ok=True)
            (project.root / path).write_text(text, encoding="utf-8")
    else:
        shutil.copytree(REPOSITORY / "fixtures" / name, project.root, dirs_exist_ok=True)
        project.environ["PYTEST_ADDOPTS"] = "-p envlint"
    (directory / "home" / ".app").mkdir(parents=True)
    project.environ |= {"HOME": str(directory / "home"), "COLUMNS": "80"}
    return project


def run_command_line(project, command_line):
    arguments = shlex.split(command_line, comments=True)
    if "--stdin-filename" in arguments:
        command_line = f"<{arguments[arguments.index('--stdin-filename') + 1]} {command_line}"
    return project.run_shell_command(command_line)


@pytest.mark.parametrize(
    "block",
    [block for block in BLOCKS if block.project_name],
    ids=lambda block: f"{block.page}-{block.project_name}",
)
def test_example_runs_and_prints_what_is_shown(block, tmp_path):
    project = create_project(block.project_name, tmp_path.resolve())
    if block.language == "sh":
        for command_line in block.text.splitlines():
            result = run_command_line(project, command_line)
            assert result.status in (0, 1), result
        return
    commands = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block.text, re.M)
    assert commands
    for command_line, expected in commands:
        output = run_command_line(project, command_line).output
        output = output.replace(project.environ["HOME"], "/home/ada").replace(os.sep, "/")
        output = output.rstrip("\n") + "\n"
        assert doctest.OutputChecker().check_output(expected, output, doctest.ELLIPSIS), output
    assert Path(project.environ["HOME"], ".app").exists()
    if block.project_name == "flaky":
        fixed_path = REPOSITORY / "fixtures" / "fixed" / "flaky" / "test_app.py"
        assert (project.root / "test_app.py").read_text() == fixed_path.read_text()


def test_every_command_and_output_has_a_test():
    untested_blocks = [
        block
        for block in BLOCKS
        if block.language in ("", "console", "sh", "text")
        and not block.project_name
        and not any(text in block.text for text in COVERED_ELSEWHERE)
    ]
    assert untested_blocks == []
