"""Tests of records with a time to live."""

from datetime import timedelta
from typing import Any

import anyio
import pytest

from feltdb_async import ConditionalConflictError, Database, Increment, InvalidRequestError, NotFoundError
from feltdb_async.testing.conformance.database.base import ContractBase, Reopen
from feltdb_async.testing.conformance.database.feed import list_changes, read_next_commits, read_next_ids

# This TTL expires before the commit returns.
MINIMAL_TTL = 1e-6


async def wait_for_expiry(db: Database, record: Any) -> None:
    with anyio.fail_after(30):
        while await db.now() < record.expires_at:
            await anyio.sleep(0.002)


class ExpiryContract(ContractBase):
    async def test_a_write_keeps_sets_or_clears_the_expiry(self, db: Database, reopen: Reopen) -> None:
        things, hour, before = db.collection("things"), timedelta(hours=1), await db.now()
        expires_at = (await things.put("a", {}, ttl=hour)).expires_at
        assert expires_at is not None
        assert before + hour <= expires_at <= await db.now() + hour
        assert (await things.put("a", {})).expires_at == expires_at
        assert (await things.update("a", {"n": 1})).expires_at == expires_at
        things = (await reopen()).collection("things")
        assert (await things.query()).records[0].expires_at == expires_at
        assert ((await things.upsert("a", {}, ttl=7200)).expires_at or before) >= expires_at + hour
        assert (await things.update("a", {}, ttl=None)).expires_at is None
        assert (await things.put("a", {})).expires_at is None

    async def test_invalid_ttl_is_rejected(self, db: Database) -> None:
        invalid_ttls: list[Any] = [0, -1, True, "1", float("nan"), float("inf"), 10**400, timedelta(0), timedelta.max]
        for ttl in invalid_ttls:
            with pytest.raises(InvalidRequestError, match="ttl"):
                await db.collection("things").put("a", {}, ttl=ttl)

    async def test_an_expired_record_is_absent_for_every_read_and_condition(self, db: Database) -> None:
        things = db.collection("things")
        await things.create_index("n")
        await wait_for_expiry(db, await things.put("a", {"n": 1}, ttl=MINIMAL_TTL))
        assert (await things.get("a"), await things.get_many(["a"]), await db.collections()) == (None, [None], [])
        for where in (None, {"n": 1}, {"$id": "a"}):
            assert (await things.query(where)).records == [record async for record in things.iterate(where)] == []
            assert await things.count(where) == 0
        assert await things.delete_where({"n": 1}) == 0
        assert not await things.delete("a", missing_ok=True)
        with pytest.raises(NotFoundError):
            await things.update("a", {})
        with pytest.raises(ConditionalConflictError):
            await things.put("a", {}, expected_version=1)
        with pytest.raises(ConditionalConflictError):
            async with db.transaction() as tx:
                tx.require("things", "a", fields={"n": 1})
        async with db.transaction() as tx:
            tx.require("things", "a", absent=True)

    async def test_write_over_expired_record_starts_empty_at_a_new_version(self, db: Database) -> None:
        things = db.collection("things")
        await wait_for_expiry(db, await things.put("a", {"n": 5, "old": True}, ttl=MINIMAL_TTL))
        record = await things.upsert("a", {"n": Increment(1)})
        assert (record.version, record.value, record.expires_at) == (2, {"n": 1}, None)
        async with db.watch(since=1) as feed:
            commits = await read_next_commits(feed, await db.revision() - 1)
        assert [change[2:] for commit in commits for change in list_changes(commit)] == [("expire", 1), ("insert", 2)]

    async def test_an_expired_record_frees_its_unique_value_and_is_reclaimed(
        self, db: Database, reopen: Reopen
    ) -> None:
        users = db.collection("users")
        await users.create_index("email", unique=True)
        await users.put("old", {"email": "x"})
        await wait_for_expiry(db, await users.update("old", {}, ttl=MINIMAL_TTL))
        await users.insert("new", {"email": "x"})
        db = await reopen()
        async with db.watch(since=2) as feed:
            assert [("users", "old", "expire", 2)] in map(list_changes, await read_next_commits(feed, 2))
        users = db.collection("users")
        with pytest.raises(ConditionalConflictError):
            await users.insert("third", {"email": "x"})
        assert (await users.insert("old", {})).version == 3

    async def test_a_live_query_drops_a_record_that_expires(self, db: Database) -> None:
        things = db.collection("things")
        await things.put("b", {})
        await things.put("a", {}, ttl=0.05)
        async with things.live(limit=1) as live:
            ids = await read_next_ids(live)
            # On a slow machine, the record expires before the first page.
            assert (await read_next_ids(live) if ids == ["a"] else ids) == ["b"]
