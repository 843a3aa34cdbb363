"""Validation and generation of record ids, transaction ids and collection names."""

import os
import re
import time
from typing import Final

import cbor2
from blake3 import blake3

from feltdb_async.core.encoding.values import get_type_name, truncate_repr
from feltdb_async.errors import InvalidRequestError
from feltdb_async.limits import MAX_COLLECTION_NAME_BYTES, MAX_ID_BYTES

RESERVED_PREFIX: Final = "_felt."

# "!" joins parts and "$" starts an integer. Both sort below "%" and so below all escaped text.
_ESCAPES: Final = {code: f"%{code:02X}" for code in range(ord("%") + 1)}
_NINES_COMPLEMENT: Final = str.maketrans("0123456789", "9876543210")
_LENGTHS_PER_LETTER: Final = 25

GENERATED_PREFIX: Final = RESERVED_PREFIX + "auto."
_GENERATED_ID_PATTERN: Final = re.compile(re.escape(GENERATED_PREFIX) + "([0-9a-f]{14})[0-9a-f]{18}")

_last_generated_us = 0


class SystemName(str):
    """The name of a reserved collection. Only the owning feature creates one, so user input never has this type."""

    __slots__ = ()


class UnloggedName(SystemName):
    """The name of a reserved collection whose writes bypass most of the commit.

    Its records are omitted from the commit log, have no constraints, never expire and have no meaningful version.
    """

    __slots__ = ()


def encode_name(name: object, description: str = "id", max_bytes: int = MAX_ID_BYTES) -> bytes:
    """Return `name` as UTF-8. Raise `InvalidRequestError` unless it is a string of 1 to `max_bytes` bytes."""
    if not isinstance(name, str):
        raise InvalidRequestError(f"The {description} must be text, not {get_type_name(name)}: {truncate_repr(name)}.")
    try:
        encoded = name.encode()
    except UnicodeEncodeError:
        raise InvalidRequestError(f"The {description} {truncate_repr(name)} contains an unpaired surrogate.") from None
    if not 0 < len(encoded) <= max_bytes:
        raise InvalidRequestError(f"The {description} must be 1 to {max_bytes:,} bytes long, not {len(encoded):,}.")
    return encoded


def check_collection_name(name: str) -> str:
    """Return `name` as an exact `str`. Raise `InvalidRequestError` if it is invalid or reserved."""
    checked = encode_name(name, "collection name", MAX_COLLECTION_NAME_BYTES).decode()
    if checked.startswith(RESERVED_PREFIX) and not isinstance(name, SystemName):
        raise InvalidRequestError(
            f"The collection name {truncate_repr(name)} starts with the reserved prefix {RESERVED_PREFIX!r}."
        )
    return checked


def format_record_name(collection: str, id: str) -> str:
    """Format a record's collection and id for an error message."""
    return f"{truncate_repr(id)} in {truncate_repr(collection)}"


def make_id(*parts: str | int) -> str:
    """Join strings and integers into one id.

    Different parts give different ids, and ids sort as their parts do, with integers before strings.

    Args:
        parts: One or more strings or integers.

    Raises:
        InvalidRequestError: There are no parts, a part has another type, or the id exceeds 1,024 bytes.
    """
    if not parts:
        raise InvalidRequestError("make_id needs at least one part.")
    joined = "!".join(map(_encode_id_part, parts))
    encode_name(joined)
    return joined


def make_id_prefix(*parts: str | int) -> str:
    """Return the prefix of exactly those ids that `make_id` builds from `parts` and at least one more part.

    Use it with `("$id", "starts_with", prefix)`. `make_id("t1")` is not such a prefix: it also starts `"t10"`.

    Args:
        parts: The leading parts of the ids.

    Raises:
        InvalidRequestError: `make_id` rejects `parts`.
    """
    if not parts:
        raise InvalidRequestError("make_id_prefix needs at least one part.")
    return make_id(*parts) + "!"


def _encode_id_part(part: object) -> str:
    if isinstance(part, str):
        if len(part) > MAX_ID_BYTES:
            raise InvalidRequestError(
                f"A part of an id has {len(part):,} characters; the limit is {MAX_ID_BYTES:,} bytes."
            )
        return part.translate(_ESCAPES) or "%"
    if not isinstance(part, int) or isinstance(part, bool):
        raise InvalidRequestError(f"A part of an id must be text or an integer, not {get_type_name(part)}.")
    if part.bit_length() > 4 * MAX_ID_BYTES:
        raise InvalidRequestError(
            f"A part of an id is an integer of {part.bit_length():,} bits; the limit is {MAX_ID_BYTES:,} bytes."
        )
    # A prefix of letters encodes the digit count, so that 9 sorts before 10.
    digits = str(abs(part))
    prefix_length, letter_index = divmod(len(digits) - 1, _LENGTHS_PER_LETTER)
    if part >= 0:
        return f"${'z' * prefix_length}{chr(ord('a') + letter_index)}{digits}"
    return f"${'A' * prefix_length}{chr(ord('Z') - letter_index)}{digits.translate(_NINES_COMPLEMENT)}"


def generate_id(transaction_id: str | None, ordinal: int, principal: str | None = None) -> str:
    """Return the id of the `ordinal`th added record: derived from `transaction_id`, or time-ordered if it is None."""
    global _last_generated_us
    if transaction_id is not None:
        # Two principals that use the same transaction id must get different record ids.
        parts = [transaction_id, ordinal] if principal is None else [transaction_id, ordinal, principal]
        return blake3(b"feltdb.id.v1\x00" + cbor2.dumps(parts)).hexdigest(16)
    _last_generated_us = now_us = max(time.time_ns() // 1000, _last_generated_us + 1)
    return f"{now_us:014x}{os.urandom(9).hex()}"


def generate_transaction_id(now_us: int) -> str:
    """Return an id for a remote write that has none. It embeds `now_us`, so its idempotency record can expire."""
    return f"{GENERATED_PREFIX}{now_us:014x}{os.urandom(9).hex()}"


def parse_generation_time(transaction_id: str) -> int | None:
    """Return the time embedded by `generate_transaction_id`, or None for any other id."""
    match = _GENERATED_ID_PATTERN.fullmatch(transaction_id)
    return None if match is None else int(match[1], 16)
