"""Run ruff's formatter on the statements that a fix adds or indents past the line length."""

import ast

from envlint._base.findings import Edit, merge_adjacent_edits
from envlint._fixes.editing import ruff_commands
from envlint._fixes.editing.edit_buffer import LineEdit, OutputLine
from envlint._fixes.editing.snippets import INDENT, build_context_lines, parse_line
from envlint._fixes.editing.source_lines import SourceLines


def finalize_edits(
    source: SourceLines, fixes: list[list[LineEdit]], *, wraps: bool = True
) -> list[tuple[Edit, ...]]:
    """Return the text edits of each of `fixes`. With `wraps`, one run of ruff formats all."""
    edits = [edit for fix in fixes for edit in fix if wraps]
    pairs = ((new, OutputLine.from_line(edit.line)) for edit in edits for new in edit.output_lines)
    changed = dict.fromkeys(pair for pair in pairs if _may_need_ruff(source, *pair))
    originals = [old for new, old in changed if not new.is_new]
    formatted = _format_statements(source, [*(new for new, _ in changed), *originals])

    def wrap_line(new: OutputLine, old: OutputLine) -> OutputLine:
        if (new, old) not in changed or new not in formatted:
            return new
        # Keep the layout of a line that is not in ruff's style, unless the fix made it too long.
        is_too_long = _fits_line_length(source, old) and not _fits_line_length(source, new)
        is_in_style = new.is_new or formatted.get(old) == old.code + old.tail
        return OutputLine(new.indent, formatted[new]) if is_too_long or is_in_style else new

    def build_edit(edit: LineEdit) -> Edit:
        outputs = (wrap_line(new, OutputLine.from_line(edit.line)) for new in edit.output_lines)
        return LineEdit(edit.line, tuple(outputs)).build_text_edit(source)

    return [merge_adjacent_edits(map(build_edit, fix)) for fix in fixes]


def _fits_line_length(source: SourceLines, output: OutputLine) -> bool:
    """Return whether `output` certainly fits the project's line length.

    Each non-ASCII character counts as two columns. ruff computes the exact width.
    """
    rows = output.text.expandtabs(ruff_commands.TAB_WIDTH).split("\n")
    widths = (2 * len(row) - len(row.encode("ascii", "ignore")) for row in rows)
    return max(widths) <= source.style.line_length


def _may_need_ruff(source: SourceLines, new: OutputLine, old: OutputLine) -> bool:
    """Return whether `new` differs from the line `old` and may need to be split or joined."""
    is_only_indented = not new.is_new and len(new.indent) > len(old.indent)
    may_be_joined = "\n" in new.code and not is_only_indented
    return bool(new.code) and new != old and (may_be_joined or not _fits_line_length(source, new))


def _can_format_separately(output: OutputLine, indent_unit: str) -> bool:
    """Return whether `output` is one statement or header, indented by whole `indent_unit`s."""
    tree = parse_line(output.code).tree
    if len(tree) != 1 or output.indent.replace(indent_unit, "") or isinstance(tree[0], ast.Match):
        return False
    is_header = build_context_lines(output.code)[1][:1] == [INDENT + "pass"]
    return is_header or output.code.startswith("@") or not hasattr(tree[0], "body")


def _format_statements(source: SourceLines, statements: list[OutputLine]) -> dict[OutputLine, str]:
    """Map each of `statements` to ruff's formatting, without the first row's indentation.

    Statements that cannot be formatted separately are omitted, and so are all if ruff fails.
    """
    indent_unit, separator = source.indent_unit, f"_{abs(hash((*statements,)))}\n"
    statements = [output for output in statements if _can_format_separately(output, indent_unit)]
    snippets, own_rows, formatted = [], [], {}
    for output in statements:
        before, after = build_context_lines(output.code)
        context = [output.indent + row.replace(INDENT, indent_unit) for row in [*before, *after]]
        depths = range(len(output.indent) // len(indent_unit))
        rows = [*(f"{indent_unit * depth}if 1:" for depth in depths), *context[: len(before)]]
        snippets.append("\n".join([*rows, output.text, *context[len(before) :], ""]))
        own_rows.append(slice(len(rows), -len(after) or None))
    code, path = separator.join(snippets), source.module.path
    text = code and ruff_commands.format_code(code, path, source.style, indent_unit)
    results = text.split(separator) if text else []
    for output, result, own in zip(statements, results, own_rows, strict=False):
        rows = result.split("\n")
        if indexes := [index for index, row in enumerate(rows) if row.strip()][own]:
            code = "\n".join(rows[indexes[0] : indexes[-1] + 1])
            formatted[output] = code.removeprefix(output.indent)
    return formatted
