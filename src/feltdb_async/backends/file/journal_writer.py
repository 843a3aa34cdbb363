"""Every change to the active journal: commits, repair, and the switch to a new generation.

Invariants:

- A commit writes the frame, flushes, writes the marker and applies the batch, in that order. The next flush makes the
  marker durable.
- A frame that fails is truncated, and the truncation is flushed. If that fails too, the outcome is unknown and the
  handle rejects further writes.
- Nothing is written before `_verify_journal` has shown that the open journal is still the store's. A deletion after
  that check is concurrent with the commit, and so counts as having followed it.
"""

import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress

from feltdb_async.backends.base import Batch, View
from feltdb_async.backends.file import journal_format
from feltdb_async.backends.file.disk import write_all
from feltdb_async.backends.file.errors import make_replaced_error, make_write_error
from feltdb_async.backends.file.journal_follower import JournalFollower
from feltdb_async.backends.file.journal_format import MARKER_BYTES, HighWaterMark
from feltdb_async.backends.file.recovery import is_blank
from feltdb_async.backends.file.store_directory import StoreDirectory
from feltdb_async.backends.file_lock import CLOSE_LOCK_TIMEOUT_SECONDS, FileLock, hold_lock
from feltdb_async.errors import DurabilityFailureError, RecoveryRequiredError

# A flush into space that is already written changes no metadata, and is about a third quicker.
_MIN_PREALLOCATION_BYTES = 32 * 1024
_MAX_PREALLOCATION_BYTES = 1024 * 1024
# For larger frames, writing the space twice costs more than it saves.
_MAX_PREALLOCATING_FRAME_BYTES = 64 * 1024


