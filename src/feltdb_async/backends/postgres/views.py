"""Any number of views, of any ages, on two connections.

A transaction has one snapshot at a time, so a transaction for each view would need a connection for each. But every
open cursor keeps the snapshot that it was declared with, and a STABLE function reads with the snapshot of the query
that calls it. So a view is an endless cursor over the stored `READ_FUNCTION`. A read puts its arguments in
settings and fetches one row.

A connection's cursors belong to one READ COMMITTED transaction, which ends when the last of them closes. Overlapping
views would keep it open indefinitely, and block vacuum and `CREATE INDEX CONCURRENTLY` in the whole database. So once
it is a few seconds old, new views go to the other connection, if that has no transaction.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import Final

import anyio

from feltdb_async.backends.base import AsyncView
from feltdb_async.backends.postgres import wire
from feltdb_async.backends.postgres.connection import Connection
from feltdb_async.backends.postgres.errors import ConnectionLostError, StatementError, translate_errors
from feltdb_async.backends.postgres.schema import (
    BYTES_SETTING,
    COMMIT,
    KEYS_SETTING,
    LIMIT_SETTING,
    READ_FUNCTION,
    Schema,
)
from feltdb_async.backends.postgres.server import READ_STATUS, Server
from feltdb_async.backends.postgres.wire import Statement
from feltdb_async.limits import TARGET_READ_BYTES

_TRANSACTION_ROTATION_SECONDS: Final = 2
_MAX_BIGINT: Final = 2**63 - 1
_DECLARE: Final = f"DECLARE %b NO SCROLL CURSOR FOR SELECT {READ_FUNCTION}(generate_series(1, {_MAX_BIGINT}))"
# A limit of 0 selects the given keys. Any other selects the range between two keys, descending if it is negative.
_SET_ARGUMENTS: Final = f"""
    SELECT set_config('{KEYS_SETTING}', $1::bytea[]::text, true) IS NULL, set_config('{LIMIT_SETTING}', $2, true),
        set_config('{BYTES_SETTING}', '{TARGET_READ_BYTES}', true)""".encode()


class _ViewConnection:
    """A connection slot, with the cursors that are open on its current connection."""

    def __init__(self, server: Server) -> None:
        self.slot = server.create_slot()
        self.connection: Connection | None = None
        self.cursor_names: set[bytes] = set()
        self.transaction_start_time = 0.0

    def get_transaction_age(self) -> float | None:
        if not self.cursor_names or self.connection is None or self.connection.closed:
            return None
        return anyio.current_time() - self.transaction_start_time


class ViewPool:
    def __init__(self, server: Server, schema: Schema, location: str) -> None:
        self._server = server
        self._declare = schema.format_sql(_DECLARE)
        self._location = location
        self._view_numbers = count()
        self._active, self._standby = _ViewConnection(server), _ViewConnection(server)

    async def open(self) -> AsyncView:
        is_old = (self._active.get_transaction_age() or 0) > _TRANSACTION_ROTATION_SECONDS
        if is_old and self._standby.get_transaction_age() is None:
            self._active, self._standby = self._standby, self._active
        active = self._active
        connection = await active.slot.get_connection()
        if connection is not active.connection:
            active.connection, active.cursor_names = connection, set()
        if not active.cursor_names:
            active.transaction_start_time = anyio.current_time()
        view = _CursorView(connection, b"view%d" % next(self._view_numbers), active.cursor_names, self._location)
        await view.declare(self._declare, self._server)
        return view


class _CursorView(AsyncView):
    def __init__(self, connection: Connection, name: bytes, cursor_names: set[bytes], location: str) -> None:
        """`cursor_names` are those that are open on the connection."""
        self._connection = connection
        self._name = name
        self._cursor_names = cursor_names
        self._location = location
        self._now = 0.0

    async def declare(self, sql: bytes, server: Server) -> None:
        begin = () if self._cursor_names else self._connection.begin
        self._cursor_names.add(self._name)
        try:
            *_, status = await self._connection.run(*begin, Statement(sql % self._name), READ_STATUS)
        except BaseException:
            self._connection.enqueue(self._build_close_statement())
            if not self._cursor_names:
                self._connection.close()  # No other view would send the COMMIT.
            raise
        self._now = server.parse_status(status, self._connection).now

    async def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        values: dict[bytes, bytes] = {}
        remaining_keys = keys
        while remaining_keys:
            pairs, is_truncated = await self._fetch_pairs(remaining_keys, 0)
            values.update(pairs)
            remaining_keys = [key for key in remaining_keys if key > pairs[-1][0]] if is_truncated else ()
        return [values.get(key) for key in keys]

    async def scan(
        self, start: bytes, stop: bytes, limit: int, reverse: bool, stop_at_target_bytes: bool = False
    ) -> list[tuple[bytes, bytes]]:
        result_pairs: list[tuple[bytes, bytes]] = []
        while (remaining_count := min(limit - len(result_pairs), _MAX_BIGINT)) > 0:
            pairs, is_truncated = await self._fetch_pairs(
                [start, stop], -remaining_count if reverse else remaining_count
            )
            result_pairs += pairs
            if not is_truncated or (
                stop_at_target_bytes and sum([len(value) for _, value in result_pairs]) >= TARGET_READ_BYTES
            ):
                break
            last = pairs[-1][0]
            start, stop = (start, last) if reverse else (last + b"\x00", stop)
        return result_pairs

    async def scan_some(self, start: bytes, stop: bytes, limit: int, reverse: bool) -> list[tuple[bytes, bytes]]:
        return await self.scan(start, stop, limit, reverse, True)

    async def now(self) -> float:
        return self._now

    async def close(self) -> None:
        with suppress(ConnectionLostError, StatementError):  # The cursor ended with its connection.
            await self._connection.run(self._build_close_statement())

    def _build_close_statement(self) -> Statement:
        self._cursor_names.remove(self._name)
        return Statement(b"CLOSE " + self._name) if self._cursor_names else COMMIT

    async def _fetch_pairs(self, keys: Sequence[bytes], limit: int) -> tuple[list[tuple[bytes, bytes]], bool]:
        """Return the pairs, and whether the byte limit may have truncated them."""
        set_arguments = Statement(_SET_ARGUMENTS, [wire.pack_array(keys), b"%d" % limit])
        with translate_errors("continue reading", self._location):
            _, result = await self._connection.run(set_arguments, Statement(b"FETCH " + self._name))
        items = wire.unpack_array(wire.get_cell(result))
        return list(zip(items[::2], items[1::2], strict=True)), sum(map(len, items)) >= TARGET_READ_BYTES
