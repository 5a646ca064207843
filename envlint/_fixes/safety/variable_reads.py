"""Find the code that may read one environment variable."""

import ast
import re
from collections.abc import Iterator
from functools import cache, cached_property

from envlint._base.variables import get_case_variants
from envlint._fixes.safety import commands
from envlint._fixes.safety.reads import (
    CHILD_PROCESS,
    Read,
    ReadDetector,
    ReadKind,
    SaveCheck,
    find_enclosing,
)
from envlint._library_specs.lookup import GUARDS, READERS, find_variable_readers, get_last_name
from envlint._library_specs.readers import HOME_VARIABLES
from envlint._library_specs.spec_types import AccessKind, ReadEffect, StatePart
from envlint._project.test_paths import get_module_stem
from envlint._project.usage_index import IncompleteSearchError, UsageIndex, get_words
from envlint._syntax.facts import (
    Facts,
    format_dotted_name,
    get_call_argument,
    get_callee_last_name,
    get_callee_name,
    get_string_constant,
)
from envlint._syntax.modules import OutlineNode

_READ_BY_ANY_CHILD = re.compile(rf"{'|'.join(HOME_VARIABLES)}|PATH|TZ|PYTHON\w+|(?:XDG|LD)_\w+")
_PATCH_METHODS = ("dict", "setitem", "delitem")
_SAVING_LOOP = re.compile(r"for (\w+) in .*:\n +[\w.]+\[\1\] = os\.(environ\.get|getenv)\(\1\)")
_CONTAINERS = ("frozenset", "set", "tuple", "list", "dict")
_ABSENCE_ASSERTIONS = ("assertNotIn", "assertIsNone", "assertFalse")


