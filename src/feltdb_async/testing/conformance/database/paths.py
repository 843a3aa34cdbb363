"""Tests that a path or operand has the same meaning in queries, indexes, constraints and conditions."""

import math
from datetime import UTC, date, datetime, timedelta, timezone
from typing import Any, Final

import pytest

from feltdb_async import (
    CollectionContract,
    ConditionalConflictError,
    Contract,
    ContractViolationError,
    Database,
    FieldContract,
    IdempotencyConflictError,
    InvalidRequestError,
    UniqueViolationError,
    make_id,
    make_id_prefix,
)
from feltdb_async.testing.conformance.database.base import ContractBase
from feltdb_async.testing.conformance.database.queries import collect_paged_ids, create_populated_collection

type _Case = tuple[Any, list[int]]

_DAY: Final = date(2026, 3, 2)


def _create_order(*prices: Any) -> dict[str, Any]:
    return {"lines": [{"price": price} for price in prices]}


async def _check_cases(db: Database, values: list[Any], field: str, cases: list[_Case], order_by: Any = None) -> None:
    """Check that each `where` finds the values at the expected positions, by scan and by an index on `field`."""
    things = await create_populated_collection(db, values)
    await things.drop_index(field)
    for _ in ("by scan", "by index"):
        for where, expected in cases:
            assert [int(id) for id in await collect_paged_ids(things, where, order_by, 2)] == expected, where
            assert await things.count(where) == len(expected), where
        await things.create_index(field)


