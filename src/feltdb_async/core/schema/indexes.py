"""The entries that a record has in an index.

An entry's key is the index's number, a space, the keys of the indexed fields, and the id. The fields' keys are cut at
`MAX_KEY_BYTES`, so a reader must check an entry of that length against its record.

A record is multivalued if an indexed path reaches several values in it. Its entries have spaces of their own, so that
the others keep one entry per record. No space expands more than one field, so the number of entries is linear in the
size of the record. With `n` the position of a field:

- `RECORD_SPACE` has one entry for each record that is not multivalued.
- `MEMBER_SPACE + n` has, for those records, one entry for each member of the list in field `n`, to serve `contains`.
- `MULTIVALUED_SPACE + n` has one entry for each value of field `n`, if that is the record's first multivalued field.
- `MULTIVALUED_MEMBER_SPACE + n` has, for multivalued records, one entry for each member of the lists in field `n`.
"""

from collections.abc import Iterable, Iterator
from typing import Final

from feltdb_async.core.encoding.field_paths import compute_term_keys, find_keys, find_values
from feltdb_async.core.encoding.sort_keys import encode_sort_key, invert_key
from feltdb_async.core.encoding.values import Value, truncate_repr
from feltdb_async.core.schema.catalog import IndexDefinition
from feltdb_async.errors import InvalidRequestError
from feltdb_async.limits import MAX_ID_BYTES, TRANSACTION_LIST_ENTRY_BYTES

RECORD_SPACE: Final = 0
MEMBER_SPACE: Final = 1
MULTIVALUED_SPACE: Final = 0x40
MULTIVALUED_MEMBER_SPACE: Final = 0x80

MAX_KEY_BYTES: Final = 900
ID_LENGTH_BYTES: Final = 2
# Precomputed, so that entries in RAM share these objects.
_ID_LENGTHS: Final = [length.to_bytes(ID_LENGTH_BYTES) for length in range(MAX_ID_BYTES + 1)]
SIMPLE_PAYLOADS: Final = frozenset(_ID_LENGTHS[:256])
"""The payloads of records that have no expiry and whose id is shorter than 256 bytes."""

_LIST_KINDS: Final = (encode_sort_key([])[0], invert_key(encode_sort_key([]))[0])
_ENTRY_OVERHEAD_BYTES: Final = 128


class ListEntryBudget:
    """Counts the entries for list members in one commit. Each repeats the id and the other indexed fields."""

    byte_count = 0

    def add_bytes(self, byte_count: int, index: IndexDefinition) -> None:
        self.byte_count += byte_count
        if self.byte_count > TRANSACTION_LIST_ENTRY_BYTES:
            raise InvalidRequestError(
                f"The index entries for the lists that this transaction writes to {truncate_repr(index.collection)} "
                f"exceed the limit of {TRANSACTION_LIST_ENTRY_BYTES:,} bytes. Nothing was written; use shorter lists "
                "or ids."
            )


def build_index_entries(
    index: IndexDefinition, id: bytes, value: Value, expires_us: int, budget: ListEntryBudget | None = None
) -> dict[bytes, bytes]:
    # The payload includes the expiry, so that a count never has to read a record.
    payload = _ID_LENGTHS[len(id)] + expires_us.to_bytes(8) if expires_us else _ID_LENGTHS[len(id)]
    parts = compute_term_keys(value, index.terms)
    multivalued = _find_multivalued(index, value) if index.nested_positions else None
    if multivalued is None:
        entries = {b"%b%c%b%b" % (index.prefix, RECORD_SPACE, b"".join(parts)[:MAX_KEY_BYTES], id): payload}
    else:
        value_keys = find_keys(value, index.terms[multivalued][0])
        entries = dict.fromkeys(
            _expand_field(index, id, parts, MULTIVALUED_SPACE, multivalued, value_keys, budget), payload
        )
    for position, part in enumerate(parts):
        if part[0] in _LIST_KINDS or multivalued is not None:
            found = find_values(value, index.terms[position][0])
            member_keys = [encode_sort_key(member) for members in found if type(members) is list for member in members]
            space = MEMBER_SPACE if multivalued is None else MULTIVALUED_MEMBER_SPACE
            entries |= dict.fromkeys(_expand_field(index, id, parts, space, position, member_keys, budget), payload)
    return entries


def _find_multivalued(index: IndexDefinition, value: Value) -> int | None:
    """Return the position of the first field whose path reaches several values."""
    for position in index.nested_positions:
        if len(find_values(value, index.terms[position][0])) > 1:
            return position
    return None


def _expand_field(
    index: IndexDefinition,
    id: bytes,
    parts: list[bytes],
    first_space: int,
    position: int,
    field_keys: Iterable[bytes],
    budget: ListEntryBudget | None,
) -> Iterator[bytes]:
    """Yield an entry key for each of `field_keys`, which replace `parts[position]` in turn."""
    before = b"".join(parts[:position])[:MAX_KEY_BYTES]
    after = b"".join(parts[position + 1 :])[:MAX_KEY_BYTES]
    if budget is not None:
        field_keys = dict.fromkeys(field_keys)
        budget.add_bytes(len(field_keys) * (len(before) + len(after) + len(id) + _ENTRY_OVERHEAD_BYTES), index)
    for key in map(invert_key, field_keys) if index.terms[position][1] else field_keys:
        yield b"%b%c%b%b" % (index.prefix, first_space + position, (before + key + after)[:MAX_KEY_BYTES], id)


def get_entry_id(key: bytes, payload: bytes) -> bytes:
    return key[-(payload[0] << 8 | payload[1]) :]


def get_entry_expiry(payload: bytes) -> int:
    return int.from_bytes(payload[ID_LENGTH_BYTES:])
