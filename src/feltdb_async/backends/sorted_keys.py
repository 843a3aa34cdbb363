"""A sorted set of keys. It replaces `SortedList`, whose lists the garbage collector would traverse.

Invariants: each leaf is sorted and has at most `_LEAF_KEYS` keys, and `_bounds[i]` separates leaves `i` and `i + 1`.
"""

from bisect import bisect_left
from typing import Final

from feltdb_async.backends.gc_untracking import untrack_container

_LEAF_KEYS: Final = 512
_KEYS_PER_SORT: Final = 8192


def sort_in_chunks(keys: list[bytes]) -> list[list[bytes]]:
    """Split `keys` into chunks and sort each, since one large sort would hold the GIL for too long."""
    if len(keys) <= _KEYS_PER_SORT:
        return [sorted(keys)]
    return [sorted(keys[start : start + _KEYS_PER_SORT]) for start in range(0, len(keys), _KEYS_PER_SORT)]


class SortedKeySet:
    def __init__(self) -> None:
        self._leaves: list[list[bytes]] = untrack_container([untrack_container([])])
        self._bounds: list[bytes] = untrack_container([])
        """The highest key that each leaf may hold. The last leaf has no bound."""

    def get_range(self, start: bytes, stop: bytes, limit: int, reverse: bool) -> list[bytes]:
        """Return the lowest `limit` keys with `start <= key < stop`, or with `reverse` the highest, descending."""
        first = bisect_left(self._bounds, start)
        last = bisect_left(self._bounds, stop, first)
        keys: list[bytes] = []
        for leaf_index in range(last, first - 1, -1) if reverse else range(first, last + 1):
            leaf, remaining_count = self._leaves[leaf_index], limit - len(keys)
            low = bisect_left(leaf, start) if leaf_index == first else 0
            high = bisect_left(leaf, stop) if leaf_index == last else len(leaf)
            keys += (
                leaf[max(low, high - remaining_count) : high][::-1]
                if reverse
                else leaf[low : min(high, low + remaining_count)]
            )
            if len(keys) == limit:
                break
        return keys

    def add(self, keys: list[bytes]) -> None:
        """Insert `keys`, which must be sorted and not in the set."""
        bounds, leaves, added_count = self._bounds, self._leaves, 0
        while added_count < len(keys):
            leaf = leaves[leaf_index := bisect_left(bounds, key := keys[added_count])]
            leaf.insert(position := bisect_left(leaf, key), key)
            added_count += 1
            # The following keys often fall into the same gap, as ascending ids do.
            gap_end = (
                leaf[position + 1]
                if position + 1 < len(leaf)
                else bounds[leaf_index]
                if leaf_index < len(bounds)
                else None
            )
            if added_count < len(keys) and (gap_end is None or keys[added_count] < gap_end):
                end = len(keys) if gap_end is None else bisect_left(keys, gap_end, added_count)
                leaf[position + 1 : position + 1], added_count = keys[added_count:end], end
            if len(leaf) > _LEAF_KEYS:
                self._split(leaf_index)

    def remove(self, keys: list[bytes]) -> None:
        """Remove `keys`, which must all be in the set."""
        bounds, leaves = self._bounds, self._leaves
        for key in keys:
            leaf = leaves[leaf_index := bisect_left(bounds, key)]
            del leaf[bisect_left(leaf, key)]
            if not leaf and bounds:
                del leaves[leaf_index], bounds[min(leaf_index, len(bounds) - 1)]

    def detach_leaves(self) -> list[list[bytes]]:
        """Return the leaves so that the caller can free them. The set cannot be used afterwards."""
        leaves, self._leaves, self._bounds = self._leaves, [], []
        return leaves

    def _split(self, leaf_index: int) -> None:
        keys, size = self._leaves[leaf_index], _LEAF_KEYS // 2 + 1
        leaves = [untrack_container(keys[start : start + size]) for start in range(0, len(keys), size)]
        self._leaves[leaf_index : leaf_index + 1] = leaves
        self._bounds[leaf_index:leaf_index] = [leaf[-1] for leaf in leaves[:-1]]
