"""Creates, upgrades and resets the client's state, and releases collections."""

import uuid
from collections.abc import Mapping
from functools import partial
from typing import Final

from feltdb_async.api.database import Database
from feltdb_async.core.encoding.identifiers import UnloggedName
from feltdb_async.core.encoding.values import Value, truncate_repr
from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.transaction.procedure import ProcedureContext, RecordName
from feltdb_async.sync.client.delivery import DELIVERY, Delivery
from feltdb_async.sync.client.pull import PullProcedure, discard_staged_pages, require_reload
from feltdb_async.sync.client.session import SyncSession
from feltdb_async.sync.client.state import (
    DISPLACED,
    OUTBOX,
    OVERWRITTEN,
    PAGES,
    PENDING,
    REJECTIONS,
    STATE,
    UNPULLED,
    WRITER,
    ClientState,
    get_pending_name,
    get_row_name,
    load_value,
)
from feltdb_async.sync.engine_access import get_engine, run_in_commit
from feltdb_async.sync.errors import LocalSyncError

_NAMES_PER_STEP: Final = 1000


async def prepare_store(session: SyncSession, client_id: str) -> None:
    """Create the client's state, or upgrade one that engine format 2 stored."""
    await run_in_commit(session.db, partial(_create_or_upgrade, client_id=client_id))
    if "applying" not in (state := await session.read_state()).legacy_fields:
        return
    if state.legacy_fields["applying"] is not None and state.page_cursor and state.staged_page_count:
        # Format 2 applied a large pull in several commits, and this one was interrupted.
        await session.commit(PullProcedure(state, session.tables, [], state.page_cursor, has_more=False), 0)
    await session.update_state(_finish_upgrade)


def _create_or_upgrade(context: ProcedureContext, client_id: str) -> ReadPlan[None]:
    yield from context.load([STATE, DELIVERY])
    if context.get(DELIVERY) is not None:
        return
    if (stored := context.get(STATE)) is None:
        context.put(WRITER, {"last": 0, "depth": 0, "hlc": None})
    state = ClientState(client_id) if stored is None else ClientState.from_value(stored)
    delivery = Delivery.from_value(None)
    if last_sent_id := max(state.last_pinned_id or "", state.legacy_fields.pop("unanswered", None) or ""):
        delivery.add_request(last_sent_id, context.now_us)
    state.store(context)
    delivery.store(context)


def _finish_upgrade(context: ProcedureContext, state: ClientState) -> None:
    state.legacy_fields.pop("applying", None)
    # Format 2 took a list for one bucket, so the cursor has passed the rows of the list's items.
    if any(type(selection) is list for selection in state.buckets.values()):
        require_reload(context, state)


async def release_table(db: Database, name: str) -> None:
    """Remove the table `name` from the client's state, and allow direct writes to its collection."""
    is_released = False

    def remove_table(context: ProcedureContext, last_queued: int) -> ReadPlan[None]:
        nonlocal is_released
        yield from context.load([STATE, WRITER])
        is_released = load_value(context, WRITER)["last"] == last_queued
        if not is_released:
            return  # A write was queued after the outbox was checked.
        state = ClientState.load(context)
        discard_staged_pages(context, state)
        state.tables = _remove_key(state.tables, name)
        state.active_tables = _remove_key(state.active_tables or {}, name)
        state.rollback_reasons = _remove_key(state.rollback_reasons, name)
        for table, pk in state.unconfirmed_rows:
            if table == name:
                context.put(get_pending_name((table, pk)), None)
        state.unconfirmed_rows = [row for row in state.unconfirmed_rows if row[0] != name]
        state.store(context)

    while not is_released:
        await run_in_commit(db, partial(remove_table, last_queued=await _check_outbox(db, name)))
    await get_engine(db).protect_collection(name, None)


async def _check_outbox(db: Database, name: str) -> int:
    """Raise `LocalSyncError` if the outbox has a write to the table `name`. Return the last entry's number."""
    writer = await db.collection(WRITER[0]).get(WRITER[1])
    assert writer is not None
    async for entry in db.collection(OUTBOX).iterate():
        if any(get_row_name(mutation)[0] == name for mutation in entry.value["mutations"]):
            raise LocalSyncError(
                f"Writes to {truncate_repr(name)} are still queued. Sync before you release the collection."
            )
    return int(writer.value["last"])


def _remove_key[T](mapping: Mapping[str, T], key: str) -> dict[str, T]:
    return {other: value for other, value in mapping.items() if other != key}


async def reset_client(db: Database, discard_outbox: bool) -> None:
    """Delete the synced rows and the client's records in one commit, so that no crash leaves a partial reset."""
    is_reset = False
    while not is_reset:
        async with db.snapshot() as snapshot:
            records = [await snapshot.collection(collection).get(id) for collection, id in (STATE, WRITER)]
            state_value, writer = [record.value for record in records if record]
            state = ClientState.from_value(state_value)
            if writer["depth"] and not discard_outbox:
                raise LocalSyncError(
                    f"{writer['depth']:,} writes are still queued. Sync first, or pass discard_outbox=True."
                )
            names: list[RecordName] = []
            for collection in (*state.tables, OUTBOX, PENDING, UNPULLED, DISPLACED, PAGES, REJECTIONS, OVERWRITTEN):
                names += [(collection, record.id) async for record in snapshot.collection(collection).iterate()]

        def delete_if_unchanged(
            context: ProcedureContext,
            state: ClientState = state,
            writer: Value = writer,
            names: list[RecordName] = names,
        ) -> ReadPlan[None]:
            nonlocal is_reset
            yield from context.load([STATE, WRITER])
            # Any change to the listed records also changes STATE or WRITER.
            if is_reset := (ClientState.load(context), load_value(context, WRITER)) == (state, writer):
                for start in range(0, len(names), _NAMES_PER_STEP):
                    yield from _delete_records(context, names[start : start + _NAMES_PER_STEP])
                ClientState(
                    str(uuid.uuid4()),
                    schema_version=state.schema_version,
                    buckets=state.buckets,
                    tables=state.tables,
                    active_tables=state.active_tables,
                ).store(context)
                context.put(WRITER, {**writer, "depth": 0})
                Delivery.from_value(None).store(context)

        await run_in_commit(db, delete_if_unchanged)


def _delete_records(context: ProcedureContext, names: list[RecordName]) -> ReadPlan[None]:
    for name in names:
        if type(name[0]) is UnloggedName:
            context.put(name, None)
    return context.bulk.add([(*name, None) for name in names if type(name[0]) is not UnloggedName])
