"""Reads the stored entries that a group of requests needs, in reads of bounded size.

The size of an entry is unknown until it has been read, so the number of keys in a read follows from the sizes that
the previous read found. A steady stream of small writes takes one read per group. Requests for large records are
read a few at a time, which lets the commit stop before it has loaded all of them.
"""

from collections.abc import Iterable, Sequence
from typing import Final

from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.schema import keys
from feltdb_async.core.schema.catalog import CatalogCache
from feltdb_async.core.transaction.batch_state import BatchState, begin_batch
from feltdb_async.core.transaction.request import Request
from feltdb_async.errors import InvalidRequestError
from feltdb_async.limits import MAX_TRANSACTION_STORED_BYTES

_INITIAL_KEY_COUNT: Final = 16
_TARGET_READ_BYTES: Final = 16 * 1024 * 1024
# Keys of later requests are read speculatively. The keys of the current request must all be read in any case.
_MAX_READ_AHEAD_KEY_COUNT: Final = 256
_MAX_KEY_COUNT: Final = 4096


class PrefetchSize:
    """The number of keys for the next read. It carries over between groups that write the same collections."""

    __slots__ = ("collections", "key_count")

    def __init__(self) -> None:
        self.collections: set[str] = set()
        self.key_count = _INITIAL_KEY_COUNT

    def start_group(self, collections: set[str]) -> None:
        if not collections <= self.collections:
            self.key_count = min(self.key_count, _INITIAL_KEY_COUNT)
        self.collections = collections

    def adapt(self, key_count: int, byte_count: int) -> None:
        """Adjust the size after a read of `key_count` keys that returned `byte_count` bytes."""
        if key_count:
            count_for_target = _TARGET_READ_BYTES * key_count // (byte_count + 1) or 1
            self.key_count = min(count_for_target, max(8 * key_count, _INITIAL_KEY_COUNT), _MAX_KEY_COUNT)


class Prefetcher:
    """Loads the keys of `requests` into a `BatchState`, in the order of the requests."""

    __slots__ = ("_collections", "_keys", "_loaded_count", "_offsets", "_read_size")

    def __init__(self, requests: Sequence[Request], read_size: PrefetchSize) -> None:
        all_keys: list[bytes] = []
        offsets = [0]
        collections: set[str] = set()
        for request in requests:
            if request.transaction_id is not None:
                all_keys.append(keys.make_idempotency_key(request.transaction_id, request.principal))
            for op in request.operations:
                all_keys.append(op.key)
                collections.add(op.collection)
            for condition in request.conditions:
                all_keys.append(condition.key)
            offsets.append(len(all_keys))
        read_size.start_group(collections)
        self._keys = all_keys
        self._offsets = offsets
        """The keys of the request at index `i` are `_keys[_offsets[i] : _offsets[i + 1]]`."""
        self._collections = collections
        self._read_size = read_size
        self._loaded_count = 0

    def begin_batch(self, catalogs: CatalogCache) -> ReadPlan[BatchState]:
        """Return a state that has the reservations, the collections' version high-water marks and the first keys."""
        first_keys = self._take_keys(0)
        state = yield from begin_batch(
            catalogs, [*first_keys, keys.RESERVATIONS, *map(keys.make_high_water_mark_key, self._collections)]
        )
        state.cache_high_water_marks(self._collections)
        self._read_size.adapt(len(first_keys), _count_bytes(state, first_keys))
        return state

    def is_loaded(self, index: int) -> bool:
        return self._loaded_count >= self._offsets[index + 1]

    def load(self, state: BatchState, index: int) -> ReadPlan[None]:
        """Load the keys of the request at `index`. It stops early for a request that `check_limit` will reject."""
        loaded_bytes = 0
        while not self.is_loaded(index) and loaded_bytes <= MAX_TRANSACTION_STORED_BYTES:
            new_keys = [key for key in self._take_keys(index) if key not in state.cache]
            yield from state.load(new_keys)
            byte_count = _count_bytes(state, new_keys)
            self._read_size.adapt(len(new_keys), byte_count)
            loaded_bytes += byte_count

    def count_bytes(self, state: BatchState, index: int) -> int:
        """Return the size of the entries that the request at `index` names, counting each time it names one."""
        return _count_bytes(state, self._keys[self._offsets[index] : self._offsets[index + 1]])

    def check_limit(self, state: BatchState, index: int) -> None:
        distinct_keys = set(self._keys[self._offsets[index] : self._offsets[index + 1]])
        if _count_bytes(state, distinct_keys) > MAX_TRANSACTION_STORED_BYTES:
            raise InvalidRequestError(
                f"The stored records that this transaction writes or requires exceed the limit of "
                f"{MAX_TRANSACTION_STORED_BYTES:,} bytes. Nothing was written; split it into several transactions."
            )

    def _take_keys(self, index: int) -> dict[bytes, None]:
        """Return the distinct keys for the next read, while the request at `index` is the current one."""
        start = self._loaded_count
        count = min(self._read_size.key_count, max(self._offsets[index + 1] - start, _MAX_READ_AHEAD_KEY_COUNT))
        self._loaded_count += count
        return dict.fromkeys(self._keys[start : start + count])


def _count_bytes(state: BatchState, entry_keys: Iterable[bytes]) -> int:
    cache, byte_count = state.cache, 0
    for key in entry_keys:
        if stored := cache.get(key):
            byte_count += len(stored)
    return byte_count
