"""Operators on constants, variable names and saved values."""

from collections.abc import Hashable

from envlint._interpreter import values as v
from envlint._interpreter.execution import Execution
from envlint._interpreter.models import containers
from envlint._interpreter.values import Const, Taint, Value
from envlint._library_specs import name_heuristics

_MAX_STRING_LENGTH = 10_000
"""Longer strings become unknown, so that repeating `text += text` cannot exhaust memory."""


def apply_operator(
    execution: Execution, operator: str, operands: list[Value], origin: Hashable
) -> Value:
    """Return the result of `operator` on `operands`. `origin` identifies a new collection."""
    result: Value | None = None
    match operator, operands:
        case "Format", _:
            return concatenate_strings(execution, operands)
        case "In", [item, container]:
            return containers.evaluate_contains(execution, container, item)
        case "Is" | "Equal", [left, right]:
            is_equal = _compare_values(left, right, is_identity=operator == "Is")
            is_equal = False if containers.differ_in_resource(execution, left, right) else is_equal
            result = None if is_equal is None else Const(is_equal)
        case "Add" | "BitOr" | "BitAnd" | "Subtract", [left, right]:
            result = containers.combine_collections(execution, operator, left, right, origin)
            if result is None and operator == "Add":
                return concatenate_strings(execution, operands)
        case "Modulo", [Const(str() as template), argument]:
            items = argument.items if isinstance(argument, v.TupleValue) else (argument,)
            result = format_template(execution, template.split("%s"), items, "%")
        case "Divide", [v.Unknown(dotted_name), _] if name_heuristics.is_path_object(dotted_name):
            return execution.get_unknown(
                operator, *operands, dotted_name=dotted_name, taint=Taint.NONE
            )
        case "Slice", _:
            return execution.get_unknown(
                operator, *operands, dotted_name="<slice>", source=v.TupleValue((*operands,))
            )
    # The result is not tainted: unlike a call, an operator cannot return the original value.
    return result or execution.get_unknown(operator, *operands, taint=Taint.NONE)


def concatenate_strings(execution: Execution, parts: list[Value]) -> Value:
    """Return the concatenation of `parts`: a constant, or an `Unknown` with the known prefix."""
    match [part for part in parts if part != Const("")]:
        case [v.SavedValue() as saved_value] if saved_value.value != v.NONE:
            return saved_value
    constant_prefix = ""
    for part in map(v.unwrap_saved, parts):
        if (
            isinstance(part, Const)
            and isinstance(part.value, str)
            and len(constant_prefix) < _MAX_STRING_LENGTH
        ):
            constant_prefix += part.value
        else:
            prefix = constant_prefix + (part.prefix if isinstance(part, v.Unknown) else "")
            return execution.get_unknown("text", *parts, taint=Taint.NONE, prefix=prefix)
    return Const(constant_prefix)


def get_concatenated_parts(execution: Execution, value: Value) -> list[Value]:
    """Return the parts from which `concatenate_strings` computed the unknown `value`, or []."""
    operands = value.operands if isinstance(value, v.Unknown) else ()
    parts = [part for part in operands if isinstance(part, Value)]
    return parts if parts and concatenate_strings(execution, parts) is value else []


def format_template(
    execution: Execution, pieces: list[str], items: tuple[Value, ...], field_marker: str
) -> Value | None:
    """Interleave `items` with `pieces`, the parts of a template that was split at `%s` or `{}`.

    Return None if the counts differ, or if a piece has another field, shown by `field_marker`.
    """
    if len(pieces) != len(items) + 1 or any(field_marker in piece for piece in pieces):
        return None
    parts: list[Value] = [Const(pieces[0])]
    for item, piece in zip(items, pieces[1:], strict=True):
        parts += [item, Const(piece)]
    return concatenate_strings(execution, parts)


def _compare_values(left: Value, right: Value, *, is_identity: bool) -> bool | None:
    """Return the result of `left is right` or `left == right`, or None if it is unknown."""
    operands = v.unwrap_saved(left), v.unwrap_saved(right)
    if operands[0] == operands[1]:
        return True
    if isinstance(left, v.SavedValue) and isinstance(right, v.SavedValue):
        return False
    for candidate, other in ((left, operands[1]), (right, operands[0])):
        if isinstance(candidate, v.SavedValue) and not candidate.is_default:
            cannot_be_variable_value = isinstance(other, v.HeapObject) or other in (
                v.NONE,
                v.FALSE,
                Const(""),
            )
            if cannot_be_variable_value or is_identity:
                return False
    if any(isinstance(operand, (v.Unknown, v.ModelledMethod)) for operand in operands):
        is_key = v.ANY_KEY in operands and v.NONE in operands
        return False if is_key else None
    if any(isinstance(operand, v.ExternalRef) for operand in operands):
        return False if any(map(v.is_environ, operands)) and is_identity else None
    is_comparable = is_identity or any(isinstance(operand, Const) for operand in operands)
    return False if is_comparable else None
