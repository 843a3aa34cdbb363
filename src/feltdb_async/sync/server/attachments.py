"""The server's attachments. The policy on a row decides who may upload and download its blobs."""

import logging
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager

from feltdb_async.api.database import Database
from feltdb_async.api.results import Record
from feltdb_async.api.serializable import ReadingTransaction
from feltdb_async.core.encoding.values import Value, truncate_repr
from feltdb_async.errors import FeltDBError, ForbiddenError, InvalidRequestError, NotFoundError
from feltdb_async.sync.blob_references import (
    SERVER_BLOB_REFERENCES,
    BlobReferences,
    Cell,
    list_referenced_blobs,
    parse_cell,
    references_blob,
    resolve_cell,
)
from feltdb_async.sync.protocol import Mutation
from feltdb_async.sync.server.policy import filter_visible_columns, is_allowed, list_columns
from feltdb_async.sync.server.state import Settings
from feltdb_async.work.content import Blob
from feltdb_async.work.content.blob_storage import BlobStorage
from feltdb_async.work.content.sources import Source

_log = logging.getLogger("feltdb_async")


class ServerAttachments:
    def __init__(self, db: Database, settings: Settings) -> None:
        self._db = db
        self._settings = settings
        self._references = BlobReferences(db, SERVER_BLOB_REFERENCES)

    async def create_index(self) -> None:
        """Index the references by hash, so that a push finds the cells from which a hash was copied."""
        if any(table.attachments for table in self._settings.tables.values()):
            await self._references.records.create_index("hash")

    async def upload(self, user: str, table: str, pk: str, column: str, hash: str, chunks: Source) -> None:
        cell = resolve_cell(self._settings.tables, table, pk, column)
        self._check_upload(user, cell, hash, await self._db.collection(table).get(pk))

        async def stage_reference(tx: ReadingTransaction, received: str) -> int:
            if received != hash:
                raise InvalidRequestError(
                    f"The uploaded bytes have the hash {received}, not {truncate_repr(hash)}. Retry the upload."
                )
            self._check_upload(user, cell, hash, await tx.get(table, pk))
            return await self._reference_upload(tx, cell, hash)

        await self._references.content.put(chunks, claim=stage_reference)

    async def download(self, user: str, table: str, pk: str, column: str, hash: str) -> AsyncIterator[bytes]:
        cell = resolve_cell(self._settings.tables, table, pk, column)
        self._require_readable(user, cell, hash, await self._db.collection(table).get(pk))
        if await self._references.records.get(cell.make_reference_id(hash)) is None:
            raise NotFoundError(f"The blob in {cell} has not been uploaded yet. Try again later.")
        async for chunk in self._references.content.stream(hash):
            yield chunk

    async def attach(self, table: str, pk: str, column: str, source: Source) -> Blob:
        cell = resolve_cell(self._settings.tables, table, pk, column)

        async def stage_reference(tx: ReadingTransaction, hash: str) -> int:
            tx.update(table, pk, {(column,): hash})
            return await self._reference_upload(tx, cell, hash)

        blob = await self._references.content.put(source, claim=stage_reference)
        await self._references.release_unreferenced(self._references.list_for_row(table, pk))
        return blob

    async def _reference_upload(self, tx: ReadingTransaction, cell: Cell, hash: str) -> int:
        """Stage a reference to an uploaded blob. Return the number to add to the blob's reference count."""
        is_new = await self._references.add_reference(tx, cell, hash)
        if await tx.get(BlobStorage(self._db).blobs, hash) is None:
            # If the blob was lost, earlier reference records still exist, and each must be counted again.
            return await tx.count(self._references.records, {"hash": hash})
        return int(is_new)

    async def release_unreferenced(self) -> None:
        await self._references.release_unreferenced(self._references.records.iterate())

    @asynccontextmanager
    async def update_references(self, user: str, mutations: Sequence[Mutation]) -> AsyncIterator[None]:
        """Wrap the commit of `mutations`: retain the blobs that they copy, and release those that they replace."""
        tables = self._settings.tables
        mutations = [mutation for mutation in mutations if tables[mutation["table"]].attachments]
        # A hash that the server removed from a row must not regain its old reference by being written back.
        await self._release_row_references(mutations)
        copied_reference_ids = [
            cell.make_reference_id(hash)
            for mutation in mutations
            for cell, hash in list_referenced_blobs(tables[mutation["table"]], mutation["pk"], mutation["columns"])
            if await self._reference_copy(user, cell, hash)
        ]
        yield
        try:
            for reference_id in copied_reference_ids:
                await self._references.update(reference_id, spared_until=None)
            await self._release_row_references(mutations)
        except FeltDBError as error:  # The push is committed, so it must not be reported as failed.
            _log.warning("Replaced attachments could not be released, and the next reap will retry: %s", error)

    async def _reference_copy(self, user: str, cell: Cell, hash: str) -> bool:
        """Add a reference for `cell` if `user` may download the blob from another cell. Return whether it did."""

        async def add_if_readable(tx: ReadingTransaction) -> bool:
            # Otherwise a user could write a guessed hash, and wait for the blob's owner to push the row back.
            if references_blob(await tx.get(cell.table, cell.pk), cell.column, hash):
                return False
            async for record in tx.iterate(self._references.records, {"hash": hash}):
                source = parse_cell(record.value)
                if self._is_readable(user, source, hash, await tx.get(source.table, source.pk)):
                    await self._references.add_stored_reference(
                        tx, cell, hash, spared_until=await self._references.compute_grace_end()
                    )
                    return True
            return False

        try:
            return await self._db.transact(add_if_readable)
        except NotFoundError:  # A lost blob must not block the outbox. The client uploads it if it has the bytes.
            return False

    async def _release_row_references(self, mutations: Iterable[Mutation]) -> None:
        for row in {(mutation["table"], mutation["pk"]) for mutation in mutations}:
            await self._references.release_unreferenced(self._references.list_for_row(*row))

    def _is_readable(self, user: str, cell: Cell, hash: str, row: Record[Value] | None) -> bool:
        visible_row = row and filter_visible_columns(self._settings.policy, user, cell.table, row.value)
        return bool(visible_row and isinstance(hash, str) and visible_row.get(cell.column) == hash)

    def _require_readable(self, user: str, cell: Cell, hash: str, row: Record[Value] | None) -> Value:
        """Return the row's value if `user` can read `hash` in `cell`. Missing and hidden raise the same error."""
        if row is None or not self._is_readable(user, cell, hash, row):
            raise NotFoundError(f"This user can read no blob with that hash in {cell}. Sync, then retry.")
        return row.value

    def _check_upload(self, user: str, cell: Cell, hash: str, row: Record[Value] | None) -> None:
        policy, value = self._settings.policy, self._require_readable(user, cell, hash, row)
        if (
            self._settings.tables[cell.table].pull_only
            or not is_allowed(policy.can_write, user, cell.table, value)
            or cell.column in list_columns(policy.read_only_columns, user, cell.table)
        ):
            raise ForbiddenError(f"This user may not write {cell}.")
