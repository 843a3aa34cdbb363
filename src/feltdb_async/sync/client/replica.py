"""The `Store` behind a client's collections and transactions."""

from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from feltdb_async.api.transaction import Transaction
from feltdb_async.core.encoding.field_paths import SortTerm
from feltdb_async.core.encoding.values import decode
from feltdb_async.core.maintenance.verify import Verification
from feltdb_async.core.query.feed import FeedPage
from feltdb_async.core.query.predicates import QueryPredicate
from feltdb_async.core.query.query import CountResult, Index, Query, QueryResult
from feltdb_async.core.query.watch import Watch
from feltdb_async.core.schema.contracts import Contract
from feltdb_async.core.schema.keys import split_record_key
from feltdb_async.core.schema.rows import Row
from feltdb_async.core.store import SnapshotReader
from feltdb_async.core.transaction.history import StoredVersion
from feltdb_async.core.transaction.merge import CommitTime, encode_changes
from feltdb_async.core.transaction.request import Operation, Outcome, Request
from feltdb_async.core.transaction.wait_queue import Scope
from feltdb_async.engine.engine import Engine
from feltdb_async.errors import ContractViolationError, UniqueViolationError
from feltdb_async.sync.client.local_writes import check_writable, queue_request
from feltdb_async.sync.errors import LocalSyncError, LocalUnsupportedError
from feltdb_async.sync.tables import Table


@contextmanager
def explain_local_constraint_errors() -> Iterator[None]:
    """Convert a local constraint violation by the server's rows into a `LocalSyncError` that explains the remedy."""
    try:
        yield
    except (ContractViolationError, UniqueViolationError) as violation:
        error = LocalSyncError(
            f"Syncing has stopped, because the server's rows violate a local constraint. {violation} Drop that "
            "index or relax the contract on the local database to resume syncing."
        )
        error.record = violation.record
        raise error from violation


class _AtomicRequest(Request):
    """A request whose mutations the server must apply atomically."""

    __slots__ = ()


class SyncedTransaction(Transaction):
    def _finish(self) -> Request:
        request = super()._finish()
        return _AtomicRequest(request.operations, request.size, request.conditions, request.fences)


class Replica:
    """Implements `Store` over the local engine. Commits also queue mutations, and reads hide soft-deleted rows."""

    def __init__(self, engine: Engine, tables: dict[str, Table], on_write: Callable[[], Awaitable[None]]) -> None:
        self._engine = engine
        self._tables = tables
        self._on_write = on_write

    async def commit(self, request: Request) -> Outcome:
        request.operations = [
            self._prepare_operation(op) if op.collection in self._tables else op for op in request.operations
        ]
        atomic = isinstance(request, _AtomicRequest)
        request.procedure = partial(queue_request, request=request, tables=self._tables, atomic=atomic)
        outcome = await self._engine.commit(request)
        if outcome.written and outcome.binding is None:
            await self._on_write()
        return outcome

    def _prepare_operation(self, op: Operation) -> Operation:
        table = self._tables[op.collection]
        if op.where and table.soft_delete is not None:
            op = replace(op, kind="update", body=encode_changes({(table.soft_delete,): CommitTime()}))
        check_writable(table, "delete" if op.kind.startswith("delete") else "update")
        if op.ttl_us:
            raise LocalUnsupportedError("ttl= is not supported for a synced row on a client. Set it on the server.")
        return op

    async def purge(self, key: bytes) -> None:
        raise LocalUnsupportedError("A synced row cannot be purged on a client. Delete it, or purge it on the server.")

    async def get(self, key: bytes) -> Row | None:
        return self._hide_if_deleted(key, await self._engine.get(key))

    async def get_many(self, keys: Sequence[bytes]) -> list[Row | None]:
        return list(map(self._hide_if_deleted, keys, await self._engine.get_many(keys), strict=False))

    async def find(self, query: Query) -> QueryResult:
        return await self._engine.find(self._exclude_deleted(query))

    async def count(self, query: Query) -> CountResult:
        return await self._engine.count(self._exclude_deleted(query))

    # The remaining members of `Store` delegate to the engine.

    @property
    def principal(self) -> str | None:
        return self._engine.principal

    async def list_collections(self) -> list[str]:
        return await self._engine.list_collections()

    async def read_history(self, key: bytes) -> list[StoredVersion]:
        return await self._engine.read_history(key)

    async def list_indexes(self, collection: str) -> list[Index]:
        return await self._engine.list_indexes(collection)

    async def get_contract(self) -> Contract | None:
        return await self._engine.get_contract()

    async def find_duplicate_outcome(self, transaction_id: str, digest: bytes) -> Outcome | None:
        return await self._engine.find_duplicate_outcome(transaction_id, digest)

    async def open_snapshot(self, max_age_us: int) -> SnapshotReader:
        return await self._engine.open_snapshot(max_age_us)

    async def get_position(self) -> tuple[int, int]:
        return await self._engine.get_position()

    async def read_changes(self, since: int, collections: Collection[str] | None) -> FeedPage:
        return await self._engine.read_changes(since, collections)

    async def wait_for_changes(self, watch: Watch) -> FeedPage:
        return await self._engine.wait_for_changes(watch)

    async def add_reservation(self, reservation_id: str, scope: Scope, lease_us: int) -> bool:
        return await self._engine.add_reservation(reservation_id, scope, lease_us)

    def cancel_reservation(self, reservation_id: str) -> None:
        self._engine.cancel_reservation(reservation_id)

    async def create_index(self, collection: str, terms: tuple[SortTerm, ...], unique: bool) -> None:
        await self._engine.create_index(collection, terms, unique)

    async def drop_index(self, collection: str, terms: tuple[SortTerm, ...]) -> bool:
        return await self._engine.drop_index(collection, terms)

    async def apply_contract(self, contract: Contract) -> None:
        await self._engine.apply_contract(contract)

    async def verify(self) -> Verification:
        return await self._engine.verify()

    async def compact(self) -> None:
        await self._engine.compact()

    async def reset_time(self) -> int:
        return await self._engine.reset_time()

    async def get_size(self) -> int | None:
        return await self._engine.get_size()

    async def close(self) -> None:
        await self._engine.close()

    def _get_soft_delete_column(self, name: str) -> str | None:
        return self._tables[name].soft_delete if name in self._tables else None

    def _hide_if_deleted(self, key: bytes, row: Row | None) -> Row | None:
        column = self._get_soft_delete_column(split_record_key(key)[0])
        return None if row and column and decode(row[2]).get(column) is not None else row

    def _exclude_deleted(self, query: Query) -> Query:
        """Exclude soft-deleted rows from `query`, unless it filters on the soft-delete column."""
        column = self._get_soft_delete_column(query.collection)
        if column is None or any(predicate.path == (column,) for predicate in query.where):
            return query
        return replace(query, where=[*query.where, QueryPredicate((column,), "==", None)])
