"""The view of a write transaction. Its first read also fetches the commit counter, which saves a statement."""

from collections.abc import Sequence

from feltdb_async.backends.sqlite import errors, rows
from feltdb_async.backends.sqlite.commit_counter import COMMIT_COUNTER_KEY, CommitCounter
from feltdb_async.backends.sqlite.connection import Connection
from feltdb_async.backends.sqlite.errors import SQLITE_ERRORS
from feltdb_async.backends.sqlite.view import ConnectionView


class WriteView(ConnectionView):
    __slots__ = ("_packed_counter",)

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._packed_counter: bytes | None = None

    def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        try:
            if self._packed_counter is not None:
                return rows.read_values(self._connection, keys)
            values = rows.read_values(self._connection, [*keys, COMMIT_COUNTER_KEY])
        except SQLITE_ERRORS as error:
            raise errors.make_read_error(self._connection.location, error) from error
        self._packed_counter = values.pop()
        return values

    def read_commit_counter(self) -> CommitCounter:
        if self._packed_counter is None:
            self.get(())
        return CommitCounter.parse(self._connection.location, self._packed_counter)
