"""Protects the blobs of sync attachments from keys that may write content.

A remote `Content` writes the records of `_felt.content.*` itself, so the server checks each such transaction:

- A blob that sync references keeps at least those references, its chunks, and the fields that describe them.
- No other blob record may name that blob's upload, because releasing the record would erase the chunks.
- An upload in progress whose record has `PROTECTED_FIELD` cannot be modified. Once it is due, a key may erase it, but
  only after marking it for deletion. That is irreversible, and makes the upload fail if it resumes.
"""

from datetime import datetime
from typing import Any, Final

from feltdb_async.api.database import Database
from feltdb_async.api.results import Record
from feltdb_async.core.encoding.values import Value, decode
from feltdb_async.core.transaction.request import MERGE_KINDS, Condition, Operation, Request
from feltdb_async.engine.engine import Engine
from feltdb_async.errors import ForbiddenError
from feltdb_async.http.protocol.transactions import get_collection_codec
from feltdb_async.sync.blob_references import CLIENT_BLOB_REFERENCES, SERVER_BLOB_REFERENCES
from feltdb_async.work.content.blob_storage import PROTECTED_FIELD, BlobStorage

_MUTABLE_FIELDS: Final = ("references", "kept_until")


class AttachmentGuard:
    def __init__(self, db: Database, engine: Engine) -> None:
        self._engine = engine
        self._storage = storage = BlobStorage(db)
        self._content_names = {storage.blobs.name, storage.chunks.name, storage.unreferenced.name}
        self._reference_collections = [db.collection(SERVER_BLOB_REFERENCES), db.collection(CLIENT_BLOB_REFERENCES)]
        self._is_indexed = False

    async def check_request(self, request: Request) -> None:
        """Raise if the request would damage an attachment. Otherwise make it depend on the blobs that were checked."""
        operations = [op for op in request.operations if op.collection in self._content_names]
        if not operations:
            return
        # Uploads are read before blobs, so an upload that is published meanwhile is seen in at least one state.
        await self._check_protected_uploads(operations)
        if not await self._has_attachments():
            return
        conditions: dict[str, Condition] = {}
        blobs = get_collection_codec(self._storage.blobs.name)
        for op in operations:
            for blob in await self._find_affected_blobs(op):
                if not await self._is_allowed(op, blob):
                    # A `transact` that read an older state must get its conflict, and so run again.
                    await self._engine.commit(Request((), 0, fences=request.fences))
                    raise ForbiddenError(f"The blob {blob.id} is a sync attachment, which only sync can release.")
                conditions[blob.id] = blobs.build_condition(blob.id, blob.version, absent=False, fields=None)
        request.conditions = [*request.conditions, *conditions.values()]

    async def _check_protected_uploads(self, operations: list[Operation]) -> None:
        uploads = self._storage.unreferenced
        upload_operations = [op for op in operations if op.collection == uploads.name]
        if any(_get_written_field(op, PROTECTED_FIELD) is not None for op in upload_operations):
            raise ForbiddenError(f"A key may not write the field {PROTECTED_FIELD!r} of {uploads.name}.")
        for upload_id in filter(None, {*map(self._get_upload_id, operations)}):
            upload = await uploads.get(upload_id)
            if upload is None or upload.value.get(PROTECTED_FIELD) is not True:
                continue
            deletion_marks = [
                not op.body or _get_written_field(op, "condemned") is True
                for op in upload_operations
                if op.id == upload_id
            ]
            is_marked = all(deletion_marks or [upload.value.get("condemned")])
            if not is_marked or upload.value["due"] > await self._storage.db.now():
                raise ForbiddenError(
                    f"The upload {upload_id} is a sync attachment in progress. A key may not modify it."
                )

    def _get_upload_id(self, op: Operation) -> str | None:
        """Return the id of the upload that `op` modifies, or that the blob record which it writes names."""
        if op.collection == self._storage.blobs.name:
            upload_id = _get_written_field(op, "upload")
            return upload_id if type(upload_id) is str else None
        return op.id.rpartition("/")[0] if op.collection == self._storage.chunks.name else op.id

    async def _has_attachments(self) -> bool:
        if not self._is_indexed:
            if not any([(await collection.query(limit=1)).records for collection in self._reference_collections]):
                return False
            await self._storage.blobs.create_index("upload")
            for collection in self._reference_collections:
                await collection.create_index("hash")
            self._is_indexed = True
        return True

    async def _find_affected_blobs(self, op: Operation) -> list[Record[Value]]:
        storage = self._storage
        upload_id = self._get_upload_id(op)
        blobs = (await storage.blobs.query({"upload": upload_id})).records if upload_id else []
        if op.collection == storage.blobs.name:
            blobs += filter(None, [await storage.blobs.get(op.id)])
        elif op.collection == storage.unreferenced.name and (blob_hash := _get_written_field(op, "blob")) is not None:
            # Reclaiming the upload deletes the blob that its record names.
            blobs += filter(None, [await storage.blobs.get(blob_hash)])
        return blobs

    async def _is_allowed(self, op: Operation, blob: Record[Value]) -> bool:
        if op.collection == self._storage.unreferenced.name and not op.body:
            return True
        sync_reference_count = sum(
            [await collection.count({"hash": blob.id}) for collection in self._reference_collections]
        )
        if not sync_reference_count:
            return True
        if (op.collection, op.id) != (self._storage.blobs.name, blob.id) or op.kind != "put" or op.ttl_us:
            return False
        value = decode(op.body)
        references, retained_until = map(value.get, _MUTABLE_FIELDS)
        return (
            type(references) is int
            and references >= min(sync_reference_count, blob.value["references"])
            and type(retained_until) is datetime
            and _get_fixed_fields(value) == _get_fixed_fields(blob.value)
        )


def _get_fixed_fields(blob: Value) -> dict[str, Any]:
    return {name: (type(value), value) for name, value in blob.items() if name not in _MUTABLE_FIELDS}


def _get_written_field(op: Operation, name: str) -> Any:
    """Return the value that the operation assigns to the top-level field, or None."""
    if op.kind in MERGE_KINDS:
        value, _ = op.merge({}, op.body, 0)
        return value.get(name)
    return decode(op.body).get(name) if op.body else None
