"""The section that a failing test gets, and its replay command."""

import pytest

AUTH = """
import app
def test_login():
    app.login()
def test_other(): pass
"""
PAIRS = """
def test_create():
    assert os.getenv("ADMIN_API_KEY") is None
def test_unrelated(monkeypatch):
    monkeypatch.setenv("ADMIN_API_KEY", "mine")
    with mock.patch.dict(os.environ):
        assert os.getenv("ADMIN_API_KEY") is None
"""


@pytest.fixture
def suite(project):
    project.write("app.py", "def login():\n    os.environ['ADMIN_API_KEY'] = 'hunter2'\n")
    project.write("tests/test_auth.py", AUTH)
    project.write("tests/test_pairs.py", PAIRS)
    return project


def assert_replay_fails(project, command, cwd=".", **environ):
    replay_result = project.run_shell_command(command, cwd, **environ)
    assert replay_result.status == 1 and " 1 failed, " in replay_result.output, replay_result


def test_victim_report_names_the_polluter(suite):
    suite.configure("-p xdist")
    result = suite.run_with_report("-n1")
    assert (
        "FAILED tests/test_pairs.py::test_create\n"
        "  read ADMIN_API_KEY, which tests/test_auth.py::test_login leaked earlier on gw0\n"
        "  set at app.py:3, called from tests/test_auth.py:4\n"
        "  replay: pytest -n0 tests/test_auth.py::test_login tests/test_pairs.py::test_create\n"
        "LEAKED ADMIN_API_KEY: set at app.py:3, called from tests/test_auth.py:4\n"
        "  by tests/test_auth.py::test_login on gw0\n"
        "Fix the polluter"
    ) in result.output
    assert len(result.report["victims"]) == 1
    assert_replay_fails(suite, *result.replay_commands)


@pytest.mark.parametrize(
    "addopts",
    ["-p xdist -n2 --dist loadgroup -x", "-p randomly --randomly-seed=1", "--ff", "tests"],
)
def test_replay_fails_regardless_of_addopts(suite, addopts):
    suite.write(
        "tests/test_pairs.py",
        """
        pytestmark = pytest.mark.xdist_group("one")
        @pytest.mark.parametrize("n", range(4), ids="a $b'{}".format)
        def test_both(n):
            assert "APP_A" not in os.environ
            os.environ["APP_A"] = "1"
        """,
    )
    suite.configure(addopts)
    assert_replay_fails(suite, suite.run_with_report().replay_commands[0])


def test_the_replay_undoes_a_shuffle_that_a_conftest_makes(project):
    project.write("conftest.py", "def pytest_collection_modifyitems(items): items.reverse()\n")
    project.write(
        "test_a.py",
        """
        def test_victim(): assert "APP_A" not in os.environ
        def test_polluter(): os.environ["APP_A"] = "1"
        """,
    )
    assert_replay_fails(project, *project.run_with_report().replay_commands)


def test_the_replay_keeps_what_the_run_needed(suite):
    suite.configure(ini="")
    option = "def pytest_addoption(parser): parser.addoption('--token', required=True)"
    suite.write("tests/conftest.py", option)
    result = suite.run_with_report(
        "-q", "--tb", "no", "--token=s3cr3t-token", "tests", TOKEN="s3cr3t-token"
    )
    assert "s3cr3t" not in result.output + str(result.report)
    assert_replay_fails(suite, *result.replay_commands, TOKEN="s3cr3t-token")


def test_the_replay_works_from_a_subdirectory(suite):
    assert_replay_fails(suite, *suite.run_with_report(cwd="tests").replay_commands, cwd="tests")


