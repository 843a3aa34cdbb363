"""The SQLiteWAL backend: its URL, and the order in which its parts open and close."""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from feltdb_async.backends.base import Access, Batch, BlockingBackend, View
from feltdb_async.backends.file_lock import (
    CLOSE_LOCK_TIMEOUT_SECONDS,
    DEFAULT_LOCK_TIMEOUT_SECONDS,
    FileLock,
    acquire_access_lock,
    hold_lock,
)
from feltdb_async.backends.sqlite import errors
from feltdb_async.backends.sqlite.commit_counter import HighWaterMarkWriter
from feltdb_async.backends.sqlite.connection import Connection, fork_barrier, make_closed_error
from feltdb_async.backends.sqlite.errors import SQLITE_ERRORS
from feltdb_async.backends.sqlite.files import StoreFiles, is_store_missing
from feltdb_async.backends.sqlite.open_files import OpenFiles
from feltdb_async.backends.sqlite.read_only import ReadOnlySQLiteWAL
from feltdb_async.backends.sqlite.readers import ReaderPool, get_max_views
from feltdb_async.backends.sqlite.seqlock import ReadCache, SeqlockCounter
from feltdb_async.backends.sqlite.writer import Writer
from feltdb_async.core.encoding.times import Duration, to_duration_us
from feltdb_async.errors import FeltDBError, InvalidRequestError, LocalStateLockedError

_URL_FORMS = "Write sqlite:///app.db for a relative path, or sqlite:////srv/app.db for an absolute one."


class _OpenStore:
    """The locks, files and connections of an open backend."""

    def __init__(self, files: StoreFiles, access: Access, lock_timeout: float) -> None:
        files.validate_header()
        with ExitStack() as resources:
            self.write_lock = resources.enter_context(closing(FileLock(files.add_side_file(files.write_lock))))
            self.write_lock.timeout = lock_timeout
            with hold_lock(self.write_lock, lock_timeout):
                files.add_side_file(files.access_lock)
                if files.is_uninitialized():
                    _create_database(files)
                access_lock = resources.enter_context(
                    closing(acquire_access_lock(files.access_lock, access, str(files.database)))
                )
                self.open_files = open_files = resources.enter_context(closing(OpenFiles(files)))
                open_files.verify_wal_files()
                is_flushed = files.verify_stored_commits()
                self._mark_writer = resources.enter_context(
                    closing(HighWaterMarkWriter(files.add_side_file(files.high_water_mark)))
                )
                self._mark_writer.release_space()
                self._seqlock = resources.enter_context(closing(SeqlockCounter(files.add_side_file(files.seqlock))))
                lock_identities = [lock.descriptor.get_identity() for lock in (self.write_lock, access_lock)]
                open_files.register_lock_files(*lock_identities, self._seqlock.identity)
                self._connect(files)
                try:
                    open_files.protect_connections()
                    self.writer.verify_files()
                    if not is_flushed:
                        self.writer.recover_wal()
                except BaseException:
                    self._disconnect(checkpoint=False)
                    raise
            self._resources = resources.pop_all()

    def _connect(self, files: StoreFiles) -> None:
        # A fork must not find the writer without a reader beside it.
        with fork_barrier:
            self.connection = Connection(files.database, "mode=rw")
            try:
                self.writer = Writer(self.connection, self.open_files, self._mark_writer, self._seqlock)
                self.readers = ReaderPool(
                    self.open_files.location, self.open_files.connect_reader, ReadCache(self._seqlock)
                )
            except BaseException:
                self.connection.close()
                raise

    def _disconnect(self, *, checkpoint: bool) -> None:
        """The store's last connection to close checkpoints the WAL, unless it is read-only."""
        with fork_barrier, closing(self.connection), closing(self.readers):
            if not checkpoint:
                self.connection.close()

    def close(self) -> None:
        with self._resources:
            if self.connection.is_usable:
                try:
                    # After a lock timeout or a replaced file, the WAL is left as it is.
                    with suppress(FeltDBError), hold_lock(self.write_lock, CLOSE_LOCK_TIMEOUT_SECONDS):
                        self._close_under_lock()
                finally:
                    self._disconnect(checkpoint=False)

    def _close_under_lock(self) -> None:
        self.writer.verify_files()
        shm = self.open_files.resolve_paths().shm
        # These locks would keep SQLite from seeing that this is the last connection.
        self.open_files.descriptors.unlock_all()
        self._disconnect(checkpoint=self.writer.failure is None)
        if not shm.exists():
            self._mark_writer.reserve_space()


