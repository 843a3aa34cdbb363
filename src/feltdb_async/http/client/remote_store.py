"""The `Store` of `open_db("http://...")`. Each method sends one call of `server.calls.CALLS`, or a commit."""

import os
from collections.abc import Awaitable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Final, NoReturn, override

import anyio
import cbor2

from feltdb_async.api.capabilities import Deployment, parse_capabilities
from feltdb_async.api.database import Database
from feltdb_async.api.targets import Connector
from feltdb_async.core.encoding.field_paths import SortTerm
from feltdb_async.core.encoding.values import decode
from feltdb_async.core.maintenance.verify import Verification
from feltdb_async.core.query.feed import FeedPage
from feltdb_async.core.query.query import CountResult, Index, Query, QueryResult
from feltdb_async.core.query.watch import Watch
from feltdb_async.core.read_plan import RangeCursor
from feltdb_async.core.schema.contracts import Contract
from feltdb_async.core.schema.keys import FORMAT_VERSION, METADATA
from feltdb_async.core.schema.rows import Row
from feltdb_async.core.transaction.history import StoredVersion
from feltdb_async.core.transaction.request import Outcome, Request
from feltdb_async.core.transaction.wait_queue import Scope
from feltdb_async.engine.driver import make_closed_error
from feltdb_async.engine.event_loop import get_running_loop
from feltdb_async.engine.lifecycle import make_wrong_loop_error
from feltdb_async.engine.read_only import reject_write
from feltdb_async.errors import FeltDBError, ServiceUnavailableError, SnapshotExpiredError
from feltdb_async.http.client.batcher import Batcher
from feltdb_async.http.client.shared_poll import SharedPoll
from feltdb_async.http.client.sync_remote import SyncRemote
from feltdb_async.http.client.transport import STORE_HEADER, AttemptState, HttpTransport
from feltdb_async.http.client.writer import RemoteWriter
from feltdb_async.http.protocol import results
from feltdb_async.http.protocol.codec import (
    EXTERNAL_FIELDS_PREFERENCE,
    SPLIT_PREFERENCE,
    make_outcome_unknown_error,
    parse_error,
)
from feltdb_async.http.protocol.transactions import serialize_where

_MAX_CONCURRENT_QUERY_BATCHES: Final = 4
_MAX_SLOW_CALLS: Final = 64


class _RemoteReads:
    def __init__(self, client: RemoteStore, snapshot_id: str | None) -> None:
        self._client = client
        self._snapshot_id = snapshot_id

    def _send_call(self, name: str, *arguments: Any, is_point_read: bool = True) -> Awaitable[Any]:
        return self._client.call_batched([self._snapshot_id, name, *arguments], is_point_read)

    async def get(self, key: bytes) -> Row | None:
        return results.parse_row(await self._send_call("get", key))

    async def get_many(self, keys: Sequence[bytes]) -> list[Row | None]:
        return [*map(results.parse_row, await self._send_call("get_many", keys))]

    async def find(self, query: Query) -> QueryResult:
        return results.parse_query_result(await self._send_call("find", *_serialize_query(query), is_point_read=False))

    async def count(self, query: Query) -> CountResult:
        count, ids, first_expiry = await self._send_call("count", *_serialize_query(query), is_point_read=False)
        return CountResult(count=count, ids=ids, first_expiry=first_expiry and tuple(first_expiry))

    async def list_collections(self) -> list[str]:
        return [*await self._send_call("collections")]

    async def read_history(self, key: bytes) -> list[StoredVersion]:
        return [*map(results.parse_version, await self._send_call("history", key, is_point_read=False))]

    async def list_indexes(self, collection: str) -> list[Index]:
        return [*map(results.parse_index, await self._send_call("indexes", collection))]

    async def get_contract(self) -> Contract | None:
        fields = await self._send_call("contract")
        return None if fields is None else Contract.from_dict(fields)

    async def find_duplicate_outcome(self, transaction_id: str, digest: bytes) -> Outcome | None:
        fields = await self._send_call("repeat", transaction_id, digest)
        return None if fields is None else results.parse_outcome(fields)


