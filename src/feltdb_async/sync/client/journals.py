"""The journals of rejected and overwritten values, and the other records that a client reports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from feltdb_async.api.results import Record
from feltdb_async.core.encoding.times import to_datetime
from feltdb_async.core.encoding.values import Value
from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.transaction.procedure import ProcedureContext
from feltdb_async.sync.blob_references import list_referenced_blobs
from feltdb_async.sync.client.attachment_links import retain_for_rejection
from feltdb_async.sync.client.events import SyncEvent
from feltdb_async.sync.client.state import REJECTIONS, BlockReason
from feltdb_async.sync.protocol import Mutation
from feltdb_async.sync.tables import Table

RejectionKind = Literal["REJECTED", "SUPERSEDED", "BATCH_ABORTED", "DEAD_LETTER", "UPLOAD_REJECTED", "ROLLED_BACK"]


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """The cursor of the last completed pull, and whether the client is blocked."""

    cursor: str
    schema_version: int
    soft_blocked: bool
    soft_block_reason: BlockReason | None


@dataclass(frozen=True, slots=True)
class Rejection:
    """Values that the server rejected or lost. They are kept so that the application can submit them again."""

    mutation_id: str
    table: str
    pk: str
    kind: RejectionKind
    reason: str
    """`OUTCOME_UNKNOWN` marks a dead letter that once got no reply, so the server may have applied it."""
    op: str
    columns: Value
    transforms: Value
    server_row: Value | None
    batch: list[Mutation]
    """All the members of an aborted batch."""
    at: datetime
    dismissed: bool


@dataclass(frozen=True, slots=True)
class Overwrite:
    """A value that another client's write replaced."""

    id: str
    table: str
    pk: str
    column: str
    loser_value: Any
    winner_mutation_id: str
    conflict_mode: str
    at: datetime
    dismissed: bool


def parse_rejection(record: Record[Value]) -> Rejection:
    """Decode a record of `REJECTIONS`."""
    entry, mutation = record.value, record.value["mutation"]
    return Rejection(
        mutation_id=mutation["mutation_id"],
        table=mutation["table"],
        pk=mutation["pk"],
        kind=entry["kind"],
        reason=entry["reason"],
        op=mutation["op"],
        columns=mutation["columns"],
        transforms=mutation.get("transforms", {}),
        server_row=entry["server_row"],
        batch=entry["batch"],
        at=entry["at"],
        dismissed=entry["dismissed"],
    )


def parse_overwrite(record: Record[Value]) -> Overwrite:
    """Decode a record of `OVERWRITTEN`."""
    entry = record.value
    return Overwrite(
        id=record.id,
        table=entry["table"],
        pk=entry["pk"],
        column=entry["column"],
        loser_value=entry["loser_value"],
        winner_mutation_id=entry["winner_mutation_id"],
        conflict_mode=entry["conflict_mode"],
        at=entry["at"],
        dismissed=entry["dismissed"],
    )


def record_rejection(
    context: ProcedureContext,
    tables: Mapping[str, Table],
    mutation: Mutation,
    kind: RejectionKind,
    reason: str,
    server_row: Value | None = None,
    batch: Sequence[Mutation] = (),
) -> ReadPlan[SyncEvent]:
    """Add a journal entry for `mutation`, and return the event to emit after the commit.

    The entry retains the blobs that its values reference until it is dismissed.
    """
    mutation_id = mutation["mutation_id"]
    entry = {"mutation": mutation, "batch": list(batch), "kind": kind, "reason": reason, "server_row": server_row}
    context.put((REJECTIONS, mutation_id), {**entry, "at": to_datetime(context.now_us), "dismissed": False})
    for member in batch or [mutation]:
        if table := tables.get(member["table"]):
            for cell, hash in list_referenced_blobs(table, member["pk"], member["columns"]):
                yield from retain_for_rejection(context, cell, hash, mutation_id)
    return SyncEvent(kind if kind in ("BATCH_ABORTED", "DEAD_LETTER") else "MUTATION_REJECTED", mutation_id, reason)
