"""The size of an idempotency record depends only on its request, and `purge` erases the record data in it."""

import random

import pytest
from pydantic import BaseModel

from feltdb_async import ArrayUnion, Increment, Memory, Retention, dump, open_db, restore
from feltdb_async.core.encoding.identifiers import generate_transaction_id
from feltdb_async.core.read_plan import RangeCursor
from feltdb_async.core.schema import keys
from feltdb_async.testing import ManualClock
from tests.support.backends import run_in_one_group

pytestmark = pytest.mark.anyio

LARGE_TEXT = "x" * 100_000


class Page(BaseModel):
    text: str
    views: int = 0
    language: str = "en"


async def read_entries(db, start, stop):
    cursor, entries = RangeCursor(start, stop), []
    while pairs := await db._store.read_entries(cursor):
        entries += pairs
    return entries


@pytest.mark.parametrize("changes", [{"count": Increment(1)}, {"stats.views": Increment(1)}, {"list": ArrayUnion(1)}])
async def test_idempotency_record_size_does_not_depend_on_the_record_size(durable_store, changes):
    async with durable_store.open() as db:
        data = random.Random(8).randbytes(50_000)
        await db.collection("items").put("1", {"stats": {"data": data}, "list": [data]})
        for transaction_id in ("chosen", generate_transaction_id(int((await db.now()).timestamp() * 1e6))):
            await db.collection("items").update("1", changes, transaction_id=transaction_id)
        entries = await read_entries(db, keys.BACK_REFERENCES, keys.END)
        assert len(entries) == 4
        assert sum(len(key) + len(value) for key, value in entries) < 600


async def test_duplicate_through_a_model_survives_a_dump(db):
    def update(store):
        return store.collection("pages", model=Page).update("1", {"views": Increment(1)}, transaction_id="view")

    await db.collection("pages").put("1", {"text": LARGE_TEXT})
    await update(db)
    await db.collection("pages").update("1", {"views": 9, "language": "de"})
    await restore(backend := Memory(), dump(db))
    async with open_db(backend) as restored_db:
        for store in (db, restored_db):
            assert (await update(store)).value == Page(text=LARGE_TEXT, views=1, language="en")
        await restored_db.collection("pages").purge("1")
        assert "changed_fields" not in "".join([text async for text in dump(restored_db)])


async def test_duplicate_in_the_group_of_its_original_gets_the_same_value(db, faulty_backend):
    items = db.collection("items")
    await items.put("1", {"text": LARGE_TEXT})
    calls = [items.update("1", {"count": Increment(1)}, transaction_id="same") for _ in range(2)]
    _, first, duplicate = await run_in_one_group(db, faulty_backend, [items.update("1", {"other": 1}), *calls])
    assert first.value == duplicate.value == {"text": LARGE_TEXT, "other": 1, "count": 1}


async def test_duplicate_does_not_return_data_of_a_batch_that_fails(db, faulty_backend):
    items = db.collection("items")
    await items.put("1", {"text": LARGE_TEXT})
    first = await items.update("1", {"count": Increment(1)}, transaction_id="first")
    calls = [items.update("1", {"lost": 1}), items.update("1", {"count": Increment(1)}, transaction_id="first")]
    failure, duplicate = await run_in_one_group(db, faulty_backend, calls, flush=OSError("I/O error"))
    assert (failure.committed, duplicate) == ("unknown", first)


@pytest.mark.parametrize("text", ["", LARGE_TEXT], ids=["small", "large"])
async def test_purge_erases_a_generated_idempotency_record_that_exceeds_the_retention(durable_store, text):
    clock = ManualClock()
    async with durable_store.open(clock=clock, retention=Retention(transaction_ids=3600)) as db:
        people = db.collection("people")
        await people.put("ada", {"text": text})
        await people.update("ada", {"email": "SECRET"}, transaction_id=generate_transaction_id(int(clock() * 1e6)))
        clock.advance(7200)
        await db.compact()
        assert "SECRET" in str(await read_entries(db, keys.GENERATED_IDEMPOTENCY_RECORDS, keys.END))
        await people.purge("ada")
        assert "SECRET" not in str(await read_entries(db, keys.METADATA, keys.END))


async def test_reused_transaction_id_leaves_no_stale_back_reference():
    clock = ManualClock()
    async with open_db(Memory(), clock=clock, retention=Retention(transaction_ids=10)) as db:
        for _ in range(3):
            await db.collection("items").upsert("1", {"count": Increment(1)}, transaction_id="reused")
            clock.advance(10)
        await db.compact()
        assert (await db.collection("items").get("1")).value == {"count": 3}
        assert await read_entries(db, keys.BACK_REFERENCES, keys.END) == []
