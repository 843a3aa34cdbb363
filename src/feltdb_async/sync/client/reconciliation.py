"""Reconciles a pushed batch with its verdicts.

Invariant: one commit reverts the rejected mutations, journals them, and removes the batch from the outbox.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Final

from feltdb_async.core.encoding.values import Value
from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.transaction.procedure import ProcedureContext, RecordName
from feltdb_async.sync.client.delivery import DELIVERY, Delivery
from feltdb_async.sync.client.events import SyncEvent
from feltdb_async.sync.client.journals import RejectionKind, record_rejection
from feltdb_async.sync.client.outbox import OutboxBatch, is_first_entry, list_adjacent_entries
from feltdb_async.sync.client.pull import require_reload
from feltdb_async.sync.client.state import (
    DISPLACED,
    OUTBOX,
    STATE,
    UNPULLED,
    WRITER,
    ClientState,
    find_changed_columns,
    get_pending_name,
    get_row_name,
    get_server_copy,
    is_in_bucket,
    is_same,
    load_value,
    make_outbox_id,
    rebuild_row,
    replay_mutations,
)
from feltdb_async.sync.protocol import SERVER_RESTORED, Message, Mutation
from feltdb_async.sync.tables import Table

_MAX_RECENT_IDS: Final = 1000


@dataclass(frozen=True, slots=True)
class PushBatch:
    """A pinned batch of the outbox, sent as one request."""

    outbox_batch: OutboxBatch
    state: ClientState
    """The state when the batch was pinned."""

    @property
    def first_id(self) -> str:
        return self.outbox_batch.entry_ids[0]

    @property
    def last_id(self) -> str:
        return self.outbox_batch.entry_ids[-1]

    def with_reply_watermark(self, reply: Message) -> PushBatch:
        """Return a copy with the watermark that reconciling `reply`, the previous batch's reply, will store."""
        applied = (item["mutation_id"] for item in reversed(reply["verdicts"]) if item["verdict"] == "applied")
        return replace(self, state=replace(self.state, watermark=next(applied, self.state.watermark)))


