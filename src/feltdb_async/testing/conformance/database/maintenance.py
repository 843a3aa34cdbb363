"""Tests of verify, backup and compact."""

from pathlib import Path

import anyio
import pytest

from feltdb_async import (
    ConditionalConflictError,
    Database,
    File,
    Increment,
    InvalidRequestError,
    Memory,
    UniqueViolationError,
    open_db,
)
from feltdb_async.testing.conformance.database.base import ContractBase, Reopen, read_stored


class MaintenanceContract(ContractBase):
    async def test_verify_counts_what_it_checked(self, db: Database) -> None:
        users = db.collection("users")
        await users.create_index("age")
        await users.put("a", {"age": 1}, transaction_id="t")
        await users.put("b", {"age": 2})
        report = await db.verify()
        assert (report.revision, report.records, report.index_entries) == (2, 2, 2)
        assert (report.logged_commits, report.receipts) == (2, 1)

    async def test_a_backup_is_the_same_store_under_a_new_id(self, db: Database, tmp_path: Path) -> None:
        users = db.collection("users")
        await users.create_index("email", unique=True)
        await users.put("ada", {"email": "a"}, transaction_id="first", ttl=3600)
        await users.put("gone", {})
        await users.delete("gone")

        assert await db.backup(File(tmp_path / "copy")) == 3
        async with open_db(tmp_path / "copy") as copy:
            copied = copy.collection("users")
            assert copy.deployment.store_id != db.deployment.store_id
            assert await copy.verify() == await db.verify()
            assert await copied.get("ada") == await users.get("ada")
            assert (await copied.put("ada", {"email": "a"}, transaction_id="first", ttl=3600)).version == 1
            assert (await copied.insert("gone", {})).version == 2
            with pytest.raises(UniqueViolationError):
                await copied.insert("bob", {"email": "a"})
            with pytest.raises(ConditionalConflictError):
                await copied.put("gone", {}, expected_version=1)

    async def test_backup_during_writes_is_a_consistent_snapshot(self, db: Database) -> None:
        async with db.transaction() as tx:
            for number in range(600):
                tx.put("between", str(number), {})

        async def increment_both_counters() -> None:
            while True:
                async with db.transaction() as tx:
                    tx.upsert("a", "n", {"n": Increment(1)})
                    tx.upsert("the last collection", "n", {"n": Increment(1)})

        target = Memory()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(increment_both_counters)
            while await db.revision() < 3:
                await anyio.sleep(0.001)
            revision = await db.backup(target)
            tasks.cancel_scope.cancel()
        async with open_db(target) as copy:
            expected = (revision - 1, {"n": revision - 1})
            assert await read_stored(copy, "a", "n") == await read_stored(copy, "the last collection", "n") == expected
            assert (await copy.verify()).revision == revision

    async def test_a_backup_never_overwrites_a_store(self, db: Database) -> None:
        target = Memory()
        async with open_db(target) as other:
            await other.collection("c").put("mine", {})
        with pytest.raises(InvalidRequestError, match="not empty"):
            await db.backup(target)
        async with open_db(target) as other:
            assert await read_stored(other, "c", "mine") == (1, {})

    async def test_compact_changes_no_read_result(self, db: Database, reopen: Reopen) -> None:
        for round_number in range(3):
            await db.collection("c").put("k", {"round": round_number})
        async with db.snapshot() as snapshot:
            await db.collection("c").put("k", {"round": 3})
            await db.compact()
            assert await read_stored(snapshot, "c", "k") == (3, {"round": 2})
        assert await read_stored(await reopen(), "c", "k") == (4, {"round": 3})
