"""The records that a client stores in addition to its rows.

Invariant: a row with queued mutations has a `PENDING` record with the server's latest copy of it. The local row always
equals that copy with the queued mutations applied, so a revert never restores a stale value.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Final, Literal, Self

from feltdb_async.core.encoding.identifiers import SystemName, UnloggedName
from feltdb_async.core.encoding.msgpack_codec import pack
from feltdb_async.core.encoding.sort_keys import MICROSECOND, encode_sort_key
from feltdb_async.core.encoding.values import Value
from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.transaction.change_index import make_tracked_id
from feltdb_async.core.transaction.procedure import ProcedureContext, RecordName
from feltdb_async.errors import InvalidRequestError
from feltdb_async.sync.protocol import DEFAULT_VERDICT_TTL, Mutation, apply_mutation
from feltdb_async.sync.tables import Table

BlockReason = Literal["reset_required", "identity_changed"]

_CLIENT: Final = SystemName("_felt.sync.client")
STATE: Final[RecordName] = (_CLIENT, "state")
"""The stored form of `ClientState`."""
WRITER: Final[RecordName] = (_CLIENT, "writer")
"""Updated by each local write: the `last` entry number, the outbox `depth`, and the hybrid clock `hlc`."""
OUTBOX: Final = UnloggedName("_felt.sync.outbox")
"""By number: `mutations`, whether they are `atomic`, and for each the `previous` entry on its row."""
PENDING: Final = UnloggedName("_felt.sync.pending")
"""By row: the server's copy as `base`, the `count` of queued mutations, and the `last` entry with one.

`gone` is true if the server deleted the row. `doubtful` is true if the base came from a pull and may already include
queued mutations, because a reply was lost or this store was restored from a backup. In that case, `unconfirmed` lists
the applied mutations, which are replayed on the base until the next pull.
"""
UNPULLED: Final = UnloggedName("_felt.sync.unpulled")
"""By number: the `rows` that a push, and no pull yet, has shown to be on the server.

The server may send no tombstone for them. If the next pull does not contain them, they are deleted locally.
"""
DISPLACED: Final = UnloggedName("_felt.sync.displaced")
"""By number: a `row`, and the `columns` of the server's copy that the reply to a push replaced or removed.

They are kept until the next pull shows whether the server was restored, in which case they may be the last copy.
"""
PAGES: Final = UnloggedName("_felt.sync.pages")
REJECTIONS: Final = SystemName("_felt.sync.rejections")
OVERWRITTEN: Final = SystemName("_felt.sync.overwritten")


# The stored key of each attribute of `ClientState`. The keys are part of the storage format.
_STORED_KEYS: Final = {
    "client_id": "client_id",
    "user": "user",
    "schema_version": "schema_version",
    "buckets": "buckets",
    "tables": "tables",
    "block_reason": "blocked",
    "watermark": "watermark",
    "last_pinned_id": "pinned",
    "applied_at_us": "applied_at",
    "verdict_ttl_us": "verdict_ttl_us",
    "reconciled_batch_count": "settled",
    "unpulled_count": "unpulled",
    "displaced_count": "displaced",
    "recently_applied_ids": "recently_applied",
    "unconfirmed_rows": "unconfirmed_rows",
    "cursor": "cursor",
    "needs_reload": "reload",
    "page_cursor": "page_cursor",
    "staged_page_count": "pages",
    "staged_bytes": "staged_bytes",
    "rollback_reasons": "rolled_back",
    "needs_upload_check": "verify_uploads",
    "pull_generation": "pulls",
    "active_tables": "active",
}
_ATTRIBUTES: Final = {key: attribute for attribute, key in _STORED_KEYS.items()}


@dataclass(slots=True)
class ClientState:
    """A mutable copy of the `STATE` record.

    The copy is shallow: assign a new list or dict to an attribute instead of changing it in place.
    """

    client_id: str
    user: str | None = None
    """The user that the store first synced as."""
    schema_version: int = 0
    buckets: Value = field(default_factory=dict)
    """The selected value, or list of values, of each bucket column."""
    tables: dict[str, str | None] = field(default_factory=dict)
    """The bucket column of every synced table in the store."""
    block_reason: BlockReason | None = None
    watermark: str | None = None
    """The id of the last mutation that the server applied."""
    last_pinned_id: str | None = None
    """The last outbox entry of the batches that must be resent unchanged."""
    applied_at_us: int | None = None
    """When `watermark` last advanced, or None if a pull has completed since."""
    verdict_ttl_us: int | None = None
    """The server's `verdict_ttl`, or None for the default."""
    reconciled_batch_count: int = 0
    """Detects a page that was requested before the latest reconciliation."""
    unpulled_count: int = 0
    """The number of records in `UNPULLED`."""
    displaced_count: int = 0
    """The number of records in `DISPLACED`."""
    recently_applied_ids: list[str] = field(default_factory=list)
    """This client's latest mutations in tables with a journal. Their overwrites are not reported."""
    unconfirmed_rows: list[RecordName] = field(default_factory=list)
    """The rows whose `PENDING` record has `unconfirmed` mutations."""
    cursor: str = "0"
    """The cursor of the last completed pull."""
    needs_reload: bool = False
    page_cursor: str | None = None
    """The cursor of the last staged page."""
    staged_page_count: int = 0
    staged_bytes: int = 0
    """What the staged pages count toward `max_pull_bytes`."""
    rollback_reasons: dict[str, str] = field(default_factory=dict)
    """By table: why the server may have lost rows, until a reload has journaled them."""
    needs_upload_check: bool = False
    """Whether the server may have lost blobs."""
    pull_generation: int = 0
    """Incremented by each change to the pull state. Detects a stale reply."""
    active_tables: dict[str, str | None] | None = None
    """The part of `tables` that the client was last opened with, or None before the first open."""
    legacy_fields: Value = field(default_factory=dict)
    """The stored keys without an attribute. Those of engine format 2 remain here until the upgrade completes."""

    @classmethod
    def from_value(cls, value: Value) -> Self:
        """Decode the `STATE` record. A key that an older format lacks gets its default."""
        state = cls(value["client_id"])
        for key, item in value.items():
            if attribute := _ATTRIBUTES.get(key):
                setattr(state, attribute, item)
            else:
                state.legacy_fields[key] = item
        return state

    def to_value(self) -> Value:
        value = {key: getattr(self, attribute) for attribute, key in _STORED_KEYS.items()}
        if self.active_tables is None:
            del value["active"]
        return value | self.legacy_fields

    @classmethod
    def load(cls, context: ProcedureContext) -> Self:
        """Return the state in a procedure that has loaded `STATE`."""
        return cls.from_value(load_value(context, STATE))

    def store(self, context: ProcedureContext) -> None:
        context.put(STATE, self.to_value())

    def get_verdict_ttl_us(self) -> int:
        return self.verdict_ttl_us or DEFAULT_VERDICT_TTL // MICROSECOND

    def is_pinned(self, entry_id: str) -> bool:
        return self.last_pinned_id is not None and entry_id <= self.last_pinned_id


