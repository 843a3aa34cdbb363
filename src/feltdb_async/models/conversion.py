"""Conversion of Python values to their stored form, without a schema."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from collections.abc import Set as AbstractSet
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import MAX_PREC, Context, Decimal
from enum import Enum
from functools import lru_cache
from typing import Any, Final
from uuid import UUID

from pydantic import BaseModel, RootModel, Secret, SecretBytes, SecretStr
from pydantic_core import PydanticSerializationError, to_jsonable_python

from feltdb_async.core.encoding.sort_keys import MICROSECOND, encode_sort_key
from feltdb_async.core.encoding.values import truncate_repr

NATIVE_TYPES: Final = frozenset({type(None), bool, int, float, str, bytes, date, datetime, Decimal, UUID})
SECRET_TYPES: Final = (Secret, SecretStr, SecretBytes)
SEQUENCE_TYPES: Final = (list, tuple, deque)

_EXACT_CONTEXT: Final = Context(prec=MAX_PREC)


def to_stored_form(value: Any) -> Any:
    """Convert `value` to the types that a record holds. Raise `ValueError` if it has no stored form."""
    value_type: type = type(value)
    return value if value_type in NATIVE_TYPES else _get_converter(value_type)(value)


def get_fields(value: Any) -> dict[str, Any] | None:
    """Return the fields of a model or dataclass instance, including extra ones, or None for any other value."""
    value_type: type = type(value)
    reader = _get_field_reader(value_type)
    return None if reader is None else reader(value)


def format_key(key: Any) -> str:
    """Convert a dict key to a string, the only type of key that a record has."""
    stored = to_stored_form(key)
    if isinstance(stored, list | dict | bytes):
        raise ValueError(f"the dict key {truncate_repr(key)} cannot be stored as text")
    return stored.isoformat() if isinstance(stored, date) else str(stored)


def sort_members(members: list[Any]) -> list[Any]:
    """Sort the members of a set in place, in an order that is the same in every process, and return them."""
    with suppress(TypeError, ValueError):  # What cannot be sorted cannot be encoded, and that error names the field.
        members.sort(key=encode_sort_key)
    return members


def to_timedelta(seconds: Decimal) -> timedelta:
    """Convert exactly. pydantic converts through a float, which loses the microseconds of a long duration."""
    return timedelta(microseconds=round(_EXACT_CONTEXT.scaleb(seconds, 6)))


@lru_cache(maxsize=1024)
def _get_field_reader(value_type: type) -> Callable[[Any], dict[str, Any]] | None:
    if issubclass(value_type, BaseModel):
        declared = value_type.model_fields

        def get_model_fields(model: BaseModel) -> dict[str, Any]:
            # The instance's dict also holds cached properties.
            attributes, extra = model.__dict__, model.__pydantic_extra__
            fields = (
                attributes
                if attributes.keys() == declared.keys()
                else {name: attributes[name] for name in declared if name in attributes}
            )
            return {**extra, **fields} if extra else fields

        return get_model_fields
    if not dataclasses.is_dataclass(value_type):
        return None
    if getattr(value_type, "__pydantic_config__", {}).get("extra") == "allow" and not hasattr(value_type, "__slots__"):
        return vars
    names = [field.name for field in dataclasses.fields(value_type)]
    return lambda instance: {name: getattr(instance, name) for name in names if hasattr(instance, name)}


def _convert_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: field if type(field) in NATIVE_TYPES else to_stored_form(field) for name, field in fields.items()}


def _convert_mapping(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    stored = {
        key if type(key) is str else format_key(key): item if type(item) in NATIVE_TYPES else to_stored_form(item)
        for key, item in mapping.items()
    }
    if len(stored) != len(mapping):
        raise ValueError("two keys of a dict convert to the same string")
    return stored


def _convert_members(members: Any) -> list[Any]:
    return [member if type(member) in NATIVE_TYPES else to_stored_form(member) for member in members]


def _convert_other(value: Any) -> Any:
    """Convert URLs, paths, IP addresses and similar types as pydantic serializes them."""
    if not isinstance(value, Iterator):
        with suppress(PydanticSerializationError):
            return to_jsonable_python(value)
    raise ValueError(f"a {type(value).__name__} has no stored form; give its field a serializer and a validator")


_CONVERTERS: Final[list[tuple[Any, Callable[[Any], Any]]]] = [
    (Enum, lambda member: to_stored_form(member.value)),
    (Mapping, _convert_mapping),
    (SEQUENCE_TYPES, _convert_members),
    (AbstractSet, lambda members: sort_members(_convert_members(members))),
    (SECRET_TYPES, lambda secret: to_stored_form(secret.get_secret_value())),
    (timedelta, lambda value: _EXACT_CONTEXT.scaleb(value // MICROSECOND, -6)),
    (time, lambda value: value.isoformat("microseconds")),
    (datetime, lambda value: datetime.combine(value.date(), value.timetz())),
    (date, lambda value: date(value.year, value.month, value.day)),
    (UUID, lambda uuid: UUID(int=uuid.int)),
    ((bytes, bytearray), bytes),
    (float, float),
]


@lru_cache(maxsize=1024)
def _get_converter(value_type: type) -> Callable[[Any], Any]:
    reader = _get_field_reader(value_type)
    if issubclass(value_type, RootModel):
        return lambda model: to_stored_form(model.root)
    if reader:
        return lambda instance: _convert_fields(reader(instance))
    return next((convert for base, convert in _CONVERTERS if issubclass(value_type, base)), _convert_other)
