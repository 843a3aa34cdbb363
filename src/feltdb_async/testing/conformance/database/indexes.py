"""Tests of index management, query plans and unique indexes."""

from typing import Any

import anyio
import pytest

from feltdb_async import Database, Index, InvalidRequestError, Record, UniqueViolationError
from feltdb_async.testing.conformance.database.base import ContractBase, Reopen, gather_outcomes
from feltdb_async.testing.conformance.database.queries import collect_paged_ids, create_populated_collection


class IndexesContract(ContractBase):
    async def test_create_index_is_idempotent_and_persists_until_dropped(self, reopen: Reopen) -> None:
        things = (await reopen()).collection("things")
        assert await things.create_index("a", "-b") == await things.create_index("a", "-b") == Index(("a", "-b"))
        await things.create_index(("x.y",), unique=True)
        things = (await reopen()).collection("things")
        assert await things.indexes() == [Index(("a", "-b")), Index((("x.y",),), unique=True)]
        assert [await things.drop_index(("x.y",)) for _ in range(2)] == [True, False]
        assert await things.indexes() == [Index(("a", "-b"))]
        await things.put("1", {"x.y": 1})
        await things.put("2", {"x.y": 1})

    async def test_invalid_index_is_rejected(self, db: Database) -> None:
        things: Any = db.collection("things")
        for fields in [(), ("$id",), (["a", "b"],), ("a", "-a"), (1,), tuple("abcdefghijklmnopq")]:
            for call in (things.create_index, things.drop_index):
                with pytest.raises(InvalidRequestError):
                    await call(*fields)
        with pytest.raises(InvalidRequestError, match="True or False"):
            await things.create_index("a", unique="no")
        assert await things.indexes() == []

    async def test_query_in_index_order_examines_few_extra_records(self, db: Database) -> None:
        things = await create_populated_collection(
            db, [{"k": n % 3, "n": n, "s": f"s{n}", "tags": [n % 2]} for n in range(300)]
        )
        scan = (await things.query(order_by="n", limit=5)).plan
        assert (scan.index, scan.examined) == (None, 300)
        cases: list[tuple[tuple[str, ...], Any, Any]] = [
            (("n",), None, "n"),
            (("n",), [("n", "<", 200)], "-n"),
            (("k",), {"k": 1}, None),
            (("k", "-n"), {"k": 1}, "n"),
            (("k", "-n"), None, ["-k", "n"]),
            (("k", "-n"), [("k", "in", [0, 2])], "-n"),
            (("s",), [("s", "starts_with", "s1")], "s"),
            (("tags", "n"), [("tags", "contains", 1)], "-n"),
        ]
        for fields, where, order_by in cases:
            index, cursor = await things.create_index(*fields), None
            for _ in range(3):
                page = await things.query(where, order_by=order_by, limit=5, cursor=cursor)
                cursor = page.next_cursor
                assert (page.plan.index, len(page.records)) == (index, 5)
                assert page.plan.examined <= 12, (fields, where, order_by)

    async def test_planner_prefers_a_fully_matched_unique_index(self, db: Database) -> None:
        things = await create_populated_collection(db, [{"a": 0, "b": 0, "n": n} for n in range(20)])
        await things.create_index("a", "b")
        unique = await things.create_index("n", unique=True)
        plan = (await things.query({"a": 0, "b": 0, "n": 7})).plan
        assert (plan.index, plan.examined) == (unique, 1)

    async def test_one_of_many_racing_writers_gets_a_unique_value(self, db: Database) -> None:
        users = db.collection("users")
        await users.create_index("email", unique=True)
        results = await gather_outcomes(users.put(str(n), {"email": "a"}) for n in range(16))
        (winner,) = [result for result in results if isinstance(result, Record)]
        for error in (result for result in results if result is not winner):
            assert isinstance(error, UniqueViolationError)
            assert (error.failure.predicate, error.failure.actual) == ("unique", winner.id)
        with pytest.raises(UniqueViolationError):
            await users.put_if_absent("late", {"email": "a"})
        assert (await users.query({"email": "a"})).records == [winner]

    async def test_a_transaction_can_swap_unique_values_but_not_share_one(self, db: Database) -> None:
        things = await create_populated_collection(db, [{"n": 0}, {"n": 1}])
        await things.create_index("n", unique=True)
        await create_populated_collection(db, [{"n": 1}, {"n": 0}])
        for values in ([{"n": 5}, {"n": 5}], [{"n": 0}], [{"n": 7}, {"n": 1}, {"n": 1}]):
            with pytest.raises(UniqueViolationError):
                await create_populated_collection(db, values)
        assert await collect_paged_ids(things, None, "n", 5) == ["00001", "00000"]
        await things.delete("00000")
        await things.put("successor", {"n": 1})

    async def test_unique_index_compares_whole_values_and_ignores_none_and_missing(self, db: Database) -> None:
        long_text = "x" * 5000
        distinct = [{"a": a, "b": 0} for a in (1, True, long_text + "a", long_text + "b", [1], [1, 2])]
        ignored: list[dict[str, Any]] = [{}, {"a": 1}, {"a": None, "b": 0}] * 2
        await db.collection("before").create_index("a", "b", unique=True)
        for name in ("before", "after"):
            things = await create_populated_collection(db, distinct + ignored, name)
            await things.create_index("a", "b", unique=True)
            for a in (1.0, long_text + "b", [1.0]):
                with pytest.raises(UniqueViolationError):
                    await things.put("again", {"a": a, "b": 0})

    async def test_expired_record_releases_its_unique_value(self, db: Database) -> None:
        things = db.collection("things")
        await things.create_index("n", unique=True)
        await things.put("old", {"n": 1}, ttl=0.001)
        while await things.get("old"):
            await anyio.sleep(0.001)
        await things.put("new", {"n": 1})
        await things.put("old", {"n": 2})
        with pytest.raises(UniqueViolationError):
            await things.update("old", {"n": 1})

    async def test_unique_index_over_duplicates_is_rejected_with_both_ids(self, db: Database) -> None:
        things = await create_populated_collection(db, [{"n": n % 599} for n in range(600)])
        for expected_indexes in ([], [Index(("n",))]):
            with pytest.raises(UniqueViolationError, match=r"'00000' and '00599'"):
                await things.create_index("n", unique=True)
            assert await things.indexes() == expected_indexes
            await things.put("duplicate", {"n": 5})
            await things.delete("duplicate")
            await things.create_index("n")
        await things.delete("00599")
        assert await things.create_index("n", unique=True) == await things.create_index("n") == Index(("n",), True)
        assert await things.indexes() == [Index(("n",), True)]
        with pytest.raises(UniqueViolationError):
            await things.put("duplicate", {"n": 5})
