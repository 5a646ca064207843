"""Summaries: what a helper, a fixture or a setup chain does when it is executed in isolation.

A summary lets the search skip tests. Take these two helpers:

    @contextmanager
    def chdir(path):                      def log_in():
        old = os.getcwd()                     os.environ["USER"] = "admin"
        os.chdir(path)
        try: yield
        finally: os.chdir(old)

`chdir` is neutral: it restores all that it changes, so none of its callers is executed. `log_in`
has one fault, so its callers are executed only until one of them is a witness of that fault.
"""

import ast
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial

from envlint._analysis.chain_keys import get_chain_key
from envlint._analysis.leak_interpreter import LeakInterpreter
from envlint._analysis.shared_chains import find_inherited_chain
from envlint._analysis.tracing import Fault, OwnerReport, OwnerTracer
from envlint._interpreter import values as v
from envlint._interpreter.context import InterpreterContext
from envlint._interpreter.entry_points import DefinitionRef, get_reference, is_lifecycle_name
from envlint._interpreter.state import ANY_VARIABLE, Resource
from envlint._library_specs.lookup import get_last_name
from envlint._library_specs.scopes import Scope
from envlint._library_specs.spec_types import AccessKind
from envlint._lifecycle.collection import is_test
from envlint._lifecycle.fixtures import evaluate_reference
from envlint._lifecycle.owners import IsolatedStep, Owner, ResultUse, StubBody
from envlint._lifecycle.planning import LifecyclePlanner
from envlint._project.call_graph import DEFERRING_NAMES
from envlint._project.changes import find_written_parameters, may_write_indirectly
from envlint._project.project import Project
from envlint._project.writer_callers import ProjectWriterCallers
from envlint._syntax import operations as ir
from envlint._syntax.facts import Facts, FunctionNode, format_dotted_name
from envlint._syntax.limits import MAX_STEPS, NotAnalyzed
from envlint._syntax.modules import Module, OutlineNode

_MAX_STEPS_IN_OTHER_FILE = 5_000
"""The budget for the summary of a function in another file. Over it, that is not neutral."""
_MANAGER_METHODS = ("__init__", "__enter__", "__exit__", "__aenter__", "__aexit__")
_DEFERRING_CALLS = ("addCleanup", "addfinalizer", "enterContext", "useFixture")


@dataclass
class Summary:
    """The result of one isolated execution."""

    owner: Owner
    reports: list[OwnerReport]
    """The reports of `owner` and of its outer owners, outermost first."""

    @property
    def faults(self) -> set[Fault]:
        """The writes in the checked file that the isolated execution does not restore."""
        return {(leak.site, leak.resource) for report in self.reports for leak in report.leaks}

    @property
    def entered(self) -> set[ir.Function]:
        return {function for report in self.reports for function in report.entered}

    @property
    def is_complete(self) -> bool:
        return not any(report.limit_error for report in self.reports)

    def get_resources_written_in(self, module: Module) -> set[Resource]:
        return {each for report in self.reports for each in report.get_resources_written_in(module)}


@dataclass
class ChainSummary(Summary):
    """The fixtures, setup and teardown of a class or module, executed around a stub test."""

    probe_guard: Callable[[Resource], set[str] | None]
    """Executes the chain around a write; see `OwnerTracer.probe_guard`."""
    extensions: Sequence[OutlineNode] = ()
    """The setups and teardowns of the checked file that a shared summary omits."""
    guards: dict[Resource, bool] = field(default_factory=dict)
    """Whether the chain restores a test's write, for each resource that has been tried."""
    saved_names: set[str] = field(default_factory=set)
    """The attributes and globals in which the chain keeps a saved value or a patcher."""

    def __post_init__(self) -> None:
        self.saved_names.update(name for report in self.reports for name in report.saved_names)

    def is_guarded(self, resource: Resource) -> bool:
        """Return whether the chain restores any write to `resource` that a test makes.

        This injects a write into the stub test, so it needs no knowledge of how a guard is written.
        """
        if resource not in self.guards:
            saved_names = self.probe_guard(resource)
            self.guards[resource] = saved_names is not None
            self.saved_names |= saved_names or set()
        return self.guards[resource]

    @property
    def written_resources(self) -> set[Resource]:
        return {resource for report in self.reports for resource in report.touched}

    @property
    def left_changed(self) -> set[Resource]:
        return {resource for report in self.reports for resource in report.left_changed}

    def may_write_around_test(self, module: Module) -> bool:
        """Return whether a step in `module` with the scope of a single test may make a write."""
        return not self.is_complete or bool(self.reports[-1].get_resources_written_in(module))


