"""Diagnostics, settings and edits, through the real server."""

import re

import pytest
from lsprotocol import types

import envlint
from tests.cli.project import (
    AT_IMPORT,
    CALLER,
    CHDIR,
    CLEAN,
    FIXED,
    GUARD,
    HELPER,
    LEAK,
    NEW_TEST,
    SKIPPED_RESTORE,
)
from tests.lsp.editor import CODECS, READER, Editor, wait_until
from tests.lsp.editor import client as client
from tests.lsp.editor import session_client as session_client
from tests.lsp.editor import shared_client as shared_client

pytestmark = pytest.mark.asyncio(loop_scope="session")

READING_TEARDOWN = """\
import os

import pytest


@pytest.fixture(autouse=True)
def around():
    os.environ["A"] = "1"
    yield
    del os.environ["A"]
    assert os.environ["B"]
"""
SETS_BOTH = """\
import os
import unittest


class TestBoth(unittest.TestCase):
    def test_both(self):
        os.environ["A"] = "2"
        os.environ["B"] = "2"
"""


async def test_diagnostics_follow_the_buffer_and_the_disk(shared_client, project):
    editor = Editor(shared_client, project)
    assert await editor.open(LEAK) == ["ENV101"]
    assert await editor.change(CLEAN) == []
    assert await editor.change(LEAK.replace("():", "(")) == ["ENV901"]
    assert await editor.change(SKIPPED_RESTORE) == ["ENV201"]
    assert editor.list_related_locations() == [
        ("test_a.py:6", "a failure or an exit here skips the restore"),
        ("test_a.py:7", "the faulty restore"),
    ]
    conftest = project.write("conftest.py", GUARD)
    assert await editor.save(conftest) == []
    conftest.unlink()
    editor.report_changes(conftest)
    await editor.wait_for_codes(["ENV201"])
    assert await editor.save(project.configure('extend-exclude = ["tests"]')) == []
    assert await editor.save(project.configure("")) == ["ENV201"]
    assert await editor.close() == []


@pytest.mark.parametrize("encoding", CODECS)
async def test_positions_and_edits(client, project, encoding):
    def add_special_characters(text):
        text = re.sub(r"    (?=os\.|monkeypatch\.)", '    "\u00e9\U0001f600"; ', text)
        return "\ufeff# \u2028\n\f\n" + text.replace("\n", "\r\n")

    editor = Editor(client, project, "t\u00ebsts/test a_test.py", encoding)
    assert await editor.open(add_special_characters(LEAK)) == ["ENV101"]
    diagnostic_range = editor.diagnostics[0].range
    marked = editor.text[
        editor.get_offset(diagnostic_range.start) : editor.get_offset(diagnostic_range.end)
    ]
    assert marked == 'os.environ["API_KEY"] = "test-key"'
    fix, noqa, fix_all = await editor.request_actions(diagnostic_range.start.line)
    assert (fix.kind, fix.is_preferred, fix_all.kind) == ("quickfix", True, "source.fixAll.envlint")
    assert editor.apply_action(fix) == editor.apply_action(fix_all) == add_special_characters(FIXED)
    assert editor.apply_action(noqa) == editor.text.replace('-key"', '-key"  # noqa: ENV101')
    assert await editor.change(editor.apply_action(noqa)) == []


async def test_actions_obey_the_range_the_kind_and_safety(shared_client, project):
    editor = Editor(shared_client, project)
    await editor.open(LEAK + NEW_TEST)
    assert (
        await editor.request_actions(0, ["quickfix"])
        == await editor.request_actions(4, ["refactor"])
        == []
    )
    fix, _ = await editor.request_actions(4, ["quickfix"])
    assert editor.apply_action(fix) == FIXED + NEW_TEST
    [fix_all] = await editor.request_actions(0, ["source.fixAll"])
    assert editor.apply_action(fix_all).count("monkeypatch.setenv") == 2
    await editor.change(AT_IMPORT)
    _, fix = await editor.request_actions(2)
    assert (fix.title.endswith("(unsafe)"), fix.is_preferred) == (True, False)
    await editor.save(project.configure("unsafe-fixes = true"))
    assert len(await editor.request_actions(0, ["source"])) == 1


async def test_a_file_with_many_findings_has_quick_fixes_too(shared_client, project):
    others = "".join(NEW_TEST.replace("test_new", f"test_{index}") for index in range(24))
    editor = Editor(shared_client, project)
    assert await editor.open(LEAK + others) == ["ENV101"] * 25
    fix, _ = await editor.request_actions(4, ["quickfix"])
    assert editor.apply_action(fix) == FIXED + others


async def test_the_baseline_hides_and_protects_old_tests(shared_client, project):
    project.configure('baseline = "known.json"')
    project.write("tests/test_a.py")
    project.run("--update-baseline")
    editor = Editor(shared_client, project)
    assert await editor.open(LEAK + NEW_TEST) == ["ENV101"]
    [fix_all] = await editor.request_actions(4)
    assert editor.apply_action(fix_all).startswith(LEAK)
    assert "test_new(monkeypatch)" in editor.apply_action(fix_all)


