"""Tests that every backend has the same limits: a write at a limit commits, and one over it writes nothing."""

from typing import Any

import pytest

from feltdb_async import ArrayUnion, Database, InvalidRequestError, limits
from feltdb_async.testing.conformance.database.base import ContractBase, Reopen, read_stored


def _make_nested_value(depth: int) -> dict[str, Any]:
    value: dict[str, Any] = {}
    for _ in range(depth - 1):
        value = {"in": value}
    return value


class LimitsContract(ContractBase):
    async def test_maximum_length_name_id_and_transaction_id_are_accepted(self, db: Database, reopen: Reopen) -> None:
        # NUL is the character that a key encoding is most likely to lengthen.
        names = [(c * limits.MAX_COLLECTION_NAME_BYTES, c * limits.MAX_ID_BYTES) for c in "a\0"]
        for name, id in names:
            await db.collection(name).put(id, {}, transaction_id=id)
        db = await reopen()
        assert [await read_stored(db, name, id) for name, id in names] == [(1, {}), (1, {})]

    async def test_names_are_limited_in_bytes_and_not_in_characters(self, db: Database) -> None:
        long_id = "\xe9" * (limits.MAX_ID_BYTES // 2) + "a"
        with pytest.raises(InvalidRequestError):
            await db.collection("users").put(long_id, {})
        with pytest.raises(InvalidRequestError):
            await db.collection("users").put("ada", {}, transaction_id=long_id)
        with pytest.raises(InvalidRequestError):
            await db.collection("\xe9" * (limits.MAX_COLLECTION_NAME_BYTES // 2 + 1)).put("ada", {})

    async def test_the_deepest_value_can_be_written_merged_and_repeated(self, db: Database) -> None:
        things, deepest = db.collection("things"), _make_nested_value(limits.MAX_VALUE_DEPTH)
        for _ in range(2):
            assert (await things.put("1", deepest, transaction_id="put")).value == deepest
            assert (await things.update("1", deepest, transaction_id="update")).value == deepest
        assert await read_stored(db, "things", "1") == (2, deepest)

    async def test_deeper_value_is_rejected(self, db: Database) -> None:
        things = db.collection("things")
        for depth in (limits.MAX_VALUE_DEPTH + 1, 401, 30_000):
            for write in (things.put, things.upsert):
                with pytest.raises(InvalidRequestError):
                    await write("1", _make_nested_value(depth))
        with pytest.raises(InvalidRequestError):
            await things.upsert("1", {"list": ArrayUnion(_make_nested_value(limits.MAX_VALUE_DEPTH - 1))})
        assert await things.get("1") is None

    async def test_value_is_accepted_below_size_limit_and_rejected_above(self, db: Database) -> None:
        things = db.collection("things")
        with pytest.raises(InvalidRequestError):
            await things.put("1", {"blob": bytes(limits.MAX_VALUE_BYTES)})
        blob = bytes(limits.MAX_VALUE_BYTES - 64)
        await things.put("1", {"blob": blob})
        with pytest.raises(InvalidRequestError):
            await things.update("1", {"more": bytes(64)})
        is_unchanged = await read_stored(db, "things", "1") == (1, {"blob": blob})
        assert is_unchanged

    async def test_transaction_past_its_size_limit_is_rejected(self, db: Database) -> None:
        value = {"blob": bytes(limits.MAX_TRANSACTION_BYTES // 8)}
        with pytest.raises(InvalidRequestError):
            async with db.transaction() as tx:
                for n in range(8):
                    tx.put("things", str(n), value)
        assert await db.collections() == []

    async def test_transaction_with_too_many_operations_is_rejected(self, db: Database) -> None:
        with pytest.raises(InvalidRequestError):
            async with db.transaction() as tx:
                tx.put("things", "first", {})
                for _ in range(limits.MAX_TRANSACTION_OPERATIONS):
                    tx.delete("things", "none", missing_ok=True)
        assert await db.collections() == []
