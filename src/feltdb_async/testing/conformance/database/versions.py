"""Tests that versions increase by one, guard writes, and are never reused."""

from typing import Any

import pytest

from feltdb_async import ConditionalConflictError, Database, InvalidRequestError
from feltdb_async.testing.conformance.database.base import ContractBase, Reopen, read_stored


class VersionsContract(ContractBase):
    async def test_each_write_increments_the_version_even_without_changes(self, db: Database) -> None:
        users = db.collection("users")
        writes = (users.insert, users.put, users.update, users.upsert)
        assert [(await write("ada", {"a": 1})).version for write in writes] == [1, 2, 3, 4]

    async def test_a_write_guarded_by_the_current_version_applies(self, db: Database) -> None:
        users = db.collection("users")
        await users.put("ada", {})
        assert (await users.put("ada", {"a": 1}, expected_version=1)).version == 2
        assert (await users.update("ada", {"b": 2}, expected_version=2)).version == 3
        assert await users.delete("ada", expected_version=3)

    @pytest.mark.parametrize("call", ["put", "update", "delete"])
    async def test_write_guarded_by_another_version_is_rejected(self, db: Database, call: str) -> None:
        users = db.collection("users")
        await users.put("ada", {"a": 1})
        await users.put("ada", {"a": 2})
        arguments = ("ada",) if call == "delete" else ("ada", {"a": 3})
        for version in (1, 3):
            with pytest.raises(ConditionalConflictError) as caught:
                await getattr(users, call)(*arguments, expected_version=version)
            failure = caught.value.failure
            assert (failure.predicate, failure.expected, failure.actual) == ("version", version, 2)
        assert await read_stored(db, "users", "ada") == (2, {"a": 2})

    async def test_a_guarded_put_does_not_create(self, db: Database) -> None:
        with pytest.raises(ConditionalConflictError) as caught:
            await db.collection("users").put("ada", {}, expected_version=1)
        assert caught.value.failure.predicate == "missing"
        assert await read_stored(db, "users", "ada") is None

    async def test_invalid_expected_version_is_rejected(self, db: Database) -> None:
        users = db.collection("users")
        await users.put("ada", {"a": 1})
        invalid_versions: list[Any] = [None, "1", 1.0, True, -1]
        for invalid in invalid_versions:
            with pytest.raises(InvalidRequestError, match="version"):
                await users.put("ada", {}, expected_version=invalid)
            with pytest.raises(InvalidRequestError, match="version"):
                await users.update("ada", {"a": 2}, expected_version=invalid)
            with pytest.raises(InvalidRequestError, match="version"):
                await users.delete("ada", expected_version=invalid)
            with pytest.raises(InvalidRequestError, match="version"):
                await users.update_if_version("ada", invalid, {"a": 2})
            with pytest.raises(InvalidRequestError, match="version"):
                async with db.transaction() as tx:
                    tx.put("users", "ada", {}, expected_version=invalid)
        assert await read_stored(db, "users", "ada") == (1, {"a": 1})

    async def test_update_if_version_returns_the_current_record_on_conflict(self, db: Database) -> None:
        users = db.collection("users")
        await users.put("ada", {"a": 1})
        won = await users.update_if_version("ada", 1, {"b": 2})
        lost = await users.update_if_version("ada", 1, {"b": 3})
        assert (bool(won), won.updated, won.current_version) == (True, True, 2)
        assert (bool(lost), lost.updated, lost.current_version) == (False, False, 2)
        assert lost.record == won.record == await users.get("ada")
        assert await read_stored(db, "users", "ada") == (2, {"a": 1, "b": 2})

    async def test_stale_version_does_not_match_a_recreated_record(self, db: Database) -> None:
        users = db.collection("users")
        old = await users.insert("ada", {"life": 1})
        await users.delete("ada")
        await users.insert("ada", {"life": 2})
        assert not await users.update_if_version("ada", old.version, {"life": 0})

    async def test_emptied_collection_retains_its_version_high_water_mark(self, db: Database, reopen: Reopen) -> None:
        users = db.collection("users")
        for id in ("ada", "ada", "ada", "bob"):
            await users.put(id, {})
        await users.delete("ada")
        await users.delete("bob")
        db = await reopen()
        assert (await db.collection("users").insert("ada", {})).version == 4
        assert (await db.collection("users").insert("eve", {})).version == 4
        assert (await db.collection("others").insert("ada", {})).version == 1

    async def test_version_high_water_mark_does_not_affect_existing_records(self, db: Database) -> None:
        users = db.collection("users")
        for id in ("ada", "ada", "ada", "bob"):
            await users.put(id, {})
        await users.delete("ada")
        assert (await users.put("bob", {})).version == 2

    async def test_delete_and_put_in_one_transaction_increment_the_version_once(self, db: Database) -> None:
        await db.collection("users").put("ada", {"old": True})
        async with db.transaction() as tx:
            tx.delete("users", "ada")
            tx.upsert("users", "ada", {"new": True})
        assert await read_stored(db, "users", "ada") == (2, {"new": True})

    async def test_put_and_delete_in_one_transaction_do_not_allow_version_reuse(self, db: Database) -> None:
        await db.collection("users").put("ada", {})
        async with db.transaction() as tx:
            tx.put("users", "ada", {})
            tx.delete("users", "ada")
        assert (await db.collection("users").insert("ada", {})).version > 1