def test_each_kind_of_access_to_a_leak_is_recorded(project):
    project.write(
        "test_a.py",
        """
        @pytest.fixture(scope="module")
        def higher_scoped():
            os.environ["APP_A"] = "1"
        def test_uses(higher_scoped): pass
        def test_removes(): del os.environ["APP_SHELL"]
        """,
    )
    project.write(
        "test_b.py",
        """
        import subprocess
        @pytest.fixture
        def reader(): assert not os.environ.get("APP_A")
        @pytest.fixture
        def snapshot():
            saved = dict(os.environ)
            yield
            os.environ.update(saved)
        def test_in_a_fixture(reader): pass
        def test_missing(): os.environ["APP_SHELL"]
        def test_delenv(monkeypatch): monkeypatch.delenv("APP_SHELL")
        def test_scan(): assert "APP_A" not in dict(os.environ)
        def test_child(): subprocess.run('test -z "$APP_A"', shell=True, check=True)
        def test_scan_by_chance():
            os.environ.copy()
            assert False
        def test_unaffected(snapshot): assert False
        def test_moves(tmp_path): os.chdir(tmp_path)
        def test_directory(): open("pyproject.toml").close()
        def test_own_directory(monkeypatch):
            monkeypatch.chdir("/")
            assert False
        """,
    )
    project.write("test_c.py", "os.environ['APP_C'] = '1'\ndef test_own(): 1 / os.getenv('APP_C')")
    project.write("test_0.py", "def test_import(): assert 'APP_C' not in os.environ\n")
    result = project.run_with_report(APP_SHELL="1")
    victims = {
        victim["nodeid"].partition("::")[2]: {cause["how"] for cause in victim["causes"]}
        for victim in result.report["victims"]
    }
    assert victims == {
        "test_import": {"read"},
        "test_in_a_fixture": {"read"},
        "test_missing": {"read"},
        "test_delenv": {"read"},
        "test_scan": {"scanned"},
        "test_child": {"inherited"},
        "test_directory": {"ran in"},
        "test_own": {"ran in"},
    }
    assert "which the module fixture test_a.py::higher_scoped leaked earlier" in result.output
    for command in result.replay_commands:
        assert project.run_shell_command(command, APP_SHELL="1").status == 1, command


@pytest.mark.parametrize(
    ("body", "is_victim"),
    [
        ("assert take() is None", True),
        ("os.environ.pop('ADMIN_API_KEY', None); assert False", False),
    ],
)
def test_a_pop_is_a_read_if_its_value_is_used(suite, body, is_victim):
    suite.write(
        "tests/test_pairs.py",
        f"def take(): return os.environ.pop('ADMIN_API_KEY', None)\ndef test_it(): {body}\n",
    )
    result = suite.run_with_report()
    assert len(result.report["victims"]) == is_victim, result
    if is_victim:
        assert_replay_fails(suite, *result.replay_commands)


def test_the_replay_of_an_import_does_not_run_that_files_tests(suite):
    suite.write(
        "tests/test_cleaner.py",
        "import app\napp.login()\ndef test_cleaner(): del os.environ['ADMIN_API_KEY']\n",
    )
    result = suite.run_with_report("tests/test_pairs.py::test_create", "tests/test_cleaner.py")
    assert_replay_fails(suite, *result.replay_commands)


@pytest.mark.parametrize("option", ["--rootdir", "--confcutdir", "--cov"])
def test_the_replay_tells_a_test_path_from_the_same_word_after_an_option(suite, option):
    suite.configure("-p pytest_cov")
    [command] = suite.run_with_report("-s", "tests", option, "tests").replay_commands
    kept = "" if option == "--cov" else f" {option} tests"
    assert command.startswith(f"pytest -s{kept} tests/test_auth.py::test_login ")
    assert_replay_fails(suite, command)


def test_read_by_a_higher_scoped_fixture_counts_for_each_of_its_tests(suite):
    suite.write(
        "tests/test_pairs.py",
        """
        @pytest.fixture(scope="module")
        def key(): return os.getenv("ADMIN_API_KEY")
        def test_first(key): pass
        def test_second(key): assert key is None
        def test_without(): assert False
        class Case(unittest.TestCase):
            @classmethod
            def setUpClass(cls): cls.key = os.getenv("ADMIN_API_KEY")
            def test_1(self): pass
            def test_2(self): assert self.key is None
        """,
    )
    result = suite.run_with_report()
    victims = [victim["nodeid"].rpartition("::")[2] for victim in result.report["victims"]]
    assert victims == ["test_second", "test_2"]
    for command in result.replay_commands:
        assert_replay_fails(suite, command)


