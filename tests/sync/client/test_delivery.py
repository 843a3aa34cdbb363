"""What a client reports about writes without a verdict, and which of them it keeps queued."""

import socket
from contextlib import suppress
from datetime import timedelta
from functools import reduce

import pytest

from feltdb_async import FeltDBError, Increment, Memory, dump, restore
from feltdb_async.limits import MAX_VALUE_BYTES, MAX_VALUE_DEPTH
from feltdb_async.sync import RefusedRequestError, RemoteError, SyncClient, Table, UnservedTableError, protocol
from feltdb_async.sync.client.state import STATE, make_outbox_id
from feltdb_async.testing import ManualClock
from tests.support.sync_pair import TODOS, make_failing_hook, make_row, open_sync_pair, read_rows
from tests.support.waiting import wait_until

pytestmark = pytest.mark.anyio


async def try_sync(client, attempt_count=1):
    for _ in range(attempt_count):
        with suppress(FeltDBError, ConnectionError):
            await client.sync()


async def get_reasons(client):
    return {rejection.pk: rejection.reason for rejection in await client.rejections()}


async def test_outbox_drains_in_order_after_a_switch_to_hlc():
    async with open_sync_pair() as p:
        await p.todos.insert("a", make_row(title="queued before", n=1))
        tables = [Table("todos", conflict="hlc", min_schema_version=2)]
        await p.replace_server(tables=tables)
        await p.restart(tables=tables, schema_version=2)
        await p.todos.update("a", {"title": "queued after"})
        await p.client.sync()
        assert (await read_rows(p.server_todos), await get_reasons(p.client)) == (
            {"a": make_row(title="queued after", n=1)},
            {},
        )


async def test_outbox_waits_for_a_table_that_the_server_lacks():
    async with open_sync_pair() as p:
        await p.restart(tables=[TODOS, Table("notes")])
        await p.todos.insert("a", make_row())
        await p.client.collection("notes").insert("n", make_row())
        await try_sync(p.client, 6)
        error = (await p.client.health()).last_error
        assert (error.code, "'notes'" in error.message) == (UnservedTableError.code, True)
        assert (await p.server_todos.count(), await p.client.outbox_depth()) == (1, 1)
        await p.replace_server()
        await p.client.sync()
        assert await read_rows(p.server.db.collection("notes")) == {"n": make_row()}


async def test_write_to_a_table_that_both_ends_dropped_does_not_block_the_outbox():
    async with open_sync_pair() as p:
        await p.restart(tables=[TODOS, Table("notes")])
        await p.client.collection("notes").insert("n", make_row())
        await p.restart(tables=[TODOS])
        await p.todos.insert("a", make_row())
        await try_sync(p.client, 5)
        assert (await p.server_todos.count(), await get_reasons(p.client)) == (1, {"n": "PERMANENT_TRANSPORT"})


@pytest.mark.parametrize(("ttl_days", "has_pulled"), [(90, True), (1, False), (400, True)])
@pytest.mark.parametrize(("delay_factor", "reasons"), [(0.9, {}), (1.01, {"a": "OUTCOME_UNKNOWN"})])
async def test_unacknowledged_increment_applies_once_after_any_delay(ttl_days, delay_factor, reasons, has_pulled):
    async with open_sync_pair(clock=(clock := ManualClock())) as p:
        await p.replace_server(verdict_ttl=timedelta(days=ttl_days))
        await p.server_todos.put("a", make_row(n=0))
        if has_pulled:
            await p.client.sync()
        await p.todos.upsert("a", {"n": Increment(1)})
        p.remote.on_push = p.remote.lose_reply
        await try_sync(p.client)
        await p.todos.insert("never sent", make_row())
        p.remote.on_push = None
        clock.advance(timedelta(days=ttl_days * delay_factor))
        await p.restart()
        await p.client.sync()
        assert (
            await read_rows(p.server_todos)
            == await read_rows(p.todos)
            == {"a": make_row(n=1), "never sent": make_row()}
        )
        assert await get_reasons(p.client) == reasons


async def test_write_that_failed_to_connect_is_retried_after_verdict_ttl():
    async with open_sync_pair(clock=(clock := ManualClock())) as p:
        await p.todos.insert("a", make_row())
        with socket.socket() as unused:
            unused.bind(("127.0.0.1", 0))
            url = f"http://127.0.0.1:{unused.getsockname()[1]}"
            async with await SyncClient.open(p.db, url, token="felt_unused", tables=[TODOS]) as offline:
                with pytest.raises(RemoteError):
                    await offline.sync()
        clock.advance(timedelta(days=100))
        await p.client.sync()
        assert (await read_rows(p.server_todos), await get_reasons(p.client)) == ({"a": make_row()}, {})


async def test_unsent_pinned_write_is_not_reported_as_outcome_unknown(monkeypatch):
    monkeypatch.setattr(protocol, "MAX_MUTATIONS_PER_PUSH", 2)
    async with open_sync_pair() as p:
        for id in "abcde":
            await p.todos.insert(id, make_row())

        async def lose_second_reply(request):
            if len(p.remote.pushes) == 2:
                await wait_until(lambda: is_pinned(p.db, 5))
                await p.remote.lose_reply(request)
            return await p.remote.inner.push(request)

        p.remote.on_push = lose_second_reply
        await try_sync(p.client)
        p.remote.on_push = make_failing_hook(RefusedRequestError("no"))
        await try_sync(p.client, 15)
        assert await get_reasons(p.client) == {
            "c": "OUTCOME_UNKNOWN",
            "d": "OUTCOME_UNKNOWN",
            "e": "PERMANENT_TRANSPORT",
        }


async def is_pinned(db, entry_number):
    return (await db.collection(STATE[0]).get(STATE[1])).value["pinned"] == make_outbox_id(entry_number)


async def test_failure_count_survives_a_restart():
    async with open_sync_pair() as p:
        await p.todos.insert("a", make_row())
        p.remote.on_push = make_failing_hook(RefusedRequestError("no"))
        for _ in range(5):
            assert await get_reasons(p.client) == {}
            await p.restart()
            await try_sync(p.client)
        assert await get_reasons(p.client) == {"a": "PERMANENT_TRANSPORT"}


async def test_blocked_sync_does_not_record_success():
    async with open_sync_pair(Table("todos", min_schema_version=2)) as p:
        await try_sync(p.client, 2)
        health = await p.client.health()
        assert (health.phase, health.last_success_at) == ("blocked", None)


@pytest.mark.parametrize("limit", ["size", "depth"])
async def test_outbox_entry_over_the_limits_of_a_value_survives_dump_and_restore(limit):
    nested = reduce(lambda inner, _: [inner], range(MAX_VALUE_DEPTH - 1), 1)
    value = make_row(data="x" * (MAX_VALUE_BYTES // 2) if limit == "size" else nested)
    async with open_sync_pair() as p:
        async with p.client.transaction() as tx:
            for id in "ab":
                tx.put("todos", id, value)
        p.memory = Memory()
        await restore(p.memory, dump(p.db))
        await p.restart()
        await p.client.sync()
        assert await read_rows(p.server_todos) == {"a": value, "b": value}
