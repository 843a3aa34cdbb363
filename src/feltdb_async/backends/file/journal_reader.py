"""Reads one journal sequentially, in bounded chunks and without a lock.

A writer may append or truncate concurrently. That is safe because a flushed frame never changes: the reader first finds
evidence of the flush, and reports corruption only from a read that it made afterwards.
"""

from collections.abc import Iterator

from feltdb_async.backends.base import Batch
from feltdb_async.backends.file import journal_format
from feltdb_async.backends.file.errors import make_corruption_error, make_replaced_error
from feltdb_async.backends.file.journal_format import (
    FRAME_HEADER_BYTES,
    JOURNAL_HEADER_BYTES,
    NO_HIGH_WATER_MARK,
    HighWaterMark,
)
from feltdb_async.backends.file.recovery import TRAILER_BYTES, has_flush_evidence, is_blank, parse_committed_frames
from feltdb_async.backends.file.store_directory import HIGH_WATER_MARK_FILE, StoreDirectory

_FIRST_READ_BYTES = 4 * 1024
# Small enough that parsing one read holds the GIL for a millisecond or two.
_READ_BYTES = 128 * 1024
_OLDER_JOURNAL_ADVICE = f" If you put an older journal here on purpose, delete {HIGH_WATER_MARK_FILE} to accept it."


