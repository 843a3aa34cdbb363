"""Resending a write that the store deferred, because of a reservation or a reset of store time.

The write waits in its caller's task and not in the commit queue. So it delays no other write, and one that is
cancelled while it waits is never applied.
"""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Final

import anyio

from feltdb_async.core.transaction.request import Request
from feltdb_async.core.transaction.wait_queue import DEFERRED
from feltdb_async.errors import ConditionalConflictError

_MAX_WAIT_SECONDS: Final = 10.0
_POLL_SECONDS: Final = 0.005

is_inside_transact: Final = ContextVar("is_inside_transact", default=False)
"""A write that a `transact` function makes outside its `tx` must not wait, since the reservation may be its own."""


def get_blocker(error: object) -> str | None:
    """Return what a write must wait for, or None if `error` is not a deferral."""
    if isinstance(error, ConditionalConflictError) and error.failure.predicate == DEFERRED:
        return str(error.failure.actual)
    return None


class DeferredWrites:
    """The waiting writes of one handle. One write polls for each blocker, and the others wait for its result."""

    def __init__(self) -> None:
        self._poll_finished: dict[str, anyio.Event] = {}

    async def resend[T](self, request: Request, blocker: str, send: Callable[[], Awaitable[T]]) -> T:
        """Call `send` until it is not deferred. After the maximum wait, the request ignores reservations."""
        deadline = anyio.current_time() + (0 if is_inside_transact.get() else _MAX_WAIT_SECONDS)
        polled_blocker: str | None = None
        try:
            while (remaining_seconds := deadline - anyio.current_time()) > 0:
                if blocker != polled_blocker:
                    self._finish_poll(polled_blocker)
                    polled_blocker = None if blocker in self._poll_finished else blocker
                    poll_finished = self._poll_finished.setdefault(blocker, anyio.Event())
                with anyio.move_on_after(remaining_seconds if polled_blocker is None else _POLL_SECONDS):
                    await poll_finished.wait()
                try:
                    return await send()
                except ConditionalConflictError as conflict:
                    if (next_blocker := get_blocker(conflict)) is None:
                        raise
                    blocker = next_blocker
        finally:
            self._finish_poll(polled_blocker)
        request.is_deferrable = False
        return await send()

    def _finish_poll(self, blocker: str | None) -> None:
        if blocker is not None:
            self._poll_finished.pop(blocker).set()
