"""Query planning: the key ranges that a query reads. A plan affects the cost of a query, never its result."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from feltdb_async.core.encoding.field_paths import ID_PATH
from feltdb_async.core.encoding.sort_keys import invert_key
from feltdb_async.core.query.index_selection import AccessPath, select_index
from feltdb_async.core.query.predicates import KeyInterval, QueryPredicate
from feltdb_async.core.query.query import Query
from feltdb_async.core.schema.catalog import Catalog, IndexDefinition
from feltdb_async.core.schema.indexes import MAX_KEY_BYTES
from feltdb_async.core.schema.keys import compute_prefix_end, make_records_prefix
from feltdb_async.limits import MAX_ID_BYTES


@dataclass(slots=True)
class KeyRange:
    start: bytes
    stop: bytes
    fixed: bytes = b""
    """The joined keys of the index fields that precede the query's sort fields."""


@dataclass(slots=True)
class Plan:
    index: IndexDefinition | None
    """None for a scan of the records."""
    base: bytes
    """The common prefix of all keys in `ranges`."""
    ranges: list[KeyRange]
    residual: list[QueryPredicate]
    """The conditions that `ranges` do not guarantee, which are tested on each record."""
    ordered: bool
    """Whether each range is ordered by the query's sort fields, so that a read can seek to a cursor and stop early."""
    exact: bool
    """Whether the id directly follows the sort fields in the key, so that ties are in order too."""
    may_repeat: bool = False
    """Whether a record may have several entries among the plans that set this flag."""


def plan_query(query: Query, catalog: Catalog) -> list[Plan]:
    """Return plans that together find every match. All read the same index, and the first finds most matches."""
    index_match = select_index(query, catalog)
    if index_match is None:
        return [_plan_record_scan(query)]
    return [_plan_index_scan(query, index_match.definition, access_path) for access_path in index_match.access_paths]


def _plan_index_scan(query: Query, index: IndexDefinition, access_path: AccessPath) -> Plan:
    space, equalities, bounds, _, residual, order_start, may_repeat = access_path
    where, terms, base = query.where, index.terms, b"%b%c" % (index.prefix, space)
    choices: list[Iterable[bytes]] = []
    for position, number in enumerate(equalities):
        _, descending = terms[position]
        points = map(invert_key, where[number].points) if descending else where[number].points
        choices.append(sorted(points, reverse=query.reverse) if len(where[number].points) > 1 else points)
    bound_intervals = _get_bound_intervals(query, index, access_path) if bounds else ()

    ranges: dict[tuple[bytes, bytes], KeyRange] = {}
    for chosen in itertools.product(*choices):
        prefix = b"".join(chosen)
        if len(prefix) >= MAX_KEY_BYTES:  # Values that differ only after truncation share one range.
            order_start, may_repeat = None, True
        start = base + prefix[:MAX_KEY_BYTES]
        key_ranges = [(start, compute_prefix_end(start))]
        for intervals in bound_intervals:
            key_ranges = _intersect_intervals(key_ranges, intervals, base, prefix)
            # A truncated boundary widens its range, so adjacent ranges can overlap.
            may_repeat |= any(
                len(prefix) + len(max(interval.low, interval.high, key=len)) >= MAX_KEY_BYTES for interval in intervals
            )
        for start, stop in key_ranges:
            ranges[start, stop] = KeyRange(start, stop, b"".join(chosen[:order_start]))

    is_ordered = order_start is not None
    is_exact = order_start is not None and order_start + len(query.order) == len(terms)
    return Plan(index, base, [*ranges.values()], [*map(where.__getitem__, residual)], is_ordered, is_exact, may_repeat)


def _get_bound_intervals(query: Query, index: IndexDefinition, access_path: AccessPath) -> list[Sequence[KeyInterval]]:
    """Return the alternative intervals of each bound, in the direction of the index."""
    conditions = [query.where[number] for number in access_path.bounds]
    bound_intervals = [
        [interval] if access_path.is_substring and (interval := condition.substring_interval) else condition.intervals
        for condition in conditions
    ]
    _, descending = index.terms[len(access_path.equality_conditions)]
    if descending:
        return [[interval.invert() for interval in intervals] for intervals in bound_intervals]
    return bound_intervals


def _intersect_intervals(
    key_ranges: list[tuple[bytes, bytes]], intervals: Sequence[KeyInterval], base: bytes, prefix: bytes
) -> list[tuple[bytes, bytes]]:
    """Return the parts of `key_ranges` in which the field after `prefix` is within one of `intervals`."""
    parts: dict[tuple[bytes, bytes], None] = {}
    for lower, includes_lower, upper, includes_upper in intervals:
        interval_start = compute_boundary_key(base, prefix + lower, is_after=not includes_lower, is_start=True)
        interval_stop = compute_boundary_key(base, prefix + upper, is_after=includes_upper, is_start=False)
        for start, stop in key_ranges:
            parts[max(start, interval_start), min(stop, interval_stop)] = None
    return [(start, stop) for start, stop in parts if start < stop]


def compute_boundary_key(base: bytes, prefix: bytes, *, is_after: bool, is_start: bool) -> bytes:
    """Return the key before or after all entries with `prefix`. Truncation of `prefix` widens the range."""
    if len(prefix) >= MAX_KEY_BYTES:
        prefix, is_after = prefix[:MAX_KEY_BYTES], not is_start
    return compute_prefix_end(base + prefix) if is_after else base + prefix


def _plan_record_scan(query: Query) -> Plan:
    id_conditions = [condition for condition in query.where if condition.path == ID_PATH and condition.operator != "!="]
    base = make_records_prefix(query.collection)
    start, stop = base, compute_prefix_end(base)
    exact_keys: set[bytes] | None = None
    for condition in id_conditions:
        # No id is longer than this, so the rest of a longer operand changes no comparison.
        operands = condition.operand if condition.operator == "in" else [condition.operand]
        ids = [base + operand.encode()[: MAX_ID_BYTES + 1] for operand in operands]
        match condition.operator:
            case "<" | "<=":
                stop = min(stop, ids[0] if condition.operator == "<" else ids[0] + b"\x00")
            case ">" | ">=":
                start = max(start, ids[0] if condition.operator == ">=" else ids[0] + b"\x00")
            case "starts_with":
                start, stop = max(start, ids[0]), min(stop, compute_prefix_end(ids[0]))
            case _:
                exact_keys = set(ids) if exact_keys is None else exact_keys.intersection(ids)
    ranges = [KeyRange(start, stop)]
    if exact_keys is not None:
        ranges = [
            KeyRange(key, key + b"\x00") for key in sorted(exact_keys, reverse=query.reverse) if start <= key < stop
        ]
    residual = [condition for condition in query.where if condition not in id_conditions]
    return Plan(None, base, ranges, residual, ordered=not query.order, exact=not query.order)
