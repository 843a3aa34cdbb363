"""Tests of the supported value types and their exact round trip."""

from collections import OrderedDict, namedtuple
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum
from typing import Any
from uuid import UUID

import pytest

from feltdb_async import Database, Increment, InvalidRequestError
from feltdb_async.testing.conformance.database.base import ContractBase, Reopen, gather_outcomes, read_stored

VALUE_WITH_ALL_TYPES: dict[str, Any] = {
    "none": None,
    "booleans": [True, False],
    "integers": [0, 1, -1, 2**53 + 1, 2**63, 2**64, -(2**64) - 1, 10**400],
    "floats": [1.0, 0.1, -0.0, 5e-324, 1.7e308, float("inf"), float("-inf"), float("nan")],
    "texts": ["", "a\0b", "e\u0301", "\U0001f9f6", "2024-01-01"],
    "bytes": [b"", bytes(range(256))],
    "dates": [date(2024, 2, 29), date.min, date.max],
    "datetimes": [
        datetime(2024, 2, 29, 23, 59, 59, 999_999, UTC),
        datetime(1, 1, 2, tzinfo=UTC),
        datetime(9999, 12, 30, 0, 0, 0, 1, UTC),
        datetime(1969, 7, 20, 20, 17, tzinfo=timezone(timedelta(hours=5, minutes=45))),
        datetime(2024, 1, 1, tzinfo=timezone(-timedelta(hours=3, minutes=30))),
    ],
    "decimals": [Decimal("1.10"), Decimal("-0.001"), Decimal("1E+30"), Decimal("0." + "123456789" * 9)],
    "uuids": [UUID(int=0), UUID(int=2**128 - 1)],
    "empty": [[], {}],
    "keys": {"z": 1, "": 2, "a.b": 3, "$id": 4, "a": {"y": [{"x": None}]}},
}


class _Size(IntEnum):
    SMALL = 1


class _Shape(Enum):
    ROUND = "round"


class _Colour(StrEnum):
    RED = "red"


def _create_subclass_instance(base_type: type, *arguments: Any) -> Any:
    return type("Subclass", (base_type,), {"__str__": lambda self: "overridden"})(*arguments)


SUBCLASS_INSTANCES: list[tuple[Any, Any]] = [
    (_Size.SMALL, 1),
    (_Colour.RED, "red"),
    (_create_subclass_instance(str, "text"), "text"),
    (_create_subclass_instance(int, 2**70), 2**70),
    (_create_subclass_instance(float, 1.5), 1.5),
    (_create_subclass_instance(bytes, b"a"), b"a"),
    (_create_subclass_instance(Decimal, "1.10"), Decimal("1.10")),
    (_create_subclass_instance(UUID, "0" * 31 + "7"), UUID(int=7)),
    (_create_subclass_instance(date, 2024, 2, 29), date(2024, 2, 29)),
    (_create_subclass_instance(datetime, 2024, 2, 29, 1, 2, 3, 4, UTC), datetime(2024, 2, 29, 1, 2, 3, 4, UTC)),
]
"""Each instance, with the value that is stored for it."""

UNSUPPORTED_VALUES: list[Any] = [
    *(object(), {1}, frozenset(), 1j, range(3), memoryview(b"a"), bytearray(b"a"), iter([]), len),
    *(datetime(2024, 1, 1), time(12), timedelta(1), Decimal("NaN"), Decimal("sNaN"), Decimal("Infinity")),
    *("\ud800", {"\ud800": 1}, {1: "a"}, {None: "a"}, {b"a": 1}, _Shape.ROUND, Increment(1)),
]


