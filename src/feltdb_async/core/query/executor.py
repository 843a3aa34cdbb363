"""Query execution.

Every plan feeds one bounded, sorted list of the best matches so far, so memory is proportional to `query.limit`. If a
key range is in the query's order, `query.after` bounds one end of it and the worst match of a full list bounds the
other, so reading stops once no better match can follow. Any other range is read to its end.

Matches and rows are unnamed tuples, because a scan creates one of each per record.
"""

from collections.abc import Sequence
from itertools import repeat, starmap
from operator import itemgetter
from typing import Final, cast

from sortedcontainers import SortedList

from feltdb_async.core.encoding.field_paths import compute_term_keys
from feltdb_async.core.encoding.values import decode
from feltdb_async.core.query.planner import KeyRange, Plan, compute_boundary_key, plan_query
from feltdb_async.core.query.point_reads import ReadContext, read_rows
from feltdb_async.core.query.predicates import matches_all
from feltdb_async.core.query.query import CountResult, Match, Position, Query, QueryResult, ResultTooLargeError
from feltdb_async.core.read_plan import AdaptiveBatchSize, RangeCursor, ReadPlan, Scan
from feltdb_async.core.schema.indexes import (
    ID_LENGTH_BYTES,
    MAX_KEY_BYTES,
    SIMPLE_PAYLOADS,
    get_entry_expiry,
    get_entry_id,
)
from feltdb_async.core.schema.keys import make_records_prefix
from feltdb_async.core.schema.rows import Row, unpack_live_rows
from feltdb_async.errors import JournalCorruptionError

_MIN_BATCH_SIZE: Final = 8
# A page up to this size is fetched in one batch, before the size of its records is known.
_MAX_FIRST_BATCH: Final = 101
_MAX_BOUNDED_FIRST_BATCH: Final = 21
_MAX_PROBED_RANGES: Final = 4
_MIN_UNORDERED_BATCH_SIZE: Final = 256
_get_key, _get_payload = itemgetter(0), itemgetter(1)
_get_position = itemgetter(0, 1)


def execute_query(context: ReadContext, query: Query) -> ReadPlan[QueryResult]:
    """Return the first `query.limit` matches after `query.after`."""
    plans = plan_query(query, context.catalog)
    plan = plans[0]
    if (
        plan.exact
        and not (plan.residual or plan.may_repeat or query.staged or query.without_values)
        and ((len(plans) == 1 and len(plan.ranges) == 1) or (yield from _has_one_range(plans)))
    ):
        matches = yield from _read_single_range(context, query, plan)
        if matches is not None:
            index = None if plan.index is None else context.catalog.describe(plan.index)
            return QueryResult(matches, index, len(matches), True, context.metadata.revision, context.now_us)
    return (yield from _collect_best_matches(context, query, plans))


def _has_one_range(plans: list[Plan]) -> ReadPlan[bool]:
    """Return whether only the first range of the first plan can have entries, if a few reads can tell."""
    if plans[0].index is None or not plans[0].ranges or sum([len(plan.ranges) for plan in plans]) > _MAX_PROBED_RANGES:
        return False
    for key_range in [key_range for plan in plans for key_range in plan.ranges][1:]:
        if (yield Scan(key_range.start, key_range.stop, 1)):
            return False
    return True


def _read_single_range(context: ReadContext, query: Query, plan: Plan) -> ReadPlan[list[Match] | None]:
    """Read a page from one range in which every entry is a match. Return None to fall back to the general search."""
    key_range = plan.ranges[0]
    start, stop, reverse = key_range.start, key_range.stop, query.reverse
    if query.after is not None and reverse:
        stop = min(stop, _compute_position_boundary(plan, key_range, query.after, is_start=False))
    elif query.after is not None:
        start = max(start, _compute_position_boundary(plan, key_range, query.after, is_start=True))
    matches: list[Match] = []
    byte_count, max_first_batch = 0, _MAX_FIRST_BATCH if query.max_bytes is None else _MAX_BOUNDED_FIRST_BATCH
    cursor = RangeCursor(start, stop, reverse, first=query.limit if query.limit <= max_first_batch else _MIN_BATCH_SIZE)
    while len(matches) < query.limit and not cursor.is_finished:
        max_count = query.limit - len(matches)
        if plan.index:
            batch = yield from _read_entry_matches(
                context, query, plan, cursor, min(max_count, cursor.batch_size.count)
            )
        else:
            batch = _unpack_record_matches(context, plan, (yield from cursor.read_next(max_count)))
        if batch is None:
            return None
        matches += batch
        byte_count = _update_byte_count(query, byte_count, batch)
    return matches


