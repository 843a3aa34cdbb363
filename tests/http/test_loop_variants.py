"""A quick pass with eager tasks and with uvloop. `FELTDB_TEST_LOOP` runs the whole suite on either."""

import sys

import anyio
import pytest

from feltdb_async import Increment, open_db
from feltdb_async.testing.conformance.database.base import gather_outcomes
from tests.support.loop_variant.sitecustomize import LOOP_FACTORIES
from tests.support.server_process import serve_in_task

pytestmark = pytest.mark.anyio


@pytest.fixture(params=LOOP_FACTORIES)
def anyio_backend(request):
    if request.param == "uvloop" and sys.platform == "win32":
        pytest.skip("uvloop does not support Windows.")
    return "asyncio", {"loop_factory": LOOP_FACTORIES[request.param]}


async def check_writes_reads_and_feed(db):
    counters, start_revision = db.collection("counters"), await db.revision()

    async def increment_in_transaction(tx):
        tx.put(counters, "a", {"n": (await tx.get(counters, "a")).value["n"] + 1})

    async def collect_revisions():
        async with db.watch(start_revision) as feed:
            return [(await anext(feed)).revision for _ in range(20)]

    with anyio.fail_after(30):
        increments = [counters.upsert("a", {"n": Increment(1)}) for _ in range(20)]
        revisions, *_ = await gather_outcomes([collect_revisions(), *increments])
        assert revisions == [*range(start_revision + 1, start_revision + 21)]
        assert await gather_outcomes(db.transact(increment_in_transaction) for _ in range(5)) == [None] * 5
        record, page = await gather_outcomes([counters.get("a"), counters.query()])
    assert (record.value, page.records) == ({"n": 25}, [record])


async def test_local_store(durable_store):
    async with open_db(durable_store.target) as db:
        await check_writes_reads_and_feed(db)


async def test_server_and_remote_client():
    async with open_db("memory://") as db, serve_in_task(db) as server, server.connect() as remote:
        await check_writes_reads_and_feed(remote)