class VariableReadDetector(ReadDetector):
    """Classifies each mention of `variable`, and finds the libraries and children that read it.

    os.environ["MODE"]                    a read
    get_setting("MODE")                   a read, unless `get_setting` writes
    KEY = "MODE"                          a constant, whose uses are classified in turn
    assert "MODE" not in os.environ       an assertion of absence
    old = os.environ.get("MODE")          nothing, if the function also writes MODE
    patch.dict(os.environ, MODE="x")      a write
    """

    def __init__(self, index: UsageIndex, variable: str, is_only_saved: SaveCheck) -> None:
        super().__init__(index, variable, is_only_saved)
        self.variable: str = variable
        self._names = get_case_variants(variable)
        self._specs = find_variable_readers(variable)
        self._libraries = sorted({get_last_name(s.name.removesuffix(".*")) for s in self._specs})
        self._program = variable.partition("_")[0].lower() if "_" in variable else ""
        """The program that the variable may belong to, such as `git` for GIT_AUTHOR_NAME."""
        self._get_roles = cache(lambda node: dict(self._iter_roles(node)))
        self.mentions = list(dict.fromkeys(index.iter_nodes(*self._names)))
        """The definitions whose text has the name of the variable."""

    def iter_possible_readers(self) -> Iterator[OutlineNode]:
        starters = self.index.find_callers_by_text(commands.PROCESS_FUNCTIONS)
        is_inherited = _READ_BY_ANY_CHILD.fullmatch(self.variable)
        parents = (n for n in starters if is_inherited or self._program_words & n.text_words)
        # A read in test code is the nearest to a dependent test, which ends the search.
        yield from sorted([*self.mentions, *parents], key=self.index.is_test_code, reverse=True)
        yield from self.index.iter_library_users(*self._libraries)

    def iter_possible_writers(self) -> Iterator[OutlineNode]:
        yield from self.mentions
        yield from self.index.iter_nodes(*filter(str.isupper, self._constants))

    def iter_reading_expressions(self, node: OutlineNode) -> Iterator[Read]:
        facts = node.facts
        if facts.is_opaque and node.may_contain(self.variable):
            if self.index.layout.is_always_test_code(node.module.path):
                raise IncompleteSearchError(f"{self.index.format_node(node)} has a syntax error")
            yield Read(node, node.module.get_line_number(node.start), ReadKind.INDIRECT)
        for key, kind in self._get_roles(node).items():
            if kind and isinstance(key, ast.expr):
                if any(access.key is key for access in node.accesses):
                    is_required, may_save = _is_required(facts, key), kind is ReadKind.DIRECT
                    yield Read.create(node, key, kind, is_required=is_required, may_save=may_save)
                    continue
                # `Option(envvar="K")` keeps the name for later, while `env("K")` reads it now.
                call = find_enclosing(facts, key, ast.Call)
                is_kept = call and (get_callee_last_name(call)[0].isupper() or not node.bound_names)
                yield Read.create(node, key, kind, is_deferred=is_kept or kind is ReadKind.INDIRECT)
        for call in facts.calls if self._specs else ():
            if (spec := READERS.find(self.get_library_name(node, call))) and spec in self._specs:
                is_client = spec.effect is ReadEffect.HAS_SIDE_EFFECT
                yield Read.create(node, call, ReadKind.DIRECT, has_side_effect=is_client)
        for call, words in commands.iter_commands(self.resolver, node):
            if self._is_read_by_child(node, words):
                modifies = commands.may_modify_home(words)
                yield Read.create(
                    node, call, ReadKind.INDIRECT, has_side_effect=modifies, via=CHILD_PROCESS
                )

    def has_write(self, node: OutlineNode) -> bool:
        is_bulk = not node.text_words.isdisjoint(("clear", "startswith"))
        is_sweep = is_bulk and self.index.is_test_code(node) and has_computed_write(node)
        is_named = any(
            a.is_write and a.variable
            for a in self.find_accesses(node)
            if node.may_contain(self.variable)
        )
        return (
            is_sweep
            or is_named
            or not {None, ReadKind.REMOVAL}.isdisjoint(self._get_roles(node).values())
        )

    def names_resource(self, node: OutlineNode) -> bool:
        return bool(self._find_keys(node))

    def has_computed_read(self, node: OutlineNode) -> bool:
        return has_computed_key(node) or "expandvars" in node.facts.words

    @cached_property
    def _constants(self) -> dict[str, list[OutlineNode]]:
        """The module and class statements that hold the variable's name, by the name they bind."""
        constants: dict[str, list[OutlineNode]] = {}
        for node in (node for node in self.mentions if not node.name and not node.is_import):
            is_value = all(get_callee_name(call) in _CONTAINERS for call in node.facts.calls)
            if is_value and any(name in " ".join(node.facts.strings) for name in self._names):
                for name in node.bound_names if not node.accesses else ():
                    constants.setdefault(name, []).append(node)
        return constants

    def _find_keys(self, node: OutlineNode) -> list[ast.AST]:
        """Return the strings, keywords and constants in `node` that stand for the variable."""
        if not any(map(node.may_contain, [*self._names, *self._constants])):
            return []
        facts = node.facts
        keys: list[ast.AST] = [
            constant
            for constant in facts.find_nodes(ast.Constant)
            if (text := get_string_constant(constant)) and text in facts.strings
            if text in self._names or _is_template_of(text, self.variable)
        ]
        keys += [word for word in facts.find_nodes(ast.keyword) if word.arg in self._names]
        for use in facts.find_nodes(ast.Name, ast.Attribute) if self._constants else ():
            name, parent = format_dotted_name(use), facts.parents[use]
            binders = set(self._constants.get(get_last_name(name), ())) - {node}
            if binders and binders.intersection(self.resolver.find_definitions(node, name)):
                is_enum = isinstance(parent, ast.Attribute) and parent.attr == "value"
                keys.append(parent if parent and is_enum else use)
        return keys

    def _iter_roles(self, node: OutlineNode) -> Iterator[tuple[ast.AST, ReadKind | None]]:
        """Yield each key in `node` with its kind of read, or None for a write. Omit the rest."""
        for key in self._find_keys(node):
            facts, actions = node.facts, {a.action for a in node.accesses if a.key is key}
            statement = find_enclosing(facts, key, ast.stmt) or key
            is_in_header = statement is facts.definition
            if _asserts_absence(facts, key):
                yield key, ReadKind.ABSENCE
            elif actions == {AccessKind.WRITE} and _is_prepended(facts.parents[key]):
                yield key, ReadKind.INDIRECT
            elif actions == {AccessKind.WRITE}:
                yield key, None
            elif AccessKind.DELETE in actions and may_raise_if_unset(node, key):
                yield key, ReadKind.REMOVAL
            elif actions == {AccessKind.READ}:
                if not is_in_header:  # A decorator, such as `skipif`, reads during collection.
                    yield key, ReadKind.DIRECT
            elif actions:  # `pop` and `setdefault` read, unless their result is dropped.
                is_dropped = isinstance(facts.parents[facts.parents[key] or key], ast.Expr)
                yield key, None if is_dropped or len(actions) == 1 else ReadKind.DIRECT
            elif any(node in binders for binders in self._constants.values()):
                yield key, ReadKind.CONSTANT
            elif not isinstance(statement, ast.Assert) and self._is_passed_to_writer(node, key):
                yield key, None
            elif self._is_saved_by_loop(node, statement):
                continue
            elif not isinstance(getattr(facts.parents[key], "ctx", None), ast.Store | ast.Del):
                is_template = (get_string_constant(key) or self.variable) not in self._names
                is_declared = is_in_header and not self.index.is_test_code(node)
                yield key, ReadKind.INDIRECT if is_declared or is_template else ReadKind.DIRECT

    def _is_saved_by_loop(self, node: OutlineNode, statement: ast.AST) -> bool:
        """Return whether `statement` is like `for key in (...): saved[key] = os.getenv(key)`."""
        is_save = self.index.is_test_code(node) and _SAVING_LOOP.fullmatch(ast.unparse(statement))
        return bool(is_save) and self.has_restore(node)

    def _is_passed_to_writer(self, node: OutlineNode, key: ast.AST) -> bool:
        """Return whether `key`, which is not the key of an access, names a variable to set."""
        facts = node.facts
        call, parent = find_enclosing(facts, key, ast.Call), facts.parents[key]
        if call and get_callee_last_name(call).startswith("assert"):
            return False
        has_value = isinstance(key, ast.keyword) or key in getattr(parent, "keys", ())
        is_test_code = self.index.is_test_code(node)
        if has_computed_write(node):
            return has_value or is_test_code or not self.has_computed_read(node)
        if call is None or has_value or not is_test_code:
            return has_value and is_test_code
        callees = self.resolver.find_definitions(node, get_callee_name(call))
        entries = (m for cls in callees for m in cls.members if m.name in ("__enter__", "__init__"))
        is_known = GUARDS.find(self.get_library_name(node, call)) is not None
        is_named = get_callee_last_name(call) in ("set", "unset")
        return is_known or is_named or any(map(has_computed_write, (*callees, *entries)))

    @cached_property
    def _program_words(self) -> set[str]:
        """The words by which a command line names a program that reads the variable."""
        nodes = (node for node in self.mentions if not self.index.is_test_code(node))
        paths = {node.module.path for node in nodes if any(self._get_roles(node).values())}
        scripts = {*map(get_module_stem, paths), *map(self.index.get_package_name, paths)}
        return {self._program, *scripts, *(["executable"] if scripts else [])}

    def _is_read_by_child(self, node: OutlineNode, words: list[str]) -> bool:
        if _READ_BY_ANY_CHILD.fullmatch(self.variable):
            return not commands.is_inert(words)
        if words[0] in commands.THIRD_PARTY_PROGRAMS:
            return words[0] == self._program
        # `python -c` and `python -m` name what they run; `python script` may run any script.
        ignored = {"executable"} if "-c" in words or "-m" in words else set()
        return bool((self._program_words - ignored) & get_words(node))


