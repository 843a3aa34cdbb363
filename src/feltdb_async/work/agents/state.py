"""Creates, acquires and reads tasks."""

import logging
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Final, get_args

from feltdb_async.api.database import Database
from feltdb_async.api.serializable import ReadingTransaction
from feltdb_async.api.snapshot import Snapshot
from feltdb_async.core.encoding.identifiers import generate_id, make_id
from feltdb_async.core.encoding.times import Duration
from feltdb_async.core.encoding.values import Value, truncate_repr
from feltdb_async.core.transaction.merge import Increment
from feltdb_async.errors import IdempotencyConflictError, InvalidRequestError, ReadOnlyError
from feltdb_async.work.agents import tables
from feltdb_async.work.agents.deletion import delete_task
from feltdb_async.work.agents.errors import StaleHandoffError, TaskStateError
from feltdb_async.work.agents.ownership import Ownership, make_task_lost_error
from feltdb_async.work.agents.tables import read_task, require_status, update_task, validate_name, validate_text
from feltdb_async.work.agents.views import (
    Checkpoint,
    Handoff,
    Intent,
    Pin,
    Resumption,
    Task,
    TaskStatus,
    parse_checkpoint,
    parse_intent,
    parse_task,
)
from feltdb_async.work.leases import Lease, get_lease_owner
from feltdb_async.work.waiting import to_seconds

_STATUSES: Final[tuple[TaskStatus, ...]] = get_args(TaskStatus)
_MAX_TASK_ID_BYTES: Final = 200

_log = logging.getLogger("feltdb_async")

type _AcquireCheck = Callable[[ReadingTransaction, Value], Awaitable[Value | None]]
"""Returns the changes to write when a task is acquired, or None if the task is unavailable."""


