"""Converts query results to pages and iterators of records."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Final, Self

from anyio.lowlevel import checkpoint

from feltdb_async.api.collection_codec import CollectionCodec
from feltdb_async.api.results import Page, QueryPlan, Record
from feltdb_async.core.encoding.values import decode, truncate_repr
from feltdb_async.core.query.predicates import matches_all
from feltdb_async.core.query.query import Match, Query, QueryResult, read_cursor, write_cursor
from feltdb_async.core.read_plan import AdaptiveBatchSize
from feltdb_async.core.schema.rows import Row
from feltdb_async.core.store import Reader
from feltdb_async.errors import InvalidRequestError
from feltdb_async.limits import MAX_PAGE_RECORDS

_RECORDS_PER_YIELD: Final = 200
_BYTES_PER_YIELD: Final = 256 * 1024
_ID_PASS_GROWTH: Final = 8


def build_page_query(query: Query, limit: int | None, cursor: str | None) -> Query:
    """Set the limit and cursor of `query` for one page. It requests one extra record, to detect a next page."""
    if limit is not None and (type(limit) is not int or not 0 < limit <= MAX_PAGE_RECORDS):
        raise InvalidRequestError(
            f"limit must be an integer from 1 to {MAX_PAGE_RECORDS:,}, not {truncate_repr(limit)}."
        )
    query.limit = (limit or MAX_PAGE_RECORDS) + 1
    if cursor is not None:
        query.after = read_cursor(query, cursor)
    return query


async def to_page[T](codec: CollectionCodec[T], query: Query, limit: int | None, result: QueryResult) -> Page[T]:
    matches, next_cursor = result.matches, None
    if len(matches) == query.limit:
        if limit is None:
            raise InvalidRequestError(
                f"The query matches over {MAX_PAGE_RECORDS:,} records. Pass limit= and follow next_cursor, or use "
                "iterate."
            )
        matches = matches[:-1]
        next_cursor = write_cursor(query, matches[-1][:2])
    return Page(await to_records(codec, matches), next_cursor, QueryPlan(result.index, result.examined))


async def to_records[T](codec: CollectionCodec[T], matches: Sequence[Match]) -> list[Record[T]]:
    """Decode `matches` in slices, and yield to the event loop between them."""
    if len(matches) <= _RECORDS_PER_YIELD and sum([len(body) for _, _, (_, _, body) in matches]) <= _BYTES_PER_YIELD:
        return codec.decode_records(matches)
    records: list[Record[T]] = []
    size = 0
    for end, (_, _, (_, _, body)) in enumerate(matches, 1):
        size += len(body)
        if size > _BYTES_PER_YIELD or end - len(records) == _RECORDS_PER_YIELD or end == len(matches):
            records += codec.decode_records(matches[len(records) : end])
            size = 0
            await checkpoint()
    return records


class RowCursor:
    """Reads every match of a query in batches. It holds no resource in the store between two reads.

    If no index provides the order, each batch would scan all records again. The cursor then sorts ids alone, in passes
    of increasing size, and fetches each record when it is reached.
    """

    def __init__[T](self, reader: Reader, codec: CollectionCodec[T], query: Query) -> None:
        self._reader = reader
        self._prefix = codec.prefix
        self._batch_size = AdaptiveBatchSize(16)
        self._query: Query | None = replace(query, limit=self._batch_size.count)
        self._where = query.where
        self._unfetched: deque[Match] = deque()

    async def read_next(self) -> Sequence[tuple[bytes, Row]]:
        """Return the next batch of ids and rows, which is empty at the end."""
        rows: Sequence[tuple[bytes, Row]] = ()
        while not rows and (self._unfetched or self._query):
            rows = await (self._fetch() if self._unfetched or not self._query else self._find(self._query))
        return rows

    async def _find(self, query: Query) -> Sequence[tuple[bytes, Row]]:
        result = await self._reader.find(query)
        matches = result.matches
        self._batch_size.adapt(len(matches), 0 if query.without_values else sum([len(row[2]) for _, _, row in matches]))
        if len(matches) < query.limit:
            self._query = None
        else:
            limit = self._batch_size.count if result.resumable else max(MAX_PAGE_RECORDS, query.limit * _ID_PASS_GROWTH)
            self._query = replace(query, after=matches[-1][:2], limit=limit, without_values=not result.resumable)
        if query.without_values:
            self._unfetched.extend(matches)
            self._batch_size = AdaptiveBatchSize()
            return ()
        return [(id, row) for _, id, row in matches]

    async def _fetch(self) -> Sequence[tuple[bytes, Row]]:
        matches = list(islice(self._unfetched, self._batch_size.count))
        rows = await self._reader.get_many([self._prefix + id for _, id, _ in matches])
        self._batch_size.adapt(len(rows), sum([len(row[2]) for row in rows if row]))
        for _ in matches:
            self._unfetched.popleft()
        return [
            (id, row)
            for (_, id, (version, _, _)), row in zip(matches, rows, strict=True)
            if row and (row[0] == version or matches_all(self._where, id.decode(), decode(row[2])))
        ]


class RecordIterator[T]:
    """An async iterator of records. Unlike an async generator, it does not have to be closed."""

    def __init__(self, reader: Reader, codec: CollectionCodec[T], query: Query) -> None:
        self._codec = codec
        self._rows = RowCursor(reader, codec, query)
        self._buffer: deque[tuple[bytes, Row]] = deque()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Record[T]:
        if not self._buffer:
            self._buffer.extend(await self._rows.read_next())
            if not self._buffer:
                raise StopAsyncIteration
        id, row = self._buffer.popleft()
        return self._codec.decode_record(id.decode(), row)
