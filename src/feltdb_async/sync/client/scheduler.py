"""Schedules the syncs of a running client, and tracks its health."""

import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Final, Literal

import anyio

from feltdb_async.api.database import Database
from feltdb_async.backoff import Backoff, add_jitter
from feltdb_async.errors import CursorExpiredError, DatabaseClosedError, RecoveryRequiredError
from feltdb_async.sync.client.state import WRITER
from feltdb_async.work.waiting import run_in_background

Phase = Literal["idle", "syncing", "stalled", "backoff", "offline", "blocked"]

_DEBOUNCE_SECONDS: Final = 0.05
_JITTER: Final = 0.5
_BACKOFF: Final = Backoff(initial_seconds=0.5, max_seconds=30.0, jitter=_JITTER)
_STALLED_SECONDS: Final = 30.0

_log = logging.getLogger("feltdb_async")


@dataclass(frozen=True, slots=True)
class SyncFailure:
    """An error that occurred during a sync."""

    code: str
    message: str
    at: datetime


@dataclass(frozen=True, slots=True)
class Health:
    """A client's sync status, returned by `SyncClient.health`."""

    phase: Phase
    consecutive_failures: int
    next_attempt_at: datetime | None
    attempt_started_at: datetime | None
    last_success_at: datetime | None
    last_error: SyncFailure | None
    soft_block_reason: str | None


class Scheduler:
    def __init__(self, is_online: Callable[[], bool]) -> None:
        self.is_online = is_online
        self._failure_count = 0
        self._next_attempt: float | None = None
        self._started: float | None = None
        self._last_success: float | None = None
        self._last_error: SyncFailure | None = None
        self._wake_event = anyio.Event()

    def wake(self) -> None:
        self._wake_event.set()

    @contextmanager
    def run_attempt(self) -> Iterator[None]:
        self._started = time.time()
        try:
            yield
        except Exception as error:
            self._failure_count += 1
            self.record_error(getattr(error, "code", "REMOTE"), str(error) or repr(error))
            raise
        else:
            self._failure_count = 0
        finally:
            self._started = None

    def record_success(self) -> None:
        self._last_success = time.time()

    def record_error(self, code: str, message: str) -> None:
        self._last_error = SyncFailure(str(code), message, datetime.now(UTC))

    def get_health(self, block_reason: str | None) -> Health:
        phase: Phase = "backoff" if self._failure_count else "idle"
        if self._started is not None:
            phase = "stalled" if time.time() - self._started > _STALLED_SECONDS else "syncing"
        elif block_reason or not self.is_online():
            phase = "blocked" if block_reason else "offline"
        times = [
            datetime.fromtimestamp(seconds, UTC) if seconds else None
            for seconds in (self._next_attempt, self._started, self._last_success)
        ]
        return Health(phase, self._failure_count, times[0], times[1], times[2], self._last_error, block_reason)

    async def run(
        self,
        db: Database,
        sync: Callable[[], Awaitable[None]],
        wait_for_changes: Callable[[], Awaitable[None]],
        poll_seconds: float,
    ) -> None:
        """Call `sync` until cancelled. `wait_for_changes` returns when the server may have changes to pull."""
        revision, last_entry_number = await db.revision(), await _read_last_entry_number(db)

        async def wake_on_writes() -> None:
            await self._wake_on_writes(db, revision, last_entry_number)

        async with run_in_background(wake_on_writes):
            while True:
                self._wake_event = anyio.Event()
                try:
                    await sync()
                except DatabaseClosedError, RecoveryRequiredError:
                    raise
                except Exception as error:
                    _log.info("A sync failed, and will be retried: %r", error)
                await self._wait_for_next_attempt(wait_for_changes, poll_seconds)

    async def _wake_on_writes(self, db: Database, since: int, last_entry_number: int) -> None:
        """Wake after each queued write. This reads the change feed, so it also sees the writes of other processes."""
        while True:
            with suppress(CursorExpiredError):
                async with db.watch(since, [db.collection(WRITER[0])]) as feed:
                    async for commit in feed:
                        if any(change.id == WRITER[1] for change in commit.changes):
                            before, last_entry_number = last_entry_number, await _read_last_entry_number(db)
                            # After a failure, local writes must not shorten the backoff.
                            if last_entry_number != before and not self._failure_count:
                                self.wake()
            since = await db.revision()
            self.wake()

    async def _wait_for_next_attempt(
        self, wait_for_changes: Callable[[], Awaitable[None]], poll_seconds: float
    ) -> None:
        delay = (
            _BACKOFF.compute_delay(self._failure_count - 1)
            if self._failure_count
            else add_jitter(poll_seconds, _JITTER)
        )

        async def wake_on_server_changes() -> None:
            if not self._failure_count and self.is_online():
                with suppress(Exception):  # A notification has no data, so losing one only delays the next sync.
                    await wait_for_changes()
                    self.wake()

        self._next_attempt = None if delay == math.inf else time.time() + delay
        try:
            async with run_in_background(wake_on_server_changes):
                with anyio.move_on_after(delay):
                    await self._wake_event.wait()
                    await anyio.sleep(_DEBOUNCE_SECONDS)
        finally:
            self._next_attempt = None


async def _read_last_entry_number(db: Database) -> int:
    writer = await db.collection(WRITER[0]).get(WRITER[1])
    return 0 if writer is None else int(writer.value["last"])
