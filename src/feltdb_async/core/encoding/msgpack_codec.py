"""The stored encoding: MessagePack, with an extension type for each scalar type that MessagePack lacks.

msgspec has its own encodings of dates, decimals and UUIDs, which decode as text, and it does not call a hook for
them. It also ignores the iteration order of a container subclass. Such objects must therefore be replaced before
they reach it, which `pack` does. `pack_native` skips that step, so its caller must know that there is nothing to
replace.

This module validates nothing. Input from a user goes through `values.encode`.
"""

import builtins
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any, Final
from uuid import UUID

import msgspec
from msgspec.msgpack import Ext

from feltdb_async.errors import JournalCorruptionError

DICT_TYPES: Final[tuple[type[dict[Any, Any]], ...]] = (dict, getattr(builtins, "frozendict", dict))
"""The types that are stored as a map. `frozendict` is new in Python 3.15, and is not a subclass of `dict`."""
LIST_TYPES: Final = (list, tuple)
_MIN_NATIVE_INTEGER: Final = -(2**63)
_MAX_NATIVE_INTEGER: Final = 2**64 - 1

pack_native: Final[Callable[[object], bytes]] = msgspec.msgpack.Encoder(enc_hook=str.__str__).encode
"""Encode built-in containers of None, bool, 64-bit int, float, bytes, str and its subclasses, and `Ext`."""

_encode_json: Final = msgspec.json.Encoder().encode


def _pack_integer(number: int) -> int | Ext:
    if _MIN_NATIVE_INTEGER <= number <= _MAX_NATIVE_INTEGER:
        return number
    return Ext(0, number.to_bytes(number.bit_length() // 8 + 1, signed=True))


def _pack_datetime(value: datetime) -> Ext:
    # msgspec formats a datetime several times faster than `isoformat`, but it rounds a UTC offset to minutes.
    return Ext(1, _encode_json(value)[1:-2] + b"+00:00" if value.tzinfo is UTC else value.isoformat().encode())


_SCALAR_PACKERS: Final[dict[type, Callable[[Any], Any]]] = {
    int: _pack_integer,
    datetime: _pack_datetime,
    date: lambda value: Ext(2, _encode_json(value)[1:-1]),
    # The CBOR of digests and of the network has no negative zero, and every route must give the same value.
    Decimal: lambda value: Ext(3, f"{value or value.copy_abs():E}".encode()),
    UUID: lambda value: Ext(4, value.bytes),
}
"""By exact type, the function that converts a scalar to the form that `pack_native` accepts."""

_NATIVE_TYPES: Final = frozenset({type(None), bool, float, str, bytes})
SCALAR_TYPES: Final = _NATIVE_TYPES | _SCALAR_PACKERS.keys()
"""The exact types of the scalars in a decoded value."""

# Each calls the base type's own method, since a subclass may override `__str__` or `__int__`, as enums do.
_BASE_TYPE_CONVERTERS: Final[dict[type, Callable[[Any], Any]]] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    bytes: bytes.__bytes__,
    datetime: lambda value: datetime.combine(datetime.date(value), datetime.timetz(value)),
    date: lambda value: date.fromordinal(date.toordinal(value)),
    Decimal: Decimal,
    UUID: lambda value: UUID(int=value.int),
}


def convert_to_base_type(item: Any) -> Any:
    """Return `item` as the built-in type that it is stored as, or `item` itself if there is no such type.

    A container is copied in its own iteration order, and its members are not converted.
    """
    if isinstance(item, DICT_TYPES):
        return dict(item.items())
    if isinstance(item, LIST_TYPES):
        return list(item)
    if type(item) not in SCALAR_TYPES:
        for base_type in type(item).__mro__:
            if convert := _BASE_TYPE_CONVERTERS.get(base_type):
                return convert(item)
    return item


def pack(item: object) -> bytes:
    """Encode any valid value, or a part of one."""
    try:
        return pack_native(_replace_extensions(item, _NATIVE_TYPES_AND_INT))
    except OverflowError:
        # An integer over 64 bits is rare, so the first attempt does not check the range of each one.
        return pack_native(_replace_extensions(item, _NATIVE_TYPES))


_NATIVE_TYPES_AND_INT: Final = _NATIVE_TYPES | {int}


def _replace_extensions(item: Any, skipped_types: frozenset[type]) -> Any:
    """Return `item` in the form that `pack_native` accepts. Only the containers that change are copied."""
    item_type = type(item)
    result = item
    if item_type is dict:
        for key, member in item.items():
            if type(member) not in skipped_types and (new := _replace_extensions(member, skipped_types)) is not member:
                if result is item:
                    result = item.copy()
                result[key] = new
        return result
    if item_type is list or item_type is tuple:
        for member in item:
            if type(member) not in skipped_types:
                return [
                    element if type(element) in skipped_types else _replace_extensions(element, skipped_types)
                    for element in item
                ]
        return item
    if pack_scalar := _SCALAR_PACKERS.get(item_type):
        return pack_scalar(item)
    if item_type in _NATIVE_TYPES:
        return item
    if (converted := convert_to_base_type(item)) is item:
        raise TypeError(f"Cannot encode an object of type {item_type.__qualname__}.")
    return _replace_extensions(converted, skipped_types)


def _unpack_extension(code: int, data: memoryview) -> Any:
    match code:
        case 1:
            return datetime.fromisoformat(data.tobytes().decode())
        case 2:
            return date.fromisoformat(data.tobytes().decode())
        case 3:
            return Decimal(data.tobytes().decode())
        case 4:
            return UUID(bytes=data.tobytes())
        case 0:
            return int.from_bytes(data, signed=True)
    raise ValueError(f"Unknown MessagePack extension type {code}.")


unpack: Final[Callable[[bytes], Any]] = msgspec.msgpack.Decoder(ext_hook=_unpack_extension).decode

_END_MARK: Final = "end of the list"
_PACKED_END_MARK: Final = pack_native(_END_MARK)


def unpack_all(packed: Sequence[bytes]) -> list[Any]:
    """Decode many items in one call, which is faster. The end mark detects an item that overruns into the next."""
    items: list[Any] = unpack(b"".join((b"\xdd", (len(packed) + 1).to_bytes(4), *packed, _PACKED_END_MARK)))
    if items.pop() != _END_MARK:
        raise JournalCorruptionError("A stored value is corrupt. Run verify to find it, and restore a backup.")
    return items


def join_packed(*packed: bytes) -> bytes:
    """Return the encoded list of up to 15 items that are already encoded."""
    return b"%c%b" % (0x90 + len(packed), b"".join(packed))