async def test_quick_fix_does_not_modify_baselined_lines(shared_client, project):
    project.configure('baseline = "known.json"')
    project.write("tests/test_a.py")
    project.run("--update-baseline")
    editor = Editor(shared_client, project)
    await editor.open(LEAK + '    os.environ["OTHER"] = "1"\n' + NEW_TEST)
    fix, _ = await editor.request_actions(6, ["quickfix"])
    assert 'os.environ["API_KEY"] = "test-key"' in editor.apply_action(fix).removesuffix(NEW_TEST)
    assert editor.apply_action(fix).endswith('monkeypatch.setenv("OTHER", "1")\n' + NEW_TEST)
    await editor.change(
        LEAK + '    os.environ["API_KEY"] = "2"\n    assert os.environ["API_KEY"]\n'
    )
    [noqa] = await editor.request_actions(6)
    assert "noqa" in noqa.title


async def test_fix_safety_uses_current_disk_contents(shared_client, project):
    editor = Editor(shared_client, project)
    await editor.open(LEAK)
    assert len(await editor.request_actions(4)) == 3
    project.write("conftest.py", GUARD)
    assert await editor.request_actions(4) == []
    assert list(shared_client.diagnostics[editor.uri]) == []


@pytest.mark.parametrize("directory", ["../lib/site-packages/kit/tests", "vendor/kit"])
async def test_nothing_is_offered_in_third_party_code(shared_client, project, directory):
    editor = Editor(shared_client, project, f"{directory}/test_a.py")
    assert await editor.open(LEAK) == await editor.request_actions(4) == []


async def test_invalid_settings_in_skipped_directories_are_not_shown(client, project):
    project.configure('extend-exclude = ["samples"]')
    project.write(".gitignore", "out/\n")
    skipped = [f"{top}/kit/test_a.py" for top in ("samples", "out", ".tox", "vendor")]
    for name in [*skipped, "example/app.py"]:
        project.write(name).with_name("pyproject.toml").write_text("[tool.envlint")
    assert project.run().status == 0
    editor = Editor(client, project)
    await editor.open(LEAK)
    for name in [*skipped, "example/app.py"]:
        assert await Editor(client, project, name).open_document(LEAK) == []
    assert await editor.change(CLEAN) == client.messages == []
    assert await Editor(client, project, "example/test_a.py").open_document(LEAK) == []
    assert await editor.change(CLEAN) == []
    assert len(client.messages) == 1


async def test_a_fix_is_as_safe_as_for_the_project(shared_client, project):
    project.write("tests/test_b.py", READER)
    project.write("tests/test_a.py")
    editor = Editor(shared_client, project)
    await editor.open(LEAK)
    _, fix = await editor.request_actions(4)  # and no "fix all"
    assert (fix.title.endswith("(unsafe)"), fix.is_preferred) == (True, False)
    assert "test_reads" in shared_client.diagnostics[editor.uri][0].message
    project.write("tests/test_b.py", "")
    project.write("conftest.py", READING_TEARDOWN)
    project.write("tests/test_a.py", SETS_BOTH)
    await editor.change(SETS_BOTH)
    project.run("--fix")
    assert project.read("tests/test_a.py") == SETS_BOTH
    actions = await editor.request_actions(7)
    assert actions
    assert not any(action.is_preferred or action.kind != "quickfix" for action in actions)


async def test_an_unused_noqa_is_shown_and_removed(shared_client, project):
    project.configure('extend-select = ["ENV902"]')
    editor = Editor(shared_client, project)
    assert await editor.open(CLEAN.replace("2\n", "2  # noqa: ENV101\n")) == ["ENV902"]
    fix, fix_all = await editor.request_actions(1)
    assert editor.apply_action(fix) == editor.apply_action(fix_all) == CLEAN


async def test_a_uri_may_name_localhost(shared_client, project):
    project.write("conftest.py", GUARD)
    editor = Editor(shared_client, project)
    editor.uri = editor.uri.replace("file://", "file://localhost")
    assert await editor.open(LEAK + CHDIR.removeprefix("import os\n")) == ["ENV102"]


async def test_the_edited_test_is_checked_first_and_the_whole_file_afterwards(
    shared_client, project
):
    call, write = "    log_in()\n", '    os.environ["MODE"] = "1"\n'
    source = f"{HELPER}\n\ndef test_edited():\n{call}    assert os.name\n" + NEW_TEST
    source += '    del os.environ["API_KEY"]\n'
    editor = Editor(shared_client, project)
    assert await editor.open(source) == ["ENV101", "ENV201"]
    editor.send_change(source.replace(call, write * 2 + '    del os.environ["MODE"]\n'))
    await wait_until(lambda: (editor.uri, 2) in shared_client.first_diagnostics)
    # Only the check of the whole file shows that nothing calls the helper any more.
    helper_leak, *others = shared_client.first_diagnostics[editor.uri, 2]
    assert "TOKEN" in helper_leak.message
    assert [diagnostic.range.start.line for diagnostic in others][-1] == 15
    expected = envlint.check_source(editor.text, project.root / "tests/test_a.py")
    await editor.wait_for_codes([finding.code for finding in expected])
    assert others[-1].related_information == editor.diagnostics[-1].related_information
    await editor.change(editor.text.replace(write * 2, "    os.chdir('/')\n"))
    assert "ENV102" in [item.code for item in shared_client.first_diagnostics[editor.uri, 3]]


