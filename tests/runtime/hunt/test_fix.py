"""`envlint-hunt --fix` keeps only verified edits, and never removes a protective leak."""

import os

import pytest

from envlint._hunt.autofix.measurement import find_guard_lines

APP = "def put(name): os.environ.setdefault(name, '1')\n"
# Neither static analysis nor the plugin can detect that this reads APP_B.
UNDETECTABLE_READ_OF_B = "assert os.system(open('check.txt').read()) == 0"
CHECK = 'test "$APP_B"' if os.name == "posix" else "if not defined APP_B exit 1"


def read_sources(project):
    return {path.name: path.read_bytes() for path in project.root.rglob("*.py")}


def test_static_runtime_and_masked_leaks_are_fixed(project):
    project.write("app.py", APP)
    project.write(
        "test_a.py",
        """
        import app
        def test_direct():
            os.environ["APP_A"] = "1"
        def test_first():
            app.put("APP_B")
        def test_hidden():
            app.put("APP_B")
        def test_victim():
            assert "APP_A" not in os.environ
        """,
    )
    result = project.run_hunt("--fix")
    assert result.status == 0 and result.output.endswith("Leaking tests: 3 before, 0 after\n"), (
        result
    )
    assert "No longer failing: test_a.py::test_victim" in result.output
    assert "Edited and tested: test_a.py" in result.output
    after = project.run_with_report("--envlint-restore")
    assert (after.status, after.leaks) == (0, [])


def test_only_the_edit_that_breaks_a_test_is_reverted(project):
    project.write("check.txt", CHECK)
    tests = "".join(f"def test_{x}():\n    os.environ['APP_{x}'] = '1'\n" for x in "ABCD")
    project.write("test_a.py", tests)
    project.write("test_b.py", f"def test_needs():\n    {UNDETECTABLE_READ_OF_B}\n")
    result = project.run_hunt("--fix")
    assert result.status == 1 and "4 before, 1 after" in result.output, result
    assert "with the edit, test_b.py::test_needs " in result.output
    after = project.run_with_report()
    assert after.status == 0 and [leak[1] for leak in after.leaks] == ["APP_B"]


def test_brittle_test_is_named(project):
    project.write("app.py", APP + "def get(name): return os.environ[name]\n")
    project.write(
        "test_a.py",
        """
        import app
        def test_state_setter():
            app.put("APP_A")
        def test_brittle():
            app.get("app_a".upper())
        """,
    )
    before = read_sources(project)
    result = project.run_hunt("--fix")
    remaining_section = result.output.partition("REMAINING APP_A")[2]
    assert (
        result.status == 1
        and "test_brittle" in remaining_section
        and "No edit was kept" in remaining_section
    ), result
    assert read_sources(project) == before


def test_fix_that_static_analysis_withholds_is_kept_if_the_run_passes(project):
    project.write(
        "test_a.py",
        """
        os.environ["APP_IMPORTED"] = "1"
        def test_leaks():
            os.environ["APP_A"] = os.environ["APP_IMPORTED"]
        def test_reads():
            assert os.environ.get("APP_A", "0").isdigit()
        """,
    )
    result = project.run_hunt("--fix")
    assert result.status == 0 and "Leaking imports: 1 before, 0 after" in result.output, result
    assert project.run_shell_command("envlint").status == 0
    fixed_sources = read_sources(project)
    assert "No edit was kept" in project.run_hunt("--fix").output
    assert read_sources(project) == fixed_sources


@pytest.mark.parametrize(
    ("mark", "arguments"),
    [("skip", []), ("slow", ["-m", "not slow"]), ("slow", ["test_a.py"])],
    ids=["skipped", "deselected", "not collected"],
)
def test_fix_is_withheld_for_a_dependent_test_that_did_not_run(project, mark, arguments):
    tests = "".join(f"def test_{x}():\n    os.environ['APP_{x}'] = '1'\n" for x in "AB")
    project.write("test_a.py", tests)
    project.write(
        "test_b.py", f"@pytest.mark.{mark}\ndef test_needs():\n    assert os.environ['APP_B']\n"
    )
    result = project.run_hunt("--fix", "--", *arguments)
    assert result.status == 1 and "2 before, 1 after" in result.output, result
    reason = "test_b.py::test_needs may depend on the leaked APP_B, and did not run"
    assert result.output.count(reason) == 1, result


