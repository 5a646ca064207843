"""The rewrites that need only the standard library: a guard precedes the unchanged writes.

A guard for variables is a snapshot, `patch.dict(os.environ)`, if `Rewrite.uses_snapshot`. Otherwise
it saves and restores only the leaked keys.
"""

import ast
import re
from collections.abc import Callable
from functools import partial

from envlint._fixes.candidate_fix import CandidateFix, RestorePoint
from envlint._fixes.dead_code.restores import CLEANUP_REGISTRARS, has_other_cleanup, is_restore_only
from envlint._fixes.dead_code.saves import remove_empty_teardown
from envlint._fixes.editing.definition import EditableFunction, SourceStatement
from envlint._fixes.editing.edit_buffer import UnfixableError
from envlint._fixes.editing.snippets import INDENT, indent_code
from envlint._fixes.rewrites import definitions, started_patches, write_context
from envlint._fixes.rewrites.fix_builder import FixBuilder
from envlint._fixes.rewrites.rewrite import TEARDOWNS_BY_SETUP, FunctionKind, Rewrite
from envlint._interpreter import values as v
from envlint._interpreter.state import Resource, ResourceKind
from envlint._library_specs.scopes import Scope
from envlint._syntax.accesses import find_accesses
from envlint._syntax.facts import Facts

RESTORE_FUNCTION_NAME = "restore_env"
_CONTEXT_REGISTRARS = ("enterContext", "enterClassContext")
type SavesAndRestores = tuple[list[str], list[str]]


def decorate_test(rewrite: Rewrite) -> CandidateFix:
    """Put the test, or a helper that restores before it returns, under a snapshot.

    def test_mode(self):             ->  @mock.patch.dict(os.environ)
        os.environ["MODE"] = "fast"      def test_mode(self):
                                             os.environ["MODE"] = "fast"
    """
    builder = FixBuilder(rewrite)
    remove_guarded_restores(builder, is_cleanup=not rewrite.has_only_variables)
    add_decorator(builder)
    register_other_cleanups(builder)
    title = "Decorate it with mock.patch.dict(os.environ)"
    return builder.build_fix(title, RestorePoint.FUNCTION_END)


def add_decorator(builder: FixBuilder) -> None:
    rewrite, test = builder.rewrite, builder.function
    # Early releases of Python 3.10 leave a coroutine's body unpatched.
    is_deferred = test.node.asynchronous and test.source.style.oldest_python < (3, 11)
    # A cleanup that writes runs after the decorator has restored the state, and so leaks again.
    remaining = Facts(*(tree for facts in builder.get_facts(test.lines) for tree in facts.tree))
    calls = remaining.find_calls(*CLEANUP_REGISTRARS)
    cleanups = " ".join(ast.unparse(argument) for call in calls for argument in call.args)
    may_restore = re.search("env|restore|lambda", cleanups, re.IGNORECASE)
    runs_later = is_deferred or test.is_generator or test.returns_value or may_restore
    if runs_later or not rewrite.needs_snapshot:
        raise UnfixableError("a decorator would not cover the write; restore it in a cleanup")
    builder.insert_before(test.header, [f"@{build_snapshot(builder)}"])


def register_cleanups(rewrite: Rewrite) -> CandidateFix:
    """Register a `TestCase` cleanup that restores the state.

    os.chdir("..")  ->  self.addCleanup(os.chdir, os.getcwd())
                        os.chdir("..")
    """
    builder = FixBuilder(rewrite)
    cleanups = build_variable_cleanups(builder, rewrite.guard_position.line.index)
    started_patches.register_stops(builder, rewrite.cleanup_registrar)
    remove_guarded_restores(builder, is_cleanup=True)
    if cleanups:
        builder.prepend_to_statement(rewrite.guard_position, cleanups)
    register_other_cleanups(builder)
    if rewrite.teardown:
        remove_empty_teardown(rewrite.file, builder, rewrite.teardown)
    return builder.build_fix("Restore it in a cleanup", RestorePoint.CLEANUP)


