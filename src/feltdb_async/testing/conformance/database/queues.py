"""Tests of durable queues."""

from datetime import timedelta

import anyio
import pytest

from feltdb_async import ConditionalConflictError, Database, IdempotencyConflictError, Increment
from feltdb_async.testing.conformance.database.base import ContractBase, Reopen, gather_outcomes, read_stored
from feltdb_async.work import LeaseLostError, Queue


class QueuesContract(ContractBase):
    async def test_jobs_persist_across_reopen_and_are_claimed_by_priority_then_age(
        self, db: Database, reopen: Reopen
    ) -> None:
        queue = Queue(db, "q")
        for payload, priority in [("low", -1), ("old", 0), ("high", 5), ("new", 0)]:
            await queue.enqueue(payload, priority=priority)
        await queue.enqueue("later", delay=600, priority=9)
        queue = Queue(await reopen(), "q")
        jobs = [await queue.claim() for _ in range(5)]
        assert [job and job.payload for job in jobs] == ["high", "old", "new", "low", None]
        assert await queue.counts() == {"ready": 0, "delayed": 1, "running": 4, "done": 0, "dead": 0, "cancelled": 0}

    async def test_concurrent_claims_get_distinct_jobs(self, db: Database) -> None:
        queue = Queue(db, "q")
        async with db.transaction() as tx:
            ids = [queue.stage(tx, n) for n in range(10)]
        jobs = await gather_outcomes(Queue(db, "q").claim() for _ in range(14))
        assert sorted(job.id for job in jobs if job is not None) == sorted(ids)

    async def test_enqueue_deduplicates_by_key_and_rejects_a_different_payload(self, db: Database) -> None:
        queue = Queue(db, "q")
        [id] = set(await gather_outcomes(queue.enqueue({"a": 1, "b": 2}, key="k") for _ in range(4)))
        job = await queue.claim()
        assert job is not None
        await job.complete("sent")
        assert await queue.enqueue({"b": 2, "a": 1}, key="k") == id
        with pytest.raises(IdempotencyConflictError):
            await queue.enqueue({"a": 2}, key="k")
        assert [(done.id, done.result) for done in await queue.list("done")] == [(id, "sent")]
        assert await queue.claim() is None

    async def test_a_staged_job_commits_with_its_transaction_and_only_once(self, db: Database) -> None:
        queue = Queue(db, "q")
        with pytest.raises(ConditionalConflictError):
            async with db.transaction() as tx:
                queue.stage(tx, "rejected")
                tx.require("orders", "absent")
        ids = set()
        for _ in range(2):
            async with db.transaction("order") as tx:
                tx.insert("orders", "7", {})
                ids.add(queue.stage(tx, "ship", delay=600))
        assert [job.id for job in await queue.list("delayed")] == list(ids)
        assert await queue.list("ready") == []

    async def test_only_the_current_claim_can_commit_job_effects(self, db: Database) -> None:
        queue = Queue(db, "q", backoff=0)
        await queue.enqueue(None)
        stale = await queue.claim()
        assert stale is not None
        await stale.checkpoint({"page": 3})
        await stale.fail("handler failed")
        job = await queue.claim(wait=30)
        assert job is not None
        assert (job.attempt, job.last_checkpoint) == (2, {"page": 3})
        with pytest.raises(LeaseLostError):
            await stale.heartbeat()
        committed = []
        for claim in (stale, job, job):
            tx = db.transaction()
            tx.upsert("totals", "t", {"n": Increment(1)})
            claim.stage_complete(tx)
            [outcome] = await gather_outcomes([tx.commit()])
            committed.append(not isinstance(outcome, LeaseLostError))
        assert committed == [False, True, False]
        assert await read_stored(db, "totals", "t") == (1, {"n": 1})

    async def test_large_payload_checkpoint_and_result_round_trip(self, db: Database, reopen: Reopen) -> None:
        payload, checkpoint, result = "p" * 20_000, "c" * 20_000, "r" * 20_000
        queue = Queue(db, "q")
        id = await queue.enqueue(payload)
        job = await queue.claim()
        assert job is not None
        await job.checkpoint(checkpoint)
        await job.release()
        queue = Queue(await reopen(), "q")
        job = await queue.claim()
        assert job is not None
        assert (job.payload, job.last_checkpoint) == (payload, checkpoint)
        await job.complete(result)
        [done] = await queue.list("done")
        assert (done.payload, done.checkpoint, done.result) == (payload, checkpoint, result)
        assert [await queue.get(id)] == [job async for job in queue.iterate("done")] == [done]

    async def test_job_with_a_negative_delay_is_ready(self, db: Database) -> None:
        queue = Queue(db, "q")
        ids = [await queue.enqueue(None, delay=-0.001), await queue.enqueue(None, delay=timedelta(days=-1))]
        assert [job.id for job in await queue.list("ready")] == ids

    async def test_waiting_claims_wake_for_new_and_for_delayed_jobs(self, db: Database) -> None:
        queue = Queue(db, "q")

        async def enqueue() -> set[str]:
            await anyio.sleep(0.02)
            return {await queue.enqueue(1), await queue.enqueue(2, delay=0.03)}

        with anyio.fail_after(30):
            *jobs, ids = await gather_outcomes([queue.claim(600, wait=600), queue.claim(600, wait=600), enqueue()])
        assert {job.id for job in jobs} == ids
