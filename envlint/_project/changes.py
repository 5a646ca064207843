"""Find the definitions that may write the environment or the working directory.

This uses syntactic facts only. Every access counts, except a read or a self-restoring patch.
"""

import ast
import re
from collections.abc import Collection, Iterator
from functools import cached_property

from envlint._library_specs.lookup import OS_NAMES, PRIMITIVES, LibrarySpecs, get_last_name
from envlint._library_specs.spec_types import AccessKind, StatePart
from envlint._library_specs.specs import ENVIRON_ATTRIBUTES
from envlint._project.write_names import ALIAS_STEM, WRITING_GUARDS
from envlint._syntax import byte_search
from envlint._syntax.accesses import (
    BULK_READ_FUNCTIONS,
    WRITING_METHODS,
    Access,
    iter_mapping_accesses,
)
from envlint._syntax.facts import (
    Facts,
    FunctionNode,
    format_dotted_name,
    get_callee_last_name,
    get_callee_name,
    get_string_constant,
)
from envlint._syntax.modules import Module, OutlineNode

_PATCH_START_METHODS = ("start", "__enter__", "set", "unset")
_WRITING_METHODS = (*_PATCH_START_METHODS, *WRITING_METHODS)
_READ_ONLY_FUNCTIONS = (
    "assertIn",
    "assertNotIn",
    "assertEqual",
    "Popen",
    "execve",
    "posix_spawn",
    "hasattr",
)
_GUARD_CALLS = tuple(f"{name}(" for name in WRITING_GUARDS)
_MAX_GAP = 100
"""The most whitespace that is expected between a dot and its attribute: one line of indentation."""
_CONTEXT_ENTERING_METHODS = ("enterContext", "enterClassContext", "enter_context", "useFixture")


def iter_writing_nodes(module: Module, known: LibrarySpecs) -> Iterator[OutlineNode]:
    """Yield the innermost outline nodes of `module` that may leak a write, in source order."""
    detector = _WriteDetector(module, known)
    candidates = module.memoize(
        ("write candidates", known), lambda: _find_candidates(module, known)
    )
    for outline_node in sorted(candidates, key=lambda outline_node: outline_node.start):
        if not outline_node.is_main_guard and detector.may_write(outline_node):
            yield outline_node


def find_written_parameters(outline_node: OutlineNode) -> set[str]:
    """Return the parameters, named like `env`, that `outline_node` mutates or starts as a patch."""
    facts = outline_node.facts
    parameters = {
        parameter.arg
        for parameter in facts.find_nodes(ast.arg)
        if ALIAS_STEM in parameter.arg.lower() and _is_named_parameter(facts, parameter)
    }
    return {
        node.id
        for node in (facts.find_nodes(ast.Name) if parameters else ())
        if node.id in parameters
        and _is_written_through(facts, node)
        and not _is_bound_to_copy(facts, node)
    }


def writes_only_through_parameters(outline_node: OutlineNode, known: LibrarySpecs) -> bool:
    """Return whether `outline_node` has no write besides those of `find_written_parameters`."""
    ignored_names = find_written_parameters(outline_node)
    return not _WriteDetector(outline_node.module, known).may_write(outline_node, ignored_names)


def may_write_indirectly(outline_node: OutlineNode, known: LibrarySpecs) -> bool:
    """Return whether `outline_node` may make a write that is not among its `accesses`."""
    return _WriteDetector(outline_node.module, known).may_write_indirectly(
        outline_node, ENVIRON_ATTRIBUTES
    )


def _find_candidates(module: Module, known: LibrarySpecs) -> set[OutlineNode]:
    """Return the nodes of `module` whose text may contain a write. No other node is parsed."""
    text, words = module.text, known.write_names | WRITING_GUARDS
    offsets = list(byte_search.find_mutated_name_offsets(ALIAS_STEM, text, _WRITING_METHODS))
    if not module.is_normalized:
        return {*module.find_nodes_at(offsets), *module.find_nodes_containing(*words)}
    offsets += exclude_local_environs(module, byte_search.find_offsets_of_words(words, text))
    offsets = _exclude_unbound_guards(module, offsets)
    patched = {offset for offset in offsets if text.endswith(" monkeypatch.", 0, offset)}
    if patched and not any(map(_binds_own_monkeypatch, _find_monkeypatch_definitions(module))):
        offsets = [offset for offset in offsets if offset not in patched]
    offsets = [
        offset
        for offset in byte_search.exclude_reads_and_patches(text, offsets)
        if not (
            text.startswith(_GUARD_CALLS, offset) and byte_search.is_entered_by_with(text, offset)
        )
    ]
    code_offsets = [o for o in offsets if not byte_search.is_inert_text(text, module.masked, o)]
    is_mask_reliable = code_offsets == offsets or not module.is_unbalanced
    return set(module.find_nodes_at(code_offsets if is_mask_reliable else offsets))