def enclose_body(rewrite: Rewrite, first: SourceStatement | None = None) -> CandidateFix:
    """Enclose the function, from `first` or its write, in a snapshot or a `try` that restores.

    os.chdir("data")  ->  start_dir = os.getcwd()
    assert load()         try:
                              os.chdir("data")
                              assert load()
                          finally:
                              os.chdir(start_dir)
    """
    builder = FixBuilder(rewrite)
    guard = build_save_restore(builder, rewrite.function.generate_name)
    manager = build_snapshot(builder) if rewrite.needs_snapshot else None
    remove_guarded_restores(builder)
    builder.enclose_block(first or rewrite.guard_position, manager, *guard)
    return builder.build_fix("Restore it when the block ends", RestorePoint.FUNCTION_END)


def restore_in_teardown(rewrite: Rewrite) -> CandidateFix:
    """Save the state in the setup, and restore it at the end of the teardown.

        def setUpModule():    ->  def setUpModule():
            os.chdir("data")          global _start_dir
                                      _start_dir = os.getcwd()
                                      os.chdir("data")
                                  def tearDownModule():
                                      os.chdir(_start_dir)

    This applies where cleanups are unavailable or may run too early. pytest never runs module
    cleanups.
    """
    builder = FixBuilder(rewrite)
    saves, restores = build_teardown_guard(builder)
    remove_guarded_restores(builder)
    definitions.add_teardown_guard(builder, rewrite.guard_position, saves, restores)
    return builder.build_fix("Restore it in the teardown", RestorePoint.TEARDOWN_END)


def build_teardown_guard(builder: FixBuilder) -> SavesAndRestores:
    """Return the statements of a guard for a setup function, and those for its teardown."""
    allocate = partial(definitions.allocate_shared_variable, builder.rewrite)
    saves, restores = build_save_restore(builder, allocate)
    if saves and not builder.function.receiver:
        saves.insert(0, f"global {', '.join(save.partition(' ')[0] for save in saves)}")
    if builder.rewrite.needs_snapshot:
        name, (start, stop) = allocate("env_patcher"), builder.file.patcher_method_names
        saves += definitions.initialize_shared_variable(builder, name, build_snapshot(builder))
        saves.append(f"{name}.{start}()")
        restores.append(f"{name}.{stop}()")
    return saves, restores


def build_snapshot(builder: FixBuilder) -> str:
    """Call `prepare_snapshot`, and return the expression `patch.dict(os.environ)`."""
    prepare_snapshot(builder)
    return builder.format_snapshot_call()


def prepare_snapshot(builder: FixBuilder) -> None:
    """Record that the guard restores all variables.

    Raise `UnfixableError` if a snapshot would undo a write that must persist.
    """
    rewrite, target = builder.rewrite, builder.rewrite.target
    if rewrite.is_observed and not write_context.is_run_conclusive_for_snapshot(target):
        raise UnfixableError
    if rewrite.has_putenv:
        raise UnfixableError("patch.dict does not undo putenv; write to os.environ instead")
    if any(resource.key for resource in target.iter_exempt_resources()):
        raise UnfixableError("patch.dict would also undo an ignored write; restore it manually")
    if builder.function.facts.find_calls("getfixturevalue") or _spans_other_fixture(rewrite):
        raise UnfixableError("patch.dict would also undo another fixture; restore it manually")
    builder.restores_snapshot = True


def _spans_other_fixture(rewrite: Rewrite) -> bool:
    """Return whether a snapshot in the setup or fixture of `rewrite` may undo another's writes.

    A snapshot that spans several tests also spans the setup of a higher-scoped fixture that one of
    them requests, and would undo its writes while it is still active. A `TestCase` requests none.
    """
    file, is_setup = rewrite.file, rewrite.kind in (FunctionKind.SETUP, FunctionKind.FIXTURE)
    if not is_setup or rewrite.is_function_scoped or not rewrite.may_have_pytest_tests:
        return False
    higher = [scope for scope in Scope if all(map(scope.is_higher_than, rewrite.scopes))]
    declared = file.fixtures.declarations.items()
    requested = (node for node, own in declared if own.scope in (None, *higher) and not own.autouse)
    return any(map(file.may_access_resources, requested))


def format_keys(builder: FixBuilder, resources: list[Resource]) -> list[str]:
    """Return the names of the variables among `resources` as literals, if all are known."""
    names = [v.get_string(resource.key) or "" for resource in resources if resource.key]
    if not all(names):
        raise UnfixableError
    return list(map(builder.source.format_string_literal, sorted(set(names))))


