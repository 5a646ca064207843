"""One version of a file that a fix may edit, with queries about how its names are used."""

import ast
from collections.abc import Collection, Iterator
from functools import cache, cached_property, lru_cache, partial

import libcst as cst

from envlint._analysis.analysis import Analysis, Tracer, analyze_module
from envlint._analysis.classification import StaticLeak
from envlint._analysis.messages import AttributedFinding
from envlint._analysis.tracing import OwnerReport
from envlint._fixes.editing.definition import (
    BASES_WITHOUT_HOOKS,
    EditableDefinition,
    EditableFunction,
    SourceStatement,
)
from envlint._fixes.editing.import_block import ImportBlock
from envlint._fixes.editing.imports import FileImports
from envlint._fixes.editing.source_lines import SourceLines
from envlint._fixes.visible_fixtures import VisibleFixtures
from envlint._interpreter import values as v
from envlint._interpreter.context import InterpreterContext
from envlint._library_specs.lookup import get_last_name
from envlint._lifecycle.collection import is_test
from envlint._project.project import Project
from envlint._project.write_names import Aliases
from envlint._syntax.facts import Facts, get_callee_last_name
from envlint._syntax.lowering import get_parsed_definition
from envlint._syntax.modules import Module, OutlineNode
from envlint._syntax.operations import Site
from envlint._syntax.parsed_definition import ParsedDefinition

_PLAIN_BASES = (*BASES_WITHOUT_HOOKS, "twisted.trial.unittest.TestCase", "django.test.TestCase")
"""The library classes whose `setUp` and `tearDown` do nothing."""
_CACHED_ANALYSIS_COUNT = 2
"""Each candidate has a fixed version, and may be compared with the same original one."""
type FixedModules = dict[Module, Module]
"""Map each file that the candidates edit to its fixed version."""


def create_empty_analysis(project: Project, module: Module) -> Analysis:
    """Add `module` to `project`, and return an analysis of it that has executed no test."""
    project.add_checked_module(module)
    return Analysis(Tracer(InterpreterContext(project, module, shortcuts=True)), [])


def list_leaks(*reports: OwnerReport) -> list[StaticLeak]:
    """Return the leaks of `reports` in every file."""
    return [leak for report in reports for leak in (*report.leaks, *report.cross_file_leaks)]


def get_entered_nodes(*reports: OwnerReport) -> list[OutlineNode]:
    """Return the definitions that the owners of `reports` execute."""
    sites = (function.site for report in reports for function in report.entered)
    return list(dict.fromkeys(site.definition.outline_node for site in sites))