class Summaries:
    """Computes and caches the summaries for one checked file."""

    def __init__(self, tracer: OwnerTracer, max_steps: int = MAX_STEPS) -> None:
        """`max_steps` is the budget for the summary of a function in the checked file."""
        self._max_steps = max_steps
        self._tracer, self._context = tracer, tracer.context
        self._execution = LeakInterpreter(self._context, ANY_VARIABLE, is_set=True)
        self.caller_index = ProjectWriterCallers(self._context.project)
        self.planner = LifecyclePlanner(self._execution, self.caller_index)
        self._is_enabled = self._context.shortcuts and not self._context.traces_patches
        self._functions: dict[OutlineNode, Summary | None] = {}
        self._chains: dict[Hashable, ChainSummary | None] = {}
        self._faulty_fixtures: set[str] = set()
        self._expensive_names: set[str] = set()
        """The units whose summaries exceeded the budget, and their callers, which would too."""
        self.wrapped_functions: set[ir.Function] = set()
        """The functions that neutral units call. The untraced callers of those units use them."""

    def summarize_function(self, outline_node: OutlineNode) -> Summary | None:
        """Return the summary of a helper or a fixture. Other nodes have none."""
        if outline_node not in self._functions:
            owner = self._plan_function(outline_node) if self._is_enabled else None
            is_own = outline_node.module is self._context.target
            max_steps = self._max_steps if is_own else _MAX_STEPS_IN_OTHER_FILE
            reports = self._tracer.get_reports(owner, max_steps=max_steps) if owner else []
            summary = Summary(owner, reports) if owner else None
            self._functions[outline_node] = summary
        return self._functions[outline_node]

    def _plan_function(self, outline_node: OutlineNode) -> Owner | None:
        reference = self._get_unit_reference(outline_node)
        if reference is None:
            return None
        value = evaluate_reference(self._execution, reference)
        while isinstance(value, v.WrappedFunction) and value.kind in (
            v.WrapperKind.STATICMETHOD,
            v.WrapperKind.CLASSMETHOD,
        ):
            value = value.function
        if isinstance(value, v.FixtureValue):
            owner = self.planner.plan_lifecycle(
                outline_node.module,
                get_container(reference),
                None,
                value.name or outline_node.name,
            )
            return owner and owner.replace_stub(StubBody(fixture_value_use=ResultUse.ALL))
        is_function = isinstance(value, v.FunctionValue) and not value.node.is_generator
        is_manager = (
            isinstance(value, v.WrappedFunction) and value.kind is v.WrapperKind.CONTEXTMANAGER
        )
        if not (is_function or is_manager or isinstance(value, v.ClassValue)):
            return None
        step = IsolatedStep(reference, ResultUse.ALL)
        return self.planner.build_owner(Scope.FUNCTION, [step], None)

    def _get_unit_reference(self, outline_node: OutlineNode) -> DefinitionRef | None:
        """Return what to call to execute `outline_node`: itself, or the class of `__enter__`."""
        name = outline_node.name
        if not outline_node.is_function:
            return None
        if is_test(self._context.settings.pytest, outline_node):
            if not self._is_self_contained(outline_node):
                return None
        elif _is_setup(outline_node):
            if not outline_node.facts.find_calls(*_DEFERRING_CALLS):
                return None
        elif name.startswith(("__", "pytest_")) and name not in _MANAGER_METHODS:
            return None
        if self._context.suite.get_step_framework(outline_node):
            return None
        return get_reference(_get_unit_node(outline_node))

    def _is_self_contained(self, test: OutlineNode) -> bool:
        """Return whether `test` writes in a `finally` block, and gets no writer from its setup."""
        facts = test.facts
        if facts.parameters[bool(test.parent) :] or not facts.has_finally:
            return False
        cleanup = Facts(*(each for node in facts.find_nodes(ast.Try) for each in node.finalbody))
        return (
            any(access.is_write and access.accessor in cleanup.parents for access in test.accesses)
            and DEFERRING_NAMES.isdisjoint(facts.attributes)
            and not may_write_indirectly(test, self._context.library_specs)
        )

    def is_neutral(self, outline_node: OutlineNode, caller_names: Collection[str]) -> bool:
        """Return whether `outline_node` restores all that it changes, whoever calls it.

        `caller_names` are the names of the writers and of their transitive callers.
        """
        if self._expensive_names and self._expensive_names & outline_node.referenced_names:
            self._expensive_names.add(outline_node.name)
            return False
        if outline_node.fixture:
            # Summarizing each link of a chain of fixtures would execute the earlier links again.
            if not self._faulty_fixtures.isdisjoint(outline_node.facts.parameters):
                self._faulty_fixtures.add(outline_node.fixture.name)
                return False
        elif _is_setup(outline_node) or not self._may_restore(outline_node):
            return False
        elif outline_node.name in ("run", "__call__") and outline_node.may_contain("addCleanup"):
            return False  # A subclass may skip a test, for which unittest runs no cleanups.
        summary = self.summarize_function(outline_node)
        if summary and not summary.is_complete:
            self._expensive_names.add(outline_node.name)
        if summary and summary.faults and outline_node.fixture:
            self._faulty_fixtures.add(outline_node.fixture.name)
        if summary is None or summary.faults:
            return False
        if isinstance(summary.owner.steps[-1], IsolatedStep) and summary.reports[-1].left_changed:
            return False
        if not self.is_conclusive(outline_node, summary, caller_names):
            return False
        self.wrapped_functions |= summary.entered
        return True

    def _may_restore(self, outline_node: OutlineNode) -> bool:
        """Return whether `outline_node` writes a resource, or may wrap a callee that does."""
        if not outline_node.is_function:
            return False
        facts = outline_node.facts
        return (
            facts.has_finally
            or bool(facts.find_nodes(ast.withitem) or facts.find_calls(*_DEFERRING_CALLS))
            or outline_node in self._context.project.get_writing_nodes(outline_node.module)
        )

    def is_neutral_on_return(
        self, outline_node: OutlineNode, caller_names: Collection[str]
    ) -> bool:
        """Return whether `outline_node` is neutral, and restores before its call or block ends.

        Only then does its lifetime nest in those of other guards. A fixture, a cleanup or an object
        restores later, so two correct ones can still run in the wrong order.
        """
        if outline_node.fixture:
            summary = self.summarize_function(outline_node) if outline_node.accesses else None
            makes_no_write = summary and not summary.get_resources_written_in(outline_node.module)
            return bool(makes_no_write) and self.is_neutral(outline_node, caller_names)
        if (
            not outline_node.is_function
            or outline_node.name in _MANAGER_METHODS
            or outline_node.facts.find_calls(*_DEFERRING_CALLS)
        ):
            return False
        return self.is_neutral(outline_node, caller_names)

    def is_conclusive(
        self, outline_node: OutlineNode, summary: Summary, caller_names: Collection[str]
    ) -> bool:
        """Return whether no caller can reveal a fault of `outline_node` that `summary` lacks."""
        if not summary.is_complete or summary.reports[-1].exposes_writer:
            return False
        if _may_write_through_arguments(outline_node) or self._is_entered_manually(outline_node):
            return False
        return self._is_covered(outline_node, summary, caller_names)

    def _is_entered_manually(self, outline_node: OutlineNode) -> bool:
        """Return whether test code may call `__enter__` on the context manager `outline_node`."""
        manager = _get_unit_node(outline_node)
        if manager.fixture or not (manager.is_class or manager.may_contain("contextmanager")):
            return False
        project = self._context.project
        paths = set(project.files.find_containing(".__enter__("))
        paths.intersection_update(project.files.find_containing(manager.name) if paths else ())
        return any(
            any(
                user.facts.find_calls("__enter__")
                for user in module.find_nodes_with_word("__enter__")
            )
            and any(
                _may_keep_manager(user, manager)
                for user in module.find_nodes_with_word(manager.name)
            )
            for module in filter(None, [manager.module, *map(project.get_module, sorted(paths))])
        )

    def _is_covered(
        self, outline_node: OutlineNode, summary: Summary, caller_names: Collection[str]
    ) -> bool:
        """Return whether the isolated execution reached every write of `outline_node`.

        Otherwise a helper that calls a method of an unknown argument would appear neutral.
        """
        entered = summary.entered
        has_write = bool(summary.get_resources_written_in(self._context.target))
        own_functions = {
            function.name
            for function in entered
            if function.site.definition.outline_node is outline_node
        }
        if not (has_write or outline_node.accesses) or not all(
            _get_enclosing_function_name(outline_node, access.accessor) in own_functions
            for access in outline_node.accesses
        ):
            return False
        entered_nodes = {function.site.definition.outline_node for function in entered}
        entered_names = {
            name for node in entered_nodes for name in node.qualified_name.split(".")
        } | {node.fixture.name for node in entered_nodes if node.fixture}
        return entered_names.issuperset(outline_node.referenced_names.intersection(caller_names))

    def plan_fallback(self, seed: OutlineNode) -> Owner | None:
        """Return the owner that decides the findings of `seed` when the search is cut short.

        It runs `seed` inside the setup chain of its own class or module, so the guards that all
        its callers share still count. A fault that needs a misuse, such as ignoring a returned undo
        function, is not reported without a witness.
        """
        helper = None
        is_helper = not _is_setup(seed) and not is_test(self._context.settings.pytest, seed)
        if is_helper and (summary := self.summarize_function(seed)):
            if not isinstance(step := summary.owner.steps[-1], IsolatedStep):
                stub = StubBody(fixture_value_use=ResultUse.INTENDED)
                return summary.owner.replace_stub(stub)
            helper = IsolatedStep(step.definition, ResultUse.INTENDED)
        elif not _is_setup(seed):
            return None
        container = get_container(get_reference(_get_unit_node(seed)))
        owner = self.planner.plan_lifecycle(seed.module, container, None)
        return owner and owner.replace_stub(StubBody(helper=helper))

    def get_chain_key(self, module: Module, cls: DefinitionRef | None) -> Hashable:
        """Return a key that is equal for classes whose setup chains are equivalent."""
        return get_chain_key(self.planner, self.caller_index, module, cls)

    def summarize_chain(
        self, key: Hashable, module: Module, cls: DefinitionRef | None, witnessed: Collection[Fault]
    ) -> ChainSummary | None:
        """Return the summary of the setup chain of `cls` in `module`, whose key is `key`.

        It may omit the faults in `witnessed`.
        """
        if key not in self._chains:
            self._chains[key] = None
            if owner := self.planner.plan_lifecycle(module, cls, None):
                inherited = self._get_inherited_summary(owner, module)
                self._chains[key] = inherited or self._trace_chain(owner, witnessed)
        return self._chains[key]

    def _get_inherited_summary(self, owner: Owner, module: Module) -> ChainSummary | None:
        if module is not self._context.target:
            return None
        inherited = find_inherited_chain(self.planner, self.caller_index, owner)
        return inherited and ChainSummary(
            owner, inherited.chain.reports, inherited.chain.probe_guard, inherited.extensions
        )

    def _trace_chain(self, owner: Owner, witnessed: Collection[Fault]) -> ChainSummary:
        is_decided = witnessed.__contains__ if witnessed else None
        reports = self._tracer.get_reports(owner, is_decided=is_decided)
        return ChainSummary(owner, reports, partial(self._tracer.probe_guard, owner))