def _format_restore(builder: FixBuilder, key: str, value: str) -> list[str]:
    """Return the statement that sets the variable `key` to `value`, or unsets it for None."""
    environ = builder.require("os.environ")
    removals = [f"{environ}.pop({key}, None)"]
    if builder.rewrite.has_putenv:  # `pop` does not unset a variable that `putenv` has set.
        removals.append(f"{builder.require('os.unsetenv')}({key})")
    write = f"{INDENT}{environ}[{key}] = {value}"
    return [f"if {value} is None:", *indent_code(removals), "else:", write]


def build_save_restore(builder: FixBuilder, allocate: Callable[[str], str]) -> SavesAndRestores:
    """Return statements that save and restore the leaked resources that no snapshot covers.

    `allocate` maps a preferred name to the expression of a new variable.
    """
    rewrite, saves, restores = builder.rewrite, [], []
    if ResourceKind.BINDING in rewrite.guarded_kinds:
        saved, environ = allocate("real_environ"), f"{builder.require('os')}.environ"
        saves.append(f"{saved} = {environ}")
        restores.append(f"{environ} = {saved}")
    if ResourceKind.DIRECTORY in rewrite.guarded_kinds:
        saves.append(f"{(saved := allocate('start_dir'))} = {builder.format_getcwd_call()}")
        restores.append(f"{builder.require('os.chdir')}({saved})")
    if rewrite.has_variables and not rewrite.uses_snapshot:
        keys, environ = format_keys(builder, rewrite.resources), builder.require("os.environ")
        saved = allocate("original_value" if len(keys) == 1 else "original_values")
        if len(keys) == 1:
            saves.append(f"{saved} = {environ}.get({keys[0]})")
            restores += _format_restore(builder, keys[0], saved)
        else:
            generate_name = (rewrite.teardown or rewrite.function).generate_name
            key, value = generate_name("name", "env_name"), generate_name("value", "env_value")
            saves.append(f"{saved} = {{name: {environ}.get(name) for name in ({', '.join(keys)})}}")
            restores.append(f"for {key}, {value} in {saved}.items():")
            restores += indent_code(_format_restore(builder, key, value))
    return saves, restores


def remove_guarded_restores(builder: FixBuilder, *, is_cleanup: bool = False) -> None:
    """Delete the existing restores of the resources that a standard-library guard restores.

    `is_cleanup` tells that the guard restores in a `TestCase` cleanup, not when the function ends.
    """
    rewrite = builder.rewrite
    keeps_restores = is_cleanup and _has_code_before_cleanup(rewrite)
    builder.remove_dead_code(partial(is_guarded, rewrite), keeps_restores=keeps_restores)


def is_guarded(rewrite: Rewrite, resource: Resource, _: SourceStatement | None = None) -> bool:
    """Return whether the standard-library guard for `rewrite` restores `resource`."""
    if not resource.key:
        is_binding = resource.kind is ResourceKind.BINDING
        return resource.kind in rewrite.guarded_kinds or (is_binding and rewrite.needs_snapshot)
    is_leaked = any(leaked.key == resource.key for leaked in rewrite.resources)
    is_in_snapshot = rewrite.uses_snapshot and resource.kind is not ResourceKind.PUTENV
    return rewrite.has_variables and (is_leaked or is_in_snapshot)


def _has_code_before_cleanup(rewrite: Rewrite) -> bool:
    """Return whether code that may need the existing restores would run before a new cleanup.

    A cleanup runs after the function's callers, after `tearDown`, and after the cleanups that are
    registered later. Any teardown may depend on the working directory; whether one reads a variable
    is for the safety analysis to find.
    """
    function, teardown = rewrite.function, rewrite.find_sibling("tearDown")
    has_later = has_other_cleanup(function, *CLEANUP_REGISTRARS, *_CONTEXT_REGISTRARS)
    if function.name not in TEARDOWNS_BY_SETUP:
        if rewrite.file.count_references(function.name):
            return True
        has_teardown = teardown is not None and not is_restore_only(teardown.body_facts)
        has_later |= has_teardown or function.has_custom_base
    return has_later and not rewrite.has_only_variables


