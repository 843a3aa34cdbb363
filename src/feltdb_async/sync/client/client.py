"""`SyncClient`, the public API of the client."""

import math
import ssl
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Final, Self, overload

import anyio

from feltdb_async.api.collection import Collection, create_collection_codec
from feltdb_async.api.database import Database
from feltdb_async.api.transaction import Transaction
from feltdb_async.core.encoding.identifiers import SystemName, encode_name
from feltdb_async.core.encoding.msgpack_codec import pack
from feltdb_async.core.encoding.sort_keys import encode_sort_key
from feltdb_async.core.encoding.times import Duration
from feltdb_async.core.encoding.values import Value, decode, encode, encode_value, truncate_repr
from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.transaction.procedure import ProcedureContext
from feltdb_async.errors import InvalidRequestError
from feltdb_async.sync.client.attachments import Attachments
from feltdb_async.sync.client.blob_transfers import BlobTransfers
from feltdb_async.sync.client.events import Events, SyncEvent
from feltdb_async.sync.client.ids import generate_mutation_id
from feltdb_async.sync.client.journals import Checkpoint, Overwrite, Rejection, parse_overwrite, parse_rejection
from feltdb_async.sync.client.lifecycle import prepare_store, release_table, reset_client
from feltdb_async.sync.client.local_writes import check_key, check_writable, queue_mutations
from feltdb_async.sync.client.pull import discard_staged_pages, require_reload
from feltdb_async.sync.client.push import Drainer, Pusher
from feltdb_async.sync.client.replica import Replica, SyncedTransaction
from feltdb_async.sync.client.scheduler import Health, Scheduler
from feltdb_async.sync.client.session import SyncSession, Transport, create_transport
from feltdb_async.sync.client.state import OVERWRITTEN, REJECTIONS, WRITER, ClientState, list_bucket_values
from feltdb_async.sync.engine_access import get_engine, run_in_commit
from feltdb_async.sync.errors import (
    BucketUnsetError,
    LocalSyncError,
    RefusedRequestError,
    SyncProtocolError,
    UnknownTableError,
)
from feltdb_async.sync.protocol import MAX_BUCKETS, Mutation, Remote
from feltdb_async.sync.server.validation import check_mutation, reject_malformed_request
from feltdb_async.sync.tables import Table, index_by_name
from feltdb_async.work.waiting import to_seconds

_OWNER: Final = "client.collection"
_CHANGES_PER_REQUEST: Final = 1000
_MAX_PAGES_PER_SYNC: Final = 100_000
# A retry this soon after the first attempt is within any practical `verdict_ttl`.
_SAFE_RETRY_US: Final = 60_000_000


