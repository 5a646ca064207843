"""List the self-restoring patches that the code of one outline node starts, by their syntax."""

import ast
import re
from collections.abc import Iterator

from envlint._library_specs.lookup import GUARDS, get_last_name
from envlint._library_specs.spec_types import StatePart
from envlint._library_specs.specs import ENVIRON_ATTRIBUTES
from envlint._project.aliases import expand_renamed_names
from envlint._project.write_names import ANY_TARGET, DIRECTORY_TARGET, Patch, PatchEnd
from envlint._syntax.facts import (
    Facts,
    format_dotted_name,
    get_call_argument,
    get_callee_last_name,
    get_callee_name,
    get_string_constant,
)
from envlint._syntax.modules import Module, OutlineNode

MONKEYPATCH_WORDS = (".setenv(", ".delenv(", "patch.setitem(", "patch.delitem(")
DEFERRING_METHODS = ("enter_context", "enterContext", "addCleanup", "addfinalizer")
_GUARD_NAMES = [name for name, spec in GUARDS.by_last_name.items() if not spec.is_also_a_value]
_SAVING_FUNCTIONS = {"getcwd", "cwd", "getenv", "get", "copy", "dict", "list"}
_PATCHER_WORDS = ("MonkeyPatch(", ".context(")
_RENAMING = re.compile(r"(patch|patch\.dict|environ|chdir)(?: as | *(?:#|$))", re.MULTILINE)


class PatchFinder:
    """Finds the patches in the nodes of `module`, also those with a name that it has aliased."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._original_names = _find_renamed_names(module)
        self._other_words = [
            word
            for word in (
                "patch.dict(",
                *_PATCHER_WORDS,
                *(f"{name}(" for name in (*_GUARD_NAMES, *self._original_names)),
                *(f"{name}.dict(" for name in self._original_names),
            )
            if word in module.text
        ]

    def find_other_nodes(self) -> list[OutlineNode]:
        """Return a superset of the nodes with a patch that is not the `monkeypatch` fixture's."""
        module, text = self._module, self._module.text
        nodes = module.find_nodes_at(
            match.start()
            for word in self._other_words
            for match in re.finditer(re.escape(word), text)
            if not text.endswith(("monkeypatch.", "os."), 0, match.start())
        )
        if "yield" in text or "addfinalizer" in text or "__enter__" in text:
            nodes += filter(_may_hold_writes, module.find_nodes_containing("os.chdir", "environ"))
        return nodes

    def find_patches(self, node: OutlineNode) -> list[tuple[Patch, ast.expr]]:
        """Return each patch of `node`, with the call or the access that starts it."""
        patches: list[tuple[Patch, ast.expr]] = []
        for call in node.facts.calls:
            origin = f"{node.qualified_name}:{len(patches)}"
            for patch in self._iter_patches(node, call, origin):
                is_at_setup = node.is_fixture and not is_in_nested_scope(node.facts, call)
                patches.append((patch._replace(is_at_setup=is_at_setup), call))
        holds_writes = _may_hold_writes(node) and not _only_saves_before_yield(node.facts)
        for access in node.accesses if holds_writes else ():
            if access.is_write and "monkeypatch" not in format_dotted_name(access.accessor):
                is_directory = access.part is StatePart.DIRECTORY
                target = DIRECTORY_TARGET if is_directory else self._resolve_key(access.key)
                patch = Patch(target, PatchEnd.BLOCK, node.qualified_name)
                patches.append((patch, access.accessor))
        return patches

    def _iter_patches(self, node: OutlineNode, call: ast.Call, origin: str) -> Iterator[Patch]:
        """Yield a patch for each target of `call`, which is in `node`."""
        receiver, _, method = get_callee_name(call).rpartition(".")
        method, receiver_name = self._get_original_name(method), self._get_original_name(receiver)
        is_deferred = receiver.endswith("mocker.patch") or _is_deferred(node.facts, call)
        end = PatchEnd.CLEANUP if is_deferred else PatchEnd.BLOCK
        spec = GUARDS.by_last_name.get(method)
        if method == "patch.dict" or (method == "dict" and receiver_name == "patch"):
            end = PatchEnd.SNAPSHOT_CLEANUP if is_deferred else end
            targets = self._list_mapping_targets(node, call)
        elif receiver == "os":
            return
        elif receiver not in ("", "contextlib") and (target := self._get_target(call, method)):
            targets = [target]
            is_manager = isinstance(node.facts.parents[call], ast.withitem)
            end = end if is_manager or _is_own_patcher(node, receiver) else PatchEnd.MONKEYPATCH
        elif spec is None or spec.is_also_a_value:
            return
        elif spec.part is StatePart.DIRECTORY:
            targets = [DIRECTORY_TARGET]
        else:
            targets = [*spec.variables] or [ANY_TARGET]
        yield from (Patch(target, end, origin) for target in targets)

    def _get_target(self, call: ast.Call, method: str) -> str | None:
        """Return the target of `call`, if `method` is one of `MonkeyPatch` that writes one."""
        if method in ("setenv", "delenv"):
            return self._resolve_key(get_call_argument(call, 0, "name"))
        if method in ("setitem", "delitem") and self._is_environ(get_call_argument(call, 0, "dic")):
            return self._resolve_key(get_call_argument(call, 1, "name"))
        return DIRECTORY_TARGET if method == "chdir" else None

    def _list_mapping_targets(self, node: OutlineNode, call: ast.Call) -> list[str]:
        """Return the targets of the `patch.dict` call. One that only takes a snapshot has ""."""
        mapping = get_call_argument(call, 0, "in_dict")
        if not self._is_environ(mapping):
            return [ANY_TARGET] if format_dotted_name(mapping) in node.facts.parameters else []
        values = self._resolve_constant(get_call_argument(call, 1, "values"))
        targets = [ANY_TARGET] if values else []
        if isinstance(values, ast.Dict):
            targets = list(map(self._resolve_key, values.keys))
        keywords = (keyword.arg for keyword in call.keywords)
        names = (name for name in keywords if name not in ("in_dict", "values"))
        targets += (name if name and name != "clear" else ANY_TARGET for name in names)
        return targets or [""]

    def _get_original_name(self, dotted_name: str) -> str:
        name = get_last_name(dotted_name)
        return self._original_names.get(name, name)

    def _is_environ(self, argument: ast.expr | None) -> bool:
        """Return whether `argument` is `os.environ`, or a string that names it."""
        name = get_string_constant(argument) or format_dotted_name(argument)
        return self._get_original_name(name) in ENVIRON_ATTRIBUTES

    def _resolve_constant(self, node: ast.expr | None) -> ast.expr | None:
        """Return the value of `node` if it names a constant of the module; otherwise `node`."""
        if not isinstance(node, ast.Name) or not node.id.isupper():
            return node
        values = [
            value
            for statement in self._module.find_nodes_with_word(node.id)
            if not statement.name and not statement.parent
            for target, value in statement.facts.assignments
            if format_dotted_name(target) == node.id
        ]
        return values[0] if len(values) == 1 else node

    def _resolve_key(self, key: ast.expr | None) -> str:
        return get_string_constant(self._resolve_constant(key)) or ANY_TARGET


