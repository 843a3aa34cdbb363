"""The `File` backend: opening, closing, and the backend interface over the other modules."""

import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from feltdb_async.backends.base import Access, Batch, BlockingBackend, View
from feltdb_async.backends.directories import Directory
from feltdb_async.backends.file.compaction import Compactor
from feltdb_async.backends.file.disk import Disk
from feltdb_async.backends.file.errors import logger, make_unavailable_error
from feltdb_async.backends.file.journal_follower import JournalFollower
from feltdb_async.backends.file.journal_reader import verify_journal
from feltdb_async.backends.file.journal_writer import JournalWriter
from feltdb_async.backends.file.read_only import ReadOnlyFile
from feltdb_async.backends.file.store_directory import ACCESS_LOCK, WRITER_LOCK, StoreDirectory
from feltdb_async.backends.file_lock import DEFAULT_LOCK_TIMEOUT_SECONDS, hold_lock
from feltdb_async.backends.fork import ForkLayer, register_fork_handlers
from feltdb_async.backends.range_locks import SideFileSet, unlock_range
from feltdb_async.backends.versioned_map import VersionedMap
from feltdb_async.core.encoding.times import Duration, to_duration_us
from feltdb_async.errors import DatabaseClosedError, FeltDBError, InvalidRequestError, LocalStateLockedError


class _OpenStore(NamedTuple):
    follower: JournalFollower
    writer: JournalWriter
    compactor: Compactor
    resources: ExitStack


