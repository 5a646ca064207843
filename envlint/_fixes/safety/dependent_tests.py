"""Decide which of the tests that reach a read depend on one leak."""

import os
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import filterfalse
from typing import NamedTuple

from envlint._fixes.safety.collected_tests import SuiteTest, TestCollection
from envlint._fixes.safety.leak_injection import Scenario
from envlint._fixes.safety.order_dependence import Dependence, compare_executions
from envlint._fixes.safety.overwrites import compare_values, is_overwritten, writes_first
from envlint._fixes.safety.reaching_tests import (
    CallPath,
    ReachingTests,
    get_detector,
    may_reach_own_read,
)
from envlint._fixes.safety.reads import Read, ReadKind
from envlint._fixes.safety.unsafe_reason import (
    UnsafeReason,
    describe_protective_leak,
    get_resource_name,
)
from envlint._interpreter import values as v
from envlint._interpreter.entry_points import DefinitionRef, get_reference
from envlint._interpreter.state import Resource
from envlint._library_specs.scopes import Scope
from envlint._project.usage_index import Reference, UsageIndex, get_header_line
from envlint._syntax.modules import OutlineNode

_TEMPORARY_WORDS = ("mkdtemp", "TemporaryDirectory", "tmp_path_factory", "tmpdir_factory")


class LeakEffect(NamedTuple):
    """What one leak does to the tests after it."""

    resource: Resource
    function: DefinitionRef
    """The test, fixture or setup that leaks; a file without names for a leak at import time."""
    is_removal: bool = False
    scope: Scope = Scope.FUNCTION
    first_test: DefinitionRef | None = None
    """The test, class or file before which the leak is certainly not made."""
    last_writer: DefinitionRef | None = None
    """A later test of the same file that certainly leaks another value, which hides this one."""
    words: frozenset[str] = frozenset()
    """The words in the leaking code, which show the files that a leaked directory may contain."""
    is_deleted: bool = False
    """Whether the leaked directory is deleted, so that it cannot have protected an earlier test."""


class AffectedTest(NamedTuple):
    test: SuiteTest
    path: CallPath
    dependence: Dependence


