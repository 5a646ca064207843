import doctest
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import envlint
from tests.cli.project import AT_IMPORT, FIXED, GUARD, LEAK, REPOSITORY
from tests.text_edits import apply_edits


def test_check_source(project):
    [finding] = envlint.check_source(LEAK, path="tests/test_a.py")
    assert isinstance(finding, envlint.Finding)
    assert finding.path == str(project.root / "tests/test_a.py")
    assert (finding.line, finding.column, finding.code) == (5, 5, "ENV101")
    assert apply_edits(LEAK, finding.fix.edits) == FIXED


def test_path_determines_whether_source_is_test_code(project):
    assert envlint.check_source(LEAK, "app.py") == []
    assert len(envlint.check_source(LEAK)) == len(envlint.check_source(LEAK, "test_a.py")) == 1
    project.write("conftest.py", GUARD)
    assert envlint.check_source(LEAK, project.root / "test_a.py") == []


def test_fix_source_writes_nothing(project):
    project.write("test_a.py")
    assert envlint.fix_source(LEAK, "test_a.py") == envlint.FixResult(FIXED, 1, [])
    assert project.read("test_a.py") == LEAK
    assert envlint.fix_source(AT_IMPORT).source == AT_IMPORT
    assert envlint.fix_source(AT_IMPORT, unsafe=True).fixed == 1


def test_a_byte_order_mark_is_kept(project):
    [finding] = envlint.check_source(f"\ufeff{LEAK}")
    assert apply_edits(f"\ufeff{LEAK}", finding.fix.edits) == f"\ufeff{FIXED}"
    assert envlint.fix_source(f"\ufeff{LEAK}").source == f"\ufeff{FIXED}"


def test_bad_input(project):
    assert [finding.code for finding in envlint.check_source(LEAK.replace("():", "("))] == [
        "ENV901"
    ]
    with pytest.raises(TypeError, match="not bytes"):
        envlint.check_source(LEAK.encode())
    project.configure("unknown = 1")
    with pytest.raises(envlint.SettingsError, match="unknown setting"):
        envlint.check_source(LEAK)


def test_concurrent_calls_agree_and_restore_interpreter_settings(project):
    def get_interpreter_settings():
        stack_size = threading.stack_size()
        threading.stack_size(stack_size)  # reading the size resets it
        return sys.getrecursionlimit(), gc.get_threshold(), stack_size

    expected_settings = get_interpreter_settings()
    sources = [LEAK.replace("API_KEY", f"KEY_{index}") for index in range(6)]
    with ThreadPoolExecutor(4) as pool:
        checks = [pool.submit(envlint.check_source, source) for source in sources]
        fixes = [pool.submit(envlint.fix_source, source) for source in sources]
    for index, (check, fix) in enumerate(zip(checks, fixes, strict=True)):
        assert [finding.variable for finding in check.result()] == [f"KEY_{index}"]
        assert fix.result().source == FIXED.replace("API_KEY", f"KEY_{index}")
    assert get_interpreter_settings() == expected_settings


def test_importing_the_package_imports_nothing_else(project):
    script = (
        "import sys; before = set(sys.modules); import envlint; print(*set(sys.modules) - before)"
    )
    assert project.spawn(sys.executable, "-c", script).out == "envlint\n"
    assert all(getattr(envlint, name) for name in envlint.__all__)
    assert not hasattr(envlint, "Checker")


def test_the_manuals_examples(project):
    text = (REPOSITORY / "docs/api.md").read_text(encoding="utf-8").replace("```\n", "\n")
    examples = doctest.DocTestParser().get_doctest(text, {}, "api.md", None, 0)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert (failed, attempted > 0) == (0, True)
