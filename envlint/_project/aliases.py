"""Find the aliases through which one file passes a resource to another.

After `TABLE = os.environ` in a helper module, a test can write `TABLE["A"] = "1"` without
containing any name that the prefilter searches for.
"""

import ast
import builtins
from collections.abc import Iterator

from envlint._library_specs.lookup import OS_NAMES, get_last_name
from envlint._library_specs.specs import ENVIRON_ATTRIBUTES
from envlint._project.changes import exclude_local_environs, is_new_patcher
from envlint._project.write_names import ALIASABLE_NAMES, Aliases
from envlint._syntax import byte_search
from envlint._syntax.accesses import WRITING_METHODS
from envlint._syntax.facts import Facts, format_dotted_name, get_callee_last_name
from envlint._syntax.modules import Module, OutlineNode

_OS_FUNCTIONS = sorted(OS_NAMES.difference(ENVIRON_ATTRIBUTES))
_MAX_MANAGER_CALL_DEPTH = 3
"""The maximum number of calls between a context manager and its write."""
_ENTER_METHODS, _EXIT_METHODS = ("__init__", "__enter__", "__aenter__"), ("__exit__", "__aexit__")


def find_aliases(module: Module) -> Aliases:
    """Return the aliases that `module` creates for `os.environ`, `os.chdir` or a `MonkeyPatch`."""
    holders: set[str] = set()
    receivers: set[str] = set()
    offsets = list(byte_search.find_escape_offsets(module.text, ALIASABLE_NAMES))
    for outline_node in module.find_nodes_at(exclude_local_environs(module, offsets)):
        expressions = list(_iter_resource_expressions(outline_node))
        for expression in expressions:
            propagated = _follow_expression(outline_node, expression, holders, receivers)
            expressions += [node for node in propagated if node not in expressions]
    return Aliases(
        frozenset(filter(str.isidentifier, holders)) - OS_NAMES,
        frozenset(filter(str.isidentifier, receivers)).difference(dir(builtins)),
    )


def filter_importable_names(module: Module, names: frozenset[str]) -> set[str]:
    """Return the subset of `names` that `module` binds at its top level."""
    return {
        name
        for name in names
        for outline_node in module.find_nodes_with_word(name)
        if not outline_node.parent
        and not outline_node.is_main_guard
        and name in outline_node.candidate_bound_names
        and name in outline_node.bound_names
    }


def expand_renamed_names(module: Module, names: set[str]) -> set[str]:
    """Return `names` plus their top-level aliases in `module`, by import or by assignment."""
    all_names = list(names)
    for name in all_names:
        for outline_node in module.find_nodes_with_word(name):
            if not outline_node.name and not outline_node.parent:
                pairs = [(imported.name, imported.origin) for imported in outline_node.imports]
                pairs += [
                    (format_dotted_name(new), format_dotted_name(old))
                    for new, old in outline_node.facts.assignments
                ]
                all_names += {new for new, old in pairs if get_last_name(old) == name}.difference(
                    all_names
                )
    return set(filter(str.isidentifier, all_names))


def find_writing_managers(module: Module) -> set[str]:
    """Return the names of the context managers in `module` that may write a resource.

    For code under test, a faulty restore in one of these is reported on the test's `with` line.
    """
    mutated = byte_search.find_mutated_name_offsets("environ", module.text, WRITING_METHODS)
    offsets = exclude_local_environs(module, list(mutated))
    candidates = [*module.find_nodes_at(offsets), *module.find_nodes_containing(*_OS_FUNCTIONS)]
    writers = {
        outline_node
        for outline_node in candidates
        if any(access.is_write for access in outline_node.accesses)
    }
    for _ in range(_MAX_MANAGER_CALL_DEPTH):
        names = {
            outline_node.name
            for outline_node in writers
            if outline_node.is_function and outline_node.name not in _ENTER_METHODS
        }
        writers.update(user for name in names for user in module.find_nodes_with_word(name))
    return (
        {
            outline_node.name
            for outline_node in module.outline_nodes
            if _is_writing_manager(outline_node, writers)
        }
        if writers
        else set()
    )


