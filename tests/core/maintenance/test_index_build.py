"""Index builds that run concurrently with commits, other builds and crashes."""

import time

import anyio
import pytest

from feltdb_async import Index, UniqueViolationError, open_db
from feltdb_async.core.schema import keys
from feltdb_async.testing.conformance.database.base import gather_outcomes
from feltdb_async.testing.conformance.database.queries import collect_paged_ids, create_populated_collection
from tests.core.query import reference_model
from tests.support.backends import Barrier, FaultInjectingBackend
from tests.support.waiting import wait_until

pytestmark = pytest.mark.anyio

UNIQUE = Index(("n",), unique=True)


def make_values(count):
    return [{"n": n * 7 % count} for n in range(count)]


async def assert_complete(collection):
    records = {record.id: record.value async for record in collection.iterate()}
    assert (await collection.query(order_by="n", limit=1)).plan.index == UNIQUE
    assert await collect_paged_ids(collection, None, "n", 1000) == reference_model.select_ids(records, [], ["n"])
    sampled_values = list(records.values())[::29]
    assert {
        type(outcome) for outcome in await gather_outcomes(collection.put("twin", value) for value in sampled_values)
    } == {UniqueViolationError}


def start_indexers(programs, store, *modes):
    processes = [programs.start("indexer", store.target, store.access, mode) for mode in modes]
    assert {process.stdout.readline() for process in processes} == {"open\n"}
    for process in processes:
        print(file=process.stdin, flush=True)
    return processes


async def test_commits_continue_during_a_build_and_are_indexed(durable_store):
    async with durable_store.open() as db:
        collection, commit_count = await create_populated_collection(db, make_values(3000)), 0
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: collection.create_index("n", unique=True))
            while not await collection.indexes():
                commit_count += 1
                async with db.transaction() as tx:
                    tx.put(collection, f"{commit_count * 389 % 3000:05}", {"n": -commit_count})
                    tx.put(collection, f"{commit_count * 911 % 3000:05}+", {"n": commit_count + 0.5})
                    tx.delete(collection, f"{commit_count * 577 % 3000:05}", missing_ok=True)
                assert await collection.count({"n": commit_count + 0.5}) == 1
        assert commit_count > 1
        await assert_complete(collection)


async def test_build_indexes_the_commits_of_another_process(shared_store, programs):
    async with shared_store.open() as db:
        collection = await create_populated_collection(db, make_values(3000))
        (writer,) = start_indexers(programs, shared_store, "churn")
        assert writer.stdout.readline() == "churning\n"
        await collection.create_index("n", unique=True)
        assert writer.wait(60) == 0
        await assert_complete(collection)


async def test_concurrent_creation_of_one_index_succeeds_in_every_process(shared_store, programs):
    async with shared_store.open() as db:
        collection = await create_populated_collection(db, make_values(3000))
        builders = start_indexers(programs, shared_store, "build", "build")
        assert await collection.create_index("n", unique=True) == UNIQUE
        assert [builder.stdout.readline() for builder in builders] == ["True\n"] * 2
        assert await collection.indexes() == [UNIQUE]
        await assert_complete(collection)


@pytest.mark.parametrize("count", [500, 3000], ids=["among the entries", "among the unique values"])
async def test_killed_build_leaves_queries_correct_and_is_resumed(durable_store, programs, count):
    async with durable_store.open() as db:
        await create_populated_collection(db, make_values(count))
    (builder,) = start_indexers(programs, durable_store, "stall")
    assert builder.stdout.readline() == "stalled\n"
    builder.kill()
    builder.wait()
    later = time.time() + 60
    async with open_db(durable_store.target, access=durable_store.access, clock=lambda: later) as db:
        collection = db.collection("things")
        await collection.put("00001", {"n": -1})
        with anyio.fail_after(60):
            while not await collection.indexes():
                assert await collection.count([("n", ">=", 0)]) == count - 1
        await assert_complete(collection)


@pytest.mark.parametrize("count", [300, 700, 1100, 1500])
async def test_rejected_unique_index_does_not_block_a_concurrent_non_unique_index(count):
    async with open_db("memory://") as db:
        collection = await create_populated_collection(db, [*({"n": n} for n in range(count)), {"n": 0}])
        with anyio.fail_after(30):
            error, index = await gather_outcomes(
                [collection.create_index("n", unique=True), collection.create_index("n")]
            )
        assert isinstance(error, UniqueViolationError)
        assert await collection.indexes() == [index] == [Index(("n",))]


@pytest.mark.parametrize("count", [2000, 2400, 2800])
async def test_resuming_an_abandoned_build_reports_its_duplicates(count):
    faulty_backend, now = FaultInjectingBackend(), [1e9]
    async with open_db(faulty_backend, clock=lambda: now[0]) as db:
        collection = await create_populated_collection(db, [*({"n": n} for n in range(count)), {"n": 0}])
        barrier = faulty_backend.barriers["flush"] = Barrier()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: collection.create_index("n", unique=True))
            await wait_until(barrier.reached.is_set)
            tasks.cancel_scope.cancel()
        barrier.opened.set()
    now[0] += 60
    async with open_db(faulty_backend, clock=lambda: now[0]) as db:
        with anyio.fail_after(30), pytest.raises(UniqueViolationError):
            await db.collection("things").create_index("n", unique=True)


async def test_rejected_or_dropped_index_leaves_no_entries():
    faulty_backend = FaultInjectingBackend()
    async with open_db(faulty_backend) as db:
        collection = await create_populated_collection(db, [*make_values(1000), {"n": 0}])
        with pytest.raises(UniqueViolationError):
            await collection.create_index("n", unique=True)
        await collection.create_index("n")
        await collection.drop_index("n")

        def list_index_keys():
            stored = {key: value for batch in list(faulty_backend.batches) for key, value in batch.items()}
            return [key for key in stored if stored[key] is not None and key[:1] in (keys.INDEXES, keys.BUILDS)]

        await wait_until(lambda: not list_index_keys())
