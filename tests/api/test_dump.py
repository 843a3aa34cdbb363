from unittest.mock import MagicMock

import pytest

from feltdb_async import InvalidRequestError, JournalCorruptionError, Memory, NotFoundError, dump, open_db, restore
from feltdb_async.engine import bulk_loader
from feltdb_async.testing.conformance.database.queries import create_populated_collection
from feltdb_async.work import Content, Queue
from tests.formats import sample

pytestmark = pytest.mark.anyio

HEADER = '{"type":"feltdb-dump","version":1,"revision":3}'
RECORD = '{"type":"record","collection":"c","id":"a","version":1,"value":{}%s}'


def open_sample_db(target, **options):
    return open_db(target, clock=sample.WRITTEN_AT.timestamp, **options)


def make_line_stream(lines):
    """Return an async iterable of `lines`. A generator would have to be closed if the restore stops early."""
    stream = MagicMock()
    stream.__aiter__.return_value = lines
    return stream


def make_dump_stream(*items):
    return make_line_stream([HEADER, *items, f'{{"type":"end","items":{len(items)}}}'])


async def read_dump_lines(db):
    return "".join([chunk async for chunk in dump(db)]).split("\n")[:-1]


async def create_full_dump():
    await sample.write_sample(backend := Memory())
    async with open_sample_db(backend) as db:
        await db.collection("users").create_index("a", "-b.c")
        await db.collection("users").upsert("u", {"$felt.date": 1}, transaction_id="merge")
        await Queue(db, "mail").enqueue({"to": "a"})
        await Content(db).put(b"blob")
        return await read_dump_lines(db)


async def test_restore_reproduces_the_dumped_store(durable_store):
    lines = await create_full_dump()
    await restore(durable_store.target, make_line_stream(lines))
    async with open_sample_db(durable_store.target) as db:
        assert await read_dump_lines(db) == lines
        await db.verify()
        for id, value in sample.VALUES.items():
            assert repr((await db.collection("values").get(id)).value) == repr({"v": value})
        assert await db.contract() == sample.CONTRACT
        assert (await sample.pay(db)).duplicate
        assert (await db.collection("emptied").put("gone", {})).version == 4
        assert (await db.collection("sessions").get("s")).expires_at == sample.WRITTEN_AT + sample.TTL
        assert len(await db.collection("people").history("a")) == 2


async def test_restore_accepts_the_chunks_from_dump():
    await sample.write_sample(backend := Memory())
    async with open_sample_db(backend) as db:
        assert await restore(Memory(), dump(db)) == await db.verify()


async def test_restore_of_truncated_dump_creates_no_store():
    lines = await create_full_dump()
    for count in range(len(lines)):
        with pytest.raises(InvalidRequestError, match="cut short"):
            await restore(backend := Memory(), make_line_stream(lines[:count]))
        with pytest.raises((JournalCorruptionError, NotFoundError)):
            await open_db(backend, create=False)
    assert (await restore(backend, make_line_stream(lines))).records > len(sample.VALUES)


async def test_restore_rejects_non_empty_target_without_modifying_it():
    await sample.write_sample(backend := Memory())
    async with open_sample_db(backend) as db:
        before = await read_dump_lines(db)
    with pytest.raises(InvalidRequestError, match="not empty"):
        await restore(backend, make_dump_stream())
    async with open_sample_db(backend) as db:
        assert await read_dump_lines(db) == before


async def test_idempotency_record_without_digest_yields_unverified_duplicate():
    await restore(backend := Memory(), make_dump_stream('{"type":"receipt","transaction_id":"pay"}'))
    async with open_db(backend) as db:
        result = await sample.pay(db)
        assert (result.duplicate, result.binding) == (True, "legacy-unverified")
        assert await db.revision() == 3


async def test_restored_record_with_expiry_before_1970_is_expired():
    await restore(
        backend := Memory(), make_dump_stream(RECORD % ',"expires_at":{"$felt.datetime":"1960-01-01T00:00Z"}')
    )
    async with open_db(backend) as db:
        assert await db.collection("c").get("a") is None


@pytest.mark.parametrize(
    "item",
    [
        "[]",
        "{}",
        "nonsense",
        '{"type":"other"}',
        '{"type":"floor","collection":"c","version":-1}',
        '{"type":"receipt","transaction_id":"t","digest":"zz"}',
        '{"type":"receipt","transaction_id":"t","value":{}}',
        (RECORD % "").replace("{}", "5"),
        (RECORD % "").replace("1", "0"),
        RECORD % ',"expires_at":"soon"',
    ],
)
async def test_restore_reports_line_number_of_invalid_item(item):
    with pytest.raises(InvalidRequestError, match="Line 2 "):
        await restore(Memory(), make_dump_stream(item))


async def test_restore_builds_index_that_is_sorted_in_several_passes(monkeypatch):
    monkeypatch.setattr(bulk_loader, "_BATCH_ENTRIES", 7)
    monkeypatch.setattr(bulk_loader, "_UNSORTED_BYTES", 5000)
    async with open_db("memory://") as db:
        things = await create_populated_collection(db, [{"n": n * 37 % 200} for n in range(200)])
        await things.create_index("n", unique=True)
        verified = await db.verify()
        assert await restore(Memory(), make_line_stream(await read_dump_lines(db))) == verified
