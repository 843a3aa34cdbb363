"""The commit actor: the one task that writes to a store, with group commit.

Callers append their requests to the last group in the queue. The actor executes the first group in one write
transaction with one flush. Requests that arrive meanwhile form the next group, so groups grow with the load and no
request waits for a group to fill.

Invariants:

- Requests and maintenance tasks execute in the order in which they were queued.
- A caller gets its result only after the flush, because the result may depend on earlier writes of its group.
- A queued request is executed even if its caller is cancelled.
- After a `DurabilityFailureError`, no further write reaches the backend.

A write transaction ends early once its requests have produced enough bytes. The remaining requests then become a new
group at the front of the queue. Each of their callers is woken once to learn that, and then waits on its own event, so
the number of wake-ups does not depend on the number of splits.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final

import anyio

from feltdb_async.backends.base import Batch
from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.schema.catalog import CatalogCache
from feltdb_async.core.transaction.batch_state import BatchState, begin_batch
from feltdb_async.core.transaction.execution import execute_requests
from feltdb_async.core.transaction.prefetch import PrefetchSize
from feltdb_async.core.transaction.recent_changes import RecentChanges
from feltdb_async.core.transaction.request import Outcome, Request
from feltdb_async.engine.deferred_writes import DeferredWrites, get_blocker
from feltdb_async.engine.driver import BackendDriver, chain_error, make_closed_error
from feltdb_async.engine.event_loop import Event, Loop
from feltdb_async.errors import (
    CommitOutcomeUnknownError,
    ConditionalConflictError,
    DurabilityFailureError,
    FeltDBError,
    JournalCorruptionError,
    RecoveryRequiredError,
    StorageError,
    StorageWriteFailedError,
    clone_error,
)
from feltdb_async.limits import MAX_QUEUE_BYTES

# The memory that a queued request uses in addition to `request.size`.
_REQUEST_OVERHEAD_BYTES: Final = 512
# Sharing a flush saves nothing above this size, and each copy of a larger batch needs a new allocation.
_MAX_GROUP_BYTES: Final = 4 * 1024 * 1024


type MaintenanceTask[T] = Callable[[BatchState], ReadPlan[T]]
"""Work that gets a write transaction of its own. It may scan, since no earlier write is pending in that transaction."""


class _MovedRequest:
    """A request that did not fit in the write transaction of the group that it was added to."""

    __slots__ = ("done", "group", "index")
    group: _Group
    """The group that executed it. This and `index` are set together with `done`."""
    index: int

    def __init__(self, done: Event) -> None:
        self.done = done

    async def wait(self) -> tuple[_Group, int]:
        await self.done.wait()
        return self.group, self.index


class _Group:
    """The requests of one write transaction, or one maintenance task."""

    __slots__ = (
        "done",
        "duplicate_indexes",
        "executed_count",
        "failure",
        "has_writes",
        "moved_in",
        "moved_out",
        "requests",
        "results",
        "size",
        "state",
        "task",
    )

    def __init__(self, done: Event, task: MaintenanceTask[Any] | None = None) -> None:
        self.done = done
        self.task = task
        self.requests: list[Request] = []
        self.size = 0
        self.results: list[Any] = []
        self.duplicate_indexes: set[int] = set()
        """The requests that duplicate an earlier durable commit. Their results are valid even if this write fails."""
        self.executed_count = 0
        """How many of the requests the plan executed, or 0 until a plan is complete."""
        self.moved_out: Sequence[_MovedRequest] = ()
        """If the group that callers joined was split, one for each request beyond `executed_count`."""
        self.moved_in: list[_MovedRequest] = []
        """If this group was split from another, one for each of its requests."""
        self.has_writes = False
        self.state: BatchState | None = None
        self.failure: FeltDBError | None = None

    def build_batch(
        self, catalogs: CatalogCache, prefetch_size: PrefetchSize, recent_changes: RecentChanges
    ) -> ReadPlan[Batch]:
        if self.results:  # The backend is retrying.
            self.results, self.duplicate_indexes, self.has_writes, self.executed_count = [], set(), False, 0
        if self.task is None:
            state = yield from execute_requests(
                catalogs, prefetch_size, recent_changes, self.requests, self.results, self.duplicate_indexes
            )
        else:
            state = yield from begin_batch(catalogs, [])
            self.results.append((yield from self.task(state)))
        batch = state.finish()
        self.executed_count = len(self.results)
        self.has_writes, self.state = bool(batch), state
        # A backend may modify its batch, and `state.batch` is read again after the write.
        return batch.copy()

    def split(self, create_event: Callable[[], Event]) -> _Group:
        """Move the requests that the plan did not execute to a new group, and return it."""
        count, remainder = self.executed_count, _Group(create_event())
        self.requests, remainder.requests = self.requests[:count], self.requests[count:]
        executed_size = sum([request.size + _REQUEST_OVERHEAD_BYTES for request in self.requests])
        self.size, remainder.size = executed_size, self.size - executed_size
        if self.moved_in:
            self.moved_in, remainder.moved_in = self.moved_in[:count], self.moved_in[count:]
        else:
            self.moved_out = remainder.moved_in = [_MovedRequest(create_event()) for _ in remainder.requests]
        return remainder

    def get_moved_request(self, index: int) -> _MovedRequest | None:
        return self.moved_out[index - self.executed_count] if index >= len(self.requests) else None

    def get_result(self, index: int) -> Any:
        if self.failure is not None and not (index in self.duplicate_indexes and index < len(self.results)):
            failure = clone_error(self.failure)
            if isinstance(failure, CommitOutcomeUnknownError) and self.requests:
                failure.transaction_id = self.requests[index].transaction_id
            raise failure
        result = self.results[index]
        if isinstance(result, FeltDBError):
            raise clone_error(result)
        return result


class CommitActor:
    def __init__(
        self,
        driver: BackendDriver,
        loop: Loop,
        catalogs: CatalogCache,
        publish_batch: Callable[[BatchState | None], None],
    ) -> None:
        """`publish_batch` is called with the state of each stored batch, or with None if the outcome is unknown."""
        self._catalogs = catalogs
        self._prefetch_size = PrefetchSize()
        self._recent_changes = RecentChanges()
        self._publish_batch = publish_batch
        self._driver = driver
        self._loop = loop
        self._queue: deque[_Group] = deque()
        """The first group stays here until its write transaction has ended."""
        self._open_group: _Group | None = None
        self._queued_bytes = 0
        self._capacity_lock = anyio.Lock()
        self._capacity_waiter_count = 0
        self._work_available: Event | None = None
        self._is_stopping = False
        self._deferred_writes = DeferredWrites()
        self._durability_failure: FeltDBError | None = None

    async def commit(self, request: Request) -> Outcome:
        """Queue `request`, and return its outcome once it is durable. A deferred write is resent."""
        size = request.size + _REQUEST_OVERHEAD_BYTES
        if self._capacity_waiter_count or self._queued_bytes + size > MAX_QUEUE_BYTES:
            await self._wait_for_capacity(size)
        group, index = self._add_request(request, size)
        await group.done.wait()
        if group.moved_out and (moved := group.get_moved_request(index)):
            # The group refers to the results of all its moved requests, so no caller may keep it alive.
            del group
            group, index = await moved.wait()
        elif not index:
            self._driver.expect_write()
        try:
            outcome: Outcome = group.get_result(index)
        except ConditionalConflictError as conflict:
            if (blocker := get_blocker(conflict)) is None:
                raise
        else:
            return outcome
        return await self._deferred_writes.resend(request, blocker, partial(self._commit_once, request))

    async def _commit_once(self, request: Request) -> Outcome:
        (result,) = await self.commit_all([request])
        if isinstance(result, FeltDBError):
            raise result
        return result

    async def commit_all(self, requests: Sequence[Request]) -> list[Outcome | FeltDBError]:
        """Commit each request independently, in order, and return the outcome or the error of each."""
        sizes = [request.size + _REQUEST_OVERHEAD_BYTES for request in requests]
        if self._capacity_waiter_count or self._queued_bytes + sum(sizes) > MAX_QUEUE_BYTES:
            await self._wait_for_capacity(sum(sizes))
        results: list[Outcome | FeltDBError] = []
        for group, index in list(map(self._add_request, requests, sizes, strict=False)):
            if not group.done.is_set():
                await group.done.wait()
            if moved := group.get_moved_request(index):
                group, index = await moved.wait()
            try:
                results.append(group.get_result(index))
            except FeltDBError as error:
                results.append(error)
        return results

    def _add_request(self, request: Request, size: int) -> tuple[_Group, int]:
        group = self._open_group
        if group is None or group.size > _MAX_GROUP_BYTES:
            group = self._open_group = self._enqueue(_Group(self._loop.Event()))
        group.requests.append(request)
        group.size += size
        self._queued_bytes += size
        return group, len(group.requests) - 1

    def schedule_task(self, task: MaintenanceTask[Any]) -> _Group:
        # Later requests must not join an earlier group, which would run before the task.
        self._open_group = None
        return self._enqueue(_Group(self._loop.Event(), task))

    async def run_task[T](self, task: MaintenanceTask[T]) -> T:
        """Return the result of `task` once its writes are stored. If that is a `FeltDBError`, raise it."""
        group = self.schedule_task(task)
        await group.done.wait()
        result: T = group.get_result(0)
        return result

    async def run_task_until_done(self, task: MaintenanceTask[bool | FeltDBError]) -> None:
        while not await self.run_task(task):
            pass

    def stop(self) -> None:
        """Reject further requests. `run` returns once the queue is empty."""
        self._is_stopping = True
        self._open_group = None
        if self._work_available is not None:
            self._work_available.set()

    async def run(self) -> None:
        try:
            while self._queue or not self._is_stopping:
                if self._queue:
                    await self._execute_group(self._queue[0])
                else:
                    self._work_available = self._loop.Event()
                    await self._work_available.wait()
                    self._work_available = None
                if not self._queue:
                    # Let the completed callers run first, so that their next writes need no wake-up.
                    await self._loop.checkpoint()
        finally:
            self.abort()

    def abort(self) -> None:
        """Stop, and fail the queued requests. No write transaction may be in progress."""
        self.stop()
        while self._queue:
            self._complete_first_group(make_closed_error())

    def _enqueue(self, group: _Group) -> _Group:
        if self._is_stopping:
            raise make_closed_error()
        self._queue.append(group)
        if self._work_available is not None:
            self._work_available.set()
        return group

    async def _wait_for_capacity(self, size: int) -> None:
        """Wait until `size` bytes fit in the queue. Waiters are served in order, so a large write cannot starve."""
        self._capacity_waiter_count += 1
        try:
            async with self._capacity_lock:
                while self._queue and self._queued_bytes + size > MAX_QUEUE_BYTES:
                    await self._queue[0].done.wait()
        finally:
            self._capacity_waiter_count -= 1

    async def _execute_group(self, group: _Group) -> None:
        if group is self._open_group:
            self._open_group = None
        if self._durability_failure is not None:
            message = "An earlier write failed and may or may not be stored. Close the database and open it again."
            return self._complete_first_group(chain_error(self._durability_failure, RecoveryRequiredError(message)))
        try:
            await self._driver.run_write_transaction(
                partial(group.build_batch, self._catalogs, self._prefetch_size, self._recent_changes),
                len(group.requests) == 1,
            )
        except Exception as error:
            failure = _classify_write_error(error, group.has_writes)
            if failure.committed == "unknown":
                self._publish_batch(None)
            if isinstance(failure, DurabilityFailureError):
                self._durability_failure = failure
            elif isinstance(failure, CommitOutcomeUnknownError):
                # The backend could not confirm the state that it showed, so a duplicate's commit may be unreplicated.
                group.duplicate_indexes.clear()
            return self._complete_first_group(failure)
        except BaseException as interruption:
            self._complete_first_group(_make_durability_error(interruption))
            raise
        if group.has_writes:
            self._publish_batch(group.state)
        return self._complete_first_group(None)

    def _complete_first_group(self, failure: FeltDBError | None) -> None:
        group = self._queue.popleft()
        if 0 < group.executed_count < len(group.requests):
            self._queue.appendleft(group.split(self._loop.Event))
        group.failure, group.state = failure, None
        self._queued_bytes -= group.size
        group.done.set()
        for index, moved in enumerate(group.moved_in):
            moved.group, moved.index = group, index
            moved.done.set()
        # Break the reference cycle, so that the results are freed as soon as their callers have taken them.
        group.moved_in = []


def _classify_write_error(error: Exception, has_writes: bool) -> FeltDBError:
    """Return the error for a failed write transaction. Only the backend can confirm that a batch was not stored."""
    if isinstance(error, StorageError | JournalCorruptionError) or (
        isinstance(error, FeltDBError) and (error.committed == "unknown" or not has_writes)
    ):
        return error
    if has_writes:
        return _make_durability_error(error)
    return chain_error(error, StorageWriteFailedError(f"The write failed and was not stored: {error!r}."))


def _make_durability_error(cause: BaseException) -> FeltDBError:
    message = (
        f"The write was interrupted and may or may not be stored: {cause!r}. "
        "Reopen the database, and retry with the same transaction id."
    )
    return chain_error(cause, DurabilityFailureError(message))
