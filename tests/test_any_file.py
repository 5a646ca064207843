"""Unusual encodings and line endings, very large files, and invalid files."""

import codecs
import itertools
import re
import sys
import textwrap

import pytest

from envlint._syntax import limits
from tests.cases.loader import load_all_cases
from tests.cli.project import CLEAN, ENVLINT, FIXED, LEAK, REPOSITORY, CliProject, limit_resource

WRITE = 'os.environ["A"] = "1"\n'
_COOKIE = "# -*- coding: {} -*-"


def _mix_line_endings(text):
    ends = itertools.cycle(["\r\n", "\n", "\n", "\r\n", "\r"])
    return re.sub("\n", lambda _: next(ends), text).encode()


def _indent_with_tabs(text):
    return re.sub(r"(?m)^(?:    )+", lambda match: "\t" * (len(match[0]) // 4), text).encode()


def _make_encoder(encoding, comment):
    return lambda text: text.replace("#", f"{_COOKIE.format(encoding)} {comment}", 1).encode(
        encoding
    )


# Each function encodes a text whose first line is "#", and preserves its line numbers.
FORMS = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "mixed": _mix_line_endings,
    "BOM": lambda text: codecs.BOM_UTF8 + text.encode(),
    "latin-1": _make_encoder("latin-1", "café\x85"),
    "cp932": _make_encoder("cp932", "表"),
    "tabs": _indent_with_tabs,
    "form feeds": lambda text: text.replace("\n\n\n", "\n\f\n\n\f").encode(),
    "form feeds in blocks": lambda text: re.sub(r":\n(?!.*env)", ":\n \f", text).encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
    "trailing spaces": lambda text: re.sub(r"(?<=[^\n\\])\n", " \t\n", text).encode(),
    "separators in a comment": lambda text: text.replace(
        "#", "# \u2028\x85\x1c\v İß😀", 1
    ).encode(),
}
CASES = [
    case
    for case in load_all_cases()
    if case.fix in ("safe", "unsafe")
    and case.required == case.allowed
    and all(map(str.isascii, case.files.values()))
]


@pytest.mark.parametrize(("index", "form"), list(enumerate(FORMS)))
def test_each_form_gives_the_marked_findings_and_all_are_fixed(project, monkeypatch, index, form):
    for number, case in enumerate(CASES[index :: 3 * len(FORMS)]):
        inner = CliProject(project.root.parent / str(number))
        inner.configure("")
        for name, text in case.files.items():
            inner.write(name, FORMS[form]("#\n" + text) if name.endswith(".py") else text)
        monkeypatch.chdir(inner.root)
        locations = inner.run("--no-cache", "--jobs=1").locations
        marks = [
            {f"{name}:{line + 1} {code}" for code in codes}
            for (name, line), codes in case.required.items()
        ]
        assert [len(mark & set(locations)) for mark in marks] == [1] * len(locations), case.name
        assert inner.run("--no-cache", "--jobs=1", "--fix", "--unsafe-fixes").status == 0, case.name
        for path in inner.root.rglob("*.py"):
            compile(path.read_bytes(), path.name, "exec")


UNTOUCHED = """
def  odd ( a ,b = 1 ) :  # ends in a backslash \\
    try : x = 1 + \\
      2
    except E : pass ;
    return 'a'  "b"
"""


@pytest.mark.parametrize("form", FORMS)
def test_a_fix_keeps_every_other_byte(project, form):
    before, after = (FORMS[form](f"#\n{text}\n{UNTOUCHED}") for text in (LEAK, FIXED))
    path = project.write("tests/тест/test_é.py", before)
    assert project.run("--fix").status == 0
    assert path.read_bytes() == after


NEWER = [
    "type Pair[T = int] = tuple[T, T]",
    "def first[T, *Ts, **P](x: T) -> T: return x",
    "class Box[T]:\n    def get[U](self): pass",
    'x = f"{table["key"]} {f"{1:{"<"}3}"} {\n    y  # it\'s\n}"',
    'x = t"{table["key"]!r}"',
    "try: pass\nexcept* A: pass",
    "try: pass\nexcept A, B: pass",
    "x = y[*z]",
]


@pytest.mark.parametrize("statement", NEWER)
def test_syntax_newer_than_the_running_python(project, statement):
    def append_statement(text):
        return f"{text}{textwrap.indent(statement, '    ')}\n\n\n{statement}\n"

    project.write("test_a.py", append_statement(LEAK))
    assert project.run().locations == ["test_a.py:5 ENV101"]
    assert project.run("--fix").status == 0
    assert project.read("test_a.py") == append_statement(FIXED)


def wrap_in_test(body):
    return f"import os\n\n\ndef test_it(a, b):\n{textwrap.indent(body, '    ')}\n"


def generate_elifs(count, body):
    return "if a:\n    pass\n" + "".join(
        f"elif a == {number}:\n    {body.format(number)}\n" for number in range(count)
    )


def generate_call_chain(count, last):
    calls = "".join(f"def step_{level}():\n    step_{level + 1}()\n" for level in range(count - 1))
    return f"{calls}def step_{count - 1}():\n    {last}\n"


LONG = {
    "helpers": (generate_call_chain(limits.MAX_CALL_DEPTH - 1, WRITE) + "step_0()", 1),
    "last_row": (f"for row in {[*range(2_000)]}:\n    if row == 1_999:\n        {WRITE}", 1),
    "emptied_list": (
        f"rows = {[*range(300)]}\nwhile rows:\n    if rows.pop() == 0:\n        {WRITE}",
        1,
    ),
    "yielded_items": (
        f"def rows():\n    yield from {[*range(300)]}\n"
        f"for row in rows():\n    if row == 299:\n        {WRITE}",
        1,
    ),
    "elifs": (WRITE + generate_elifs(limits.MAX_ELIFS, "b = {}"), 1),
    "elifs_that_write": (generate_elifs(400, 'os.environ["A{}"] = "1"'), 400),
    "strings": ('os.environ["A"] = (\n' + '    "a"\n' * 800 + ")", 1),
    "ors": (WRITE + "x = a" + " or a" * limits.MAX_OPERATORS, 1),
    "sums": (WRITE + "x = a" + " + a" * limits.MAX_OPERATORS, 1),
    "calls": (WRITE + "a" + ".b()" * (limits.MAX_OPERATORS // 2), 1),
    "choices": (WRITE + "x = " + "1 if a else " * limits.MAX_OPERATORS + "b", 1),
    "lambdas": (WRITE + "x = " + "lambda a, b: " * limits.MAX_OPERATORS + "b", 1),
    "brackets": (WRITE + "a(" * limits.MAX_BRACKETS + ")" * limits.MAX_BRACKETS, 1),
    "branches": ("".join(f'if a({n}):\n    os.environ["A{n}"] = "1"\n' for n in range(60)), 60),
}
TOO_LONG = {
    "elifs": (wrap_in_test(WRITE + generate_elifs(10_000, "pass")), "elif branches"),
    "ors": (wrap_in_test(WRITE + "a" + " or a" * 10_000), "operations"),
    "calls": (wrap_in_test(WRITE + "a" + ".b()" * 10_000), "operations"),
    "strings": (wrap_in_test(WRITE + "(" + '"a"\n' * 10_000 + ")"), "LibCST"),
    "brackets": (wrap_in_test(WRITE + "[" * 5_000 + "]" * 5_000), "brackets"),
    "open_brackets": (LEAK + "import (\n" * 100_000, "tokens"),
    "in_an_f_string": (
        wrap_in_test(WRITE + 'f"{' + "[" * 200_000 + "]" * 200_000 + '}"'),
        "tokens",
    ),
    "signs_in_an_f_string": (wrap_in_test(WRITE + 'f"{' + "-" * 50_000 + 'a}"'), "operations"),
    "lambdas": (wrap_in_test(WRITE + "lambda a, b: " * 15_000 + "a"), "operations"),
    "definition": (wrap_in_test(WRITE + "a\n" * 60_000), "tokens"),
    "tokens": (LEAK + "x = [" + "1," * 1_000_000 + "]", "tokens"),
    "characters": (LEAK + "# comment\n" * 3_000_000, "characters"),
    "helpers": (
        generate_call_chain(limits.MAX_CALL_DEPTH, WRITE) + wrap_in_test("step_0()"),
        "nested calls",
    ),
    "steps": (wrap_in_test("x = (a,)\n" + "x = (x, x)\n" * 40 + WRITE), "steps"),
}


ADDRESS_SPACE_BYTES = 2_000_000 * 1024
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")


@linux_only
def test_long_code_is_analysed(project):
    for name, (body, _) in LONG.items():
        project.write(f"test_{name}.py", wrap_in_test(body))
    result = project.spawn(
        *ENVLINT, "--jobs=1", preexec_fn=limit_resource("AS", ADDRESS_SPACE_BYTES)
    )
    assert set(result.codes) == {"ENV101"}, result.out[-2000:]
    counts = {name: result.files.count(f"test_{name}.py") for name in LONG}
    assert counts == {name: count for name, (_, count) in LONG.items()}


@linux_only
def test_code_past_a_limit_gets_env901_and_the_rest_is_checked(project):
    for name, (source, _) in TOO_LONG.items():
        project.write(f"test_{name}.py", source)
    project.write("test_zz.py", LEAK)
    result = project.spawn(
        *ENVLINT, "--jobs=1", preexec_fn=limit_resource("AS", ADDRESS_SPACE_BYTES)
    )
    assert result.status == 1
    assert result.codes == ["ENV901"] * len(TOO_LONG) + ["ENV101"]
    for name, (_, cause) in TOO_LONG.items():
        assert re.search(rf"test_{name}\.py:.*{cause}", result.out), name


@linux_only
def test_flake8_reports_env901_for_code_that_libcst_cannot_parse(project):
    project.write("test_a.py", TOO_LONG["ors"][0])
    project.write("test_b.py", wrap_in_test(LONG["strings"][0]))
    project.write("test_c.py", LEAK + "    (x): int = 1\n")
    result = project.spawn(
        sys.executable,
        "-m",
        "flake8",
        "--select=ENV",
        "--jobs=1",
        preexec_fn=limit_resource("AS", ADDRESS_SPACE_BYTES),
    )
    assert result.codes == ["ENV901", "ENV101", "ENV901"]
    assert result.err == ""


# An undecodable or unparsable test of API_KEY would block the fix in test_b.py.
OTHER_LEAK = LEAK.replace("API_KEY", "OTHER")
BROKEN = {
    "merge conflict": (LEAK + "<<<<<<< ours\nx = 1\n=======\nx = 2\n>>>>>>> theirs\n", 7),
    "UTF-16": (LEAK.encode("utf-16"), 1),
    "null bytes": (LEAK.encode("utf-16-le"), 1),
    "not valid utf-8": (OTHER_LEAK.encode() + b"# caf\xe9\n", 7),
    "unknown encoding": ("# coding: nonsense\n" + OTHER_LEAK, 1),
    "syntax error": (LEAK + "\n\ndef test_other(:\n    pass\n", 9),
    "syntax error: unterminated": (LEAK + 'x = """\n', 7),
    "syntax error: unexpected indent": (" x = 1\n" + LEAK, 1),
    "syntax error: Missing parentheses": (LEAK + 'print "x"\n', 7),
    "LibCST cannot parse": (OTHER_LEAK + "    (x): int = 1\n", 7),
}


@pytest.mark.parametrize("cause", BROKEN)
@pytest.mark.parametrize("shortcuts", ["0", "1"])
def test_invalid_file_gets_env901_and_is_not_modified(project, monkeypatch, cause, shortcuts):
    monkeypatch.setenv("ENVLINT_NO_SHORTCUTS", shortcuts)
    source, line = BROKEN[cause]
    before = project.write("test_a.py", source).read_bytes()
    project.write("test_b.py", LEAK)
    result = project.run("--fix")
    assert result.locations == [f"test_a.py:{line} ENV901"]
    assert cause in result.out
    assert (project.root / "test_a.py").read_bytes() == before
    assert project.read("test_b.py") == FIXED


@pytest.mark.parametrize("shortcuts", ["0", "1"])
def test_invalid_file_without_writes_is_not_reported(project, monkeypatch, shortcuts):
    monkeypatch.setenv("ENVLINT_NO_SHORTCUTS", shortcuts)
    project.write("test_a.py", CLEAN + "def (:\n")
    assert project.run().status == 0


def test_libcst_error_in_an_unused_definition_is_ignored(project):
    project.write("test_a.py", LEAK + "\n\ndef unused():\n    (x): int = 1\n")
    assert project.run().locations == ["test_a.py:5 ENV101"]


def test_guard_in_a_distant_base_class_is_recognized(project):
    classes = "".join(
        f"class Case{level + 1}(Case{level}):\n    def setUp(self):\n        super().setUp()\n"
        for level in range(30)
    )
    project.write(
        "test_a.py",
        "import os, unittest.mock\n"
        "class Case0(unittest.TestCase):\n"
        "    def setUp(self):\n"
        "        self.enterContext(unittest.mock.patch.dict(os.environ))\n"
        f"{classes}    def test_a(self):\n        {WRITE}        os.chdir('a')\n",
    )
    assert project.run().codes == ["ENV102"]


def test_one_wrong_restore_among_hundreds(project):
    def repeat_template(template):
        return "".join(template.format(number) for number in range(400))

    restore = 'if old{0} is None: del os.environ["A{0}"]\nelse: os.environ["A{0}"] = old{0}\n'
    restores = repeat_template(restore).replace("= old237\n", "= old236\n")
    body = (
        repeat_template('old{0} = os.environ.get("A{0}")\n')
        + "try:\n"
        + textwrap.indent(repeat_template('os.environ["A{0}"] = "1"\n') + "assert b()\n", "    ")
        + "finally:\n"
        + textwrap.indent(restores, "    ")
    )
    project.write("test_a.py", wrap_in_test(body))
    result = project.run()
    assert result.codes == ["ENV204"]
    assert "A237 is set" in result.out


def test_hundreds_of_settings_in_a_conftest(project):
    lines = (f'os.environ.setdefault("A{number}", "1")\n' for number in range(500))
    project.write("conftest.py", "import os\n" + "".join(lines))
    assert project.run().status == 0


def test_each_size_limit_is_documented():
    page = (REPOSITORY / "docs/limits.md").read_text(encoding="utf-8")
    values = [
        value
        for name, value in vars(limits).items()
        if name.startswith("MAX_") and "STEPS" not in name
    ]
    assert values
    assert [value for value in values if f" {value:,} " not in page] == []
