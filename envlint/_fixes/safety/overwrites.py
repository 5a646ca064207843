"""Find the code that runs with the same value of a resource, whatever an earlier test leaked.

    old = os.getcwd()       # exposed
    os.chdir(tmp_path)
    open("a")               # overwritten
    os.chdir(old)
    open("b")               # exposed

The interpreter executes a definition twice, with a different leak each time. A location is
overwritten if it has the same values in both. Anything else is exposed, also what is not executed.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from functools import partial

import libcst as cst

from envlint._fixes.safety.collected_tests import SuiteTest, TestCollection, is_in_teardown
from envlint._fixes.safety.leak_injection import LEAKED, LeakInterpreter, Scenario
from envlint._fixes.safety.reads import ReadDetector
from envlint._library_specs.name_heuristics import may_call_project_code
from envlint._library_specs.scopes import Scope
from envlint._project.usage_index import Reference
from envlint._syntax.facts import get_callee_name
from envlint._syntax.limits import NotAnalyzed
from envlint._syntax.modules import OutlineNode
from envlint._syntax.operations import Site

_PLAIN_FIXTURES = {"monkeypatch", "mocker", "tmp_path", "tmp_path_factory", "tmpdir"}

type _Overwritten = dict[Hashable, bool]
"""Whether each key of `LeakInterpreter.values` is overwritten."""


def compare_values(
    detector: ReadDetector, test: SuiteTest, scope: Scope | None, *nodes: OutlineNode
) -> _Overwritten:
    """Execute `test` after each of two leaks. The parameters are those of `Scenario`."""
    scenario = Scenario(detector.resource, test, scope, nodes)

    def compare_runs() -> _Overwritten:
        with suppress(NotAnalyzed):
            run = LeakInterpreter(detector, scenario, LEAKED)
            if detector.variable and not run.has_read_leak:  # No other value can depend on it.
                return {key: LEAKED not in values for key, values in run.values.items()}
            other = LeakInterpreter(detector, scenario, scenario.other_leak)
            return {key: run.values[key] == other.values[key] for key in run.values | other.values}
        return {}

    return detector.index.memoize(("values", scenario), compare_runs)


def is_overwritten(
    detector: ReadDetector, test: SuiteTest, reader: Reference, scope: Scope = Scope.CLASS
) -> bool:
    """Return whether `test` has replaced a leak by another test of `scope` when `reader` runs.

    `reader` is in `test` or in one of its setups. Its line 0 stands for every line.
    """
    nodes = [] if reader.node is test.node else [reader.node]
    has_own_write = detector.may_write(test.node) and not nodes
    if key := _get_sharing_key(detector, test, reader):
        # A test with its own write may use the result of another, but cannot stand for one.
        examples = detector.index.memoize(("examples", detector), dict[Hashable, SuiteTest])
        example = examples.get(key, test) if has_own_write else examples.setdefault(key, test)
        if not nodes and compare_values(detector, example, scope).get(example.node):
            return True
        test = test if has_own_write else example
    is_executed = bool(key or detector.may_write(test.node))
    return is_executed and _is_line_overwritten(
        compare_values(detector, test, scope, *nodes), *reader
    )


def is_overwritten_in_helper(detector: ReadDetector, helper: OutlineNode, line: int) -> bool:
    """Return whether the function `helper` has replaced any leak at `line`, whatever calls it."""
    # In isolation, the undo of a patch from its caller would have no effect.
    is_writer = helper.is_function and detector.may_write(helper)
    if not is_writer or detector.may_change(helper, only_undo=True):
        return False
    result = compare_values(detector, SuiteTest(helper, helper.parent), None)
    return _is_line_overwritten(result, helper, line)


def _get_sharing_key(detector: ReadDetector, test: SuiteTest, reader: Reference) -> Hashable:
    """Return a key that is equal for tests whose setups write alike; None if no setup writes."""
    setups = TestCollection.get_shared(detector.index).find_setups(test)
    if not (writers := {setup.name for setup in setups if detector.may_write(setup)}):
        return None
    # Another write is an undo only if a setup has saved a value for it.
    is_saved = any(not a.is_write for setup in setups for a in detector.find_accesses(setup))
    may_undo = partial(detector.may_change, only_undo=not is_saved)
    is_setup = reader.node is not test.node
    nodes = setups if is_setup and not is_in_teardown(*reader) else [*setups, test.node]
    # A write may depend on `self`, `request` or another fixture, and a mark may replace a fixture.
    marks = test.node.module.text[test.node.start : test.node.header_start]
    parameters = {
        name for setup in setups if setup.name in writers for name in setup.facts.parameters
    }
    is_fixed = parameters <= _PLAIN_FIXTURES and not any(name in marks for name in writers)
    changes = tuple(node for node in nodes if node.name in writers or may_undo(node))
    return changes, is_setup and reader.node, is_fixed or (test.module, test.cls, marks)


def _is_line_overwritten(result: _Overwritten, node: OutlineNode, line: int) -> bool:
    """Return whether `result` shows `line` of `node`, or for 0 every line, to be overwritten."""
    later = []
    for key, is_equal in result.items():
        if isinstance(key, Site) and key.definition.outline_node is node:
            span = key.definition.get_span(key.node)
            is_later = span.end_line >= line and not isinstance(key.node, cst.FunctionDef)
            later += [(max(span.line, line), is_equal)] if is_later else []
    # Each write has a site, so a line without one has the values of the next site.
    return min(later, default=(line, False))[1] if line else result.get(node, False)


def writes_first(detector: ReadDetector, test: SuiteTest) -> bool:
    """Return whether `test` sets the resource before it may read it, also by a call."""

    def is_covered(helper: OutlineNode) -> bool:
        lines = _iter_reading_lines(detector, helper, lambda _: False)
        return not helper.is_class and all(
            map(partial(is_overwritten_in_helper, detector, helper), lines)
        )

    lines = _iter_reading_lines(detector, test.node, is_covered)
    return all(is_overwritten(detector, test, Reference(test.node, line)) for line in lines)


def _iter_reading_lines(
    detector: ReadDetector, node: OutlineNode, is_covered: Callable[[OutlineNode], bool]
) -> Iterator[int]:
    """Yield the lines of `node` that may read, except through a helper that `is_covered`."""
    yield from (read.line for read in detector.find_all_reads(node))
    accessors = {access.accessor for access in node.accesses}
    for call in (call for call in node.facts.calls if call.func not in accessors):
        callees = detector.resolver.find_definitions(node, get_callee_name(call))
        name = detector.get_library_name(node, call)
        may_read = name != "builtins.str" and may_call_project_code(name)
        if callees and all(map(detector.index.is_test_code, callees)):
            may_read = not all(map(is_covered, filter(detector.may_reach_read, callees)))
        if may_read:
            yield node.facts.get_line_number(call)
