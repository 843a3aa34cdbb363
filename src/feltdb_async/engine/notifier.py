"""Wakes the tasks that a commit affects, and no others.

The notifier reads each commit once, for all subscribers: from memory if this handle has just made it, and otherwise
from the commit log. Invariants:

- A task subscribes before it reads the log for itself. Its own read covers the commits up to the revision that it
  sees, and the notifier covers the later ones, so none is missed.
- The notifier has dispatched every commit in `(position.start_revision, position.revision]`. It has no position, and
  does no work, while there are no subscribers.
- Revisions can fall or be reused, as after a failover that loses commits. The notifier then discards its position,
  and the tasks that were waiting at it get `CursorExpiredError`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Final

import anyio

from feltdb_async.core.query.feed import FeedPage, read_watched_commits
from feltdb_async.core.query.point_reads import ReadContext
from feltdb_async.core.query.watch import Watch, WatchIndex
from feltdb_async.core.read_plan import ReadPlan, ReadStep, run_plan
from feltdb_async.core.schema import keys
from feltdb_async.core.transaction.batch_state import BatchState
from feltdb_async.core.transaction.commit_log import (
    LogReader,
    NumberedCommit,
    iterate_writes,
    number_commits,
    read_commit_time,
)
from feltdb_async.engine.driver import BackendDriver
from feltdb_async.engine.event_loop import Event, Loop
from feltdb_async.engine.idle_backoff import IdleBackoff
from feltdb_async.engine.reads import ReadOperations
from feltdb_async.errors import CursorExpiredError

_MAX_POLL_INTERVAL_FACTOR: Final = 20
_POLL_IDLE_FRACTION: Final = 0.1
# The commit actor dispatches a batch itself if that takes no more than about a millisecond.
_MAX_INLINE_ENTRIES: Final = 256
_MAX_INLINE_BYTES: Final = 256 * 1024


@dataclass(slots=True)
class _Position:
    start_revision: int
    revision: int
    commit_time_us: int | None = None
    """Of the commit at `revision`, if known. Another time under that revision means that it was reused."""
    packed_metadata: bytes | None = None

    def get_revision(self) -> int:
        return self.revision


@dataclass(slots=True)
class _Subscriber:
    wake_event: Event | None = None
    """Exists only while the task is waiting."""
    must_read: bool = False
    error: CursorExpiredError | None = None


class CommitNotifier:
    def __init__(self, reads: ReadOperations, driver: BackendDriver, loop: Loop, poll_interval: float) -> None:
        self._reads = reads
        self._driver = driver
        self._loop = loop
        self._backoff = IdleBackoff(poll_interval, _MAX_POLL_INTERVAL_FACTOR * poll_interval, _POLL_IDLE_FRACTION)
        self._index = WatchIndex()
        self._subscribers: dict[Watch, _Subscriber] = {}
        self._position: _Position | None = None
        self._position_set = anyio.Event()
        self._dispatch_requested = anyio.Event()
        self._dispatch_lock = anyio.Lock(fast_acquire=True)

    async def wait_for_changes(self, watch: Watch) -> FeedPage:
        """See `Store.wait_for_changes`."""
        with self._subscribe(watch) as subscriber:
            while True:
                subscriber.must_read = False
                position = self._position
                min_revision = 0 if position is None else position.revision
                page, is_affected, store_revision = await self._reads.read(
                    lambda context: read_watched_commits(context, watch)
                )
                if store_revision < min_revision and position is self._position:
                    self._discard_lost_position()
                if is_affected:
                    return page
                watch.revision = page.revision
                if page.revision == store_revision and not subscriber.must_read:
                    await self._wait_for_dispatch(watch, subscriber)

    def dispatch_batch(self, state: BatchState | None) -> None:
        """Dispatch the commits of a batch that this handle has written. `state` is None if its outcome is unknown."""
        if not self._subscribers or (state is not None and not state.commits):
            return
        position = self._position
        if (
            state is None
            or position is None
            or position.revision != state.metadata.revision - len(state.commits)
            or self._dispatch_lock.locked()
            or len(state.batch) > _MAX_INLINE_ENTRIES
            or sum(map(len, filter(None, state.batch.values()))) > _MAX_INLINE_BYTES
        ):
            self._dispatch_requested.set()
            return
        commits = number_commits(state.metadata.revision, state.now_us, state.commits)

        def read_from_batch(step: ReadStep) -> list[bytes | None]:
            assert isinstance(step, list)
            return [*map(state.batch.get, step)]

        try:
            run_plan(self._dispatch_commits(position, commits), read_from_batch)
        except Exception:
            self.wake_all()  # A subscriber's condition must not fail a commit that is already stored.
        else:
            position.packed_metadata = state.batch[keys.METADATA]

    def wake_all(self) -> None:
        """Make every subscriber read the store for itself."""
        self._position = None
        for watch, subscriber in self._subscribers.items():
            _wake_subscriber(watch, subscriber)

    async def serve_dispatch_requests(self) -> None:
        while True:
            await self._dispatch_requested.wait()
            await self._wait_for_position()
            self._dispatch_requested = anyio.Event()
            await self._dispatch_stored_commits()

    async def poll_store(self) -> None:
        """Poll for the commits of other handles. Only one that the backend did not report resets the interval."""
        while True:
            if self._position is None:
                await self._wait_for_position()
                self._backoff.record_activity()
            await self._backoff.sleep()
            if await self._dispatch_stored_commits():
                self._backoff.record_activity()

    async def listen_to_backend(self) -> None:
        while True:
            await self._wait_for_position()
            await self._driver.wait_for_external_commit()
            await self._wait_for_position()
            await self._dispatch_stored_commits()

    @contextmanager
    def _subscribe(self, watch: Watch) -> Iterator[_Subscriber]:
        self._index.add_watch(watch)
        subscriber = self._subscribers[watch] = _Subscriber()
        try:
            yield subscriber
        finally:
            _wake_subscriber(watch, subscriber)
            del self._subscribers[watch]
            self._index.remove_watch(watch)
            if not self._subscribers:
                self._position = None

    async def _wait_for_dispatch(self, watch: Watch, subscriber: _Subscriber) -> None:
        if self._position is None:
            self._position = _Position(watch.revision, watch.revision)
            self._position_set.set()
        if watch.revision >= self._position.start_revision:
            watch.get_dispatched_revision = self._position.get_revision
            subscriber.wake_event = self._loop.Event()
            await subscriber.wake_event.wait()
            if subscriber.error is not None:
                raise subscriber.error

    async def _wait_for_position(self) -> None:
        while self._position is None:
            if self._position_set.is_set():
                self._position_set = anyio.Event()
            await self._position_set.wait()

    async def _dispatch_stored_commits(self) -> bool:
        """Dispatch the commits in the log that follow the position. Return True if there were any."""
        async with self._dispatch_lock:
            if (position := self._position) is None:
                return False
            old_revision = position.revision
            try:
                if await self._driver.get(keys.METADATA) != position.packed_metadata:
                    await self._reads.read(lambda context: self._dispatch_log(context, position))
            except Exception:
                self.wake_all()  # Each subscriber's own read reports the error, if it persists.
            return position.revision > old_revision

    def _dispatch_log(self, context: ReadContext, position: _Position) -> ReadPlan[None]:
        is_stored = yield from _check_position(context, position)
        if not is_stored and position is self._position:
            self._discard_lost_position()
        log = LogReader(position.revision, context.metadata.revision, context.catalog.retained_commit_count)
        while position is self._position and not log.is_finished:
            if commits := (yield from log.read_next()):
                yield from self._dispatch_commits(position, commits)
            else:
                self.wake_all()  # The log no longer reaches back to the position.
        position.packed_metadata = context.metadata.pack()

    def _dispatch_commits(self, position: _Position, commits: list[NumberedCommit]) -> ReadPlan[None]:
        for watch in (yield from self._index.find_affected(iterate_writes(commits))):
            if (subscriber := self._subscribers.get(watch)) is not None:
                _wake_subscriber(watch, subscriber)
        position.revision, position.commit_time_us, _ = commits[-1]

    def _discard_lost_position(self) -> None:
        for watch, subscriber in self._subscribers.items():
            if subscriber.wake_event is not None:
                subscriber.error = CursorExpiredError(
                    f"The store no longer has the commit at revision {watch.revision}, as after a failover or a "
                    "restore. Read a snapshot, and watch from its revision."
                )
        self.wake_all()


def _check_position(context: ReadContext, position: _Position) -> ReadPlan[bool]:
    """Return False if the commit at the position is gone or has been replaced. The first call records its time."""
    if context.metadata.revision < position.revision:
        return False
    commit_time_us = yield from read_commit_time(position.revision)
    if position.commit_time_us is None:
        position.commit_time_us = commit_time_us
    return commit_time_us in (None, position.commit_time_us)


def _wake_subscriber(watch: Watch, subscriber: _Subscriber) -> None:
    """The watch stops advancing with the notifier, so its task reads the log from the revision that it has reached."""
    watch.revision, watch.get_dispatched_revision = watch.revision, None
    subscriber.must_read = True
    event, subscriber.wake_event = subscriber.wake_event, None
    if event is not None:
        event.set()
