"""The immutable input of a rewrite."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property, partial

from envlint._analysis.classification import StaticLeak
from envlint._fixes.candidate_fix import CandidateFix
from envlint._fixes.checked_file import CheckedFile
from envlint._fixes.editing.definition import EditableFunction, SourceStatement
from envlint._fixes.editing.edit_buffer import UnfixableError
from envlint._fixes.external_wrappers import find_external_decorators
from envlint._fixes.fix_targets import FixTarget, is_entry_function, is_faulty_restore
from envlint._fixes.rewrites import write_context
from envlint._interpreter.entry_points import EntryPoint, EntryPointRole, UnittestStatus
from envlint._interpreter.state import Resource, ResourceKind, WriteKind
from envlint._library_specs.scopes import Scope
from envlint._lifecycle.planning import XUNIT_PAIRS
from envlint._syntax.accesses import find_accesses
from envlint._syntax.modules import OutlineNode

type FixProposer = Callable[[Rewrite], CandidateFix]
TEARDOWNS_BY_SETUP = {
    **{name: pair.teardown_names for pair in XUNIT_PAIRS for name in pair.setup_names},
    "setup_module": ("teardown_module", "tearDownModule"),
    "setUp": ("tearDown",),
    "asyncSetUp": ("asyncTearDown", "tearDown"),
    "__enter__": ("__exit__",),
}
"""The teardowns that match each setup. The first is the name for a new one."""


class FunctionKind(Enum):
    """What calls the function that is rewritten."""

    TEST = auto()
    FIXTURE = auto()
    SETUP = auto()
    """A setup or teardown function, or the `__enter__` of a class with an `__exit__`."""
    CONTEXT_MANAGER = auto()
    """A generator with the `contextmanager` decorator."""
    HELPER = auto()
    """A function that test code calls. It may also be a test."""


@dataclass(frozen=True, eq=False)
class Rewrite:
    """A request to fix `leaks`, which belong to `target`, by adding a guard to `function`.

    `function`, in `file`, either makes the leaking writes or calls the code that does.
    """

    target: FixTarget
    function: EditableFunction
    file: CheckedFile
    leaks: list[StaticLeak]
    removes_restores: bool = True
    """Whether to delete the existing restores that the guard makes redundant."""
    uses_snapshot: bool = True
    """Whether a standard-library guard restores all variables, not only the leaked ones."""

    @staticmethod
    def from_target(target: FixTarget) -> Rewrite:
        assert target.function
        # A run does not show which existing statements are restores.
        is_static = not target.observed_leaks
        return Rewrite(target, target.function, target.file, target.leaks, is_static)

    @staticmethod
    def merge(rewrites: list[Rewrite]) -> Rewrite:
        """Return the first of `rewrites` with the leaks of all."""
        return replace(rewrites[0], leaks=[leak for other in rewrites for leak in other.leaks])

    @property
    def is_observed(self) -> bool:
        """Whether a run found the leaks, so that the analysis cannot verify the fix."""
        return bool(self.target.observed_leaks)

    @property
    def has_own_writes(self) -> bool:
        """Whether the leaking writes are in `function`, and not in code that it calls."""
        return self.function is self.target.function and not self.is_observed

    @property
    def resources(self) -> list[Resource]:
        return [leak.resource for leak in self.leaks]

    @cached_property
    def unittest_statuses(self) -> set[UnittestStatus]:
        return {leak.entry_point.unittest_status for leak in self.leaks}

    @property
    def is_test_case(self) -> bool:
        """Whether the leaking code runs only in `TestCase` classes."""
        return self.unittest_statuses == {UnittestStatus.YES}

    @property
    def scopes(self) -> set[Scope]:
        return {leak.entry_point.scope for leak in self.leaks}

    @property
    def is_function_scoped(self) -> bool:
        return self.scopes == {Scope.FUNCTION}

    @cached_property
    def roles(self) -> set[EntryPointRole | None]:
        """The role of `function` for each entry point; None where it is only a helper."""
        return set(map(self._get_role, {leak.entry_point for leak in self.leaks}))

    def _get_role(self, entry_point: EntryPoint) -> EntryPointRole | None:
        function, role, called = self.function, entry_point.role, entry_point.function
        is_super_call = role is EntryPointRole.SETUP and called and called.name == function.name
        if is_super_call or is_entry_function(entry_point, function):
            return role
        # A function that a fixture returns writes within the scope of that fixture.
        fixture, writes = function.outline_node.fixture, set(self.target.write_statements)
        is_nested = writes.isdisjoint(function.own_statements)
        is_factory = is_nested and fixture and fixture.scope == Scope.FUNCTION
        return EntryPointRole.FIXTURE if is_factory else None

    @cached_property
    def kind(self) -> FunctionKind:
        function, roles = self.function, self.roles
        if function.is_context_manager:
            return FunctionKind.CONTEXT_MANAGER
        if function.name == "__enter__" and self.teardown:
            return FunctionKind.SETUP
        if EntryPointRole.TEST in roles and roles <= {EntryPointRole.TEST, None}:
            # A test whose callers do nothing after the call can still restore at its own end.
            is_last = self.is_observed or self.file.is_only_called_last(function.name)
            return FunctionKind.TEST if is_last else FunctionKind.HELPER
        if roles == {EntryPointRole.FIXTURE}:
            return FunctionKind.FIXTURE
        return FunctionKind.HELPER if None in roles else FunctionKind.SETUP

    @property
    def is_helper(self) -> bool:
        """Whether test code, and not the test runner, calls the function."""
        is_called = self.kind in (FunctionKind.HELPER, FunctionKind.CONTEXT_MANAGER)
        return is_called or self.function.name == "__enter__"

    @property
    def is_paired_setup(self) -> bool:
        """Whether the function is a setup with a matching teardown, existing or not."""
        return self.kind is FunctionKind.SETUP and self.function.name in TEARDOWNS_BY_SETUP

    @cached_property
    def may_use_pytest(self) -> bool:
        """Whether only pytest runs the function, so that a fix may use pytest."""
        file, statuses = self.file, self.unittest_statuses
        if self.kind is FunctionKind.FIXTURE or (file.imports_pytest and self.is_helper):
            return True
        if UnittestStatus.YES in statuses or file.imports_pytest:
            return UnittestStatus.YES not in statuses
        if file.is_nose_only or file.is_script or (self.is_helper and file.has_test_case):
            return False
        is_plain = statuses == {UnittestStatus.NO} and self.target.roles != {EntryPointRole.MANAGER}
        return is_plain or file.project.settings.pytest.configured

    @property
    def may_request_fixtures(self) -> bool:
        """Whether pytest supplies the parameters of the function wherever it runs."""
        function, file = self.function, self.file
        if not self.may_use_pytest or find_external_decorators(function):
            return False
        if self.kind is not FunctionKind.TEST or file.count_references(function.name):
            return self.kind is FunctionKind.FIXTURE
        if file.is_script and len(function.parameters) == bool(function.receiver):
            return False  # The script may discover and call its tests without pytest.
        is_inherited = file.importers and {cls.module for cls in self.subclasses} - {file.module}
        is_plain = self.unittest_statuses == {UnittestStatus.NO} and not is_inherited
        return is_plain or (len(function.parameters) > 1 and not function.decorator_names)

    @property
    def may_have_pytest_tests(self) -> bool:
        """Whether the function may run for a test that is not in a `TestCase`."""
        if self.function.name == "setUpModule":
            return any(node.name.startswith("test") for node in self.file.module.outline_nodes)
        return not self.is_test_case and self.function.name not in ("setUp", "setUpClass")

    @cached_property
    def can_add_cleanup(self) -> bool:
        """Whether the function is a `TestCase` method whose cleanups are certain to run."""
        function, find_hierarchy = self.function, self.file.resolver.find_class_hierarchy
        has_cleanups = self.is_test_case and function.receiver and len(self.scopes) == 1
        is_too_late = function.is_context_manager or function.is_teardown or function.name == "run"
        if not has_cleanups or is_too_late or EntryPointRole.FIXTURE in self.roles:
            return False
        # In a helper, `self` may be an object that the test uses, and not the running test.
        own_class = None if function.statement.parent else function.outline_node.parent
        is_running = (cls and own_class in find_hierarchy(cls) for cls in self.target.test_classes)
        return None not in self.roles or all(is_running)

    def find_sibling(self, *names: str) -> EditableFunction | None:
        """Return the first function with one of `names` in the class or module of `function`."""
        return self.file.find_member(self.function.outline_node.parent, *names)

    @cached_property
    def teardown(self) -> EditableFunction | None:
        """The teardown that matches `function`, if that is a setup function."""
        return self.find_sibling(*TEARDOWNS_BY_SETUP.get(self.function.name, ()))

    @cached_property
    def _own_leaks(self) -> dict[StaticLeak, SourceStatement]:
        own = (leak for leak in self.leaks if self.function.contains_site(leak.site))
        return {leak: self.file.get_statement(leak.site) for leak in own}

    @cached_property
    def copy_restores(self) -> set[SourceStatement]:
        """The leaking statements of the form `os.environ = saved_copy`."""
        is_copy_restore = partial(write_context.is_restore_from_copy, self.function)
        return set(filter(is_copy_restore, self._own_leaks.values()))

    @cached_property
    def patches(self) -> list[StaticLeak]:
        """The leaks of patchers that are never stopped."""
        return [leak for leak in self.leaks if leak.verb is WriteKind.PATCHED]

    @property
    def is_misordered(self) -> bool:
        """Whether a patch is undone after an outer patch of the same resource."""
        return any(leak.verb is WriteKind.MISORDERED for leak in self.leaks)

    @cached_property
    def _guarded_leaks(self) -> list[StaticLeak]:
        leaks = (leak for leak in self.leaks if leak.verb is not WriteKind.PATCHED)
        return [leak for leak in leaks if self._own_leaks.get(leak) not in self.copy_restores]

    @cached_property
    def writes(self) -> list[StaticLeak]:
        """The leaks in `function` itself, except for patches and faulty restores."""
        own_leaks = filter(self._own_leaks.get, self._guarded_leaks)
        return [leak for leak in own_leaks if not is_faulty_restore(leak)]

    @cached_property
    def guarded_kinds(self) -> set[ResourceKind]:
        """What the guard must restore, apart from `patches`. `putenv` counts as a variable."""
        resources = [leak.resource for leak in self._guarded_leaks]
        kinds = {ResourceKind.VARIABLE if resource.key else resource.kind for resource in resources}
        return kinds | {ResourceKind.VARIABLE} if self.copy_restores else kinds

    @property
    def has_variables(self) -> bool:
        return ResourceKind.VARIABLE in self.guarded_kinds

    @property
    def has_only_variables(self) -> bool:
        return self.guarded_kinds == {ResourceKind.VARIABLE}

    @property
    def has_putenv(self) -> bool:
        return any(resource.kind is ResourceKind.PUTENV for resource in self.resources)

    @property
    def needs_snapshot(self) -> bool:
        return self.has_variables and self.uses_snapshot

    @property
    def subclasses(self) -> list[OutlineNode]:
        return self.file.find_subclasses(self.function.outline_node.parent)

    def find_leak_statement(self, leak: StaticLeak) -> SourceStatement:
        """Return the direct child of the body with `leak`'s write; the first for a callee's."""
        write = self._own_leaks.get(leak)
        return self.function.get_path(write)[0] if write else self.function.first_statement

    @cached_property
    def first_write(self) -> SourceStatement:
        return min(map(self.find_leak_statement, self.leaks), key=lambda statement: statement.span)

    @cached_property
    def earlier_writer(self) -> SourceStatement | None:
        """A statement before `first_write` in which code under test may set a leaked variable."""
        earlier = self.function.body[: self.function.body.index(self.first_write)]
        return write_context.find_first_writer(self.target, self.file, self.function, earlier)

    @property
    def guard_position(self) -> SourceStatement:
        """The statement before which a standard-library guard must start.

        That is the first one that accesses the state, so that the guard also covers existing saves
        and restores.
        """
        body, first = self.function.body, self.earlier_writer or self.first_write
        accessing = (other for other in body[: body.index(first)] if find_accesses(other.facts))
        return next(accessing, first)

    @property
    def cleanup_registrar(self) -> str:
        """`self.addCleanup` or `cls.addClassCleanup`, whichever matches the scope of the leaks."""
        function, is_class_scoped = self.function, self.scopes == {Scope.CLASS}
        if not function.receiver or is_class_scoped != ("classmethod" in function.decorator_names):
            raise UnfixableError("restore it in the caller, with a cleanup")
        if is_class_scoped and self.file.source.style.oldest_python < (3, 8):
            raise UnfixableError("addClassCleanup needs Python 3.8; restore it in tearDownClass")
        for caller in () if is_class_scoped else self.file.find_nodes_naming("doCleanups"):
            if caller.name.startswith("test") and caller.parent is function.outline_node.parent:
                raise UnfixableError("a test calls doCleanups early; restore the value in tearDown")
        return f"{function.receiver}.{'addClassCleanup' if is_class_scoped else 'addCleanup'}"
