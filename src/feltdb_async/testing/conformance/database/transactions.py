"""Tests of atomic multi-record transactions and their conditions."""

from typing import Any

import pytest

from feltdb_async import ConditionalConflictError, Database, Increment, InvalidRequestError, NotFoundError
from feltdb_async.testing.conformance.database.base import ContractBase, read_stored

# Each case is (method, id, options, failing predicate), given that "ada" is at version 1 and "eve" is missing.
FAILING_CONDITIONS: list[tuple[str, str, dict[str, Any], str]] = [
    ("require", "ada", {"version": 2}, "version"),
    ("require", "ada", {"absent": True}, "present"),
    ("require", "ada", {"fields": {"age": 37}}, "fields"),
    ("require", "ada", {"fields": {"age": 36, "admin": 1}}, "fields"),
    ("require", "eve", {"version": 1}, "missing"),
    ("require", "eve", {"fields": {"age": 36}}, "missing"),
    ("insert", "ada", {"value": {}}, "present"),
    ("put", "ada", {"value": {}, "expected_version": 2}, "version"),
    ("update", "ada", {"changes": {}, "expected_version": 2}, "version"),
    ("update", "eve", {"changes": {}, "expected_version": 1}, "missing"),
    ("delete", "ada", {"expected_version": 2}, "version"),
    ("delete", "eve", {"expected_version": 1}, "missing"),
]


