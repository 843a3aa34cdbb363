"""A primary with a streaming standby: unreplicated commits, failover and switchover."""

import socket
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from types import SimpleNamespace

import anyio
import pytest

from feltdb_async import (
    CommitOutcomeUnknownError,
    ConditionalConflictError,
    Increment,
    StorageError,
    UniqueViolationError,
    open_db,
)
from feltdb_async.backends.postgres import views
from feltdb_async.sync import OwnerPolicy, SyncClient, SyncServer, Table
from tests.support.postgres import PASSWORD
from tests.support.server_process import serve_in_task
from tests.support.waiting import wait_until

pytestmark = pytest.mark.anyio

WAITING_FOR_STANDBY = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'"


@pytest.fixture
def anyio_backend():
    """Each test starts its own servers, so they run on one event loop only."""
    return "trio"


@asynccontextmanager
async def lose_commits_in_failover(primary, standby):
    """Promote the standby after the block, without the commits that the block made."""
    standby.wait_for_replay()
    standby.stop()
    yield
    primary.crash()
    standby.start()
    standby.promote()


async def pay(db):
    async def increment(tx):
        tx.upsert("accounts", "a", {"payments": Increment(1)})
        return "paid"

    return await db.transact(increment, transaction_id="pay", payload=1)


async def expect_unknown_outcome(write):
    with pytest.raises(CommitOutcomeUnknownError):
        await write()


@pytest.mark.parametrize("interruption", ["restart", "cancel"])
async def test_unreplicated_commit_and_its_duplicates_are_not_acknowledged(primary, standby, interruption):
    async with open_db(primary.url(), timeout=0.5) as db:
        put_order = partial(db.collection("orders").put, "1", {}, transaction_id="order")
        write = put_order if interruption == "restart" else partial(pay, db)
        primary.set_parameter("synchronous_standby_names", "*")
        await db.collection("orders").put("replicated", {})
        standby.stop()

        async def interrupt_waits():
            await wait_until(lambda: primary.sql(f"SELECT pid {WAITING_FOR_STANDBY}"))
            if interruption == "restart":
                primary.crash()
                primary.start()
            while True:
                await anyio.sleep(0.2)
                primary.sql(f"SELECT pg_cancel_backend(pid) {WAITING_FOR_STANDBY}")

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(interrupt_waits)
            await expect_unknown_outcome(write)
            assert await db.revision() == 2
            await expect_unknown_outcome(write)
            tasks.cancel_scope.cancel()
        standby.start()
        standby.wait_for_replay()
        await write()
        assert await db.revision() == 2


async def test_handle_discards_its_cached_catalog_after_a_failover(primary, standby):
    async with open_db(primary.url(fallback=standby)) as db:
        users = db.collection("users")
        await users.put("ada", {"name": "Ada", "email": "ada@example.com"})
        async with lose_commits_in_failover(primary, standby):
            await users.create_index("name", unique=True)
            assert await users.count({"name": "Ada"}) == 1
        async with open_db(standby.url()) as other_db:
            await other_db.collection("users").create_index("email", unique=True)
        assert await users.count({"name": "Ada"}) == 1
        with pytest.raises(UniqueViolationError):
            await users.put("other", {"name": "Augusta", "email": "ada@example.com"})
        await db.verify()


@pytest.mark.parametrize(("anyio_backend", "is_remote"), [("trio", False), ("asyncio", True)])
async def test_transact_that_spans_a_failover_runs_again(primary, standby, is_remote):
    async with open_db(primary.url(fallback=standby)) as db, AsyncExitStack() as stack:
        if is_remote:
            http_server = await stack.enter_async_context(serve_in_task(db))
            db = await stack.enter_async_context(http_server.connect())
        stock, read_values = db.collection("stock"), []
        await stock.put("lamp", {"left": 10})

        async def sell(tx):
            read_values.append(left := (await tx.get("stock", "lamp")).value["left"])
            if len(read_values) == 1:
                await failover.__aexit__(None, None, None)
                async with open_db(standby.url()) as other_db:
                    await other_db.collection("stock").put("lamp", {"left": 3})
            tx.put("stock", "lamp", {"left": left - 1})

        failover = lose_commits_in_failover(primary, standby)
        await failover.__aenter__()
        await db.collection("other").put("lost", {})
        await db.transact(sell)
        assert read_values == [10, 3]
        assert (await stock.get("lamp")).value == {"left": 2}


