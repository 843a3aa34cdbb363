"""The records that store agent state.

Every change reads and writes the task's record in one `transact`, which serializes the changes to a task. The status
"running" is never stored: it is a ready task whose lease record has not expired, so a crash needs no cleanup. An intent
moves from `UNCERTAIN` to `SETTLED` with its outcome, so resuming reads no history.
"""

from typing import Any, Final

from feltdb_async.api.results import Record
from feltdb_async.api.serializable import ReadingTransaction
from feltdb_async.core.encoding.identifiers import SystemName, encode_name, make_id, make_id_prefix
from feltdb_async.core.encoding.values import Value, encode, truncate_repr
from feltdb_async.core.query.predicates import Where
from feltdb_async.core.transaction.merge import CommitTime, Increment
from feltdb_async.errors import InvalidRequestError, NotFoundError
from feltdb_async.limits import MAX_ID_BYTES
from feltdb_async.work.agents.errors import TaskStateError

TASKS: Final = SystemName("_felt.agent.tasks")
LEASES: Final = SystemName("_felt.agent.leases")
CHECKPOINTS: Final = SystemName("_felt.agent.checkpoints")
UNCERTAIN: Final = SystemName("_felt.agent.uncertain")
SETTLED: Final = SystemName("_felt.agent.settled")

ANYONE: Final = ""
"""The `offered_to` of an open offer. No actor has an empty name."""

_STORED_STATUSES: Final = ("ready", "blocked", "completed", "cancelled")
_COUNTERS: Final = ("token", "checkpoints", "intents", "uncertain")
_HANDOFF_FIELDS: Final = {"task_id", "id", "by", "to", "note"}


def validate_name(name: str, parameter_name: str, limit: int = MAX_ID_BYTES) -> str:
    return encode_name(name, parameter_name, limit).decode()


def validate_text(text: str, parameter_name: str) -> str:
    if not isinstance(text, str) or not text:
        raise InvalidRequestError(f"The {parameter_name} must be a non-empty string, not {truncate_repr(text)}.")
    return text


def validate_data(item: Any, parameter_name: str) -> Any:
    """Return `item` if it is a storable value. As a field of `changes`, an `Increment` would otherwise be applied."""
    encode(item, parameter_name)
    return item


def make_intent_id(task_id: str, key: str) -> str:
    return make_id(task_id, validate_name(key, "intent's key"))


def make_task_filter(task_id: str) -> Where:
    """Return the filter that matches every id from `make_id(task_id, ...)`."""
    return [("$id", "starts_with", make_id_prefix(task_id))]


def make_task_not_found_error(task_id: str) -> NotFoundError:
    return NotFoundError(f"There is no task {truncate_repr(task_id)}. Create it first.")


async def read_task(tx: ReadingTransaction, task_id: str) -> Value:
    record = await tx.get(TASKS, task_id)
    if record is None:
        raise make_task_not_found_error(task_id)
    return validate_task(record)


def validate_task(record: Record[Value]) -> Value:
    """Return the task's value. Any client with the agents scope may have written it."""
    task = record.value
    is_valid_by_field = {
        "objective": type(task.get("objective")) is str,
        "status": task.get("status") in _STORED_STATUSES,
        **{name: type(task.get(name)) is int and 0 <= task[name] < 2**63 for name in _COUNTERS},
        **{name: _is_optional_handoff(task.get(name)) for name in ("offer", "received")},
    }
    for name, is_valid in is_valid_by_field.items():
        if not is_valid:
            raise TaskStateError(
                f"The record of the task {truncate_repr(record.id)} is malformed: its field {name!r} is "
                f"{truncate_repr(task[name]) if name in task else 'missing'}. Remove it with `delete_task`."
            )
    return task


def _is_optional_handoff(handoff: object) -> bool:
    return handoff is None or (type(handoff) is dict and handoff.keys() == _HANDOFF_FIELDS)


def require_status(task_id: str, task: Value, *allowed_statuses: str) -> None:
    if task["status"] not in allowed_statuses:
        advice = {"blocked": "Unblock it first.", "ready": "Use `acquire` to work on it."}
        status = "ready or running" if task["status"] == "ready" else task["status"]
        raise TaskStateError(
            f"The task {truncate_repr(task_id)} is {status}. {advice.get(task['status'], 'That is final.')}"
        )


def update_task(tx: ReadingTransaction, task_id: str, changes: Value) -> None:
    """Stage `changes` to a task, and withdraw any open offer."""
    tx.update(TASKS, task_id, {"offer": None, "offered_to": None, **changes})


async def settle_intent(tx: ReadingTransaction, task_id: str, key: str, outcome: Any, token: int | None) -> None:
    id = make_intent_id(task_id, key)
    intent = await tx.get(UNCERTAIN, id)
    if intent is None:
        if await tx.get(SETTLED, id):
            raise TaskStateError(f"The intent {truncate_repr(key)} has an outcome already. Read it with `intent`.")
        raise NotFoundError(
            f"The task {truncate_repr(task_id)} has no intent {truncate_repr(key)}. Record it with `intend` first."
        )
    settlement = {"outcome": validate_data(outcome, "outcome"), "reconciled": intent.value.get("token") != token}
    tx.delete(UNCERTAIN, id)
    tx.upsert(SETTLED, id, {**intent.value, **settlement, "settled_at": CommitTime()})
    update_task(tx, task_id, {"uncertain": Increment(-1)})
