"""Predicts the effect of operations on one record, outside the commit.

A replay applies operations with the same code as the commit, so both produce the same value and the same errors. It
does not evaluate `Operation.where`, conditions, contracts or unique indexes, and it writes nothing.
"""

from copy import copy

from feltdb_async.core.encoding.values import Value, decode
from feltdb_async.core.schema.rows import Row, pack_row
from feltdb_async.core.transaction.request import Operation
from feltdb_async.core.transaction.write_set import PendingWrite


class RecordReplay:
    """One record, with operations applied on top of its stored row.

    Args:
        stored: The record's row before the operations, or None if it has none. An expired row counts as absent.
        now_us: The store time at which expiry, `ttl_us` and `CommitTime` are evaluated.
    """

    __slots__ = ("_now_us", "_write")

    def __init__(self, stored: Row | None, now_us: int) -> None:
        self._now_us = now_us
        self._write = PendingWrite("", "", b"", stored and pack_row(*stored), now_us)

    def apply(self, *operations: Operation) -> None:
        """Apply `operations` in order. If one raises, none of them is applied.

        As in a commit, `expected_version` and an insert are checked against the stored row.

        Raises:
            FeltDBError: The error with which the commit would reject the operation.
        """
        write = copy(self._write)
        for operation in operations:
            write.apply(operation, self._now_us)
        self._write = write

    def get_row(self) -> Row | None:
        """Return the current row, or None if there is no record. It has the stored version, or 0 if it is new."""
        write = self._write
        return None if write.body is None else (write.before[0] if write.before else 0, write.expires_us, write.body)

    def get_value(self) -> Value | None:
        """Return a new copy of the current value, or None if there is no record."""
        body = self._write.body
        value: Value | None = None if body is None else decode(body)
        return value
