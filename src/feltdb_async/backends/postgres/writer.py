"""A write transaction under the store's advisory lock, in two round trips.

The first takes the lock, then reads the server's status and the keys. The second writes, notifies and commits.

A commit also stores its sequence number in this handle's row of `writers`. If the response is lost, the handle
reconnects, takes the lock, which proves that the old transaction has ended, and reads that row. `pg_xact_status` is no
substitute: after a crash, the id of a transaction that wrote no log record is given to another.

A commit can be visible before a synchronous standby has it, after a restart or a cancelled wait. So no outcome is
reported from reads alone. The look-up above, and a transaction with an empty batch, such as a duplicate, write to
`writers` too. Their commit waits for the standby, which then has every earlier commit as well.

The server ends a session that is idle while it holds the lock. That timer does not run while a message is partly sent
or a response partly read, so a writer whose wait for the lock timed out ends such a session itself.
"""

import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import Final

from psycopg.pq.abc import PGresult

from feltdb_async.backends.base import AsyncView, Batch
from feltdb_async.backends.postgres import wire
from feltdb_async.backends.postgres.connection import Connection
from feltdb_async.backends.postgres.errors import ConnectionLostError, StatementError, retry_on_disconnect
from feltdb_async.backends.postgres.schema import (
    COMMIT,
    ENTRIES_TABLE,
    LOCK_CLASS,
    SEQUENCE_COLUMN,
    WRITERS_TABLE,
    Schema,
)
from feltdb_async.backends.postgres.server import READ_STATUS, Server, Status
from feltdb_async.backends.postgres.wire import Statement
from feltdb_async.errors import CommitOutcomeUnknownError

_STATEMENT_BYTES: Final = 4 * 1024 * 1024
_MARK_RETENTION_SECONDS: Final = 24 * 3600
_READ_ONLY_TRANSACTION: Final = "25006"

# Every level but "off" flushes, and one that also waits for a standby is the owner's choice. The level is set in each
# transaction, so that durability depends on no session state.
_LOCK: Final = f"""
    SELECT pg_advisory_xact_lock({LOCK_CLASS}, '{{schema}}'::regnamespace::integer),
        CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END"""
_EVICT: Final = f"""
    SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND granted AND datname = current_database() AND usename = current_user
        AND (classid, objid, objsubid) = ({LOCK_CLASS}, '{{schema}}'::regnamespace::oid, 2)
        AND wait_event_type = 'Client' AND state_change < clock_timestamp() - $1::text::interval"""
_SCAN: Final = f"SELECT key, value FROM {ENTRIES_TABLE} WHERE key >= $1 AND key < $2 ORDER BY key %s LIMIT $3"
_PUT: Final = f"""
    INSERT INTO {ENTRIES_TABLE} SELECT * FROM unnest($1::bytea[], $2::bytea[])
    ON CONFLICT (key) DO UPDATE SET value = excluded.value"""
_DELETE: Final = f"DELETE FROM {ENTRIES_TABLE} WHERE key = ANY ($1::bytea[])"
_WRITE_MARK_AND_NOTIFY: Final = f"""
    INSERT INTO {WRITERS_TABLE} VALUES ($1, $2, clock_timestamp())
    ON CONFLICT (id) DO UPDATE SET {SEQUENCE_COLUMN} = excluded.{SEQUENCE_COLUMN}, at = excluded.at
    RETURNING pg_notify($3, '')"""
_TOUCH_MARK: Final = f"UPDATE {WRITERS_TABLE} SET at = clock_timestamp() WHERE id = $1 RETURNING {SEQUENCE_COLUMN}"
_DELETE_OLD_MARKS: Final = f"DELETE FROM {WRITERS_TABLE} WHERE at < now() - interval '{_MARK_RETENTION_SECONDS} s'"

type BatchCallback = Callable[[AsyncView], Awaitable[Batch]]


