"""Tests that a cancelled write is atomic and does not affect other writes."""

import anyio
import anyio.lowlevel

from feltdb_async import CommitResult, Database, Increment
from feltdb_async.testing.conformance.database.base import ContractBase, gather_outcomes, read_stored


async def _write_pair(db: Database, id: str) -> CommitResult:
    tx = db.transaction(transaction_id=id)
    tx.upsert("left", id, {"n": Increment(1)})
    tx.upsert("right", id, {"n": Increment(1)})
    return await tx.commit()


async def _cancel_write(db: Database, id: str, after_steps: int) -> None:
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(_write_pair, db, id)
        for _ in range(after_steps):
            await anyio.lowlevel.checkpoint()
        tasks.cancel_scope.cancel()


class CancellationContract(ContractBase):
    async def test_cancelled_write_is_atomic_and_retry_reports_its_outcome(self, db: Database) -> None:
        for step_count in range(16):
            id = str(step_count)
            await _cancel_write(db, id, step_count)
            await db.collection("later").put(id, {})
            async with db.snapshot() as snapshot:
                left, right = await read_stored(snapshot, "left", id), await read_stored(snapshot, "right", id)
            assert left == right
            retry = await _write_pair(db, id)
            # Only a local store guarantees that the cancelled write has finished when a later one returns.
            if left is not None or db.deployment.mode != "remote":
                assert retry.duplicate == (left is not None)
            assert await read_stored(db, "left", id) == await read_stored(db, "right", id) == (1, {"n": 1})

    async def test_cancelled_writes_do_not_affect_concurrent_writes(self, db: Database) -> None:
        await gather_outcomes(
            _cancel_write(db, str(n), n // 4) if n % 2 else _write_pair(db, str(n)) for n in range(40)
        )
        for id in map(str, range(0, 40, 2)):
            assert await read_stored(db, "left", id) == await read_stored(db, "right", id) == (1, {"n": 1})

    async def test_a_transaction_cancelled_in_its_block_commits_nothing(self, db: Database) -> None:
        with anyio.CancelScope() as scope:
            async with db.transaction() as tx:
                tx.put("users", "ada", {})
                scope.cancel()
                await anyio.sleep_forever()
        await db.collection("later").put("1", {})
        assert await db.collections() == ["later"]

    async def test_a_loop_of_reads_lets_other_tasks_run_and_can_be_cancelled(self, db: Database) -> None:
        users = db.collection("users")
        await users.put("ada", {})

        async def cancel(scope: anyio.CancelScope) -> None:
            scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(cancel, tasks.cancel_scope)
            for _ in range(10_000):
                await users.get("ada")
            raise AssertionError("10,000 reads never yielded to the event loop.")
