"""Expires the server's metadata: tombstones, eras, and the grants of inactive users.

Invariant: a cursor is accepted only while everything that a pull from it needs is still stored. The commit that removes
such a record therefore also updates `LOW_WATER_MARK`, which `PullHandler` compares with the cursor.

A user's grants decide which tombstones that user receives. When they expire, the low-water mark's `generation` is
incremented. The user's next request creates a user record with the new generation, which invalidates that user's older
cursors.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Final

from feltdb_async.api.database import Database
from feltdb_async.api.results import Record
from feltdb_async.core.encoding.values import Value
from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.transaction.change_index import ENTRIES, EPOCHS, LATEST, STREAM_CHARACTERS, TOMBSTONES
from feltdb_async.core.transaction.procedure import ProcedureContext
from feltdb_async.sync.engine_access import get_engine, run_in_commit
from feltdb_async.sync.server.state import (
    BLOCK_CHARACTERS,
    COLUMN_TIMESTAMPS,
    GRANTS,
    LOW_WATER_MARK,
    PULLED,
    PUSHED,
    USERS,
    Settings,
)

_RECORDS_PER_COMMIT: Final = 500
# A user record is rewritten at most this many times per `history_ttl_us`, so that most requests write nothing.
_REFRESHES_PER_TTL: Final = 100

type _Records = Sequence[Record[Value]]

_USER_GETTERS: Final[dict[str, Callable[[Record[Value]], str | None]]] = {
    GRANTS: lambda record: record.id[STREAM_CHARACTERS:],
    PULLED: lambda record: record.id[BLOCK_CHARACTERS:],
    PUSHED: lambda record: record.value.get("user"),  # Records of engine format 2 name no user.
}


async def record_activity(db: Database, settings: Settings, user: str) -> None:
    """Record that `user` has made a request, which keeps the user's grants from expiring."""

    def refresh_user(context: ProcedureContext) -> ReadPlan[None]:
        yield from context.load([LOW_WATER_MARK, (USERS, user)])
        generation = get_generation(context.get((USERS, user)), context.get(LOW_WATER_MARK))
        context.put((USERS, user), {"seen_at": context.now_us, "generation": generation})

    record = await db.collection(USERS).get(user)
    _, now_us = await get_engine(db).get_position()
    if record is None or record.value["seen_at"] < now_us - settings.history_ttl_us // _REFRESHES_PER_TTL:
        await run_in_commit(db, refresh_user)


def get_generation(user_record: Value | None, low_water_mark: Value | None) -> int:
    """Return the generation that a user's cursors must carry."""
    return int((user_record or low_water_mark or {}).get("generation", 0))


async def expire_tombstones(db: Database, cutoff_us: int) -> None:
    """Remove the tombstones of deletions made up to `cutoff_us`."""
    while True:
        tombstones = (await db.collection(TOMBSTONES).query(limit=_RECORDS_PER_COMMIT)).records
        if not (expired := [tombstone for tombstone in tombstones if tombstone.value["gone_at"] <= cutoff_us]):
            return
        await run_in_commit(db, partial(_remove_tombstones, tombstones=expired))


async def expire_history(db: Database, settings: Settings, now_us: int) -> None:
    """Remove the eras that ended, and the grants of users last seen, more than `history_ttl_us` ago."""
    cutoff_us = now_us - settings.history_ttl_us
    await _process_records(
        db, EPOCHS, lambda era: era.value.get("ended_at", 0) < cutoff_us, partial(_remove_eras, cutoff_us=cutoff_us)
    )
    cutoff_us -= settings.history_ttl_us // _REFRESHES_PER_TTL
    await _process_records(
        db, USERS, lambda user: user.value["seen_at"] < cutoff_us, partial(_remove_users, cutoff_us=cutoff_us)
    )
    low_water_mark = await db.collection(LOW_WATER_MARK[0]).get(LOW_WATER_MARK[1])
    if low_water_mark and (generation := low_water_mark.value.get("generation", 0)) > low_water_mark.value.get(
        "swept_generation", 0
    ):
        await _remove_orphaned_grants(db)
        await db.collection(LOW_WATER_MARK[0]).update(LOW_WATER_MARK[1], {"swept_generation": generation})


