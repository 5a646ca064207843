"""Models of functions in the standard library and in pytest."""

from collections.abc import Callable

from envlint._interpreter import attributes, definitions, names, testcase_methods, write_log
from envlint._interpreter import values as v
from envlint._interpreter.callees import builtin, methods, unittest_case
from envlint._interpreter.execution import AssertionOutcome, Execution, PathTerminated
from envlint._interpreter.models import (
    containers,
    directory,
    environment,
    guards,
    patches,
    pytest_fixtures,
    stacks,
    testfixtures,
)
from envlint._interpreter.state import HeapRecord, RaiseSignal, WriteMechanism
from envlint._interpreter.values import NONE, UNSET, Arguments, ObjectKind, Value, WrapperKind
from envlint._library_specs.lookup import PRIMITIVES, get_last_name
from envlint._library_specs.scopes import Scope
from envlint._library_specs.spec_types import AccessKind, PrimitiveSpec, StatePart
from envlint._library_specs.specs import TEMPORARY_DIRECTORIES
from envlint._syntax import operations as ir

_PATH_IDENTITY_FUNCTIONS = (
    "os.fspath",
    "os.fsdecode",
    "os.fsencode",
    "os.path.normpath",
    "os.path.expanduser",
)
_ABSOLUTE_PATH_FUNCTIONS = ("os.path.abspath", "os.path.realpath", "os.open", "py.path.local")
_NAMED_TUPLE_CONSTRUCTOR = "collections.namedtuple.__new__"
_SERIALIZERS = ("json.dumps", "json.loads", "pickle.dumps", "pickle.loads")
_DIRECTORY_PREDICATES = ("os.path.exists", "os.path.isdir", "os.path.isabs")
"""These are true for a saved working directory."""
_EXCEPTION_BY_FUNCTION = {
    "pytest.skip": "Skipped",
    "pytest.xfail": "Failed",
    "pytest.fail": "Failed",
    "pytest.exit": "SystemExit",
    "sys.exit": "SystemExit",
}


def call_library_function(execution: Execution, name: str, arguments: Arguments) -> Value | None:
    """Model a call of the function with the dotted `name`. Return None if there is no model."""
    first, site = arguments.get(0), arguments.site
    if model := _MODELS.get(name):
        return model(execution, arguments)
    if primitive := PRIMITIVES.specs.get(name):
        return _call_primitive(execution, primitive, arguments)
    if name.startswith("builtins.") and (
        result := builtin.call_builtin(execution, name[9:], arguments)
    ):
        return result
    if name == "pytest.fail":
        execution.on_assertion(AssertionOutcome.FAILS, arguments.values)
    if name in _EXCEPTION_BY_FUNCTION:
        execution.raise_exception(RaiseSignal(_EXCEPTION_BY_FUNCTION[name]))
    if name == "os._exit" or name.startswith("os.exec"):
        raise PathTerminated
    if name in _PATH_IDENTITY_FUNCTIONS and isinstance(first, v.SavedValue | v.Const):
        return first
    if name in _SERIALIZERS and execution.get_field(first, containers.REMAINDER_KEY) == v.ENVIRON:
        # A serialized snapshot is represented by a copy of the dict.
        return _call_copy(execution, arguments, is_deep=True)
    if (
        name in _DIRECTORY_PREDICATES
        and isinstance(first, v.SavedValue)
        and directory.is_tracked(execution)
    ):
        return v.TRUE
    if name == "os.path.join" and len(arguments.positional) == 1:
        return first
    if name == "os.path.dirname" and (parent := directory.find_ancestor(first)):
        return parent
    if (
        name == "os.path.join"
        and len(arguments.positional) == 2
        and (ancestor := directory.find_ancestor(*arguments.positional))
    ):
        return ancestor
    if name in ("builtins.__import__", "importlib.import_module") and v.get_string(first) == "os":
        return v.OS
    if name in _ABSOLUTE_PATH_FUNCTIONS:
        return directory.get_absolute_path(execution, first)
    if name.startswith("pathlib.") and name.endswith("Path") and len(arguments.positional) < 2:
        return (
            first if isinstance(first, v.SavedValue | v.Const) else None if first else v.Const(".")
        )
    if name.startswith("pytest.mark.") and name.count(".") == 2:
        return pytest_fixtures.create_mark(execution, name.rpartition(".")[2], arguments)
    if definitions.is_wrapper_name(name) and first:
        return definitions.apply_decorator(execution, v.ExternalRef(name), first, site)
    if name.startswith("unittest.TestCase.") and first and testcase_methods.has_model(name[18:]):
        return unittest_case.call_testcase_method(
            execution, first, name[18:], arguments.drop_positional()
        )
    if name.startswith("testfixtures."):
        return _call_testfixtures(execution, name, arguments)
    return guards.call_patcher(execution, name, arguments)


