"""The transaction that `transact` passes to its function. It reads one snapshot, overlaid with its own writes.

Every read goes through one `FencedReader`, so the fence of the commit covers all that the function has observed.
"""

from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import replace
from typing import Any, overload

from feltdb_async.api.collection import Collection
from feltdb_async.api.pagination import RecordIterator
from feltdb_async.api.read_basis import FencedReader
from feltdb_async.api.reader import OrderBy, RecordReader
from feltdb_async.api.results import Page, Record
from feltdb_async.api.transaction import TransactionBuilder
from feltdb_async.core.encoding.values import Value
from feltdb_async.core.query.predicates import Where
from feltdb_async.core.query.query import CountResult, Query, QueryResult
from feltdb_async.core.schema.keys import split_record_key
from feltdb_async.core.schema.rows import Row
from feltdb_async.core.store import Store
from feltdb_async.core.transaction.replay import RecordReplay
from feltdb_async.core.transaction.request import Operation, Request

type _Rows = dict[bytes, Row | None]
"""Rows by record id. None represents a deleted record."""


class _StagedWriteReader:
    """Reads a snapshot overlaid with the staged operations, which are applied lazily when their record is read."""

    def __init__(self, stored: FencedReader, now_us: int) -> None:
        self._stored = stored
        self._now_us = now_us
        self._pending: dict[str, dict[bytes, list[Operation]]] = {}
        self._replays: dict[bytes, RecordReplay] = {}
        self._rows: dict[str, _Rows] = {}

    def stage(self, op: Operation) -> None:
        self._pending.setdefault(op.collection, {}).setdefault(op.key, []).append(op)

    async def get(self, key: bytes) -> Row | None:
        return (await self.get_many([key]))[0]

    async def get_many(self, keys: Sequence[bytes]) -> list[Row | None]:
        rows = await self._stored.get_many(keys)
        if not self._pending:
            return rows
        return [self._apply_staged(key, row) for key, row in zip(keys, rows, strict=True)]

    async def find(self, query: Query) -> QueryResult:
        return await self._stored.find(replace(query, staged=await self.get_staged_rows(query.collection)))

    async def count(self, query: Query) -> CountResult:
        return await self._stored.count(replace(query, staged=await self.get_staged_rows(query.collection)))

    async def get_staged_rows(self, collection: str) -> _Rows:
        """Return a copy of the rows that have been staged in `collection` so far."""
        if pending := self._pending.get(collection):
            await self.get_many(list(pending))
        return dict(self._rows.get(collection, {}))

    def _apply_staged(self, key: bytes, stored: Row | None) -> Row | None:
        collection, id = split_record_key(key)
        pending = self._pending.get(collection, {})
        if key in pending:
            replay = self._replays.get(key) or RecordReplay(stored, self._now_us)
            replay.apply(*pending[key])
            del pending[key]
            self._replays[key] = replay
            self._rows.setdefault(collection, {})[id.encode()] = replay.get_row()
        return self._rows[collection][id.encode()] if key in self._replays else stored


class _IterationReader:
    """Sees only the writes staged before its first read, so a loop that writes visits each record once and ends."""

    def __init__(self, stored: FencedReader, staged_writes: _StagedWriteReader, collection: str) -> None:
        self._stored = stored
        self._staged_writes = staged_writes
        self._collection = collection
        self._rows: _Rows | None = None

    async def get(self, key: bytes) -> Row | None:
        return (await self.get_many([key]))[0]

    async def get_many(self, keys: Sequence[bytes]) -> list[Row | None]:
        staged, rows = await self._get_staged_rows(), await self._stored.get_many(keys)
        return [staged.get(split_record_key(key)[1].encode(), row) for key, row in zip(keys, rows, strict=True)]

    async def find(self, query: Query) -> QueryResult:
        return await self._stored.find(replace(query, staged=await self._get_staged_rows()))

    async def count(self, query: Query) -> CountResult:
        return await self._stored.count(replace(query, staged=await self._get_staged_rows()))

    async def _get_staged_rows(self) -> _Rows:
        if self._rows is None:
            self._rows = await self._staged_writes.get_staged_rows(self._collection)
        return self._rows