def is_neutral_manager(context: InterpreterContext, outline_node: OutlineNode) -> bool:
    """Return whether `outline_node`, in the code under test, is a neutral context manager.

    The result is shared by all the files that one process checks.
    """
    project = context.project
    if not context.shortcuts or project.may_be_test_code(outline_node.module.path):
        return False
    outline_node = _get_unit_node(outline_node)
    if not outline_node.is_class and "contextmanager" not in outline_node.text_words:
        return False
    module = outline_node.module
    key = (
        module.path,
        outline_node.qualified_name,
        project.layout.known,
        project.settings.allow,
    )
    return project.files.memoize(key, partial(_summarize_manager, project, outline_node))


def is_neutral_function(context: InterpreterContext, function: OutlineNode) -> bool:
    """Return whether a call of `function`, from another file, leaves no change and saves no value.

    The result is shared by all the files that one process checks.
    """
    project, module = context.project, function.module
    is_plain = not (function.parent or function.is_decorated or module is context.target)
    if not is_plain or not context.call_graph.may_write(function):
        return False
    key = (
        "neutral function",
        module.path,
        function.start,
        project.layout.known,
        project.settings.allow,
    )
    paths = project.files.memoize(key, partial(_find_paths_of_neutral_call, project, function))
    return paths is not None and context.target.path not in paths