def test_test_that_did_not_run_withholds_only_the_last_leak_before_it(project):
    leak = "def test_{}():\n    os.environ['APP_A'] = '{}'\n"
    project.write("test_a.py", leak.format("first", 1) + leak.format("last", 2))
    project.write("test_b.py", "def test_needs():\n    assert os.environ['APP_A']\n")
    project.write("test_c.py", leak.format("afterwards", 3))
    result = project.run_hunt("--fix", "--", "test_a.py", "test_c.py")
    assert "3 before, 1 after" in result.output and "by test_a.py::test_last\n" in result.output


def test_tests_that_did_not_run_withhold_no_fix_if_the_leak_cannot_affect_them(project):
    project.configure(ini='testpaths = ["tests"]')
    project.write("verification/test_b.py", "def test_b():\n    assert os.environ['APP_A']\n")
    project.write(
        "tests/test_a.py",
        """
        def test_slow_needs():
            assert os.environ["APP_A"]
        def test_leaks():
            os.environ["APP_A"] = "1"
            os.environ["name"] = "1"
        def test_slow_spells(request):
            assert request.config.cache.get("name", "1")
        """,
    )
    result = project.run_hunt("--fix", "--", "-k", "not slow")
    assert result.status == 0 and "1 before, 0 after" in result.output, result


def test_leak_that_is_masked_by_one_that_stays_is_fixed(project):
    project.write("app.py", "def enter(): os.getcwd().endswith('sub') or os.chdir('sub')")
    project.write("sub/.keep", "")
    project.write("test_a.py", "import app\ndef test_first():\n    app.enter()\n")
    project.write("test_b.py", "def test_writes():\n    open('output.txt', 'w').close()\n")
    project.write("test_c.py", "import app\ndef test_masked():\n    app.enter()\n")
    result = project.run_hunt("--fix", "--", "test_a.py", "test_c.py")
    assert "2 before (1 masked by earlier leaks), 1 after\n" in result.output, result
    assert "test_b.py::test_writes may write" in result.output


def test_unsafe_fix_in_a_test_that_did_not_run_is_not_kept(project):
    project.write(
        "test_a.py",
        """
        def test_runs():
            os.environ["APP_A"] = "1"
        @pytest.mark.skipif(not os.getenv("APP_SLOW"), reason="slow")
        def test_skipped():
            os.environ["APP_B"] = "1"
        @pytest.mark.skipif(not os.getenv("APP_SLOW"), reason="slow")
        def test_needs():
            assert os.environ["APP_B"]
        """,
    )
    result = project.run_hunt("--fix")
    assert result.status == 0 and "test_skipped did not run" in result.output, result
    assert b'os.environ["APP_B"] = "1"' in read_sources(project)["test_a.py"]


def test_rewrite_that_leaves_its_leak_is_replaced_by_a_guard(project):
    project.write("app.py", APP)
    project.write(
        "test_a.py",
        """
        import app
        def test_writes_twice():
            app.put("APP_A")
            os.environ["APP_A"] = "2"
        """,
    )
    result = project.run_hunt("--fix")
    assert result.status == 0 and "1 before, 0 after" in result.output, result
    assert project.run_with_report().leaks == []


def test_leak_that_an_earlier_monkeypatch_puts_back_is_fixed_in_one_invocation(project):
    project.write("app.py", APP)
    project.write("conftest.py", "@pytest.fixture(autouse=True)\ndef offline(monkeypatch): pass\n")
    project.write(
        "test_a.py",
        """
        import app
        def test_overrides(monkeypatch):
            app.put("APP_A")
            monkeypatch.setenv("APP_A", "2")
        """,
    )
    result = project.run_hunt("--fix")
    assert result.status == 0 and "1 before, 0 after" in result.output, result
    assert "No edit was kept" in project.run_hunt("--fix").output


