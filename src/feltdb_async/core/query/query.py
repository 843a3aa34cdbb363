"""The query and result types, and the encoding of cursors.

A cursor is the URL-safe base64 of: a checksum (9 bytes), the length of the id (2 bytes), the id and the joined sort
keys. Applications store cursors, so neither this layout nor the input of the checksum may change.
"""

import base64
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Final, NamedTuple

from blake3 import blake3

from feltdb_async.core.encoding.field_paths import (
    ID_PATH,
    Path,
    SortField,
    SortTerm,
    is_last_descending,
    normalize_direction,
    parse_terms,
)
from feltdb_async.core.encoding.msgpack_codec import pack
from feltdb_async.core.encoding.sort_keys import get_key_length, invert_key
from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.core.query.predicates import QueryPredicate
from feltdb_async.core.schema.rows import Row
from feltdb_async.errors import InvalidRequestError

type Position = tuple[bytes, bytes]
"""A record's position in a query's order: the joined keys of its sort fields, and its id."""
type Match = tuple[bytes, bytes, Row]
"""The two items of a `Position`, followed by the record's row."""

_CHECKSUM_BYTES: Final = 9


@dataclass(frozen=True, slots=True)
class Index:
    """An index of a collection.

    Attributes:
        fields: The indexed fields, in the form that `create_index` takes.
        unique: Whether two records may not have equal values in `fields`.
    """

    fields: tuple[SortField, ...]
    unique: bool = False


@dataclass(slots=True)
class Query:
    collection: str
    where: Sequence[QueryPredicate]
    order: tuple[SortTerm, ...] = ()
    """The sort terms. Ties are broken by ascending id, and `reverse` inverts the whole order."""
    reverse: bool = False
    limit: int = 0
    after: Position | None = None
    without_values: bool = False
    staged: Mapping[bytes, Row | None] = field(default_factory=dict)
    """A transaction's uncommitted rows by id, which override the stored ones. None is a deletion."""
    max_bytes: int | None = None
    """The search raises `ResultTooLargeError` once the values and sort keys of its matches exceed this."""


class ResultTooLargeError(InvalidRequestError):
    """The matches exceed `Query.max_bytes`. The caller can run the query again in smaller parts."""


@dataclass(slots=True)
class QueryResult:
    matches: list[Match]
    index: Index | None
    examined: int
    resumable: bool
    """Whether a later page can start where this one ends, without reading everything again."""
    revision: int
    now_us: int


@dataclass(slots=True)
class CountResult:
    count: int = 0
    ids: list[bytes] = field(default_factory=list)
    """The ids of the first `Query.limit` matches."""
    first_expiry: tuple[int, bytes] | None = None
    """The earliest expiry among all matches, and the id of that record."""


class Order(NamedTuple):
    """A parsed `order_by`."""

    terms: tuple[SortTerm, ...]
    reverse: bool
    named: tuple[Path, ...]
    """Every field in `order_by`, including those after "$id", which do not affect the order."""


def parse_order(order_by: object) -> Order:
    terms = () if order_by is None else parse_terms(order_by if isinstance(order_by, list | tuple) else [order_by])
    paths = [path for path, _ in terms]
    if ID_PATH in paths:
        terms = terms[: paths.index(ID_PATH) + 1]
    field_terms = tuple([(path, descending) for path, descending in normalize_direction(terms) if path != ID_PATH])
    return Order(field_terms, is_last_descending(terms), tuple(filter(None, paths)))


def build_ordered_query(collection: str, where: Sequence[QueryPredicate], order: Order) -> Query:
    terms, reverse, named = order
    for condition in where:
        # A field that an equality fixes to one value does not affect the order.
        if (
            condition.path in named
            and _has_one_point(condition)
            and len(condition.path) == 1
            and not condition.intervals
        ):
            terms = tuple([(path, descending) for path, descending in terms if path != condition.path])
    return Query(collection, where, terms, reverse)


def _has_one_point(condition: QueryPredicate) -> bool:
    return condition.operator == "==" and len(condition.points) == 1


def write_cursor(query: Query, position: Position) -> str:
    order_key, id = position
    payload = len(id).to_bytes(2) + id + order_key
    return base64.urlsafe_b64encode(_compute_checksum(query, payload) + payload).rstrip(b"=").decode()


def read_cursor(query: Query, cursor: object) -> Position:
    """Return the position in `cursor`. Raise `InvalidRequestError` unless `write_cursor` made it for `query`."""
    try:
        data = base64.urlsafe_b64decode(f"{cursor}===")
    except ValueError:
        data = b""
    payload = data[_CHECKSUM_BYTES:]
    id_end = 2 + int.from_bytes(payload[:2])
    position = order_key, id = payload[id_end:], payload[2:id_end]
    if write_cursor(query, position) == cursor:
        return position
    # A cursor from engine format 2 has no keys for the sort fields that any equality fixes.
    fixed_keys = {condition.path: min(condition.points) for condition in query.where if _has_one_point(condition)}
    unfixed_order = tuple((path, descending) for path, descending in query.order if path not in fixed_keys)
    if write_cursor(replace(query, order=unfixed_order), position) == cursor:
        with suppress(LookupError, RecursionError):
            return _insert_keys(order_key, query.order, fixed_keys), id
    raise InvalidRequestError(
        f"The cursor {truncate_repr(cursor)} is corrupt, or is from a query with another collection, where or order_by."
    )


def _insert_keys(other_keys: bytes, order: tuple[SortTerm, ...], fixed_keys: dict[Path, bytes]) -> bytes:
    """Return the joined keys of all fields in `order`, given those of the fields that are not in `fixed_keys`."""
    parts = []
    for path, descending in order:
        if path in fixed_keys:
            parts.append(invert_key(fixed_keys[path]) if descending else fixed_keys[path])
        else:
            length = get_key_length(invert_key(other_keys) if descending else other_keys)
            parts.append(other_keys[:length])
            other_keys = other_keys[length:]
    return b"".join(parts)


def _compute_checksum(query: Query, payload: bytes) -> bytes:
    """Bind a cursor to its query. This is not a MAC: a forged cursor can only skip matches of the same query."""
    where = sorted(map(_serialize_condition, query.where))
    return blake3(pack([query.collection, where, query.order, query.reverse, payload])).digest(_CHECKSUM_BYTES)


def _serialize_condition(condition: QueryPredicate) -> tuple[Path, str, list[bytes], tuple[bytes | bool, ...]]:
    interval = condition.interval
    bounds = () if interval is None else (interval.low, interval.includes_low, interval.high, interval.includes_high)
    return condition.path, condition.operator, sorted(condition.points), bounds
