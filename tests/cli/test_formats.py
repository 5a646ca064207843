import json
import re
import sys
from urllib.parse import unquote

import pytest

from tests.cli.project import AT_IMPORT, CALLER, CHDIR, FIXED, HELPER, LEAK, SKIPPED_RESTORE
from tests.text_edits import split_lines

HOSTILE_NAME = "test_a,b: 100%\n\x1b[2J\u00e9.py"
HOSTILE_SOURCE = LEAK.replace("API_KEY", "A\\x1b[2J\\n::error::%").replace(
    '"test-key"', '"1"  # \x1b]0;title\x07 \x9b \u202e'
)


def apply_position_edits(source, edits):
    """Apply `(start, end, text)` edits to `source`. Positions are 1-based `(row, column)`."""
    lines = split_lines(source)

    def get_offset(row, column):
        return len("".join(lines[: row - 1])) + column - 1

    for start, end, text in reversed(edits):
        source = source[: get_offset(*start)] + text + source[get_offset(*end) :]
    return source


def test_json_has_ruffs_fields_and_a_fix_that_applies(project):
    path = project.write("test_a.py", LEAK.replace("\n", "\r\n"))
    [row] = json.loads(project.run("--output-format=json").out)
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--output-format=json", "-"]
    [ruff_row] = json.loads(project.spawn(*command, "--select=F401", stdin="import os\n").out)
    assert row.keys() >= ruff_row.keys()
    assert row["fix"].keys() == ruff_row["fix"].keys()
    assert row["fix"]["edits"][0].keys() == ruff_row["fix"]["edits"][0].keys()
    assert (row["filename"], row["code"], row["variable"]) == (str(path), "ENV101", "API_KEY")
    assert row["location"] == {"row": 5, "column": 5}
    assert row["end_location"] == {"row": 5, "column": 39}
    edits = [
        (edit["location"].values(), edit["end_location"].values(), edit["content"])
        for edit in row["fix"]["edits"]
    ]
    assert apply_position_edits(project.read("test_a.py"), edits) == FIXED.replace("\n", "\r\n")


def test_json_says_why_there_is_no_fix(project):
    project.write("tests/support.py", HELPER)
    project.write("tests/test_a.py", CALLER)
    [row] = json.loads(project.run("--output-format=json").out)
    assert row["fix"] is None
    assert f"help: {row['no_fix']}" in project.run("--output-format=full").out


def test_json_and_sarif_are_printed_for_a_clean_project(project):
    assert json.loads(project.run("--output-format=json").out) == []
    assert json.loads(project.run("--output-format=sarif").out)["runs"][0]["results"] == []


def test_sarif(project):
    project.write(f"tests/{HOSTILE_NAME}", SKIPPED_RESTORE)
    log = json.loads(project.run("--output-format=sarif").out)
    [run] = log["runs"]
    [result] = run["results"]
    assert log["version"] == "2.1.0"
    assert run["tool"]["driver"]["rules"][result["ruleIndex"]]["id"] == result["ruleId"] == "ENV201"
    location = result["locations"][0]["physicalLocation"]
    assert re.fullmatch(r"[\w./%-]+", location["artifactLocation"]["uri"], re.ASCII)
    assert unquote(location["artifactLocation"]["uri"]) == f"tests/{HOSTILE_NAME}"
    assert location["region"] == {"startLine": 5, "startColumn": 5, "endLine": 5, "endColumn": 39}
    assert result["relatedLocations"][0]["physicalLocation"]["region"] == {"startLine": 7}
    edits = []
    for replacement in result["fixes"][0]["artifactChanges"][0]["replacements"]:
        region = list(replacement["deletedRegion"].values())
        edits.append((region[:2], region[2:], replacement["insertedContent"]["text"]))
    assert apply_position_edits(SKIPPED_RESTORE, edits) == FIXED


def test_sarif_says_how_its_lines_are_counted(project):
    source = LEAK.replace("\n", "\r", 2)
    project.write("test_a.py", source)
    [run] = json.loads(project.run("--output-format=sarif").out)["runs"]
    lines = re.split("|".join(run.get("newlineSequences", ["\r\n", "\n"])), source)
    region = run["results"][0]["locations"][0]["physicalLocation"]["region"]
    assert lines[region["startLine"] - 1] == '    os.environ["API_KEY"] = "test-key"'


def test_a_variable_cannot_become_a_sarif_link_or_placeholder(project):
    project.write("test_a.py", LEAK.replace("API_KEY", "[a](1){0}"))
    [result] = json.loads(project.run("--output-format=sarif").out)["runs"][0]["results"]
    assert r"\[a\](1){{0}}" in result["message"]["text"]


def test_github(project):
    project.write(HOSTILE_NAME, HOSTILE_SOURCE)
    [line] = project.run("--output-format=github").out.splitlines()
    property_text, message = re.fullmatch(r"::error ([^:]*)::(.*)", line).groups()
    properties = dict(pair.split("=") for pair in property_text.split(","))
    assert unquote(properties.pop("file")) == HOSTILE_NAME.replace("\x1b", "\\x1b")
    assert properties.items() >= {"title": "envlint (ENV101)", "line": "5", "col": "5"}.items()
    assert "::error::%25" in message


