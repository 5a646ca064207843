"""Decide whether other tests behave the same once a leak is gone, whichever rewrite removes it."""

import ast
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import chain, islice, pairwise, product

from envlint._analysis.analysis import Analysis, analyze_module
from envlint._analysis.classification import StaticLeak
from envlint._base.noqa import NoqaComments
from envlint._base.rules import RuleCode
from envlint._fixes.checked_file import list_leaks
from envlint._fixes.safety.collected_tests import SuiteTest, TestCollection
from envlint._fixes.safety.dependent_tests import DependentTests, LeakEffect
from envlint._fixes.safety.leak_injection import SHELL_VARIABLES
from envlint._fixes.safety.order_dependence import Dependence
from envlint._fixes.safety.overwrites import compare_values
from envlint._fixes.safety.reaching_tests import get_detector, is_searchable
from envlint._fixes.safety.reads import ReadKind, find_dotenv_keys, list_with_setups
from envlint._fixes.safety.unsafe_reason import UnsafeReason, get_resource_name
from envlint._interpreter import values as v
from envlint._interpreter.entry_points import DefinitionRef, EntryPointRole, get_reference
from envlint._interpreter.state import Resource, ResourceKind, WriteKind
from envlint._library_specs.scopes import Scope
from envlint._library_specs.spec_types import AccessKind
from envlint._project.usage_index import (
    IncompleteSearchError,
    UsageIndex,
    get_header_line,
    get_words,
)
from envlint._syntax.facts import Facts, format_dotted_name, get_callee_last_name
from envlint._syntax.limits import NotAnalyzed
from envlint._syntax.modules import Module, OutlineNode
from envlint._syntax.operations import Site

_SKIP_WORDS = (
    *("skip", "skipif", "skipIf", "skipUnless", "skipTest", "SkipTest", "importorskip"),
    *("xfail", "expectedFailure"),
)
_SAVING_WORDS = ("environ", "getenv", "getcwd", "cwd", "abspath", "chdir")
_DIRECTORY_REMOVERS = ("TemporaryDirectory", "rmtree", "rmdir", "removedirs")
NEVER_RESTORED_CODES = (
    RuleCode.ENV_NOT_RESTORED,
    RuleCode.CWD_NOT_RESTORED,
    RuleCode.PUTENV_NOT_RESTORED,
)


