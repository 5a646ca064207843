"""Resolve a dotted name to definitions in the project, or to the name of a library object."""

import builtins
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from envlint._project.project import Project
from envlint._syntax.facts import ImportBinding
from envlint._syntax.modules import Module, OutlineNode

_RECEIVERS = ("self", "cls", "super()", "type()")
type _NameParts = tuple[str, ...]


class ResolvedNode(NamedTuple):
    """A top-level statement that a name resolves to, and the remaining attributes of the name."""

    outline_node: OutlineNode
    attributes: _NameParts


type Resolution = ResolvedNode | str
"""A string is the qualified name of an object outside the project."""
type PrunePredicate = Callable[[Module, str], bool]
"""Called with an imported module and a name. True skips the search for the name there."""


def _prune_nothing(module: Module, name: str) -> bool:
    return False


class NameResolver:
    """Resolves names statically. It over-approximates: a local does not shadow a global."""

    def __init__(self, project: Project) -> None:
        self.project = project
        self._definitions: dict[tuple[OutlineNode | Module, str], list[OutlineNode]] = {}

    def find_definitions(self, outline_node: OutlineNode, dotted_name: str) -> list[OutlineNode]:
        """Return the definitions that `dotted_name` may refer to in `outline_node`, nearest first.

        `Base.setUp`, `Base().setUp`, `self.setUp` and `super().setUp` resolve to methods. An
        attribute that no project class defines resolves to the class or statement that precedes it.
        """
        depends_on_node = dotted_name.startswith(_RECEIVERS) or _get_local_imports(
            outline_node, dotted_name
        )
        key = (outline_node if depends_on_node else outline_node.module, dotted_name)
        if key not in self._definitions:
            self._definitions[key] = self._compute_definitions(outline_node, dotted_name)
        return list(self._definitions[key])

    def _compute_definitions(
        self, outline_node: OutlineNode, dotted_name: str
    ) -> list[OutlineNode]:
        root, *attributes = dotted_name.split(".")
        if root in _RECEIVERS and outline_node.parent:
            member_names = [name for name in attributes if name != "__class__"][:1]
            classes = self.find_class_hierarchy(outline_node.parent)[root == "super()" :]
            return [member for name in member_names for member in self._find_members(classes, name)]
        resolved = (
            resolution
            for resolution in self.iter_resolutions(outline_node, dotted_name)
            if isinstance(resolution, ResolvedNode)
        )
        return list(
            dict.fromkeys(inner for outer in resolved for inner in self._find_innermost(*outer))
        )

    def find_library_name(self, outline_node: OutlineNode, dotted_name: str) -> str | None:
        """Return the qualified name of `dotted_name` if it comes from a library, else None.

        For example, `rmtree` gives `shutil.rmtree`, and `Path().home` gives `pathlib.Path.home`.
        """
        names = _split_dotted_name(dotted_name)
        is_imported_here = any(imported.name == names[0] for imported in outline_node.facts.imports)
        if names[0] in outline_node.facts.parameters and not is_imported_here:
            return None
        resolutions = list(self.iter_resolutions(outline_node, dotted_name))
        library_names = [resolution for resolution in resolutions if isinstance(resolution, str)]
        is_bound = (
            bool(self.project.find_binders(outline_node.module.outline_nodes, names[0]))
            or is_imported_here
        )
        if hasattr(builtins, names[0]) and not is_bound and len(library_names) == len(resolutions):
            return ".".join(["builtins", *names])
        return next(iter(library_names), None)

    def find_class_hierarchy(self, cls: OutlineNode) -> list[OutlineNode]:
        """Return `cls` and its base classes in the project, breadth first."""
        classes = [cls]
        for subclass in classes:
            for base in subclass.facts.bases:
                resolved = (
                    resolution
                    for resolution in self.iter_resolutions(subclass, base)
                    if isinstance(resolution, ResolvedNode)
                )
                for outer in resolved:
                    base_classes = self._find_nested_classes(*outer)
                    classes += [
                        outline_node for outline_node in base_classes if outline_node not in classes
                    ]
        return classes

    def iter_resolutions(
        self, outline_node: OutlineNode, dotted_name: str, prune: PrunePredicate = _prune_nothing
    ) -> Iterator[Resolution]:
        """Yield what `dotted_name` may refer to in `outline_node`, including its local imports."""
        return self._iter_resolutions(
            outline_node.module,
            _get_local_imports(outline_node, dotted_name),
            _split_dotted_name(dotted_name),
            prune,
        )

    def iter_module_resolutions(
        self, module: Module, dotted_name: str, prune: PrunePredicate
    ) -> Iterator[Resolution]:
        """Yield what `dotted_name` may refer to at the top level of `module`."""
        return self._iter_resolutions(module, [], _split_dotted_name(dotted_name), prune)

    def _iter_resolutions(
        self,
        module: Module,
        local_imports: list[ImportBinding],
        names: _NameParts,
        prune: PrunePredicate,
    ) -> Iterator[Resolution]:
        if (
            local_imports
            or self.project.find_possible_binders(module.outline_nodes, names[0])
            or module.star_imports
        ):
            search = _ImportSearch(self.project, prune)
            for imported in local_imports:
                yield from search.follow_import(module, imported, names)
            yield from search.search_module(module, names, is_origin=True)

    def _find_nested_classes(
        self, outline_node: OutlineNode, attributes: _NameParts
    ) -> list[OutlineNode]:
        members = [outline_node]
        for name in attributes:
            members = self._find_members(members, name)
        return [outline_node for outline_node in members if outline_node.is_class]

    def _find_innermost(
        self, outline_node: OutlineNode, attributes: _NameParts
    ) -> list[OutlineNode]:
        """Return the members that `attributes` selects from `outline_node`, or else the node."""
        if not attributes or not outline_node.is_class:
            return [outline_node]
        members = self._find_members(self.find_class_hierarchy(outline_node), attributes[0])
        definitions = [
            inner for member in members for inner in self._find_innermost(member, attributes[1:])
        ]
        return definitions or [outline_node]

    def _find_members(self, classes: list[OutlineNode], name: str) -> list[OutlineNode]:
        (name,) = _split_dotted_name(name)
        return [
            member for cls in classes for member in self.project.find_binders(cls.members, name)
        ]


