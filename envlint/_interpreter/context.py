"""The state that all executions of one file check share."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

from envlint._base.variables import normalize_name
from envlint._interpreter.values import (
    ClassValue,
    HeapObject,
    NameScope,
    ObjectKind,
    Unknown,
    Value,
    get_string,
)
from envlint._project.call_graph import CallGraph
from envlint._project.project import Project
from envlint._project.suite import SuiteIndex
from envlint._settings.model import SessionVariable
from envlint._syntax import operations as ir
from envlint._syntax.lowering import get_parsed_definition
from envlint._syntax.modules import Module, OutlineNode


class InterpreterContext:
    """The project, the file being checked (`target`), and the tables of interned values.

    Executions share the tables, so that an unknown or an object has the same identity in each.
    """

    def __init__(
        self,
        project: Project,
        target: Module,
        *,
        shortcuts: bool,
        summaries: CallGraph | None = None,
        traces_patches: bool = False,
        overlapping_nodes: Sequence[OutlineNode] = (),
    ) -> None:
        self.project, self.target, self.shortcuts = project, target, shortcuts
        self.settings = project.settings
        self.library_specs = project.layout.known
        self.traces_patches = traces_patches
        """Whether to trace managed patches too, as planning or verifying a fix requires."""
        self.call_graph = summaries or CallGraph(project)
        self.suite = SuiteIndex(project)
        self.unknowns: dict[Hashable, Unknown] = {}
        self.objects: dict[Hashable, HeapObject] = {}
        self.persistent_objects: set[HeapObject] = set()
        """The objects that the test runner creates, which exist on every path."""
        self.scopes: dict[Hashable, NameScope] = {}
        self.shared_members: dict[tuple[NameScope, str], Value | None] = {}
        """The `Execution.shared_members` of the search for leaks."""
        self.resolution_orders: dict[ClassValue, list[Value]] = {}
        self.observed_writer_calls: set[ir.Site] = set()
        """The calls of known writers in which the writer's own code made a write."""
        self.called_stubs: set[tuple[ir.Function | None, ir.Function | None]] = set()
        """Pairs of a stub and the entry point in which interpreted code calls that stub."""
        self.overlapping_nodes = overlapping_nodes
        """The nodes whose self-restoring patches are traced, as they may end in the wrong order."""
        self.guard_candidates: dict[Hashable, dict[str, Any]] = {}
        """The fixtures that a computed `getfixturevalue` may request; see `dynamic_fixtures.py`."""
        self.is_neutral_function: Callable[[OutlineNode], bool] = lambda _: False
        """Whether the summary of a function in another file lets a search skip its calls."""
        self.step_count = 0
        """The steps taken for the current owner, over all its resources."""
        empty_definition = get_parsed_definition(OutlineNode(target, None, 0, 0, 0))
        self.runner_site = ir.Site(empty_definition, empty_definition.tree)
        """A placeholder location for the operations of the test runner itself."""

    def get_module_scope(self, module: Module) -> NameScope:
        if module not in self.scopes:
            self.scopes[module] = NameScope(module, outline_nodes=module.outline_nodes)
        return self.scopes[module]

    def get_persistent_object(
        self, kind: ObjectKind, name: Hashable, cls: ClassValue | None = None
    ) -> HeapObject:
        if (kind, name) not in self.objects:
            self.objects[kind, name] = HeapObject(kind, cls)
            self.persistent_objects.add(self.objects[kind, name])
        return self.objects[kind, name]

    def may_access_resource(self, function: ir.Function) -> bool:
        return self.call_graph.may_access_resource(function.site.definition.outline_node)

    @cached_property
    def has_chdir_method(self) -> bool:
        """Whether any class of the project defines a method named `chdir`."""
        modules = filter(
            None, map(self.project.get_module, self.project.files.find_containing_anywhere("chdir"))
        )
        outline_nodes = (
            outline_node
            for module in modules
            for outline_node in module.find_nodes_with_word("chdir")
        )
        return any(
            outline_node.parent and outline_node.name == "chdir" for outline_node in outline_nodes
        )

    def find_session_variable(self, key: Value | None) -> SessionVariable | None:
        """Return what a plugin such as pytest-env is configured to do to the variable `key`."""
        name = get_string(key)
        return self._session_variables.get(normalize_name(name)) if name else None

    @cached_property
    def _session_variables(self) -> dict[str, SessionVariable]:
        variables = self.settings.pytest.session_variables
        return {normalize_name(variable.name): variable for variable in variables}

    def is_test_code(self, path: str) -> bool:
        return self.project.may_be_test_code(path)
