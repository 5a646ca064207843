"""ruff breaks the long statements that a fix writes, and no others."""

import subprocess

import pytest
import ruff

import envlint
from tests.fixes.helpers import collect_ruff_violations, fix_text

VALUES = [
    'str(tmp_path / "some" / "deep" / "folder")',
    'os.environ["PATH"] + os.pathsep + os.path.dirname(os.devnull)',
    'repr({"first": 1, "second": [1, 2, 3, 4]})',
    '",".join(name.upper() for name in os.listdir() if name)',
    '"fast" if os.path.exists(tmp_path) else "careful"',
    '"日本語の値はそれぞれ二桁を使います"',
]
LONG = '    os.environ["APP_FOLDER"] = str(tmp_path / "a" / "rather" / "deep" / "folder" / "in")\n'
TEST = f"import os\n\n\ndef test_folder(tmp_path):\n{LONG}    assert os.sep\n"


@pytest.fixture
def started_commands(monkeypatch):
    commands, run = [], subprocess.run

    def record(command, **options):
        commands.append(command)
        return run(command, **options)

    monkeypatch.setattr(subprocess, "run", record)
    return commands


def run_ruff_format(directory):
    subprocess.run([ruff.find_ruff_bin(), "format", "-q", "--no-cache"], cwd=directory, check=True)


@pytest.mark.parametrize("line_length", [40, 50, 60, 70, 88])
@pytest.mark.parametrize("format_", ["", "indent-style = 'tab'", "quote-style = 'single'"])
@pytest.mark.parametrize("scope", ["function", "module"])
def test_formatted_code_stays_formatted(tmp_path, line_length, format_, scope):
    writes = [f'    os.environ["APP_{index}"] = {value}\n' for index, value in enumerate(VALUES)]
    source = (
        f'import os\n\nimport pytest\n\n\n@pytest.fixture(scope="{scope}")\ndef app(tmp_path):\n'
        f"{''.join(writes)}    if os.path.exists(tmp_path / 'some'):  # rare\n"
        "        print(tmp_path, os.sep)\n    elif os.path.exists(tmp_path / 'any'):\n"
        "        pass\n    yield\n"
    )
    settings = f"[tool.ruff]\nline-length = {line_length}\n[tool.ruff.format]\n{format_}"
    (tmp_path / "pyproject.toml").write_text(settings)
    path = tmp_path / "test_app.py"
    path.write_text(source, encoding="utf-8")
    run_ruff_format(tmp_path)
    result = fix_text(tmp_path, path.read_text(encoding="utf-8"), settings=settings)
    path.write_text(result.source, encoding="utf-8")
    assert result.fixed == len(VALUES)
    assert collect_ruff_violations(tmp_path) == set(), result.source


def test_one_run_serves_every_finding(tmp_path, started_commands):
    tests = (f"\n\ndef test_{number}(tmp_path):\n{LONG}" for number in range(20))
    findings = envlint.check_source("import os\n" + "".join(tests), tmp_path / "test_app.py")
    texts = ["".join(edit.text for edit in finding.fix.edits) for finding in findings]
    assert ["monkeypatch.setenv(\n" in text for text in texts] == [True] * 20
    assert len(started_commands) == 1


def test_short_lines_need_no_run(tmp_path, started_commands):
    assert fix_text(tmp_path, TEST.replace(' / "rather" / "deep"', "")).fixed == 1
    assert started_commands == []


def test_settings_for_another_ruff_version_are_ignored(tmp_path):
    settings = "[tool.ruff]\nrequired-version = '==0.0.1'\nunknown-key = 1"
    assert "monkeypatch.setenv(\n" in fix_text(tmp_path, TEST, settings=settings).source


def test_long_line_stays_without_ruff(tmp_path, monkeypatch):
    absent = str(tmp_path / "absent")
    monkeypatch.setattr(ruff, "find_ruff_bin", lambda: absent)
    assert 'monkeypatch.setenv("APP_FOLDER", str(' in fix_text(tmp_path, TEST).source


def test_other_lines_keep_their_bytes(tmp_path):
    untouched = f"    x=[ 1,2 ,\r\n  3]\r\n    print( x,{'0, ' * 40})\r\n"
    result = fix_text(tmp_path, TEST.replace("\n", "\r\n") + untouched)
    assert "monkeypatch.setenv(\r\n" in result.source
    assert result.source.endswith(untouched)
