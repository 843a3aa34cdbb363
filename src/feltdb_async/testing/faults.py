"""A backend wrapper that injects read and write faults.

The engine's background reads and writes must not consume a fault that is meant for the application. Therefore:

- Read faults last for a `with` block, not for a number of reads.
- A write fault applies only to a batch that contains a commit.
- A turn that scans the expiry index gets no fault. Expiry cleanup is the only commit that the engine starts itself.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from feltdb_async.api.targets import Target, resolve_backend
from feltdb_async.backends import Access, AsyncBackend, AsyncView, Backend, Batch, BlockingBackend, View
from feltdb_async.core.schema import keys
from feltdb_async.errors import (
    CommitOutcomeUnknownError,
    DurabilityFailureError,
    FeltDBError,
    InvalidRequestError,
    ServiceUnavailableError,
    StorageError,
    StorageWriteFailedError,
)


class _Fault(NamedTuple):
    error: FeltDBError
    stored: bool


@dataclass(slots=True)
class _ReadFaults:
    """The number of open `failing_reads` blocks. A backend shares it with its read-only counterparts."""

    block_count: int = 0


class Faults(Backend):
    """A backend returned by `with_faults`. Write faults are queued, and each applies to one commit."""

    def __init__(self, inner: Backend, read_faults: _ReadFaults) -> None:
        self.name, self.location = inner.name, inner.location
        self.durable, self.access_modes = inner.durable, inner.access_modes
        self.max_views, self.poll_interval = inner.max_views, inner.poll_interval
        self.networked = inner.networked
        self._get_inner_epoch = inner.get_epoch
        self._pending_faults: deque[_Fault] = deque()
        self._read_faults = read_faults

    def get_epoch(self) -> int:
        return self._get_inner_epoch()

    @property
    def pending(self) -> int:
        """The number of queued write faults that have not been applied yet."""
        return len(self._pending_faults)

    def fail_next_write(self, error: type[StorageError] = StorageWriteFailedError) -> None:
        """Make the next commit fail without being stored. The handle stays usable.

        Args:
            error: The class of the error that the commit raises.

        Raises:
            InvalidRequestError: `error` is not a subclass of `StorageError`.
        """
        if not (isinstance(error, type) and issubclass(error, StorageError)):
            raise InvalidRequestError(f"error must be a StorageError class, such as StorageFullError, not {error!r}.")
        self._pending_faults.append(_Fault(error("Injected fault: the write was not stored."), stored=False))

    def lose_next_answer(self, *, stored: bool = True) -> None:
        """Make the next commit raise `CommitOutcomeUnknownError`. The handle stays usable.

        Args:
            stored: Whether the commit is stored despite the error.
        """
        self._pending_faults.append(
            _Fault(CommitOutcomeUnknownError("Injected fault: the acknowledgement was lost."), stored)
        )

    def interrupt_next_write(self, *, stored: bool = True) -> None:
        """Make the next commit raise `DurabilityFailureError`. The handle then rejects writes until it is reopened.

        Args:
            stored: Whether the commit is stored despite the error.
        """
        self._pending_faults.append(
            _Fault(DurabilityFailureError("Injected fault: the write was interrupted."), stored)
        )

    @contextmanager
    def failing_reads(self) -> Iterator[None]:
        """Make every read in the `with` block raise `ServiceUnavailableError`, including reads of open snapshots."""
        self._read_faults.block_count += 1
        try:
            yield
        finally:
            self._read_faults.block_count -= 1

    def _check_read(self) -> None:
        if self._read_faults.block_count:
            raise ServiceUnavailableError("Injected fault: the store could not be read.")


def with_faults(target: Target, **options: Any) -> Faults:
    """Wrap a store in a backend that injects faults.

    Args:
        target: A path, URL or backend, as for `open_db`.
        **options: Keyword arguments for the backend's factory.

    Returns:
        A backend to pass to `open_db` instead of `target`.

    Raises:
        InvalidRequestError: `target` or `options` is invalid.
    """
    inner = resolve_backend(target, **options)
    if isinstance(inner, BlockingBackend):
        return _BlockingFaults(inner, _ReadFaults())
    return _AsyncFaults(inner, _ReadFaults())


class _TurnFault:
    """Selects the write fault for one turn, if any, and applies it."""

    def __init__(self, pending_faults: deque[_Fault]) -> None:
        self._pending_faults = pending_faults
        self._is_expiry_cleanup = False
        self._fault: _Fault | None = None

    def record_read(self, scan_start: bytes | None) -> None:
        self._is_expiry_cleanup |= scan_start == keys.EXPIRIES

    def filter_batch(self, batch: Batch) -> Batch:
        has_commit = any(
            value is not None and key[:1] in (keys.LOG, keys.IDEMPOTENCY_RECORDS) for key, value in batch.items()
        )
        if self._fault is None and self._pending_faults and has_commit and not self._is_expiry_cleanup:
            self._fault = self._pending_faults.popleft()
        return batch if self._fault is None or self._fault.stored else {}

    def raise_fault(self) -> None:
        if self._fault is not None:
            raise self._fault.error


class _BlockingFaults(Faults, BlockingBackend):
    def __init__(self, inner: BlockingBackend, read_faults: _ReadFaults) -> None:
        super().__init__(inner, read_faults)
        self._inner = inner

    def open(self, access: Access) -> None:
        self._inner.open(access)

    def as_read_only(self) -> BlockingBackend:
        return _BlockingFaults(self._inner.as_read_only(), self._read_faults)

    def is_missing(self) -> bool:
        return self._inner.is_missing()

    def close(self) -> None:
        self._inner.close()

    def view(self) -> View:
        self._check_read()
        return _ObservedView(self._inner.view(), lambda _: self._check_read())

    def turn(self, decide: Callable[[View], Batch]) -> None:
        turn = _TurnFault(self._pending_faults)
        self._inner.turn(lambda view: turn.filter_batch(decide(_ObservedView(view, turn.record_read))))
        turn.raise_fault()

    def compact(self) -> None:
        self._inner.compact()

    def check(self) -> None:
        self._inner.check()

    def size(self) -> int | None:
        return self._inner.size()


class _ObservedView(View):
    def __init__(self, inner: View, on_read: Callable[[bytes | None], None]) -> None:
        self._inner = inner
        self._on_read = on_read

    def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        self._on_read(None)
        return self._inner.get(keys)

    def scan(self, start: bytes, stop: bytes, limit: int, reverse: bool) -> list[tuple[bytes, bytes]]:
        self._on_read(start)
        return self._inner.scan(start, stop, limit, reverse)

    def scan_some(self, start: bytes, stop: bytes, limit: int, reverse: bool) -> list[tuple[bytes, bytes]]:
        self._on_read(start)
        return self._inner.scan_some(start, stop, limit, reverse)

    def close(self) -> None:
        self._inner.close()


class _AsyncFaults(Faults, AsyncBackend):
    def __init__(self, inner: AsyncBackend, read_faults: _ReadFaults) -> None:
        super().__init__(inner, read_faults)
        self.event_loops = inner.event_loops
        self._inner = inner

    async def open(self, access: Access) -> None:
        await self._inner.open(access)

    def as_read_only(self) -> AsyncBackend:
        return _AsyncFaults(self._inner.as_read_only(), self._read_faults)

    async def is_missing(self) -> bool:
        return await self._inner.is_missing()

    async def close(self) -> None:
        await self._inner.close()

    async def view(self) -> AsyncView:
        self._check_read()
        return _ObservedAsyncView(await self._inner.view(), lambda _: self._check_read())

    async def turn(self, decide: Callable[[AsyncView], Awaitable[Batch]]) -> None:
        turn = _TurnFault(self._pending_faults)

        async def decide_with_fault(view: AsyncView) -> Batch:
            return turn.filter_batch(await decide(_ObservedAsyncView(view, turn.record_read)))

        await self._inner.turn(decide_with_fault)
        turn.raise_fault()

    async def changed(self) -> None:
        await self._inner.changed()

    async def compact(self) -> None:
        await self._inner.compact()

    async def check(self) -> None:
        await self._inner.check()

    async def size(self) -> int | None:
        return await self._inner.size()


class _ObservedAsyncView(AsyncView):
    def __init__(self, inner: AsyncView, on_read: Callable[[bytes | None], None]) -> None:
        self._inner = inner
        self._on_read = on_read

    async def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        self._on_read(None)
        return await self._inner.get(keys)

    async def scan(self, start: bytes, stop: bytes, limit: int, reverse: bool) -> list[tuple[bytes, bytes]]:
        self._on_read(start)
        return await self._inner.scan(start, stop, limit, reverse)

    async def scan_some(self, start: bytes, stop: bytes, limit: int, reverse: bool) -> list[tuple[bytes, bytes]]:
        self._on_read(start)
        return await self._inner.scan_some(start, stop, limit, reverse)

    async def now(self) -> float | None:
        return await self._inner.now()

    async def close(self) -> None:
        await self._inner.close()
