"""The byte format of a journal and of its high-water mark, without I/O.

A journal is a header followed by frames. A frame is a frame header, a payload and a commit marker. Frame headers and
markers start with the file's random salt, so they can be found after a corrupt range, and no stored value can be
mistaken for one.
"""

import io
import struct
from typing import NamedTuple
from zlib import crc32

import cbor2

from feltdb_async.backends.base import Batch
from feltdb_async.errors import UnsupportedDurableFormatError
from feltdb_async.limits import TARGET_READ_BYTES

FORMAT_VERSION = 1
SALT_BYTES = 8

_MAGIC = b"FELTJRNL"
_SIGNATURE = struct.Struct("<8sI")
_HEADER_FIELDS = struct.Struct("<Q8sQQQ")
_HIGH_WATER_MARK_FIELDS = struct.Struct("<QQ")
_FRAME_HEADER_FIELDS = struct.Struct("<8sQQI")
_CRC = struct.Struct("<I")
_FRAME_HEADER = struct.Struct("<8sQQII")
_MARKER = struct.Struct("<8sQ8s")
_MARKER_TAG = b"felt:end"
_CBOR_MAP = 5
_KEYS_PER_CHUNK = 8192

JOURNAL_HEADER_BYTES = _SIGNATURE.size + _HEADER_FIELDS.size + _CRC.size
HIGH_WATER_MARK_BYTES = _HIGH_WATER_MARK_FIELDS.size + _CRC.size
FRAME_HEADER_BYTES = _FRAME_HEADER.size
MARKER_BYTES = _MARKER.size

JOURNAL_REPLACED_MARKER = b"moved on"
"""Ends a journal that is about to be replaced. Recovery needs no rule for it: it is a torn tail."""


class JournalHeader(NamedTuple):
    """Sealed frames are those that compaction wrote. They were flushed before the file was renamed to a journal."""

    generation: int
    salt: bytes
    sealed_sequence: int = 0
    sealed_end: int = JOURNAL_HEADER_BYTES
    parent_sequence: int = 0
    """The previous generation's last frame, whose state the sealed frames give."""


class HighWaterMark(NamedTuple):
    """A frame that is known to have been flushed."""

    generation: int
    sequence: int


NO_HIGH_WATER_MARK = HighWaterMark(0, 0)


def _append_crc(data: bytes) -> bytes:
    return data + _CRC.pack(crc32(data))


def encode_header(header: JournalHeader) -> bytes:
    fields = _HEADER_FIELDS.pack(
        header.generation, header.salt, header.sealed_sequence, header.sealed_end, header.parent_sequence
    )
    return _append_crc(_SIGNATURE.pack(_MAGIC, FORMAT_VERSION) + fields)


def decode_header(data: bytes, location: str) -> JournalHeader | None:
    """Return the header, or None if it is corrupt. Raise `UnsupportedDurableFormatError` for a newer format."""
    if len(data) == JOURNAL_HEADER_BYTES:
        header = JournalHeader(*_HEADER_FIELDS.unpack_from(data, _SIGNATURE.size))
        expected = encode_header(header)
        # If the checksum matches the expected signature, a different signature is corruption, not another format.
        if data.endswith(expected[-_CRC.size :]):
            return header if data == expected else None
    if len(data) >= _SIGNATURE.size:
        magic, version = _SIGNATURE.unpack_from(data)
        if magic == _MAGIC and version > FORMAT_VERSION:
            raise UnsupportedDurableFormatError(
                f"{location} is in format {version}, and this release reads format {FORMAT_VERSION}. "
                "Upgrade feltdb-async to open it."
            )
    return None


def encode_high_water_mark(high_water_mark: HighWaterMark) -> bytes:
    return _append_crc(_HIGH_WATER_MARK_FIELDS.pack(high_water_mark.generation, high_water_mark.sequence))