def has_computed_key(node: OutlineNode) -> bool:
    """Return whether `node` reads a variable whose name is not a constant."""
    accesses = node.accesses if node.may_contain("env") else ()
    return any(a.action is AccessKind.READ and a.key and not a.variable for a in accesses)


def has_computed_write(node: OutlineNode) -> bool:
    """Return whether `node` writes or patches a variable whose name is not a constant."""
    for access in node.accesses:
        if access.part is StatePart.VARIABLES and access.variable is None:
            user = node.facts.parents[access.accessor]
            is_patched = isinstance(user, ast.Call) and get_callee_last_name(user) in _PATCH_METHODS
            if access.is_write or (access.action is AccessKind.ESCAPE and is_patched):
                return True
    return False


def _is_prepended(write: ast.AST | None) -> bool:
    """Return whether `write` is a call of `monkeypatch.setenv` that keeps the old value."""
    return isinstance(write, ast.Call) and get_call_argument(write, 2, "prepend") is not None


def may_raise_if_unset(node: OutlineNode, key: ast.AST) -> bool:
    """Return whether the removal of `key` has no default, no `raising=False` and no check."""
    user = node.facts.parents[key]
    if isinstance(user, ast.Call) and (len(user.args) + len(user.keywords) > 1):
        return False
    # A comparison on a later line, such as an assertion of absence, cannot prevent the error.
    return node.facts.words.isdisjoint(("KeyError", "unsetenv")) and not any(
        ast.compare(check.left, key) and check.lineno <= getattr(key, "lineno", 0)
        for check in node.facts.find_nodes(ast.Compare)
    )


def _is_template_of(text: str, variable: str) -> bool:
    """Return whether `text` makes a shell, a formatter or another interpreter read `variable`."""
    name = re.escape(variable)
    reference = rf"(?:[$%{{]|env[.:\[]|printenv ){name}(?!\w)"
    access = rf"env\S*\W{name}\W|\W{name}\W\s+(?:not\s+)?in\s+\S*environ"
    return variable in text and re.search(f"{reference}|{access}", text) is not None


def _asserts_absence(facts: Facts, key: ast.AST) -> bool:
    user = facts.parents[key]
    if "AssertionError" in facts.names:  # The code may expect the assertion to fail.
        return False
    if isinstance(user, ast.Call) and get_callee_last_name(user) in ("get", "getenv"):
        key, user = user, facts.parents[user]
    match user:
        case ast.Compare(_, [ast.NotIn()]) | ast.Compare(_, [ast.Is()], [ast.Constant(None)]):
            return isinstance(facts.parents[user], ast.Assert)
        case ast.UnaryOp(ast.Not()):
            return isinstance(facts.parents[user], ast.Assert)
        case ast.Call(args=[first, *_]):
            return first is key and get_callee_last_name(user) in _ABSENCE_ASSERTIONS
    return False


def _is_required(facts: Facts, key: ast.AST) -> bool:
    """Return whether `key` is in an `os.environ[key]` that always runs and may raise."""
    guards = (ast.If, ast.IfExp, ast.BoolOp, ast.Try, ast.With, ast.Lambda)
    is_guarded = any(isinstance(outer, guards) for outer in facts.iter_ancestors(key))
    return isinstance(facts.parents[key], ast.Subscript) and not is_guarded
