"""Why a finding leaks: the calls to it, the line that skips its restore, and what it needs."""

import json
import re
from textwrap import dedent

import pytest

import envlint
from tests.cli.project import LEAK, SKIPPED_RESTORE

IMPORTS = "import contextlib, os, unittest\nimport pytest\nfrom dotenv import load_dotenv\n"
# `# call` marks each call that leads to the one finding, and `# skips` the early exit.
MARKED_SOURCES = {
    "two helpers": """
        def inner():
            os.environ["A"] = "1"
        def outer():
            inner()  # call
        def test_a():
            outer()  # call
        """,
    "the call that is not guarded": """
        def put():
            os.environ["A"] = "1"
        def test_a():
            with unittest.mock.patch.dict(os.environ):
                put()
            put()  # call
        """,
    "from a fixture": """
        def put():
            os.chdir("/")
        @pytest.fixture
        def there():
            put()  # call
            yield
        def test_a(there):
            pass
        """,
    "from setUp": """
        class TestA(unittest.TestCase):
            def put(self):
                os.environ["A"] = "1"
            def setUp(self):
                self.put()  # call
            def test_a(self):
                pass
        """,
    "to a writer": """
        def load():
            load_dotenv()
        def test_a():
            load()  # call
        """,
    "an assertion": """
        def test_a():
            assert work()
            os.environ["A"] = "1"
            assert work()  # skips
            del os.environ["A"]
        """,
    "a return": """
        def test_a(flag):
            os.environ["A"] = "1"
            if flag:
                return  # skips
            del os.environ["A"]
        """,
    "not an error that is caught": """
        def test_a():
            os.environ["A"] = "1"
            try:
                work()
            except BaseException:
                pass
            assert os.name  # skips
            del os.environ["A"]
        """,
    "in the teardown, not in the test": """
        class TestA(unittest.TestCase):
            def setUp(self):
                os.environ["A"] = "1"
            def tearDown(self):
                assert self.is_done  # skips
                del os.environ["A"]
            def test_a(self):
                assert work()
        """,
    "between two helpers": """
        def put():
            os.environ["A"] = "1"
        def take():
            del os.environ["A"]
        def test_a():
            put()  # call
            work()  # skips
            take()
        """,
}
ONLY_ON_ERROR = """old = os.getcwd(); os.chdir("/")
    try:
        work()
    except BaseException:
        os.chdir(old)"""
SWALLOWED = """for value in ("1", "2"):
        with contextlib.suppress(AssertionError):
            saved = dict(os.environ)
            os.environ["A"] = value
            assert work()
            os.environ.clear()
            os.environ.update(saved)"""
SUPPORT = """\
import contextlib
import os


@contextlib.contextmanager
def inside(directory):
    before = os.getcwd()
    os.chdir(directory)
    yield
    os.chdir(before)
"""
CALLING_TEST = """\
from support import inside


def test_a(tmp_path):
    with inside(tmp_path):
        assert work()
"""


@pytest.mark.parametrize("body", MARKED_SOURCES.values(), ids=list(MARKED_SOURCES))
def test_the_marked_lines_explain_the_finding(project, body):
    source = IMPORTS + dedent(body)
    lines = list(enumerate(source.splitlines(), 1))
    [finding] = envlint.check_source(source, "test_a.py")
    calls = [number for number, line in lines if line.endswith("# call")]
    assert [call.line for call in finding.calls] == calls[::-1]
    skips = [(finding.path, number) for number, line in lines if line.endswith("# skips")]
    assert [finding.skipped_by] == (skips or [None])


@pytest.mark.parametrize(
    ("body", "code", "needs"),
    [
        ('os.environ["A"] = "1"', "ENV101", None),
        ('os.environ.pop("A", None)', "ENV101", "preset"),
        ('os.environ.pop("PATH", None)', "ENV101", None),
        ("os.environ.clear()", "ENV101", None),
        ('os.chdir("/")', "ENV102", None),
        ('os.environ["A"] = "1"; assert work(); del os.environ["A"]', "ENV201", "failure"),
        ('os.environ["A"] = "1"; assert work(); os.environ["A"] = ""', "ENV201", None),
        ('os.environ["A"] = "1"; del os.environ["A"]', "ENV204", "preset"),
        (ONLY_ON_ERROR, "ENV201", None),
        (SWALLOWED, "ENV201", "failure"),
    ],
)
def test_needs_field_names_the_leak_precondition(project, body, code, needs):
    [finding] = envlint.check_source(f"{IMPORTS}def test_a():\n    {body}\n", "test_a.py")
    assert (finding.code, finding.needs) == (code, needs)


@pytest.fixture
def two_file_project(project):
    project.write("tests/support.py", SUPPORT)
    project.write("tests/test_a.py", CALLING_TEST)
    return project


def test_full_format_shows_the_trace_across_files_also_when_cached(two_file_project):
    first = two_file_project.run("--output-format=full").out
    shown = re.findall(r"--> (\S+)|^ +(\d+) \|", first.replace("\\", "/"), re.M)
    assert ["".join(pair) for pair in shown] == [
        *("tests/test_a.py:5", "5"),
        *("tests/support.py:8", "8"),
        *("tests/test_a.py:6", "6"),
        *("tests/support.py:10", "10"),
    ]
    assert "note: it leaks only after a failure" in first
    assert two_file_project.run("--output-format=full").out == first


def test_json_and_sarif_include_the_trace(two_file_project):
    [row] = json.loads(two_file_project.run("--output-format=json").out)
    test = str(two_file_project.root / "tests" / "test_a.py")
    assert row["calls"] == [{"filename": test, "row": 5}]
    assert (row["skipped_by"], row["needs"]) == ({"filename": test, "row": 6}, "failure")
    [result] = json.loads(two_file_project.run("--output-format=sarif").out)["runs"][0]["results"]
    steps = result["codeFlows"][0]["threadFlows"][0]["locations"]
    lines = [step["location"]["physicalLocation"]["region"]["startLine"] for step in steps]
    assert (lines, len(result["relatedLocations"])) == ([5, 8, 6, 10], 3)


def test_summary_counts_certain_leaks_separately(project):
    project.write("test_a.py", LEAK)
    assert "certain" not in project.run().err
    project.write("test_b.py", SKIPPED_RESTORE.replace("API_KEY", "OTHER"))
    assert "1 certain leak, and 1 that needs a preset variable or a failure" in project.run().err
    result = project.run("--certain-only")
    assert result.files == ["test_a.py"]
    assert "Omitted 1 that needs" in result.err
    assert project.run("--certain-only", "--fix").status == 0
    assert project.run().files == ["test_b.py"]


def test_a_rebinding_teardown_is_one_mistake_in_full_output(project):
    project.write(
        "test_a.py",
        "import os, unittest\n"
        "class TestA(unittest.TestCase):\n"
        "    def setUp(self):\n"
        "        self.saved = os.environ.copy()\n"
        "    def tearDown(self):\n"
        "        os.environ = self.saved\n"
        "    def test_a(self):\n"
        "        os.environ['A'] = '1'\n",
    )
    result = project.run("--output-format", "full")
    assert result.out.splitlines()[0] == "One faulty restore causes 2 findings: test_a.py:6"
    assert result.codes == ["ENV104", "ENV101"]
    assert "A is set, and the restore on line 6 only replaces os.environ by a copy" in result.out
