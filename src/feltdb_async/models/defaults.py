"""The constant defaults of fields.

pydantic does not validate a default, so an instance can hold one that its field would reject or change. A stored value
that equals such a default is left out of pydantic's input, which restores the default without validating it.
"""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any, Final, NamedTuple

from pydantic_core import SchemaValidator

from feltdb_async.core.encoding.field_paths import MISSING
from feltdb_async.core.encoding.values import decode, encode
from feltdb_async.errors import InvalidRequestError
from feltdb_async.models.comparison import find_difference
from feltdb_async.models.conversion import to_stored_form
from feltdb_async.models.core_schemas import Schema

_CONSTANT_FACTORIES: Final = (list, dict, set, frozenset, tuple, str, bytes, int, float, bool)


class Default(NamedTuple):
    value: Any
    stored: Any
    """`value` in the types that a record holds, or `MISSING` if it has no such form and so is not stored."""
    skips_validation: bool = False
    is_contextual: bool = False
    """Whether it skips validation only because a validator reads `info.data`, so that the result is not known."""

    def is_equal(self, value: Any) -> bool:
        return type(value) is type(self.value) and find_difference(self.value, value) is None

    def is_stored_as(self, stored: Any) -> bool:
        return type(stored) is type(self.stored) and find_difference(self.stored, stored) is None


def inspect_default(
    schema: Schema, owner: Schema, create_validator: Callable[[Callable[[], None]], SchemaValidator], serializes: bool
) -> Default | None:
    """Return the constant default of the field with this `schema` in the class `owner`, or None if there is none.

    `create_validator` takes the callback for a skipped validator. `serializes` means that the field has a serializer.
    """
    if "default" in schema:
        value = schema["default"]
    elif schema.get("default_factory") in _CONSTANT_FACTORIES:
        value = schema["default_factory"]()
    else:
        return None
    try:
        stored = decode(encode(to_stored_form(value), "default"))
    except ValueError, InvalidRequestError:
        stored = MISSING
    if schema.get("validate_default", owner.get("config", {}).get("validate_default")):
        return Default(value, stored)
    if stored is MISSING and not serializes:
        return Default(value, stored, skips_validation=True)
    skipped: list[bool] = []
    validator = create_validator(lambda: skipped.append(True))
    is_valid = _is_valid(validator, value, stored)
    return Default(value, stored, bool(skipped) or not is_valid, bool(skipped) and is_valid)


def _is_valid(validator: SchemaValidator, value: Any, stored: Any) -> bool:
    """Return whether validation keeps the default `value`, or only converts it to the field's type."""
    for candidate in (value, stored):
        with suppress(Exception):  # An application's validator may raise anything.
            result = validator.validate_python(deepcopy(candidate), strict=False, by_alias=False, by_name=True)
            if type(result) is type(value):
                return find_difference(value, result) is None
            return value is not None
    return False
