"""After a server restore, a client journals the values and blobs that the server has lost."""

import shutil

import pytest

from feltdb_async import Increment, Memory, dump, open_db, restore
from feltdb_async.sync import Table
from feltdb_async.work import Content
from tests.support.sync_pair import make_row, open_sync_pair, read_rows

pytestmark = pytest.mark.anyio

PHOTOS = Table("todos", attachments=("photo",))


@pytest.fixture(params=["dump", "files"])
def back_up(request, tmp_path):
    """Return a function that moves a pair's server to a new store, writes `records` there and backs that up."""

    async def back_up(p, records):
        db = await p.stack.enter_async_context(open_db(tmp_path / "live" if request.param == "files" else Memory()))
        await p.replace_server(db)
        for id, value in records.items():
            await p.server_todos.put(id, value)
        await p.client.sync()
        if request.param == "files":  # The copy keeps the store id.
            target = shutil.copytree(tmp_path / "live", tmp_path / "backup")
        else:
            await restore(target := Memory(), dump(db))

        async def restore_server():
            await p.replace_server(await p.stack.enter_async_context(open_db(target)))

        return restore_server

    return back_up


async def list_lost_values(client):
    rejections = [rejection for rejection in await client.rejections() if rejection.kind == "ROLLED_BACK"]
    assert {rejection.reason for rejection in rejections} <= {"SERVER_RESTORED"}
    return sorted(((rejection.pk, rejection.op, rejection.columns) for rejection in rejections), key=repr)


@pytest.mark.parametrize("last_call", ["sync", "push_once"])
@pytest.mark.parametrize("writes_after_restore", [False, True])
async def test_lost_rows_and_columns_are_journaled(back_up, last_call, writes_after_restore):
    async with open_sync_pair(pull_limit=1) as p:
        restore_server = await back_up(p, {"same": make_row(), "changed": make_row(title="old", n=1)})
        await p.todos.insert("new", make_row(title="new"))
        await p.todos.update("changed", {"title": "new"})
        await getattr(p.client, last_call)()
        await restore_server()
        if writes_after_restore:
            await p.todos.insert("later", make_row())
        await p.client.sync()
        expected = [("changed", "update", {"title": "new"}), ("new", "insert", make_row(title="new"))]
        assert await list_lost_values(p.client) == expected
        assert await read_rows(p.todos) == await read_rows(p.server_todos)
        assert await p.server_todos.count() == 2 + writes_after_restore


async def test_values_that_a_verdict_replaces_before_the_restore_is_noticed_are_journaled(back_up):
    async with open_sync_pair() as p:
        restore_server = await back_up(p, {"changed": make_row(title="old")})
        await p.todos.insert("new", make_row(title="new"))
        await p.todos.update("changed", {"title": "new"})
        await p.client.sync()
        await restore_server()
        for id in "new", "changed":
            await p.todos.update(id, {"n": Increment(1)})
        await p.client.push_once()
        await p.restart()
        await p.client.sync()
        expected = [("changed", "update", {"title": "new"}), ("new", "insert", make_row(title="new"))]
        assert await list_lost_values(p.client) == expected


async def test_restore_is_noticed_by_a_client_that_is_already_reloading(back_up):
    async with open_sync_pair(Table("todos", bucket="list"), buckets={"list": "x"}) as p:
        restore_server = await back_up(p, {})
        await p.server_todos.put("new", make_row(list="x"))
        await p.client.sync()
        await p.client.set_bucket(list=["x", "y"])
        await restore_server()
        await p.client.sync()
        assert await list_lost_values(p.client) == [("new", "insert", make_row(list="x"))]


async def test_restore_that_lost_nothing_journals_nothing(back_up):
    async with open_sync_pair() as p:
        restore_server = await back_up(p, {"changed": make_row(), "deleted": make_row()})
        await restore_server()
        await p.server_todos.update("changed", {"owner": "ada", "n": 1})
        await p.server_todos.delete("deleted")
        await p.client.sync()
        assert (await read_rows(p.todos), await p.client.rejections()) == ({"changed": make_row(n=1)}, [])


async def test_lost_row_can_be_submitted_again_with_its_blob(back_up):
    async with open_sync_pair(PHOTOS) as p:
        restore_server = await back_up(p, {})
        await p.todos.insert("a", make_row())
        blob = await p.client.attachments.attach("todos", "a", "photo", b"last copy")
        await p.client.sync()
        await restore_server()
        await p.client.sync()
        [rejection] = await p.client.rejections()
        await p.todos.put(rejection.pk, rejection.columns)
        await p.client.dismiss_rejection(rejection.mutation_id)
        await p.client.sync()
        assert await read_rows(p.server_todos) == {"a": make_row(photo=blob.hash)}
        assert await Content(p.server.db).read(blob.hash) == b"last copy"


async def test_only_the_blobs_that_the_backup_lacks_are_uploaded_again():
    async with open_sync_pair(PHOTOS) as p:
        await p.todos.insert("a", make_row())
        await p.client.attachments.attach("todos", "a", "photo", b"in the backup")
        await p.client.sync()
        await p.todos.put("b", make_row())
        blob = await p.client.attachments.attach("todos", "b", "photo", b"uploaded later")
        await p.client.push_once()
        await p.client.pull_once()
        await restore(backup := Memory(), dump(p.server.db))
        await p.client.sync()
        await p.replace_server(await p.stack.enter_async_context(open_db(backup)))
        p.remote.uploads.clear()
        await p.client.sync()
        assert (p.remote.uploads, await p.client.attachments.pending()) == ([blob.hash], [])
        assert await Content(p.server.db).read(blob.hash) == b"uploaded later"


async def test_entry_that_is_larger_than_a_record_can_be_dismissed():
    async with open_sync_pair() as p:
        await p.todos.put("a", make_row(data=b"old" * 3_000_000))
        await p.client.sync()
        await restore(backup := Memory(), dump(p.server.db))
        await p.todos.put("a", make_row(data=b"new" * 3_000_000))
        await p.client.sync()
        await p.replace_server(await p.stack.enter_async_context(open_db(backup)))
        await p.client.sync()
        [rejection] = await p.client.rejections()
        assert await p.client.dismiss_rejection(rejection.mutation_id)
        assert await p.client.rejections() == []
