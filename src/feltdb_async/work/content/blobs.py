"""The public interface of the blob store."""

import math
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Final

import anyio

from feltdb_async.api.database import Database
from feltdb_async.api.serializable import ReadingTransaction
from feltdb_async.core.encoding.times import Duration
from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.errors import InvalidRequestError, JournalCorruptionError, NotFoundError
from feltdb_async.work.content.blob_storage import BlobStorage, get_chunk_data, is_valid_blob, make_chunk_id
from feltdb_async.work.content.sources import CHUNK_BYTES, ChunkReader, Source
from feltdb_async.work.content.upload import PublishCallback, Upload
from feltdb_async.work.waiting import shield_release, to_seconds

_READ_RECLAIM_INTERVAL_SECONDS: Final = 1.0


@dataclass(frozen=True, slots=True)
class Blob:
    """The hash, size in bytes and reference count of a blob."""

    hash: str
    """The BLAKE3 hash of its bytes, as 64 hex digits."""
    size: int
    references: int


class Content:
    """Content-addressed blobs of any size. Each is stored once, and retained while it has a reference.

    A malformed `hash` raises `InvalidRequestError`.
    """

    def __init__(self, db: Database) -> None:
        self._db = db
        self._storage = BlobStorage(db)
        self._reclaimed_at = -math.inf
        self._has_index = False

    async def put(self, source: Source, *, keep: Duration | None = None, claim: PublishCallback | None = None) -> Blob:
        """Store a blob and, by default, add one reference to it.

        Args:
            source: Bytes, a binary file, or a sync or async iterable of bytes.
            keep: Add no reference, and retain the blob for at least this long, so that a transaction can `retain` it.
            claim: An `async def claim(tx, hash)` that runs in the transaction that stores the blob, and returns the
                number of references to add. If it raises, nothing is stored. With `claim`, an existing blob is
                verified, and replaced if it is corrupt.

        Returns:
            The stored blob.

        Raises:
            InvalidRequestError: `source` does not yield bytes, or both `keep` and `claim` are given.
            LeaseLostError: The process was suspended for over 10 minutes, and its upload was reclaimed.
        """
        if keep is not None and claim is not None:
            raise InvalidRequestError("Pass keep or claim, not both.")
        # A handle that uses a key may not write the protection marker.
        is_protected = claim is not None and not self._db.capabilities().authorization
        chunks, upload = ChunkReader(source), Upload(self._storage, is_protected)
        keep_duration = None if keep is None else timedelta(seconds=to_seconds(keep, "keep"))
        if keep_duration and not self._has_index:
            # Only `keep` can leave many unreferenced records, so only then is the index needed.
            await self._storage.unreferenced.create_index("due")
            self._has_index = True
        await self._reclaim()
        try:
            await upload.receive(chunks)
            blob = await upload.publish(keep_duration, claim)
            await self._reclaim()
        except BaseException:
            with shield_release():
                if await upload.abandon():
                    await self.release(upload.hash)
                await self._reclaim()
            raise
        return _parse_blob(upload.hash, blob)

    async def retain(self, hash: str, *, tx: ReadingTransaction | None = None) -> int:
        """Add a reference to the blob `hash`, and return the new reference count.

        With the `tx` of `db.transact`, the change is part of that commit.

        Raises:
            NotFoundError: The blob does not exist.
        """
        return await self._add_references(hash, 1, tx)

    async def release(self, hash: str, *, tx: ReadingTransaction | None = None) -> int:
        """Remove a reference from the blob `hash`, and return the new count. At 0, the blob is deleted.

        With the `tx` of `db.transact`, the change is part of that commit.

        Raises:
            NotFoundError: The blob does not exist.
            InvalidRequestError: The blob has no reference.
        """
        return await self._add_references(hash, -1, tx)

    async def stat(self, hash: str) -> Blob | None:
        """Return the size and reference count of the blob `hash`, or None if it does not exist."""
        _check_hash(hash)
        await self._reclaim_if_due()
        record = await self._storage.blobs.get(hash)
        return _parse_blob(hash, record.value) if is_valid_blob(record) else None

    def list(self) -> AsyncIterator[Blob]:
        """Iterate over every blob, in hash order."""
        records = self._storage.blobs.iterate()

        async def read_next_blob() -> Blob:
            await self._reclaim_if_due()
            while True:
                if is_valid_blob(record := await anext(records)):
                    return _parse_blob(record.id, record.value)

        return _CallbackIterator(read_next_blob)

    async def read(self, hash: str, start: int = 0, stop: int | None = None) -> bytes:
        """Return a blob, or a range of it, in memory. The parameters and errors are those of `stream`."""
        return b"".join([data async for data in self.stream(hash, start, stop)])

    def stream(self, hash: str, start: int = 0, stop: int | None = None) -> AsyncIterator[bytes]:
        """Iterate over the bytes of a blob, in verified chunks of at most 1 MiB.

        Args:
            hash: The blob's hash.
            start: The offset of the first byte.
            stop: The offset after the last byte. The default is the end of the blob.

        Raises:
            NotFoundError: The blob does not exist, or was deleted during the iteration.
            JournalCorruptionError: A chunk is missing or corrupt.
        """
        _check_hash(hash)
        if type(start) is not int or start < 0 or not (stop is None or (type(stop) is int and stop >= start)):
            raise InvalidRequestError(
                f"The range must be integers with 0 <= start <= stop, not {truncate_repr((start, stop))}."
            )
        blob: dict[str, Any] = {}

        async def read_next_chunk() -> bytes:
            nonlocal start
            if not blob:
                await self._reclaim_if_due()
                blob.update(await self._read_blob(hash))
            end = blob["size"] if stop is None else min(stop, blob["size"])
            if start >= end:
                raise StopAsyncIteration
            index, offset = divmod(start, CHUNK_BYTES)
            data = (await self._read_chunk(hash, blob, index))[offset : offset + end - start]
            start += len(data)
            return data

        return _CallbackIterator(read_next_chunk)

    async def _read_chunk(self, hash: str, blob: dict[str, Any], index: int) -> bytes:
        while True:
            chunk = await self._storage.chunks.get(make_chunk_id(blob["upload"], index))
            if (data := get_chunk_data(blob, index, chunk)) is not None:
                return data
            current = await self._read_blob(hash)
            if current["upload"] == blob["upload"]:
                raise JournalCorruptionError(f"Chunk {index} of the blob {hash} is corrupt. Restore it from a backup.")
            blob.update(current)  # The blob was deleted and stored again meanwhile.

    async def _read_blob(self, hash: str) -> dict[str, Any]:
        if is_valid_blob(record := await self._storage.blobs.get(hash)):
            return record.value
        raise _make_not_found_error(hash)

    async def _add_references(self, hash: str, delta: int, tx: ReadingTransaction | None) -> int:
        async def update_count(tx: ReadingTransaction) -> int:
            record = await tx.get(self._storage.blobs, hash)
            if not is_valid_blob(record):
                raise _make_not_found_error(hash)
            references: int = record.value["references"] + delta
            if references < 0:
                raise InvalidRequestError(
                    f"The blob {hash} has no reference to release. It is deleted when keep= elapses."
                )
            self._storage.stage_blob(tx, hash, {**record.value, "references": references}, await self._db.now())
            return references

        _check_hash(hash)
        if tx is None:
            references = await self._db.transact(update_count)
            await self._reclaim()
            return references
        if not isinstance(tx, ReadingTransaction):
            raise InvalidRequestError(
                f"tx must be the transaction that db.transact passes to its function, not {truncate_repr(tx)}."
            )
        self._reclaimed_at = -math.inf
        return await update_count(tx)

    async def _reclaim(self) -> None:
        self._reclaimed_at = anyio.current_time()
        await self._storage.reclaim()

    async def _reclaim_if_due(self) -> None:
        if anyio.current_time() >= self._reclaimed_at + _READ_RECLAIM_INTERVAL_SECONDS:
            await self._reclaim()


class _CallbackIterator[T](AsyncIterator[T]):
    """Calls `step` for each item. Unlike an async generator, it does not have to be closed when a loop exits early."""

    def __init__(self, step: Callable[[], Awaitable[T]]) -> None:
        self._step = step

    async def __anext__(self) -> T:
        return await self._step()


def _parse_blob(hash: str, stored: dict[str, Any]) -> Blob:
    return Blob(hash, stored["size"], stored["references"])


def _check_hash(hash: object) -> None:
    if not isinstance(hash, str) or not re.fullmatch("[0-9a-f]{64}", hash):
        raise InvalidRequestError(f"hash must be a `blob.hash`, 64 lower-case hex digits, not {truncate_repr(hash)}.")


def _make_not_found_error(hash: str) -> NotFoundError:
    return NotFoundError(f"There is no blob {hash}. It was never put, or its last reference was released.")