def _create_database(files: StoreFiles) -> None:
    try:
        exclusive_lock = acquire_access_lock(files.access_lock, "exclusive", str(files.database))
    except LocalStateLockedError:
        raise LocalStateLockedError(
            f"{files.database} was deleted, but is still open in another process or handle. Close that one first."
        ) from None
    with closing(exclusive_lock):
        files.create()


class SQLiteWAL(BlockingBackend):
    """A durable store in a SQLite database, for several processes and for data larger than RAM.

    Args:
        path: A file on a local disk. It and its parent directories are created when the store is first opened.
        lock_timeout: How long opening and writing wait for another process's write lock.

    Raises:
        InvalidRequestError: `path` does not name a file, or `lock_timeout` is not a positive duration.
    """

    name = "sqlite"
    durable = True
    access_modes = ("shared", "exclusive")

    def __init__(self, path: str | os.PathLike[str], *, lock_timeout: Duration = DEFAULT_LOCK_TIMEOUT_SECONDS) -> None:
        text = os.fspath(path) if isinstance(path, os.PathLike) else path
        if text == ":memory:":
            raise InvalidRequestError("SQLiteWAL needs a file. For a volatile store, open memory://.")
        if not isinstance(text, str) or "\0" in text or os.path.basename(text) in ("", ".", ".."):
            raise InvalidRequestError(f"SQLiteWAL needs the path of a file, such as app.db, not {path!r}.")
        self._path = Path(os.path.expanduser(text)).absolute()
        self.location = str(self._path)
        self._lock_timeout = to_duration_us(lock_timeout, "lock_timeout") / 1_000_000
        self.max_views = get_max_views()
        self._store: _OpenStore | None = None

    def open(self, access: Access) -> None:
        if self._store and self._store.connection.is_usable:
            raise LocalStateLockedError(
                f"This SQLiteWAL({self.location!r}) is already open. Close it, or make one for each handle."
            )
        self.close()
        try:
            self._store = _OpenStore(StoreFiles(self._path), access, self._lock_timeout)
        except (*SQLITE_ERRORS, OSError) as error:
            raise errors.make_open_error(self.location, error) from error

    def is_missing(self) -> bool:
        return is_store_missing(self._path)

    def as_read_only(self) -> ReadOnlySQLiteWAL:
        return ReadOnlySQLiteWAL(self._path, self._lock_timeout)

    def close(self) -> None:
        store, self._store = self._store, None
        if store:
            try:
                store.close()
            except (*SQLITE_ERRORS, OSError) as error:
                raise errors.make_write_error(self.location, error) from error

    def view(self) -> View:
        return self._require_open().readers.view()

    def view_nowait(self) -> View:
        return self._require_open().readers.view_nowait()

    def get_nowait(self, key: bytes) -> bytes | None:
        return self._require_open().readers.get_nowait(key)

    def turn(self, decide: Callable[[View], Batch]) -> None:
        store = self._require_open()
        with store.write_lock:
            store.writer.run_write_transaction(decide)

    def compact(self) -> None:
        store = self._require_open()
        with store.write_lock:
            store.writer.compact()

    def check(self) -> None:
        self._require_open().readers.check()

    def size(self) -> int:
        return self._require_open().open_files.resolve_paths().get_size()

    def _require_open(self) -> _OpenStore:
        store = self._store
        if store is None or not store.connection.is_usable:
            raise make_closed_error(self.location)
        return store


def from_url(url: str, lock_timeout: Duration = DEFAULT_LOCK_TIMEOUT_SECONDS) -> SQLiteWAL:
    """The entry point for `sqlite:///path`. The path is taken as written, with no percent-decoding."""
    url_path = url.partition("://")[2]
    if "?" in url_path:
        raise InvalidRequestError(
            'A sqlite URL takes no query string. If the file\'s name has a "?", pass SQLiteWAL(path).'
        )
    if url_path == ":memory:":
        return SQLiteWAL(url_path)
    if not url_path.startswith("/") or url_path == "/":
        raise InvalidRequestError(f"A sqlite URL needs a path after three slashes. {_URL_FORMS}")
    return SQLiteWAL(url_path[1:], lock_timeout=lock_timeout)
