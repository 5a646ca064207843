"""The plugin attributes each leak to its owner and line, and reports no correct code."""

import pytest

TEST_FILE = "test_a.py"


def test_every_kind_of_leak_has_its_owner_and_line(project):
    project.write("app.py", "def login():\n    os.environ['APP_KEY'] = 'k'  # product\n")
    project.write(
        TEST_FILE,
        """
        import app
        def test_product():
            app.login()
        def test_failed():
            os.environ.update(APP_A="1")  # failed
            assert False
        def test_removed():
            del os.environ["APP_SHELL"]  # removed
        def test_bytes():
            os.environb[b"APP_B\\xff"] = b"\\xfe"  # bytes
        def test_directory(tmp_path):
            os.chdir(tmp_path)  # chdir
            with pytest.raises(OSError):
                os.chdir("absent")
        def test_behind_a_patch(monkeypatch):
            os.environ["APP_D"] = "1"  # first
            monkeypatch.setenv("APP_D", "2")
            with mock.patch.dict(os.environ, APP_D="3"):
                pass
        def test_putenv():  # From Python 3.15, `patch.dict` undoes it.
            with open(os.devnull) if hasattr(os, "_clearenv") else mock.patch.dict(os.environ):
                os.putenv("APP_C", "1")  # putenv
        def test_rebound():
            os.environ = os.environ.copy()  # rebound
        """,
    )
    result = project.run_with_report(APP_SHELL="1")
    assert result.leaks == [
        ("test_product", "APP_KEY", project.find_marked_line("app.py", "product")),
        ("test_failed", "APP_A", project.find_marked_line(TEST_FILE, "failed")),
        ("test_removed", "APP_SHELL", project.find_marked_line(TEST_FILE, "removed")),
        ("test_bytes", "APP_B\udcff", project.find_marked_line(TEST_FILE, "bytes")),
        ("test_directory", "directory", project.find_marked_line(TEST_FILE, "chdir")),
        ("test_behind_a_patch", "APP_D", project.find_marked_line(TEST_FILE, "first")),
        ("test_putenv", "APP_C", project.find_marked_line(TEST_FILE, "putenv")),
        ("test_rebound", "environ", project.find_marked_line(TEST_FILE, "rebound")),
    ]
    assert "1 failed, 7 passed" in result.output
    assert "set at app.py:3, called from test_a.py:4" in result.output
    assert result.report["version"] == 2
    assert result.report["leaks"][0]["owner"] == "test_a.py::test_product"


def test_fixtures_imports_unittest_and_doctests_are_owners(project):
    project.write("fast.py", "os.environ['APP_IMPORT'] = '1'  # import\n")
    project.write("usage.txt", "Text\n\n>>> import os\n>>> os.environ['APP_DOC'] = '1'  # doc\n")
    project.write(
        TEST_FILE,
        """
        import fast
        @pytest.fixture(scope="session")
        def higher_scoped():
            os.environ["APP_SESSION"] = "1"  # session
        @pytest.fixture(scope="module", params="ab")
        def varied(request):
            os.environ["APP_" + request.param] = "1"  # module
        @pytest.fixture
        def function_scoped():
            os.environ["APP_FUNCTION_SCOPED"] = "1"  # function
        def test_one(higher_scoped, varied): pass
        def test_two(function_scoped): pass
        class Case(unittest.TestCase):
            @classmethod
            def setUpClass(cls):
                os.environ["APP_CLASS"] = "1"  # class
            def setUp(self):
                os.environ["APP_SETUP"] = "1"  # setUp
            def test_three(self): pass
        """,
    )
    result = project.run_with_report("--doctest-glob=*.txt")
    assert result.leaks == [
        (TEST_FILE, "APP_IMPORT", project.find_marked_line("fast.py", "import")),
        ("higher_scoped", "APP_SESSION", project.find_marked_line(TEST_FILE, "session")),
        ("varied", "APP_a", project.find_marked_line(TEST_FILE, "module")),
        ("varied", "APP_b", project.find_marked_line(TEST_FILE, "module")),
        ("test_two", "APP_FUNCTION_SCOPED", project.find_marked_line(TEST_FILE, "function")),
        ("setUpClass", "APP_CLASS", project.find_marked_line(TEST_FILE, "class")),
        ("test_three", "APP_SETUP", project.find_marked_line(TEST_FILE, "setUp")),
        ("usage.txt", "APP_DOC", project.find_marked_line("usage.txt", "doc")),
    ]


