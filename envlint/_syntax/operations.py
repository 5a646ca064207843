"""The intermediate representation (IR) that the interpreter executes.

`lowering.py` builds it from LibCST trees. IR nodes compare and hash by identity.
"""

from enum import StrEnum
from typing import NamedTuple

lazy import libcst as cst

from envlint._base.records import identity_record
from envlint._syntax.limits import NotAnalyzed
lazy from envlint._syntax.modules import OutlineNode
lazy from envlint._syntax.parsed_definition import ParsedDefinition

DELEGATED = "<yielded>"
"""Synthetic variable: `yield from inner` lowers to `with inner as DELEGATED: yield DELEGATED`."""


@identity_record
class Site:
    """A source location, stored as a LibCST node so that its position is computed on demand."""

    definition: ParsedDefinition
    node: cst.CSTNode


class Expr:
    __slots__ = ()


@identity_record
class Literal(Expr):
    value: object


@identity_record
class Name(Expr):
    id: str


@identity_record
class Attribute(Expr):
    owner: Expr
    name: str


@identity_record
class Index(Expr):
    owner: Expr
    key: Expr


@identity_record
class Call(Expr):
    function: Expr
    args: list[Expr]
    keywords: list[tuple[str | None, Expr]]
    site: Site


@identity_record
class Star(Expr):
    value: Expr


@identity_record
class Display(Expr):
    """A list, set or tuple literal."""

    items: list[Expr]
    mutable: bool


@identity_record
class DictDisplay(Expr):
    items: list[tuple[Expr | None, Expr]]


@identity_record
class Comprehension(Expr):
    loop: Stmt
    is_dict: bool


@identity_record
class Operation(Expr):
    """A generic operator, named after its LibCST class. "Format" concatenates f-string parts."""

    operator: str
    operands: list[Expr]


@identity_record
class Not(Expr):
    value: Expr


@identity_record
class BooleanOperation(Expr):
    is_and: bool
    operands: list[Expr]


@identity_record
class Conditional(Expr):
    test: Expr
    then: Expr
    orelse: Expr


@identity_record
class Walrus(Expr):
    name: str
    value: Expr


class ParameterKind(StrEnum):
    POSITIONAL = "positional"
    KEYWORD = "keyword"
    VAR_POSITIONAL = "*"
    VAR_KEYWORD = "**"


@identity_record
class Parameter:
    name: str
    kind: ParameterKind
    default: Expr | None


@identity_record
class Function(Expr):
    name: str
    parameters: list[Parameter]
    decorators: list[Expr]
    body: list[Stmt]
    site: Site
    local_names: frozenset[str]
    global_names: frozenset[str]
    is_generator: bool
    has_closures: bool
    is_nested: bool


class Stmt:
    __slots__ = ()


@identity_record
class Evaluate(Stmt):
    value: Expr


@identity_record
class Assign(Stmt):
    targets: list[Expr]
    value: Expr
    site: Site


@identity_record
class AugmentedAssign(Stmt):
    target: Expr
    operator: str
    value: Expr
    site: Site


@identity_record
class Delete(Stmt):
    targets: list[Expr]
    site: Site


@identity_record
class Collect(Stmt):
    """Append `value`, under `key` for a dict, to the result of the enclosing comprehension.

    A `Star` value is unpacked, as in `[*row for row in rows]` and `{**row for row in rows}`.
    """

    key: Expr | None
    value: Expr


@identity_record
class Unparsed(Stmt):
    """The body of a function that LibCST cannot parse. Running it raises `error`."""

    error: NotAnalyzed


@identity_record
class Return(Stmt):
    value: Expr
    site: Site | None = None


@identity_record
class Yield(Stmt):
    value: Expr


@identity_record
class Raise(Stmt):
    error: Expr | None
    site: Site | None = None


@identity_record
class Assert(Stmt):
    test: Expr
    site: Site | None = None


class JumpKind(StrEnum):
    """A way to leave a block without an exception."""

    RETURN = "return"
    BREAK = "break"
    CONTINUE = "continue"


@identity_record
class Jump(Stmt):
    kind: JumpKind
    site: Site | None = None


@identity_record
class Import(Stmt):
    """Bind `name` to `module`, or to its `attribute`. For a star import, `name` is "*"."""

    name: str
    module: str
    level: int
    attribute: str | None
    loaded_module: str
    """The full dotted module name: `import a.b` binds `a` and loads `a.b`."""


@identity_record
class Define(Stmt):
    function: Function


@identity_record
class Class(Stmt):
    name: str
    bases: list[Expr]
    decorators: list[Expr]
    members: list[OutlineNode]
    site: Site


@identity_record
class If(Stmt):
    branches: list[tuple[Expr, list[Stmt]]]
    orelse: list[Stmt]


@identity_record
class Loop(Stmt):
    """A `for` loop over `source`, or, if `target` is None, a `while` loop with that condition."""

    target: Expr | None
    source: Expr
    body: list[Stmt]
    orelse: list[Stmt]
    site: Site | None = None
    """The location of `target`."""


@identity_record
class Handler:
    errors: Expr | None
    name: str | None
    body: list[Stmt]


@identity_record
class Try(Stmt):
    body: list[Stmt]
    handlers: list[Handler]
    orelse: list[Stmt]
    finalbody: list[Stmt]


@identity_record
class With(Stmt):
    manager: Expr
    target: Expr | None
    body: list[Stmt]
    site: Site


class LoweredDefinition(NamedTuple):
    """The LibCST tree and the IR statements of one outline node."""

    definition: ParsedDefinition
    statements: list[Stmt]


def get_child_blocks(statement: Stmt) -> list[list[Stmt]]:
    """Return the nested blocks of `statement` that execute in the same scope."""
    match statement:
        case If():
            return [*(body for _, body in statement.branches), statement.orelse]
        case Loop():
            return [statement.body, statement.orelse]
        case Try():
            handlers = (handler.body for handler in statement.handlers)
            return [statement.body, *handlers, statement.orelse, statement.finalbody]
        case With():
            return [statement.body]
    return []


def flatten_block(block: list[Stmt]) -> list[Stmt]:
    """Return the statements of `block` and of its same-scope child blocks, in source order."""
    statements = []
    for statement in block:
        statements.append(statement)
        for child_block in get_child_blocks(statement):
            statements += flatten_block(child_block)
    return statements