class JournalWriter:
    """The writer's side of one open store. `lock` excludes other processes, and is None if there are none."""

    def __init__(self, directory: StoreDirectory, follower: JournalFollower, lock: FileLock | None) -> None:
        self._directory = directory
        self._disk = directory.disk
        self._follower = follower
        self._process_lock = lock
        self._thread_lock = threading.Lock()
        self._needs_full_scan = True
        """Whether the directory and the journal's tail must be scanned before the next write."""
        self._adopted_generation = 0
        self._allocated_end = 0
        """The estimated length of the file. A wrong estimate affects only performance."""
        self._failure: BaseException | None = None

    def run_with_write_lock[T, R](self, action: Callable[[T], R], argument: T) -> R:
        """Take the write lock, catch up with the journal and repair it, and return `action(argument)`."""
        with self._thread_lock:
            if self._failure is not None:
                raise self._make_recovery_required_error() from self._failure
            if self._process_lock is None:
                self._prepare_write(self.recover_journal if self._needs_full_scan else self._verify_journal)
                return action(argument)
            with self._process_lock:
                self._prepare_write(self.recover_journal)
                self._follower.is_writing = True
                try:
                    return action(argument)
                finally:
                    self._follower.is_writing = False

    def commit(self, decide: Callable[[View], Batch]) -> None:
        """Append the batch that `decide` returns. The caller holds the write lock."""
        follower = self._follower
        batch = decide(follower.table.current)
        if not batch:
            return
        reader = follower.reader
        chunks = journal_format.encode_in_chunks(batch)
        chunks[0] = journal_format.encode_frame_header(reader.salt, reader.sequence + 1, *chunks) + chunks[0]
        last_chunk, offset, flushing = chunks.pop(), reader.end, False
        try:
            try:
                while chunks:
                    write_all(self._disk, reader.handle, offset, chunks[0])
                    offset += len(chunks.pop(0))
                if offset + len(last_chunk) + MARKER_BYTES <= self._allocated_end:
                    write_all(self._disk, reader.handle, offset, last_chunk)
                else:
                    self._append(offset, last_chunk)
                flushing = True
                self._disk.flush(reader.handle)
            except OSError as error:
                self._roll_back_frame(error)
                write_error = error
            else:
                self._publish(offset + len(last_chunk) - reader.end, batch)
                return
        except BaseException as error:
            self._failure = error
            raise
        raise make_write_error(self._directory.path, write_error, flushing=flushing) from write_error

    def replace_journal(self) -> None:
        """Rename the flushed temporary journal to the next generation. The caller holds the write lock."""
        reader = self._follower.reader
        self._needs_full_scan = True
        try:
            # Other processes poll only this offset, so the marker must be written before the new file exists.
            write_all(self._disk, reader.handle, reader.end, journal_format.JOURNAL_REPLACED_MARKER)
            self._disk.rename(
                self._directory.temporary_journal_path, self._directory.get_journal_path(reader.generation + 1)
            )
        finally:
            self.recover_journal()

    def recover_journal(self) -> None:
        """Catch up, and complete any interrupted commit or compaction. The caller holds the write lock."""
        follower = self._follower
        ends_cleanly = follower.catch_up(scan_to_end=self._needs_full_scan)
        if not ends_cleanly and not self._needs_full_scan:
            self._needs_full_scan = True
            follower.catch_up(scan_to_end=True)
        self._verify_journal()
        if follower.reader.generation != self._adopted_generation:
            self._adopt_generation()
        if self._needs_full_scan:
            self._repair_tail()
            self._needs_full_scan = False
        if follower.reader.missing_markers:
            self._restore_markers()

    def finalize_journal(self) -> None:
        """Flush the last marker, release the preallocated space, and write the high-water mark."""
        lock = self._process_lock
        with self._thread_lock, hold_lock(lock, CLOSE_LOCK_TIMEOUT_SECONDS) if lock else nullcontext():
            reader = self._follower.reader
            # If another process has written since, that process finalizes the journal.
            if self._failure or self._needs_full_scan or reader.generation != self._adopted_generation:
                return
            if not reader.is_at_end():
                return
            self._verify_journal()
            if (
                self._directory.read_high_water_mark() == reader.position
                and self._disk.size(reader.handle) == reader.end
            ):
                return
            self._directory.write_high_water_mark(reader.position, reader.handle)
            self._restore_markers()
            self._truncate_and_flush(reader.end)

    def cancel_waiting(self) -> None:
        """Make a write that is waiting for another process's lock fail now."""
        if self._process_lock:
            self._process_lock.cancel_waiting()

    def _prepare_write(self, prepare: Callable[[], None]) -> None:
        try:
            prepare()
        except OSError as error:
            raise make_write_error(self._directory.path, error) from error

    def _verify_journal(self) -> None:
        """Raise unless the next open would read the journal that this handle has open."""
        self._follower.reader.verify_not_overwritten()
        if open_directory := self._directory.open_directory:
            open_directory.verify_entries(self._verify_journal_name)

    def _verify_journal_name(self) -> None:
        directory, reader = self._directory, self._follower.reader
        if (
            not directory.is_linked(reader.path, reader.handle)
            or directory.find_newest_generation() != reader.generation
        ):
            raise make_replaced_error(reader.path)

    def _append(self, offset: int, end_of_frame: bytes) -> None:
        reader = self._follower.reader
        write_all(self._disk, reader.handle, offset, end_of_frame + bytes(MARKER_BYTES))
        self._allocated_end = offset + len(end_of_frame) + MARKER_BYTES
        if self._allocated_end - reader.end <= _MAX_PREALLOCATING_FRAME_BYTES:
            # A failed preallocation must not fail a commit that fits.
            with suppress(OSError):
                size = self._disk.size(reader.handle)
                if size <= self._allocated_end:
                    preallocation_bytes = min(max(reader.end // 4, _MIN_PREALLOCATION_BYTES), _MAX_PREALLOCATION_BYTES)
                    size += self._disk.write(reader.handle, size, bytes(preallocation_bytes))
                self._allocated_end = size

    def _publish(self, frame_bytes: int, batch: Batch) -> None:
        """Make the flushed frame at the reader's position visible to this process and to the others."""
        follower = self._follower
        reader = follower.reader
        offset, sequence = reader.end + frame_bytes, reader.sequence + 1
        with follower.lock:
            # Others see the frame from its marker on, so readers here must now wait for the table.
            follower.is_writing = False
            try:
                write_all(self._disk, reader.handle, offset, journal_format.encode_marker(reader.salt, sequence))
            except OSError:
                reader.missing_markers.append((offset, sequence))
                self._directory.write_high_water_mark(HighWaterMark(reader.generation, sequence), reader.handle)
            follower.table.apply(batch)
            reader.advance(1, frame_bytes + MARKER_BYTES, frame_bytes + MARKER_BYTES)

    def _roll_back_frame(self, cause: OSError) -> None:
        self._rewrite_last_marker()
        try:
            self._truncate_and_flush(self._follower.reader.end)
        except OSError as error:
            raise DurabilityFailureError(
                f"A write to the store at {self._directory.path} failed ({cause}) and could not be erased "
                f"({error}), so it may or may not be stored. Check the disk, reopen the store, and repeat "
                "the write under the same transaction id."
            ) from cause

    def _truncate_and_flush(self, size: int) -> None:
        handle = self._follower.reader.handle
        self._allocated_end = 0
        self._disk.truncate(handle, size)
        try:
            self._disk.flush(handle)
        except OSError:
            self._rewrite_last_marker()
            raise

    def _rewrite_last_marker(self) -> None:
        """A failed flush may drop the previous commit's marker, and no later flush would write it."""
        reader = self._follower.reader
        if reader.sequence:
            reader.missing_markers.append((reader.end - MARKER_BYTES, reader.sequence))
            self._restore_markers()

    def _adopt_generation(self) -> None:
        """Make the journal's name durable, since no commit may depend on a rename that a power loss could undo."""
        reader = self._follower.reader
        if self._directory.read_high_water_mark().generation != reader.generation:
            try:
                self._disk.flush_directory(self._directory.path)
            except OSError as error:
                self._failure = error
                raise
            self._directory.write_high_water_mark(reader.position, reader.handle)
        self._directory.remove_journals_before(reader.generation)
        self._adopted_generation = reader.generation
        self._allocated_end = 0

    def _repair_tail(self) -> None:
        reader = self._follower.reader
        payload = reader.read_next_payload()
        if payload is not None:
            batch = reader.decode([payload])
            # After a failed flush the frame reads back although no later flush would write it.
            frame = journal_format.encode_frame_header(reader.salt, reader.sequence + 1, payload) + payload
            write_all(self._disk, reader.handle, reader.end, frame)
            self._truncate_and_flush(min(reader.end + len(frame) + MARKER_BYTES, self._disk.size(reader.handle)))
            self._publish(len(frame), batch)
        elif not all(map(is_blank, reader.iter_chunks(reader.end))):
            self._truncate_and_flush(reader.end)

    def _restore_markers(self) -> None:
        reader = self._follower.reader
        with suppress(OSError):
            while reader.missing_markers:
                offset, sequence = reader.missing_markers[-1]
                write_all(self._disk, reader.handle, offset, journal_format.encode_marker(reader.salt, sequence))
                reader.missing_markers.pop()

    def _make_recovery_required_error(self) -> RecoveryRequiredError:
        return RecoveryRequiredError(
            f"The store at {self._directory.path} rejects writes, because an earlier write has an "
            "unknown outcome. Check the disk, then close the store and open it again."
        )
