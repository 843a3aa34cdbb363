"""Tests that a transaction id identifies one request, which applies at most once."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from typing import Any

import pytest

from feltdb_async import (
    ArrayRemove,
    ArrayUnion,
    CommitResult,
    ConditionalConflictError,
    Database,
    IdempotencyConflictError,
    Increment,
    InvalidRequestError,
    Unset,
)
from feltdb_async.testing.conformance.database.base import ContractBase, Reopen, read_stored

type Step = tuple[str, str, str, dict[str, Any]]

NOON = datetime(2024, 1, 1, 12, tzinfo=UTC)
SIMILAR_VALUE_PAIRS: list[tuple[Any, Any]] = [
    (1, 1.0),
    (1, True),
    (1, Decimal(1)),
    (0.0, -0.0),
    ("a", b"a"),
    ([1, 2], [2, 1]),
    (Decimal("1.0"), Decimal("1.00")),
    (NOON, NOON.astimezone(timezone(timedelta(hours=1)))),
    (Increment(1), 1),
    (Increment(1), Increment(1.0)),
    (ArrayUnion(1), ArrayRemove(1)),
    (ArrayUnion(1), [1]),
    (Unset(), None),
]


async def _commit_payment(db: Database, amount: int = 5) -> CommitResult:
    tx = db.transaction(transaction_id="pay-1")
    tx.upsert("accounts", "ada", {"paid": Increment(amount)})
    tx.insert("payments", "1", {"amount": amount})
    return await tx.commit()


class TransactionIdsContract(ContractBase):
    async def test_a_new_id_commits(self, db: Database) -> None:
        result = await _commit_payment(db)
        assert (result.transaction_id, result.duplicate, result.binding) == ("pay-1", False, None)
        assert await read_stored(db, "accounts", "ada") == (1, {"paid": 5})

    async def test_duplicate_update_of_a_large_record_returns_the_fields_that_it_changed(self, db: Database) -> None:
        async def repeat_update() -> tuple[int, Any]:
            changes = {"count": Increment(1), "same": 1, "old": Unset(), "stats.views": Increment(1), "lines.sku": "b"}
            record = await items.update("1", changes, transaction_id="update")
            return record.version, record.value

        items, text = db.collection("items"), "x" * 10_000
        await items.put("1", {"same": 1, "old": 1, "stats": {"text": text}, "lines": [{"sku": "a"}], "other": 1})
        changed = {"count": 1, "same": 1, "stats": {"views": 1}, "lines": [{"sku": "b"}]}
        first_value = changed | {"stats": {"text": text, "views": 1}, "other": 1}
        assert await repeat_update() == await repeat_update() == (2, first_value)
        await items.update("1", {"count": 7, "same": 7, "old": 7, "stats.views": 7, "lines": [], "other": 7})
        assert await repeat_update() == (2, first_value | {"other": 7})
        await items.delete("1")
        assert await repeat_update() == (2, changed)
        await items.purge("1")
        await items.put("1", {"new": 1})
        assert await repeat_update() == (2, {})

    async def test_duplicate_update_of_a_small_record_returns_the_whole_first_value(self, db: Database) -> None:
        items = db.collection("items")
        await items.put("1", {"text": "x" * 1000})
        first = await items.update("1", {"count": Increment(1)}, transaction_id="update")
        await items.put("1", {"text": "replaced"})
        assert await items.update("1", {"count": Increment(1)}, transaction_id="update") == first

    async def test_duplicate_returns_the_original_commit_result(self, db: Database, reopen: Reopen) -> None:
        duplicate = replace(await _commit_payment(db), duplicate=True, binding="verified")
        await db.collection("accounts").update("ada", {"vip": True})
        revision = await db.revision()
        assert await _commit_payment(db) == duplicate
        db = await reopen()
        assert await _commit_payment(db) == duplicate
        assert await db.revision() == revision
        assert await read_stored(db, "accounts", "ada") == (2, {"paid": 5, "vip": True})

    async def test_another_request_under_the_same_id_is_rejected(self, db: Database, reopen: Reopen) -> None:
        await _commit_payment(db)
        db = await reopen()
        with pytest.raises(IdempotencyConflictError, match="pay-1") as caught:
            await _commit_payment(db, 6)
        assert (caught.value.code, caught.value.status) == ("IDEMPOTENCY_CONFLICT", 409)
        assert await read_stored(db, "accounts", "ada") == (1, {"paid": 5})
        assert (await _commit_payment(db)).duplicate

    async def test_an_invalid_request_is_invalid_whatever_its_id(self, db: Database) -> None:
        await _commit_payment(db)
        with pytest.raises(InvalidRequestError):
            await db.collection("payments").put("1", {"amount": object()}, transaction_id="pay-1")

    async def test_a_transaction_id_must_be_text(self, db: Database) -> None:
        invalid_ids: list[Any] = ["", 7, b"a", "\ud800"]
        for invalid in invalid_ids:
            with pytest.raises(InvalidRequestError):
                await db.collection("users").put("ada", {}, transaction_id=invalid)
            with pytest.raises(InvalidRequestError):
                await db.transaction(transaction_id=invalid).commit()

    async def test_rejected_request_does_not_consume_the_id(self, db: Database) -> None:
        await db.collection("payments").put("1", {})
        with pytest.raises(ConditionalConflictError):
            await _commit_payment(db)
        assert not await db.collection("payments").put_if_absent("1", {}, transaction_id="pay-1")
        await db.collection("payments").delete("1")
        assert not (await _commit_payment(db, 6)).duplicate

    async def test_key_order_and_tuples_do_not_change_the_digest(self, db: Database) -> None:
        value = {"a": [1], "b": {"x": 1, "y": 2}}
        reordered = {"b": {"y": 2, "x": 1}, "a": (1,)}
        for call in ("put", "upsert"):
            write = getattr(db.collection("things"), call)
            first = await write(call, value, transaction_id=call)
            assert await write(call, reordered, transaction_id=call) == first

    async def test_similar_values_change_the_digest(self, db: Database) -> None:
        things = db.collection("things")
        for n, (first, second) in enumerate(SIMILAR_VALUE_PAIRS):
            await things.upsert(str(n), {"field": first}, transaction_id=str(n))
            with pytest.raises(IdempotencyConflictError):
                await things.upsert(str(n), {"field": second}, transaction_id=str(n))

    async def test_every_part_of_a_request_is_bound_to_its_id(self, db: Database) -> None:
        a: Step = ("put", "things", "a", {"value": {}})
        b: Step = ("put", "things", "b", {"value": {}})
        absent: Step = ("require", "things", "c", {"absent": True})

        async def commit(*steps: Step) -> None:
            async with db.transaction(transaction_id="once") as tx:
                for call, collection, id, options in steps:
                    getattr(tx, call)(collection, id, **options)

        await commit(a, b, absent)
        others: list[tuple[Step, ...]] = [
            (b, a, absent),
            (a, absent),
            (a, b),
            (a, b, ("require", "things", "d", {"absent": True})),
            (a, b, ("require", "things", "c", {"version": 1})),
            (a, ("put", "others", "b", {"value": {}}), absent),
            (a, ("insert", "things", "b", {"value": {}}), absent),
            (a, ("upsert", "things", "b", {"changes": {}}), absent),
            (a, ("put", "things", "b", {"value": {}, "expected_version": 1}), absent),
        ]
        for other in others:
            with pytest.raises(IdempotencyConflictError):
                await commit(*other)

    async def test_duplicate_of_any_write_returns_the_first_result(self, db: Database, reopen: Reopen) -> None:
        writes: list[tuple[Any, ...]] = [
            ("add", {"n": 0}),
            ("insert", "a", {"n": 1}),
            ("update_if_version", "a", 1, {"n": Increment(1)}),
            ("put", "a", {"n": 10, "kept": True}),
            ("update", "a", {"n": Increment(1)}),
            ("upsert", "a", {"n": Increment(1)}),
            ("delete", "a"),
            ("put_if_absent", "a", {"n": 20}),
        ]

        async def write_all(db: Database) -> list[Any]:
            things = db.collection("things")
            return [await getattr(things, call)(*arguments, transaction_id=call) for call, *arguments in writes]

        first = await write_all(db)
        await db.collection("things").put("a", {"n": "later"})
        revision = await db.revision()
        assert await write_all(db) == first
        db = await reopen()
        assert await write_all(db) == first
        assert await db.revision() == revision

    async def test_duplicate_of_a_no_op_delete_does_not_delete_a_newer_record(self, db: Database) -> None:
        users = db.collection("users")
        assert await users.delete("ada", missing_ok=True, transaction_id="forget") is False
        await users.put("ada", {})
        assert await users.delete("ada", missing_ok=True, transaction_id="forget") is False
        assert await read_stored(db, "users", "ada") == (1, {})

    async def test_generated_ids_are_derived_from_the_transaction_id(self, db: Database) -> None:
        async def add_two(transaction_id: str) -> list[str]:
            async with db.transaction(transaction_id=transaction_id) as tx:
                return [tx.add("events", {}), tx.add("events", {})]

        first, other = await add_two("first"), await add_two("other")
        assert await add_two("first") == first
        assert len({*first, *other}) == 4
        assert None not in await db.collection("events").get_many(first + other)
