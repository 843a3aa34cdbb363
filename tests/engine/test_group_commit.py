"""Concurrent writes share one flush, and the commit queue is bounded."""

import anyio
import pytest

from feltdb_async import ConditionalConflictError, DatabaseClosedError, Increment, InvalidRequestError, limits, open_db
from feltdb_async.testing.conformance.database.base import gather_outcomes, read_stored
from tests.support.backends import block_flush, run_in_one_group, yield_to_tasks
from tests.support.cancellation import cancel_at, parametrize_cancellation

pytestmark = pytest.mark.anyio
BLOB = bytes(limits.MAX_QUEUE_BYTES // 16)


async def test_queued_writes_share_one_write_transaction(db, faulty_backend):
    items = db.collection("items")
    faulty_backend.batches.clear()
    async with block_flush(db, faulty_backend) as tasks:
        for n in range(64):
            tasks.start_soon(items.put, str(n), {})
    assert len(faulty_backend.batches) == 2
    assert all(await items.get_many([str(n) for n in range(64)]))


async def test_group_executes_in_order_and_sees_its_own_writes(db, faulty_backend):
    items = db.collection("items")
    first, rejected, updated, deleted, again = await run_in_one_group(
        db,
        faulty_backend,
        [
            items.insert("1", {"n": 1}),
            items.insert("1", {"n": 9}),
            items.update("1", {"n": Increment(1)}, expected_version=1),
            items.delete("1"),
            items.insert("1", {}),
        ],
    )
    assert isinstance(rejected, ConditionalConflictError)
    assert (first.version, updated.version, updated.value, deleted, again.version) == (1, 2, {"n": 2}, True, 3)


async def test_write_is_not_visible_or_acknowledged_before_its_flush(db, faulty_backend):
    revision, results = await db.revision(), []

    async def insert_conflicting_record():
        results.append(await db.collection("held").put_if_absent("1", {}))

    async with block_flush(db, faulty_backend) as tasks:
        tasks.start_soon(insert_conflicting_record)
        await yield_to_tasks()
        async with db.snapshot() as snapshot:
            assert await read_stored(db, "held", "1") is await read_stored(snapshot, "held", "1") is None
        assert (await db.revision(), results) == (revision, [])
    assert [result.updated for result in results] == [False]


async def test_next_group_is_encoded_during_a_flush_and_executed_after_it(db, faulty_backend):
    items, value = db.collection("items"), {"list": [1]}
    async with block_flush(db, faulty_backend) as tasks:
        with pytest.raises(InvalidRequestError):
            await items.put("bad", {"set": {1}})
        tasks.start_soon(items.put, "1", value)
        tasks.start_soon(db.collection("held").delete, "1")
        await yield_to_tasks()
        value["list"].append(2)
    assert (await items.get("1")).value == {"list": [1]}
    assert await db.collection("held").get("1") is None


async def test_rejected_request_writes_nothing_to_the_backend(db, faulty_backend):
    await db.collection("items").put("1", {})
    faulty_backend.batches.clear()
    assert not await db.collection("items").put_if_absent("1", {}, transaction_id="lost")
    assert not any(faulty_backend.batches)


async def test_full_queue_blocks_writers_and_loses_no_write(db, faulty_backend):
    items, revision = db.collection("items"), await db.revision()
    async with block_flush(db, faulty_backend) as tasks:
        for n in range(24):
            tasks.start_soon(items.put, str(n), {"blob": BLOB})
    assert await db.revision() == revision + 25
    largest = max(sum(len(value or b"") for value in batch.values()) for batch in faulty_backend.batches)
    assert largest < limits.MAX_QUEUE_BYTES + 2 * len(BLOB)


async def test_writer_cancelled_while_the_queue_is_full_writes_nothing(db, faulty_backend):
    items = db.collection("items")
    async with block_flush(db, faulty_backend) as tasks:
        for _ in range(18):
            tasks.start_soon(items.put, "filler", {"blob": BLOB})
        await yield_to_tasks()
        with anyio.move_on_after(0.05):
            await items.put("cancelled", {"blob": BLOB})
    assert (await items.put("filler", {})).version == 19
    assert await items.get("cancelled") is None


async def test_close_commits_queued_writes_and_rejects_later_ones(db, backend, faulty_backend):
    items = db.collection("items")
    calls = [items.put("1", {}), items.put("2", {}), db.close(), items.put("late", {}), db.close()]
    first, second, _, late, _ = await run_in_one_group(db, faulty_backend, calls)
    assert isinstance(late, DatabaseClosedError)
    assert not faulty_backend.is_open
    async with open_db(backend) as db:
        assert await db.collection("items").get_many(["1", "2", "late"]) == [first, second, None]


async def test_close_completes_the_writers_that_wait_for_queue_capacity(db, backend, faulty_backend):
    ids = [str(n) for n in range(19)]
    writes = [db.collection("items").put(id, {"blob": BLOB}) for id in ids]
    *results, _ = await run_in_one_group(db, faulty_backend, [*writes, db.close()])
    async with open_db(backend) as db:
        absent = [record is None for record in await db.collection("items").get_many(ids)]
    assert absent == [isinstance(result, DatabaseClosedError) for result in results]


@parametrize_cancellation
async def test_write_cancelled_at_any_await_is_atomic_and_affects_no_other_write(db, anyio_backend, how):
    def write_pair(id):
        tx = db.transaction(transaction_id=id)
        tx.insert("left", id, {})
        tx.insert("right", id, {})
        return tx.commit()

    for await_index in range(100):
        id, before, after = str(await_index), f"before {await_index}", f"after {await_index}"
        calls = [write_pair(before), cancel_at(await_index, how, write_pair(id)), write_pair(after)]
        first, (reached, _), last = await gather_outcomes(calls)
        assert (first.versions["left", before], last.versions["left", after]) == (1, 1)
        await db.collection("later").put(id, {})
        left, right = await read_stored(db, "left", id), await read_stored(db, "right", id)
        assert left == right
        assert (await write_pair(id)).duplicate == (left is not None)
        if not reached:
            break
    assert await_index > 0


async def test_largest_transaction_commits(faulty_backend):
    async with open_db(faulty_backend) as db:
        async with db.transaction() as tx:
            for n in range(limits.MAX_TRANSACTION_OPERATIONS):
                tx.put("items", str(n), {})
        assert len(tx.result.versions) == limits.MAX_TRANSACTION_OPERATIONS
        async with db.transaction() as tx:
            for n in range(8):
                tx.put("blobs", str(n), {"blob": bytes(limits.MAX_TRANSACTION_BYTES // 8 - 1024)})
        assert len(tx.result.versions) == 8
