import asyncio
from contextlib import asynccontextmanager
from functools import partial

import anyio
import pytest

from feltdb_async import DatabaseClosedError, open_db
from feltdb_async.work import Queue
from tests.support.waiting import wait_until

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def run_worker(queue, handler, **options):
    with anyio.fail_after(20):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(partial(queue.run, handler, **options))
            yield
            tasks.cancel_scope.cancel()


async def wait_for_counts(queue, **expected):
    async def has_expected_counts():
        return expected.items() <= (await queue.counts()).items()

    await wait_until(has_expected_counts)


async def test_run_survives_every_handler_outcome(db):
    async def handler(job):
        match job.payload:
            case "raises":
                raise KeyError("k")
            case "unstorable":
                return object()
            case "too large":
                return bytes(2**24 - 20)
            case "ends itself":
                await job.complete("own")
        return "returned"

    queue = Queue(db, "q", backoff=0)
    for payload in ("raises", "unstorable", "too large", "ends itself", "returns"):
        await queue.enqueue(payload, max_attempts=2)
    async with run_worker(queue, handler, concurrency=2):
        await wait_for_counts(queue, dead=3, done=2)
    assert {job.payload: job.result for job in await queue.list("done")} == {
        "ends itself": "own",
        "returns": "returned",
    }


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_handler_awaiting_cancelled_future_fails_only_its_job(db, anyio_backend):
    async def handler(job):
        if job.payload:
            future = asyncio.Future()
            future.cancel()
            await future

    queue = Queue(db, "q")
    await queue.enqueue(True, priority=1, max_attempts=1)
    await queue.enqueue(False)
    async with run_worker(queue, handler):
        await wait_for_counts(queue, dead=1, done=1)


async def test_run_extends_claim_and_cancels_handler_when_it_is_lost(db, clock):
    queue, started, stopped = Queue(db, "q"), anyio.Event(), anyio.Event()

    async def handler(job):
        started.set()
        try:
            await anyio.sleep_forever()
        finally:
            stopped.set()

    async def is_renewed():
        return ((await queue.get(id)).at - await db.now()).total_seconds() > 0.05

    id = await queue.enqueue(1)
    async with run_worker(queue, handler, lease=0.06):
        await started.wait()
        for _ in range(3):
            clock.advance(0.04)
            await wait_until(is_renewed)
        assert not stopped.is_set()
        await queue.cancel(id)
        await stopped.wait()
        await queue.enqueue(2)
        await wait_for_counts(queue, cancelled=1, running=1)


async def sleep_forever(job):
    await anyio.sleep_forever()


async def sleep_in_tasks(job):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(sleep_forever, job)
        await sleep_forever(job)


@pytest.mark.parametrize("handler", [sleep_forever, sleep_in_tasks])
async def test_cancelled_run_releases_its_jobs(db, clock, handler):
    queue = Queue(db, "q")
    for n in range(5):
        await queue.enqueue(n)
        clock.advance(1)
    async with run_worker(queue, handler, concurrency=3):
        await wait_for_counts(queue, running=3, ready=2)
    assert [(job.payload, job.attempt) for job in await queue.list("ready")] == [(n, 0) for n in range(5)]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_asyncio_task_cancellation_releases_jobs(db, anyio_backend):
    queue = Queue(db, "q")
    await queue.enqueue(1)
    task = asyncio.create_task(queue.run(sleep_forever, concurrency=2))
    await wait_for_counts(queue, running=1)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert [job.attempt for job in await queue.list("ready")] == [0]


async def test_run_raises_unwrapped_error_when_store_closes():
    async with open_db("memory://") as db, anyio.create_task_group() as tasks:

        async def close():
            await anyio.sleep(0.05)
            await db.close()

        tasks.start_soon(close)
        with anyio.fail_after(30), pytest.raises(DatabaseClosedError):
            await Queue(db, "q").run(sleep_forever, concurrency=3)
