"""The value model: validation and encoding of what a record can hold.

The encoder accepts types that do not decode unchanged, and does not limit its output, so all input is validated
first. Validation is on the hot path of a write. It builds the path of an invalid field only while the exception
propagates, and it records which types need conversion, so that a value of native types is traversed only once.
"""

import reprlib
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

from feltdb_async.core.encoding.msgpack_codec import (
    DICT_TYPES,
    LIST_TYPES,
    SCALAR_TYPES,
    convert_to_base_type,
    pack,
    pack_native,
    unpack,
)
from feltdb_async.errors import InvalidRequestError
from feltdb_async.limits import MAX_DECIMAL_DIGITS, MAX_INTEGER_DIGITS, MAX_VALUE_BYTES, MAX_VALUE_DEPTH

type Value = dict[str, Any]

decode = unpack
"""Decode the output of `encode`."""

_FIXED_SIZE_TYPES = frozenset({float, bool, type(None)})
_MIN_BYTES = {date: 12, datetime: 27, UUID: 17}
_INTEGER_BOUND: int = 10**MAX_INTEGER_DIGITS
_TOO_LARGE = f"is over the limit of {MAX_VALUE_BYTES:,} bytes"

_short_repr = reprlib.Repr()
_short_repr.maxstring = _short_repr.maxother = 80


def truncate_repr(item: object) -> str:
    """Return a truncated, escaped `repr` of user input, for an error message."""
    try:
        return _short_repr.repr(item)
    except ValueError:  # The integer exceeds Python's limit on conversion to decimal digits.
        return f"a large {type(item).__name__}"


def get_type_name(item: object) -> str:
    """Return the qualified name of the type of `item`, so that a message tells `numpy.bool` from `bool`."""
    item_type = type(item)
    return f"{item_type.__module__}.{item_type.__qualname__}".removeprefix("builtins.")


class _InvalidValueError(Exception):
    def __init__(self, problem: str, *, has_path: bool = True) -> None:
        self.problem = problem
        self.has_path = has_path
        self.path: list[str | int] = []


def encode_value(value: object, name: str = "value", *, is_stored: bool = False) -> bytes:
    """Validate and encode a record's value, as `encode` does."""
    if not isinstance(value, DICT_TYPES):
        message = f"The {name} must be a dict, not {get_type_name(value)}."
        if type(value).__module__ != "builtins":
            message += " A model needs db.collection(name, model=...), in a transaction too."
            message += " Of a Record, pass its .value."
        raise InvalidRequestError(message)
    return encode(value, name, 1, is_stored=is_stored)


def encode(item: object, name: str, depth: int = 1, *, is_stored: bool = False) -> bytes:
    """Validate and encode anything that a value may hold at nesting level `depth`. Error messages call it `name`.

    `is_stored` means that `item` comes from a store. Its integers may then be of any size, as in engine format 2.
    """
    special_types: set[type] = set()
    try:
        _validate_item(item, depth, special_types, is_stored)
        try:
            body = pack(item) if special_types else pack_native(item)
        except UnicodeEncodeError:
            _reject_surrogates(item)
            raise
        if len(body) > MAX_VALUE_BYTES:
            raise _InvalidValueError(_TOO_LARGE)
    except _InvalidValueError as error:
        path = "".join(f"[{truncate_repr(step)}]" for step in reversed(error.path))
        raise InvalidRequestError(f"{name}{path} {error.problem}.") from None
    return body


def has_too_many_digits(item: object) -> bool:
    """Return whether the decoded `item` is or contains an integer that a new write may not hold."""
    if type(item) is dict or type(item) is list:
        return any(map(has_too_many_digits, item.values() if type(item) is dict else item))
    return type(item) is int and abs(item) >= _INTEGER_BOUND


