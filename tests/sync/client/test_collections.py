from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from feltdb_async import CollectionContract, Contract, FeltDBError, Increment, Memory, dump, open_db, restore
from feltdb_async.engine.engine import Engine
from feltdb_async.sync import LocalSyncError, SoftDeleteViolationError, SyncClient, Table, UnknownTableError
from tests.support.sync_pair import TODOS, make_row, open_sync_pair, read_rows

pytestmark = pytest.mark.anyio


@dataclass
class Todo:
    owner: str
    price: Decimal
    data: bytes = b"\xff"


async def test_indexes_queries_and_live_queries_follow_pulls_and_reverts():
    async with open_sync_pair() as p:
        await p.todos.create_index("n")
        async with p.todos.live({"n": 1}) as live:
            assert (await anext(live)).records == []
            await p.todos.put("rejected", {"owner": "bob", "n": 1})
            assert [it.id for it in (await anext(live)).records] == ["rejected"]
            await p.client.push_once()
            assert (await anext(live)).records == []
            await p.server_todos.put("a", make_row(n=1))
            await p.client.pull_once()
            assert [it.id for it in (await anext(live)).records] == ["a"]
        assert [it.id for it in (await p.todos.query({"n": 1})).records] == ["a"]
        await p.db.verify()


async def test_typed_model_syncs_to_another_client():
    async with open_sync_pair() as p:
        await p.client.collection("todos", Todo).put("a", todo := Todo("ada", Decimal("1.50")))
        await p.client.sync()
        await (other := await p.open_other_client()).sync()
        assert await read_rows(other.collection("todos", Todo)) == {"a": todo}


async def test_duplicate_transaction_id_queues_no_mutation():
    async with open_sync_pair() as p:
        await p.todos.put("a", make_row(n=0))
        for _ in range(2):
            await p.todos.update("a", {"n": Increment(1)}, transaction_id="one")
            async with p.client.transaction("ten") as tx:
                tx.update("todos", "a", {"n": Increment(10)})
            await p.client.sync()
        assert await read_rows(p.todos) == await read_rows(p.server_todos) == {"a": make_row(n=11)}


async def test_soft_deleted_row_is_hidden_locally_and_stored_on_server():
    async with open_sync_pair(Table("todos", soft_delete="deleted_at")) as p:
        await p.todos.put("a", make_row(n=1))
        async with p.todos.live() as live:
            assert len((await anext(live)).records) == 1
            with pytest.raises(SoftDeleteViolationError):
                await p.todos.delete("a")
            assert await p.todos.delete_where({"n": 1}) == 1
            assert (await anext(live)).records == []
        await p.client.sync()
        assert (await p.todos.get("a"), await p.todos.count(), await read_rows(p.todos)) == (None, 0, {})
        assert (await p.server_todos.get("a")).value["deleted_at"]


async def assert_writes_are_rejected(db):
    todos, tx = db.collection("todos"), db.transaction()
    tx.put("todos", "b", make_row())
    for write in (
        lambda: todos.put("b", make_row()),
        lambda: todos.update("a", {"n": 1}),
        lambda: todos.delete("a"),
        lambda: todos.delete_where({"owner": "ada"}),
        lambda: todos.purge("a"),
        tx.commit,
    ):
        with pytest.raises(FeltDBError, match=r"client\.collection"):
            await write()
    assert await read_rows(todos) == {"a": make_row()}


async def test_direct_writes_to_synced_collection_are_rejected_on_every_handle(shared_store):
    async with shared_store.open() as older, open_sync_pair(store=shared_store) as p:
        await p.todos.put("a", make_row())
        for db in (p.db, older):
            await assert_writes_are_rejected(db)


async def test_restored_dump_preserves_write_protection_and_outbox():
    async def iter_lines(text):
        for line in text.split("\n")[:-1]:
            yield line

    async with open_sync_pair() as p:
        await p.todos.put("a", make_row())
        await restore(copy := Memory(), iter_lines("".join([chunk async for chunk in dump(p.db)])))
        async with open_db(copy) as db:
            await assert_writes_are_rejected(db)
            await (await SyncClient.open(db, p.remote, tables=[TODOS])).sync()
        assert await read_rows(p.server_todos) == {"a": make_row()}


async def test_reset_with_queued_writes_requires_discard_outbox():
    async with open_sync_pair() as p:
        await p.todos.put("a", make_row())
        await p.client.sync()
        await p.todos.put("b", make_row())
        with pytest.raises(LocalSyncError, match="discard_outbox"):
            await p.client.reset()
        assert await p.todos.count() == 2
        await p.client.reset(discard_outbox=True)
        assert (await p.todos.count(), await p.client.outbox_depth()) == (0, 0)
        await p.client.sync()
        assert await read_rows(p.todos) == {"a": make_row()}


async def test_released_collection_keeps_its_records_and_stops_syncing():
    async with open_sync_pair(TODOS, Table("notes")) as p:
        other_client = await SyncClient.open(p.db, p.remote, **p.options)
        await p.todos.put("a", make_row())
        with pytest.raises(LocalSyncError, match="still queued"):
            await p.client.release_collection("todos")
        await p.client.sync()
        await p.client.release_collection("todos")
        await p.db.collection("todos").put("local", {})
        with pytest.raises(UnknownTableError, match="released"):
            await other_client.collection("todos").put("b", make_row())
        await p.server_todos.delete("a")
        await p.server.db.collection("notes").put("n", make_row())
        await p.server.reload_clients()
        for client in p.client, other_client:
            await client.sync()
        assert await p.client.collection("notes").count() == 1
        await p.client.reset()
        await p.db.close()
        async with open_db(p.memory) as db:
            await db.collection("todos").put("later", {})
            assert [*await read_rows(db.collection("todos"))] == ["a", "later", "local"]


