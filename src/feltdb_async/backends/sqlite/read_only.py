"""Reading a SQLiteWAL store without modifying or creating any of its files.

An ordinary read-only connection creates the WAL and the -shm file, or rebuilds the latter. So a handle has two modes:

- Online, once another connection has the store open. It shares that connection's -shm file, as any reader does, and
  stays online until it closes.
- Offline, until then. Its connections read the files as immutable. Each new view first checks that they have not
  changed, and the handle reconnects if they have.

An offline view is invisible to SQLite, so it holds `OFFLINE_VIEW_RANGE`, which keeps a writer that opens meanwhile
from checkpointing. Another program ignores that lock, so each read also verifies that the database file is unchanged.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

from anyio import WouldBlock

from feltdb_async.backends.base import Access, Batch, BlockingBackend, View
from feltdb_async.backends.range_locks import SUPPORTS_RANGE_LOCKS, is_range_locked, try_lock_range, unlock_range
from feltdb_async.backends.sqlite import commit_counter, errors
from feltdb_async.backends.sqlite.connection import Connection, make_closed_error
from feltdb_async.backends.sqlite.database_locks import CONNECTED_RANGE, OFFLINE_VIEW_RANGE
from feltdb_async.backends.sqlite.errors import SQLITE_ERRORS
from feltdb_async.backends.sqlite.files import StoreFiles, is_store_missing
from feltdb_async.backends.sqlite.open_files import OpenFiles
from feltdb_async.backends.sqlite.readers import ReaderPool, get_max_views
from feltdb_async.backends.sqlite.seqlock import ReadCache
from feltdb_async.errors import LocalStateLockedError, ReadOnlyError, ServiceUnavailableError

_POLL_SECONDS = 0.002

type _FileVersion = tuple[int, int]


def _get_version(status: os.stat_result) -> _FileVersion:
    return status.st_mtime_ns, status.st_size


class _FileState(NamedTuple):
    database: _FileVersion
    wal: _FileVersion | None
    is_online: bool


class _Session:
    """The connections that were opened for one `_FileState`."""

    def __init__(self, open_files: OpenFiles, state: _FileState) -> None:
        self.state = state
        self.view_count = 0
        self.connect = open_files.connect_reader if state.is_online else partial(_connect_offline, open_files, state)
        # A seqlock file may not exist, and a later writer would create its own, so no read is cached.
        self.readers = ReaderPool(open_files.location, self.connect, ReadCache(None))


def _connect_offline(open_files: OpenFiles, state: _FileState) -> Connection:
    database = open_files.resolve_paths().database
    if state.wal is None:
        return Connection(database, "immutable=1")
    # An immutable connection would ignore the WAL. Exclusive locking mode reads it with an index in private memory.
    connection = Connection(database, "mode=ro&vfs=unix-none")
    connection.disable_checkpoint_on_close()
    connection.run_pragma("locking_mode = EXCLUSIVE")
    return connection


class _OfflineView(View):
    __slots__ = ("_release", "_verify", "_view")
    blocking = False

    def __init__(self, view: View, verify: Callable[[], None], release: Callable[[], None]) -> None:
        self._view, self._verify, self._release = view, verify, release

    def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return self._read(self._view.get, keys)

    def get_nowait(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return self._read(self._view.get_nowait, keys)

    def scan(self, start: bytes, stop: bytes, limit: int, reverse: bool) -> list[tuple[bytes, bytes]]:
        return self._read(self._view.scan, start, stop, limit, reverse)

    def scan_some(self, start: bytes, stop: bytes, limit: int, reverse: bool) -> list[tuple[bytes, bytes]]:
        return self._read(self._view.scan_some, start, stop, limit, reverse)

    def close(self) -> None:
        try:
            self._view.close()
        finally:
            self._release()

    def _read[*Arguments, T](self, read: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        try:
            return read(*arguments)
        finally:
            # Also after an error, since a changed file looks like a corrupt one.
            self._verify()


class _OpenStore:
    def __init__(self, files: StoreFiles, lock_timeout: float) -> None:
        files.validate_header()
        self._lock_timeout = lock_timeout
        self._counts_lock = threading.Lock()
        """Guards the view counts, `session` and the offline lock. It is never held across a read."""
        self._reconnect_lock = threading.Lock()
        self._lock_count = 0
        self._superseded_sessions: list[_Session] = []
        with ExitStack() as resources:
            self.open_files = resources.enter_context(closing(OpenFiles(files)))
            acknowledged = commit_counter.read_high_water_mark(files.high_water_mark)
            with self._block_checkpoints():
                self.session = self._connect()
                resources.callback(self._close_sessions)
                with closing(self.session.connect()) as connection:
                    files.verify_commit_counter(connection, acknowledged)
            self._resources = resources.pop_all()

    def close(self) -> None:
        self._resources.close()

    def view_nowait(self) -> View:
        if self.session.state.is_online:
            return self.session.readers.view_nowait()
        return self._open_offline_view(ReaderPool.view_nowait)

    def view(self) -> View:
        with self._block_checkpoints():
            while not self._update_session().state.is_online:
                with suppress(WouldBlock):
                    return self._open_offline_view(ReaderPool.view)
        return self.session.readers.view()

    def check(self) -> None:
        with closing(self.view()) as view:
            try:
                self.session.readers.check()
            finally:
                view.get([])

    def _open_offline_view(self, open_view: Callable[[ReaderPool], View]) -> View:
        """Raise `WouldBlock` if the files have changed, or another connection is closing."""
        if not self._try_block_checkpoints():
            raise WouldBlock
        with self._counts_lock:
            session = self.session
            session.view_count += 1
        try:
            if self._read_state() != session.state:
                raise WouldBlock
            view = open_view(session.readers)
        except BaseException:
            self._release_view(session)
            raise
        if session.state.is_online:
            self._release_view(session)
            return view
        return _OfflineView(view, partial(self._verify_unchanged, session), partial(self._release_view, session))

    def _release_view(self, session: _Session) -> None:
        with self._counts_lock:
            session.view_count -= 1
        self._unblock_checkpoints()

    def _verify_unchanged(self, session: _Session) -> None:
        if _get_version(self.open_files.stat_database()[1]) != session.state.database:
            raise ServiceUnavailableError(
                f"Another program modified {self.open_files.location} during a read-only view of it. Repeat the read."
            )

    def _update_session(self) -> _Session:
        with self._reconnect_lock:
            if not self.session.state.is_online and self._read_state() != self.session.state:
                session = self._connect()
                with self._counts_lock:
                    self._superseded_sessions.append(self.session)
                    self.session = session
            for session in [superseded for superseded in self._superseded_sessions if not superseded.view_count]:
                self._superseded_sessions.remove(session)
                session.readers.close()
            return self.session

    def _connect(self) -> _Session:
        """The caller has blocked checkpoints, which also keeps a closing writer from deleting the WAL."""
        try:
            self.open_files.verify_wal_files()
        except LocalStateLockedError:
            # A writer that was opening may have created the files between listing and comparing them.
            self.open_files.verify_wal_files()
        session = _Session(self.open_files, self._read_state())
        if session.state.is_online:
            try:
                self.open_files.protect_connections()
            except BaseException:
                session.readers.close()
                raise
        return session

    def _read_state(self) -> _FileState:
        files, status = self.open_files.stat_database()
        try:
            wal_version = _get_version(os.stat(files.wal))
        except FileNotFoundError:
            return _FileState(_get_version(status), None, is_online=False)
        is_online = not SUPPORTS_RANGE_LOCKS or is_range_locked(self.open_files.descriptors.database, CONNECTED_RANGE)
        return _FileState(_get_version(status), wal_version, is_online)

    @contextmanager
    def _block_checkpoints(self) -> Iterator[None]:
        deadline = time.monotonic() + self._lock_timeout
        while not self._try_block_checkpoints():
            if time.monotonic() > deadline:
                raise LocalStateLockedError(
                    f"Another process has locked {self.open_files.location} exclusively for more than "
                    f"lock_timeout={self._lock_timeout:g} s."
                )
            time.sleep(_POLL_SECONDS)
        try:
            yield
        finally:
            self._unblock_checkpoints()

    def _try_block_checkpoints(self) -> bool:
        with self._counts_lock:
            is_locked = self._lock_count > 0 or try_lock_range(self.open_files.descriptors.database, OFFLINE_VIEW_RANGE)
            self._lock_count += is_locked
            return is_locked

    def _unblock_checkpoints(self) -> None:
        with self._counts_lock:
            self._lock_count -= 1
            if not self._lock_count:
                unlock_range(self.open_files.descriptors.database, OFFLINE_VIEW_RANGE)

    def _close_sessions(self) -> None:
        with ExitStack() as stack:
            for session in (*self._superseded_sessions, self.session):
                stack.callback(session.readers.close)


class ReadOnlySQLiteWAL(BlockingBackend):
    """What `SQLiteWAL.as_read_only` returns."""

    name = "sqlite"
    durable = True
    access_modes = ("shared",)

    def __init__(self, path: Path, lock_timeout: float) -> None:
        self.location = str(path)
        self.max_views = get_max_views()
        self._path = path
        self._lock_timeout = lock_timeout
        self._store: _OpenStore | None = None

    def is_missing(self) -> bool:
        return is_store_missing(self._path)

    def open(self, access: Access) -> None:
        try:
            self._store = _OpenStore(StoreFiles(self._path), self._lock_timeout)
        except (*SQLITE_ERRORS, OSError) as error:
            raise errors.make_open_error(self.location, error) from error

    def close(self) -> None:
        store, self._store = self._store, None
        if store:
            store.close()

    def view(self) -> View:
        try:
            return self._get_store().view()
        except (*SQLITE_ERRORS, OSError) as error:
            raise errors.make_read_error(self.location, error) from error

    def view_nowait(self) -> View:
        return self._get_store().view_nowait()

    def get_nowait(self, key: bytes) -> bytes | None:
        session = self._get_store().session
        if session.state.is_online:
            return session.readers.get_nowait(key)
        with closing(self.view_nowait()) as view:
            return view.get_nowait([key])[0]

    def turn(self, decide: Callable[[View], Batch]) -> NoReturn:
        raise ReadOnlyError(f"The store at {self.location} is open read-only.")

    def check(self) -> None:
        self._get_store().check()

    def size(self) -> int:
        return self._get_store().open_files.resolve_paths().get_size()

    def _get_store(self) -> _OpenStore:
        if self._store is None:
            raise make_closed_error(self.location)
        return self._store
