import re
import sys
from textwrap import indent

import pytest

from tests.cli.project import LEAK

COMMENTS = [
    *("", "# noqa", "#noqa", "# NOQA", "# noqa: F821", "# noqa:F821", "# noqa: f821", "# noqa:F"),
    *("# noqa: F8", "# noqa: E501", "# noqa: E501,F821", "# noqa: E501 F821", "# noqa : E501"),
    *("# noqa:  E501", "# noqa: E501 # noqa: F821", "# noqa: undefined-name", "# why # noqa: F8"),
    *("# flake8: noqa", "# noqa: F8210", "# noqa: E501F821"),
]
SHAPES = [
    "missing  {}\n",
    "print(\n    missing,  {}\n)\n",
    "x = missing + \\\n    1  {}\n",
    'x = missing, """\n\n"""  {}\n',
    'x = """\n{}\n""", missing\n',
    'x = "{}", \\\n    missing\n',
    "{}\nmissing\n",
    "\f\nif 1:\r\n    pass\r\nmissing  {}\r\n",
]


def test_agrees_with_flake8(project):
    """Compare on pyflakes's F821, so that flake8's result does not depend on envlint."""
    sources = [shape.format(comment) for shape in SHAPES for comment in COMMENTS]
    # flake8 skips the file for this text in a string. We follow ruff, as tested below.
    sources.remove('x = """\n# flake8: noqa\n""", missing\n')
    for index, source in enumerate(sources):
        project.write(f"for_flake8/module_{index}.py", source)
        leak = source.replace("missing", "os.chdir('a')")
        for old, new in {"F821": "ENV301", "f821": "env301", "F8": "ENV3"}.items():
            leak = leak.replace(old, new)
        project.write(f"test_{index}.py", f"import os\n{leak}def test_a(): pass\n")
    outputs = (
        project.run("--jobs=1").out,
        project.run_flake8("--select=F821", "--jobs=1", "for_flake8").out,
    )
    envlint_reported, flake8_reported = (
        {sources[int(index)] for index in re.findall(r"_(\d+)\.py:", out)} for out in outputs
    )
    assert 0 < len(flake8_reported) < len(sources)
    assert envlint_reported == flake8_reported


@pytest.mark.parametrize(
    ("body", "is_reported"),
    [
        ('os.environ["A"] = str(\n    1\n)  # noqa: ENV101', False),
        ('os.environ["A"] = str(  # noqa: E501\n    1  # noqa\n)', False),
        ('print(  # noqa: ENV1\n    os.environ.pop("A"),\n)', False),
        ('if os.environ.pop(\n    "A"\n):  # noqa: ENV101\n    pass', False),
        ('os.environ["A"] = str(\n    1\n)  # noqa: E501', True),
        ('os.environ["A"] = str(\n    "# noqa"\n)', True),
        ('if os.environ.pop("A"):\n    pass  # noqa', True),
        ('if os.name:  # noqa\n    os.environ["A"] = "1"', True),
        ('# noqa\nos.environ["A"] = "1"\n# noqa', True),
    ],
)
def test_any_line_of_the_statement_counts(project, body, is_reported):
    source = f"import os\n\n\ndef test_a():\n{indent(body, '    ')}\n"
    project.write("test_a.py", source)
    expected = ["ENV101"] if is_reported else []
    assert project.run().codes == project.run_flake8("--select=ENV").codes == expected
    assert project.run_flake8("--select=ENV", "--disable-noqa").codes == ["ENV101"]
    if not is_reported:
        project.run("--fix", "--unsafe-fixes")
        assert project.read("test_a.py") == source


def test_file_level_noqa_matches_ruff(project):
    endings = [
        "",
        ": CODE",
        ":E501,CODE",
        " : CODE",
        ": E501",
        ": PREFIX",
        ":",
        ": why",
        " why",
        "x",
    ]
    headers = [f"# {tool}: noqa{ending}" for tool in ("flake8", "ruff") for ending in endings]
    headers += ["#ruff:NOQA", "if 1:\n    # ruff: noqa\n    pass", "pass  # ruff: noqa"]
    headers += ['"""\n# ruff: noqa\n"""', '"""\n# flake8: noqa\n"""']
    for directory, code, body in (
        ("for_envlint", "ENV101", LEAK),
        ("for_ruff", "F401", "import os\n"),
    ):
        for index, header in enumerate(headers):
            header = header.replace("CODE", code).replace("PREFIX", code[:-1])
            project.write(f"{directory}/test_{index}.py", f"{header}\n{body}")
    ruff = [sys.executable, "-m", "ruff", "check", "--no-cache", "--output-format=concise"]
    outputs = project.run("for_envlint").out, project.spawn(*ruff, "--select=F401", "for_ruff").out
    envlint_reported, ruff_reported = (
        {headers[int(index)] for index in re.findall(r"test_(\d+)", out)} for out in outputs
    )
    assert envlint_reported == ruff_reported
    assert "# flake8: noqa: E501" in envlint_reported
    assert "# ruff: noqa" not in envlint_reported


def test_comment_suppresses_the_finding_for_text_that_cannot_be_tokenized(project):
    project.write("test_a.py", LEAK + 'x = """  # noqa\n')
    assert project.run().codes == []