def decode_high_water_mark(data: bytes) -> HighWaterMark:
    """Return the mark, or `NO_HIGH_WATER_MARK` if `data` is torn. That is no error, since it is never flushed."""
    if len(data) != HIGH_WATER_MARK_BYTES:
        return NO_HIGH_WATER_MARK
    high_water_mark = HighWaterMark(*_HIGH_WATER_MARK_FIELDS.unpack_from(data))
    return high_water_mark if data == encode_high_water_mark(high_water_mark) else NO_HIGH_WATER_MARK


def encode_batch(batch: Batch) -> bytes:
    return cbor2.dumps(batch)


def encode_in_chunks(batch: Batch) -> list[bytes]:
    """Return the bytes of `encode_batch` in chunks. Encoding a large batch at once would hold the GIL for too long."""
    if len(batch) <= _KEYS_PER_CHUNK and sum(map(len, filter(None, batch.values()))) <= TARGET_READ_BYTES:
        return [encode_batch(batch)]
    chunks, chunk, size = [_encode_map_header(batch)], Batch(), 0
    for entry_count, (key, value) in enumerate(batch.items(), 1):
        chunk[key] = value
        size += len(value or b"")
        if size >= TARGET_READ_BYTES or len(chunk) == _KEYS_PER_CHUNK or entry_count == len(batch):
            chunks.append(encode_batch(chunk)[len(_encode_map_header(chunk)) :])
            chunk, size = {}, 0
    return chunks


def _encode_map_header(batch: Batch) -> bytes:
    buffer = io.BytesIO()
    cbor2.CBOREncoder(buffer).encode_length(_CBOR_MAP, len(batch))
    return buffer.getvalue()


def decode_batches(payloads: list[bytes]) -> Batch | None:
    """Merge `payloads`, in order, into one batch. Return None if any of them is not a valid batch."""
    merged: Batch = {}
    try:
        for payload in payloads:
            merged |= cbor2.loads(payload, max_depth=1)
    except cbor2.CBORError, TypeError, ValueError:
        return None
    has_valid_types = {*map(type, merged)} <= {bytes} and {*map(type, merged.values())} <= {bytes, type(None)}
    return merged if has_valid_types else None


def encode_frame_header(salt: bytes, sequence: int, *payload: bytes) -> bytes:
    """Return the frame header for the concatenation of the `payload` chunks."""
    length = crc = 0
    for chunk in payload:
        length, crc = length + len(chunk), crc32(chunk, crc)
    fields = _FRAME_HEADER_FIELDS.pack(salt, sequence, length, crc)
    return fields + _CRC.pack(crc32(fields))


def encode_frame_header_prefix(salt: bytes, sequence: int) -> bytes:
    """Return the first bytes of a frame header, which identify the frame."""
    return salt + sequence.to_bytes(8, "little")


def decode_frame_header(data: bytes, offset: int, salt: bytes) -> tuple[int, int, int] | None:
    """Return the sequence number, payload length and payload CRC, or None if `offset` has no valid frame header."""
    if offset + FRAME_HEADER_BYTES > len(data):
        return None
    stored_salt, sequence, length, payload_crc, crc = _FRAME_HEADER.unpack_from(data, offset)
    if stored_salt != salt or crc != crc32(data[offset : offset + FRAME_HEADER_BYTES - 4]):
        return None
    return sequence, length, payload_crc


def encode_marker(salt: bytes, sequence: int) -> bytes:
    return _MARKER.pack(salt, sequence, _MARKER_TAG)


def decode_marker(data: bytes, offset: int, salt: bytes) -> int | None:
    """Return the sequence number of the marker at `offset`, or None if there is no valid marker."""
    if offset + MARKER_BYTES > len(data):
        return None
    stored_salt, sequence, tag = _MARKER.unpack_from(data, offset)
    return sequence if stored_salt == salt and tag == _MARKER_TAG else None


def find_last_marker_salt(data: bytes) -> bytes:
    """Return the salt of the last marker in `data`, or empty bytes if there is none."""
    start = data.rfind(_MARKER_TAG) + len(_MARKER_TAG) - MARKER_BYTES
    return data[start : start + SALT_BYTES] if start >= 0 else b""