class ReconcileProcedure:
    """A commit procedure. If `reply` is None, the mutations become dead letters with `dead_letter_reason`."""

    def __init__(
        self, push_batch: PushBatch, tables: dict[str, Table], reply: Message | None, dead_letter_reason: str = ""
    ) -> None:
        self._push_batch = push_batch
        self._tables = tables
        self._reply = reply
        self._dead_letter_reason = dead_letter_reason
        self.events: list[SyncEvent] = []

    def __call__(self, context: ProcedureContext) -> ReadPlan[None]:
        push_batch, self._context, self.events = self._push_batch, context, []
        self._rows = [*map(get_row_name, push_batch.outbox_batch.mutations)]
        names = {row: get_pending_name(row) for row in self._rows}
        yield from context.load([STATE, WRITER, DELIVERY, *list_adjacent_entries(push_batch.first_id), *names.values()])
        self._state = state = ClientState.load(context)
        is_stale = (
            state.client_id != push_batch.state.client_id or state.pull_generation != push_batch.state.pull_generation
        )
        if is_stale or not state.is_pinned(push_batch.last_id) or not is_first_entry(context, push_batch.first_id):
            return  # Another process changed the state first. If the batch is still queued, resending it is safe.
        # Once a pull has ended, its cursor covers the watermark, whose verdict may simply have expired.
        if self._reply and self._reply.get("last_mutation_unknown") and state.applied_at_us is not None:
            require_reload(context, state, SERVER_RESTORED)

        self._pending = pending_records = {row: context.copy_value(name) for row, name in names.items()}
        self._stale_rows: set[RecordName] = set()
        """The rows whose local value may differ from the result on the server."""
        rows_without_base = [row for row, pending in pending_records.items() if pending["base"] is None]
        yield from self._apply_verdicts()
        if unpulled_rows := [row for row in rows_without_base if pending_records[row]["base"] is not None]:
            context.put((UNPULLED, make_outbox_id(state.unpulled_count)), {"rows": unpulled_rows})
            state.unpulled_count += 1
        for id in push_batch.outbox_batch.entry_ids:
            context.put((OUTBOX, id), None)
        for row in self._rows:
            pending_records[row]["count"] -= 1
        yield from context.load(self._stale_rows)
        for row, pending in pending_records.items():
            base, table = pending["base"], self._tables.get(row[0])
            if base is not None and table and not is_in_bucket(table, state.buckets, base):
                self._record_displaced(row, get_server_copy(pending), None)
                pending["base"], pending["gone"] = None, True  # No pull would keep it up to date.
            if row in self._stale_rows or pending.get("gone") or "unconfirmed" in pending:
                yield from rebuild_row(context, row, pending)
            else:
                context.put(names[row], pending if pending["count"] else None)

        writer, delivery = load_value(context, WRITER), Delivery.from_value(context.get(DELIVERY))
        context.put(WRITER, {**writer, "depth": writer["depth"] - len(self._rows)})
        delivery.remove_reconciled(push_batch.last_id)
        delivery.store(context)
        if state.last_pinned_id == push_batch.last_id:
            state.last_pinned_id = None
        state.reconciled_batch_count += 1
        state.store(context)
        self.events.append(SyncEvent("LOCAL_CHANGED"))

    def _apply_verdicts(self) -> ReadPlan[None]:
        mutations = self._push_batch.outbox_batch.mutations
        if self._reply is None or self._reply.get("batch"):
            self._stale_rows.update(self._pending)
            for pending in self._pending.values():
                if get_server_copy(pending) is None:  # Later updates of a reverted insert must not form a partial row.
                    pending["gone"] = True
        if self._reply is None:
            for mutation in mutations:
                yield from self._record_rejection(mutation, "DEAD_LETTER", self._dead_letter_reason)
        elif abort := self._reply.get("batch"):
            offender = next(item for item in mutations if item["mutation_id"] == abort["offender_mutation_id"])
            yield from self._reject(offender, "BATCH_ABORTED", abort, mutations)
        else:
            journaled, journal_tables = [], {name for name, table in self._tables.items() if table.journal}
            for mutation, row, verdict in zip(mutations, self._rows, self._reply["verdicts"], strict=True):
                if verdict["verdict"] == "rejected":
                    is_superseded = verdict["reason"] == "SUPERSEDED"
                    yield from self._reject(mutation, "SUPERSEDED" if is_superseded else "REJECTED", verdict)
                    continue
                self._accept(mutation, row, verdict.get("server_row"))
                self._state.watermark, self._state.applied_at_us = mutation["mutation_id"], self._context.now_us
                if row[0] in journal_tables:
                    journaled.append(mutation["mutation_id"])
            self._state.recently_applied_ids = (self._state.recently_applied_ids + journaled)[-_MAX_RECENT_IDS:]

    def _reject(
        self, mutation: Mutation, kind: RejectionKind, verdict: Message, batch: Sequence[Mutation] = ()
    ) -> ReadPlan[None]:
        row, server_row = get_row_name(mutation), verdict.get("server_row")
        self._set_server_copy(row, server_row, get_server_copy(self._pending[row]))
        return self._record_rejection(mutation, kind, verdict["reason"], server_row, batch)

    def _accept(self, mutation: Mutation, row: RecordName, server_row: Value | None) -> None:
        pending = self._pending[row]
        if server_row is None and (pending.get("doubtful") or "unconfirmed" in pending):
            if "unconfirmed" not in pending:
                self._state.unconfirmed_rows = [*self._state.unconfirmed_rows, row]
            pending["unconfirmed"] = [*pending.get("unconfirmed", ()), mutation]
            return
        expected = replay_mutations(pending["base"], False, [*pending.get("unconfirmed", ()), mutation])
        if server_row is not None and (not is_same(server_row, expected) or "unconfirmed" in pending):
            self._set_server_copy(row, server_row, expected)
        elif server_row is None and pending.get("gone") and mutation["op"] == "update":
            # The row is outside the client's buckets, and this mutation alone would make a partial row of it.
            self._record_displaced(row, expected, None)
        else:
            if pending.pop("gone", None):
                self._stale_rows.add(row)
            pending["base"] = expected

    def _set_server_copy(self, row: RecordName, server_row: Value | None, expected: Value | None) -> None:
        """Make `server_row` the server's copy of `row`, in place of `expected`."""
        self._record_displaced(row, expected, server_row)
        pending = self._pending[row]
        pending["base"], pending["gone"] = server_row, server_row is None
        pending.pop("unconfirmed", None)
        self._stale_rows.add(row)

    def _record_displaced(self, row: RecordName, old: Value | None, new: Value | None) -> None:
        if old and (columns := find_changed_columns(old, new)):
            self._context.put(
                (DISPLACED, make_outbox_id(self._state.displaced_count)), {"row": row, "columns": columns}
            )
            self._state.displaced_count += 1

    def _record_rejection(
        self,
        mutation: Mutation,
        kind: RejectionKind,
        reason: str,
        server_row: Value | None = None,
        batch: Sequence[Mutation] = (),
    ) -> ReadPlan[None]:
        event = yield from record_rejection(self._context, self._tables, mutation, kind, reason, server_row, batch)
        self.events.append(event)
