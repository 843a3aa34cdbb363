"""`BackendDriver`: the engine's interface to a blocking or an async backend. It runs the read plans of `core`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress

from anyio import Semaphore, WouldBlock, sleep_forever

from feltdb_async.backends.base import Access, Batch
from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.errors import (
    DatabaseClosedError,
    FeltDBError,
    RecoveryRequiredError,
    ServiceUnavailableError,
)


class OpenView(ABC):
    """A backend's view that any number of tasks may share."""

    @abstractmethod
    async def run[T](self, plan: ReadPlan[T]) -> T: ...

    @abstractmethod
    def release(self) -> None:
        """Release the view. This cannot fail or be cancelled, and may be repeated."""


class ViewLimiter:
    """Limits the open views to a backend's `max_views`. Waiting readers get their slots in order of arrival."""

    def __init__(self, max_views: int | None) -> None:
        self._semaphore = None if max_views is None else Semaphore(max_views)

    async def acquire(self) -> None:
        """Does not yield to the event loop if a slot is free."""
        if self._semaphore is not None:
            try:
                self._semaphore.acquire_nowait()
            except WouldBlock:
                await self._semaphore.acquire()

    def release(self) -> None:
        if self._semaphore is not None:
            self._semaphore.release()


class BackendDriver(ABC):
    untimed_read_budget = 0
    """How many more point reads may skip `get`, which times them and lets other tasks run."""

    @abstractmethod
    async def is_missing(self) -> bool: ...

    @abstractmethod
    async def open(self, access: Access) -> None: ...

    @abstractmethod
    async def close(self) -> None:
        """Release every view and the backend, whether or not `open` completed."""

    @abstractmethod
    async def run_write_transaction(
        self,
        create_plan: Callable[[], ReadPlan[Batch]],
        is_single_write: bool = False,
    ) -> None:
        """Run `create_plan()` under the write lock, and store the batch that it returns. It may be run again.

        Args:
            is_single_write: The batch serves one caller.
        """

    def expect_write(self) -> None:  # noqa: B027
        """Called when a caller has received its result, and may be about to write again."""

    def get_nowait(self, key: bytes) -> bytes | None:
        """Return the value of `key`, or raise `WouldBlock` if the caller must await `get`."""
        raise WouldBlock

    @abstractmethod
    async def get(self, key: bytes) -> bytes | None: ...

    @abstractmethod
    async def open_view(self) -> OpenView: ...

    @abstractmethod
    async def yield_if_due(self) -> None:
        """Let other tasks run, if reads have occupied the event loop since the last yield."""

    @abstractmethod
    async def verify_storage(self) -> None: ...

    async def check_scans(self) -> None:
        """Raise `JournalCorruptionError` if corruption could make a scan skip entries, as a corrupt B-tree page can."""
        # Files that were deleted under the handle cannot be checked, and a backup is the only way to save their data.
        with suppress(RecoveryRequiredError):
            await self.verify_storage()

    @abstractmethod
    async def compact(self) -> None: ...

    @abstractmethod
    async def get_size(self) -> int | None: ...

    async def wait_for_external_commit(self) -> None:
        """Return when another process may have committed, if the backend can tell."""
        await sleep_forever()

    async def read[T](self, plan: ReadPlan[T]) -> T:
        """Run `plan` on a new view."""
        view = await self.open_view()
        try:
            return await view.run(plan)
        finally:
            view.release()


def to_read_error(error: Exception) -> FeltDBError:
    """Return `error`, wrapped in `ServiceUnavailableError` unless it is already a `FeltDBError`."""
    if isinstance(error, FeltDBError):
        return error
    return chain_error(error, ServiceUnavailableError(f"The backend failed: {error!r}."))


def chain_error(cause: BaseException, error: FeltDBError) -> FeltDBError:
    """Return `error` with `cause` as its cause, for an error that is stored and raised later."""
    error.__cause__ = cause
    return error


def make_closed_error() -> DatabaseClosedError:
    return DatabaseClosedError("The database is closed. Open it again with open_db.")
