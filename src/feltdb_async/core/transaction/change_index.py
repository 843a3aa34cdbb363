"""The change index: a persistent, compacted log of the changes to a collection, which every commit maintains.

Unlike the commit log, it is never trimmed. A top-level field may partition a collection, and each partition has its own
stream of entries. Invariants:

- Change numbers increase across the whole store.
- Each record has exactly one live entry, in the stream of its partition, under the number of its latest change.
- A record that leaves a partition or is deleted leaves a tombstone in the old stream, until a consumer deletes it.
- Entries are records of unlogged collections, so queries can read them and dumps include them.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Final

from blake3 import blake3

from feltdb_async.core.encoding.field_paths import compute_field_key
from feltdb_async.core.encoding.identifiers import SystemName, UnloggedName
from feltdb_async.core.encoding.msgpack_codec import pack
from feltdb_async.core.encoding.sort_keys import encode_sort_key
from feltdb_async.core.encoding.values import Value, decode
from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.schema.catalog import IndexDefinition
from feltdb_async.core.schema.keys import make_records_prefix
from feltdb_async.core.schema.rows import UNLOGGED_HEADER, unpack_row
from feltdb_async.core.transaction.batch_state import BatchState, Writes
from feltdb_async.limits import MAX_ID_BYTES

ENTRIES: Final = UnloggedName("_felt.track.entries")
"""The entries, by stream and change number. Their fields are `id`, `since`, `by`, and `gone_at` in a tombstone.

The record entered the stream with change number `since`, through a procedure of the principal `by`, if any.
"""
LATEST: Final = UnloggedName("_felt.track.latest")
"""The latest entry of each record, by `make_tracked_id`. Its fields: `entry`, and `since` and `by`, or `gone`."""
TOMBSTONES: Final = UnloggedName("_felt.track.graves")
"""The tombstones, by change number. Their fields are `entry`, `latest` and `gone_at`."""
COUNTER: Final = (UnloggedName("_felt.track.counter"), "last")
"""The record that has the `number` of the last change, and its epoch in the field `era`."""
EPOCHS: Final = UnloggedName("_felt.track.eras")
"""The epochs that have ended, by id. Their fields are `last`, the last change number, and `ended_at`.

A handle's first change starts an epoch. A restored copy of the store therefore diverges in a new epoch, and a change
number with its epoch identifies one history.
"""
OVERWRITES: Final = SystemName("_felt.sync.overwrites")
"""Earlier values of a record that a procedure retains, by `make_tracked_id`. `purge` erases them with the record."""
BEFORE_ANY_CHANGE: Final[Value] = {"number": 0, "era": "0"}

STREAM_CHARACTERS: Final = 24
_SHORT_ID_CHARACTERS: Final = (MAX_ID_BYTES - STREAM_CHARACTERS) // 4

_ENTRIES, _LATEST, _TOMBSTONES, _EPOCHS = map(make_records_prefix, (ENTRIES, LATEST, TOMBSTONES, EPOCHS))
_COUNTER: Final = make_records_prefix(COUNTER[0]) + COUNTER[1].encode()


type TrackedChange = tuple[IndexDefinition, str, Value | None]
"""The definition of the change index, the record's id, and its new value or None."""


@lru_cache(maxsize=4096)
def _hash_partition(collection: str, partition_key: bytes) -> str:
    return blake3(pack([collection, partition_key])).hexdigest(STREAM_CHARACTERS // 2)


@lru_cache(maxsize=1024)
def _hash_collection(collection: str) -> str:
    return _hash_partition(collection, b"")


@lru_cache(maxsize=4096)
def _hash_text_partition(collection: str, partition: str) -> str:
    return _hash_partition(collection, encode_sort_key(partition))


def get_stream(collection: str, column: str | None, value: Value) -> str:
    """Return the stream of the record `value`. `column` is the top-level field that partitions `collection`, if any."""
    if column is None:
        return _hash_collection(collection)
    partition = value.get(column)
    if type(partition) is str and len(partition) < 50:
        return _hash_text_partition(collection, partition)
    key = compute_field_key(value, (column,))
    return _hash_partition(collection, key if len(key) < 100 else b"\xff" + blake3(key).digest())


def make_entry_id(stream: str, number: int) -> str:
    return stream + number.to_bytes(8).hex()


def get_entry_number(entry: str) -> int:
    return int(entry[STREAM_CHARACTERS:], 16)


def make_tracked_id(collection: str, id: str) -> str:
    """Return an id that identifies a record across collections, and is at most `MAX_ID_BYTES` long."""
    if len(id) < _SHORT_ID_CHARACTERS:
        return f"{_hash_collection(collection)}={id}"
    return f"{_hash_collection(collection)}#{blake3(id.encode()).hexdigest()}"


def update_change_index(
    state: BatchState, changes: Sequence[TrackedChange], principal: str | None = None, only_untracked: bool = False
) -> ReadPlan[None]:
    """Write the entries for `changes`. With `only_untracked`, skip records that are already in the right stream."""
    latest_keys = [_LATEST + make_tracked_id(definition.collection, id).encode() for definition, id, _ in changes]
    own_epoch_key = _EPOCHS + state.session_id.encode()
    yield from state.load([_COUNTER, own_epoch_key, *latest_keys])
    cache = state.cache
    writes: Writes = {}
    counter = _unpack_unlogged(cache[_COUNTER]) or BEFORE_ANY_CHANGE
    number, epoch = counter["number"], counter["era"]
    if epoch != state.session_id and cache[own_epoch_key] is None:
        writes[_EPOCHS + epoch.encode()] = _pack_unlogged({"last": number, "ended_at": state.now_us})
        epoch = state.session_id
    for (definition, id, value), latest_key in zip(changes, latest_keys, strict=True):
        column = definition.declared_terms[0][0][0] if definition.declared_terms else None
        stream = None if value is None else get_stream(definition.collection, column, value)
        since, entered_by = None, principal
        if cache[latest_key] and (latest := _unpack_unlogged(cache[latest_key])) and "since" in latest:
            old_stream = latest["entry"][:STREAM_CHARACTERS]
            if only_untracked and old_stream == stream:
                continue
            writes[_ENTRIES + latest["entry"].encode()] = None
            if old_stream == stream:
                since, entered_by = latest["since"], latest["by"]
            else:
                number += 1
                entry, origin = make_entry_id(old_stream, number), {"since": latest["since"], "by": latest["by"]}
                writes[_ENTRIES + entry.encode()] = _pack_unlogged({"id": id, **origin, "gone_at": state.now_us})
                writes[latest_key] = _pack_unlogged({"entry": entry, "gone": True})
                tombstone = {"entry": entry, "latest": latest_key[len(_LATEST) :].decode(), "gone_at": state.now_us}
                writes[_TOMBSTONES + b"%016x" % number] = _pack_unlogged(tombstone)
        if stream is not None:
            number += 1
            entry = make_entry_id(stream, number)
            writes[_ENTRIES + entry.encode()] = _pack_unlogged({"id": id, "since": since or number, "by": entered_by})
            writes[latest_key] = _pack_unlogged({"entry": entry, "since": since or number, "by": entered_by})
    writes[_COUNTER] = _pack_unlogged({"number": number, "era": epoch})
    state.write_all(writes)


def _pack_unlogged(value: Value) -> bytes:
    return UNLOGGED_HEADER + pack(value)


def _unpack_unlogged(stored: bytes | None) -> Value | None:
    return None if stored is None else decode(unpack_row(stored)[2])