def test_save_or_removal_does_not_make_the_sandbox_refuse_a_database(project):
    project.write("data.db", "")
    project.write(
        "test_a.py",
        """
        import sqlite3
        class TestApp(unittest.TestCase):
            def setUp(self):
                os.environ["APP_A"] = "1"
                os.environ.pop("APP_B", None)
            def test_first(self):
                os.environ["APP_B"] = "1"
            def test_opens(self):
                sqlite3.connect("data.db").close()
        """,
    )
    result = project.run_hunt("--fix")
    assert result.status == 0 and "sandbox" not in result.output, result


def test_guard_lines_exclude_rewritten_reads():
    before = b"def test():\n    os.environ['A'] = os.environ['B']\n    run()\n    os.chdir(d)\n"
    after = (
        b"def test():\n    monkeypatch.setenv('A', os.environ['B'])\n    run()\n"
        b"    old = os.environ.get('C')\n    with guard():\n        os.chdir(d)\n"
    )
    assert find_guard_lines(before, after) == {4, 5}


def test_leak_into_a_deleted_directory_is_fixed(project):
    project.write(
        "test_a.py",
        """
        import tempfile
        def test_first():
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
                os.chdir(directory)
        def test_second(tmp_path):
            os.chdir(tmp_path)
        """,
    )
    result = project.run_hunt("--fix")
    assert result.status == 0 and "2 before, 0 after" in result.output, result


def test_file_that_cannot_be_imported_is_not_edited(project):
    leak = "def test_it():\n    os.environ['APP_A'] = '1'\n"
    project.write("test_a.py", leak)
    project.write("test_b.py", "import not_installed\n" + leak.replace("APP_A", "APP_B"))
    before = read_sources(project)
    result = project.run_hunt("--fix", "--", "--continue-on-collection-errors")
    assert "Edited and tested: test_a.py\n" in result.output, result
    assert read_sources(project)["test_b.py"] == before["test_b.py"]


def test_test_that_passes_on_any_second_run_is_not_credited(project):
    project.write(
        "test_a.py",
        """
        def test_leaks():
            os.environ["APP_A"] = "1"
        def test_fails_once():
            existed = os.path.exists("marker")
            open("marker", "w").close()
            assert existed
        """,
    )
    result = project.run_hunt("--fix")
    assert "1 before, 0 after" in result.output and "No longer" not in result.output, result


def test_dependent_test_identifies_the_fix_to_revert_without_bisection(project):
    tests = "".join(f"def test_{x}():\n    os.environ['APP_{x}'] = '1'\n" for x in "ABCDEFGH")
    project.write("test_a.py", tests + "def test_needs():\n    assert os.environ['APP_C']\n")
    result = project.run_hunt("--fix")
    assert "8 before, 1 after" in result.output, result
    assert result.output.count(" edits: ") == 2, result


def test_edit_that_makes_its_own_test_leak_is_reverted_without_bisection(project):
    project.write("app.py", "def put(): eval('os.environ')['APP_Z'] = '1'\n")
    tests = "".join(f"def test_{x}():\n    os.environ['APP_{x}'] = '1'\n" for x in "ABCDEFGH")
    cleaner = "def test_cleans():\n    app.put()\n    os.environ.pop('APP_Z', None)\n"
    cleaner += "    assert not os.getenv('APP_Z')\n"
    project.write("test_a.py", f"import app\n{tests}{cleaner}")
    result = project.run_hunt("--fix")
    assert "with the edit, test_a.py::test_cleans leaks APP_Z" in result.output, result
    assert result.status == 0 and result.output.count(" edits: ") == 2, result


