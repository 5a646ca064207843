"""The rule codes and the documentation that `--explain` prints."""

from enum import StrEnum
from typing import NamedTuple


class RuleCode(StrEnum):
    """The code of a rule. Each member equals, hashes and prints as its string, such as "ENV101"."""

    ENV_NOT_RESTORED = "ENV101"
    CWD_NOT_RESTORED = "ENV102"
    PUTENV_NOT_RESTORED = "ENV103"
    ENVIRON_REBOUND = "ENV104"
    CALL_NOT_RESTORED = "ENV105"
    RESTORE_SKIPPED = "ENV201"
    RESTORE_INCOMPLETE = "ENV202"
    PATCH_NEVER_UNDONE = "ENV203"
    RESTORE_LOSES_ORIGINAL = "ENV204"
    IMPORT_TIME_CHANGE = "ENV301"
    RUN_WIDE_SETTING = "ENV302"
    LEAKED_AT_RUN_TIME = "ENV401"
    NOT_ANALYZED = "ENV901"
    UNUSED_NOQA = "ENV902"

    # The Python API documents `Finding.code` as a string.
    __repr__ = str.__repr__

    @property
    def is_leak(self) -> bool:
        """Whether the rule reports a leak, rather than a problem with the check itself."""
        return self not in (RuleCode.NOT_ANALYZED, RuleCode.UNUSED_NOQA)


class Rule(NamedTuple):
    code: RuleCode
    name: str
    summary: str
    description: str
    rationale: str
    example: str
    """A complete test module (for ENV302, a `conftest.py`) that has this finding."""
    fixed_example: str
    """The module in `example` with the finding fixed."""
    fix_safety: str
    is_default: bool = True

    @property
    def explanation(self) -> str:
        """The rule's documentation, in Markdown."""
        enabled = "On by default." if self.is_default else "Off unless selected by its full code."
        return (
            f"# {self.name} ({self.code})\n\n{self.summary}. {enabled}\n\n"
            f"## What it does\n\n{self.description}\n\n"
            f"## Why is this bad?\n\n{self.rationale}\n\n"
            f"## Example\n\n```python\n{self.example}```\n\n"
            f"Use instead:\n\n```python\n{self.fixed_example}```\n\n"
            f"## Fix safety\n\n{self.fix_safety}\n"
        )


_DEFAULT_FIX_SAFETY = (
    "The fix is safe unless another test may depend on the leaked value, or could\n"
    "access your real files or accounts without it. The message then names that\n"
    "test, and the fix requires `--unsafe-fixes`."
)
_SETENV_EXAMPLE = """\
import os


def test_mode(monkeypatch):
    monkeypatch.setenv("APP_MODE", "test")
    assert os.environ["APP_MODE"] == "test"
"""

