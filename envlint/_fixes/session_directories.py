"""Set variables to temporary directories for the whole session, in `conftest.py`.

This replaces a protective leak, such as a leaked `HOME`, so that the leak itself can be fixed.
The following is appended to the file:

    @pytest.fixture(scope="session", autouse=True)
    def _temporary_home(tmp_path_factory):
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
            yield

A fixture covers neither imports nor the end of the session. For those, this is appended instead:

    os.environ["HOME"] = tempfile.mkdtemp()
"""

import re
from typing import NamedTuple

from envlint._fixes.candidate_fix import RestorePoint, apply_candidates
from envlint._fixes.checked_file import CheckedFile, create_empty_analysis
from envlint._fixes.editing.snippets import INDENT, generate_name
from envlint._fixes.rewrites.fix_builder import FileFixBuilder
from envlint._project.project import Project
from envlint._syntax.module_cache import get_cached_module


class SessionPath(NamedTuple):
    variable: str
    is_directory: bool
    """Whether the value is a directory. Otherwise it is an unused path in a new directory."""
    is_assignment: bool = False
    """Whether a top-level assignment sets the value, instead of a fixture."""


def add_session_value(project: Project, path: str, text: str, session_path: SessionPath) -> str:
    """Return `text`, the source of the `conftest.py` at `path`, with `session_path` set.

    `text` is empty for a new file.
    """
    first_import = "import os\n" if session_path.is_assignment else "import pytest\n"
    module = get_cached_module(path, text if text.strip() else first_import)
    builder = FileFixBuilder(CheckedFile(create_empty_analysis(project, module)))
    # The form of the name that is safe in a file name and in an identifier.
    stem = re.sub(r"[^a-z0-9]+", "_", session_path.variable.lower()).strip("_") or "path"
    build_code = _build_assignment if session_path.is_assignment else _build_fixture
    is_after_definition = any(node.name for node in module.outline_nodes[-1:])
    gap = [""] if session_path.is_assignment and not is_after_definition else ["", ""]
    code = gap + build_code(builder, session_path, stem)
    builder.insert_after(builder.source.last_line, code, "")
    return apply_candidates([builder.build_fix("", RestorePoint.TEARDOWN_END)])[module]


def _build_assignment(builder: FileFixBuilder, session_path: SessionPath, stem: str) -> list[str]:
    quote, value = builder.source.format_string_literal, f"{builder.require('tempfile.mkdtemp')}()"
    if not session_path.is_directory:
        value = f"{builder.require('os')}.path.join({value}, {quote(stem)})"
    assignment = f"{builder.require('os.environ')}[{quote(session_path.variable)}] = {value}"
    return [f"# Keep the tests away from the real {stem.upper()}.", assignment]


def _build_fixture(builder: FileFixBuilder, session_path: SessionPath, stem: str) -> list[str]:
    module, quote = builder.source.module, builder.source.format_string_literal
    name = generate_name(re.findall(r"\w+", module.text), f"_temporary_{stem}")
    value = f"tmp_path_factory.mktemp({quote(stem)})"
    if not session_path.is_directory:
        value += f" / {quote(stem)}"
    signature = f"{name}(tmp_path_factory)"
    if any(getattr(node.facts.definition, "returns", None) for node in module.outline_nodes):
        parameter = f"tmp_path_factory: {builder.require_pytest_type('TempPathFactory')}"
        signature = f"{name}({parameter}) -> {builder.require_iterator()}[None]"
    return [
        f"@{builder.require('pytest.fixture')}(scope={quote('session')}, autouse=True)",
        f"def {signature}:",
        f'{INDENT}"""Keep the tests away from the real {stem.upper()}."""',
        f"{INDENT}with {builder.require('pytest.MonkeyPatch')}.context() as monkeypatch:",
        f"{INDENT * 2}monkeypatch.setenv({quote(session_path.variable)}, str({value}))",
        f"{INDENT * 2}yield",
    ]
