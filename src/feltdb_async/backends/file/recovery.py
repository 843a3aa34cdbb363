"""Distinguishes committed frames from a torn tail, without I/O.

A marker is written only after its frame was flushed, and a frame only after the previous one was. So marker N, or any
later marker or frame header, is evidence that frame N was complete on disk. An invalid frame with such evidence is
corruption. An invalid frame without it was never acknowledged: it is a torn tail.
"""

from typing import NamedTuple
from zlib import crc32

from feltdb_async.backends.file.journal_format import (
    FRAME_HEADER_BYTES,
    MARKER_BYTES,
    decode_frame_header,
    decode_marker,
    encode_marker,
)

TRAILER_BYTES = MARKER_BYTES + FRAME_HEADER_BYTES
"""The bytes after a payload that normally contain the evidence of its flush."""


class FrameRun(NamedTuple):
    """Consecutive frames that are complete and known to have been flushed."""

    payloads: list[bytes]
    length: int
    """Their total length in bytes, including each marker."""
    missing_markers: list[tuple[int, int]]
    """The offset and sequence number of each marker that is missing or torn."""


def parse_committed_frames(data: bytes, salt: bytes, sequence: int, durable_sequence: int) -> FrameRun:
    """Parse the committed frames at the start of `data`, of which the first must have the number `sequence`.

    Frames up to `durable_sequence` need no evidence of a flush.
    """
    payloads: list[bytes] = []
    missing_markers: list[tuple[int, int]] = []
    offset = 0
    while frame_header := decode_frame_header(data, offset, salt):
        stored_sequence, length, crc = frame_header
        start = offset + FRAME_HEADER_BYTES
        stop = start + length
        if stored_sequence != sequence or stop > len(data):
            break
        payload = data[start:stop]
        if crc32(payload) != crc:
            break
        if not data.startswith(encode_marker(salt, sequence), stop):
            if sequence > durable_sequence and not has_flush_evidence(
                data[stop : stop + TRAILER_BYTES], salt, sequence
            ):
                break
            # A marker that `data` cuts short counts too. Rewriting a valid marker is harmless.
            missing_markers.append((stop, sequence))
        payloads.append(payload)
        offset = stop + MARKER_BYTES
        sequence += 1
    return FrameRun(payloads, offset, missing_markers)


def has_flush_evidence(data: bytes, salt: bytes, sequence: int) -> bool:
    """Return whether anything in `data` can only have been written after frame `sequence` was flushed."""
    offset = data.find(salt)
    while offset >= 0:
        marker_sequence = decode_marker(data, offset, salt)
        frame_header = decode_frame_header(data, offset, salt)
        if (marker_sequence is not None and marker_sequence >= sequence) or (
            frame_header is not None and frame_header[0] > sequence
        ):
            return True
        offset = data.find(salt, offset + 1)
    return False


def is_blank(data: bytes) -> bool:
    """Return whether `data` is unused space: empty or all zeros."""
    return data == bytes(len(data))
