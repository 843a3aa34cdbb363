"""Tests that a query has the same result with and without an index, and that an invalid query is rejected."""

import math
import re
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import pytest

from feltdb_async import Collection, Database, Descending, InvalidRequestError
from feltdb_async.limits import MAX_IN_VALUES, MAX_PAGE_RECORDS
from feltdb_async.testing.conformance.database.base import ContractBase, Reopen

_ASCENDING_VALUES = [
    *(None, False, True, math.nan, -math.inf, Decimal("0.1"), 0.1, 1, 2.0**53, 2**53 + 1, 10**400, math.inf),
    *("", "a", "a\0", "x" * 5000 + "a", "x" * 5000 + "b", b"", date(2024, 1, 1), datetime(2020, 1, 1, tzinfo=UTC)),
    *(UUID(int=1), [], [1], {}, {"a": 1}),
]


async def create_populated_collection(
    db: Database, values: list[dict[str, Any]], name: str = "things"
) -> Collection[Any]:
    """Store each of `values` under its five-digit list index, and return the collection."""
    async with db.transaction() as tx:
        for index, value in enumerate(values):
            tx.put(name, f"{index:05}", value)
    return db.collection(name)


async def collect_paged_ids(collection: Collection[Any], where: Any, order_by: Any, limit: int) -> list[str]:
    """Return the ids from all pages of a query."""
    ids: list[str] = []
    cursor = None
    while True:
        page = await collection.query(where, order_by=order_by, limit=limit, cursor=cursor)
        assert page.records or cursor is None
        ids += [record.id for record in page.records]
        if (cursor := page.next_cursor) is None:
            return ids
        assert len(page.records) == limit
        assert len(set(ids)) == len(ids)


async def _query_numeric_ids(collection: Collection[Any], where: Any = None, order_by: Any = None) -> list[int]:
    ids = await collect_paged_ids(collection, where, order_by, 4)
    assert [record.id async for record in collection.iterate(where, order_by=order_by)] == ids
    assert await collection.count(where) == len(ids)
    return [int(id) for id in ids]


