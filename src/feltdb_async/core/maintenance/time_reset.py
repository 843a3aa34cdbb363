"""Sets store time back to the wall clock.

A reset preserves the remaining duration of everything that has a deadline, by moving the deadline back as far as the
time. Times from which an age or an order is computed move too.
It takes as many write transactions as it needs:

1. Expired records are reclaimed, so that none reappears.
2. One batch sets the time and records the shift in the metadata. Commits are deferred while it has a shift, so
   every deadline after the cursor is still in the old time.
3. Deadlines are moved in key order. Any handle's maintenance continues from the stored cursor after a crash.
"""

from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Final

from feltdb_async.core.encoding.identifiers import UnloggedName
from feltdb_async.core.encoding.msgpack_codec import pack
from feltdb_async.core.encoding.sort_keys import EPOCH
from feltdb_async.core.encoding.times import format_timestamp
from feltdb_async.core.encoding.values import Value
from feltdb_async.core.maintenance.cleanup import get_expired_range, read_expiring_records, reclaim_expired
from feltdb_async.core.read_plan import AdaptiveBatchSize, RangeCursor, ReadPlan, Scan
from feltdb_async.core.schema import keys
from feltdb_async.core.schema.metadata import StoreMetadata
from feltdb_async.core.schema.rows import UNLOGGED_HEADER
from feltdb_async.core.transaction.batch_state import BatchState
from feltdb_async.core.transaction.change_index import EPOCHS, TOMBSTONES
from feltdb_async.core.transaction.commit import commit_writes
from feltdb_async.core.transaction.constraints import enforce_constraints
from feltdb_async.core.transaction.external_fields import QUEUE_PREFIX
from feltdb_async.core.transaction.idempotency import IdempotencyRecord
from feltdb_async.core.transaction.write_set import PendingWrite

_KEYS_PER_BATCH: Final = 256

type _Adjuster = Callable[[Value, StoreMetadata], Value]
"""Returns the fields of a record that the reset in the metadata replaces."""


def _shift_time(time: Any, metadata: StoreMetadata) -> Any:
    """Move a datetime or a count of microseconds back. A malformed record may hold anything, which is left as it is."""
    if type(time) is datetime and time > EPOCH:
        return time - min(timedelta(microseconds=metadata.pending_shift_us), time - EPOCH)
    return time - metadata.pending_shift_us if type(time) is int else time


def _shift_fields(names: tuple[str, ...], value: Value, metadata: StoreMetadata) -> Value:
    return {name: _shift_time(value[name], metadata) for name in names if name in value}


def _shift_timed_counts(name: str, value: Value, metadata: StoreMetadata) -> Value:
    """Shift the times in the field `name`, which is a dict of `[time, count]`."""
    counts = value[name].items()
    return {name: {entry_id: [_shift_time(time_us, metadata), count] for entry_id, (time_us, count) in counts}}


def _clamp_timestamps(stamps: Value, metadata: StoreMetadata) -> Value:
    """Limit timestamps to the new store time. They come from other hosts, so only future ones are known to be wrong."""
    latest_time = format_timestamp(metadata.reset_at_us)
    return {column: [min(time, latest_time), *rest] for column, (time, *rest) in stamps.items()}


_ADJUSTERS: Final[dict[str, _Adjuster]] = {
    QUEUE_PREFIX: partial(_shift_fields, ("at", "due")),
    "_felt.content.blobs": partial(_shift_fields, ("kept_until",)),
    "_felt.content.loose": partial(_shift_fields, ("due",)),
    "_felt.sync.attachments": partial(_shift_fields, ("spared_until",)),
    "_felt.sync.served_attachments": partial(_shift_fields, ("spared_until",)),
    "_felt.sync.client": partial(_shift_fields, ("applied_at",)),
    UnloggedName("_felt.sync.delivery"): partial(_shift_timed_counts, "in_doubt"),
    UnloggedName("_felt.sync.stamps"): _clamp_timestamps,
    UnloggedName("_felt.sync.users"): partial(_shift_fields, ("seen_at",)),
    EPOCHS: partial(_shift_fields, ("ended_at",)),
    TOMBSTONES: partial(_shift_fields, ("gone_at",)),
}
"""By name prefix, the reserved collections whose records hold times that are compared with store time.

Any process can run a reset, whichever features it has imported, so a feature declares its time fields here.
"""


