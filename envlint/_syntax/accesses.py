"""Find where a definition reads, writes or passes on the environment or working directory.

Accesses are matched by their last name without resolving imports, so a WSGI request's `environ`
matches too.
"""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from envlint._library_specs.lookup import PRIMITIVES
from envlint._library_specs.spec_types import AccessKind, StatePart
from envlint._library_specs.specs import ENVIRON_ATTRIBUTES, TEMPORARY_DIRECTORIES
from envlint._syntax.facts import (
    Facts,
    format_dotted_name,
    get_call_argument,
    get_callee_last_name,
    get_callee_name,
    get_string_constant,
)

ACCESS_WORDS = frozenset([*ENVIRON_ATTRIBUTES, *PRIMITIVES.by_last_name, "cwd"])
"""Code has no access unless it contains one of these words."""
_KEYED_METHOD_ACTIONS = {
    "get": (AccessKind.READ,),
    "__getitem__": (AccessKind.READ,),
    "__contains__": (AccessKind.READ,),
    "__setitem__": (AccessKind.WRITE,),
    "__delitem__": (AccessKind.DELETE,),
    "pop": (AccessKind.READ, AccessKind.DELETE),
    "setdefault": (AccessKind.READ, AccessKind.WRITE),
}
_BULK_METHOD_ACTIONS = {
    **dict.fromkeys(("update", "__ior__"), AccessKind.WRITE),
    **dict.fromkeys(("clear", "popitem"), AccessKind.DELETE),
    **dict.fromkeys(("copy", "items", "keys", "values"), AccessKind.BULK_READ),
}
WRITING_METHODS = (
    *(name for name, actions in _KEYED_METHOD_ACTIONS.items() if actions != (AccessKind.READ,)),
    *(name for name, action in _BULK_METHOD_ACTIONS.items() if action is not AccessKind.BULK_READ),
)
_CONTEXT_ACTIONS = {
    ast.Load: AccessKind.READ,
    ast.Store: AccessKind.WRITE,
    ast.Del: AccessKind.DELETE,
}
_BULK_READ_NODES = (ast.Compare, ast.For, ast.comprehension, ast.BinOp, ast.FormattedValue)
_STORE_CONTEXTS = (ast.Store, ast.Del)
_OTHER_EFFECT_NODES = (ast.Assert, ast.Raise, ast.Yield, ast.YieldFrom, ast.Global, ast.With)
BULK_READ_FUNCTIONS = (
    "dict",
    "frozendict",
    "iter",
    "len",
    "list",
    "set",
    "sorted",
    "deepcopy",
    "copy.deepcopy",
)


class Access(NamedTuple):
    """One syntactic access, such as the write of "MODE" in `os.environ["MODE"] = "1"`."""

    action: AccessKind
    part: StatePart
    key: ast.expr | None
    """The expression for the variable's name, or None if the access names no single variable."""
    accessor: ast.expr
    """The mapping or function, such as `os.environ`, or the string that names it in a patch."""

    @property
    def variable(self) -> str | None:
        return get_string_constant(self.key)

    @property
    def is_write(self) -> bool:
        return self.action in (AccessKind.WRITE, AccessKind.DELETE)


def find_accesses(facts: Facts) -> list[Access]:
    """Return the environment and working-directory accesses in the code of `facts`."""
    accesses: list[Access] = []
    named_nodes: list[tuple[ast.expr, str]] = [
        (node, node.id) for node in facts.find_nodes(ast.Name)
    ]
    named_nodes += [(node, node.attr) for node in facts.find_nodes(ast.Attribute)]
    for node, name in named_nodes:
        if name in ENVIRON_ATTRIBUTES:
            accesses += iter_mapping_accesses(facts, node)
        elif primitive := PRIMITIVES.by_last_name.get(name):
            parent = facts.parents[node]
            is_called = isinstance(parent, ast.Call) and parent.func is node
            is_path_method = ".Path." in primitive.name
            if is_path_method and not (is_called and isinstance(node, ast.Attribute)):
                continue  # Unless called as a method, `cwd` or `cd` is nearly always a variable.
            if isinstance(parent, ast.Call) and is_called:
                key = get_call_argument(parent, 0, "key") or get_call_argument(parent, 0, "name")
                key = key if primitive.part is StatePart.VARIABLES else None
                accesses.append(Access(primitive.action, primitive.part, key, node))
            else:
                accesses.append(Access(AccessKind.ESCAPE, primitive.part, None, node))
    for call in facts.find_calls(*TEMPORARY_DIRECTORIES):
        if get_call_argument(call, None, "cwd"):
            accesses.append(Access(AccessKind.ESCAPE, StatePart.DIRECTORY, None, call.func))
    for constant in facts.find_nodes(ast.Constant):
        if part := _find_part_in_string(facts, constant):
            accesses.append(Access(AccessKind.ESCAPE, part, None, constant))
    return accesses


