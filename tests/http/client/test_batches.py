"""Concurrent reads share a request, and the server postpones the rest of a batch that exceeds its time budget."""

import anyio
import pytest

from feltdb_async.testing.conformance.database.base import gather_outcomes
from tests.support.server_process import ServerFixtures
from tests.support.waiting import wait_until

pytestmark = pytest.mark.anyio

# Longer than a server spends on one batch.
SLOW_SECONDS = 0.06


async def read_by_query(collection, n):
    return (await collection.query({"n": n})).records


async def read_by_ids(collection, n):
    return await collection.get_many([str(n)])


class TestReadBatches(ServerFixtures):
    @pytest.fixture
    async def db(self, server, store, proxy):
        async with server.open(store, proxy) as db:
            yield db

    @pytest.fixture
    async def records(self, db, proxy):
        records = await gather_outcomes(db.collection("things").put(str(n), {"n": n}) for n in range(4))
        proxy.watched, proxy.writes = b"/v1/calls HTTP", 0
        return records

    async def test_concurrent_queries_share_a_request_and_get_their_own_results(self, db, records, proxy):
        found = await gather_outcomes(read_by_query(db.collection("things"), n % 4) for n in range(200))
        assert found == [[record] for record in records] * 50
        assert proxy.writes < 100

    @pytest.mark.parametrize("read", [read_by_query, read_by_ids])
    async def test_postponed_reads_get_their_own_results(self, server, store, db, records, proxy, read):
        server.request("slow_reads", store, SLOW_SECONDS)
        assert await gather_outcomes(read(db.collection("things"), n) for n in range(4)) == [[it] for it in records]
        assert 4 <= proxy.writes <= 7  # Each is finally sent in its own request, after at most three batches.

    async def test_postponed_read_uses_its_snapshot(self, server, store, db, records):
        server.request("slow_reads", store, SLOW_SECONDS)
        async with db.snapshot() as snapshot:
            await db.collection("things").delete_where([("n", ">=", 0)])
            collection = snapshot.collection("things")
            found = await gather_outcomes(
                [read_by_query(db.collection("things"), 0), read_by_query(collection, 1), collection.count()]
            )
        assert found == [[], [records[1]], 4]

    @pytest.mark.parametrize("read", [read_by_query, read_by_ids])
    async def test_repeated_slow_read_does_not_starve_other_tasks(self, server, store, db, records, read):
        server.request("slow_reads", store, SLOW_SECONDS)
        collection, completed = db.collection("things"), set()

        async def repeat_read(n):
            for _ in range(40):
                assert await read(collection, n) == [records[n]]
                completed.add(n)
                if len(completed) == 3:
                    return
            pytest.fail(f"Only the tasks {completed} completed.")

        async with anyio.create_task_group() as tasks:
            for n in range(3):
                tasks.start_soon(repeat_read, n)

    async def test_slow_queries_do_not_block_a_later_query(self, server, store, db, records, proxy):
        server.request("slow_reads", store, 600)
        collection = db.collection("things")
        with anyio.fail_after(20):
            async with anyio.create_task_group() as tasks:
                for sent in range(1, 6):
                    tasks.start_soon(collection.query)
                    await wait_until(lambda sent=sent: proxy.writes == sent)
                assert await collection.count() == 4
                tasks.cancel_scope.cancel()
