"""Snapshots: states of the store that stay readable across calls, on a bounded number of backend views.

Invariants:

- Snapshots of one state share one view, and it is the view that was opened last. An older view may have lost its
  connection, and on SQLiteWAL it would keep the WAL from restarting.
- If the backend declares `max_views`, snapshots hold at most three quarters of them. The rest serve reads, which end
  without waiting for application code.
- Once many views are held, a new snapshot is the newest held view plus this handle's later batches. It needs a view
  of its own only after a commit by another handle, or when that redo log is full.
- A snapshot that gets no view waits. Any state that is at least as new as its request is valid, so one released view
  serves every waiting snapshot.
"""

import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Final

import anyio

from feltdb_async.core.query.point_reads import ReadContext, load_read_context
from feltdb_async.core.read_plan import RangeCursor, ReadPlan
from feltdb_async.core.schema.catalog import CatalogCache
from feltdb_async.core.schema.keys import METADATA
from feltdb_async.core.schema.metadata import StoreMetadata
from feltdb_async.core.transaction.batch_state import BatchState
from feltdb_async.engine.clock import StoreClock
from feltdb_async.engine.driver import BackendDriver, OpenView
from feltdb_async.engine.reads import ReadOperations
from feltdb_async.engine.redo_log import RedoLog
from feltdb_async.errors import DatabaseClosedError, FeltDBError, ServiceUnavailableError, SnapshotExpiredError

_VIEWS_BEFORE_REDO_LOG: Final = 16
_WAIT_TIMEOUT_SECONDS: Final = 30.0

type _StateKey = tuple[int, bytes]
"""The backend's epoch and the packed metadata. A failover can restore old metadata, with other later batches."""


@dataclass(slots=True)
class _CountedView:
    """A view that is released with its last reference. Each running read holds one."""

    view: OpenView
    reference_count: int = 1

    def remove_reference(self) -> None:
        self.reference_count -= 1
        if not self.reference_count:
            self.view.release()


@dataclass(slots=True)
class _PinnedState:
    key: _StateKey
    batch_number: int
    counted_view: _CountedView
    snapshot_count: int = 0
    redo_log: RedoLog | None = None
    has_failed: bool = False
    """Its view failed a read, so no new snapshot may be based on it."""

    @property
    def last_batch_number(self) -> int:
        return self.batch_number if self.redo_log is None else self.redo_log.last_batch_number

    async def run_plan[T](self, plan: ReadPlan[T], batch_number: int) -> T:
        if self.redo_log is not None and batch_number != self.batch_number:
            plan = self.redo_log.overlay_plan(plan, batch_number)
        counted_view = self.counted_view
        counted_view.reference_count += 1
        try:
            return await counted_view.view.run(plan)
        finally:
            counted_view.remove_reference()


