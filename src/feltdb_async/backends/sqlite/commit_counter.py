"""Detects lost commits.

SQLite treats a corrupt WAL frame as the end of the log, and silently drops the commits after it. So each commit
increments a counter in the database, and then copies it to a side file, the high-water mark. That file is never
flushed. It can be stale or torn, which proves nothing, but it is never ahead of a valid database.

SQLite cannot read a store without space for its -shm file, which the last close deletes. So that a store can be opened
on a full disk, the high-water mark of a closed store is padded to reserve that space.
"""

import os
import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self
from zlib import crc32

from feltdb_async.backends.sqlite import errors

COMMIT_COUNTER_KEY = b""
"""Sorts first, so the counter shares a page with the lowest keys, which every commit writes anyway."""

_LAYOUT = struct.Struct("<16sQ")
_MARK_BYTES = _LAYOUT.size + 4
_RESERVED_BYTES = 64 * 1024


class CommitCounter(NamedTuple):
    store_id: bytes
    commit_count: int

    @classmethod
    def parse(cls, location: str, value: bytes | None) -> Self:
        if value is None or len(value) != _LAYOUT.size:
            raise errors.make_corruption_error(location, "its commit counter is missing")
        return cls(*_LAYOUT.unpack(value))

    def pack(self, increment: int = 0) -> bytes:
        return _LAYOUT.pack(self.store_id, self.commit_count + increment)


def _append_crc(value: bytes) -> bytes:
    return value + crc32(value).to_bytes(4, "little")


def read_high_water_mark(path: Path) -> CommitCounter | None:
    """Return the counter of the last acknowledged commit, or None if the file is missing or torn."""
    try:
        with path.open("rb") as file:
            stored_mark = file.read(_MARK_BYTES)
    except FileNotFoundError:
        return None
    value = stored_mark[: _LAYOUT.size]
    return (
        CommitCounter(*_LAYOUT.unpack(value))
        if len(value) == _LAYOUT.size and stored_mark == _append_crc(value)
        else None
    )


class HighWaterMarkWriter:
    """The caller of every method holds the write lock."""

    def __init__(self, path: Path) -> None:
        self._file = open(path, "r+b", buffering=0)  # noqa: SIM115

    def write(self, packed_counter: bytes) -> None:
        # The commit is durable by now, and a stale mark is harmless.
        try:
            if sys.platform != "win32":
                os.pwrite(self._file.fileno(), _append_crc(packed_counter), 0)
            else:
                self._file.seek(0)
                self._file.write(_append_crc(packed_counter))
        except OSError:
            pass

    def reserve_space(self) -> None:
        with suppress(OSError):
            self._file.seek(_MARK_BYTES)
            # Zeros would reserve no space on a compressing file system.
            self._file.write(os.urandom(_RESERVED_BYTES))

    def release_space(self) -> None:
        with suppress(OSError):
            if self._file.seek(0, os.SEEK_END) > _MARK_BYTES:
                self._file.truncate(_MARK_BYTES)

    def close(self) -> None:
        self._file.close()
