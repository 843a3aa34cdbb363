from contextlib import asynccontextmanager
from datetime import UTC, datetime
from functools import partial

import anyio
import pytest

from feltdb_async import Increment
from feltdb_async.backoff import Backoff
from feltdb_async.sync import BatchTooLargeError, RefusedRequestError, RemoteError
from feltdb_async.sync.client import scheduler
from tests.support.sync_pair import make_failing_hook, make_row, open_sync_pair, read_rows, record_events
from tests.support.waiting import wait_until

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def run_client(client, poll=None):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(partial(client.run, poll=poll))
        yield
        tasks.cancel_scope.cancel()


async def fail_syncs(client, attempt_count, error=RefusedRequestError):
    for _ in range(attempt_count):
        with pytest.raises(error):
            await client.sync()


async def test_offline_client_sends_nothing_until_wake():
    online = []
    async with open_sync_pair(is_online=lambda: bool(online)) as p:
        await p.todos.put("a", make_row())
        await p.client.sync()
        assert (p.remote.pushes, p.remote.pulls, (await p.client.health()).phase) == ([], [], "offline")
        async with run_client(p.client):
            await anyio.sleep(0.01)
            online.append(True)
            p.client.wake()
            await wait_until(p.server_todos.count)


async def test_fifth_request_rejection_abandons_only_failing_write():
    async with open_sync_pair() as p:
        for id in ("a", "bad", "c"):
            await p.todos.put(id, make_row())

        async def reject_bad_row(request):
            if any(it["pk"] == "bad" for it in request["batch"]["mutations"]):
                raise RefusedRequestError("no")
            return await p.remote.inner.push(request)

        p.remote.on_push = reject_bad_row
        await p.server_todos.put("pulled", make_row())
        await fail_syncs(p.client, 4)
        assert await p.todos.get("pulled")
        async with record_events(p.client) as events:
            await p.client.sync()
        (dead_letter,) = await p.client.rejections()
        assert (dead_letter.pk, dead_letter.kind, dead_letter.reason) == ("bad", "DEAD_LETTER", "PERMANENT_TRANSPORT")
        assert [it.type for it in events] == ["DEAD_LETTER"]
        assert [*await read_rows(p.todos)] == [*await read_rows(p.server_todos)] == ["a", "c", "pulled"]


@pytest.mark.parametrize(("call", "error"), [("sync", RemoteError), ("push_once", RefusedRequestError)])
async def test_transient_failures_and_push_once_create_no_dead_letter(call, error):
    async with open_sync_pair() as p:
        await p.todos.put("a", make_row())
        p.remote.on_push = make_failing_hook(error("no"))
        for _ in range(8):
            with pytest.raises(error):
                await getattr(p.client, call)()
        assert (await p.client.outbox_depth(), await p.client.rejections()) == (1, [])


async def test_oversized_batch_is_split():
    async with open_sync_pair() as p:
        for id in "abcde":
            await p.todos.put(id, make_row())

        async def reject_large_batch(request):
            if len(request["batch"]["mutations"]) > 2:
                raise BatchTooLargeError("too many")
            return await p.remote.inner.push(request)

        p.remote.on_push = reject_large_batch
        await p.client.sync()
        assert [*await read_rows(p.server_todos)] == [*"abcde"]


async def test_writes_with_lost_reply_are_reported_as_outcome_unknown():
    async with open_sync_pair() as p:
        for id in "ab":
            await p.todos.put(id, make_row())
        p.remote.on_push = p.remote.lose_reply
        await fail_syncs(p.client, 1, ConnectionError)
        await p.todos.put("later", make_row())
        p.remote.on_push = make_failing_hook(RefusedRequestError("no"))
        await fail_syncs(p.client, 1)
        await p.restart()
        await fail_syncs(p.client, 11)
        await p.client.sync()
        reasons = {it.pk: it.reason for it in await p.client.rejections()}
        assert reasons == {"a": "OUTCOME_UNKNOWN", "b": "OUTCOME_UNKNOWN", "later": "PERMANENT_TRANSPORT"}
        assert await read_rows(p.todos) == await read_rows(p.server_todos) == {"a": make_row(), "b": make_row()}


async def test_increment_applies_once_after_lost_reply_and_rejected_retry():
    async with open_sync_pair() as p:
        await p.server_todos.put("a", make_row(n=0))
        await p.client.sync()
        for _ in range(2):
            await p.todos.update("a", {"n": Increment(1)})
        p.remote.on_push = p.remote.lose_reply
        await fail_syncs(p.client, 1, ConnectionError)
        p.remote.on_push = make_failing_hook(RefusedRequestError("no"))
        await fail_syncs(p.client, 1)
        p.remote.on_push = None
        await p.client.sync()
        assert await read_rows(p.todos) == await read_rows(p.server_todos) == {"a": make_row(n=2)}


async def test_request_times_out_and_is_retried(monkeypatch):
    monkeypatch.setattr(scheduler, "_BACKOFF", Backoff(0.01, 30, jitter=0.5))
    async with open_sync_pair(timeout=0.1) as p:
        await p.todos.put("a", make_row())

        async def hang_once(request):
            p.remote.on_push = None
            await anyio.sleep_forever()

        async def get_last_success():
            return (await p.client.health()).last_success_at

        p.remote.on_push = hang_once
        async with run_client(p.client):
            await wait_until(get_last_success)
        health = await p.client.health()
        assert (health.phase, health.last_error.code, await p.client.outbox_depth()) == ("idle", "REMOTE", 0)


async def test_backoff_grows_and_is_not_shortened_by_writes(monkeypatch):
    monkeypatch.setattr(scheduler, "_BACKOFF", Backoff(100, 10_000, jitter=0.5))
    async with open_sync_pair() as p:
        p.remote.on_push = p.remote.on_pull = make_failing_hook(ConnectionError("down"))
        await fail_syncs(p.client, 3, ConnectionError)

        async def get_next_attempt():
            return (await p.client.health()).next_attempt_at

        async with run_client(p.client):
            await wait_until(get_next_attempt)
            await p.todos.put("a", make_row())
            await anyio.sleep(0.1)
            health = await p.client.health()
        assert (health.phase, health.consecutive_failures, health.last_error.message) == ("backoff", 4, "down")
        assert 300 < (health.next_attempt_at - datetime.now(UTC)).total_seconds() <= 800


@pytest.mark.parametrize("poll", [None, 0.02])
async def test_run_pushes_local_writes_and_pulls_server_writes(poll):
    async with open_sync_pair() as p:
        if poll:
            p.remote.wait = None
        async with run_client(p.client, poll):
            for id in "ab":
                await p.todos.put(id, make_row())
                await wait_until(partial(p.server_todos.get, id))
            await anyio.sleep(0.05)
            await p.server_todos.put("c", make_row())
            await wait_until(partial(p.todos.get, "c"))
