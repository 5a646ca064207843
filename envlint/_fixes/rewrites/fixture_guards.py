"""The rewrite that adds a fixture which restores the state."""

import re
from dataclasses import replace

from envlint._fixes.candidate_fix import CandidateFix, RestorePoint
from envlint._fixes.editing import signature
from envlint._fixes.editing.edit_buffer import UnfixableError
from envlint._fixes.editing.snippets import INDENT
from envlint._fixes.rewrites import definitions, standard_guards
from envlint._fixes.rewrites.fix_builder import FixBuilder
from envlint._fixes.rewrites.rewrite import FunctionKind, Rewrite
from envlint._interpreter import values as v
from envlint._interpreter.state import ResourceKind
from envlint._library_specs.scopes import Scope
from envlint._syntax.modules import OutlineNode

_NAME_PART = re.compile(r"_*[A-Za-z]\w{,29}", re.ASCII)
"""A single variable's name that is short enough to be part of the fixture's name."""


def add_restoring_fixture(rewrite: Rewrite) -> CandidateFix:
    """Add a fixture that restores only the leaked resources, and is set up before the others.

    def test_start():  ->  @pytest.fixture
        app.start()        def restore_directory():
                               start_dir = os.getcwd()
                               yield
                               os.chdir(start_dir)
                           @pytest.mark.usefixtures("restore_directory")
                           def test_start():
                               app.start()
    """
    function, file = rewrite.function, rewrite.file
    declaration, is_test = function.outline_node.fixture, rewrite.kind is FunctionKind.TEST
    scope = declaration.scope if declaration else is_test and Scope.FUNCTION
    is_exact = rewrite.is_observed or not rewrite.needs_snapshot
    # A subclass in another file would inherit the test but not see the fixture.
    if not (scope and is_exact and rewrite.may_use_pytest) or file.importers:
        raise UnfixableError
    builder = FixBuilder(replace(rewrite, uses_snapshot=False))
    if is_test and rewrite.has_only_variables:
        standard_guards.remove_guarded_restores(builder)
    option = f"scope={file.source.format_string_literal(str(scope))}"
    name = define_restoring_fixture(builder, "" if scope == Scope.FUNCTION else option)
    if declaration:
        signature.add_fixture_parameter(function, builder, name, is_first=True)
    elif name in function.facts.strings:  # The test has the mark, and still leaks.
        raise UnfixableError
    else:
        mark, literal = builder.require("pytest.mark"), file.source.format_string_literal(name)
        builder.insert_before(function.header, [f"@{mark}.usefixtures({literal})"])
    return builder.build_fix(f"Restore it in the fixture {name}", RestorePoint.TEARDOWN_END)


def define_restoring_fixture(
    builder: FixBuilder, options: str, cls: OutlineNode | None = None
) -> str:
    """Define a fixture that restores what `builder.rewrite` leaks, and return its name."""
    rewrite, start = builder.rewrite, definitions.find_first_definition(builder.file, cls)
    # The fixture can use only the imports above it.
    builder.first_use_index = start.index if start else len(builder.source.lines)
    saves, restores = standard_guards.build_save_restore(builder, str)
    body = [*saves, "yield", *restores]
    if rewrite.needs_snapshot:
        body = [f"with {builder.format_snapshot_call()}:", f"{INDENT}yield"]
    variables = " ".join({v.get_string(each.key) or "" for each in rewrite.resources if each.key})
    is_named = not rewrite.needs_snapshot and _NAME_PART.fullmatch(variables)
    subject = variables.lower().strip("_") if is_named else "environ"
    subjects = [subject] if rewrite.guarded_kinds - {ResourceKind.DIRECTORY} else []
    subjects += ["directory"] if ResourceKind.DIRECTORY in rewrite.guarded_kinds else []
    # Autouse fixtures are set up in the order of their names, and this one must be first.
    name = f"{'_' if 'autouse' in options else ''}restore_{'_and_'.join(subjects)}"
    return definitions.define_function(builder, rewrite.function, name, body, options, cls)
