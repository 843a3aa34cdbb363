"""An ordered map in RAM, with one writer and views that copy nothing.

The map holds the newest values. A view is the map plus the values that have been overwritten since it was current.
Those of the next batch are stored in the view itself, since most views do not outlive it. Those of later batches are
in one `UndoLog` that all older views share, so the cost of a batch does not depend on the number of views.

The writer saves an old value before it changes the map, and a reader looks in the map before it looks for an old
value. A point read therefore needs no lock and never sees part of a batch.
"""

import heapq
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice, repeat
from typing import Any

from feltdb_async.backends.base import Batch, View
from feltdb_async.backends.gc_untracking import untrack_container
from feltdb_async.backends.sorted_keys import SortedKeySet, sort_in_chunks
from feltdb_async.backends.undo_log import UndoLog

# One dict of a million keys would hold the GIL for tens of milliseconds each time it grew.
_SHARD_MASK = 255
# A scan on the event loop waits for at most this many changes to the key order.
_KEYS_PER_LOCK = 256
# A scan skips this many keys that are not in its view in about 2 ms.
_MAX_SKIPPED_KEYS_ON_LOOP = 2048


@dataclass(slots=True)
class _KeyOrder:
    keys: SortedKeySet = field(default_factory=SortedKeySet)
    lock: threading.Lock = field(default_factory=threading.Lock)
    """Guards `keys`, and the deleted keys of every view and of the undo log."""
    insert_count: int = 0


class VersionedMapView(View):
    """The state of the map after one batch. Any number of threads may share it."""

    __slots__ = ("__weakref__", "_insert_count", "_order", "_shards", "deleted", "overwritten", "undo_log", "version")

    def __init__(self, shards: list[dict[bytes, bytes]], order: _KeyOrder, version: int) -> None:
        self._shards = shards
        self._order = order
        self._insert_count = order.insert_count
        self.version = version
        self.overwritten: Batch = {}
        """The values that the next batch replaced."""
        self.deleted: SortedKeySet | None = None
        """The keys that the next batch deleted."""
        self.undo_log: UndoLog | None = None
        """The values that later batches replaced."""

    @property
    def blocking(self) -> bool:  # type: ignore[override]
        """Whether a scan may have to skip so many keys of other versions that it belongs on a thread."""
        skipped_key_count = self._order.insert_count - self._insert_count
        if self.undo_log is not None:
            skipped_key_count += self.undo_log.deleted_key_count
        return skipped_key_count > _MAX_SKIPPED_KEYS_ON_LOOP

    def get_one(self, key: bytes) -> bytes | None:
        newest = self._shards[hash(key) & _SHARD_MASK].get(key)
        if self.undo_log is not None:
            newest = self.undo_log.get_value(self.version, key, newest)
        return self.overwritten.get(key, newest)

    def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        shards, overwritten = self._shards, self.overwritten
        newest = [shards[hash(key) & _SHARD_MASK].get(key) for key in keys]
        if self.undo_log is not None:
            newest = [*map(self.undo_log.get_value, repeat(self.version), keys, newest, strict=False)]
        return list(map(overwritten.get, keys, newest, strict=False)) if overwritten else newest

    get_nowait = get

    def scan(self, start: bytes, stop: bytes, limit: int, reverse: bool) -> list[tuple[bytes, bytes]]:
        pairs: list[tuple[bytes, Any]] = []
        key_count = 0
        while start < stop:
            # Keys that are newer than the view are skipped, so each further read asks for more.
            key_count = min(max(limit - len(pairs), 2 * key_count, 1), 4 * _KEYS_PER_LOCK)
            keys = self._get_key_range(start, stop, key_count, reverse)
            candidates = zip(keys, self.get(keys), strict=True)
            is_outdated = self.overwritten or self.undo_log is not None
            pairs += [pair for pair in candidates if pair[1] is not None] if is_outdated else candidates
            if not keys or len(pairs) >= limit:
                break
            if reverse:
                stop = keys[-1]
            else:
                start = keys[-1] + b"\x00"
        return pairs[:limit]

    scan_some = scan

    def _get_key_range(self, start: bytes, stop: bytes, limit: int, reverse: bool) -> list[bytes]:
        """Return up to `limit` keys of the range: all of this view's, mixed with those of other versions."""
        with self._order.lock:
            present = self._order.keys.get_range(start, stop, limit, reverse)
            if self.deleted is None and self.undo_log is None:
                return present
            sources = [self.deleted, self.undo_log.deleted if self.undo_log else None]
            deleted = [source.get_range(start, stop, limit, reverse) for source in sources if source is not None]
        if not any(deleted):
            return present
        # A key that was deleted and inserted again is in several lists.
        return list(dict.fromkeys(islice(heapq.merge(present, *deleted, reverse=reverse), limit)))


