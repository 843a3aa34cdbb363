"""A seqlock that shows, without a system call, that no process has committed, and the read cache that it validates.

SQLite acquires and releases a file lock around each read, which is half the cost of the read. So writers maintain a
sequence number in a side file that every handle maps into memory.

Invariants:

- A writer makes the number odd before a commit, and even after it.
- A value that was read under an even number is current while the number is unchanged.
- A writer that crashes leaves the number odd until the next commit, which only disables the cache.
"""

import mmap
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from feltdb_async.backends.descriptors import get_identity

UNKNOWN_SEQUENCE = -1
_COUNTER_BYTES = 8
_CACHE_BYTES = 16 * 1024 * 1024
_BYTES_PER_ENTRY = 128
_MAX_CACHED_READ_BYTES = 256 * 1024


class SeqlockCounter:
    """The shared sequence number. Create it under the write lock, and enter it around each commit."""

    def __init__(self, path: Path) -> None:
        with open(path, "r+b", buffering=0) as file:
            if len(file.read(_COUNTER_BYTES)) < _COUNTER_BYTES:
                file.seek(0)
                file.write(bytes(_COUNTER_BYTES))
            self.identity = get_identity(os.fstat(file.fileno()))
            self._mapping = mmap.mmap(file.fileno(), _COUNTER_BYTES)
        self.sequence = memoryview(self._mapping).cast("Q")

    def __enter__(self) -> None:
        self.sequence[0] = (self.sequence[0] + 1) % 2**63 | 1

    def __exit__(self, *exc_info: object) -> None:
        self.sequence[0] += 1

    def close(self) -> None:
        self.sequence.release()
        self._mapping.close()


class _CacheEntries(dict[bytes, bytes | None]):
    """The values that were read under one sequence number."""

    __slots__ = ("free_bytes", "sequence")

    def __init__(self, sequence: int) -> None:
        self.sequence = sequence
        self.free_bytes = _CACHE_BYTES


class ReadCache:
    """The values read since the last commit. Threads share it without a lock."""

    def __init__(self, seqlock: SeqlockCounter | None) -> None:
        """Without a `seqlock` the number is always odd, so nothing is cached."""
        self.sequence: Sequence[int] = seqlock.sequence if seqlock else (1,)
        self._entries = _CacheEntries(UNKNOWN_SEQUENCE)

    def get(self, key: bytes, read: Callable[[bytes], bytes | None]) -> bytes | None:
        """Return the current value of `key`, and call `read` on a cache miss."""
        sequence, entries = self.sequence[0], self._entries
        if sequence == entries.sequence and key in entries:
            return entries[key]
        value = read(key)
        if not sequence & 1 and sequence == self.sequence[0]:
            entries = self._get_writable_entries(sequence)
            entries[key] = value
            entries.free_bytes -= len(key) + len(value or b"") + _BYTES_PER_ENTRY
        return value

    def get_many(
        self, sequence: int, keys: Sequence[bytes], read: Callable[[Sequence[bytes]], list[bytes | None]]
    ) -> list[bytes | None]:
        """Return the values of `keys` in a view. `sequence` is the number from just before the view was opened."""
        if sequence != self.sequence[0] or sequence & 1:
            return read(keys)
        entries = self._get_writable_entries(sequence)
        if missing_keys := [key for key in keys if key not in entries]:
            values = read(missing_keys)
            size = sum(map(len, filter(None, missing_keys + values))) + len(missing_keys) * _BYTES_PER_ENTRY
            new_entries = dict(zip(missing_keys, values, strict=True))
            if size > _MAX_CACHED_READ_BYTES:
                return [new_entries[key] if key in new_entries else entries[key] for key in keys]
            entries.update(new_entries)
            entries.free_bytes -= size
        return [*map(entries.__getitem__, keys)]

    def _get_writable_entries(self, sequence: int) -> _CacheEntries:
        entries = self._entries
        if entries.sequence != sequence or entries.free_bytes < 0:
            entries = self._entries = _CacheEntries(sequence)
        return entries
