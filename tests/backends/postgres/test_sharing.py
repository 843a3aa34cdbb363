"""Many tasks, handles and processes on one server."""

import subprocess
import time
from contextlib import AsyncExitStack

import anyio
import pytest

from feltdb_async import Postgres, open_db
from feltdb_async.testing.conformance.database.base import gather_outcomes
from tests.support.processes import request_all

pytestmark = pytest.mark.anyio


def test_eight_processes_create_one_store_and_lose_no_update(url, programs):
    workers = programs.start_workers(8)
    [store_id] = set(request_all(workers, "open", url, "shared"))
    assert len(store_id) == 32
    for _ in range(5):
        assert request_all(workers, "count", "n") == ["applied"] * 8
    assert sorted(request_all(workers, "count", "n", "once")) == ["applied"] + ["duplicate"] * 7
    assert request_all(workers, "get", "n") == [{"n": 41}] * 8


def test_forked_child_does_not_affect_parent_connections(url, programs):
    output, _ = programs.start("fork_on_postgres", url, stderr=subprocess.STDOUT).communicate()
    assert output.splitlines() == ["child: DATABASE_CLOSED", "child's own handle: 1", "snapshot: 1", "parent: 3"]


async def test_hundreds_of_open_snapshots_block_no_call_and_need_no_more_connections(server, store, url):
    async with open_db(f"{url}&application_name={store}") as db, AsyncExitStack() as stack:
        things, snapshots = db.collection("things"), []
        for n in range(200):
            await things.put("a", {"n": n})
            snapshots.append(await stack.enter_async_context(db.snapshot()))
        await db.compact()
        reads = [source.collection("things").get("a") for source in (*snapshots, *[db] * 64)]
        assert [record.value["n"] for record in await gather_outcomes(reads)] == [*range(200), *[199] * 64]
        [(connections,)] = server.sql("SELECT count(*) FROM pg_stat_activity WHERE application_name = %s", [store])
        assert connections <= 4


async def test_cancelled_reads_disturb_neither_a_snapshot_nor_later_reads(url):
    async with open_db(url) as db:
        things = db.collection("things")
        await gather_outcomes(things.put(str(n), {"n": n}) for n in range(40))
        async with db.snapshot() as snapshot:
            for n in range(40):
                for source in (things, snapshot.collection("things")):
                    for read in (lambda: source.get("0"), lambda: source.get_many(["1", "2"])):  # noqa: B023
                        with anyio.move_on_after(n / 100_000):
                            await read()
                    assert (await source.get(str(n))).value == {"n": n}


async def test_results_larger_than_one_fetch_are_returned_completely(url):
    entries = {bytes([n]): bytes([n]) * 6_000_000 for n in range(1, 6)}

    async def write(view):
        return entries

    backend = Postgres(url)
    await backend.open("shared")
    await backend.turn(write)
    view = await backend.view()
    keys = [b"\x05", b"missing", *entries]
    same = [
        await view.get(keys) == [entries.get(key) for key in keys],
        await view.scan(b"\x01", b"\xff", 4, False) == [*entries.items()][:4],
        await view.scan(b"\x01", b"\xff", 9, True) == [*entries.items()][::-1],
    ]
    await view.close()
    await backend.close()
    assert same == [True] * 3


async def test_a_write_takes_two_round_trips_and_a_read_one(proxy, proxied_url):
    async def write(view):
        await view.get([b"a", b"b"])
        await view.now()
        return {b"a": b"1", b"b": None}

    backend = Postgres(proxied_url)
    await backend.open("shared")
    await backend.get([b"a"])
    for call, round_trip_count in ((lambda: backend.turn(write), 2), (lambda: backend.get([b"a"]), 1)):
        proxy.requests.clear()
        await call()
        assert len(proxy.requests) == round_trip_count
    await backend.close()


@pytest.mark.parametrize("by", ["notification", "polling"])
async def test_feed_wakes_by_notification_alone_or_polling_alone(url, proxy, proxied_url, monkeypatch, by):
    if by == "notification":
        monkeypatch.setattr(Postgres, "poll_interval", 3600)
    else:
        monkeypatch.setattr(Postgres, "changed", lambda self: anyio.sleep_forever())

    async def write_soon():
        await anyio.sleep(0.05)
        await writer.collection("things").put("a", {})

    async with open_db(url) as writer, open_db(proxied_url) as reader, reader.watch("now") as feed:
        for revision in (1, 2):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(write_soon)
                assert (await anext(feed)).revision == revision


@pytest.mark.parametrize("error_seconds", [-86_400, 86_400])
async def test_expiry_follows_the_servers_clock(url, error_seconds):
    async with open_db(url, clock=lambda: time.time() + error_seconds) as db:
        things = db.collection("things")
        await things.put("long", {}, ttl=3600)
        await things.put("short", {}, ttl=0.01)
        async with db.snapshot():
            await anyio.sleep(0.02)
        assert [await things.get(id) is not None for id in ("long", "short")] == [True, False]
