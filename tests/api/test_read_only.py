"""`open_db(read_only=True)` on every backend and on the remote client."""

import uuid
from contextlib import asynccontextmanager

import anyio
import pytest

from feltdb_async import (
    Contract,
    InvalidRequestError,
    Memory,
    NotFoundError,
    ReadOnlyError,
    Retention,
    ServiceUnavailableError,
    SnapshotExpiredError,
    dump,
    open_db,
)
from feltdb_async.http import Keys
from feltdb_async.testing import ManualClock, with_faults
from feltdb_async.work import AgentState, Content, Leases, Queue
from tests.support.backends import AsyncBackendAdapter, FaultInjectingBackend
from tests.support.server_process import serve_in_task
from tests.support.stores import ALL_KINDS, DURABLE_KINDS, make_store_spec

pytestmark = pytest.mark.anyio


@pytest.fixture(params=[*ALL_KINDS, "postgres", "remote"])
def open_writer_and_reader(request, tmp_path, anyio_backend):
    kind = request.param
    if kind == "remote" and anyio_backend != "asyncio":
        pytest.skip("the server in this process needs asyncio")
    if kind == "postgres":
        target, access = request.getfixturevalue("postgres_server").url(f"s{uuid.uuid4().hex}"), None
    else:
        store = make_store_spec("memory" if kind == "remote" else kind, tmp_path)
        target, access = store.target, store.access

    @asynccontextmanager
    async def open_handles():
        async with open_db(target, access=access) as writer:
            if kind == "remote":
                async with serve_in_task(writer) as server, server.connect(read_only=True) as reader:
                    yield writer, reader
            else:
                async with open_db(target, access=access, read_only=True) as reader:
                    yield writer, reader

    return open_handles


async def read_dump_items(db):
    """The header and the last line depend on the store time."""
    return "".join([text async for text in dump(db)]).splitlines()[1:-1]


async def test_every_write_is_rejected(open_writer_and_reader):
    async def put_in_transaction():
        async with db.transaction() as tx:
            tx.put("items", "2", {})

    async def put_item(tx):
        tx.put("items", "2", {})

    async with open_writer_and_reader() as (writer, db):
        await writer.collection("items").put("1", {"count": 1})
        await writer.collection("items").create_index("count")
        await Queue(writer, "mail").enqueue({})
        blob = await Content(writer).put(b"data")
        await writer.transact(put_item, transaction_id="committed", payload=1)
        expected_items, items = await read_dump_items(writer), db.collection("items")
        writes = [
            lambda: items.put("2", {}),
            lambda: items.update("1", {"count": 2}),
            lambda: items.delete("1"),
            lambda: items.delete_where({"count": 1}),
            lambda: items.purge("deleted"),
            lambda: items.create_index("name"),
            lambda: items.drop_index("count"),
            put_in_transaction,
            lambda: db.transact(put_item),
            lambda: db.transact(put_item, transaction_id="committed", payload=1),
            lambda: db.apply_contract(Contract(1, {})),
            db.compact,
            db.reset_time,
            lambda: Queue(db, "mail").enqueue({}),
            lambda: Queue(db, "mail").claim(),
            lambda: Leases(db).acquire("leader", ttl=5),
            lambda: Content(db).put(b"other data"),
            lambda: Content(db).release(blob.hash),
            lambda: AgentState(db).create("objective"),
            lambda: Keys(db).create("app", ["admin"]),
        ]
        for write in writes:
            with pytest.raises(ReadOnlyError, match="read_only=True") as raised:
                await write()
            assert (raised.value.code, raised.value.committed) == ("READ_ONLY", False)
        assert await read_dump_items(writer) == expected_items


async def test_reader_sees_commits_of_writer(open_writer_and_reader, caplog):
    async with open_writer_and_reader() as (writer, db), db.watch("now") as feed, db.snapshot() as snapshot:
        for count in range(1, 4):
            await writer.collection("items").put("1", {"count": count})
            assert (await db.collection("items").get("1")).value == {"count": count}
            with anyio.fail_after(30):
                assert (await anext(feed)).revision == await writer.revision()
            await writer.compact()
        assert await snapshot.collection("items").count() == 0
        assert await db.transact(lambda tx: tx.get("items", "1")) == await writer.collection("items").get("1")

        # On a writable handle, these reads would create indexes or reclaim space.
        await Queue(writer, "mail").enqueue({})
        task_id = await AgentState(writer).create("objective")
        blob = await Content(writer).put(b"data")
        assert (await Queue(db, "mail").counts())["ready"] == 1
        assert [task.id async for task in AgentState(db).tasks("ready")] == [task_id]
        assert await Content(db).read(blob.hash) == b"data"

        assert await db.verify() == await writer.verify()
        assert await read_dump_items(db) == await read_dump_items(writer)
    assert caplog.records == []


@pytest.mark.parametrize(
    "create_backend",
    [FaultInjectingBackend, lambda: AsyncBackendAdapter(FaultInjectingBackend())],
    ids=["blocking", "async"],
)
async def test_plugin_backend_gets_no_turn_and_no_maintenance(create_backend):
    backend, clock, turn_calls = create_backend(), ManualClock(), []
    async with open_db(backend, clock=clock) as db:
        await db.collection("items").put("1", {}, ttl=1)
    clock.advance(10)
    backend.turn = backend.compact = lambda *arguments: turn_calls.append(arguments)
    async with open_db(backend, clock=clock, read_only=True) as db:
        assert await db.collection("items").get("1") is None
        with pytest.raises(ReadOnlyError):
            await db.collection("items").put("2", {})
        snapshot = await db.snapshot(max_age=1)
        clock.advance(10)
        await anyio.wait_all_tasks_blocked()
        with pytest.raises(SnapshotExpiredError):
            await snapshot.collection("items").count()
    assert turn_calls == []


async def test_injected_read_faults_reach_read_only_handle():
    backend = with_faults(Memory())
    async with open_db(backend), open_db(backend, read_only=True) as db:
        with backend.failing_reads(), pytest.raises(ServiceUnavailableError):
            await db.collection("items").get("1")


@pytest.mark.parametrize("kind", ["memory", *DURABLE_KINDS])
async def test_missing_store_is_not_created(tmp_path, kind):
    with pytest.raises(NotFoundError):
        await make_store_spec(kind, tmp_path / "missing").open(read_only=True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("options", [{"read_only": "false"}, {"read_only": True, "retention": Retention(commits=10)}])
async def test_invalid_options_are_rejected(options):
    with pytest.raises(InvalidRequestError, match="read_only"):
        await open_db("memory://", **options)
