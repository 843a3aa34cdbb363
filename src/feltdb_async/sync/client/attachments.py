"""The public API for the attachments of a client."""

from collections.abc import Callable

from feltdb_async.api.collection import Collection
from feltdb_async.api.serializable import ReadingTransaction
from feltdb_async.core.encoding.values import Value, truncate_repr
from feltdb_async.errors import NotFoundError
from feltdb_async.sync.blob_references import CLIENT_BLOB_REFERENCES, BlobReferences, Cell, resolve_cell
from feltdb_async.sync.client.blob_transfers import BlobTransfers, PendingUpload
from feltdb_async.sync.client.local_writes import check_writable
from feltdb_async.sync.client.session import SyncSession
from feltdb_async.sync.errors import AttachmentHashError
from feltdb_async.work.content import Blob
from feltdb_async.work.content.sources import Source
from feltdb_async.work.waiting import shield_release


class Attachments:
    """The blobs that a client's rows reference. Obtain it from `SyncClient.attachments`."""

    def __init__(
        self, session: SyncSession, transfers: BlobTransfers, collection: Callable[[str], Collection[Value]]
    ) -> None:
        self._tables = session.tables
        self._transfers = transfers
        self._collection = collection
        self._references = BlobReferences(session.db, CLIENT_BLOB_REFERENCES)

    async def attach(self, table: str, pk: str, column: str, source: Source) -> Blob:
        """Store `source` as a blob, write its hash into `column` of the row `pk`, and return the blob.

        This works offline. The next `sync` uploads the blob.

        Raises:
            InvalidRequestError: `column` is not an attachment column of `table`.
            NotFoundError: The row does not exist.
            LocalUnsupportedError: The table is pull-only.
        """
        cell = resolve_cell(self._tables, table, pk, column)
        check_writable(self._tables[table], "update")
        await self._read_row(cell)

        async def stage_reference(tx: ReadingTransaction, hash: str) -> bool:
            # The commit that writes the hash into the row also marks the reference for upload.
            return await self._references.add_reference(
                tx, cell, hash, spared_until=await self._references.compute_grace_end()
            )

        blob = await self._references.content.put(source, claim=stage_reference)
        try:
            await self._collection(table).update(pk, {(column,): blob.hash})
        finally:
            with shield_release():
                await self._references.update(cell.make_reference_id(blob.hash), spared_until=None)
        return blob

    async def fetch(self, table: str, pk: str, column: str) -> Blob | None:
        """Return the blob in `column` of the row `pk`, or None if the column is empty.

        A blob that is not stored locally is downloaded and verified first.

        Raises:
            NotFoundError: The row does not exist, or the server does not have the blob yet.
            AttachmentHashError: The downloaded bytes do not match the hash.
            RemoteError: The server is unreachable, or the download timed out.
        """
        cell = resolve_cell(self._tables, table, pk, column)
        if (hash := (await self._read_row(cell)).get(column)) is None:
            return None
        await self._transfers.resolve_links()
        blob = await self._references.content.stat(hash)
        if blob and await self._references.records.get(cell.make_reference_id(hash)):
            return blob

        async def stage_reference(tx: ReadingTransaction, received: str) -> bool:
            if received != hash:
                raise AttachmentHashError(
                    f"The download of {cell} has the hash {received}, not {hash}. It was discarded."
                )
            return await self._references.add_reference(tx, cell, hash)

        async with self._transfers.open_download(cell, hash) as chunks:
            return await self._references.content.put(chunks, claim=stage_reference)

    async def read(self, table: str, pk: str, column: str) -> bytes | None:
        """Call `fetch`, and return the blob's bytes, or None if the column is empty."""
        blob = await self.fetch(table, pk, column)
        return None if blob is None else await self._references.content.read(blob.hash)

    async def pending(self) -> list[PendingUpload]:
        """Return the attachments that await upload, each with its last error."""
        return await self._transfers.list_pending()

    async def _read_row(self, cell: Cell) -> Value:
        if (row := await self._collection(cell.table).get(cell.pk)) is None:
            raise NotFoundError(
                f"{truncate_repr(cell.table)} has no row {truncate_repr(cell.pk)}. Insert it, or sync, first."
            )
        return row.value
