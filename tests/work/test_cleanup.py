"""Space and history that are no longer needed can be freed."""

import itertools
import random

import pytest

from feltdb_async import ForbiddenError, StorageFullError
from feltdb_async.core.encoding.identifiers import SystemName
from feltdb_async.http import Keys
from feltdb_async.work import AgentState, Content
from feltdb_async.work.content.blob_storage import BlobStorage
from tests.support.server_process import serve_in_task

pytestmark = pytest.mark.anyio


async def count_agent_records(db):
    names = ("tasks", "leases", "checkpoints", "uncertain", "settled")
    return sum([await db.collection(SystemName(f"_felt.agent.{name}")).count() for name in names])


async def create_task_with_history(agents, task_id):
    ownership = await agents.acquire(await agents.create("Refund", id=task_id), owner="planner")
    await ownership.checkpoint(1, "Approved")
    await ownership.intend("notify")
    await ownership.settle("notify", "sent")
    await ownership.intend("pay")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_compact_frees_an_expired_blob_and_keeps_the_others(durable_store, clock, anyio_backend):
    async with durable_store.open(clock=clock) as db:
        content = Content(db)
        await content.put(random.Random(1).randbytes(6_000_000), keep=60)
        blobs = {await content.put(b"kept", keep=61), await content.put(b"referenced")}
    clock.advance(60)
    async with durable_store.open(clock=clock) as db:
        await db.compact()
        assert await db.size() < 2_000_000
        assert {blob async for blob in Content(db).list()} == blobs


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_server_frees_expired_blobs_for_a_client_that_only_sends_compact(db, clock, anyio_backend):
    await Content(db).put(b"temporary", keep=60)
    clock.advance(60)
    async with serve_in_task(db) as server:
        async with server.connect(await Keys(db).create("uploader", ["write-content"])) as remote:
            with pytest.raises(ForbiddenError):
                await remote._store.compact()
        assert await BlobStorage(db).chunks.count() == 1
        async with server.connect() as remote:
            await remote._store.compact()
        assert await BlobStorage(db).chunks.count() == 0


@pytest.mark.parametrize("commit_count", range(1, 5))
async def test_interrupted_delete_task_keeps_the_task_until_it_is_repeated(db, monkeypatch, commit_count):
    agents, commit, calls = AgentState(db), db._store.commit, itertools.count(1)

    async def commit_or_fail(request):
        if next(calls) > commit_count:
            raise StorageFullError("The disk is full.")
        return await commit(request)

    await create_task_with_history(agents, "refund")
    with monkeypatch.context() as patch, pytest.raises(StorageFullError):
        patch.setattr(db._store, "commit", commit_or_fail)
        await agents.delete_task("refund")
    assert (await agents.get("refund")).status == "cancelled"
    assert await agents.delete_task("refund")
    assert await count_agent_records(db) == 0
