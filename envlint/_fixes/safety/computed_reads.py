"""Find reads of a variable whose full name is not in the Python source.

The code builds the name from a prefix, takes it from a data file, or declares it to a library.
"""

import ast
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain

from envlint._fixes.safety.commands import iter_commands
from envlint._fixes.safety.reads import Read, ReadKind
from envlint._fixes.safety.variable_reads import (
    VariableReadDetector,
    has_computed_key,
    has_computed_write,
)
from envlint._library_specs.spec_types import AccessKind
from envlint._project.usage_index import UsageIndex, get_header_line
from envlint._syntax.facts import get_string_constant
from envlint._syntax.modules import OutlineNode

_MAX_CALLERS = 20
"""Code with more transitive callers is a project's settings system, which any test may reach."""
_PREFIX_WORDS = ("prefix", "PREFIX", "startswith")
_DECLARING_NAMES = {"auto_envvar_prefix", "from_prefixed_env"}
"""click and Flask read every variable with this prefix."""


def iter_computed_reads(detector: VariableReadDetector) -> Iterator[Read]:
    """Yield the lines that may read the variable of `detector` through a computed name.

    Most code reaches some computed read, such as `os.environ["APP_" + name.upper()]`. So a caller
    counts only if it spells the rest of the name, as `get_setting("mode")` does for APP_MODE, or
    names a data file that has the name.
    """
    index, variable = detector.index, detector.variable
    for node, line in index.iter_data_file_users(variable):
        is_local = any(map(partial(_may_expand_names, detector), node.module.iter_all_nodes()))
        if is_local or detector.may_reach_read(node):
            yield _create_read(node, line)
    for cls, names in index.memoize("settings", lambda: _find_settings_classes(index)):
        if any(f"{variable.upper()}_".startswith(f"{name}_") for name in names):
            yield _create_read(cls)
    for node in index.iter_nodes(*sorted(_DECLARING_NAMES)):
        prefixes = (f"{text.upper().replace('-', '_')}_" for text in index.collect_strings(node))
        if variable.startswith(tuple(prefixes)) and _collect_names(node) & _DECLARING_NAMES:
            yield _create_read(node)
    for end in [0, *(match.end() for match in re.finditer("(?<=[^_])_(?=.)", variable))]:
        prefix, rest = variable[:end], variable[end:].strip("_")
        # A whole name is seldom spelled otherwise, and that is cheaper to find than the getters.
        if not prefix and not any(_iter_spellings(index, "", rest, callers=None)):
            continue
        readers = index.memoize(("prefix", prefix), partial(_find_readers, index, prefix))
        for reader in readers if prefix else ():
            if any(access.action is AccessKind.BULK_READ for access in reader.accesses):
                # A test that calls the scan itself may depend on all that it returns.
                callers = [reader, *(user for user, _ in index.iter_references(reader))]
                yield from (_create_read(user) for user in callers if user.name.startswith("test"))
        if readers:
            users = index.memoize(("callers", prefix), partial(_find_callers, index, readers))
            yield from _iter_spellings(index, prefix, rest, users)


def _may_expand_names(detector: VariableReadDetector, node: OutlineNode) -> bool:
    """Return whether `node` may read a variable that a data file names, or run a script."""
    return detector.has_computed_read(node) or any(iter_commands(detector.resolver, node))


def _create_read(node: OutlineNode, line: int = 0) -> Read:
    line = line or get_header_line(node) + node.is_function
    return Read(node, line, ReadKind.INDIRECT, is_deferred=True, via="a computed name")


def _iter_spellings(
    index: UsageIndex, prefix: str, rest: str, callers: list[OutlineNode] | None
) -> Iterator[Read]:
    """Yield the lines of `callers` that spell `rest`, the part of a name after `prefix`.

    If `callers` is empty, any code may be a caller. If it is None, yield every spelling.
    """
    names = {rest.upper(), rest.upper().partition("__")[0]}
    names |= {rest.upper().rpartition("_")[2]} if callers and prefix else set()
    words = sorted({word for name in names for word in (name, name.lower(), name.title())})
    for node in callers or index.iter_nodes(*words):
        if not any(map(node.may_contain, words)) or _supplies_value(index, node, words):
            continue
        uses: list[ast.expr] = node.facts.find_nodes(ast.Constant, ast.Attribute)
        is_field = node.parent and not node.name
        for use in uses + node.facts.find_nodes(ast.Name) if is_field else uses:
            string = get_string_constant(use)
            text = string or getattr(use, "attr", None) or getattr(use, "id", "")
            # Among all code, a lower-case word is as common as `args.mode`, so it needs evidence.
            evidence = [prefix, index.is_test_code(node), not isinstance(use, ast.Attribute)]
            is_specific = callers != [] or text.isupper() or sum(map(bool, evidence)) > 1
            is_spelled = text.upper().replace("-", "_").strip("_").partition(".")[0] in names
            if is_spelled and is_specific and (prefix or string != rest):
                yield _create_read(node, node.facts.get_line_number(use))