class LeakRemovalCheck:
    """Checks the leaks that `analysis` found in one file against the tests in `index`.

    `requested_sites` are the writes that the user asked to fix, rather than suppressed.
    """

    def __init__(self, index: UsageIndex, analysis: Analysis, requested_sites: set[Site]) -> None:
        self._index, self._path, self._requested = index, analysis.module.path, requested_sites
        self._collection = TestCollection.get_shared(index)
        self._unconditional_leaks = {
            leak: [function.site.definition.outline_node for function in report.entered]
            for report in analysis.reports
            for leak in report.leaks
            if leak.resource in report.left_changed_when_passing and not leak.needs
        }
        """The leaks that a passing test makes in a clean shell, with the code that it executes."""
        self._find_dependent = cache(self._search_dependent)
        self._find_last_writer = cache(self._search_last_writer)
        self._find_first_test = cache(self._search_first_test)

    def find_unsafe_reason(self, leaks: Iterable[StaticLeak]) -> UnsafeReason | None:
        """Return the first reason against removing all of `leaks`, with the cheapest checks first.

        A leak that is conditional, or that another one hides, seldom has a dependent test, so its
        search takes longest.
        """
        checks: list[Callable[[StaticLeak], UnsafeReason | None]]
        checks = [self._find_dependent, self._find_exposed_write, self._find_deleted_directory]
        running = (leak for leak in leaks if not self._collection.is_skipped(_get_entry_node(leak)))
        ordered = sorted(running, key=lambda leak: bool(leak.needs or self._find_last_writer(leak)))
        for check, leak in product(checks, ordered):
            try:
                reason = check(leak)
            except IncompleteSearchError as error:
                name = get_resource_name(leak.resource)
                text = f"cannot find all tests that use the leaked {name}: {error}"
                reason = UnsafeReason(text, kind="limit")
            if reason:
                return reason._replace(resource=leak.resource)
        return None

    def _search_dependent(self, leak: StaticLeak) -> UnsafeReason | None:
        """Return the reason for a test that depends on the value that `leak` leaves."""
        is_effective = leak in self._unconditional_leaks or _may_skip_restore(leak)
        is_effective &= not _is_default_path(leak)
        # In a clean shell most removals change nothing, but they may hide the user's real value.
        if not is_effective and leak.code not in NEVER_RESTORED_CODES:
            return None
        is_removal = leak.verb is WriteKind.REMOVED
        is_effective |= is_removal and v.get_string(leak.resource.key) in SHELL_VARIABLES
        for resource in self._list_resources(leak):
            self._index.require_readable_files()
            search = DependentTests(self._index, self.describe_effect(leak, resource))
            for found in search.iter_affected(only_protected=not is_effective):
                is_dependent = is_effective and found.dependence is not Dependence.VICTIM
                needs_absence = is_removal and found.path.read.kind is ReadKind.ABSENCE
                if is_dependent or needs_absence or found.dependence is Dependence.MODIFIES:
                    return search.describe(found)
        return None

    def _list_resources(self, leak: StaticLeak) -> list[Resource]:
        """Return the resources that a read can name: the leaked one, or the keys of a dotenv."""
        if is_searchable(leak.resource):
            return [leak.resource]
        is_loaded = leak.verb is WriteKind.CALLED
        keys = find_dotenv_keys(self._index, _get_node(leak)) if is_loaded else []
        return [Resource(ResourceKind.VARIABLE, v.Const(key)) for key in keys]

    def describe_effect(self, leak: StaticLeak, resource: Resource) -> LeakEffect:
        """Return the effect of leaving `resource` changed where `leak` is made."""
        node, entered = _get_entry_node(leak), self._unconditional_leaks.get(leak, [])
        is_own = resource == leak.resource
        return LeakEffect(
            resource,
            get_reference(node),
            is_own and (leak.verb is WriteKind.REMOVED or (bool(entered) and _is_deleted(leak))),
            leak.entry_point.scope,
            self._find_first_test(leak),
            self._find_last_writer(leak) if is_own else None,
            frozenset().union(*map(get_words, [node, *entered] if resource.key is None else ())),
            is_deleted=not resource.key and self._deletes_directory(_get_node(leak)),
        )

    def _search_first_test(self, leak: StaticLeak) -> DefinitionRef | None:
        writer = _get_node(leak)
        path, names = get_reference(writer)
        module = self._index.layout.is_test_module(path) and self._index.project.get_module(path)
        if not module:
            return None
        is_test = writer is _get_entry_node(leak) and leak.entry_point.role is EntryPointRole.TEST
        classes = self._index.project.find_binders(module.outline_nodes, names[0])
        names = names if is_test else names[:-1]
        if not names or any(cls.is_class and self._index.find_subclasses(cls) for cls in classes):
            return None if any(self._index.iter_importers(module)) else DefinitionRef(path)
        return DefinitionRef(path, names)

    def _runs_before(self, leak: StaticLeak, node: OutlineNode) -> bool:
        """Return whether only one test makes `leak`, and certainly before the test `node`."""
        reference = get_reference(_get_entry_node(leak))
        are_tests = self._find_first_test(leak) == reference and self._collection.is_test(node)
        return are_tests and self._collection.is_earlier(reference, get_reference(node))

    def _search_last_writer(self, leak: StaticLeak) -> DefinitionRef | None:
        """Return the first later test in the file that always leaks the resource of `leak`."""
        own = _get_node(leak)
        for other in self._unconditional_leaks:
            node = _get_node(other)
            is_equivalent = other.resource == leak.resource and other.code in NEVER_RESTORED_CODES
            is_later = is_equivalent and node.module is own.module and node.start > own.start
            if is_later and self._runs_before(leak, node) and self._is_certain(other):
                return get_reference(node)
        return None

    def _is_certain(self, leak: StaticLeak) -> bool:
        """Return whether a test makes `leak` itself, once, and cannot skip it."""
        node, detector = _get_node(leak), get_detector(self._index, leak.resource)
        marks = self._index.project.find_binders(node.module.outline_nodes, "pytestmark")
        aliases = (used for used in self._index.iter_used(node) if not used.name)
        around = filter(None, [node, node.parent, *marks, *aliases])
        may_skip = any(outer.facts.words.intersection(_SKIP_WORDS) for outer in around)
        is_once = self._find_first_test(leak) == get_reference(node)
        if not is_once or may_skip or not detector.may_write(node):
            return False
        result = compare_values(detector, SuiteTest(node, node.parent), Scope.CLASS)
        return result.get(Scope.FUNCTION, False)

    def _find_exposed_write(self, leak: StaticLeak) -> UnsafeReason | None:
        """Return the reason if fixing `leak` lets an earlier write through to a later test.

        `os.environ["A"] = "x"; ...; del os.environ["A"]` is a cleaner: it also removes what an
        earlier test leaked. Its fix restores the previous value, which is that leak. A cleaner
        waits even for a leak that is about to be fixed, as its fix may be applied alone.
        """
        is_cleaner = _is_cleaner(leak)
        may_hide = is_cleaner or leak in self._unconditional_leaks
        writers = self._list_writers(leak) if may_hide else []
        if not any(self._may_precede(leak, writer) for writer in reversed(writers)):
            return None
        # Analyzing the writers costs less than a search, which only a cleaner has yet to make.
        earlier_leaks = partial(self._iter_earlier_leaks, leak, writers, lambda _: is_cleaner)
        if is_cleaner and not any(earlier_leaks()):
            return None
        effect = self.describe_effect(leak, leak.resource)._replace(is_removal=False)
        search = DependentTests(self._index, effect)
        victims = (test for test in search.iter_affected() if test.dependence is Dependence.VICTIM)
        for reader in islice(search.iter_affected() if is_cleaner else victims, 1):
            for earlier in earlier_leaks():
                name, test = get_resource_name(leak.resource), search.format_test(reader)[0]
                text = f"this code also hides the {name} that {earlier.reason} may leak"
                text += f", which a fix would expose to {test}"
                return earlier._replace(reason=text, kind="dependent-test")
        return None

    def _find_deleted_directory(self, leak: StaticLeak) -> UnsafeReason | None:
        """Return the reason if an earlier leak may make the `getcwd` in a fix of `leak` raise."""
        is_saved = leak.code in (RuleCode.RESTORE_SKIPPED, RuleCode.RESTORE_INCOMPLETE)
        if leak.resource.kind is not ResourceKind.DIRECTORY or is_saved:
            return None
        writers = filter(self._index.is_test_code, self._list_writers(leak))
        deleters = self._index.memoize(
            "deleters", lambda: [*filter(self._may_delete_directory, writers)]
        )

        # Of two such leaks in no certain order, shared code and then the first in the source wins.
        def get_order(node: OutlineNode) -> tuple[bool, str, int]:
            return self._index.layout.is_test_module(node.module.path), node.module.path, node.start

        order = get_order(_get_node(leak))
        for earlier in self._iter_earlier_leaks(leak, deleters, lambda n: get_order(n) < order):
            text = "may leave a deleted directory, where this fix would raise"
            return earlier._replace(reason=f"the leak at {earlier.reason} {text}")
        return None

    def _iter_removals(self, writer: OutlineNode) -> Iterator[tuple[OutlineNode, ast.expr]]:
        """Yield the argument of each removal of a directory by `writer` or by one of its setups."""
        for node in [writer, *self._collection.find_setups(SuiteTest(writer, writer.parent))]:
            calls = node.facts.calls if any(map(node.may_contain, _DIRECTORY_REMOVERS)) else ()
            # A remover is called, or is the first argument of a call such as `addCleanup`.
            pairs = (pairwise([call.func, *call.args[:2], call]) for call in calls)
            for function, path in chain.from_iterable(pairs):
                if get_callee_last_name(function) in _DIRECTORY_REMOVERS:
                    yield node, path

    def _may_delete_directory(self, writer: OutlineNode) -> bool:
        """Return whether the test code `writer` or its setup may remove the new directory."""
        for _, path in self._iter_removals(writer):
            entry = max((call.lineno for call in writer.facts.find_calls("chdir")), default=0)
            # A path with a string that the code first uses after `chdir` is another directory.
            earlier = {c.value for c in writer.facts.find_nodes(ast.Constant) if c.lineno <= entry}
            if (writer.facts.strings - earlier).isdisjoint(Facts(path).strings):
                return True
        return False

    def _deletes_directory(self, writer: OutlineNode) -> bool:
        """Return whether `writer` or its setup removes the very directory that `writer` enters."""
        entered = Facts(*writer.facts.find_calls("chdir")).attribute_chains
        for node, path in self._iter_removals(writer):
            names = entered if node is writer or node.parent else frozenset()
            if node.fixture and node.fixture.name in entered:
                names = Facts(*node.facts.find_nodes(ast.Yield, ast.Return)).attribute_chains
            name = format_dotted_name(path).removesuffix(".rmdir()")
            if name in names or (names and "TemporaryDirectory" in node.facts.words):
                return True
        return False

    def _list_writers(self, leak: StaticLeak) -> list[OutlineNode]:
        """Return the definitions that may set the resource of `leak` for good, last file first."""
        is_named = is_searchable(leak.resource)
        return get_detector(self._index, leak.resource).persistent_writers if is_named else []

    def _may_precede(self, leak: StaticLeak, writer: OutlineNode) -> bool:
        """Return whether `writer` is other code than that of `leak`, and may run before it."""
        # The analysis of `leak` has already taken a session-wide value into account.
        if not writer.name and writer.module in self._index.project.get_conftests(self._path):
            return False
        is_own = get_reference(writer) == get_reference(_get_node(leak))
        return not is_own and not self._runs_before(leak, writer)

    def _iter_earlier_leaks(
        self, leak: StaticLeak, writers: Iterable[OutlineNode], waits: Callable[[OutlineNode], bool]
    ) -> Iterator[UnsafeReason]:
        """Yield each leak by `writers` that `--fix` leaves or that `leak` `waits` for.

        The text of each result is only the location of that leak.
        """
        for writer in filter(partial(self._may_precede, leak), writers):
            path, facts = writer.module.path, writer.facts
            lines = [facts.get_line_number(a.accessor) for a in writer.accesses if a.is_write]
            lines = lines or [get_header_line(writer)]
            is_checked = writer.name and self._index.is_test_code(writer)
            if check := is_checked and self._check_file(writer.module):
                leaks = check._iter_leaks(writer, leak.resource)
                leaks = leaks if waits(writer) else filter(check._remains, leaks)
                lines = list(map(_get_line, leaks))
            for line in lines:
                location = self._index.format_location(path, line)
                yield UnsafeReason(location, "fix that leak first", path=path, line=line)

    def _iter_leaks(self, writer: OutlineNode, resource: Resource) -> Iterator[StaticLeak]:
        """Yield the leaks by which `writer` leaves `resource` set in a passing run."""
        for leak in self._unconditional_leaks:
            is_own = get_reference(_get_node(leak)) == get_reference(writer)
            if is_own and leak.verb is not WriteKind.REMOVED and not _is_deleted(leak):
                yield from (leak for each in self._list_resources(leak) if each.key == resource.key)

    def _remains(self, leak: StaticLeak) -> bool:
        return leak.site not in self._requested or self._find_dependent(leak) is not None

    def _check_file(self, module: Module) -> LeakRemovalCheck | None:
        """Return the check of the leaks in `module`, or None if that file cannot be analyzed."""
        if module.path == self._path:
            return self
        return self._index.memoize(("analysis", module), lambda: _analyze_file(self._index, module))


