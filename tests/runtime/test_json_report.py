"""The JSON report: leak locations, the tests that use each leak, staleness and loading."""

import pytest

APP = """
import pathlib, shutil
def put(name, value="1"): os.environ[name] = str(value)
def get(name): return os.getenv(name)
def reset(): shutil.rmtree(pathlib.Path.home() / ".app", ignore_errors=True)
"""


@pytest.fixture
def suite(project, tmp_path):
    project.write("app.py", APP)
    (tmp_path / "home").mkdir()
    project.environ["HOME"] = str(tmp_path / "home")
    return project


def collect_uses(result):
    return {
        (use["nodeid"].partition("::")[2], use["variable"], use["how"], use["outcome"])
        for use in result.report["uses"]
    }


def test_each_leak_names_the_line_of_test_code_that_led_to_it(suite):
    suite.write(
        "conftest.py",
        """
        import app
        @pytest.fixture(name="renamed")
        def function_scoped():
            yield
            app.put("APP_FUNCTION_SCOPED")  # function_scoped
        @pytest.fixture(scope="module")
        def higher_scoped(request):
            request.addfinalizer(lambda: app.put("APP_HIGHER_SCOPED"))  # higher_scoped
        """,
    )
    suite.write(
        "test_a.py",
        """
        import app, threading
        app.put("APP_IMPORT")  # import
        def retried(test):
            return functools.wraps(test)(lambda *args: test(*args))
        def helper(): app.put("APP_TEST")
        class TestA:
            @retried
            def test_it(self):
                helper()  # test
        def test_fixtures(renamed, higher_scoped): pass
        def test_thread():  # thread
            thread = threading.Thread(target=app.put, args=["APP_THREAD"])
            thread.start(), thread.join()
        class Case(unittest.TestCase):
            @classmethod
            def setUpClass(cls): app.put("APP_CLASS")  # class
            def setUp(self): app.put("APP_SET_UP")  # setUp
            def test_it(self): pass
        """,
    )
    leaks = suite.run_with_report().report["leaks"]
    assert {leak["writer"] for leak in leaks} == {"app.put"}
    owner_locations = {
        leak["variable"]: (code["role"], code["function"], f"{code['path']}:{code['line']}")
        for leak in leaks
        for code in [leak["owner_code"]]
    }
    assert owner_locations == {
        "APP_IMPORT": ("import", "", suite.find_marked_line("test_a.py", "import")),
        "APP_TEST": ("test", "TestA.test_it", suite.find_marked_line("test_a.py", "test")),
        "APP_FUNCTION_SCOPED": (
            "fixture",
            "function_scoped",
            suite.find_marked_line("conftest.py", "function_scoped"),
        ),
        "APP_HIGHER_SCOPED": (
            "fixture",
            "higher_scoped",
            suite.find_marked_line("conftest.py", "higher_scoped"),
        ),
        "APP_THREAD": ("test", "test_thread", suite.find_marked_line("test_a.py", "thread")),
        "APP_CLASS": ("set-up", "Case.setUpClass", suite.find_marked_line("test_a.py", "class")),
        "APP_SET_UP": ("set-up", "Case.setUp", suite.find_marked_line("test_a.py", "setUp")),
    }


@pytest.mark.parametrize(("mode", "outcome"), [("plain", "passed"), ("restore", "failed")])
def test_the_tests_that_use_a_leak_are_recorded_with_their_outcomes(suite, mode, outcome):
    suite.write(
        "test_a.py",
        """
        import app
        def test_early(): assert app.get("APP_A") or app.get("APP_NEVER_LEAKED")
        def test_leaks(tmp_path):
            app.put("APP_A", "hunter2")
            os.chdir(tmp_path)
            open("made", "w").close()
        def test_reads(): assert app.get("APP_A")
        def test_opens(): open("made").close()
        def test_own(monkeypatch, tmp_path):
            monkeypatch.setenv("APP_A", "mine")
            monkeypatch.chdir(tmp_path)
            open(app.get("APP_A"), "w").close()
        def test_sweeps(tmp_path): (tmp_path / "x").write_text(str(len(dict(os.environ))))
        """,
    )
    result = suite.run_with_report("--envlint-restore" if mode == "restore" else "--envlint")
    assert (result.report["mode"], result.report["complete"]) == (mode, True)
    assert {use for use in collect_uses(result) if use[2] != "ran in"} == {
        ("test_early", "APP_A", "read", "failed"),
        ("test_reads", "APP_A", "read", outcome),
        ("test_opens", None, "read", outcome),
    }
    assert "hunter2" not in str(result.report)
    assert ("`pytest --envlint-restore`" in result.output) == (mode == "plain")
    assert suite.run_with_report("-x").report["complete"] is False