def _update_byte_count(query: Query, byte_count: int, added: Sequence[Match], removed: Sequence[Match] = ()) -> int:
    """Return the new size of the retained matches, or raise if it exceeds `query.max_bytes`."""
    if query.max_bytes is None:
        return 0
    for sign, matches in (1, added), (-1, removed):
        byte_count += sign * sum([len(order_key) + len(id) + len(body) for order_key, id, (_, _, body) in matches])
    if byte_count > query.max_bytes:
        raise ResultTooLargeError(f"The matches of the query exceed max_bytes={query.max_bytes:,}.")
    return byte_count


def _unpack_record_matches(context: ReadContext, plan: Plan, pairs: list[tuple[bytes, bytes]]) -> list[Match] | None:
    """Return the match of each record, or None if one has expired."""
    rows, id_start = unpack_live_rows([*map(_get_payload, pairs)], context.now_us), len(plan.base)
    matches = zip(repeat(b""), [key[id_start:] for key, _ in pairs], rows)
    return cast("list[Match]", [*matches]) if all(rows) else None


def _read_entry_matches(
    context: ReadContext, query: Query, plan: Plan, cursor: RangeCursor, max_count: int
) -> ReadPlan[list[Match] | None]:
    """Return the matches of the next index entries, or None if an entry may be truncated or may expire."""
    pairs = yield Scan(cursor.start, cursor.stop, max_count, cursor.reverse)
    cursor.advance_past(pairs, max_count)
    max_entry_bytes, prefix = len(plan.base) + MAX_KEY_BYTES, make_records_prefix(query.collection)
    # The second byte of a simple payload is the length of the id, which ends the key.
    ids = [key[-payload[1] :] for key, payload in pairs if payload in SIMPLE_PAYLOADS and len(key) <= max_entry_bytes]
    if len(ids) != len(pairs):
        return None
    # The batch size adapts to the size of the records, not of their index entries.
    rows = yield from read_rows(context, [prefix + id for id in ids], cursor.batch_size)
    if not all(rows):
        return None
    order_start = len(plan.base) + len(plan.ranges[0].fixed) if query.order else max_entry_bytes
    order_keys = [key[order_start : -payload[1]] for key, payload in pairs]
    return cast("list[Match]", [*zip(order_keys, ids, rows, strict=True)])


def _compute_position_boundary(plan: Plan, key_range: KeyRange, position: Position, *, is_start: bool) -> bytes:
    """Return the start key (or else the stop key) that excludes `position` from `key_range`."""
    order_key, id = position
    prefix = key_range.fixed + order_key
    if plan.exact and len(prefix) < MAX_KEY_BYTES:
        return plan.base + prefix + id + (b"\x00" if is_start else b"")
    return compute_boundary_key(plan.base, prefix, is_after=not is_start, is_start=is_start)


