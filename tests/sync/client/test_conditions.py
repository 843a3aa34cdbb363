"""A condition that a client accepts is tested again by the server."""

import pytest

from feltdb_async import Increment
from feltdb_async.sync import BatchTooLargeError, LocalUnsupportedError, RefusedRequestError, Table
from tests.support.sync_pair import TODOS, make_row, open_sync_pair, read_rows

pytestmark = pytest.mark.anyio


async def get_reasons(client):
    return [rejection.reason for rejection in await client.rejections()]


async def update_if_version(client, name):
    todos = client.collection("todos")
    assert await todos.update_if_version("a", (await todos.get("a")).version, {name: True})


async def put_with_expected_version(client, name):
    todos = client.collection("todos")
    await todos.put("a", make_row(**{name: True}), expected_version=(await todos.get("a")).version)


async def require_version(client, name):
    version = (await client.collection("todos").get("a")).version
    async with client.transaction() as tx:
        tx.require("todos", "a", version=version)
        tx.update("todos", "a", {name: True})


async def fence_record(client, name):
    basis = await client.db.read_basis(records=[("todos", "a")])
    async with client.transaction() as tx:
        tx.fence(basis)
        tx.update("todos", "a", {name: True})


async def put_if_absent(client, name):
    assert await client.collection("todos").put_if_absent("b", make_row(**{name: True}))


async def insert(client, name):
    await client.collection("todos").insert("b", make_row(**{name: True}))


@pytest.mark.parametrize(
    "write", [update_if_version, put_with_expected_version, require_version, fence_record, put_if_absent, insert]
)
async def test_only_the_first_of_two_conditional_writes_applies(write):
    async with open_sync_pair() as p:
        await p.server_todos.put("a", make_row())
        winner, loser = p.client, await p.open_other_client()
        for client, name in (winner, "first"), (loser, "second"):
            await client.sync()
            await write(client, name)
        await winner.sync()
        await loser.sync()
        assert (await get_reasons(winner), await get_reasons(loser)) == ([], ["PRECONDITION"])
        assert await read_rows(loser.collection("todos")) == await read_rows(p.server_todos) == await read_rows(p.todos)
        assert (await p.server_todos.count({"first": True}), await p.server_todos.count({"second": True})) == (1, 0)


async def test_version_condition_covers_the_queued_writes_before_it():
    async with open_sync_pair() as p:
        record = await p.todos.insert("a", make_row(n=0))
        for _ in range(3):
            record = await p.todos.update("a", {"n": Increment(1)}, expected_version=record.version)
        await p.client.sync()
        assert (await read_rows(p.server_todos), await get_reasons(p.client)) == ({"a": make_row(n=3)}, [])


@pytest.mark.parametrize("is_changed", [False, True])
@pytest.mark.parametrize("method", ["delete", "delete_where"])
async def test_conditional_delete_is_rejected_if_row_changed(method, is_changed):
    async with open_sync_pair() as p:
        await p.server_todos.put("a", make_row(done=True))
        await p.client.sync()
        if method == "delete":
            await p.todos.delete("a", expected_version=(await p.todos.get("a")).version)
        else:
            await p.todos.delete_where({"done": True})
        await p.server_todos.update("a", {"done": not is_changed})
        await p.client.sync()
        assert await p.todos.count() == await p.server_todos.count() == len(await p.client.rejections()) == is_changed


@pytest.mark.parametrize("is_changed", [False, True])
@pytest.mark.parametrize(
    ("id", "condition", "new_value"),
    [
        ("project", {"fields": {"status": "open"}}, make_row(status="closed")),
        ("project", {"version": 1}, make_row(status="open", note="new")),
        ("project", {}, None),
        ("archive", {"absent": True}, make_row()),
    ],
    ids=["fields", "version", "exists", "absent"],
)
async def test_require_on_an_unwritten_row_is_tested_by_the_server(id, condition, new_value, is_changed):
    async with open_sync_pair(TODOS, Table("projects", pull_only=True)) as p:
        projects = p.server.db.collection("projects")
        await projects.put("project", make_row(status="open"))
        await p.client.sync()
        async with p.client.transaction() as tx:
            tx.require("projects", id, **condition)
            tx.put("todos", "a", make_row())
        if is_changed:
            await (projects.put(id, new_value) if new_value else projects.delete(id))
        await p.client.sync()
        assert (await p.server_todos.count(), await get_reasons(p.client)) == (
            (0, ["PRECONDITION"]) if is_changed else (1, [])
        )


async def test_condition_that_cannot_be_sent_is_rejected_locally():
    async with open_sync_pair() as p:
        await p.todos.put("a", make_row())
        fenced, local_only = p.client.transaction(), p.client.transaction()
        fenced.fence(await p.db.read_basis(queries=[("todos", {"owner": "ada"})]))
        fenced.put("todos", "b", make_row())
        local_only.require("todos", "a")
        local_only.put("settings", "b", {})
        for tx in fenced, local_only:
            with pytest.raises(LocalUnsupportedError, match="todos"):
                await tx.commit()
        assert (await p.client.outbox_depth(), await p.db.collection("settings").count()) == (1, 0)


def build_push(*conditions):
    mutation = {"mutation_id": "00000000-0000-4000-8000-000000000001", "table": "todos", "pk": "a", "op": "insert"}
    mutation |= {"columns": make_row(), "conditions": list(conditions)}
    return {"schema_version": 1, "batch": {"atomic": False, "mutations": [mutation]}}


@pytest.mark.parametrize("condition", [{}, {"absent": True}, {"fields": {"pin": 1234}}])
async def test_condition_gives_a_hidden_row_the_verdict_of_an_absent_one(condition):
    replies = []
    for id in "hidden", "absent":
        async with open_sync_pair() as p:
            await p.server_todos.put("hidden", {"owner": "bob", "pin": 1234})
            replies.append(await p.remote.push(build_push({"pk": id, **condition})))
    assert replies[0] == replies[1]


async def test_malformed_condition_fails_the_request():
    async with open_sync_pair() as p:
        for condition in 1, {"absent": 1}, {"version": 1}, {"pk": ""}, {"table": "_felt.keys"}, {"fields": {1: 2}}:
            with pytest.raises(RefusedRequestError):
                await p.remote.push(build_push(condition))
        with pytest.raises(BatchTooLargeError, match="5,000 conditions"):
            await p.remote.push(build_push(*[{"absent": True}] * 5001))
        assert await p.server_todos.count() == 0