def _find_paths_of_neutral_call(project: Project, function: OutlineNode) -> set[str] | None:
    """Return the files that a call of `function` enters, or None if it may leave any state."""
    try:
        summary = _create_summaries(
            project, function.module, _MAX_STEPS_IN_OTHER_FILE
        ).summarize_function(function)
    except NotAnalyzed:
        return None
    if summary is None or not summary.is_complete:
        return None
    report = summary.reports[-1]
    nodes = {each.site.definition.outline_node for each in report.entered}
    may_keep_state = any(
        node.facts.global_names or not DEFERRING_NAMES.isdisjoint(node.facts.words)
        for node in nodes
    )
    if may_keep_state or report.left_changed or report.shares_state or not report.touched:
        return None
    return {node.module.path for node in nodes}


def _create_summaries(project: Project, module: Module, max_steps: int) -> Summaries:
    """Return summaries that track every write, as if `module` were the checked file."""
    own_project = Project(project.layout, project.files)
    own_project.files.read(module.path)
    own_project.add_checked_module(module)
    context = InterpreterContext(own_project, module, shortcuts=True)
    return Summaries(OwnerTracer(context, None), max_steps)


def _summarize_manager(project: Project, manager: OutlineNode) -> bool:
    """Return whether `manager` is neutral, as if its own module were the checked file."""
    units = [member for member in manager.members if member.name in _MANAGER_METHODS]
    if manager.is_class and not any(unit.name.endswith("exit__") for unit in units):
        return False
    try:
        summaries = _create_summaries(project, manager.module, MAX_STEPS)
        for unit in units or [manager]:
            summary = summaries.summarize_function(unit)
            if summary is None or summary.reports[-1].left_changed:
                return False
            if not summaries.is_conclusive(unit, summary, ()):
                return False
    except NotAnalyzed:
        return False
    return True


