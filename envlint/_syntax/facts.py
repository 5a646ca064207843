"""Syntactic facts about one definition, such as its names, calls and imports, from its `ast`."""

import ast
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef
_SCOPE_NODES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_LEAF_NODES = frozenset([ast.Name, ast.Constant])


def format_dotted_name(node: ast.AST | None) -> str:
    """Render the attribute, call and subscript chain `node` in the form `a.b().c[].d`.

    A root that is not a name is rendered as `?`.
    """
    suffix = ""
    while True:
        if type(node) is ast.Name:
            return node.id + suffix
        if type(node) is ast.Attribute:
            suffix, node = f".{node.attr}{suffix}", node.value
        elif type(node) is ast.Call:
            node, suffix = node.func, "()" + suffix
        elif type(node) is ast.Subscript:
            node, suffix = node.value, "[]" + suffix
        else:
            return "?" + suffix


def get_string_constant(node: ast.AST | None) -> str | None:
    """Return the value of `node` as text if it is a string or bytes constant, otherwise None."""
    value = node.value if isinstance(node, ast.Constant) else None
    if isinstance(value, bytes):
        return value.decode("utf-8", "replace")
    return value if isinstance(value, str) else None


def get_call_argument(call: ast.expr, index: int | None, name: str | None = "") -> ast.expr | None:
    """Return the argument of `call` at position `index` or with keyword `name`, or None.

    `name=None` selects a `**kwargs` argument. `call` may be a decorator without parentheses.
    """
    if not isinstance(call, ast.Call):
        return None
    if index is not None and index < len(call.args):
        return call.args[index]
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def get_callee_name(node: ast.expr) -> str:
    """Return the dotted name that `node` calls. `node` may be a decorator without parentheses."""
    return format_dotted_name(node.func if isinstance(node, ast.Call) else node)


def get_callee_last_name(node: ast.expr) -> str:
    """Return the last component of `get_callee_name(node)`, such as `chdir` for `os.chdir(x)`."""
    return get_callee_name(node).rpartition(".")[2]


class ImportBinding(NamedTuple):
    """An import that binds `name` to `module` or to its `attribute`. A star import has name "*"."""

    name: str
    module: str
    level: int
    attribute: str | None
    loaded_module: str
    """The full dotted module name: `import a.b` binds `a` and loads `a.b`."""

    @property
    def origin(self) -> str:
        return "." * self.level + ".".join(filter(None, [self.module, self.attribute]))