async def test_transaction_cannot_write_a_synced_table_that_the_client_left_out():
    async with open_sync_pair(TODOS, Table("notes")) as p:
        await p.restart(tables=[TODOS])
        with pytest.raises(UnknownTableError, match="notes"):
            async with p.client.transaction() as tx:
                tx.put("notes", "n", make_row())


async def test_sync_commits_declare_the_size_of_their_data(monkeypatch):
    sizes, commit, data = [], Engine.commit, bytes(100_000)
    monkeypatch.setattr(Engine, "commit", lambda engine, it: sizes.append(it.size) or commit(engine, it))
    async with open_sync_pair() as p:
        await p.client.mutate({"table": "todos", "pk": "a", "op": "insert", "columns": make_row(data=data)})
        await p.client.sync()
    assert sum(size > len(data) for size in sizes) == 4, "queueing, applying, reconciling and pulling"


async def test_newer_schema_version_unblocks_client_and_preserves_outbox():
    async with open_sync_pair(Table("todos", min_schema_version=2)) as p:
        await p.todos.put("a", make_row())
        await p.client.sync()
        await p.restart()
        assert (await p.client.health()).phase == "blocked"
        await p.restart(schema_version=2)
        await p.client.sync()
        assert await read_rows(p.server_todos) == {"a": make_row()}


async def test_revert_restores_latest_pulled_value():
    async with open_sync_pair() as p:
        await p.server_todos.put("a", make_row(n=1))
        await p.client.sync()
        async with p.client.transaction() as tx:
            tx.update("todos", "a", {"n": 99})
            tx.put("todos", "b", {"owner": "bob"})
        await p.server_todos.update("a", {"n": 2})
        await p.client.pull_once()
        await p.client.push_once()
        assert await read_rows(p.todos) == {"a": make_row(n=2)}


async def test_update_queued_behind_an_aborted_insert_leaves_no_partial_row():
    async with open_sync_pair() as p:
        async with p.client.transaction() as tx:
            tx.insert("todos", "a", make_row())
            tx.insert("todos", "b", {"owner": "bob"})
        await p.todos.update("a", {"n": 1})
        await p.client.push_once()
        assert (await read_rows(p.todos), await p.client.outbox_depth()) == ({}, 1)
        await p.client.pull_once()
        await p.server.reload_clients()
        while await p.client.pull_once():
            pass
        assert await read_rows(p.todos) == {}


async def test_update_of_a_row_that_left_the_bucket_leaves_no_partial_row():
    async with open_sync_pair(Table("todos", bucket="list"), buckets={"list": "x"}) as p:
        async with p.client.transaction() as tx:
            tx.insert("todos", "a", make_row(list="y"))
        await p.todos.update("a", {"n": 1})
        for _ in range(2):
            await p.client.push_once()
        assert (await read_rows(p.todos), await read_rows(p.server_todos)) == ({}, {"a": make_row(list="y", n=1)})


async def test_row_deleted_before_first_pull_of_its_bucket_is_removed():
    async with open_sync_pair(Table("todos", bucket="list"), buckets={"list": "x"}) as p:
        await p.todos.put("a", make_row())
        await p.client.push_once()
        await p.server_todos.delete("a")
        await p.client.sync()
        assert await read_rows(p.todos) == {}


async def test_write_with_slow_clock_supersedes_pulled_write():
    async with open_sync_pair(Table("todos", conflict="hlc")) as p:
        ahead = (datetime.now(UTC) + timedelta(seconds=3)).strftime("%Y-%m-%dT%H:%M:%S.000Z|0|fast")
        other = await p.open_other_client()
        await other.mutate({"table": "todos", "pk": "a", "op": "insert", "columns": make_row(n=1), "hlc": ahead})
        await other.sync()
        await p.client.sync()
        await p.todos.update("a", {"n": 2})
        await p.client.sync()
        assert await read_rows(p.server_todos) == {"a": make_row(n=2)}


async def test_pull_that_violates_local_contract_reports_row_until_it_is_valid():
    async with open_sync_pair() as p:
        await p.db.apply_contract(Contract(1, {"todos": CollectionContract({"owner": str, "n": int})}))
        await p.server_todos.put("a", make_row(n="text"))
        with pytest.raises(LocalSyncError, match="relax the contract") as caught:
            await p.client.sync()
        assert (caught.value.record, (await p.client.health()).last_error.code) == (("todos", "a"), "LOCAL_CONSTRAINT")
        await p.server_todos.put("a", make_row(n=1))
        await p.client.sync()
        assert await read_rows(p.todos) == {"a": make_row(n=1)}


async def test_revert_that_violates_local_unique_index_fails_until_row_changes():
    async with open_sync_pair() as p:
        await p.todos.create_index("n", unique=True)
        await p.todos.put("a", make_row(n=1))
        await p.client.sync()
        await p.todos.update("a", {"n": 2, "owner": "bob"})
        await p.todos.put("b", make_row(n=1))
        with pytest.raises(LocalSyncError, match="Drop that index"):
            await p.client.sync()
        await p.todos.update("b", {"n": 3})
        await p.client.sync()
        assert await read_rows(p.todos) == await read_rows(p.server_todos) == {"a": make_row(n=1), "b": make_row(n=3)}
