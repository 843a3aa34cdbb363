"""Stages the pages of a pull in a reserved collection, and applies them once the last has arrived.

Invariant: one commit applies the whole pull, so that no handle on the store sees a part of it. That commit holds every
row in memory, which `max_pull_bytes` bounds.
"""

import uuid
from collections.abc import AsyncGenerator, Collection, Iterable, Mapping, Sequence
from contextlib import aclosing
from itertools import compress
from typing import Any, Final

from anyio.lowlevel import checkpoint

from feltdb_async.api.database import Database
from feltdb_async.core.encoding.times import to_datetime
from feltdb_async.core.encoding.values import Value, decode
from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.schema.keys import make_records_prefix, split_record_key
from feltdb_async.core.transaction.bulk_write import Replacement
from feltdb_async.core.transaction.procedure import ProcedureContext, RecordName
from feltdb_async.sync.client.delivery import DELIVERY, Delivery
from feltdb_async.sync.client.events import SyncEvent
from feltdb_async.sync.client.rollback import journal_lost_values
from feltdb_async.sync.client.state import (
    DISPLACED,
    OUTBOX,
    OVERWRITTEN,
    PAGES,
    STATE,
    UNPULLED,
    WRITER,
    ClientState,
    get_pending_name,
    get_row_name,
    load_value,
    make_outbox_id,
    rebuild_row,
)
from feltdb_async.sync.protocol import HISTORY_EXPIRED, Message, read_hybrid_timestamp
from feltdb_async.sync.tables import Table

# Each row costs memory for its keys and its log entry, however small its value is.
_OVERHEAD_BYTES_PER_CHANGE: Final = 256
_ROWS_PER_PAGE: Final = 1000


def build_page(reply: Message, bodies: list[bytes]) -> Value:
    """Return the stored form of `reply`. Each change is (table, pk, encoded row or None), with tombstones last."""
    changes: list[Replacement]
    changes = [(item["table"], item["pk"], body) for item, body in zip(reply["rows"], bodies, strict=True)]
    changes += [(item["table"], item["pk"], None) for item in reply["tombstones"]]
    return {"changes": changes, "conflicts": reply.get("conflicts", []), "hlc": reply.get("hlc")}


def count_page_bytes(page: Value) -> int:
    """Return how much `page` counts toward `max_pull_bytes`."""
    return sum(_OVERHEAD_BYTES_PER_CHANGE + len(body or b"") for _, _, body in page["changes"])


def discard_staged_pages(context: ProcedureContext, state: ClientState) -> None:
    """Abandon the unfinished pull, if any. `state.needs_reload` is unchanged. The caller stores `state`."""
    for number in range(state.staged_page_count):
        context.put((PAGES, make_outbox_id(number)), None)
    state.staged_page_count, state.staged_bytes, state.page_cursor = 0, 0, None
    state.pull_generation += 1


def require_reload(context: ProcedureContext, state: ClientState, loss_reason: str | None = None) -> None:
    """Make the next pull a reload, which journals lost values if `loss_reason` is set. The caller stores `state`."""
    discard_staged_pages(context, state)
    state.needs_reload = True
    if loss_reason is None:
        return
    if state.applied_at_us is not None and context.now_us - state.applied_at_us >= state.get_verdict_ttl_us():
        loss_reason = HISTORY_EXPIRED  # The watermark's verdict has expired, whether or not the server was restored.
    state.rollback_reasons = dict.fromkeys(state.tables, loss_reason)


def _get_pull_preconditions(state: ClientState) -> tuple[object, ...]:
    """Return the attributes that must not change between a pull request and the commit of its reply."""
    return state.client_id, state.pull_generation, state.reconciled_batch_count, state.page_cursor, state.block_reason


