"""The message and location of findings."""

import textwrap

import pytest


@pytest.fixture
def check(project):
    def check(body, **others):
        for name, text in others.items():
            project.write(f"{name}.py", text)
        return project.check("import os\n\ndef test_a(tmp_path):\n" + textwrap.indent(body, "    "))

    project.write("pyproject.toml", "")
    return check


SET = 'os.environ["KEY"] = "secret"\n'


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (SET, "KEY is set and never restored"),
        ('del os.environ["KEY"]\n', "KEY is removed and never restored"),
        (
            SET + 'assert tmp_path\ndel os.environ["KEY"]\n',
            "KEY is set, and a failure or an early exit skips the restore on line 6",
        ),
        (
            SET + 'del os.environ["KEY"]\n',
            "KEY is set, and the restore on line 5 loses a value that the shell or CI had set",
        ),
        (
            f"old = dict(os.environ)\n{SET}os.environ.update(old)\n",
            "KEY is set, and the restore on line 6 leaves it set if it was unset before",
        ),
        (
            'try:\n    os.chdir(tmp_path)\nfinally:\n    os.chdir("/")\n',
            "the working directory is changed, and the restore on line 7 uses a fixed path,"
            " which is wrong if the run started in another directory",
        ),
        ('os.environ.update(A="secret", B="secret")\n', "A and B are set and never restored"),
        ('os.environ[str(tmp_path)] = ""\n', "an environment variable is set and never restored"),
        ('os.environ["A\\x1b"] = ""\n', "'A\\x1b' is set and never restored"),
    ],
)
def test_the_message_names_the_variable_and_the_restore_but_no_value(check, body, problem):
    (finding,) = check(body)
    assert finding.message.split("; ")[0] == problem
    assert "secret" not in finding.message


def test_a_restore_in_another_file_is_named_with_its_file(check):
    conftest = (
        "import os, pytest\n@pytest.fixture(autouse=True)\ndef clean_up():\n"
        '    yield\n    os.environ.pop("KEY", None)\n'
    )
    (finding,) = check(SET, conftest=conftest)
    assert "the restore on line 5 of conftest.py" in finding.message


def test_a_finding_starts_at_the_changing_call(check):
    (finding,) = check('value = os.environ.pop("KEY")\n')
    assert (finding.line, finding.column) == (4, 13)


def test_the_related_line_is_labeled_by_its_kind(check):
    conftest = (
        "import os, pytest\n@pytest.fixture(autouse=True)\ndef clean(monkeypatch):\n"
        '    monkeypatch.delenv("KEY", raising=False)\n'
    )
    (finding,) = check(SET, conftest=conftest)
    assert [(location.line, label) for location, label in finding.why] == [
        (4, "the incomplete guard")
    ]