class SyncClient:
    """Syncs tables of a local database with a server. Reads and writes work offline. Create it with `open`."""

    def __init__(
        self,
        db: Database,
        remote: Remote,
        tables: dict[str, Table],
        pull_limit: int | None,
        max_pull_bytes: int,
        timeout: float,
        is_online: Callable[[], bool],
    ) -> None:
        self._scheduler = Scheduler(is_online)
        self.db = db
        self.remote = remote
        self._transport: Transport | None = None
        self.tables = tables
        self._listeners: set[Callable[[SyncEvent], None]] = set()
        self._replica = Replica(get_engine(db), tables, self._emit_write_events)
        self._session = SyncSession(db, remote, tables, self._emit, pull_limit, max_pull_bytes, timeout)
        self._transfers = BlobTransfers(self._session)
        self.attachments = Attachments(self._session, self._transfers, self.collection)
        self._pusher = Pusher(self._session)
        self._drainer = Drainer(self._session, self._pusher)

    @classmethod
    async def open(
        cls,
        db: Database,
        remote: Remote | str,
        *,
        token: str | None = None,
        verify: ssl.SSLContext | bool = True,
        tables: Iterable[Table],
        schema_version: int = 1,
        buckets: Mapping[str, Any] | None = None,
        pull_limit: int | None = None,
        max_pull_bytes: int = 2**30,
        client_id: str | None = None,
        timeout: Duration = 30,
        is_online: Callable[[], bool] = lambda: True,
    ) -> Self:
        """Start syncing `tables` in `db`, and return the client. This makes no request.

        Args:
            db: The local database. The caller closes it.
            remote: The server's URL, or `server.connect(user)` for a server in this process.
            token: With a URL, the token of a key that has the scope `sync`. Its principal is the user.
            verify: With a URL, an `ssl.SSLContext` that trusts a private certificate.
            tables: The tables to sync.
            schema_version: The application's schema version. A higher one unblocks an outdated client.
            buckets: The value, or a list of values, of each bucket column. They are stored; a change causes a reload.
            pull_limit: The maximum changes per page. The default is 1,000 with a URL, and otherwise the server's.
            max_pull_bytes: The maximum total size of one pull. Applying a pull takes about four times its size in
                memory.
            client_id: A UUID for a store that has none yet.
            timeout: The timeout of each request.
            is_online: While this returns False, `sync` does nothing. Call `wake` when it becomes True.

        Raises:
            InvalidRequestError: An argument is invalid, or a newly synced collection already has records.
            BucketUnsetError: `buckets` has a column that is not the bucket of any table.
        """
        numbers = {"schema_version": schema_version, "pull_limit": pull_limit or 1, "max_pull_bytes": max_pull_bytes}
        for name, number in numbers.items():
            if type(number) is not int or number < 1:
                raise InvalidRequestError(f"{name} must be a positive integer, not {truncate_repr(number)}.")
        transport = None
        if isinstance(remote, str):
            remote = transport = create_transport(remote, {"token": token, "timeout": timeout, "verify": verify})
            pull_limit = pull_limit or _CHANGES_PER_REQUEST
        elif token is not None:
            raise InvalidRequestError("token is valid only when remote is a URL.")
        client = cls(
            db, remote, index_by_name(tables), pull_limit, max_pull_bytes, to_seconds(timeout, "timeout"), is_online
        )
        values, id = (
            client._validate_buckets(buckets or {}),
            encode_name(client_id or str(uuid.uuid4()), "client_id", 64),
        )
        await prepare_store(client._session, id.decode())
        await client._adopt_tables()
        await client._session.update_state(partial(client._configure, buckets=values, schema_version=schema_version))
        client._transport = transport
        return client

    async def close(self) -> None:
        """Close the connections to the server. The database stays open, and queued writes stay queued."""
        if self._transport is not None:
            with anyio.CancelScope(shield=True):
                await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _adopt_tables(self) -> None:
        synced_tables = (await self._session.read_state()).tables
        for name in self.tables:
            if name not in synced_tables and (await self.db.collection(name).query(limit=1)).records:
                raise InvalidRequestError(
                    f"{truncate_repr(name)} already has unsynced records, which a pull would delete. "
                    f"Move them to another collection, open the client, and write them through {_OWNER}."
                )
            await get_engine(self.db).protect_collection(name, _OWNER)

    def _configure(
        self, context: ProcedureContext, state: ClientState, buckets: Value, schema_version: int | None = None
    ) -> None:
        tables = {name: table.bucket for name, table in self.tables.items()}
        buckets_changed = any(
            _to_bucket_keys(state.buckets.get(column, selection)) != _to_bucket_keys(selection)
            for column, selection in buckets.items()
        )
        # A table that was omitted from an earlier open has missed changes, like a new table.
        tables_added = state.active_tables is not None and not tables.items() <= state.active_tables.items()
        state.buckets, state.tables, state.active_tables = state.buckets | buckets, state.tables | tables, tables
        if schema_version is not None:
            # The key may belong to the expected user again. If not, the next request blocks the client again.
            if state.block_reason == "identity_changed" or schema_version > state.schema_version:
                state.block_reason = None
            state.schema_version = schema_version
        bucket_count = sum(
            1 if column is None else len(list_bucket_values(state.buckets.get(column))) for column in tables.values()
        )
        if bucket_count > MAX_BUCKETS:
            raise InvalidRequestError(
                f"The tables and buckets select {bucket_count:,} buckets; the maximum is {MAX_BUCKETS}."
            )
        if buckets_changed or tables_added:
            require_reload(context, state)

    @overload
    def collection(self, name: str) -> Collection[Value]: ...
    @overload
    def collection[T](self, name: str, model: type[T]) -> Collection[T]: ...
    def collection(self, name: str, model: type[Any] | None = None) -> Collection[Any]:
        """Return the synced collection `name`. Each write commits locally, together with its outbox entry.

        Args:
            name: One of the client's tables.
            model: The type of the values, as in `Database.collection`.

        Raises:
            UnknownTableError: The client was not opened with this table.
        """
        return Collection(self._replica, create_collection_codec(self._get_table(name).name, model))

    def transaction(self, transaction_id: str | None = None) -> Transaction:
        """Return a transaction that the server applies atomically, as `Database.transaction` does locally.

        Its conditions on synced rows are checked locally, and again by the server.
        """
        return SyncedTransaction(self._replica, self.db.deployment.store_id, transaction_id)

    async def mutate(self, *mutations: Mutation, atomic: bool = False) -> None:
        """Apply and queue mutations that are given in the protocol's format.

        Args:
            mutations: The mutations. `mutation_id` and `hlc` are generated if omitted.
            atomic: Whether the server must apply all of them or none.

        Raises:
            LocalSyncError: A mutation is malformed, inserts an existing row, or is not allowed in its table.
        """
        copies = [
            {"mutation_id": generate_mutation_id(), "columns": {}, **decode(encode(item, "mutation"))}
            for item in mutations
        ]
        try:
            with reject_malformed_request():
                for mutation in copies:
                    check_writable(table := self._get_table(mutation["table"]), mutation["op"])
                    check_mutation(table, mutation)
                    check_key(table, mutation)
        except RefusedRequestError as error:
            raise LocalSyncError(str(error)) from None
        procedure = partial(queue_mutations, mutations=copies, tables=self.tables, atomic=atomic)
        await run_in_commit(self.db, procedure, size=len(pack(copies)))
        await self._emit_write_events()

    async def push_once(self) -> None:
        """Send the first batch of the outbox in one request, and apply its verdicts. On failure it stays queued."""
        async with self._session.lock:
            if (batch := await self._pusher.pin_batch()) and (reply := await self._pusher.send(batch)):
                await self._pusher.reconcile(batch, reply)

    async def pull_once(self) -> bool:
        """Pull one page, and return whether more follow. The changes become visible together, after the last page."""
        async with self._session.lock:
            return await self._session.pull()

    async def sync(self) -> None:
        """Push until the outbox is empty, pull until up to date, then upload attachments. Offline, do nothing.

        Raises:
            RemoteError: The server is unreachable, or a request timed out.
            RefusedRequestError: The server rejected a whole request.
            SyncProtocolError: A reply violates the protocol.
            LocalSyncError: A bucket is unset, or the pull exceeds `max_pull_bytes` or violates a local constraint.
        """
        if self._scheduler.is_online():
            with self._scheduler.run_attempt():
                await self._push_and_pull()

    async def run(self, *, poll: Duration | None = 15) -> None:
        """Sync until cancelled: after local writes, on server changes and `wake`, and with backoff after failures.

        Args:
            poll: The maximum interval between syncs, or None to disable polling.
        """
        await self._scheduler.run(
            self.db, self.sync, self._session.wait_for_changes, math.inf if poll is None else to_seconds(poll, "poll")
        )

    def wake(self) -> None:
        """Make `run` sync now, for example when the network becomes available."""
        self._scheduler.wake()

    async def health(self) -> Health:
        """Return the current sync status, including the last error."""
        return self._scheduler.get_health((await self._session.read_state()).block_reason)

    async def _push_and_pull(self) -> None:
        push_error = None
        # Only a pull tells the client for how long the server recognizes a retry.
        state = await self._session.read_state()
        if state.cursor == "0" and await self._pusher.find_last_with_unknown_outcome(_SAFE_RETRY_US):
            with suppress(RefusedRequestError, LocalSyncError, SyncProtocolError):
                await self.pull_once()
        try:
            async with self._session.lock:
                await self._drainer.drain()
        except (RefusedRequestError, SyncProtocolError) as error:
            push_error = error  # An immediate retry would fail too, and the pull can proceed without the push.
        for _ in range(_MAX_PAGES_PER_SYNC):
            if not await self.pull_once():
                break
        if push_error is not None:
            raise push_error
        if not (await self._session.read_state()).block_reason:
            await self._transfers.upload_pending(self._scheduler.record_error)
            self._scheduler.record_success()

    async def outbox_depth(self) -> int:
        """Return the number of queued mutations."""
        record = await self.db.collection(WRITER[0]).get(WRITER[1])
        return 0 if record is None else int(record.value["depth"])

    async def checkpoint(self) -> Checkpoint:
        """Return the cursor of the last completed pull, and whether the client is blocked."""
        state = await self._session.read_state()
        return Checkpoint(state.cursor, state.schema_version, bool(state.block_reason), state.block_reason)

    async def seed_checkpoint(self, cursor: str) -> None:
        """Make the next pull start from `cursor`, for a store whose rows were loaded by other means."""
        encode_name(cursor, "cursor")

        def set_cursor(context: ProcedureContext, state: ClientState) -> None:
            discard_staged_pages(context, state)
            state.cursor = cursor

        async with self._session.lock:
            await self._session.update_state(set_cursor)

    async def set_bucket(self, buckets: Mapping[str, Any] | None = None, /, **by_column: Any) -> None:
        """Set the value, or list of values, of bucket columns. A change causes a reload, and preserves the outbox.

        Raises:
            BucketUnsetError: A column is not the bucket of any table.
            InvalidRequestError: The tables would select more than 64 buckets in total.
        """
        values = self._validate_buckets({**(buckets or {}), **by_column})
        await self._session.update_state(partial(self._configure, buckets=values))

    async def reset(self, *, discard_outbox: bool = False) -> None:
        """Delete the synced rows and the journals, and clear the stored user and any block.

        Raises:
            LocalSyncError: Writes or uploads are queued, and `discard_outbox` is False.
        """
        async with self._session.lock:
            if not discard_outbox and not await self.outbox_depth():
                await self._transfers.require_no_pending()
            await reset_client(self.db, discard_outbox)
            await self._transfers.release_all()
        self._emit([SyncEvent("LOCAL_CHANGED")])

    async def release_collection(self, name: str) -> None:
        """Stop syncing the collection `name`. Its records become local data that `db.collection(name)` can write.

        Raises:
            LocalSyncError: The collection has queued writes or uploads.
        """
        self.db.collection(name)  # Validates the name.
        async with self._session.lock:
            await self._transfers.require_no_pending(name)
            await release_table(self.db, name)
            self.tables.pop(name, None)

    async def rejections(self, *, include_dismissed: bool = False) -> list[Rejection]:
        """Return the values that the server rejected or lost, and the dead letters, newest first."""
        return [*map(parse_rejection, await self._read_journal(REJECTIONS, include_dismissed))]

    async def dismiss_rejection(self, mutation_id: str) -> bool:
        """Mark the rejection of `mutation_id` as dismissed, and return whether it exists."""
        return await self._dismiss(REJECTIONS, mutation_id)

    async def overwrites(self, *, include_dismissed: bool = False) -> list[Overwrite]:
        """Return the values that other clients overwrote in tables with `journal=True`, newest first."""
        return [*map(parse_overwrite, await self._read_journal(OVERWRITTEN, include_dismissed))]

    async def dismiss_overwrite(self, id: str) -> bool:
        """Mark the overwrite `id` as dismissed, and return whether it exists."""
        return await self._dismiss(OVERWRITTEN, id)

    def events(self) -> Events:
        """Return a subscription to the client's future events. Use it in `async with`, and iterate over it."""
        return Events(self._listeners)

    async def _read_journal(self, name: SystemName, include_dismissed: bool) -> list[Any]:
        where = None if include_dismissed else {"dismissed": False}
        return [record async for record in self.db.collection(name).iterate(where, order_by="-at")]

    async def _dismiss(self, name: SystemName, id: str) -> bool:
        # An entry can hold several rows, and so exceed the size and depth that `Collection.update` accepts.
        def mark_dismissed(context: ProcedureContext) -> ReadPlan[None]:
            yield from context.load([(name, id)])
            if (entry := context.get((name, id))) is not None:
                context.put((name, id), {**entry, "dismissed": True})

        if await self.db.collection(name).get(id) is None:
            return False
        await run_in_commit(self.db, mark_dismissed)
        return True

    def _get_table(self, name: str) -> Table:
        if not isinstance(name, str) or name not in self.tables:
            raise UnknownTableError(
                f"The client does not sync {truncate_repr(name)}. Its tables are {truncate_repr([*self.tables])}."
            )
        return self.tables[name]

    def _validate_buckets(self, buckets: Mapping[str, Any]) -> Value:
        values: Value = decode(encode_value(dict(buckets), "buckets"))
        if unknown := values.keys() - {table.bucket for table in self.tables.values()}:
            raise BucketUnsetError(f"No table has the bucket column {truncate_repr(min(unknown))}.")
        return values

    async def _emit_write_events(self) -> None:
        if self._listeners:
            depth = await self.outbox_depth()
            self._emit([SyncEvent("LOCAL_CHANGED"), SyncEvent("QUEUE_DEPTH", details={"depth": depth})])

    def _emit(self, events: Iterable[SyncEvent]) -> None:
        for event in events:
            if event.type in ("RESET_REQUIRED", "CHECKPOINT_EXPIRED"):
                self._scheduler.record_error(event.type, event.reason or "The client is reloading.")
            for listener in self._listeners:
                listener(event)


def _to_bucket_keys(selection: Any) -> set[bytes]:
    return set(map(encode_sort_key, list_bucket_values(selection)))