def _validate_item(item: Any, depth: int, special_types: set[type], is_stored: bool) -> int:
    """Validate `item`, and add to `special_types` each type in it that `pack_native` cannot encode.

    The result is a lower bound of the encoded size. It bounds the work for a small object that refers to one list
    many times.
    """
    item_type = type(item)
    if item_type is dict:
        try:
            size = len("".join(item))
        except TypeError:
            key = next(key for key in item if not isinstance(key, str))
            raise _InvalidValueError(f"has the key {truncate_repr(key)}, but keys must be text") from None
        members = item.values()
    elif item_type is list or item_type is tuple:
        size, members = 0, item
    elif item_type is str or item_type is bytes:
        return len(item)
    elif item_type in _FIXED_SIZE_TYPES:
        return 0
    else:
        special_types.add(item_type)
        if item_type in SCALAR_TYPES:
            return _validate_extension(item, is_stored)
        return _validate_item(_convert_subclass(item), depth, special_types, is_stored)
    if depth > MAX_VALUE_DEPTH:
        raise _InvalidValueError(f"is nested over {MAX_VALUE_DEPTH} levels deep, or contains itself", has_path=False)
    size += len(item)
    try:
        for member in members:
            member_type = type(member)
            if member_type is str:
                size += len(member)
            elif not ((member_type is int and member.bit_length() < 64) or member_type in _FIXED_SIZE_TYPES):
                size += _validate_item(member, depth + 1, special_types, is_stored)
                if size > MAX_VALUE_BYTES:
                    break
    except _InvalidValueError as error:
        if error.has_path or depth == 1:
            steps = item.items() if item_type is dict else enumerate(item)
            error.path.append(next(step for step, candidate in steps if candidate is member))
        raise
    if size > MAX_VALUE_BYTES:
        raise _InvalidValueError(_TOO_LARGE, has_path=False)
    return size


def _validate_extension(item: Any, is_stored: bool) -> int:
    item_type = type(item)
    if item_type is int:
        if not is_stored and has_too_many_digits(item):
            raise _InvalidValueError(
                f"is an integer over the limit of {MAX_INTEGER_DIGITS:,} digits; store it as bytes"
            )
        size: int = item.bit_length() >> 3
        return size
    if item_type is Decimal:
        if not item.is_finite():
            raise _InvalidValueError(f"is Decimal('{item}'), but a Decimal must be finite")
        digit_count = len(item.as_tuple().digits)
        if digit_count > MAX_DECIMAL_DIGITS:
            raise _InvalidValueError(f"is a Decimal of over {MAX_DECIMAL_DIGITS:,} digits")
        return 3 + digit_count
    if item_type is datetime and item.tzinfo is not UTC:
        _check_utc_offset(item)
    return _MIN_BYTES[item_type]


def _check_utc_offset(value: datetime) -> None:
    offset = value.utcoffset()
    if offset is None:
        raise _InvalidValueError("is a naive datetime; give it a timezone, as in datetime.now(UTC)")
    if offset.microseconds:
        raise _InvalidValueError("has a UTC offset that is not a whole number of seconds")


def _convert_subclass(item: object) -> object:
    converted = convert_to_base_type(item)
    if converted is item:
        raise _InvalidValueError(
            f"is of type {get_type_name(item)}, which a record cannot hold; {_suggest_conversion(item)}"
        )
    # A pandas.Timestamp can have nanoseconds, or a year outside the range of datetime, or be NaT.
    if isinstance(item, datetime) and (item.year != converted.year or item != converted):
        raise _InvalidValueError(
            f"is {truncate_repr(item)}, which a datetime cannot hold exactly; "
            "use whole microseconds in the years 1 to 9999"
        )
    return converted


def _reject_surrogates(item: Any) -> None:
    """Find the text that the encoder rejected. Checking all text in advance would slow every write."""
    if isinstance(item, str):
        _check_text(item, "contains")
    elif isinstance(item, (DICT_TYPES, LIST_TYPES)):
        for key, member in item.items() if isinstance(item, DICT_TYPES) else enumerate(item):
            if isinstance(key, str):
                _check_text(key, f"has the key {truncate_repr(key)}, with")
            try:
                _reject_surrogates(member)
            except _InvalidValueError as error:
                error.path.append(key)
                raise


def _check_text(text: str, verb: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise _InvalidValueError(f"{verb} an unpaired surrogate, which is not valid Unicode") from None


def _suggest_conversion(item: object) -> str:
    if isinstance(item, Enum):
        return "store its .value"
    if isinstance(item, set | frozenset | range):
        return "make it a list"
    if isinstance(item, bytearray | memoryview):
        return "make it bytes"
    if type(item).__module__ == "numpy":
        return "convert it with .tolist()"
    if isinstance(item, Transform):
        return 'it works only directly under a key of the changes of update or upsert, such as "stats.views"'
    return "use None, bool, int, float, str, bytes, list, dict, datetime, date, Decimal or UUID"


class Transform:
    """Base class of the field changes that the commit computes from the stored value."""

    __slots__ = ()