@pytest.mark.parametrize("mode", ["--envlint", "--envlint-fail"])
def test_correct_higher_scoped_fixtures_and_configuration_are_not_reported(project, mode):
    project.write(
        "conftest.py",
        """
        os.environ["APP_TOP"] = "1"
        def pytest_configure():
            os.environ["APP_HOOK"] = "1"
        def pytest_runtest_setup(item):
            os.environ["APP_CURRENT"] = item.name
        @pytest.fixture(scope="session", autouse=True)
        def run_scoped():
            os.environ["APP_AUTO"] = "1"
        """,
    )
    project.write("tests/__init__.py", "os.environ['APP_PACKAGE'] = '1'\n")
    project.write("tests/deep/conftest.py", "os.environ['APP_DEEP'] = '1'\n")
    project.write("tests/deep/test_deep.py", "def test_deep(): assert os.environ['APP_DEEP']\n")
    project.write(
        "tests/test_a.py",
        """
        @pytest.fixture(scope="module")
        def patcher():
            with pytest.MonkeyPatch.context() as patcher:
                yield patcher
        @pytest.fixture(scope="module", params="ab")
        def through_sibling(patcher, request, tmp_path_factory):
            patcher.setenv("APP_A", request.param)
            patcher.chdir(tmp_path_factory.mktemp("d"))
        @pytest.fixture(scope="module")
        def on_the_node(request):
            os.environ["APP_B"] = "1"
            request.node.addfinalizer(lambda: os.environ.pop("APP_B"))
        @pytest.fixture(scope="class")
        def snapshot():
            with mock.patch.dict(os.environ, APP_C="1"):
                yield
        @pytest.fixture(scope="session")
        def late():
            os.environ["APP_D"] = "1"
            yield
            del os.environ["APP_D"]
        def test_one(through_sibling, on_the_node):
            assert os.environ["APP_A"] and os.environ["APP_B"]
        def test_outside_a_class(snapshot): pass
        def test_late(request):
            request.getfixturevalue("late")
        class TestInside:
            def test_two(self, snapshot): assert os.environ["APP_C"]
            def test_three(self, snapshot): assert os.environ["APP_C"]
        def test_configuration():
            for name in "TOP", "HOOK", "AUTO", "PACKAGE", "CURRENT", "SHELL":
                assert os.environ["APP_" + name]
        """,
    )
    result = project.run_with_report(mode, APP_SHELL="1")
    assert (result.status, result.leaks) == (0, []), result
    assert "envlint: no leaks" in result.output


def test_leaks_of_tests_are_not_attributed_to_their_fixture(project):
    project.write(
        TEST_FILE,
        """
        @pytest.fixture(scope="module", autouse=True)
        def guard():
            with mock.patch.dict(os.environ, APP_A="1"):
                yield
        def test_sets(): os.environ["APP_B"] = "1"
        def test_sets_again(): os.environ["APP_B"] = "2"
        def test_removes(): del os.environ["APP_A"]
        """,
    )
    project.write("test_b.py", "def test_later(): assert os.environ['APP_A']\n")
    result = project.run_with_report()
    assert [leak[0] for leak in result.leaks] == ["test_sets", "test_sets_again", "test_removes"]
    assert result.report["victims"] == []


def test_a_leak_that_an_earlier_one_hides_is_reported(project):
    project.write(
        TEST_FILE,
        """
        def leak(directory):
            os.environ["APP_A"] = "1"
            os.environ.setdefault("APP_B", "1")
            os.environ.pop("APP_SHELL", None)
            os.putenv("APP_C", "1")
            os.chdir(directory)
        def test_first(request): leak(request.config.rootpath.parent)
        def test_second(request): leak(request.config.rootpath.parent)
        def test_behind_delenv(monkeypatch):
            monkeypatch.delenv("APP_B", raising=False)
            os.environ["APP_B"] = "1"
        """,
    )
    result = project.run_with_report(APP_SHELL="1")
    keys = ["APP_A", "APP_B", "APP_SHELL", "APP_C", "directory"]
    assert [leak[:2] for leak in result.leaks] == [
        *((owner, key) for owner in ("test_first", "test_second") for key in keys),
        ("test_behind_delenv", "APP_B"),
    ]
    assert result.report["leaks"][5]["hidden_by"] == "test_a.py::test_first"