def is_in_nested_scope(facts: Facts, expression: ast.expr) -> bool:
    """Return whether `expression` is in a function inside the root definition of `facts`."""
    scopes = (ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef)
    return sum(isinstance(outer, scopes) for outer in facts.iter_ancestors(expression)) > 1


def _find_renamed_names(module: Module) -> dict[str, str]:
    """Map each top-level alias in `module` of a name that patches are known by to that name."""
    text, names = module.text, set()
    for word in ("patch", "environ", "chdir"):
        offset = text.find(word)
        while offset >= 0:
            if match := _RENAMING.match(text, offset):
                start = text.rfind("\n", 0, offset) + 1
                is_import = match[0].endswith(" as ")
                if is_import or (text[start].isidentifier() and "=" in text[start:offset]):
                    names.add(match[1])
            offset = text.find(word, offset + 1)
    return {
        alias: name
        for name in names
        for alias in expand_renamed_names(module, {get_last_name(name)}) - {get_last_name(name)}
    }


def _may_hold_writes(node: OutlineNode) -> bool:
    """Return whether `node` is a fixture or a context manager, which restores its writes later."""
    if node.name == "__enter__":
        return True
    has_teardown = node.is_function and (
        node.may_contain("yield") or node.may_contain("addfinalizer")
    )
    return has_teardown and node.is_decorated and not node.name.startswith("test")


def _only_saves_before_yield(facts: Facts) -> bool:
    """Return whether the generator `facts` only assigns saved values to locals before it yields.

    It then has no value of its own that an inner patch could save and write back.
    """
    for statement in facts.definition.body if facts.definition else ():
        match statement:
            case ast.Expr(ast.Yield(None)) | ast.Try([ast.Expr(ast.Yield(None))]):
                return len(facts.find_nodes(ast.Yield)) == 1
            case ast.Assign([ast.Name()], value) | ast.AnnAssign(
                ast.Name(), value=ast.expr() as value
            ):
                if not set(map(get_callee_last_name, Facts(value).calls)) <= _SAVING_FUNCTIONS:
                    break
            case ast.Expr(ast.Constant()):
                pass
            case _:
                break
    return False


def _is_deferred(facts: Facts, call: ast.Call) -> bool:
    """Return whether the patch that `call` creates may be undone by a cleanup."""
    parent = facts.parents[call]
    if isinstance(parent, ast.Call):
        return get_callee_last_name(parent) in DEFERRING_METHODS
    is_stored = isinstance(parent, ast.Assign | ast.AnnAssign | ast.Attribute)
    return is_stored and not facts.words.isdisjoint(DEFERRING_METHODS)


def _is_own_patcher(node: OutlineNode, receiver: str) -> bool:
    """Return whether `receiver` may be a `MonkeyPatch` that `node` creates."""
    if not any(map(node.may_contain, _PATCHER_WORDS)):
        return False
    items = node.facts.find_nodes(ast.withitem)
    is_bound = any(format_dotted_name(item.optional_vars) == receiver for item in items)
    return is_bound or receiver not in node.facts.parameters
