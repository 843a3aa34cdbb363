"""Reads that need no query: records and idempotency records by key, and the list of collections."""

from feltdb_async.core.encoding.identifiers import RESERVED_PREFIX
from feltdb_async.core.read_plan import PAUSE, READ_TIME, AdaptiveBatchSize, RangeCursor, ReadPlan
from feltdb_async.core.schema import keys
from feltdb_async.core.schema.catalog import Catalog, CatalogCache
from feltdb_async.core.schema.metadata import ClockReading, StoreMetadata, unpack_metadata
from feltdb_async.core.schema.rows import Row, unpack_live_row, unpack_live_rows
from feltdb_async.core.transaction.idempotency import resolve_duplicate
from feltdb_async.core.transaction.request import Outcome
from feltdb_async.core.transaction.store_time import TimeResolver
from feltdb_async.limits import TARGET_READ_BYTES


class ReadContext:
    """The metadata and catalog of a view, and the store time at which it is read."""

    __slots__ = ("catalog", "clock_reading", "metadata", "now_us")

    def __init__(
        self, metadata: StoreMetadata, catalog: Catalog, now_us: int, clock_reading: ClockReading | None = None
    ) -> None:
        self.metadata = metadata
        self.catalog = catalog
        self.now_us = now_us
        self.clock_reading = clock_reading
        """The clocks at `now_us`, if that is ahead of the wall clock."""


def load_read_context(catalogs: CatalogCache) -> ReadPlan[ReadContext]:
    (stored,) = yield [keys.METADATA]
    metadata = unpack_metadata(stored)
    catalog = catalogs.get_cached(metadata) or (yield from catalogs.load(metadata))
    resolve_time: TimeResolver = yield READ_TIME
    now_us, clock_reading = resolve_time(metadata)
    return ReadContext(metadata, catalog, now_us, clock_reading)


def read_row(context: ReadContext, record_key: bytes) -> ReadPlan[Row | None]:
    (stored,) = yield [record_key]
    return unpack_live_row(stored, context.now_us)


def read_rows(
    context: ReadContext, record_keys: list[bytes], batch_size: AdaptiveBatchSize
) -> ReadPlan[list[Row | None]]:
    rows: list[Row | None] = []
    while len(rows) < len(record_keys):
        values = yield record_keys[len(rows) : len(rows) + batch_size.count]
        byte_count = batch_size.adapt_to_values(values)
        rows += (
            unpack_live_rows(values, context.now_us)
            if byte_count < TARGET_READ_BYTES
            else (yield from _unpack_large_rows(values, context.now_us))
        )
    return rows


def _unpack_large_rows(values: list[bytes | None], now_us: int) -> ReadPlan[list[Row | None]]:
    """Unpack rows with a pause after every `TARGET_READ_BYTES`, since unpacking copies the value."""
    rows, byte_count = [], 0
    for stored in values:
        if byte_count >= TARGET_READ_BYTES:
            byte_count = 0
            yield PAUSE
        rows.append(unpack_live_row(stored, now_us))
        byte_count += len(stored or b"")
    return rows


def read_stored_outcome(
    context: ReadContext, transaction_id: str, digest: bytes, principal: str | None
) -> ReadPlan[Outcome | None]:
    """Return the stored outcome of `transaction_id`, or None if it has not been committed."""
    (stored,) = yield [keys.make_idempotency_key(transaction_id, principal)]
    return (yield from resolve_duplicate(stored, transaction_id, digest, context.catalog, context.now_us))


def list_collections(context: ReadContext) -> ReadPlan[list[str]]:
    """Return the user collections that have a live record. The scan skips to the next collection at each one."""
    names = []
    cursor = RangeCursor(keys.RECORDS, keys.compute_prefix_end(keys.RECORDS))
    max_count = 1
    while pairs := (yield from cursor.read_next(max_count)):
        live_key = next((key for key, stored in pairs if unpack_live_row(stored, context.now_us)), None)
        if live_key is None:
            max_count *= 2
            continue
        name, _ = keys.split_record_key(live_key)
        names.append(name)
        cursor.start, max_count = keys.compute_prefix_end(keys.make_records_prefix(name)), 1
    return sorted(name for name in names if not name.startswith(RESERVED_PREFIX))
