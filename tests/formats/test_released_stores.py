"""The stores that each released build wrote open with all their data."""

import shutil

import pytest

from feltdb_async import open_db
from tests.formats.checks import check_constraints, check_history, check_idempotency_records, check_values
from tests.formats.sample import DIRECTORY, TTL, VALUES, WRITTEN_AT, create_backend

pytestmark = pytest.mark.anyio

STORE_NAMES = sorted(directory.name for directory in DIRECTORY.glob("*-[0-9]*"))


@pytest.fixture(params=STORE_NAMES)
def open_copy(request, tmp_path):
    directory = shutil.copytree(DIRECTORY / request.param, tmp_path / "copy")
    kind = request.param.partition("-")[0]
    return lambda now=WRITTEN_AT: open_db(create_backend(directory, kind), clock=now.timestamp)


async def test_store_of_each_released_format_opens_with_all_data(open_copy):
    async with open_copy() as db:
        await db.verify()
        await check_values(db.collection("values"))
        await check_feed(db)
        await check_idempotency_records(db)
        await check_constraints(db)
        await check_history(db.collection("people"))
        assert await db.collection("emptied").count() == 0
        assert (await db.collection("emptied").insert("gone", {})).version == 4
        assert (await db.collection("sessions").get("s")).expires_at == WRITTEN_AT + TTL
        await db.compact()
    async with open_copy(WRITTEN_AT + TTL) as db:
        assert await db.collection("sessions").get("s") is None
        await check_values(db.collection("values"))
        await db.verify()


async def check_feed(db):
    last, changes = await db.revision(), []
    async with db.watch(since=0) as feed:
        async for commit in feed:
            assert commit.at == WRITTEN_AT
            changes += [(change.collection, change.op) for change in commit.changes]
            if commit.revision == last:
                break
    assert changes == [
        *[("values", "insert")] * len(VALUES),
        *[(name, "insert") for name in ("accounts", "audit", "tickets")],
        *[("emptied", op) for op in ("insert", "update", "update", "delete")],
        ("sessions", "insert"),
        *[("people", op) for op in ("insert", "update", "insert", "delete")],
    ]