class ValuesContract(ContractBase):
    async def test_every_supported_type_round_trips_exactly(self, db: Database, reopen: Reopen) -> None:
        # Unlike ==, repr distinguishes types, key order, UTC offsets, scales and signed zeros.
        expected_repr = repr(VALUE_WITH_ALL_TYPES)
        assert repr((await db.collection("things").put("put", VALUE_WITH_ALL_TYPES)).value) == expected_repr
        await db.collection("things").put("merged", {})
        assert repr((await db.collection("things").update("merged", VALUE_WITH_ALL_TYPES)).value) == expected_repr
        await db.collection("things").update("merged", {"none": None})
        db = await reopen()
        records = await db.collection("things").get_many(["put", "merged"])
        assert [record and repr(record.value) for record in records] == [expected_repr, expected_repr]

    async def test_tuples_and_container_subclasses_are_stored_as_lists_and_dicts(self, db: Database) -> None:
        point = namedtuple("point", "x y")
        value = OrderedDict(pair=(1, (2,)), point=point(3, 4), inner=OrderedDict(b=1, a=2))
        expected = {"pair": [1, [2]], "point": [3, 4], "inner": {"b": 1, "a": 2}}
        assert repr((await db.collection("things").put("1", value)).value) == repr(expected)
        assert repr(await read_stored(db, "things", "1")) == repr((1, expected))

    async def test_subclass_instance_is_stored_and_indexed_as_its_base_type(self, db: Database) -> None:
        things = db.collection("things")
        await things.create_index("field")
        for instance, expected in SUBCLASS_INSTANCES:
            await things.put("1", {"field": instance, "nested": [instance]})
            assert [record.id for record in (await things.query({"field": instance})).records] == ["1"]
            await things.update("1", {"merged": instance})
            expected_value = {"field": expected, "nested": [expected], "merged": expected}
            record = await things.get("1")
            assert record is not None and repr(record.value) == repr(expected_value)
        assert repr((await things.upsert("2", {"count": Increment(_Size.SMALL)})).value) == "{'count': 1}"
        await db.verify()

    async def test_an_update_keeps_the_order_of_keys(self, db: Database) -> None:
        await db.collection("things").put("1", {"z": 1, "m": 2})
        record = await db.collection("things").update("1", {"a": 3, "z": 4})
        assert list(record.value) == ["z", "m", "a"]

    async def test_unsupported_value_is_rejected_with_its_field_path(self, db: Database) -> None:
        things = db.collection("things")
        for invalid in UNSUPPORTED_VALUES:
            for write in (things.put, things.upsert):
                with pytest.raises(InvalidRequestError, match=r"(?s)outer.*1.*inner") as caught:
                    await write("1", {"fine": 1, "outer": [0, {"inner": invalid}]})
                assert (caught.value.code, caught.value.status) == ("INVALID_REQUEST", 400)
        assert await things.get("1") is None

    async def test_a_value_must_be_a_dict_with_text_keys(self, db: Database) -> None:
        things = db.collection("things")
        invalid_values: list[Any] = [None, [], [("a", 1)], "text", 7, {1: "a"}]
        for invalid in invalid_values:
            for write in (things.put, things.insert, things.upsert, things.put_if_absent):
                with pytest.raises(InvalidRequestError):
                    await write("1", invalid)
        assert await things.get("1") is None

    async def test_cyclic_value_is_rejected(self, db: Database) -> None:
        value: dict[str, Any] = {}
        value["again"] = [value, value]
        with pytest.raises(InvalidRequestError, match="again"):
            await db.collection("things").put("1", value)

    async def test_shared_list_is_read_as_two_lists(self, db: Database) -> None:
        tags = ["a"]
        record = await db.collection("things").put("1", {"first": tags, "second": tags})
        record.value["first"].append("b")
        assert record.value["second"] == ["a"]

    async def test_the_store_shares_no_mutable_object_with_its_caller(self, db: Database) -> None:
        things = db.collection("things")
        input_value = {"tags": ["a"]}
        written = await things.put("1", input_value)
        input_value["tags"].append("from the input")
        assert written.value == {"tags": ["a"]}
        for record in (written, await things.get("1"), await things.update("1", {})):
            assert record is not None
            record.value["tags"].append("from a result")
        assert (await things.update("1", {"n": 1})).value == {"tags": ["a"], "n": 1}

    async def test_invalid_write_does_not_affect_concurrent_writes(self, db: Database) -> None:
        things = db.collection("things")
        results = await gather_outcomes(things.put(str(n), {"n": object() if n == 5 else n}) for n in range(10))
        assert isinstance(results[5], InvalidRequestError)
        assert await things.get_many([str(n) for n in range(10)]) == [*results[:5], None, *results[6:]]
