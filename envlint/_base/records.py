"""Dataclass decorators that omit unused methods, because generating them slows startup."""

from dataclasses import dataclass, field
from typing import dataclass_transform


@dataclass_transform(eq_default=False, field_specifiers=(field,))
def identity_record[RecordT](cls: type[RecordT]) -> type[RecordT]:
    """Make `cls` a slotted dataclass that is compared and hashed by identity."""
    return dataclass(eq=False, repr=False, slots=True)(cls)


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def value_record[RecordT](cls: type[RecordT]) -> type[RecordT]:
    """Make `cls` a slotted dataclass that is compared and hashed by its fields.

    Only mypy enforces immutability, because `frozen=True` slows construction.
    """
    return dataclass(unsafe_hash=True, repr=False, slots=True)(cls)
