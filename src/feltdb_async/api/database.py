"""`Database`, the handle that `open_db` returns."""

from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime, timedelta
from typing import Any, Final, Literal, Self, overload

from feltdb_async.api.awaitable_context import AwaitableContext
from feltdb_async.api.blob_reclaim import BlobReclaimer
from feltdb_async.api.capabilities import Capabilities, Deployment
from feltdb_async.api.collection import Collection, create_collection_codec, resolve_collection_codec
from feltdb_async.api.collection_codec import OMITTED
from feltdb_async.api.feed import Feed, open_feed
from feltdb_async.api.internal import get_snapshot_reader
from feltdb_async.api.read_basis import FencedReader, ReadBasis
from feltdb_async.api.reservations import WaitQueues
from feltdb_async.api.retry import SNAPSHOT_MAX_AGE_SECONDS, run_transaction
from feltdb_async.api.serializable import ReadingTransaction
from feltdb_async.api.snapshot import Snapshot
from feltdb_async.api.targets import Target, resolve_backend
from feltdb_async.api.transaction import Transaction
from feltdb_async.backends.file import File
from feltdb_async.backends.sqlite import SQLiteWAL
from feltdb_async.core.arguments import collect_items
from feltdb_async.core.encoding.times import Duration, to_datetime, to_duration_us
from feltdb_async.core.encoding.values import Value, truncate_repr
from feltdb_async.core.maintenance.verify import Verification
from feltdb_async.core.query.predicates import Where, check_where_bytes
from feltdb_async.core.read_plan import RangeCursor
from feltdb_async.core.schema.contracts import Contract
from feltdb_async.core.schema.keys import END, METADATA
from feltdb_async.core.store import Store
from feltdb_async.engine.bulk_loader import open_bulk_loader
from feltdb_async.errors import FeltDBError, InvalidRequestError
from feltdb_async.limits import MAX_ARGUMENT_ITEMS

# The `max_age` of a snapshot that scans the whole store, however large it is.
FULL_SCAN_MAX_AGE_SECONDS: Final = 7 * 86400


