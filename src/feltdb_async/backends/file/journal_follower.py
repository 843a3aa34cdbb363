"""The state in RAM, which follows the commits of other processes without taking a lock on the store."""

import threading

from anyio import WouldBlock

from feltdb_async.backends.base import View
from feltdb_async.backends.file.errors import make_unavailable_error
from feltdb_async.backends.file.journal_reader import JournalReader, verify_journal
from feltdb_async.backends.file.store_directory import StoreDirectory
from feltdb_async.backends.versioned_map import VersionedMap


class JournalFollower:
    """`table` holds exactly the frames before the position of `reader`."""

    def __init__(self, directory: StoreDirectory) -> None:
        self._directory = directory
        self.lock = threading.Lock()
        """Keeps `table` and `reader` consistent with each other. It is never held across a flush."""
        self.is_writing = False
        """True while this process holds the write lock and has caught up, so that no newer frame can exist."""
        self.reader, self.table = self._load()

    def close(self) -> None:
        with self.lock:
            self.reader.close()

    def open_view(self) -> View:
        """Catch up with other processes, and return a view of the result."""
        if not self.is_writing:
            try:
                self.catch_up()
            except OSError as error:
                raise make_unavailable_error(self._directory.path, "read", error) from error
        return self.table.current

    def check_journal(self) -> None:
        try:
            verify_journal(self._directory, self.reader.position)
        except OSError as error:
            raise make_unavailable_error(self._directory.path, "check", error) from error

    def get_journal_size(self) -> int:
        """Return the length of the journal, preallocated space included."""
        try:
            with self.lock:
                return self._directory.disk.size(self.reader.handle)
        except OSError as error:
            raise make_unavailable_error(self._directory.path, "measure", error) from error

    def get_current_table(self) -> VersionedMap:
        """Return the table. Raise `WouldBlock` unless one small read shows that it is up to date."""
        if self.is_writing:
            return self.table
        if not self.lock.acquire(blocking=False):
            raise WouldBlock
        try:
            is_current = self.reader.is_at_end()
        except OSError:
            is_current = False
        finally:
            self.lock.release()
        if not is_current:
            raise WouldBlock
        return self.table

    def catch_up(self, *, scan_to_end: bool = False) -> bool:
        """Apply every committed frame. Return True if the bytes after them are known to be unused."""
        with self.lock:
            if not scan_to_end and self.reader.is_at_end():
                return True
            self.reader.verify_not_overwritten()
            while True:
                reader = self.reader
                for batch in reader.iter_batches():
                    self.table.apply(batch)
                if not scan_to_end and reader.is_at_end():
                    return True
                # In this order, so that the high-water mark cannot name a journal newer than the listing's.
                high_water_mark = self._directory.read_high_water_mark()
                if self._directory.find_newest_generation() == reader.generation:
                    break
                self._follow_compaction()
            if scan_to_end or high_water_mark > reader.position:
                for batch in reader.iter_batches(high_water_mark, scan_to_end=scan_to_end):
                    self.table.apply(batch)
            return False

    def _follow_compaction(self) -> None:
        old, new = self.reader, JournalReader.open_newest(self._directory)
        header = new.header
        if (header.generation - 1, header.parent_sequence) == old.position:
            new.sequence, new.end = header.sealed_sequence, header.sealed_end
            self.reader = new
        else:
            # The intermediate frames were deleted, so reload. Open views keep their old table.
            new.close()
            self.reader, self.table = self._load()
        old.close()

    def _load(self) -> tuple[JournalReader, VersionedMap]:
        high_water_mark, table = self._directory.read_high_water_mark(), VersionedMap()
        reader = JournalReader.open_newest(self._directory)
        try:
            for batch in reader.iter_batches(high_water_mark, scan_to_end=True):
                table.apply(batch)
        except BaseException:
            reader.close()
            raise
        return reader, table
