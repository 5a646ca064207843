"""Detect the findings that no rewrite can fix, and say how to fix each manually."""

import ast
import os
from itertools import takewhile

from envlint._base.rules import RuleCode
from envlint._fixes.editing.definition import EditableFunction
from envlint._fixes.editing.edit_buffer import UnfixableError
from envlint._fixes.external_wrappers import find_external_decorators
from envlint._fixes.fix_targets import FixTarget
from envlint._interpreter.entry_points import EntryPointRole, UnittestStatus
from envlint._interpreter.state import ResourceKind, WriteKind
from envlint._interpreter.values import get_string
from envlint._library_specs.lookup import get_last_name
from envlint._library_specs.specs import ENVIRON_ATTRIBUTES
from envlint._syntax.facts import Facts, format_dotted_name
from envlint._syntax.limits import NotAnalyzed

_PATCHING_CALLS = ("patch", "object", "setattr", "multiple", "MonkeyPatch", "MockPatch")


def describe_error(error: Exception) -> str:
    """Return the `no_fix` reason for `error`, which must not hide a finding or stop other fixes."""
    if isinstance(error, UnfixableError | NotAnalyzed):
        return str(error)
    if os.environ.get("ENVLINT_DEBUG"):
        raise error
    return f"internal error ({type(error).__name__}); please report it"


def find_manual_remedy(target: FixTarget) -> str | None:
    """Return why no rewrite can fix `target`, with the manual remedy; None if one may."""
    file, function = target.file, target.function
    statuses = {entry_point.unittest_status for entry_point in target.entry_points}
    if any(leak.framework for leak in target.leaks):
        return "later steps of the scenario may depend on the change"
    if file.analysis.limit_errors:
        return "part of the file is not analyzed"
    if any(attributed.finding.code == RuleCode.RUN_WIDE_SETTING for attributed in target.findings):
        return "a session-wide setting is usually deliberate; if not, move it into a fixture"
    if function is None:
        return None
    if EntryPointRole.IMPORT in target.roles:
        alternative = "setUpModule" if file.is_unittest else "a fixture"
        return f"this function runs at import time; call it from {alternative} instead"
    is_defaulted = all(leak.verb is WriteKind.DEFAULTED for leak in target.leaks)
    if is_defaulted and _has_no_save(function):
        return "delete the variable if it was unset, or else restore its saved value"
    if function.name == "__init__" and UnittestStatus.YES in statuses:
        return "__init__ runs during collection; move the change into setUp"
    # `__wrapped__` bypasses pytest's decorator.
    callers = file.find_nodes_naming("__wrapped__")
    chains = (chain for caller in callers for chain in caller.facts.attribute_chains)
    if any(f".{function.name}.__wrapped__." in f".{chain}." for chain in chains):
        return "this function is also called through __wrapped__; restore the change in each caller"
    if _may_run_once(target, function):
        alternative = "setUpClass" if file.is_unittest else "a higher-scoped fixture"
        return f"the write runs only once and later tests share it; move it into {alternative}"
    if not target.resources.isdisjoint(target.iter_exempt_resources()):
        return "a fix would also restore a suppressed or allowed write in this function"
    if target.is_also_monkeypatched and file.fixtures.is_overridden("monkeypatch"):
        return "the project's monkeypatch fixture may restore the leaked value; write through it"
    removed = {
        get_string(leak.resource.key) for leak in target.leaks if leak.verb is WriteKind.REMOVED
    }
    if removed & Facts(*function.all_decorators).strings and find_external_decorators(function):
        return "the removal may undo what a decorator has set; restore the value around that"
    if ResourceKind.DIRECTORY in target.resource_kinds and _is_getcwd_mocked(target, function):
        return "os.getcwd is mocked here; save the directory before the mock, and restore it"
    return None


def _has_no_save(function: EditableFunction) -> bool:
    """Return whether `function` is a generator with no access before its `yield`."""
    before = takewhile(
        lambda line: not line.facts.find_nodes(ast.Yield, ast.YieldFrom), function.lines
    )
    words = (*ENVIRON_ATTRIBUTES, "getenv")
    return function.is_generator and all(line.facts.words.isdisjoint(words) for line in before)


def _is_getcwd_mocked(target: FixTarget, function: EditableFunction) -> bool:
    """Return whether `os.getcwd` may be mocked while the leaking function runs.

    A guard would then save the mock's result, and not the real working directory.
    """
    own, fixtures = function.outline_node, target.file.fixtures
    used = [*fixtures.find_requested(own), *fixtures.find_automatic(own), *target.entered_nodes]
    for facts in (user.facts for user in [own, own.parent, *used] if user):
        names = [node.attr for node, _ in facts.assignments if isinstance(node, ast.Attribute)]
        names += map(get_last_name, Facts(*facts.find_calls(*_PATCHING_CALLS)).strings)
        if "getcwd" in names:
            return True
    return False


def _may_run_once(target: FixTarget, function: EditableFunction) -> bool:
    """Return whether the write depends on a persistent flag that `function` itself sets.

    Such a write is one-time initialization, which later tests need too.
    """
    writes = target.write_statements
    returns = [exit for exit in function.return_statements if exit.span < writes[0].span]
    enclosing = (outer.tree for statement in [*writes, *returns] for outer in statement.path[:-1])
    conditions = Facts(*(tree.test for tree in enclosing if isinstance(tree, ast.If)))
    return not _find_persistent_names(function.body_facts).isdisjoint(conditions.words)


def _find_persistent_names(facts: Facts) -> set[str]:
    """Return the globals, nonlocals, class attributes and shared containers that are modified."""
    names = facts.global_names.union(*(node.names for node in facts.find_nodes(ast.Nonlocal)))
    containers = [getattr(call.func, "value", None) for call in facts.find_calls("add", "append")]
    for target, _ in facts.assignments:
        if isinstance(target, ast.Subscript):
            containers.append(target.value)
        elif isinstance(target, ast.Attribute):
            owner = get_last_name(format_dotted_name(target.value))
            if owner in ("cls", "__class__", "type()") or owner[0].isupper():
                names |= {target.attr}
    container_names = map(format_dotted_name, containers)
    return {*names, *(name for name in container_names if name.isupper() or name.startswith("_"))}
