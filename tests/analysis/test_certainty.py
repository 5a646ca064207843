"""What a finding depends on (`needs`), and which writes stay inconclusive."""

import re
from textwrap import dedent

import pytest


def check_source(project, source):
    return project.check("import os, unittest, app\n" + dedent(source))


def list_inconclusive_writes(project, source):
    project.write("test_a.py", dedent(source))
    output = project.run("--output-format=full").out.partition("Inconclusive")[2]
    rows = re.findall(r"^  test_a\.py:(\d+): in (\S+), (.*)$", output, re.M)
    return [(int(line), scope, reason) for line, scope, reason in rows]


@pytest.mark.parametrize(
    ("assertion", "expected_needs"),
    [
        ('assert "MODE" not in os.environ', "failure"),
        ('assert os.environ.get("MODE") is None', "failure"),
        ('self.assertNotIn("MODE", os.environ)', "failure"),
        ('self.assertIsNone(os.getenv("MODE"))', "failure"),
        ('assert os.environ["MODE"] == "slow"', None),
        ('assert "OTHER" not in os.environ', None),
        ('self.assertIn("MODE", os.environ)', None),
    ],
)
def test_an_assertion_of_absence_makes_a_leak_uncertain(project, assertion, expected_needs):
    source = f"""
        class ModeTest(unittest.TestCase):
            def test_mode(self):
                os.environ["MODE"] = "fast"
                app.consume_mode()
                {assertion}
    """
    [finding] = check_source(project, source)
    assert (finding.code, finding.needs) == ("ENV101", expected_needs)


def test_removing_a_variable_that_a_collection_hook_set_is_certain(project):
    project.write(
        "conftest.py",
        "import os\n"
        "def pytest_collection_modifyitems(items):\n"
        '    if "MODE" not in os.environ:\n'
        '        os.environ["MODE"] = "test"\n',
    )
    source = """
        def test_mode():
            os.environ["MODE"] = "fast"
            try:
                app.run()
            finally:
                os.environ.pop("MODE", None)
    """
    [finding] = check_source(project, source)
    assert (finding.code, finding.needs) == ("ENV202", None)


def test_a_write_that_unresolved_code_may_restore_is_listed_with_the_reason(project):
    source = """\
        import os, app, pytest
        from unittest import mock
        @pytest.fixture
        def isolated():
            with mock.patch.dict(os.environ):
                yield
        def test_fixture(request):
            request.getfixturevalue(app.get_name())
            os.environ["MODE"] = "fast"
        def test_patch(monkeypatch):
            monkeypatch.setenv(app.get_name(), "1")
            os.environ["LEVEL"] = "2"
        def test_directory(request):
            request.getfixturevalue(app.get_name())
            os.chdir("build")
    """
    fixture = "a fixture with a computed name, such as isolated"
    patch = "a patch whose variable name is computed differently"
    assert list_inconclusive_writes(project, source) == [
        (9, "test_fixture", f"MODE may be restored on line 8, by {fixture}"),
        (12, "test_patch", f"LEVEL may be restored on line 11, by {patch}"),
    ]


def test_an_expected_key_error_asserts_that_the_variable_is_absent(project):
    source = """
        class TestMode(unittest.TestCase):
            def test_removed(self):
                os.environ["MODE"] = "fast"
                app.reset()
                with self.assertRaises(KeyError):
                    os.environ["MODE"]
            def test_other_variable(self):
                os.environ["LEVEL"] = "1"
                with self.assertRaises(KeyError):
                    os.environ["MODE"]
    """
    assert [finding.needs for finding in check_source(project, source)] == ["failure", None]


@pytest.mark.parametrize(
    ("condition", "is_listed"),
    [("app.is_slow(item)", True), ("'guard' not in item.fixturenames", False)],
)
def test_a_guard_under_an_unknown_hook_condition_is_inconclusive(project, condition, is_listed):
    conftest = f"""\
        import os, app, pytest
        @pytest.fixture
        def guard():
            directory = os.getcwd()
            yield
            os.chdir(directory)
        def pytest_collection_modifyitems(items):
            for item in items:
                if {condition}:
                    item.fixturenames.append("guard")
    """
    project.write("conftest.py", dedent(conftest))
    reason = (
        "the working directory may be restored on line 6 of conftest.py, "
        "by a fixture that a hook may not add to this test"
    )
    writes = list_inconclusive_writes(project, "import os\ndef test_a():\n    os.chdir('/')\n")
    assert writes == ([(3, "test_a", reason)] if is_listed else [])


def test_a_restore_that_only_its_name_suggests_is_inconclusive(project):
    source = """\
        import os, library
        class TestA(library.TestCase):
            def tearDown(self):
                os.chdir(self.old_cwd)
            def test_a(self):
                os.chdir("build")
    """
    [(line, _, reason)] = list_inconclusive_writes(project, source)
    assert line == 6 and "a value that code outside the project may have saved" in reason
