"""`SyncServer`, and the in-process connection to it."""

import time
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Final, Self

import anyio
import cbor2

from feltdb_async.api.database import Database
from feltdb_async.core.encoding.identifiers import encode_name
from feltdb_async.core.encoding.msgpack_codec import pack
from feltdb_async.core.encoding.times import Duration, to_duration_us
from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.core.query.watch import Watch
from feltdb_async.core.transaction.merge import Increment
from feltdb_async.errors import ContractViolationError, CursorExpiredError, InvalidRequestError, UniqueViolationError
from feltdb_async.limits import MAX_PAGE_RECORDS
from feltdb_async.sync.engine_access import get_engine, run_in_commit
from feltdb_async.sync.protocol import DEFAULT_VERDICT_TTL, MAX_MUTATIONS_PER_PUSH, Message, Mutation
from feltdb_async.sync.server.attachments import ServerAttachments
from feltdb_async.sync.server.expiry import expire_history, expire_tombstones, record_activity
from feltdb_async.sync.server.mutation_log import is_recorded
from feltdb_async.sync.server.policy import Policy
from feltdb_async.sync.server.pull import PullHandler, make_signal_response
from feltdb_async.sync.server.push import PushProcedure
from feltdb_async.sync.server.state import LOW_WATER_MARK, Settings
from feltdb_async.sync.server.validation import (
    check_push,
    get_pulled_tables,
    get_pushed_tables,
    is_outdated,
    reject_malformed_request,
)
from feltdb_async.sync.tables import Table, index_by_name
from feltdb_async.work.content import Blob
from feltdb_async.work.content.sources import Source

_REAP_INTERVAL_SECONDS: Final = 600
# Bounds what each waiting client costs a busy server.
_MIN_CHECK_INTERVAL_SECONDS: Final = 0.1


