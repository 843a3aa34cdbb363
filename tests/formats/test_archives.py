"""Every archived store opens with all its data, and each feature continues from the stored state."""

from contextlib import asynccontextmanager

import pytest

from feltdb_async import errors, open_db
from feltdb_async.http import Keys
from feltdb_async.work import AgentState, Content, Leases, Pin, Queue
from tests.formats import archives, checks
from tests.formats.feature_sample import (
    LARGE_BLOB,
    LARGE_PAYLOAD,
    ORDERS,
    count_view,
    open_queue,
    open_sync_client,
    open_sync_server,
)

pytestmark = pytest.mark.anyio

ARCHIVE_NAMES = sorted(path.name.removesuffix(".tar.xz") for path in archives.DIRECTORY.glob("*.tar.xz"))


@pytest.fixture(params=ARCHIVE_NAMES)
def open_archive(request, tmp_path):
    postgres_server = request.getfixturevalue("postgres_server") if request.param.startswith("postgres") else None

    @asynccontextmanager
    async def open_stores():
        server_target, client_target, values = await archives.load_archive(request.param, tmp_path, postgres_server)
        async with open_db(server_target) as server_db, open_db(client_target) as client_db:
            yield server_db, client_db, values

    return open_stores


async def test_current_format_has_an_archive_of_each_kind():
    async with open_db("memory://") as db:
        assert {f"{kind}-{db.deployment.format_version}" for kind in archives.KINDS} <= set(ARCHIVE_NAMES)


async def test_every_feature_continues_from_the_archived_state(open_archive):
    async with open_archive() as (db, client_db, values):
        await db.verify()
        await checks.check_values(db.collection("values"))
        await checks.check_idempotency_records(db)
        await checks.check_constraints(db)
        await checks.check_history(db.collection("people"))
        await check_expiry_and_versions(db)
        await check_indexes(db)
        await check_jobs(open_queue(db), values["job_ids"])
        await check_large_job(Queue(db, "reports"), values["large_job_id"])
        await check_leases(Leases(db), values["lease_token"])
        await check_agent_tasks(AgentState(db))
        await check_blobs(Content(db), values)
        await check_keys(Keys(db), values)
        await check_sync(db, client_db)
        for store in (db, client_db):
            await store.compact()
            await store.verify()


async def check_expiry_and_versions(db):
    assert (await db.collection("sessions").get("s")).expires_at.year > 2100
    assert (await db.collection("emptied").insert("gone", {})).version == 4
    duplicate = await count_view(db)
    assert (duplicate.version, duplicate.value["views"]) == (2, 1)
    assert (await db.collection("pages").get("home")).value == {"views": 1, "text": "x" * 3000}


async def check_indexes(db):
    orders = db.collection("orders")
    assert {record.id: record.value async for record in orders.iterate()} == ORDERS
    assert len(await orders.indexes()) == 4
    await db.compact()  # This completes the rebuild of indexes on nested paths.
    for where, order_by, expected_ids in [
        ([("address.city", "==", "Bern")], "-total", ["1", "2"]),
        ([("address.city", "==", "Bern")], ["address.city", "-total"], ["1", "2"]),
        ([("tags", "contains", "gift")], (), ["2"]),
        ([(("address.city",), "==", "literal key")], (), ["4"]),
    ]:
        page = await orders.query(where, order_by=order_by)
        assert page.plan.index is not None
        assert [record.id for record in page.records] == expected_ids
    with pytest.raises(errors.UniqueViolationError):
        await db.collection("accounts").put("c", {"login": {"email": "b@example.com"}})


async def check_jobs(queue, job_ids):
    jobs = {name: await queue.get(id) for name, id in job_ids.items()}
    assert all(job.payload == {"name": name} for name, job in jobs.items())
    for state in ("ready", "delayed", "running", "done", "dead", "cancelled"):
        assert jobs[state].state == state
    assert (jobs["retrying"].state, jobs["retrying"].error) == ("delayed", "Try later.")
    assert (jobs["done"].result, jobs["dead"].error) == ("sent", "The mailbox is full.")
    assert await queue.enqueue({"name": "ready"}, key="welcome") == job_ids["ready"]

    await queue.retry(job_ids["dead"])
    claimed_names = []
    while job := await queue.claim():
        claimed_names.append(job.payload["name"])
        await job.complete()
    assert sorted(claimed_names) == ["abandoned", "dead", "ready", "urgent"]
    assert claimed_names.index("urgent") < claimed_names.index("ready")


async def check_large_job(queue, job_id):
    job = await queue.claim()
    assert (job.id, job.payload) == (job_id, LARGE_PAYLOAD)
    await job.complete()
    assert (await queue.get(job_id)).payload == LARGE_PAYLOAD


async def check_leases(leases, released_token):
    assert await leases.acquire("held", ttl=1) is None
    assert (await leases.acquire("released", ttl=1)).token > released_token


async def check_agent_tasks(agents):
    for status in ("ready", "running", "blocked", "completed", "cancelled"):
        assert [task.id async for task in agents.tasks(status)] == [status]
    resumed = await agents.resume("running")
    assert resumed.checkpoint.state == {"cents": 500}
    assert list(resumed.checkpoint.evidence) == [Pin("orders", "1", 1), "invoice.pdf"]
    assert [intent.key for intent in resumed.uncertain] == ["pay"]
    [handoff] = [offer async for offer in agents.offers("auditor")]
    ownership = await agents.claim(handoff, owner="auditor")
    await ownership.settle("pay", {"paid": True})
    await ownership.complete()
    await agents.unblock("blocked")
    assert await agents.acquire("blocked", owner="planner") is not None


async def check_blobs(content, values):
    assert await content.read(values["temporary_blob"]) == b"temporary"
    await content.release(values["large_blob"])
    assert await content.read(values["large_blob"]) == LARGE_BLOB
    await content.release(values["large_blob"])
    assert await content.stat(values["large_blob"]) is None


async def check_keys(keys, values):
    key = await keys.authenticate(values["token"])
    assert (key.principal, key.scopes) == ("shop", ("write:orders",))
    with pytest.raises(errors.AuthenticationRequiredError):
        await keys.authenticate(values["revoked_token"])


async def check_sync(server_db, client_db):
    server = await open_sync_server(server_db)
    async with open_sync_client(client_db, server.connect("ada")) as client:
        assert await client.outbox_depth() == 6
        assert len(await client.attachments.pending()) == 1
        assert [(it.reason, it.columns) for it in await client.rejections()] == [("RLS_DENIED", {"owner": "bob"})]
        assert [it.loser_value for it in await client.overwrites()] == ["milk"]

        await client.sync()
        assert await client.outbox_depth() == 0
        assert await client.attachments.pending() == []
        assert len(await client.rejections()) == 1
        for db in (server_db, client):
            todos = {record.id: record.value async for record in db.collection("todos").iterate()}
            assert sorted(todos) == ["bread", "jam", "milk", "tea"]
            assert [todos["milk"][name] for name in ("title", "votes", "tags")] == ["oat milk", 1, ["dairy"]]
            assert (await db.collection("notes").get("n")).value["text"] == "second"

    async with open_db("memory://") as new_db, open_sync_client(new_db, server.connect("ada")) as new_client:
        await new_client.sync()
        assert await new_client.attachments.read("todos", "milk", "photo") == b"a carton"
        assert await new_client.attachments.read("todos", "bread", "photo") == b"a loaf"
