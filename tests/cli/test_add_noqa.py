"""`--add-noqa`."""

import pytest

from tests.cli.project import AT_IMPORT, LEAK


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('os.environ["A"] = "1"', 'os.environ["A"] = "1"  # noqa: ENV301'),
        ('os.environ["A"] = "1"  # why', 'os.environ["A"] = "1"  # why  # noqa: ENV301'),
        ('os.environ["A"] = "1"  # noqa: E501', 'os.environ["A"] = "1"  # noqa: E501, ENV301'),
        ('os.chdir("a")  # noqa: E501 - why', 'os.chdir("a")  # noqa: E501, ENV301 - why'),
        ('os.chdir("a") ', 'os.chdir("a")  # noqa: ENV301'),
        ('os.environ["A"] = """\r\n"""', 'os.environ["A"] = """\r\n"""  # noqa: ENV301'),
        ('os.environ.update(\r\n  A="1")', 'os.environ.update(  # noqa: ENV301\r\n  A="1")'),
        (
            'os.chdir("/"); \\\r\nos.chdir("a")',
            'os.chdir("/"); \\\r\nos.chdir("a")  # noqa: ENV301',
        ),
    ],
)
def test_comment_is_added_and_no_other_byte_changes(project, line, expected):
    template = "\ufeffimport os\r\n{}\r\ndef test_a(): pass"
    project.write("test_a.py", template.format(line))
    assert project.run("--add-noqa", "test_a.py")[:2] == (0, b"")
    assert project.read("test_a.py") == template.format(expected)
    assert project.run().status == 0
    assert project.run("--add-noqa").err == "Added 0 noqa directives.\n"


def test_only_selected_findings_outside_the_baseline_get_the_reason(project):
    project.write("test_old.py", AT_IMPORT)
    project.run("--update-baseline")
    project.write("test_a.py", AT_IMPORT)
    project.write("test_b.py", LEAK)
    result = project.run("--select=ENV301", "--add-noqa=read on import")
    assert result == (0, b"", "Added 1 noqa directive.\n")
    assert '"1"  # noqa: ENV301 read on import\n' in project.read("test_a.py")
    assert (project.read("test_old.py"), project.run().files) == (AT_IMPORT, ["test_b.py"])


@pytest.mark.parametrize(
    ("source", "code"),
    [(LEAK.replace("():", "("), "ENV901"), (LEAK.replace("test-key", "# noqa: E501"), "ENV101")],
    ids=["syntax error", "noqa in a string"],
)
def test_finding_that_gets_no_comment_is_reported(project, source, code):
    project.write("test_a.py", source)
    result = project.run("--add-noqa")
    assert (result.status, result.codes, project.read("test_a.py")) == (1, [code], source)


@pytest.mark.parametrize(
    "argument", ["--fix", "--diff", "--update-baseline", "-", "--add-noqa=a\nb"]
)
def test_invalid_combination_is_a_usage_error(project, argument):
    project.write("test_a.py")
    assert (project.run("--add-noqa", argument).status, project.read("test_a.py")) == (2, LEAK)
