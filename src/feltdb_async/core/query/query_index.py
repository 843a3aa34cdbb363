"""An index of queries, which finds those that a record matches without testing every one.

Each query is indexed by the keys of one of its conditions. The index only narrows the candidates: whether a query
matches is decided by `matches_all`, as in a scan.
"""

from collections.abc import Collection, Hashable, Sequence
from itertools import chain
from typing import NamedTuple

from feltdb_async.core.encoding.field_paths import Path, find_keys, find_values
from feltdb_async.core.encoding.sort_keys import encode_sort_key
from feltdb_async.core.encoding.values import Value
from feltdb_async.core.query.predicates import QueryPredicate, matches_all


class KeyGroup(NamedTuple):
    """Conditions of one group compare the same keys of a record."""

    path: Path
    compares_members: bool = False
    prefix_length: int | None = None


class _LookupKeys(NamedTuple):
    group: KeyGroup
    keys: Collection[bytes]


class QueryIndex[T: Hashable]:
    def __init__(self) -> None:
        self._queries: dict[T, tuple[Sequence[QueryPredicate], _LookupKeys | None]] = {}
        self._groups: dict[KeyGroup, dict[bytes, set[T]]] = {}
        self._unindexed: set[T] = set()

    def __len__(self) -> int:
        return len(self._queries)

    def add_query(self, owner: T, where: Sequence[QueryPredicate]) -> None:
        # Of {"status": "open", "tenant": 7}, the condition that fewer queries share rules out more of them.
        lookup = min(filter(None, map(_get_lookup_keys, where)), key=self._count_queries, default=None)
        self._queries[owner] = where, lookup
        if lookup is None:
            self._unindexed.add(owner)
            return
        for key in lookup.keys:
            self._groups.setdefault(lookup.group, {}).setdefault(key, set()).add(owner)

    def remove_query(self, owner: T) -> None:
        _, lookup = self._queries.pop(owner)
        if lookup is None:
            self._unindexed.remove(owner)
            return
        for key in lookup.keys:
            owners_by_key = self._groups[lookup.group]
            owners_by_key[key].remove(owner)
            if not owners_by_key[key]:
                del owners_by_key[key]
            if not owners_by_key:
                del self._groups[lookup.group]

    def collect_matches(self, id: str, value: Value, matches: set[T]) -> None:
        """Add to `matches` the owners of the queries that the record matches."""
        candidates = [self._unindexed]
        for group, owners_by_key in self._groups.items():
            keys = get_record_keys(group, id, value)
            candidates += owners_by_key.values() if keys is None else filter(None, map(owners_by_key.get, keys))
        for owner in chain.from_iterable(candidates):
            if owner not in matches:
                where, _ = self._queries[owner]
                if matches_all(where, id, value):
                    matches.add(owner)

    def _count_queries(self, lookup: _LookupKeys) -> int:
        owners_by_key = self._groups.get(lookup.group, {})
        return sum(len(owners_by_key.get(key, ())) for key in lookup.keys)


def _get_lookup_keys(condition: QueryPredicate) -> _LookupKeys | None:
    """Return keys of which a matching record must have one, if the condition has such keys."""
    if condition.operator in ("==", "in", "contains") and not condition.intervals:
        return _LookupKeys(KeyGroup(condition.path, condition.operator == "contains"), condition.points)
    if condition.operator == "starts_with" and condition.interval is not None:
        return _LookupKeys(
            KeyGroup(condition.path, prefix_length=len(condition.interval.low)), [condition.interval.low]
        )
    return None


def get_record_keys(group: KeyGroup, id: str, value: Value) -> set[bytes] | None:
    """Return the record's keys for `group`, or None if it can match any condition, as text can by a substring."""
    if not group.compares_members:
        return {
            key[: group.prefix_length]
            for key in (find_keys(value, group.path) if group.path else [encode_sort_key(id)])
        }
    containers = find_values(value, group.path)
    if any(type(container) in (str, bytes) for container in containers):
        return None
    return {encode_sort_key(member) for container in containers if type(container) is list for member in container}