class SnapshotRegistry:
    """The open snapshots of one handle."""

    def __init__(
        self,
        driver: BackendDriver,
        clock: StoreClock,
        catalogs: CatalogCache,
        check_usable: Callable[[], None],
        confirm_commits: Callable[[str], Awaitable[None]],
        max_views: int | None,
    ) -> None:
        self.clock = clock
        self.check_usable = check_usable
        self.confirm_commits = confirm_commits
        self.driver = driver
        self._catalogs = catalogs
        self._max_states = math.inf if max_views is None else max_views * 3 // 4
        self._states_before_redo_log = math.inf if max_views is None else min(_VIEWS_BEFORE_REDO_LOG, self._max_states)
        self._states: dict[_StateKey, _PinnedState] = {}
        """Oldest first."""
        self._snapshots: set[EngineSnapshot] = set()
        self._state_available: anyio.Event | None = None

    async def open_snapshot(self, max_age_us: int) -> EngineSnapshot:
        state, context = await self._pin_current_state()
        if state is None:
            state, context = await self._wait_for_state(context.metadata.batch_count)
        try:
            snapshot = EngineSnapshot(self, state, context, max_age_us)
        except BaseException:
            self._unpin_state(state)
            raise
        self._snapshots.add(snapshot)
        return snapshot

    def unregister_snapshot(self, snapshot: EngineSnapshot, state: _PinnedState) -> None:
        self._snapshots.remove(snapshot)
        self._unpin_state(state)

    def release_expired(self) -> None:
        for snapshot in [snapshot for snapshot in self._snapshots if snapshot.is_too_old()]:
            snapshot.release()

    def get_seconds_to_next_expiry(self) -> float:
        return min((snapshot.monotonic_deadline for snapshot in self._snapshots), default=math.inf) - time.monotonic()

    def record_batch(self, batch_state: BatchState) -> None:
        """Add a stored batch to the redo log of the newest state, if views are scarce."""
        if len(self._states) >= self._states_before_redo_log:
            state = self._get_newest_state()
            state.redo_log = state.redo_log or RedoLog(state.batch_number)
            if state.redo_log.append_batch(batch_state.metadata.batch_count, batch_state.batch):
                self.wake_waiters()

    def wake_waiters(self) -> None:
        event, self._state_available = self._state_available, None
        if event is not None:
            event.set()

    async def _pin_current_state(self) -> tuple[_PinnedState | None, ReadContext]:
        """Return no state if views are scarce and the newest state can be reused, or if the view limit is reached."""
        view = await self.driver.open_view()
        try:
            context = await view.run(load_read_context(self._catalogs))
        except BaseException:
            view.release()
            raise
        if state := self._find_or_add_state(view, context.metadata):
            state.snapshot_count += 1
        return state, context

    def _find_or_add_state(self, view: OpenView, metadata: StoreMetadata) -> _PinnedState | None:
        """Takes ownership of `view`."""
        key = self._catalogs.epoch, metadata.pack()
        if state := self._states.get(key):
            older_view, state.counted_view = state.counted_view, _CountedView(view)
            older_view.remove_reference()
            return state
        if len(self._states) >= self._max_states or self._find_reusable_state(metadata.batch_count):
            view.release()
            return None
        state = self._states[key] = _PinnedState(key, metadata.batch_count, _CountedView(view))
        self.wake_waiters()
        return state

    async def _wait_for_state(self, min_batch_number: int) -> tuple[_PinnedState, ReadContext]:
        with anyio.move_on_after(_WAIT_TIMEOUT_SECONDS):
            while True:
                self.check_usable()
                if state := self._find_reusable_state(min_batch_number):
                    if context := await self._pin_reusable_state(state):
                        return state, context
                elif len(self._states) < self._max_states:
                    state, context = await self._pin_current_state()
                    if state is not None:
                        return state, context
                else:
                    self._state_available = self._state_available or anyio.Event()
                    await self._state_available.wait()
        raise ServiceUnavailableError(
            f"Open snapshots and transact calls hold {self._max_states} views, the maximum for this backend, and none "
            f"was released within {_WAIT_TIMEOUT_SECONDS:g} s. Close the snapshots that are no longer needed."
        )

    def _find_reusable_state(self, min_batch_number: int) -> _PinnedState | None:
        if len(self._states) < self._states_before_redo_log:
            return None
        state = self._get_newest_state()
        return state if state.last_batch_number >= min_batch_number and not state.has_failed else None

    async def _pin_reusable_state(self, state: _PinnedState) -> ReadContext | None:
        """Return None if its view has failed, as after a lost connection."""
        state.snapshot_count += 1
        context = None
        try:
            context = await state.run_plan(load_read_context(self._catalogs), state.last_batch_number)
        except FeltDBError:
            state.has_failed = True
        finally:
            if context is None:
                self._unpin_state(state)
        return context

    def _get_newest_state(self) -> _PinnedState:
        return next(reversed(self._states.values()))

    def _unpin_state(self, state: _PinnedState) -> None:
        state.snapshot_count -= 1
        if not state.snapshot_count:
            del self._states[state.key]
            state.counted_view.remove_reference()
            self.wake_waiters()


class EngineSnapshot(ReadOperations):
    def __init__(self, registry: SnapshotRegistry, state: _PinnedState, context: ReadContext, max_age_us: int) -> None:
        self._registry = registry
        self._state: _PinnedState | None = state
        self._context = context
        self.revision = context.metadata.revision
        self.now_us = context.now_us
        self.epoch = state.key[0]
        # Two deadlines: a test may advance an injected clock, and a stopped one must not retain the view forever.
        self._deadline_us = registry.clock.read_us() + max_age_us
        self._max_age_seconds = max_age_us / 1_000_000
        self.monotonic_deadline = time.monotonic() + self._max_age_seconds

    def is_too_old(self) -> bool:
        return time.monotonic() >= self.monotonic_deadline or self._registry.clock.read_us() >= self._deadline_us

    async def read[T](self, plan: Callable[[ReadContext], ReadPlan[T]]) -> T:
        await self._registry.driver.yield_if_due()
        try:
            return await self._get_usable_state().run_plan(plan(self._context), self._context.metadata.batch_count)
        except DatabaseClosedError:
            self._registry.check_usable()  # Its error names the cause.
            raise

    async def read_entries(self, cursor: RangeCursor) -> list[tuple[bytes, bytes]]:
        if cursor.start == METADATA:  # Only a backup or a dump starts here.
            await self._registry.driver.check_scans()
        return await super().read_entries(cursor)

    async def confirm_commits(self, transaction_id: str) -> None:
        await self._registry.confirm_commits(transaction_id)

    def release(self) -> None:
        state, self._state = self._state, None
        if state is not None:
            self._registry.unregister_snapshot(self, state)

    def _get_usable_state(self) -> _PinnedState:
        self._registry.check_usable()
        if self.is_too_old():
            self.release()
            raise SnapshotExpiredError(
                f"The snapshot at revision {self.revision} exceeded max_age={self._max_age_seconds:g} s. "
                "Open a new snapshot or increase max_age."
            )
        if self._state is None:
            raise SnapshotExpiredError(
                f"The snapshot at revision {self.revision} is closed. Read it inside its `async with` block."
            )
        return self._state