async def test_read_basis_is_valid_on_another_handle_until_a_restart(primary):
    async def write_on_new_handle(basis):
        async with open_db(primary.url()) as other_db, other_db.transaction() as tx:
            tx.fence(basis)
            tx.upsert("orders", "1", {"count": Increment(1)})

    async with open_db(primary.url()) as db:
        basis = await db.read_basis(records=[("stock", "lamp")])
        await write_on_new_handle(basis)
        primary.crash()
        primary.start()
        with pytest.raises(ConditionalConflictError, match="restarted or failed over"):
            await write_on_new_handle(basis)
        await write_on_new_handle(await db.read_basis(records=[("stock", "lamp")]))
        assert (await db.collection("orders").get("1")).value == {"count": 2}


async def test_sync_client_receives_rows_that_reuse_the_numbers_of_lost_changes(primary, standby):
    tables = [Table("todos")]
    async with open_db(primary.url(fallback=standby)) as db, open_db("memory://") as local:
        server = await SyncServer.open(db, tables=tables, policy=OwnerPolicy("owner"))
        client = await SyncClient.open(local, server.connect("ada"), tables=tables)
        await db.collection("todos").put("replicated", {"owner": "ada"})
        async with lose_commits_in_failover(primary, standby):
            await db.collection("todos").put("lost", {"owner": "ada"})
            await client.sync()
        await db.collection("todos").put("new", {"owner": "ada"})
        await client.sync()
        await client.sync()
        assert [record.id async for record in client.collection("todos").iterate()] == ["new", "replicated"]


async def test_reads_and_writes_follow_a_switchover(primary, standby):
    url = primary.url(fallback=standby)
    async with open_db(url) as writer, open_db(url) as reader:
        orders = [db.collection("orders") for db in (writer, reader)]
        await orders[0].put("1", {"total": 1})
        for collection in orders:
            assert await collection.get("1") and await collection.count() == 1
        standby.wait_for_replay()
        primary.set_parameter("default_transaction_read_only", "on")
        standby.promote()
        await orders[0].put("1", {"total": 2})
        for collection in orders:
            assert (await collection.get("1")).value == {"total": 2}
            assert await collection.count({"total": 2}) == 1


async def test_read_only_role_reads_and_its_writes_fail(server, store, url):
    async with open_db(url) as db:
        await db.collection("things").put("a", {})
    server.sql(f"""
        CREATE ROLE {store} LOGIN SUPERUSER PASSWORD '{PASSWORD}';
        ALTER ROLE {store} SET default_transaction_read_only = on""")
    async with open_db(server.url(store, user=store)) as db:
        assert await db.collection("things").count() == 1
        with pytest.raises(StorageError, match="read-only"):
            await db.collection("things").put("b", {})


async def test_connect_timeout_skips_a_silent_host_once(server, store):
    with socket.create_server(("127.0.0.1", 0)) as silent_host:
        url = server.url(store, port=silent_host.getsockname()[1], fallback=server)
        async with open_db(f"{url}&connect_timeout=2", timeout=3600) as db:
            await db.collection("things").put("a", {})
            assert await db.collection("things").get("a")
        silent_host.setblocking(False)
        silent_host.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent_host.accept()


async def test_overlapping_snapshots_do_not_keep_one_transaction_open(server, store, url, monkeypatch):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(views, "anyio", SimpleNamespace(current_time=lambda: clock.seconds))
    open_transactions = "SELECT pid, xact_start FROM pg_stat_activity WHERE application_name = %s AND state <> 'idle'"
    async with open_db(f"{url}&application_name={store}") as db:
        snapshot = await db.snapshot()
        first_transactions = set(server.sql(open_transactions, [store]))
        assert first_transactions
        for clock.seconds in range(1, 5):
            await db.collection("things").put("a", {})
            previous_snapshot, snapshot = snapshot, await db.snapshot()
            await previous_snapshot.close()
        await wait_until(lambda: first_transactions.isdisjoint(server.sql(open_transactions, [store])))
