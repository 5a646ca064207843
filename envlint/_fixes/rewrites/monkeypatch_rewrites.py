"""The rewrites that have pytest's `MonkeyPatch` restore the state."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import partial

import libcst as cst

from envlint._base.findings import Edit
from envlint._fixes.candidate_fix import CandidateFix, RestorePoint
from envlint._fixes.dead_code import restores
from envlint._fixes.editing import signature
from envlint._fixes.editing.definition import SourceStatement, find_assigned_values
from envlint._fixes.editing.edit_buffer import UnfixableError
from envlint._fixes.editing.monkeypatch_calls import WriteConverter
from envlint._fixes.editing.snippets import count_name_reads, format_for_each
from envlint._fixes.external_wrappers import find_external_decorators
from envlint._fixes.rewrites import definitions, standard_guards, started_patches, write_context
from envlint._fixes.rewrites.fix_builder import FileFixBuilder, FixBuilder
from envlint._fixes.rewrites.rewrite import Rewrite
from envlint._fixes.visible_fixtures import has_teardown, may_run_per_test
from envlint._interpreter.state import ResourceKind, WriteKind
from envlint._library_specs.spec_types import AccessKind, StatePart
from envlint._syntax.accesses import find_accesses

_PATCHER_NAMES = ("monkeypatch", "patcher", "env_patcher")
_PATCH_METHODS = ("setenv", "delenv", "setitem", "delitem", "chdir")
_KNOWN_FIXTURES = {
    *("self", "monkeypatch", "request", "tmp_path", "tmpdir", "tmp_path_factory", "tmpdir_factory"),
    *("capsys", "capfd", "caplog", "recwarn", "pytestconfig", "mocker"),
}
"""The parameters whose teardown does not depend on the working directory."""


def _use_patcher(builder: FixBuilder, patcher: str, block: SourceStatement | None = None) -> None:
    """Convert the writes to calls on the `MonkeyPatch` named `patcher`, and remove dead code.

    A redundant restore that later code needs is converted too, if it is in `block` or there is no
    `block`.
    """
    rewrite, function = builder.rewrite, builder.function
    writes = rewrite.target.write_statements
    has_call = any(leak.verb in (WriteKind.CALLED, WriteKind.ENTERED) for leak in rewrite.writes)
    if not (rewrite.writes or rewrite.patches) or has_call or rewrite.copy_restores:
        raise UnfixableError("save the original value, and restore it in a cleanup")
    direct_writes = [] if rewrite.is_misordered or rewrite.patches else writes
    if any(write_context.may_expect_type_error(function, write) for write in direct_writes):
        raise UnfixableError("the test may expect a TypeError, which setenv would not raise")
    if rewrite.earlier_writer:
        raise UnfixableError("the code under test sets it first; save the value before that call")
    actions = {
        each.action
        for each in find_accesses(function.body_facts)
        if each.part is StatePart.VARIABLES
    }
    if rewrite.has_putenv and actions & {AccessKind.READ, AccessKind.BULK_READ}:
        raise UnfixableError("setenv would expose the value of putenv in os.environ")
    for site, leak in {leak.site: leak for leak in rewrite.writes}.items():
        match site.node if leak.verb is WriteKind.MISORDERED else None:
            case cst.Call(func=cst.Attribute(receiver, method)) if method.value in _PATCH_METHODS:
                builder.replace_span(function.definition.get_span(receiver), patcher)
            case cst.CSTNode():
                raise UnfixableError("end this patch first, or use the outer patcher for both")
            case None:
                statement = builder.file.get_statement(site)
                converter = WriteConverter(builder, patcher, statement)
                lines = converter.convert_write(
                    leak.resource.kind, not statement.is_only(site.node)
                )
                if statement.has_own_line:
                    builder.replace_line(statement.line, lines)
                elif any(line.endswith(":") or "\n" in line for line in lines):
                    raise UnfixableError("the write shares a line; move it to its own line")
                else:
                    builder.replace_span(statement.span, "; ".join(lines))
    for write in writes:
        # Merge a check such as `if key in os.environ:` into the `delenv`.
        match builder.get_statements(write.line), restores.find_presence_check(write):
            case [code], SourceStatement() as check if code.startswith(f"{patcher}.delenv("):
                call = code.removesuffix(")").removesuffix(", raising=False")
                builder.remove_code([line for line in check.lines if line not in write.lines])
                builder.replace_line(write.line, [f"{call}, raising=False)"])
                builder.shift_indent(write.lines, -1)
    is_covered = partial(restores.is_recorded_by_monkeypatch, rewrite.target)
    redundant = builder.remove_dead_code(is_covered, block=block)
    for restore, resource in redundant.items():
        is_in_scope = restore in function.own_statements and (not block or block in restore.path)
        is_later = restore.span > writes[0].span and restore.has_own_line
        if is_in_scope and is_later and builder.is_unchanged(restore.line):
            with suppress(UnfixableError):  # A restore with no one-line equivalent stays as it is.
                converted = WriteConverter(builder, patcher, restore).convert_write(resource.kind)
                if len(converted) == 1 and resource.kind is not ResourceKind.PUTENV:
                    builder.replace_line(restore.line, converted)


def use_fixture(rewrite: Rewrite, *, is_first: bool = False) -> CandidateFix:
    """Request pytest's `monkeypatch` fixture, and make the writes through it.

        def test_mode():                  ->  def test_mode(monkeypatch):
            os.environ["MODE"] = "fast"           monkeypatch.setenv("MODE", "fast")

    With `is_first`, `monkeypatch` is requested first, and undone after the other fixtures.
    """
    builder = _request_monkeypatch(rewrite, is_first=is_first)
    _use_patcher(builder, "monkeypatch")
    signature.remove_unused_request(rewrite.function, builder)
    return builder.build_fix("Use the monkeypatch fixture", RestorePoint.MONKEYPATCH_TEARDOWN)


def pass_fixture_to_test(rewrite: Rewrite) -> CandidateFix:
    """Use the `monkeypatch` fixture in a test that other tests call, and have those pass it on.

    def test_status():    ->  def test_status(monkeypatch):
        test_log_in()             test_log_in(monkeypatch)
    """
    function, file, builder = rewrite.function, rewrite.file, FileFixBuilder(rewrite.file)
    parameters = function.parameters[bool(function.receiver) :]
    required = [own.name.value for own in parameters if not (own.default or own.star)]
    arguments = r",\s*".join(own if own == "monkeypatch" else "[^(),=*]+" for own in required)
    text = "" if "monkeypatch" in required else ", " * bool(required) + "monkeypatch"
    callee = ".".join(filter(None, [function.receiver, function.name]))
    pattern = re.compile(rf"(?<![\w.]){callee}\(\s*{arguments}\s*(?=\))")
    remaining = file.count_references(function.name)
    for caller in filter(None, map(file.get_function, file.find_nodes_naming(function.name))):
        is_sibling = function.outline_node.parent in (None, caller.outline_node.parent)
        is_test = is_sibling and replace(rewrite, function=caller).may_request_fixtures
        if is_test and "undo" not in caller.facts.words:
            signature.add_fixture_parameter(caller, builder, "monkeypatch")
            for line in caller.lines:
                for call in pattern.finditer(line.masked[line.code_start :]):
                    builder.add_inline_edit(line, Edit(call.end(), call.end(), text))
                    remaining -= 1
    # A subclass may override the test, with the old parameters.
    if remaining or rewrite.subclasses or find_external_decorators(function):
        raise UnfixableError("other code calls this test; restore it in every caller")
    fix = use_fixture(rewrite)
    return fix._replace(parts=fix.parts + builder.build_fix(fix.title, fix.restore_point).parts)


def _request_monkeypatch(rewrite: Rewrite, *, is_first: bool = False) -> FixBuilder:
    """Return a builder that has requested the `monkeypatch` fixture.

    It keeps the existing restores if a teardown that may need them precedes the undo. Any teardown
    may depend on the working directory, as one that deletes it does. Whether one reads a variable
    is for the safety analysis to find.
    """
    own, fixtures = rewrite.function.outline_node, rewrite.file.fixtures
    used = {*fixtures.find_automatic(own), *fixtures.find_requested(own)} - {own}
    is_set_up = any("monkeypatch" in node.facts.parameters for node in [own, *used])
    has_external = not all(map(fixtures.find_by_name, {*own.facts.parameters} - _KNOWN_FIXTURES))
    has_later = has_external or any(map(has_teardown, filter(may_run_per_test, used)))
    is_late = is_first or (is_set_up and has_later and not rewrite.has_only_variables)
    is_late |= restores.has_other_cleanup(rewrite.function, "addfinalizer")
    builder = FixBuilder(replace(rewrite, removes_restores=False) if is_late else rewrite)
    builder.request_fixture("monkeypatch", is_first=is_first)
    return builder


def use_context(rewrite: Rewrite, block: SourceStatement | None = None) -> CandidateFix:
    """Enclose the code from the first write to the end of `block`, or else of the function.

    os.environ["URL"] = "sqlite://"  ->  with pytest.MonkeyPatch.context() as monkeypatch:
    return connect()                         monkeypatch.setenv("URL", "sqlite://")
                                             yield connect()
    """
    builder, name = FixBuilder(rewrite), rewrite.function.generate_name(*_PATCHER_NAMES)
    _use_patcher(builder, name, block)
    has_fixture = rewrite.is_misordered and "monkeypatch" in rewrite.function.facts.parameters
    factory = "monkeypatch" if has_fixture else builder.require("pytest.MonkeyPatch")
    path = rewrite.target.write_statements[0].path
    first = path[path.index(block or rewrite.function.statement) + 1]
    builder.enclose_block(first, f"{factory}.context() as {name}", [], [])
    point = RestorePoint.INNER_BLOCK_END if block else RestorePoint.FUNCTION_END
    return builder.build_fix("Use MonkeyPatch.context()", point)


def end_misordered_patch(rewrite: Rewrite) -> CandidateFix:
    """End a `monkeypatch` change before the outer patch that it would otherwise outlast.

    with mock.patch.dict(os.environ, A="1"):  ->  with mock.patch.dict(os.environ, A="1"):
        monkeypatch.setenv("A", "2")                  with monkeypatch.context() as patcher:
                                                          patcher.setenv("A", "2")
    """
    function, writes, block = rewrite.function, rewrite.target.write_statements, None
    if not set(writes) <= set(function.own_statements):
        raise UnfixableError
    # The context starts inside the outer patch's `with` block, if that has every write.
    for outer in function.get_path(writes[0]):
        if not isinstance(outer.node, cst.With) or any(outer not in write.path for write in writes):
            break
        block = outer
    return use_context(rewrite, block)._replace(title="End the patch before the outer one")


def undo_in_finalizer(rewrite: Rewrite) -> CandidateFix:
    """Use a `MonkeyPatch` that a finalizer undoes, in a fixture that cannot become a generator.

    os.environ["MODE"] = "fast"  ->  monkeypatch = pytest.MonkeyPatch()
                                     request.addfinalizer(monkeypatch.undo)
                                     monkeypatch.setenv("MODE", "fast")
    """
    builder, name = FixBuilder(rewrite), rewrite.function.generate_name(*_PATCHER_NAMES)
    builder.request_fixture("request")
    _use_patcher(builder, name)
    code = [f"{name} = {builder.require('pytest.MonkeyPatch')}()"]
    callbacks = [*builder.require_refresh_functions(), f"{name}.undo"]
    code += (f"request.addfinalizer({callback})" for callback in callbacks)
    builder.prepend_to_statement(rewrite.first_write, code)
    return builder.build_fix("Use a MonkeyPatch that a finalizer undoes", RestorePoint.CLEANUP)


def undo_in_teardown(rewrite: Rewrite) -> CandidateFix:
    """Make the writes of an xunit setup or `__enter__` through a `MonkeyPatch`, and undo it later.

    def setup_method(self):          ->  def setup_method(self):
        os.environ["MODE"] = "fast"          self.monkeypatch = pytest.MonkeyPatch()
                                             self.monkeypatch.setenv("MODE", "fast")
                                         def teardown_method(self):
                                             self.monkeypatch.undo()
    """
    builder = FixBuilder(rewrite)
    patcher = definitions.allocate_shared_variable(rewrite, "monkeypatch")
    value = f"{builder.require('pytest.MonkeyPatch')}()"
    assignments = definitions.initialize_shared_variable(builder, patcher, value)
    _use_patcher(builder, patcher)
    definitions.add_teardown_guard(builder, rewrite.first_write, assignments, [f"{patcher}.undo()"])
    title = "Use a MonkeyPatch that the teardown undoes"
    return builder.build_fix(title, RestorePoint.TEARDOWN_END)


def record_state(rewrite: Rewrite) -> CandidateFix:
    """Have `monkeypatch` record the state before other code changes it, so that it restores it.

        app.start()  ->  monkeypatch.chdir(".")
                         monkeypatch.setenv("APP_USER", "")
                         monkeypatch.delenv("APP_USER")
                         app.start()

    `delenv` alone records nothing for a variable that is unset. Variables whose initial state no
    run has shown get a snapshot.
    """
    if not rewrite.target.resource_kinds <= {ResourceKind.VARIABLE, ResourceKind.DIRECTORY}:
        raise UnfixableError
    builder, quote = _request_monkeypatch(rewrite), rewrite.file.source.format_string_literal
    standard_guards.remove_guarded_restores(builder)
    code = ["# Have monkeypatch undo the changes that the code below makes."]
    if ResourceKind.DIRECTORY in rewrite.guarded_kinds:
        code.append(f"monkeypatch.chdir({quote('.')})")
    if rewrite.has_variables and not rewrite.is_observed:
        standard_guards.add_decorator(builder)
    leaks = [leak for leak in rewrite.target.observed_leaks if leak.resource.key]
    states = {leak.resource: leak.was_set for leak in leaks}
    if any(leak.was_set is None or leak.was_set != states[leak.resource] for leak in leaks):
        raise UnfixableError
    for was_set in sorted(set(map(bool, states.values()))):
        keys = standard_guards.format_keys(builder, [r for r in states if states[r] is was_set])
        key = keys[0] if len(keys) == 1 else rewrite.function.generate_name("name", "variable")
        value = f"{builder.require('os.environ')}.get({key}, {quote('')})" if was_set else quote("")
        removal = [] if was_set else [f"monkeypatch.delenv({key})"]
        code += format_for_each(key, keys, [f"monkeypatch.setenv({key}, {value})", *removal])
    builder.prepend_to_statement(rewrite.function.first_statement, code)
    return builder.build_fix("Have monkeypatch record it", RestorePoint.MONKEYPATCH_TEARDOWN)


def replace_local_instance(rewrite: Rewrite) -> CandidateFix:
    """Replace a `MonkeyPatch` that a test creates itself with pytest's fixture.

    def test_region():                     ->  def test_region(monkeypatch):
        patcher = pytest.MonkeyPatch()             monkeypatch.setenv("REGION", "north")
        patcher.setenv("REGION", "north")
        patcher.undo()
    """
    builder, function = FixBuilder(rewrite), rewrite.function
    name = min(restores.find_patchers(rewrite.target))
    creations = started_patches.find_creations(function, name)
    is_constant = len(find_assigned_values(function.facts, name)) == 1
    is_local = is_constant and creations and not function.facts.global_names
    is_name_used = "monkeypatch" in function.used_names - {name}
    if not is_local or is_name_used or rewrite.file.fixtures.find_by_name("monkeypatch"):
        raise UnfixableError
    signature.insert_parameter(function, builder, "monkeypatch")
    builder.remove_with_comments(creations)
    _use_patcher(builder, "monkeypatch")
    for line in filter(builder.is_unchanged, function.lines if name != "monkeypatch" else ()):
        receivers = list(re.finditer(rf"(?<![\w.]){name}(?=\.\w)", line.masked[line.code_start :]))
        if len(receivers) != count_name_reads([line.facts])[name]:
            raise UnfixableError  # The name is passed on, or is inside an f-string.
        for receiver in receivers:
            builder.add_inline_edit(line, Edit(*receiver.span(), "monkeypatch"))
    return builder.build_fix("Use the monkeypatch fixture", RestorePoint.MONKEYPATCH_TEARDOWN)