def _analyze_file(index: UsageIndex, module: Module) -> LeakRemovalCheck | None:
    with suppress(NotAnalyzed):
        analysis = analyze_module(module, index.layout, index.files, shortcuts=True)
        leaks, noqa = list_leaks(*analysis.reports), NoqaComments(module.source)
        sites = {leak.site for leak in leaks if not noqa.is_suppressed(_get_line(leak), leak.code)}
        return LeakRemovalCheck(index, analysis, sites)
    return None


def _get_line(leak: StaticLeak) -> int:
    return leak.site.definition.get_span(leak.site.node).line


def _get_node(leak: StaticLeak) -> OutlineNode:
    return leak.site.definition.outline_node


def _get_entry_node(leak: StaticLeak) -> OutlineNode:
    """Return the test, fixture or setup that is responsible for `leak`."""
    return (leak.entry_point.function or leak).site.definition.outline_node


def _may_skip_restore(leak: StaticLeak) -> bool:
    """Return whether a skip or an expected failure may bypass the restore in a passing run."""
    for node in {_get_node(leak), _get_entry_node(leak)} if leak.restore else ():
        marks = {get_callee_last_name(mark) for mark in node.facts.decorators}
        lines = map(node.facts.get_line_number, node.facts.find_calls(*_SKIP_WORDS))
        start = _get_line(leak) if node is _get_node(leak) else get_header_line(node)
        if marks & {"xfail", "expectedFailure"} or max(lines, default=0) > start:
            return leak.needs == "failure"
    return False