class Facts:
    """Lazily computed facts about `tree`, a sequence of `ast` statements or expressions.

    The facts ignore comments and docstrings. `first_line` is the file's line number for line 1 of
    `tree`.
    """

    def __init__(self, *tree: ast.AST, first_line: int = 1, is_opaque: bool = False) -> None:
        self.tree = tree
        self.is_opaque = is_opaque
        """Whether parsing failed, so that the facts are empty and the code may do anything."""
        self._line_offset = first_line - 1

    def get_line_number(self, node: ast.stmt | ast.expr) -> int:
        return node.lineno + self._line_offset

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST | None]:
        """Map every node to its parent, in breadth-first order. The roots map to None."""
        parents: dict[ast.AST, ast.AST | None] = dict.fromkeys(self.tree)
        pending = list(self.tree)
        for node in pending:
            for field in () if type(node) in _LEAF_NODES else node._fields:
                value = getattr(node, field, None) if field != "ctx" else None
                for child in value if type(value) is list else (value,):
                    if isinstance(child, ast.AST):
                        parents[child] = node
                        pending.append(child)
        return parents

    @cached_property
    def _nodes_by_type(self) -> dict[type, list[ast.AST]]:
        nodes_by_type: dict[type, list[ast.AST]] = {}
        for node in self.parents:
            nodes_by_type.setdefault(type(node), []).append(node)
        return nodes_by_type

    def find_nodes[NodeT: ast.AST](self, *kinds: type[NodeT]) -> list[NodeT]:
        """Return the nodes whose exact type is in `kinds`, including those in nested functions."""
        nodes: list[Any] = []
        for kind in kinds:
            nodes += self._nodes_by_type.get(kind, ())
        return nodes

    def iter_ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield the ancestors of `node`, innermost first."""
        while (parent := self.parents[node]) is not None:
            yield (node := parent)

    @property
    def definition(self) -> FunctionNode | ast.ClassDef | None:
        first = self.tree[0] if self.tree else None
        return first if isinstance(first, FunctionNode | ast.ClassDef) else None

    def find_definitions(self, name: str) -> list[FunctionNode | ast.ClassDef]:
        """Return the root definition if it is called `name`, otherwise the nested ones of that
        name.
        """
        if self.definition and self.definition.name == name:
            return [self.definition]
        return [node for node in self.definitions if node.name == name]

    @property
    def definitions(self) -> list[FunctionNode | ast.ClassDef]:
        """Every `def` and `class` node, including the root."""
        return [
            *self.find_nodes(ast.FunctionDef),
            *self.find_nodes(ast.AsyncFunctionDef),
            *self.find_nodes(ast.ClassDef),
        ]

    def find_decorators(self, name: str) -> list[ast.expr]:
        return [
            node for definition in self.find_definitions(name) for node in definition.decorator_list
        ]

    @property
    def decorators(self) -> list[ast.expr]:
        return self.definition.decorator_list if self.definition else []

    @property
    def bases(self) -> list[str]:
        bases = self.definition.bases if isinstance(self.definition, ast.ClassDef) else []
        return [format_dotted_name(base).removesuffix("[]") for base in bases]

    @property
    def parameters(self) -> list[str]:
        """The parameter names of the root function, excluding `*args` and `**kwargs`."""
        if not isinstance(self.definition, FunctionNode):
            return []
        signature = self.definition.args
        return [
            parameter.arg
            for parameter in signature.posonlyargs + signature.args + signature.kwonlyargs
        ]

    @property
    def calls(self) -> list[ast.Call]:
        return self.find_nodes(ast.Call)

    def find_calls(self, *last_names: str) -> list[ast.Call]:
        """Return the calls whose callee's last name is in `last_names`, whatever the receiver."""
        if self.words.isdisjoint(last_names):
            return []
        return [call for call in self.calls if get_callee_last_name(call) in last_names]

    @cached_property
    def names(self) -> frozenset[str]:
        """The variable names that the code reads, assigns or deletes."""
        return frozenset(node.id for node in self.find_nodes(ast.Name))

    @cached_property
    def attributes(self) -> frozenset[str]:
        return frozenset(node.attr for node in self.find_nodes(ast.Attribute))

    @cached_property
    def words(self) -> frozenset[str]:
        return self.names | self.attributes

    @cached_property
    def attribute_chains(self) -> frozenset[str]:
        """The maximal attribute chains that start at a variable, such as `os.environ.get`."""
        chains = set()
        for name in self.find_nodes(ast.Name):
            chain, parent = name.id, self.parents[name]
            while isinstance(parent, ast.Attribute):
                chain, parent = f"{chain}.{parent.attr}", self.parents[parent]
            chains.add(chain)
        return frozenset(chains)

    @cached_property
    def strings(self) -> frozenset[str]:
        """The string constants, excluding docstrings and other expression statements."""
        used = (
            node
            for node in self.find_nodes(ast.Constant)
            if type(self.parents[node]) is not ast.Expr
        )
        return frozenset(text for node in used if (text := get_string_constant(node)) is not None)

    @cached_property
    def assignments(self) -> list[tuple[ast.expr, ast.expr]]:
        """A `(target, value)` pair for each target of `=` or `:=`."""
        pairs = [
            (target, node.value) for node in self.find_nodes(ast.Assign) for target in node.targets
        ]
        pairs += [
            (node.target, node.value) for node in self.find_nodes(ast.AnnAssign) if node.value
        ]
        return pairs + [(node.target, node.value) for node in self.find_nodes(ast.NamedExpr)]

    @cached_property
    def global_names(self) -> frozenset[str]:
        return frozenset(name for node in self.find_nodes(ast.Global) for name in node.names)

    @cached_property
    def imports(self) -> list[ImportBinding]:
        """All imports in source order, including those inside functions."""
        nodes = [*self.find_nodes(ast.Import), *self.find_nodes(ast.ImportFrom)]
        nodes.sort(key=lambda node: (node.lineno, node.col_offset))
        return [imported for node in nodes for imported in iter_import_bindings(node)]

    @cached_property
    def scope_imports(self) -> list[ImportBinding]:
        """The imports that bind a name in the enclosing scope, in source order."""
        nodes = [
            node
            for node in iter_scope_nodes(*self.tree)
            if isinstance(node, (ast.Import, ast.ImportFrom))
        ]
        nodes.sort(key=lambda node: (node.lineno, node.col_offset))
        return [imported for node in nodes for imported in iter_import_bindings(node)]

    @cached_property
    def statement_count(self) -> int:
        """The number of statements, excluding docstrings and other bare constants."""
        kinds = (kind for kind in self._nodes_by_type if issubclass(kind, ast.stmt))
        bare_constants = [
            node for node in self.find_nodes(ast.Expr) if isinstance(node.value, ast.Constant)
        ]
        return sum(len(self._nodes_by_type[kind]) for kind in kinds) - len(bare_constants)

    @property
    def has_finally(self) -> bool:
        return any(node.finalbody for node in self.find_nodes(ast.Try))

    @cached_property
    def bound_names(self) -> frozenset[str]:
        """The names that the code binds in the enclosing scope."""
        if self.definition:
            return frozenset([self.definition.name])
        return frozenset(
            name for node in iter_scope_nodes(*self.tree) for name in _get_bound_names(node)
        )

    @cached_property
    def mutated_names(self) -> frozenset[str]:
        """The root name `a` if the first statement is like `a.append(b)` or `a[b] = c`."""
        match self.tree:
            case [ast.Expr(start) | ast.Assign([start, *_]) | ast.AugAssign(start), *_]:
                chain = format_dotted_name(start)
                root = chain.partition(".")[0].partition("[")[0]
                return frozenset([root] if root != chain and root.isidentifier() else [])
        return frozenset()


def iter_scope_nodes(*roots: ast.AST) -> Iterator[ast.AST]:
    """Yield `roots` and their descendants, without descending into functions and classes.

    Comprehension targets are skipped too, since they bind in the comprehension's own scope.
    """
    pending = list(roots)
    for node in pending:
        yield node
        if isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs]
        elif not isinstance(node, _SCOPE_NODES):
            pending += ast.iter_child_nodes(node)


def iter_import_bindings(node: ast.AST) -> Iterator[ImportBinding]:
    if isinstance(node, ast.Import):
        for alias in node.names:
            module = alias.name if alias.asname else alias.name.partition(".")[0]
            yield ImportBinding(alias.asname or module, module, 0, None, alias.name)
    elif isinstance(node, ast.ImportFrom):
        module = node.module or ""
        for alias in node.names:
            attribute = None if alias.name == "*" else alias.name
            yield ImportBinding(alias.asname or alias.name, module, node.level, attribute, module)


def _get_bound_names(node: ast.AST) -> list[str]:
    match node:
        case ast.Name(name, ast.Store() | ast.Del()):
            return [name]
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
            return [name]
        case ast.ExceptHandler(name=str(name)) | ast.MatchAs(name=str(name)):
            return [name]
    return [imported.name for imported in iter_import_bindings(node) if imported.name != "*"]