def _call_testfixtures(execution: Execution, name: str, arguments: Arguments) -> Value | None:
    last_name, site = get_last_name(name), arguments.site
    if last_name in TEMPORARY_DIRECTORIES and guards.is_option_enabled(
        arguments.keywords.get("cwd")
    ):
        if last_name == "tempdir" or arguments.keywords.get("create") == v.FALSE:
            return patches.create_patcher(
                execution, patches.DirectoryPatch(execution.get_unknown(site)), site
            )
        return testfixtures.create_directory(execution, arguments)
    if last_name == "cleanup_all":
        return testfixtures.clean_up_directories(execution, arguments)
    if last_name == "replace":
        return testfixtures.call_replace(execution, arguments)
    return guards.call_patcher(execution, name, arguments)


def _call_primitive(
    execution: Execution, primitive: PrimitiveSpec, arguments: Arguments
) -> Value | None:
    """Model `os.getcwd`, `os.chdir`, `os.getenv`, `os.putenv` or an equivalent function."""
    is_read = primitive.action is AccessKind.READ
    if primitive.part is StatePart.DIRECTORY:
        return directory.read_cwd(execution) if is_read else _call_chdir(execution, arguments)
    return _call_getenv(execution, arguments) if is_read else _call_putenv(execution, arguments)


def _call_chdir(execution: Execution, arguments: Arguments) -> Value:
    path = (
        arguments.get(0, "path")
        or arguments.keywords.get("fd")
        or execution.get_unknown(arguments.site)
    )
    os_record = execution.get_record(v.OS)
    # The callee is the real `os.chdir`, imported before any mock was installed: bypass the mock.
    execution.set_record(v.OS, {name: stub for name, stub in os_record.items() if name != "chdir"})
    is_fake = os_record.get("chdir") == execution.get_unknown("fake chdir")
    if not is_fake:
        directory.change_directory(execution, path, arguments.site)
    execution.set_record(v.OS, os_record)
    return NONE


def _call_putenv(execution: Execution, arguments: Arguments) -> Value:
    key = arguments.get(0) or execution.get_unknown(arguments.site)
    environment.set_process_variable(execution, key, arguments.get(1) or UNSET, arguments.site)
    return NONE


def _call_getenv(execution: Execution, arguments: Arguments) -> Value | None:
    environ = environment.get_environ(execution)
    is_known = containers.is_container(environ)
    return methods.call_mapping_method(execution, environ, "get", arguments) if is_known else None


def _call_copy(execution: Execution, arguments: Arguments, *, is_deep: bool) -> Value | None:
    original = arguments.get(0)
    if original and (v.is_kind(original, ObjectKind.DICT) or (is_deep and v.is_environ(original))):
        return execution.allocate(
            ObjectKind.DICT, arguments.site, containers.to_record(execution, original)
        )
    if original and v.is_kind(original, ObjectKind.LIST):
        return containers.create_list(
            execution, arguments.site, containers.get_elements(execution, original)
        )
    return original  # A shallow copy of `os.environ` shares its data.