def _is_default_path(leak: StaticLeak) -> bool:
    """Return whether `leak` is a `setdefault` of PATH, which every shell has already set."""
    facts = _get_node(leak).facts
    lines = map(facts.get_line_number, facts.find_calls("setdefault"))
    return v.get_string(leak.resource.key) == "PATH" and _get_line(leak) in lines


def _has_saved_value(leak: StaticLeak) -> bool:
    """Return whether the write or restore of `leak`, or their class's setups, save a value."""
    nodes = [site.definition.outline_node for site in (leak.site, leak.restore) if site]
    users = (user for node in nodes for user in list_with_setups(node))
    values = (value for user in users for _, value in user.facts.assignments)
    return not Facts(*values).words.isdisjoint(_SAVING_WORDS)


def _is_deleted(leak: StaticLeak) -> bool:
    """Return whether the old restore of `leak` always removes the variable."""
    accesses = leak.restore.definition.outline_node.accesses if leak.restore else []
    removed = {access.variable for access in accesses if access.action is AccessKind.DELETE}
    return bool(removed & {None, v.get_string(leak.resource.key)}) and not _has_saved_value(leak)


def _is_cleaner(leak: StaticLeak) -> bool:
    """Return whether the code of `leak` ends by resetting the resource, whatever it was before."""
    if leak.verb is not WriteKind.REMOVED and leak.code == RuleCode.RESTORE_SKIPPED:
        return not _has_saved_value(leak)
    return leak.verb is WriteKind.REMOVED or (leak.restore is not None and leak.leaks_when_set)
