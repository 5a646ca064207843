"""Models of the guards in the testfixtures package: `Replacer`, `Replace` and `TempDirectory`.

Their own writes are never reported. testfixtures itself warns about one that is not restored.
"""

from envlint._interpreter import values as v
from envlint._interpreter.execution import Execution
from envlint._interpreter.models import patches
from envlint._interpreter.state import WriteMechanism
from envlint._interpreter.values import UNSET, Arguments, ObjectKind, Value
from envlint._syntax import operations as ir

NOT_THERE = v.ExternalRef("testfixtures.not_there")
_ACTIVE_DIRECTORIES = "<instances of TempDirectory>"


def create_replacer(execution: Execution, site: ir.Site) -> Value:
    return execution.allocate(ObjectKind.REPLACER, site)


def call_replace(execution: Execution, arguments: Arguments) -> Value | None:
    """Model `Replace(...)` and `@replace(...)`. Return None unless the target is a resource."""
    patch = _create_patch(arguments)
    return patches.create_patcher(execution, patch, arguments.site) if patch else None


def _create_patch(
    arguments: Arguments,
) -> patches.VariablesPatch | patches.OsAttributesPatch | None:
    """Return the patch that the arguments of `Replace` describe, or None if it is irrelevant."""
    target, replacement = arguments.get(0, "target"), arguments.get(1, "replacement") or v.NONE
    container, name = arguments.get(3, "container") or target, arguments.get(5, "name")
    separator = v.get_string(arguments.get(6, "sep")) or "."
    owner, _, last_name = (v.get_string(target) or "").rpartition(separator)
    if patches.get_os_attribute_name(v.Const(owner.replace(separator, ".")), None) == "environ":
        container, name = v.ENVIRON, v.Const(last_name)
    if name and v.is_environ(container):
        return patches.VariablesPatch(((name, UNSET if replacement == NOT_THERE else replacement),))
    attribute = patches.get_os_attribute_name(container, name)
    return patches.OsAttributesPatch(((attribute, replacement),)) if attribute else None


def create_directory(execution: Execution, arguments: Arguments) -> Value:
    """Model `TempDirectory(cwd=True)`, which changes the directory as soon as it is created."""
    directory = create_replacer(execution, arguments.site)
    path = execution.get_unknown(arguments.site)
    patches.patch_directory(execution, directory, path, arguments.site, WriteMechanism.MANAGED)
    execution.store(_ACTIVE_DIRECTORIES, directory, directory)
    return directory


def clean_up_directories(execution: Execution, arguments: Arguments) -> Value:
    """Model `TempDirectory.cleanup_all()`."""
    for directory in reversed(execution.get_record(_ACTIVE_DIRECTORIES).values()):
        patches.undo_patch(execution, directory, arguments.site)
    return v.NONE


def call_replacer_method(
    execution: Execution, replacer: Value, name: str, arguments: Arguments
) -> Value | None:
    """Model the method `name` of a `Replacer` or `TempDirectory`. Return None without a model."""
    site = arguments.site
    match name:
        case "__enter__":
            return replacer
        case "restore" | "cleanup" | "__exit__":
            with execution.override_modes(in_teardown=True):
                patches.undo_patch(execution, replacer, site)
        case "in_environ" if key := arguments.get(0, "name"):
            value = arguments.get(1, "replacement") or v.NONE
            patches.patch_variable(
                execution, replacer, key, UNSET if value == NOT_THERE else value, site
            )
        case "replace" | "__call__" if patch := _create_patch(arguments):
            if isinstance(patch, patches.VariablesPatch):
                patches.patch_variable(execution, replacer, *patch.values[0], site)
            else:
                patches.patch_os_attribute(
                    execution, replacer, *patch.values[0], site, WriteMechanism.MANAGED
                )
            return arguments.get(1, "replacement")
        case _:
            return None
    return v.NONE
