"""Rejects a body whose decoded form would use too much memory, before it is decoded.

One byte of CBOR, or three of JSON, can decode to a container of 200 bytes. The size estimate counts 1 for a scalar and
8 for a list or map. A body of up to `UNCHECKED_BODY_BYTES` cannot exceed the limit, and is not scanned.
"""

from typing import Final

from feltdb_async.errors import InvalidRequestError

_MAX_ITEM_COUNT: Final = 10_000_000
_CONTAINER_COST: Final = 8
_JSON_CHUNK_BYTES: Final = 1 << 18

UNCHECKED_BODY_BYTES: Final = _MAX_ITEM_COUNT // (_CONTAINER_COST + 1)


class BodyTooLargeError(InvalidRequestError):
    """The body exceeds the limit on bytes or on items. It may be accepted in smaller parts."""


def _make_too_large_error() -> BodyTooLargeError:
    return BodyTooLargeError(
        f"The body exceeds the limit of {_MAX_ITEM_COUNT:,} items, where a list or an object counts as "
        f"{_CONTAINER_COST}. Send it in parts."
    )


def check_json_size(data: bytes) -> None:
    # Once these two escapes are removed, every quote starts or ends a string.
    data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    item_count = in_string = 0
    for start in range(0, len(data), _JSON_CHUNK_BYTES):
        segments = data[start : start + _JSON_CHUNK_BYTES].split(b'"')
        count = b"".join(segments[in_string::2]).count
        in_string = (in_string + len(segments) - 1) % 2
        item_count += count(b",") + count(b":") + _CONTAINER_COST * (count(b"[") + count(b"{"))
        if item_count > _MAX_ITEM_COUNT:
            raise _make_too_large_error()


def check_cbor_size(data: bytes) -> None:
    """Scan the item headers only. Malformed input is left for the decoder to reject."""
    item_count = offset = 0
    end = len(data)
    while offset < end:
        major_type, length = data[offset] >> 5, data[offset] & 31
        offset += 1
        if length > 23:
            width = 1 << (length - 24) if length < 28 else 0
            length = int.from_bytes(data[offset : offset + width]) if 2 <= major_type <= 5 else 0
            offset += width
        item_count += 1
        if major_type in (2, 3):
            offset += length
        elif major_type in (4, 5):
            item_count += _CONTAINER_COST - 1
            if item_count + length > _MAX_ITEM_COUNT:
                raise _make_too_large_error()
        if item_count > _MAX_ITEM_COUNT:
            raise _make_too_large_error()
