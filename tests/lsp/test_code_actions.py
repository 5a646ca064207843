"""Code actions for a client that gets their edits later, as VS Code and Neovim do."""

import asyncio

import pytest
from lsprotocol import types

from tests.cli.project import CHDIR, CLEAN, FIXED, LEAK, NEW_TEST
from tests.lsp.editor import READER, Editor, wait_until
from tests.lsp.editor import client as client

pytestmark = pytest.mark.asyncio(loop_scope="session")

INVOKED, AUTOMATIC = types.CodeActionTriggerKind.Invoked, types.CodeActionTriggerKind.Automatic
QUICK_FIX, FIX_ALL = ["quickfix"], ["source.fixAll"]
PLANNING_HOOK = """\
import os, pathlib, time
from envlint._base.errors import INTERRUPT_FLAG, Interrupted
from envlint._workspace.workspace import Workspace

directory, check_file = pathlib.Path({directory!r}), Workspace.check_file

def check_file_unless_blocked(self, target):
    if not self.plans_fixes:
        return check_file(self, target)
    while (directory / "blocked").exists():
        (directory / "waiting").touch()
        if INTERRUPT_FLAG.is_requested:
            raise Interrupted
        time.sleep(0.02)
    if (directory / "crash").exists():
        os._exit(9)
    result = check_file(self, target)
    with open(directory / "plans", "a") as log:
        log.write(".")
    return result

Workspace.check_file = check_file_unless_blocked
"""


class PlanningControl:
    """Blocks and counts the planning of fixes in the server's worker process."""

    def __init__(self, directory):
        self.directory = directory
        (directory / "plans").touch()

    def block(self):
        (self.directory / "blocked").touch()

    def unblock(self):
        (self.directory / "blocked").unlink()

    async def wait_until_blocked(self):
        await wait_until((self.directory / "waiting").exists)

    def count_plans(self):
        return (self.directory / "plans").stat().st_size


@pytest.fixture
def planning(tmp_path, customize_server):
    directory = tmp_path / "planning"
    directory.mkdir()
    customize_server(PLANNING_HOOK.format(directory=str(directory)))
    return PlanningControl(directory)


async def request_fix_on_save(editor):
    [action] = await editor.request_actions(0, FIX_ALL, AUTOMATIC)
    return await editor.resolve_action(action)


async def test_the_list_does_not_wait_for_planning_or_for_a_check(client, project, planning):
    planning.block()
    editor = Editor(client, project, resolves_actions=True)
    await editor.open(LEAK)
    await planning.wait_until_blocked()
    fix, noqa, fix_all = await editor.request_actions(4, trigger=INVOKED)
    assert fix.title == "envlint (ENV101) API_KEY: Fix if it is safe"
    assert (fix.is_preferred, fix.edit, fix_all.edit) == (False, None, None)
    assert len(await editor.request_actions(0, FIX_ALL, AUTOMATIC)) == 1
    assert "# noqa: ENV101" in editor.apply_action(await editor.resolve_action(noqa))

    editor.send_change("# one\n# two\n" + LEAK)
    old_line_actions, (moved_fix, _) = await asyncio.gather(
        editor.request_actions(4, QUICK_FIX), editor.request_actions(6, QUICK_FIX)
    )
    assert old_line_actions == []
    assert (await editor.resolve_action(fix)).edit is None
    assert "The file has changed" in client.messages.pop().message
    resolving = asyncio.ensure_future(editor.resolve_action(moved_fix))
    planning.unblock()
    assert editor.apply_action(await resolving) == "# one\n# two\n" + FIXED
    planned_fix, _ = await editor.request_actions(6, QUICK_FIX)
    assert planned_fix.is_preferred
    assert "monkeypatch" in planned_fix.title


async def test_plans_are_made_unrequested_and_kept_until_a_dependency_changes(
    client, project, planning
):
    project.write("tests/test_b.py", CLEAN)
    project.write("tests/test_c.py", CLEAN)
    editor = Editor(client, project, resolves_actions=True)
    await editor.open(LEAK)
    await wait_until(lambda: planning.count_plans() == 2)  # the quick fixes, and the fix on save
    other = Editor(client, project, "tests/test_b.py")
    await other.open_document(CLEAN)
    await other.change(CLEAN + "# unrelated\n")
    await editor.save(project.write("tests/test_a.py"))
    await editor.save(project.write("tests/test_c.py", CLEAN + "# unrelated\n"))
    fix, _ = await editor.request_actions(4, QUICK_FIX)
    assert editor.apply_action(await editor.resolve_action(fix)) == FIXED
    assert editor.apply_action(await request_fix_on_save(editor)) == FIXED
    assert planning.count_plans() == 2

    # The editor does not report this change, and the listed action predates it.
    project.write("tests/test_c.py", READER)
    assert (await editor.resolve_action(fix)).edit is None
    assert "test_reads" in client.messages.pop().message
    project.write("tests/test_c.py", CLEAN)
    assert editor.apply_action(await editor.resolve_action(fix)) == FIXED
    project.write("tests/unit/test_d.py", READER)
    assert (await request_fix_on_save(editor)).edit is None
    assert client.messages == []