def _exclude_unbound_guards(module: Module, offsets: list[int]) -> list[int]:
    """Return `offsets` without those of a guard's bare name that `module` does not bind.

    Such a name is a variable or a parameter, as for a fixture called `isolation`.
    """
    text = module.text
    for name in WRITING_GUARDS.difference(PRIMITIVES.by_last_name):
        bare = {o for o in offsets if text.startswith(name, o) and _is_bare_name(text, o)}
        if (
            bare
            and not _may_import(text, name)
            and not re.search(rf"(?:def|class) +{name}\b", text)
        ):
            offsets = [offset for offset in offsets if offset not in bare]
    return offsets


def _is_bare_name(text: str, offset: int) -> bool:
    """Return whether the name at `offset` follows neither a dot nor a quote."""
    prefix = text[max(offset - _MAX_GAP, 0) : offset]
    return not prefix.endswith(("'", '"')) and not prefix.rstrip(" \t\n\\").endswith(".")


def _may_import(text: str, name: str) -> bool:
    statements = byte_search.find_import_statements(text.encode("utf-8", "replace"))
    return any(name.encode() in statement or b"*" in statement for statement in statements)


def exclude_local_environs(module: Module, offsets: list[int]) -> list[int]:
    """Return `offsets` without those of a bare `environ`, unless `module` may import that name.

    Web applications have thousands of parameters and keywords of that name, which need no parsing.
    """
    text = module.text
    bare = {o for o in offsets if text.startswith("environ", o) and _is_bare_name(text, o)}
    if not bare or not module.is_normalized or _may_import(text, "environ"):
        return offsets
    return [offset for offset in offsets if offset not in bare]


def _find_monkeypatch_definitions(module: Module) -> list[OutlineNode]:
    """Return the nodes of `module` that may bind `monkeypatch` or create a `MonkeyPatch`."""
    if not module.is_normalized:
        return module.find_nodes_containing("MonkeyPatch", "monkeypatch")
    return module.find_nodes_at(byte_search.find_custom_monkeypatch_offsets(module.text))


def _binds_own_monkeypatch(outline_node: OutlineNode) -> bool:
    """Return whether `monkeypatch` in `outline_node` may be something other than the fixture."""
    facts = outline_node.facts
    bound = [node.id for node in facts.find_nodes(ast.Name) if isinstance(node.ctx, ast.Store)]
    bound += [named.name for named in (*facts.imports, *facts.definitions)]
    bound += [node.name or "" for node in facts.find_nodes(ast.MatchAs)]
    return facts.is_opaque or "monkeypatch" in bound or _creates_patcher(facts)