class QueriesContract(ContractBase):
    async def test_values_of_all_types_have_a_total_order(self, db: Database) -> None:
        things = await create_populated_collection(db, [*({"v": value} for value in reversed(_ASCENDING_VALUES)), {}])
        for _ in ("by scan", "by index"):
            assert await _query_numeric_ids(things, order_by="-v") == list(range(len(_ASCENDING_VALUES) + 1))
            assert await _query_numeric_ids(things, order_by="v") == list(range(len(_ASCENDING_VALUES), -1, -1))
            await things.create_index("v")

    async def test_each_operator_matches_expected_records(self, db: Database) -> None:
        things = await create_populated_collection(
            db, [{}, *({"v": v} for v in (None, True, 1, 1.0, 2, "ab", "b", [1, "ab", 1.0]))]
        )
        cases: list[tuple[str, Any, list[int]]] = [
            *(("==", 1, [3, 4]), ("==", None, [0, 1]), ("!=", None, [2, 3, 4, 5, 6, 7, 8])),
            *(("<", 2, [3, 4]), ("<=", "b", [6, 7]), (">", 1, [5]), (">=", False, [2])),
            *(("in", {True, "b"}, [2, 7]), ("in", [], []), ("contains", 1, [8]), ("contains", "a", [6])),
            *(("starts_with", "a", [6]), ("exists", False, [0]), ("exists", True, [1, 2, 3, 4, 5, 6, 7, 8])),
        ]
        for _ in ("by scan", "by index"):
            for operator, operand, expected in cases:
                assert await _query_numeric_ids(things, [("v", operator, operand)]) == expected, operator
            await things.create_index("v")

    async def test_dotted_path_is_nested_and_tuple_path_is_literal(self, db: Database) -> None:
        things = await create_populated_collection(db, [{"a": {"b": 1}}, {"a.b": 1}, {"a.b": 2, "$id": "00000"}])
        assert await _query_numeric_ids(things, {"a.b": 1}) == await _query_numeric_ids(things, {"$id": "00000"}) == [0]
        assert await _query_numeric_ids(things, {("a.b",): 1}) == [1]
        assert await _query_numeric_ids(things, {("$id",): "00000"}) == [2]
        assert await _query_numeric_ids(things, order_by=Descending(("a.b",))) == [2, 1, 0]

    async def test_the_id_breaks_ties_in_the_direction_of_the_last_field(self, db: Database) -> None:
        things = await create_populated_collection(db, [{"a": n // 2, "b": 0} for n in range(4)])
        assert await _query_numeric_ids(things, order_by=["a", "-b"]) == [1, 0, 3, 2]
        assert await _query_numeric_ids(things, order_by=["-a", "b"]) == [2, 3, 0, 1]

    async def test_cursor_stays_valid_after_reopen_index_change_and_record_deletion(self, reopen: Reopen) -> None:
        things = await create_populated_collection(await reopen(), [{"n": n} for n in range(8)])
        cursor, seen = None, []
        for change in ("create_index", "drop_index", "create_index", "drop_index"):
            page = await things.query(order_by="-n", limit=2, cursor=cursor)
            cursor = page.next_cursor
            seen += [record.value["n"] for record in page.records]
            await things.delete(page.records[-1].id)
            await getattr(things, change)("n")
            things = (await reopen()).collection("things")
        assert (seen, cursor) == ([7, 6, 5, 4, 3, 2, 1, 0], None)

    async def test_corrupt_or_foreign_cursor_is_rejected(self, db: Database) -> None:
        things = await create_populated_collection(db, [{"a": 1, "b": 2}] * 3)
        cursor = (await things.query({"a": 1, "b": 2}, limit=1)).next_cursor
        assert cursor is not None
        assert re.fullmatch(r"[A-Za-z0-9_-]+", cursor)
        assert len((await things.query({"b": 2, "a": 1}, limit=5, cursor=cursor)).records) == 2
        invalid_cursors: list[Any] = ["", "é", "\ud800", 7, cursor.encode(), cursor[:-1], cursor + "A", cursor + "\n"]
        invalid_cursors += [
            cursor[:offset] + "AB"[cursor[offset] == "A"] + cursor[offset + 1 :] for offset in range(len(cursor))
        ]
        for call in [
            *(things.query({"a": 1, "b": 2}, cursor=invalid) for invalid in invalid_cursors),
            things.query({"a": 1, "b": 3}, cursor=cursor),
            things.query({"a": 1, "b": 2}, order_by="-$id", cursor=cursor),
            db.collection("others").query({"a": 1, "b": 2}, cursor=cursor),
        ]:
            with pytest.raises(InvalidRequestError, match="cursor"):
                await call

    async def test_query_over_page_limit_raises_instead_of_truncating(self, db: Database) -> None:
        things = await create_populated_collection(db, [{}] * (MAX_PAGE_RECORDS + 1))
        with pytest.raises(InvalidRequestError, match="limit="):
            await things.query()
        page = await things.query([("$id", ">", "00000")])
        assert (len(page.records), page.next_cursor) == (MAX_PAGE_RECORDS, None)

    async def test_snapshot_query_ignores_later_writes_and_index_changes(self, db: Database) -> None:
        things = await create_populated_collection(db, [{"n": n} for n in range(5)])
        await things.create_index("n")
        async with db.snapshot() as snapshot:
            await things.delete_where([("n", ">", 0)])
            await things.drop_index("n")
            snapshot_things: Any = snapshot.collection("things")
            assert await _query_numeric_ids(snapshot_things, [("n", ">", 1)], "-n") == [4, 3, 2]

    async def test_delete_where_deletes_matches_and_rejects_an_empty_filter(self, db: Database) -> None:
        things = await create_populated_collection(db, [{"n": n % 3} for n in range(300)])
        empty_filters: list[Any] = [None, {}, []]
        for where in empty_filters:
            with pytest.raises(InvalidRequestError, match="needs a condition"):
                await things.delete_where(where)
        assert [await things.delete_where([("n", ">", 0)]) for _ in range(2)] == [200, 0]
        assert await things.count() == await things.count({"n": 0}) == 100

    async def test_invalid_query_is_rejected_with_its_cause(self, db: Database) -> None:
        cases: list[tuple[str, Any, str]] = [
            ("where", "a == 1", "must be a dict or a list"),
            ("where", ("a", "==", 1), "A condition is"),
            ("where", [("a", "=", 1)], "no operator '='"),
            ("where", [("a", "in", "abc")], "a list or set"),
            ("where", [("a", "in", [0] * (MAX_IN_VALUES + 1))], "at most 10,000"),
            ("where", [("a", "exists", 1)], "True or False"),
            ("where", [("a", "starts_with", 1)], "text or bytes"),
            ("where", [("$id", "contains", "a")], "does not apply"),
            ("where", [("a", "==", 1)] * 101, "at most 100"),
            ("where", {"$id": 1}, "takes text"),
            ("where", {"a..b": 1}, "empty part"),
            ("where", {1: 1}, "named by text"),
            ("where", {"\ud800": 1}, "surrogate"),
            ("where", {"a": {1}}, "of type set"),
            ("where", {"a": datetime.fromisoformat("2024-01-01")}, "naive"),
            ("order_by", "-", "empty part"),
            ("order_by", {"a": 1}, "named by text"),
            ("order_by", ["a", "-a"], "twice"),
            *(("limit", limit, "limit must be") for limit in (0, -1, True, 1.0, "1", MAX_PAGE_RECORDS + 1)),
        ]
        for argument, invalid, message in cases:
            with pytest.raises(InvalidRequestError, match=message):
                await db.collection("things").query(**{argument: invalid})