def test_a_leaked_directory_does_not_hide_the_real_cause(suite):
    suite.write(
        "tests/test_pairs.py",
        """
        def test_moves(tmp_path): os.chdir(tmp_path)
        def test_scan(): assert "ADMIN_API_KEY" not in dict(os.environ)
        """,
    )
    [command] = suite.run_with_report().replay_commands
    assert " 1 failed, 2 passed" in suite.run_shell_command(command).output


@pytest.mark.parametrize(
    ("argument", "secret"),
    [
        ("db://app:{}@db/x", "s3cr3t"),
        ("db://app:{}@db/x", "q7z"),
        ("user=a b;password={};", "s3 c'r3t"),
    ],
)
def test_a_secret_inside_an_argument_stays_in_its_variable(suite, argument, secret):
    suite.write("db.txt", argument.format(secret))
    suite.write(
        "conftest.py",
        """
        def pytest_addoption(parser): parser.addoption("--db")
        def pytest_configure(config): assert config.option.db == open("db.txt").read()
        """,
    )
    result = suite.run_with_report(f"--db={argument.format(secret)}", PW=secret)
    assert secret[-3:] not in result.output + str(result.report)
    assert_replay_fails(suite, *result.replay_commands, PW=secret)


def test_a_password_that_is_in_no_variable_has_to_be_given_again(suite):
    suite.write("conftest.py", "def pytest_addoption(parser): parser.addoption('--db')")
    result = suite.run_with_report("--db=db://app:s3cr3t@db/x")
    assert "s3cr3t" not in result.output + str(result.report)
    assert "URL_PASSWORD" in suite.run_shell_command(*result.replay_commands).output
    assert_replay_fails(suite, *result.replay_commands, URL_PASSWORD="s3cr3t")


@pytest.mark.parametrize("directory", ["a\xa0b\u200d%s", "-a", "@a", "a/[id]"], ids=ascii)
def test_the_replay_runs_for_any_path(suite, directory):
    (suite.root / directory).parent.mkdir(exist_ok=True)
    (suite.root / "tests").rename(suite.root / directory)
    assert_replay_fails(suite, *suite.run_with_report().replay_commands)


@pytest.mark.parametrize(
    "tests",
    [
        # The polluter leaks only because of an earlier leak.
        """
        def test_first(): os.environ["APP_A"] = "1"
        def test_second(): os.environ["APP_B"] = os.getenv("APP_A", "")
        def test_victim(): assert not os.getenv("APP_B")
        """,
        # What the victim reads by name is not the cause.
        """
        def test_first(): os.environ["APP_A"] = "1"
        def test_second(): os.environ["APP_B"] = "1"
        def test_victim(): assert os.getenv("APP_B") is not ... and not os.system("exit 0$APP_A")
        """,
        # A test in between restores one of two variables.
        """
        def test_first(): os.environ.update(APP_A="1", APP_B="1")
        def test_second(): os.environ.pop("APP_B", None)
        def test_victim(): assert os.getenv("APP_A") == os.getenv("APP_B")
        """,
    ],
    ids=["chain", "harmless", "partly restored"],
)
def test_replay_includes_every_test_that_the_failure_needs(project, tests):
    project.write("test_a.py", tests)
    assert_replay_fails(project, *project.run_with_report().replay_commands)


def test_replay_of_a_self_polluting_test_runs_it_twice(project):
    project.write("test_a.py", "def test_it(): assert not os.getenv('A'); os.environ['A'] = '1'\n")
    assert_replay_fails(project, *project.run_with_report("--envlint-order=twice").replay_commands)