class _WriteDetector:
    """Decides which outline nodes of one module may leak a write."""

    def __init__(self, module: Module, known: LibrarySpecs) -> None:
        self._module, self._known = module, known
        self._values: dict[tuple[str, type], list[ast.AST]] = {}

    def may_write(self, outline_node: OutlineNode, ignored_names: Collection[str] = ()) -> bool:
        """Return whether `outline_node` may leak a write, other than to `ignored_names`."""
        facts = outline_node.facts
        if facts.is_opaque:
            return not self._known.write_names.isdisjoint(outline_node.text_words)
        if any(self._may_leak(outline_node, access) for access in outline_node.accesses):
            return True
        return self.may_write_indirectly(outline_node, ignored_names)

    def may_write_indirectly(
        self, outline_node: OutlineNode, ignored_names: Collection[str] = ()
    ) -> bool:
        """Return whether `outline_node` may write through an alias, a guard or a known writer."""
        facts = outline_node.facts
        if renames_resource(facts, self._known):
            return True
        writers = self._known.writers.by_last_name
        names = {
            name
            for name in facts.words
            if name in writers or name in WRITING_GUARDS or ALIAS_STEM in name.lower()
        }
        for node, name in _iter_named_nodes(facts, names):
            if name in writers:
                return True
            if name in WRITING_GUARDS and name not in PRIMITIVES.by_last_name:
                # A fixture may share a guard's name. Passing a guard counts in the caller.
                is_parameter = isinstance(node, ast.Name) and name in facts.parameters
                if not is_parameter and not _is_managed(facts, facts.parents[node], node):
                    return True
            elif name in ignored_names and (
                isinstance(node, ast.Name) or name in ENVIRON_ATTRIBUTES
            ):
                continue
            elif ALIAS_STEM in name.lower() and self._writes_through_alias(outline_node, node):
                return True
        return False

    def _may_leak(self, outline_node: OutlineNode, access: Access) -> bool:
        """Return whether `access` may write a resource that nothing restores automatically."""
        facts, through = outline_node.facts, access.accessor
        if access.action in (AccessKind.READ, AccessKind.BULK_READ):
            return False
        if isinstance(through, ast.Constant):
            name = get_last_name(str(through.value))
            return name in OS_NAMES and not self._is_safe_argument(outline_node, through)
        name = get_last_name(format_dotted_name(through))
        if name in ENVIRON_ATTRIBUTES:
            is_safe = not access.is_write and self._is_safe_argument(outline_node, through)
            return not is_safe and self._may_be_os_mapping(through)
        if name not in self._known.write_names:
            return False
        if not isinstance(through, ast.Attribute):
            is_method = PRIMITIVES.by_last_name[name].name.startswith("*.")
            if is_method and access.part is StatePart.VARIABLES:
                return False
        elif self._is_self_restoring_patcher(outline_node, format_dotted_name(through.value)):
            return False
        elif format_dotted_name(through.value).endswith("os"):
            return True
        return not _is_managed(facts, facts.parents[through], through)

    def _is_safe_argument(self, outline_node: OutlineNode, node: ast.expr) -> bool:
        """Return whether `node` is passed to a call that reads, copies or safely patches it."""
        facts = outline_node.facts
        argument: ast.AST = node
        while isinstance(call := facts.parents[argument], ast.keyword | ast.JoinedStr | ast.BinOp):
            argument = call
        if not isinstance(call, ast.Call) or call.func is argument:
            return False
        function = get_callee_name(call)
        owner, _, name = function.rpartition(".")
        if function in BULK_READ_FUNCTIONS:
            return not isinstance(argument, ast.keyword)
        if owner == "subprocess" or name in _READ_ONLY_FUNCTIONS:
            return True
        if function.startswith("mocker.patch") or self._is_self_restoring_patcher(
            outline_node, owner
        ):
            return isinstance(facts.parents[call], ast.Expr)
        return "patch" in (name, get_last_name(owner)) and _is_managed(facts, call, call.func)

    def _may_be_os_mapping(self, mapping: ast.expr) -> bool:
        """Return whether `mapping` may be `os.environ`, rather than a web request's `environ`."""
        if isinstance(mapping, ast.Name):
            return self._is_imported(mapping.id) or self._is_imported("*")
        owner = get_last_name(format_dotted_name(mapping).rpartition(".")[0])
        return owner.endswith("os") or self._is_imported(owner) or self._is_os_aliased

    def _writes_through_alias(self, outline_node: OutlineNode, node: ast.expr) -> bool:
        """Return whether `node` is imported or passed in, and written: `ENV["A"] = "1"`."""
        facts = outline_node.facts
        if not _is_written_through(facts, node):
            return False
        if isinstance(node, ast.Attribute):
            if format_dotted_name(node.value) in ("self", "cls"):
                return self._may_be_external_alias(node)
            return self._is_imported(format_dotted_name(node).partition(".")[0])
        name = format_dotted_name(node)
        if _is_bound_to_copy(facts, node):
            return False
        parameters = (
            parameter.arg
            for parameter in facts.find_nodes(ast.arg)
            if _is_named_parameter(facts, parameter)
        )
        if name in parameters or self._is_imported(name):
            return True
        values = [
            value for target, value in facts.assignments if format_dotted_name(target) == name
        ]
        if values and outline_node.is_function and name not in facts.global_names:
            return any(map(self._may_be_alias, values))
        return self._may_be_external_alias(node)

    def _may_be_external_alias(self, node: ast.expr) -> bool:
        """Return whether the name or attribute `node` may be bound to a resource in another file.

        An alias that this file creates needs no such check: its assignment counts as a write.
        """
        key = get_last_name(format_dotted_name(node)), type(node)
        if key not in self._values:
            self._values[key] = self._find_bound_values(*key)
        return not self._values[key] or any(map(self._may_be_alias, self._values[key]))

    def _may_be_alias(self, value: ast.AST) -> bool:
        if isinstance(value, ast.Attribute) and value.attr in ENVIRON_ATTRIBUTES:
            return self._may_be_os_mapping(value)
        return isinstance(value, ast.Name | ast.Attribute)

    def _find_bound_values(self, name: str, kind: type[ast.expr]) -> list[ast.AST]:
        """Return the values that the module binds to the variable or attribute `name`."""
        values: list[ast.AST] = []
        for facts in self._iter_facts_containing(name):
            assigned = dict(facts.assignments)
            for node, _ in _iter_named_nodes(facts, {name}):
                is_stored = isinstance(getattr(node, "ctx", None), ast.Store)
                is_augmented = isinstance(facts.parents[node], ast.AugAssign)
                if isinstance(node, kind) and is_stored and not is_augmented:
                    values.append(assigned.get(node, ast.Constant(None)))
            if kind is ast.Name:
                variadic = (
                    parameter
                    for parameter in facts.find_nodes(ast.arg)
                    if not _is_named_parameter(facts, parameter)
                )
                values += [parameter for parameter in variadic if parameter.arg == name]
        return values

    def _is_self_restoring_patcher(self, outline_node: OutlineNode, name: str) -> bool:
        """Return whether `name` is the `monkeypatch` fixture, or a `MonkeyPatch.context()`."""
        facts = outline_node.facts
        entered = (
            format_dotted_name(item.optional_vars)
            for item in facts.find_nodes(ast.withitem)
            if format_dotted_name(item.context_expr).endswith(".context()")
        )
        is_fixture = name == "monkeypatch" and any(
            parameter.arg == name for parameter in facts.find_nodes(ast.arg)
        )
        is_assigned = any(format_dotted_name(target) == name for target, _ in facts.assignments)
        return (is_fixture or name in entered) and not is_assigned and not self._has_own_patcher

    @cached_property
    def _has_own_patcher(self) -> bool:
        outline_nodes = _find_monkeypatch_definitions(self._module)
        return any(
            _creates_patcher(outline_node.facts)
            for outline_node in outline_nodes
            if outline_node.may_contain("MonkeyPatch")
        )

    @cached_property
    def _is_os_aliased(self) -> bool:
        """Whether the module `os` may be bound to another name, as after `system = os`."""
        for facts in self._iter_facts_containing("os"):
            parents = (
                facts.parents[node] for node in facts.find_nodes(ast.Name) if node.id == "os"
            )
            for parent in parents:
                is_patched = isinstance(parent, ast.Call) and get_callee_name(parent).endswith(
                    ("attr", "object")
                )
                if not isinstance(parent, ast.Attribute) and not is_patched:
                    return True
            if "os" in facts.strings:
                return True
        return False

    def _is_imported(self, name: str) -> bool:
        if name == "*":
            return bool(self._module.star_imports)
        outline_nodes = (
            outline_node
            for outline_node in self._module.find_nodes_with_word(name)
            if outline_node.may_contain("import")
        )
        return any(
            imported.name == name
            for outline_node in outline_nodes
            for imported in outline_node.facts.imports
        )

    def _iter_facts_containing(self, word: str) -> Iterator[Facts]:
        return (outline_node.facts for outline_node in self._module.find_nodes_with_word(word))


