"""Journal compaction, which runs in small steps concurrently with commits.

The table is copied while it changes, and then every frame committed since the copy began is appended. Replaying those
frames overwrites any inconsistent entry of the copy, so no snapshot is needed. Only the start, the last few frames and
the switch to the new journal need the write lock.
"""

import errno
import os
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing

from feltdb_async.backends.base import Batch
from feltdb_async.backends.file import journal_format
from feltdb_async.backends.file.disk import write_all
from feltdb_async.backends.file.errors import logger, make_write_error
from feltdb_async.backends.file.journal_follower import JournalFollower
from feltdb_async.backends.file.journal_format import JournalHeader
from feltdb_async.backends.file.journal_reader import JournalReader
from feltdb_async.backends.file.journal_writer import JournalWriter
from feltdb_async.backends.file.store_directory import COMPACTION_LOCK, StoreDirectory
from feltdb_async.backends.versioned_map import VersionedMap
from feltdb_async.errors import FeltDBError
from feltdb_async.limits import MAX_BACKEND_KEY_BYTES

_TOLERATED_WASTE_BYTES = 2 * 1024 * 1024
_ENCODING_BYTES_PER_KEY = 4
_KEYS_PER_STEP = 512
_BYTES_PER_STEP = 256 * 1024
# Bounds the flush that commits wait for at the switch, and the one that a close waits for.
_UNFLUSHED_BYTES = 4 * 1024 * 1024
_CATCH_UP_FACTOR = 3
_AFTER_LAST_KEY = b"\xff" * (MAX_BACKEND_KEY_BYTES + 1)


def _estimate_compacted_bytes(table: VersionedMap) -> int:
    return table.live_bytes + _ENCODING_BYTES_PER_KEY * len(table)


def _iter_table_batches(table: VersionedMap) -> Iterator[Batch]:
    """Yield the table in key order, up to its current last key, so that inserts cannot prolong the scan."""
    last = table.current.scan(b"", _AFTER_LAST_KEY, 1, True)
    start, stop = b"", last[0][0] + b"\x00" if last else b""
    while pairs := table.current.scan(start, stop, _KEYS_PER_STEP, False):
        batch: Batch = {}
        size = 0
        for key, value in pairs:
            if size >= _BYTES_PER_STEP:
                yield batch
                batch, size = {}, 0
            batch[key] = value
            size += len(key) + len(value)
        yield batch
        start = pairs[-1][0] + b"\x00"


class _TemporaryJournal:
    """The next generation while it is being written."""

    def __init__(self, directory: StoreDirectory, template_handle: int) -> None:
        self._directory = directory
        self._disk = directory.disk
        self._handle: int | None = directory.create_temporary_journal(template_handle)
        self._salt = self._disk.random_bytes(journal_format.SALT_BYTES)
        self._sequence = 0
        self._end = self._flushed_end = journal_format.JOURNAL_HEADER_BYTES

    def append(self, payloads: list[bytes]) -> None:
        assert self._handle is not None
        chunks: list[bytes] = []
        for payload in payloads:
            self._sequence += 1
            frame_header = journal_format.encode_frame_header(self._salt, self._sequence, payload)
            chunks += frame_header, payload, journal_format.encode_marker(self._salt, self._sequence)
        data = b"".join(chunks)
        write_all(self._disk, self._handle, self._end, data)
        self._end += len(data)
        if self._end - self._flushed_end >= _UNFLUSHED_BYTES:
            self._disk.flush(self._handle)
            self._flushed_end = self._end

    def verify_name(self) -> None:
        """If the compaction lock was deleted, a second compaction may have put its own file in place of this one."""
        assert self._handle is not None
        if not self._directory.is_linked(self._directory.temporary_journal_path, self._handle):
            raise OSError(
                errno.ENOENT,
                f"{self._directory.temporary_journal_path.name} was deleted or replaced during the compaction",
            )

    def seal(self, parent: JournalReader) -> None:
        assert self._handle is not None
        header = JournalHeader(parent.generation + 1, self._salt, self._sequence, self._end, parent.sequence)
        write_all(self._disk, self._handle, 0, journal_format.encode_header(header))
        self._disk.flush(self._handle)
        self.close()

    def close(self) -> None:
        handle, self._handle = self._handle, None
        if handle is not None:
            self._disk.close(handle)


