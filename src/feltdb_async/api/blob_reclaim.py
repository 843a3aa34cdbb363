"""Erases the chunks of blobs and uploads that are due. `work/content/blob_storage.py` describes the records.

This module is below `work` because `Database.compact` needs it too. Any client with the content scope may have written
a record in `UNREFERENCED_UPLOADS`, so its fields are not trusted: the work is bounded by the chunks that exist.
"""

from typing import Final

from feltdb_async.api.collection import Collection
from feltdb_async.api.collection_codec import CollectionCodec
from feltdb_async.api.results import Record
from feltdb_async.api.transaction import Transaction
from feltdb_async.core.encoding.identifiers import SystemName
from feltdb_async.core.encoding.times import to_datetime
from feltdb_async.core.encoding.values import Value
from feltdb_async.core.store import Store
from feltdb_async.errors import ConditionalConflictError
from feltdb_async.limits import MAX_ID_BYTES

BLOBS: Final = SystemName("_felt.content.blobs")
CHUNKS: Final = SystemName("_felt.content.chunks")
UNREFERENCED_UPLOADS: Final = SystemName("_felt.content.loose")

MARKED_FOR_DELETION: Final = "condemned"
"""The stored field that is True once an upload's chunks may be erased."""

# A commit reads what it deletes, so this bounds its memory.
_CHUNKS_PER_COMMIT: Final = 4


class BlobReclaimer:
    def __init__(self, store: Store, store_id: str) -> None:
        self._store = store
        self._store_id = store_id

    async def erase_due_uploads(self) -> None:
        _, now_us = await self._store.get_position()
        now = to_datetime(now_us)
        uploads = Collection[Value](self._store, CollectionCodec(UNREFERENCED_UPLOADS))
        async for upload in uploads.iterate([("due", "<=", now)]):
            try:
                await self._erase_upload(upload)
            except ConditionalConflictError:
                continue  # It is in use again, or another process is erasing it.

    async def _erase_upload(self, upload: Record[Value]) -> None:
        version, blob = upload.version, await self._find_blob(upload)
        while True:
            chunk_ids = await self._list_chunk_ids(upload.id)
            is_last = len(chunk_ids) < _CHUNKS_PER_COMMIT
            tx = Transaction(self._store, self._store_id, None)
            if is_last:
                tx.delete(UNREFERENCED_UPLOADS, upload.id, expected_version=version)
            else:
                marked = {MARKED_FOR_DELETION: True, "chunks": _get_chunk_count(upload), "blob": None}
                tx.put(UNREFERENCED_UPLOADS, upload.id, marked | {"due": upload.value["due"]}, expected_version=version)
            if blob is not None:
                tx.delete(BLOBS, blob.id, expected_version=blob.version)
            for chunk_id in chunk_ids:
                tx.delete(CHUNKS, chunk_id, missing_ok=True)
            await tx.commit()
            if is_last:
                return
            version, blob = version + 1, None

    async def _find_blob(self, upload: Record[Value]) -> Record[Value] | None:
        """Return the blob that the upload's chunks belong to, if the record names one."""
        hash = upload.value.get("blob")
        if type(hash) is not str or not 0 < len(hash.encode()) <= MAX_ID_BYTES:
            return None
        blob = await Collection[Value](self._store, CollectionCodec(BLOBS)).get(hash)
        return blob if blob and blob.value.get("upload") == upload.id else None

    async def _list_chunk_ids(self, upload_id: str) -> list[str]:
        query = CollectionCodec[Value](CHUNKS).build_query([("$id", "starts_with", f"{upload_id}/")])
        query.limit, query.without_values = _CHUNKS_PER_COMMIT, True
        return [id.decode() for _, id, _ in (await self._store.find(query)).matches]


def _get_chunk_count(upload: Record[Value]) -> int:
    """Return the stored chunk count, which an older remote client needs if it continues the erasure."""
    chunk_count = upload.value.get("chunks")
    return chunk_count if type(chunk_count) is int else 0
