"""The public types of agent state, and their explicit mappings to stored fields."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from feltdb_async.api.results import Record
from feltdb_async.core.encoding.identifiers import format_record_name
from feltdb_async.core.encoding.values import Value
from feltdb_async.work.agents import tables
from feltdb_async.work.agents.errors import TaskStateError
from feltdb_async.work.leases import get_lease_owner

TaskStatus = Literal["ready", "running", "blocked", "completed", "cancelled"]


@dataclass(frozen=True, slots=True)
class Pin:
    """A reference to one version of a record in this store, used as evidence."""

    collection: str
    id: str
    version: int


type Evidence = Pin | str
"""A pinned record, or an external reference such as a URL."""


@dataclass(frozen=True, slots=True)
class Handoff:
    """An offer of a task, to the actor `to` or, if that is None, to anyone."""

    task_id: str
    id: str
    by: str
    to: str | None
    note: str | None


@dataclass(frozen=True, slots=True)
class Task:
    """A task at one revision."""

    id: str
    objective: str
    status: TaskStatus
    owner: str | None
    """Set while the task is running."""
    checkpoints: int
    """The number of the last checkpoint, or 0."""
    reason: str | None
    """Why it is blocked or cancelled."""
    result: Any
    offer: Handoff | None
    """The handoff that can be claimed now."""
    received: Handoff | None
    """The handoff that was last claimed."""


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """An immutable record of a task's progress."""

    number: int
    summary: str
    state: Any
    evidence: list[Evidence]
    by: str
    at: datetime


@dataclass(frozen=True, slots=True)
class Intent:
    """An external side effect that an owner was about to cause, and its outcome once that is known."""

    key: str
    details: Any
    by: str
    at: datetime
    settled_at: datetime | None
    """None while the intent is uncertain."""
    outcome: Any
    reconciled: bool
    """Whether the outcome was recorded under another lease than the intent, or under none."""


@dataclass(frozen=True, slots=True)
class Resumption:
    """The state that is needed to resume a task, from one revision."""

    task: Task
    checkpoint: Checkpoint | None
    """The last checkpoint, or None if there is none."""
    uncertain: list[Intent]
    """The intents without an outcome, oldest first."""
    changed_evidence: list[Pin]
    """The last checkpoint's pins whose records have since been changed or deleted."""


def serialize_pin(pin: Pin) -> Value:
    return {"collection": pin.collection, "id": pin.id, "version": pin.version}


def _parse_pin(stored: Value) -> Pin:
    return Pin(stored["collection"], stored["id"], stored["version"])


def serialize_handoff(handoff: Handoff) -> Value:
    return {"task_id": handoff.task_id, "id": handoff.id, "by": handoff.by, "to": handoff.to, "note": handoff.note}


def _parse_handoff(stored: Value) -> Handoff:
    return Handoff(stored["task_id"], stored["id"], stored["by"], stored["to"], stored["note"])


def parse_task(record: Record[Value], lease: Record[Value] | None) -> Task:
    task = tables.validate_task(record)
    owner = get_lease_owner(lease) if lease and task["status"] == "ready" else None
    return Task(
        id=record.id,
        objective=task["objective"],
        status="running" if owner else task["status"],
        owner=owner,
        checkpoints=task["checkpoints"],
        reason=task.get("reason"),
        result=task.get("result"),
        offer=_parse_handoff(task["offer"]) if task.get("offer") else None,
        received=_parse_handoff(task["received"]) if task.get("received") else None,
    )


def parse_checkpoint(record: Record[Value]) -> Checkpoint:
    value = record.value
    with _report_malformed(tables.CHECKPOINTS, record.id):
        evidence = [item if isinstance(item, str) else _parse_pin(item) for item in value["evidence"]]
        return Checkpoint(value["number"], value["summary"], value["state"], evidence, value["by"], value["at"])


def parse_intent(collection: str, record: Record[Value]) -> Intent:
    value = record.value
    with _report_malformed(collection, record.id):
        return Intent(
            key=value["key"],
            details=value["details"],
            by=value["by"],
            at=value["at"],
            settled_at=value.get("settled_at"),
            outcome=value.get("outcome"),
            reconciled=value.get("reconciled", False),
        )


@contextmanager
def _report_malformed(collection: str, id: str) -> Iterator[None]:
    """Raise `TaskStateError` for a malformed record. Skipping it could make an agent repeat a side effect."""
    try:
        yield
    except (KeyError, TypeError) as error:
        raise TaskStateError(
            f"The record {format_record_name(collection, id)} is malformed ({error!r}). Remove its task with "
            "`delete_task`."
        ) from None
