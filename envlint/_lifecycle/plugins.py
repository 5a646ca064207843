"""Find the fixtures, marks and plugin objects that a project's pytest hooks add to tests."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field

from envlint._interpreter.entry_points import DefinitionRef
from envlint._lifecycle.hook_conditions import (
    HookCondition,
    PytestItem,
    find_item_conditions,
    is_undecided,
    may_apply,
)
from envlint._project.resolution import NameResolver
from envlint._syntax.facts import (
    Facts,
    format_dotted_name,
    get_call_argument,
    get_callee_last_name,
    get_callee_name,
    get_string_constant,
)
from envlint._syntax.modules import Module, OutlineNode

_PLUGIN_API_NAMES = (
    "pluginmanager",
    "fixturenames",
    "getfixturevalue",
    "add_marker",
    "addinivalue_line",
)
# pytest computes a test's fixtures when it creates the item, so `usefixtures` from a later hook
# has no effect.
_COLLECTION_HOOKS = (
    "pytest_collectstart",
    "pytest_pycollect_makeitem",
    "pytest_pycollect_makemodule",
)
type _Addition = tuple[str, tuple[HookCondition, ...]]


@dataclass
class PluginAdditions:
    """What one plugin adds. Each name has the conditions under which its hook adds it."""

    plugin_classes: list[DefinitionRef] = field(default_factory=list)
    """The classes whose instances are passed to `pluginmanager.register`."""
    conditional_fixtures: list[_Addition] = field(default_factory=list)
    conditional_marks: list[_Addition] = field(default_factory=list)

    @property
    def fixtures(self) -> list[str]:
        return [name for name, _ in self.conditional_fixtures]

    @property
    def marks(self) -> set[str]:
        return {name for name, _ in self.conditional_marks}


def restrict_additions(
    all_additions: list[PluginAdditions], item: PytestItem
) -> list[PluginAdditions]:
    """Return `all_additions` without the fixtures and marks that the hooks do not give `item`."""
    marks = [mark for additions in all_additions for mark in additions.conditional_marks]
    # A mark that one hook adds may satisfy the condition of another.
    item = item._replace(
        marks=item.marks.union(name for name, conditions in marks if may_apply(conditions, item))
    )

    def restrict(names: list[_Addition]) -> list[_Addition]:
        return [(name, conditions) for name, conditions in names if may_apply(conditions, item)]

    return [
        PluginAdditions(
            additions.plugin_classes,
            restrict(additions.conditional_fixtures),
            restrict(additions.conditional_marks),
        )
        for additions in all_additions
    ]


def find_assumed_fixtures(all_additions: list[PluginAdditions], item: PytestItem) -> set[str]:
    """Return the fixtures of `all_additions` that `item` gets only under an unknown condition."""
    added = [fixture for additions in all_additions for fixture in additions.conditional_fixtures]
    certain = {name for name, conditions in added if not is_undecided(conditions, item, name)}
    return {name for name, _ in added} - certain


def find_plugin_additions(plugin: Module, resolver: NameResolver) -> PluginAdditions:
    additions = PluginAdditions()
    for hook in plugin.find_nodes_containing(*_PLUGIN_API_NAMES):
        if hook.is_function and not hook.is_fixture:
            additions.plugin_classes += _iter_registered_classes(hook, resolver)
        if hook.name.startswith("pytest_"):
            additions.conditional_fixtures += _iter_added_fixtures(hook)
            additions.conditional_marks += _iter_added_marks(hook)
    return additions


def _get_assigned_values(facts: Facts, node: ast.expr) -> list[ast.expr]:
    """Return the values that `facts` shows assigned to `node`, or else `[node]`."""
    assigned = [
        value
        for target, value in facts.assignments
        if format_dotted_name(target) == format_dotted_name(node)
    ]
    return assigned or [node]


def _iter_registered_classes(hook: OutlineNode, resolver: NameResolver) -> Iterator[DefinitionRef]:
    for call in hook.facts.find_calls("register"):
        if plugin_argument := get_call_argument(call, 0, "plugin"):
            for value in _get_assigned_values(hook.facts, plugin_argument):
                for outline_node in resolver.find_definitions(hook, format_dotted_name(value)):
                    if outline_node.is_class:
                        yield DefinitionRef(
                            outline_node.module.path, tuple(outline_node.qualified_name.split("."))
                        )


def _iter_added_fixtures(hook: OutlineNode) -> Iterator[_Addition]:
    """Yield the fixture names that `hook` adds, as in `item.fixturenames.append("name")`."""
    facts = hook.facts
    name_expressions: list[ast.expr] = []
    for call in facts.calls:
        name = get_callee_last_name(call)
        adds_name = name in ("append", "insert", "extend") and ".fixturenames." in get_callee_name(
            call
        )
        is_setting = (
            name == "addinivalue_line"
            and get_string_constant(get_call_argument(call, 0)) == "usefixtures"
        )
        if adds_name or is_setting or name == "getfixturevalue":
            name_expressions += call.args[-1:]
        elif name == "usefixtures" and hook.name in _COLLECTION_HOOKS:
            name_expressions += call.args
    assignments = [
        *facts.assignments,
        *((node.target, node.value) for node in facts.find_nodes(ast.AugAssign)),
    ]
    name_expressions += [
        value for target, value in assignments if ".fixturenames" in format_dotted_name(target)
    ]
    for value in name_expressions:
        conditions = tuple(find_item_conditions(hook, value))
        yield from ((name, conditions) for name in sorted(Facts(value).strings))


def _iter_added_marks(hook: OutlineNode) -> Iterator[_Addition]:
    facts = hook.facts
    for call in facts.find_calls("add_marker"):
        if marker := get_call_argument(call, 0, "marker"):
            conditions = tuple(find_item_conditions(hook, call))
            yield from (
                (get_string_constant(mark) or get_callee_last_name(mark), conditions)
                for mark in _get_assigned_values(facts, marker)
            )
