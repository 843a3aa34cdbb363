"""Tracks which cells reference which blobs, on both the client and the server.

A reference record retains one blob for one column of one row, and is written in the commit that stores the blob. A
writer gets a reference only if it has the bytes or may read them from another cell. A hash alone gives no access.
"""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Final, NamedTuple

from blake3 import blake3

from feltdb_async.api.database import Database
from feltdb_async.api.results import Record
from feltdb_async.api.serializable import ReadingTransaction
from feltdb_async.core.encoding.identifiers import SystemName, encode_name
from feltdb_async.core.encoding.values import Value, truncate_repr
from feltdb_async.errors import InvalidRequestError, NotFoundError
from feltdb_async.sync.tables import Table
from feltdb_async.work.content import Content

SERVER_BLOB_REFERENCES: Final = SystemName("_felt.sync.served_attachments")
CLIENT_BLOB_REFERENCES: Final = SystemName("_felt.sync.attachments")

_ROW_KEY_BYTES: Final = 16
# A reference can be committed before its row. Cleanup skips it for this long, which also bounds a leak after a crash.
_GRACE_PERIOD: Final = timedelta(minutes=10)
_HASH: Final = re.compile("[0-9a-f]{64}")


class Cell(NamedTuple):
    """One column of one row."""

    table: str
    pk: str
    column: str

    def make_reference_id(self, hash: str) -> str:
        return _make_row_key(self.table, self.pk) + blake3(f"{hash}{self.column}".encode()).hexdigest()

    def make_reference(self, hash: str) -> Value:
        """Return the stored form of a reference from this cell to the blob `hash`."""
        return {"table": self.table, "pk": self.pk, "column": self.column, "hash": hash}

    def __str__(self) -> str:
        return f"the column {truncate_repr(self.column)} of {truncate_repr(self.pk)} in {truncate_repr(self.table)}"


def resolve_cell(tables: Mapping[str, Table], table: str, pk: str, column: str) -> Cell:
    """Return the cell, or raise `InvalidRequestError` if `column` is not an attachment column of `table`."""
    encode_name(pk)
    if not isinstance(table, str) or table not in tables or column not in tables[table].attachments:
        raise InvalidRequestError(
            f"{truncate_repr(column)} is not an attachment column of {truncate_repr(table)}. "
            "Add it to Table(attachments=...)."
        )
    return Cell(table, pk, column)


def parse_cell(reference: Value) -> Cell:
    return Cell(reference["table"], reference["pk"], reference["column"])


def references_blob(row: Record[Value] | None, column: str, hash: str) -> bool:
    return row is not None and row.value.get(column) == hash


def list_referenced_blobs(table: Table, pk: str, columns: Value) -> list[tuple[Cell, str]]:
    """Return the cell and the hash of each attachment column in `columns` that names a blob."""
    return [
        (Cell(table.name, pk, column), hash)
        for column in table.attachments
        if type(hash := columns.get(column)) is str and _HASH.fullmatch(hash)
    ]


def _make_row_key(table: str, pk: str) -> str:
    return blake3(f"{len(table)}:{table}{pk}".encode()).hexdigest(_ROW_KEY_BYTES)


class BlobReferences:
    """The reference records in one reserved collection, and the blobs that they retain."""

    def __init__(self, db: Database, name: SystemName) -> None:
        self._db = db
        self.content = Content(db)
        self.records = db.collection(name)

    async def add_reference(self, tx: ReadingTransaction, cell: Cell, hash: str, **fields: object) -> bool:
        """Stage the reference record. Return True if it is new, so that the caller must retain the blob."""
        existing = await tx.get(self.records, cell.make_reference_id(hash))
        tx.put(
            self.records,
            cell.make_reference_id(hash),
            {**(existing.value if existing else cell.make_reference(hash)), **fields},
        )
        return existing is None

    async def add_stored_reference(self, tx: ReadingTransaction, cell: Cell, hash: str, **fields: object) -> None:
        """Stage a reference to a stored blob. If it is missing, stage nothing and raise `NotFoundError`."""
        if await tx.get(self.records, cell.make_reference_id(hash)) is None:
            await self.content.retain(hash, tx=tx)
        await self.add_reference(tx, cell, hash, **fields)

    async def update(self, reference_id: str, **fields: object) -> None:
        """Set `fields` in a reference record, if it still exists."""
        with suppress(NotFoundError):
            await self.records.update(reference_id, fields)

    async def compute_grace_end(self) -> datetime:
        """Return the `spared_until` of a reference whose row is about to be written."""
        return await self._db.now() + _GRACE_PERIOD

    async def is_in_grace_period(self, reference: Value) -> bool:
        return reference.get("spared_until") is not None and reference["spared_until"] > await self._db.now()

    async def is_referenced(self, reference: Value) -> bool:
        """Return whether the cell of `reference` currently contains its hash."""
        return references_blob(
            await self._db.collection(reference["table"]).get(reference["pk"]), reference["column"], reference["hash"]
        )

    def list_for_row(self, table: str, pk: str) -> AsyncIterator[Record[Value]]:
        key = _make_row_key(table, pk)
        return self.records.iterate([("$id", ">", key), ("$id", "<", key + "g")])

    async def release_unreferenced(
        self,
        references: AsyncIterator[Record[Value]],
        should_retain: Callable[[ReadingTransaction, Value], Awaitable[bool]] | None = None,
    ) -> None:
        """Release each of `references` whose cell no longer contains its hash, unless `should_retain` returns True."""

        async def release(tx: ReadingTransaction) -> None:
            if (current := await tx.get(self.records, record.id)) is None:
                return
            reference = current.value
            if references_blob(
                await tx.get(reference["table"], reference["pk"]), reference["column"], reference["hash"]
            ):
                return
            if await self.is_in_grace_period(reference):
                return
            if should_retain is None or not await should_retain(tx, reference):
                tx.delete(self.records, record.id)
                with suppress(NotFoundError):  # A lost blob must not block every later push of its row.
                    await self.content.release(reference["hash"], tx=tx)

        async for record in references:
            if not await self.is_referenced(record.value):
                await self._db.transact(release)
                await self.content.stat(record.value["hash"])  # The next call after a release erases the bytes.
