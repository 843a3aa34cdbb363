"""The records that store blobs, and the reclamation of their space.

Each upload writes chunks under its own id, so no two uploads share a chunk. At every revision, an upload's chunks
belong to a blob that has references, or have an `unreferenced` record that says when they are due for erasure, or do
not exist. Every transition between these states is one commit.

Reclamation first sets `MARKED_FOR_DELETION` on the `unreferenced` record, in the commit that deletes any blob which
still names the upload. A marked upload is never written or referenced again, so any process can erase its chunks in
several commits.
"""

import logging
import re
from datetime import datetime
from typing import Any, Final, TypeGuard

from blake3 import blake3

from feltdb_async.api.blob_reclaim import BLOBS, CHUNKS, MARKED_FOR_DELETION, UNREFERENCED_UPLOADS, BlobReclaimer
from feltdb_async.api.database import Database
from feltdb_async.api.internal import get_store
from feltdb_async.api.results import Record
from feltdb_async.api.serializable import ReadingTransaction
from feltdb_async.api.transaction import TransactionBuilder
from feltdb_async.core.encoding.identifiers import SystemName
from feltdb_async.core.encoding.values import Value
from feltdb_async.errors import FeltDBError, ForbiddenError
from feltdb_async.work.content.sources import CHUNK_BYTES

PROTECTED_FIELD: Final = "protected"
"""Marks the record of an upload in progress that a server's keys may not modify. No key may write this field."""

_UPLOAD_ID: Final = re.compile("[0-9a-f]{32}")

_log = logging.getLogger("feltdb_async")


def make_chunk_id(upload: str, index: int) -> str:
    return f"{upload}/{index:010}"


def compute_chunk_digest(id: str, data: bytes) -> bytes:
    """Return the digest of a chunk. It includes `id`, so a valid chunk under the wrong id fails verification."""
    return blake3(id.encode()).update(data).digest()


def get_chunk_data(blob: Value, index: int, chunk: Record[Value] | None) -> bytes | None:
    """Return the bytes of the blob's chunk at `index`, or None if its record is missing or corrupt."""
    if chunk is None:
        return None
    data, expected_size = chunk.value.get("data"), min(CHUNK_BYTES, blob["size"] - index * CHUNK_BYTES)
    if type(data) is not bytes or len(data) != expected_size:
        return None
    return data if compute_chunk_digest(chunk.id, data) == chunk.value.get("digest") else None


def is_valid_blob(record: Record[Value] | None) -> TypeGuard[Record[Value]]:
    """Any client with the content scope may have written the record. A malformed one counts as absent."""
    if record is None:
        return False
    blob = record.value
    return (
        all(type(blob.get(name)) is int and 0 <= blob[name] < 2**63 for name in ("size", "chunks", "references"))
        and type(blob.get("kept_until")) is datetime
        and type(blob.get("upload")) is str
        and _UPLOAD_ID.fullmatch(blob["upload"]) is not None
    )


class BlobStorage:
    def __init__(self, db: Database) -> None:
        self.db = db
        self.blobs = db.collection(BLOBS)
        self.chunks = db.collection(CHUNKS)
        self.unreferenced = db.collection(UNREFERENCED_UPLOADS)
        self.reference_markers = db.collection(SystemName("_felt.content.receipts"))

    def stage_chunk(self, tx: TransactionBuilder, upload: str, index: int, data: bytes) -> None:
        id = make_chunk_id(upload, index)
        tx.insert(self.chunks, id, {"digest": compute_chunk_digest(id, data), "data": data})

    def stage_unreferenced(
        self, tx: TransactionBuilder, upload: str, chunk_count: int, due: datetime, blob: str | None = None
    ) -> None:
        tx.put(self.unreferenced, upload, {"chunks": chunk_count, "due": due, "blob": blob, MARKED_FOR_DELETION: False})

    def stage_blob(self, tx: TransactionBuilder, hash: str, blob: dict[str, Any], now: datetime) -> None:
        """Stage a blob's record, and the `unreferenced` record that its reference count and `kept_until` imply."""
        if blob["references"]:
            tx.put(self.blobs, hash, blob)
            tx.delete(self.unreferenced, blob["upload"], missing_ok=True)
        elif blob["kept_until"] > now:
            tx.put(self.blobs, hash, blob)
            self.stage_unreferenced(tx, blob["upload"], blob["chunks"], blob["kept_until"], hash)
        else:
            tx.delete(self.blobs, hash, missing_ok=True)
            self.stage_unreferenced(tx, blob["upload"], blob["chunks"], now)

    async def is_blob_intact(self, tx: ReadingTransaction, blob: Record[Value]) -> bool:
        """Return whether the blob's chunks hold the bytes that its hash names."""
        hasher = blake3()
        for index, _ in enumerate(range(0, blob.value["size"], CHUNK_BYTES)):
            chunk = await tx.get(self.chunks, make_chunk_id(blob.value["upload"], index))
            if (data := get_chunk_data(blob.value, index, chunk)) is None:
                return False
            hasher.update(data)
        return hasher.hexdigest() == blob.id

    async def stage_replaced_upload(self, tx: ReadingTransaction, blob: Record[Value], now: datetime) -> None:
        """Make the chunks of a corrupt blob due for erasure, unless another blob names the same upload."""
        upload = blob.value["upload"]
        if await tx.count(self.blobs, {"upload": upload}) == 1:
            self.stage_unreferenced(tx, upload, blob.value["chunks"], now)

    async def reclaim(self) -> None:
        """Erase every upload that is due. A failure is not raised, since this is incidental to the caller's call."""
        try:
            await BlobReclaimer(get_store(self.db), self.db.deployment.store_id).erase_due_uploads()
        except ForbiddenError:
            pass  # A read-only key leaves reclamation to the clients that can write.
        except FeltDBError as error:
            _log.warning("The space of unused blobs could not be reclaimed, and will be tried again: %s", error)