class TransactionsContract(ContractBase):
    async def test_a_transaction_commits_all_its_operations_as_one_revision(self, db: Database) -> None:
        users = db.collection("users")
        for id in ("put", "updated", "deleted"):
            await users.put(id, {"a": 1})
        before = await db.revision()
        async with db.transaction() as tx:
            added = tx.add("events", {"n": 1})
            tx.insert(db.collection("orders"), "inserted", {"n": 2})
            tx.put(users, "put", {"b": 2})
            tx.update("users", "updated", {"b": 2})
            tx.upsert("counts", "upserted", {"n": Increment(3)})
            tx.delete("users", "deleted")
        expected = {
            ("events", added): (1, {"n": 1}),
            ("orders", "inserted"): (1, {"n": 2}),
            ("users", "put"): (2, {"b": 2}),
            ("users", "updated"): (2, {"a": 1, "b": 2}),
            ("counts", "upserted"): (1, {"n": 3}),
            ("users", "deleted"): None,
        }
        assert {key: await read_stored(db, *key) for key in expected} == expected
        result = tx.result
        assert result.versions == {key: row and row[0] for key, row in expected.items()}
        assert (result.state_before, result.state_after, await db.revision()) == (before, *[before + 1] * 2)
        assert (result.transaction_id, result.duplicate, result.binding) == (None, False, None)

    async def test_staged_writes_are_unseen_until_the_commit(self, db: Database) -> None:
        tx = db.transaction()
        tx.put("users", "ada", {})
        assert await read_stored(db, "users", "ada") is None
        assert await tx.commit() == tx.result
        assert await read_stored(db, "users", "ada") == (1, {})

    async def test_an_exception_in_the_block_commits_nothing(self, db: Database) -> None:
        with pytest.raises(ZeroDivisionError):
            async with db.transaction() as tx:
                tx.put("users", "ada", {})
                raise ZeroDivisionError
        with pytest.raises(InvalidRequestError):
            await tx.commit()
        assert await read_stored(db, "users", "ada") is None

    async def test_failed_condition_is_reported_and_writes_nothing(self, db: Database) -> None:
        await db.collection("users").put("ada", {"age": 36, "admin": True})
        revision = await db.revision()
        for call, id, options, predicate in FAILING_CONDITIONS:
            with pytest.raises(ConditionalConflictError) as caught:
                async with db.transaction() as tx:
                    tx.put("log", "before", {})
                    getattr(tx, call)("users", id, **options)
                    tx.put("log", "after", {})
            failure = caught.value.failure
            assert (failure.predicate, failure.collection, failure.id) == (predicate, "users", id), options
        assert (await db.collections(), await db.revision()) == (["users"], revision)
        assert await read_stored(db, "users", "ada") == (1, {"age": 36, "admin": True})

    async def test_transaction_commits_when_conditions_hold(self, db: Database) -> None:
        await db.collection("users").put("ada", {"age": 36, "city": "London"})
        async with db.transaction() as tx:
            tx.require("users", "ada", version=1)
            tx.require("users", "ada", fields={"age": 36.0})
            tx.require("users", "eve", absent=True)
            tx.put("log", "1", {})
        assert tx.result.versions == {("log", "1"): 1}
        assert await read_stored(db, "users", "ada") == (1, {"age": 36, "city": "London"})

    async def test_condition_that_contradicts_itself_is_rejected(self, db: Database) -> None:
        with pytest.raises(InvalidRequestError):
            async with db.transaction() as tx:
                tx.require("users", "ada", version=1, absent=True)

    async def test_an_unguarded_change_of_a_missing_record_is_not_found(self, db: Database) -> None:
        for call, arguments in (("update", [{"a": 1}]), ("delete", [])):
            with pytest.raises(NotFoundError):
                async with db.transaction() as tx:
                    tx.put("log", "1", {})
                    getattr(tx, call)("users", "eve", *arguments)
        assert await db.collections() == []

    async def test_conditions_see_the_state_before_the_transaction(self, db: Database) -> None:
        await db.collection("users").put("ada", {"n": 1})
        async with db.transaction() as tx:
            tx.update("users", "ada", {"n": 2}, expected_version=1)
            tx.update("users", "ada", {"n": Increment(1)}, expected_version=1)
            tx.put("users", "eve", {})
            tx.require("users", "ada", fields={"n": 1})
            tx.require("users", "eve", absent=True)
        assert await read_stored(db, "users", "ada") == (2, {"n": 3})

    async def test_operations_apply_in_order_and_increment_the_version_once(self, db: Database) -> None:
        async with db.transaction() as tx:
            tx.insert("users", "ada", {"gone": True})
            tx.put("users", "ada", {"n": 1})
            tx.update("users", "ada", {"n": Increment(1)})
            tx.upsert("users", "ada", {"n": Increment(1)})
        assert await read_stored(db, "users", "ada") == (1, {"n": 3})

    async def test_inserting_an_id_that_the_transaction_wrote_is_invalid(self, db: Database) -> None:
        for first in ("insert", "put", "upsert"):
            with pytest.raises(InvalidRequestError, match="ada"):
                async with db.transaction() as tx:
                    getattr(tx, first)("users", "ada", {})
                    tx.insert("users", "ada", {})
        assert await read_stored(db, "users", "ada") is None

    async def test_transaction_without_writes_checks_conditions_and_keeps_the_revision(self, db: Database) -> None:
        await db.collection("users").put("ada", {})
        revision = await db.revision()
        async with db.transaction() as tx:
            tx.require("users", "ada", version=1)
            tx.delete("users", "eve", missing_ok=True)
        for result in (tx.result, await db.transaction().commit()):
            assert result.state_before == result.state_after == revision
        with pytest.raises(ConditionalConflictError):
            async with db.transaction() as tx:
                tx.require("users", "ada", absent=True)
        assert await db.revision() == revision

    async def test_staging_copies_its_input(self, db: Database) -> None:
        tags = ["a"]
        await db.collection("users").put("ada", {"tags": tags})
        async with db.transaction() as tx:
            tx.require("users", "ada", fields={"tags": tags})
            tx.put("users", "put", {"tags": tags})
            tx.upsert("users", "merged", {"tags": tags})
            tags.append("late")
        assert await read_stored(db, "users", "put") == await read_stored(db, "users", "merged") == (1, {"tags": ["a"]})

    async def test_finished_transaction_rejects_further_calls(self, db: Database) -> None:
        async with db.transaction() as tx:
            tx.upsert("counts", "1", {"n": Increment(1)})
        with pytest.raises(InvalidRequestError):
            tx.put("counts", "2", {})
        with pytest.raises(InvalidRequestError):
            tx.require("counts", "1", version=1)
        with pytest.raises(InvalidRequestError):
            await tx.commit()
        assert await read_stored(db, "counts", "1") == (1, {"n": 1})

    async def test_a_commit_inside_the_block_applies_once(self, db: Database) -> None:
        async with db.transaction() as tx:
            tx.upsert("counts", "1", {"n": Increment(1)})
            await tx.commit()
        assert await read_stored(db, "counts", "1") == (1, {"n": 1})