_RULES = (
    Rule(
        code=RuleCode.ENV_NOT_RESTORED,
        name="env-not-restored",
        summary="An environment variable is changed and never restored",
        description=(
            "Reports a write to `os.environ`, or a deletion from it, that nothing tries to\n"
            "restore by the end of the test, fixture or setup method that made it."
        ),
        rationale=(
            "The environment is shared by the whole process. Every later test and child\n"
            "process sees the change, so results depend on the test order."
        ),
        example="""\
import os


def test_mode():
    os.environ["APP_MODE"] = "test"
    assert os.environ["APP_MODE"] == "test"
""",
        fixed_example=_SETENV_EXAMPLE,
        fix_safety=_DEFAULT_FIX_SAFETY,
    ),
    Rule(
        code=RuleCode.CWD_NOT_RESTORED,
        name="cwd-not-restored",
        summary="The working directory is changed and never restored",
        description=(
            "Reports `os.chdir` or `os.fchdir` where nothing tries to restore the working\n"
            "directory by the end of the test, fixture or setup method."
        ),
        rationale=(
            "Later tests resolve relative paths against the wrong directory. If it was a\n"
            "temporary directory and is deleted, even `os.getcwd()` fails."
        ),
        example="""\
import os


def test_starts_empty(tmp_path):
    os.chdir(tmp_path)
    assert os.listdir() == []
""",
        fixed_example="""\
import os


def test_starts_empty(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert os.listdir() == []
""",
        fix_safety=_DEFAULT_FIX_SAFETY,
    ),
    Rule(
        code=RuleCode.PUTENV_NOT_RESTORED,
        name="putenv-not-restored",
        summary="`os.putenv` or `os.unsetenv` is never undone",
        description="Reports `os.putenv` and `os.unsetenv` where nothing restores the variable.",
        rationale=(
            "They change what child processes and C libraries see, but bypass `os.environ`.\n"
            "A copy of `os.environ` does not show the leak, and `patch.dict` does not remove\n"
            "a new variable."
        ),
        example="""\
import os


def test_child():
    os.putenv("APP_MODE", "test")
    assert os.system('test "$APP_MODE" = test') == 0
""",
        fixed_example="""\
import os


def test_child(monkeypatch):
    monkeypatch.setenv("APP_MODE", "test")
    assert os.system('test "$APP_MODE" = test') == 0
""",
        fix_safety=(
            f"{_DEFAULT_FIX_SAFETY}\nAfter the fix, the variable is visible in `os.environ` too."
        ),
    ),
    Rule(
        code=RuleCode.ENVIRON_REBOUND,
        name="environ-rebound",
        summary="`os.environ` is replaced by another object",
        description=(
            "Reports an assignment that leaves `os.environ` bound to another object,\n"
            "including an assignment that is meant to restore it from a copy."
        ),
        rationale=(
            "A copy is a plain dict, so writes to it do not reach the process environment.\n"
            "For the rest of the run, child processes see the earlier changes and none of\n"
            "the later ones."
        ),
        example="""\
import os


def test_empty_environment():
    os.environ = {}
    assert os.getenv("HOME") is None
""",
        fixed_example="""\
import os
from unittest import mock


@mock.patch.dict(os.environ, clear=True)
def test_empty_environment():
    assert os.getenv("HOME") is None
""",
        fix_safety=_DEFAULT_FIX_SAFETY,
    ),
    Rule(
        code=RuleCode.CALL_NOT_RESTORED,
        name="call-not-restored",
        summary="A call that is known to set environment variables is not guarded",
        description=(
            "Reports a call in test code to `load_dotenv`, to its equivalent in\n"
            "django-dotenv, django-environ, envparse or Flask, or to a function in the\n"
            "`writers` setting, where nothing restores the environment. If envlint cannot\n"
            "determine which variables the call sets, restoring any variable by name counts\n"
            "as restoring them."
        ),
        rationale=(
            "The variables stay set for every later test. They often come from a file on the\n"
            "developer's machine, so the suite behaves differently there and in CI."
        ),
        example="""\
import os

from dotenv import load_dotenv


def test_settings(tmp_path):
    (tmp_path / ".env").write_text("APP_MODE=test")
    load_dotenv(tmp_path / ".env")
    assert os.environ["APP_MODE"] == "test"
""",
        fixed_example="""\
import os
from unittest import mock

from dotenv import load_dotenv


@mock.patch.dict(os.environ)
def test_settings(tmp_path):
    (tmp_path / ".env").write_text("APP_MODE=test")
    load_dotenv(tmp_path / ".env")
    assert os.environ["APP_MODE"] == "test"
""",
        fix_safety=(
            "The call does not name its variables, so the fix restores the whole\n"
            "environment. A later test that reads one of them may depend on the leaked\n"
            "value."
        ),
    ),
    Rule(
        code=RuleCode.RESTORE_SKIPPED,
        name="restore-skipped",
        summary="A failure or an early exit skips the restore",
        description=(
            "Reports a change whose restore is not reached after a failing assertion, an\n"
            "exception, a skip or an early return."
        ),
        rationale=(
            "The leak occurs when the test fails. Later tests may then fail too, which makes\n"
            "the original failure hard to find."
        ),
        example="""\
import os


def test_mode():
    os.environ["APP_MODE"] = "test"
    assert os.environ["APP_MODE"] == "test"
    del os.environ["APP_MODE"]
""",
        fixed_example=_SETENV_EXAMPLE,
        fix_safety=_DEFAULT_FIX_SAFETY,
    ),
    Rule(
        code=RuleCode.RESTORE_INCOMPLETE,
        name="restore-incomplete",
        summary="The restore runs, and still leaves a change",
        description=(
            "Reports a change whose restore does not handle an initially unset variable,\n"
            "writes a constant, or calls `update` with a snapshot without clearing first.\n"
            "Also reports the inner of two correct patches that are undone in the wrong order."
        ),
        rationale=(
            "The code appears to clean up, but it leaks in every run, even from a clean\nshell."
        ),
        example="""\
import os


def test_mode():
    saved = dict(os.environ)
    try:
        os.environ["APP_MODE"] = "test"
        assert os.environ["APP_MODE"] == "test"
    finally:
        os.environ.update(saved)
""",
        fixed_example=_SETENV_EXAMPLE,
        fix_safety=_DEFAULT_FIX_SAFETY,
    ),
    Rule(
        code=RuleCode.PATCH_NEVER_UNDONE,
        name="patch-never-undone",
        summary="A patch is started and never stopped",
        description=(
            "Reports `patch.dict(os.environ, ...).start()` without `stop()`, and a change\n"
            "through a directly constructed `MonkeyPatch()` without `undo()`."
        ),
        rationale=(
            "Only pytest's `monkeypatch` fixture, a `with` block and a decorator are undone\n"
            "automatically. Any other patch stays active for the rest of the run."
        ),
        example="""\
import os
from unittest import mock


def test_mode():
    mock.patch.dict(os.environ, APP_MODE="test").start()
    assert os.environ["APP_MODE"] == "test"
""",
        fixed_example=_SETENV_EXAMPLE,
        fix_safety=_DEFAULT_FIX_SAFETY,
    ),
    Rule(
        code=RuleCode.RESTORE_LOSES_ORIGINAL,
        name="restore-loses-original",
        summary="The restore is right only in a clean shell",
        description=(
            "Reports a change whose restore deletes a variable that the shell or CI may have\n"
            "set, or changes to a fixed directory instead of the previous one."
        ),
        rationale=(
            "If the variable was set, later tests run without it. The suite passes on one\n"
            "machine and fails on another."
        ),
        example="""\
import os


def test_mode():
    os.environ["APP_MODE"] = "test"
    try:
        assert os.environ["APP_MODE"] == "test"
    finally:
        del os.environ["APP_MODE"]
""",
        fixed_example=_SETENV_EXAMPLE,
        fix_safety=_DEFAULT_FIX_SAFETY,
    ),
    Rule(
        code=RuleCode.IMPORT_TIME_CHANGE,
        name="import-time-change",
        summary="A test module changes the environment or directory on import",
        description="Reports a change at the top level of a test module or in a class body.",
        rationale=(
            "pytest imports every test module before it runs any test. The change affects\n"
            "the whole run, including earlier files, and is absent when those files run in\n"
            "isolation."
        ),
        example="""\
import os

os.environ["APP_MODE"] = "test"


def test_mode():
    assert os.environ["APP_MODE"] == "test"
""",
        fixed_example="""\
import os

import pytest


@pytest.fixture(autouse=True, scope="module")
def app_mode():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("APP_MODE", "test")
        yield


def test_mode():
    assert os.environ["APP_MODE"] == "test"
""",
        fix_safety=(
            "The fix is always unsafe, because other modules may depend on the change. There\n"
            "is no fix if later code in the import may need the change."
        ),
    ),
    Rule(
        code=RuleCode.RUN_WIDE_SETTING,
        name="run-wide-setting",
        summary="The environment or directory is changed for the whole run",
        description=(
            "Reports a change at the top level of a `conftest.py` or of a test package's\n"
            "`__init__.py`, in a pytest hook, or in an autouse session fixture."
        ),
        rationale=(
            "Such a change is usually deliberate configuration. It is harmful if pytest runs\n"
            "inside a longer-lived process, or if several suites share one run."
        ),
        example="""\
import os

os.environ["APP_MODE"] = "test"
""",
        fixed_example="""\
import pytest


@pytest.fixture(autouse=True, scope="session")
def app_mode():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("APP_MODE", "test")
        yield
""",
        fix_safety=(
            "Fix a change at the top level or in a hook manually, because code that is\n"
            "imported during collection may need it."
        ),
        is_default=False,
    ),
    Rule(
        code=RuleCode.LEAKED_AT_RUN_TIME,
        name="leaked-at-run-time",
        summary="A run of the tests shows a leak that no other rule reports",
        description=(
            "With `--from REPORT`, reports the line of a test, fixture or setup method that\n"
            "led to a leak in the code under test or in a library. `pytest --envlint-restore\n"
            "--envlint-json=REPORT` writes the report."
        ),
        rationale=(
            "The test contains no write, but later tests see the changes made by the code\n"
            "that it calls."
        ),
        example="""\
import app


def test_log_in():
    assert app.log_in("ada")  # sets APP_USER
""",
        fixed_example="""\
import os
from unittest import mock

import app


@mock.patch.dict(os.environ)
def test_log_in():
    assert app.log_in("ada")  # sets APP_USER
""",
        fix_safety=(
            "The fix is safe if the run shows that no later test depends on the leaked\n"
            "value, and no test could access your real files or accounts without it. It\n"
            "edits only test code, and restores only what leaked."
        ),
    ),
    Rule(
        code=RuleCode.NOT_ANALYZED,
        name="not-analyzed",
        summary="A file that may contain a leak could not be analyzed",
        description=(
            "Reports a test file that may change the environment or the working directory,\n"
            "and that cannot be read, decoded or parsed, or exceeds a limit. The message\n"
            "states the cause."
        ),
        rationale="Skipping such a file silently would look like a result with no leaks.",
        example="""\
import os


def test_mode(monkeypatch):
<<<<<<< HEAD
    os.environ["APP_MODE"] = "test"
=======
    monkeypatch.setenv("APP_MODE", "test")
>>>>>>> main
    assert os.environ["APP_MODE"] == "test"
""",
        fixed_example=_SETENV_EXAMPLE,
        fix_safety="There is no fix. Correct or split the file, or list it in `extend-exclude`.",
    ),
    Rule(
        code=RuleCode.UNUSED_NOQA,
        name="unused-noqa",
        summary="A `noqa` comment lists an ENV code that suppresses no finding",
        description=(
            "Reports an ENV code in a `noqa` comment that suppresses no finding of any rule,\n"
            "selected or not. It ignores a bare `noqa`, ENV401, and files that are not fully\n"
            "analyzed."
        ),
        rationale=(
            "The comment wrongly suggests that the line leaks, and it would suppress a leak\n"
            "that a later edit introduces."
        ),
        example=_SETENV_EXAMPLE.replace('"test")', '"test")  # noqa: ENV101'),
        fixed_example=_SETENV_EXAMPLE,
        fix_safety=(
            "The fix is safe. It removes the unused codes, and the `noqa` if no code\n"
            "remains. Other tools' codes and the rest of the comment are kept."
        ),
        is_default=False,
    ),
)

RULES: dict[str, Rule] = {rule.code: rule for rule in _RULES}
"""The rules by code. A lookup may use any string, such as a code from a configuration file."""
