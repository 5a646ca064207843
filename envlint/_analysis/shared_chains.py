"""Summarize a setup chain once for all the files that inherit it.

    # support.py                           # test_api.py, and each other user of Base
    class Base(TestCase):                  class ApiTest(Base):
        def setUp(self): ...                   def setUp(self):
        def tearDown(self): ...                    super().setUp()
                                                   self.client = connect()

`ApiTest.setUp` only extends the inherited setup, so `ApiTest` has the guards of `Base`. The same
holds for the autouse fixtures of a `conftest.py`. The summary is computed in a context of its own,
so it does not depend on which file needed it first, and its steps count against no file's budget.
"""

import ast
import os
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from envlint._analysis.tracing import OwnerTracer
from envlint._interpreter import names
from envlint._interpreter import values as v
from envlint._interpreter.context import InterpreterContext
from envlint._interpreter.entry_points import (
    DefinitionRef,
    UnittestStatus,
    get_lifecycle_suffix,
    get_reference,
)
from envlint._interpreter.state import Resource
from envlint._lifecycle.collection import is_test
from envlint._lifecycle.fixtures import evaluate_reference
from envlint._lifecycle.owners import (
    FixtureStep,
    ImportStep,
    Owner,
    SetupTeardownStep,
    Step,
)
from envlint._lifecycle.planning import LifecyclePlanner
from envlint._project.call_graph import DEFERRING_NAMES
from envlint._project.project import Project
from envlint._project.writer_callers import ProjectWriterCallers
from envlint._syntax.facts import Facts, FunctionNode, get_callee_name
from envlint._syntax.limits import NotAnalyzed
from envlint._syntax.modules import Module, OutlineNode

_MAX_CHAINS = 8
"""A summary keeps the syntax trees of its chain in memory."""
_CLEANUP_NAMES = DEFERRING_NAMES | {"doCleanups", "doClassCleanups", "start"}
_RECEIVER_NAMES = ("self", "cls")
_TEST_DEPENDENT_WORDS = ("getfixturevalue", "request.cls", "request.instance", "request.module")


class SharedChain:
    """The reports of `owner`, a setup chain around a stub test, with no file being checked."""

    def __init__(self, project: Project, owner: Owner) -> None:
        self._files, self._owner = project.files, owner
        no_target = Module(os.path.join(project.files.root, "<no file>"), "")
        own_project = Project(project.layout, project.files)
        context = InterpreterContext(own_project, no_target, shortcuts=True)
        self._tracer = OwnerTracer(context, lambda _: False)
        self.reports = self._tracer.get_reports(owner)
        self.entered_nodes = {
            function.site.definition.outline_node
            for report in self.reports
            for function in report.entered
        }
        self._probe_keys: dict[Resource, object] = {}

    def probe_guard(self, resource: Resource) -> set[str] | None:
        """Return the result of `OwnerTracer.probe_guard`, and record its dependency keys."""
        self._probe_keys.setdefault(resource, object())
        # A probe does not record again the queries that an earlier one has cached.
        results = {
            each: self._files.memoize(key, partial(self._run_probe, each))
            for each, key in self._probe_keys.items()
        }
        return results[resource]

    def _run_probe(self, resource: Resource) -> set[str] | None:
        try:
            return self._tracer.probe_guard(self._owner, resource)
        except NotAnalyzed:
            return None  # The tests are then executed, which reports or excludes the code.


class InheritedChain(NamedTuple):
    """A shared `chain`, and the setups and teardowns in the checked file that extend it."""

    chain: SharedChain
    extensions: list[OutlineNode]


