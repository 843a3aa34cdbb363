"""The SQL schema, and the mapping of keys and values to rows.

`entries` is one B-tree in key order. SQLite reads a whole row of such a tree to compare its key, so a large value would
slow every search that passes it. It is stored in `large_values` instead, with a stub in `entries`.

A stored value ends with the CRC-32 of its key and itself. A corrupt key would simply not be found, so a key is reported
as missing only if the rows on both sides of the gap have valid checksums.

Each step of a statement releases the GIL, so one statement handles many keys.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain
from typing import Any
from zlib import crc32

from anyio import WouldBlock

from feltdb_async.backends.base import Batch
from feltdb_async.backends.sorted_keys import sort_in_chunks
from feltdb_async.backends.sqlite import errors
from feltdb_async.backends.sqlite.connection import Connection
from feltdb_async.limits import TARGET_READ_BYTES

type Statement = tuple[str, Sequence[object]]

# The names are part of the stored format.
_ENTRIES = "entries"
_LARGE_VALUES = "large_values"

_DROP_LARGE_VALUE = f"WHEN length(old.value) = 4 BEGIN DELETE FROM {_LARGE_VALUES} WHERE key = old.key; END"
SCHEMA = (
    f"CREATE TABLE {_ENTRIES} (key BLOB PRIMARY KEY, value BLOB) WITHOUT ROWID",
    f"CREATE TABLE {_LARGE_VALUES} (key BLOB UNIQUE, value BLOB)",
    f"CREATE TRIGGER replaced AFTER UPDATE ON {_ENTRIES} {_DROP_LARGE_VALUE}",
    f"CREATE TRIGGER deleted AFTER DELETE ON {_ENTRIES} {_DROP_LARGE_VALUE}",
)

# A longer row of a 4 KiB page would overflow.
_INLINE_BYTES = 980
_ALWAYS_INLINE_BYTES = 64
_NOWAIT_BYTES = 256 * 1024
# A multi-row read fetches longer values separately, to bound the size of its result.
_SHORT_BYTES = 16 * 1024
_KEYS_PER_READ = 64
_ROWS_PER_WRITE = 256
_ROWS_PER_CHECK = 64
_PADDING_MULTIPLE = 8
_MAX_UNPADDED_LENGTH = 24

# The CRC-32 of any bytes followed by their own CRC-32, and by its complement, which is what a stub holds.
_VALID_CRC = 0x2144DF1C
_STUB_CRC = 0xFFFFFFFF


_TOO_LONG = -1


def _build_value_sql(max_bytes: int | None) -> str:
    large = f"CASE WHEN length(large.value) > {max_bytes} THEN {_TOO_LONG} ELSE large.value END"
    column = large if max_bytes else "large.value"
    lookup = f"SELECT {column} FROM {_LARGE_VALUES} AS large WHERE large.key = {_ENTRIES}.key"
    return f"CASE WHEN length(value) = 4 THEN coalesce(({lookup}), value) ELSE coalesce(value, x'') END"


@cache
def _build_scan_sql(reverse: bool, max_bytes: int | None) -> str:
    rows = f"SELECT key, {_build_value_sql(max_bytes)} AS v FROM {_ENTRIES} WHERE key >= ? AND key < ?"
    return f"{rows} ORDER BY key {'DESC' if reverse else 'ASC'} LIMIT ?"


_GET_SHORT = f"SELECT {_build_value_sql(_NOWAIT_BYTES)} AS v FROM {_ENTRIES} WHERE key = ?"
_PUT_LARGE = f"INSERT OR REPLACE INTO {_LARGE_VALUES} VALUES (?, ?)"
READ_FIRST_ROW = f"SELECT 1 FROM {_ENTRIES} LIMIT 1"


def _build_neighbour_sql(operator: str, key: str) -> str:
    order = "DESC" if operator.startswith("<") else "ASC"
    # One flipped bit makes a key text, which keeps its bytes and its checksum but sorts below every blob.
    row = "CASE typeof(key) WHEN 'blob' THEN coalesce(CAST(key || value AS BLOB), x'') ELSE x'' END"
    return f"(SELECT {row} FROM {_ENTRIES} WHERE key {operator} {key} ORDER BY key {order} LIMIT 1)"


_NEIGHBOURS = f"SELECT {_build_neighbour_sql('<', '?1')} AS v, {_build_neighbour_sql('>', '?1')} AS v"
_ROW_BELOW, _ROW_AT_OR_ABOVE = [f"SELECT {_build_neighbour_sql(operator, '?')} AS v" for operator in ("<", ">=")]


@cache
def _build_get_sql(count: int, neighbours: str = "<>", max_bytes: int | None = None) -> str:
    """Build a query with one row per key: its value, or else null and the adjacent rows that `neighbours` selects."""
    columns = [f"CASE WHEN key IS NOT NULL THEN {_build_value_sql(max_bytes)} END AS v"]
    columns += [
        f"CASE WHEN key IS NULL THEN {_build_neighbour_sql(operator, 'column1')} END AS v" for operator in neighbours
    ]
    placeholders = ",".join(["(?)"] * count)
    return f"SELECT {','.join(columns)} FROM (VALUES {placeholders}) LEFT JOIN {_ENTRIES} ON key = column1"


@cache
def _build_put_sql(count: int) -> str:
    values = ",".join(["(?,?)"] * count)
    return f"INSERT INTO {_ENTRIES} VALUES {values} ON CONFLICT (key) DO UPDATE SET value = excluded.value"


@cache
def _build_delete_sql(count: int) -> str:
    return f"DELETE FROM {_ENTRIES} WHERE key IN ({','.join('?' * count)})"


def _split_into_padded_chunks[T](items: Sequence[T], max_length: int) -> list[Sequence[T]]:
    """Split `items` into chunks of few distinct lengths, so that their statements stay cached.

    The padding repeats the last item.
    """
    if len(items) <= _MAX_UNPADDED_LENGTH:
        return [items] if items else []
    padded = [*items, *[items[-1]] * (-len(items) % _PADDING_MULTIPLE)]
    return [padded[start : start + max_length] for start in range(0, len(padded), max_length)]


def _to_parameters(blobs: Iterable[bytes]) -> list[bytearray]:
    """sqlite3 binds a bytearray at once, but first searches for an adapter for bytes."""
    return list(map(bytearray, blobs))


def _decode_value(connection: Connection, key: Any, stored: Any) -> bytes:
    if type(stored) is bytes and type(key) is bytes and crc32(stored, crc32(key)) == _VALID_CRC:
        return stored[:-4]
    raise _make_checksum_error(connection, key)


def _make_checksum_error(connection: Connection, key: Any) -> Exception:
    return errors.make_corruption_error(connection.location, f"the row under {key!r:.200} fails its checksum")


def _check_neighbours(connection: Connection, *neighbours: bytes | None) -> None:
    for row in neighbours:
        if row is not None and crc32(row) not in (_VALID_CRC, _STUB_CRC):
            raise errors.make_corruption_error(
                connection.location, f"the row {row!r:.200} fails its checksum" if row else "a row has the wrong type"
            )


def get_nowait(connection: Connection, key: bytes) -> bytes | None:
    """Return the value of `key`. Raise `WouldBlock` if it exceeds `_NOWAIT_BYTES`."""
    for (stored,) in connection.run_nowait(_GET_SHORT, (bytearray(key),)):
        if type(stored) is bytes and crc32(stored, crc32(key)) == _VALID_CRC:
            return stored[:-4]
        raise WouldBlock if stored == _TOO_LONG else _make_checksum_error(connection, key)
    _check_neighbours(connection, *connection.run_nowait(_NEIGHBOURS, (key,))[0])
    return None


def _fetch_rows(
    connection: Connection, keys: Sequence[bytes], neighbours: str, max_bytes: int | None = None
) -> list[Any]:
    """Return one row for each key, followed by the rows of the padding."""
    result_rows: list[Any] = []
    for chunk in _split_into_padded_chunks(keys, _KEYS_PER_READ):
        result_rows += connection.run(_build_get_sql(len(chunk), neighbours, max_bytes), _to_parameters(chunk))
    return result_rows


def read_values(connection: Connection, keys: Sequence[bytes]) -> list[bytes | None]:
    result_rows = _fetch_rows(connection, keys, "<>")
    values: list[bytes | None] = []
    for key, (stored, before, after) in zip(keys, result_rows, strict=False):
        if stored is not None:
            values.append(_decode_value(connection, key, stored))
            continue
        # The inline check saves a call for most keys.
        if not (before and after and crc32(before) == _VALID_CRC == crc32(after)):
            _check_neighbours(connection, before, after)
        values.append(None)
    return values


def get_expected(connection: Connection, nowait: bool, keys: Sequence[bytes]) -> list[bytes | None]:
    """Like `read_values`, but optimized for keys that exist. Missing keys need a second query.

    With `nowait`, raise `WouldBlock` if the values might total more than a few megabytes.
    """
    max_bytes = _SHORT_BYTES if len(keys) > _NOWAIT_BYTES // _SHORT_BYTES else _NOWAIT_BYTES
    result_rows = _fetch_rows(connection, keys, "", max_bytes if nowait else None)
    values = [
        stored[:-4] if type(stored) is bytes and crc32(stored, crc32(key)) == _VALID_CRC else None
        for key, (stored,) in zip(keys, result_rows, strict=False)
    ]
    if None in values:
        if nowait and (_TOO_LONG,) in result_rows:
            raise WouldBlock
        reread_values = iter(
            read_values(connection, [key for key, value in zip(keys, values, strict=True) if value is None])
        )
        return [next(reread_values) if value is None else value for value in values]
    return values


def scan_range(
    connection: Connection, start: bytes, stop: bytes, limit: int, reverse: bool, stop_at_target_bytes: bool = False
) -> list[tuple[bytes, bytes]]:
    # The empty key holds the commit counter.
    low, high = bytearray(start or b"\x00"), bytearray(stop)
    result_rows = connection.run(
        _build_scan_sql(reverse, _SHORT_BYTES if stop_at_target_bytes else None), (low, high, max(limit, 0))
    )
    pairs = [
        (key, stored[:-4])
        for key, stored in result_rows
        if type(key) is type(stored) is bytes and crc32(stored, crc32(key)) == _VALID_CRC
    ]
    if len(pairs) != len(result_rows):
        pairs = _decode_rows_individually(connection, result_rows, stop_at_target_bytes)
    # A corrupt key just outside the rows that were found may have hidden others.
    boundary_rows = connection.run(_ROW_AT_OR_ABOVE, (high,))[0] if reverse else connection.run(_ROW_BELOW, (low,))[0]
    if not pairs and not reverse:
        boundary_rows += connection.run(_ROW_AT_OR_ABOVE, (low,))[0]
    if len(pairs) < limit:
        boundary_rows += connection.run(_NEIGHBOURS, (pairs[-1][0] if pairs else high if reverse else low,))[0]
    _check_neighbours(connection, *boundary_rows)
    return pairs


def _decode_rows_individually(
    connection: Connection, result_rows: list[Any], stop_at_target_bytes: bool
) -> list[tuple[bytes, bytes]]:
    """Decode the rows of a scan of which at least one is large or corrupt."""
    pairs, size = [], 0
    for key, stored in result_rows:
        if stop_at_target_bytes and stored == _TOO_LONG:
            stored = connection.run(_build_get_sql(1, ""), (key,))[0][0]
        pairs.append((key, value := _decode_value(connection, key, stored)))
        if stop_at_target_bytes and (size := size + len(value)) >= TARGET_READ_BYTES:
            break
    return pairs


def build_statements(batch: Batch) -> list[Statement]:
    """Return the statements that store `batch`."""
    statements: list[Statement] = []
    for sorted_keys in sort_in_chunks(list(batch)):
        statements += _build_chunk_statements(batch, sorted_keys)
    return statements


def _build_chunk_statements(batch: Batch, sorted_keys: list[bytes]) -> list[Statement]:
    puts, deletes = [], []
    large: list[Statement] = []
    for key in sorted_keys:
        value = batch[key]
        if value is None:
            deletes.append(key)
            continue
        key_crc = crc32(key)
        stored = value + crc32(value, key_crc).to_bytes(4, "little")
        if len(key) + len(value) > _INLINE_BYTES and len(value) > _ALWAYS_INLINE_BYTES:
            large.append((_PUT_LARGE, (key, stored)))
            stored = (key_crc ^ 0xFFFFFFFF).to_bytes(4, "little")
        puts.append((key, stored))
    result: list[Statement] = [
        (_build_put_sql(len(chunk)), _to_parameters(chain.from_iterable(chunk)))
        for chunk in _split_into_padded_chunks(puts, _ROWS_PER_WRITE)
    ]
    if deletes:
        result += [
            (_build_delete_sql(len(chunk)), _to_parameters(chunk))
            for chunk in _split_into_padded_chunks(deletes, _ROWS_PER_WRITE)
        ]
    # Last, since writing a stub drops the key's large value.
    return result + large


def check_structure(connection: Connection) -> None:
    """Verify SQLite's pages and indexes."""
    integrity_report = connection.run_pragma("integrity_check(1)")
    if integrity_report != b"ok":
        raise errors.make_corruption_error(connection.location, integrity_report.decode(errors="replace"))


def verify_database(connection: Connection) -> None:
    """Verify SQLite's structures and every checksum, holding one large value at a time."""
    check_structure(connection)
    page_sql = f"SELECT key, value FROM {_ENTRIES} {{}} ORDER BY key LIMIT {_ROWS_PER_CHECK}"
    result_rows = connection.run(page_sql.format(""))
    while result_rows:
        for key, stored in result_rows:
            if type(key) is bytes and type(stored) is bytes and crc32(key + stored) == _STUB_CRC:
                stored = connection.run(_build_get_sql(1), (key,))[0][0]
            _decode_value(connection, key, stored)
        result_rows = connection.run(page_sql.format("WHERE key > ?"), (result_rows[-1][0],))
