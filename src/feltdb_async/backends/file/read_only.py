"""Reading a File store without modifying it. A reader holds no lock, so it works beside an exclusive writer too."""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NoReturn

from feltdb_async.backends.base import Access, Batch, BlockingBackend, View
from feltdb_async.backends.directories import Directory
from feltdb_async.backends.file.disk import Disk
from feltdb_async.backends.file.errors import make_unavailable_error
from feltdb_async.backends.file.journal_follower import JournalFollower
from feltdb_async.backends.file.journal_format import FRAME_HEADER_BYTES, MARKER_BYTES
from feltdb_async.backends.file.store_directory import ACCESS_LOCK, WRITER_LOCK, StoreDirectory
from feltdb_async.backends.file_lock import FileLock
from feltdb_async.errors import DatabaseClosedError, ReadOnlyError


class ReadOnlyFile(BlockingBackend):
    """What `File.as_read_only` returns."""

    name = "file"
    durable = True
    held_in_ram = True
    access_modes = ("shared",)

    def __init__(self, disk: Disk, path: Path) -> None:
        self.location = str(path)
        self._directory = StoreDirectory(disk, path)
        self._follower: JournalFollower | None = None
        self._resources = ExitStack()

    def is_missing(self) -> bool:
        return self._directory.is_store_missing()

    def open(self, access: Access) -> None:
        try:
            with ExitStack() as resources:
                open_directory = resources.enter_context(closing(Directory(self._directory.path)))
                directory = StoreDirectory(self._directory.disk, open_directory, read_only=True)
                follower = resources.enter_context(closing(JournalFollower(directory)))
                if follower.reader.read_next_payload() is not None:
                    _recover_last_frame(directory, follower)
                self._follower, self._resources = follower, resources.pop_all()
        except OSError as error:
            raise make_unavailable_error(self._directory.path, "open", error) from error

    def close(self) -> None:
        follower, self._follower = self._follower, None
        self._resources.close()
        if follower is not None:
            follower.table.free_incrementally()

    def view(self) -> View:
        return self._get_replica().open_view()

    def view_nowait(self) -> View:
        return self._get_replica().get_current_table().current

    def get_nowait(self, key: bytes) -> bytes | None:
        return self._get_replica().get_current_table().current.get_one(key)

    def turn(self, decide: Callable[[View], Batch]) -> NoReturn:
        raise ReadOnlyError(f"The store at {self.location} is open read-only.")

    def check(self) -> None:
        self._get_replica().check_journal()

    def size(self) -> int:
        self.view()
        return self._get_replica().get_journal_size()

    def _get_replica(self) -> JournalFollower:
        if self._follower is None:
            raise DatabaseClosedError(f"The store at {self.location} is closed. Open it again with open_db.")
        return self._follower


def _recover_last_frame(directory: StoreDirectory, follower: JournalFollower) -> None:
    """Apply a complete last frame that has no marker, unless a live writer is still committing it.

    A power loss can drop the marker of an acknowledged commit. The next writer keeps such a frame, so a reader must.
    """
    with ExitStack() as resources:
        # No writer can commit under shared access, or finish opening, while this lock is held.
        with suppress(FileNotFoundError):
            writer_lock = resources.enter_context(closing(FileLock(directory.path / WRITER_LOCK, read_only=True)))
            if not writer_lock.try_acquire(shared=True):
                return
        with (
            suppress(FileNotFoundError),
            closing(FileLock(directory.path / ACCESS_LOCK, read_only=True)) as access_lock,
        ):
            if not access_lock.try_acquire(shared=True):
                return
        follower.catch_up()
        reader = follower.reader
        if (payload := reader.read_next_payload()) is not None:
            follower.table.apply(reader.decode([payload]))
            frame_bytes = FRAME_HEADER_BYTES + len(payload) + MARKER_BYTES
            reader.advance(1, frame_bytes, frame_bytes)
