"""Expiry, retention, and the background maintenance that erases what has expired."""

import gc
import weakref
from datetime import timedelta

import anyio
import pytest

from feltdb_async import (
    CollectionContract,
    Contract,
    CursorExpiredError,
    Increment,
    InvalidRequestError,
    Memory,
    Retention,
    open_db,
)
from feltdb_async.testing.conformance.database.base import gather_outcomes
from feltdb_async.testing.conformance.database.contracts import insert_users, make_users_contract
from feltdb_async.testing.conformance.database.feed import read_next_commits, read_next_ids
from tests.support.cancellation import cancel_at, parametrize_cancellation
from tests.support.waiting import wait_until

pytestmark = pytest.mark.anyio


class Clock:
    seconds = 2_000_000_000

    def __call__(self):
        return self.seconds


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def memory():
    return Memory()


def read_entries(memory):
    return memory.view().scan(b"\x00", b"\xff", 10**6, False)


async def test_record_expires_exactly_at_its_ttl_and_stays_expired_if_the_clock_steps_back(memory, clock):
    async with open_db(memory, clock=clock) as db:
        items = db.collection("items")
        record = await items.put("a", {}, ttl=10)
        clock.seconds += 9.999
        assert await items.get("a") == record
        clock.seconds = Clock.seconds + 10
        assert await items.get("a") is None
        clock.seconds -= 1000
        assert await items.get("a") is None
        stored_time = await db.now()
        assert record.expires_at <= stored_time < record.expires_at + timedelta(seconds=30)
        await items.put("b", {})
    async with open_db(memory, clock=clock) as db:
        assert (await db.collection("items").get("a"), await db.now()) == (None, stored_time)


async def test_snapshot_still_reads_a_record_that_expires_and_is_reclaimed(memory, clock):
    async with open_db(memory, clock=clock) as db:
        await db.collection("items").create_index("n")
        record = await db.collection("items").put("a", {"n": 1}, ttl=10)
        async with db.snapshot() as snapshot, db.watch(since="now") as feed:
            clock.seconds += 20
            assert (await read_next_commits(feed, 1))[0].changes[0].op == "expire"
            items = snapshot.collection("items")
            assert [await items.get("a")] == (await items.query({"n": 1})).records == [record]


async def test_history_lists_an_expired_version_before_and_after_it_is_reclaimed(memory, clock):
    async with open_db(memory, clock=clock) as db:
        users = db.collection("users")
        await users.put("a", {"n": 1}, ttl=10)
        await db.apply_contract(make_users_contract(1, history=True))
        clock.seconds += 20
        assert (await users.history("a"))[0].value == {"n": 1}
        await read_next_commits(await db.watch(since=1), 1)
        assert [(entry.op, entry.value) for entry in await users.history("a")] == [
            ("insert", {"n": 1}),
            ("expire", None),
        ]


async def test_retention_is_stored_and_a_feed_behind_it_raises_cursor_expired(memory):
    await (await open_db(memory, retention=Retention(commits=3))).close()
    async with open_db(memory) as db:
        items, feed = db.collection("items"), await db.watch(since=0)
        live = items.live({"$id": "9"})
        assert await read_next_ids(live) == []
        for n in range(10):
            await items.put(str(n), {})
        for expired_call in (anext(feed), db.watch(since=6)):
            with pytest.raises(CursorExpiredError):
                await expired_call
        assert feed.revision == 0
        assert await read_next_ids(live) == ["9"]
        # The metadata, the identity and the catalog, ten records and three commits.
        await wait_until(lambda: len(read_entries(memory)) == 16)
    async with open_db(memory, retention=Retention(commits=100)) as db:
        assert [entry.revision for entry in await read_next_commits(await db.watch(since=7), 3)] == [8, 9, 10]
        with pytest.raises(CursorExpiredError):
            await db.watch(since=0)


@pytest.mark.parametrize("options", [{"commits": 0}, {"commits": None}, {"commits": True}, {"transaction_ids": 0}])
def test_invalid_retention_is_rejected(options):
    with pytest.raises(InvalidRequestError):
        Retention(**options)


