"""The test or phase to which the execution of a watched function is attributed."""

from tests.sandbox.project import HOME_VARIABLE


def test_teardowns_and_shutdown_hooks_are_attributed_to_the_time_when_they_run(project):
    project.write(
        "conftest.py",
        """
        @pytest.fixture(scope="session", autouse=True)
        def clean(): yield
        def pytest_sessionfinish(): pass
        """,
    )
    project.write_module("test_a.py", *(f"def test_{name}(): pass" for name in "abc"))
    project.run_reference()
    path = str(project.root / "conftest.py")
    fixture, hook = (path, "clean"), (path, "pytest_sessionfinish")

    result = project.run_sandboxed(watched_functions=[fixture, hook])

    executions = result.sandbox.executions
    assert executions.list_tests(fixture) == {"test_a.py::test_a", "test_a.py::test_c"}
    assert executions.list_tests(hook) == {""}


def test_a_test_that_sets_a_safe_value_itself_does_not_pass_the_leak_on(project):
    project.write_module(
        "test_a.py",
        """
def run(): pass
def run_with(name, value):
    with mock.patch.dict(os.environ, {name: value}): run()
def extend(directory): return os.pathsep.join([os.path.abspath(directory), os.environ["PATH"]])
def test_leak(): os.environ.update({HOME: tempfile.mkdtemp(), "PATH": extend("stubs")})
def test_inherits(): run()
def test_own_home(): run_with(HOME, tempfile.mkdtemp())
def test_derived_home(): run_with(HOME, os.path.join(os.environ[HOME], "sub"))
def test_once_without(): run_with(HOME, tempfile.mkdtemp()); run()
def test_same_stubs(): run_with("PATH", extend("stubs"))
def test_other_stubs(): run_with("PATH", extend("other"))
""",
    )
    project.run_reference()
    function = str(project.root / "test_a.py"), "run"

    executions = project.run_sandboxed(watched_functions=[function]).sandbox.executions

    tests = executions.list_tests(function)
    assert tests - executions.list_tests(function, HOME_VARIABLE) == {"test_a.py::test_own_home"}
    assert tests - executions.list_tests(function, "PATH") == {"test_a.py::test_same_stubs"}
