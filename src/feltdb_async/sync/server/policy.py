"""Row and column access control."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection

from feltdb_async.core.encoding.values import Value, truncate_repr
from feltdb_async.errors import ServiceUnavailableError

_log = logging.getLogger("feltdb_async")


class Policy(ABC):
    """Decides which rows and columns each user may read and write.

    The methods run inside commits, and not always on the event loop. They must be fast and do no I/O.

    An exception in `can_read` or `can_write` denies that row. One in a column method fails the request, which the
    client retries. Both are logged on the server, and no client sees their text.
    """

    @abstractmethod
    def can_read(self, user: str, table: str, row: Value) -> bool:
        """Return whether `user` may read `row` of `table`."""

    @abstractmethod
    def can_write(self, user: str, table: str, row: Value) -> bool:
        """Return whether `user` may write `row` of `table`. Called with the row before and after each write."""

    def hidden_columns(self, user: str, table: str) -> Collection[str]:
        """Return the columns of `table` that `user` can neither read nor write."""
        return ()

    def read_only_columns(self, user: str, table: str) -> Collection[str]:
        """Return the columns of `table` that `user` cannot write."""
        return ()


class OwnerPolicy(Policy):
    """Lets each user read and write the rows whose `column` equals the user's name."""

    def __init__(self, column: str) -> None:
        self.column = column

    def can_read(self, user: str, table: str, row: Value) -> bool:
        return row.get(self.column) == user

    def can_write(self, user: str, table: str, row: Value) -> bool:
        return row.get(self.column) == user


def is_allowed(check: Callable[[str, str, Value], bool], user: str, table: str, row: Value) -> bool:
    """Call a policy's `can_read` or `can_write`. An exception is logged and denies the row."""
    try:
        return bool(check(user, table, row))
    except Exception:
        _log.exception("The sync policy raised an exception for a row of %r, which is denied to %r.", table, user)
        return False


def list_columns(method: Callable[[str, str], Collection[str]], user: str, table: str) -> frozenset[str]:
    """Call a policy's `hidden_columns` or `read_only_columns`.

    An exception here concerns no single row. Denying every row would make clients delete the whole table, so the
    request fails instead.
    """
    try:
        return frozenset(method(user, table))
    except Exception:
        _log.exception("The sync policy raised an exception for the columns of %r and the user %r.", table, user)
        raise ServiceUnavailableError(
            f"The server's sync policy failed for the table {truncate_repr(table)}. The server's log has the cause."
        ) from None


def filter_visible_columns(policy: Policy, user: str, table: str, row: Value | None) -> Value | None:
    """Return `row` without its hidden columns, or None if it is absent or `user` may not read it."""
    if row is None or not is_allowed(policy.can_read, user, table, row):
        return None
    hidden = list_columns(policy.hidden_columns, user, table)
    return {column: cell for column, cell in row.items() if column not in hidden} if hidden else row
