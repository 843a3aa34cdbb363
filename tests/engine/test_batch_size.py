"""The memory of a write transaction is bounded by the records that it works on, not by the size of its requests."""

import tracemalloc
from contextlib import suppress

import anyio
import pytest

from feltdb_async import (
    ConditionalConflictError,
    DurabilityFailureError,
    Increment,
    InvalidRequestError,
    RecoveryRequiredError,
)
from feltdb_async.core.schema import indexes
from feltdb_async.core.transaction import execution, prefetch
from tests.support.backends import block_flush, run_in_one_group, yield_to_tasks

pytestmark = pytest.mark.anyio

MIB = 1024 * 1024


@pytest.fixture
def small_batches(monkeypatch):
    """Make a write transaction end after three requests for a record of 10,000 bytes."""
    monkeypatch.setattr(execution, "_MAX_BATCH_BYTES", 25_000)


async def measure_peak_bytes(function, count):
    """Run `function(index)` in `count` concurrent tasks, and return the peak of the memory that is allocated."""
    tracemalloc.start()
    try:
        async with anyio.create_task_group() as tasks:
            for index in range(count):
                tasks.start_soon(function, index)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


async def test_concurrent_increments_of_a_large_record_use_bounded_memory(durable_store):
    async def increment(index):
        counts.append((await items.update("1", {"count": Increment(1)})).value["count"])

    async with durable_store.open() as db:
        items, counts = db.collection("items"), []
        await items.put("1", {"count": 0, "data": bytes(MIB)})
        assert await measure_peak_bytes(increment, 300) < 100 * MIB
        assert sorted(counts) == list(range(1, 301))


async def test_concurrent_conflicts_on_a_large_record_use_bounded_memory(db):
    async def insert(index):
        with suppress(ConditionalConflictError):
            await db.collection("items").insert("1", {})

    await db.collection("items").put("1", {"data": bytes(MIB)})
    assert await measure_peak_bytes(insert, 300) < 100 * MIB


async def test_large_records_of_later_requests_are_not_read_in_advance(db, faulty_backend, small_batches, monkeypatch):
    monkeypatch.setattr(prefetch, "_TARGET_READ_BYTES", 25_000)
    items, key_counts = db.collection("items"), []
    for index in range(60):
        await items.put(str(index), {"data": bytes(10_000)})
    take_keys = prefetch.Prefetcher._take_keys

    def count_keys(prefetcher, index):
        key_counts.append(len(keys := take_keys(prefetcher, index)))
        return keys

    monkeypatch.setattr(prefetch.Prefetcher, "_take_keys", count_keys)
    await run_in_one_group(
        db, faulty_backend, [items.update(str(index), {"count": Increment(1)}) for index in range(60)]
    )
    assert max(key_counts) <= 16
    assert sum(key_counts) < 120
    assert await items.count({"count": 1}) == 60


async def test_split_group_keeps_the_order_of_its_requests(db, faulty_backend, small_batches):
    items = db.collection("items")
    await items.put("1", {"data": bytes(10_000)})
    records = await run_in_one_group(
        db, faulty_backend, [items.update("1", {"count": Increment(1)}) for _ in range(10)]
    )
    assert [(record.version, record.value["count"]) for record in records] == [(n + 1, n) for n in range(1, 11)]
    assert sum(b"\x10\x05items1" in batch for batch in faulty_backend.batches) == 1 + 4


async def test_failed_flush_makes_only_the_executed_requests_uncertain(db, faulty_backend, small_batches):
    items = db.collection("items")
    await items.put("1", {"data": bytes(10_000)})
    calls = [items.update("1", {"count": Increment(1)}) for _ in range(5)]
    errors = await run_in_one_group(db, faulty_backend, calls, flush=OSError("I/O error"))
    assert [error.committed for error in errors] == ["unknown"] * 3 + [False] * 2
    assert isinstance(errors[0], DurabilityFailureError) and isinstance(errors[-1], RecoveryRequiredError)


async def test_cancelled_requests_of_a_split_group_commit_before_a_later_write(db, faulty_backend, small_batches):
    items = db.collection("items")
    await items.put("1", {"data": bytes(10_000)})
    async with block_flush(db, faulty_backend), anyio.create_task_group() as tasks:
        for _ in range(10):
            tasks.start_soon(items.update, "1", {"count": Increment(1)})
        await yield_to_tasks()
        tasks.cancel_scope.cancel()
    assert (await items.update("1", {})).value["count"] == 10


async def test_transaction_over_too_many_stored_bytes_is_rejected(db, small_batches, monkeypatch):
    async def increment(record_ids):
        async with db.transaction() as tx:
            for record_id in record_ids:
                tx.update("items", str(record_id), {"count": Increment(1)})

    monkeypatch.setattr(prefetch, "MAX_TRANSACTION_STORED_BYTES", 100_000)
    for index in range(200):
        await db.collection("items").put(str(index), {"data": bytes(10_000)})
    for record_count in (10, 200):
        with pytest.raises(InvalidRequestError, match="100,000 bytes"):
            await increment(range(record_count))
    assert await db.collection("items").count([("count", "exists", True)]) == 0
    await increment([*range(9)] * 5)
    assert await db.collection("items").count({"count": 5}) == 9


@pytest.mark.parametrize("field", ["tags", "lines.number"])
async def test_index_entries_of_lists_are_limited_before_they_are_created(durable_store, monkeypatch, field):
    monkeypatch.setattr(indexes, "TRANSACTION_LIST_ENTRY_BYTES", MIB)

    def create_value(member_count):
        return {"tags": list(range(member_count)), "lines": [{"number": number} for number in range(member_count)]}

    async def put_long_list(_):
        with pytest.raises(InvalidRequestError, match=r"index entries .* 1,048,576 bytes"):
            await items.put("a" * 1000, create_value(10_000))

    async with durable_store.open() as db:
        items = db.collection("items")
        await items.create_index(field)
        assert await measure_peak_bytes(put_long_list, 1) < 10 * MIB
        with pytest.raises(InvalidRequestError, match="index entries"):
            async with db.transaction() as tx:
                for letter in "ab":
                    tx.put(items, letter * 1000, create_value(600))
        await items.put("a" * 1000, create_value(600))
        assert (await db.verify()).records == 1