class ReadingTransaction(TransactionBuilder):
    """Stages writes as a `Transaction` does, and reads one snapshot overlaid with those writes.

    Each read method takes a collection or its name, and then the parameters of the `Collection` method of the same
    name. A record that the transaction has written keeps its previous version, or has version 0 if it is new, because
    `expected_version` is compared with the stored version.
    """

    def __init__(
        self, store: Store, store_id: str, transaction_id: str | None, stored: FencedReader, now_us: int
    ) -> None:
        super().__init__(store, store_id, transaction_id)
        self._stored = stored
        self._reader = _StagedWriteReader(stored, now_us)

    @overload
    async def get[T](self, collection: Collection[T], id: str) -> Record[T] | None: ...
    @overload
    async def get(self, collection: str, id: str) -> Record[Value] | None: ...
    async def get(self, collection: Collection[Any] | str, id: str) -> Record[Any] | None:
        """Return the record `id`, or None if it does not exist. See `Collection.get`."""
        return await self._make_reader(collection).get(id)

    @overload
    async def get_many[T](self, collection: Collection[T], ids: Iterable[str]) -> list[Record[T] | None]: ...
    @overload
    async def get_many(self, collection: str, ids: Iterable[str]) -> list[Record[Value] | None]: ...
    async def get_many(self, collection: Collection[Any] | str, ids: Iterable[str]) -> list[Record[Any] | None]:
        """Return the record or None for each of `ids`. See `Collection.get_many`."""
        return await self._make_reader(collection).get_many(ids)

    @overload
    async def query[T](
        self,
        collection: Collection[T],
        where: Where | None = None,
        *,
        order_by: OrderBy | None = None,
        limit: int | None = None,
        cursor: str | None = None,
    ) -> Page[T]: ...
    @overload
    async def query(
        self,
        collection: str,
        where: Where | None = None,
        *,
        order_by: OrderBy | None = None,
        limit: int | None = None,
        cursor: str | None = None,
    ) -> Page[Value]: ...
    async def query(
        self,
        collection: Collection[Any] | str,
        where: Where | None = None,
        *,
        order_by: OrderBy | None = None,
        limit: int | None = None,
        cursor: str | None = None,
    ) -> Page[Any]:
        """Return one page of matching records. See `Collection.query`."""
        return await self._make_reader(collection).query(where, order_by=order_by, limit=limit, cursor=cursor)

    @overload
    def iterate[T](
        self, collection: Collection[T], where: Where | None = None, *, order_by: OrderBy | None = None
    ) -> AsyncIterator[Record[T]]: ...
    @overload
    def iterate(
        self, collection: str, where: Where | None = None, *, order_by: OrderBy | None = None
    ) -> AsyncIterator[Record[Value]]: ...
    def iterate(
        self, collection: Collection[Any] | str, where: Where | None = None, *, order_by: OrderBy | None = None
    ) -> AsyncIterator[Record[Any]]:
        """Iterate over every matching record, ignoring writes staged after the first step. See `Collection.iterate`."""
        codec = self._resolve_codec(collection)
        return RecordIterator(
            _IterationReader(self._stored, self._reader, codec.name), codec, codec.build_query(where, order_by)
        )

    async def count(self, collection: Collection[Any] | str, where: Where | None = None) -> int:
        """Return the number of matching records. See `Collection.count`."""
        return await self._make_reader(collection).count(where)

    def _make_reader[T](self, collection: Collection[T] | str) -> RecordReader[T]:
        return RecordReader(self._reader, self._resolve_codec(collection))

    def _stage(self, op: Operation) -> None:
        super()._stage(op)
        self._reader.stage(op)

    def _finish(self) -> Request:
        request = super()._finish()
        # A read-only transaction is serialized at its snapshot, so it needs no fence.
        if request.operations or request.conditions or request.fences:
            # A condition that fails on a record changed since the snapshot is a retryable conflict too.
            conditional_keys = [op.key for op in request.operations if op.expected_version or op.kind == "insert"]
            fence = self._stored.build_fence(
                conditional_keys + [condition.key for condition in request.conditions if not condition.is_lease]
            )
            request.fences = [*request.fences, fence]
        return request
