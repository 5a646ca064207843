import ast
import gc
import sys
import threading
import weakref
from pathlib import Path

import libcst
import pytest
from libcst import matchers, metadata

import envlint
from envlint._syntax import operations as ir
from envlint._syntax.deep_stack import run_with_deep_stack
from envlint._syntax.limits import NotAnalyzed
from envlint._syntax.lowering import (
    StatementLowering,
    get_lowered_statements,
    get_parsed_definition,
)
from envlint._syntax.module_cache import collect_evicted_modules, get_cached_module
from envlint._syntax.modules import Module


@pytest.mark.parametrize(
    ("statement", "names"),
    [
        ("a = b = 1", "ab"),
        ("a, (b, *c) = d", "abc"),
        ("(a,\n b) = d", "ab"),
        ("[a,\n b] = d", "ab"),
        ("a = [b] = (c, e) = d", "abce"),
        ("a: int = d", "a"),
        ("a \\\n  = b = d", "ab"),
        ("a = 1; b = 2", "ab"),
        ("print(a := d)", "a"),
        ("import a.d, d as b", "ab"),
        ("from d import (a,\n d as b)", "ab"),
        ("try:\n  import a\nexcept d:\n  b = None", "ab"),
        ("with d as a:\n  def b(): pass", "ab"),
        ("@d\nclass a(d): pass", "a"),
    ],
)
def test_outline_node_reports_its_bound_names(statement, names):
    [outline_node] = Module("a.py", statement).outline_nodes
    assert "".join(name for name in "abcde" if outline_node.binds_name(name)) == names


def test_only_what_is_asked_for_is_parsed():
    module = Module("a.py", "class A:\n    def good(self): pass\n    def bad(self): $\n")
    good, bad = module.outline_nodes[0].members
    assert isinstance(get_lowered_statements(module.outline_nodes[0])[0], ir.Class)
    assert isinstance(get_lowered_statements(good)[0], ir.Define)
    assert bad.lowered is None
    [unparsed_body] = get_lowered_statements(bad)[0].function.body
    assert isinstance(unparsed_body.error, NotAnalyzed)
    assert (unparsed_body.error.line, unparsed_body.error.path) == (3, "a.py")


@pytest.mark.parametrize(
    "line",
    ["é = 'é'; call(1)", "try: pass\n\t\texcept E : call(1)", "x = \\\n call(1)", "\f\t\tcall(1)"],
)
def test_positions_are_those_in_the_file(line):
    source = f"# top\n\nclass A:\n\tx = 1\n\n\tdef f(self):\n\t\t{line}\n"
    definition = get_parsed_definition(Module("a.py", source).outline_nodes[0].members[1])
    [call] = matchers.findall(definition.tree, matchers.Call())
    span = definition.get_span(call)
    assert source.split("\n")[span.line - 1][span.column : span.end_column] == "call(1)"


def test_libcst_drives_the_lowering(monkeypatch):
    visits = []
    visit = libcst.CSTNode.visit

    def record_visit(node, visitor):
        visits.append((type(node).__name__, type(visitor)))
        return visit(node, visitor)

    monkeypatch.setattr(libcst.CSTNode, "visit", record_visit)
    get_lowered_statements(Module("a.py", "watched(1)").outline_nodes[0])
    assert issubclass(StatementLowering, libcst.CSTVisitor)
    lowered = ["SimpleStatementLine", "Expr", "Call", "Integer", "Name"]
    assert visits == [(name, StatementLowering) for name in lowered]


def test_no_private_name_of_libcst_is_used():
    def iter_used_names(path):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            match node:
                case ast.Attribute(ast.Name("cst" | "libcst"), name):
                    yield f"libcst.{name}"
                case ast.FunctionDef(name) | ast.Attribute(attr=name):
                    yield name
                case ast.ImportFrom(module, aliases) if (module or "").startswith("libcst"):
                    yield from (f"{module}.{alias.name}" for alias in aliases)
                case ast.Import(aliases):
                    yield from (alias.name for alias in aliases)

    provider = metadata.PositionProvider()
    holders = (libcst.Module, libcst.CSTVisitor, metadata.MetadataWrapper, provider)
    private = {name for holder in holders for name in dir(holder) if name.startswith("_")}
    private = {name for name in private if not name.endswith("__")}
    assert {"_codegen", "_gen_impl", "_computed"} <= private
    used = {
        name
        for path in Path(envlint.__file__).parent.rglob("*.py")
        for name in iter_used_names(path)
    }
    assert "libcst.metadata.MetadataWrapper" in used
    assert used & private == set()
    assert [name for name in used if name.startswith("libcst.") and "._" in name] == []


def test_definitions_with_the_same_code_keep_their_own_positions(project):
    method = '    def test_a(self):\n        os.chdir("a")\n'
    findings = project.check(f"import os\nclass TestA:\n{method}class TestB:\n{method}")
    assert [(finding.line, finding.scope) for finding in findings] == [
        (4, "TestA.test_a"),
        (7, "TestB.test_a"),
    ]


def test_module_is_cached_until_evicted():
    first = weakref.ref(get_cached_module("a.py", "x = 1"))
    assert get_lowered_statements(first().outline_nodes[0])
    assert get_cached_module("a.py", "x = 1") is first()
    assert get_cached_module("a.py", "x = 2") is not first()
    for number in range(40):
        # An outline makes a reference cycle, so that only a collection frees the module.
        assert get_cached_module(f"{number}.py", "x = 1 " + "#" * 1_000_000).outline_nodes
    collect_evicted_modules()
    assert first() is None


def test_deep_stack_restores_interpreter_settings():
    def recurse(remaining):
        return remaining and recurse(remaining - 1) + 1

    def get_settings():
        return sys.getrecursionlimit(), gc.get_threshold(), threading.stack_size()

    before = get_settings()
    assert run_with_deep_stack(lambda: recurse(20_000)) == 20_000
    with pytest.raises(RecursionError):
        run_with_deep_stack(lambda: recurse(-1))
    assert get_settings() == before


def test_without_a_thread_the_file_is_not_analyzed(project, monkeypatch):
    def fail_to_start(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", fail_to_start)
    [finding] = project.check("import os\nos.chdir('a')\n")
    assert finding.code == "ENV901"
    assert "no thread" in finding.message
