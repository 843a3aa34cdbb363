"""The interface that each benchmarked engine implements."""

from typing import Protocol

from benchmarks.records import Value


class Store(Protocol):
    async def put(self, id: str, value: Value) -> None:
        """Commit one record, and return once it is flushed."""

    async def load(self, values: dict[str, Value]) -> None:
        """Commit many records in one transaction."""

    async def get(self, id: str) -> Value | None:
        """Read and decode one record."""

    async def scan(self, first: str, limit: int) -> list[Value]:
        """Read and decode up to `limit` records in the order of their ids, from `first` on."""

    async def increment(self, id: str) -> None:
        """Add one to the stored quantity, atomically, and return once it is flushed."""
