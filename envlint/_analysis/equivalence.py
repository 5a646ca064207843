"""Find the variables that one owner accesses in the same way, so that one execution covers them.

    for name in ("HOST", "PORT"):          os.environ["HOST"] = "a"
        os.environ.pop(name, None)         os.environ["PORT"] = "1"

The same statements access the variables on the left, which `compute_access_signatures` detects.
Those on the right have statements of their own with equal shapes, which `group_statements_by_key`
detects. Executing hundreds of them one by one would take quadratic time.
"""

from bisect import bisect_left
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, fields, is_dataclass

from envlint._interpreter import values as v
from envlint._interpreter.execution import BulkAccess, EffectLog
from envlint._syntax import operations as ir

_MAX_SHAPES = 64
"""The variables of a block with more distinct statement shapes are not compared."""


def compute_access_signatures(effect_log: EffectLog) -> dict[v.Value, Hashable] | None:
    """Return a signature for each key that the discovery with `effect_log` accessed.

    Two are equal if the same statements access both variables in the same way, with no early exit
    between. Return None if code may tell variables apart by their names without accessing them.
    """
    computed_keys = (resource.key for resource in effect_log.write_events)
    if BulkAccess.NAMES in effect_log.bulk_accesses or any(
        isinstance(key, v.Unknown) and (key.prefix or key.dotted_name == v.EITHER)
        for key in computed_keys
    ):
        return None
    accesses_by_key: dict[v.Value, list[Hashable]] = {}
    exit_count = 0
    for access in effect_log.accesses:
        if access is None:
            exit_count += 1
        else:
            accesses_by_key.setdefault(access[0], []).append((exit_count, access[1]))
    return {key: tuple(accesses) for key, accesses in accesses_by_key.items()}


@dataclass
class VariableStatements:
    """The statements that access one variable and no other."""

    pattern: list[Hashable] = field(default_factory=list)
    """Equal for equivalent variables."""
    sites: dict[ir.Site, int] = field(default_factory=dict)
    numbers: dict[str, int] = field(default_factory=dict)
    """The index of each name and string that occurs only in these statements."""


def group_statements_by_key(
    functions: Iterable[ir.Function], keys: set[str]
) -> dict[str, VariableStatements]:
    bodies = [function.body for function in functions if not function.is_nested]
    comparison = _StatementComparison(
        keys, [inner for body in bodies for inner in ir.flatten_block(body)]
    )
    for body in bodies:
        comparison.add_block(body)
    return comparison.statements_by_key


class _StatementComparison:
    def __init__(self, keys: set[str], statements: list[ir.Stmt]) -> None:
        self.statements_by_key = {key: VariableStatements() for key in keys}
        holders: dict[str, set[str | None]] = {}
        for statement in statements:
            if isinstance(statement, ir.Assign):
                words = set(_iter_words(statement))
                named = words & keys
                stored = {
                    word for target in statement.targets for word in _iter_stored_names(target)
                }
                for word in stored | set(_iter_words(statement.value, only_strings=True)):
                    holders.setdefault(word, set()).update(named or [None])
        self._key_of = {
            word: key for word, held in holders.items() if len(held) == 1 for key in held if key
        } | {key: key for key in keys}

    def _find_keys(self, node: object) -> set[str]:
        return {self._key_of[word] for word in _iter_words(node) if word in self._key_of}

    def add_block(self, block: list[ir.Stmt]) -> None:
        indexes_by_shape: dict[Hashable, list[int]] = {}
        shapes_by_key: dict[str, list[tuple[int, Hashable]]] = {}
        for index, statement in enumerate(block):
            keys = self._find_keys(statement)
            shape: Hashable = statement
            if len(keys) == 1:
                [key] = keys
                shape = self._compute_shape(statement, self.statements_by_key[key])
                shapes_by_key.setdefault(key, []).append((index, shape))
            elif keys:
                for key in self._find_keys(_get_header(statement)):
                    self.statements_by_key[key].pattern.append(
                        key
                    )  # This makes the pattern unique.
                for inner in ir.get_child_blocks(statement):
                    self.add_block(inner)
            indexes_by_shape.setdefault(shape, []).append(index)
        for key, indexed_shapes in shapes_by_key.items():
            start = 0
            for end, shape in [*indexed_shapes, (len(block), None)]:
                between = (
                    _find_shapes_between(indexes_by_shape, start, end)
                    if len(indexes_by_shape) <= _MAX_SHAPES
                    else key
                )
                self.statements_by_key[key].pattern.append((id(block), between, shape))
                start = end + 1

    def _compute_shape(self, node: object, own: VariableStatements) -> Hashable:
        if isinstance(node, ir.Site):
            return own.sites.setdefault(node, len(own.sites))
        if isinstance(node, str) and node in self._key_of:
            return ("own", own.numbers.setdefault(node, len(own.numbers)))
        if isinstance(node, list | tuple) or is_dataclass(node):
            return (
                type(node).__name__,
                *(self._compute_shape(part, own) for part in _get_children(node)),
            )
        return node


def _find_shapes_between(
    indexes_by_shape: dict[Hashable, list[int]], start: int, end: int
) -> frozenset[Hashable]:
    """Return the shapes of the statements with an index from `start` to before `end`."""
    return frozenset(
        shape
        for shape, indexes in indexes_by_shape.items()
        if bisect_left(indexes, start) < bisect_left(indexes, end)
    )


def _get_children(node: object) -> Iterable[object]:
    if isinstance(node, list | tuple):
        return node
    if isinstance(node, ir.Site) or not is_dataclass(node):
        return ()
    return [getattr(node, part.name) for part in fields(node)]


def _iter_words(node: object, *, only_strings: bool = False) -> Iterator[str]:
    """Yield the strings and names in `node`. A pair of strings is skipped as a row of a table."""
    match node:
        case ir.Literal(str() as word):
            yield word
        case ir.Name(word) | ir.Attribute(name=word) if not only_strings:
            yield word
        case (ir.Literal(str()), ir.Literal(str())):
            return
    for part in _get_children(node):
        yield from _iter_words(part, only_strings=only_strings)


def _iter_stored_names(target: ir.Expr) -> Iterator[str]:
    match target:
        case ir.Name(word) | ir.Attribute(name=word) | ir.Index(key=ir.Literal(str() as word)):
            yield word


def _get_header(statement: ir.Stmt) -> object:
    """Return the expressions of `statement` that are outside its nested blocks."""
    match statement:
        case ir.If(branches):
            return [test for test, _ in branches]
        case ir.Loop(target, source) | ir.With(source, target):
            return [target, source]
        case ir.Try(handlers=handlers):
            return [handler.errors for handler in handlers]
    return statement
