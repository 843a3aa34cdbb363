"""Point reads and views, on a pool of read-only connections."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from anyio import WouldBlock

from feltdb_async.backends.base import View
from feltdb_async.backends.sqlite import errors, rows
from feltdb_async.backends.sqlite.connection import Connection, fork_barrier, make_closed_error
from feltdb_async.backends.sqlite.errors import SQLITE_ERRORS
from feltdb_async.backends.sqlite.seqlock import UNKNOWN_SEQUENCE, ReadCache
from feltdb_async.backends.sqlite.view import ConnectionView

_MIN_VIEWS = 8
_MAX_VIEWS = 256
_IDLE_CONNECTIONS = 8
_POINT_CACHE_KIB = 8192
_VIEW_CACHE_KIB = 16384
# A view that reads more keys is a bulk read, which would evict frequently used entries from the cache.
_MAX_CACHED_KEYS_PER_VIEW = 128
# BEGIN alone reads nothing, and so does not start a snapshot.
_START_SNAPSHOT = "PRAGMA schema_version"


def get_max_views() -> int:
    """A view holds two descriptors and up to 2 MB of cache. Views may use a quarter of the process's descriptors."""
    descriptor_limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return _MAX_VIEWS if descriptor_limit < 0 else min(max(descriptor_limit // 8, _MIN_VIEWS), _MAX_VIEWS)


class PooledView(ConnectionView):
    """A read transaction on a borrowed connection."""

    __slots__ = ("_pool", "_read_key_count", "_sequence")
    blocking = False

    def __init__(self, connection: Connection, pool: ReaderPool, sequence: int = UNKNOWN_SEQUENCE) -> None:
        self._sequence = sequence
        self._read_key_count = 0
        self._connection = connection
        self._pool: ReaderPool | None = pool

    def get(self, keys: Sequence[bytes], nowait: bool = False) -> list[bytes | None]:
        self._read_key_count += len(keys)
        if self._read_key_count > _MAX_CACHED_KEYS_PER_VIEW:
            self._sequence = UNKNOWN_SEQUENCE
        try:
            read = partial(rows.get_expected, self._get_connection(), nowait)
            assert self._pool
            return self._pool.read_cache.get_many(self._sequence, keys, read)
        except SQLITE_ERRORS as error:
            raise errors.make_read_error(self._connection.location, error) from error

    def get_nowait(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return self.get(keys, True)

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.release_connection(self._connection)

    def _get_connection(self) -> Connection:
        if not self._pool:
            raise make_closed_error(self._connection.location)
        # After an I/O error SQLite may end the transaction, and would go on to read newer states.
        if not self._connection.in_transaction():
            raise errors.make_view_lost_error(self._connection.location)
        return self._connection


class ReaderPool:
    """A connection for point reads, and a pool of them for views."""

    def __init__(self, location: str, connect: Callable[[], Connection], read_cache: ReadCache) -> None:
        self.read_cache = read_cache
        self._location = location
        self._open_connection = connect
        self._connections: set[Connection] = set()
        self._idle_connections: list[Connection] = []
        self._is_closed = False
        try:
            point_connection = self._connect()
            point_connection.run_pragma(f"cache_size = -{_POINT_CACHE_KIB}")
            self._read_point = partial(rows.get_nowait, point_connection)
            # Most views are short and come one at a time, so one connection serves them, with a large cache.
            self._primary_connection = self._connect()
            self._primary_connection.run_pragma(f"cache_size = -{_VIEW_CACHE_KIB}")
            self._idle_connections.append(self._primary_connection)
        except BaseException:
            self.close()
            raise

    def get_nowait(self, key: bytes) -> bytes | None:
        try:
            return self.read_cache.get(key, self._read_point)
        except SQLITE_ERRORS as error:
            raise self._translate_nowait_error(error) from error

    def view_nowait(self) -> View:
        try:
            connection = self._idle_connections.pop()
        except IndexError:
            raise WouldBlock from None
        sequence = self.read_cache.sequence[0]
        try:
            connection.run_nowait("BEGIN")
            connection.run_nowait(_START_SNAPSHOT)
        except SQLITE_ERRORS as error:
            self.release_connection(connection)
            raise self._translate_nowait_error(error) from error
        return PooledView(connection, self, sequence)

    def view(self) -> View:
        try:
            return self.view_nowait()
        except WouldBlock:
            return PooledView(self._begin_on_new_connection(), self)

    def check(self) -> None:
        # A new connection has no cached page that could hide corruption.
        connection = self._begin_on_new_connection()
        try:
            rows.verify_database(connection)
        except SQLITE_ERRORS as error:
            raise errors.make_read_error(connection.location, error) from error
        finally:
            self._discard(connection)

    def release_connection(self, connection: Connection) -> None:
        try:
            connection.roll_back()
        except SQLITE_ERRORS:
            self._discard(connection)
            return
        if connection is self._primary_connection:
            self._idle_connections.append(connection)
        # This can run on the event loop, and the barrier can be held across another store's flush.
        elif len(self._idle_connections) >= _IDLE_CONNECTIONS and fork_barrier.acquire(blocking=False):
            try:
                self._discard(connection)
            finally:
                fork_barrier.release()
        else:
            self._idle_connections.insert(0, connection)

    def close(self) -> None:
        self._is_closed = True
        with ExitStack() as stack:
            for connection in self._connections.copy():
                stack.callback(self._discard, connection)

    def _begin_on_new_connection(self) -> Connection:
        try:
            return self._connect("BEGIN")
        except SQLITE_ERRORS as error:
            raise errors.make_read_error(self._location, error) from error

    def _connect(self, *initial_statements: str) -> Connection:
        connection = self._open_connection()
        self._connections.add(connection)
        try:
            if self._is_closed:
                raise make_closed_error(connection.location)
            for sql in (*initial_statements, rows.READ_FIRST_ROW):
                connection.run(sql)
        except BaseException:
            self._discard(connection)
            raise
        return connection

    def _discard(self, connection: Connection) -> None:
        self._connections.discard(connection)
        connection.close()

    def _translate_nowait_error(self, error: Exception) -> Exception:
        return WouldBlock() if errors.is_busy(error) else errors.make_read_error(self._location, error)
