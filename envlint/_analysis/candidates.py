"""Collect the imports, hooks and tests of one module that may reach a write."""

import os
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from envlint._analysis.chain_keys import get_signature
from envlint._analysis.guarded_tests import GuardedTests
from envlint._analysis.saved_values import may_alter_saved_value
from envlint._analysis.summaries import ChainSummary, Summaries
from envlint._analysis.tracing import Fault
from envlint._interpreter import names
from envlint._interpreter.entry_points import DefinitionRef, EntryPointRole
from envlint._library_specs.scopes import Scope
from envlint._lifecycle import scenarios
from envlint._lifecycle.collection import Collector, is_test, is_test_name
from envlint._lifecycle.owners import Owner, SetupTeardownStep, Step, TestStep
from envlint._lifecycle.planning import MODULE_SETUP_NAMES, RUN_HOOKS, is_abstract_class_name
from envlint._project.test_paths import matches_name
from envlint._project.writer_callers import WriterCallerIndex
from envlint._syntax import operations as ir
from envlint._syntax.facts import get_callee_name
from envlint._syntax.fixture_facts import may_name_fixtures_in_strings
from envlint._syntax.modules import Module, OutlineNode


@dataclass
class SearchProgress:
    """What the search has established so far, which decides the tests that it can skip."""

    alias_users: set[OutlineNode] = field(default_factory=set)
    """The seeds that use a resource or a context manager from another file."""
    witnessed: set[Fault] = field(default_factory=set)
    """The faults that a traced owner has shown."""
    used_nodes: set[OutlineNode] = field(default_factory=set)
    """The definitions that a traced owner executed, or that a skipped test would have."""
    is_large_file: bool = False
    """Whether the checked file has taken so many steps that summaries decide for its tests too."""

    def mark_used(self, functions: Iterable[ir.Function]) -> None:
        self.used_nodes.update(function.site.definition.outline_node for function in functions)


@dataclass
class _TestContainer:
    """A module or a class whose tests share one setup chain."""

    module: Module
    callers: WriterCallerIndex
    cls: DefinitionRef | None
    class_members: list[list[OutlineNode]]
    """The members of each class in the hierarchy of `cls`."""
    chain_key: Hashable