def _collect_best_matches(context: ReadContext, query: Query, plans: list[Plan]) -> ReadPlan[QueryResult]:
    search, limit, reverse = _Search(context, query, plans[0]), query.limit, query.reverse
    best: SortedList[Match] = SortedList()
    byte_count = 0

    def retain_best(matches: list[Match]) -> None:
        nonlocal byte_count
        best.update(added := search.filter_window(matches))
        removed: list[Match] = []
        if len(best) >= limit:
            excess = slice(0, len(best) - limit) if reverse else slice(limit, None)
            removed = best[excess]
            del best[excess]
            search.worst_position = _get_position(best[0 if reverse else -1])
        byte_count = _update_byte_count(query, byte_count, added, removed)

    if query.staged:
        retain_best(search.match_staged_rows())
    is_resumable = plans[0].ordered
    for plan in plans:
        search.plan, examined_before = plan, search.examined
        for key_range in plan.ranges:
            cursor = search.open_cursor(key_range, reverse)
            max_count = limit if plan.ordered else max(limit, _MIN_UNORDERED_BATCH_SIZE)
            while search.narrow_cursor(cursor, key_range):
                retain_best((yield from search.read_matches(cursor, key_range, max_count)))
                max_count = max(2 * max_count, _MIN_BATCH_SIZE)
        is_resumable &= plan.ordered or search.examined == examined_before
    index = None if plan.index is None else context.catalog.describe(plan.index)
    matches = list(reversed(best) if reverse else best)
    return QueryResult(matches, index, search.examined, is_resumable, context.metadata.revision, context.now_us)


def execute_count(context: ReadContext, query: Query) -> ReadPlan[CountResult]:
    plans = plan_query(query, context.catalog)
    search, result = _Search(context, query, plans[0], is_counting=True), CountResult()

    def add_matches(matches: list[Match]) -> None:
        result.count += len(matches)
        result.ids += [id for _, id, _ in matches[: query.limit - len(result.ids)]]
        if expiries := [(expiry, id) for _, id, (_, expiry, _) in matches if expiry and id not in query.staged]:
            result.first_expiry = min([*expiries, result.first_expiry or expiries[0]])

    add_matches(search.match_staged_rows())
    for plan in plans:
        search.plan = plan
        for key_range in plan.ranges:
            cursor = search.open_cursor(key_range, False)
            while not cursor.is_finished:
                add_matches((yield from search.read_matches(cursor, key_range, _MIN_UNORDERED_BATCH_SIZE)))
    return result


