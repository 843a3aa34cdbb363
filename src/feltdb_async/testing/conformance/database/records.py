"""Tests of single-record reads and writes."""

from typing import Any

import pytest

from feltdb_async import ConditionalConflictError, Database, InvalidRequestError, NotFoundError, make_id
from feltdb_async.testing.conformance.database.base import ContractBase, Reopen, read_stored

EDGE_CASE_NAMES = [
    *("a", "A", "a ", "a\0", "a\0b", "\0", "\x01", "a:b", "a/b", "..", "../a", "%", "_", "*", "a%2Fb"),
    *("'; DROP TABLE a; --", "\n", "\xe9", "e\u0301", "\xff", "\U0010ffff", "1", "01"),
]


class RecordsContract(ContractBase):
    async def test_a_missing_record_reads_as_none(self, db: Database) -> None:
        assert await db.collection("users").get("ada") is None

    async def test_insert_returns_the_record_that_get_then_reads(self, db: Database) -> None:
        users = db.collection("users")
        record = await users.insert("ada", {"age": 36})
        assert (record.id, record.version, record.value, record.expires_at) == ("ada", 1, {"age": 36}, None)
        assert await users.get("ada") == record

    async def test_insert_rejects_an_id_that_exists(self, db: Database) -> None:
        await db.collection("users").insert("ada", {"age": 36})
        with pytest.raises(ConditionalConflictError) as caught:
            await db.collection("users").insert("ada", {"age": 1})
        failure = caught.value.failure
        assert (failure.predicate, failure.collection, failure.id) == ("present", "users", "ada")
        assert (caught.value.code, caught.value.status) == ("PRECONDITION_FAILED", 409)
        assert await read_stored(db, "users", "ada") == (1, {"age": 36})

    async def test_add_makes_distinct_ids_in_time_order(self, db: Database) -> None:
        events = db.collection("events")
        records = [await events.add({"n": n}) for n in range(30)]
        ids = [record.id for record in records]
        assert ids == sorted(set(ids))
        assert await events.get_many(ids) == records

    async def test_put_creates_and_then_replaces_the_whole_value(self, db: Database) -> None:
        await db.collection("users").put("ada", {"age": 36, "city": "London"})
        record = await db.collection("users").put("ada", {"age": 37})
        assert await read_stored(db, "users", "ada") == (record.version, record.value) == (2, {"age": 37})

    async def test_update_merges_top_level_fields_only(self, db: Database) -> None:
        await db.collection("users").put("ada", {"age": 36, "home": {"city": "London", "floor": 2}})
        record = await db.collection("users").update("ada", {"home": {"city": "Paris"}, "pet": None})
        assert record.value == {"age": 36, "home": {"city": "Paris"}, "pet": None}
        assert await read_stored(db, "users", "ada") == (2, record.value)

    async def test_tuple_key_of_changes_is_literal(self, db: Database) -> None:
        await db.collection("users").put("ada", {"home": {"city": "London"}})
        record = await db.collection("users").update("ada", {("home.city",): "Paris"})
        assert record.value == {"home": {"city": "London"}, "home.city": "Paris"}

    async def test_upsert_creates_and_then_merges(self, db: Database) -> None:
        assert (await db.collection("users").upsert("ada", {"a": 1})).value == {"a": 1}
        await db.collection("users").upsert("ada", {"b": 2})
        assert await read_stored(db, "users", "ada") == (2, {"a": 1, "b": 2})

    async def test_delete_returns_whether_it_removed_a_record(self, db: Database) -> None:
        users = db.collection("users")
        await users.put("ada", {})
        assert await users.delete("ada") is True
        assert await users.get("ada") is None
        revision = await db.revision()
        assert await users.delete("ada", missing_ok=True) is False
        assert await db.revision() == revision

    async def test_changing_a_missing_record_is_not_found(self, db: Database) -> None:
        users = db.collection("users")
        for call in (
            lambda: users.update("ada", {"a": 1}),
            lambda: users.update("ada", {"a": 1}, expected_version=1),
            lambda: users.update_if_version("ada", 1, {"a": 1}),
            lambda: users.delete("ada"),
            lambda: users.delete("ada", expected_version=1),
        ):
            with pytest.raises(NotFoundError, match="ada") as caught:
                await call()
            assert (caught.value.code, caught.value.status) == ("NOT_FOUND", 404)
        assert await users.get("ada") is None

    async def test_put_if_absent_returns_the_existing_record(self, db: Database) -> None:
        won = await db.collection("locks").put_if_absent("door", {"owner": "ada"})
        lost = await db.collection("locks").put_if_absent("door", {"owner": "bob"})
        assert (bool(won), won.updated, won.current_version) == (True, True, 1)
        assert (bool(lost), lost.updated, lost.current_version) == (False, False, 1)
        assert lost.record == won.record == await db.collection("locks").get("door")
        assert await read_stored(db, "locks", "door") == (1, {"owner": "ada"})

    async def test_get_many_preserves_order_missing_ids_and_duplicates(self, db: Database) -> None:
        users = db.collection("users")
        ada, bob = await users.put("ada", {"n": 1}), await users.put("bob", {"n": 2})
        assert await users.get_many(["bob", "eve", "ada", "bob"]) == [bob, None, ada, bob]
        assert await users.get_many([]) == []

    async def test_get_many_rejects_a_string(self, db: Database) -> None:
        with pytest.raises(InvalidRequestError):
            await db.collection("users").get_many("ada")

    async def test_collections_lists_those_that_hold_a_record(self, db: Database) -> None:
        assert await db.collections() == []
        for name in ("b", "emptied", "a"):
            await db.collection(name).put("1", {})
        await db.collection("emptied").delete("1")
        await db.collection("only read").get("1")
        assert await db.collections() == ["a", "b"]

    async def test_edge_case_names_and_ids_stay_distinct(self, db: Database, reopen: Reopen) -> None:
        async with db.transaction() as tx:
            for name in EDGE_CASE_NAMES:
                for id in EDGE_CASE_NAMES:
                    tx.insert(name, id, {"at": [name, id]})
        db = await reopen()
        assert await db.collections() == sorted(EDGE_CASE_NAMES)
        for name in EDGE_CASE_NAMES:
            records = await db.collection(name).get_many(EDGE_CASE_NAMES)
            assert [record and (record.id, record.value) for record in records] == [
                (id, {"at": [name, id]}) for id in EDGE_CASE_NAMES
            ]

    async def test_collection_name_and_id_do_not_collide_across_separators(self, db: Database) -> None:
        for separator in ("", "\0", ":", "/", "\x01"):
            await db.collection(f"a{separator}b").insert("c", {})
            assert await db.collection("a").get(f"b{separator}c") is None

    async def test_id_or_name_that_is_not_text_is_rejected(self, db: Database) -> None:
        invalid_names: list[Any] = ["", None, 7, b"ada", "\ud800", ["ada"]]
        for invalid in invalid_names:
            with pytest.raises(InvalidRequestError):
                await db.collection("users").put(invalid, {})
            with pytest.raises(InvalidRequestError):
                await db.collection("users").get(invalid)
            with pytest.raises(InvalidRequestError):
                await db.collection(invalid).put("ada", {})
        assert await db.collections() == []

    async def test_reserved_collections_reject_writes(self, db: Database) -> None:
        with pytest.raises(InvalidRequestError, match=r"_felt\."):
            await db.collection("_felt.jobs").put("1", {})
        with pytest.raises(InvalidRequestError, match=r"_felt\."):
            async with db.transaction() as tx:
                tx.put("_felt.jobs", "1", {})

    async def test_make_id_result_is_a_valid_id_that_preserves_part_types(self, db: Database) -> None:
        await db.collection("lines").insert(make_id("order", 7), {"n": 7})
        assert await read_stored(db, "lines", make_id("order", 7)) == (1, {"n": 7})
        assert await read_stored(db, "lines", make_id("order", "7")) is None

    async def test_writes_and_deletes_survive_a_reopen(self, db: Database, reopen: Reopen) -> None:
        users = db.collection("users")
        await users.put("ada", {"age": 36})
        await users.update("ada", {"age": 37})
        await users.put("bob", {})
        await users.delete("bob")
        revision = await db.revision()
        db = await reopen()
        assert await read_stored(db, "users", "ada") == (2, {"age": 37})
        assert await read_stored(db, "users", "bob") is None
        assert await db.revision() == revision
