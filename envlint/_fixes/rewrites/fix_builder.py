"""The editing steps that the rewrites share."""

import ast
import re
from collections.abc import Callable
from functools import cached_property

from envlint._fixes.candidate_fix import CandidateFix, FileEdits, RestorePoint
from envlint._fixes.checked_file import CheckedFile
from envlint._fixes.dead_code import restores
from envlint._fixes.dead_code.saves import SaveRemover
from envlint._fixes.editing import signature
from envlint._fixes.editing.definition import EditableFunction, SourceStatement
from envlint._fixes.editing.edit_buffer import UnfixableError
from envlint._fixes.editing.imports import ImportingBuffer
from envlint._fixes.editing.snippets import INDENT, count_name_reads, indent_code
from envlint._fixes.editing.source_lines import LogicalLine
from envlint._fixes.rewrites import write_context
from envlint._fixes.rewrites.rewrite import FunctionKind, Rewrite
from envlint._interpreter.state import Resource, ResourceKind

_SETUP_NAME = re.compile("__enter__|(?!test).*set_?up", re.IGNORECASE)
type CoverageTest = Callable[[Resource, SourceStatement], bool]
"""Return whether the new guard restores the resource whenever the given restore would have."""


class FileFixBuilder(ImportingBuffer):
    """The pending edits of one candidate fix in `file`."""

    def __init__(self, file: CheckedFile, indent_unit: str | None = None) -> None:
        super().__init__(file.imports, indent_unit)
        self.file, self.restores_snapshot = file, False

    def build_fix(self, title: str, restore_point: RestorePoint) -> CandidateFix:
        edits = self.build_edits()
        parts = [FileEdits(self.file, edits, self.new_imports)] if edits else []
        return CandidateFix(title, parts, restore_point, self.restores_snapshot)