class VersionedMap:
    """The state of a Memory or File store. One thread at a time calls `apply`."""

    def __init__(self) -> None:
        self._shards: list[dict[bytes, bytes]] = [untrack_container({}) for _ in range(_SHARD_MASK + 1)]
        self._order = _KeyOrder()
        self.live_bytes = 0
        """The length of all keys and values."""
        self._length = 0
        self.current = VersionedMapView(self._shards, self._order, 0)
        """The view of the last completely applied batch."""
        self._previous_view: weakref.ref[VersionedMapView] | None = None
        self._undo_log: weakref.ref[UndoLog] | None = None
        """Only outdated views keep the undo log alive, so it is freed with the last of them."""

    def __len__(self) -> int:
        return self._length

    def free_incrementally(self) -> None:
        """Free the contents in small steps, so that the GIL is never held for long. Existing views raise afterwards."""
        shards = self._shards[:]
        self._shards.clear()
        with self._order.lock:
            leaves = self._order.keys.detach_leaves()
        while leaves:
            leaves.pop()
        # Free roughly the newest first. In any other order, the allocator releases all its memory in the last call.
        while shards := [shard for shard in shards if shard]:
            for shard in shards:
                shard.popitem()

    def apply(self, batch: Batch) -> None:
        """Make `batch` visible, atomically, to the views that are opened from now on."""
        shards, latest = self._shards, self.current
        undo_log = self._update_undo_log()
        if undo_log is not None:
            undo_log.save_values(batch, latest.get)

        overwritten = latest.overwritten
        added: list[bytes] = []
        removed: list[bytes] = []
        byte_delta = 0
        for key, value in batch.items():
            shard = shards[hash(key) & _SHARD_MASK]
            overwritten[key] = old_value = shard.get(key)
            if value is not None:
                shard[key] = value
                if old_value is None:
                    added.append(key)
                    byte_delta += len(key) + len(value)
                else:
                    byte_delta += len(value) - len(old_value)
            elif old_value is not None:
                del shard[key]
                removed.append(key)
                byte_delta -= len(key) + len(old_value)
        order = self._order
        order.insert_count += len(added)
        for run in _split_into_sorted_runs(added):
            with order.lock:
                order.keys.add(run)
        for run in _split_into_sorted_runs(removed):
            with order.lock:
                latest.deleted = latest.deleted or SortedKeySet()
                latest.deleted.add(run)
                if undo_log is not None:
                    undo_log.add_deleted_keys(run)
                order.keys.remove(run)
        self._length += len(added) - len(removed)
        self.live_bytes += byte_delta
        self.current = VersionedMapView(shards, order, latest.version + 1)
        self._previous_view = weakref.ref(latest)

    def _update_undo_log(self) -> UndoLog | None:
        """Register the previous view if it is still referenced. Return the undo log if any view needs it."""
        undo_log = self._undo_log() if self._undo_log else None
        if self._previous_view and (view := self._previous_view()) is not None:
            if undo_log is None:
                undo_log = UndoLog(self._order.lock)
                self._undo_log = weakref.ref(undo_log)
            undo_log.add_view(view, view.version)
            view.undo_log = undo_log
        return undo_log


def _split_into_sorted_runs(keys: list[bytes]) -> list[list[bytes]]:
    """Split `keys` into sorted lists of at most `_KEYS_PER_LOCK` keys."""
    if len(keys) <= _KEYS_PER_LOCK:
        keys.sort()
        return [keys] if keys else []
    return [
        chunk[start : start + _KEYS_PER_LOCK]
        for chunk in sort_in_chunks(keys)
        for start in range(0, len(chunk), _KEYS_PER_LOCK)
    ]
