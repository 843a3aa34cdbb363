from dataclasses import dataclass
from datetime import timedelta

import anyio
import pytest

from feltdb_async import CommitTime, InvalidRequestError
from feltdb_async.work import LeaseLostError, Queue
from tests.support.waiting import cancel_after

pytestmark = pytest.mark.anyio


@dataclass
class Email:
    to: str


@pytest.mark.parametrize("taken_over", [False, True])
async def test_expired_claim_rejects_every_job_operation(db, clock, taken_over):
    queue = Queue(db, "q")
    id = await queue.enqueue(1)
    stale = await queue.claim(lease=10)
    clock.advance(10)
    if taken_over:
        assert (await queue.claim()).attempt == 2
    before = await queue.get(id)
    for call in (stale.complete, stale.heartbeat, stale.release, lambda: stale.checkpoint(1), lambda: stale.fail("")):
        with pytest.raises(LeaseLostError):
            await call()
    assert await queue.get(id) == before


async def test_job_whose_claims_all_expire_is_dead_retained_and_retryable(db, clock):
    queue = Queue(db, "q")
    id = await queue.enqueue(1, max_attempts=3)
    for attempt in (1, 2, 3):
        assert (await queue.claim(lease=10)).attempt == attempt
        clock.advance(10)
    assert await queue.claim() is None
    clock.advance(timedelta(days=400))
    [dead] = await queue.list("dead")
    assert (dead.id, dead.error) == (id, "The claim of attempt 3 ran out.")
    assert [await queue.retry(id), await queue.retry(id)] == [True, False]
    assert (await queue.claim()).attempt == 1


async def test_heartbeats_and_checkpoints_extend_claim(db, clock):
    queue = Queue(db, "q")
    await queue.enqueue(1)
    job = await queue.claim(lease=10)
    for extend_claim in (job.heartbeat, lambda: job.checkpoint(1), job.complete):
        clock.advance(9)
        assert await queue.claim() is None
        await extend_claim()


async def test_retries_back_off_up_to_a_limit(db, clock):
    queue = Queue(db, "q", backoff=10, max_backoff=30)
    id = await queue.enqueue(1)
    for delay in (10, 20, 30, 30):
        await (await queue.claim()).fail("no")
        clock.advance(delay * 0.74)
        assert await queue.claim() is None
        clock.advance(delay * 0.27)
    await (await queue.claim()).fail(ValueError("bad \udc80"))
    job = await queue.get(id)
    assert (job.state, job.error) == ("dead", "ValueError: bad \\udc80")


async def test_finished_jobs_expire_after_a_week_and_free_their_keys(db, clock):
    queue = Queue(db, "q")
    done = await queue.enqueue(1, key="k")
    await (await queue.claim()).complete()
    cancelled, revived = await queue.enqueue(2), await queue.enqueue(3)
    assert all([await queue.cancel(cancelled), await queue.cancel(revived), await queue.retry(revived)])
    assert not await queue.cancel(done)
    clock.advance(timedelta(weeks=1, seconds=-1))
    assert sum((await queue.counts()).values()) == 3
    clock.advance(1)
    assert sum((await queue.counts()).values()) == 1
    await queue.enqueue("another", key="k")
    assert [job.payload async for job in queue.iterate("ready")] == [3, "another"]


@pytest.mark.parametrize("end", [Queue.cancel, Queue.delete])
async def test_cancelling_or_deleting_a_job_ends_its_claim(db, end):
    queue = Queue(db, "q")
    id = await queue.enqueue(1)
    job = await queue.claim()
    assert [await end(queue, id), await end(queue, id)] == [True, False]
    with pytest.raises(LeaseLostError):
        await job.complete()


async def test_payload_is_decoded_as_model(db):
    queue = Queue(db, "q", model=Email)
    await queue.enqueue(Email("ada"))
    assert (await queue.claim()).payload == Email("ada")


async def test_cancelled_claim_loses_no_job_and_counts_no_attempt(durable_store):
    async with durable_store.open() as db:
        queue = Queue(db, "q")
        id = await queue.enqueue(1)
        for steps in range(30):
            if job := await cancel_after(steps, queue.claim):
                await job.release()
            await db.collection("c").put("after", {})
            job = await queue.get(id)
            assert (job.state, job.attempt) == ("ready", 0)


async def test_idle_workers_read_nothing(db, faults):
    queue, claimed = Queue(db, "q"), []

    async def wait():
        claimed.append(await queue.claim(wait=600))

    await queue.counts()
    with anyio.fail_after(30):
        async with anyio.create_task_group() as tasks:
            for _ in range(3):
                tasks.start_soon(wait)
            await anyio.wait_all_tasks_blocked()
            await anyio.sleep(0.1)
            with faults.failing_reads():
                await anyio.sleep(0.3)
            for n in range(3):
                await queue.enqueue(n)
    assert sorted(job.payload for job in claimed) == [0, 1, 2]
    assert await queue.claim(wait=0.01) is None


async def test_field_size_limits_keep_job_claimable(db):
    queue, large, too_large = Queue(db, "q", backoff=0), bytes(5 * 2**20 - 5), bytes(5 * 2**20)
    with pytest.raises(InvalidRequestError, match="5 MiB"):
        await queue.enqueue(too_large)
    await queue.enqueue(large)
    job = await queue.claim()
    for call in (job.checkpoint, job.complete):
        with pytest.raises(InvalidRequestError, match="5 MiB"):
            await call(too_large)
    await job.checkpoint(large)
    await job.fail("x" * 10**6)
    await (await queue.claim()).complete(large)


@pytest.mark.parametrize(
    "bad",
    [{"payload": object()}, {"key": ""}, {"key": 1}, {"delay": float("nan")}, {"priority": 1.5}, {"max_attempts": 0}],
)
async def test_invalid_input_is_rejected_by_name(db, bad):
    with pytest.raises(InvalidRequestError, match=next(iter(bad))):
        await Queue(db, "q").enqueue(**{"payload": 1} | bad)


async def test_commit_time_uses_store_time_and_retry_is_duplicate(db, clock):
    now = await db.now()
    for _ in range(2):
        async with db.transaction("t") as tx:
            tx.upsert("c", "k", {"at": CommitTime(), "due": CommitTime(timedelta(seconds=1.5))})
        clock.advance(60)
    assert (await db.collection("c").get("k")).value == {"at": now, "due": now + timedelta(seconds=1.5)}
    with pytest.raises(InvalidRequestError, match="CommitTime"):
        await db.collection("c").update("k", {"at": CommitTime("soon")})


async def test_highest_priority_is_claimed_first_however_many_jobs_are_due(store, clock):
    async with store.open(clock=clock) as db:
        queue = Queue(db, "q")
        await queue.enqueue("abandoned", priority=8)
        await queue.claim(lease=25)
        async with db.transaction() as tx:
            for _ in range(520):
                queue.stage(tx, "low", delay=10)
            queue.stage(tx, "high", delay=20, priority=9)
            queue.stage(tx, "not due", delay=31, priority=10)
        clock.advance(30)
        assert [(await queue.claim()).payload for _ in range(3)] == ["high", "abandoned", "low"]
