"""The connections of one handle to its server, which are opened on demand and reopened when they are lost.

Invariants:

- All open connections lead to one run of one server. When a connection finds another, after a restart or a failover,
  the rest are closed and `Server.epoch` changes. So a handle never writes to one host and reads from another.
- Behind a pooler nothing is left in a server session: settings are local to each transaction, and no statement is
  prepared. The session belongs to other clients between our transactions.
"""

import os
import re
from collections.abc import Mapping
from typing import Final, NamedTuple

import anyio
import psycopg
from psycopg import pq
from psycopg.abc import ConnDict
from psycopg.conninfo import conninfo_attempts, make_conninfo, timeout_from_conninfo
from psycopg.pq.abc import PGresult

from feltdb_async.backends.postgres import wire
from feltdb_async.backends.postgres.address import Address
from feltdb_async.backends.postgres.connection import Connection
from feltdb_async.backends.postgres.errors import ConnectionLostError
from feltdb_async.backends.postgres.wire import Statement

READ_STATUS: Final = Statement(
    b"""SELECT pg_catalog.date_part('epoch', pg_catalog.clock_timestamp()), pg_catalog.pg_postmaster_start_time(),
        pg_catalog.current_setting('synchronous_standby_names') <> '', pg_catalog.pg_backend_pid()""",
    (),
)
"""Its result goes to `Server.parse_status`."""

_CONNECTION_DEFAULTS: Final = {
    "fallback_application_name": "feltdb_async",
    "keepalives_idle": "30",
    "keepalives_interval": "10",
}
_SETTINGS: Final = {
    "search_path": "pg_catalog",
    "default_transaction_isolation": "read committed",
    "client_min_messages": "warning",
    # Plans are made once, perhaps while the table is empty, and must still suit it when it is large.
    "plan_cache_mode": "force_generic_plan",
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_sort": "off",
    "jit": "off",
    "max_parallel_workers_per_gather": "0",
    "statement_timeout": "0",
    "transaction_timeout": "0",
    "lock_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    "tcp_keepalives_idle": "30",
    "tcp_keepalives_interval": "10",
}
# Not every version of the server has every setting.
_APPLY_SETTINGS: Final = b"""
    SELECT pg_catalog.count(pg_catalog.set_config(name, pg_catalog.convert_from(value, 'UTF8'), $3))
    FROM ROWS FROM (pg_catalog.unnest($1::bytea[]), pg_catalog.unnest($2::bytea[])) AS settings (key, value),
        pg_catalog.convert_from(key, 'UTF8') AS name
    WHERE pg_catalog.current_setting(name, true) IS NOT NULL"""
_NEEDS_NO_LOOKUP: Final = re.compile(r"[0-9.]*|/[^,]*")


class Status(NamedTuple):
    now: float
    """The server's clock, in seconds since the epoch."""
    has_synchronous_standby: bool
    pid: int


