import io
import random
import subprocess
import sys
from contextlib import aclosing

import anyio
import pytest
from blake3 import blake3

from feltdb_async import InvalidRequestError, JournalCorruptionError, NotFoundError, open_db
from feltdb_async.core.encoding.identifiers import SystemName
from feltdb_async.work import Content, LeaseLostError
from feltdb_async.work.content import upload

pytestmark = pytest.mark.anyio

MIB = 1024 * 1024
DATA = random.Random(0).randbytes(5 * MIB + 7)
HASH = blake3(DATA).hexdigest()


def get_chunk_collection(db):
    return db.collection(SystemName("_felt.content.chunks"))


async def generate_interrupted_source(on_pause):
    yield DATA[: 2 * MIB]
    await on_pause()
    yield DATA[2 * MIB :]


async def test_every_source_type_yields_the_same_deduplicated_blob(db):
    content = Content(db)
    buffers = (DATA[offset : offset + 70_001] for offset in range(0, len(DATA), 70_001))
    files = [io.BytesIO(DATA), anyio.wrap_file(io.BytesIO(DATA))]
    for count, source in enumerate([DATA, buffers, generate_interrupted_source(anyio.lowlevel.checkpoint), *files], 1):
        blob = await content.put(source)
        assert (blob.hash, blob.references, await get_chunk_collection(db).count()) == (HASH, count, 6)
    for _ in range(5):
        assert await content.read(HASH) == DATA
        await content.release(HASH)
    assert await get_chunk_collection(db).count() == 0


@pytest.mark.parametrize("size", [0, 1, MIB, MIB + 1])
async def test_range_read_equals_slice(db, size):
    content, data = Content(db), DATA[:size]
    blob = await content.put(data)
    for start, stop in [(0, None), (0, 0), (1, MIB), (MIB - 1, MIB + 9), (9 * MIB, None)]:
        assert await content.read(blob.hash, start, stop) == data[start:stop]


async def test_invalid_input_is_rejected(db):
    content = Content(db)
    for source in ("text", io.StringIO("text"), 7, [b"a", "b"]):
        with pytest.raises(InvalidRequestError, match="made of bytes"):
            await content.put(source)
    with pytest.raises(InvalidRequestError, match="hex digits"):
        await content.stat("abc")
    with pytest.raises(InvalidRequestError, match="range"):
        await content.read(HASH, -1)
    with pytest.raises(InvalidRequestError, match="transact"):
        await content.retain(HASH, tx=db.transaction())


async def test_stream_survives_release_only_if_blob_is_stored_again(db):
    content = Content(db)
    await content.put(DATA)
    assert (await anext(content.list())).hash == HASH
    stream = content.stream(HASH)
    assert await anext(stream) == DATA[:MIB]
    await content.release(HASH)
    await content.put(DATA)
    assert await anext(stream) == DATA[MIB : 2 * MIB]
    await content.release(HASH)
    with pytest.raises(NotFoundError):
        await anext(stream)


async def test_read_of_corrupt_chunk_raises(db):
    content = Content(db)
    await content.put(DATA)
    await get_chunk_collection(db).update(
        (await get_chunk_collection(db).query(limit=1)).records[0].id, {"data": bytes(MIB)}
    )
    with pytest.raises(JournalCorruptionError, match="Chunk 0"):
        await content.read(HASH, 5, 6)


async def test_references_commit_with_the_callers_transaction(db, clock):
    content = Content(db)
    await content.put(DATA, keep=60)
    unused = await content.put(b"unused", keep=60)
    with pytest.raises(InvalidRequestError, match="no reference"):
        await content.release(HASH)
    await db.transact(lambda tx: content.retain(HASH, tx=tx))
    clock.advance(61)

    async def release_twice(tx):
        await content.release(HASH, tx=tx)
        await content.release(HASH, tx=tx)

    with pytest.raises(NotFoundError):
        await db.transact(release_twice)
    assert await content.stat(unused.hash) is None
    assert await content.read(HASH) == DATA
    await db.transact(lambda tx: content.release(HASH, tx=tx))
    assert (await content.stat(HASH), await get_chunk_collection(db).count()) == (None, 0)


async def test_put_cancelled_at_any_commit_leaves_no_data(db):
    content = Content(db)

    async def cancel_after(revision, scope):
        while await db.revision() < revision:
            await anyio.lowlevel.checkpoint()
        scope.cancel()

    for commits in range(1, 7):
        blob = None
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(cancel_after, await db.revision() + commits, tasks.cancel_scope)
            blob = await content.put(DATA)
        if blob:
            await content.release(HASH)
        assert (await content.stat(HASH), await get_chunk_collection(db).count()) == (None, 0)


async def test_heartbeats_protect_slow_upload_from_reclamation(db, clock, monkeypatch):
    monkeypatch.setattr(upload, "HEARTBEAT_SECONDS", 0.001)

    async def wait_for_heartbeats():
        for _ in range(4):
            clock.advance(400)
            revision = await db.revision()
            while await db.revision() < revision + 2:
                await anyio.sleep(0.001)
            await Content(db).stat(HASH)

    await Content(db).put(generate_interrupted_source(wait_for_heartbeats))
    assert await Content(db).read(HASH) == DATA


async def test_timed_out_upload_creates_no_blob(db, clock):
    async def exceed_upload_timeout():
        clock.advance(601)
        await Content(db).stat(HASH)

    async with aclosing(generate_interrupted_source(exceed_upload_timeout)) as source:
        with pytest.raises(LeaseLostError, match="again"):
            await Content(db).put(source)
    assert (await Content(db).stat(HASH), await get_chunk_collection(db).count()) == (None, 0)


PROGRAM = """
import os, sys, anyio
from feltdb_async import open_db
from feltdb_async.work import Content

def crashing():
    yield bytes(2 << 20)
    os._exit(9)

async def main():
    async with open_db(sys.argv[1]) as db:
        content, data = Content(db), bytes((1 << 20) + 1)
        if sys.argv[2] == "crash":
            await content.put(crashing())
        for _ in range(15):
            blob = await content.put(data)
            assert await content.read(blob.hash) == data
            await content.release(blob.hash)

anyio.run(main)
"""


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_processes_that_race_or_crash_lose_no_blob_and_leak_no_space(tmp_path, clock):
    url = f"sqlite:///{tmp_path / 'blobs.db'}"
    children = [subprocess.Popen([sys.executable, "-c", PROGRAM, url, job]) for job in ("crash", "race", "race")]
    assert [child.wait(60) for child in children] == [9, 0, 0]
    async with open_db(url, clock=clock) as db:
        assert await get_chunk_collection(db).count() == 2
        clock.advance(3600)
        assert [blob async for blob in Content(db).list()] == []
        assert await get_chunk_collection(db).count() == 0
