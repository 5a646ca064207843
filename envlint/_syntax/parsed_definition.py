"""The LibCST tree of one outline node, and the source positions of the tree's nodes."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import ClassVar, NamedTuple, cast
from weakref import WeakValueDictionary

import libcst as cst
from libcst import native  # type: ignore[attr-defined]
from libcst.metadata import CodePosition, CodeRange, MetadataWrapper, PositionProvider

from envlint._syntax.limits import NotAnalyzed, UnparsableCode, describe_exceeded_limit
from envlint._syntax.modules import OutlineNode

_TREE_BYTES_PER_CHARACTER = 60


class Span(NamedTuple):
    """A source range. Lines are 1-based and columns are 0-based."""

    line: int
    column: int
    end_line: int
    end_column: int


def parse_cst(code: str, first_line: int, path: str) -> cst.Module:
    """Parse `code` with LibCST, or raise `UnparsableCode` with the line number in the file.

    `code` is the part of the file `path` that starts at line `first_line`.
    """
    try:
        # `cst.parse_module` only adds a search for a coding comment, and imports ten modules.
        return cast(cst.Module, native.parse_module(code))
    except cst.ParserSyntaxError as error:
        cause = error.message.splitlines()[0].removeprefix("parser error: ")
        location, _, detail = cause.partition(": ")
        if location.startswith("error at ") and detail.startswith("expected one of "):
            cause = "invalid syntax"
        elif location.startswith("unsupported syntax on line "):
            cause = detail
        line = first_line + min(error.raw_line, code.count("\n")) - 1
        raise UnparsableCode(f"LibCST cannot parse this code: {cause}", line, path) from None
    except (cst.CSTValidationError, cst.CSTLogicError, SyntaxError, ValueError) as error:
        raise UnparsableCode(f"LibCST cannot parse this code: {error}", first_line, path) from None
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # a Rust panic is not an `Exception`
            raise
        raise UnparsableCode("LibCST's parser crashed on this code", first_line, path) from None


class _PositionWrapper(MetadataWrapper):
    def visit_batched(
        self, visitors: Iterable[cst.BatchableCSTVisitor], *_: object, **__: object
    ) -> cst.CSTNode:
        """Skip the traversal that LibCST runs even without visitors. Positions need no visitor."""
        assert not visitors
        return self.module


class _SharedTree:
    """A LibCST tree and its positions, shared by all definitions with identical code.

    Most definitions of a file are identical before and after a fix, so they are parsed once.
    """

    instances_by_code: ClassVar[WeakValueDictionary[str, _SharedTree]] = WeakValueDictionary()

    def __init__(self, code: str, first_line: int, path: str) -> None:
        self.tree = parse_cst(code, first_line, path)
        self.instances_by_code[code] = self

    @cached_property
    def ranges(self) -> Mapping[cst.CSTNode, CodeRange]:
        try:
            return _PositionWrapper(self.tree, unsafe_skip_copy=True).resolve(PositionProvider)
        except KeyError as error:  # LibCST's cleanup turns a RecursionError into this
            raise RecursionError from error


class ParsedDefinition:
    """One outline node as parsed by LibCST. `nodes` holds its statements.

    If `is_header_only`, the body of the class or function is replaced by `pass`.
    """

    def __init__(self, outline_node: OutlineNode, *, is_header_only: bool = False) -> None:
        end, suffix = (
            (outline_node.body_start, " pass\n") if is_header_only else (outline_node.end, "")
        )
        module = outline_node.module
        self.outline_node = outline_node
        self.path = module.path
        line = module.get_line_number(outline_node.start)
        text = module.text[outline_node.start : end]
        if limit_message := describe_exceeded_limit(text, module.masked[outline_node.start : end]):
            raise NotAnalyzed(limit_message, line, self.path)
        module.weight += len(text) * _TREE_BYTES_PER_CHARACTER
        # `if 1:` replaces the class header, so that an indented member parses at its real columns.
        wrapper = "if 1:\n" if outline_node.parent else ""
        self._first_line = line - bool(wrapper)
        self._code = wrapper + text + suffix
        code = wrapper + module.get_parser_input(outline_node.start, end) + suffix
        # Identical definitions in one module need separate trees: a node identifies a location.
        shared_tree = (
            None if code in module.parsed_code else _SharedTree.instances_by_code.get(code)
        )
        self._shared_tree = shared_tree or _SharedTree(code, self._first_line, self.path)
        module.parsed_code.add(code)
        self.tree = self._shared_tree.tree
        wrapper_statement = self.tree.body[0] if wrapper else None
        self.nodes = (
            wrapper_statement.body.body if isinstance(wrapper_statement, cst.If) else self.tree.body
        )

    @property
    def ranges(self) -> Mapping[cst.CSTNode, CodeRange]:
        return self._shared_tree.ranges

    @cached_property
    def _exact_lines(self) -> set[int]:
        """Numbers of the lines that LibCST reproduces exactly.

        LibCST drops only whitespace, so a line is exact if it keeps its length.
        """
        lengths = [0, *map(len, self._code.split("\n"))]
        ends = (
            code_range.start
            for node, code_range in self.ranges.items()
            if type(node) is cst.Newline
        )
        return {end.line for end in ends if lengths[end.line : end.line + 1] == [end.column]}

    @cached_property
    def _altered_lines(self) -> dict[int, tuple[str, str]]:
        """Map each line number that LibCST reproduces differently to `(printed, original)` text."""
        pairs = zip(self.tree.code.split("\n"), self._code.split("\n"), strict=False)
        return {number: pair for number, pair in enumerate(pairs, 1) if pair[0] != pair[1]}

    def get_span(self, node: cst.CSTNode) -> Span:
        """Return the position of `node` in the file, excluding its parentheses."""
        start, end = self.ranges[node].start, self.ranges[node].end
        line_offset = self._first_line - 1
        return Span(
            start.line + line_offset,
            self._get_source_column(start, 0),
            end.line + line_offset,
            self._get_source_column(end, 1),
        )

    def _get_source_column(self, position: CodePosition, is_end: int) -> int:
        """Convert the column of LibCST's `position` to the column in the source file.

        The two differ on lines where LibCST drops whitespace, as in `except E :`. Such lines are
        aligned by their non-space characters. `is_end` is 1 for an exclusive end position, else 0.
        """
        if position.line in self._exact_lines or position.line not in self._altered_lines:
            return position.column
        printed, original = self._altered_lines[position.line]
        non_space_columns = [
            index for index, character in enumerate(original) if not character.isspace()
        ]
        non_space_index = len("".join(printed[: position.column].split())) - is_end
        return (
            non_space_columns[non_space_index] + is_end
            if 0 <= non_space_index < len(non_space_columns)
            else position.column
        )