class FixBuilder(FileFixBuilder):
    """The pending edits of one candidate fix for the function of `rewrite`.

    A rewrite creates a builder, calls editing steps, and then `build_fix`:

        builder = FixBuilder(rewrite)
        builder.insert_before(builder.function.header, ["@mock.patch.dict(os.environ)"])
        builder.remove_dead_code(is_covered)
        return builder.build_fix(title, RestorePoint.FUNCTION_END)
    """

    def __init__(self, rewrite: Rewrite, file: CheckedFile | None = None) -> None:
        """Edit the function's file, or else `file`, which then only gets new definitions."""
        function, header = rewrite.function, rewrite.function.header
        unit = None if file else function.body[0].line.indent.removeprefix(header.indent)
        super().__init__(file or rewrite.file, unit)
        self.rewrite, self.function, self.first_use_index = rewrite, function, header.index
        self._refreshed_names = set[str]()

    def build_fix(self, title: str, restore_point: RestorePoint) -> CandidateFix:
        """Return the accumulated edits as a candidate fix.

        Raise `UnfixableError` if a local name shadows a required import, or if a call such as
        `time.tzset()` must follow the restore and none was added.
        """
        for name in filter(self._is_shadowed, sorted(self.required_names)):
            raise UnfixableError(f"a local variable shadows the import {name}; restore it manually")
        if restore_point is not RestorePoint.UNCHANGED:
            for name in sorted(self.refresh_functions - self._refreshed_names):
                raise UnfixableError(f"restore the variable manually, and then call {name}() again")
        return super().build_fix(title, restore_point)

    def _is_shadowed(self, name: str) -> bool:
        """Return whether new code references the import `name` where a local variable hides it."""
        binding = self.function.find_binding_line(name)
        return binding is not None and any(
            count_name_reads(self.get_facts([line]))[name] > count_name_reads([line.facts])[name]
            for line in self.function.lines
            if not (binding.index < line.index and binding.facts.imports)
        )

    def request_fixture(self, name: str, *, is_first: bool = False) -> None:
        if self.file.fixtures.is_overridden(name):
            raise UnfixableError(f"the project overrides the {name} fixture")
        signature.add_fixture_parameter(self.function, self, name, is_first=is_first)

    def find_start_line(self, statement: SourceStatement) -> LogicalLine:
        """Return the first line of `statement`, including the comment lines directly above it."""
        if not statement.has_own_line or not self.function.header.is_header:
            raise UnfixableError("the write shares a line with other code; move it to its own line")
        return self.source.find_comment_start(statement.lines[0])

    def prepend_to_statement(self, statement: SourceStatement, code: list[str]) -> None:
        """Insert `code` above `statement` and above its comments."""
        self.prepend_before(self.find_start_line(statement), code, statement.line.indent)

    def remove_dead_code(
        self,
        is_covered: CoverageTest,
        *functions: EditableFunction,
        keeps_restores: bool = False,
        block: SourceStatement | None = None,
    ) -> dict[SourceStatement, Resource]:
        """Delete the restores that the guard makes redundant, and the saves that only they read.

        `functions` default to the rewritten function and its teardown. `block` is the `with`
        statement inside which the guard ends, if any. Return the redundant restores, deleted or
        not, each with a resource that it restores.
        """
        rewrite, target, redundant = self.rewrite, self.rewrite.target, {}
        functions = functions or tuple(filter(None, [self.function, rewrite.teardown]))
        if teardown := rewrite.teardown and rewrite.teardown.outline_node:
            keeps_restores |= write_context.has_code_after_teardown(target, self.file, teardown)
        for function in functions:
            own, copies = restores.find_restores(target, function), rewrite.copy_restores
            for statement, resources in own.items():
                is_redundant = all(is_covered(resource, statement) for resource in resources)
                if is_redundant and restores.is_pure_restore(statement):
                    redundant[statement] = next(iter(resources))
            if function is rewrite.teardown:
                copies = {
                    s for s in function.body if write_context.is_restore_from_copy(function, s)
                }
            dead = {*redundant, *restores.find_patch_ends(target, function)}
            # Restoring from a copy also undoes writes by code under test, so only a snapshot or a
            # guard of the binding can replace it.
            dead.update(copy for copy in copies if is_covered(Resource(ResourceKind.BINDING), copy))
            for call in write_context.find_refresh_calls(function, self.refresh_functions):
                if any(old.definition is call.definition and old.span < call.span for old in dead):
                    dead.add(call)
            if rewrite.removes_restores and not keeps_restores:
                existing = {*own, *copies}
                remover = restores.RestoreRemover(target, function, self, dead, existing, block)
                remover.remove_cleanup_functions()
                # Tests run after the last statement of a setup, and of a fixture that returns.
                is_setup = _SETUP_NAME.match(function.name) and not function.is_generator
                is_last = not (is_setup or self._is_returning_fixture(function))
                remover.remove_restores(function.body, is_last=is_last)
        self.restore_in_place()
        SaveRemover(target, self, list(functions)).remove_saves()
        return redundant

    def _is_returning_fixture(self, function: EditableFunction) -> bool:
        """Return whether `function` is a fixture that has ended before its tests run."""
        is_run_as_fixture = function is self.function and self.rewrite.kind is FunctionKind.FIXTURE
        return (is_run_as_fixture or function.outline_node.is_fixture) and not function.is_generator

    def restore_in_place(self) -> None:
        """Replace each remaining `os.environ = saved_copy` with `clear()` and `update()`."""
        for line in filter(self.is_unchanged, (old.line for old in self.rewrite.copy_restores)):
            environ, copy = map(ast.unparse, line.facts.assignments[0])
            self.replace_line(
                line, [f"{environ}.clear()", f"{environ}.update({copy.removesuffix('.copy()')})"]
            )

    @cached_property
    def refresh_functions(self) -> set[str]:
        return write_context.find_refresh_functions(self.rewrite.target)

    def require_refresh_functions(self) -> list[str]:
        """Return expressions for the functions, such as `time.tzset`, to call after the restore.

        One that is only called conditionally is omitted, because the platform may not have it.
        """
        calls = write_context.find_refresh_calls(self.function, self.refresh_functions)
        unconditional = filter(self.function.is_unconditional, calls)
        self._refreshed_names = {calls[call] for call in unconditional}
        return list(map(self.require, sorted(self._refreshed_names)))

    def enclose_block(
        self, first: SourceStatement, manager: str | None, saves: list[str], restores: list[str]
    ) -> None:
        """Enclose the statement `first` and the rest of its block in a guard.

        The guard is `with manager:` if `manager` is given, inside a `try` with `restores` in its
        `finally` if there are any. `saves` are inserted before it.
        """
        restores = [*restores, *(f"{function}()" for function in self.require_refresh_functions())]
        header = [f"with {manager}:"] if manager else []
        header = ["try:", *indent_code(header)] if restores else header
        footer = [len(header) * INDENT + code for code in self._convert_return_to_yield()]
        footer += ["finally:", *indent_code(restores)] if restores else []
        self.wrap_statements([first, *first.later_siblings], saves + header, footer, len(header))

    def _convert_return_to_yield(self) -> list[str]:
        """Make a returning fixture yield, so that it stays inside the guard during the test.

        Return the statements to append to the guarded block.
        """
        function, returns = self.function, self.function.return_statements
        if not self._is_returning_fixture(function):
            return []
        # A second decorator would hide a `yield` from pytest.
        is_plain = len(function.decorator_names) <= 1 and not function.node.returns
        if not is_plain or returns not in ([], function.body[-1:]):
            raise UnfixableError("the fixture cannot simply yield; restore it in a finalizer")
        for span in (statement.span for statement in returns):
            keyword = span._replace(end_line=span.line, end_column=span.column + len("return"))
            self.replace_span(keyword, "yield")
        return [] if returns else ["yield"]

    def wrap_statements(
        self, block: list[SourceStatement], header: list[str], footer: list[str], depth: int = 1
    ) -> None:
        """Indent the consecutive statements `block` by `depth`, between `header` and `footer`."""
        start, is_last = self.find_start_line(block[0]), block[-1] is self.function.body[-1]
        end = self.function.lines[-1] if is_last else block[-1].lines[-1]
        self.prepend_to_statement(block[0], header)
        self.shift_indent(self.source.lines[start.index : end.index + 1], depth)
        self.insert_after(end, footer, block[0].line.indent)
