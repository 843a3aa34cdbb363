"""The read methods of a collection, shared by the live store, snapshots and transactions."""

from collections.abc import AsyncIterator, Iterable, Sequence

from feltdb_async.api.collection_codec import CollectionCodec
from feltdb_async.api.pagination import RecordIterator, build_page_query, to_page, to_records
from feltdb_async.api.results import HistoryEntry, Page, Record
from feltdb_async.core.arguments import collect_items
from feltdb_async.core.encoding.field_paths import Descending, SortField
from feltdb_async.core.encoding.identifiers import encode_name
from feltdb_async.core.encoding.times import to_datetime
from feltdb_async.core.query.predicates import Where
from feltdb_async.core.query.query import Index
from feltdb_async.core.store import Reader, StoreReader
from feltdb_async.limits import MAX_PAGE_RECORDS

type OrderBy = str | Descending | Sequence[SortField]


class RecordReader[T]:
    """Reads the records of one collection.

    A read raises `InvalidRequestError` for an invalid argument, and `ModelMismatchError` for a stored value that fails
    validation by the collection's model.
    """

    def __init__(self, reader: Reader, codec: CollectionCodec[T]) -> None:
        self._reader = reader
        self._codec = codec

    @property
    def name(self) -> str:
        return self._codec.name

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    async def get(self, id: str) -> Record[T] | None:
        """Return the record `id`, or None if it does not exist or has expired."""
        codec = self._codec
        row = await self._reader.get(codec.prefix + encode_name(id))
        return None if row is None else codec.decode_record(id, row)

    async def get_many(self, ids: Iterable[str]) -> list[Record[T] | None]:
        """Read several records from one revision.

        Args:
            ids: At most 10,000 record ids.

        Returns:
            The record or None for each id, in the order of `ids`.
        """
        codec = self._codec
        encoded = [*map(encode_name, collect_items(ids, "get_many's ids argument", MAX_PAGE_RECORDS))]
        rows = await self._reader.get_many([codec.prefix + id for id in encoded])
        records = iter(await to_records(codec, [(b"", id, row) for id, row in zip(encoded, rows, strict=True) if row]))
        return [row and next(records) for row in rows]

    async def query(
        self,
        where: Where | None = None,
        *,
        order_by: OrderBy | None = None,
        limit: int | None = None,
        cursor: str | None = None,
    ) -> Page[T]:
        """Return one page of matching records, all from one revision.

        Args:
            where: A dict of equalities, or a list of `(field, operator, value)` conditions that must all hold. The
                default matches every record.
            order_by: The sort field or fields. Ties are ordered by id.
            limit: The maximum number of records, from 1 to 10,000. The default returns every match.
            cursor: The `next_cursor` of the previous page of the same query.

        Raises:
            InvalidRequestError: `limit` is omitted, and more than 10,000 records match.
        """
        query = build_page_query(self._codec.build_query(where, order_by), limit, cursor)
        return await to_page(self._codec, query, limit, await self._reader.find(query))

    def iterate(self, where: Where | None = None, *, order_by: OrderBy | None = None) -> AsyncIterator[Record[T]]:
        """Iterate over every matching record. `where` and `order_by` are as in `query`.

        The records are read in batches, which can be from different revisions. Use a snapshot to read one revision.
        """
        return RecordIterator(self._reader, self._codec, self._codec.build_query(where, order_by))

    async def count(self, where: Where | None = None) -> int:
        """Return the number of records that match `where`, which is as in `query`."""
        return (await self._reader.count(self._codec.build_query(where))).count


class CollectionReader[T](RecordReader[T]):
    """The read-only interface of a collection."""

    def __init__(self, reader: StoreReader, codec: CollectionCodec[T]) -> None:
        super().__init__(reader, codec)
        self._store_reader = reader

    async def indexes(self) -> list[Index]:
        """Return the collection's completed indexes, oldest first."""
        return await self._store_reader.list_indexes(self.name)

    async def history(self, id: str) -> list[HistoryEntry[T]]:
        """Return the versions of the record `id`, oldest first. The contract must enable the collection's history."""
        return [
            HistoryEntry(
                stored.version,
                stored.op,
                None if stored.body is None else self._codec.decode_record(id, (stored.version, 0, stored.body)).value,
                stored.revision,
                None if stored.at_us is None else to_datetime(stored.at_us),
                stored.principal,
            )
            for stored in await self._store_reader.read_history(self._codec.encode_key(id))
        ]
