"""External fields: large fields are stored in records of their own, so that a small update does not copy them.

This applies to the fields in `EXTERNAL_PREFIXES`, in the collections whose names start with `QUEUE_PREFIX`. The commit
maintains these invariants, whichever client wrote the main record:

- The main record's `external_fields` lists exactly the fields that have an external record, which has the same id.
- An external record is written or deleted only in a commit that also writes or removes its main record. The main
  record's version therefore covers it, and it has no version, expiry or log entry of its own.
- Writing a field inline replaces its external record. A record from engine format 2 has every field inline, and is
  converted by its next write.
"""

from collections.abc import Iterable
from typing import Final

from feltdb_async.core.encoding.msgpack_codec import pack
from feltdb_async.core.encoding.values import Value, decode
from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.schema import keys
from feltdb_async.core.schema.rows import UNLOGGED_HEADER, unpack_row
from feltdb_async.core.transaction.write_set import PendingWrite

QUEUE_PREFIX: Final = "_felt.queue."
EXTERNAL_FIELDS: Final = "external_fields"
EXTERNAL_PREFIXES: Final = {name: f"_felt.queue-{name}." for name in ("payload", "checkpoint", "result")}
"""By field name, the prefix that replaces `QUEUE_PREFIX` in the name of the collection of its external records."""

_MAX_INLINE_BYTES: Final = 8 * 1024
_ENCODED_MARKER: Final = EXTERNAL_FIELDS.encode()


def get_external_collection(collection: str, field: str) -> str:
    return EXTERNAL_PREFIXES[field] + collection.removeprefix(QUEUE_PREFIX)


def get_external_key(collection: str, id: str, field: str) -> bytes:
    return keys.make_records_prefix(get_external_collection(collection, field)) + id.encode()


def list_external_fields(value: Value) -> list[str]:
    names = value.get(EXTERNAL_FIELDS)
    return [name for name in EXTERNAL_PREFIXES if name in names] if type(names) is list else []


def may_have_external_fields(encoded_value: bytes | None) -> bool:
    """Test without decoding. False is always correct, but True may be caused by other text in the value."""
    return encoded_value is not None and _ENCODED_MARKER in encoded_value


def externalize_fields(writes: Iterable[PendingWrite]) -> dict[bytes, bytes | None]:
    """Move large fields out of `writes`, and return the writes of the external records, to store in the same batch."""
    external_writes: dict[bytes, bytes | None] = {}
    for write in writes:
        if write.collection.startswith(QUEUE_PREFIX) and (
            len(write.body or b"") > _MAX_INLINE_BYTES
            or may_have_external_fields(write.body)
            or may_have_external_fields(write.stored)
        ):
            external_writes |= _externalize_write(write)
    return external_writes


def _externalize_write(write: PendingWrite) -> dict[bytes, bytes | None]:
    old_fields = list_external_fields(write.get_stored_value()) if may_have_external_fields(write.stored) else []
    rows: dict[str, bytes | None] = dict.fromkeys(old_fields)
    if write.body is not None:
        value = decode(write.body)
        unchanged_fields = [name for name in list_external_fields(value) if write.before and name in old_fields]
        new_fields = []
        for name in EXTERNAL_PREFIXES:
            if name not in value:
                if name in unchanged_fields:
                    del rows[name]
                    new_fields.append(name)
            elif len(body := pack({name: value[name]})) > _MAX_INLINE_BYTES:
                del value[name]
                rows[name] = UNLOGGED_HEADER + body
                new_fields.append(name)
        value.pop(EXTERNAL_FIELDS, None)
        if new_fields:
            value[EXTERNAL_FIELDS] = new_fields
        write.fields, write.body = value, pack(value)
    return {get_external_key(write.collection, write.id, name): row for name, row in rows.items()}


def inline_fields(key: bytes, body: bytes) -> ReadPlan[bytes]:
    """Return the encoded value of the record at `key` with every field inline, as engine format 2 stored it."""
    collection, id = keys.split_record_key(key)
    if not (collection.startswith(QUEUE_PREFIX) and may_have_external_fields(body)):
        return body
    value = decode(body)
    for name in list_external_fields(value):
        (stored,) = yield [get_external_key(collection, id, name)]
        if stored is not None:
            value |= decode(unpack_row(stored)[2])
    value.pop(EXTERNAL_FIELDS, None)
    return pack(value)
