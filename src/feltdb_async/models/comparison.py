"""Round-trip comparison of a written value with the value that is read back.

`==` is not sufficient: a class may define it loosely, it includes private attributes, and NaN is unequal to itself.
"""

from collections.abc import Mapping
from collections.abc import Set as AbstractSet
from datetime import datetime
from enum import Enum
from typing import Any, Final, NamedTuple

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from feltdb_async.models.conversion import NATIVE_TYPES, SECRET_TYPES, SEQUENCE_TYPES, get_fields

_ABSENT: Final = object()


class Difference(NamedTuple):
    """Where and how two values differ. It never includes a value, which may be a secret."""

    path: tuple[Any, ...]
    problem: str


def find_difference(
    written: Any, read: Any, enum_values: bool = False, outermost: bool = False, converts_defaults: bool = False
) -> Difference | None:
    """Return the first difference between `written` and `read`, or None.

    Only an `outermost` value may be of a subclass. With `converts_defaults`, a default that is not of its field's type
    may read back as that type.
    """
    value_type: Any = type(written)

    def compare_fields(first: Mapping[Any, Any], second: Mapping[Any, Any]) -> Difference | None:
        return _find_field_difference(first, second, enum_values, converts_defaults)

    if value_type not in NATIVE_TYPES:
        if (fields := get_fields(written)) is not None:
            if value_type is not type(read) and not _is_compatible_class(value_type, type(read), outermost):
                return _describe_type_change(written, read)
            enum_values = getattr(value_type, "model_config", {}).get("use_enum_values", False)
            read_fields = get_fields(read) or {}
            if converts_defaults:
                fields = fields | {
                    name: item for name, item in read_fields.items() if _is_converted_default(written, name, item)
                }
            return compare_fields(fields, read_fields)
        if isinstance(written, SEQUENCE_TYPES) and (isinstance(read, value_type) or isinstance(written, tuple)):
            if isinstance(read, SEQUENCE_TYPES):
                return compare_fields(dict(enumerate(written)), dict(enumerate(read)))
        elif isinstance(written, Mapping) and isinstance(read, Mapping):
            return compare_fields(written, read)
        elif isinstance(written, SECRET_TYPES) and isinstance(read, SECRET_TYPES):
            return find_difference(written.get_secret_value(), read.get_secret_value())
        elif enum_values and isinstance(written, Enum) and written.value == read:
            return None
    if _is_equal(written, read):
        return None
    if value_type is not type(read):
        return _describe_type_change(written, read)
    compared_by_identity = written.__eq__(read) is NotImplemented
    if compared_by_identity and hasattr(written, "__dict__") and not isinstance(written, Enum):
        return compare_fields(vars(written), vars(read))
    return Difference((), "would be changed by reading it; a validator must be idempotent")


def _is_converted_default(instance: Any, name: str, read: Any) -> bool:
    """Return whether the field `name` of `instance` holds its default, and `read` is that default in another type."""
    value = getattr(instance, name, _ABSENT)
    # A set or an instance that changes type is in a field of type `Any`, and has lost information.
    if value is _ABSENT or type(value) is type(read) or isinstance(value, AbstractSet) or get_fields(value) is not None:
        return False
    if isinstance(instance, BaseModel):
        return name not in instance.model_fields_set
    default = getattr(instance.__dataclass_fields__.get(name), "default", _ABSENT)
    return value is (default.default if isinstance(default, FieldInfo) else default)


def _is_equal(written: Any, read: Any) -> bool:
    if isinstance(written, datetime) and isinstance(read, datetime):
        # For an ambiguous local time (a DST fold), `==` between time zones is always false.
        return bool(written.tzinfo) == bool(read.tzinfo) and not written - read
    if (type(written) is bool) != (type(read) is bool):
        return False
    return bool(written == read or (written != written and read != read))


def _find_field_difference(
    written: Mapping[Any, Any], read: Mapping[Any, Any], enum_values: bool, converts_defaults: bool
) -> Difference | None:
    for name, field in written.items():
        other = read.get(name, _ABSENT)
        if field is other or (type(field) is type(other) and type(field) in NATIVE_TYPES and field == other):
            continue
        if other is _ABSENT:
            return Difference((name,), "would be lost, since the model has no such field")
        if difference := find_difference(field, other, enum_values, converts_defaults=converts_defaults):
            return Difference((name, *difference.path), difference.problem)
    if len(read) > len(written):
        return Difference((next(name for name in read if name not in written),), "is missing, and a read would add it")
    return None


def _is_compatible_class(written: type, read: type, allows_subclass: bool) -> bool:
    written, read = (
        getattr(model, "__pydantic_generic_metadata__", {}).get("origin") or model for model in (written, read)
    )
    return issubclass(written, read) if allows_subclass else written is read


def _describe_type_change(written: Any, read: Any) -> Difference:
    written_name, read_name = type(written).__name__, type(read).__name__
    advice = "use the field's declared type, and in a union, types whose stored forms differ"
    return Difference((), f"is {written_name}, but would come back as {read_name}; {advice}")
