"""Lost connections, hung clients, and a server that stops, rejects writes or does not respond."""

import signal

import anyio
import pytest

from feltdb_async import (
    CommitOutcomeUnknownError,
    FeltDBError,
    Increment,
    JournalCorruptionError,
    Postgres,
    ServiceUnavailableError,
    StorageError,
    StorageFullError,
    open_db,
)
from tests.support.proxy import FAULT_MARKER

pytestmark = pytest.mark.anyio

# Tests wait this out, but on a busy machine it must also be enough to open a store.
TIMEOUT_SECONDS = 1


def increment_counter(db, transaction_id=None):
    tx = db.transaction(transaction_id=transaction_id)
    tx.upsert("things", "counter", {"n": Increment(1), "note": FAULT_MARKER})
    return tx.commit()


async def get_counter(db):
    record = await db.collection("things").get("counter")
    return record.value["n"] if record else 0


@pytest.mark.parametrize("fault", ["drop_request", "drop_response", "half_open", "truncate_request"])
async def test_commit_is_applied_exactly_once_after_connection_loss(proxy, proxied_url, fault):
    async with open_db(proxied_url, timeout=TIMEOUT_SECONDS) as db:
        await increment_counter(db)
        proxy.at_next_commit = fault
        await increment_counter(db)
        assert proxy.fault_injected.is_set()
        assert await get_counter(db) == 2


async def test_commit_that_cannot_be_looked_up_is_unknown_and_handle_stays_usable(proxy, proxied_url):
    async with open_db(proxied_url, timeout=TIMEOUT_SECONDS) as db:
        proxy.at_next_commit = "server_outage"
        with pytest.raises(CommitOutcomeUnknownError) as caught:
            await increment_counter(db, "once")
        assert caught.value.transaction_id == "once"
        proxy.rejects_connections = False
        assert (await increment_counter(db, "once")).duplicate
        await increment_counter(db)
        assert await get_counter(db) == 2


@pytest.mark.parametrize("outage", ["rejects_connections", "discards_requests"])
async def test_calls_fail_in_an_outage_and_work_after_it(proxy, proxied_url, outage):
    async def assert_call_fails(call, error_class):
        with pytest.raises(error_class):
            await call(db)

    async with open_db(proxied_url, timeout=TIMEOUT_SECONDS) as db:
        await increment_counter(db)
        await get_counter(db)
        setattr(proxy, outage, True)
        if outage == "rejects_connections":
            proxy.drop_connections()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(assert_call_fails, increment_counter, StorageError)
            for _ in range(64):
                tasks.start_soon(assert_call_fails, get_counter, ServiceUnavailableError)
        setattr(proxy, outage, False)
        await increment_counter(db)
        assert await get_counter(db) == 2


async def test_a_snapshot_that_lost_its_connection_fails_and_shows_no_later_state(proxy, proxied_url):
    async with open_db(proxied_url) as db, db.snapshot() as before:
        proxy.drop_connections()
        await increment_counter(db)
        with pytest.raises(ServiceUnavailableError):
            await get_counter(before)
        async with db.snapshot() as after:
            assert await get_counter(after) == 1


async def test_new_snapshot_works_while_one_of_the_same_state_has_lost_its_connection(proxy, proxied_url):
    async with open_db(proxied_url) as db:
        await increment_counter(db)
        async with db.snapshot():
            proxy.drop_connections()
            async with db.snapshot() as snapshot:
                assert await get_counter(snapshot) == 1


async def test_hung_writer_loses_write_lock_and_recomputes_its_batch(url):
    hanging, other = Postgres(url, timeout=TIMEOUT_SECONDS), Postgres(url)
    lock_acquired, released, seen = anyio.Event(), anyio.Event(), []

    async def append_slowly(view):
        seen.extend(await view.get([b"k"]))
        lock_acquired.set()
        await released.wait()
        return {b"k": (seen[-1] or b"") + b"slow"}

    async def write(view):
        return {b"k": b"quick "}

    for backend in (hanging, other):
        await backend.open("shared")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(hanging.turn, append_slowly)
        await lock_acquired.wait()
        await other.turn(write)
        released.set()
    assert seen == [None, b"quick "]
    assert await other.get([b"k"]) == [b"quick slow"]
    for backend in (hanging, other):
        await backend.close()


@pytest.mark.parametrize(("anyio_backend", "stop_signal"), [("asyncio", signal.SIGQUIT), ("trio", signal.SIGINT)])
async def test_a_restart_under_load_loses_and_repeats_nothing(server, url, anyio_backend, stop_signal):
    acknowledged, revisions, stopping = 0, [], False

    async def write(db):
        nonlocal acknowledged
        while not stopping:
            await increment_counter(db)
            acknowledged += 1

    async def wait_for_more_commits():
        target_count = acknowledged + 300
        while acknowledged < target_count:
            await anyio.sleep(0.01)

    async with open_db(url) as first, open_db(url) as second:
        async with anyio.create_task_group() as tasks:
            for db in (first, second) * 8:
                tasks.start_soon(write, db)
            await wait_for_more_commits()
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(server.stop, stop_signal)
                await anyio.to_thread.run_sync(server.start)
            await wait_for_more_commits()
            stopping = True
        assert await get_counter(first) == acknowledged
        async with second.watch(0) as feed:
            while len(revisions) < acknowledged:
                revisions.append((await anext(feed)).revision)
        assert revisions == list(range(1, acknowledged + 1))
        await first.verify()


@pytest.mark.parametrize(
    ("condition", "error_class"),
    [("disk_full", StorageFullError), ("io_error", StorageError), ("data_corrupted", JournalCorruptionError)],
)
@pytest.mark.parametrize("when", ["IMMEDIATE", "DEFERRED"])
async def test_write_that_server_rejects_is_not_stored(server, store, url, condition, error_class, when):
    async with open_db(url) as db:
        await server.alter(f"""
            CREATE FUNCTION feltdb_{store}.reject() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE {condition}; END';
            CREATE CONSTRAINT TRIGGER reject AFTER INSERT ON feltdb_{store}.entries INITIALLY {when}
                FOR EACH ROW EXECUTE FUNCTION feltdb_{store}.reject()""")
        with pytest.raises(FeltDBError) as caught:
            await increment_counter(db)
        assert isinstance(caught.value, error_class) and caught.value.committed is False
        await server.alter(f"DROP FUNCTION feltdb_{store}.reject CASCADE")
        await increment_counter(db)
        assert await get_counter(db) == 1


async def test_verify_finds_an_entry_that_the_index_has_lost(server, store, url):
    ready = f"UPDATE pg_index SET indisready = %s WHERE indrelid = 'feltdb_{store}.entries'::regclass"
    async with open_db(url) as db:
        server.sql(ready, [False])
        server.sql(f"INSERT INTO feltdb_{store}.entries VALUES ('unindexed', '')")
        server.sql(ready, [True])
        with pytest.raises(JournalCorruptionError, match="index"):
            await db.verify()
