"""An in-memory index of records by the sort keys at one path, which narrows the records that can match a condition.

It is the inverse of `QueryIndex`, and takes the same keys from a record. A lookup may return records that do not
match, but never omits one that does.
"""

from collections.abc import Sequence
from collections.abc import Set as AbstractSet
from itertools import batched, chain
from typing import Final

from sortedcontainers import SortedList

from feltdb_async.core.encoding.field_paths import Path
from feltdb_async.core.encoding.values import Value
from feltdb_async.core.query.predicates import QueryPredicate
from feltdb_async.core.query.query_index import KeyGroup, get_record_keys

# A record with more or longer keys is not indexed, and is a candidate of every lookup.
_MAX_KEYS_PER_RECORD: Final = 256
_MAX_KEY_BYTES: Final = 1024
_BYTES_PER_ENTRY: Final = 320

type _KeyRange = tuple[bytes, bytes]


class KeyIndex:
    def __init__(self, group: KeyGroup) -> None:
        self._group = group
        self._ids_by_key: dict[bytes, set[str]] = {}
        self._sorted_keys: SortedList[bytes] | None = None
        """Built by the first lookup of a range."""
        self._multi_key_ids: set[str] = set()
        self._unindexed_ids: set[str] = set()
        self.byte_count = 0

    def add_record(self, id: str, value: Value) -> None:
        """Index a record. The keys of its earlier values stay in the index, and only cause false positives."""
        record_keys = get_record_keys(self._group, id, value)
        if record_keys is None or len(record_keys) > _MAX_KEYS_PER_RECORD:
            self._unindexed_ids.add(id)
            return
        if len(record_keys) > 1:
            self._multi_key_ids.add(id)
        for key in record_keys:
            if len(key) > _MAX_KEY_BYTES:
                self._unindexed_ids.add(id)
                continue
            self.byte_count += len(key) + _BYTES_PER_ENTRY
            if key not in self._ids_by_key and self._sorted_keys is not None:
                self._sorted_keys.add(key)
            self._ids_by_key.setdefault(key, set()).add(id)

    def find_candidates(self, conditions: Sequence[QueryPredicate], max_key_count: float) -> AbstractSet[str] | None:
        """Return the ids of the records that may satisfy one equality, or all of several range conditions.

        Return None if the ranges hold more than `max_key_count` keys. The result must not be modified or retained.
        """
        first, *others = conditions
        ranges = _get_ranges(first)
        for other in others:
            intersections = [
                (max(start, other_start), min(stop, other_stop))
                for start, stop in ranges
                for other_start, other_stop in _get_ranges(other)
            ]
            ranges = [(start, stop) for start, stop in intersections if start < stop]
        range_keys: list[bytes] = []
        for start, stop in ranges:
            if self._sorted_keys is None:
                self._sorted_keys = SortedList(self._ids_by_key)
            start_index, stop_index = map(self._sorted_keys.bisect_left, (start, stop))
            if len(range_keys) + stop_index - start_index > max_key_count:
                return None
            range_keys += self._sorted_keys[start_index:stop_index]
        id_sets = [*filter(None, map(self._ids_by_key.get, chain(first.points, range_keys)))]
        if self._unindexed_ids:
            id_sets.append(self._unindexed_ids)
        # Different keys of one record may satisfy different conditions.
        if others and self._multi_key_ids:
            id_sets.append(self._multi_key_ids)
        return id_sets[0] if len(id_sets) == 1 else set[str]().union(*id_sets)


def group_conditions(where: Sequence[QueryPredicate]) -> list[list[QueryPredicate]]:
    """Return the arguments for `KeyIndex.find_candidates`: each equality, and then the ranges of each path."""
    equalities: list[list[QueryPredicate]] = []
    ranges_by_path: dict[Path, list[QueryPredicate]] = {}
    for condition in where:
        if condition.interval is not None:
            ranges_by_path.setdefault(condition.path, []).append(condition)
        elif condition.operator != "!=":
            equalities.append([condition])
    return [*equalities, *ranges_by_path.values()]


def _get_ranges(condition: QueryPredicate) -> list[_KeyRange]:
    return [(start, stop) for start, stop in batched(condition.edges or (), 2, strict=True)]