def _call_partial(execution: Execution, arguments: Arguments) -> Value | None:
    function = arguments.get(0)
    is_project_code = v.unwrap_function(function) or isinstance(function, v.ClassValue)
    if function is None or not (
        is_project_code or any(map(execution.is_relevant, arguments.values))
    ):
        return None
    return v.PartialCall(
        function, arguments.positional[1:], (*arguments.keywords.items(),), arguments.site
    )


def _call_thread(execution: Execution, arguments: Arguments) -> Value | None:
    """Model `threading.Thread(...)`. A thread shares the environment, so run its target at once."""
    target, thread_args = arguments.get(1, "target"), arguments.keywords.get("args")
    if target is None:
        return None
    positional = tuple(containers.get_elements(execution, thread_args)) if thread_args else ()
    keywords = (
        containers.to_keywords(execution, thread_kwargs)
        if (thread_kwargs := arguments.keywords.get("kwargs"))
        else {}
    )
    execution.call(target, Arguments(positional, keywords, arguments.site))
    return execution.get_unknown(arguments.site, dotted_name="threading.Thread()")


def _add_module_cleanup(execution: Execution, arguments: Arguments, *, is_context: bool) -> Value:
    # pytest does not run unittest's module cleanups.
    stack = stacks.get_named_stack(
        execution, "never" if execution.context.settings.pytest.configured else Scope.MODULE
    )
    return (stacks.push_context if is_context else stacks.push_call)(execution, stack, arguments)


def _call_importorskip(execution: Execution, arguments: Arguments) -> Value:
    write_log.fork_assertion_failure(execution)
    if module := v.get_string(arguments.get(0, "modname")):
        return names.evaluate_import(execution, ir.Import("", module, 0, None, module))
    return execution.get_unknown(arguments.site)


def _call_suppress(execution: Execution, arguments: Arguments) -> Value:
    errors = v.ModelData(unittest_case.get_exception_names(v.TupleValue(arguments.positional)))
    return execution.allocate(ObjectKind.SUPPRESS, arguments.site, {"errors": errors})


def _call_raises_matcher(execution: Execution, arguments: Arguments) -> Value:
    return execution.allocate(ObjectKind.RAISES, arguments.site, {"errors": v.ModelData((None,))})


def _call_namedtuple(execution: Execution, arguments: Arguments) -> Value | None:
    field_names = arguments.get(1, "field_names") or NONE
    parts = (
        [field_names]
        if v.get_string(field_names)
        else containers.get_elements(execution, field_names)
    )
    fields = " ".join(v.get_string(part) or "?" for part in parts).replace(",", " ")
    return v.BoundMethod(v.ExternalRef(_NAMED_TUPLE_CONSTRUCTOR), v.Const(fields))


def _instantiate_named_tuple(execution: Execution, arguments: Arguments) -> Value:
    fields = (v.get_string(arguments.get(0)) or "").split()
    record: HeapRecord = {
        name: arguments.get(index, name) or NONE for index, name in enumerate(fields, 1)
    }
    return execution.allocate(ObjectKind.OBJECT, arguments.site, record)


def _call_closing(execution: Execution, arguments: Arguments) -> Value | None:
    closeable = arguments.get(0, "thing")
    if not isinstance(closeable, v.HeapObject):
        return None
    close = attributes.get_attribute(execution, closeable, "close")
    return execution.allocate(
        ObjectKind.CLOSING, arguments.site, {"entered": closeable, "close": close}
    )


def _call_wraps(execution: Execution, arguments: Arguments) -> Value:
    return v.MarkValue("wraps")


