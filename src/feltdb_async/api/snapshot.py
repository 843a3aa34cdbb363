"""Snapshots: read-only views of every collection at one revision."""

from datetime import datetime
from typing import Any, Self, overload

from feltdb_async.api.collection import create_collection_codec
from feltdb_async.api.reader import CollectionReader
from feltdb_async.core.encoding.times import to_datetime
from feltdb_async.core.encoding.values import Value
from feltdb_async.core.store import SnapshotReader


class Snapshot:
    """A read-only view that later commits do not change. Get one from `Database.snapshot`.

    A read after the snapshot's `max_age` raises `SnapshotExpiredError`.
    """

    def __init__(self, reader: SnapshotReader) -> None:
        self._reader = reader

    @property
    def revision(self) -> int:
        """The revision of the last commit that the snapshot includes."""
        return self._reader.revision

    @overload
    def collection(self, name: str) -> CollectionReader[Value]: ...
    @overload
    def collection[T](self, name: str, model: type[T]) -> CollectionReader[T]: ...
    def collection(self, name: str, model: type[Any] | None = None) -> CollectionReader[Any]:
        """Return a read-only collection. The parameters are those of `Database.collection`."""
        return CollectionReader(self._reader, create_collection_codec(name, model))

    async def collections(self) -> list[str]:
        """Return the sorted names of the collections that contain at least one record."""
        return await self._reader.list_collections()

    async def now(self) -> datetime:
        """Return the store time at which the snapshot was opened. Expiry is evaluated at this time."""
        return to_datetime(self._reader.now_us)

    async def close(self) -> None:
        """Release the snapshot. It is idempotent and never waits."""
        self._reader.release()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()