def _is_writing_manager(outline_node: OutlineNode, writers: set[OutlineNode]) -> bool:
    """Return whether `outline_node` is a context manager whose entry and exit are in `writers`."""
    if outline_node.is_class:
        methods = {member.name for member in writers if member.parent is outline_node}
        return not methods.isdisjoint(_ENTER_METHODS) and not methods.isdisjoint(_EXIT_METHODS)
    return (
        outline_node in writers
        and outline_node.is_decorated
        and outline_node.may_contain("contextmanager")
    )


def find_alias_users(module: Module, aliases: Aliases) -> list[OutlineNode]:
    """Return the nodes of `module` that use a holder or manager, or define a receiver."""
    users = [
        outline_node
        for name in sorted(aliases.holders | aliases.managers)
        for outline_node in module.find_nodes_with_word(name)
        if not outline_node.is_main_guard and _may_use_alias(outline_node, name)
    ]
    for name in sorted(aliases.receivers):
        users += [
            outline_node
            for outline_node in module.find_nodes_with_word(name)
            if outline_node.name == name
        ]
    return users


def _may_use_alias(outline_node: OutlineNode, name: str) -> bool:
    """Return whether `name` in `outline_node` may be bound in another file."""
    facts, module = outline_node.facts, outline_node.module
    if name in facts.parameters:
        return True
    if name not in outline_node.referenced_names:
        return False
    if name in facts.attributes or name not in facts.names:
        return True
    variables = (node for node in facts.find_nodes(ast.Name) if node.id == name)
    users = module.find_nodes_with_word(name)
    is_defined_here = any(isinstance(node.ctx, ast.Store) for node in variables) or any(
        not user.parent and user.binds_name(name) and name in user.bound_names for user in users
    )
    imports = (each for user in users if user.may_contain("import") for each in user.facts.imports)
    return not is_defined_here or any(imported.name == name for imported in imports)


def _iter_resource_expressions(outline_node: OutlineNode) -> Iterator[ast.expr]:
    """Yield each expression that is `os.environ`, a function like `os.chdir`, or a new patcher."""
    facts = outline_node.facts
    yield from (call for call in facts.calls if is_new_patcher(facts, call))
    for access in outline_node.accesses:
        owner, _, name = format_dotted_name(access.accessor).rpartition(".")
        if name in OS_NAMES and (
            owner.endswith("os") if owner else _is_from_os(outline_node.module, name)
        ):
            yield access.accessor


def _is_from_os(module: Module, name: str) -> bool:
    """Return whether `module` imports `name` from `os`."""
    outline_nodes = (
        outline_node
        for outline_node in module.find_nodes_with_word(name)
        if outline_node.may_contain("import")
    )
    imports = [
        *module.star_imports,
        *(found for outline_node in outline_nodes for found in outline_node.facts.imports),
    ]
    return any(imported.module == "os" and imported.name in (name, "*") for imported in imports)


def _follow_expression(
    outline_node: OutlineNode, expression: ast.expr, holders: set[str], receivers: set[str]
) -> list[ast.expr]:
    """Add the names that receive `expression` to `holders` and `receivers`.

    Return the other expressions in `outline_node` to which its value flows: a container that holds
    it, or the uses of a local variable that it is assigned to.
    """
    facts = outline_node.facts
    parent = facts.parents[expression]
    parent = facts.parents[parent] if isinstance(parent, ast.keyword) and parent.arg else parent
    if isinstance(parent, ast.Call) and parent.func is not expression:
        receivers.add(get_callee_last_name(parent))
    elif isinstance(parent, ast.Return | ast.Yield):
        holders.add(outline_node.fixture.name if outline_node.fixture else outline_node.name)
    elif isinstance(parent, ast.Tuple | ast.List | ast.Dict | ast.IfExp | ast.BoolOp):
        return [parent]
    targets = [target for target, value in facts.assignments if value is expression]
    local_names = {
        format_dotted_name(target) for target in targets if _is_local(outline_node, facts, target)
    }
    holders.update({get_last_name(format_dotted_name(target)) for target in targets} - local_names)
    return [
        node
        for node in facts.find_nodes(ast.Name)
        if node.id in local_names and node not in targets
    ]


def _is_local(outline_node: OutlineNode, facts: Facts, target: ast.expr) -> bool:
    is_name = isinstance(target, ast.Name) and target.id not in facts.global_names
    return is_name and outline_node.is_function
