"""A store in RAM, for tests."""

import copy
from collections.abc import Callable

from feltdb_async.backends.base import Access, Batch, BlockingBackend, View
from feltdb_async.backends.versioned_map import VersionedMap
from feltdb_async.errors import InvalidRequestError


class Memory(BlockingBackend):
    """A volatile store. Its data lives as long as this object, so a test can close and reopen it."""

    name = "memory"
    location = "memory://"
    durable = False

    def __init__(self) -> None:
        self._table = VersionedMap()

    def open(self, access: Access) -> None:
        pass

    def as_read_only(self) -> Memory:
        """Return a second object over the same data, so that a reader can be open beside the writer."""
        reader = copy.copy(self)
        reader.access_modes = ("shared",)
        return reader

    def close(self) -> None:
        pass

    def view(self) -> View:
        return self._table.current

    view_nowait = view

    def get_nowait(self, key: bytes) -> bytes | None:
        return self._table.current.get_one(key)

    def turn(self, decide: Callable[[View], Batch]) -> None:
        self._table.apply(decide(self._table.current))

    def size(self) -> int:
        return self._table.live_bytes


def from_url(url: str) -> Memory:
    """The entry point for `memory://`."""
    if url.partition("://")[2]:
        raise InvalidRequestError(
            "memory:// takes no name: each open creates an empty store. "
            "To reopen one, keep a Memory() and pass it to open_db."
        )
    return Memory()
