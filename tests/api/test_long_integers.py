"""New integers are limited to 4,300 digits. Longer ones that an earlier release stored keep working."""

import pytest
from pydantic import BaseModel

from feltdb_async import ArrayUnion, Increment, InvalidRequestError, Memory, dump, open_db, restore
from feltdb_async.sync import OwnerPolicy, SyncClient, SyncServer, Table
from tests.support.sync_pair import make_row, open_sync_pair

pytestmark = pytest.mark.anyio

LARGEST = 10**4300 - 1
STORED = 10**5000


class Todo(BaseModel):
    owner: str
    number: int
    votes: int = 0


@pytest.fixture
async def db():
    async def generate_lines():
        yield '{"type":"feltdb-dump","version":1,"revision":1}'
        value = f'{{"owner":"ada","number":{{"$felt.int":"{STORED:#x}"}}}}'
        yield f'{{"type":"record","collection":"todos","id":"1","version":1,"value":{value}}}'
        yield '{"type":"end","items":1}'

    await restore(backend := Memory(), generate_lines())
    async with open_db(backend) as db:
        yield db


@pytest.mark.parametrize("sign", [1, -1])
async def test_new_integer_over_the_limit_is_rejected(db, sign):
    items, too_long = db.collection("items"), sign * (LARGEST + 1)
    await items.put("1", {"number": sign * LARGEST})
    for call in (
        lambda: items.put("1", {"numbers": [too_long]}),
        lambda: items.update("1", {"nested.number": too_long}),
        lambda: items.update("1", {"numbers": ArrayUnion(too_long)}),
        lambda: items.update("1", {"number": Increment(sign)}),
        lambda: items.query({"number": too_long}),
        lambda: db.collection("items", model=Todo).put("1", Todo(owner="ada", number=too_long)),
    ):
        with pytest.raises(InvalidRequestError, match="4,300 digits"):
            await call()
    assert (await items.get("1")).version == 1


@pytest.mark.parametrize("model", [None, Todo])
async def test_record_with_a_stored_long_integer_can_be_updated(db, model):
    await db.collection("todos", model=model).update("1", {"votes": Increment(1)})
    await db.collection("todos").update("1", {"stats.views": 1})
    expected = {"owner": "ada", "number": STORED, "votes": 1, "stats": {"views": 1}}
    await restore(backend := Memory(), dump(db))
    async with open_db(backend) as restored_db:
        assert (await restored_db.collection("todos").get("1")).value == expected


async def test_increment_beside_a_stored_long_integer_syncs(db):
    tables = [Table("todos")]
    server = await SyncServer.open(db, tables=tables, policy=OwnerPolicy("owner"))
    async with open_db(Memory()) as client_db:
        client = await SyncClient.open(client_db, server.connect("ada"), tables=tables)
        await client.sync()
        await client.collection("todos").update("1", {"votes": Increment(1)})
        await client.sync()
        assert await client.outbox_depth() == 0
        for store in (db, client):
            assert (await store.collection("todos").get("1")).value == make_row(number=STORED, votes=1)


async def test_pushed_long_integer_rejects_only_its_own_mutation():
    async def push_long_integer(request):
        request["batch"]["mutations"][0]["columns"]["number"] = [STORED]
        return await both.remote.inner.push(request)

    async with open_sync_pair() as both:
        await both.todos.put("1", make_row())
        await both.todos.put("2", make_row())
        both.remote.on_push = push_long_integer
        await both.client.sync()
        assert [rejection.reason for rejection in await both.client.rejections()] == ["CONSTRAINT"]
        assert [record.id async for record in both.server_todos.iterate()] == ["2"]
