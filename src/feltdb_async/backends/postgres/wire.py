"""Statements, and the binary encoding of their parameters and results."""

import struct
from collections.abc import Sequence
from typing import Final, NamedTuple

from psycopg.pq.abc import PGresult

_BYTEA_OID: Final = 17
# Dimensions, whether there are nulls, the element type, the length and the first index.
_ARRAY_HEADER: Final = struct.Struct("!5i")


class Statement(NamedTuple):
    """With `values`, even none, it is prepared once on each connection. Without, it is parsed each time."""

    sql: bytes
    values: Sequence[bytes] | None = None


def pack_array(items: Sequence[bytes]) -> bytes:
    parts = [_ARRAY_HEADER.pack(1, 0, _BYTEA_OID, len(items), 1)]
    for item in items:
        parts += len(item).to_bytes(4), item
    return b"".join(parts)


def unpack_array(packed: bytes) -> list[bytes]:
    items, end = [], _ARRAY_HEADER.size
    while end < len(packed):
        start = end + 4
        end = start + int.from_bytes(packed[end:start])
        items.append(packed[start:end])
    return items


def get_cell(result: PGresult, column: int = 0, row: int = 0) -> bytes:
    return result.get_value(row, column) or b""


def get_integer(result: PGresult, column: int = 0) -> int:
    return int.from_bytes(get_cell(result, column), signed=True)


def get_seconds(result: PGresult) -> float:
    value: float = struct.unpack("!d", get_cell(result))[0]
    return value


def get_pairs(result: PGresult) -> list[tuple[bytes, bytes]]:
    return [(get_cell(result, 0, row), get_cell(result, 1, row)) for row in range(result.ntuples)]