class _RemoteSnapshot(_RemoteReads):
    def __init__(self, client: RemoteStore, id: str, revision: int, now_us: int, epoch: int | None = None) -> None:
        super().__init__(client, id)
        self.revision = revision
        self.now_us = now_us
        self.epoch = epoch
        self._is_released = False

    def _send_call(self, name: str, *arguments: Any, is_point_read: bool = True) -> Awaitable[Any]:
        self._client.check_usable()
        if self._is_released:
            raise SnapshotExpiredError("The snapshot is closed. Read it inside its `async with` block.")
        return super()._send_call(name, *arguments, is_point_read=is_point_read)

    async def read_entries(self, cursor: RangeCursor) -> list[tuple[bytes, bytes]]:
        arguments = [cursor.start, cursor.stop, cursor.reverse, cursor.batch_size.count]
        if self._client.format_version > 2:  # An older server takes no format version.
            arguments.append(FORMAT_VERSION)
        if cursor.start == METADATA:  # The server first checks the whole store, which can outlast the timeout.
            response = await self._client.call_unbatched([self._snapshot_id, "entries", *arguments], extra_timeout=None)
        else:
            response = await self._send_call("entries", *arguments, is_point_read=False)
        pairs, cursor.start, cursor.stop, cursor.batch_size.count = response
        return [(key, value) for key, value in pairs]

    def release(self) -> None:
        if not self._is_released:
            self._is_released = True
            self._client.send_nowait([self._snapshot_id, "release"])


