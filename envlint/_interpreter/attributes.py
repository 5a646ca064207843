"""Getting, setting and deleting attributes."""

from envlint._interpreter import context_managers, names, testcase_methods
from envlint._interpreter import values as v
from envlint._interpreter.entry_points import is_lifecycle_name
from envlint._interpreter.execution import Execution
from envlint._interpreter.models import containers, directory, environment, stacks, stubs
from envlint._interpreter.state import RaiseSignal
from envlint._interpreter.values import (
    ClassValue,
    ExternalRef,
    HeapObject,
    ModelledMethod,
    ObjectKind,
    Taint,
    Value,
    WrapperKind,
)
from envlint._syntax import operations as ir


def get_attribute(
    execution: Execution, base_object: Value, name: str, site: ir.Site | None = None
) -> Value:
    """Return the attribute `name` of `base_object`, or an `Unknown` if it is not found."""
    return find_attribute(execution, base_object, name, site) or _get_unknown_attribute(
        execution, base_object, name
    )


def find_attribute(
    execution: Execution, base_object: Value, name: str, site: ir.Site | None = None
) -> Value | None:
    """Return the attribute `name` of `base_object`, or None unless it is known to exist."""
    if execution.modes.follows_all_calls or (type(base_object) is ExternalRef and name.isupper()):
        base_object = names.load_definition(execution, base_object)
    match base_object:
        case ExternalRef() if v.is_environ(base_object):
            return ModelledMethod(base_object, name)
        case ExternalRef():
            return execution.get_field(base_object, name) or names.get_external_attribute(
                execution, base_object.name, name
            )
        case v.ModuleRef(path):
            return names.get_module_attribute(execution, path, name)
        case ClassValue():
            return _find_class_attribute(execution, base_object, base_object, name)
        case HeapObject(cls=ClassValue() as cls):
            if name == "__class__":
                return cls
            return execution.get_field(base_object, name) or _find_class_attribute(
                execution, cls, base_object, name
            )
        case v.SuperProxy(current_class, receiver):
            receiver_class = receiver.cls if isinstance(receiver, HeapObject) else receiver
            lookup_class = (
                receiver_class if isinstance(receiver_class, ClassValue) else current_class
            )
            return _find_class_attribute(execution, lookup_class, receiver, name, current_class)
        case HeapObject(kind=ObjectKind.OBJECT):
            return execution.get_field(base_object, name)
        case HeapObject(kind=ObjectKind.REQUEST) if name in execution.get_record(base_object):
            return execution.get_record(base_object)[name]
        case v.WrappedFunction(WrapperKind.PROPERTY) if name in ("setter", "deleter"):
            return ModelledMethod(base_object, name)
        case v.SavedValue() | v.Const() if name in ("strpath", "value"):  # `py.path` or an enum
            return base_object
        case v.SavedValue() if name == "parent" and (
            parent := directory.find_ancestor(base_object)
        ):
            return parent
        case HeapObject() | v.Const() | v.SavedValue() | v.TupleValue() | v.MarkValue():
            return ModelledMethod(base_object, name)
        case ModelledMethod(inner_receiver, outer_name) if v.is_kind(
            inner_receiver, ObjectKind.MOCKER, ObjectKind.REQUEST
        ):
            return directory.get_invocation_directory(execution, name) or ModelledMethod(
                inner_receiver, f"{outer_name}.{name}"
            )
        case v.Unknown() if start_directory := directory.get_invocation_directory(
            execution, name, base_object.dotted_name
        ):
            return start_directory
    return execution.get_field(base_object, name)


