"""Remove the assignments and local imports whose last read a fix has removed.

Once `os.chdir(old_cwd)` is deleted, `old_cwd = os.getcwd()` is deleted too.
"""

import ast
from collections import Counter
from collections.abc import Iterable

from envlint._fixes.checked_file import CheckedFile
from envlint._fixes.dead_code.restores import is_composed_of
from envlint._fixes.editing.definition import EditableFunction
from envlint._fixes.editing.edit_buffer import EditBuffer, UnfixableError
from envlint._fixes.editing.snippets import count_name_reads, is_pure, parse_line
from envlint._fixes.editing.source_lines import LogicalLine
from envlint._fixes.fix_targets import FixTarget
from envlint._syntax.facts import Facts, format_dotted_name, get_callee_name


class SaveRemover:
    """Deletes the dead stores of `functions`: the one that saves the state, and its teardown.

    A variable's key is `name`, and an attribute's is `.name`.
    """

    def __init__(self, target: FixTarget, buffer: EditBuffer, functions: list[EditableFunction]):
        self._target, self._buffer, self._functions = target, buffer, functions
        self._lines = [line for function in functions for line in function.lines]
        self._globals = {name for function in functions for name in function.facts.global_names}
        pairs = [pair for line in self._lines for pair in line.facts.assignments]
        filled = {_get_key(node) for node, value in pairs if _is_item_save(node, value)}
        created = {_get_key(node) for node, value in pairs if getattr(value, "keys", None) == []}
        nonlocals = (node for owner in functions for node in owner.facts.find_nodes(ast.Nonlocal))
        self._external_keys = (filled - created).union(*(node.names for node in nonlocals))
        """Nonlocals, and containers that the functions fill but do not create."""

    def remove_saves(self) -> None:
        """Delete stores and emptied blocks until none remains. Put `pass` in other empty blocks."""
        while self._remove_dead_stores() or self._remove_emptied_block():
            pass
        buffer, headers = self._buffer, [function.header for function in self._functions]
        for header in (line for line in [*headers, *self._lines] if line.is_header):
            body = buffer.source.get_body_lines(header)
            if buffer.get_statements(header) not in ([], ["pass"]) and not buffer.get_code(body):
                buffer.replace_line(next(line for line in body if line.code), ["pass"])

    def _find_unread_keys(self, lines: list[LogicalLine]) -> set[str]:
        """Return the keys that `lines` read before the pending edits, and not after them."""
        keys = _count_reads(line.facts for line in lines).keys() - self._external_keys
        return keys - _count_reads(self._buffer.get_facts(lines)).keys()

    def _remove_dead_stores(self) -> bool:
        """Delete the stores that are no longer read. Return whether any was deleted.

        The values that a deleted store read may be dead on the next call.
        """
        unread = self._find_unread_keys(self._lines)
        shared = {key for key in unread if key[0] == "." or key in self._globals}
        shared = set(filter(self._is_only_used_here, shared))
        dead = {line: {key.lstrip(".")} for key in shared for line in self._find_initializers(key)}
        for function in self._functions:
            local = self._find_unread_keys(function.lines) - self._globals
            keys = shared | {key for key in local if key[0] != "."}
            dead |= dict.fromkeys(function.lines if keys else (), keys)
        return bool([line for line, keys in dead.items() if self._remove_stores(line, keys)])

    def _remove_stores(self, line: LogicalLine, dead: set[str]) -> bool:
        statements = self._buffer.get_statements(line)
        remaining = [rest for code in statements if (rest := _remove_dead_targets(code, dead))]
        if remaining == statements:
            return False
        if remaining or statements != [line.code] or line.facts.imports:
            self._buffer.replace_line(line, remaining)
        else:
            self._buffer.remove_with_comments([line])
        return True

    def _find_initializers(self, key: str) -> list[LogicalLine]:
        """Return the lines that bind `key` in the module or, for an attribute, in the class."""
        cls, source = self._functions[0].outline_node.parent, self._buffer.source
        scope = source.module.outline_nodes if key[0] != "." else cls.members if cls else []
        name = key.lstrip(".")
        return [source.get_line_at(node.start) for node in scope if node.binds_name(name)]

    def _is_only_used_here(self, key: str) -> bool:
        """Return whether the global or attribute `key` has only pure stores and no other use."""
        file, name, initializers = self._target.file, key.lstrip("."), self._find_initializers(key)
        stores = [line for line in self._lines if key in _list_stored_keys(line.facts)]
        if self._buffer.source is not file.source or not stores:
            return False
        stores += initializers
        read_count = _count_reads(line.facts for line in self._lines)[key]
        # The name may also be read by `getattr`, or by a base class in another file.
        own_nodes = file.module.find_nodes_containing(name)
        modules = {node.module for node in self._target.entered_nodes} - {file.module}
        others = (node for module in modules for node in module.find_nodes_containing(name))
        return (
            file.count_references(name) == read_count + len(stores)
            and all(is_pure(line.facts) for line in stores)
            and not any(name in node.facts.strings for node in own_nodes)
            and not any(name in node.facts.attributes for node in others)
        )

    def _remove_emptied_block(self) -> bool:
        """Delete one `if`, `for` or `try` whose body was deleted. Return whether there was one."""
        buffer, statements = self._buffer, [s for f in self._functions for s in f.own_statements]
        removed = {own for own in statements if not own.children and not buffer.get_code(own.lines)}
        for block in (own for own in statements if own.children and is_composed_of(own, removed)):
            headers = [line for line in block.lines if line.is_header]
            outside = buffer.get_facts([line for line in self._lines if line not in block.lines])
            is_read = any(_count_reads(outside).keys() & line.facts.bound_names for line in headers)
            if block.line.is_header and all(map(buffer.is_unchanged, headers)) and not is_read:
                buffer.remove_with_comments(block.lines)
                return True
        return False