_MODELS: dict[str, Callable[[Execution, Arguments], Value | None]] = {
    # Return a child's process ID, because only the parent continues to run tests.
    "os.fork": lambda execution, arguments: v.Const(4242),
    "os.reload_environ": lambda execution, arguments: environment.reload_environ(execution),
    "types.MappingProxyType": lambda execution, arguments: arguments.get(0),
    **dict.fromkeys(
        ("inspect.isfunction", "inspect.isroutine"),
        lambda execution, arguments: builtin.evaluate_is_function(arguments.get(0)),
    ),
    "inspect.isclass": lambda execution, arguments: builtin.evaluate_is_class(arguments.get(0)),
    "copy.copy": lambda execution, arguments: _call_copy(execution, arguments, is_deep=False),
    "copy.deepcopy": lambda execution, arguments: _call_copy(execution, arguments, is_deep=True),
    "collections.OrderedDict": lambda execution, arguments: builtin.call_builtin(
        execution, "dict", arguments
    ),
    "collections.defaultdict": lambda execution, arguments: builtin.call_builtin(
        execution, "dict", arguments.drop_positional()
    ),
    "collections.namedtuple": _call_namedtuple,
    _NAMED_TUPLE_CONSTRUCTOR: _instantiate_named_tuple,
    "dataclasses.field": lambda execution, arguments: (
        v.WrappedFunction(WrapperKind.FACTORY, factory)
        if (factory := arguments.keywords.get("default_factory"))
        else None
    ),
    "collections.deque": lambda execution, arguments: builtin.call_builtin(
        execution, "list", arguments
    ),
    "types.SimpleNamespace": lambda execution, arguments: execution.allocate(
        ObjectKind.OBJECT, arguments.site, dict([*arguments.keywords.items()])
    ),
    "typing.cast": lambda execution, arguments: arguments.get(1),
    "asyncio.run": lambda execution, arguments: arguments.get(0),
    "functools.partial": _call_partial,
    "functools.wraps": _call_wraps,
    "functools.update_wrapper": lambda execution, arguments: arguments.get(0),
    "threading.Thread": _call_thread,
    "contextlib.ExitStack": lambda execution, arguments: execution.allocate(
        ObjectKind.STACK, arguments.site
    ),
    "contextlib.AsyncExitStack": lambda execution, arguments: execution.allocate(
        ObjectKind.STACK, arguments.site
    ),
    "contextlib.closing": _call_closing,
    "contextlib.nullcontext": lambda execution, arguments: execution.allocate(
        ObjectKind.CLOSING, arguments.site, {"entered": arguments.get(0, "enter_result") or NONE}
    ),
    "contextlib.suppress": _call_suppress,
    "unittest.mock.patch.dict": guards.call_patch_dict,
    "unittest.mock.patch": lambda execution, arguments: guards.call_patch_attribute(
        execution, arguments, is_object=False
    ),
    "unittest.mock.patch.object": lambda execution, arguments: guards.call_patch_attribute(
        execution, arguments, is_object=True
    ),
    "unittest.mock.patch.multiple": guards.call_patch_multiple,
    "unittest.mock.patch.stopall": guards.call_stopall,
    "unittest.addModuleCleanup": lambda execution, arguments: _add_module_cleanup(
        execution, arguments, is_context=False
    ),
    "unittest.enterModuleContext": lambda execution, arguments: _add_module_cleanup(
        execution, arguments, is_context=True
    ),
    "pytest.fixture": pytest_fixtures.declare_fixture,
    "pytest.raises": unittest_case.call_raises,
    "pytest.RaisesGroup": _call_raises_matcher,
    "pytest.RaisesExc": _call_raises_matcher,
    "pytest.importorskip": _call_importorskip,
    "pytest.MonkeyPatch": lambda execution, arguments: patches.create_monkeypatch(
        execution, arguments.site, WriteMechanism.PATCHER
    ),
    "pytest.MonkeyPatch.context": lambda execution, arguments: patches.create_monkeypatch(
        execution, arguments.site, WriteMechanism.MANAGED
    ),
}
