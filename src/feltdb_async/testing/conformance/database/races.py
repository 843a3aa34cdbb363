"""Tests that commits are totally ordered, so that exactly one of several conflicting writes succeeds."""

from typing import Any

import anyio

from feltdb_async import CommitResult, ConditionalConflictError, Database, IdempotencyConflictError, Increment
from feltdb_async.testing.conformance.database.base import ContractBase, gather_outcomes, read_stored

ROUND_COUNT = 50
WRITER_COUNT = 8


def _get_only_winner(results: list[Any], error_type: type[Exception]) -> int:
    winners = [writer for writer, result in enumerate(results) if not isinstance(result, error_type)]
    assert len(winners) == 1
    assert isinstance(results[winners[0]], CommitResult)
    return winners[0]


async def _increment_counts(db: Database, amount: int, transaction_id: str | None = None) -> CommitResult:
    tx = db.transaction(transaction_id=transaction_id)
    tx.upsert("counts", "up", {"n": Increment(amount)})
    tx.upsert("counts", "down", {"n": Increment(-amount)})
    return await tx.commit()


class RacesContract(ContractBase):
    async def test_exactly_one_transaction_with_the_same_expected_version_commits(self, db: Database) -> None:
        async def claim(version: int, writer: int) -> CommitResult:
            tx = db.transaction()
            tx.require("seats", "1", version=version)
            tx.put("seats", "1", {"writer": writer})
            tx.put("tickets", f"{version}/{writer}", {})
            return await tx.commit()

        await db.collection("seats").put("1", {})
        for version in range(1, ROUND_COUNT + 1):
            results = await gather_outcomes(claim(version, writer) for writer in range(WRITER_COUNT))
            winner = _get_only_winner(results, ConditionalConflictError)
            assert await read_stored(db, "seats", "1") == (version + 1, {"writer": winner})
            tickets = await db.collection("tickets").get_many([f"{version}/{n}" for n in range(WRITER_COUNT)])
            assert [writer for writer, ticket in enumerate(tickets) if ticket] == [winner]

    async def test_one_conditional_write_wins_and_the_losers_see_its_record(self, db: Database) -> None:
        seats = db.collection("seats")
        for id in map(str, range(ROUND_COUNT)):
            created = await gather_outcomes(seats.put_if_absent(id, {"by": n}) for n in range(WRITER_COUNT))
            updated = await gather_outcomes(seats.update_if_version(id, 1, {"by": n}) for n in range(WRITER_COUNT))
            for results in (created, updated):
                (winner,) = [writer for writer, result in enumerate(results) if result.updated]
                assert [result.record.value for result in results] == [{"by": winner}] * WRITER_COUNT

    async def test_concurrent_commits_take_consecutive_revisions_and_lose_nothing(self, db: Database) -> None:
        start = await db.revision()
        results = await gather_outcomes(_increment_counts(db, 1) for _ in range(200))
        revision_pairs = sorted((result.state_before, result.state_after) for result in results)
        assert revision_pairs == [(start + n, start + n + 1) for n in range(200)]
        assert await read_stored(db, "counts", "up") == (200, {"n": 200})

    async def test_concurrent_duplicates_apply_once(self, db: Database) -> None:
        results = await gather_outcomes(_increment_counts(db, 1, "once") for _ in range(WRITER_COUNT))
        assert sorted(result.duplicate for result in results) == [False] + [True] * (WRITER_COUNT - 1)
        assert len({result.state_after for result in results}) == 1
        assert await read_stored(db, "counts", "up") == (1, {"n": 1})

    async def test_one_of_the_requests_that_share_an_id_wins(self, db: Database) -> None:
        results = await gather_outcomes(_increment_counts(db, amount, "once") for amount in range(WRITER_COUNT))
        winner = _get_only_winner(results, IdempotencyConflictError)
        assert await read_stored(db, "counts", "up") == (1, {"n": winner})

    async def test_reader_never_sees_a_partial_transaction(self, db: Database) -> None:
        async def write() -> None:
            for _ in range(ROUND_COUNT):
                await _increment_counts(db, 1)

        start = (await _increment_counts(db, 0)).state_after
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(write)
            seen = 0
            while seen < ROUND_COUNT:
                up, down = await db.collection("counts").get_many(["up", "down"])
                assert up is not None and down is not None
                assert seen <= up.value["n"] == -down.value["n"]
                async with db.snapshot() as snapshot:
                    seen = snapshot.revision - start
                    await anyio.sleep(0.0005)
                    assert await read_stored(snapshot, "counts", "down") == (seen + 1, {"n": -seen})