class _Search:
    """Reads and filters the candidates of one query, across all of its plans."""

    def __init__(self, context: ReadContext, query: Query, plan: Plan, is_counting: bool = False) -> None:
        self._context = context
        self._query = query
        self._is_counting = is_counting
        self._row_batch_size = AdaptiveBatchSize(32)
        self._seen_ids: set[bytes] = set()
        self.plan = plan
        """The plan that is being read."""
        self.examined = 0
        self.worst_position: Position | None = None
        """The position of the last retained match, once there are `query.limit` of them."""

    def open_cursor(self, key_range: KeyRange, reverse: bool) -> RangeCursor:
        if self.plan.index is None:
            return RangeCursor(key_range.start, key_range.stop, reverse)
        # Index entries are small, so the first batch need not be.
        return RangeCursor(key_range.start, key_range.stop, reverse, first=self._row_batch_size.count)

    def narrow_cursor(self, cursor: RangeCursor, key_range: KeyRange) -> bool:
        """Shrink `cursor` to the keys between `query.after` and the worst match. Return whether any are left."""
        if self.plan.ordered and (self.worst_position or self._query.after):
            lower, upper = self._get_window()
            if lower is not None:
                cursor.start = max(cursor.start, _compute_position_boundary(self.plan, key_range, lower, is_start=True))
            if upper is not None:
                cursor.stop = min(cursor.stop, _compute_position_boundary(self.plan, key_range, upper, is_start=False))
        return not cursor.is_finished

    def filter_window(self, matches: list[Match]) -> list[Match]:
        lower, upper = self._get_window()
        if lower is not None:
            matches = [match for match in matches if _get_position(match) > lower]
        if upper is not None:
            matches = [match for match in matches if _get_position(match) < upper]
        if self._query.without_values:
            matches = [(order_key, id, (version, expiry, b"")) for order_key, id, (version, expiry, _) in matches]
        return matches

    def match_staged_rows(self) -> list[Match]:
        return list(filter(None, [self._match_row(id, row) for id, row in self._query.staged.items() if row]))

    def read_matches(self, cursor: RangeCursor, key_range: KeyRange, max_count: int) -> ReadPlan[list[Match]]:
        """Return the matches among the next `max_count` entries of `cursor`."""
        if self.plan.index is None:
            return self._filter_records((yield from cursor.read_next(max_count)))
        # Each entry causes a record read, so the size of the records limits the batch.
        pairs = yield from cursor.read_next(min(max_count, self._row_batch_size.count))
        return (yield from self._filter_entries(pairs, key_range))

    def _get_window(self) -> tuple[Position | None, Position | None]:
        after = self._query.after
        return (self.worst_position, after) if self._query.reverse else (after, self.worst_position)

    def _filter_records(self, pairs: list[tuple[bytes, bytes]]) -> list[Match]:
        self.examined += len(pairs)
        id_start, now_us, staged = len(self.plan.base), self._context.now_us, self._query.staged
        rows = zip(
            [key[id_start:] for key, _ in pairs], unpack_live_rows([*map(_get_payload, pairs)], now_us), strict=True
        )
        if self.plan.exact and not self.plan.residual:
            return [(b"", id, row) for id, row in rows if row and id not in staged]
        return list(filter(None, [self._match_row(id, row) for id, row in rows if row and id not in staged]))

    def _filter_entries(self, pairs: list[tuple[bytes, bytes]], key_range: KeyRange) -> ReadPlan[list[Match]]:
        self.examined += len(pairs)
        plan, query, now_us = self.plan, self._query, self._context.now_us
        if query.staged or max(map(len, map(_get_payload, pairs)), default=0) > ID_LENGTH_BYTES:
            pairs = [
                (key, payload)
                for key, payload in pairs
                if not 0 < get_entry_expiry(payload) <= now_us and get_entry_id(key, payload) not in query.staged
            ]
        if not query.order and (self.worst_position or query.after):
            (_, lower_id), (_, upper_id) = [position or (b"", None) for position in self._get_window()]
            pairs = [
                pair
                for pair in pairs
                if (lower_id is None or get_entry_id(*pair) > lower_id)
                and (upper_id is None or get_entry_id(*pair) < upper_id)
            ]
        if plan.may_repeat:
            unseen = {id: pair for pair in pairs if (id := get_entry_id(*pair)) not in self._seen_ids}
            self._seen_ids.update(unseen)
            pairs = list(unseen.values())
        ids = list(starmap(get_entry_id, pairs))

        # An entry determines the match and its position, unless it is truncated or the index lacks a queried field.
        max_entry_bytes = len(plan.base) + MAX_KEY_BYTES
        is_covered = (
            not plan.residual
            and (plan.exact or not query.order)
            and max(map(len, map(_get_key, pairs)), default=0) <= max_entry_bytes
        )
        if is_covered and self._is_counting:
            self._row_batch_size.adapt(len(pairs), 0)
            return [(b"", id, (0, get_entry_expiry(payload), b"")) for id, (_, payload) in zip(ids, pairs, strict=True)]
        prefix = make_records_prefix(query.collection)
        found = yield from read_rows(self._context, [prefix + id for id in ids], self._row_batch_size)
        if not all(found):
            raise JournalCorruptionError(f"An index refers to the missing record {ids[found.index(None)]!r}.")
        rows = cast("list[Row]", found)
        if not is_covered:
            return list(filter(None, map(self._match_row, ids, rows, strict=False)))
        order_start = len(plan.base) + len(key_range.fixed) if query.order else max_entry_bytes
        return [(key[order_start : -len(id)], id, row) for (key, _), id, row in zip(pairs, ids, rows, strict=True)]

    def _match_row(self, id: bytes, row: Row) -> Match | None:
        _, _, body = row
        query, value = self._query, decode(body)
        if not matches_all(query.where, id.decode(), value):
            return None
        return (b"".join(compute_term_keys(value, query.order, query.reverse)) if query.order else b""), id, row