class PathsContract(ContractBase):
    async def test_condition_on_a_list_holds_if_any_element_satisfies_it(self, db: Database) -> None:
        values = [_create_order(1, 9), _create_order(5, 5), _create_order(), {"lines": {"price": 9}}, _create_order(1)]
        values[-1]["lines"].append({})
        cases: list[_Case] = [
            ({"lines.price": 9}, [0, 3]),
            ([("lines.price", "!=", 9)], [1, 2, 4]),
            ([("lines.price", "in", [1, 5, 9])], [0, 1, 3, 4]),
            ([("lines.price", ">", 4), ("lines.price", "<", 6)], [0, 1]),
            ([("lines.price", "exists", False)], [2, 4]),
            ({"lines.0.price": 1, "lines.-1.price": 9}, [0]),
        ]
        await _check_cases(db, values, "lines.price", cases)
        await _check_cases(db, values, "lines.price", [(None, [2, 0, 4, 1, 3])], "lines.price")
        await _check_cases(db, values, "lines.price", [(None, [3, 0, 1, 4, 2])], "-lines.price")
        assert await db.collection("things").delete_where([("lines.price", "!=", 9)]) == 3

    async def test_index_on_list_elements_reads_only_the_page(self, db: Database) -> None:
        things = await create_populated_collection(db, [_create_order(n % 2, 7) | {"n": n} for n in range(200)])
        await things.create_index("lines.price", "n")
        page = await things.query({"lines.price": 1}, order_by="-n", limit=2)
        assert ([record.value["n"] for record in page], page.plan.examined) == ([199, 197], 3)

    async def test_nan_matches_no_range(self, db: Database) -> None:
        cases: list[_Case] = [([("v", "<", 0)], [1]), ([("v", ">=", -math.inf)], [1, 2]), ({"v": math.nan}, [0])]
        await _check_cases(db, [{"v": math.nan}, {"v": -math.inf}, {"v": 0}], "v", cases)

    async def test_date_compares_with_the_utc_date_of_a_datetime(self, db: Database) -> None:
        midnight = datetime(2026, 3, 2, tzinfo=UTC)
        previous_day = (midnight - timedelta(microseconds=1)).astimezone(timezone(timedelta(hours=5)))
        values = [_DAY, previous_day, midnight + timedelta(hours=23), midnight, midnight + timedelta(days=1)]
        cases: list[_Case] = [
            ([("v", "<", _DAY)], [1]),
            ([("v", "<=", _DAY)], [0, 1, 3, 2]),
            ({"v": _DAY}, [0, 3, 2]),
            ([("v", "in", [_DAY, midnight])], [0, 3, 2]),
            ([("v", "!=", _DAY)], [1, 4]),
            ([("v", ">=", _DAY)], [0, 3, 2, 4]),
            ([("v", ">", _DAY)], [4]),
            ([("v", ">", date.max)], []),
            ([("v", ">", previous_day)], [0, 3, 2, 4]),
            ([("v", "<", midnight + timedelta(hours=1))], [1, 3]),
        ]
        await _check_cases(db, [{"v": value} for value in values], "v", cases, "v")

    async def test_contains_finds_a_substring_or_a_member(self, db: Database) -> None:
        values = [{"v": value} for value in ("teapot", ["tea"], ["teapot"], b"teapot", "Tea")]
        cases: list[_Case] = [([("v", "contains", "tea")], [0, 1]), ([("v", "contains", b"pot")], [3])]
        await _check_cases(db, values, "v", cases)

    async def test_misleading_where_syntax_is_rejected(self, db: Database) -> None:
        things = await create_populated_collection(
            db, [{"n": {"$gt": 1}, "$or": 1, "tags[0]": 1, "link": {"$ref": "a"}}]
        )
        cases: list[tuple[Any, str]] = [
            ({"n": {"$gt": 1}}, r'\(field, ">", value\)'),
            ({"n": {"$in": [1]}}, '"in"'),
            ({"$or": [{"n": 1}]}, "MongoDB operator"),
            *(({field: 1}, "'lines.0.sku'") for field in ("tags[0]", "a[].b", "a[*].b", "a.*.b", "$.a", "a.$[].b")),
            ([("n", ">=", None)], "bound"),
            ([("n", "<", math.nan)], "bound"),
        ]
        for where, message in cases:
            with pytest.raises(InvalidRequestError, match=message):
                await things.delete_where(where)
        assert await things.count([("n", "==", {"$gt": 1})]) == 1
        assert await things.count({("$or",): 1, ("tags[0]",): 1, "link": {"$ref": "a"}}) == 1

    async def test_id_prefix_matches_only_the_ids_that_extend_its_parts(self, db: Database) -> None:
        things, extending_ids = db.collection("things"), [make_id("t1", 2), make_id("t1", ""), make_id("t1", "a", "b")]
        for id in [*extending_ids, make_id("t1"), make_id("t10", "a"), make_id("t1!", "a")]:
            await things.put(id, {})
        assert await collect_paged_ids(things, [("$id", "starts_with", make_id_prefix("t1"))], None, 9) == extending_ids

    async def test_page_is_a_sequence_of_its_records(self, db: Database) -> None:
        things = await create_populated_collection(db, [{"n": n} for n in range(3)])
        page = await things.query(limit=2)
        assert (len(page), list(page), page[-1], page[:1]) == (2, page.records, page.records[1], page.records[:1])
        assert page.records[0] in page
        assert not await things.query({"n": 3})

    async def test_unique_index_applies_to_each_element(self, db: Database) -> None:
        things = await create_populated_collection(db, [_create_order(1, 2, 2, None), _create_order(3, 2, None)])
        with pytest.raises(UniqueViolationError, match=r"'lines\.price' = 2"):
            await things.create_index("lines.price", unique=True)
        await things.update("00001", {"lines.1.price": 4})
        await things.create_index("lines.price", unique=True)
        with pytest.raises(UniqueViolationError):
            await things.put("other", {"lines": {"price": 4}})
        await things.put("00001", _create_order(3))
        await things.put("other", {"lines": {"price": 4}})

    async def test_compound_unique_index_combines_the_fields_of_one_element(self, db: Database) -> None:
        things = await create_populated_collection(db, [{"a": [{"x": 1, "y": 1}, {"x": 2, "y": 2}], "b": [{"z": 0}]}])
        await things.create_index("a.x", "a.y", "b.z", unique=True)
        await things.put("crossed", {"a": [{"x": 1, "y": 2}, {"x": 2, "y": 1}], "b": {"z": 0}})
        with pytest.raises(UniqueViolationError):
            await things.put("same", {"a": {"x": 2, "y": 2}, "b": [{"z": 5}, {"z": 0}]})
        with pytest.raises(InvalidRequestError, match="two different lists"):
            await things.update("crossed", {"b": [{"z": 7}, {"z": 8}]})

    async def test_contract_applies_to_each_element(self, db: Database) -> None:
        fields = {"lines.price": FieldContract(int, unique=True), "point.1": FieldContract(float)}
        await db.apply_contract(Contract(1, {"things": CollectionContract(fields)}))
        things = await create_populated_collection(db, [_create_order(1, 2), _create_order(), {"point": ["x", 0.5]}])
        value: Any
        for value in (_create_order(3, "4"), _create_order(3, 2), {"lines": [[{}]]}, {"point": [0.5]}):
            with pytest.raises(ContractViolationError):
                await things.put("other", value)

    async def test_required_fields_are_paths(self, db: Database) -> None:
        await create_populated_collection(
            db, [_create_order(1, 2) | {"a.b": 3, "at": datetime(2026, 3, 2, 8, tzinfo=UTC)}]
        )

        async def commit_if(fields: Any, transaction_id: str | None = None) -> None:
            async with db.transaction(transaction_id=transaction_id) as tx:
                tx.require("things", "00000", fields=fields)
                tx.put("other", "id", {})

        await commit_if({"lines.price": 2, ("a.b",): 3, "a.b": None, "at": _DAY}, "first")
        with pytest.raises(IdempotencyConflictError):
            await commit_if({"lines.price": 1, ("a.b",): 3, "a.b": None, "at": _DAY}, "first")
        with pytest.raises(ConditionalConflictError) as caught:
            await commit_if({"lines.price": 3})
        assert caught.value.failure.actual == {"lines.price": [1, 2]}
        for fields in ({"lines.price": {"$gt": 1}}, {"$id": "00000"}):
            with pytest.raises(InvalidRequestError):
                await commit_if(fields)

    async def test_fence_and_live_query_detect_each_kind_of_match(self, db: Database) -> None:
        things = db.collection("things")
        cases: list[tuple[Any, Any]] = [
            ({"lines.price": 2}, _create_order(1, 2)),
            ({"at": _DAY}, {"at": datetime(2026, 3, 2, 8, tzinfo=UTC)}),
            ([("title", "contains", "pot")], {"title": "teapot"}),
            ([("lines.price", "contains", 4)], _create_order([3], [4])),
            ([("lines.price", "starts_with", "b")], _create_order("a", "bc")),
        ]
        for where, value in cases:
            tx = db.transaction()
            tx.fence(await db.read_basis(queries=[(things, where)]))
            async with things.live(where) as pages:
                assert not await anext(pages)
                record = await things.add(value)
                assert list(await anext(pages)) == [record]
            with pytest.raises(ConditionalConflictError):
                await tx.commit()
