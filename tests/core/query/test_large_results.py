"""The memory use of queries, and reads that need many batches."""

import random
import tracemalloc

import pytest

from feltdb_async import open_db
from feltdb_async.limits import MAX_PAGE_RECORDS
from feltdb_async.testing.conformance.database.queries import create_populated_collection
from tests.support.backends import FaultInjectingBackend, run_in_one_group
from tests.support.stores import make_store_spec

pytestmark = pytest.mark.anyio


async def measure_peak_bytes(call):
    tracemalloc.start()
    try:
        await call
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["memory", "sqlite"])
async def test_query_memory_is_bounded_by_page_size(kind, tmp_path):
    async with make_store_spec(kind, tmp_path).open() as db:
        collection = await create_populated_collection(db, [{"k": 0, "n": n, "text": "x" * 40_000} for n in range(600)])
        where = [("k", "==", 0), ("n", ">=", 0)]
        for _ in ("by scan", "by an index that serves one condition"):
            assert await measure_peak_bytes(collection.query(where, order_by="-n", limit=5)) < 6_000_000
            assert await measure_peak_bytes(collection.count(where)) < 6_000_000
            await collection.create_index("k")


async def test_iterate_sorts_more_than_a_page_without_an_index():
    count = MAX_PAGE_RECORDS + 500
    async with open_db("memory://") as db:
        collection = await create_populated_collection(db, [{"n": n * 11 % count} for n in range(count)])
        assert [record.value["n"] async for record in collection.iterate(order_by="-n")] == list(range(count))[::-1]


async def test_delete_where_skips_record_that_stops_matching_before_commit():
    faulty_backend = FaultInjectingBackend()
    async with open_db(faulty_backend) as db:
        collection = await create_populated_collection(db, [{"old": True}] * 3)
        calls = [collection.update("00001", {"old": False}), collection.delete_where({"old": True})]
        updated, deleted_count = await run_in_one_group(db, faulty_backend, calls)
        assert (deleted_count, (await collection.query()).records) == (2, [updated])


@pytest.mark.parametrize("kind", ["memory", "sqlite"])
async def test_scan_memory_is_bounded_when_large_values_follow_small_ones(kind, tmp_path):
    async with make_store_spec(kind, tmp_path).open() as db:
        collection = await create_populated_collection(
            db, [{"text": "x" * (5 if n < 400 else 300_000)} for n in range(500)]
        )
        assert await measure_peak_bytes(collection.count()) < 6_000_000


@pytest.mark.parametrize("kind", ["memory", "file", "sqlite"])
async def test_reads_return_all_records_of_mixed_sizes(kind, tmp_path):
    rng = random.Random(0)
    values = [{"n": n, "text": "x" * rng.choice([0, 0, 0, 2000, 20_000, 300_000, 1_100_000])} for n in range(60)]
    async with make_store_spec(kind, tmp_path).open() as db:
        collection = await create_populated_collection(db, values)
        ids = [f"{n:05}" for n in range(61)]
        assert [record and record.value for record in await collection.get_many(ids)] == [*values, None]
        for _ in ("by scan", "by index"):
            for order, expected in (None, values), ("n", values), ("-n", values[::-1]):
                assert [record.value async for record in collection.iterate(order_by=order)] == expected
                assert [it.value for it in (await collection.query(order_by=order, limit=45)).records] == expected[:45]
            assert await collection.count({"text": ""}) == sum(not value["text"] for value in values)
            await collection.create_index("n")
        assert (await db.verify()).records == 60