class SyncServer:
    """Serves tables of a store to sync clients. Any number of processes may serve one store.

    Ordinary writes to those collections are pulled by clients too, whichever process makes them.
    """

    def __init__(self, db: Database, settings: Settings) -> None:
        self.db = db
        self.settings = settings
        self._attachments = ServerAttachments(db, settings)
        self._next_reap_time = time.monotonic() + _REAP_INTERVAL_SECONDS

    @classmethod
    async def open(
        cls,
        db: Database,
        *,
        tables: Iterable[Table],
        policy: Policy,
        tombstone_ttl: Duration = timedelta(days=30),
        verdict_ttl: Duration = DEFAULT_VERDICT_TTL,
        max_batch_size: int = 10 * MAX_MUTATIONS_PER_PUSH,
        max_pull_scan: int = 5000,
    ) -> Self:
        """Enable the change index of each table, and return a server once the existing rows can be pulled.

        Args:
            db: The database. The caller closes it.
            tables: The tables to serve.
            policy: The access control policy.
            tombstone_ttl: How long tombstones are retained. A client that is offline for longer reloads.
            verdict_ttl: How long a retried mutation is recognized as a duplicate.
            max_batch_size: The maximum number of mutations, and of conditions, in one push.
            max_pull_scan: The maximum number of changes that one pull examines.

        Raises:
            InvalidRequestError: An argument is invalid.
            ContractUnsupportedError: `db` is an HTTP connection.
        """
        if not isinstance(policy, Policy):
            raise InvalidRequestError(
                f'policy must be a Policy, such as OwnerPolicy("owner_id"), not {truncate_repr(policy)}.'
            )
        for name, value in (("max_batch_size", max_batch_size), ("max_pull_scan", max_pull_scan)):
            if type(value) is not int or not 0 < value <= MAX_PAGE_RECORDS:
                raise InvalidRequestError(
                    f"{name} must be an integer from 1 to {MAX_PAGE_RECORDS:,}, not {truncate_repr(value)}."
                )
        ttls = to_duration_us(tombstone_ttl, "tombstone_ttl"), to_duration_us(verdict_ttl, "verdict_ttl")
        server = cls(db, Settings(index_by_name(tables), policy, max_batch_size, max_pull_scan, *ttls))
        for table in server.settings.tables.values():
            await get_engine(db).enable_change_index(table.name, table.bucket)
        await server._attachments.create_index()
        await server.reap()
        return server

    def connect(self, user: str) -> Connection:
        """Return a `Remote` through which a client in this process syncs as `user`."""
        return Connection(self, encode_name(user, "user", 255).decode())

    async def push(self, user: str, request: Message) -> Message:
        """Apply the mutations in `request` as `user`, and return the reply with their verdicts.

        The server takes ownership of the values in `request`.

        Raises:
            RefusedRequestError: The request is malformed or too large, or writes to an unknown or pull-only table.
        """
        with reject_malformed_request():
            table_names, batch = get_pushed_tables(request), request["batch"]
            if is_outdated(self.settings, request.get("schema_version"), table_names):
                return {"signal": {"type": "RESET_REQUIRED"}}
            check_push(self.settings, request)
        await self._reap_if_due()
        await record_activity(self.db, self.settings, user)
        last_mutation_id = request.get("last_mutation_id")
        is_last_unknown = last_mutation_id is not None and not await is_recorded(self.db, last_mutation_id)
        async with self._attachments.update_references(user, batch["mutations"]):
            reply = await self._commit_mutations(user, batch["mutations"], batch["atomic"])
        return {**reply, "last_mutation_unknown": True} if is_last_unknown else reply

    async def _commit_mutations(
        self, user: str, mutations: Sequence[Mutation], atomic: bool, violating_id: str | None = None
    ) -> Message:
        push = PushProcedure(self.settings, user, mutations, atomic, violating_id)
        try:
            await run_in_commit(self.db, push, user, len(pack(mutations)))
        except (ContractViolationError, UniqueViolationError) as error:
            if violating_id is not None:
                raise
            if atomic or len(mutations) == 1:
                return await self._commit_mutations(user, mutations, atomic, push.find_failing_mutation(error.record))
            # A violation rejects the whole commit. Bisection isolates the failing mutations and preserves order.
            half = len(mutations) // 2
            parts = [await self._commit_mutations(user, part, False) for part in (mutations[:half], mutations[half:])]
            return {"verdicts": parts[0]["verdicts"] + parts[1]["verdicts"]}
        return push.reply

    async def pull(self, user: str, request: Message) -> Message:
        """Return the next page of the changes after the request's cursor that `user` may read.

        Raises:
            RefusedRequestError: The request is malformed, or has an unknown table or an invalid bucket.
        """
        with reject_malformed_request():
            table_names = get_pulled_tables(request)
            if is_outdated(self.settings, request.get("schema_version"), table_names):
                return make_signal_response(request, "RESET_REQUIRED")
            pull = PullHandler(self.settings, user, request)
        await self._reap_if_due()
        await record_activity(self.db, self.settings, user)
        async with self.db.snapshot() as snapshot:
            page = await pull.build_response(snapshot, self.db.deployment.store_id)
        if pull.new_grants:
            await run_in_commit(self.db, pull.record_grants, user)
        return page

    async def wait(self, user: str, request: Message) -> None:
        """Return once the buckets of a pull request have changed past its cursor, or that cursor has expired."""
        with reject_malformed_request():
            table_names = get_pulled_tables(request)
            pull = PullHandler(self.settings, user, request)
        while True:
            async with self.db.snapshot() as snapshot:
                if await pull.has_changes(snapshot, self.db.deployment.store_id):
                    return
            with suppress(CursorExpiredError):
                await get_engine(self.db).wait_for_changes(Watch(snapshot.revision, table_names, [LOW_WATER_MARK]))
            await anyio.sleep(_MIN_CHECK_INTERVAL_SECONDS)

    async def upload(self, user: str, table: str, pk: str, column: str, hash: str, chunks: Source) -> None:
        """Store `chunks` as the blob `hash`, which `column` of the row `pk` in `table` already references.

        Raises:
            NotFoundError: The cell does not contain `hash`, or `user` may not read it.
            ForbiddenError: `user` may not write the cell.
            InvalidRequestError: `column` is not an attachment column, or the bytes do not match `hash`.
        """
        await self._attachments.upload(user, table, pk, column, hash, chunks)

    def download(self, user: str, table: str, pk: str, column: str, hash: str) -> AsyncIterator[bytes]:
        """Iterate over the chunks of the blob `hash`, which `column` of the row `pk` in `table` references.

        Raises:
            NotFoundError: On the first iteration, if the blob is not uploaded or `user` cannot read `hash` there.
        """
        return self._attachments.download(user, table, pk, column, hash)

    async def attach(self, table: str, pk: str, column: str, source: Source) -> Blob:
        """Store `source` as a blob, write its hash into `column` of the row `pk` in one commit, and return the blob.

        Raises:
            InvalidRequestError: `column` is not an attachment column of `table`.
            NotFoundError: The row does not exist.
        """
        return await self._attachments.attach(table, pk, column, source)

    async def reload_clients(self) -> None:
        """Make every client reload. Call it after a policy change, which does not appear as a change to any row."""
        await self.db.collection(LOW_WATER_MARK[0]).upsert(LOW_WATER_MARK[1], {"epoch": Increment(1)})

    async def reap(self, everything: bool = False) -> None:
        """Remove expired tombstones and grants, and unreferenced blobs. Pushes and pulls call this periodically.

        Args:
            everything: Remove all tombstones, regardless of `tombstone_ttl`.
        """
        await self._attachments.release_unreferenced()
        _, now_us = await get_engine(self.db).get_position()
        await expire_tombstones(self.db, now_us if everything else now_us - self.settings.tombstone_ttl_us)
        await expire_history(self.db, self.settings, now_us)

    async def _reap_if_due(self) -> None:
        if time.monotonic() >= self._next_reap_time:
            self._next_reap_time = time.monotonic() + _REAP_INTERVAL_SECONDS
            await self.reap()


class Connection:
    """One user's connection to a server in the same process. Messages are copied, so no value is shared."""

    def __init__(self, server: SyncServer, user: str) -> None:
        self.server = server
        self.user = user

    async def push(self, request: Message) -> Message:
        return _copy_message(await self.server.push(self.user, _copy_message(request)))

    async def pull(self, request: Message) -> Message:
        return _copy_message(await self.server.pull(self.user, _copy_message(request)))

    async def wait(self, request: Message) -> None:
        await self.server.wait(self.user, _copy_message(request))

    async def upload(self, table: str, pk: str, column: str, hash: str, chunks: Source) -> None:
        await self.server.upload(self.user, table, pk, column, hash, chunks)

    def download(self, table: str, pk: str, column: str, hash: str) -> AsyncIterator[bytes]:
        return self.server.download(self.user, table, pk, column, hash)


def _copy_message(message: Message) -> Message:
    copied: Message = cbor2.loads(cbor2.dumps(message))
    return copied
