"""Reads the intact frames of a corrupt journal. It opens the files read-only and takes no lock.

Every frame header starts with the journal's salt, so the next intact frame can be found after any corrupt range.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

from feltdb_async.backends.base import Batch
from feltdb_async.backends.file import journal_format
from feltdb_async.backends.file.disk import Disk
from feltdb_async.backends.file.journal_format import (
    FRAME_HEADER_BYTES,
    JOURNAL_HEADER_BYTES,
    MARKER_BYTES,
    SALT_BYTES,
    HighWaterMark,
)
from feltdb_async.backends.file.store_directory import HIGH_WATER_MARK_FILE, StoreDirectory
from feltdb_async.errors import NotFoundError


class CorruptRange(NamedTuple):
    """A byte range whose frames are unreadable. It is empty if the file was truncated."""

    start: int
    stop: int
    sealed: bool
    """Whether compaction may have written them, so that they held data of any age."""


class SalvageReader:
    def __init__(self, path: Path) -> None:
        directory = StoreDirectory(Disk(), path)
        if not directory.contains_store():
            raise NotFoundError(f"There is no store at {path}. Check the path. No store was created.")
        self._generation = directory.find_newest_generation()
        self.journal = directory.get_journal_path(self._generation)
        self._data = self.journal.read_bytes()
        self._header = journal_format.decode_header(self._data[:JOURNAL_HEADER_BYTES], str(self.journal))
        self._high_water_mark = journal_format.NO_HIGH_WATER_MARK
        with suppress(FileNotFoundError):
            self._high_water_mark = journal_format.decode_high_water_mark((path / HIGH_WATER_MARK_FILE).read_bytes())

    def __iter__(self) -> Iterator[Batch | CorruptRange]:
        end, last_sequence = JOURNAL_HEADER_BYTES, 0
        for offset, stop, sequence, batch in self._iter_intact_frames():
            if sequence > last_sequence + 1:
                yield CorruptRange(min(end, offset), offset, self._is_sealed(last_sequence + 1))
            if sequence > last_sequence:
                yield batch
                end, last_sequence = stop, sequence
        tail = self._data[end:].rstrip(b"\x00")
        sealed = self._header.sealed_sequence if self._header else 0
        lacks_flushed_frames = (
            last_sequence < sealed or HighWaterMark(self._generation, last_sequence) < self._high_water_mark
        )
        if (
            lacks_flushed_frames
            or tail not in (b"", journal_format.JOURNAL_REPLACED_MARKER)
            or not (last_sequence or self._header)
        ):
            yield CorruptRange(min(end, len(self._data)), len(self._data), self._is_sealed(last_sequence + 1))

    def _is_sealed(self, sequence: int) -> bool:
        return sequence <= self._header.sealed_sequence if self._header else self._generation > 1

    def _iter_intact_frames(self) -> Iterator[tuple[int, int, int, Batch]]:
        data, salt = self._data, self._find_salt()
        offset = data.find(salt) if salt else -1
        while offset >= 0:
            resume_offset = offset + 1
            if frame_header := journal_format.decode_frame_header(data, offset, salt):
                sequence, length, crc = frame_header
                start = offset + FRAME_HEADER_BYTES
                payload = data[start : start + length]
                if crc32(payload) == crc and (batch := journal_format.decode_batches([payload])) is not None:
                    resume_offset = start + length
                    yield offset, resume_offset + MARKER_BYTES, sequence, batch
            offset = data.find(salt, resume_offset)

    def _find_salt(self) -> bytes:
        """Return the salt from the journal header, or else the first frame header, or else the last marker."""
        if self._header:
            return self._header.salt
        first_frame_salt = self._data[JOURNAL_HEADER_BYTES : JOURNAL_HEADER_BYTES + SALT_BYTES]
        if journal_format.decode_frame_header(self._data, JOURNAL_HEADER_BYTES, first_frame_salt):
            return first_frame_salt
        return journal_format.find_last_marker_salt(self._data)