def _supplies_value(index: UsageIndex, node: OutlineNode, words: list[str]) -> bool:
    """Return whether the test code `node` has configuration text such as `mode = 1`."""
    names = "|".join(map(re.escape, words))
    entry = re.compile(rf"""(?m)^\s*["']?(?:{names})(?:__\w+)?["']?\s*[:=]""")
    return index.is_test_code(node) and any(map(entry.search, node.facts.strings))


def _find_callers(index: UsageIndex, readers: list[OutlineNode]) -> list[OutlineNode]:
    """Return `readers` and their transitive callers, or an empty list if any code may be one."""
    callers, tests = list(readers), dict[OutlineNode, None]()
    for node in callers:
        users = (user for user, _ in index.iter_references(node))
        for user in chain([node], users, (member for member in node.members if not member.name)):
            if user.name.startswith("test") and index.is_test_code(user):
                tests[user] = None
            elif user not in callers:
                callers.append(user)
            if len(callers) > _MAX_CALLERS or index.is_registered(node):
                return []
    return [*callers, *tests]


def _find_readers(index: UsageIndex, prefix: str) -> list[OutlineNode]:
    """Return the definitions that hold `prefix` as a string, to build or select variable names.

    For the empty prefix, return those that read a key whose case or spelling they compute.
    """
    if not prefix:
        found = index.find_nodes_matching("environ", r"\.upper\(\)|def __getattr__")
        found = [n for n in found if n.name == "__getattr__" or "upper" in n.facts.attributes]
        return list(filter(has_computed_key, found))
    nodes = list(index.iter_nodes(prefix, prefix.lower()))
    for stem in (prefix.rstrip("_"), prefix.rstrip("_").lower()):
        quoted = index.find_nodes_matching(stem, rf"""{re.escape(stem)}["']""")
        nodes += (node for node in quoted if any(map(node.may_contain, _PREFIX_WORDS)))
    return [node for node in dict.fromkeys(nodes) if _uses_prefix(index, node, prefix)]


def _collect_names(node: OutlineNode) -> set[str]:
    """Return the identifiers, keywords and strings in the code of `node`, without its comments."""
    keywords = (keyword.arg or "" for keyword in node.facts.find_nodes(ast.keyword))
    return {*node.facts.words, *node.facts.strings, *node.facts.parameters, *keywords}


def _uses_prefix(index: UsageIndex, node: OutlineNode, prefix: str) -> bool:
    facts, is_test_code = node.facts, index.is_test_code(node)
    if is_test_code and has_computed_write(node):
        return False  # It sets or removes the variables with that prefix.
    if any(base.endswith("Settings") for base in (node.parent or node).facts.bases):
        return False  # `_find_settings_classes` knows the fields.
    has_prefix = any("prefix" in name.lower() for name in _collect_names(node))
    texts = {re.sub(r"[%{].*", "", text) for text in facts.strings}
    is_held = not {prefix, prefix.rstrip("_")}.isdisjoint(map(str.upper, texts))
    is_reader = is_held and (has_prefix or bool(node.accesses))
    return is_reader or (prefix in texts and not is_test_code)


def _find_settings_classes(index: UsageIndex) -> list[tuple[OutlineNode, set[str]]]:
    """Return each pydantic settings class, with the upper-case names of its variables."""
    nodes = index.iter_nodes("BaseSettings")
    roots = [node for node in nodes if any(b.endswith("BaseSettings") for b in node.facts.bases)]
    found = []
    for cls in (cls for root in roots for cls in (root, *index.find_subclasses(root))):
        bases = index.resolver.find_class_hierarchy(cls)
        members = [member for base in bases for member in base.iter_with_members()]
        prefixes = {"", *(text for member in members for text in member.facts.strings)}
        fields = {name for member in members if not member.name for name in member.bound_names}
        # A string alone may be the alias of a field.
        names = {(prefix + name).upper() for prefix in prefixes for name in (*fields, "")}
        found.append((cls, names - {""}))
    return found
