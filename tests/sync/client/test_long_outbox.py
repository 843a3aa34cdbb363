"""Tests of an outbox with several full batches, each sent while the previous one is reconciled."""

from contextlib import suppress

import anyio
import cbor2
import pytest

from feltdb_async import Increment
from feltdb_async.sync import LocalSyncError, SyncClient, protocol
from feltdb_async.sync.client.state import STATE, make_outbox_id
from feltdb_async.sync.errors import RefusedRequestError
from tests.support.stores import make_store_spec
from tests.support.sync_pair import make_row, open_sync_pair, read_rows

pytestmark = pytest.mark.anyio

BATCH_SIZE, WRITE_COUNT = 3, 11
PUSH_NUMBERS = range(1, 5)


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr(protocol, "MAX_MUTATIONS_PER_PUSH", BATCH_SIZE)


async def queue_writes(p):
    await p.todos.insert("counter", make_row(n=0))
    for _ in range(WRITE_COUNT - 1):
        await p.todos.update("counter", {"n": Increment(1)})


async def check_converged(p):
    assert await p.client.outbox_depth() == 0
    assert await read_rows(p.server_todos) == await read_rows(p.todos) == {"counter": make_row(n=WRITE_COUNT - 1)}
    await p.db.verify()


def intercept_push(p, number, handler):
    async def on_push(request):
        return await (handler if len(p.remote.pushes) == number else p.remote.inner.push)(request)

    p.remote.on_push = on_push


async def test_each_push_waits_for_previous_reply_and_sends_its_watermark():
    async with open_sync_pair() as p:
        await queue_writes(p)
        active_requests, depths = [], []

        async def on_push(request):
            assert not active_requests
            active_requests.append(request)
            depths.append(await p.client.outbox_depth())
            reply = await p.remote.inner.push(request)
            active_requests.clear()
            return reply

        p.remote.on_push = on_push
        await p.client.sync()
        sent = [*map(cbor2.loads, p.remote.pushes)]
        batches = [[it["mutation_id"] for it in request["batch"]["mutations"]] for request in sent]
        assert [len(batch) for batch in batches] == [3, 3, 3, 2]
        assert [request["last_mutation_id"] for request in sent] == [None, *[batch[-1] for batch in batches[:-1]]]
        assert depths[1] == WRITE_COUNT
        await check_converged(p)


@pytest.mark.parametrize("number", PUSH_NUMBERS)
async def test_batch_is_resent_unchanged_after_lost_reply_and_restart(number, tmp_path):
    async with open_sync_pair(store=make_store_spec("file", tmp_path)) as p:
        await queue_writes(p)
        intercept_push(p, number, p.remote.lose_reply)
        with pytest.raises(ConnectionError):
            await p.client.sync()
        assert await p.client.outbox_depth() == WRITE_COUNT - BATCH_SIZE * (number - 1)
        await p.restart()
        await p.client.push_once()
        assert p.remote.pushes[number] == p.remote.pushes[number - 1]
        await p.client.sync()
        await check_converged(p)


@pytest.mark.parametrize("number", PUSH_NUMBERS)
async def test_cancelled_sync_resends_both_pinned_batches_unchanged(number):
    async with open_sync_pair() as p:
        await queue_writes(p)

        async def cancel(request):
            scope.cancel()
            with anyio.CancelScope(shield=True):
                await p.remote.inner.push(request)
            await anyio.sleep_forever()

        intercept_push(p, number, cancel)
        with anyio.CancelScope() as scope:
            await p.client.sync()
        await p.client.sync()
        assert len(set(p.remote.pushes)) == len(PUSH_NUMBERS)
        await check_converged(p)


async def test_rejection_of_later_batch_abandons_only_failing_writes():
    async with open_sync_pair() as p:
        for number in range(WRITE_COUNT):
            await p.todos.insert(str(number), make_row())

        async def on_push(request):
            if any(it["pk"] in ("4", "7") for it in request["batch"]["mutations"]):
                raise RefusedRequestError("no")
            return await p.remote.inner.push(request)

        p.remote.on_push = on_push
        while await p.client.outbox_depth():
            with suppress(RefusedRequestError):
                await p.client.sync()
        dead_letters = sorted((it.pk, it.reason) for it in await p.client.rejections())
        assert dead_letters == [("4", "PERMANENT_TRANSPORT"), ("7", "PERMANENT_TRANSPORT")]
        assert len(await read_rows(p.server_todos)) == WRITE_COUNT - 2


async def test_batch_that_fails_reconciliation_stays_first_in_outbox():
    async with open_sync_pair() as p:
        await p.server_todos.put("0", make_row(title="taken", n=1))
        await p.db.collection("todos").create_index("title", unique=True)
        await p.client.mutate(
            {"table": "todos", "pk": "0", "op": "insert", "columns": make_row(), "precondition": {"n": 2}},
            *[{"table": "todos", "pk": str(n), "op": "insert", "columns": make_row()} for n in range(1, WRITE_COUNT)],
        )
        await p.todos.insert("clash", make_row(title="taken"))
        with pytest.raises(LocalSyncError):
            await p.client.sync()
        assert await p.client.outbox_depth() == WRITE_COUNT + 1
        await p.db.collection("todos").drop_index("title")
        await p.client.sync()
        assert [it.reason for it in await p.client.rejections()] == ["PRECONDITION"]
        assert await read_rows(p.todos) == await read_rows(p.server_todos)


async def test_user_change_between_batches_blocks_client_and_preserves_outbox():
    async with open_sync_pair() as p:
        await queue_writes(p)

        async def change_user(request):
            reply = await p.remote.inner.push(request)
            p.remote.inner, p.remote.user = p.server.connect("bob"), "bob"
            return reply

        intercept_push(p, 1, change_user)
        await p.client.sync()
        assert (len(p.remote.pushes), await p.client.outbox_depth()) == (1, WRITE_COUNT - BATCH_SIZE)
        assert (await p.client.health()).phase == "blocked"


async def test_acknowledged_batch_is_reconciled_when_next_blocks_client():
    async with open_sync_pair() as p:
        await queue_writes(p)

        async def require_reset(request):
            return {"signal": {"type": "RESET_REQUIRED"}}

        intercept_push(p, 2, require_reset)
        await p.client.sync()
        assert await p.client.outbox_depth() == WRITE_COUNT - BATCH_SIZE


async def test_no_batch_is_sent_after_another_client_discards_outbox():
    async with open_sync_pair() as p:
        await queue_writes(p)
        other = await SyncClient.open(p.db, p.server.connect("ada"), **p.options)

        async def reset_once_the_next_is_pinned(request):
            while (await p.db.collection(STATE[0]).get(STATE[1])).value["pinned"] != make_outbox_id(3 * BATCH_SIZE):
                await anyio.sleep(0.001)
            await other.reset(discard_outbox=True)
            return await p.remote.inner.push(request)

        intercept_push(p, 2, reset_once_the_next_is_pinned)
        await p.client.sync()
        assert len(p.remote.pushes) == 2


async def test_unreconciled_batch_keeps_unknown_outcome_when_next_is_rejected():
    async with open_sync_pair() as p:
        await queue_writes(p)
        other = await SyncClient.open(p.db, p.server.connect("ada"), **p.options)

        async def on_push(request):
            if len(p.remote.pushes) > 1:
                raise RefusedRequestError("no")
            reply = await p.remote.inner.push(request)
            await other.pull_once()
            return reply

        p.remote.on_push = on_push
        while not await p.client.rejections():
            with suppress(RefusedRequestError):
                await p.client.sync()
        assert (await p.client.rejections())[-1].reason == "OUTCOME_UNKNOWN"