class JournalReader:
    """An open journal, and a position in it: after frame `sequence`, at offset `end`."""

    def __init__(self, directory: StoreDirectory, generation: int) -> None:
        self._disk = disk = directory.disk
        self.path = directory.get_journal_path(generation)
        self.handle = directory.open_file(self.path)
        try:
            header = journal_format.decode_header(disk.read(self.handle, 0, JOURNAL_HEADER_BYTES), str(self.path))
            if header is None:
                raise make_corruption_error(self.path, 0, "its header is not valid")
            if header.generation != generation:
                raise make_corruption_error(
                    self.path, 0, f"its header belongs to {directory.get_journal_path(header.generation).name}"
                )
        except BaseException:
            self.close()
            raise
        self.header = header
        self.generation = generation
        self.salt = header.salt
        self.sequence = 0
        self.end = JOURNAL_HEADER_BYTES
        self.missing_markers: list[tuple[int, int]] = []
        """The offset and sequence number of the markers that a writer should restore."""
        self._last_frame_header = 0, journal_format.encode_header(header)
        """The offset and first bytes of the last frame that was passed, or else of the header."""

    @classmethod
    def open_newest(cls, directory: StoreDirectory) -> JournalReader:
        generation = directory.find_newest_generation()
        while True:
            try:
                return cls(directory, generation)
            except FileNotFoundError:
                missing_generation, generation = generation, directory.find_newest_generation()
                if generation == missing_generation:
                    raise

    def close(self) -> None:
        handle, self.handle = self.handle, -1
        if handle != -1:
            self._disk.close(handle)

    @property
    def position(self) -> HighWaterMark:
        return HighWaterMark(self.generation, self.sequence)

    def advance(self, frame_count: int, byte_count: int, last_frame_bytes: int) -> None:
        """Move the position past flushed frames. Both sizes include the markers."""
        self.sequence += frame_count
        self.end += byte_count
        self._last_frame_header = (
            self.end - last_frame_bytes,
            journal_format.encode_frame_header_prefix(self.salt, self.sequence),
        )

    def verify_not_overwritten(self) -> None:
        """Raise if the file has lost the last frame that was passed, as when a backup is copied over it."""
        offset, expected = self._last_frame_header
        if self._disk.read(self.handle, offset, len(expected)) != expected:
            raise make_replaced_error(self.path)

    def is_at_end(self) -> bool:
        """Return whether nothing was written after the current position."""
        return is_blank(self._disk.read(self.handle, self.end, FRAME_HEADER_BYTES))

    def iter_batches(
        self, high_water_mark: HighWaterMark = NO_HIGH_WATER_MARK, *, scan_to_end: bool = False
    ) -> Iterator[Batch]:
        """Like `iter_payloads`, with each run merged into one batch."""
        for payloads in self.iter_payloads(high_water_mark, scan_to_end=scan_to_end):
            yield self.decode(payloads)

    def decode(self, payloads: list[bytes]) -> Batch:
        batch = journal_format.decode_batches(payloads)
        if batch is None:
            raise make_corruption_error(self.path, self.end, "a frame at or after it is not a valid batch")
        return batch

    def iter_payloads(
        self, high_water_mark: HighWaterMark = NO_HIGH_WATER_MARK, *, scan_to_end: bool = False
    ) -> Iterator[list[bytes]]:
        """Yield the following committed frames in runs. The position advances past a run when the caller resumes.

        `scan_to_end` searches the rest of the file for evidence of a flush, which is necessary after a power loss.
        """
        if high_water_mark.generation > self.generation:
            raise make_corruption_error(
                self.path, 0, f"the newer generation {high_water_mark.generation} is missing", _OLDER_JOURNAL_ADVICE
            )
        marked_sequence = high_water_mark.sequence if high_water_mark.generation == self.generation else 0
        durable_sequence = max(self.header.sealed_sequence, marked_sequence)
        size = _FIRST_READ_BYTES
        while True:
            sequence = self.sequence + 1
            data = self._disk.read(self.handle, self.end, size)
            run = parse_committed_frames(data, self.salt, sequence, durable_sequence)
            if not run.payloads:
                if sequence > durable_sequence and not self._is_next_frame_flushed(data, scan_to_end):
                    return
                run = parse_committed_frames(self._read_next_frame(), self.salt, sequence, sequence)
                if not run.payloads:
                    advice = _OLDER_JOURNAL_ADVICE if sequence <= marked_sequence and self.is_at_end() else ""
                    raise make_corruption_error(
                        self.path, self.end, f"committed frame {sequence} is not intact", advice
                    )
            yield run.payloads
            self.missing_markers += [(self.end + offset, number) for offset, number in run.missing_markers]
            self.advance(
                len(run.payloads), run.length, FRAME_HEADER_BYTES + len(run.payloads[-1]) + journal_format.MARKER_BYTES
            )
            size = min(max(4 * run.length, _FIRST_READ_BYTES), _READ_BYTES)

    def read_next_payload(self) -> bytes | None:
        """Return the next frame's payload if that frame is complete, whether or not it was flushed."""
        sequence = self.sequence + 1
        payloads = parse_committed_frames(self._read_next_frame(), self.salt, sequence, sequence).payloads
        return payloads[0] if payloads else None

    def iter_chunks(self, offset: int) -> Iterator[bytes]:
        """Yield the file from `offset`, in chunks that overlap so that no frame header or marker is split."""
        while data := self._disk.read(self.handle, offset, _READ_BYTES + FRAME_HEADER_BYTES):
            yield data
            offset += _READ_BYTES

    def _is_next_frame_flushed(self, data: bytes, scan_to_end: bool) -> bool:
        sequence = self.sequence + 1
        if not scan_to_end:
            if is_blank(data[:FRAME_HEADER_BYTES]):
                return False
            frame_header = journal_format.decode_frame_header(data, 0, self.salt)
            if frame_header is not None:
                stored_sequence, length, _ = frame_header
                if stored_sequence == sequence:
                    trailer = self._disk.read(self.handle, self.end + FRAME_HEADER_BYTES + length, TRAILER_BYTES)
                    return has_flush_evidence(trailer, self.salt, sequence)
        return any(has_flush_evidence(chunk, self.salt, sequence) for chunk in self.iter_chunks(self.end))

    def _read_next_frame(self) -> bytes:
        """Return the next frame, or empty bytes if its header is invalid or its length exceeds the file."""
        frame_header = journal_format.decode_frame_header(
            self._disk.read(self.handle, self.end, FRAME_HEADER_BYTES), 0, self.salt
        )
        if frame_header is None:
            return b""
        _, length, _ = frame_header
        if self.end + FRAME_HEADER_BYTES + length > self._disk.size(self.handle):
            return b""
        return self._disk.read(self.handle, self.end, FRAME_HEADER_BYTES + length + journal_format.MARKER_BYTES)


def verify_journal(directory: StoreDirectory, min_position: HighWaterMark = NO_HIGH_WATER_MARK) -> None:
    """Read and verify the whole journal, which must reach `min_position`, without retaining its contents."""
    high_water_mark = max(min_position, directory.read_high_water_mark())
    reader = JournalReader.open_newest(directory)
    try:
        for _ in reader.iter_batches(high_water_mark, scan_to_end=True):
            pass
    finally:
        reader.close()
