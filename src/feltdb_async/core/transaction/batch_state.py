"""The state of one write transaction: the stored entries that it has read, overlaid with its own writes.

Invariants:

- `cache` has the current value of every key that was loaded or passed to `write`, so later requests of a batch see
  earlier ones.
- Entries that no write transaction reads back by key, such as index entries, may be put directly into `batch`.
- A `Scan` bypasses both, and sees only the stored state.
"""

from collections.abc import Collection, Iterable, Mapping

from feltdb_async.core.read_plan import READ_TIME, ReadPlan
from feltdb_async.core.schema import keys
from feltdb_async.core.schema.catalog import Catalog, CatalogCache
from feltdb_async.core.schema.metadata import StoreMetadata, unpack_metadata
from feltdb_async.core.transaction.commit_log import LoggedCommit, pack_entry
from feltdb_async.core.transaction.store_time import TimeResolver

type Writes = dict[bytes, bytes | None]
"""New values by key. None deletes the key."""


class BatchState:
    __slots__ = (
        "batch",
        "cache",
        "catalog",
        "commits",
        "high_water_marks",
        "metadata",
        "now_us",
        "record_bytes",
        "session_id",
    )

    def __init__(
        self, cache: dict[bytes, bytes | None], metadata: StoreMetadata, catalog: Catalog, now_us: int, session_id: str
    ) -> None:
        self.cache = cache
        """Every key that was loaded or written."""
        self.metadata = metadata
        self.catalog = catalog
        self.now_us = now_us
        self.session_id = session_id
        self.batch: Writes = {}
        """The writes to store atomically when the write transaction ends."""
        self.commits: list[LoggedCommit] = []
        self.high_water_marks: dict[str, int] = {}
        self.record_bytes = 0
        """The size of the stored records that the requests used, counted per request, plus their list index entries."""

    def load(self, requested_keys: Iterable[bytes]) -> ReadPlan[None]:
        """Add `requested_keys` to `cache`, with at most one read."""
        if missing_keys := [key for key in requested_keys if key not in self.cache]:
            self.cache.update(zip(missing_keys, (yield missing_keys), strict=True))

    def read_uncached(self, requested_keys: list[bytes]) -> ReadPlan[list[bytes | None]]:
        """Return the current values of `requested_keys`, without adding them to `cache`."""
        missing_keys = [key for key in requested_keys if key not in self.cache]
        loaded = dict(zip(missing_keys, (yield missing_keys), strict=True)) if missing_keys else {}
        return [loaded[key] if key in loaded else self.cache[key] for key in requested_keys]

    def write(self, key: bytes, value: bytes | None) -> None:
        self.batch[key] = self.cache[key] = value

    def write_all(self, writes: Mapping[bytes, bytes | None]) -> None:
        self.batch.update(writes)
        self.cache.update(writes)

    def load_high_water_marks(self, collections: Collection[str]) -> ReadPlan[None]:
        yield from self.load(map(keys.make_high_water_mark_key, collections))
        self.cache_high_water_marks(collections)

    def cache_high_water_marks(self, collections: Iterable[str]) -> None:
        """Decode the version high-water marks of `collections`, whose keys must be in `cache`."""
        for name in collections:
            self.high_water_marks[name] = int.from_bytes(self.cache[keys.make_high_water_mark_key(name)] or b"")

    def raise_high_water_mark(self, collection: str, version: int) -> None:
        if version > self.high_water_marks[collection]:
            self.high_water_marks[collection] = version
            self.write(keys.make_high_water_mark_key(collection), version.to_bytes(8))

    def set_catalog(self, catalog: Catalog) -> None:
        if catalog != self.catalog:
            self.write_catalog(catalog)

    def write_catalog(self, catalog: Catalog) -> None:
        """Store `catalog` under a new version, which makes every process reload it."""
        self.catalog = catalog
        self.metadata.catalog_version += 1
        self.write(keys.CATALOG, catalog.pack())

    def finish(self) -> Writes:
        """Add the log entry and the metadata to the batch, and return it. It is empty if nothing was written."""
        metadata, batch = self.metadata, self.batch
        if self.commits:
            batch[keys.make_log_key(metadata.revision)] = entry = pack_entry(
                metadata.revision, self.now_us, self.commits
            )
            metadata.log_bytes += len(entry)
        if batch:
            metadata.time_us = self.now_us
            metadata.batch_count += 1
            batch[keys.METADATA] = metadata.pack()
        return batch


def begin_batch(catalogs: CatalogCache, requested_keys: list[bytes]) -> ReadPlan[BatchState]:
    """Read the metadata, the catalog, the store time and `requested_keys`, and return the initial state."""
    requested_keys.append(keys.METADATA)
    cache = dict(zip(requested_keys, (yield requested_keys), strict=True))
    metadata = unpack_metadata(cache[keys.METADATA])
    catalog = catalogs.get_cached(metadata) or (yield from catalogs.load(metadata))
    resolve_time: TimeResolver = yield READ_TIME
    now_us, metadata.clock_reading = resolve_time(metadata)
    return BatchState(cache, metadata, catalog, now_us, catalogs.session_id)