def _find_class_attribute(
    execution: Execution,
    cls: ClassValue,
    receiver: Value,
    name: str,
    current_class: ClassValue | None = None,
) -> Value | None:
    member = names.find_class_member(execution, cls, name, current_class)
    if member and testcase_methods.is_reimplemented(execution, cls, name, member):
        member = None
    if member is None:
        if hasattr(dict, name) and (items := containers.find_inherited_dict(execution, receiver)):
            return ModelledMethod(items, "update" if name == "__init__" else name)
        if name in stacks.INHERITED_METHODS and (
            stack := stacks.get_instance_stack(execution, receiver)
        ):
            return ModelledMethod(stack, name)
        return ModelledMethod(receiver, name) if testcase_methods.has_model(name) else None
    if isinstance(member, v.FixtureValue):
        return member
    if isinstance(member, v.FunctionValue) and is_lifecycle_name(name):
        member = context_managers.guard_setup_method(execution, cls, member)
    return bind_member(execution, member, cls, receiver)


def bind_member(execution: Execution, member: Value, cls: ClassValue, receiver: Value) -> Value:
    """Apply the descriptor protocol to `member` of `cls`, accessed through `receiver`."""
    match member:
        case v.WrappedFunction(WrapperKind.STATICMETHOD, function):
            return function
        case v.WrappedFunction(WrapperKind.CLASSMETHOD, function):
            return v.BoundMethod(function, cls)
        case v.WrappedFunction(WrapperKind.PROPERTY, v.FunctionValue() as function) if isinstance(
            receiver, HeapObject
        ):
            return execution.call(function, v.Arguments((receiver,), {}, function.node.site))
        case v.FunctionValue() | v.WrappedFunction() | v.GuardedFunction() if isinstance(
            receiver, HeapObject
        ):
            return v.BoundMethod(member, receiver)
    return member


def _get_unknown_attribute(execution: Execution, base_object: Value, name: str) -> Value:
    receiver = base_object.receiver if isinstance(base_object, v.SuperProxy) else base_object
    cls = receiver.cls if isinstance(receiver, HeapObject) else receiver
    if (
        isinstance(cls, ClassValue)
        and "AttributeError" in execution.modes.handled_exceptions
        and _has_only_known_bases(execution, cls)
    ):
        execution.raise_exception(RaiseSignal("AttributeError"))
    dotted_name = f"{v.get_dotted_name(base_object)}.{name}"[-200:]
    taint = Taint.NONE if isinstance(cls, ClassValue) else None
    return execution.get_unknown(
        "attribute", base_object, name, dotted_name=dotted_name, taint=taint, source=base_object
    )


def _has_only_known_bases(execution: Execution, cls: ClassValue) -> bool:
    """Return whether `cls` has all its bases in the project or in `unittest`."""
    return all(
        base.startswith("unittest.") for base in names.get_external_base_names(execution, cls)
    )


def set_attribute(
    execution: Execution, base_object: Value, name: str, value: Value, site: ir.Site
) -> None:
    if base_object == v.OS and name == "environ":
        environment.rebind_environ(execution, value, site)
    elif setter := _find_setter(execution, base_object, name):
        execution.call(setter, v.Arguments((base_object, value), {}, site))
    elif not v.is_kind(base_object, ObjectKind.LIST, ObjectKind.DICT):
        execution.store(names.get_heap_key(execution, base_object), name, value)
        if name == v.SIDE_EFFECT:
            stubs.register_stub(execution, value, site)


def _find_setter(execution: Execution, base_object: Value, name: str) -> Value | None:
    """Return the setter of the property `name` of `base_object`, or None."""
    if not isinstance(base_object, HeapObject) or base_object.cls is None:
        return None
    classes = names.get_project_classes(execution, base_object.cls)
    binders = (
        outline_node
        for cls in classes
        for outline_node in execution.context.project.find_binders(cls.node.members, name)
    )
    if not any(
        outline_node.name and f"{name}.setter" in outline_node.facts.attribute_chains
        for outline_node in binders
    ):
        return None
    member = names.find_class_member(execution, base_object.cls, name)
    return member.setter if isinstance(member, v.WrappedFunction) else None


def delete_attribute(execution: Execution, base_object: Value, name: str) -> None:
    if not v.is_kind(base_object, ObjectKind.LIST, ObjectKind.DICT):
        execution.discard(names.get_heap_key(execution, base_object), name)
