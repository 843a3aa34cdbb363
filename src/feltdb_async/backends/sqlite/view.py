"""The range scans that the readers' and the writer's views share."""

from feltdb_async.backends.base import View
from feltdb_async.backends.sqlite import errors, rows
from feltdb_async.backends.sqlite.connection import Connection
from feltdb_async.backends.sqlite.errors import SQLITE_ERRORS


class ConnectionView(View):
    """A view that reads through one connection."""

    __slots__ = ("_connection",)
    _connection: Connection

    def scan(
        self, start: bytes, stop: bytes, limit: int, reverse: bool, stop_at_target_bytes: bool = False
    ) -> list[tuple[bytes, bytes]]:
        try:
            return rows.scan_range(self._get_connection(), start, stop, limit, reverse, stop_at_target_bytes)
        except SQLITE_ERRORS as error:
            raise errors.make_read_error(self._connection.location, error) from error

    def scan_some(self, start: bytes, stop: bytes, limit: int, reverse: bool) -> list[tuple[bytes, bytes]]:
        return self.scan(start, stop, limit, reverse, True)

    def _get_connection(self) -> Connection:
        """Return the connection. A subclass raises here if the view is no longer valid."""
        return self._connection
