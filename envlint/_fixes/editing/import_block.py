"""Add imports where ruff sorts them, and remove those that a fix leaves unused.

Existing imports are never reordered. ruff sorts them together with the new ones, and each new
import is inserted beside its neighbor in that order. So a sorted block stays sorted.
"""

import ast
from copy import replace
from functools import cached_property, partial
from itertools import dropwhile, takewhile
from typing import cast

from envlint._fixes.editing import ruff_commands
from envlint._fixes.editing.edit_buffer import EditBuffer, LineEdit
from envlint._fixes.editing.source_lines import LogicalLine, SourceLines
from envlint._fixes.editing.unused_imports import is_left_unused
from envlint._project.project import Project

_ImportNode = ast.Import | ast.ImportFrom


class ImportBlock:
    """The top-level import statements of one file."""

    def __init__(self, source: SourceLines, project: Project) -> None:
        self.source, self._project = source, project

    @cached_property
    def _statements(self) -> dict[LogicalLine, _ImportNode]:
        lines = (line for line in self.source.top_level_lines if "import" in line.masked)
        nodes = {line: line.facts.tree[0] for line in lines if len(line.facts.tree) == 1}
        return {line: node for line, node in nodes.items() if isinstance(node, _ImportNode)}

    def build_edits(self, new_imports: set[str], other_edits: list[LineEdit]) -> list[LineEdit]:
        """Return edits that add `new_imports` and remove those `other_edits` leave unused."""
        buffer, statements = EditBuffer(self.source), dict[LogicalLine, _ImportNode]()
        edited_names = {name for edit in other_edits for name in edit.line.facts.names}
        is_unused = partial(is_left_unused, self._project, self.source, other_edits)
        for line, old in self._statements.items():
            names = () if "noqa" in line.tail else edited_names & line.facts.bound_names
            unused = set(filter(is_unused, names))
            bound = {alias: alias.asname or alias.name.partition(".")[0] for alias in old.names}
            kept = [alias for alias, name in bound.items() if name not in unused]
            statements[line] = cast(_ImportNode, replace(old, names=kept))
        if new_imports:
            self._add_imports(buffer, statements, new_imports)
        for line, new in statements.items():
            if new.names != self._statements[line].names:
                code = ast.unparse(new)
                if "".join(line.masked.split()).endswith(",)"):  # ruff puts each name on its row.
                    code = code.replace(" import ", " import (\n", 1) + ",\n)"
                buffer.replace_line(line, [code] if new.names else [])
        return buffer.build_edits()

    def _add_imports(
        self, buffer: EditBuffer, statements: dict[LogicalLine, _ImportNode], new_imports: set[str]
    ) -> None:
        """Insert each run of new and blank rows in ruff's order, between its existing neighbors.

        A name that ruff merges into an existing `from` import is added to `statements` instead.
        """
        eager = (line for line in self._leading_imports if not line.code.startswith("lazy"))
        lines = {code: line for line in eager for code in _split_names(statements[line])}
        code = "".join(f"{statement}\n" for statement in [*lines, *sorted(new_imports)])
        code = ruff_commands.sort_imports(code, self.source.module.path, self.source.style) or code
        previous, rows, previous_row = None, list[str](), 0
        for node in ast.parse(code).body:
            assert isinstance(node, _ImportNode)
            rows += [""] * (node.lineno - previous_row - 1)
            previous_row, origins = node.end_lineno or 0, list(map(lines.get, _split_names(node)))
            if line := next(filter(None, origins), None):
                for index in (index for index, origin in enumerate(origins) if not origin):
                    statements[line].names.insert(index, node.names[index])
                self._insert_rows(buffer, previous, rows, line)
                previous, rows = line, []
            else:
                rows.append(ast.unparse(node))
        self._insert_rows(buffer, previous, rows, None)

    def _insert_rows(
        self,
        buffer: EditBuffer,
        previous: LogicalLine | None,
        rows: list[str],
        following: LogicalLine | None,
    ) -> None:
        """Insert `rows`, unless all are blank, between the imports `previous` and `following`."""
        if not any(rows):
            return
        if previous and following and "" in rows:
            # One blank line between these two sections is already in the file.
            gap = len(rows) - 1 - rows[::-1].index("")
            self._insert_rows(buffer, previous, rows[:gap], None)
            self._insert_rows(buffer, None, rows[gap + 1 :], following)
        elif previous:
            buffer.insert_after(previous, rows)
        elif following and following is not self._leading_imports[0]:
            buffer.insert_before(self.source.find_comment_start(following), rows)
        elif self._leading_imports:
            # The comments above the first import may be a license header, which stays first.
            buffer.insert_before(self._leading_imports[0], rows)
        elif self._preamble:
            buffer.insert_after(self._preamble[-1], ["", *rows])
        else:
            first = self.source.top_level_lines[0]
            anchor = self.source.find_comment_start(first)
            rows = [*rows, "", ""] if first.is_definition else [*rows, ""]
            # A shebang or an encoding declaration must stay on the first two lines.
            buffer.insert_before(anchor if anchor.index > 1 else first, rows)

    @cached_property
    def _preamble(self) -> list[LogicalLine]:
        """The first top-level lines, which new imports must follow.

        They end with the docstring, or with a `__future__` import that shares its line.
        """
        lines, count = self.source.top_level_lines, 0
        for index, line in enumerate(lines):
            match line.facts.tree if index == 0 or "__future__" in line.masked else None:
                case [ast.Expr(ast.Constant(str())), *_] | [ast.ImportFrom("__future__"), _, *_]:
                    count = index + 1
        return lines[:count]

    @cached_property
    def _leading_imports(self) -> list[LogicalLine]:
        """The first run of import lines, if it precedes every function and class."""
        lines = self.source.top_level_lines[len(self._preamble) :]
        rest = dropwhile(lambda line: not (line in self._statements or line.is_definition), lines)
        return list(takewhile(self._statements.__contains__, rest))


def _split_names(node: _ImportNode) -> list[str]:
    """Return one import statement for each name that `node` imports."""
    return [ast.unparse(replace(node, names=[alias])) for alias in node.names]