def test_known_leaks_and_files_that_did_not_run_are_not_modified(project):
    project.write(
        "test_a.py",
        """
        def test_known():
            os.environ["APP_A"] = "1"  # noqa: ENV101
        def test_new():
            os.environ["APP_B"] = "1"
        """,
    )
    project.write("test_b.py", "def test_not_run():\n    os.environ['APP_C'] = '1'\n")
    before = read_sources(project)
    result = project.run_hunt("--fix", "--", "test_a.py")
    assert result.status == 0 and "2 before (1 known), 1 after (1 known)" in result.output, result
    assert read_sources(project)["test_b.py"] == before["test_b.py"]


def test_nondeterministic_test_reverts_no_edit(project):
    project.write(
        "test_a.py",
        """
        def test_leaks():
            os.environ["APP_A"] = "1"
        def test_passes_once():
            os.mkdir("made")
        """,
    )
    result = project.run_hunt("--fix")
    assert "1 before, 0 after" in result.output, result
    assert "varies without any edit: test_a.py::test_passes_once" in result.output


def test_the_bytes_are_those_that_the_command_writes(project):
    leak = b"import os\n\n\ndef test_a():\n    os.environ['APP_A'] = '1'"
    far_apart = leak + b"\n" * 12 + b"def test_b():\n    os.environ['APP_B'] = '1'\n"
    files = {
        "test_no_line_end.py": leak,
        "test_from windows.py": b"\xef\xbb\xbf" + far_apart.replace(b"\n", b"\r\n"),
        "test_\xe9.py": b"# coding: latin-1\n# \xe9\n" + far_apart,
    }
    if os.name == "posix":
        files['test_"quoted".py'] = leak

    def apply_fix(fix):
        for name, data in files.items():
            (project.root / name).write_bytes(data)
        assert (result := fix()).status == 0, result
        return read_sources(project)

    expected = apply_fix(lambda: project.run_shell_command("envlint --fix"))
    assert apply_fix(lambda: project.run_hunt("--fix")) == expected != files


def test_read_only_file_blocks_only_its_own_fixes(project):
    for name in "ab":
        project.write(f"test_{name}.py", f"def test_it():\n    os.environ['APP_{name}'] = '1'\n")
    (project.root / "test_b.py").chmod(0o444)
    result = project.run_hunt("--fix")
    assert "2 before, 1 after" in result.output and "read-only" in result.output, result


def test_a_file_that_is_saved_during_a_run_is_not_overwritten(project):
    project.write(
        "test_a.py",
        """
        def test_leaks():
            os.environ["APP_A"] = "1"
        def test_saves_the_file():
            # The sandbox allows the write only because the first run opens the file too.
            with open(__file__, "a") as file:
                if "monkey" + "patch" in open(__file__).read():
                    file.write("# saved" + " by hand")
        """,
    )
    result = project.run_hunt("--fix")
    assert result.status == 2 and "an untested edit may be left in" in result.output, result
    assert read_sources(project)["test_a.py"].endswith(b"# saved by hand")


@pytest.mark.skipif(os.name != "posix", reason="uses signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_ctrl_c_reverts_unverified_edits(project, name):
    project.write("test_a.py", "def test_leaks():\n    os.environ['APP_A'] = '1'\n")
    project.write(
        "test_b.py",
        f"""
        import signal, time
        def test_waits():
            if "monkeypatch" in open("test_a.py").read():
                os.kill(int(os.environ['HUNT_PID']), signal.{name})
                time.sleep(300)
        """,
    )
    before = read_sources(project)
    result = project.run_hunt("--fix")
    assert result.status == 130 and result.output.endswith("test_waits.\nNo edit was kept.\n")
    assert read_sources(project) == before and not list(project.root.glob(".envlint-*"))


def test_summary_ends_with_a_command_that_fixes_the_leaks(project):
    project.write("app.py", APP)
    for options in (["--envlint"], ["--envlint-restore", "--envlint-json", "leaks.json"]):
        project.write("test_a.py", "import app\ndef test_a():\n    app.put('APP_A')\n")
        output = project.run_pytest(*options, "-k", "test_a or b").output
        command = output.partition("that no test depends on:\n")[2].splitlines()[0]
        assert (
            project.run_shell_command(command).status == 0 and project.run_with_report().leaks == []
        ), command