class Compactor:
    """Runs one compaction at a time: on a background thread, synchronously, or step by step."""

    def __init__(self, directory: StoreDirectory, follower: JournalFollower, writer: JournalWriter) -> None:
        self._directory = directory
        self._follower = follower
        self._writer = writer
        self._steps: Generator[bool] | None = None
        self._thread: threading.Thread | None = None
        self._is_stopping = False
        self._next_attempt_time = 0.0
        self._pid = os.getpid()

    def is_due(self, threshold_factor: int = 1) -> bool:
        """Return whether the journal exceeds `threshold_factor` times the compaction threshold."""
        end, table = self._follower.reader.end, self._follower.table
        return end > 2 * table.live_bytes + _TOLERATED_WASTE_BYTES and end > threshold_factor * (
            2 * _estimate_compacted_bytes(table) + _TOLERATED_WASTE_BYTES
        )

    def start(self) -> None:
        """Start a compaction on a background thread, unless one is running or has failed recently."""
        if (self._thread and self._thread.is_alive()) or time.monotonic() < self._next_attempt_time:
            return
        thread = threading.Thread(target=self.try_compact, name="feltdb-compaction", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            self._postpone(error, 1.0)
        else:
            self._thread = thread

    def try_compact(self) -> None:
        """Compact, unless another process is doing so. A failure harms no commit, so it is only logged."""
        started = time.monotonic()
        try:
            if not self.run_step():
                self._next_attempt_time = started + 0.05
                return
            while not self._is_stopping and self.run_step():
                pass
        except FeltDBError as error:
            if not self._is_stopping:
                self._postpone(error, max(1.0, 10 * (time.monotonic() - started)))

    def run(self) -> None:
        """Compact now, after any other process that is doing so."""
        self.stop()
        # This fails if the directory no longer holds this store, before a lock file is created in it.
        self._writer.run_with_write_lock(lambda _: None, None)
        self._steps = self._compact(wait=True)
        while self.run_step():
            pass

    def run_step(self) -> bool:
        """Run one step, starting a compaction if necessary. Return whether more steps remain."""
        steps, self._steps = self._steps or self._compact(wait=False), None
        try:
            has_more_steps = next(steps, False)
        except OSError as error:
            raise make_write_error(self._directory.path, error) from error
        if has_more_steps:
            self._steps = steps
        return has_more_steps

    def join(self) -> None:
        """Stop the background thread after its current step."""
        if self._thread is not None:
            self._is_stopping = True
            self._thread.join()
            self._thread, self._is_stopping = None, False

    def stop(self) -> None:
        """Abort a running compaction, and remove its temporary journal."""
        self.join()
        if self._steps is not None:
            steps, self._steps = self._steps, None
            steps.close()

    def close(self) -> None:
        """Like `stop`, but cancel a wait for another process's write lock. Later waits for that lock fail too."""
        if self._thread is not None:
            self._is_stopping = True
            self._writer.cancel_waiting()
        self.stop()

    def remove_abandoned_journal(self) -> None:
        with closing(self._directory.open_lock(COMPACTION_LOCK)) as lock:
            if lock.try_acquire():
                self._directory.remove_temporary_journal()

    def _postpone(self, error: Exception, seconds: float) -> None:
        self._next_attempt_time = time.monotonic() + seconds
        logger.warning("Could not compact %s, and will try again later: %s", self._directory.path, error)

    def _compact(self, *, wait: bool) -> Generator[bool]:
        resources = ExitStack()
        try:
            lock = resources.enter_context(closing(self._directory.open_lock(COMPACTION_LOCK)))
            if wait:
                resources.enter_context(lock)
            elif not lock.try_acquire():
                return
            resources.callback(self._directory.remove_temporary_journal)
            yield from self._rewrite(resources)
        finally:
            # A forked child may finalize this generator, but the temporary journal belongs to its parent.
            if os.getpid() == self._pid:
                resources.close()

    def _begin_rewrite(self, resources: ExitStack) -> tuple[JournalReader, _TemporaryJournal]:
        """Create the temporary journal. The write lock keeps this from racing with another compaction's rename."""
        directory, follower = self._directory, self._follower
        available_bytes = directory.disk.free_bytes(directory.path)
        if available_bytes is not None and available_bytes < _estimate_compacted_bytes(follower.table):
            raise OSError(
                errno.ENOSPC,
                f"Compaction needs space for a second copy of the data, but {available_bytes} bytes are free",
            )
        # It stays open past the switch, so that the old file's space is freed outside the write lock.
        source = resources.enter_context(closing(JournalReader(directory, follower.reader.generation)))
        with follower.lock:
            source.sequence, source.end = follower.reader.sequence, follower.reader.end
        return source, resources.enter_context(closing(_TemporaryJournal(directory, source.handle)))

    def _rewrite(self, resources: ExitStack) -> Iterator[bool]:
        directory, follower = self._directory, self._follower
        directory.remove_temporary_journal()
        # From here on the generation and the table stay the same: only the compaction lock's owner replaces them.
        source, new_journal = self._writer.run_with_write_lock(self._begin_rewrite, resources)
        yield True

        for batch in _iter_table_batches(follower.table):
            new_journal.append([journal_format.encode_batch(batch)])
            yield True

        new_journal.verify_name()
        # Past this offset the remaining frames are copied under the write lock, so that writers cannot outrun the copy.
        catch_up_end_offset = source.end + _CATCH_UP_FACTOR * max(follower.reader.end - source.end, _BYTES_PER_STEP)
        for payloads in source.iter_payloads(follower.reader.position):
            if source.end > catch_up_end_offset:
                break
            new_journal.append(payloads)
            yield True

        def switch_journal(_: None) -> None:
            new_journal.verify_name()
            for payloads in source.iter_payloads(follower.reader.position):
                new_journal.append(payloads)
            new_journal.seal(source)
            self._writer.replace_journal()

        self._writer.run_with_write_lock(switch_journal, None)
        source.close()
        directory.remove_journals_before(source.generation + 1)
