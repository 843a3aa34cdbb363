"""Waits for a change or a deadline, and runs background tasks during a caller's block."""

import math
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import datetime
from typing import Any, Final, Self

import anyio

from feltdb_async.api.database import Database
from feltdb_async.api.internal import get_store
from feltdb_async.backoff import Backoff
from feltdb_async.core.encoding.sort_keys import EPOCH, MICROSECOND
from feltdb_async.core.encoding.times import Duration, to_duration_us
from feltdb_async.core.query.watch import Watch
from feltdb_async.core.store import Store
from feltdb_async.errors import CursorExpiredError, FeltDBError, ServiceUnavailableError

_RELEASE_TIMEOUT_SECONDS: Final = 5.0
_CLOCK_CHECK_BACKOFF: Final = Backoff(initial_seconds=0.25, max_seconds=60.0)
_MIN_SLEEP_SECONDS: Final = 0.001


def to_seconds(duration: Duration, name: str) -> float:
    return to_duration_us(duration, name) / 1_000_000


class ChangeWaiter:
    """Waits until a collection, or one record of it, changes or store time reaches a deadline.

    Create it before reading the state that it waits on, so that no change is missed.
    """

    def __init__(self, store: Store, watch: Watch, now_us: int) -> None:
        self._store = store
        self._watch = watch
        self._now_us = now_us
        self._read_at = anyio.current_time()

    @classmethod
    async def create(cls, db: Database, collection: str, id: str | None = None) -> Self:
        revision, now_us = await get_store(db).get_position()
        watch = Watch(revision, [collection]) if id is None else Watch(revision, records=[(collection, id)])
        return cls(get_store(db), watch, now_us)

    async def wait(self, deadline: datetime | None, timeout_seconds: float = math.inf) -> None:
        """`deadline` is in store time, and `timeout_seconds` in the event loop's time."""
        with anyio.move_on_after(timeout_seconds), suppress(CursorExpiredError):
            if deadline is None:
                await self._store.wait_for_changes(self._watch)
            else:
                await self._wait_until((deadline - EPOCH) // MICROSECOND)

    async def _wait_until(self, deadline_us: int) -> None:
        """Store time can jump, as under a `ManualClock` or after a suspend, and no commit announces that.

        So it is read again at intervals, which grow for as long as it keeps pace with the event loop's clock.
        """
        check_index, is_keeping_pace = 0, True
        while (remaining_seconds := (deadline_us - self._now_us) / 1_000_000) > 0:
            interval_seconds = _CLOCK_CHECK_BACKOFF.compute_delay(check_index)
            sleep_seconds = min(interval_seconds, remaining_seconds) if is_keeping_pace else interval_seconds
            with anyio.CancelScope(deadline=self._read_at + max(sleep_seconds, _MIN_SLEEP_SECONDS)):
                await self._store.wait_for_changes(self._watch)
                return
            is_keeping_pace = await self._refresh_time()
            check_index = check_index + 1 if is_keeping_pace else 0

    async def _refresh_time(self) -> bool:
        """Read store time, and return whether it advanced at about the rate of the event loop's clock."""
        previous_us, previous_read_at = self._now_us, self._read_at
        now_us = None
        # While the server is unavailable, the wait continues with an estimate of store time.
        with suppress(ServiceUnavailableError):
            _, now_us = await self._store.get_position()
        self._read_at = anyio.current_time()
        elapsed_us = round((self._read_at - previous_read_at) * 1_000_000)
        self._now_us = previous_us + elapsed_us if now_us is None else now_us
        return elapsed_us / 2 < self._now_us - previous_us < elapsed_us * 2


@asynccontextmanager
async def run_in_background(*background: Callable[[], Coroutine[Any, Any, None]]) -> AsyncIterator[None]:
    """Run tasks during the block. An error in any of them cancels all, and is raised without an exception group."""
    errors: list[BaseException] = []
    try:
        async with anyio.create_task_group() as tasks:
            for task in background:
                tasks.start_soon(task)
            try:
                yield
            except Exception as error:
                errors.append(error)
                raise
            tasks.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        # Trio puts cancellations in the group too, and they must not hide an error.
        errors += sorted(group.exceptions, key=lambda error: isinstance(error, anyio.get_cancelled_exc_class()))
    if errors:
        raise errors[0]


@contextmanager
def shield_release() -> Iterator[None]:
    """Shield the release of a lease or a claim from cancellation. A failure is ignored, since it expires anyway."""
    with anyio.move_on_after(_RELEASE_TIMEOUT_SECONDS, shield=True), suppress(FeltDBError):
        yield
