"""Tests of field paths as the keys of `changes`."""

from datetime import datetime
from typing import Any, Final

import pytest

from feltdb_async import (
    ArrayRemove,
    ArrayUnion,
    CommitTime,
    Database,
    IdempotencyConflictError,
    Increment,
    InvalidRequestError,
    Unset,
)
from feltdb_async.testing.conformance.database.base import ContractBase

_LINES: Final = {"lines": [{"qty": 1}, {"qty": 2}]}


class NestedChangesContract(ContractBase):
    async def test_nested_changes_apply_at_their_paths(self, db: Database) -> None:
        items = db.collection("items")
        await items.create_index("a.n")
        changes: Any
        stored: Any
        for stored, changes, expected in [
            ({"a": {"n": 1, "m": 7}}, {"a.n": Increment(2)}, {"a": {"n": 3, "m": 7}}),
            ({}, {"a.b.c": 1, "a.2026": Increment(1)}, {"a": {"b": {"c": 1}, "2026": 1}}),
            ({"a": None}, {"a.n": 1}, {"a": {"n": 1}}),
            ({"a": {"n": 1}, "b": 2}, {"a.n": Unset(), "b.n": Unset(), "c.n": Unset()}, {"a": {}, "b": 2}),
            ({"a": {"x": [1, 2]}}, {"a.x": ArrayRemove(1), "a.y": ArrayUnion(3)}, {"a": {"x": [2], "y": [3]}}),
            ({"a.n": 1}, {("a.n",): Increment(1), ("a", "x.y"): 3}, {"a.n": 2, "a": {"x.y": 3}}),
            ({}, {("$set",): 1, ("$id",): 2, ("",): 3}, {"$set": 1, "$id": 2, "": 3}),
            (_LINES, {"lines.0.qty": 5, "lines.-1.qty": 6}, {"lines": [{"qty": 5}, {"qty": 6}]}),
            (_LINES, {"lines.qty": Increment(1)}, {"lines": [{"qty": 2}, {"qty": 3}]}),
            (_LINES, {"lines.1.qty.n": 1, "lines.qty": {}}, {"lines": [{"qty": {}}, {"qty": {"n": 1}}]}),
            (_LINES, {"lines.qty": Unset(), "lines.9.qty": Unset()}, {"lines": [{}, {}]}),
        ]:
            await items.put("id", stored)
            assert (await items.update("id", changes)).value == expected
            assert (await items.query({"$id": "id"})).records[0].value == expected
        assert type((await items.upsert("new", {"a.at": CommitTime(1)})).value["a"]["at"]) is datetime
        await db.verify()

    async def test_invalid_nested_changes_are_rejected(self, db: Database) -> None:
        items = db.collection("items")
        stored = {"n": 1, "x.y": 1, "mixed": [{}, None], "wide": [{}] * 2000, **_LINES}
        await items.put("id", stored)
        changes: Any
        for changes, message in [
            ({"x.y": 2}, r"\('x\.y',\) for that field, or \('x', 'y'\)"),
            ({"n.m": 2}, "'n' holds 1, not a dict"),
            ({"lines.2.qty": 1}, "index 2 is out of range for 'lines', of length 2"),
            ({"lines.0": Unset()}, "ArrayRemove"),
            ({"lines.$[].qty": 1}, "wildcard"),
            ({"lines.$": 1}, "wildcard"),
            ({"mixed.qty": 1}, "is None"),
            ({"a": {}, "a.b": 1}, "overlap"),
            ({"a": 1, ("a",): 2}, "overlap"),
            ({"a..b": 1}, "empty part"),
            ({"$inc": {"n": 1}}, "Increment"),
            ({"$id": "other"}, "id cannot change"),
            ({"a.b": {1}}, r"changes\['a.b'\] is of type set"),
            ({("a",) * 101: 1}, "maximum is 100"),
            ({"wide.text": "x" * 1_000_000}, "over the limit"),
        ]:
            with pytest.raises(InvalidRequestError, match=message):
                await items.update("id", changes)
        assert (await items.query({"$id": "id"})).records[0].value == stored

    async def test_digest_ignores_path_notation_and_order(self, db: Database) -> None:
        items = db.collection("items")
        changes: Any
        for changes in ({"a.n": Increment(1), "a.m": 1}, {("a", "m"): 1, ("a", "n"): Increment(1)}):
            assert (await items.upsert("id", changes, transaction_id="t")).value == {"a": {"m": 1, "n": 1}}
        with pytest.raises(IdempotencyConflictError):
            await items.upsert("id", {("a.n",): Increment(1), ("a.m",): 1}, transaction_id="t")