class File(BlockingBackend):
    """A durable store in its own directory. All its data is also held in RAM.

    Args:
        path: The directory. It is created when the store is first opened.
        lock_timeout: How long opening and writing wait for another process's write lock.
        disk: The file system. Tests pass a subclass of `Disk` to inject faults.
        auto_compact: If False, no compaction starts automatically. Tests then call `compact_step`.

    Raises:
        InvalidRequestError: `path` is not a valid path, or `lock_timeout` is not a positive duration.
    """

    name = "file"
    durable = True
    held_in_ram = True
    access_modes = ("exclusive", "shared")

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        lock_timeout: Duration = DEFAULT_LOCK_TIMEOUT_SECONDS,
        disk: Disk | None = None,
        auto_compact: bool = True,
    ) -> None:
        text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
        if not isinstance(text, str) or not text or "\x00" in text:
            raise InvalidRequestError(f'path must be the path of a directory, such as "./data", not {path!r}.')
        self.path = Path(os.path.expanduser(text)).absolute()
        self.location = str(self.path)
        self._directory = StoreDirectory(disk or Disk(), self.path)
        self._lock_timeout = to_duration_us(lock_timeout, "lock_timeout") / 1_000_000
        self._auto_compact = auto_compact
        self._store: _OpenStore | None = None
        self._exclusive_table: VersionedMap | None = None

    def open(self, access: Access) -> None:
        if access not in self.access_modes:
            raise InvalidRequestError(f'access must be "exclusive" or "shared", not {access!r}.')
        if self._store is not None:
            raise LocalStateLockedError(
                f"This File object already has {self.location} open. Close it first, or make a File for "
                'each opener and pass access="shared".'
            )
        try:
            with ExitStack() as resources:
                self._store = store = self._open(access, resources)
        except OSError as error:
            raise make_unavailable_error(self.path, "open", error) from error
        self._exclusive_table = store.follower.table if access == "exclusive" else None
        _open_backends.add(self)

    def is_missing(self) -> bool:
        return self._directory.is_store_missing()

    def as_read_only(self) -> ReadOnlyFile:
        return ReadOnlyFile(self._directory.disk, self.path)

    def _open(self, access: Access, resources: ExitStack) -> _OpenStore:
        disk = self._directory.disk
        store_exists = self._directory.contains_store()
        if not store_exists:
            self._directory.create_directory()
        open_directory = resources.enter_context(closing(Directory(self.path)))
        directory = StoreDirectory(disk, open_directory, lock_timeout=self._lock_timeout)
        if store_exists and not disk.exists(directory.path / ACCESS_LOCK):
            # A store that is rejected must not even gain a lock file.
            verify_journal(directory)
        access_lock = resources.enter_context(closing(disk.claim(directory.path / ACCESS_LOCK, access, self.location)))
        writer_lock = resources.enter_context(closing(directory.open_lock(WRITER_LOCK)))
        if open_directory.descriptor:
            resources.callback(unlock_range, open_directory.descriptor)
            identities = access_lock.descriptor.get_identity(), writer_lock.descriptor.get_identity()
            SideFileSet(open_directory.descriptor, identities, self.location).register()
        if not store_exists:
            with hold_lock(writer_lock, self._lock_timeout):
                if not directory.contains_store():
                    directory.create_first_journal()

        follower = resources.enter_context(closing(JournalFollower(directory)))
        writer = JournalWriter(directory, follower, writer_lock if access == "shared" else None)
        with hold_lock(writer_lock, self._lock_timeout):
            writer.recover_journal()
        compactor = Compactor(directory, follower, writer)
        compactor.remove_abandoned_journal()
        # Programs that close before a compaction can finish would otherwise grow the journal without bound.
        if self._auto_compact and compactor.is_due(threshold_factor=2):
            compactor.try_compact()
        return _OpenStore(follower, writer, compactor, resources.pop_all())

    def close(self) -> None:
        store = self._detach_store()
        if store is None:
            return
        with store.resources:
            try:
                store.compactor.close()
                # A lock timeout or a replaced journal leaves nothing for this handle to finalize.
                with suppress(FeltDBError):
                    store.writer.finalize_journal()
            except OSError as error:
                logger.warning(
                    "Could not finalize the journal in %s on close. Every commit is stored: %s", self.location, error
                )
        store.follower.table.free_incrementally()

    def view(self) -> View:
        follower = self._require_open().follower
        return follower.open_view() if self._exclusive_table is None else follower.table.current

    def view_nowait(self) -> View:
        table = self._exclusive_table
        if table is None:
            table = self._require_open().follower.get_current_table()
        return table.current

    def get_nowait(self, key: bytes) -> bytes | None:
        table = self._exclusive_table
        if table is None:
            table = self._require_open().follower.get_current_table()
        return table.current.get_one(key)

    def turn(self, decide: Callable[[View], Batch]) -> None:
        _, writer, compactor, _ = self._require_open()
        writer.run_with_write_lock(writer.commit, decide)
        if self._auto_compact and compactor.is_due():
            compactor.start()

    def compact(self) -> None:
        self._require_open().compactor.run()

    def compact_step(self) -> bool:
        """Run one step of a compaction, starting one if necessary. Return True if more steps remain."""
        compactor = self._require_open().compactor
        compactor.join()
        return compactor.run_step()

    def check(self) -> None:
        self._require_open().follower.check_journal()

    def size(self) -> int:
        """Return the length of the journal in bytes, including preallocated space."""
        self.view()
        return self._require_open().follower.get_journal_size()

    def _require_open(self) -> _OpenStore:
        if self._store is None:
            raise DatabaseClosedError(
                f"The store at {self.location} is not open in this process. Open it, after any fork."
            )
        return self._store

    def _detach_store(self) -> _OpenStore | None:
        store, self._store, self._exclusive_table = self._store, None, None
        _open_backends.discard(self)
        return store

    @staticmethod
    def _disown_stores() -> None:
        _inherited_stores.extend(map(File._detach_store, list(_open_backends)))

    register_fork_handlers(ForkLayer.BACKEND, after_in_child=_disown_stores)


_open_backends: weakref.WeakSet[File] = weakref.WeakSet()
# A forked child keeps its parent's stores alive, since freeing a table would copy every page of it.
_inherited_stores: list[_OpenStore | None] = []


def from_url(url: str, lock_timeout: Duration = DEFAULT_LOCK_TIMEOUT_SECONDS) -> File:
    """The entry point for `file:///absolute/path`, as `Path.as_uri` writes it."""
    from urllib.request import url2pathname  # It is slow to import, and most programs pass a path.

    try:
        parts = urlsplit(url)
    except ValueError:
        parts = urlsplit("")
    if parts.netloc not in ("", "localhost") or not parts.path or "?" in url or "#" in url:
        raise InvalidRequestError(
            "A file URL is file:///absolute/path, with no host and no options. Write ? as %3F and # as %23, "
            'or pass a plain path such as "./data".'
        )
    return File(url2pathname(parts.path), lock_timeout=lock_timeout)
