"""Fences and `transact` beyond the conformance tests: processes, abandoned reservations and log retention."""

import json
import time
from contextlib import asynccontextmanager
from functools import partial

import anyio
import pytest

from feltdb_async import ConditionalConflictError, Increment, Retention, VersionConflictError, open_db
from feltdb_async.core.transaction import read_validation
from feltdb_async.engine import deferred_writes
from feltdb_async.testing import ManualClock
from tests.support.processes import LOOPS
from tests.support.server_process import serve_in_task

pytestmark = pytest.mark.anyio


async def increment_counter(tx):
    n = (await tx.get("counters", "c")).value["n"] + 1
    tx.put("counters", "c", {"n": n})
    return n


def start_together(programs, store, modes):
    processes = [programs.start("contender", LOOPS[n % 2], store.target, mode) for n, mode in enumerate(modes)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * len(modes)
    for process in processes:
        print(file=process.stdin, flush=True)
    return processes


def test_contended_transact_across_processes_loses_no_increment(shared_store, programs):
    processes = start_together(programs, shared_store, ["count"] * 4 + ["slow"])
    reached = [n for process in processes for n in json.loads(process.stdout.readline())]
    assert sorted(reached) == list(range(1, 4 * 64 + 4 + 1))


@pytest.mark.parametrize("killed", [True, False], ids=["killed", "hung"])
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_abandoned_reservation_expires(shared_store, programs, killed):
    (process,) = start_together(programs, shared_store, ["stall"])
    assert process.stdout.readline() == "stalled\n"
    if killed:
        process.kill()
    async with shared_store.open() as db:
        with anyio.fail_after(30):
            assert await db.transact(increment_counter) == 3


async def test_reservation_blocks_only_transact_and_is_released_on_cancellation():
    # The clock is frozen, so the reservation cannot expire.
    async with open_db("memory://", clock=lambda: 1e9) as db:
        counters, losses, stalled = db.collection("counters"), [1, 2], anyio.Event()
        await counters.put("c", {"n": 0})

        async def lose_then_hang(tx):
            await increment_counter(tx)
            if not losses:
                stalled.set()
                await anyio.sleep_forever()
            losses.pop()
            await counters.update("c", {"n": Increment(1)})

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(db.transact, lose_then_hang)
            await stalled.wait()
            with pytest.raises(VersionConflictError, match="reserved by another transaction"):
                await db.transact(increment_counter, attempts=1)
            await counters.update("c", {"n": Increment(1)})
            tasks.cancel_scope.cancel()
        assert await db.transact(increment_counter, attempts=1) == 4


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_reservation_of_dead_process_expires_after_clock_steps_back(shared_store, programs):
    (process,) = start_together(programs, shared_store, ["stall"])
    assert process.stdout.readline() == "stalled\n"
    process.kill()
    async with shared_store.open(clock=lambda: time.time() - 3600) as db:
        with anyio.fail_after(30):
            assert await db.transact(increment_counter) == 3


@asynccontextmanager
async def hold_exclusive_reservation(db):
    """Run a transaction that conflicts three times and then waits. Yields the event that lets it commit."""
    attempt_count, is_holding, may_commit = 0, anyio.Event(), anyio.Event()

    async def conflict_then_wait(tx):
        nonlocal attempt_count
        await increment_counter(tx)
        if (attempt_count := attempt_count + 1) <= 3:
            await db.collection("counters").update("c", {"n": Increment(1)})
        elif attempt_count == 4:
            is_holding.set()
            await may_commit.wait()

    await db.collection("counters").put("c", {"n": 0})
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(db.transact, conflict_then_wait)
        await is_holding.wait()
        yield may_commit
        may_commit.set()


async def test_exclusive_reservation_defers_only_writes_in_its_scope(shared_store):
    clock = ManualClock()
    async with shared_store.open(clock=clock) as db, shared_store.open(clock=clock) as other_db:
        counters = other_db.collection("counters")
        async with hold_exclusive_reservation(db) as may_commit, anyio.create_task_group() as tasks:
            for _ in range(20):
                tasks.start_soon(counters.update, "c", {"n": Increment(100)})
            with anyio.move_on_after(0.03):
                await counters.put("c", {"cancelled": True})
            await counters.put("other", {})
            assert (await counters.get("c")).value == {"n": 3}
            may_commit.set()
        assert (await counters.get("c")).value == {"n": 2004}


@pytest.mark.parametrize("limit", ["maximum wait", "reservation expiry"])
async def test_deferred_write_waits_for_a_bounded_time(monkeypatch, limit):
    clock = ManualClock()
    monkeypatch.setattr(deferred_writes, "_MAX_WAIT_SECONDS", 0.05 if limit == "maximum wait" else 600)
    async with open_db("memory://", clock=clock) as db, hold_exclusive_reservation(db):
        with anyio.fail_after(30):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(db.collection("counters").update, "c", {"n": Increment(100)})
                await anyio.sleep(0.02)
                clock.advance(60 if limit == "reservation expiry" else 0)
        assert (await db.collection("counters").get("c")).value == {"n": 103}


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_server_defers_plain_http_writes_and_remote_wait_is_bounded(monkeypatch):
    async with open_db("memory://", clock=ManualClock()) as db, serve_in_task(db) as server:
        http_client = server.create_http_client()
        async with http_client, anyio.create_task_group() as tasks, hold_exclusive_reservation(db):
            tasks.start_soon(partial(http_client.put, "/v1/collections/counters/records/c", json={"n": 100}))
            await anyio.sleep(0.1)
            assert (await db.collection("counters").get("c")).value == {"n": 3}
        assert (await db.collection("counters").get("c")).value == {"n": 100}
        monkeypatch.setattr(deferred_writes, "_MAX_WAIT_SECONDS", 0.05)
        async with server.connect() as remote_db, hold_exclusive_reservation(db):
            record = await remote_db.collection("counters").update("c", {"n": Increment(100)})
            assert record.value == {"n": 103}


async def test_basis_is_valid_until_commit_log_is_trimmed_past_it(durable_store):
    async with open_db(durable_store.target, access=durable_store.access, retention=Retention(commits=3)) as db:
        basis = await db.read_basis(records=[("c", "untouched")])

        async def commit():
            async with db.transaction() as tx:
                tx.fence(basis)
                tx.add("other", {})

        for _ in range(4):
            await commit()
        with pytest.raises(ConditionalConflictError, match="older than the log") as raised:
            await commit()
        assert raised.value.failure.predicate == "fence"


async def test_transact_retries_when_read_record_expires():
    now = [1e9]
    async with open_db("memory://", clock=lambda: now[0]) as db:
        await db.collection("offers").put("o", {}, ttl=10)

        async def accept(tx):
            offer = await tx.get("offers", "o")
            now[0] += 11
            tx.put("responses", "a", {"accepted": offer is not None})

        await db.transact(accept)
        assert (await db.collection("responses").get("a")).value == {"accepted": False}


async def test_nested_transact_does_not_wait_for_the_enclosing_reservation():
    async with open_db("memory://", clock=ManualClock()) as db:  # No reservation expires under this clock.
        await db.collection("counters").put("c", {"n": 0})

        async def invalidate_own_read(tx):
            await tx.get("counters", "c")
            tx.put("reports", "r", {})
            await db.transact(increment_counter)

        with anyio.fail_after(20), pytest.raises(VersionConflictError, match="5 attempts"):
            await db.transact(invalidate_own_read, attempts=5)
        assert (await db.collection("counters").get("c")).value == {"n": 5}


async def test_fence_with_many_queries_examines_a_limited_number_of_writes(monkeypatch):
    monkeypatch.setattr(read_validation, "MAX_EXAMINED_CHANGES", 100)
    queries = [("events", {f"field_{index}": 1}) for index in range(20)]
    async with open_db("memory://") as db:

        async def write_unrelated_events():
            async with db.transaction() as tx:
                for _ in range(30):
                    tx.add("events", {})

        async def commit_fenced(basis):
            async with db.transaction() as tx:
                tx.fence(basis)
                tx.add("reports", {})

        async def count_events(tx):
            attempt_counts.append([await tx.count(*query) for query in queries])
            await write_unrelated_events()
            tx.add("reports", {})

        long_basis, short_basis = await db.read_basis(queries=queries), await db.read_basis(queries=queries[4:])
        await write_unrelated_events()
        with pytest.raises(ConditionalConflictError, match="examine over 100 later writes"):
            await commit_fenced(long_basis)
        await commit_fenced(short_basis)
        attempt_counts = []
        await db.transact(count_events)
        assert attempt_counts == [[0] * 20]
        assert await db.collection("reports").count() == 2