def build_variable_cleanups(builder: FixBuilder, line_index: int = 0) -> list[str]:
    """Return statements that register `TestCase` cleanups for the leaked variables, if any.

    Cleanups run in reverse order, so calls that must follow the restore are registered first.
    `line_index` is the line above which the statements go, if that is in `builder.function`.
    """
    rewrite, function = builder.rewrite, builder.function
    registrar = rewrite.cleanup_registrar
    if not rewrite.has_variables:
        return []
    statements = [f"{registrar}({name})" for name in builder.require_refresh_functions()]
    if not rewrite.uses_snapshot:
        restore, environ = _define_restore_function(builder), builder.require("os.environ")
        names = _find_key_constants(function, line_index)
        keys = [names.get(key, key) for key in format_keys(builder, rewrite.resources)]
        return statements + [f"{registrar}({restore}, {key}, {environ}.get({key}))" for key in keys]
    patch = build_snapshot(builder)
    if function.source.style.oldest_python >= (3, 11) and not function.has_custom_base:
        enter = registrar.replace(".add", ".enter").replace("Cleanup", "Context")
        return [*statements, f"{enter}({patch})"]
    name = function.generate_name("env_patcher", "environ_patcher")
    start, stop = builder.file.patcher_method_names
    return [*statements, f"{name} = {patch}", f"{name}.{start}()", f"{registrar}({name}.{stop})"]


def _find_key_constants(function: EditableFunction, line_index: int) -> dict[str, str]:
    """Map each key literal to the constant by which `function` names it above `line_index`."""
    names = {}
    for key in (access.key for access in find_accesses(function.body_facts)):
        match key, key and function.definition.find_values(key):
            case ast.Name(name), [ast.Constant(str(value))]:
                line = function.find_binding_line(name)
                if not line or (line.index < line_index and line.indent == function.body_indent):
                    names[function.source.format_string_literal(value)] = name
    return names


def _define_restore_function(builder: FixBuilder) -> str:
    """Define `restore_env(name, value)` in the file, and return its name."""
    function, source, parameters = builder.function, builder.source, "name, value"
    if definitions.needs_annotation(function):
        is_lazy = "__future__.annotations" in builder.file.imports.by_origin
        quote = "" if is_lazy or source.style.oldest_python >= (3, 10) else source.quote
        parameters = f"name: str, value: {quote}str | None{quote}"
    body = _format_restore(builder, "name", "value")
    name = "restore_process_env" if builder.rewrite.has_putenv else RESTORE_FUNCTION_NAME
    return definitions.define_function(builder, function, name, body, parameters=parameters)


def build_cleanup(builder: FixBuilder, kind: ResourceKind, saved: str = "") -> str:
    """Return the registration of a cleanup for the working directory or the binding.

    `saved` is a variable that already has the working directory.
    """
    registrar = builder.rewrite.cleanup_registrar
    if kind is ResourceKind.DIRECTORY:
        saved = saved or builder.format_getcwd_call()
        return f"{registrar}({builder.require('os.chdir')}, {saved})"
    module, attribute = builder.require("os"), builder.source.format_string_literal("environ")
    return f"{registrar}(setattr, {module}, {attribute}, {module}.environ)"


def register_other_cleanups(builder: FixBuilder) -> None:
    """Register cleanups for the working directory and the `os.environ` binding, if they leak.

    Each goes directly before its write, so that it runs before an earlier cleanup deletes the
    directory.
    """
    rewrite = builder.rewrite
    for kind in sorted(rewrite.guarded_kinds - {ResourceKind.VARIABLE}):
        if not rewrite.is_test_case:
            raise UnfixableError("restore it in a finally block")
        first = next(leak for leak in rewrite.leaks if leak.resource.kind == kind)
        start = builder.find_start_line(rewrite.find_leak_statement(first))
        above, indent = builder.source.lines[start.index - 1], builder.function.body_indent
        save = re.fullmatch(r"([\w.]+) = os\.getcwd\(\)", "".join(builder.get_statements(above)))
        saved = save[1] if save and above.indent == indent else ""
        builder.insert_before(start, [build_cleanup(builder, kind, saved)], indent)
