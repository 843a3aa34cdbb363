"""The remote client under lost requests, lost responses and server crashes."""

import itertools
import random
import threading
import traceback
from contextlib import AsyncExitStack

import anyio
import pytest

from feltdb_async import CommitOutcomeUnknownError, FeltDBError, Increment, ServiceUnavailableError, open_db
from feltdb_async.testing.conformance.database.base import gather_outcomes
from tests.support.server_process import LossyProxy, Server, ServerFixtures
from tests.support.waiting import wait_until

pytestmark = pytest.mark.anyio


class TestLosses(ServerFixtures):
    @pytest.mark.parametrize("lost", ["request", "response"])
    async def test_a_write_is_applied_once_after_a_loss(self, server, store, proxy, lost):
        async with server.open(store, proxy) as db:
            proxy.planned_faults = iter([lost, lost])
            record = await db.collection("c").add({"n": 1})
            assert (proxy.lost, await db.revision()) == (2, 1)
            assert (await db.collection("c").query()).records == [record]

    @pytest.mark.parametrize("lost", ["request", "response"])
    @pytest.mark.parametrize("given", [None, "order-1"])
    async def test_unknown_outcome_has_the_transaction_id_that_resolves_it(self, server, store, proxy, lost, given):
        async with server.open(store, proxy, retries=1) as db:
            counters = db.collection("c")
            proxy.planned_faults = iter([lost, lost])
            with pytest.raises(CommitOutcomeUnknownError) as raised:
                await counters.upsert("a", {"n": Increment(1)}, transaction_id=given)
            id = raised.value.transaction_id
            assert id in str(raised.value)
            assert given in (None, id)
            assert (raised.value.committed, proxy.writes) == ("unknown", 2)
            assert (await counters.upsert("a", {"n": Increment(1)}, transaction_id=id)).value == {"n": 1}
            assert await db.revision() == 1

    @pytest.mark.parametrize(
        "write",
        [
            lambda c: c.insert("there", {}),
            lambda c: c.update("missing", {"n": 1}),
            lambda c: c.put("missing", {}, expected_version=1),
            lambda c: c.put("there", {}, expected_version=2),
            lambda c: c.update("there", {"text": Increment(1)}),
        ],
    )
    async def test_transient_rejection_after_a_lost_response_is_an_unknown_outcome(self, server, store, proxy, write):
        async with server.open(store, proxy) as db:
            await db.collection("c").put("there", {"text": "a"})
            (rejection,) = await gather_outcomes([write(db.collection("c"))])
            assert rejection.committed is False
            proxy.planned_faults = iter(["request"])
            with pytest.raises(CommitOutcomeUnknownError):
                await write(db.collection("c"))

    async def test_stale_version_is_a_definite_rejection_after_a_lost_response(self, server, store, proxy):
        async with server.open(store, proxy) as db:
            for _ in range(2):
                await db.collection("c").put("a", {})
            proxy.planned_faults = iter(["request"])
            (rejection,) = await gather_outcomes([db.collection("c").put("a", {}, expected_version=1)])
            assert (rejection.committed, proxy.lost) == (False, 1)

    async def test_write_succeeds_after_a_pooled_connection_is_lost(self, server, store, proxy):
        async with server.open(store, proxy) as db:
            for n in range(1, 4):
                proxy.drop_connections()
                assert (await db.collection("c").upsert("a", {"n": Increment(1)})).value == {"n": n}

    async def test_concurrent_writes_share_a_request_and_fail_independently(self, server, store, proxy):
        async with server.open(store, proxy) as db:
            results = await gather_outcomes(db.collection("c").insert(str(n % 199), {}) for n in range(200))
            assert sum(isinstance(result, FeltDBError) for result in results) == 1
            assert await db.collection("c").count() == 199
            assert proxy.writes <= 10

    async def test_cancelled_write_never_overwrites_a_later_write(self, server, store, proxy):
        async with server.open(store, proxy) as db:
            proxy.planned_faults = iter(["request"])
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(db.collection("c").put, "a", {"from": "cancelled"})
                await wait_until(lambda: proxy.lost)
                tasks.cancel_scope.cancel()
            await db.collection("c").put("a", {"from": "later"})
        async with server.open(store) as db:
            assert (await db.collection("c").get("a")).value == {"from": "later"}

    async def test_cancelled_write_returns_immediately_and_does_not_affect_others(self, server, store, proxy):
        reached, opened = threading.Event(), threading.Event()

        def hold():
            reached.set()
            opened.wait(20)

        proxy.planned_faults = iter([hold])
        async with server.open(store, proxy) as db, anyio.create_task_group() as others:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(db.collection("c").put, "cancelled", {})
                others.start_soon(db.collection("c").put, "kept", {})
                await wait_until(reached.is_set)
                tasks.cancel_scope.cancel()
            assert await db.collection("c").get("cancelled") is None
            opened.set()
        async with server.open(store) as db:
            assert await db.collection("c").get("kept")

    async def test_drop_index_is_not_retried_after_a_lost_response(self, server, store, proxy):
        async with server.open(store, proxy) as db:
            await db.collection("c").create_index("n")
            proxy.watched, proxy.planned_faults = b"drop_index", iter(["response"])
            with pytest.raises(CommitOutcomeUnknownError):
                await db.collection("c").drop_index("n")

    async def test_no_error_or_repr_shows_the_token(self, server, store, proxy):
        async with server.open(store, proxy, retries=0) as db:
            proxy.planned_faults = iter(["response"])
            errors = await gather_outcomes([db.collection("c").put("a", {})])
            proxy.rejects_connections = True
            proxy.drop_connections()
            errors += await gather_outcomes([db.revision()])
            shown = [repr(db), repr(db.deployment), repr(db.collection("c"))]
        url, token = server.url(store), server.token
        errors += await gather_outcomes(
            [
                *(open_db(url, token=bad) for bad in (token + "x", token + "\nx", token + "é", token.encode())),
                *(open_db(bad, token=token) for bad in (url.replace("//", f"//:{token}@"), f"{url}?token={token}")),
            ]
        )
        for error in errors:
            assert isinstance(error, FeltDBError)
            shown += [repr(error), repr(vars(error)), *traceback.format_exception(error)]
        assert token[-20:] not in "".join(shown)


