"""The files of a store: their names, their creation, and validation that does not modify them.

Only SQLite and `database_locks` may open the database or its -shm file. Closing any other descriptor of either would
release every lock that SQLite holds on it in this process.
"""

import os
import sqlite3
import stat
from contextlib import closing, suppress
from pathlib import Path

from feltdb_async.backends.directories import flush_directory
from feltdb_async.backends.sqlite import commit_counter, errors, rows
from feltdb_async.backends.sqlite.commit_counter import CommitCounter
from feltdb_async.backends.sqlite.connection import Connection, fork_barrier
from feltdb_async.errors import JournalCorruptionError, UnsupportedDurableFormatError

APPLICATION_ID = int.from_bytes(b"FELT")
FORMAT_VERSION = 1
PAGE_BYTES = 4096

# The suffixes are part of the stored format.
_WAL_SUFFIX = "-wal"
_SHM_SUFFIX = "-shm"
_ROLLBACK_JOURNAL_SUFFIX = "-journal"
_ACCESS_LOCK_SUFFIX = "-access"
_WRITE_LOCK_SUFFIX = "-lock"
_HIGH_WATER_MARK_SUFFIX = "-answered"
_SEQLOCK_SUFFIX = "-pulse"
_TEMPORARY_SUFFIX = "-new"


class StoreFiles:
    def __init__(self, path: Path) -> None:
        # Every name of the database must lead to the same side files.
        self.database = Path(os.path.realpath(path))
        self.wal = self._add_suffix(_WAL_SUFFIX)
        self.shm = self._add_suffix(_SHM_SUFFIX)
        self.access_lock = self._add_suffix(_ACCESS_LOCK_SUFFIX)
        self.write_lock = self._add_suffix(_WRITE_LOCK_SUFFIX)
        self.high_water_mark = self._add_suffix(_HIGH_WATER_MARK_SUFFIX)
        self.seqlock = self._add_suffix(_SEQLOCK_SUFFIX)

    def _add_suffix(self, suffix: str) -> Path:
        return Path(f"{self.database}{suffix}")

    def is_uninitialized(self) -> bool:
        """Return whether the database file is missing or empty."""
        try:
            status = self.database.stat()
        except FileNotFoundError:
            return True
        if not stat.S_ISREG(status.st_mode):
            raise self._make_foreign_file_error("is not a file")
        return status.st_size == 0

    def validate_header(self) -> None:
        """Validate the database header only. This takes no lock and creates no file."""
        if self.is_uninitialized():
            return
        with closing(Connection(self.database, "immutable=1")) as connection:
            # During a checkpoint the header counts pages that are not yet written. This pragma tolerates that.
            connection.run_pragma("writable_schema = ON")
            try:
                self._check_format(connection)
            except sqlite3.DatabaseError as error:
                if errors.get_result_code(error) == sqlite3.SQLITE_NOTADB:
                    raise self._make_foreign_file_error("is not a SQLite database") from error
                raise

    def add_side_file(self, path: Path) -> Path:
        """Create the side file `path` if it is missing, with the database's owner and mode. Return `path`."""
        _create_directory(path.parent)
        with suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)
            with suppress(OSError):
                database = self.database.stat()
                path.chmod(database.st_mode & 0o666)
                if hasattr(os, "chown"):
                    os.chown(path, database.st_uid, database.st_gid)
        return path

    def check_not_truncated(self) -> None:
        """Raise `JournalCorruptionError` if an empty database file has acknowledged commits, and so is not new."""
        acknowledged = commit_counter.read_high_water_mark(self.high_water_mark)
        if acknowledged and acknowledged.commit_count and self.database.exists():
            raise self._make_lost_commits_error(0, acknowledged.commit_count)

    def create(self) -> None:
        """Create an empty store atomically. The caller has exclusive access."""
        self.check_not_truncated()
        temporary_path = self._add_suffix(_TEMPORARY_SUFFIX)
        for stale_path in (
            temporary_path,
            self.wal,
            self.shm,
            self.high_water_mark,
            self._add_suffix(_ROLLBACK_JOURNAL_SUFFIX),
        ):
            stale_path.unlink(missing_ok=True)
        try:
            self.add_side_file(temporary_path)
            _initialize_database(temporary_path)
            # An old WAL must be durably deleted before there is a database to replay it into.
            flush_directory(self.database.parent)
            temporary_path.replace(self.database)
        finally:
            temporary_path.unlink(missing_ok=True)
        flush_directory(self.database.parent)

    def verify_stored_commits(self) -> bool:
        """Raise if the store has lost commits. Return whether its last commit is known to be flushed."""
        # Read first, so that a concurrent commit cannot put it ahead of the database.
        acknowledged = commit_counter.read_high_water_mark(self.high_water_mark)
        # Neither mode checkpoints as it closes, so a corrupt WAL is preserved for salvage.
        with closing(Connection(self.database, "mode=ro" if self.wal.exists() else "immutable=1")) as reader:
            return self.verify_commit_counter(reader, acknowledged)

    def verify_commit_counter(self, reader: Connection, acknowledged: CommitCounter | None) -> bool:
        """Like `verify_stored_commits`, on a connection that was opened after `acknowledged` was read."""
        self._check_format(reader)
        stored = CommitCounter.parse(reader.location, rows.read_values(reader, [commit_counter.COMMIT_COUNTER_KEY])[0])
        if (
            acknowledged
            and acknowledged.store_id == stored.store_id
            and acknowledged.commit_count > stored.commit_count
        ):
            raise self._make_lost_commits_error(stored.commit_count, acknowledged.commit_count)
        return acknowledged == stored or stored.commit_count == 0

    def get_size(self) -> int:
        return get_file_size(self.database) + get_file_size(self.wal)

    def _check_format(self, connection: Connection) -> None:
        if connection.run_pragma("application_id") != APPLICATION_ID:
            raise self._make_foreign_file_error("is not a database of feltdb_async")
        version = connection.run_pragma("user_version")
        if version != FORMAT_VERSION:
            raise UnsupportedDurableFormatError(
                f"The store at {self.database} has format {version}, and this release reads format "
                f"{FORMAT_VERSION}. Upgrade feltdb-async."
            )

    def _make_foreign_file_error(self, reason: str) -> UnsupportedDurableFormatError:
        return UnsupportedDurableFormatError(f"{self.database} {reason}. Give the store a path of its own.")

    def _make_lost_commits_error(self, stored_count: int, acknowledged_count: int) -> JournalCorruptionError:
        return JournalCorruptionError(
            f"The store at {self.database} holds {stored_count} commits, but {acknowledged_count} were acknowledged. "
            f"It is corrupt, has lost {self.wal.name}, or was restored from a backup. To accept the older state, "
            f"delete {self.high_water_mark} and open it again."
        )