class Server:
    def __init__(self, address: Address, timeout: float) -> None:
        self.epoch = 0
        """The server's start time in microseconds, on which all handles agree, or 0 before the first connection."""
        self.timeout = timeout
        host = address.parameters.get("host") or os.environ.get("PGHOST", "")
        self._needs_lookup = not _NEEDS_NO_LOOKUP.fullmatch(host)
        # A standby would serve an old state. So would a former primary, which only a writable peer can reveal.
        self._requires_writable = "," in host
        session_type = {"target_session_attrs": "read-write" if self._requires_writable else "primary"}
        self._parameters: ConnDict = {**_CONNECTION_DEFAULTS, **address.parameters, **session_type}
        self._slots: list[ConnectionSlot] = []
        self._last_successful_attempt: ConnDict | None = None

    def create_slot(self, response_timeout: float | None = None, **timeouts: float) -> ConnectionSlot:
        """Add a connection that is opened on first use. `timeouts` are server settings, in seconds."""
        settings = _SETTINGS | {name: str(round(seconds * 1000)) for name, seconds in timeouts.items()}
        self._slots.append(slot := ConnectionSlot(self, settings, response_timeout or 2 * self.timeout))
        return slot

    def close(self) -> None:
        for slot in self._slots:
            slot.close()

    def parse_status(self, result: PGresult, connection: Connection) -> Status:
        """Parse the result of `READ_STATUS`, and close the other connections if it comes from a new server run."""
        start_time = int.from_bytes(wire.get_cell(result, 1))
        if self.epoch not in (0, start_time):
            for slot in self._slots:
                slot.disconnect(unless=connection)
        self.epoch = start_time
        return Status(wire.get_seconds(result), bool(wire.get_integer(result, 2)), wire.get_integer(result, 3))

    async def connect(self, settings: Mapping[str, str], response_timeout: float) -> Connection:
        try:
            attempts = await self._list_attempts()
            attempt_timeout = min(timeout_from_conninfo(self._parameters), self.timeout / len(attempts))
        except psycopg.Error as error:
            raise ConnectionLostError(str(error)) from None
        failures = []
        for attempt in sorted(attempts, key=lambda attempt: attempt != self._last_successful_attempt):
            try:
                with anyio.move_on_after(attempt_timeout):
                    connection = await self._connect_to_host(attempt, settings, response_timeout)
                    self._last_successful_attempt = attempt
                    return connection
                failures.append(f"the server did not respond within {attempt_timeout:g} s")
            except (ConnectionLostError, psycopg.OperationalError) as error:
                failures.append(str(error))
        raise ConnectionLostError("; ".join(dict.fromkeys(failures)))

    async def _list_attempts(self) -> list[ConnDict]:
        """Return the parameters for each address of each host. libpq would resolve names on the event loop."""
        if not self._needs_lookup:
            return conninfo_attempts(self._parameters)
        return await anyio.to_thread.run_sync(
            conninfo_attempts, self._parameters, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
        )

    async def _connect_to_host(
        self, attempt: ConnDict, settings: Mapping[str, str], response_timeout: float
    ) -> Connection:
        pgconn = pq.PGconn.connect_start(make_conninfo("", **attempt).encode())
        connection = Connection(pgconn, response_timeout, self._requires_writable)
        try:
            await connection.establish()
            [result] = await connection.run(READ_STATUS)
            connection.is_direct = self.parse_status(result, connection).pid == connection.handshake_pid
            names, values = (wire.pack_array([*map(str.encode, texts)]) for texts in (settings, settings.values()))
            apply_settings = Statement(_APPLY_SETTINGS, [names, values, bytes([not connection.is_direct])])
            if connection.is_direct:
                await connection.run(apply_settings)
            else:
                connection.begin = (*connection.begin, apply_settings)
        except BaseException:
            connection.close()
            raise
        return connection


class ConnectionSlot:
    """Holds at most one open connection."""

    def __init__(self, server: Server, settings: Mapping[str, str], response_timeout: float) -> None:
        self._server = server
        self._settings = settings
        self._response_timeout = response_timeout
        self._connection: Connection | None = None
        self._connect_lock = anyio.Lock()
        self._is_closed = False

    async def get_connection(self) -> Connection:
        if self._connection is not None and not self._connection.closed:
            return self._connection
        # The timeout covers the wait for the lock, or each of many callers would wait for all earlier ones to fail.
        with anyio.move_on_after(self._server.timeout):
            async with self._connect_lock:
                if self._connection is None or self._connection.closed:
                    self._connection = await self._server.connect(self._settings, self._response_timeout)
                if self._is_closed:
                    self._connection.close()
                return self._connection
        raise ConnectionLostError(f"the server did not accept a connection within {self._server.timeout:g} s")

    def disconnect(self, unless: Connection | None = None) -> None:
        if self._connection is not None and self._connection is not unless:
            self._connection.close()

    def close(self) -> None:
        self._is_closed = True
        self.disconnect()
