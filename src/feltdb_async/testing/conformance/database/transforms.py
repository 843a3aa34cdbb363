"""Tests of transforms, which are evaluated inside the commit."""

from decimal import Decimal
from typing import Any

import pytest

from feltdb_async import ArrayRemove, ArrayUnion, Database, Increment, InvalidRequestError, Unset
from feltdb_async.testing.conformance.database.base import ContractBase, gather_outcomes, read_stored


async def _apply_changes(db: Database, value: dict[str, Any], changes: dict[str, Any]) -> Any:
    await db.collection("things").put("1", value)
    record = await db.collection("things").update("1", changes)
    assert await db.collection("things").get("1") == record
    return record.value


class TransformsContract(ContractBase):
    async def test_increment_adds_exactly(self, db: Database) -> None:
        value = {"big": 2**64, "float": 0.5, "money": Decimal("1.10")}
        changes = {"big": Increment(-1), "float": Increment(1), "money": Increment(Decimal("0.20"))}
        expected = {"big": 2**64 - 1, "float": 1.5, "money": Decimal("1.30")}
        assert repr(await _apply_changes(db, value, changes)) == repr(expected)

    async def test_increment_does_not_round_a_long_decimal(self, db: Database) -> None:
        after = await _apply_changes(db, {"n": Decimal("1" + "0" * 40)}, {"n": Increment(Decimal("0.01"))})
        assert after == {"n": Decimal("1" + "0" * 40 + ".01")}

    async def test_transforms_treat_missing_fields_as_empty(self, db: Database) -> None:
        changes = {"n": Increment(3), "tags": ArrayUnion("a"), "gone": Unset()}
        assert (await db.collection("things").upsert("1", changes)).value == {"n": 3, "tags": ["a"]}

    async def test_array_union_appends_only_what_is_new(self, db: Database) -> None:
        after = await _apply_changes(db, {"tags": ["b", {"x": 1}]}, {"tags": ArrayUnion("a", "b", {"x": 1}, "a")})
        assert after == {"tags": ["b", {"x": 1}, "a"]}

    async def test_array_remove_drops_every_match(self, db: Database) -> None:
        after = await _apply_changes(db, {"tags": ["a", "b", "a", [1]]}, {"tags": ArrayRemove("a", [1], "z")})
        assert after == {"tags": ["b"]}

    async def test_list_members_match_by_number_but_true_is_not_one(self, db: Database) -> None:
        value = {"union": [1], "remove": [1, True, 1.0]}
        after = await _apply_changes(db, value, {"union": ArrayUnion(1.0, True), "remove": ArrayRemove(1)})
        assert repr(after) == repr({"union": [1, True], "remove": [True]})

    async def test_unset_removes_a_field_and_none_does_not(self, db: Database) -> None:
        assert await _apply_changes(db, {"a": 1, "b": 2}, {"a": Unset(), "b": None}) == {"b": None}

    async def test_a_transform_of_the_wrong_kind_of_field_writes_nothing(self, db: Database) -> None:
        value = {"label": "text", "flag": True, "count": 1}
        await db.collection("things").put("1", value)
        for field, transform in (
            ("label", Increment(1)),
            ("flag", Increment(1)),
            ("label", ArrayUnion("t")),
            ("count", ArrayRemove(1)),
        ):
            with pytest.raises(InvalidRequestError, match=field):
                await db.collection("things").update("1", {"other": 1, field: transform})
        assert await read_stored(db, "things", "1") == (1, value)

    async def test_transform_with_an_invalid_argument_is_rejected(self, db: Database) -> None:
        cases: list[tuple[Any, Any]] = [
            *((Increment, amount) for amount in ("1", None, True, Decimal("NaN"))),
            (ArrayUnion, object()),
            (ArrayRemove, {1}),
        ]
        for transform, argument in cases:
            with pytest.raises(InvalidRequestError):
                await db.collection("things").upsert("1", {"field": transform(argument)})
        assert await read_stored(db, "things", "1") is None

    async def test_put_rejects_a_transform(self, db: Database) -> None:
        with pytest.raises(InvalidRequestError, match="count"):
            await db.collection("things").put("1", {"count": Increment(1)})

    async def test_failed_transform_does_not_affect_concurrent_writes(self, db: Database) -> None:
        things = db.collection("things")
        await things.put("1", {"good": 0, "bad": "text"})
        fields = ["good", "bad"] * 8
        results = await gather_outcomes(things.update("1", {field: Increment(1)}) for field in fields)
        assert [isinstance(result, InvalidRequestError) for result in results] == [False, True] * 8
        assert await read_stored(db, "things", "1") == (9, {"good": 8, "bad": "text"})
