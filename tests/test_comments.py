"""No comment, docstring, unrelated string or line break changes a finding or a fix's safety.

ENVLINT_FUZZ_EXAMPLES=1 runs every case instead of a seeded sample.
"""

import ast
import io
import os
import random
import tokenize

import pytest

import envlint
from tests.cases.loader import load_all_cases

CASES = load_all_cases()
if not os.environ.get("ENVLINT_FUZZ_EXAMPLES"):
    CASES = random.Random(1).sample(CASES, 150)
MISLEADING_COMMENTS = [
    "TODO: patch.dict(os.environ), monkeypatch.undo(), os.chdir(os.getcwd())",
    "@pytest.fixture(autouse=True, name='other') def setUp(self): yield",
    "finally: os.environ.clear(); addCleanup(os.chdir, MonkeyPatch()); import *",
    "pytest_plugins = ['support']; request.getfixturevalue('monkeypatch'); @run_in_subprocess",
    "{key} comes from above: os.environ['{key}'], os.getenv('{key}')",
    "os.environ['{key}'] = '1'; del os.environ['{key}']",
]


def list_node_positions(source):
    """Return each node's `(line, column)`, in an order independent of comments and docstrings."""
    tree = ast.parse(source)
    strings = [node for node in ast.walk(tree) if isinstance(node, ast.Expr)]
    bare_constants = {node for node in strings if isinstance(node.value, ast.Constant)}
    bare_constants |= {node.value for node in bare_constants}
    nodes = (
        node for node in ast.walk(tree) if node not in bare_constants and hasattr(node, "lineno")
    )
    lines = source.encode().splitlines()
    return [
        (node.lineno, len(lines[node.lineno - 1][: node.col_offset].decode()) + 1) for node in nodes
    ]


def insert_comments_and_line_breaks(source, generate_comment, random_float):
    lines = source.splitlines(keepends=True)
    tokens = list(tokenize.generate_tokens(io.StringIO(source).readline))
    insertions, depth, fstring_depth = [], 0, 0
    for previous, token in zip([tokens[0], *tokens], tokens, strict=False):
        kind = tokenize.tok_name[token.type]
        fstring_depth += kind.endswith("STRING_START") - kind.endswith("STRING_END")
        if token.type == tokenize.OP and not fstring_depth:
            depth += (token.string in "([{") - (token.string in ")]}")
            if depth and token.string in "([{,." and random_float() < 0.4:
                insertions.append((token.end, f"  # {generate_comment()}\n"))
        elif token.type == tokenize.NEWLINE and previous.type != tokenize.COMMENT:
            insertions.append((token.start, f"  # {generate_comment()}"))
    for (line, column), text in reversed(insertions):
        lines[line - 1] = lines[line - 1][:column] + text + lines[line - 1][column:]
    return "".join(lines)


def insert_strings(source, generate_comment, random_float):
    """Return `source` with long docstrings and with bare strings between statements."""
    lines = source.splitlines(keepends=True)
    starts = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            for index, statement in enumerate(node.body):
                first = min(
                    part.lineno for part in [statement, *getattr(statement, "decorator_list", ())]
                )
                indent = lines[first - 1][: statement.col_offset]
                if indent.isspace() and (index == 0 or random_float() < 0.2):
                    starts[first] = indent
    for line, indent in sorted(starts.items(), reverse=True):
        text = "".join(
            f"{indent}{generate_comment()}\n" for _ in range(80 if random_float() < 0.2 else 2)
        )
        lines.insert(line - 1, f'{indent}"""\n{text}{indent}"""\n')
    return "".join(lines)


def rename_with_unicode(sources, choose):
    """Add non-ASCII suffixes to function names, and a line continuation after each `from`."""
    trees = [ast.parse(source) for source in sources.values()]
    texts = [
        str(node.value) for tree in trees for node in ast.walk(tree) if type(node) is ast.Constant
    ]
    endings = {
        node.name: choose([["_ที่หนึ่ง"], ["_हिंदी"], ["_e\u0301", "_\u00e9"]])
        for tree in trees
        for node in tree.body
        if isinstance(node, ast.FunctionDef)
        and node.name.startswith(("test_", "_", "use_", "set_"))
        and not any(node.name in text or (text and node.name.endswith(text)) for text in texts)
        and not any(node.name in name for name in sources)
    }

    def rename_in_source(source):
        lines = source.splitlines(keepends=True)
        for token in reversed(list(tokenize.generate_tokens(io.StringIO(source).readline))):
            is_import = token.string == "from" and token.line.lstrip().startswith("from")
            ending = " \\\n" if is_import else choose(endings.get(token.string, [""]))
            if ending:
                line, column = token.end
                lines[line - 1] = lines[line - 1][:column] + ending + lines[line - 1][column:]
        return "".join(lines)

    return {name: rename_in_source(source) for name, source in sources.items()}


def collect_fix_safety(case, directory, sources):
    case.write(directory)
    for name, source in sources.items():
        (directory / name).write_text(source, encoding="utf-8")
    safety_by_finding = {}
    for name, source in sources.items():
        for finding in envlint.check_source(source, directory / name):
            node_index = list_node_positions(source).index((finding.line, finding.column))
            safety_by_finding[name, node_index, finding.code, finding.variable] = (
                finding.fix and finding.fix.safe
            )
    return safety_by_finding


def is_mutable_source(source):
    try:
        ast.parse(source)
    except SyntaxError:
        return False
    return source.isascii() and "noqa" not in source


def get_mutable_sources(case):
    files = case.files.items()
    return {name: text for name, text in files if name.endswith(".py") and is_mutable_source(text)}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_comments_strings_and_unicode_names_do_not_change_findings(case, tmp_path, monkeypatch):
    monkeypatch.setenv("ENVLINT_DEBUG", "1")
    seeded = random.Random(case.name)
    plain = get_mutable_sources(case)
    before = collect_fix_safety(case, tmp_path.resolve(), plain)
    keys = sorted({variable or "APP_MODE" for *_, variable in before}) or ["APP_MODE"]

    def generate_comment():
        return seeded.choice(MISLEADING_COMMENTS).format(key=seeded.choice(keys))

    varied = {
        name: insert_comments_and_line_breaks(
            insert_strings(text, generate_comment, seeded.random), generate_comment, seeded.random
        )
        for name, text in plain.items()
    }
    assert collect_fix_safety(case, tmp_path.resolve(), varied) == before
    if CASES.index(case) % 2 == 0:
        renamed = rename_with_unicode(plain, random.Random(case.name).choice)
        assert collect_fix_safety(case, tmp_path.resolve(), renamed) == before
