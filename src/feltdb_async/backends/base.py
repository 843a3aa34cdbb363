"""The backend interface: an ordered map of bytes to bytes, with atomic, durable batches.

A backend has no knowledge of records, versions or indexes. It has six required methods: `open`, `close`, `view` and
`turn`, and `get` and `scan` on its views. Subclass `BlockingBackend` for a blocking library, and `AsyncBackend` for an
asynchronous one. The methods have the same semantics in both.

Keys are 1 to 2,000 bytes long and sort bytewise. A value is any bytes, and may be empty.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import ClassVar, Literal

import anyio
from anyio import WouldBlock

Access = Literal["exclusive", "shared"]
EventLoopName = Literal["asyncio", "trio"]
Batch = dict[bytes, bytes | None]
"""Values to store by key. None deletes the key, which need not exist."""


class View(ABC):
    """A consistent snapshot of the store. One thread uses it at a time, but not always the same thread."""

    __slots__ = ()
    blocking: ClassVar[bool] = True
    """False if reads take microseconds and wait for no writer, so that they may run on the event loop."""

    @abstractmethod
    def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """Return the value of each of `keys`, in order, or None for a missing key. `keys` may contain duplicates."""

    @abstractmethod
    def scan(self, start: bytes, stop: bytes, limit: int, reverse: bool) -> list[tuple[bytes, bytes]]:
        """Return the `(key, value)` pairs with `start <= key < stop`.

        Args:
            start: The inclusive lower bound. It need not be a stored key.
            stop: The exclusive upper bound. If `start >= stop`, the result is empty.
            limit: The maximum number of pairs.
            reverse: Return the highest pairs in descending order, instead of the lowest in ascending order.
        """

    def scan_some(self, start: bytes, stop: bytes, limit: int, reverse: bool) -> list[tuple[bytes, bytes]]:
        """Like `scan`, but it may stop early once the returned values total 1 MiB."""
        return self.scan(start, stop, limit, reverse)

    def get_nowait(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """Like `get`, but called on the event loop.

        Raises:
            WouldBlock: The read would be slow, as for large values. The engine then calls `get` on a thread.
        """
        return self.get(keys)

    def close(self) -> None:  # noqa: B027
        """Release the view's resources. The engine calls this once, before it closes the backend."""


class AsyncView(ABC):
    """A `View` whose methods are awaited. One task uses it at a time."""

    @abstractmethod
    async def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """See `View.get`."""

    @abstractmethod
    async def scan(self, start: bytes, stop: bytes, limit: int, reverse: bool) -> list[tuple[bytes, bytes]]:
        """See `View.scan`."""

    async def scan_some(self, start: bytes, stop: bytes, limit: int, reverse: bool) -> list[tuple[bytes, bytes]]:
        """See `View.scan_some`."""
        return await self.scan(start, stop, limit, reverse)

    async def now(self) -> float | None:
        """Return the store's own clock, in seconds since the epoch, or None to use the host's clock."""
        return None

    async def close(self) -> None:  # noqa: B027
        """See `View.close`."""


class Backend:
    """The attributes that every backend declares. Constructing a backend must not access storage."""

    name: str
    """The backend's name in reports, such as "sqlite"."""
    location: str
    """The store's location, for reports and errors. It must not contain a password or token."""
    durable: bool
    """Whether a batch outlives the process once `turn` has returned."""
    networked: bool = False
    """Whether the store is on a server. Its deployment then has the mode "remote"."""
    access_modes: Sequence[Access] = ("exclusive",)
    """The modes that `open` accepts. The first is the default."""
    poll_interval: float = 0.025
    """Seconds between checks for other processes' commits, under shared access and only while a task waits for one.

    While the checks find nothing that `changed` has not reported, the interval grows to 20 times this value.
    """
    max_views: int | None = None
    """The maximum number of open views per handle, at least 2, or None for no limit.

    It excludes the view of a write transaction, and the one that a blocking backend's `get` may open.
    """

    def get_epoch(self) -> int:
        """Return a number that changes whenever the store may have lost batches, as in a failover.

        It must change before the first view of the new state is returned, and older views must fail from then on.
        The engine then discards what it has cached. This is called for each read and write, so it must not do I/O.
        Handles of one store should return the same number, since a fence that was read in another epoch is a conflict.
        """
        return 0