def get_container(reference: DefinitionRef) -> DefinitionRef | None:
    """Return the class that contains the definition `reference`, or None at the top level."""
    return DefinitionRef(reference.path, reference.names[:-1]) if reference.names[1:] else None


def _get_unit_node(function: OutlineNode) -> OutlineNode:
    """Return the class of an `__init__`, `__enter__` or `__exit__`, or else `function`."""
    return (function.name in _MANAGER_METHODS and function.parent) or function


def _may_keep_manager(user: OutlineNode, manager: OutlineNode) -> bool:
    """Return whether `user` may use the context manager `manager` other than in a `with` item."""
    facts = user.facts
    if user.is_import:
        return any(each.attribute == manager.name != each.name for each in facts.imports)
    entered = Facts(*(item.context_expr for item in facts.find_nodes(ast.withitem))).parents
    return any(
        get_last_name(format_dotted_name(node)) == manager.name and node not in entered
        for node in (*facts.find_nodes(ast.Name), *facts.find_nodes(ast.Attribute))
    )


def _is_setup(outline_node: OutlineNode) -> bool:
    return is_lifecycle_name(outline_node.name) and not outline_node.fixture


def _may_write_through_arguments(helper: OutlineNode) -> bool:
    """Return whether what `helper` writes depends on an object that it receives or stores.

    In isolation its arguments are unknown values, and nothing uses what it stores.
    """
    facts = helper.facts
    parameters = set() if helper.fixture else set(facts.parameters) - {"self", "cls"}
    stored = {
        value
        for target, value in facts.assignments
        if isinstance(target, ast.Attribute) or format_dotted_name(target) in facts.global_names
    }
    decorator_nodes = Facts(*facts.decorators).parents
    for access in helper.accesses:
        accessor = access.accessor
        if (access.action is AccessKind.ESCAPE and accessor in stored) or (
            access.is_write and format_dotted_name(accessor).partition(".")[0] in parameters
        ):
            return True
        is_default = any(isinstance(node, ast.arguments) for node in facts.iter_ancestors(accessor))
        if access.action is not AccessKind.READ and (is_default or accessor in decorator_nodes):
            return True
    return not parameters.isdisjoint(find_written_parameters(helper))


def _get_enclosing_function_name(outline_node: OutlineNode, node: ast.AST) -> str:
    ancestors = outline_node.facts.iter_ancestors(node)
    functions = (outer for outer in ancestors if isinstance(outer, FunctionNode | ast.Lambda))
    return getattr(next(functions, None), "name", "<lambda>")