async def _remove_orphaned_grants(db: Database) -> None:
    excluded_users = {None, *[record.id async for record in db.collection(USERS).iterate()]}

    def is_orphaned(record: Record[Value], collection: str) -> bool:
        return _USER_GETTERS[collection](record) not in excluded_users

    for collection in _USER_GETTERS:
        await _process_records(
            db, collection, partial(is_orphaned, collection=collection), partial(_remove_grants, collection=collection)
        )


async def _process_records(
    db: Database,
    collection: str,
    is_expired: Callable[[Record[Value]], bool],
    procedure: Callable[[ProcedureContext, _Records], ReadPlan[None]],
) -> None:
    """Commit `procedure` for each page of the records in `collection` that satisfy `is_due`."""
    cursor = None
    while True:
        page = await db.collection(collection).query(limit=_RECORDS_PER_COMMIT, cursor=cursor)
        if expired := [record for record in page.records if is_expired(record)]:
            await run_in_commit(db, lambda context: procedure(context, expired))
        if (cursor := page.next_cursor) is None:
            return


def _remove_tombstones(context: ProcedureContext, tombstones: _Records) -> ReadPlan[None]:
    yield from context.load([LOW_WATER_MARK, *[(LATEST, tombstone.value["latest"]) for tombstone in tombstones]])
    for tombstone in tombstones:
        entry, latest = tombstone.value["entry"], tombstone.value["latest"]
        context.put((TOMBSTONES, tombstone.id), None)
        context.put((ENTRIES, entry), None)
        if (context.get((LATEST, latest)) or {}).get("entry") == entry:
            context.put((LATEST, latest), None)
            context.put((COLUMN_TIMESTAMPS, latest), None)
    _advance_low_water_mark(context, "reaped", int(tombstones[-1].id, 16))


def _remove_eras(context: ProcedureContext, eras: _Records, cutoff_us: int) -> ReadPlan[None]:
    yield from context.load([LOW_WATER_MARK, *[(EPOCHS, era.id) for era in eras]])
    for name in [(EPOCHS, era.id) for era in eras]:
        if (era := context.get(name)) is None:
            continue
        if "ended_at" not in era:  # Engine format 2 stored no time, so the era's retention starts now.
            context.put(name, {**era, "ended_at": context.now_us})
        elif era["ended_at"] < cutoff_us:
            context.put(name, None)
            _advance_low_water_mark(context, "expired_eras", era["last"])


def _remove_users(context: ProcedureContext, users: _Records, cutoff_us: int) -> ReadPlan[None]:
    names = [(USERS, user.id) for user in users]
    yield from context.load([LOW_WATER_MARK, *names])
    if inactive := [name for name in names if (user := context.get(name)) and user["seen_at"] < cutoff_us]:
        for name in inactive:
            context.put(name, None)
        _advance_low_water_mark(context, "generation", get_generation(None, context.get(LOW_WATER_MARK)) + 1)


def _remove_grants(context: ProcedureContext, grants: _Records, collection: str) -> ReadPlan[None]:
    """Remove `grants`, except those of a user who has returned since they were read."""
    users = {grant.id: (USERS, str(_USER_GETTERS[collection](grant))) for grant in grants}
    yield from context.load(users.values())
    for grant_id, user in users.items():
        if context.get(user) is None:
            context.put((collection, grant_id), None)


def _advance_low_water_mark(context: ProcedureContext, field: str, number: int) -> None:
    low_water_mark = context.get(LOW_WATER_MARK) or {}
    context.put(LOW_WATER_MARK, {**low_water_mark, field: max(low_water_mark.get(field, 0), number)})