@pytest.mark.parametrize("url", ["http://127.0.0.1:port", "http://127.0.0.1:99999", "http://[::1", "http://"])
async def test_malformed_url_raises_invalid_request(url):
    (error,) = await gather_outcomes([open_db(url, token="t", retries=0)])
    assert error.code == "INVALID_REQUEST"


@pytest.fixture
def killable_server(programs, tmp_path):
    """A separate server process, which the test may kill."""
    server = Server(programs, tmp_path / "keys")
    server.request("serve", "s", str(tmp_path / "store"))
    return server


async def restart_server(server, target):
    server.kill()
    await anyio.to_thread.run_sync(lambda: server.start(s=target))


async def test_increments_apply_and_reach_the_feed_exactly_once_despite_losses_and_crashes(killable_server, tmp_path):
    rng, counts, revisions = random.Random(8), [], []

    async def increment(db):
        for _ in range(50):
            counts.append((await db.collection("c").upsert("a", {"n": Increment(1)})).value["n"])

    async def follow_feed(db):
        async with db.watch(0) as feed:
            async for commit in feed:
                revisions.append(commit.revision)
                if commit.revision == 1000:
                    return

    with LossyProxy(killable_server.port) as proxy:
        proxy.planned_faults = (rng.choice(["request", "response", *[None] * 14]) for _ in itertools.count())
        async with killable_server.open("s", proxy, retries=30) as db:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(follow_feed, db)
                for _ in range(20):
                    tasks.start_soon(increment, db)
                for mark in (200, 600):
                    await wait_until(lambda mark=mark: len(counts) >= mark)
                    await restart_server(killable_server, tmp_path / "store")
            assert (await db.collection("c").get("a")).value == {"n": 1000}
        assert proxy.lost >= 2
    assert sorted(counts) == revisions == [*range(1, 1001)]


async def test_outcome_is_unknown_only_if_the_write_was_sent(killable_server):
    with LossyProxy(killable_server.port) as proxy:
        async with killable_server.open("s", proxy, retries=2) as sent, killable_server.open("s", retries=1) as db:
            proxy.planned_faults = iter([lambda: killable_server.kill() or "request"])
            with pytest.raises(CommitOutcomeUnknownError):
                await sent.collection("c").put("a", {})
            c = db.collection("c")
            for call in (lambda: c.get("a"), c.query, lambda: c.put("a", {}), lambda: c.create_index("n")):
                with pytest.raises(ServiceUnavailableError) as raised:
                    await call()
                assert raised.value.committed is False


async def test_unsent_retry_leaves_the_outcome_unknown(killable_server):
    async with AsyncExitStack() as handles:
        with LossyProxy(killable_server.port) as proxy:
            db = await handles.enter_async_context(killable_server.open("s", proxy, retries=0))
            proxy.planned_faults = iter(["response"])
            with pytest.raises(CommitOutcomeUnknownError) as first:
                await db.collection("c").put("a", {})
        with pytest.raises(ServiceUnavailableError):
            await db.collection("c").put("b", {})
        with pytest.raises(CommitOutcomeUnknownError):
            await db.collection("c").put("a", {}, transaction_id=first.value.transaction_id)


async def test_restored_backup_at_the_same_url_is_rejected(killable_server, tmp_path):
    async with killable_server.open("s", retries=30) as db:
        await db.collection("c").put("a", {})
        await db.backup(tmp_path / "copy")
        async with open_db(tmp_path / "copy") as copy:
            for id in "xyz":
                await copy.collection("c").put(id, {})
        async with db.watch("now") as feed:
            await restart_server(killable_server, tmp_path / "copy")
            for call in (lambda: anext(feed), db.revision, lambda: db.collection("c").put("b", {})):
                with pytest.raises(FeltDBError, match="another store"):
                    await call()
