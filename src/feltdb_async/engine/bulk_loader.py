"""Writes a whole store, entry by entry, into a backend that has no data. Backup, restore and salvage use it.

The store is marked unfinished until its last batch, so a partial copy cannot be opened. Loading into an unfinished
store erases it first.
"""

import heapq
import time
import uuid
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import Final

from anyio.lowlevel import checkpoint

from feltdb_async.backends.base import Access, AsyncBackend, Batch, BlockingBackend
from feltdb_async.core.maintenance.cleanup import erase_range
from feltdb_async.core.maintenance.verify import Verification, verify_store
from feltdb_async.core.read_plan import RangeCursor, ReadPlan, Scan, make_constant_plan
from feltdb_async.core.schema import keys
from feltdb_async.core.schema.catalog import Catalog
from feltdb_async.core.schema.metadata import StoreMetadata, is_unfinished, pack_identity, unpack_metadata
from feltdb_async.core.transaction.batch_state import BatchState
from feltdb_async.engine.engine import Engine
from feltdb_async.errors import FeltDBError, InvalidRequestError

_BATCH_BYTES: Final = 1024 * 1024
_BATCH_ENTRIES: Final = 4000
_UNSORTED_BYTES: Final = 16 * 1024 * 1024
_BUFFERED_ENTRY_OVERHEAD_BYTES: Final = 110
_CONTENT_RANGES: Final = ((keys.LOG, keys.IDENTITY), (keys.BUILDS, keys.END))


class BulkLoader:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._batch: Batch = {}
        self._batch_bytes = 0
        self._index_chunks: list[dict[bytes, bytes]] = [{}]
        self._index_bytes = 0
        self._metadata = StoreMetadata()
        self._catalog = Catalog()

    async def add(self, entries: Iterable[tuple[bytes, bytes]]) -> None:
        """Add entries of another store, in any order. One of the calls must include the metadata entry."""
        for key, value in entries:
            if key == keys.METADATA:
                self._metadata = unpack_metadata(value)
            elif key == keys.CATALOG:
                self._catalog = Catalog.unpack(value)
            elif key not in (keys.IDENTITY, keys.RESERVATIONS):
                self._batch[key] = value
                self._batch_bytes += len(key) + len(value)
        if self._batch_bytes >= _BATCH_BYTES or len(self._batch) >= _BATCH_ENTRIES:
            await self._store_batch()

    async def add_unsorted(self, entries: Iterable[tuple[bytes, bytes]]) -> None:
        """Like `add`, but buffer and sort index entries, since a B-tree rewrites a page for each one out of order."""
        other_entries = []
        for key, value in entries:
            if key.startswith(keys.INDEXES):
                if len(self._index_chunks[-1]) == _BATCH_ENTRIES:
                    self._index_chunks.append({})
                self._index_chunks[-1][key] = value
                self._index_bytes += len(key) + len(value) + _BUFFERED_ENTRY_OVERHEAD_BYTES
            else:
                other_entries.append((key, value))
        await self.add(other_entries)
        if self._index_bytes > _UNSORTED_BYTES:
            await self._flush_index_entries()

    async def _flush_index_entries(self) -> None:
        chunks, self._index_chunks, self._index_bytes = self._index_chunks, [{}], 0
        runs = []
        for chunk in chunks:
            sorted_keys = sorted(chunk)
            runs.append(zip(sorted_keys, map(chunk.pop, sorted_keys), strict=True))
            await checkpoint()
        merged = heapq.merge(*runs, key=itemgetter(0))
        while entries := list(islice(merged, _BATCH_ENTRIES)):
            await self.add(entries)

    async def flush(self) -> None:
        await self._flush_index_entries()
        await self._store_batch()

    async def _store_batch(self) -> None:
        batch, self._batch, self._batch_bytes = self._batch, {}, 0
        await self._engine.run_task(lambda state: make_constant_plan(state.batch.update(batch)))

    async def check(self) -> Verification:
        """Verify the entries added so far. Use it when their source is not trusted."""
        await self.flush()
        await self._engine.run_task(partial(self._write_metadata, unfinished=True))
        return await self._engine.read(verify_store)

    async def finish(self) -> None:
        """Write the remaining entries, and make the store available to `open_db`."""
        await self.flush()
        await self._engine.run_task(self._write_metadata)

    async def begin(self) -> None:
        """Mark the store unfinished and erase it. Raise `InvalidRequestError` if it is finished and not empty."""
        await self._engine.run_task(self._mark_unfinished)
        await self._engine.run_task_until_done(_erase_content)

    def _mark_unfinished(self, state: BatchState) -> ReadPlan[None]:
        (identity,) = yield [keys.IDENTITY]
        if not is_unfinished(identity):
            for start, stop in _CONTENT_RANGES:
                if state.catalog != Catalog() or (yield Scan(start, stop, 1)):
                    raise InvalidRequestError(
                        f"The store at {self._engine.backend.location} is not empty, and was not changed. "
                        "Specify a new or empty store as the target."
                    )
        state.write_catalog(Catalog())
        state.write(keys.IDENTITY, pack_identity(self._engine.store_id, unfinished=True))

    def _write_metadata(self, state: BatchState, unfinished: bool = False) -> ReadPlan[None]:
        state.metadata = replace(
            self._metadata, batch_count=state.metadata.batch_count, catalog_version=state.metadata.catalog_version
        )
        state.now_us = self._metadata.time_us
        state.write_catalog(self._catalog)
        state.write(keys.IDENTITY, pack_identity(uuid.uuid4().hex, unfinished))
        return make_constant_plan(None)


def _erase_content(state: BatchState) -> ReadPlan[bool]:
    for start, stop in _CONTENT_RANGES:
        if not (yield from erase_range(state, RangeCursor(start, stop))):
            return False
    return True


@asynccontextmanager
async def open_bulk_loader(backend: BlockingBackend | AsyncBackend) -> AsyncIterator[BulkLoader]:
    """Open `backend` for loading. The store is finished, with a new id, if the block exits without an error."""
    access: Access = "exclusive" if "exclusive" in backend.access_modes else "shared"
    engine = Engine(backend, access, time.time, "bulk_load")
    await engine.open()
    try:
        loader = BulkLoader(engine)
        await loader.begin()
        yield loader
        await loader.finish()
    except BaseException:
        with suppress(FeltDBError):
            await engine.close()
        raise
    await engine.close()
