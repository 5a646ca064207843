"""Detect guards added by a class decorator, `__init_subclass__` or a metaclass.

The interpreter does not execute code that rewrites a class. If such code contains a restore, it is
assumed to guard every test of the class.
"""

import ast
from collections.abc import Iterator

from envlint._interpreter import names
from envlint._interpreter import values as v
from envlint._interpreter.execution import Execution
from envlint._interpreter.state import ResourceKind
from envlint._library_specs.spec_types import StatePart
from envlint._syntax.accesses import Access
from envlint._syntax.facts import Facts, FunctionNode, format_dotted_name, get_callee_name
from envlint._syntax.modules import OutlineNode

_TEARDOWN_PREFIXES = ("tearDown", "teardown", "disable", "__exit__")
_RESTORING_CALLS = ("patch.dict", "addCleanup", "contextlib.chdir")


def is_guarded(execution: Execution, cls: v.ClassValue) -> bool:
    """Return whether code that rewrites `cls` appears to restore the resource after each test."""
    part = (
        StatePart.DIRECTORY
        if execution.resource.kind is ResourceKind.DIRECTORY
        else StatePart.VARIABLES
    )
    return any(
        access.part & part
        for outline_node in _find_class_rewriters(execution, cls)
        for member in outline_node.iter_with_members()
        for access in _iter_restores(execution, member)
    )


def _iter_restores(execution: Execution, function: OutlineNode) -> Iterator[Access]:
    """Yield the accesses in the restoring code of `function`.

    Those of a function that it calls there count too, unless they concern one named variable.
    """
    facts, resolver = function.facts, execution.context.call_graph.resolver
    yield from (access for access in function.accesses if _is_restore(facts, access.accessor))
    for call in facts.calls:
        if _is_restore(facts, call):
            callees = resolver.find_definitions(function, get_callee_name(call))
            accesses = (access for callee in callees for access in callee.accesses)
            yield from (access for access in accesses if access.is_write and not access.variable)


def _find_class_rewriters(execution: Execution, cls: v.ClassValue) -> list[OutlineNode]:
    """Return the definitions that rewrite `cls`, and those they name that may access a resource."""
    resolver = execution.context.call_graph.resolver
    rewriters = list(dict.fromkeys(_iter_class_creation_hooks(execution, cls)))
    members = (member for outline_node in rewriters for member in outline_node.iter_with_members())
    referenced = [
        other
        for member in members
        for chain in sorted(member.facts.attribute_chains)
        for other in resolver.find_definitions(member, chain)
        if other.name and any(map(other.module.may_contain, ("environ", "chdir")))
    ]
    return list(dict.fromkeys(rewriters + referenced))


def _iter_class_creation_hooks(execution: Execution, cls: v.ClassValue) -> Iterator[OutlineNode]:
    """Yield the decorators, `__init_subclass__` methods and metaclasses that apply to `cls`."""
    resolver = execution.context.call_graph.resolver
    for base in names.get_project_classes(execution, cls):
        for decorator in base.decorators:
            if isinstance(decorator, v.HeapObject) and decorator.cls:
                yield decorator.cls.node.site.definition.outline_node
            elif function := v.get_function_node(decorator):
                yield function.site.definition.outline_node
        if base != cls:
            yield from execution.context.project.find_binders(
                base.node.members, "__init_subclass__"
            )
        outline_node = base.node.site.definition.outline_node
        if outline_node.may_contain("metaclass"):
            for keyword in outline_node.facts.find_nodes(ast.keyword):
                if keyword.arg == "metaclass":
                    yield from resolver.find_definitions(
                        outline_node, format_dotted_name(keyword.value)
                    )


def _is_restore(facts: Facts, node: ast.expr) -> bool:
    """Return whether `node` is in a `finally` block, a teardown method or a restoring call."""
    for outer in facts.iter_ancestors(node):
        if isinstance(outer, ast.Try) and node in Facts(*outer.finalbody).parents:
            return True
        if isinstance(outer, FunctionNode) and outer.name.startswith(_TEARDOWN_PREFIXES):
            return True
        if isinstance(outer, ast.Call) and get_callee_name(outer).endswith(_RESTORING_CALLS):
            return True
    return False