class RemoteStore(_RemoteReads):
    principal: str | None
    format_version: int
    _writer: RemoteWriter

    def __init__(self, transport: HttpTransport) -> None:
        super().__init__(self, None)
        self.transport = transport
        self._loop = get_running_loop()
        self._process_id = os.getpid()
        self._is_open = True
        self._reads = Batcher(self._loop, partial(transport.post, "/v1/calls"))
        # A query may be a long scan, and must not delay point reads.
        self._queries = Batcher(
            self._loop, partial(transport.post, "/v1/calls"), max_concurrency=_MAX_CONCURRENT_QUERY_BATCHES
        )
        self._writes = Batcher(self._loop, partial(transport.post, "/v1/batch"), keep_order=True)
        self._unbatched_call_scopes: set[anyio.CancelScope] = set()
        self._slow_call_semaphore = anyio.Semaphore(_MAX_SLOW_CALLS)
        self._filtered_poll = SharedPoll(self._loop, self._read_changes, self.get_many)
        self._unfiltered_poll = SharedPoll(self._loop, self._read_changes, self.get_many)

    async def perform_handshake(self) -> Database:
        """Read the server's deployment, capabilities and clock, and return a `Database` for this store."""
        deployment, capabilities, self.principal, now_us = await self.call_unbatched([None, "hello"], at_most_once=True)
        self.transport.headers["Prefer"] = f"{SPLIT_PREFERENCE}, {EXTERNAL_FIELDS_PREFERENCE}"
        self.transport.headers[STORE_HEADER] = store_id = deployment["store_id"]
        self._writer = RemoteWriter(self._writes, self, store_id, now_us)
        capabilities |= {"shared": True, "authorization": True}
        self.format_version = deployment["format_version"]
        remote_deployment = Deployment(
            "remote", "http", self.transport.location, "shared", store_id, self.format_version
        )
        return Database(self, remote_deployment, parse_capabilities(capabilities))

    def check_usable(self) -> None:
        if not self._is_open or os.getpid() != self._process_id:
            raise make_closed_error()
        if not self._loop.is_current():
            raise make_wrong_loop_error()

    async def call_batched(self, call: list[Any], is_point_read: bool) -> Any:
        """Send a read in a batch with concurrent ones, and return its result."""
        self.check_usable()
        batcher = self._reads if is_point_read else self._queries
        result, _ = await batcher.submit(call)
        while result is None:
            self.check_usable()
            result, _ = await batcher.submit(call, is_resend=True)
        if result is False:  # The server found it too slow or too large to share a request.
            async with self._slow_call_semaphore:
                return await self.call_unbatched(call)
        if isinstance(result, FeltDBError):
            raise _to_read_error(result)
        return result[0]

    def send_nowait(self, call: list[Any]) -> None:
        """Send a call without awaiting it. Use it only to release something that the server would expire anyway."""
        with suppress(FeltDBError):
            self.check_usable()
            self._reads.add(call)

    async def call_unbatched(
        self, call: list[Any], extra_timeout: float | None = 0, at_most_once: bool = False, is_write: bool = False
    ) -> Any:
        """Send a call in its own request, so that it delays no other. See `HttpTransport.post` for the options."""
        self.check_usable()
        attempts = AttemptState()
        with anyio.CancelScope() as scope:
            self._unbatched_call_scopes.add(scope)
            try:
                (result,) = await self.transport.post(
                    "/v1/calls", cbor2.dumps([call]), attempts, extra_timeout, at_most_once
                )
                if isinstance(result, dict):
                    raise parse_error(result)
                return result[0]
            except FeltDBError as error:
                if is_write and attempts.has_lost_response:
                    raise make_outcome_unknown_error(None, error) from error
                if not is_write and error.committed == "unknown":
                    raise _to_read_error(error) from error
                raise
            finally:
                self._unbatched_call_scopes.discard(scope)
        raise make_outcome_unknown_error(None, make_closed_error()) if is_write else make_closed_error()

    async def call_once(self, name: str, *arguments: Any) -> Any:
        """Send a call that is not idempotent. It is not retried once it may have reached the server."""
        return await self.call_unbatched(
            [None, name, *arguments], at_most_once=True, is_write=not name.startswith("list")
        )

    async def _send_admin_call(self, name: str, *arguments: Any) -> Any:
        return await self.call_unbatched([None, name, *arguments], extra_timeout=None, is_write=True)

    def commit(self, request: Request) -> Awaitable[Outcome]:
        self.check_usable()
        return self._writer.commit(request)

    async def open_snapshot(self, max_age_us: int) -> _RemoteSnapshot:
        include_epoch = [True] if self.format_version > 2 else []  # An older server rejects the argument.
        id, revision, now_us, *epoch = await self._send_call("snapshot", max_age_us, *include_epoch)
        return _RemoteSnapshot(self, id, revision, now_us, *epoch)

    async def get_position(self) -> tuple[int, int]:
        revision, now_us = await self._send_call("position")
        return revision, now_us

    async def read_changes(self, since: int, collections: Collection[str] | None) -> FeedPage:
        return await self._read_changes(since, collections, 0.0)

    async def _read_changes(self, since: int, collections: Collection[str] | None, wait_seconds: float) -> FeedPage:
        names = None if collections is None else [*collections]
        call = [None, "changes", min(since, 2**63 - 1), names, wait_seconds]
        response = (
            self.call_unbatched(call, wait_seconds) if wait_seconds else self.call_batched(call, is_point_read=False)
        )
        return results.parse_feed_page(await response)

    async def wait_for_changes(self, watch: Watch) -> FeedPage:
        self.check_usable()
        poll = self._unfiltered_poll if watch.collections is None else self._filtered_poll
        return await poll.wait_for_changes(watch)

    async def add_reservation(self, reservation_id: str, scope: Scope, lease_us: int) -> bool:
        return bool(await self._send_call("claim", reservation_id, scope, lease_us))

    def cancel_reservation(self, reservation_id: str) -> None:
        self.send_nowait([None, "withdraw", reservation_id])

    async def create_index(self, collection: str, terms: tuple[SortTerm, ...], unique: bool) -> None:
        await self._send_admin_call("create_index", collection, terms, unique)

    async def drop_index(self, collection: str, terms: tuple[SortTerm, ...]) -> bool:
        # A retry would report that the index did not exist.
        return bool(
            await self.call_unbatched(
                [None, "drop_index", collection, terms], extra_timeout=None, at_most_once=True, is_write=True
            )
        )

    async def apply_contract(self, contract: Contract) -> None:
        await self._send_admin_call("apply_contract", contract.as_dict())

    async def purge(self, key: bytes) -> None:
        await self.call_once("purge", key)

    async def verify(self) -> Verification:
        return results.parse_verification(await self.call_unbatched([None, "verify"], extra_timeout=None))

    async def compact(self) -> None:
        await self.call_unbatched([None, "compact"], extra_timeout=None)

    async def reset_time(self) -> int:
        return int(await self.call_unbatched([None, "reset_time"], extra_timeout=None))

    async def get_size(self) -> int | None:
        size: int | None = await self._send_call("size")
        return size

    async def close(self) -> None:
        if not self._is_open or os.getpid() != self._process_id:
            return
        self.check_usable()
        self._is_open = False
        for scope in self._unbatched_call_scopes:
            scope.cancel()
        with anyio.CancelScope(shield=True):
            await self._writes.drain()
            with anyio.move_on_after(1):
                await self._reads.drain()
                await self._queries.drain()
            await self.transport.close()