def test_restoring_a_leaked_value_is_no_leak(project):
    project.write(
        TEST_FILE,
        """
        import copy
        def test_leaks(tmp_path):
            os.environ["APP_A"] = "1"
            del os.environ["APP_SHELL"]
            os.chdir(tmp_path)
        def test_monkeypatch(monkeypatch):
            monkeypatch.setenv("APP_A", "1")
            monkeypatch.setenv("APP_SHELL", "2")
            monkeypatch.chdir(".")
            os.environ["APP_A"] = "1"
        def test_delenv(monkeypatch):
            monkeypatch.delenv("APP_A", raising=False)
        @mock.patch.dict(os.environ)
        def test_patch_dict():
            os.environ["APP_A"] = "1"
            os.environ.setdefault("APP_A", "1")
            os.environ.pop("APP_SHELL", None)
        @pytest.fixture(params=["APP_A", "APP_SHELL"])
        def by_hand(request):
            old, here = os.environ.get(request.param), os.getcwd()
            yield request.param
            os.chdir(here)
            if old is None:
                os.environ.pop(request.param, None)
            else:
                os.environ[request.param] = old
        def test_untouched(by_hand): pass
        def test_same_value(by_hand): os.environ[by_hand] = "1"
        @pytest.fixture
        def by_difference():
            old = dict(os.environ)
            yield
            for name in set(os.environ) - set(old):
                del os.environ[name]
        def test_difference(by_difference): os.environ["APP_A"] = "1"
        @pytest.fixture
        def by_deep_copy():
            old = copy.deepcopy(os.environ)
            yield
            os.environ.update(old)
        def test_deep_copy(by_deep_copy): pass
        def test_deep_copy_inline():
            os.environ.update(copy.deepcopy(os.environ))
        def test_nothing_in_between():
            here = os.getcwd()
            os.chdir(here)
        class Case(unittest.TestCase):
            @classmethod
            def setUpClass(cls): cls.old = dict(os.environ)
            def tearDown(self): os.environ.update(self.old)
            def test_merge(self): pass
        """,
    )
    result = project.run_with_report(APP_SHELL="1")
    assert result.status == 0, result
    assert {leak[0] for leak in result.leaks} == {"test_leaks"}, result


def test_delenv_of_an_absent_variable_is_explained(project):
    project.write(
        TEST_FILE,
        """
        def test_trap(monkeypatch):
            monkeypatch.delenv("APP_A", raising=False)  # trap
            os.environ["APP_A"] = os.environ["APP_B"] = "1"
        """,
    )
    result = project.run_with_report()
    assert [leak["delenv"] for leak in result.report["leaks"]] == [
        project.find_marked_line(TEST_FILE, "trap"),
        None,
    ]
    assert (
        f"monkeypatch.delenv at {project.find_marked_line(TEST_FILE, 'trap')} does not restore"
        in result.output
    )


def test_write_in_a_library_is_located_at_the_call(project):
    project.write("lib/site-packages/dot.py", "def load(): os.environ['APP_A'] = '1'\n")
    project.write(TEST_FILE, "import dot\ndef test_it(): dot.load()  # call\n")
    result = project.run_with_report(PYTHONPATH=str(project.root / "lib/site-packages"))
    assert result.leaks == [("test_it", "APP_A", project.find_marked_line(TEST_FILE, "call"))]
    assert "(through dot)" in result.output


def test_write_in_generated_code_is_located_at_the_call(project):
    project.write(TEST_FILE, "def test_it(): exec('os.environ.update(APP_A=\"1\")', {'os': os})\n")
    assert f"APP_A: set at {TEST_FILE}:2 (through <string>)" in project.run_with_report().output