async def test_a_change_during_planning_is_seen_before_the_fix_is_applied(
    client, project, planning
):
    project.write("tests/test_b.py", CLEAN)
    planning.block()
    editor, other = (
        Editor(client, project, resolves_actions=True),
        Editor(client, project, "tests/test_b.py"),
    )
    await editor.open(LEAK)
    await other.open_document(CLEAN)
    [action] = await editor.request_actions(0, FIX_ALL, AUTOMATIC)
    resolving = asyncio.ensure_future(editor.resolve_action(action))
    await planning.wait_until_blocked()
    other.send_change(READER)
    await other.request_actions(0, QUICK_FIX)  # The server has now received the change.
    planning.unblock()
    assert (await resolving).edit is None


async def test_save_all_does_not_break_a_test_in_an_unsaved_buffer(client, project):
    project.write("tests/test_a.py")
    editor = Editor(client, project, resolves_actions=True)
    await editor.open(LEAK)
    assert editor.apply_action(await request_fix_on_save(editor)) == FIXED
    other = Editor(client, project, "tests/test_b.py")  # It does not exist on disk.
    await other.open_document(CLEAN)
    other.send_change(READER)
    assert (await request_fix_on_save(editor)).edit is None
    other.send_change(READER + "\n\ndef test_half_typed(")
    assert (await request_fix_on_save(editor)).edit is None
    await other.close()
    assert editor.apply_action(await request_fix_on_save(editor)) == FIXED


async def test_an_unsafe_fix_is_explained_unrequested_and_is_not_the_default(client, project):
    project.write("tests/test_b.py", READER)
    editor = Editor(client, project, resolves_actions=True)
    await editor.open(LEAK)
    await editor.wait_for_message("The fix is unsafe")
    message = editor.diagnostics[0].message
    assert "test_reads" in message
    assert "envlint-hunt --fix" in message
    assert "--unsafe-fixes" not in message
    assert "set it in that test too" in message
    [(location, label)] = editor.list_related_locations()
    assert (location.partition(":")[0], label) == ("test_b.py", "this makes the fix unsafe")
    await editor.save(project.write("tests/test_a.py"))
    assert editor.diagnostics[0].message == message
    await editor.change("# typed\n" + LEAK)
    assert editor.diagnostics[0].message == message

    noqa, fix = await editor.request_actions(5, QUICK_FIX)
    assert "noqa" in noqa.title
    assert (fix.title.endswith("(unsafe)"), fix.is_preferred) == (True, False)
    assert editor.apply_action(await editor.resolve_action(fix)) == "# typed\n" + FIXED

    [fix_all] = await editor.request_actions(0, FIX_ALL, INVOKED)
    assert (await editor.resolve_action(fix_all)).edit is None
    shown = client.messages.pop().message
    assert "No finding in this file has a safe fix. Line 6, API_KEY: The fix is unsafe" in shown
    assert "test_reads" in shown
    await editor.change(CLEAN)
    [fix_all] = await editor.request_actions(0, FIX_ALL, INVOKED)
    await editor.resolve_action(fix_all)
    assert "no findings" in client.messages.pop().message
    assert await editor.request_actions(0, FIX_ALL, AUTOMATIC) == []


async def test_each_action_of_a_selection_names_its_variable(client, project):
    other_test = NEW_TEST.replace("test_new", "test_other").replace("API_KEY", "MODE")
    editor = Editor(client, project, resolves_actions=True)
    await editor.open(LEAK + NEW_TEST + other_test + CHDIR.removeprefix("import os\n"))
    actions = await editor.request_actions(0, QUICK_FIX, last_line=30)
    expected = [
        "envlint (ENV101) API_KEY, line 5",
        "envlint (ENV101) API_KEY, line 10",
        "envlint (ENV101) MODE",
        "envlint (ENV102) working directory",
    ]
    labels = [action.title.partition(":")[0] for action in actions]
    assert labels[::2] == labels[1::2] == expected


async def test_a_script_gets_the_edits_of_fix_all_without_resolving(client, project):
    editor = Editor(client, project, resolves_actions=True)
    await editor.open(LEAK)
    [fix_all] = await editor.request_actions(0, FIX_ALL)
    assert editor.apply_action(fix_all) == FIXED


async def test_the_server_reports_a_crashed_worker_and_starts_another(client, project, planning):
    (planning.directory / "crash").touch()
    editor = Editor(client, project, resolves_actions=True)
    await editor.open(LEAK)
    await editor.wait_for_codes(["ENV901", "ENV101"])
    assert "exited with status 9" in editor.diagnostics[0].message
    (planning.directory / "crash").unlink()
    assert await editor.change(LEAK + "\n") == ["ENV101"]
    assert editor.apply_action(await request_fix_on_save(editor)) == FIXED + "\n"