class OwnerCollector:
    """Plans the owners of the callers in a module, skipping tests that can add nothing.

    A test that reaches a write is executed. Any other test matters only through its setup chain, so
    one such test is executed for each signature, with a stub body where possible. With `may_prune`,
    the summary of the chain also replaces those, and the tests whose writes the chain restores.
    """

    def __init__(self, summaries: Summaries, progress: SearchProgress, *, may_prune: bool) -> None:
        self._summaries, self._progress, self._may_prune = summaries, progress, may_prune
        self._planner, self._caller_index = summaries.planner, summaries.caller_index
        self._collection = Collector(self._planner)
        self._context, self._project = self._planner.context, self._planner.project
        self._options = self._context.settings.pytest
        self._guarded_tests = GuardedTests(summaries, progress.alias_users)
        self._seen_signatures: set[Hashable] = set()

    def iter_owners(self, module: Module, callers: WriterCallerIndex) -> Iterator[Owner | None]:
        """Yield the innermost owners in `module` that may reach one of `callers`."""
        planner, suite = self._planner, self._context.suite
        import_owner = planner.plan_import(module)
        if import_owner and (module is self._context.target or self._is_imported(module)):
            yield import_owner
        if module.may_contain("pytest_") and planner.is_plugin(module):
            yield from self._iter_hook_owners(module, callers, import_owner)
        is_package = module.path.endswith(os.sep + "__init__.py")
        if is_package and any(map(_may_apply_implicitly, callers.outline_nodes)):
            yield planner.build_owner(
                Scope.PACKAGE, planner.plan_package_setup(module), import_owner
            )
        if self._project.is_behave_environment(module.path):
            yield scenarios.plan_behave_lifecycle(planner, module, TestStep(None))
        if suite.is_ignored(module.path):
            return
        for node in module.outline_nodes:
            if node in callers.outline_nodes and (framework := suite.get_step_framework(node)):
                yield scenarios.plan_step_lifecycle(planner, node, framework)
        if self._collection.get_test_flag(module, DefinitionRef(module.path)) is not False:
            yield from self._iter_test_owners(module, callers)

    def _is_imported(self, module: Module) -> bool:
        """Return whether a test run imports `module`, which is not so for a script."""
        if os.path.basename(module.path) == "__main__.py":
            return False
        has_import_write = self._caller_index.may_write_on_import(module)
        return not has_import_write or self._context.suite.is_test_code(module.path)

    def _iter_test_owners(
        self, module: Module, callers: WriterCallerIndex
    ) -> Iterator[Owner | None]:
        is_test_module = self._project.layout.is_test_module(module.path)
        applies_to_all = (
            callers.is_autouse
            or not self._context.shortcuts
            or any(_may_apply_implicitly(node) for node in callers.outline_nodes if not node.parent)
        )
        container = _TestContainer(module, callers, None, [], (module, None))
        for name, node in _iter_collectable_names(module, callers):
            reference = DefinitionRef(module.path, (name,))
            if not applies_to_all and node not in callers.outline_nodes:
                continue
            if not is_test_module:
                # Only unittest can collect here. A base class is executed through its subclasses.
                if not is_abstract_class_name(name) and self._context.suite.is_test_case(node):
                    yield from self._iter_class_owners(module, reference, callers, applies_to_all)
            elif not node.is_class and (
                matches_name(name, self._options.python_functions)
                or self._collection.get_test_flag(module, reference)
            ):
                yield self._plan_test(container, reference, node)
            elif not node.is_function:
                yield from self._iter_class_owners(module, reference, callers, applies_to_all)

    def _iter_class_owners(
        self,
        module: Module,
        reference: DefinitionRef,
        callers: WriterCallerIndex,
        applies_to_all: bool,
    ) -> Iterator[Owner | None]:
        cls = self._collection.get_collected_class(reference)
        if cls is None:
            return
        is_caller = self._caller_index.is_caller
        classes = names.get_project_classes(self._planner.execution, cls)
        class_members = [base.node.members for base in classes]
        all_members = [member for members in class_members for member in members]
        has_writer_mark = any(
            callers.is_referenced_in_decorators(base.node.site.definition.outline_node)
            for base in classes
        )
        applies_to_all |= has_writer_mark or any(
            is_caller(member) and not is_test(self._options, member) for member in all_members
        )
        chain_key = self._summaries.get_chain_key(module, reference)
        container = _TestContainer(module, callers, reference, class_members, chain_key)
        members = self._collection.get_members(cls)
        for member in all_members:
            if not member.name and _may_define_tests(member, is_caller(member)):
                members |= dict.fromkeys(sorted(member.bound_names - members.keys()), member)
        for name, member in members.items():
            test = reference.get_member(name)
            if member.is_class:
                yield from self._iter_class_owners(module, test, callers, applies_to_all)
            elif is_test_name(self._options, name) and (applies_to_all or is_caller(member)):
                if has_writer_mark and member.is_function and member.facts.parameters[1:]:
                    # The `parametrize` mark on the class may pass a writer to the test.
                    yield self._collection.plan_test(module, test)
                else:
                    yield self._plan_test(container, test, member)

    def _plan_test(
        self, container: _TestContainer, reference: DefinitionRef, test: OutlineNode
    ) -> Owner | None:
        """Return the owner of `test`, or None if executing it can add nothing."""
        context, module = self._context, container.module
        if not context.shortcuts or not test.name:
            return self._collection.plan_test(module, reference)
        indexes = (container.callers, self._caller_index.by_module.get(test.module))
        call_graph = context.call_graph
        is_own = test.module is context.target and not (
            self._may_prune and self._progress.is_large_file
        )
        if any(index.is_referenced_in_body(test) for index in indexes if index):
            return self._plan_unless_guarded(container, reference, test)
        chain, requests_caller = self._get_chain(container), self._caller_index.is_caller(test)
        # The patches of a test may be undone in the wrong order relative to those of its chain.
        if (
            is_own
            and (not chain or requests_caller or chain.may_write_around_test(context.target))
            and call_graph.may_access_resource(test)
            and call_graph.may_outlast_test(test)
        ):
            return self._plan_unless_guarded(container, reference, test)
        if chain and may_alter_saved_value(test, chain.saved_names):
            return self._collection.plan_test(module, reference)
        if chain and not requests_caller and self._has_no_open_fault(container, chain):
            self._progress.mark_used(chain.entered)
            return None
        return self._plan_passive_test(container, reference, test)

    def _plan_unless_guarded(
        self, container: _TestContainer, reference: DefinitionRef, test: OutlineNode
    ) -> Owner | None:
        is_guarded = self._skip_if_guarded(container, test)
        return None if is_guarded else self._collection.plan_test(container.module, reference)

    def _plan_passive_test(
        self, container: _TestContainer, reference: DefinitionRef, test: OutlineNode
    ) -> Owner | None:
        """Return the owner of a `test` that reaches no write, if its signature is new."""
        context = self._context
        has_access = context.call_graph.may_access_resource(test)
        if has_access and not self._may_prune and test.module is context.target:
            return self._collection.plan_test(container.module, reference)
        may_outlast = has_access and context.call_graph.may_outlast_test(test)
        signature = (
            container.chain_key,
            has_access,
            may_outlast,
            get_signature(test, with_patches=may_outlast or not has_access or not self._may_prune),
        )
        if signature in self._seen_signatures:
            return None
        self._seen_signatures.add(signature)
        is_stubbed = not has_access and not context.traces_patches
        return self._collection.plan_test(container.module, reference, is_stubbed=is_stubbed)

    def _has_no_open_fault(self, container: _TestContainer, chain: ChainSummary) -> bool:
        """Return whether `chain` needs no real test."""
        return chain.is_complete and chain.faults <= self._get_witnessed(container)

    def _get_witnessed(self, container: _TestContainer) -> set[Fault]:
        """Return the faults that need no test in `container`. In the checked file, all do."""
        return set() if container.module is self._context.target else self._progress.witnessed

    def _get_chain(self, container: _TestContainer) -> ChainSummary | None:
        """Return the summary of the setup chain of `container`, if it may replace tests."""
        if not self._may_prune or self._planner.has_conditional_fixtures(container.module):
            return None
        return self._summaries.summarize_chain(
            container.chain_key, container.module, container.cls, self._get_witnessed(container)
        )

    def _skip_if_guarded(self, container: _TestContainer, test: OutlineNode) -> bool:
        """Return whether the chain of `container` restores every write of `test`, which is then
        counted as executed.
        """
        callers = container.callers
        if callers.is_referenced_in_decorators(test) or callers.names & {*test.facts.parameters}:
            return False
        chain = self._get_chain(container)
        if chain is None or not self._has_no_open_fault(container, chain):
            return False
        reached = self._guarded_tests.find_guarded_nodes(test, chain, container.class_members)
        if reached:
            self._progress.mark_used(chain.entered)
            self._progress.used_nodes.update(reached)
        return bool(reached)

    def _iter_hook_owners(
        self, module: Module, callers: WriterCallerIndex, import_owner: Owner | None
    ) -> Iterator[Owner | None]:
        """Yield one owner for the paired hooks of the plugin `module`, and one for each other."""
        planner, plugin = self._planner, DefinitionRef(module.path)
        paired_steps: list[Step] = [step for _, step in planner.iter_hook_steps(plugin, RUN_HOOKS)]
        yield planner.build_owner(Scope.SESSION, paired_steps, import_owner)
        paired_names = {
            name for pair in RUN_HOOKS for name in (*pair.setup_names, *pair.teardown_names)
        }
        for node in module.outline_nodes:
            is_hook = node.name.startswith("pytest_") and node.name not in paired_names
            if not is_hook or node not in callers.outline_nodes:
                continue
            if planner.raises_at_yield(hook := plugin.get_member(node.name)):
                yield planner.build_owner(
                    Scope.FUNCTION, [TestStep(None, wrappers=(hook,))], import_owner
                )
            else:
                step = SetupTeardownStep(plugin, node.name, "", EntryPointRole.HOOK)
                yield planner.build_owner(Scope.SESSION, [step], import_owner)