class BlockingBackend(Backend, ABC):
    """A backend whose calls block.

    `open`, `turn`, `compact` and `close` run on one thread, one at a time. Reads run concurrently with them, on another
    thread, and must not wait for a write transaction to end.
    """

    held_in_ram: ClassVar[bool] = False
    """True if, under exclusive access, `view_nowait` always succeeds and its view does no I/O.

    A backup then skips `check`, so that it can save the data of a store whose file is corrupt.
    """

    @abstractmethod
    def open(self, access: Access) -> None:
        """Open the store in the mode `access`, and create it if it is missing.

        A failed call must release everything that it acquired. A closed backend can be opened again.

        Raises:
            LocalStateLockedError: Another handle has the store open, and either handle's access is exclusive.
        """

    @abstractmethod
    def close(self) -> None:
        """Release every file, lock and thread, even if something fails."""

    @abstractmethod
    def view(self) -> View:
        """Return a view that contains every batch whose `turn` has returned, in any process, and only durable ones."""

    @abstractmethod
    def turn(self, decide: Callable[[View], Batch]) -> None:
        """Run one write transaction: take the write lock, and store `decide(view)` atomically and durably.

        Args:
            decide: Computes the batch from a view that contains all earlier batches. The backend releases that view. An
                empty batch needs no flush. If `decide` raises, release the lock and propagate the error.

        Raises:
            StorageError: The batch is certainly not stored, and cannot reappear after a crash. The same holds for
                `JournalCorruptionError`. Any other error after `decide` has returned is an unknown outcome.
        """

    def as_read_only(self) -> BlockingBackend:
        """Return the backend that `open_db(read_only=True)` opens in place of this one, without touching storage.

        It is opened with shared access if it has that mode, and its `turn` and `compact` are never called. Override
        this if `open` or `close` writes, or if a reader can work beside an exclusive writer.
        """
        return self

    def is_missing(self) -> bool:
        """Return True if the store certainly does not exist. This must not create anything.

        `open_db(create=False)` calls this before `open`. After False, it opens the backend and rejects an empty store
        without writing to it.
        """
        return False

    def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """Return the current values of `keys`, from one consistent state."""
        view = self.view()
        try:
            return view.get(keys)
        finally:
            view.close()

    def get_nowait(self, key: bytes) -> bytes | None:
        """Return the current value of `key`, on the event loop. Raise `WouldBlock` to have `get` called on a thread."""
        raise WouldBlock

    def view_nowait(self) -> View:
        """Return a view, on the event loop. Raise `WouldBlock` to have `view` called on a thread."""
        raise WouldBlock

    def compact(self) -> None:
        """Reclaim unused storage space now."""

    def check(self) -> None:
        """Verify the backend's own structures, and raise `JournalCorruptionError` if they are corrupt."""

    def size(self) -> int | None:
        """Return the size of the store in bytes, or None if it is unknown."""
        return None


class AsyncBackend(Backend, ABC):
    """A backend whose calls are awaited.

    `open`, `turn` and `close` run in one task, one at a time. Reads run concurrently with them, in any task,
    and can be cancelled.
    """

    event_loops: Sequence[EventLoopName] = ("asyncio", "trio")
    """The event loops that the backend runs on. `open_db` rejects any other, and the conformance kit skips it."""

    @abstractmethod
    async def open(self, access: Access) -> None:
        """See `BlockingBackend.open`."""

    @abstractmethod
    async def close(self) -> None:
        """See `BlockingBackend.close`."""

    @abstractmethod
    async def view(self) -> AsyncView:
        """See `BlockingBackend.view`."""

    @abstractmethod
    async def turn(self, decide: Callable[[AsyncView], Awaitable[Batch]]) -> None:
        """See `BlockingBackend.turn`.

        `decide` may be called again in a new transaction if its batch was certainly not stored.

        Raises:
            CommitOutcomeUnknownError: The response to the commit was lost, but later transactions are safe.
        """

    def as_read_only(self) -> AsyncBackend:
        """See `BlockingBackend.as_read_only`."""
        return self

    async def is_missing(self) -> bool:
        """See `BlockingBackend.is_missing`."""
        return False

    async def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """Return the current values of `keys`, from one consistent state."""
        view = await self.view()
        try:
            return await view.get(keys)
        finally:
            with anyio.CancelScope(shield=True):
                await view.close()

    async def changed(self) -> None:
        """Return when another process may have committed. The engine also polls, so this may miss one."""
        await anyio.sleep_forever()

    async def compact(self) -> None:
        """Reclaim unused storage space now."""

    async def check(self) -> None:
        """See `BlockingBackend.check`."""

    async def size(self) -> int | None:
        """Return the size of the store in bytes, or None if it is unknown."""
        return None