def _list_stored_keys(facts: Facts) -> list[str]:
    targets = (part for node, _ in facts.assignments for part in getattr(node, "elts", [node]))
    return [*map(_get_key, targets), *facts.global_names]


def _get_key(target: ast.expr) -> str:
    """Return the key of the assignment `target`: for `saved[key]`, that of `saved`."""
    match target:
        case ast.Name(name) | ast.Subscript(ast.Name(name)):
            return name
        case ast.Attribute(ast.Name(), name):
            return f".{name}"
        case ast.Subscript(ast.Attribute(ast.Name("self" | "cls"), name)):
            return f".{name}"
    return ""


def _is_item_save(target: ast.expr, value: ast.expr) -> bool:
    """Return whether the assignment is like `saved[key] = os.environ.get(key)`.

    It counts as a store to `saved`, not as a read.
    """
    is_variable = format_dotted_name(value).endswith(("environ.get()", "getenv()", "environ[]"))
    return is_variable and isinstance(target, ast.Subscript)


def _count_reads(all_facts: Iterable[Facts]) -> Counter[str]:
    statements = list(all_facts)
    pairs = (pair for facts in statements for pair in facts.assignments)
    filled = Counter(_get_key(target) for target, value in pairs if _is_item_save(target, value))
    return count_name_reads(statements) - filled


def _remove_dead_targets(code: str, dead: set[str]) -> str:
    """Return the statement `code` without its bindings of the `dead` keys, or "" if none remains.

    Raise `UnfixableError` if a dead assignment has side effects, since the fix would leave an
    unused variable.
    """
    match (facts := parse_line(code)).tree:
        case [ast.Import() | ast.ImportFrom()] if facts.bound_names <= dead:
            return ""
        case [ast.Global(names)] if not dead.isdisjoint(names):
            kept = [name for name in names if name not in dead]
            return f"global {', '.join(kept)}" if kept else ""
        case [ast.Assign() | ast.AnnAssign()] if len(facts.assignments) == 1:
            keys = set(_list_stored_keys(facts))
            if keys <= dead and is_pure(facts):
                return ""
            # Linters report an unused name in an unpacking only if the value is a tuple.
            if keys <= dead or (keys & dead and isinstance(facts.assignments[0][1], ast.Tuple)):
                raise UnfixableError("a fix would leave an unused variable; restore it manually")
    return code


def remove_empty_teardown(file: CheckedFile, buffer: EditBuffer, method: EditableFunction) -> None:
    """Delete the teardown `method` if the fix has left only `pass` or a `super()` call in it.

    An empty method that overrides an inherited one is kept, because deleting it would enable the
    inherited one.
    """
    lines = [line for line in method.lines if line.index >= method.first_line.index and line.code]
    match [tree for facts in buffer.get_facts(lines) for tree in facts.tree]:
        case [ast.Expr(ast.Call() as call) | ast.Return(ast.Call() as call)]:
            is_empty = get_callee_name(call) == f"super().{method.name}"
        case [] | [ast.Pass()]:
            cls = method.outline_node.parent
            members, has_unknown = file.find_inherited(cls, method.name)
            # A `TestCase` has a `tearDown` for the callers, but another base would become visible.
            is_called = method.name != "tearDown" and file.count_references(method.name)
            has_mixin = any(subclass.facts.bases[1:] for subclass in file.find_subclasses(cls))
            is_empty = not (members[1:] or has_unknown or is_called or has_mixin)
        case _:
            is_empty = False
    if is_empty and not all(map(buffer.is_unchanged, lines)):
        all_lines = method.statement.lines
        buffer.remove_code(method.lines)
        buffer.remove_with_comments(all_lines[: all_lines.index(method.header) + 1])