def start_time_reset(state: BatchState) -> ReadPlan[int | None]:
    """Return the interval by which store time was set back, or None if this must be called again."""
    metadata = state.metadata
    if metadata.pending_shift_us:
        yield from shift_deadlines(state)
        return None
    if metadata.clock_reading is None:
        return 0
    if (yield Scan(*get_expired_range(state.now_us), 1)):
        is_finished = yield from reclaim_expired(state)
        if not is_finished:
            return None
    shift_us = state.now_us - metadata.clock_reading.wall_us
    # The value must differ from that of the previous reset, even under a clock that is stopped.
    state.now_us = metadata.clock_reading.wall_us + (metadata.clock_reading.wall_us == metadata.reset_at_us)
    metadata.reset_at_us, metadata.pending_shift_us, metadata.clock_reading = state.now_us, shift_us, None
    state.write(keys.TIME_RESET_CURSOR, keys.RECORDS)
    state.write(keys.RESERVATIONS, None)
    return shift_us


def shift_deadlines(state: BatchState) -> ReadPlan[bool]:
    """Move the next deadlines back, and return True if no reset is in progress afterwards."""
    if not state.metadata.pending_shift_us:
        return True
    (start_key,) = yield [keys.TIME_RESET_CURSOR]
    phases = (
        (keys.RECORDS, _shift_deadline_fields),
        (keys.EXPIRIES, _shift_expiries),
        (keys.IDEMPOTENCY_RECORDS, _shift_idempotency_records),
    )
    for prefix, shift_range in phases:
        cursor = RangeCursor(max(start_key, prefix), keys.compute_prefix_end(prefix))
        if not cursor.is_finished:
            # One phase for each batch, because a scan does not see the writes of its own batch.
            yield from shift_range(state, cursor)
            state.write(keys.TIME_RESET_CURSOR, cursor.start)
            return False
    state.metadata.pending_shift_us = 0
    state.write(keys.TIME_RESET_CURSOR, None)
    return True


def _shift_deadline_fields(state: BatchState, cursor: RangeCursor) -> ReadPlan[None]:
    for _ in range(_KEYS_PER_BATCH):
        first = yield Scan(cursor.start, cursor.stop, 1)
        if not first:
            cursor.start = cursor.stop
            return
        collection, _ = keys.split_record_key(first[0][0])
        collection_stop = keys.compute_prefix_end(keys.make_records_prefix(collection))
        if prefix := next(filter(collection.startswith, _ADJUSTERS), None):
            records = RangeCursor(cursor.start, collection_stop, first=_KEYS_PER_BATCH)
            yield from _adjust_records(state, prefix, (yield from records.read_next()))
            cursor.start = records.start
            return
        cursor.start = collection_stop


def _adjust_records(state: BatchState, prefix: str, pairs: list[tuple[bytes, bytes]]) -> ReadPlan[None]:
    writes = []
    for key, stored in pairs:
        write = PendingWrite(*keys.split_record_key(key), key, stored, state.now_us)
        value = write.get_current_value()
        if value is not None and (body := pack(value | _ADJUSTERS[prefix](value, state.metadata))) != write.body:
            if type(prefix) is UnloggedName:
                state.write(key, UNLOGGED_HEADER + body)
            else:
                write.body = body
                writes.append(write)
    yield from _commit_adjusted(state, writes)


def _shift_expiries(state: BatchState, cursor: RangeCursor) -> ReadPlan[None]:
    """A moved expiry has a lower key than the cursor, so it is never moved twice."""
    entries = yield Scan(cursor.start, cursor.stop, _KEYS_PER_BATCH)
    writes = yield from read_expiring_records(state, entries)
    for write in writes:
        if write.expires_us:
            write.expires_us -= state.metadata.pending_shift_us
    cursor.start = entries[len(writes) - 1][0] + b"\x00" if writes else cursor.stop
    yield from _commit_adjusted(state, writes)


def _shift_idempotency_records(state: BatchState, cursor: RangeCursor) -> ReadPlan[None]:
    cursor.batch_size = AdaptiveBatchSize(_KEYS_PER_BATCH)
    for key, stored in (yield from cursor.read_next()):
        record = IdempotencyRecord.unpack(stored)
        if record.at_us > state.metadata.reset_at_us:
            record.at_us -= state.metadata.pending_shift_us
            state.write(key, record.pack())


def _commit_adjusted(state: BatchState, writes: list[PendingWrite]) -> ReadPlan[None]:
    if writes:
        yield from state.load_high_water_marks({write.collection for write in writes})
        # These records are already stored, so a contract that is still being checked must not stop the reset.
        yield from enforce_constraints(state, writes, has_new_values=False)
        commit_writes(state, writes)
