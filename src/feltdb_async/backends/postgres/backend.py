"""A store in a PostgreSQL database, which many hosts can share.

A handle has at most six connections, however many tasks and snapshots use it. Each has one job, so that none
waits for another's: writes, point reads, views (two), listening, and maintenance.
"""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from typing import Final

import anyio
from psycopg.pq.abc import PGresult

from feltdb_async.backends.base import Access, AsyncBackend, AsyncView
from feltdb_async.backends.postgres import wire
from feltdb_async.backends.postgres.address import Address, parse_address
from feltdb_async.backends.postgres.errors import retry_on_disconnect, translate_errors
from feltdb_async.backends.postgres.listener import Listener
from feltdb_async.backends.postgres.schema import ENTRIES_TABLE, WRITERS_TABLE, Schema
from feltdb_async.backends.postgres.server import Server
from feltdb_async.backends.postgres.views import ViewPool
from feltdb_async.backends.postgres.wire import Statement
from feltdb_async.backends.postgres.writer import BatchCallback, Writer
from feltdb_async.errors import DatabaseClosedError, InvalidRequestError, JournalCorruptionError

_MAX_TIMEOUT_SECONDS: Final = 24 * 3600
# The server sends nothing while it scans a whole table.
_MAINTENANCE_RESPONSE_TIMEOUT: Final = 3600

_SIZE: Final = """
    SELECT sum(pg_total_relation_size(oid))::bigint FROM pg_class
    WHERE relnamespace = '{schema}'::regnamespace AND relkind = 'r'"""
_CHECK: Final = (
    "BEGIN ISOLATION LEVEL REPEATABLE READ",
    "SET LOCAL statement_timeout = 0",
    "SET LOCAL enable_seqscan = off",
    "SET LOCAL enable_sort = off",
    # Count the rows through the index, reading every value, and then by a sequential scan.
    f"SELECT count(sha256(value)) FROM (SELECT value FROM {ENTRIES_TABLE} ORDER BY key OFFSET 0) AS in_order",
    "SET LOCAL enable_seqscan = on",
    "SET LOCAL enable_indexscan = off",
    f"SELECT count(*) FROM {ENTRIES_TABLE}",
    "COMMIT",
)


class _Session:
    """The state of an open backend."""

    def __init__(self, address: Address, schema: Schema, timeout: float) -> None:
        self.server = server = Server(address, timeout)
        self.read_slot = server.create_slot()
        self.maintenance_slot = server.create_slot(_MAINTENANCE_RESPONSE_TIMEOUT, lock_timeout=timeout)
        self.maintenance_lock = anyio.Lock()
        self.writer = Writer(server, schema)
        self.views = ViewPool(server, schema, address.location)
        self.listener = Listener(server.create_slot(tcp_user_timeout=timeout), schema)


class Postgres(AsyncBackend):
    """A store in one schema of a PostgreSQL database.

    Args:
        url: A libpq URL, with an optional `store=name` among its options.
        timeout: The seconds for which a writer may be idle while it holds the write lock, and a call may try to
            reconnect. From 0.01 to 86,400.

    Raises:
        InvalidRequestError: `url` is malformed, or `timeout` is out of range.
    """

    name = "postgres"
    durable = True
    networked = True
    # A server lock is silently released when its connection is lost, so it cannot guarantee exclusive access.
    access_modes = ("shared",)
    # Each view is a cursor, which takes memory on the server.
    max_views = 1024

    def __init__(self, url: str, *, timeout: float = 30) -> None:
        self._address = parse_address(url)
        if type(timeout) not in (int, float) or not 0.01 <= timeout <= _MAX_TIMEOUT_SECONDS:
            raise InvalidRequestError(
                f"timeout must be a number of seconds from 0.01 to {_MAX_TIMEOUT_SECONDS}, not {timeout!r}."
            )
        self.location = self._address.location
        self._timeout = timeout
        self._schema = Schema(self._address.store)
        self._session: _Session | None = None

    def __repr__(self) -> str:
        return f"Postgres({self.location!r})"

    def get_epoch(self) -> int:
        return self._require_open().server.epoch

    async def open(self, access: Access) -> None:
        session = _Session(self._address, self._schema, self._timeout)
        try:
            with translate_errors("open", self.location):
                await self._schema.create_or_validate(await session.writer.slot.get_connection(), self.location)
        except BaseException:
            session.server.close()
            raise
        self._session = session

    async def is_missing(self) -> bool:
        with closing(Server(self._address, self._timeout)) as server, translate_errors("open", self.location):
            return await self._schema.is_missing(await server.create_slot().get_connection())

    async def close(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.server.close()

    async def view(self) -> AsyncView:
        self._require_open().listener.disconnect_if_idle()
        return await self._run_read(lambda: self._require_open().views.open())

    async def turn(self, decide: BatchCallback) -> None:
        with translate_errors("write to", self.location, writing=True):
            await self._require_open().writer.write(decide)

    async def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        result = await self._run_query(Statement(self._schema.get, [wire.pack_array(keys)]))
        return [*map(dict(wire.get_pairs(result)).get, keys)]

    async def changed(self) -> None:
        with translate_errors("listen to", self.location):
            await self._require_open().listener.wait_for_commit()

    async def compact(self) -> None:
        # Not VACUUM FULL, which would stop every host's reads.
        await self._run_maintenance("compact", [f"VACUUM {ENTRIES_TABLE}, {WRITERS_TABLE}"])

    async def check(self) -> None:
        indexed_count, stored_count = map(wire.get_integer, await self._run_maintenance("check", _CHECK))
        if indexed_count != stored_count:
            raise JournalCorruptionError(
                f"The store at {self.location} has {stored_count} entries, but its index finds {indexed_count}. "
                "Run REINDEX on its schema, or restore it from a backup."
            )

    async def size(self) -> int:
        return wire.get_integer(await self._run_query(Statement(self._schema.format_sql(_SIZE))))

    async def _run_query(self, statement: Statement) -> PGresult:
        async def attempt() -> list[PGresult]:
            return await (await self._require_open().read_slot.get_connection()).run(statement)

        return (await self._run_read(attempt))[0]

    async def _run_read[T](self, attempt: Callable[[], Awaitable[T]]) -> T:
        with translate_errors("read", self.location):
            return await retry_on_disconnect(attempt, self._timeout)

    async def _run_maintenance(self, action: str, steps: Sequence[str]) -> list[PGresult]:
        session = self._require_open()
        async with session.maintenance_lock:
            try:
                with translate_errors(action, self.location):
                    connection = await retry_on_disconnect(session.maintenance_slot.get_connection, self._timeout)
                    return await connection.run(*(Statement(self._schema.format_sql(step)) for step in steps))
            finally:
                session.maintenance_slot.disconnect()

    def _require_open(self) -> _Session:
        if self._session is None:
            raise DatabaseClosedError(f"The store at {self.location} is closed. Open it again with open_db.")
        return self._session
