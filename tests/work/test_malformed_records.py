"""A client with a feature's scope can write any record into its collections. That must not affect the other records."""

from dataclasses import dataclass
from datetime import UTC, datetime

import anyio
import pytest

from feltdb_async import JournalCorruptionError, NotFoundError, Unset
from feltdb_async.core.encoding.identifiers import SystemName, make_id
from feltdb_async.work import AgentState, Content, Leases, Queue, TaskStateError
from feltdb_async.work.content.blob_storage import BlobStorage, compute_chunk_digest
from feltdb_async.work.waiting import run_in_background
from tests.support.waiting import wait_until

pytestmark = pytest.mark.anyio

PAST = datetime(2020, 1, 1, tzinfo=UTC)
VALID_JOB = {"rank": 0, "at": PAST, "due": PAST, "payload": 1, "priority": 0, "attempt": 0, "max_attempts": 5}


def generate_malformed_jobs():
    for state in ("ready", "delayed", "running"):
        job = VALID_JOB | {"state": state}
        yield {"state": state, "rank": 0}
        yield {name: value for name, value in job.items() if name != "payload"}
        yield job | {"attempt": 2**63}
        yield job | {"notes": bytes(300_000)}
        for name in ("at", "priority", "attempt", "max_attempts"):
            for invalid_value in (None, "1", [1]):
                yield job | {name: invalid_value}
    yield VALID_JOB | {"state": "ready", "rank": None}
    yield VALID_JOB | {"state": "running", "due": None}
    yield {"state": "ready", "rank": 0, "at": PAST, "external_fields": ["payload", 7]}


async def test_worker_marks_malformed_jobs_dead_and_continues(store):
    async def handle_job(job):
        return job.payload

    async with store.open() as db:
        queue, jobs = Queue(db, "q"), {f"{index:03}": job for index, job in enumerate(generate_malformed_jobs())}
        async with db.transaction() as tx:
            for id, job in jobs.items():
                tx.put(SystemName("_felt.queue.q"), id, job)
        listed = [job for state in ("ready", "delayed", "running") for job in await queue.list(state)]
        assert len(listed) == len(jobs)
        valid_id = await queue.enqueue("valid", delay=0.001, priority=-1)

        async def is_drained():
            counts = await queue.counts()
            return counts["dead"] + counts["done"] == len(jobs) + 1

        async with run_in_background(lambda: queue.run(handle_job, concurrency=2)):
            await wait_until(is_drained)
        assert (await queue.get(valid_id)).result == "valid"
        dead_jobs = await queue.list("dead")
        assert {job.id for job in dead_jobs} == jobs.keys()
        assert all(job.error.startswith("The job record is malformed: its field") for job in dead_jobs)
        assert all(job.payload == jobs[job.id].get("payload") for job in dead_jobs)
        assert await queue.retry("000")
        assert (await queue.claim()).id == "000"


async def test_job_without_a_state_can_be_read_and_deleted(db):
    queue = Queue(db, "q")
    await db.collection(SystemName("_felt.queue.q")).put("empty", {})
    assert (await queue.get("empty")).state == "dead"
    assert [await queue.cancel("empty"), await queue.delete("empty")] == [False, True]


@dataclass
class Email:
    address: str

    def __post_init__(self):
        self.address.split("@")[1]


@pytest.mark.parametrize("payload", [{"recipient": 7}, {"address": "raises IndexError"}])
async def test_listing_includes_payload_that_fails_the_model(db, payload):
    invalid_id = await Queue(db, "q").enqueue(payload, priority=1)
    queue = Queue(db, "q", model=Email)
    await queue.enqueue(Email("ada@example.com"))
    invalid, valid = jobs = await queue.list("ready")
    assert invalid.payload == payload and invalid.payload_error
    assert (valid.payload, valid.payload_error) == (Email("ada@example.com"), None)
    assert [job async for job in queue.iterate("ready")] == jobs
    assert await queue.get(invalid_id) == invalid