class Writer:
    def __init__(self, server: Server, schema: Schema) -> None:
        self._server = server
        self._schema = schema
        # A writer outwaits one that hangs, and its lock timeout comes before its response timeout.
        timeouts = {"idle_in_transaction_session_timeout": server.timeout, "lock_timeout": 1.5 * server.timeout}
        self.slot = server.create_slot(**timeouts)
        self._id = os.urandom(16)
        self._sequence_number = 0
        self._last_attempt_failed = False

    async def write(self, decide: BatchCallback) -> None:
        """Store the batch of `decide`. After `ConnectionLostError` or `StatementError`, it is not stored."""
        try:
            await self._run_transaction(partial(self._write_batch, decide))
        except StatementError as error:
            if error.sqlstate != _READ_ONLY_TRANSACTION:
                raise
            # After a switchover, a new connection leads to the new primary.
            await self._run_transaction(partial(self._write_batch, decide))

    async def _run_transaction[T](self, body: Callable[[_TransactionView], Awaitable[T]]) -> T:
        async def attempt() -> T:
            sql, timeout = self._schema.format_sql, self._server.timeout
            evict = [Statement(sql(_EVICT), [b"%f s" % timeout])] if self._last_attempt_failed else []
            self._last_attempt_failed = True
            try:
                connection = await self.slot.get_connection()
                prologue = [*connection.begin, *evict, Statement(sql(_LOCK), ()), READ_STATUS]
                result = await body(_TransactionView(self._server, connection, self._schema, prologue))
            except BaseException:
                self.slot.disconnect()  # This rolls back, without waiting.
                raise
            self._last_attempt_failed = False
            return result

        return await retry_on_disconnect(attempt, self._server.timeout)

    async def _write_batch(self, decide: BatchCallback, view: _TransactionView) -> None:
        batch = await decide(view)
        # The lock must be held before the commit is sent, or taking it later would prove nothing.
        status = await view.get_status()
        if not batch and not status.has_synchronous_standby:
            await view.run(COMMIT)
            return
        self._sequence_number += 1
        try:
            await view.run(*self._iter_statements(batch), COMMIT)
        except ConnectionLostError:
            if not await self._was_committed(status.now):
                raise

    def _iter_statements(self, batch: Batch) -> Iterator[Statement]:
        sql = self._schema.format_sql
        for chunk in _split_batch(batch):
            if puts := {key: value for key, value in chunk.items() if value is not None}:
                yield Statement(sql(_PUT), [wire.pack_array([*puts]), wire.pack_array([*puts.values()])])
            if len(puts) < len(chunk):
                yield Statement(sql(_DELETE), [wire.pack_array([key for key in chunk if key not in puts])])
        if self._sequence_number == 1:
            yield Statement(sql(_DELETE_OLD_MARKS))
        yield Statement(sql(_WRITE_MARK_AND_NOTIFY), [self._id, self._sequence_number.to_bytes(8), self._schema.name])

    async def _was_committed(self, start_time: float) -> bool:
        async def look_up(view: _TransactionView) -> bool | None:
            [mark] = await view.run(Statement(self._schema.format_sql(_TOUCH_MARK), [self._id]), COMMIT)
            if mark.ntuples and wire.get_integer(mark) == self._sequence_number:
                return True
            may_be_deleted = await view.now() - start_time >= _MARK_RETENTION_SECONDS
            return None if may_be_deleted else False

        cause = None
        try:
            if (is_committed := await self._run_transaction(look_up)) is not None:
                return is_committed
        except (ConnectionLostError, StatementError) as error:
            cause = error
        raise CommitOutcomeUnknownError(
            f"A commit was not confirmed within timeout={self._server.timeout:g} s: the server is unreachable, or its "
            "synchronous standby is. Repeat the write under the same transaction id."
        ) from cause


class _TransactionView(AsyncView):
    """The prologue, which starts the transaction and ends with `READ_STATUS`, is sent with the first read."""

    def __init__(self, server: Server, connection: Connection, schema: Schema, prologue: list[Statement]) -> None:
        self._server = server
        self._connection = connection
        self._schema = schema
        self._prologue = prologue
        self._status: Status | None = None

    async def run(self, *statements: Statement) -> list[PGresult]:
        if self._status is not None:
            return await self._connection.run(*statements)
        results = await self._connection.run(*self._prologue, *statements)
        # BEGIN is the only statement of the prologue that returns no rows.
        prologue_result_count = len(self._prologue) - 1
        self._status = self._server.parse_status(results[prologue_result_count - 1], self._connection)
        return results[prologue_result_count:]

    async def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        [result] = await self.run(Statement(self._schema.get, [wire.pack_array(keys)]))
        return [*map(dict(wire.get_pairs(result)).get, keys)]

    async def scan(self, start: bytes, stop: bytes, limit: int, reverse: bool) -> list[tuple[bytes, bytes]]:
        sql = self._schema.format_sql(_SCAN % ("DESC" if reverse else "ASC"))
        [result] = await self.run(Statement(sql, [start, stop, limit.to_bytes(8)]))
        return wire.get_pairs(result)

    async def now(self) -> float:
        return (await self.get_status()).now

    async def get_status(self) -> Status:
        if self._status is None:
            await self.run()
        assert self._status is not None
        return self._status


def _split_batch(batch: Batch) -> Iterator[Batch]:
    """The server accepts no message over 1 GB."""
    chunk: Batch = {}
    size = 0
    for key, value in batch.items():
        if size >= _STATEMENT_BYTES:
            yield chunk
            chunk, size = {}, 0
        chunk[key] = value
        size += len(key) + len(value or b"")
    yield chunk
