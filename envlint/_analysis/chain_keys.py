"""Recognize, without executing them, the subclasses that share one setup chain.

A base class in the checked file may have hundreds of subclasses in other files. Most of them cannot
change the outcome of its writes, and so need only one summary between them.
"""

import ast
from collections.abc import Hashable

from envlint._interpreter import names
from envlint._interpreter import values as v
from envlint._interpreter.entry_points import DefinitionRef, is_lifecycle_name
from envlint._lifecycle.collection import is_test
from envlint._lifecycle.fixtures import evaluate_reference
from envlint._lifecycle.planning import MODULE_SETUP_NAMES, LifecyclePlanner
from envlint._project.writer_callers import ProjectWriterCallers
from envlint._syntax.facts import FunctionNode, get_callee_name
from envlint._syntax.modules import Module, OutlineNode


def get_chain_key(
    planner: LifecyclePlanner,
    caller_index: ProjectWriterCallers,
    module: Module,
    reference: DefinitionRef | None,
) -> Hashable:
    """Return a key for the setup chain of the class `reference` in `module`, or of `module`."""
    execution, context = planner.execution, planner.context
    cls = reference and evaluate_reference(execution, reference)
    classes = names.get_project_classes(execution, cls) if isinstance(cls, v.ClassValue) else []
    target_classes = [base for base in classes if base.scope.module is context.target]
    if module is context.target or not target_classes or caller_index.by_module[module].is_autouse:
        return module, reference
    target_nodes = [
        node
        for base in target_classes
        for node in base.node.site.definition.outline_node.iter_with_members()
    ]
    used_names = _collect_used_names(caller_index, target_nodes)
    traits: set[Hashable] = {*target_classes, tuple(planner.get_plugins(module))}
    traits.update(names.get_external_base_names(execution, classes[0]))
    module_setups = module.find_nodes_containing("autouse", "pytestmark", *MODULE_SETUP_NAMES)
    if not all(node.parent for node in module_setups):
        traits.add(module)
    overrides_run = any(node.name in ("run", "__call__") for node in target_nodes)
    all_members = [base.node.members for base in classes]
    for base in (base for base in classes if base not in target_classes):
        traits.add(get_signature(base.node.site.definition.outline_node))
        for member in base.node.members:
            if is_test(context.settings.pytest, member):
                # A skip decorator makes unittest drop the cleanups that `run` has registered.
                traits.update(member.decorator_names if overrides_run else ())
                continue
            if is_lifecycle_name(member.name) and not member.is_fixture:
                has_access = caller_index.is_caller(member) or _may_access_itself(
                    planner, member, all_members, target_nodes
                )
                traits.add(member if has_access else (member.name, _get_control_flow(member)))
            elif member.candidate_bound_names & used_names or (
                member.is_fixture
                and (
                    caller_index.is_caller(member)
                    or member.facts.parameters[1:]
                    or _may_access_itself(planner, member, all_members, target_nodes)
                )
            ):
                traits.add(member)
    return frozenset(traits)


def _collect_used_names(caller_index: ProjectWriterCallers, nodes: list[OutlineNode]) -> set[str]:
    """Return the names that the setups and writers among `nodes` use, also through the others."""
    members = [node for node in nodes if not node.is_class]
    reached = [m for m in members if caller_index.is_caller(m) or is_lifecycle_name(m.name)]
    used_names: set[str] = set()
    for member in reached:
        used_names.update((member.name, *member.referenced_names))
        reached += [each for each in members if each.name in used_names and each not in reached]
    return used_names


def _may_access_itself(
    planner: LifecyclePlanner,
    setup: OutlineNode,
    all_members: list[list[OutlineNode]],
    target_nodes: list[OutlineNode],
) -> bool:
    """Return whether `setup` may write or guard a resource other than by the inherited setup."""
    call_graph = planner.context.call_graph
    attributes = setup.facts.attributes - {setup.name}
    called = (
        member
        for members in all_members
        for name in attributes
        for member in planner.project.find_binders(members, name)
    )
    is_direct_base_call = any(
        node.name in setup.facts.names for node in target_nodes if node.is_class
    )
    if is_direct_base_call:
        return call_graph.may_write(setup) or any(map(call_graph.may_access_resource, called))
    return any(map(call_graph.may_access_resource, (setup, *called)))


def get_signature(outline_node: OutlineNode, *, with_patches: bool = True) -> Hashable:
    """Return a key that is equal for definitions with the same decorators and parameters."""
    facts = outline_node.facts
    nodes: list[ast.AST] = [
        decorator
        for decorator in facts.decorators
        if with_patches or "patch" not in get_callee_name(decorator).split(".")
    ]
    if isinstance(facts.definition, FunctionNode):
        nodes.append(facts.definition.args)
    return tuple(map(_freeze_tree, nodes))


def _freeze_tree(node: object) -> Hashable:
    """Return the syntax tree `node` as nested tuples. `ast.dump` would import slow modules."""
    if isinstance(node, ast.AST):
        return type(node), *(_freeze_tree(value) for _, value in ast.iter_fields(node))
    return tuple(map(_freeze_tree, node)) if isinstance(node, list) else repr(node)


def _get_control_flow(setup: OutlineNode) -> frozenset[Hashable]:
    """Return the features of `setup` that decide whether the inherited setup and teardown run."""
    facts = setup.facts
    features: set[Hashable] = {
        kind for kind in (ast.Assert, ast.Raise, ast.Return) if facts.find_nodes(kind)
    }
    features.update(word for word in facts.words if word == "super" or is_lifecycle_name(word))
    for stem in ("assert", "skip"):
        if any(stem in word.lower() for word in facts.words):
            features.add(stem)
    return frozenset(features)
