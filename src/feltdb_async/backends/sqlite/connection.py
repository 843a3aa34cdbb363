"""SQLite connections that are safe across a fork.

SQLite records, per process, the locks that it holds on a file. A child inherits that record but not the locks, so its
new connections would skip locking until every inherited connection is closed. Closing those is safe on two conditions:

1. None was inside a call or a write transaction. So a fork first acquires every connection's `guard`.
2. None considers itself the store's last connection, which would checkpoint and delete the WAL. A read-only connection
cannot do that, and a writable one does not while its process has another. So a writer always has a reader open too, and
a child closes the writers first.

A child closes them before it first connects, or when it exits. Until then it makes no call into SQLite.
"""

import atexit
import sqlite3
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from feltdb_async.backends.fork import ForkLayer, register_fork_handlers
from feltdb_async.backends.sqlite import errors
from feltdb_async.errors import DatabaseClosedError

type Mode = Literal["mode=rw", "mode=ro", "mode=ro&vfs=unix-none", "immutable=1"]

# This library's writers queue on a lock file, so this timeout applies only to a recovery or another program.
_BUSY_TIMEOUT_SECONDS = 30.0
_BUSY_POLL_SECONDS = 0.002

fork_barrier = threading.RLock()
"""No fork happens while this is held. Take it before any `guard`."""
_open_connections: set[Connection] = set()
_inherited_connections: list[Connection] = []


class Connection:
    """A connection in autocommit mode, whose statements always run to completion."""

    def __init__(self, path: Path, mode: Mode) -> None:
        self.location = str(path)
        self.writable = mode == "mode=rw"
        self.is_usable = True
        self.guard = threading.RLock()
        with fork_barrier:
            _close_inherited_connections()
            self._sqlite = sqlite3.connect(
                f"{path.as_uri()}?{mode}",
                uri=True,
                timeout=0,
                isolation_level=None,
                check_same_thread=False,
                cached_statements=256,
            )
            # Corruption can turn a blob into text, which must reach the checksum and not a decoder.
            self._sqlite.text_factory = bytes
            self._execute = self._sqlite.cursor().execute
            _open_connections.add(self)

    def run_nowait(self, sql: str, parameters: Sequence[object] = ()) -> list[Any]:
        """Run one statement, and return all its rows."""
        with self.guard:
            if not self.is_usable:
                raise make_closed_error(self.location)
            return self._execute(sql, parameters).fetchall()

    def run(self, sql: str, parameters: Sequence[object] = ()) -> list[Any]:
        """Like `run_nowait`, but retry while the database is busy. SQLite's own busy timeout misses some cases."""
        deadline = None
        while True:
            try:
                return self.run_nowait(sql, parameters)
            except sqlite3.OperationalError as error:
                deadline = deadline or time.monotonic() + _BUSY_TIMEOUT_SECONDS
                if not errors.is_busy(error) or time.monotonic() > deadline:
                    raise
            time.sleep(_BUSY_POLL_SECONDS)

    def run_pragma(self, text: str) -> Any:
        """Run a pragma, and return its first value, or None if it has no result."""
        rows = self.run(f"PRAGMA {text}")
        return rows[0][0] if rows else None

    def disable_checkpoint_on_close(self) -> None:
        self._sqlite.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)

    def in_transaction(self) -> bool:
        if not self.is_usable:
            raise make_closed_error(self.location)
        return self._sqlite.in_transaction

    def roll_back(self) -> None:
        """End the transaction, unless an error already has."""
        with self.guard:
            if self.is_usable and self._sqlite.in_transaction:
                self._execute("ROLLBACK")

    def close(self) -> None:
        with fork_barrier, self.guard:
            if self.is_usable:
                self.is_usable = False
                _open_connections.remove(self)
                self._sqlite.close()

    def close_inherited(self) -> None:
        """Close a connection of the parent process, in a forked child."""
        self._sqlite.close()


def make_closed_error(location: str) -> DatabaseClosedError:
    return DatabaseClosedError(
        f"The store at {location} is closed, or was opened before this process forked. Open it again."
    )


def _close_inherited_connections() -> None:
    _inherited_connections.sort(key=lambda connection: connection.writable)
    while _inherited_connections:
        _inherited_connections.pop().close_inherited()


def _lock_connections() -> None:
    fork_barrier.acquire()
    for connection in _open_connections:
        connection.guard.acquire()


def _unlock_connections() -> None:
    for connection in _open_connections:
        connection.guard.release()
    fork_barrier.release()


def _disown_connections() -> None:
    _unlock_connections()
    for connection in _open_connections:
        connection.is_usable = False
    _inherited_connections.extend(_open_connections)
    _open_connections.clear()


register_fork_handlers(
    ForkLayer.BACKEND, before=_lock_connections, after_in_parent=_unlock_connections, after_in_child=_disown_connections
)
atexit.register(_close_inherited_connections)
