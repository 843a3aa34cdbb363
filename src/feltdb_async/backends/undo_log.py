"""The overwritten values that the outdated views of one table still need.

Invariants:

- A key's entries are ordered by version. An entry holds the value before the first write that followed its version,
  so a view reads the first entry whose version is not below its own.
- A write adds an entry only for the newest registered view, and only one for each key. A key therefore has at most
  one entry for each view, however often it is written.
- Each entry belongs to one view. When that view is dropped, the entry passes to the next older view if that has no
  entry for the key, and is deleted otherwise.

Only the table's writer changes the log. Readers need no lock, since a key's entries are an immutable tuple.
"""

import threading
import weakref
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter, itemgetter

from feltdb_async.backends.gc_untracking import untrack_container
from feltdb_async.backends.sorted_keys import SortedKeySet

type _Entry = tuple[int, bytes | None]
"""A version, and the value or None if the key did not exist."""

_get_entry_version = itemgetter(0)
_get_segment_version = attrgetter("version")


@dataclass(slots=True)
class _Segment:
    """The entries that belong to one view."""

    version: int
    keys: set[bytes]
    view_reference: weakref.ref[object]


class UndoLog:
    def __init__(self, order_lock: threading.Lock) -> None:
        self._order_lock = order_lock
        self._entries: dict[bytes, tuple[_Entry, ...]] = untrack_container({})
        self._segments: list[_Segment] = []
        self._dropped_versions: list[int] = []
        self._deleted_keys: set[bytes] = untrack_container(set())
        self.deleted = SortedKeySet()
        """The keys that some view may contain and that were deleted from the table. Read it under `order_lock`."""

    @property
    def deleted_key_count(self) -> int:
        return len(self._deleted_keys)

    def get_value(self, version: int, key: bytes, newest_value: bytes | None) -> bytes | None:
        """Return the value of `key` at `version`, given the value that was just read from the table."""
        entries = self._entries.get(key)
        if entries is None or entries[-1][0] < version:
            return newest_value
        return entries[bisect_left(entries, version, key=_get_entry_version)][1]

    def add_view(self, view: object, version: int) -> None:
        """Keep the values of `version`, which must be the highest so far, while `view` is referenced."""
        # The callback can run on any thread. It must not refer to the log, which would then be part of a cycle.
        dropped_versions = self._dropped_versions
        reference = weakref.ref(view, lambda _: dropped_versions.append(version))
        self._segments.append(_Segment(version, untrack_container(set()), reference))

    def save_values(self, keys: Iterable[bytes], read_values: Callable[[list[bytes]], list[bytes | None]]) -> None:
        """Save the current values of `keys`, which are about to be written."""
        while self._dropped_versions:
            self._remove_segment(self._dropped_versions.pop())
        if not self._segments:
            return
        segment, entries = self._segments[-1], self._entries
        unsaved_keys = [key for key in keys if key not in segment.keys]
        segment.keys.update(unsaved_keys)
        for key, value in zip(unsaved_keys, read_values(unsaved_keys), strict=True):
            entries[key] = (*entries.get(key, ()), (segment.version, value))

    def add_deleted_keys(self, sorted_keys: list[bytes]) -> None:
        """Keep keys that are being deleted from the table visible to scans. The caller holds `order_lock`."""
        new_keys = [
            key
            for key in sorted_keys
            if key not in self._deleted_keys and any(value is not None for _, value in self._entries.get(key, ()))
        ]
        self._deleted_keys.update(new_keys)
        self.deleted.add(new_keys)

    def _remove_segment(self, version: int) -> None:
        index = bisect_left(self._segments, version, key=_get_segment_version)
        unused_keys = keys = self._segments.pop(index).keys
        if index:
            older_segment = self._segments[index - 1]
            unused_keys = keys & older_segment.keys
            smaller, larger = sorted((keys, older_segment.keys), key=len)
            larger.update(smaller)
            older_segment.keys = larger
        for key in unused_keys:
            self._remove_entry(key, version)

    def _remove_entry(self, key: bytes, version: int) -> None:
        entries = self._entries[key]
        if len(entries) > 1:
            index = bisect_left(entries, version, key=_get_entry_version)
            self._entries[key] = entries[:index] + entries[index + 1 :]
            return
        del self._entries[key]
        if key in self._deleted_keys:
            self._deleted_keys.remove(key)
            with self._order_lock:
                self.deleted.remove([key])