def renames_resource(facts: Facts, known: LibrarySpecs) -> bool:
    """Return whether `facts` has an alias like `import chdir as cd` or `TARGET = "os.environ"`."""
    imports = (imported for imported in facts.imports if imported.name != imported.attribute)
    if any(imported.attribute in known.write_names | WRITING_GUARDS for imported in imports):
        return True
    targets = ((get_string_constant(value) or "").split(".") for _, value in facts.assignments)
    return any(parts[-2:-1] == ["os"] and parts[-1] in OS_NAMES for parts in targets)


def is_new_patcher(facts: Facts, call: ast.Call) -> bool:
    """Return whether `call` is `MonkeyPatch()`, and is not followed by `.context()`."""
    is_constructor_call = get_callee_last_name(call) == "MonkeyPatch"
    return is_constructor_call and not format_dotted_name(facts.parents[call]).endswith(
        "().context"
    )


def _creates_patcher(facts: Facts) -> bool:
    """Return whether `facts` creates a `MonkeyPatch` without a context, or renames the class."""
    if any(is_new_patcher(facts, call) for call in facts.calls):
        return True
    if any(
        get_last_name(format_dotted_name(value)) == "MonkeyPatch" for _, value in facts.assignments
    ):
        return True
    return any(imported.attribute == "MonkeyPatch" != imported.name for imported in facts.imports)


