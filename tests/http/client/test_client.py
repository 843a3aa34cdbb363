"""Concurrent clients, and the transaction ids that a client generates."""

import gc
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass

import httpx
import pytest

from feltdb_async import (
    CommitOutcomeUnknownError,
    IdempotencyUnverifiableError,
    Increment,
    Memory,
    ServiceUnavailableError,
    open_db,
)
from feltdb_async.core.encoding.identifiers import generate_transaction_id
from feltdb_async.core.schema import keys
from feltdb_async.testing import ManualClock
from feltdb_async.testing.conformance.database.base import gather_outcomes
from feltdb_async.testing.conformance.database.queries import create_populated_collection
from tests.support.server_process import ServerFixtures
from tests.support.waiting import wait_until

pytestmark = pytest.mark.anyio

DAY = 86_400


@dataclass
class CounterModel:
    n: int = 0


class TestClients(ServerFixtures):
    @pytest.fixture
    async def clients(self, server, store):
        async with AsyncExitStack() as stack:
            yield [await stack.enter_async_context(server.open(store)) for _ in range(8)]

    async def test_exactly_one_of_concurrent_clients_wins_each_race(self, clients):
        records = [db.collection("c") for db in clients]
        record = await records[0].put("a", {})
        for _ in range(50):
            results = await gather_outcomes(
                c.put("a", {"by": n}, expected_version=record.version) for n, c in enumerate(records)
            )
            (record,) = [result for result in results if not isinstance(result, Exception)]
            assert [result.committed for result in results if result is not record] == [False] * 7
            assert await records[0].get("a") == record

    async def test_large_response_does_not_block_concurrent_requests(self, server, store):
        values = [{"n": n, "text": "é" * (n % 3 * 200_000)} for n in range(24)]
        async with server.open(store) as db:
            collection = await create_populated_collection(db, values)
            ids = [f"{n:05}" for n in range(25)]
            many, one, again, page = await gather_outcomes(
                [
                    collection.get_many(ids),
                    collection.get(ids[0]),
                    collection.get_many(ids[::-1]),
                    collection.query(order_by="-n"),
                ]
            )
        assert [record and record.value for record in many] == [*values, None]
        assert (one, again, page.records) == (many[0], many[::-1], many[-2::-1])

    async def test_responses_are_freed_without_garbage_collection(self, server, store):
        def responses():
            return sum(type(it) is httpx.Response for it in gc.get_objects())

        async with server.open(store) as db:
            gc.disable()
            try:
                before = responses()
                for _ in range(20):
                    await db.revision()
                assert responses() - before < 5
            finally:
                gc.enable()

    async def test_concurrent_model_merges_lose_no_update(self, clients):
        typed_counters = [db.collection("c", CounterModel) for db in clients]
        records = await gather_outcomes(c.upsert("a", {"n": Increment(1)}) for c in typed_counters for _ in range(5))
        assert sorted(record.value.n for record in records) == [*range(1, 41)]

    async def test_concurrent_model_merges_with_one_transaction_id_apply_once(self, clients):
        typed_counters = [db.collection("c", CounterModel) for db in clients]
        records = await gather_outcomes(c.upsert("a", {"n": Increment(1)}, transaction_id="t") for c in typed_counters)
        assert [record.value for record in records] == [CounterModel(1)] * 8
        assert await clients[0].revision() == 1

    @pytest.mark.parametrize("retries", [0, 1])
    async def test_model_merge_applies_once_after_a_lost_response(self, server, store, proxy, retries):
        async with server.open(store, proxy, retries=retries) as db:
            typed_counters = db.collection("c", CounterModel)
            proxy.planned_faults = iter(["response"])
            (result,) = await gather_outcomes([typed_counters.upsert("a", {"n": Increment(1)})])
            if not retries:
                result = await typed_counters.upsert("a", {"n": Increment(1)}, transaction_id=result.transaction_id)
            assert (result.value, await db.revision()) == (CounterModel(1), 1)

    async def test_client_keeps_writing_after_a_generated_id_expires(self, server, store, proxy):
        async with server.open(store, proxy, retries=0) as db:
            counters = db.collection("c")
            proxy.planned_faults = iter(["response"])
            with pytest.raises(CommitOutcomeUnknownError) as raised:
                await counters.upsert("a", {"n": Increment(1)})
            id = raised.value.transaction_id
            server.request("set_time", store, time.time() + DAY - 600)
            assert (await counters.upsert("a", {"n": Increment(1)}, transaction_id=id)).value == {"n": 1}
            server.request("set_time", store, time.time() + DAY + 600)
            with pytest.raises(IdempotencyUnverifiableError):
                await counters.upsert("a", {"n": Increment(1)}, transaction_id=id)
            assert (await counters.upsert("a", {"n": Increment(1)})).value == {"n": 2}

    async def test_server_failure_during_a_read_raises_service_unavailable(self, server, store):
        async with server.open(store) as db:
            server.request("break_reads", store)
            for read in (lambda: db.collection("c").get("a"), db.collection("c").query):
                with pytest.raises(ServiceUnavailableError):
                    await read()


async def test_idempotency_records_of_generated_ids_are_deleted_after_a_day():
    backend, clock = Memory(), ManualClock()

    def read_stored(prefix):
        return len(backend.view().scan(prefix, keys.compute_prefix_end(prefix), 10_000, False))

    async with open_db(backend, clock=clock) as db:

        def write():
            id = generate_transaction_id(int(clock() * 1e6))
            return db.collection("c").upsert("a", {"n": Increment(1)}, transaction_id=id)

        await gather_outcomes(write() for _ in range(1200))
        clock.advance(DAY / 2)
        await write()
        assert read_stored(keys.GENERATED_IDEMPOTENCY_RECORDS) == read_stored(keys.BACK_REFERENCES) == 1201
        clock.advance(DAY / 2 + 1)
        await wait_until(lambda: read_stored(keys.GENERATED_IDEMPOTENCY_RECORDS) <= 1)
        assert read_stored(keys.GENERATED_IDEMPOTENCY_RECORDS) == read_stored(keys.BACK_REFERENCES) == 1
        await db.verify()