class DependentTests:
    """Clears the tests that reach a read, for the leak `effect`, and describes those that remain.

    A test is cleared if it runs before the leak or after the next one, if its setup sets the
    resource, or if it is a victim: it asserts what holds without the leak.
    """

    def __init__(self, index: UsageIndex, effect: LeakEffect, max_executions: int = 30) -> None:
        """The interpreter may clear `max_executions` tests. Any further test depends."""
        self._index, self._effect = index, effect
        self._detector = get_detector(index, effect.resource)
        self._collection = TestCollection.get_shared(index)
        self._module = index.project.get_module(effect.function.path)
        self._remaining_executions = max_executions

    def iter_affected(
        self,
        is_undecided: Callable[[SuiteTest, CallPath], object] = lambda test, path: True,
        *,
        only_protected: bool = False,
    ) -> Iterator[AffectedTest]:
        """Yield the dependent tests and the victims, among the tests that `is_undecided`.

        `only_protected` keeps those that may have a side effect or assert the variable's absence.
        Raise `IncompleteSearchError` if a test may be missing.
        """
        for test, path in self._iter_candidates(only_protected):
            dependence = self._check(test, path) if is_undecided(test, path) else Dependence.NONE
            if dependence is not Dependence.NONE:
                yield AffectedTest(test, path, dependence)

    def _iter_candidates(self, only_protected: bool) -> Iterator[tuple[SuiteTest, CallPath]]:
        """Yield the tests that may run a read before the next write hides the leak.

        A test that counts only for a side effect is nearly always cleared by its execution. So it
        comes last, and a test that needs no execution may end the search first.
        """
        detector, module = self._detector, self._effect.last_writer and self._module
        tests = self._collection.iter_tests_in_scope(module) if module else ()
        if not (exposed := list(filter(self._is_exposed, tests))) and module:
            return
        # Nearly all code reads the directory, so a search from these few tests ends much sooner.
        for test in () if detector.variable else exposed:
            if not writes_first(detector, test) and detector.may_reach_read(test.node):
                read = Read(test.node, get_header_line(test.node), via="code that it may call")
                reads = [*detector.find_all_reads(test.node), read]
                yield test, CallPath(reads[0], is_dynamic=True)
        search, deferred = partial(ReachingTests, detector, only_protected), []
        for path, iter_tests, user in self._index.memoize(("reaches", *search.args), search):
            is_foreign = module and user not in (None, module)
            for test in () if is_foreign else filterfalse(self._is_hidden, iter_tests()):
                is_executed = path.side_effect and path.is_traceable
                if is_executed and (only_protected or self._is_earlier(test)):
                    deferred.append((test, path))
                else:
                    yield test, path
        yield from deferred

    def _is_exposed(self, test: SuiteTest) -> bool:
        """Return whether `test` may run code between the leak and the next write."""
        is_outside = self._is_earlier(test) or self._is_hidden(test)
        if is_outside or self._collection.is_skipped(test.node):
            return False
        setups = (node for node in self._collection.find_setups(test) if not node.is_class)
        is_covered = self._is_owner(test) or writes_first(self._detector, test)
        return not is_covered or may_reach_own_read(self._detector, setups)

    def _is_earlier(self, test: SuiteTest) -> bool:
        first = self._effect.first_test
        return first is not None and self._collection.is_earlier(test.reference, first)

    def _is_hidden(self, test: SuiteTest) -> bool:
        """Return whether `test` cannot run between the leak and the write that replaces it."""
        last, reference = self._effect.last_writer, test.reference
        if reference.path != self._effect.function.path:
            return last is not None or self._ends_with_module
        return last is not None and self._collection.is_earlier(last, reference)

    @cached_property
    def _ends_with_module(self) -> bool:
        """Whether the teardown of the leak's module overwrites the resource."""
        setups = (s for s in self._own_setups if self._collection.get_scope(s) is Scope.MODULE)
        if not (self._own_test and any(map(self._detector.may_write, setups))):
            return False
        return compare_values(self._detector, self._own_test, Scope.MODULE).get(Scope.MODULE, False)

    def _is_owner(self, test: SuiteTest) -> bool:
        """Return whether `test` runs the leaking function itself, and so precedes its restore."""
        function = self._effect.function
        is_setup = function.names and not function.names[-1].startswith("test")
        nodes = [test.node, *(self._collection.find_setups(test) if is_setup else ())]
        return function == test.reference or function in map(get_reference, nodes)

    def _check(self, test: SuiteTest, path: CallPath) -> Dependence:
        effect, shared_scope = self._effect, self._get_shared_scope(test)
        # A teardown runs at the end of its scope, whichever test started that scope.
        scope = path.scope if path.is_in_teardown else Scope.FUNCTION
        is_earlier = shared_scope.is_higher_than(scope) and self._is_earlier(test)
        # Files can run in any order, so an earlier test counts if it certainly needs the leak.
        is_required = path.read.is_required and test.reference.path != effect.function.path
        if is_earlier and (effect.is_deleted or not (path.side_effect or is_required)):
            return Dependence.NONE
        is_inside_owner = not scope.is_higher_than(effect.scope) and self._is_owner(test)
        if is_inside_owner or self._is_overwritten(test, path, shared_scope):
            return Dependence.NONE
        dependence = self._classify(test, path, shared_scope)
        is_certain = dependence in (Dependence.MODIFIES, Dependence.FAILS)
        if not effect.is_removal and self._has_temporary_default(test):
            if dependence in (Dependence.READS, Dependence.MODIFIES):
                return Dependence.NONE
        elif dependence is Dependence.UNKNOWN and path.side_effect:
            dependence = Dependence.MODIFIES
            is_certain = path.read.has_side_effect and not path.assumed_method
        return dependence if is_certain or not is_earlier else Dependence.NONE

    def _classify(self, test: SuiteTest, path: CallPath, shared_scope: Scope) -> Dependence:
        effect, read, detector = self._effect, path.read, self._detector
        if read.kind is ReadKind.ABSENCE:
            return Dependence.FAILS if effect.is_removal else Dependence.VICTIM
        for own in detector.find_all_reads(test.node) if effect.is_removal else ():
            if own.is_required and not is_overwritten(detector, test, Reference(*own[:2])):
                return Dependence.VICTIM  # It raises KeyError after the leak.
        # Without HOME, a library or a child finds the same directory in the password database.
        is_home_removal = effect.is_removal and v.get_string(effect.resource.key) == "HOME"
        if is_home_removal and not detector.names_resource(read.node):
            return Dependence.NONE
        # The test needs the root, unless the leaking code may have created a file of that name.
        stem = read.root_path and os.path.basename(os.path.normpath(read.root_path)).split(".")[0]
        if stem and effect.words.isdisjoint((stem, "copytree")):
            return Dependence.VICTIM
        self._remaining_executions -= path.is_traceable
        if not path.is_traceable or self._remaining_executions < 0:
            return Dependence.UNKNOWN
        scenario = Scenario(effect.resource, test, shared_scope, path.nodes, effect.is_removal)
        return self._index.memoize(scenario, lambda: compare_executions(detector, scenario))

    def _is_overwritten(self, test: SuiteTest, path: CallPath, scope: Scope) -> bool:
        """Return whether the read ran before the leak, or follows a write by `test` or a setup."""
        detector, reader = self._detector, path.caller or Reference(test.node)
        if path.setup and not path.is_in_teardown and not scope.is_higher_than(path.scope):
            if path.setup in self._own_setups or not detector.may_write(path.setup):
                return path.setup in self._own_setups
            return is_overwritten(detector, test, reader, Scope.IMPORT)
        # A removal needs only some value, which a shared setup still provides after the fix.
        needs_any_value = path.read.kind is ReadKind.REMOVAL and not self._effect.is_removal
        writers = filter(detector.may_write, self._collection.find_setups(test))
        is_fresh = needs_any_value or all(map(self._follows_leak, writers))
        scope = Scope.PACKAGE if is_fresh else scope
        if reader.node is not test.node or (reader.line and not path.assumed_method):
            return is_overwritten(detector, test, reader, scope)
        # The test's line of this read is unknown, or is only that of a constructor call.
        is_covered = is_overwritten(detector, test, Reference(test.node), scope)
        return is_covered or (detector.may_write(test.node) and writes_first(detector, test))

    def _follows_leak(self, setup: OutlineNode) -> bool:
        """Return whether `setup` is not shared with a test that may run before the leak."""
        collection, function = self._collection, self._effect.function
        if collection.get_scope(setup) in (None, Scope.FUNCTION):
            return True
        if collection.is_automatic(setup) or setup in self._own_setups:
            return False
        users = [get_reference(user) for user, _ in self._index.iter_references(setup)]
        return len(users) == 1 or all(collection.is_earlier(function, user) for user in users)

    def _get_shared_scope(self, test: SuiteTest) -> Scope:
        """Return the lowest scope that `test` has in common with the leaking function."""
        path, names = self._effect.function
        if test.reference.path != path:
            return Scope.PACKAGE
        return Scope.CLASS if test.cls and test.reference.names[:-1] == names[:-1] else Scope.MODULE

    @cached_property
    def _own_test(self) -> SuiteTest | None:
        nodes = self._module.iter_all_nodes() if self._module else ()
        own = (node for node in nodes if get_reference(node) == self._effect.function)
        return next((SuiteTest(node, node.parent) for node in own), None)

    @cached_property
    def _own_setups(self) -> list[OutlineNode]:
        """The setups that run once around the leaking function."""
        setups = self._collection.find_setups(self._own_test) if self._own_test else []
        return list(filterfalse(self._collection.is_repeated, setups))

    def _has_temporary_default(self, test: SuiteTest) -> bool:
        """Return whether a `conftest.py` sets a temporary directory for the whole session."""
        conftests, detector = self._index.project.get_conftests(test.module.path), self._detector
        nodes = (node for module in conftests for node in module.outline_nodes)
        for node in filter(detector.has_write, filter(self._collection.runs_first, nodes)):
            words = {word for n in (node, *self._index.iter_used(node)) for word in n.facts.words}
            if words.intersection(_TEMPORARY_WORDS) and not words & {"home", "expanduser"}:
                example = self._index.memoize(("example", detector, node), lambda: test)
                return compare_values(detector, example, None).get(example.node, False)
        return False

    def format_test(self, affected: AffectedTest) -> tuple[str, str, int]:
        """Return the name, path and line of the test or teardown of `affected`."""
        test, path, _ = affected
        node = path.setup if path.setup and path.is_in_teardown else test.node
        role = "teardown" if node is path.setup else "doctest of"
        name = f"the {role} {node.qualified_name or 'the module'}"
        name = ".".join(test.reference.names) if self._collection.is_test(node) else name
        line = path.read.line if node is path.read.node else get_header_line(node)
        location = self._index.format_location(node.module.path, line)
        return f"{name} ({location})", node.module.path, line

    def _format_evidence(self, affected: AffectedTest) -> str:
        """Return how the test of `affected` reaches the read, and which step is only assumed."""
        path, read, index = affected.path, affected.path.read, self._index
        location = index.format_location(read.node.module.path, read.line)
        is_elsewhere = f"({location})" not in self.format_test(affected)[0]
        source = " at ".join(filter(None, [read.via, location if is_elsewhere else ""]))
        text = source and f" through {source}"
        under_test = [node for node in path.nodes if not index.is_test_code(node)]
        if node := under_test[-1] if under_test and path.is_dynamic else path.assumed_method:
            module = index.format_location(node.module.path)
            text += f", if it runs {node.qualified_name or f'the top level of {module}'}"
        return text

    def describe(self, affected: AffectedTest) -> UnsafeReason:
        resource, location = self._effect.resource, self._format_evidence(affected)
        test, path, line = self.format_test(affected)
        state, verb = ("removal of", "remove") if self._effect.is_removal else ("leaked", "set")
        advice = f"{verb} it in that test too" if resource.key else "use monkeypatch.chdir there"
        text = f"{test} may depend on the {state} {get_resource_name(resource)}{location}"
        reason = UnsafeReason(text, advice, kind="dependent-test")
        if affected.dependence is Dependence.MODIFIES:
            reason = describe_protective_leak(test, resource, location)
        return reason._replace(path=path, line=line, resource=resource)
