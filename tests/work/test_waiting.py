"""What wakes the tasks that wait for a job or a lease, and what waiting costs."""

import anyio
import pytest

from feltdb_async.work import Leases, Queue
from feltdb_async.work.waiting import run_in_background
from tests.support.call_counter import count_calls
from tests.support.server_process import serve_in_task
from tests.support.waiting import wait_until

pytestmark = pytest.mark.anyio


async def check_advance_wakes_waiters(db, clock):
    queue, abandoned_queue, leases, events = Queue(db, "delayed"), Queue(db, "abandoned"), Leases(db), set()
    await queue.enqueue("delayed job", delay=3600)
    await abandoned_queue.enqueue("abandoned job")
    await abandoned_queue.claim(lease=3600)
    await leases.acquire("report", ttl=3600)

    async def handle_job(job):
        events.add(job.payload)

    async def claim_job():
        await handle_job(await abandoned_queue.claim(wait=7200))

    async def hold_lease():
        async with leases.hold("report", ttl=3600):
            events.add("lease")

    async with run_in_background(lambda: queue.run(handle_job), claim_job, hold_lease):
        await anyio.sleep(0.1)
        assert not events
        clock.advance(3600)
        await wait_until(lambda: events == {"delayed job", "abandoned job", "lease"})


async def test_manual_clock_wakes_waiters(store, clock):
    async with store.open(clock=clock) as db:
        await check_advance_wakes_waiters(db, clock)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_manual_clock_of_a_server_wakes_remote_waiters(db, clock, anyio_backend):
    async with serve_in_task(db) as server, server.connect() as remote:
        await check_advance_wakes_waiters(remote, clock)


async def test_manual_clock_wakes_a_live_query_whose_record_expires(db, clock):
    await db.collection("carts").put("1", {}, ttl=3600)
    async with db.collection("carts").live() as pages:
        assert len(await anext(pages)) == 1
        clock.advance(3600)
        with anyio.fail_after(30):
            assert len(await anext(pages)) == 0


async def test_lease_waiters_cost_linear_work_and_are_served_in_order(db):
    async def count_calls_for(waiter_count):
        arrivals, holders = [], []

        async def hold_lease(index):
            arrivals.append(index)
            async with Leases(db).hold("report", ttl=600):
                holders.append(index)

        with count_calls() as counter:
            async with anyio.create_task_group() as tasks:
                for index in range(waiter_count):
                    tasks.start_soon(hold_lease, index)
        assert holders == arrivals
        return counter.call_count

    assert await count_calls_for(40) < 16 * await count_calls_for(5)


async def test_cancelled_lease_waiter_lets_the_next_one_proceed(db):
    leases, acquired = Leases(db), anyio.Event()

    async def hold_lease():
        async with leases.hold("report", ttl=600):
            acquired.set()

    first_lease = await leases.acquire("report", ttl=600)
    async with anyio.create_task_group() as tasks:
        async with run_in_background(hold_lease):
            await anyio.wait_all_tasks_blocked()
            tasks.start_soon(hold_lease)
            await anyio.wait_all_tasks_blocked()
        assert not acquired.is_set()
        await first_lease.release()
        await wait_until(acquired.is_set)