def is_store_missing(path: Path) -> bool:
    try:
        files = StoreFiles(path)
        if is_uninitialized := files.is_uninitialized():
            files.check_not_truncated()
    except OSError as error:
        raise errors.make_open_error(str(path), error) from error
    return is_uninitialized


def get_file_size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def enable_full_sync(connection: Connection) -> None:
    connection.run_pragma("synchronous = FULL")
    connection.run_pragma("fullfsync = ON")


def _initialize_database(temporary_path: Path) -> None:
    with fork_barrier, closing(Connection(temporary_path, "mode=rw")) as connection:
        connection.run_pragma(f"page_size = {PAGE_BYTES}")
        connection.run_pragma("journal_mode = MEMORY")
        enable_full_sync(connection)
        connection.run("BEGIN IMMEDIATE")
        connection.run_pragma(f"application_id = {APPLICATION_ID}")
        connection.run_pragma(f"user_version = {FORMAT_VERSION}")
        for sql in rows.SCHEMA:
            connection.run(sql)
        for statement in rows.build_statements(
            {commit_counter.COMMIT_COUNTER_KEY: CommitCounter(os.urandom(16), 0).pack()}
        ):
            connection.run(*statement)
        connection.run("COMMIT")
        connection.run_pragma("journal_mode = WAL")


def _create_directory(directory: Path) -> None:
    if not directory.is_dir():
        _create_directory(directory.parent)
        directory.mkdir(0o700, exist_ok=True)
        flush_directory(directory.parent)
