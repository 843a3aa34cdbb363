"""Deletes data that a store no longer needs.

Each function that takes a `BatchState` does a bounded amount of work in one write transaction, and returns True if no
work remains. The caller repeats it until then.
"""

from dataclasses import replace
from typing import Final

from feltdb_async.core.query.point_reads import ReadContext
from feltdb_async.core.read_plan import AdaptiveBatchSize, RangeCursor, ReadPlan, Scan, make_constant_plan
from feltdb_async.core.schema import keys
from feltdb_async.core.transaction.batch_state import BatchState
from feltdb_async.core.transaction.change_index import OVERWRITES, make_tracked_id
from feltdb_async.core.transaction.commit import commit_writes
from feltdb_async.core.transaction.constraints import enforce_constraints, reject_protected_writes
from feltdb_async.core.transaction.external_fields import externalize_fields
from feltdb_async.core.transaction.history import open_history_cursor
from feltdb_async.core.transaction.idempotency import (
    GENERATED_ID_RETENTION_US,
    IdempotencyRecord,
    erase_value,
    get_deletions,
    unpack_back_reference,
)
from feltdb_async.core.transaction.write_set import PendingWrite

_KEYS_PER_BATCH: Final = 1000
_BYTES_PER_BATCH: Final = 4 * 1024 * 1024


def get_expired_range(now_us: int) -> tuple[bytes, bytes]:
    return keys.EXPIRIES, keys.make_expiry_key(now_us + 1, b"")


def _get_log_range(last_revision: int) -> tuple[bytes, bytes]:
    """Return the keys of the log entries that end at or before `last_revision`."""
    return keys.make_log_key(max(0, last_revision)), keys.compute_prefix_end(keys.LOG)


def write_store_time(state: BatchState) -> ReadPlan[bool]:
    """Write a batch that holds only the metadata, and with it the current store time."""
    state.write(keys.METADATA, state.metadata.pack())
    return make_constant_plan(True)