async def test_unrelated_index_does_not_replace_the_queue_index(db):
    records = db.collection(SystemName("_felt.queue.q"))
    await records.create_index("attempt")
    await Queue(db, "q").claim()
    assert [index.fields for index in await records.indexes()] == [("attempt",), ("state", "rank", "at")]


async def test_lease_record_without_an_expiry_does_not_block_its_name(db):
    leases, records = Leases(db), db.collection(SystemName("_felt.leases"))
    await records.put("permanent", {})
    await records.put("temporary", {}, ttl=60)
    assert await leases.owner("permanent") is None
    with anyio.fail_after(30):
        async with leases.hold("permanent", ttl=60, owner="ada"):
            assert await leases.owner("permanent") == "ada"
    assert await leases.acquire("temporary", ttl=60) is None
    assert await leases.owner("temporary") is not None


@pytest.mark.parametrize("changes", [{"objective": Unset()}, {"token": "1"}, {"offer": {"id": 1}}, {"received": 7}])
async def test_malformed_task_is_left_out_of_listings_and_can_be_deleted(db, changes):
    agents = AgentState(db)
    for id in ("malformed", "valid"):
        ownership = await agents.acquire(await agents.create("Refund", id=id), owner="planner")
        await ownership.offer()
        await ownership.release()
    await db.collection(SystemName("_felt.agent.tasks")).update("malformed", changes)
    await db.collection(SystemName("_felt.agent.leases")).put("valid", {})
    assert [task.id async for task in agents.tasks("ready")] == ["valid"]
    assert [offer.task_id async for offer in agents.offers("auditor")] == ["valid"]
    assert await agents.acquire("valid", owner="auditor") is not None
    with pytest.raises(TaskStateError, match=f"malformed: its field '{next(iter(changes))}'"):
        await agents.acquire("malformed", owner="auditor")
    assert await agents.delete_task("malformed")
    assert await agents.get("malformed") is None


async def test_malformed_intent_is_reported_and_not_skipped(db):
    agents = AgentState(db)
    task_id = await agents.create("Refund")
    await db.collection(SystemName("_felt.agent.uncertain")).put(make_id(task_id, "pay"), {})
    with pytest.raises(TaskStateError, match="is malformed"):
        await agents.resume(task_id)


async def test_malformed_unreferenced_records_do_not_stop_reclamation(db, clock):
    content, storage = Content(db), BlobStorage(db)
    referenced = await content.put(b"referenced")
    await content.put(b"temporary", keep=60)
    for index, fields in enumerate(
        [{}, {"chunks": "1"}, {"chunks": 10**18}, {"blob": 7}, {"blob": "absent"}, {"blob": referenced.hash}]
    ):
        await storage.unreferenced.put(f"!{index}", {"due": PAST} | fields)
    clock.advance(60)
    with anyio.fail_after(30):
        assert [blob async for blob in Content(db).list()] == [referenced]
    assert (await storage.unreferenced.count(), await storage.chunks.count()) == (0, 1)


@pytest.mark.parametrize("changes", [{"size": Unset()}, {"references": "1"}, {"upload": None}, {"kept_until": 0}])
async def test_malformed_blob_counts_as_absent_until_it_is_put_again(db, changes):
    content = Content(db)
    malformed, valid = await content.put(b"malformed"), await content.put(b"valid")
    await BlobStorage(db).blobs.update(malformed.hash, changes)
    assert [blob async for blob in content.list()] == [valid]
    assert await content.stat(malformed.hash) is None
    for call in (content.read, content.retain, content.release):
        with pytest.raises(NotFoundError):
            await call(malformed.hash)
    assert await content.put(b"malformed") == malformed
    assert await content.read(malformed.hash) == b"malformed"


@pytest.mark.parametrize("data", [None, "text", b"short"])
async def test_malformed_chunk_is_reported_as_corruption(db, data):
    content, chunks = Content(db), BlobStorage(db).chunks
    blob = await content.put(b"a longer blob")
    [chunk] = await chunks.query()
    await chunks.put(chunk.id, {"data": data, "digest": compute_chunk_digest(chunk.id, b"short")})
    with pytest.raises(JournalCorruptionError):
        await anext(content.stream(blob.hash))
