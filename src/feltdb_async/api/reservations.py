"""Orders the retries of `transact` calls that conflict on a contended record.

After its first conflict, a call waits in an in-memory queue behind this handle's other conflicting calls, which needs
no I/O. A second conflict comes from a new call or another process, so the call then adds a reservation in the store.

A call that runs inside the function of a call with a reservation ignores all reservations. The enclosing call cannot
release its own until the nested one returns, and its lease would grow with each such wait.
"""

import uuid
import weakref
from contextvars import ContextVar
from typing import Final

import anyio

from feltdb_async.backoff import Backoff
from feltdb_async.core.store import Store
from feltdb_async.core.transaction.request import Request
from feltdb_async.errors import ConditionFailure

_MIN_LEASE_SECONDS: Final = 1.0
_LEASE_PER_RUN_TIME: Final = 4
_POLL_BACKOFF: Final = Backoff(0.001, 0.02, multiplier=1.5, jitter=0.5)
_MAX_RESERVED_RECORDS: Final = 64

enclosing_calls: Final[ContextVar[tuple[ReservationWaiter, ...]]] = ContextVar("enclosing_calls", default=())
"""The calls of `transact` inside whose functions the current task runs."""


class _WaitQueue:
    """A FIFO queue. Its head waits until the running call finishes or that call's lease expires."""

    def __init__(self) -> None:
        self._head_lock = anyio.Lock()
        self._running: tuple[anyio.Event, float] | None = None

    async def enter(self, lease_seconds: float) -> anyio.Event:
        async with self._head_lock:
            if self._running is not None:
                finished, deadline = self._running
                with anyio.CancelScope(deadline=deadline):
                    await finished.wait()
            self._running = anyio.Event(), anyio.current_time() + lease_seconds
            return self._running[0]


WaitQueues = weakref.WeakValueDictionary[tuple[str, str], _WaitQueue]


class ReservationWaiter:
    """The wait queue entry and the reservation of one `transact` call."""

    def __init__(self, store: Store, wait_queues: WaitQueues) -> None:
        self._store = store
        self._wait_queues = wait_queues
        self.reservation_id = ""
        """Empty while the call has no reservation."""
        self._queue_entry: tuple[_WaitQueue, anyio.Event] | None = None
        self._scope: set[tuple[str, str]] = set()

    def get_request_reservation_id(self) -> str | None:
        """Return the reservation id to commit with. With None, the commit is scheduled as a plain write."""
        is_inside_reservation = any(call.reservation_id for call in enclosing_calls.get())
        return None if is_inside_reservation and not self.reservation_id else self.reservation_id

    async def wait(self, request: Request, failure: ConditionFailure, run_seconds: float) -> None:
        """Wait until the next attempt may start. The last attempt ran for `run_seconds` and failed with `failure`."""
        fence = request.fences[-1]
        queried = {(query.collection, "") for query in fence.queries}
        self._scope |= {*fence.records, *queried, *((op.collection, op.id) for op in request.operations)}
        if len(self._scope) > _MAX_RESERVED_RECORDS:
            self._scope = {(collection, "") for collection, _ in self._scope}
        lease_seconds = max(_MIN_LEASE_SECONDS, _LEASE_PER_RUN_TIME * run_seconds)

        if self._queue_entry is None:
            contested = (failure.collection, "" if (failure.collection, "") in queried else failure.id)
            queue = self._wait_queues.setdefault(contested, _WaitQueue())
            self._queue_entry = queue, await queue.enter(lease_seconds)
            if failure.actual is not None:  # Otherwise it yielded to a reservation, and needs its own.
                return
        if self.get_request_reservation_id() is None:
            return
        self.reservation_id = self.reservation_id or uuid.uuid4().hex
        retry_index = 0
        while not await self._store.add_reservation(
            self.reservation_id, sorted(self._scope), round(lease_seconds * 1_000_000)
        ):
            await anyio.sleep(_POLL_BACKOFF.compute_delay(retry_index))
            retry_index += 1

    def leave(self) -> None:
        """Cancel the reservation, and wake the next call in the wait queue."""
        if self.reservation_id:
            self._store.cancel_reservation(self.reservation_id)
            self.reservation_id = ""  # A task that the function started may outlive this call.
        if self._queue_entry is not None:
            self._queue_entry[1].set()
