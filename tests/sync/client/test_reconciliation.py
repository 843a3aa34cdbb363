"""Event orderings after which the client must still converge with the server."""

import shutil
from contextlib import AsyncExitStack

import anyio
import pytest

import feltdb_async
from feltdb_async.sync import OwnerPolicy, SyncClient, SyncServer, Table

pytestmark = pytest.mark.anyio

TABLES = [Table("todos")]
OWNED_ROW = {"owner": "ada"}


class Pair:
    """A server and a client, with a hook that runs before a push's reply arrives."""

    def __init__(self, directory, stack):
        self.directory, self.stack, self.before_reply = directory, stack, None

    async def open(self, role, name=None):
        db = await feltdb_async.open_db(self.directory / (name or role))
        self.stack.push_async_callback(db.close)
        if role == "server":
            self.server = await SyncServer.open(db, tables=TABLES, policy=OwnerPolicy("owner"))
            self.server_todos = db.collection("todos")
        else:
            self.client = await SyncClient.open(db, self, tables=TABLES, pull_limit=1)
            self.client_todos = self.client.collection("todos")

    async def back_up(self, role, method):
        db = getattr(self, role).db
        if method == "backup":
            await db.backup(self.directory / "old")
        else:
            await db.close()
            shutil.copytree(self.directory / role, self.directory / "old")
            await self.open(role)

    async def push(self, request):
        reply = await self.server.connect("ada").push(request)
        hook, self.before_reply = self.before_reply, None
        if hook:
            await hook()
        return reply

    async def pull(self, request):
        return await self.server.connect("ada").pull(request)

    async def sync_and_compare(self):
        with anyio.fail_after(30):
            await self.client.sync()
        rows = {record.id: record.value async for record in self.client_todos.iterate()}
        assert rows == {record.id: record.value async for record in self.server_todos.iterate(OWNED_ROW)}
        return rows


@pytest.fixture
async def pair(tmp_path):
    async with AsyncExitStack() as stack:
        pair = Pair(tmp_path, stack)
        await pair.open("server")
        await pair.open("client")
        yield pair


@pytest.mark.parametrize("later", [{**OWNED_ROW, "n": 2}, None], ids=["edit", "delete"])
async def test_write_during_push_stays_pending_and_converges(pair, later):
    await pair.client_todos.insert("a", {**OWNED_ROW, "n": 1})
    pair.before_reply = lambda: pair.client_todos.put("a", later) if later else pair.client_todos.delete("a")
    await pair.client.push_once()
    await pair.client.pull_once()
    record = await pair.client_todos.get("a")
    assert (record and record.value, await pair.client.outbox_depth()) == (later, 1)
    assert (await pair.sync_and_compare()).get("a") == later


@pytest.mark.parametrize("method", ["backup", "copy"])
async def test_client_reloads_from_restored_server_that_passed_its_cursor(pair, method):
    await pair.server_todos.insert("kept", OWNED_ROW)
    await pair.back_up("server", method)
    await pair.client_todos.insert("lost", OWNED_ROW)
    await pair.sync_and_compare()
    await pair.open("server", "old")
    for id in "abc":
        await pair.server_todos.insert(id, OWNED_ROW)
    await pair.client_todos.insert("new", OWNED_ROW)
    assert set(await pair.sync_and_compare()) == {"kept", "a", "b", "c", "new"}


async def test_client_detects_server_copy_written_before_serving(pair):
    await pair.server_todos.put("kept", OWNED_ROW)
    shutil.copytree(pair.directory / "server", pair.directory / "old")
    await pair.server_todos.put("lost", OWNED_ROW)
    await pair.sync_and_compare()
    async with feltdb_async.open_db(pair.directory / "old") as db:
        await db.collection("todos").put("new", OWNED_ROW)
    await pair.open("server", "old")
    assert await pair.sync_and_compare() == {"kept": OWNED_ROW, "new": OWNED_ROW}


@pytest.mark.parametrize("method", ["backup", "copy"])
async def test_restored_client_duplicates_no_write_and_pushes_new_writes(pair, method):
    await pair.client_todos.insert("a", {**OWNED_ROW, "n": 1})
    await pair.back_up("client", method)
    await pair.sync_and_compare()
    await pair.server_todos.update("a", {"n": 2})
    await pair.open("client", "old")
    await pair.client.pull_once()
    await pair.client_todos.insert("b", OWNED_ROW)
    assert await pair.sync_and_compare() == {"a": {**OWNED_ROW, "n": 2}, "b": OWNED_ROW}


@pytest.mark.parametrize("pulled_before", [False, True])
@pytest.mark.parametrize("removal", ["hidden", "reaped"])
async def test_pushed_row_hidden_or_reaped_before_first_pull_is_removed(pair, removal, pulled_before):
    if pulled_before:
        await pair.sync_and_compare()
    await pair.client_todos.insert("a", OWNED_ROW)
    await pair.client.push_once()
    await (pair.server_todos.update("a", {"owner": "bob"}) if removal == "hidden" else pair.server_todos.delete("a"))
    await pair.server.reap(everything=True)
    assert await pair.sync_and_compare() == {}


async def test_row_reaped_between_pages_of_initial_pull_is_removed(pair):
    for id in "abc":
        await pair.server_todos.insert(id, OWNED_ROW)
    assert await pair.client.pull_once()
    await pair.server_todos.delete("a")
    await pair.server.reap(everything=True)
    assert set(await pair.sync_and_compare()) == {"b", "c"}


async def test_recreated_row_deleted_between_pages_is_removed(pair):
    await pair.server_todos.insert("a", OWNED_ROW)
    await pair.sync_and_compare()
    await pair.server_todos.delete("a")
    for id in "bca":
        await pair.server_todos.insert(id, OWNED_ROW)
    assert await pair.client.pull_once()
    await pair.server_todos.delete("a")
    assert set(await pair.sync_and_compare()) == {"b", "c"}