def test_full_groups_by_test_and_shows_restore_and_fix(project):
    project.write("test_a.py", SKIPPED_RESTORE)
    message = project.run().out
    title, finding, *rest = project.run("--output-format=full").out.splitlines()
    assert (title, finding) == ("test_a.py::test_key", message.rstrip("\n"))
    assert rest[:7] == [
        '     5 |     os.environ["API_KEY"] = "test-key"',
        "       |     ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^",
        '     6 |     assert os.environ["API_KEY"]',
        "       |     ---------------------------- a failure or an exit here skips the restore",
        '     7 |     del os.environ["API_KEY"]',
        "       |     ------------------------- the faulty restore",
        "  note: it leaks only after a failure or an early exit",
    ]
    assert rest[7].startswith("  fix: ")
    assert "       + def test_key(monkeypatch):" in rest
    assert '     7 -     del os.environ["API_KEY"]' in rest


def test_a_fix_for_several_findings_is_shown_once(project):
    project.write("test_a.py", LEAK + '    os.environ["OTHER"] = "1"\n')
    out = project.run("--output-format=full").out
    assert (out.count("::test_key"), out.count("ENV101"), out.count("fix: ")) == (1, 2, 1)


@pytest.mark.parametrize("name", ["concise", "full", "json", "github", "sarif"])
def test_control_characters_are_escaped(project, name):
    project.write(HOSTILE_NAME, HOSTILE_SOURCE)
    project.write("app\x1b.py", "")
    result = project.run("--output-format", name, ".", "app\x1b.py")
    assert result.status == 1
    assert (result.out + result.err).replace("\n", "").isprintable()
    assert not re.search("^::error::", result.out, re.M)


def test_colored_diff_contains_only_color_escapes(project):
    project.write(HOSTILE_NAME, HOSTILE_SOURCE)
    out = project.run("--diff", "--color=always").out
    assert "\x1b[32m+def test_key(monkeypatch):" in out
    assert re.sub(r"\x1b\[[\d;]+m|\n", "", out).isprintable()


@pytest.mark.parametrize(
    ("variable", "arguments", "coloured"),
    [
        (None, [], False),
        (None, ["--color=always"], True),
        ("FORCE_COLOR", [], True),
        ("FORCE_COLOR", ["--color=never"], False),
        ("NO_COLOR", ["--color=always"], True),
    ],
)
def test_colour(project, monkeypatch, variable, arguments, coloured):
    project.write("test_a.py")
    plain = project.run().out
    if variable:
        monkeypatch.setenv(variable, "1")
    out = project.run(*arguments).out
    assert (out != plain) == coloured
    assert re.sub(r"\x1b\[[\d;]+m", "", out) == plain


def test_statistics(project):
    for name, source in zip("abcd", (LEAK, CHDIR, CHDIR, AT_IMPORT), strict=True):
        project.write(f"test_{name}.py", source)
    result = project.run("--statistics")
    assert result.status == 1
    assert result.out.splitlines() == [
        "2\tENV102\t[*] cwd-not-restored",
        "1\tENV101\t[*] env-not-restored",
        "1\tENV301\t[ ] import-time-change",
    ]
    rows = json.loads(project.run("--statistics", "--output-format=json").out)
    assert [(row["code"], row["count"]) for row in rows][:2] == [("ENV102", 2), ("ENV101", 1)]


def test_findings_of_one_faulty_restore_are_grouped_in_full_and_named_once(project):
    tests = "".join(
        f'    def test_{name}(self):\n        os.environ["{name}"] = "1"\n' for name in "ABC"
    )
    project.write(
        "test_a.py",
        "import os\nimport unittest\nclass TestA(unittest.TestCase):\n"
        "    def setUp(self):\n        self.saved = dict(os.environ)\n"
        "    def tearDown(self):\n        os.environ.update(self.saved)\n" + tests,
    )
    concise, full = project.run(), project.run("--output-format=full")
    assert concise.codes == full.codes == ["ENV202"] * 3
    assert concise.err.count("3 findings come from one faulty restore: test_a.py:7\n") == 1
    assert full.out.startswith("One faulty restore causes 3 findings: test_a.py:7\n")
    assert full.out.count("the faulty restore") == full.out.count("fix:") == 1


def test_full_lists_inconclusive_writes_also_from_the_cache_and_with_diff(project):
    source = """\
import os, unittest, app
class TestFixed(unittest.TestCase):
    def test_fixed(self):
        os.environ["OTHER"] = "1"
def test_patch(monkeypatch):
    monkeypatch.setenv(app.get_name(), "1")
    os.environ["LEVEL"] = "2"
"""
    project.write("test_a.py", source)
    expected = "  test_a.py:7: in test_patch, LEVEL may be restored on line 6, by a patch"
    assert "Inconclusive" not in project.run().out
    for _ in range(2):
        assert expected in project.run("--output-format=full").out
    assert expected in project.run("--output-format=full", "--diff").err
    project.run("--fix")
    result = project.run("--output-format=full")
    assert (result.status, result.out.startswith("Inconclusive")) == (0, True)
    assert project.run()[:2] == project.run("--statistics")[:2] == (0, b"")