class AgentState:
    """Durable tasks, which an agent in any process can acquire and resume.

    A method that changes or resumes a task raises `NotFoundError` if the task does not exist.
    """

    def __init__(self, db: Database) -> None:
        self._db = db
        self._tasks = db.collection(tables.TASKS)
        self._leases = db.collection(tables.LEASES)
        self._indexed_fields: set[str] = set()

    async def create(self, objective: str, *, id: str | None = None) -> str:
        """Create a ready task.

        Args:
            objective: A non-empty description of the task.
            id: The task's id, of at most 200 bytes. With it, the call is idempotent. The default is a new id.

        Returns:
            The task's id.

        Raises:
            IdempotencyConflictError: The task `id` exists with another objective.
        """
        id = generate_id(None, 0) if id is None else validate_name(id, "task's id", _MAX_TASK_ID_BYTES)
        counters = {"token": 0, "checkpoints": 0, "intents": 0, "uncertain": 0}
        task = {"objective": validate_text(objective, "objective"), "status": "ready", **counters}
        stored = await self._tasks.put_if_absent(id, task)
        if tables.validate_task(stored.record)["objective"] != objective:
            raise IdempotencyConflictError(f"The task {truncate_repr(id)} exists with another objective. Use a new id.")
        return id

    async def acquire(self, task_id: str, *, owner: str, ttl: Duration = 30) -> Ownership | None:
        """Become the owner of a ready task.

        Args:
            task_id: The task's id.
            owner: The name of the actor.
            ttl: The time until the lease expires, in seconds or as a `timedelta`.

        Returns:
            The ownership, or None if the task is already running.

        Raises:
            TaskStateError: The task is blocked, completed or cancelled.
        """

        async def check_available(tx: ReadingTransaction, task: Value) -> Value | None:
            require_status(task_id, task, "ready")
            lease = await tx.get(tables.LEASES, task_id)
            return None if lease and get_lease_owner(lease) else {}

        return await self._acquire(task_id, owner, ttl, check_available)

    async def claim(self, handoff: Handoff, *, owner: str, ttl: Duration = 30) -> Ownership:
        """Accept `handoff`, and return the ownership of its task. `owner` and `ttl` are as in `acquire`.

        Raises:
            StaleHandoffError: The handoff was already claimed, or the task has changed since the offer.
            TaskStateError: The handoff is for another actor.
        """
        if not isinstance(handoff, Handoff):
            raise InvalidRequestError(
                f"handoff must be a Handoff from `offer` or `offers`, not {truncate_repr(handoff)}."
            )

        async def check_offer(tx: ReadingTransaction, task: Value) -> Value:
            offer = task.get("offer")
            if not offer or offer["id"] != handoff.id:
                raise StaleHandoffError(
                    f"The task {truncate_repr(handoff.task_id)} was claimed or has changed since this offer. Read it "
                    "again."
                )
            if offer["to"] not in (None, owner):
                raise TaskStateError(
                    f"This handoff is for {truncate_repr(offer['to'])}, so {truncate_repr(owner)} cannot claim it."
                )
            return {"received": offer}

        ownership = await self._acquire(handoff.task_id, owner, ttl, check_offer)
        assert ownership is not None
        return ownership

    async def resume(self, task_id: str) -> Resumption:
        """Return the task, its last checkpoint and its uncertain intents, from one revision.

        Acquire the task first, so that no other actor changes it afterwards.
        """
        async with self._db.snapshot() as snapshot:
            task = await _read_task_view(snapshot, task_id)
            if task is None:
                raise tables.make_task_not_found_error(task_id)
            last = await snapshot.collection(tables.CHECKPOINTS).get(make_id(task_id, task.checkpoints))
            checkpoint = None if last is None else parse_checkpoint(last)
            intents = snapshot.collection(tables.UNCERTAIN).iterate(tables.make_task_filter(task_id), order_by="number")
            uncertain = [parse_intent(tables.UNCERTAIN, record) async for record in intents]
            pins = [item for item in checkpoint.evidence if isinstance(item, Pin)] if checkpoint else []
            return Resumption(
                task, checkpoint, uncertain, [pin for pin in pins if await _has_pin_changed(snapshot, pin)]
            )

    async def get(self, task_id: str) -> Task | None:
        """Return the task `task_id`, or None if it does not exist."""
        async with self._db.snapshot() as snapshot:
            return await _read_task_view(snapshot, task_id)

    async def tasks(self, status: TaskStatus) -> AsyncIterator[Task]:
        """Iterate over the tasks that have `status`, in id order."""
        if status not in _STATUSES:
            raise InvalidRequestError(f"status must be one of {', '.join(_STATUSES)}, not {truncate_repr(status)}.")
        await self._ensure_index("status")
        async for record in self._tasks.iterate({"status": "ready" if status == "running" else status}):
            # The task is reread, since it may have changed while the caller processed earlier ones.
            task = None
            with _skip_malformed_task():
                task = await self.get(record.id)
            if task and task.status == status:
                yield task

    async def offers(self, actor: str) -> AsyncIterator[Handoff]:
        """Iterate over the handoffs that `actor` can claim."""
        addressees = [validate_name(actor, "actor"), tables.ANYONE]
        await self._ensure_index("offered_to")
        async for record in self._tasks.iterate([("offered_to", "in", addressees)]):
            offer = None
            with _skip_malformed_task():
                offer = parse_task(record, None).offer
            if offer:
                yield offer

    async def checkpoints(self, task_id: str) -> AsyncIterator[Checkpoint]:
        """Iterate over the checkpoints of the task `task_id`, oldest first."""
        async for record in self._db.collection(tables.CHECKPOINTS).iterate(tables.make_task_filter(task_id)):
            yield parse_checkpoint(record)

    async def intent(self, task_id: str, key: str) -> Intent | None:
        """Return the task's intent `key`, whether settled or not, or None if it does not exist."""
        # Intents only move from the first collection to the second, so this order misses none.
        for name in (tables.UNCERTAIN, tables.SETTLED):
            if record := await self._db.collection(name).get(tables.make_intent_id(task_id, key)):
                return parse_intent(name, record)
        return None

    async def unblock(self, task_id: str) -> None:
        """Make a blocked task ready. Any other status raises `TaskStateError`."""
        await self._revoke_ownership(task_id, ("blocked",), {"status": "ready", "reason": None})

    async def cancel(self, task_id: str, reason: str | None = None) -> None:
        """Cancel a task, store `reason`, and revoke any owner's lease.

        Raises:
            TaskStateError: The task is already completed or cancelled.
        """
        reason = None if reason is None else validate_text(reason, "reason")
        await self._revoke_ownership(task_id, ("ready", "blocked"), {"status": "cancelled", "reason": reason})

    async def settle_cancelled(self, task_id: str, key: str, outcome: Any) -> None:
        """Record an outcome as `Ownership.settle` does, for a cancelled task, which cannot have an owner.

        Raises:
            TaskStateError: The task is not cancelled, or the intent already has an outcome.
            NotFoundError: The task has no intent `key`.
        """

        async def write(tx: ReadingTransaction) -> None:
            require_status(task_id, await read_task(tx, task_id), "cancelled")
            await tables.settle_intent(tx, task_id, key, outcome, None)

        await self._db.transact(write)

    async def delete_task(self, task_id: str) -> bool:
        """Delete a task in any status, with its checkpoints and intents, and return whether it existed.

        The owner's lease is lost at once. A long history takes several commits, so repeat the call if it was
        interrupted. Until then, a task that had not ended is cancelled.
        """
        return await delete_task(self._db, task_id)

    async def _acquire(self, task_id: str, owner: str, ttl: Duration, check: _AcquireCheck) -> Ownership | None:
        owner, ttl, holder = validate_name(owner, "owner"), to_seconds(ttl, "ttl"), uuid.uuid4().hex

        async def write_lease(tx: ReadingTransaction) -> int | None:
            task = await read_task(tx, task_id)
            if (changes := await check(tx, task)) is None:
                return None
            token: int = task["token"] + 1
            tx.put(tables.LEASES, task_id, {"owner": owner, "holder": holder}, ttl=ttl)
            update_task(tx, task_id, {"token": token, **changes})
            return token

        if (token := await self._db.transact(write_lease)) is None:
            return None
        record = await self._leases.get(task_id)
        if record is None or record.expires_at is None or record.value.get("holder") != holder:
            raise make_task_lost_error(task_id)
        return Ownership(self._db, Lease(task_id, owner, token, record.expires_at, ttl, self._db, self._leases, holder))

    async def _revoke_ownership(self, task_id: str, allowed_statuses: tuple[str, ...], changes: Value) -> None:
        async def write(tx: ReadingTransaction) -> None:
            require_status(task_id, await read_task(tx, task_id), *allowed_statuses)
            tx.delete(tables.LEASES, task_id, missing_ok=True)
            update_task(tx, task_id, {"token": Increment(1), **changes})

        await self._db.transact(write)

    async def _ensure_index(self, field: str) -> None:
        if field not in self._indexed_fields:
            with suppress(ReadOnlyError):  # A read-only handle scans instead.
                await self._tasks.create_index(field)
            self._indexed_fields.add(field)


@contextmanager
def _skip_malformed_task() -> Iterator[None]:
    try:
        yield
    except TaskStateError as error:
        _log.warning("A task is left out of a listing. %s", error)


async def _read_task_view(snapshot: Snapshot, task_id: str) -> Task | None:
    record = await snapshot.collection(tables.TASKS).get(task_id)
    return None if record is None else parse_task(record, await snapshot.collection(tables.LEASES).get(task_id))


async def _has_pin_changed(snapshot: Snapshot, pin: Pin) -> bool:
    record = await snapshot.collection(pin.collection).get(pin.id)
    return record is None or record.version != pin.version
