"""A large payload, checkpoint or result is stored apart from its job's record, and lives exactly as long."""

import tracemalloc
from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace

import pytest

from feltdb_async import CommitTime, ForbiddenError, IdempotencyConflictError
from feltdb_async.core.encoding.identifiers import SystemName
from feltdb_async.core.transaction import external_fields
from feltdb_async.http import Keys
from feltdb_async.work import Queue
from tests.support.server_process import serve_in_task

pytestmark = pytest.mark.anyio
asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])

MIB = 2**20
JOBS = SystemName("_felt.queue.q")
PAYLOADS = SystemName("_felt.queue-payload.q")
PAYLOAD, CHECKPOINT, RESULT = "p" * 20_000, "c" * 20_000, "r" * 20_000


@contextmanager
def measure_allocations():
    measurement = SimpleNamespace(peak_bytes=None)
    tracemalloc.start()
    try:
        yield measurement
        _, measurement.peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


async def count_external_records(db):
    names = [SystemName(f"_felt.queue-{field}.q") for field in ("payload", "checkpoint", "result")]
    return sum([await db.collection(name).count() for name in names])


@asyncio_only
async def test_claim_reads_one_payload_however_many_jobs_are_due(store, clock, anyio_backend):
    async with store.open(clock=clock) as db:
        queue = Queue(db, "q")
        async with db.transaction() as tx:
            for _ in range(20):
                queue.stage(tx, bytes(MIB // 4), delay=10)
        await db.compact()
        clock.advance(10)
        with measure_allocations() as allocations:
            assert (await queue.claim()).payload == bytes(MIB // 4)
        assert allocations.peak_bytes < 4 * MIB


@asyncio_only
async def test_state_changes_do_not_copy_large_fields(store, anyio_backend):
    async with store.open() as db:
        queue = Queue(db, "q")
        await queue.enqueue(bytes(2 * MIB))
        job = await queue.claim()
        await job.checkpoint(bytes(2 * MIB))
        await db.compact()
        with measure_allocations() as allocations:
            await job.heartbeat()
            await job.checkpoint("small")
            await job.fail("Try again.")
            assert all([await change(job.id) for change in (queue.cancel, queue.retry, queue.delete)])
        assert allocations.peak_bytes < 2 * MIB


@pytest.mark.parametrize("removal", ["delete", "expiry", "purge", "reuse of the key"])
async def test_external_records_are_removed_with_their_job(db, clock, removal):
    queue = Queue(db, "q", keep_finished=60)
    id = await queue.enqueue(PAYLOAD, key="k")
    job = await queue.claim()
    await job.checkpoint(CHECKPOINT)
    await job.complete(RESULT)
    assert await queue.enqueue(PAYLOAD, key="k") == id
    with pytest.raises(IdempotencyConflictError):
        await queue.enqueue(RESULT, key="k")
    assert (await queue.get(id)).payload == PAYLOAD
    assert await count_external_records(db) == 3

    if removal == "delete":
        await queue.delete(id)
    elif removal == "purge":
        await db.collection(JOBS).purge(id)
    elif removal == "expiry":
        clock.advance(60)
        await db.compact()
    else:
        clock.advance(60)
        await queue.enqueue("small", key="k")
        new_job = await queue.claim()
        assert (new_job.payload, new_job.last_checkpoint) == ("small", None)
    assert await count_external_records(db) == 0


async def test_retried_job_keeps_its_payload_past_keep_finished(db, clock):
    queue = Queue(db, "q", keep_finished=60)
    id = await queue.enqueue(PAYLOAD)
    assert await queue.cancel(id) and await queue.retry(id)
    clock.advance(timedelta(days=1))
    await db.compact()
    assert (await queue.claim()).payload == PAYLOAD


async def test_jobs_with_inline_fields_from_format_2_are_converted(store, clock, monkeypatch):
    async with store.open(clock=clock) as db:
        queue = Queue(db, "q")
        with monkeypatch.context() as patch:
            patch.setattr(external_fields, "_MAX_INLINE_BYTES", 16 * MIB)
            await queue.enqueue(PAYLOAD, priority=2)
            await (await queue.claim(lease=10)).checkpoint(CHECKPOINT)
            await queue.enqueue(PAYLOAD, priority=1, delay=10)
            await queue.enqueue(PAYLOAD)
        assert await count_external_records(db) == 0
        assert [job.payload for job in await queue.list("delayed")] == [PAYLOAD]
        clock.advance(10)
        jobs = [await queue.claim() for _ in range(3)]
        assert [(job.payload, job.last_checkpoint) for job in jobs] == [(PAYLOAD, CHECKPOINT), *[(PAYLOAD, None)] * 2]
        assert await count_external_records(db) == 4
        await db.verify()


async def test_job_whose_payload_record_is_lost_is_marked_dead(db):
    queue = Queue(db, "q")
    damaged_id, intact_id = await queue.enqueue(PAYLOAD, priority=1), await queue.enqueue(PAYLOAD)
    await db.collection(PAYLOADS).delete(damaged_id)
    assert (await queue.claim()).id == intact_id
    [dead] = await queue.list("dead")
    assert (dead.id, dead.error) == (damaged_id, "The job record is malformed: its field 'payload' is missing.")


@asyncio_only
async def test_older_remote_client_sees_every_field_inline(db, anyio_backend):
    """It sends no `Prefer` header, and works on the job's record directly."""
    queue = Queue(db, "q")
    id = await queue.enqueue(PAYLOAD)
    first_attempt = await queue.claim()
    await first_attempt.checkpoint(CHECKPOINT)
    await first_attempt.release()
    async with serve_in_task(db) as server, server.connect() as remote:
        assert "payload" not in (await remote.collection(JOBS).get(id)).value
        del remote._store.transport.headers["Prefer"]
        jobs = remote.collection(JOBS)
        [queried] = await jobs.query({"state": "ready"}, order_by=["rank", "at"], limit=10)
        records = [queried, await jobs.get(id), *await jobs.get_many([id])]
        claim = {"state": "running", "claim": b"token", "at": CommitTime(30), "due": queried.value["at"]}
        records.append(await jobs.update(id, claim, expected_version=queried.version))
        assert [(it.value["payload"], it.value["checkpoint"]) for it in records] == [(PAYLOAD, CHECKPOINT)] * 4

        await jobs.update(id, {"state": "done", "checkpoint": "small", "result": RESULT})
        done = await queue.get(id)
        assert (done.payload, done.checkpoint, done.result) == (PAYLOAD, "small", RESULT)
        assert await count_external_records(db) == 2
        await jobs.delete(id)
        assert await count_external_records(db) == 0


@asyncio_only
async def test_external_records_are_readable_with_the_queue_scope_and_never_writable(db, anyio_backend):
    other_id = await Queue(db, "other").enqueue(PAYLOAD)
    token = await Keys(db).create("worker", ["write-queue:q"])
    async with serve_in_task(db) as server, server.connect(token) as remote:
        id = await Queue(remote, "q").enqueue(PAYLOAD)
        assert (await Queue(remote, "q").claim()).payload == PAYLOAD
        with pytest.raises(ForbiddenError):
            await remote.collection(SystemName("_felt.queue-payload.other")).get(other_id)
        with pytest.raises(ForbiddenError):
            await remote.collection(PAYLOADS).delete(id)
