"""The writes of a task's owner. Each validates the task's token, status and lease in its own transaction."""

import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import anyio

from feltdb_async.api.database import Database
from feltdb_async.api.serializable import ReadingTransaction
from feltdb_async.core.arguments import collect_items
from feltdb_async.core.encoding.identifiers import make_id
from feltdb_async.core.encoding.values import Value, truncate_repr
from feltdb_async.core.transaction.merge import CommitTime, Increment
from feltdb_async.errors import InvalidRequestError, LeaseLostError
from feltdb_async.limits import MAX_ARGUMENT_ITEMS
from feltdb_async.work.agents import tables
from feltdb_async.work.agents.errors import TaskStateError, UncertainIntentsError
from feltdb_async.work.agents.tables import update_task, validate_data, validate_name, validate_text
from feltdb_async.work.agents.views import Evidence, Handoff, Pin, serialize_handoff, serialize_pin
from feltdb_async.work.errors import make_lease_lost_error
from feltdb_async.work.leases import Lease, renew_periodically
from feltdb_async.work.waiting import run_in_background, shield_release


class Ownership:
    """One actor's ownership of a task. Get one from `AgentState.acquire` or `AgentState.claim`.

    Each write raises `LeaseLostError` once the lease has expired or passed to another owner, and `TaskStateError` if
    the task is blocked or completed.
    """

    def __init__(self, db: Database, lease: Lease) -> None:
        self._db = db
        self.task_id = lease.name
        self.lease = lease
        """The lease on the task. Renew it, or pass it to `tx.require_lease` to guard your own writes."""

    async def checkpoint(
        self, number: int, summary: str, state: Any = None, *, evidence: Iterable[Evidence] = ()
    ) -> None:
        """Save an immutable checkpoint.

        Args:
            number: The previous checkpoint's number plus 1. The first is 1.
            summary: A non-empty description of the progress.
            state: Any storable value that is needed to resume.
            evidence: Pinned records, and external references as text.

        Raises:
            TaskStateError: `number` is not the next number.
            ConditionalConflictError: A pinned record no longer has its version.
        """
        if type(number) is not int:
            raise InvalidRequestError(f"A checkpoint's number must be an integer, not {truncate_repr(number)}.")
        items = _validate_evidence(evidence)
        checkpoint = {
            "number": number,
            "summary": validate_text(summary, "summary"),
            "state": validate_data(state, "state"),
        }
        checkpoint["evidence"] = [serialize_pin(item) if isinstance(item, Pin) else item for item in items]

        async def write(tx: ReadingTransaction, task: Value) -> None:
            if number != task["checkpoints"] + 1:
                raise TaskStateError(
                    f"The next checkpoint of {truncate_repr(self.task_id)} is {task['checkpoints'] + 1}, not "
                    f"{truncate_repr(number)}. Read the last one with `resume`."
                )
            for item in items:
                if isinstance(item, Pin):
                    tx.require(item.collection, item.id, version=item.version)
            tx.upsert(tables.CHECKPOINTS, make_id(self.task_id, number), checkpoint | self._make_audit_fields())
            update_task(tx, self.task_id, {"checkpoints": number})

        await self._write(write)

    async def intend(self, key: str, details: Any = None) -> None:
        """Record an intent before causing an external side effect.

        Args:
            key: Identifies the intent within the task.
            details: Any storable value that describes the effect.

        Raises:
            TaskStateError: The task has already used `key`.
        """
        id = tables.make_intent_id(self.task_id, key)
        intent = {"key": key, "details": validate_data(details, "details"), "token": self.lease.token}

        async def write(tx: ReadingTransaction, task: Value) -> None:
            if await tx.get(tables.UNCERTAIN, id) or await tx.get(tables.SETTLED, id):
                raise TaskStateError(
                    f"The intent {truncate_repr(key)} is recorded already, so its effect may have happened. "
                    "Read it with `intent`, and use a new key for another attempt."
                )
            number = task["intents"] + 1
            tx.upsert(tables.UNCERTAIN, id, {**intent, **self._make_audit_fields(), "number": number})
            update_task(tx, self.task_id, {"intents": number, "uncertain": Increment(1)})

        await self._write(write)

    async def settle(self, key: str, outcome: Any) -> None:
        """Record the `outcome` of the intent `key`, which may be an earlier owner's.

        Raises:
            NotFoundError: The task has no such intent.
            TaskStateError: The intent already has an outcome.
        """
        await self._write(lambda tx, task: tables.settle_intent(tx, self.task_id, key, outcome, self.lease.token))

    async def offer(self, *, to: str | None = None, note: str | None = None) -> Handoff:
        """Offer the task to another actor. You remain its owner until the offer is claimed.

        Args:
            to: The only actor that may claim it. By default, any actor may.
            note: A message for the next owner.

        Returns:
            The handoff to pass to `AgentState.claim`.
        """
        to = None if to is None else validate_name(to, "actor")
        note = None if note is None else validate_text(note, "note")
        handoff = Handoff(self.task_id, uuid.uuid4().hex, self.lease.owner, to, note)
        await self._update_task({"offer": serialize_handoff(handoff), "offered_to": to or tables.ANYONE})
        return handoff

    async def block(self, reason: str) -> None:
        """Mark the task as blocked for `reason`, until `AgentState.unblock` is called."""
        await self._update_task({"status": "blocked", "reason": validate_text(reason, "reason")})

    async def complete(self, result: Any = None) -> None:
        """Mark the task as completed, and store `result`.

        Raises:
            UncertainIntentsError: An intent has no outcome.
        """

        async def write(tx: ReadingTransaction, task: Value) -> None:
            if task["uncertain"]:
                raise UncertainIntentsError(
                    f"The task {truncate_repr(self.task_id)} has intents without an outcome: {task['uncertain']}. "
                    "List them with `resume`, find out what happened, and `settle` each."
                )
            update_task(tx, self.task_id, {"status": "completed", "result": validate_data(result, "result")})

        await self._write(write)

    async def release(self) -> bool:
        """Release the lease, and return whether it was still held. An offer stays open."""
        return await self.lease.release()

    @asynccontextmanager
    async def hold(self) -> AsyncIterator[None]:
        """Renew the lease during the `async with` block, and then release it.

        Raises:
            LeaseLostError: The lease was lost, and the block was cancelled.
        """
        try:
            requested_at = anyio.current_time()
            await self.lease.renew()
            async with run_in_background(partial(renew_periodically, self.lease, requested_at)):
                yield
        finally:
            with shield_release():
                await self.release()

    def _make_audit_fields(self) -> Value:
        return {"by": self.lease.owner, "at": CommitTime()}

    async def _update_task(self, changes: Value) -> None:
        async def write(tx: ReadingTransaction, task: Value) -> None:
            update_task(tx, self.task_id, changes)

        await self._write(write)

    async def _write(self, write: Callable[[ReadingTransaction, Value], Awaitable[None]]) -> None:
        async def write_if_owner(tx: ReadingTransaction) -> None:
            record = await tx.get(tables.TASKS, self.task_id)
            if record is None or (task := tables.validate_task(record))["token"] != self.lease.token:
                raise make_task_lost_error(self.task_id)
            tables.require_status(self.task_id, task, "ready")
            tx.require_lease(self.lease)
            await write(tx, task)

        try:
            await self._db.transact(write_if_owner)
        except LeaseLostError:
            raise make_task_lost_error(self.task_id) from None


def make_task_lost_error(task_id: str) -> LeaseLostError:
    return make_lease_lost_error(f"The lease on the task {truncate_repr(task_id)}", tables.LEASES, task_id)


def _validate_evidence(evidence: Iterable[Evidence]) -> list[Evidence]:
    items = collect_items(evidence, "evidence", MAX_ARGUMENT_ITEMS)
    if all(isinstance(item, Pin | str) for item in items):
        return items
    raise InvalidRequestError(f"evidence must be a list of `Pin` objects and strings, not {truncate_repr(evidence)}.")