class PullProcedure:
    """A commit procedure that stages the pages of one reply, or applies the whole pull if no more follow.

    It does nothing if the state has changed since `request_state`, for example by a change of bucket.
    """

    def __init__(
        self,
        request_state: ClientState,
        tables: Mapping[str, Table],
        pages: Sequence[Value],
        cursor: str,
        has_more: bool,
    ) -> None:
        self._request_state = request_state
        self._tables = tables
        self._pages = pages
        self._cursor = cursor
        self._has_more = has_more
        self.events: list[SyncEvent] = []

    def __call__(self, context: ProcedureContext) -> ReadPlan[None]:
        self._context, self.events = context, []
        yield from context.load([STATE, WRITER, DELIVERY])
        self._state = state = ClientState.load(context)
        if _get_pull_preconditions(state) != _get_pull_preconditions(self._request_state):
            return
        state.pull_generation += 1
        if self._has_more:
            for page in self._pages:
                context.put((PAGES, make_outbox_id(state.staged_page_count)), page)
                state.staged_page_count += 1
                state.staged_bytes += count_page_bytes(page)
            state.page_cursor = self._cursor
        else:
            yield from self._apply_pages()
        state.store(context)

    def _apply_pages(self) -> ReadPlan[None]:
        context, state = self._context, self._state
        is_rollback = not state.rollback_reasons.keys().isdisjoint(self._tables)
        overlaid: dict[RecordName, bytes | None] = {}
        rollback_changes: list[Replacement] = []
        for number in range(state.staged_page_count + len(self._pages)):
            if number < state.staged_page_count:
                yield from context.load([name := (PAGES, make_outbox_id(number))])
                page = context.get(name)
                context.put(name, None)
            else:
                page = self._pages[number - state.staged_page_count]
            if page is None:  # Engine format 2 applied a large pull in several commits, and may have stopped halfway.
                continue
            if is_rollback:
                rollback_changes += page["changes"]
            yield from self._write_changes(page["changes"], overlaid)
            yield from self._apply_metadata(page)
        if is_rollback:
            self.events += yield from journal_lost_values(context, state, self._tables, rollback_changes)
            others = {table: reason for table, reason in state.rollback_reasons.items() if table not in self._tables}
            state.rollback_reasons, state.needs_upload_check = others, True
        yield from self._rebase(overlaid)
        yield from self._confirm()
        state.cursor, state.needs_reload = self._cursor, False
        state.page_cursor, state.staged_page_count, state.staged_bytes = None, 0, 0
        self.events.insert(0, SyncEvent("LOCAL_CHANGED"))

    def _write_changes(self, changes: list[Replacement], overlaid: dict[RecordName, bytes | None]) -> ReadPlan[None]:
        """Write `changes`, except those to rows with a `PENDING` record, which are added to `overlaid`."""
        if load_value(self._context, WRITER)["depth"] or self._state.unconfirmed_rows:
            pending = yield from self._context.check_existence(
                [get_pending_name((table, pk)) for table, pk, _ in changes]
            )
            overlaid.update({(table, pk): body for table, pk, body in compress(changes, pending)})
            changes = [change for change, is_pending in zip(changes, pending, strict=True) if not is_pending]
        yield from self._context.bulk.add(changes)

    def _rebase(self, overlaid: dict[RecordName, bytes | None]) -> ReadPlan[None]:
        """Make each pulled value in `overlaid` the base of its row, and replay the queued mutations on it."""
        context = self._context
        has_unknown_outcome = (
            self._state.last_pinned_id or Delivery.from_value(context.get(DELIVERY)).unknown_outcome_ranges
        )
        yield from context.load([*overlaid, *map(get_pending_name, overlaid)])
        for row, body in overlaid.items():
            pending, value = load_value(context, get_pending_name(row)), None if body is None else decode(body)
            # Absence from a reload does not mean deletion for a row that the server never had.
            was_on_server = pending["base"] is not None or pending.get("gone", False)
            is_deleted = value is None and (not self._state.needs_reload or was_on_server)
            doubtful = bool(value is not None or is_deleted or has_unknown_outcome or pending.get("doubtful"))
            queue_fields = {"count": pending["count"], "last": pending["last"]}
            yield from rebuild_row(
                context, row, {**queue_fields, "base": value, "gone": is_deleted, "doubtful": doubtful}
            )

    def _confirm(self) -> ReadPlan[None]:
        """Drop the `unconfirmed` mutations. The server applied them before this pull, so its rows include them."""
        rows = [(table, pk) for table, pk in self._state.unconfirmed_rows]
        yield from self._context.load([*rows, *map(get_pending_name, rows)])
        for row in rows:
            if (pending := self._context.get(get_pending_name(row))) and "unconfirmed" in pending:
                yield from rebuild_row(
                    self._context, row, {key: value for key, value in pending.items() if key != "unconfirmed"}
                )
        for number in range(self._state.unpulled_count):
            self._context.put((UNPULLED, make_outbox_id(number)), None)
        for number in range(self._state.displaced_count):
            self._context.put((DISPLACED, make_outbox_id(number)), None)
        self._state.unconfirmed_rows, self._state.applied_at_us = [], None
        self._state.unpulled_count = self._state.displaced_count = 0

    def _apply_metadata(self, page: Value) -> ReadPlan[None]:
        """Advance the hybrid clock past the page's, and journal the page's conflicts."""
        context, writer = self._context, load_value(self._context, WRITER)
        if page["hlc"] and list(hlc := read_hybrid_timestamp(page["hlc"])) > list(writer["hlc"] or ()):
            context.put(WRITER, {**writer, "hlc": hlc})
        for conflict in page["conflicts"]:
            if conflict["winner_mutation_id"] not in self._state.recently_applied_ids:
                overwrite = {
                    name: conflict[name]
                    for name in ("table", "pk", "loser_value", "winner_mutation_id", "conflict_mode")
                }
                overwrite["column"] = conflict["column_name"]
                # The id is deterministic, since a reload delivers the same overwrite again.
                id = str(uuid.uuid5(uuid.NAMESPACE_OID, repr([overwrite["winner_mutation_id"], overwrite["column"]])))
                yield from context.load([(OVERWRITTEN, id)])
                if context.get((OVERWRITTEN, id)):
                    continue
                context.put((OVERWRITTEN, id), {**overwrite, "at": to_datetime(context.now_us), "dismissed": False})
                self.events.append(SyncEvent("COLUMN_OVERWRITTEN", overwrite["winner_mutation_id"], details=overwrite))