def find_key_parameter(facts: Facts, accesses: list[Access]) -> str | None:
    """Return the parameter that names the variable if the function is a pure setter, else None.

    A pure setter, such as `def set_variable(name, value): os.environ[name] = value`, accesses only
    that variable and has no other effect than registering a cleanup. `facts` and `accesses` are
    those of the function.
    """
    keys = {format_dotted_name(access.key) for access in accesses}
    if len(keys) != 1 or (key := keys.pop()) not in facts.parameters:
        return None
    if any(format_dotted_name(access.accessor) != "os.environ" for access in accesses):
        return None
    store_targets = [
        node for node in facts.parents if type(getattr(node, "ctx", None)) in _STORE_CONTEXTS
    ]
    nested_names = {
        definition.name for definition in facts.definitions if definition not in facts.tree
    }
    has_other_effects = (
        any(facts.find_nodes(kind) for kind in _OTHER_EFFECT_NODES)
        or any(node.value for node in facts.find_nodes(ast.Return))
        or sum(parameter.arg == key for parameter in facts.find_nodes(ast.arg)) > 1
        or any(format_dotted_name(node) == key for node in store_targets)
        or any(
            type(node) is not ast.Name and format_dotted_name(node) != "os.environ[]"
            for node in store_targets
        )
        or not all(_is_environ_or_cleanup_call(call, nested_names) for call in facts.calls)
    )
    return None if has_other_effects else key


def _is_environ_or_cleanup_call(call: ast.Call, nested_names: set[str]) -> bool:
    """Return whether `call` is an `os.environ` method or registers one of `nested_names` as a
    cleanup.
    """
    if get_callee_last_name(call) in ("addCleanup", "addfinalizer"):
        return len(call.args) == 1 and format_dotted_name(call.args[0]) in nested_names
    return get_callee_name(call).rpartition(".")[0] == "os.environ"


def iter_mapping_accesses(facts: Facts, mapping: ast.expr) -> Iterator[Access]:
    """Yield the accesses that the code around `mapping` makes, assuming that it is `os.environ`."""

    def create_access(action: AccessKind, key: ast.expr | None = None) -> Access:
        return Access(action, StatePart.VARIABLES, key, mapping)

    parent = facts.parents[mapping]
    grandparent = facts.parents[parent] if parent else None
    match parent:
        case _ if not isinstance(getattr(mapping, "ctx", ast.Load()), ast.Load):
            if isinstance(mapping, ast.Attribute) or isinstance(parent, ast.AugAssign):
                yield create_access(AccessKind.WRITE)
        case ast.Subscript(owner, key, context) if owner is mapping:
            if isinstance(grandparent, ast.AugAssign) and grandparent.target is parent:
                yield create_access(AccessKind.READ, key)
            yield create_access(_CONTEXT_ACTIONS[type(context)], key)
        case ast.Attribute(attr=method) if (
            isinstance(grandparent, ast.Call) and grandparent.func is parent
        ):
            if method in _KEYED_METHOD_ACTIONS:
                yield from (
                    create_access(action, get_call_argument(grandparent, 0, "key"))
                    for action in _KEYED_METHOD_ACTIONS[method]
                )
            else:
                yield create_access(_BULK_METHOD_ACTIONS.get(method, AccessKind.ESCAPE))
        case ast.Compare(key, [ast.In() | ast.NotIn()], [container]) if container is mapping:
            yield create_access(AccessKind.READ, key)
        case ast.Call(function, [sole_argument]) if (
            sole_argument is mapping and format_dotted_name(function) in BULK_READ_FUNCTIONS
        ):
            yield create_access(AccessKind.BULK_READ)
        case ast.keyword(arg=None):
            yield create_access(AccessKind.BULK_READ)
        case ast.Dict(keys, values) if mapping in values and keys[values.index(mapping)] is None:
            yield create_access(AccessKind.BULK_READ)
        case _:
            yield create_access(
                AccessKind.BULK_READ if isinstance(parent, _BULK_READ_NODES) else AccessKind.ESCAPE
            )


def _find_part_in_string(facts: Facts, constant: ast.Constant) -> StatePart | None:
    """Return the part of the process state that the string `constant` names in a call, or None.

    Examples: `patch.dict("os.environ")`, `patch(f"{module}.os.chdir")`, `getattr(os, "environ")`.
    """
    if type(constant.value) is not str:
        return None
    owner, _, name = constant.value.rpartition(".")
    primitive = PRIMITIVES.by_last_name.get(name)
    if name not in ENVIRON_ATTRIBUTES and not (primitive and primitive.name == f"os.{name}"):
        return None
    call = facts.parents[constant]
    while isinstance(call, ast.keyword | ast.JoinedStr | ast.BinOp):
        call = facts.parents[call]
    if not isinstance(call, ast.Call):
        return None
    is_os_attribute = owner.rpartition(".")[2] == "os" if owner else constant in call.args[1:2]
    return (primitive.part if primitive else StatePart.VARIABLES) if is_os_attribute else None
