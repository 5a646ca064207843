"""Restoring, failing, allowing, and keeping values secret."""

import pytest

LEAKY = """
REAL, HOME = os.environ, os.getcwd()
@pytest.fixture(scope="module")
def higher_scoped():
    os.environ["APP_HIGHER_SCOPED"] = "higher_scoped"
@pytest.fixture(scope="module")
def correct():
    os.environ["APP_OWN"] = "own"
    yield
    del os.environ["APP_OWN"]
def test_leaks(higher_scoped, correct, tmp_path):
    os.environ.update(APP_NEW="1", APP_HIGHER_SCOPED="test")
    del os.environ["APP_SHELL"]
    os.putenv("APP_PUT", "1")
    os.chdir(tmp_path)
    os.environ = dict(os.environ)
def test_clean(higher_scoped, correct):
    assert os.environ is REAL and os.getcwd() == HOME
    assert "APP_NEW" not in os.environ and os.system('test -z "$APP_PUT$APP_NEW"') == 0
    assert (os.environ["APP_HIGHER_SCOPED"], os.environ["APP_SHELL"]) == ("higher_scoped", "shell")
@pytest.mark.xfail
def test_last(correct):
    del os.environ["APP_OWN"]
    assert False
"""
LATER = """
os.environ["APP_IMPORT"] = "1"
def test_later():
    assert not {"APP_HIGHER_SCOPED", "APP_OWN", "APP_IMPORT"} & set(os.environ)
"""


@pytest.fixture
def suite(project):
    project.write("test_a.py", LEAKY)
    project.write("test_b.py", LATER)
    project.environ["APP_SHELL"] = "shell"
    return project


def test_reporting_changes_no_outcome(suite):
    def get_totals(result):
        return result.status, result.output.splitlines()[-1].partition(" in ")[0]

    assert get_totals(suite.run_pytest("-q", "--envlint")) == get_totals(suite.run_pytest("-q"))


def test_restore_undoes_each_leak_when_its_owner_ends(suite):
    result = suite.run_with_report("--envlint-restore")
    assert result.status == 0, result
    assert len(result.leaks) == 9
    assert all(leak["restored"] for leak in result.report["leaks"])


@pytest.mark.parametrize("workers", ["0", "1"])
def test_fail_mode_makes_the_polluter_an_error(suite, workers):
    result = suite.run_with_report("--envlint-fail", "-pxdist", f"-n{workers}")
    assert result.outcomes == {
        "test_leaks": "error",
        "test_clean": "passed",
        "test_last": "error",
        "test_later": "passed",
    }
    assert "ERROR collecting test_b.py" in result.output
    assert result.status == 1


def test_a_leaking_import_suffices_to_fail_the_run(project):
    project.write("test_b.py", LATER)
    result = project.run_pytest("--envlint-fail")
    assert result.status == 1 and "1 passed, 1 error" in result.output


def test_the_setting_and_the_marker_exempt(project):
    project.configure("--strict-markers", envlint='allow = ["APP_OK_*"]')
    project.write(
        "test_a.py",
        """
        def test_setting(): os.environ["APP_OK_A"] = "1"
        @pytest.mark.envlint_allow("APP_M*")
        def test_marker(): os.environ.update(APP_MINE="1", APP_OTHER="1")
        @pytest.mark.envlint_allow
        def test_anything(tmp_path): os.chdir(tmp_path)
        def test_not_marked():
            assert os.environ["APP_OK_A"] and os.environ["APP_MINE"]
            os.environ["APP_MORE"] = "1"
        """,
    )
    result = project.run_with_report("--envlint-restore")
    assert result.status == 0
    assert [leak[:2] for leak in result.leaks] == [
        ("test_marker", "APP_OTHER"),
        ("test_not_marked", "APP_MORE"),
    ]
    assert project.run_pytest().status == 0


def test_values_are_shown_only_on_request(project):
    project.write("secret.txt", "hunter2")
    project.write(
        "test_a.py",
        """
        def test_sets(): os.environ["APP_A"] = open("secret.txt").read() + "\\x1b[31m"
        def test_reads():
            if os.environ["APP_A"]: raise ValueError
        """,
    )
    for mode in ("--envlint", "--envlint-fail"):
        result = project.run_with_report(mode, "--junitxml=junit.xml", APP_A="swordfish")
        all_output = result.output + str(result.report) + (project.root / "junit.xml").read_text()
        assert "hunter2" not in all_output and "swordfish" not in all_output
    result = project.run_with_report("--envlint-show-values", APP_A="swordfish")
    assert "APP_A ('swordfish' -> 'hunter2\\x1b[31m')" in result.output
    assert result.report["leaks"][0]["before"] == "swordfish"


@pytest.mark.parametrize(
    ("arguments", "envlint", "message"),
    [
        (["--envlint"], "alow = []", "alow"),
        (["--envlint-json=pyproject.toml/out.json"], "", "cannot write"),
        (["--envlint-order=sideways"], "", "expected usual"),
        (["--envlint-order=file:absent.json"], "", "cannot read"),
    ],
)
def test_bad_input_is_a_usage_error(project, arguments, envlint, message):
    project.configure(envlint=envlint)
    result = project.run_pytest(*arguments)
    assert result.status == 4 and message in result.output and "Traceback" not in result.output


def test_error_names_the_fixture_when_reported_on_another_test(project):
    project.write(
        "test_it.py",
        """
        @pytest.fixture(scope="module")
        def higher_scoped(): os.environ["APP_A"] = "1"
        def test_user(higher_scoped): pass
        def test_last(): os.environ["APP_B"] = "1"
        """,
    )
    result = project.run_pytest("--envlint-fail")
    assert (
        "envlint: leaked APP_B; the module fixture test_it.py::higher_scoped leaked APP_A"
        in result.output
    )


def test_a_package_fixture_is_restored_when_its_parameter_changes(project):
    project.write("tests/__init__.py", "")
    project.write(
        "tests/conftest.py",
        """
        @pytest.fixture(scope="package", params="ab")
        def varied(request):
            assert "APP_A" not in os.environ
            os.environ["APP_A"] = request.param
        """,
    )
    project.write("tests/test_a.py", "def test_it(varied): pass\n")
    result = project.run_with_report("--envlint-restore")
    assert (result.status, len(result.leaks)) == (0, 2), result
