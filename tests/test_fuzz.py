"""Mutated cases through the checker and the fixer. ENVLINT_FUZZ_EXAMPLES=5000 makes a long run.

A mutant's seed is its case's name, so adding a case changes few of the other mutants.
"""

import os
import random
import re
import warnings
from zlib import crc32

import pytest

import envlint
from tests.cases.loader import check_without_fixes, load_all_cases

CASES = sorted(
    (case for case in load_all_cases() if case.required), key=lambda case: crc32(case.name.encode())
)
LINES = sorted(
    {line.strip() for case in CASES for line in "".join(case.files.values()).split("\n")}
)
STATEMENTS = [line for line in LINES if line.endswith((")", '"')) and line[0].islower()]
BLOCKS = ["if x:", "for _ in x:", "while x:", "with x() as y:", "def inner():", "class Inner:"]
FRAGMENTS = [
    *"()[]{}:;,.=*@#\\\"'\t\f\r\n\0é",
    "\\\n",
    '"""',
    "f'{",
    " lambda: ",
    " await ",
    " yield ",
]
MUTANTS = [
    (CASES[index % len(CASES)], index // len(CASES))
    for index in range(int(os.environ.get("ENVLINT_FUZZ_EXAMPLES", "200")))
]


def get_indent(line):
    return line[: len(line) - len(line.lstrip())]


def make_substitution(pattern, replacement):
    return lambda generator, line: re.sub(pattern, replacement, line)


def insert_fragment(generator, line):
    offset = generator.randint(0, len(line))
    return line[:offset] + generator.choice(FRAGMENTS) + line[offset + generator.randint(0, 1) :]


def draw_statement(generator):
    salt = generator.getrandbits(32)
    return min(STATEMENTS, key=lambda statement: crc32(statement.encode(), salt))


MUTATIONS = [
    lambda generator, line: "",
    lambda generator, line: f"{line}\n{line}",
    lambda generator, line: f"{get_indent(line)}{draw_statement(generator)}\n{line}",
    lambda generator, line: f"{line}; {draw_statement(generator)}",
    lambda generator, line: f"{get_indent(line)}{draw_statement(generator)}; {line.strip()}",
    lambda generator, line: f"{get_indent(line)}{generator.choice(BLOCKS)} {line.strip()}",
    lambda generator, line: f"{get_indent(line)}{generator.choice(BLOCKS)}\n  {line}",
    lambda generator, line: f"{get_indent(line)}try:\n {line}\n{get_indent(line)}finally: pass",
    lambda generator, line: f'{line}\n{get_indent(line)}"""é\nat the margin"""\n# so is this',
    lambda generator, line: f"{line}  # é: (",
    lambda generator, line: f"\f{line}\r",
    make_substitution(r"[(\[,]", "\\g<0>  # why\n"),
    make_substitution(r" = (.*)", " = \\\\\n\\1"),
    make_substitution(r" = (.*)", r" = x = (\1)"),
    make_substitution(r"[.(\[:]", r" \g<0>"),
    make_substitution(r"\bdef ", "async def "),
    make_substitution(r"\):$", ", *args, **kwargs) -> None:"),
    make_substitution(r"\(\):$", "(monkeypatch=None, /):"),
    make_substitution(r'"(\w+)"', r'f"{x}\1"'),
    make_substitution(r"\b(def test\w*|class Test\w*)", r"\1_ทดสอบที่"),
    make_substitution(r"\b(def test\w*|class Test\w*)", "\\1_परीक्षण_e\u0301"),
    make_substitution(r"\bfrom ", "from \\\\\n "),
    make_substitution(r"^( +)(os\.\w.*\))$", r"\1f'''{{}}}}{\2}'''"),
    insert_fragment,
]


def generate_mutant(case, round_index):
    """Return the name of a file of `case` that has a finding, and its mutated source."""
    generator = random.Random(f"{case.name} {round_index}")
    name = generator.choice(sorted({name for name, _ in case.required}))
    lines = case.files[name].split("\n")
    non_empty_indexes = [index for index, line in enumerate(lines) if line]
    marked = [line - 1 for file, line in case.required if file == name]
    for index in generator.choices(non_empty_indexes + marked * 3, k=generator.randint(1, 3)):
        lines[index] = generator.choice(MUTATIONS)(generator, lines[index])
    return name, "\n".join(lines)


def is_valid_python(source):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            compile(source, "mutant", "exec", dont_inherit=True)
        except SyntaxError, ValueError:
            return False
    return True


@pytest.mark.parametrize(
    ("case", "round_index"), MUTANTS, ids=[f"{case.name}-{index}" for case, index in MUTANTS]
)
def test_no_crash_the_same_without_shortcuts_and_fixed_code_compiles(case, round_index, tmp_path):
    name, source = generate_mutant(case, round_index)
    path = case.write(tmp_path.resolve()) / name
    path.write_bytes(source.encode())
    findings = check_without_fixes(source, path)
    exhaustive_findings = check_without_fixes(source, path, shortcuts=False)
    result = envlint.fix_source(source, path, unsafe=True)
    assert "internal error" not in repr([findings, exhaustive_findings, result.remaining]), source
    if is_valid_python(source):
        # LibCST rejects some valid Python, which the shortcuts may not need to parse.
        if "LibCST cannot parse" not in repr(exhaustive_findings):
            assert findings == exhaustive_findings, source
        assert is_valid_python(result.source), source
    if "ENV901" in [finding.code for finding in findings]:
        assert result.source == source
