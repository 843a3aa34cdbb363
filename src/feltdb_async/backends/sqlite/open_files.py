"""The files that one handle has open, and whether they are still the store's.

- An open is rejected while another handle uses different side files, so all handles share one write lock, one seqlock
  and one WAL, whichever of them is deleted.
- A write is rejected once the database or the WAL is no longer the file that the next open would read.
- A path is used only after it has been shown to lead to the held files, which follows a renamed directory.
"""

import os
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from feltdb_async.backends.descriptors import FileIdentity, get_identity
from feltdb_async.backends.directories import Directory
from feltdb_async.backends.range_locks import SUPPORTS_RANGE_LOCKS, SideFileSet, is_range_locked, try_lock_range
from feltdb_async.backends.sqlite import commit_counter, rows
from feltdb_async.backends.sqlite.commit_counter import CommitCounter
from feltdb_async.backends.sqlite.connection import Connection
from feltdb_async.backends.sqlite.database_locks import (
    CONNECTED_RANGE,
    OFFLINE_VIEW_PROBE_RANGE,
    SHM_IN_USE_RANGE,
    DatabaseDescriptors,
)
from feltdb_async.backends.sqlite.errors import SQLITE_ERRORS
from feltdb_async.backends.sqlite.files import APPLICATION_ID, StoreFiles
from feltdb_async.errors import JournalCorruptionError, RecoveryRequiredError

_LOCK_FILES_GROUP, _WAL_FILES_GROUP = 0, 1
# In the database header. The first is 2, 2 in WAL mode, and 1, 1 in the output of VACUUM INTO.
_FILE_FORMAT_VERSIONS = slice(18, 20)
_APPLICATION_ID = slice(68, 72)


class OpenFiles:
    def __init__(self, files: StoreFiles) -> None:
        self.location = str(files.database)
        self.is_overwritten = False
        """Whether other contents were copied into the database file, which must then never be checkpointed."""
        self._files = files
        self._wal_identity: FileIdentity | None = None
        self._verified_status: tuple[int, int] | None = None
        self._checkpointed: CommitCounter | None = None
        with ExitStack() as resources:
            self._directory = resources.enter_context(closing(Directory(files.database.parent)))
            self.descriptors = resources.enter_context(closing(DatabaseDescriptors(files.database)))
            self._resources = resources.pop_all()

    def close(self) -> None:
        self._resources.close()

    def register_lock_files(self, *identities: FileIdentity) -> None:
        """Raise `LocalStateLockedError` if another handle coordinates through other files."""
        SideFileSet(self.descriptors.database, identities, self.location, _LOCK_FILES_GROUP).register()

    def verify_wal_files(self) -> None:
        """Before connecting, raise `LocalStateLockedError` if another handle uses a deleted WAL or -shm file."""
        self._get_wal_files().verify()

    def protect_connections(self) -> None:
        """Call this once a connection has read the database, which creates the WAL and the -shm file."""
        self._get_wal_files().register()
        self._wal_identity = self._directory.get_entry_identity(self._files.wal.name)
        if SUPPORTS_RANGE_LOCKS:  # On Windows, an open descriptor would keep SQLite from deleting the -shm file.
            try_lock_range(self.descriptors.database, CONNECTED_RANGE)
            try_lock_range(self.descriptors.open(self.resolve_paths().shm), SHM_IN_USE_RANGE)

    def has_offline_views(self) -> bool:
        """Return whether a read-only handle has a view that SQLite cannot see, and that a checkpoint would break."""
        return is_range_locked(self.descriptors.database, OFFLINE_VIEW_PROBE_RANGE)

    def connect_reader(self) -> Connection:
        files = self.resolve_paths()
        self._verify_wal()
        return Connection(files.database, "mode=ro")

    def resolve_paths(self) -> StoreFiles:
        """Return the paths that lead to the held database now. Raise `RecoveryRequiredError` if there are none."""
        return self.stat_database()[0]

    def stat_database(self) -> tuple[StoreFiles, os.stat_result]:
        files = self._files
        status = self._stat_if_held(files.database)
        if status is None:
            files = StoreFiles(self._directory.find_current_path() / files.database.name)
            status = self._stat_if_held(files.database)
            if status is None:
                raise self._make_replaced_error(self._files.database)
            self._files = files
        return files, status

    def verify(self) -> StoreFiles:
        """Under the write lock, raise `RecoveryRequiredError` unless the next open would see a commit made now."""
        files, status = self.stat_database()
        # Only a checkpoint writes to the database file, so its status seldom changes.
        if (status.st_mtime_ns, status.st_size) != self._verified_status:
            self.is_overwritten = self.is_overwritten or self._has_other_contents(files.database)
            if self.is_overwritten:
                raise RecoveryRequiredError(
                    f"{files.database} was overwritten while the store was open. Nothing was written. Close every "
                    f"handle, delete {files.wal.name} and {files.shm.name}, and open the store again."
                )
            self._verified_status = status.st_mtime_ns, status.st_size
        self._directory.verify_entries(self._verify_wal)
        return files

    def _get_wal_files(self) -> SideFileSet:
        identities = [self._directory.get_entry_identity(path.name) for path in (self._files.wal, self._files.shm)]
        return SideFileSet(self.descriptors.database, identities, self.location, _WAL_FILES_GROUP)

    def _verify_wal(self) -> None:
        wal = self._files.wal
        if self._wal_identity and self._directory.get_entry_identity(wal.name) != self._wal_identity:
            raise self._make_replaced_error(wal)

    def _stat_if_held(self, path: Path) -> os.stat_result | None:
        try:
            status = os.stat(path)
        except FileNotFoundError, NotADirectoryError:
            return None
        return status if get_identity(status) == self.descriptors.identity else None

    def _has_other_contents(self, database: Path) -> bool:
        """Return whether the file, without its WAL, holds another store or an earlier state than it did."""
        descriptor = self.descriptors.database.number
        os.lseek(descriptor, 0, os.SEEK_SET)
        header = os.read(descriptor, _APPLICATION_ID.stop)
        if header[_FILE_FORMAT_VERSIONS] != b"\x02\x02" or int.from_bytes(header[_APPLICATION_ID]) != APPLICATION_ID:
            return True
        previous = self._checkpointed
        # After a partial checkpoint the file alone can be unreadable, which proves nothing.
        with suppress(*SQLITE_ERRORS, JournalCorruptionError), closing(Connection(database, "immutable=1")) as reader:
            reader.run_pragma("writable_schema = ON")
            current = CommitCounter.parse(
                self.location, rows.read_values(reader, [commit_counter.COMMIT_COUNTER_KEY])[0]
            )
            if previous and (current.store_id != previous.store_id or current.commit_count < previous.commit_count):
                return True
            self._checkpointed = current
        return False

    def _make_replaced_error(self, path: Path) -> RecoveryRequiredError:
        return RecoveryRequiredError(
            f"{path} was deleted, moved or replaced while the store was open. Nothing was written. "
            "Close every handle of the store, and open it again."
        )