class ReadOnlyRemoteStore(RemoteStore):
    """Rejects every write locally, even if the key's scopes allow it."""

    @override
    async def call_unbatched(
        self, call: list[Any], extra_timeout: float | None = 0, at_most_once: bool = False, is_write: bool = False
    ) -> Any:
        if is_write:
            self._reject_write()
        return await super().call_unbatched(call, extra_timeout, at_most_once)

    @override
    async def call_batched(self, call: list[Any], is_point_read: bool) -> Any:
        if call[1] == "repeat":  # A call with a transaction id is a write, even if it is a duplicate.
            self._reject_write()
        return await super().call_batched(call, is_point_read)

    @override
    def commit(self, request: Request) -> NoReturn:
        self._reject_write()

    @override
    async def add_reservation(self, reservation_id: str, scope: Scope, lease_us: int) -> NoReturn:
        self._reject_write()

    @override
    async def compact(self) -> NoReturn:
        self._reject_write()

    @override
    async def reset_time(self) -> NoReturn:
        self._reject_write()

    def _reject_write(self) -> NoReturn:
        self.check_usable()
        reject_write()


class HttpConnector(Connector):
    """The URL and connection options of a server."""

    def __init__(self, url: str, token: str, timeout: float, retries: int, verify: Any) -> None:
        self._create_transport = partial(HttpTransport, url, token, timeout, retries, verify)

    async def connect(self) -> Database:
        return await self._connect_client(RemoteStore(self._create_transport()))

    async def connect_read_only(self) -> Database:
        return await self._connect_client(ReadOnlyRemoteStore(self._create_transport()))

    async def _connect_client(self, client: RemoteStore) -> Database:
        try:
            return await client.perform_handshake()
        except BaseException:
            await client.close()
            raise

    def sync_remote(self) -> SyncRemote:
        return SyncRemote(self._create_transport())


def _to_read_error(error: FeltDBError) -> FeltDBError:
    """Convert an unknown outcome into `ServiceUnavailableError`, since the client knows that the call was a read."""
    if error.committed != "unknown":
        return error
    unavailable = ServiceUnavailableError(str(error))
    unavailable.request_id = error.request_id
    return unavailable


def _serialize_query(query: Query) -> list[Any]:
    staged = [[id, row and [row[0], row[1], decode(row[2])]] for id, row in query.staged.items()]
    options = [query.order, query.reverse, query.limit, query.after, query.without_values]
    return [query.collection, serialize_where(query.where), *options, staged]
