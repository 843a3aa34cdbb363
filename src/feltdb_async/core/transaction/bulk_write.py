"""Writes of tens of thousands of whole records in one commit.

A `PendingWrite` for each record would cause garbage collection pauses of about 100 ms. The values are therefore held as
bytes, and each iteration creates short-lived `PendingWrite` objects.
"""

from collections.abc import Iterable, Iterator

from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.schema.keys import make_records_prefix, split_record_key
from feltdb_async.core.schema.rows import unpack_live_row
from feltdb_async.core.transaction.batch_state import BatchState, Writes
from feltdb_async.core.transaction.write_set import PendingWrite

type Replacement = tuple[str, str, bytes | None]
"""A collection, an id, and the encoded value, or None to delete the record."""


class BulkWrite:
    def __init__(self, state: BatchState) -> None:
        self._turn = state
        self._bodies: Writes = {}
        self.prefixes: dict[str, bytes] = {}
        """The record key prefix of each collection that was written."""

    def __bool__(self) -> bool:
        return bool(self._bodies)

    def add(self, rows: Iterable[Replacement]) -> ReadPlan[None]:
        """Add `rows`. A later value replaces an earlier one, and a value equal to the stored one is not written."""
        state, prefixes = self._turn, self.prefixes
        bodies: Writes = {}
        for collection, id, body in rows:
            if collection not in prefixes:
                prefixes[collection] = make_records_prefix(collection)
            bodies[prefixes[collection] + id.encode()] = body
        yield from state.load(bodies)
        for key, body in bodies.items():
            row = unpack_live_row(state.cache[key], state.now_us)
            if body == (row and row[2]):
                self._bodies.pop(key, None)
            else:
                self._bodies[key] = body

    def __iter__(self) -> Iterator[PendingWrite]:
        cache, now_us = self._turn.cache, self._turn.now_us
        for key, body in self._bodies.items():
            collection, id = split_record_key(key)
            write = PendingWrite(collection, id, key, cache[key], now_us)
            write.body, write.is_written = body, True
            if body is None:
                write.expires_us = 0
            yield write