def find_inherited_chain(
    planner: LifecyclePlanner, caller_index: ProjectWriterCallers, owner: Owner
) -> InheritedChain | None:
    """Return the shared summary for the stub `owner`, unless the checked file can affect it."""
    execution, target = planner.execution, planner.context.target
    cls = owner.cls and evaluate_reference(execution, owner.cls)
    order = names.get_resolution_order(execution, cls) if type(cls) is v.ClassValue else []
    classes = [each for each in order if type(each) is v.ClassValue]
    own_classes = [each for each in classes if each.scope.module is target]
    bases = classes[len(own_classes) :]
    base = get_reference(bases[0].node.site.definition.outline_node) if bases else None
    inherited_order = names.get_resolution_order(execution, bases[0]) if bases else []
    if (
        order != [*own_classes, *inherited_order]
        or any(each.decorators for each in own_classes)
        or (base and evaluate_reference(execution, base) != bases[0])
    ):
        return None
    shared_owner = _replace_class(owner, owner.cls, base)
    owners = [shared_owner, *shared_owner.list_outer_owners()]
    paths = {_get_path(step) for each in owners for step in each.steps} - {None}
    members = _list_helpers(planner, own_classes)
    extensions = [member for member in members if _is_called_by_runner(member)]
    if (
        not (base or paths)
        or target.path in paths
        or any(map(caller_index.is_caller, extensions))
        or not all(map(_only_extends, extensions))
    ):
        return None
    chain = _get_chain(planner.project, shared_owner)
    if chain is None or any(node.module.path == target.path for node in chain.entered_nodes):
        return None
    # An inherited method that the chain does not enter may still call one that is overridden.
    inherited_nodes = chain.entered_nodes.union(_list_helpers(planner, bases))
    has_override = any(
        name.startswith("__")
        or name == "run"
        or any(_may_read_member(node, name) for node in inherited_nodes)
        for member in members
        if member not in extensions
        for name in member.candidate_bound_names
    )
    helpers = [*members, *_list_helpers(planner, bases)]
    is_affected = has_override or _may_alter_chain(_add_callees(extensions, helpers), chain)
    return None if is_affected else InheritedChain(chain, extensions)


def _is_called_by_runner(method: OutlineNode) -> bool:
    """Return whether `method` is a setup or a teardown, and not a helper such as `setup_db`."""
    return get_lifecycle_suffix(method.name) in ("", "class", "_class", "_method", "testdata")


def _may_read_member(node: OutlineNode, name: str) -> bool:
    """Return whether the inherited `node` may use the value that a subclass gives to `name`."""
    return name in node.text_words and (
        not node.is_function
        or node.facts.is_opaque
        or name == node.name
        or name in node.facts.attributes | node.facts.strings
    )


def _add_callees(methods: list[OutlineNode], helpers: list[OutlineNode]) -> list[OutlineNode]:
    """Return `methods` and the `helpers` that they may call, except by `super()` under one name."""
    reached = methods.copy()
    for method in reached:
        called_names = method.facts.attributes - {method.name}
        reached += [each for each in helpers if each.name in called_names and each not in reached]
    return reached


def _may_alter_chain(methods: list[OutlineNode], chain: SharedChain) -> bool:
    """Return whether `methods` may run or add cleanups, or change a value that `chain` reads."""
    read_names: set[str] = set()
    for node in chain.entered_nodes:
        attributes = node.facts.find_nodes(ast.Attribute)
        read_names.update(each.attr for each in attributes if isinstance(each.ctx, ast.Load))
        read_names.update(node.facts.strings, filter(str.isupper, node.facts.names))
    for facts in (method.facts for method in methods):
        if facts.is_opaque or facts.global_names or not _CLEANUP_NAMES.isdisjoint(facts.attributes):
            return True
        if any(name.isupper() for name in read_names & (facts.names | facts.attributes)):
            return True  # A constant may be a mutable collection.
        if not read_names.isdisjoint(_iter_exposed_attributes(facts)):
            return True
        if any(_is_passed_receiver(facts, name) for name in facts.find_nodes(ast.Name)):
            return True
    return False