def _get_local_imports(outline_node: OutlineNode, dotted_name: str) -> list[ImportBinding]:
    """Return the imports inside `outline_node` that bind the first part of `dotted_name`."""
    imports = outline_node.facts.imports
    return imports and [
        imported for imported in imports if imported.name == _split_dotted_name(dotted_name)[0]
    ]


@lru_cache(maxsize=4_096)
def _split_dotted_name(dotted_name: str) -> _NameParts:
    return tuple(dotted_name.replace("()", "").replace("[]", "").split("."))


class _ImportSearch:
    """The search for one name through imports. It visits each module once, so cycles end."""

    def __init__(self, project: Project, prune: PrunePredicate) -> None:
        self._project, self._prune = project, prune
        self._seen: set[tuple[Module, str]] = set()

    def search_module(
        self, module: Module, names: _NameParts, *, is_origin: bool
    ) -> Iterator[Resolution]:
        if (module, names[0]) in self._seen:
            return
        self._seen.add((module, names[0]))
        may_bind = is_origin or module.may_contain(names[0])
        binders = self._project.find_binders(module.outline_nodes, names[0]) if may_bind else []
        for binder in binders:
            if not binder.is_import:
                yield ResolvedNode(binder, names[1:])
            for imported in binder.imports:
                if imported.name == names[0]:
                    yield from self.follow_import(module, imported, names)
        if not binders:
            for imported in module.star_imports:
                yield from self.follow_import(module, imported, names)

    def follow_import(
        self, module: Module, imported: ImportBinding, names: _NameParts
    ) -> Iterator[Resolution]:
        if imported.name != "*":
            names = (imported.attribute, *names[1:]) if imported.attribute else names[1:]
        if path := self._project.resolve_import(module.path, imported.module, imported.level):
            yield from self._search_package(path, names)
        elif not imported.level:
            yield ".".join([imported.module, *names])

    def _search_package(self, path: str, names: _NameParts) -> Iterator[Resolution]:
        if not names:
            return
        if submodule := self._project.find_submodule(path, names[0]):
            yield from self._search_package(submodule, names[1:])
        module = self._project.get_module(path)
        if module and not self._prune(module, names[0]):
            yield from self.search_module(module, names, is_origin=False)
