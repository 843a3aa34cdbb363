"""The events that a client emits, each after the commit that it describes."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Final, Literal, Protocol

import anyio

from feltdb_async.api.feed import Subscription
from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.transaction.procedure import ProcedureContext

EventType = Literal[
    "LOCAL_CHANGED",
    "QUEUE_DEPTH",
    "MUTATION_REJECTED",
    "BATCH_ABORTED",
    "DEAD_LETTER",
    "COLUMN_OVERWRITTEN",
    "CHECKPOINT_EXPIRED",
    "RESET_REQUIRED",
]

_MAX_BUFFERED_EVENTS: Final = 10_000


@dataclass(frozen=True, slots=True)
class SyncEvent:
    """A notification from `SyncClient.events`."""

    type: EventType
    mutation_id: str | None = None
    """The mutation that was rejected, became a dead letter, aborted its batch, or overwrote a value."""
    reason: str | None = None
    details: dict[str, Any] = field(default_factory=dict)
    """The `depth` of the queue, or an overwrite's `table`, `pk`, `column` and `loser_value`."""


class EventProcedure(Protocol):
    """A procedure that leaves in `events` what to emit once it is committed."""

    events: list[SyncEvent]

    def __call__(self, context: ProcedureContext) -> ReadPlan[None]: ...


class Events(Subscription):
    """An async iterator of a client's events. It buffers the latest 10,000; the journals are complete."""

    def __init__(self, listeners: set[Callable[[SyncEvent], None]]) -> None:
        super().__init__()
        self._listeners = listeners
        self._unread: deque[SyncEvent] = deque(maxlen=_MAX_BUFFERED_EVENTS)
        self._arrived = anyio.Event()
        listeners.add(self._emit)

    def _emit(self, event: SyncEvent) -> None:
        self._unread.append(event)
        self._arrived.set()

    async def close(self) -> None:
        self._listeners.discard(self._emit)
        await super().close()

    async def __anext__(self) -> SyncEvent:
        while not self._unread:
            if self._closed:
                raise StopAsyncIteration
            with self._until_closed():
                self._arrived = anyio.Event()
                await self._arrived.wait()
        return self._unread.popleft()