def _iter_named_nodes(facts: Facts, names: set[str]) -> Iterator[tuple[ast.expr, str]]:
    """Yield each variable and attribute of `facts` that has one of `names`, with that name."""
    yield from ((node, node.id) for node in facts.find_nodes(ast.Name) if node.id in names)
    yield from ((node, node.attr) for node in facts.find_nodes(ast.Attribute) if node.attr in names)


def _is_named_parameter(facts: Facts, parameter: ast.arg) -> bool:
    """Return whether `parameter` is neither `*args` nor `**kwargs`."""
    signature = facts.parents[parameter]
    assert isinstance(signature, ast.arguments)
    return parameter not in (signature.vararg, signature.kwarg)


def _is_managed(facts: Facts, call: ast.AST | None, function: ast.expr) -> bool:
    """Return whether `call` calls `function` for a decorator, a `with` item or `enterContext`.

    In each of these forms, the resulting context manager is exited automatically.
    """
    if not isinstance(call, ast.Call) or call.func is not function:
        return function in getattr(call, "decorator_list", ())
    parent = facts.parents[call]
    if isinstance(parent, ast.Assign) and isinstance(facts.definition, FunctionNode):
        return all(_is_only_entered(facts, target) for target in parent.targets)
    if isinstance(parent, ast.Call):
        return get_callee_last_name(parent) in _CONTEXT_ENTERING_METHODS and call in parent.args[:1]
    return isinstance(parent, ast.withitem) or call in getattr(parent, "decorator_list", ())


def _is_only_entered(facts: Facts, target: ast.expr) -> bool:
    """Return whether `target` is a local variable that is used only in `with` statements."""
    if not isinstance(target, ast.Name) or target.id in facts.global_names:
        return False
    uses = (node for node in facts.find_nodes(ast.Name) if node.id == target.id)
    return all(
        isinstance(node.ctx, ast.Store) or isinstance(facts.parents[node], ast.withitem)
        for node in uses
    )


def _is_written_through(facts: Facts, node: ast.expr) -> bool:
    """Return whether `node` is mutated like a mapping, or started like a patcher."""
    parent = facts.parents[node]
    if not isinstance(getattr(node, "ctx", None), ast.Load):
        return isinstance(parent, ast.AugAssign) and isinstance(parent.op, ast.BitOr)
    if isinstance(parent, ast.Attribute) and parent.attr in _PATCH_START_METHODS:
        call = facts.parents[parent]
        # `set(value)` with one argument belongs to a settings object, not to a patcher.
        return not (parent.attr == "set" and isinstance(call, ast.Call) and len(call.args) == 1)
    return any(access.is_write for access in iter_mapping_accesses(facts, node))


def _is_bound_to_copy(facts: Facts, node: ast.expr) -> bool:
    """Return whether the variable `node` was last assigned a new dictionary on every path to it."""
    name = format_dotted_name(node)
    bindings = [
        other
        for other in facts.find_nodes(ast.Name)
        if other.id == name and isinstance(other.ctx, ast.Store) and other.lineno <= node.lineno
    ]
    if not bindings:
        return False
    last_binding = facts.parents[max(bindings, key=lambda other: (other.lineno, other.col_offset))]
    if not isinstance(last_binding, ast.Assign) or not is_mapping_copy(last_binding.value):
        return False
    container = facts.parents[last_binding]
    blocks = [value for _, value in ast.iter_fields(container)] if container else [list(facts.tree)]
    block = next(block for block in blocks if isinstance(block, list) and last_binding in block)
    return any(
        outer in block[block.index(last_binding) + 1 :] for outer in facts.iter_ancestors(node)
    )


def is_mapping_copy(value: ast.expr) -> bool:
    """Return whether `value` evaluates to a new dictionary."""
    is_call = isinstance(value, ast.Call) and get_callee_last_name(value) in ("copy", "dict")
    return is_call or isinstance(value, ast.Dict | ast.DictComp)