async def test_transaction_id_expires_only_after_its_retention(memory, clock):
    async with open_db(memory, clock=clock, retention=Retention(transaction_ids=timedelta(minutes=1))) as db:
        assert db.capabilities().transaction_id_retention == 60
        for elapsed_seconds, count in ((0, 1), (59, 1), (1, 2), (59, 2)):
            clock.seconds += elapsed_seconds
            record = await db.collection("items").upsert("a", {"n": Increment(1)}, transaction_id="t")
            assert record.value == {"n": count}


async def test_maintenance_erases_every_expired_entry(memory, clock):
    async with open_db(memory, clock=clock, retention=Retention(commits=1, transaction_ids=10)) as db:
        users = db.collection("users")
        await users.create_index("n", unique=True)
        await users.create_index("dropped")
        await gather_outcomes(users.upsert(str(n), {"n": n}, ttl=10, transaction_id=str(n)) for n in range(1500))
        await users.drop_index("dropped")
        clock.seconds += 10
        # The metadata, the identity, the catalog, the collection's version high-water mark and the last commit.
        await wait_until(lambda: len(read_entries(memory)) == 5)


async def test_retention_shortened_by_another_handle_erases_idempotency_records(shared_store, clock):
    def open_handle(**options):
        return open_db(shared_store.target, access="shared", clock=clock, **options)

    async with open_handle(retention=Retention(transaction_ids=10**9)) as db:
        await db.collection("items").put("a", {}, transaction_id="t")
        await db.collection("items").put("timer", {}, ttl=1)
        await db.collection("items").put("second timer", {}, ttl=21)
        await (await open_handle(retention=Retention(transaction_ids=10))).close()
        # The second reclaim shows that the maintenance round of the first has ended.
        async with db.watch(since="now") as feed:
            for elapsed_seconds in (20, 1):
                clock.seconds += elapsed_seconds
                await read_next_commits(feed, 1)
    async with open_handle(retention=Retention()) as db:
        assert (await db.collection("items").put("a", {}, transaction_id="t")).version == 2


async def test_purge_leaves_no_copy_of_a_value(memory):
    async with open_db(memory) as db:
        users = db.collection("users")
        await db.apply_contract(Contract(1, {"users": CollectionContract(history=True)}))
        await users.create_index("name", unique=True)
        await users.create_index("name", "n")
        await users.upsert("a", {"name": "SECRET"}, ttl=1000, transaction_id="first")
        await gather_outcomes(users.update("a", {"n": n}, transaction_id=str(n)) for n in range(1500))
        other_record = await users.upsert("ab", {"name": "other"}, transaction_id="other")
        await users.drop_index("name", "n")
        await users.purge("a")
        assert [key for key, value in read_entries(memory) if b"SECRET" in key + value] == []
        assert await users.upsert("ab", {"name": "other"}, transaction_id="other") == other_record


async def test_feed_of_large_commits_and_values_skips_no_commit(memory):
    async with open_db(memory) as db:
        await db.apply_contract(make_users_contract(1, history=True))
        for n in range(4):
            await insert_users(db, 1100)
            await db.collection("users").put("big", {"text": str(n) * 700_000})
        commits = await read_next_commits(await db.watch(since=0), 8)
        assert [len(entry.changes) for entry in commits] == [1100, 1] * 4
        assert [entry.changes[0].after["text"][0] for entry in commits[1::2]] == list("0123")


async def test_abandoned_feed_is_garbage_collected(memory):
    async with open_db(memory) as db:
        feed = await db.watch(since=0)
        with anyio.move_on_after(0.01):
            await anext(feed)
        feed_reference = weakref.ref(feed)
        del feed
        await db.collection("items").put("a", {})
        gc.collect()
        assert feed_reference() is None


@parametrize_cancellation
async def test_feed_wait_cancelled_at_any_await_loses_no_commit(shared_store, how):
    async with shared_store.open() as db:
        items, feed = db.collection("items"), await db.watch(since=0)
        live = items.live()
        await anext(live)
        for await_index in range(6):
            record = await items.put("a", {})
            _, commit = await cancel_at(await_index, how, anext(feed))
            assert (commit or await anext(feed)).revision == record.version
            _, page = await cancel_at(await_index, how, anext(live))
            assert (page or await anext(live)).records == [record]
