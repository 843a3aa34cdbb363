"""Nested changes over HTTP and on a sync client. The conformance kit covers their meaning."""

from datetime import UTC, datetime

import pytest

from feltdb_async import Increment, InvalidRequestError, Memory, open_db
from tests.support.server_process import serve_in_task
from tests.support.sync_pair import make_row, open_sync_pair

pytestmark = pytest.mark.anyio


async def test_work_of_nested_changes_is_limited(monkeypatch):
    monkeypatch.setattr("feltdb_async.core.transaction.path_updates.MAX_NESTED_CHANGE_STEPS", 100)
    async with open_db(Memory()) as db:
        await db.collection("items").put("id", {"wide": [{}] * 100})
        with pytest.raises(InvalidRequestError, match="over 100 nested values"):
            await db.collection("items").update("id", {"wide.n": 1})


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_http_keys_are_literal_except_in_nested_changes():
    async with open_db(Memory()) as db, serve_in_task(db) as server, server.create_http_client() as client:
        await db.collection("items").put("id", {"a": {"n": 1}})
        operation = {
            "op": "update",
            "collection": "items",
            "id": "id",
            "changes": {"b.n": 2},
            "transforms": {"b.n": "increment"},
            "nested_changes": [{"field": "a.n", "value": 4, "transform": "increment"}],
        }
        assert (await client.post("/v1/transactions", json={"operations": [operation]})).status_code == 200
        response = await client.patch("/v1/collections/items/records/id", json={"a.n": 9, "$set": 1})
        assert response.json()["value"] == {"a": {"n": 5}, "b.n": 2, "a.n": 9, "$set": 1}


async def test_sync_client_pushes_nested_changes_and_literal_keys():
    async with open_sync_pair() as peers:
        await peers.todos.put("id", make_row(a={"n": 1, "m": 2}))
        await peers.client.sync()
        await peers.todos.update("id", {"a.n": 5, ("b.n",): Increment(1)})
        await peers.todos.update("id", {"a.m": Increment(1)})
        await peers.client.sync()
        assert (await peers.server_todos.get("id")).value == make_row(a={"n": 5, "m": 3}) | {"b.n": 1}


@pytest.mark.parametrize("is_changed_on_server", [False, True])
async def test_sync_server_tests_a_required_path_by_its_column(is_changed_on_server):
    created = datetime(2026, 3, 2, 8, tzinfo=UTC)
    async with open_sync_pair() as peers:
        await peers.todos.put("id", make_row(lines=[{"n": 1}, {"n": 2}], created=created))
        await peers.client.sync()
        if is_changed_on_server:
            await peers.server_todos.update("id", {"lines.1.n": 3})
        async with peers.client.transaction() as tx:
            tx.require("todos", "id", fields={"lines.n": 2, "created": created.date()})
            tx.update("todos", "id", {"done": True})
        await peers.client.sync()
        reasons = [rejection.reason for rejection in await peers.client.rejections()]
        assert reasons == (["PRECONDITION"] if is_changed_on_server else [])
        assert ("done" in (await peers.server_todos.get("id")).value) != is_changed_on_server
