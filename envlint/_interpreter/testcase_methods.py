"""The names of the modelled methods of `unittest.TestCase` and of similar base classes."""

from envlint._interpreter import names
from envlint._interpreter import values as v
from envlint._interpreter.entry_points import get_lifecycle_suffix
from envlint._interpreter.execution import Execution
from envlint._interpreter.values import Value
from envlint._library_specs.scopes import Scope

STACK_NAME_BY_METHOD = {
    "addCleanup": "cleanups",
    "addAsyncCleanup": "cleanups",
    "enterContext": "cleanups",
    "enterAsyncContext": "cleanups",
    "enter_context": "cleanups",
    "useFixture": "cleanups",
    "doCleanups": "cleanups",
    "setUpPyfakefs": "cleanups",
    "addClassCleanup": Scope.CLASS,
    "enterClassContext": Scope.CLASS,
    "doClassCleanups": Scope.CLASS,
    "setUpClassPyfakefs": Scope.CLASS,
}
_OTHER_METHODS = ("skipTest", "fail", "subTest", "run", "__call__", "patch", "__init__")
_FRAMEWORK_METHODS = ("addCleanup", "addClassCleanup", "useFixture", "skipTest", "fail", "patch")


def has_model(name: str) -> bool:
    is_lifecycle_method = get_lifecycle_suffix(name) in ("", "class")
    return (
        name in STACK_NAME_BY_METHOD
        or name in _OTHER_METHODS
        or name.startswith("assert")
        or is_lifecycle_method
    )


def is_reimplemented(execution: Execution, cls: v.ClassValue, name: str, member: Value) -> bool:
    """Return whether `member` is a test framework's own version of the modelled method `name`.

    A project such as testtools defines `addCleanup` itself. The model is used instead of that code.
    """
    definition = v.unwrap_function(member)
    if definition is None or not (name in _FRAMEWORK_METHODS or name.startswith("assertRaises")):
        return False
    is_test_case = any(
        base.endswith("Case") for base in names.get_external_base_names(execution, cls)
    )
    return is_test_case and not execution.context.is_test_code(definition.node.site.definition.path)