def test_interrupted_test_is_not_reported(project):
    project.write(
        TEST_FILE,
        """
        def test_it(monkeypatch):
            monkeypatch.setenv("APP_A", "1")
            raise KeyboardInterrupt
        """,
    )
    assert project.run_with_report().leaks == []


def test_a_guard_in_a_hook_counts(project):
    project.write(
        "conftest.py",
        """
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_protocol():
            with mock.patch.dict(os.environ):
                return (yield)
        """,
    )
    project.write(TEST_FILE, "def test_it(): os.environ['APP_A'] = '1'\n")
    assert project.run_with_report().leaks == []


def test_correct_fixture_is_not_reported_when_a_test_rebinds_environ(project):
    project.write(
        TEST_FILE,
        """
        @pytest.fixture(scope="module")
        def correct():
            os.environ["APP_A"] = "1"
            yield
            del os.environ["APP_A"]
        @pytest.fixture(scope="module")
        def leaky():
            os.environ["APP_B"] = "1"  # leaky
        def test_it(correct, leaky):
            os.environ = os.environ.copy()  # rebinds
        """,
    )
    assert project.run_with_report().leaks == [
        ("leaky", "APP_B", project.find_marked_line(TEST_FILE, "leaky")),
        ("test_it", "environ", project.find_marked_line(TEST_FILE, "rebinds")),
    ]


def test_no_op_restore_after_an_earlier_leak_is_not_reported(project):
    project.write(
        TEST_FILE,
        """
        def cd(directory): os.chdir(directory)
        def test_leaks(tmp_path):
            os.environ["APP_A"] = "on"
            del os.environ["APP_SHELL"]
            os.chdir(tmp_path)
        @pytest.fixture
        def without():
            old = os.environ.pop("APP_SHELL", None)
            yield
            if old is not None:
                os.environ["APP_SHELL"] = old
        def test_popped(without): pass
        @pytest.fixture
        def unless_set():
            had = "APP_A" in os.environ
            yield
            if not had:
                os.environ.pop("APP_A", None)
        def test_had(unless_set): os.environ["APP_A"] = "on"
        def test_default():
            old = os.environ.get("APP_A")
            os.environ.setdefault("APP_A", "on")
            if old is None:
                del os.environ["APP_A"]
        def test_difference():
            before = set(os.environ)
            os.environ["APP_A"] = "on"
            for name in set(os.environ) - before:
                del os.environ[name]
        def test_back_through_a_function():
            here = os.getcwd()
            cd(here)
        class Case(unittest.TestCase):
            def setUp(self): self.had = "APP_A" in os.environ
            def tearDown(self): self.had or os.environ.pop("APP_A")
            def test_had(self): os.environ["APP_A"] = "on"
        """,
    )
    assert {leak[0] for leak in project.run_with_report(APP_SHELL="1").leaks} == {"test_leaks"}
    assert {
        leak[0] for leak in project.run_with_report("-k", "not leaks", APP_SHELL="1").leaks
    } == set()


@pytest.mark.parametrize(
    "body",
    [
        "os.chdir(os.sep); assert os.getcwd() == os.sep",
        "open(os.devnull).close(); os.chdir(os.sep)",
        "os.environ['APP_A'] = 'on'; monkeypatch.setenv('APP_A', 'off')",
        "'APP_A' in os.environ; os.environ['APP_A'] = 'on'",
        "old = os.getenv('APP_A'); os.environ['APP_A'] = 'on'; 1 / 0; del os.environ['APP_A']",
    ],
)
def test_a_repeated_leak_is_reported_each_time(project, body):
    project.write(TEST_FILE, "".join(f"def test_{n}(monkeypatch): {body}\n" for n in (1, 2)))
    assert [leak[::2] for leak in project.run_with_report().leaks] == [
        ("test_1", f"{TEST_FILE}:2"),
        ("test_2", f"{TEST_FILE}:3"),
    ]