def test_start_in_a_leaked_directory_is_recorded_despite_a_later_chdir(suite):
    suite.write(
        "test_a.py",
        """
        def test_leaks(tmp_path): (tmp_path / "made").touch(), os.chdir(tmp_path)
        def test_moves_on(tmp_path):
            found = os.path.exists("made")
            os.chdir(tmp_path)
            assert found
        """,
    )
    assert collect_uses(suite.run_with_report("--envlint-restore")) == {
        ("test_moves_on", None, "ran in", "failed")
    }


PROTECTIVE_LEAKS = {
    "home": ("app.put('HOME', tmp_path)", "app.reset()", "HOME", "deleted"),
    "directory": ("os.chdir(tmp_path)", "open('out', 'w').close()", None, "wrote"),
    "absolute": ("os.chdir(tmp_path)", "os.mkdir(os.path.abspath('out'))", None, "wrote"),
    "child": ("app.put('HOME', tmp_path)", "os.system('exit')", "HOME", "inherited"),
    "reader": (
        "app.put('AWS_PROFILE'); __import__('sys').modules['boto3'] = app",
        "app.get('AWS_PROFILE')",
        "AWS_PROFILE",
        "known reader",
    ),
}


@pytest.mark.parametrize("options", [["-pxdist", "-n1"], ["--envlint-restore"]], ids=" ".join)
@pytest.mark.parametrize("name", PROTECTIVE_LEAKS)
def test_protective_leak_is_reported_and_restoring_is_not_recommended(suite, name, options):
    leak, use, variable, how = PROTECTIVE_LEAKS[name]
    suite.write("test_a.py", f"import app\ndef test_leak(tmp_path): {leak}\ndef test_it(): {use}\n")
    result = suite.run_with_report(*(options if name == "home" or len(options) == 1 else []))
    assert ("test_it", variable, how, "passed") in collect_uses(result), result
    resource = variable or "the working directory"
    assert f"PROTECTIVE LEAK {resource}, leaked by test_a.py::test_leak" in result.output
    assert ("conftest.py" if variable else "monkeypatch.chdir") in result.output
    assert "--envlint-restore" not in result.output


def test_leak_without_side_effects_is_not_protective(suite):
    suite.write(
        "test_a.py",
        """
        import app
        def test_leaks(tmp_path):
            app.put("HOME", tmp_path), app.put("AWS_PROFILE"), os.chdir(tmp_path.anchor)
        def test_scratch(tmp_path):
            (tmp_path / "a" / "b").mkdir(parents=True)
            app.shutil.rmtree(tmp_path / "a")
        def test_looks(): assert "AWS_PROFILE" in os.environ
        def test_own_home(monkeypatch, tmp_path):
            monkeypatch.setenv("HOME", str(tmp_path))
            app.reset()
        """,
    )
    result = suite.run_with_report()
    assert collect_uses(result) == {("test_looks", "AWS_PROFILE", "read", "passed")}
    assert "PROTECTIVE LEAK" not in result.output and "--envlint-restore" in result.output


def test_report_has_no_absolute_path(suite):
    suite.write("test_a.py", "import app\ndef test_it(): app.put('APP_A')\n")
    suite.run_with_report()
    assert str(suite.root) not in (suite.root / "report.json").read_text()


def test_a_file_that_is_edited_during_the_run_is_stale(suite):
    suite.write(
        "test_a.py",
        "import app\ndef test_it(): app.put('APP_A'); open(__file__, 'a').write('# edited')\n",
    )
    assert list(suite.run_with_report().report["digests"]) == ["app.py"]


def test_a_test_that_enters_the_leaked_directory_itself_is_not_protected_by_the_leak(project):
    project.write("data/file", "")
    project.write(
        "test_a.py",
        """
        DATA = os.path.join(os.path.dirname(__file__), "data")
        def test_leak(): os.chdir(DATA)
        def test_own():
            os.chdir(DATA)
            open("file", "w").close()
        def test_inherited(): open("file", "w").close()
        """,
    )

    uses = project.run_with_report().report["uses"]

    assert [use["nodeid"] for use in uses if use["how"] == "wrote"] == ["test_a.py::test_inherited"]