def make_outbox_id(number: int) -> str:
    return f"{number:016x}"


def get_pending_name(row: RecordName) -> RecordName:
    return PENDING, make_tracked_id(*row)


def get_row_name(mutation: Mutation) -> RecordName:
    return mutation["table"], mutation["pk"]


def load_value(context: ProcedureContext, name: RecordName) -> Value:
    value = context.get(name)
    assert value is not None
    return value


def is_same(value: Any, other: Any) -> bool:
    """Compare two values strictly. Unlike `==`, this distinguishes 1 from True."""
    return value is other or (value == other and pack(value) == pack(other))


def list_bucket_values(selection: Any) -> list[Any]:
    """Return the values of a bucket column that `selection` pulls: the items of a list, or else itself."""
    return selection if type(selection) is list else [selection]


def is_in_bucket(table: Table, buckets: dict[str, Any], row: Value) -> bool:
    column = table.bucket
    if column is None or column not in buckets or column not in row:
        return True
    cell, values = row[column], list_bucket_values(buckets[column])
    return cell in values if type(cell) is str else encode_sort_key(cell) in map(encode_sort_key, values)


def get_server_copy(pending: Value) -> Value | None:
    """Return the server's last known value of a row, from its `pending` record."""
    return replay_mutations(pending["base"], pending.get("gone", False), pending.get("unconfirmed", ()))


def find_changed_columns(row: Value, other: Value | None) -> Value:
    """Return the columns of `row` that `other` lacks, or has with another value."""
    other = other or {}
    return {name: cell for name, cell in row.items() if name not in other or not is_same(cell, other[name])}


def replay_mutations(base: Value | None, is_deleted: bool, mutations: Iterable[Mutation]) -> Value | None:
    """Return `base` after `mutations`. If `is_deleted`, only deletes apply."""
    row = base
    for mutation in mutations:
        if mutation["op"] == "delete" or not is_deleted:
            try:
                row = apply_mutation(row, mutation)
            except InvalidRequestError:
                continue  # The server will reject it, and until then it must not block a pull.
    return row


def rebuild_row(context: ProcedureContext, row: RecordName, pending: Value) -> ReadPlan[None]:
    """Store the `pending` record, and set the local `row` to its base with the queued mutations applied."""
    queued: list[Mutation] = []
    number = pending["last"] if pending["count"] else None
    while number is not None:
        yield from context.load([(OUTBOX, make_outbox_id(number))])
        entry = context.get((OUTBOX, make_outbox_id(number)))
        if entry is None:
            break
        row_mutations = [
            pair for pair in zip(entry["mutations"], entry["previous"], strict=True) if get_row_name(pair[0]) == row
        ]
        queued += reversed([mutation for mutation, _ in row_mutations])
        number = row_mutations[0][1]
    unconfirmed = pending.get("unconfirmed", [])
    context.put(get_pending_name(row), pending if pending["count"] or unconfirmed else None)
    value = replay_mutations(pending["base"], pending.get("gone", False), [*unconfirmed, *reversed(queued)])
    yield from context.load([row])
    if not is_same(value, context.get(row)):
        context.put(row, value)
