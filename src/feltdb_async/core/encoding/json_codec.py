"""The JSON encoding of values, used by files, the server and sync.

A type that JSON lacks is encoded as an object with one tagged key, such as `{"$felt.date": "2020-01-02"}`. A user key
that starts like a tag is escaped with one more leading "$", so every value round-trips exactly.
"""

import base64
import json
import math
import re
from collections.abc import Callable
from datetime import date, datetime
from decimal import Decimal
from typing import Any, Final
from uuid import UUID

from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.errors import InvalidRequestError

_TAG_PREFIX: Final = "$felt."
_TAG_PATTERN: Final = re.compile(r"\$+felt\.")
# Python limits the number of decimal digits that it converts to or from an integer.
_MAX_UNTAGGED_INT_BITS: Final = 2048

_DECODERS: Final[dict[str, Callable[[str], Any]]] = {
    "datetime": datetime.fromisoformat,
    "date": date.fromisoformat,
    "decimal": Decimal,
    "uuid": UUID,
    "bytes": lambda text: base64.b64decode(text, validate=True),
    "float": float,
    "int": lambda text: int(text, 16),
}
_ENCODERS: Final[dict[type, Callable[[Any], Any]]] = {
    datetime: lambda value: {"$felt.datetime": value.isoformat()},
    date: lambda value: {"$felt.date": value.isoformat()},
    Decimal: lambda number: {"$felt.decimal": str(number)},
    UUID: lambda uuid: {"$felt.uuid": str(uuid)},
    bytes: lambda data: {"$felt.bytes": base64.b64encode(data).decode()},
    float: lambda number: number if math.isfinite(number) else {"$felt.float": str(number)},
    int: lambda number: number if number.bit_length() <= _MAX_UNTAGGED_INT_BITS else {"$felt.int": hex(number)},
}
_UNCHANGED_TYPES: Final = frozenset({str, bool, type(None)})


def to_json_compatible(item: Any) -> Any:
    """Convert `item` to JSON-compatible types, tagging the types that JSON lacks."""
    item_type = type(item)
    if item_type in _UNCHANGED_TYPES:
        return item
    if item_type in _ENCODERS:
        return _ENCODERS[item_type](item)
    if not isinstance(item, dict):
        return [member if type(member) is str else to_json_compatible(member) for member in item]
    compatible = {key: field if type(field) is str else to_json_compatible(field) for key, field in item.items()}
    if _TAG_PREFIX in "".join(compatible):
        return {f"${key}" if _TAG_PATTERN.match(key) else key: field for key, field in compatible.items()}
    return compatible


def from_json_compatible(compatible: Any) -> Any:
    """Invert `to_json_compatible`, for JSON that is already parsed."""
    if isinstance(compatible, dict):
        return _decode_object([(key, from_json_compatible(field)) for key, field in compatible.items()])
    return [from_json_compatible(member) for member in compatible] if isinstance(compatible, list) else compatible


def _decode_object(pairs: list[tuple[str, Any]]) -> Any:
    fields = dict(pairs)
    if len(fields) != len(pairs):
        seen: set[str] = set()
        duplicate_key = next(key for key, _ in pairs if key in seen or seen.add(key))  # type: ignore[func-returns-value]
        raise InvalidRequestError(f"The key {truncate_repr(duplicate_key)} occurs twice in one JSON object.")
    if _TAG_PREFIX not in "".join(fields):
        return fields
    for key, text in pairs:
        if key.startswith(_TAG_PREFIX):
            return _decode_tagged(key, text, is_only_key=len(pairs) == 1)
    return {key[1:] if _TAG_PATTERN.match(key) else key: field for key, field in pairs}


def _decode_tagged(key: str, text: object, is_only_key: bool) -> Any:
    decoder = _DECODERS.get(key.removeprefix(_TAG_PREFIX))
    if decoder is None or not is_only_key or not isinstance(text, str):
        raise InvalidRequestError(
            f"The key {truncate_repr(key)} must be a known tag, be the only key of its object, and have a string "
            'value. To use it as an ordinary key, prefix it with another "$". '
            f"The tags are: {', '.join(_TAG_PREFIX + name for name in _DECODERS)}."
        )
    try:
        return decoder(text)
    except ValueError, ArithmeticError:
        raise InvalidRequestError(f"{truncate_repr(text)} is not a valid {key}.") from None


def _parse_float(digits: str) -> float:
    if math.isinf(number := float(digits)):
        raise InvalidRequestError(
            f'{truncate_repr(digits)} is too large for a float. Write it as {{"$felt.decimal": "..."}}.'
        )
    return number


_encode_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False, allow_nan=False).encode
DECODER: Final = json.JSONDecoder(object_pairs_hook=_decode_object, parse_float=_parse_float)


def to_json(item: Any) -> str:
    """Serialize a value as one line of JSON.

    Args:
        item: Anything that a record can hold. A type that JSON lacks becomes a tagged object, such as `{"$felt.date":
            "2020-01-02"}`.
    """
    return _encode_json(to_json_compatible(item))


def from_json(text: str) -> Any:
    """Parse the output of `to_json`, and return the original value.

    Args:
        text: JSON. The non-standard literals `NaN` and `Infinity` are accepted.

    Raises:
        InvalidRequestError: `text` is not JSON, is nested too deeply, or has a duplicate key, an invalid tag or a
            number that is out of range.
    """
    try:
        return DECODER.decode(text)
    except RecursionError:
        raise InvalidRequestError("The JSON is nested too deeply.") from None
    except json.JSONDecodeError as error:
        raise InvalidRequestError(f"This is not JSON: {error.msg}, at character {error.pos + 1}.") from None
    except ValueError:
        raise InvalidRequestError(
            'An integer has too many digits. Write it in hex, as {"$felt.int": "0x..."}.'
        ) from None