def reclaim_expired(state: BatchState) -> ReadPlan[bool]:
    expiry_entries = yield Scan(*get_expired_range(state.now_us), _KEYS_PER_BATCH // 2)
    writes = yield from read_expiring_records(state, expiry_entries)
    if writes:
        yield from _remove_records(state, writes, None)
    return len(writes) == len(expiry_entries) < _KEYS_PER_BATCH // 2


def read_expiring_records(state: BatchState, expiry_entries: list[tuple[bytes, bytes]]) -> ReadPlan[list[PendingWrite]]:
    """Return a pending write for the record of each expiry entry, for as many entries as fit in one batch."""
    batch_size = AdaptiveBatchSize()
    writes: list[PendingWrite] = []
    total_bytes = 0
    for record_keys in batch_size.iter_batches(keys.get_expiring_record_key(key) for key, _ in expiry_entries):
        rows = yield record_keys
        batch_size.adapt_to_values(rows)
        writes += [
            PendingWrite(*keys.split_record_key(key), key, row, state.now_us)
            for key, row in zip(record_keys, rows, strict=True)
        ]
        total_bytes += sum(map(len, rows))
        if total_bytes >= _BYTES_PER_BATCH:
            break
    return writes


def is_log_trim_due(context: ReadContext) -> ReadPlan[bool]:
    if context.metadata.log_bytes > context.catalog.commit_log_bytes:
        return bool((yield Scan(*_get_log_range(context.metadata.revision - 1), 1, reverse=True)))
    last_stale_revision = context.metadata.revision - context.catalog.retained_commit_count
    return last_stale_revision > 0 and bool((yield Scan(*_get_log_range(last_stale_revision), 1)))


def trim_log(state: BatchState) -> ReadPlan[bool]:
    """Delete the log entries that exceed the retention, oldest first so that no gap arises, but never the newest."""
    metadata, catalog = state.metadata, state.catalog
    cursor, total_bytes = RangeCursor(*_get_log_range(metadata.revision - 1), reverse=True), 0
    while not cursor.is_finished and len(state.batch) < _KEYS_PER_BATCH and total_bytes < _BYTES_PER_BATCH:
        for key, entry in (yield from cursor.read_next()):
            revision = keys.parse_log_key(key)
            if (
                revision > metadata.revision - catalog.retained_commit_count
                and metadata.log_bytes <= catalog.commit_log_bytes
            ):
                return True
            state.batch[key] = None
            total_bytes += len(entry)
            if revision > metadata.unmeasured_revision:
                metadata.log_bytes -= len(entry)
    return cursor.is_finished


def measure_log(state: BatchState) -> ReadPlan[bool]:
    """Add the size of the next older log entries to the metadata's `log_bytes`."""
    metadata = state.metadata
    cursor, total_bytes = RangeCursor(*_get_log_range(metadata.unmeasured_revision)), 0
    while not cursor.is_finished and total_bytes < _BYTES_PER_BATCH:
        for key, entry in (yield from cursor.read_next()):
            total_bytes += len(entry)
            metadata.unmeasured_revision = keys.parse_log_key(key) - 1
    metadata.log_bytes += total_bytes
    if cursor.is_finished:
        metadata.unmeasured_revision = 0
    state.write(keys.METADATA, metadata.pack())
    return cursor.is_finished


def erase_dropped_indexes(state: BatchState) -> ReadPlan[bool]:
    if not state.catalog.dropped:
        return True
    number, *others = state.catalog.dropped
    prefix = keys.make_index_prefix(number)
    if (yield from erase_range(state, RangeCursor(prefix, keys.compute_prefix_end(prefix)))):
        state.write(keys.make_build_progress_key(number), None)
        state.set_catalog(replace(state.catalog, dropped=tuple(others)))
    return False


def get_expired_generated_range(now_us: int) -> tuple[bytes, bytes]:
    return keys.GENERATED_IDEMPOTENCY_RECORDS, keys.make_generated_idempotency_bound(now_us - GENERATED_ID_RETENTION_US)


def erase_generated_idempotency_records(state: BatchState) -> ReadPlan[bool]:
    cursor, total_bytes = RangeCursor(*get_expired_generated_range(state.now_us)), 0
    while not cursor.is_finished and len(state.batch) < _KEYS_PER_BATCH and total_bytes < _BYTES_PER_BATCH:
        for key, stored in (yield from cursor.read_next()):
            state.write_all(get_deletions(key, stored))
            total_bytes += len(stored)
    return cursor.is_finished


def open_idempotency_cursor() -> RangeCursor:
    return RangeCursor(keys.IDEMPOTENCY_RECORDS, keys.compute_prefix_end(keys.IDEMPOTENCY_RECORDS))


def find_expired_idempotency_records(context: ReadContext, cursor: RangeCursor) -> ReadPlan[list[bytes]]:
    """Return the expired keys among the next entries of `cursor`. It takes no write lock, since most are unexpired."""
    pairs = yield from cursor.read_next()
    return [
        key for key, stored in pairs if IdempotencyRecord.unpack(stored).has_expired(context.catalog, context.now_us)
    ]


def erase_idempotency_records(state: BatchState, idempotency_keys: list[bytes]) -> ReadPlan[bool]:
    for key, stored in zip(idempotency_keys, (yield idempotency_keys), strict=True):
        # The id may have been reused since its record was found.
        if stored is not None and IdempotencyRecord.unpack(stored).has_expired(state.catalog, state.now_us):
            state.write_all(get_deletions(key, stored))
    return True


def purge_record(state: BatchState, record_key: bytes, principal: str | None) -> ReadPlan[bool]:
    """Delete a record and the copies of its values in history, idempotency records, dropped indexes, `OVERWRITES`."""
    name = keys.split_record_key(record_key)
    reject_protected_writes(state.catalog, [PendingWrite(*name, record_key, None, state.now_us)])
    record_keys = [record_key, keys.make_records_prefix(OVERWRITES) + make_tracked_id(*name).encode()]
    writes = [
        PendingWrite(*keys.split_record_key(key), key, stored, state.now_us)
        for key, stored in zip(record_keys, (yield record_keys), strict=True)
        if stored is not None
    ]
    if writes:
        yield from _remove_records(state, writes, principal)
        for key in [key for key in state.batch if key.startswith(keys.HISTORY)]:
            del state.batch[key]
    return (
        (yield from erase_range(state, open_history_cursor(record_key)))
        and (yield from _erase_idempotency_values(state, record_key))
        and (yield from erase_dropped_indexes(state))
    )


def _erase_idempotency_values(state: BatchState, record_key: bytes) -> ReadPlan[bool]:
    prefix = keys.make_back_reference_prefix(record_key)
    back_references = yield Scan(prefix, keys.compute_prefix_end(prefix), _KEYS_PER_BATCH // 4)
    total_bytes = 0
    for key, back_reference in back_references:
        if total_bytes >= _BYTES_PER_BATCH:
            return False
        revision, idempotency_key = unpack_back_reference(back_reference)
        (stored,) = yield [idempotency_key]
        if erased_record := erase_value(stored, revision):
            state.write(idempotency_key, erased_record)
        state.write(key, None)
        total_bytes += len(stored or b"")
    return len(back_references) < _KEYS_PER_BATCH // 4


def _remove_records(state: BatchState, writes: list[PendingWrite], principal: str | None) -> ReadPlan[None]:
    for write in writes:
        write.body, write.expires_us = None, 0
    yield from state.load_high_water_marks({write.collection for write in writes})
    yield from enforce_constraints(state, writes)
    state.write_all(externalize_fields(writes))
    commit_writes(state, writes, principal=principal)


def erase_range(state: BatchState, cursor: RangeCursor) -> ReadPlan[bool]:
    erased_count = total_bytes = 0
    while not cursor.is_finished and erased_count < _KEYS_PER_BATCH and total_bytes < _BYTES_PER_BATCH:
        for key, value in (yield from cursor.read_next()):
            state.batch[key] = None
            erased_count += 1
            total_bytes += len(value)
    return cursor.is_finished