async def test_a_finding_says_why_it_has_no_fix(shared_client, project):
    project.write("tests/test_a.py", CALLER)
    editor = Editor(shared_client, project, "tests/support.py")
    assert await editor.open(HELPER) == ["ENV101"]
    await editor.wait_for_message("The fix edits other files that call this function")
    assert editor.list_related_locations() == [("test_a.py:5", "this call leads to the change")]
    [noqa] = await editor.request_actions(4)
    assert "noqa" in noqa.title


async def test_invalid_settings_give_one_diagnostic_and_the_last_valid_ones_apply(client, project):
    valid = 'allow = ["API_KEY"]\n'
    settings_uri = project.configure(valid).as_uri()
    editor = Editor(client, project)
    assert await editor.open(LEAK + CHDIR.removeprefix("import os\n")) == ["ENV102"]
    assert await editor.save(project.write("pyproject.toml", "")) == [
        "ENV101",
        "ENV102",
    ]  # mid-save
    for typed, expected in [
        ("sel", "is not valid TOML"),
        ("sel = []", "unknown setting 'sel'"),
        ('select = ["EN"]', "unknown code 'EN'"),
        ('baseline = "kno"', "the baseline does not exist"),
    ]:
        assert await editor.save(project.configure(valid + typed)) == ["ENV102"]
        [diagnostic] = client.diagnostics[settings_uri]
        assert expected in diagnostic.message
        assert diagnostic.range == types.Range(types.Position(3, 0), types.Position(3, len(typed)))
    assert await Editor(client, project, "tests/unit/test_b.py").open_document(LEAK) == []
    assert await Editor(client, project, "other/test_c.py").open_document(CHDIR) == ["ENV102"]
    assert len(client.diagnostics[settings_uri]) == 1
    assert await editor.save(project.configure("")) == ["ENV101", "ENV102"]
    await wait_until(lambda: not client.diagnostics[settings_uri])
    assert client.messages == []


async def test_one_notification_says_that_there_are_no_valid_settings_yet(client, project):
    settings_uri = project.configure("selct = []").as_uri()
    editor = Editor(client, project)
    assert await editor.open(LEAK) == await editor.change(LEAK + "\n") == []
    assert await editor.save(project.configure("selec")) == await editor.request_actions(4) == []
    assert await Editor(client, project, "tests/test_b.py").open_document(LEAK) == []
    [shown] = client.messages
    assert "No file is checked until the settings are valid" in shown.message
    assert "pyproject.toml: unknown setting 'selct'" in shown.message
    assert len(client.diagnostics[settings_uri]) == 1
    assert await editor.save(project.configure("")) == ["ENV101"]
    assert await editor.save(project.configure("selct = []")) == ["ENV101"]
    assert len(client.messages) == 1


async def test_findings_follow_the_unsaved_text_of_other_buffers(shared_client, project):
    project.write("conftest.py", GUARD)
    editor, conftest = Editor(shared_client, project), Editor(shared_client, project, "conftest.py")
    assert await editor.open(LEAK) == await conftest.open_document(GUARD) == []
    await conftest.change("")
    await editor.wait_for_codes(["ENV101"])
    await conftest.close()
    await editor.wait_for_codes([])
    # A closed file whose buffer equalled the disk is read from the disk again.
    await conftest.open_document(GUARD)
    await conftest.close()
    assert await editor.save(project.write("conftest.py", "")) == ["ENV101"]


async def test_findings_follow_a_renamed_directory_and_a_baseline_of_any_name(client, project):
    project.write("tests/kit/__init__.py", "")
    project.write("tests/kit/guards.py", GUARD)
    project.write("tests/conftest.py", "from kit.guards import guard\n")
    project.configure('baseline = "debt/accepted.txt"')
    empty_baseline = project.write("debt/accepted.txt", '{"version": 2, "files": {}}')
    project.write("tests/test_a.py")
    editor = Editor(client, project, watches_files=True)
    assert await editor.open(LEAK) == []
    await wait_until(lambda: client.watched_patterns == ["**/*"])
    old_directory = project.root / "tests/kit"
    editor.report_changes(old_directory, old_directory.rename(project.root / "tests/tools"))
    await editor.wait_for_codes(["ENV101"])
    project.run("--update-baseline")
    editor.report_changes(empty_baseline)
    await editor.wait_for_codes([])


async def test_findings_follow_changes_that_the_editor_does_not_report(client, project):
    """The workspace is `tests/`, so no watcher covers the files above it."""
    project.write("tests/test_a.py")
    editor = Editor(client, project, workspace="tests")
    assert await editor.open(LEAK) == ["ENV101"]
    project.write("fixtures/guards.py", GUARD)
    project.write("conftest.py", "from fixtures.guards import guard\n")
    await editor.wait_for_codes([])
    (project.root / "fixtures").rename(project.root / "other")
    await editor.wait_for_codes(["ENV101"])