class Database:
    """A handle to an open store. Any task on the event loop that opened it may use it and close it.

    A method that reads or writes raises `DatabaseClosedError` after `close`, and `InvalidRequestError` for an invalid
    argument.
    """

    def __init__(self, store: Store, deployment: Deployment, capabilities: Capabilities) -> None:
        self._store = store
        self._deployment = deployment
        self._capabilities = capabilities
        self._wait_queues = WaitQueues()

    def __repr__(self) -> str:
        return f"<Database {self._deployment.backend} at {self._deployment.location!r}>"

    @property
    def deployment(self) -> Deployment:
        """The store's backend, location, access mode and identity."""
        return self._deployment

    def capabilities(self) -> Capabilities:
        """Return the features and limits of the store."""
        return self._capabilities

    @overload
    def collection(self, name: str) -> Collection[Value]: ...
    @overload
    def collection[T](self, name: str, model: type[T]) -> Collection[T]: ...
    def collection(self, name: str, model: type[Any] | None = None) -> Collection[Any]:
        """Return a collection. It does not have to be created first, and this call does no I/O.

        Args:
            name: Any non-empty text that does not start with `_felt.`.
            model: A pydantic model or a dataclass. The collection's values are then instances of it, instead of dicts.

        Raises:
            InvalidRequestError: `name` or `model` is invalid.
            ContractUnsupportedError: `model` is given, but the `models` extra is not installed.
        """
        return Collection(self._store, create_collection_codec(name, model))

    async def collections(self) -> list[str]:
        """Return the sorted names of the collections that contain at least one record."""
        return await self._store.list_collections()

    def transaction(self, transaction_id: str | None = None) -> Transaction:
        """Start a transaction that stages writes and conditions. Use it in `async with`, or call its `commit`.

        Args:
            transaction_id: An idempotency key. The transaction is applied at most once, however often it is committed.
        """
        return Transaction(self._store, self._deployment.store_id, transaction_id)

    async def transact[T](
        self,
        function: Callable[[ReadingTransaction], Awaitable[T]],
        *,
        attempts: int = 20,
        transaction_id: str | None = None,
        payload: Any = OMITTED,
        returns: Any = None,
    ) -> T:
        """Run `async def function(tx)` as a serializable transaction.

        After a conflict the function runs again, so it must have no side effects outside `tx`. If it raises, nothing is
        written and the exception propagates.

        Args:
            function: Reads and stages writes through `tx`.
            attempts: The maximum number of times that `function` runs.
            transaction_id: An idempotency key. The function's result is stored, and a duplicate call returns it without
                running the function.
            payload: The input that `transaction_id` identifies. Required with `transaction_id`.
            returns: The type of a stored result that is or contains models.

        Returns:
            The result of `function`.

        Raises:
            VersionConflictError: Every attempt conflicted with another commit.
            ConditionalConflictError: A staged condition failed, or a unique index was violated.
            IdempotencyConflictError: `transaction_id` was already used with another `payload`.
        """
        store_id = self._deployment.store_id
        return await run_transaction(
            self._store, store_id, self._wait_queues, function, attempts, transaction_id, payload, returns
        )

    async def read_basis(
        self,
        *,
        records: Iterable[tuple[Collection[Any] | str, str]] = (),
        queries: Iterable[tuple[Collection[Any] | str, Where | None]] = (),
    ) -> ReadBasis:
        """Capture the current state of records and queries, for `tx.fence`. Call it before you read them.

        Args:
            records: Pairs of a collection and a record id.
            queries: Pairs of a collection and a `where` filter.

        Returns:
            The basis to pass to `tx.fence`.
        """
        keys = [
            resolve_collection_codec(self._store, collection).encode_key(id)
            for collection, id in _collect_pairs(records, "records")
        ]
        built_queries, where_bytes = [], 0
        for collection, where in _collect_pairs(queries, "queries"):
            built_queries.append(query := resolve_collection_codec(self._store, collection).build_query(where))
            where_bytes += sum(condition.byte_count for condition in query.where)
            check_where_bytes(where_bytes, "queries")
        async with self.snapshot() as snapshot:
            reader = FencedReader(get_snapshot_reader(snapshot))
            await reader.get_many(keys)
            for query in built_queries:
                await reader.count(query)
            return ReadBasis(snapshot.revision, self._deployment.store_id, reader.build_fence())

    def watch(
        self, since: int | Literal["now"], collections: Iterable[Collection[Any] | str] | None = None
    ) -> AwaitableContext[Feed]:
        """Open a feed of the commits from all processes. Use the result in `async with`, or await it.

        Args:
            since: The revision after which the feed starts, or `"now"`.
            collections: Deliver only the commits that change these collections. The default is all of them.

        Raises:
            CursorExpiredError: `since` is older than the commit log.
        """
        names = None
        if collections is not None:
            items = collect_items(collections, "collections", MAX_ARGUMENT_ITEMS)
            names = [resolve_collection_codec(self._store, collection).name for collection in items]
            if not names:
                raise InvalidRequestError(f"collections must be a non-empty list, not {truncate_repr(collections)}.")
        return AwaitableContext(open_feed(self._store, since, names), "db.watch")

    async def apply_contract(self, contract: Contract) -> None:
        """Enforce `contract` on every writer, unless the store already has that contract version or a later one.

        The stored records are validated first. Other commits continue meanwhile.

        Raises:
            ContractViolationError: A stored record violates `contract`.
        """
        if not isinstance(contract, Contract):
            raise InvalidRequestError(f"contract must be a Contract, not {truncate_repr(contract)}.")
        await self._store.apply_contract(Contract.from_dict(contract.as_dict()))

    async def contract(self) -> Contract | None:
        """Return the contract that is enforced, or None if there is none."""
        contract = await self._store.get_contract()
        return contract and Contract.from_dict(contract.as_dict())

    def snapshot(self, *, max_age: Duration = SNAPSHOT_MAX_AGE_SECONDS) -> AwaitableContext[Snapshot]:
        """Open a read-only view of the current revision. Use the result in `async with`, or await it.

        A snapshot copies no data and blocks no writer.

        Args:
            max_age: The snapshot's lifetime, in seconds or as a `timedelta`. Later reads raise `SnapshotExpiredError`.
        """

        async def open_snapshot(max_age_us: int) -> Snapshot:
            return Snapshot(await self._store.open_snapshot(max_age_us))

        return AwaitableContext(open_snapshot(to_duration_us(max_age, "max_age")), "db.snapshot")

    async def revision(self) -> int:
        """Return the current revision: the number of commits that have written something."""
        revision, _ = await self._store.get_position()
        return revision

    async def now(self) -> datetime:
        """Return the store time, in UTC. It never decreases, except through `reset_time`."""
        _, now_us = await self._store.get_position()
        return to_datetime(now_us)

    async def reset_time(self) -> timedelta:
        """Set store time back to the system clock if it is ahead. Check that the clock is correct first.

        Every `ttl`, lease and job delay keeps its remaining duration. Writes wait meanwhile.

        Returns:
            The interval by which store time was set back.
        """
        return timedelta(microseconds=await self._store.reset_time())

    async def verify(self) -> Verification:
        """Check the stored checksums, the indexes against the records, and the commit log against the revision.

        Other commits continue meanwhile.

        Returns:
            The counts of what was checked.

        Raises:
            JournalCorruptionError: The store is corrupt.
        """
        return await self._store.verify()

    async def backup(self, target: Target) -> int:
        """Copy the current revision into a new store. Other commits continue meanwhile.

        The copy has its own store id. An incomplete copy cannot be opened.

        Args:
            target: A path, a URL or a backend, which must be new or empty. A path creates a SQLiteWAL file if this
                store is one, and otherwise a File directory.

        Returns:
            The revision of the copy.
        """
        backend = resolve_backend(target, SQLiteWAL if self._deployment.backend == SQLiteWAL.name else File)
        async with open_bulk_loader(backend) as loader, self.snapshot(max_age=FULL_SCAN_MAX_AGE_SECONDS) as snapshot:
            cursor = RangeCursor(METADATA, END)
            while entries := await get_snapshot_reader(snapshot).read_entries(cursor):
                await loader.add(entries)
            return snapshot.revision

    async def compact(self) -> None:
        """Remove data that has expired or is past its retention, and release unused space. Writes wait meanwhile."""
        await BlobReclaimer(self._store, self._deployment.store_id).erase_due_uploads()
        await self._store.compact()

    async def size(self) -> int | None:
        """Return the size of the store in bytes, or None if the backend does not report it."""
        return await self._store.get_size()

    async def close(self) -> None:
        """Finish the queued writes and release the store. It is idempotent, and continues if it is cancelled."""
        await self._store.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            await self.close()
        except FeltDBError as close_error:
            if error is None:
                raise
            error.add_note(f"Closing the database failed too: {close_error}")


def _collect_pairs(pairs: Iterable[Any], name: str) -> list[tuple[Any, Any]]:
    items = collect_items(pairs, name, MAX_ARGUMENT_ITEMS)
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in items):
        raise InvalidRequestError(
            f"{name} must be a list of pairs that start with a collection, not {truncate_repr(pairs)}."
        )
    return items
