"""The two ways in which a server call fails, the retry loop, and the translation into this library's errors."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Final

import anyio

from feltdb_async.backoff import Backoff
from feltdb_async.errors import (
    JournalCorruptionError,
    ServiceUnavailableError,
    StorageFullError,
    StorageWriteFailedError,
)

_DISK_FULL_SQLSTATE: Final = "53100"
_CORRUPTION_SQLSTATES: Final = ("XX001", "XX002")
_RECONNECT_BACKOFF: Final = Backoff(initial_seconds=0.01, max_seconds=0.5)


class ConnectionLostError(Exception):
    """No response arrived. The statements that were sent may or may not have run."""


class StatementError(Exception):
    """The server returned an error, so the transaction is rolled back."""

    def __init__(self, message: str, sqlstate: str) -> None:
        super().__init__(message)
        self.sqlstate = sqlstate


async def retry_on_disconnect[T](attempt: Callable[[], Awaitable[T]], timeout: float) -> T:
    """Retry `attempt` after `ConnectionLostError`, for up to `timeout` seconds after the first failure."""
    deadline, retry_count = None, 0
    while True:
        try:
            return await attempt()
        except ConnectionLostError:
            if deadline is None:
                deadline = anyio.current_time() + timeout
            elif anyio.current_time() >= deadline:
                raise
        # The first retry is immediate, since an idle connection may simply have been closed.
        await anyio.sleep(_RECONNECT_BACKOFF.compute_delay(retry_count - 1) if retry_count else 0)
        retry_count += 1


@contextmanager
def translate_errors(action: str, location: str, writing: bool = False) -> Iterator[None]:
    """Translate both errors into `FeltDBError`. With `writing`, the caller guarantees that the batch is not stored."""
    try:
        yield
    except (ConnectionLostError, StatementError) as error:
        message = f"Could not {action} the store at {location}: {str(error).rstrip('.')}."
        sqlstate = error.sqlstate if isinstance(error, StatementError) else None
        if sqlstate in _CORRUPTION_SQLSTATES:
            raise JournalCorruptionError(f"{message} Restore it from a backup.") from error
        if not writing:
            raise ServiceUnavailableError(message) from error
        error_class = StorageFullError if sqlstate == _DISK_FULL_SQLSTATE else StorageWriteFailedError
        raise error_class(f"{message} Nothing was stored.") from error
