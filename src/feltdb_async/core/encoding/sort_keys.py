"""Order-preserving encoding of values as byte strings. Invariants:

- Keys compare as their values do. Two values are equal exactly when their keys are, so 1 equals 1.0 but not True.
- No key is a prefix of another. Keys can therefore be concatenated, and inverting a key reverses its order.
- The first byte identifies the kind of the value, and orders values of different kinds.
- Keys are stored in indexes and cursors, so the encoding must not change.
"""

import math
import struct
from collections.abc import Callable
from datetime import UTC, date, datetime, timedelta
from decimal import MAX_EMAX, MAX_PREC, Context, Decimal
from typing import Any, Final
from uuid import UUID

MISSING_KEY: Final = b"\x01"
NONE_KEY: Final = b"\x02"
HIGHEST_KIND: Final = b"\x80"
_NUMBER_KIND: Final = 0x10
_DATE_KIND: Final = b"\x40"
_DATETIME_KIND: Final = b"\x50"
_FIXED_KEY_LENGTHS: Final = {0x01: 1, 0x02: 1, 0x03: 2, _NUMBER_KIND: 10, 0x40: 4, 0x50: 9, 0x60: 17}
_END_OF_BYTES: Final = b"\x00\x00"

EPOCH: Final = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND: Final = timedelta(microseconds=1)

_INVERSION_TABLE: Final = bytes(range(255, -1, -1))
_EXACT_CONTEXT: Final = Context(prec=MAX_PREC, Emax=MAX_EMAX)
_pack_number = struct.Struct(">BdB").pack


def encode_sort_key(value: Any) -> bytes:
    """Return the sort key of a decoded value."""
    return KEY_BY_TYPE[type(value)](value)


def invert_key(key: bytes) -> bytes:
    return key.translate(_INVERSION_TABLE)


def encode_prefix_key(prefix: str | bytes) -> bytes:
    """Return the common prefix of the keys of all strings or bytes that start with `prefix`."""
    return encode_sort_key(prefix).removesuffix(_END_OF_BYTES)


def get_midnight_key(ordinal: int) -> bytes:
    """Return the key of the datetime at which the UTC day `ordinal` starts. The day may be after `date.max`."""
    return _DATETIME_KIND + ((ordinal - EPOCH.toordinal()) * (timedelta(days=1) // MICROSECOND) + 2**63).to_bytes(8)


def get_utc_date_key(value: datetime) -> bytes:
    """Return the key of the UTC date of `value`, which may be one day outside the range of `date`."""
    return _DATE_KIND + (EPOCH.toordinal() + (value - EPOCH).days).to_bytes(3)


def get_key_length(keys: bytes, start: int = 0) -> int:
    """Return the length of the key at offset `start` of the joined `keys`. Raise `LookupError` if it is truncated."""
    kind, end = keys[start], start + 1
    if kind in (0x70, 0x80):
        while keys[end]:
            end += get_key_length(keys, end)
        return end + 1 - start
    if kind in (0x20, 0x30):
        return _find_end(keys, _END_OF_BYTES, end) - start
    if kind == _NUMBER_KIND and keys[start + 9] != 1:
        # An inexact number ends with its exponent and its digits, which are inverted if it is negative.
        return _find_end(keys, b"\x00" if keys[start + 18] < 0x80 else b"\xff", start + 18) - start
    return _FIXED_KEY_LENGTHS[kind]


def _find_end(keys: bytes, terminator: bytes, start: int) -> int:
    if (position := keys.find(terminator, start)) < 0:
        raise LookupError(terminator)
    return position + len(terminator)


def _encode_text(text: str) -> bytes:
    return b"\x20%b\x00\x00" % text.encode().replace(b"\x00", b"\x00\x01")


def _encode_bytes(data: bytes) -> bytes:
    return b"\x30%b\x00\x00" % data.replace(b"\x00", b"\x00\x01")


def _encode_float(number: float, rounding: int = 1) -> bytes:
    """`rounding` is 0, 1 or 2 if the exact value is below, equal to or above `number`."""
    if number > 0:
        return _pack_number(_NUMBER_KIND, -number, rounding)
    if number < 0:
        return invert_key(_pack_number(255 - _NUMBER_KIND, number, 255 - rounding))
    return _pack_number(_NUMBER_KIND, -0.0 if number == 0 else 0.0, rounding)  # NaN sorts lowest.


def _encode_int(number: int) -> bytes:
    return _encode_float(number) if -(2**53) <= number <= 2**53 else _encode_decimal(_to_decimal(number))


def _encode_decimal(number: Decimal) -> bytes:
    """Encode the nearest float. If that is inexact, add the sign of the rounding error and the exact digits."""
    nearest = float(number)
    rounded = Decimal.from_float(nearest)
    if number == rounded:
        return _encode_float(nearest)
    digits = f"{number.copy_abs():E}".partition("E")[0].replace(".", "").rstrip("0")
    magnitude = (number.adjusted() + 2**63).to_bytes(8) + digits.encode() + b"\x00"
    rounding = 0 if number < rounded else 2
    return _encode_float(nearest, rounding) + (invert_key(magnitude) if number < 0 else magnitude)


def _to_decimal(number: int) -> Decimal:
    """Convert by divide and conquer, because `Decimal(number)` takes quadratic time."""
    half = math.ceil(number.bit_length() / 2)
    if half < 2048:
        return Decimal(number)
    high, low = _to_decimal(number >> half), _to_decimal(number & ((1 << half) - 1))
    return _EXACT_CONTEXT.fma(high, _EXACT_CONTEXT.power(2, half), low)


def _encode_dict(fields: dict[str, Any]) -> bytes:
    return b"\x80%b\x00" % b"".join([_encode_text(name) + encode_sort_key(fields[name]) for name in sorted(fields)])


KEY_BY_TYPE: Final[dict[type, Callable[[Any], bytes]]] = {
    type(None): lambda _: NONE_KEY,
    bool: lambda flag: b"\x03\x01" if flag else b"\x03\x00",
    int: _encode_int,
    float: _encode_float,
    Decimal: _encode_decimal,
    str: _encode_text,
    bytes: _encode_bytes,
    date: lambda value: _DATE_KIND + value.toordinal().to_bytes(3),
    datetime: lambda value: _DATETIME_KIND + ((value - EPOCH) // MICROSECOND + 2**63).to_bytes(8),
    UUID: lambda uuid: b"\x60" + uuid.bytes,
    list: lambda items: b"\x70%b\x00" % b"".join(map(encode_sort_key, items)),
    dict: _encode_dict,
}