class CheckedFile:
    """The analysis, source lines, imports and fixtures that all fix targets in a file share."""

    def __init__(
        self,
        analysis: Analysis,
        findings: Collection[AttributedFinding] = (),
        module: Module | None = None,
        aliases: Aliases | None = None,
    ) -> None:
        """Wrap the file that `analysis` analyzed, with the `findings` that are to be fixed.

        `module` selects a different file, which a fix for the analyzed file needs to edit.
        `aliases` are those with which the file was analyzed.
        """
        self.requested_sites = {leak.site for finding in findings for leak in finding.leaks}
        """The writes that are to be fixed: not those under `noqa` or in a baseline."""
        self.analysis, self.module = analysis, module or analysis.module
        self.context = analysis.tracer.context
        self.project, self.resolver = self.context.project, self.context.call_graph.resolver
        self.may_access_resources = self.context.call_graph.may_access_resource
        self.is_test = partial(is_test, self.project.settings.pytest)
        self.source = SourceLines(self.module, self.project.settings.style)
        self.imports = FileImports(self.source, self.resolver)
        self.import_block = ImportBlock(self.source, self.project)
        self.fixtures = VisibleFixtures(self.module, self.project)
        self._aliases, self.analyze = aliases, lru_cache(_CACHED_ANALYSIS_COUNT)(self._analyze)
        self._create_other_file = cache(partial(CheckedFile, analysis, ()))
        self.get_definition = cache(partial(EditableDefinition, self.source, self.resolver))
        self.count_references = cache(self._count_references)
        self.reports_by_definition: dict[ParsedDefinition, list[OwnerReport]] = {}
        for report in analysis.reports:
            sites = (touch.site for touches in report.touched.values() for touch in touches)
            for definition in {site.definition for site in sites}:
                self.reports_by_definition.setdefault(definition, []).append(report)

    def get_other_file(self, module: Module) -> CheckedFile:
        """Return the `CheckedFile` for `module`, which a fix for this file may also edit."""
        return self if module is self.module else self._create_other_file(module)

    def _analyze(
        self, module: Module, names: frozenset[str] | None = None, others: tuple[Module, ...] = ()
    ) -> Analysis:
        """Analyze `module`, a version of any file, in a project where `others` replace their files.

        Execute all owners that run the functions `names`, in which "" stands for the import. If
        `names` is None, execute only those that a plain check needs.
        """
        return analyze_module(
            module,
            self.project.layout,
            self.project.files,
            shortcuts=self.context.shortcuts,
            aliases=(module.path == self.module.path and self._aliases) or Aliases(),
            traced_names=() if names and "" in names else names,
            edited_modules=others,
        )

    def get_statement(self, site: Site) -> SourceStatement:
        """Return the statement that contains `site`."""
        return self.get_definition(site.definition).find_statement(site.node)

    def find_enclosing_functions(self, site: Site) -> list[EditableFunction]:
        """Return the functions that contain `site`, outermost first."""
        nodes = (statement.node for statement in self.get_statement(site).path)
        functions = (node for node in nodes if isinstance(node, cst.FunctionDef))
        return [EditableFunction(self.get_definition(site.definition), node) for node in functions]

    def get_function(self, outline_node: OutlineNode) -> EditableFunction | None:
        """Return the editable function for `outline_node`, or None if it is not a function."""
        if not outline_node.is_function or outline_node.is_nested:
            return None
        definition = get_parsed_definition(outline_node)
        node = cst.ensure_type(definition.nodes[0], cst.FunctionDef)
        return EditableFunction(self.get_definition(definition), node)

    def find_member(self, cls: OutlineNode | None, *names: str) -> EditableFunction | None:
        """Return the first function with one of `names` in `cls`, or in the module if None."""
        scope = cls.members if cls else self.module.outline_nodes
        binders = (node for name in names for node in self.project.find_binders(scope, name)[-1:])
        return next(filter(None, map(self.get_function, binders)), None)

    @cached_property
    def importers(self) -> list[Module]:
        """The modules that import this file."""
        return list(self.project.iter_importers(self.module.path))

    def _iter_nodes_with_word(self, word: str) -> Iterator[OutlineNode]:
        for module in [self.module, *self.project.iter_importers(self.module.path, {word})]:
            yield from module.find_nodes_with_word(word)

    def _count_references(self, name: str) -> int:
        """Count the uses of `name` in this file and its importers, not counting definitions."""
        return sum(_count_uses(node, name) for node in self._iter_nodes_with_word(name))

    def find_nodes_naming(self, name: str) -> list[OutlineNode]:
        """Return this file's outline nodes that use `name` as a variable or an attribute."""
        return [node for node in self.module.find_nodes_with_word(name) if name in node.facts.words]

    @cached_property
    def _classes(self) -> list[tuple[OutlineNode, ast.ClassDef]]:
        nodes = self._iter_nodes_with_word("class")
        return [(node, tree) for node in nodes for tree in node.facts.find_nodes(ast.ClassDef)]

    def find_subclasses(self, cls: OutlineNode | None) -> list[OutlineNode]:
        """Return the outline nodes, here or in an importer, that may define a subclass of `cls`."""
        if not cls:
            return []
        return [
            node
            for node, tree in self._classes
            for base in Facts(tree).bases
            if get_last_name(base) == cls.name or cls in self.resolver.find_definitions(node, base)
        ]

    def find_inherited(self, cls: OutlineNode | None, name: str) -> tuple[list[OutlineNode], bool]:
        """Return the members `name` of `cls` and its bases, and whether a base may have another."""
        resolver, find_binders = self.resolver, self.project.find_binders
        classes = resolver.find_class_hierarchy(cls) if cls else []
        bases = ((node, base) for node in classes for base in node.facts.bases)
        external = (base for base in bases if not resolver.find_definitions(*base))
        has_unknown = any(
            resolver.find_library_name(*base) not in _PLAIN_BASES for base in external
        )
        return [own for node in classes for own in find_binders(node.members, name)], has_unknown

    def has_override_without_super(self, function: EditableFunction) -> bool:
        """Return whether a subclass may override the method `function` without using `super`."""
        members = {member for cls, tree in self._classes if tree.bases for member in cls.members}
        others = (node for node in members - {function.outline_node} if node.name == function.name)
        return any("super" not in method.facts.names for method in others)

    @cached_property
    def has_test_case(self) -> bool:
        nodes = self.module.find_nodes_containing("TestCase")
        return any(word.endswith("TestCase") for node in nodes for word in node.facts.words)

    @property
    def imports_pytest(self) -> bool:
        return "pytest" in self.imports.by_origin

    @cached_property
    def is_unittest(self) -> bool:
        """Whether the file's tests may be run without pytest, so that a fix cannot use fixtures."""
        may_lack_pytest = bool(self.find_nodes_naming("main")) or not self.imports_pytest
        has_module_setup = self.find_member(None, "setUpModule") is not None
        return has_module_setup or (self.has_test_case and may_lack_pytest)

    @property
    def is_nose_only(self) -> bool:
        """Whether nose and not pytest runs the file's tests, so that no fixture is available."""
        options = self.project.settings.pytest
        imports_nose = any(origin.startswith("nose") for origin in self.imports.by_origin)
        is_nose = options.is_nose_only or (imports_nose and not options.configured)
        return is_nose and not self.imports_pytest

    @cached_property
    def is_script(self) -> bool:
        """Whether the file's `__main__` block does more than start a test runner."""
        names = {node.name for node in self.module.outline_nodes}
        blocks = (node.facts for node in self.module.outline_nodes if node.is_main_guard)
        return any(names & block.names or not block.find_calls("main") for block in blocks)

    @cached_property
    def patcher_method_names(self) -> tuple[str, str]:
        """The names of the methods with which a fix starts and stops a `mock.patch` patcher.

        These are `__enter__` and `__exit__` if the tests may call `patch.stopall()`, which would
        stop a patcher that `start` had started.
        """
        nodes = get_entered_nodes(*self.analysis.reports)
        for module in [self.module, *self.project.get_conftests(self.module.path)]:
            nodes += module.find_nodes_containing("stopall")
        may_stop_all = any("stopall" in node.facts.words for node in nodes)
        return ("__enter__", "__exit__") if may_stop_all else ("start", "stop")

    def is_only_called_last(self, name: str) -> bool:
        """Return whether each use of `name` is a function's last statement, or under `__main__`.

        If so, no caller runs code that needs the changes of the function `name`.
        """
        callers = (node for node in self._iter_nodes_with_word(name) if not node.is_main_guard)
        return all(_count_uses(node, name) == _ends_with_call(node, name) for node in callers)

    def writes_allowed_variable(self, *reports: OwnerReport) -> bool:
        """Return whether an owner in `reports` writes a variable listed in the `allow` setting."""
        names = (v.get_string(resource.key) for report in reports for resource in report.touched)
        return any(self.project.settings.is_variable_allowed(name) for name in names if name)


def _count_uses(user: OutlineNode, name: str) -> int:
    facts = user.facts
    names = [node.id for node in facts.find_nodes(ast.Name)]
    names += (node.attr for node in facts.find_nodes(ast.Attribute))
    names += (declared for node in facts.find_nodes(ast.Global) for declared in node.names)
    return [*names, *(imported.attribute for imported in facts.imports)].count(name)


def _ends_with_call(caller: OutlineNode, name: str) -> bool:
    match caller.facts.definition and caller.facts.definition.body[-1]:
        case ast.Expr(ast.Await(call) | call) | ast.Return(ast.Await(call) | call):
            return isinstance(call, ast.Call) and get_callee_last_name(call) == name
    return False
