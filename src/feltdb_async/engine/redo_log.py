"""The batches that this handle has stored since a view was opened.

The view plus a prefix of those batches is a later state of the store, which can be read without another view.
"""

from bisect import bisect_right
from operator import itemgetter
from typing import Any, Final

from feltdb_async.backends.base import Batch
from feltdb_async.backends.sorted_keys import SortedKeySet
from feltdb_async.core.read_plan import PartialScan, ReadPlan, Scan
from feltdb_async.limits import TARGET_READ_BYTES

_MAX_BYTES: Final = 2 * 1024 * 1024
_ENTRY_OVERHEAD_BYTES: Final = 256

_get_batch_number = itemgetter(0)


class RedoLog:
    def __init__(self, base_batch_number: int) -> None:
        self.last_batch_number = base_batch_number
        self._size_bytes = 0
        self._writes: dict[bytes, list[tuple[int, bytes | None]]] = {}
        self._keys = SortedKeySet()

    def append_batch(self, batch_number: int, batch: Batch) -> bool:
        """Return False, and add nothing, if an earlier batch is missing or the log would exceed its size limit."""
        size_bytes = self._size_bytes + len(batch) * _ENTRY_OVERHEAD_BYTES
        if batch_number != self.last_batch_number + 1 or size_bytes > _MAX_BYTES:
            return False
        size_bytes += sum(map(len, batch)) + sum(map(len, filter(None, batch.values())))
        if size_bytes > _MAX_BYTES:
            return False
        self._keys.add(sorted(key for key in batch if key not in self._writes))
        for key, value in batch.items():
            self._writes.setdefault(key, []).append((batch_number, value))
        self.last_batch_number, self._size_bytes = batch_number, size_bytes
        return True

    def overlay_plan[T](self, plan: ReadPlan[T], batch_number: int) -> ReadPlan[T]:
        """Wrap `plan` so that, when run on the base view, it reads the state after `batch_number`."""
        result: Any = None
        try:
            while True:
                step = plan.send(result)
                if isinstance(step, Scan):
                    result = yield from self._scan_range(step, batch_number)
                else:
                    result = yield step
                    if step:
                        writes = self._get_writes(step, batch_number)
                        result = [*map(writes.get, step, result, strict=True)]
        except StopIteration as end:
            value: T = end.value
            return value

    def _get_writes(self, keys: list[bytes], batch_number: int) -> Batch:
        """Return the last write, up to `batch_number`, of each of `keys` that has one."""
        writes: Batch = {}
        for key in keys:
            versions = self._writes.get(key, ())
            if index := bisect_right(versions, batch_number, key=_get_batch_number):
                writes[key] = versions[index - 1][1]
        return writes

    def _scan_range(self, scan: Scan, batch_number: int) -> ReadPlan[list[tuple[bytes, bytes]]]:
        start, stop, limit, reverse = scan
        pairs: list[tuple[bytes, bytes]] = []

        def is_complete(found: list[tuple[bytes, bytes]]) -> bool:
            if len(found) >= limit:
                return True
            return type(scan) is PartialScan and sum(len(value) for _, value in found) >= TARGET_READ_BYTES

        while start < stop and not is_complete(pairs):
            base_pairs = yield scan._replace(start=start, stop=stop)
            # The base view is known only up to the last key that its scan returned.
            low, high = start, stop
            if is_complete(base_pairs):
                low, high = (base_pairs[-1][0], stop) if reverse else (start, base_pairs[-1][0] + b"\x00")
            written_keys = self._keys.get_range(low, high, len(self._writes) + 1, reverse)
            merged = dict(base_pairs) | self._get_writes(written_keys, batch_number)
            pairs += sorted([(key, value) for key, value in merged.items() if value is not None], reverse=reverse)
            start, stop = (start, low) if reverse else (high, stop)
        return pairs[:limit]
