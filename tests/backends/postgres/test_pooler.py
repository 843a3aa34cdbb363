"""A store behind PgBouncer in transaction mode."""

import anyio
import pytest

from feltdb_async import Increment, open_db
from feltdb_async.testing.conformance.database.base import gather_outcomes
from tests.support import postgres
from tests.support.proxy import FAULT_MARKER, Proxy

pytestmark = pytest.mark.anyio

# PgBouncer itself sets each client's application_name.
SESSION_STATE = """
    SELECT name, setting FROM pg_settings WHERE source = 'session' AND name <> 'application_name'
    UNION ALL SELECT name, statement FROM pg_prepared_statements
    UNION ALL SELECT 'channel', pg_listening_channels()
    UNION ALL SELECT 'pid', pg_backend_pid()::text"""


async def test_no_state_is_left_in_the_pooled_session(server, store):
    with postgres.Pooler(server, pool_size=1) as pooler:
        state_before = pooler.sql(SESSION_STATE)
        async with open_db(pooler.url(store)) as db, db.watch("now") as feed, anyio.create_task_group() as tasks:
            tasks.start_soon(anext, feed)
            things = db.collection("things")
            await things.create_index("n")
            await anyio.sleep(0.1)  # The feed starts to listen.
            await gather_outcomes(things.put(str(n), {"n": n}) for n in range(10))
            assert await things.count([("n", ">=", 5)]) == 5
            assert (await things.get("1")).value == {"n": 1}
            await db.compact()
        assert pooler.sql(SESSION_STATE) == state_before


async def test_feed_sees_the_commits_of_another_handle(pooler, store):
    async with open_db(pooler.url(store)) as reader, open_db(pooler.url(store)) as writer, reader.watch("now") as feed:

        async def write_after_delay():
            await anyio.sleep(0.1)
            await writer.collection("things").put("a", {})

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(write_after_delay)
            assert (await anext(feed)).changes[0].id == "a"


@pytest.mark.parametrize("fault", ["drop_request", "drop_response", "half_open"])
async def test_commit_is_applied_once_when_the_connection_to_the_pooler_is_lost(pooler, store, fault):
    with Proxy(pooler.port) as proxy:
        async with open_db(pooler.url(store, port=proxy.port), timeout=1) as db:
            proxy.at_next_commit = fault
            await db.collection("things").upsert("a", {"n": Increment(1), "note": FAULT_MARKER})
            assert proxy.fault_injected.is_set()
            assert (await db.collection("things").get("a")).value["n"] == 1


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_commits_survive_a_crash_of_a_server_that_does_not_flush_by_default(primary, anyio_backend):
    primary.set_parameter("synchronous_commit", "off")
    primary.set_parameter("wal_writer_delay", "10s")
    with postgres.Pooler(primary, pool_size=3) as pooler:
        async with open_db(pooler.url()) as db:
            for n in range(20):
                pooler.sql("RESET ALL")
                await db.collection("things").put(str(n), {})
            primary.crash()
            primary.start()
            assert await db.collection("things").count() == 20
