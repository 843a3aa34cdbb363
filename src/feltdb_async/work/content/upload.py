"""One `Content.put`. Its chunks are written as they arrive, and one final commit publishes them as a blob."""

import logging
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, Final

import anyio
from blake3 import blake3

from feltdb_async.api.blob_reclaim import MARKED_FOR_DELETION
from feltdb_async.api.results import Record
from feltdb_async.api.serializable import ReadingTransaction
from feltdb_async.api.transaction import TransactionBuilder
from feltdb_async.errors import ConditionalConflictError, ConditionFailure, FeltDBError, LeaseLostError
from feltdb_async.work.content.blob_storage import PROTECTED_FIELD, BlobStorage, is_valid_blob
from feltdb_async.work.content.sources import CHUNK_BYTES, ChunkReader
from feltdb_async.work.waiting import run_in_background

# An upload that sends no chunk or heartbeat for this long is assumed to have crashed.
_UPLOAD_TIMEOUT: Final = timedelta(minutes=10)
HEARTBEAT_SECONDS = 30.0

type PublishCallback = Callable[[ReadingTransaction, str], Awaitable[int]]

_log = logging.getLogger("feltdb_async")


class Upload:
    def __init__(self, storage: BlobStorage, is_protected: bool = False) -> None:
        self._marker = {PROTECTED_FIELD: True} if is_protected else {}
        self._storage = storage
        self._id = uuid.uuid4().hex
        self._written_chunk_count = 0
        self._size = 0
        self._last_chunk = b""
        self.hash = ""

    async def receive(self, chunks: ChunkReader) -> None:
        """Write every chunk except the last, which `publish` writes, so that a small blob needs only one commit."""
        hasher = blake3()
        async with run_in_background(self._send_heartbeats):
            while True:
                chunk = await chunks.read_next()
                hasher.update(chunk)
                self._size += len(chunk)
                if len(chunk) < CHUNK_BYTES:
                    break
                await self._write_chunk(chunk)
        self.hash, self._last_chunk = hasher.hexdigest(), chunk

    async def publish(self, keep: timedelta | None, claim: PublishCallback | None = None) -> dict[str, Any]:
        """Create the blob, or reuse an existing one, and return its stored value. See `Content.put`."""
        storage = self._storage

        # Sync acknowledges an upload once its claim commits, and the device may then delete its own copy.
        async def is_safe_to_reuse(tx: ReadingTransaction, blob: Record[dict[str, Any]]) -> bool:
            # Releasing another blob record that names the same upload would erase the chunks.
            is_sole_owner = await tx.count(storage.blobs, {"upload": blob.value["upload"]}) == 1
            return is_sole_owner and await storage.is_blob_intact(tx, blob)

        async def publish(tx: ReadingTransaction) -> dict[str, Any]:
            now, existing = await storage.db.now(), await tx.get(storage.blobs, self.hash)
            if is_valid_blob(existing) and (claim is None or await is_safe_to_reuse(tx, existing)):
                blob = existing.value
                if self._written_chunk_count:
                    storage.stage_unreferenced(tx, self._id, self._written_chunk_count, now)
            else:
                self._require_alive(tx)
                if self._last_chunk:
                    storage.stage_chunk(tx, self._id, self._written_chunk_count, self._last_chunk)
                chunk_count = self._written_chunk_count + bool(self._last_chunk)
                blob = {
                    "upload": self._id,
                    "size": self._size,
                    "chunks": chunk_count,
                    "references": 0,
                    "kept_until": now,
                }
                if is_valid_blob(existing):
                    blob |= {name: existing.value[name] for name in ("references", "kept_until")}
                    await storage.stage_replaced_upload(tx, existing, now)
            if claim is not None:
                blob["references"] += await claim(tx, self.hash)
            elif keep is None:
                blob["references"] += 1
                tx.put(storage.reference_markers, self._id, {}, ttl=_UPLOAD_TIMEOUT)
            else:
                blob["kept_until"] = max(blob["kept_until"], now + keep)
            storage.stage_blob(tx, self.hash, blob, now)
            return blob

        try:
            return await storage.db.transact(publish)
        except ConditionalConflictError:
            raise self._make_lost_error() from None

    async def abandon(self) -> bool:
        """Make the chunks due for erasure, unless they were published. Return whether `publish` added a reference."""
        storage = self._storage
        with suppress(ConditionalConflictError):
            async with storage.db.transaction() as tx:
                tx.require(storage.unreferenced, self._id, fields={"blob": None})
                tx.update(storage.unreferenced, self._id, {"due": await storage.db.now(), MARKED_FOR_DELETION: True})
        # A cancelled commit may have been applied. This write is ordered after it, so it sees the marker.
        return bool(self.hash) and await storage.reference_markers.delete(self._id, missing_ok=True)

    async def _write_chunk(self, chunk: bytes) -> None:
        storage = self._storage
        try:
            async with storage.db.transaction() as tx:
                self._require_alive(tx)
                storage.stage_chunk(tx, self._id, self._written_chunk_count, chunk)
                storage.stage_unreferenced(
                    tx, self._id, self._written_chunk_count + 1, await storage.db.now() + _UPLOAD_TIMEOUT
                )
                if self._marker:
                    tx.update(storage.unreferenced, self._id, self._marker)
        except ConditionalConflictError:
            raise self._make_lost_error() from None
        self._written_chunk_count += 1

    async def _send_heartbeats(self) -> None:
        storage = self._storage
        while True:
            await anyio.sleep(HEARTBEAT_SECONDS)
            try:
                if self._written_chunk_count:
                    async with storage.db.transaction() as tx:
                        self._require_alive(tx)
                        tx.update(storage.unreferenced, self._id, {"due": await storage.db.now() + _UPLOAD_TIMEOUT})
            except ConditionalConflictError:
                raise self._make_lost_error() from None
            except FeltDBError as error:
                _log.warning("The heartbeat of an upload failed: %s", error)

    def _require_alive(self, tx: TransactionBuilder) -> None:
        if self._written_chunk_count:
            tx.require(self._storage.unreferenced, self._id, fields={MARKED_FOR_DELETION: False, **self._marker})

    def _make_lost_error(self) -> LeaseLostError:
        return LeaseLostError(
            f"The upload sent no heartbeat for {_UPLOAD_TIMEOUT.total_seconds():g} seconds, so it was reclaimed. Put "
            "the blob again.",
            ConditionFailure("lease", self._storage.unreferenced.name, self._id, None, None),
        )
