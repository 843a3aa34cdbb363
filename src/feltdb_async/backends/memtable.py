"""The public interface of the multi-version table that Memory and File use."""

import threading
from collections.abc import Mapping, Sequence

from feltdb_async.backends.base import AsyncView, View
from feltdb_async.backends.versioned_map import VersionedMap
from feltdb_async.errors import InvalidRequestError


class MemTable:
    """An ordered, multi-version map of bytes in RAM, for a backend that keeps a local copy of its store.

    Opening a view copies nothing. An overwritten value is retained only while a view that contains it is referenced.
    Every method is thread-safe. `len(table)` is the number of keys.
    """

    def __init__(self) -> None:
        self._table = VersionedMap()
        self._write_lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._table)

    @property
    def version(self) -> int:
        """The number of batches that have been applied, including empty ones."""
        return self._table.current.version

    @property
    def byte_count(self) -> int:
        """The total length of the current keys and values."""
        return self._table.live_bytes

    def apply_batch(self, batch: Mapping[bytes, bytes | None]) -> None:
        """Make `batch` visible, atomically, to the views that are opened from now on. None deletes a key.

        Raises `InvalidRequestError` and applies nothing if a key or a value has another type, such as `memoryview`.
        """
        entries = dict(batch)
        for key, value in entries.items():
            if not isinstance(key, bytes) or not (value is None or isinstance(value, bytes)):
                raise InvalidRequestError(
                    f"batch must map bytes to bytes or None, not {type(key).__name__} to {type(value).__name__}."
                )
        with self._write_lock:
            self._table.apply(entries)

    def open_view(self) -> View:
        """Return a view of the current version, for a `BlockingBackend`."""
        return self._table.current

    def open_async_view(self) -> AsyncView:
        """Return a view of the current version, for an `AsyncBackend`."""
        return _AsyncTableView(self._table.current)


class _AsyncTableView(AsyncView):
    def __init__(self, view: View) -> None:
        self._view = view

    async def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return self._view.get(keys)

    async def scan(self, start: bytes, stop: bytes, limit: int, reverse: bool) -> list[tuple[bytes, bytes]]:
        return self._view.scan(start, stop, limit, reverse)
