"""Tests that a snapshot shows every collection at one revision."""

import anyio
import pytest

from feltdb_async import Database, SnapshotExpiredError
from feltdb_async.testing.conformance.database.base import ContractBase, gather_outcomes, read_stored


class SnapshotsContract(ContractBase):
    async def test_a_snapshot_sees_no_later_write(self, db: Database) -> None:
        users = db.collection("users")
        ada, bob = await users.put("ada", {"n": 1}), await users.put("bob", {"n": 1})
        revision = await db.revision()
        async with db.snapshot() as snapshot:
            await users.update("ada", {"n": 2})
            await users.delete("bob")
            await users.put("eve", {})
            await db.collection("orders").put("1", {})
            assert snapshot.revision == revision
            assert await snapshot.collection("users").get_many(["ada", "bob", "eve"]) == [ada, bob, None]
            assert await read_stored(snapshot, "orders", "1") is None
            assert await read_stored(db, "users", "ada") == (2, {"n": 2})

    async def test_nested_snapshots_each_read_their_own_revision(self, db: Database) -> None:
        async def open_nested_snapshot(depth: int) -> None:
            await db.collection("counts").put("1", {"n": depth})
            async with db.snapshot() as snapshot:
                if depth < 20:
                    await open_nested_snapshot(depth + 1)
                assert await read_stored(snapshot, "counts", "1") == (depth, {"n": depth})

        await open_nested_snapshot(1)

    async def test_several_tasks_can_read_one_snapshot(self, db: Database) -> None:
        records = await gather_outcomes(db.collection("things").put(str(n), {"n": n}) for n in range(16))
        async with db.snapshot() as snapshot:
            assert await gather_outcomes(snapshot.collection("things").get(str(n)) for n in range(16)) == records

    async def test_snapshot_has_no_write_methods(self, db: Database) -> None:
        writes = {"add", "insert", "put", "update", "upsert", "delete", "put_if_absent", "update_if_version"}
        async with db.snapshot() as snapshot:
            assert not writes & set(dir(snapshot.collection("users")))

    async def test_a_closed_snapshot_has_expired(self, db: Database) -> None:
        async with db.snapshot() as snapshot:
            users = snapshot.collection("users")
        with pytest.raises(SnapshotExpiredError) as caught:
            await users.get("ada")
        assert (caught.value.code, caught.value.status) == ("SNAPSHOT_EXPIRED", 410)

    async def test_a_snapshot_expires_after_its_max_age(self, db: Database) -> None:
        async with db.snapshot(max_age=0.02) as snapshot:
            await anyio.sleep(0.05)
            with pytest.raises(SnapshotExpiredError):
                await snapshot.collection("users").get("ada")
        assert (await db.collection("users").put("ada", {})).version == 1

    async def test_open_snapshot_does_not_block_close(self, db: Database) -> None:
        async with db.snapshot():
            with anyio.fail_after(30):
                await db.close()