def _iter_exposed_attributes(facts: Facts) -> Iterator[str]:
    """Yield the attributes that the code assigns, and those of its receiver that it can mutate."""
    for node in facts.find_nodes(ast.Attribute):
        parent = facts.parents[node]
        is_called = isinstance(parent, ast.Call) and parent.func is node
        is_own = isinstance(node.value, ast.Name) and node.value.id in _RECEIVER_NAMES
        if not isinstance(node.ctx, ast.Load) or (is_own and not is_called):
            yield node.attr


def _is_passed_receiver(facts: Facts, node: ast.Name) -> bool:
    """Return whether `node` gives other code the test case, as `setattr(self, ...)` does."""
    parent = facts.parents[node]
    is_super_argument = isinstance(parent, ast.Call) and get_callee_name(parent) == "super"
    is_dereferenced = isinstance(parent, ast.Attribute) and not parent.attr.startswith("__")
    return node.id in _RECEIVER_NAMES and not (is_dereferenced or is_super_argument)


def _list_helpers(planner: LifecyclePlanner, classes: list[v.ClassValue]) -> list[OutlineNode]:
    """Return the members of `classes` that are not tests."""
    options = planner.context.settings.pytest
    return [
        member for cls in classes for member in cls.node.members if not is_test(options, member)
    ]


def _get_chain(project: Project, owner: Owner) -> SharedChain | None:
    """Return the cached summary of `owner`, and evict the least recently used one if necessary."""
    files, key = project.files, ("setup chain", project.layout, owner)
    recent_keys: dict[Hashable, None] = files.memoize("recent setup chains", dict)
    recent_keys[key] = recent_keys.pop(key, None)
    if len(recent_keys) > _MAX_CHAINS:
        oldest_key = next(iter(recent_keys))
        del recent_keys[oldest_key]
        files.derived.pop(oldest_key, None)
    return files.memoize(key, partial(_create_chain, project, owner))


def _create_chain(project: Project, owner: Owner) -> SharedChain | None:
    """Return the summary of `owner`, or None if it is incomplete or may depend on the test."""
    try:
        chain = SharedChain(project, owner)
    except NotAnalyzed:
        return None  # The checked file's own summary reports or excludes the code.
    is_valid = not any(report.limit_error for report in chain.reports) and not any(
        node.may_contain(word) for node in chain.entered_nodes for word in _TEST_DEPENDENT_WORDS
    )
    return chain if is_valid else None


def _replace_class(owner: Owner, cls: DefinitionRef | None, base: DefinitionRef | None) -> Owner:
    """Return `owner` with the class `base`, or with no class, in place of `cls`."""
    steps = tuple(
        replace(step, container=base)
        if base and isinstance(step, SetupTeardownStep) and step.container == cls
        else step
        for step in owner.steps
    )
    outer = owner.outer and _replace_class(owner.outer, cls, base)
    has_base = base and owner.cls
    case = owner.case if has_base else UnittestStatus.NO
    return Owner(owner.scope, steps, outer, base if has_base else None, case, owner.framework)


def _get_path(step: Step) -> str | None:
    """Return the file that defines `step`."""
    match step:
        case ImportStep(path) | SetupTeardownStep(DefinitionRef(path)):
            return path
        case FixtureStep(definition=DefinitionRef(path)):
            return path
    return None


def _only_extends(method: OutlineNode) -> bool:
    """Return whether the setup or teardown `method` leaves the inherited guards as they are.

    It must always call the inherited method, and not access a resource.
    """
    facts = method.facts
    if not isinstance(facts.definition, FunctionNode) or method.accesses:
        return False
    if method.is_fixture or set(method.decorator_names) - {"classmethod"}:
        return False
    is_teardown = "down" in method.name.lower()
    if is_teardown and any("assert" in word or word.startswith("fail") for word in facts.words):
        return False
    if facts.find_nodes(ast.Return, *((ast.Assert, ast.Raise) if is_teardown else ())):
        return False
    for statement in facts.definition.body:
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(ast.Call(ast.Name("super")), name))) if (
                name == method.name
            ):
                return True
    return False
