"""Write transactions. Everything here runs under the write lock.

That lock excludes other writers, so reads need no SQLite transaction, and a small batch is one statement.

A failed commit can leave complete frames at the end of the WAL, which are invisible now but replayed after a crash. The
next commit overwrites the first of them, which breaks the checksum chain for all. So a failure is followed by an empty
commit, and the batch is reported as not stored only once that is flushed.

A full disk may reject the empty commit too. The batch is then not stored if the WAL lacks its last frame, since only
that frame commits. A rejected write does not prove this: an older frame may have left the same bytes there.
"""

from collections.abc import Callable
from contextlib import suppress

from feltdb_async.backends.base import Batch, View
from feltdb_async.backends.sqlite import commit_counter, errors, rows, wal
from feltdb_async.backends.sqlite.checkpoints import Checkpointer
from feltdb_async.backends.sqlite.commit_counter import CommitCounter, HighWaterMarkWriter
from feltdb_async.backends.sqlite.connection import Connection
from feltdb_async.backends.sqlite.errors import SQLITE_ERRORS
from feltdb_async.backends.sqlite.files import PAGE_BYTES, enable_full_sync
from feltdb_async.backends.sqlite.open_files import OpenFiles
from feltdb_async.backends.sqlite.seqlock import SeqlockCounter
from feltdb_async.backends.sqlite.write_view import WriteView
from feltdb_async.errors import (
    ContractUnsupportedError,
    DurabilityFailureError,
    FeltDBError,
    RecoveryRequiredError,
    StorageFullError,
    StorageWriteFailedError,
)

_CACHE_KIB = 8192


class Writer:
    def __init__(
        self, connection: Connection, open_files: OpenFiles, mark_writer: HighWaterMarkWriter, seqlock: SeqlockCounter
    ) -> None:
        self._connection = connection
        self._location = connection.location
        self._mark_writer = mark_writer
        self._seqlock = seqlock
        self._open_files = open_files
        self._wal = open_files.resolve_paths().wal
        self.failure: Exception | None = None
        """The error after which this handle may neither write nor checkpoint."""
        enable_full_sync(connection)
        if connection.run_pragma("journal_mode = WAL") != b"wal":
            raise ContractUnsupportedError(f"SQLite cannot keep a WAL at {self._location}. Use a local disk.")
        connection.run_pragma(f"cache_size = -{_CACHE_KIB}")
        connection.run_pragma("temp_store = MEMORY")
        connection.run_pragma("secure_delete = FAST")
        self._checkpoints = Checkpointer(connection, self._wal, open_files.has_offline_views)

    def run_write_transaction(self, decide: Callable[[View], Batch]) -> None:
        self._require_writable()
        view = WriteView(self._connection)
        batch = decide(view)
        if not batch:
            return
        before = view.read_commit_counter()
        after = before.pack(increment=1)
        batch = {**batch, commit_counter.COMMIT_COUNTER_KEY: after}
        with self._seqlock:
            try:
                self._commit(rows.build_statements(batch))
            except (*SQLITE_ERRORS, MemoryError) as error:
                raise self._roll_back_failed_commit(error, before) from error
        self._mark_writer.write(after)
        try:
            value_bytes = sum(map(len, filter(None, batch.values())))
            self._checkpoints.after_commit(len(batch) + value_bytes // PAGE_BYTES)
        except (*SQLITE_ERRORS, OSError) as error:
            # The batch is safe in the WAL, even if the checkpoint failed.
            self._record_failed_flush(error)

    def recover_wal(self) -> None:
        """Rewrite the frames that a crash left in the WAL, since they may have reached only the page cache."""
        try:
            self._checkpoints.truncate()
        except SQLITE_ERRORS as error:
            # The store must open on a full disk.
            if not errors.is_rejected_write(error):
                raise
        with suppress(StorageFullError, StorageWriteFailedError):
            # A batch with nothing but the counter, which `run_write_transaction` fills in.
            self.run_write_transaction(lambda view: {commit_counter.COMMIT_COUNTER_KEY: b""})

    def compact(self) -> None:
        self._require_writable()
        try:
            # VACUUM would drop the rows that a corrupt page hides, together with all evidence of the corruption.
            rows.check_structure(self._connection)
            # The working copy is as large as the store.
            self._connection.run_pragma("temp_store = FILE")
            try:
                self._connection.run("VACUUM")
            finally:
                self._connection.run_pragma("temp_store = MEMORY")
                self._checkpoints.truncate()
        except SQLITE_ERRORS as error:
            self._record_failed_flush(error)
            raise errors.make_write_error(self._location, error) from error

    def verify_files(self) -> None:
        """Raise `RecoveryRequiredError` if the open files are no longer the store's, and follow a renamed directory."""
        try:
            wal_path = self._open_files.verify().wal
        except RecoveryRequiredError:
            if not (self._open_files.is_overwritten or self.failure):
                # This saves the commits in a deleted WAL, and leaves none to be replayed into a replaced database.
                self._truncate_wal()
            raise
        except OSError as error:
            raise errors.make_write_error(self._location, error) from error
        if wal_path is not self._wal:
            self._wal = wal_path
            self._checkpoints = Checkpointer(self._connection, wal_path, self._open_files.has_offline_views)

    def _commit(self, statements: list[rows.Statement]) -> None:
        connection = self._connection
        if len(statements) == 1:
            connection.run(*statements[0])
            return
        with connection.guard:
            connection.run("BEGIN IMMEDIATE")
            try:
                for statement in statements:
                    connection.run(*statement)
                connection.run("COMMIT")
            except BaseException:
                connection.roll_back()
                raise

    def _roll_back_failed_commit(self, error: Exception, before: CommitCounter) -> FeltDBError:
        """Ensure that a failed batch can never be replayed, and return the error that describes the outcome."""
        if errors.is_before_commit(error):
            return errors.make_write_error(self._location, error)
        after = before.pack(increment=1)
        is_rejected = errors.is_rejected_write(error)
        is_incomplete = is_rejected and not wal.may_replay(self._wal, after)
        try:
            if WriteView(self._connection).read_commit_counter() != before:
                return self._fail_with_unknown_outcome(error)
            self._commit(rows.build_statements({commit_counter.COMMIT_COUNTER_KEY: after}))
        except (*SQLITE_ERRORS, MemoryError, FeltDBError) as retry_error:
            if not (is_incomplete and errors.is_rejected_write(retry_error)):
                return self._fail_with_unknown_outcome(error)
        if is_rejected:
            # The WAL itself may be what fills the disk, and no later commit could restart it.
            self._truncate_wal()
        return errors.make_write_error(self._location, error)

    def _truncate_wal(self) -> None:
        try:
            self._checkpoints.truncate()
        except SQLITE_ERRORS as error:
            self._record_failed_flush(error)

    def _fail_with_unknown_outcome(self, error: Exception) -> DurabilityFailureError:
        self.failure = error
        return DurabilityFailureError(
            f"A write to {self._location} failed and could not be erased: {error}. Check the disk, reopen "
            "the store, and repeat the write under the same transaction id."
        )

    def _record_failed_flush(self, error: Exception) -> None:
        # A second flush would succeed without the lost pages, and the WAL that has them would be dropped.
        if errors.is_failed_flush(error):
            self.failure = error

    def _require_writable(self) -> None:
        if self.failure:
            raise RecoveryRequiredError(
                f"The disk under {self._location} has failed: {self.failure}. Check it, and reopen the store."
            ) from self.failure
        self.verify_files()
