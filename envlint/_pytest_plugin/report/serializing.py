"""Serialize records to JSON, and deserialize and validate them by their type annotations."""

import dataclasses
import json
from enum import Enum
from functools import cache
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from envlint._pytest_plugin.report.records import LeakRecord

_SCALAR_TYPE_NAMES = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
}
_get_field_types = cache(get_type_hints)


class SchemaError(ValueError):
    """The JSON does not match the record's types. The message names the JSON path."""


def to_json(value: object) -> str:
    """Serialize `value` as ASCII-only JSON, which preserves surrogate escapes in names."""
    return json.dumps(value, default=_to_json_data)


def _to_json_data(value: object) -> object:
    if isinstance(value, Enum):
        return value.value
    data = dict(vars(value))
    if isinstance(value, LeakRecord) and not value.shows_values:
        del data["shows_values"], data["before"], data["after"]
    return data


def deserialize_value(target_type: Any, data: Any, json_path: str = "") -> Any:
    """Convert the parsed JSON `data` to `target_type`, ignoring unknown keys.

    Raise `SchemaError` on a mismatch. `json_path` is the position of `data`, for that message.
    """
    if get_origin(target_type) is UnionType:
        return (
            None if data is None else deserialize_value(get_args(target_type)[0], data, json_path)
        )
    if get_origin(target_type) is list:
        _check_type(isinstance(data, list), json_path, "a list")
        [item_type] = get_args(target_type)
        return [
            deserialize_value(item_type, item, f"{json_path}[{index}]")
            for index, item in enumerate(data)
        ]
    if get_origin(target_type) is dict:
        _check_type(isinstance(data, dict), json_path, "an object")
        item_type = get_args(target_type)[1]
        return {
            name: deserialize_value(item_type, item, f"{json_path}.{name}")
            for name, item in data.items()
        }
    if issubclass(target_type, Enum):
        values = [member.value for member in target_type]
        _check_type(data in values, json_path, f"one of {', '.join(values)}")
        return target_type(data)
    if target_type in _SCALAR_TYPE_NAMES:
        _check_type(
            type(data) is target_type or (target_type is float and type(data) is int),
            json_path,
            _SCALAR_TYPE_NAMES[target_type],
        )
        return data
    return _deserialize_record(target_type, data, json_path)


def _deserialize_record(target_type: Any, data: Any, json_path: str) -> Any:
    _check_type(isinstance(data, dict), json_path, "an object")
    values = {}
    for field in dataclasses.fields(target_type):
        field_path = f"{json_path}.{field.name}".removeprefix(".")
        if field.name in data:
            values[field.name] = deserialize_value(
                _get_field_types(target_type)[field.name], data[field.name], field_path
            )
        elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise SchemaError(f"{field_path} is missing")
    return target_type(**values)


def _check_type(is_valid: bool, json_path: str, expected_type: str) -> None:
    """Raise `SchemaError` for the value at `json_path` unless `is_valid`."""
    if not is_valid:
        raise SchemaError(f"{json_path}: expected {expected_type}")