async def build_removal_pages(
    db: Database, tables: Collection[str], state: ClientState, last_page: Value
) -> list[Value]:
    """Return pages that delete the local rows which this pull would contain if they still existed on the server."""
    prefixes = {table: make_records_prefix(table) for table in tables}
    # A dict of encoded keys costs the garbage collector less than a set of tuples.
    missing_keys: dict[bytes, None] = {}
    async with aclosing(_iter_expected_rows(db, tables, state)) as expected_rows:
        async for rows in expected_rows:
            missing_keys.update({prefixes[table] + pk.encode(): None for table, pk in rows if table in prefixes})

    def exclude_pulled_rows(page: Value) -> None:
        for table, pk, _ in page["changes"]:
            if table in prefixes:
                missing_keys.pop(prefixes[table] + pk.encode(), None)

    exclude_pulled_rows(last_page)
    async for staged in db.collection(PAGES).iterate():
        exclude_pulled_rows(staged.value)
        await checkpoint()
    keys, pages = list(missing_keys), []
    for start in range(0, len(keys), _ROWS_PER_PAGE):
        changes = [(*split_record_key(key), None) for key in keys[start : start + _ROWS_PER_PAGE]]
        pages.append({"changes": changes, "conflicts": [], "hlc": None})
        await checkpoint()
    return pages


async def _iter_expected_rows(
    db: Database, tables: Collection[str], state: ClientState
) -> AsyncGenerator[Iterable[Any]]:
    async for record in db.collection(UNPULLED).iterate():
        yield record.value["rows"]
        await checkpoint()
    if state.needs_reload:
        for table in tables:
            async for record in db.collection(table).iterate():
                yield [(table, record.id)]
        # A locally deleted row is in no collection, but the base that a revert would restore can be stale too.
        yield state.unconfirmed_rows
        async for entry in db.collection(OUTBOX).iterate():
            yield map(get_row_name, entry.value["mutations"])