def _iter_collectable_names(
    module: Module, callers: WriterCallerIndex
) -> Iterator[tuple[str, OutlineNode]]:
    """Yield each top-level name of `module` that may be a test or a test class, with its node."""
    for node in module.outline_nodes:
        is_caller = node in callers.outline_nodes
        if node.name:
            yield node.name, node
        elif is_caller and node.is_import:
            yield from ((name, node) for name in sorted(node.bound_names & callers.names))
        elif _may_define_tests(node, is_caller):
            yield from ((name, node) for name in sorted(node.bound_names))


def _may_define_tests(statement: OutlineNode, is_caller: bool) -> bool:
    """Return whether `statement`, such as an `if` or an assignment, may bind a test."""
    if is_caller and any(name.startswith(("test", "Test")) for name in statement.bound_names):
        return True
    may_define = statement.may_contain("def") or statement.may_contain("class")
    return may_define and bool(statement.facts.definitions)


def _may_apply_implicitly(node: OutlineNode) -> bool:
    """Return whether `node` may run for tests that do not name it, as an autouse fixture does."""
    if not MODULE_SETUP_NAMES.isdisjoint(node.bound_names):
        return True
    if not node.name:
        is_mark = "pytestmark" in node.bound_names | node.facts.mutated_names
        return is_mark or may_name_fixtures_in_strings(node.facts)
    if not node.is_function or node.name.startswith("test"):
        return False
    if node.fixture and node.fixture.may_be_autouse:
        return True
    decorator_names = map(get_callee_name, node.facts.decorators)
    return not all(name.startswith("pytest.") for name in decorator_names)
