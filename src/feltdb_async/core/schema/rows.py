"""The stored form of a record: a fixed-size header, followed by its encoded value."""

import struct
from collections.abc import Sequence
from typing import Final

type Row = tuple[int, int, bytes]
"""The version, the expiry in microseconds since the epoch (0 for none), and the encoded value."""

_HEADER: Final = struct.Struct("<Qq?")
_HEADER_BYTES: Final = _HEADER.size
_unpack_header = _HEADER.unpack_from

UNLOGGED_HEADER: Final = _HEADER.pack(1, 0, False)


def pack_row(version: int, expires_us: int, body: bytes, in_history: bool = False) -> bytes:
    return _HEADER.pack(version, expires_us, in_history) + body


def unpack_row(stored: bytes) -> Row:
    version, expires_us, _ = _unpack_header(stored)
    return version, expires_us, stored[_HEADER_BYTES:]


def unpack_live_row(stored: bytes | None, now_us: int) -> Row | None:
    """Return the row, or None if `stored` is None or has expired at `now_us`."""
    if stored is None:
        return None
    version, expires_us, _ = _unpack_header(stored)
    return None if 0 < expires_us <= now_us else (version, expires_us, stored[_HEADER_BYTES:])


def is_in_history(stored: bytes) -> bool:
    return bool(stored[_HEADER_BYTES - 1])


def unpack_live_rows(stored_rows: Sequence[bytes | None], now_us: int) -> list[Row | None]:
    """Apply `unpack_live_row` to each of `stored_rows`. It is inlined for rows without an expiry, for speed."""
    return [
        (header[0], 0, stored[_HEADER_BYTES:])
        if stored and not (header := _unpack_header(stored))[1]
        else unpack_live_row(stored, now_us)
        for stored in stored_rows
    ]
