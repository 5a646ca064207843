"""Models of `pytest.fixture`, of marks, and of the fixtures of pytest and plugins that restore."""

from envlint._interpreter import values as v
from envlint._interpreter.execution import Execution
from envlint._interpreter.models import containers, guards, patches, stacks, stubs
from envlint._interpreter.state import WriteMechanism
from envlint._interpreter.values import Arguments, Const, ObjectKind, Value
from envlint._library_specs.lookup import FIXTURES
from envlint._library_specs.scopes import Scope, parse_fixture_scope
from envlint._library_specs.spec_types import PatcherModel
from envlint._syntax import operations as ir

FIXTURE_VALUES_KEY = "<fixtures>"
MARKS_KEY = "<marks>"
REQUESTER_KEY = "<requester>"
"""The key, in the record of `request`, of the object that sets up a fixture on demand."""
MODELLED_FIXTURE_SCOPES = {name: spec.scope for name, spec in FIXTURES.specs.items()}
"""The scope of each fixture that has a model, by name."""
FIXTURES_USING_MONKEYPATCH = [
    name for name, spec in FIXTURES.specs.items() if spec.model is PatcherModel.PYTESTER
]
_PYTESTER_VARIABLES = ("PYTEST_DEBUG_TEMPROOT", "HOME", "USERPROFILE", "PY_COLORS")


def declare_fixture(execution: Execution, arguments: Arguments) -> Value:
    first = arguments.get(0, "fixture_function")
    scope = arguments.keywords.get("scope") or (first if v.get_string(first) else None)
    # Treat a computed scope as "module": a fix must not add the function-scoped `monkeypatch`.
    scope_name = "function" if scope is None else v.get_string(scope) or "module"
    return v.FixtureValue(
        parse_fixture_scope(scope_name) or Scope.FUNCTION,
        autouse=guards.is_option_enabled(arguments.keywords.get("autouse")),
        name=v.get_string(arguments.keywords.get("name")),
        function=first if v.unwrap_function(first) else None,
    )


def create_mark(execution: Execution, name: str, arguments: Arguments) -> Value:
    first = arguments.get(0, "argnames")
    if first and v.unwrap_function(first):
        return first
    argument_names: list[str | None] = []
    if name == "usefixtures":
        argument_names = [v.get_string(argument) for argument in arguments.positional]
    elif name == "parametrize" and first and "indirect" not in arguments.keywords:
        name_values = [first] if v.get_string(first) else containers.get_elements(execution, first)
        argument_names = [
            part.strip()
            for argument in name_values
            for part in (v.get_string(argument) or "").split(",")
        ]
    return v.MarkValue(name, tuple(filter(None, argument_names)))


def set_up_fixture(execution: Execution, name: str, stack: Value, arguments: Arguments) -> Value:
    """Set up the modelled or configured guard fixture `name`, and push its teardown on `stack`."""
    site, spec = arguments.site, FIXTURES.specs.get(name)
    match spec and spec.model:
        case PatcherModel.PYTESTER:
            return _set_up_pytester(execution, arguments.keywords["monkeypatch"], site)
        case PatcherModel.MOCKER:
            return execution.allocate(ObjectKind.MOCKER, site, {"stack": stack})
        case PatcherModel.MONKEYPATCH:
            manager = patches.create_monkeypatch(execution, site, WriteMechanism.MANAGED)
        case PatcherModel.FAKE_FILESYSTEM:
            manager = patches.create_patcher(execution, patches.FakeFilesystemPatch(), site)
        case _:
            manager = patches.create_patcher(execution, patches.FullGuardPatch(), site)
    return stacks.push_context(execution, stack, Arguments((manager,), {}, site))


def _set_up_pytester(execution: Execution, monkeypatch: Value, site: ir.Site) -> Value:
    pytester_directory = execution.get_unknown("pytester", dotted_name="pytester")
    patches.call_monkeypatch_method(
        execution, monkeypatch, "chdir", Arguments((pytester_directory,), {}, site)
    )
    for key in _PYTESTER_VARIABLES:
        patches.patch_variable(execution, monkeypatch, Const(key), pytester_directory, site)
    return pytester_directory


def _get_fixture_value(execution: Execution, request: Value, arguments: Arguments) -> Value | None:
    """Model `request.getfixturevalue(name)`. Return None if the value is unknown."""
    name = arguments.get(0, "argname") or v.NONE
    if value := execution.get_field(FIXTURE_VALUES_KEY, v.get_string(name)):
        return value
    requester = execution.get_field(request, REQUESTER_KEY)
    if not isinstance(requester, v.ModelData):
        return None
    fixture_value: Value | None = requester.data.request_fixture(execution, name, arguments.site)
    return fixture_value


def call_fixture_method(
    execution: Execution, receiver: Value, name: str, arguments: Arguments
) -> Value | None:
    """Model the method `name` of the `request` fixture or of pytest-mock's `mocker`."""
    stack = execution.get_record(receiver)["stack"]
    if name in ("addfinalizer", "node.addfinalizer"):
        return stacks.push_call(execution, stack, arguments)
    if name == "getfixturevalue":
        return _get_fixture_value(execution, receiver, arguments)
    if name == "node.get_closest_marker" and (marks := execution.get_field(receiver, MARKS_KEY)):
        is_marked = containers.evaluate_contains(
            execution, marks, arguments.get(0, "name") or v.NONE
        )
        if v.get_string(arguments.get(0, "name")) and len(arguments.values) == 1:
            return (
                execution.allocate(ObjectKind.OBJECT, arguments.site)
                if is_marked == v.TRUE
                else v.NONE
            )
    if name == "stopall":
        stacks.unwind_stack(execution, stack, arguments.site)
        return v.NONE
    if name.endswith("Mock"):
        return stubs.call_mock_class(execution, arguments)
    patcher = None
    if name == "patch.dict":
        patcher = guards.call_patch_dict(execution, arguments)
    elif name in ("patch", "patch.object"):
        patcher = guards.call_patch_attribute(execution, arguments, is_object=name != "patch")
    return patcher and stacks.push_context(
        execution, stack, Arguments((patcher,), {}, arguments.site)
    )
