"""Reads that use a bounded amount of server memory, whatever the size of their result.

Each function first tries to read its result within `BUFFER_BYTES`. A larger result is returned as a `StreamedList`,
which reads it again, from one snapshot, a part at a time while the response is sent.

With `inline`, a job's record is returned with its external fields (see `inline_jobs`).
"""

import math
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Final, cast

from feltdb_async.core.query.point_reads import ReadContext, read_rows
from feltdb_async.core.query.query import Match, Query, QueryResult, ResultTooLargeError
from feltdb_async.core.read_plan import AdaptiveBatchSize, ReadPlan
from feltdb_async.core.schema.keys import make_records_prefix
from feltdb_async.core.schema.rows import Row
from feltdb_async.core.transaction.external_fields import QUEUE_PREFIX, inline_fields, may_have_external_fields
from feltdb_async.core.transaction.history import StoredVersion, read_history_page
from feltdb_async.http.server.authorization import AuthorizedReader
from feltdb_async.http.server.responses import BUFFER_BYTES, StreamedList

# The size of a row is unknown until it has been read, so these bound the overshoot of one read.
_FIRST_READ_KEYS: Final = 4
_MAX_READ_KEYS: Final = 32
_MAX_PART_KEYS: Final = 256

# Bounds of one pass that finds the ids and sort keys of a streamed query.
_MAX_PASS_MATCHES: Final = 400_000
_MAX_PASS_BYTES: Final = 64 * 1024 * 1024


async def get_row(reader: AuthorizedReader, key: bytes, inline: bool) -> Row | None:
    row = await reader.get(key)
    if inline and row and may_have_external_fields(row[2]):
        (row,) = await reader.read_records([key], partial(_read_leading_rows, [key], inline))
    return row


async def get_rows(
    reader: AuthorizedReader, keys: Sequence[bytes], inline: bool = False
) -> list[Row | None] | StreamedList[Row | None]:
    if len(keys) <= _FIRST_READ_KEYS and not inline:
        return await reader.get_many(keys)
    rows = await reader.read_records(keys, partial(_read_leading_rows, keys, inline))
    return rows if len(rows) == len(keys) else _stream_from_snapshot(reader, partial(_iterate_rows, keys, inline))


async def get_history(reader: AuthorizedReader, key: bytes) -> list[StoredVersion] | StreamedList[StoredVersion]:
    versions, start = await _read_history_page(reader, key, None)
    return versions if start is None else _stream_from_snapshot(reader, partial(_iterate_history, key))


async def find_matches(reader: AuthorizedReader, query: Query, inline: bool = False) -> QueryResult | StreamedQuery:
    inline = inline and query.collection.startswith(QUEUE_PREFIX)
    if query.limit <= _MAX_PASS_MATCHES:
        with suppress(ResultTooLargeError):
            result = await reader.find(replace(query, max_bytes=BUFFER_BYTES))
            if not (inline and any(may_have_external_fields(row[2]) for _, _, row in result.matches)):
                return result
    return StreamedQuery(reader, query, inline)


class StreamedQuery:
    """A query that finds ids first, and then reads their rows in parts."""

    summary: QueryResult
    """The result without its matches. It is set once `matches` has been consumed."""

    def __init__(self, reader: AuthorizedReader, query: Query, inline: bool) -> None:
        self._query = query
        self._inline = inline
        self._pass_limit = _MAX_PASS_MATCHES
        self.matches = _stream_from_snapshot(reader, self._iterate_matches)

    async def _iterate_matches(self, snapshot: AuthorizedReader) -> AsyncGenerator[list[Match]]:
        remaining = replace(self._query, without_values=True)
        while remaining.limit:
            result, limit = await self._find_ids(snapshot, remaining)
            self.summary = replace(result, matches=[])
            if self._query.without_values:
                yield result.matches
            else:
                async with aclosing(self._add_rows(snapshot, result.matches)) as parts:
                    async for part in parts:
                        yield part
            if len(result.matches) < limit:
                return
            remaining = replace(remaining, limit=remaining.limit - limit, after=result.matches[-1][:2])

    async def _find_ids(self, snapshot: AuthorizedReader, query: Query) -> tuple[QueryResult, int]:
        """Return the first matches, and the limit that was used. Long sort keys lower that limit."""
        while True:
            limit = min(query.limit, self._pass_limit)
            try:
                max_bytes = _MAX_PASS_BYTES if limit > 1 else None
                return await snapshot.find(replace(query, limit=limit, max_bytes=max_bytes)), limit
            except ResultTooLargeError:
                self._pass_limit = math.ceil(limit / 4)

    async def _add_rows(self, snapshot: AuthorizedReader, matches: list[Match]) -> AsyncGenerator[list[Match]]:
        prefix, staged, positions = make_records_prefix(self._query.collection), self._query.staged, iter(matches)
        async with aclosing(_iterate_rows([prefix + id for _, id, _ in matches], self._inline, snapshot)) as parts:
            async for rows in parts:
                # Every match is either staged by the client or stored in the snapshot.
                pairs = zip(rows, positions, strict=False)
                yield [(order_key, id, cast("Row", staged.get(id, row))) for row, (order_key, id, _) in pairs]


def _stream_from_snapshot[T](
    reader: AuthorizedReader, iterate: Callable[[AuthorizedReader], AsyncGenerator[list[T]]]
) -> StreamedList[T]:
    async def iterate_parts() -> AsyncGenerator[list[T]]:
        async with reader.hold_snapshot() as snapshot, aclosing(iterate(snapshot)) as parts:
            async for part in parts:
                yield part

    return StreamedList(iterate_parts())


async def _iterate_rows(
    keys: Sequence[bytes], inline: bool, snapshot: AuthorizedReader
) -> AsyncGenerator[list[Row | None]]:
    for start in range(0, len(keys), _MAX_PART_KEYS):
        remaining = keys[start : start + _MAX_PART_KEYS]
        while remaining:
            rows = await snapshot.read_records(remaining, partial(_read_leading_rows, remaining, inline))
            remaining = remaining[len(rows) :]
            yield rows


def _read_leading_rows(keys: Sequence[bytes], inline: bool, at: ReadContext) -> ReadPlan[list[Row | None]]:
    """Read rows in the order of `keys`, until they exceed `BUFFER_BYTES`."""
    rows: list[Row | None] = []
    byte_count, batch_size = 0, AdaptiveBatchSize(_FIRST_READ_KEYS)
    while len(rows) < len(keys) and byte_count < BUFFER_BYTES:
        next_keys = keys[len(rows) : len(rows) + min(batch_size.count, _MAX_READ_KEYS)]
        distinct_keys = [*dict.fromkeys(next_keys)]
        row_by_key = dict(zip(distinct_keys, (yield from read_rows(at, distinct_keys, batch_size)), strict=True))
        for key in next_keys:
            row = row_by_key[key]
            if inline and row and may_have_external_fields(row[2]):
                if byte_count >= BUFFER_BYTES:
                    return rows
                row = row[0], row[1], (yield from inline_fields(key, row[2]))
            byte_count += len(row[2]) if row else 0
            rows.append(row)
    return rows


async def _iterate_history(key: bytes, snapshot: AuthorizedReader) -> AsyncGenerator[list[StoredVersion]]:
    start = None
    while True:
        versions, start = await _read_history_page(snapshot, key, start)
        yield versions
        if start is None:
            return


async def _read_history_page(
    reader: AuthorizedReader, key: bytes, start: bytes | None
) -> tuple[list[StoredVersion], bytes | None]:
    return await reader.read_records([key], lambda at: read_history_page(at, key, start, BUFFER_BYTES))
