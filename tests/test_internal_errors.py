"""A bug in envlint is reported and contained. No input causes one, so each test injects it."""

import envlint
from tests.cli.project import LEAK
from tests.entry_points import build_command


def test_internal_error_affects_only_its_file(project, monkeypatch):
    def fail(self, node):
        raise KeyError("a secret")

    monkeypatch.delenv("ENVLINT_DEBUG")
    monkeypatch.setattr("envlint._syntax.lowering.StatementLowering.visit_Raise", fail)
    project.write("test_a.py", LEAK + "    raise\n")
    project.write("test_b.py", LEAK)
    result = project.run()
    assert result.codes == ["ENV901", "ENV101"]
    assert "internal error (KeyError)" in result.out
    assert "secret" not in result.out


def test_error_in_the_flake8_plugin_is_reported_as_env901(project, monkeypatch):
    monkeypatch.setattr("envlint._checker.Checker.check", lambda *_, **__: 1 / 0)
    project.write("test_a.py")
    output = project.run_flake8().out
    assert "test_a.py:1:1: ENV901 " in output and "ZeroDivisionError" in output


def test_error_in_the_fixer_keeps_the_findings(project, monkeypatch):
    monkeypatch.delenv("ENVLINT_DEBUG")
    monkeypatch.setattr("envlint._fixes.rewrite_selection.select_rewrites", None)
    result = envlint.fix_source(LEAK)
    [finding] = result.remaining
    assert (result.source, finding.code) == (LEAK, "ENV101")
    assert finding.no_fix.startswith("internal error")


def test_transient_fix_planning_error_is_not_cached(project, monkeypatch):
    project.write("test_a.py")

    def raise_memory_error(*_):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.delenv("ENVLINT_DEBUG")
        patch.setattr("envlint._fixes.file_plan.Fixer", raise_memory_error)
        assert "(0 fixable" in project.run("--output-format=json").err
    assert project.run("--fix").status == 0


def test_error_in_the_hunt_exits_2_without_a_traceback(project, monkeypatch):
    monkeypatch.delenv("ENVLINT_DEBUG")
    prelude = "from envlint._hunt import session; session.Sandbox = None"
    result = project.spawn(*build_command("envlint-hunt", prelude))
    [line] = (result.out + result.err).splitlines()
    assert result.status == 2 and line.startswith("envlint-hunt: internal error: TypeError")
