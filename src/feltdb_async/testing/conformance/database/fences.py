"""Tests that a fenced commit succeeds only if the data that its basis read is unchanged."""

from typing import Any

import anyio
import pytest

from feltdb_async import (
    CommitResult,
    ConditionalConflictError,
    Database,
    IdempotencyConflictError,
    Increment,
    InvalidRequestError,
    ReadBasis,
    ReadingTransaction,
    open_db,
)
from feltdb_async.testing.conformance.database.base import ContractBase, gather_outcomes, read_stored

_BY_RECORD: dict[str, Any] = {"records": [("seats", "a"), ("seats", "new")]}
_BY_QUERY: dict[str, Any] = {"queries": [("seats", {"free": True})]}
_parametrize_basis = pytest.mark.parametrize("read", [_BY_RECORD, _BY_QUERY], ids=["record", "query"])


async def _create_seats(db: Database) -> None:
    async with db.transaction() as tx:
        tx.put("seats", "a", {"free": True})
        tx.put("seats", "b", {"free": False})


async def _commit_sale(db: Database, basis: ReadBasis, transaction_id: str | None = None) -> CommitResult:
    tx = db.transaction(transaction_id)
    tx.fence(basis)
    tx.upsert("sales", "total", {"n": Increment(1)})
    return await tx.commit()


async def _assert_fence_conflict(db: Database, basis: ReadBasis, id: str) -> None:
    with pytest.raises(ConditionalConflictError) as caught:
        await _commit_sale(db, basis)
    failure = caught.value.failure
    assert (failure.predicate, failure.key, failure.expected) == ("fence", f"seats:{id}", basis.revision)
    assert await read_stored(db, "sales", "total") is None


class FencesContract(ContractBase):
    @_parametrize_basis
    async def test_fence_ignores_writes_outside_its_basis(self, db: Database, read: Any) -> None:
        await _create_seats(db)
        basis, seats = await db.read_basis(**read), db.collection("seats")
        assert basis.revision == await db.revision()
        await seats.update("b", {"row": 2})
        await seats.put("c", {"free": False})
        await seats.delete("b")
        await db.collection("other").put("a", {"free": True})
        await _commit_sale(db, basis)
        assert await read_stored(db, "sales", "total") == (1, {"n": 1})

    @_parametrize_basis
    @pytest.mark.parametrize("change", ["edit", "leave", "delete", "recreate", "appear"])
    async def test_fence_conflicts_after_its_basis_changes(self, db: Database, read: Any, change: str) -> None:
        await _create_seats(db)
        basis, seats = await db.read_basis(**read), db.collection("seats")
        if change in ("delete", "recreate"):
            await seats.delete("a")
        id = "new" if change == "appear" else "a"
        if change != "delete":
            await seats.put(id, {"free": change != "leave"})
        await seats.put("later", {})
        await _assert_fence_conflict(db, basis, id)

    async def test_fence_conflicts_after_a_record_starts_to_match(self, db: Database) -> None:
        await _create_seats(db)
        basis = await db.read_basis(**_BY_QUERY)
        await db.collection("seats").update("b", {"free": True})
        await _assert_fence_conflict(db, basis, "b")

    async def test_fence_conflicts_after_a_record_in_its_basis_expires(self, db: Database) -> None:
        seats, ttl = db.collection("seats"), 0.01
        while not await seats.get("a"):  # Repeat until both bases are read before the record expires.
            await seats.put("a", {"free": True}, ttl=(ttl := 2 * ttl))
            bases = [await db.read_basis(**read) for read in (_BY_RECORD, _BY_QUERY)]
        while await seats.get("a"):
            await anyio.sleep(0.005)

        async def sell(tx: ReadingTransaction) -> None:
            tx.fence(bases[0])
            tx.put("sales", "total", {})

        with pytest.raises(ConditionalConflictError):
            await db.transact(sell)
        for basis in bases:
            await _assert_fence_conflict(db, basis, "a")
        await _commit_sale(db, await db.read_basis(**_BY_RECORD, **_BY_QUERY))

    @_parametrize_basis
    async def test_exactly_one_concurrent_commit_from_one_basis_succeeds(self, db: Database, read: Any) -> None:
        basis = await db.read_basis(**read)
        transactions = [db.transaction() for _ in range(16)]
        for n, tx in enumerate(transactions):
            tx.fence(basis)
            tx.put("seats", "a" if read is _BY_RECORD else str(n), {"free": True})
        results = await gather_outcomes(tx.commit() for tx in transactions)
        assert (
            sorted(type(result).__name__ for result in results) == ["CommitResult"] + ["ConditionalConflictError"] * 15
        )

    async def test_a_fence_finds_one_change_among_thousands(self, db: Database) -> None:
        basis = await db.read_basis(**_BY_QUERY)
        for batch in range(3):
            async with db.transaction() as tx:
                for n in range(1100):
                    tx.put("seats", f"{batch}-{n}", {"free": (batch, n) == (0, 700)})
        await _assert_fence_conflict(db, basis, "0-700")

    async def test_a_fenced_transaction_sent_again_under_its_id_is_a_duplicate(self, db: Database) -> None:
        await _create_seats(db)
        basis = await db.read_basis(**_BY_RECORD, **_BY_QUERY)
        first = await _commit_sale(db, basis, "sale")
        await db.collection("seats").delete("a")
        for retried in (basis, await db.read_basis(**_BY_RECORD, **_BY_QUERY)):
            duplicate = await _commit_sale(db, retried, "sale")
            assert (duplicate.duplicate, duplicate.binding, duplicate.state_after) == (
                True,
                "verified",
                first.state_after,
            )
        with pytest.raises(IdempotencyConflictError):
            await _commit_sale(db, await db.read_basis(**_BY_QUERY), "sale")
        assert await read_stored(db, "sales", "total") == (1, {"n": 1})

    async def test_a_malformed_or_foreign_basis_is_invalid(self, db: Database) -> None:
        malformed: list[Any] = [{"records": ("seats", "a")}, {"records": 7}, {"queries": [("seats", "free")]}]
        for read in malformed:
            with pytest.raises(InvalidRequestError):
                await db.read_basis(**read)
        async with open_db("memory://") as other:
            with pytest.raises(InvalidRequestError, match="same store"):
                db.transaction().fence(await other.read_basis(**_BY_RECORD))
