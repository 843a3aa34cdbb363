"""The files of a store: their names, the creation of a new store, and the durable high-water mark.

The high-water mark is a side file that names a frame known to be flushed. It distinguishes a deleted or truncated
journal from a new or shorter one. It is never ahead of the flushed data, so it needs no flush itself.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from feltdb_async.backends.descriptors import get_identity
from feltdb_async.backends.directories import Directory
from feltdb_async.backends.file import journal_format
from feltdb_async.backends.file.disk import Disk, write_all
from feltdb_async.backends.file.errors import make_unavailable_error
from feltdb_async.backends.file.journal_format import HighWaterMark, JournalHeader
from feltdb_async.backends.file_lock import DEFAULT_LOCK_TIMEOUT_SECONDS, FileLock
from feltdb_async.errors import JournalCorruptionError, UnsupportedDurableFormatError

ACCESS_LOCK = "access.lock"
WRITER_LOCK = "writer.lock"
COMPACTION_LOCK = "compaction.lock"
HIGH_WATER_MARK_FILE = "witness.felt"
TEMPORARY_JOURNAL = "draft.felt"

_JOURNAL_PREFIX, _JOURNAL_SUFFIX = "journal-", ".felt"
_JOURNAL_PATTERN = re.compile(_JOURNAL_PREFIX + "([0-9]{8}|[1-9][0-9]{8,})" + re.escape(_JOURNAL_SUFFIX))
_SIDE_FILES = {ACCESS_LOCK, WRITER_LOCK, COMPACTION_LOCK, HIGH_WATER_MARK_FILE, TEMPORARY_JOURNAL}
_IGNORED_NAME_PATTERN = re.compile(
    r"lost\+found|\.DS_Store|\._.*|\.git(keep|ignore)|\.keep|\.placeholder|\.directory|\.snapshots?|\.zfs"
    r"|\.fseventsd|\.Spotlight-V100|\.Trash.*|Thumbs\.db|desktop\.ini|System Volume Information|\$RECYCLE\.BIN"
)


def _parse_generations(names: list[str]) -> list[int]:
    return [int(match[1]) for name in names if (match := _JOURNAL_PATTERN.fullmatch(name))]


class StoreDirectory:
    """A store's directory. Given an open `Directory`, it reaches only that one, whatever its path names later."""

    def __init__(
        self,
        disk: Disk,
        location: Path | Directory,
        *,
        lock_timeout: float = DEFAULT_LOCK_TIMEOUT_SECONDS,
        read_only: bool = False,
    ) -> None:
        self.disk = disk
        self.path = location.path if isinstance(location, Directory) else location
        self.open_directory = location if isinstance(location, Directory) and location.descriptor else None
        self.temporary_journal_path = self.path / TEMPORARY_JOURNAL
        """A journal that is still being written, which recovery ignores."""
        self.open_file = disk.open_read_only if read_only else disk.open
        self.lock_timeout = lock_timeout

    def open_lock(self, name: str) -> FileLock:
        lock = self.disk.lock(self.path / name)
        lock.timeout = self.lock_timeout
        return lock

    def is_linked(self, path: Path, handle: int) -> bool:
        """Return whether `path` still names the open file. Windows lets nobody delete or rename an open file."""
        return not self.open_directory or self.open_directory.get_entry_identity(path.name) == get_identity(
            os.fstat(handle)
        )

    def get_journal_path(self, generation: int) -> Path:
        return self.path / f"{_JOURNAL_PREFIX}{generation:08d}{_JOURNAL_SUFFIX}"

    def contains_store(self) -> bool:
        """Return True for a store, and False for a path where one may be created. Raise for anything else."""
        try:
            names = self.disk.names(self.path)
        except FileNotFoundError:
            return False
        except NotADirectoryError:
            raise UnsupportedDurableFormatError(
                f"{self.path} is a file, or lies under one, and a File store is a directory. Choose another "
                "path, or use a sqlite:/// URL if this is a SQLite store."
            ) from None
        if _parse_generations(names):
            return True
        if HIGH_WATER_MARK_FILE in names:
            raise self._make_missing_journal_error()
        if foreign_names := sorted(
            name for name in names if name not in _SIDE_FILES and not _IGNORED_NAME_PATTERN.fullmatch(name)
        ):
            raise UnsupportedDurableFormatError(
                f"{self.path} is not a store, and holds other files such as {foreign_names[0]!r}. "
                "Choose a new or empty directory."
            )
        return False

    def is_store_missing(self) -> bool:
        try:
            return not self.contains_store()
        except OSError as error:
            raise make_unavailable_error(self.path, "open", error) from error

    def find_newest_generation(self) -> int:
        """Return the generation of the active journal."""
        generations = _parse_generations(self.disk.names(self.path))
        if not generations:
            raise self._make_missing_journal_error()
        return max(generations)

    def _make_missing_journal_error(self) -> JournalCorruptionError:
        return JournalCorruptionError(
            f"The journal of the store at {self.path} is missing. Restore the directory from a backup, "
            "or delete the directory to start an empty store."
        )

    def create_directory(self) -> None:
        self._create_with_parents(self.path)

    def _create_with_parents(self, directory: Path) -> None:
        if directory == directory.parent:
            return
        if not self.disk.exists(directory):
            self._create_with_parents(directory.parent)
            with suppress(FileExistsError):
                self.disk.create_directory(directory, private=directory == self.path)
        # Flush for an existing directory too: its creator may have crashed, or not have flushed yet.
        with suppress(PermissionError):
            self.disk.flush_directory(directory.parent)

    def create_first_journal(self) -> None:
        """The caller holds the write lock. The first writer that uses the journal flushes the directory."""
        try:
            handle = self.create_temporary_journal()
            try:
                header = JournalHeader(1, self.disk.random_bytes(journal_format.SALT_BYTES))
                write_all(self.disk, handle, 0, journal_format.encode_header(header))
                self.disk.flush(handle)
            finally:
                self.disk.close(handle)
            self.disk.rename(self.temporary_journal_path, self.get_journal_path(1))
        except OSError:
            self.remove_temporary_journal()
            raise

    def create_temporary_journal(self, template_handle: int | None = None) -> int:
        self.remove_temporary_journal()
        return self.disk.create(self.temporary_journal_path, template_handle)

    def remove_temporary_journal(self) -> None:
        with suppress(OSError):
            self.disk.remove(self.temporary_journal_path)

    def remove_journals_before(self, generation: int) -> None:
        """Remove the journals older than `generation`. After a failure, the next compaction or open retries."""
        with suppress(OSError):
            for older in _parse_generations(self.disk.names(self.path)):
                if older < generation:
                    with suppress(OSError):
                        self.disk.remove(self.get_journal_path(older))

    def read_high_water_mark(self) -> HighWaterMark:
        try:
            handle = self.open_file(self.path / HIGH_WATER_MARK_FILE)
        except FileNotFoundError:
            return journal_format.NO_HIGH_WATER_MARK
        try:
            return journal_format.decode_high_water_mark(
                self.disk.read(handle, 0, journal_format.HIGH_WATER_MARK_BYTES)
            )
        finally:
            self.disk.close(handle)

    def write_high_water_mark(self, high_water_mark: HighWaterMark, template_handle: int) -> None:
        """The caller holds the write lock. Errors are ignored, since a stale mark loses no data."""
        path = self.path / HIGH_WATER_MARK_FILE
        with suppress(OSError):
            handle = self.disk.open(path) if self.disk.exists(path) else self.disk.create(path, template_handle)
            try:
                write_all(self.disk, handle, 0, journal_format.encode_high_water_mark(high_water_mark))
            finally:
                self.disk.close(handle)