@pytest.mark.parametrize("mode", ["--envlint", "--envlint-restore"])
def test_the_set_up_of_a_package_is_an_owner(project, mode):
    project.write(
        "tests/__init__.py",
        """
        def setup_module():
            os.environ["APP_A"] = "1"
            os.environ["APP_B"] = "1"  # forgotten
        def teardown_module(): del os.environ["APP_A"]
        """,
    )
    for name in "ab":
        project.write(f"tests/test_{name}.py", "def test_it(): assert os.environ['APP_A']\n")
    result = project.run_with_report(mode)
    assert result.status == 0, result
    assert result.leaks == [
        ("setup_module", "APP_B", project.find_marked_line("tests/__init__.py", "forgotten"))
    ]


def test_writes_keep_their_lines_after_os_is_reloaded(project):
    project.write(
        TEST_FILE,
        """
        import importlib
        def test_reloads():
            importlib.reload(os)  # reload
            os.environ["APP_A"] = "1"  # same
        def test_clean(monkeypatch): monkeypatch.setenv("APP_C", "1")
        def test_later(): os.environ["APP_B"] = "1"  # later
        def test_victim(): assert not os.getenv("APP_B")
        def test_unaffected(): assert False
        """,
    )
    result = project.run_with_report()
    assert result.leaks == [
        ("test_reloads", "environ", project.find_marked_line(TEST_FILE, "reload")),
        ("test_reloads", "APP_A", project.find_marked_line(TEST_FILE, "same")),
        ("test_later", "APP_B", project.find_marked_line(TEST_FILE, "later")),
    ]
    assert [victim["nodeid"] for victim in result.report["victims"]] == [
        f"{TEST_FILE}::test_victim"
    ]


def test_a_write_on_a_librarys_import_or_in_its_hook_names_the_library(project):
    project.write("lib/site-packages/fast.py", "import tuning\ntuning.tune()\n")
    project.write("lib/site-packages/tuning.py", "def tune(): os.environ['APP_A'] = '1'\n")
    project.write(
        "lib/site-packages/hooked.py",
        """
        import pluggy
        class Plugin:
            @pluggy.HookimplMarker("hooked")
            def start(self): os.environ["APP_B"] = "1"
        manager = pluggy.PluginManager("hooked")
        manager.register(Plugin())
        """,
    )
    project.write(TEST_FILE, "import fast, hooked\ndef test_it(): hooked.manager.hook.start()\n")
    result = project.run_with_report(PYTHONPATH=str(project.root / "lib/site-packages"))
    assert f"APP_A: set at {TEST_FILE}:2 (by the first import of fast)" in result.output
    assert f"APP_B: set at {TEST_FILE}:3 (through hooked)" in result.output


def test_clearing_the_environment_is_tracked(project):
    project.write(
        TEST_FILE,
        """
        import copy
        def test_patched():
            with mock.patch.dict(os.environ, clear=True): pass
        def test_clears():
            os.environ.clear()  # clear
            os.environ["PYTEST_CURRENT_TEST"] = ""
        def test_clears_a_copy(): copy.deepcopy(os.environ).clear()  # copy
        def test_clean(): assert os.system('test "$APP_SHELL"') == 0
        """,
    )
    result = project.run_with_report("--envlint-restore", APP_SHELL="1")
    assert result.status == 0, result
    assert [leak for leak in result.leaks if leak[1] == "APP_SHELL"] == [
        ("test_clears", "APP_SHELL", project.find_marked_line(TEST_FILE, "clear")),
        ("test_clears_a_copy", "APP_SHELL", project.find_marked_line(TEST_FILE, "copy")),
    ]


def test_reload_environ_leaks_only_what_stays_in_os_environ(project):
    project.write(
        "test_a.py",
        """
        def test_clean():
            os.putenv("APP_A", "1")
            os.reload_environ()
            del os.environ["APP_A"]
        def test_stale():
            os.putenv("APP_B", "1")  # stale
            os.reload_environ()
            os.unsetenv("APP_B")
        def test_putenv(): os.putenv("APP_C", "1")  # putenv
        def test_reload_only(): os.reload_environ()
        """,
    )

    assert project.run_with_report().leaks == [
        ("test_stale", "APP_B", project.find_marked_line("test_a.py", "stale")),
        ("test_putenv", "APP_C", project.find_marked_line("test_a.py", "putenv")),
    ]
