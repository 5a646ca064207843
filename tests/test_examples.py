"""The examples in fixtures/, and the README's output for them."""

import re
import subprocess
import sys

import pytest

import envlint
from tests.cli.project import REPOSITORY
from tests.fork_server import run_pytest

FIXTURES_DIRECTORY = REPOSITORY / "fixtures"
MARK = re.compile(r"  # expect (ENV\d+)")
EXAMPLES = sorted(
    path for path in FIXTURES_DIRECTORY.rglob("*.py") if MARK.search(path.read_text())
)
each_example = pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)


@pytest.fixture
def project_directory(tmp_path):
    (tmp_path / "pyproject.toml").write_text(
        '[tool.envlint]\nextend-select = ["ENV302", "ENV902"]\n'
    )
    return tmp_path


def test_each_code_is_shown(project):
    shown = {code for path in EXAMPLES for code in MARK.findall(path.read_text())}
    assert shown == set(project.list_rules()) - {"ENV401"}  # fixtures/flaky shows ENV401


@each_example
def test_marked_lines_are_reported(path, project_directory):
    lines = enumerate(path.read_text().splitlines(), 1)
    marked = [(number, mark[1]) for number, line in lines if (mark := MARK.search(line))]
    findings = envlint.check_source(path.read_text(), project_directory / path.name)
    assert [(finding.line, finding.code) for finding in findings] == marked


@each_example
def test_fix_gives_the_fixed_version(path, project_directory):
    codes, source = MARK.findall(path.read_text()), MARK.sub("", path.read_text())
    fixed = (FIXTURES_DIRECTORY / "fixed" / path.relative_to(FIXTURES_DIRECTORY)).read_text()
    result = envlint.fix_source(source, project_directory / path.name, unsafe="ENV301" in codes)
    assert result.source == (source if codes in (["ENV302"], ["ENV901"]) else fixed)
    assert envlint.check_source(fixed, project_directory / path.name) == []


def test_fixed_versions_pass_and_leak_nothing():
    options = ["-penvlint", "--envlint-fail", "-pno:cacheprovider"]
    status, output = run_pytest(
        [*options, "-opythonpath=fixtures/fixed/flaky", "fixtures/fixed"], REPOSITORY
    )
    assert status == 0, output


def test_readme_shows_the_real_output():
    command = [sys.executable, "-m", "envlint", "--no-cache", "fixtures/test_api.py"]
    run = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert run.returncode == 1
    assert run.stdout in (REPOSITORY / "README.md").read_text()


def test_readme_shows_a_fix_that_is_made_in_a_clone():
    command = [sys.executable, "-m", "envlint", "--no-cache", "--diff", "fixtures/test_api.py"]
    run = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    shown = re.search(r"```diff\n(.*?)```", (REPOSITORY / "README.md").read_text(), re.S)[1]
    assert shown in MARK.sub("", run.stdout), run.stderr
