"""Tests of the change feed and live queries."""

from typing import Any

import anyio
import pytest

from feltdb_async import (
    Commit,
    CursorExpiredError,
    Database,
    DatabaseClosedError,
    Feed,
    Increment,
    InvalidRequestError,
    LiveQuery,
    NotFoundError,
)
from feltdb_async.testing.conformance.database.base import ContractBase, Reopen, gather_outcomes


async def read_next_commits(feed: Feed, count: int) -> list[Commit]:
    with anyio.fail_after(30):
        return [await anext(feed) for _ in range(count)]


async def read_next_ids(live: LiveQuery[Any]) -> list[str]:
    with anyio.fail_after(30):
        return [record.id for record in (await anext(live)).records]


def list_changes(commit: Commit) -> list[tuple[str, str, str, int]]:
    return [(change.collection, change.id, change.op, change.version) for change in commit.changes]


async def assert_no_item(subscription: Feed | LiveQuery[Any]) -> None:
    with anyio.move_on_after(0.02):
        pytest.fail(f"Expected no item, but received {await anext(subscription)}")


class FeedContract(ContractBase):
    async def test_feed_reports_each_commit_after_reopen(self, db: Database, reopen: Reopen) -> None:
        started, users = await db.now(), db.collection("users")
        await users.put("a", {"n": 1})
        for _ in range(2):
            async with db.transaction(transaction_id="t") as tx:
                tx.update("users", "a", {"n": 2})
                tx.insert("posts", "p", {})
        with pytest.raises(NotFoundError):
            await users.delete("nobody")
        await users.delete("a")

        db = await reopen()
        async with db.watch(since=0) as feed:
            commits = await read_next_commits(feed, 3)
            await assert_no_item(feed)
        assert [(commit.revision, commit.transaction_id, list_changes(commit)) for commit in commits] == [
            (1, None, [("users", "a", "insert", 1)]),
            (2, "t", [("users", "a", "update", 2), ("posts", "p", "insert", 1)]),
            (3, None, [("users", "a", "delete", 2)]),
        ]
        assert started <= commits[0].at <= commits[1].at <= commits[2].at <= await db.now()
        assert {(change.before, change.after) for commit in commits for change in commit.changes} == {(None, None)}

    async def test_feed_delivers_concurrent_commits_once_in_order_from_any_revision(self, db: Database) -> None:
        counters = db.collection("counters")
        async with db.watch(since="now") as feed:
            writes = [counters.upsert("c", {"n": Increment(1)}) for _ in range(30)]
            commits, *_ = await gather_outcomes([read_next_commits(feed, 30), *writes])
        assert [(commit.revision, commit.changes[0].version) for commit in commits] == [(n, n) for n in range(1, 31)]
        for since in (1, 13, 29):
            async with db.watch(since=since) as feed:
                assert await read_next_commits(feed, 30 - since) == commits[since:]

    async def test_feed_revision_skips_filtered_commits_but_not_unread_ones(self, db: Database) -> None:
        async with db.transaction() as tx:
            tx.put("watched", "1", {})
            tx.put("other", "1", {})
        for name in ("other", "watched", "other"):
            await db.collection(name).put("2", {})
        async with db.watch(since=0, collections=[db.collection("watched")]) as feed:
            assert feed.revision == 0
            assert list_changes(await anext(feed)) == [("watched", "1", "insert", 1)]
            assert feed.revision in (1, 2)
            assert (await anext(feed)).revision == 3
            with anyio.fail_after(30):
                while feed.revision != 4:
                    await assert_no_item(feed)

    async def test_a_revision_ahead_of_the_store_is_an_expired_cursor(self, db: Database) -> None:
        for since in (1, 2**64, 10**5000):
            with pytest.raises(CursorExpiredError):
                await db.watch(since=since)

    async def test_watch_rejects_invalid_arguments(self, db: Database) -> None:
        invalid_arguments: list[Any] = [
            (-1,),
            (None,),
            ("0",),
            (True,),
            (0.0,),
            (0, "users"),
            (0, []),
            (0, [""]),
            (0, [1]),
            (0, 1),
        ]
        for arguments in invalid_arguments:
            with pytest.raises(InvalidRequestError):
                await db.watch(*arguments)

    async def test_a_cancelled_wait_loses_no_commit(self, db: Database) -> None:
        async with db.watch(since=0) as feed:
            await assert_no_item(feed)
            await db.collection("things").put("a", {})
            assert (await read_next_commits(feed, 1))[0].revision == 1

    async def test_closing_a_subscription_ends_its_waiting_reader(self, db: Database) -> None:
        async def drain(subscription: Feed | LiveQuery[Any]) -> int:
            return len([item async for item in subscription])

        feed, live = await db.watch(since=0), db.collection("things").live()
        assert await read_next_ids(live) == []

        async def close() -> None:
            await anyio.sleep(0.01)
            await feed.close()
            await live.close()

        with anyio.fail_after(30):
            assert await gather_outcomes([drain(feed), drain(live), close()]) == [0, 0, None]

    async def test_closing_the_database_fails_its_waiting_readers(self, db: Database) -> None:
        feed, live = await db.watch(since=0), db.collection("things").live()
        await read_next_ids(live)

        async def close() -> None:
            await anyio.sleep(0.01)
            await db.close()

        *waiters, _ = await gather_outcomes([read_next_commits(feed, 1), read_next_ids(live), close()])
        assert [type(result) for result in waiters] == [DatabaseClosedError] * 2

    async def test_a_live_query_yields_only_when_its_page_changes(self, db: Database) -> None:
        scores = db.collection("scores")
        await scores.put("a", {"n": 1})
        async with scores.live([("n", ">", 0)], order_by="-n", limit=2) as live:
            assert await read_next_ids(live) == ["a"]
            await scores.put("unmatched", {"n": 0})
            await db.collection("other").put("a", {"n": 9})
            await assert_no_item(live)
            assert (await gather_outcomes([read_next_ids(live), scores.put("b", {"n": 2})]))[0] == ["b", "a"]
            await scores.update("a", {"note": "changed in place"})
            assert (await anext(live)).records[1].value["note"] == "changed in place"
            await scores.put("c", {"n": 3})
            await scores.delete("b")
            assert await read_next_ids(live) == ["c", "a"]
            await scores.update("c", {"n": 0})
            assert await read_next_ids(live) == ["a"]
