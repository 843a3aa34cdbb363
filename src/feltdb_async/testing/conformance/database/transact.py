"""Tests of `transact`: reading its own writes, retries and idempotency."""

import random
from functools import partial
from typing import Any

import anyio
import pytest

from feltdb_async import (
    ConditionalConflictError,
    Database,
    IdempotencyConflictError,
    Increment,
    InvalidRequestError,
    ReadingTransaction,
    UniqueViolationError,
    VersionConflictError,
)
from feltdb_async.testing.conformance.database.anomalies import call_once
from feltdb_async.testing.conformance.database.base import ContractBase, Reopen, gather_outcomes, read_stored


async def _increment_counter(tx: ReadingTransaction, delay: float = 0) -> int:
    record = await tx.get("counters", "c")
    n: int = record.value["n"] + 1 if record else 1
    await anyio.sleep(delay)
    tx.put("counters", "c", {"n": n})
    return n


class TransactContract(ContractBase):
    @pytest.mark.parametrize("indexed", [False, True])
    async def test_every_kind_of_read_sees_the_transactions_own_writes(self, db: Database, indexed: bool) -> None:
        if indexed:
            await db.collection("c").create_index("n")
        async with db.transaction() as seed:
            for n, id in enumerate("abcd", 1):
                seed.put("c", id, {"n": n})

        async def write_and_read(tx: ReadingTransaction) -> None:
            tx.update("c", "a", {"n": Increment(10)})
            tx.delete("c", "b")
            tx.put("c", "c", {"n": 0})
            tx.insert("c", "e", {"n": 5})
            where = [("n", ">", 1)]
            assert await tx.count("c", where) == 3
            first = await tx.query("c", where, order_by="-n", limit=2)
            rest = await tx.query("c", where, order_by="-n", limit=2, cursor=first.next_cursor)
            assert [record.id for record in first.records + rest.records] == ["a", "e", "d"]
            tx.update("c", "a", {"n": Increment(-9)})
            assert [record.id async for record in tx.iterate("c", where, order_by="n")] == ["a", "d", "e"]
            records = await tx.get_many("c", list("abcde"))
            assert [record and record.value["n"] for record in records] == [2, None, 0, 4, 5]
            assert await tx.get("c", "b") is None
            assert await tx.count("other") == 0

        await db.transact(write_and_read)
        assert await read_stored(db, "c", "a") == (2, {"n": 2})

    @pytest.mark.parametrize("order_by", [None, "n"])
    async def test_iterate_visits_each_record_once_despite_writes(self, db: Database, order_by: str | None) -> None:
        async with db.transaction() as seed:
            for n in range(300):
                seed.put("c", f"{n:03}", {"n": n})

        async def move_and_copy(tx: ReadingTransaction) -> list[int]:
            tx.put("c", "300", {"n": 300})
            visited = []
            async for record in tx.iterate("c", order_by=order_by):
                visited.append(record.value["n"])
                tx.update("c", record.id, {"n": Increment(1000)})
                tx.put("c", f"copy-{record.id}", {"n": 5000})
            return visited

        assert await db.transact(move_and_copy) == list(range(301))

    async def test_64_tasks_incrementing_one_counter_all_succeed(self, db: Database) -> None:
        async def increment_twice() -> list[int]:
            return [await db.transact(_increment_counter) for _ in range(2)]

        assert sorted(n for pair in await gather_outcomes(increment_twice() for _ in range(64)) for n in pair) == list(
            range(1, 129)
        )

    async def test_quick_transactions_do_not_starve_a_slow_one(self, db: Database) -> None:
        counts, done = [], anyio.Event()

        async def increment_repeatedly() -> None:
            while not done.is_set():
                counts.append(await db.transact(_increment_counter))

        async with anyio.create_task_group() as tasks:
            for _ in range(4):
                tasks.start_soon(increment_repeatedly)
            counts.append(await db.transact(partial(_increment_counter, delay=0.02)))
            done.set()
        assert sorted(counts) == list(range(1, len(counts) + 1))

    @pytest.mark.parametrize("reads_by_query", [False, True])
    async def test_plain_writers_do_not_starve_a_transaction(self, db: Database, reads_by_query: bool) -> None:
        items, view_counts, is_done = db.collection("items"), [0, 0, 0], False
        await items.put("1", {"sales": 0, "views": 0})

        async def write_repeatedly(index: int) -> None:
            while not is_done:
                await items.update("1", {"views": Increment(1)})
                view_counts[index] += 1

        async def increment_sales(tx: ReadingTransaction) -> None:
            record = (await tx.query(items)).records[0] if reads_by_query else await tx.get(items, "1")
            assert record is not None
            # Wait for a conflicting write, which comes unless the writers are deferred.
            view_count = sum(view_counts)
            with anyio.move_on_after(0.05):
                while sum(view_counts) < view_count + 4:
                    await anyio.sleep(0.001)
            tx.update(items, "1", {"sales": record.value["sales"] + 1})

        async with anyio.create_task_group() as tasks:
            for index in range(len(view_counts)):
                tasks.start_soon(write_repeatedly, index)
            await db.transact(increment_sales)
            is_done = True
        assert await read_stored(db, "items", "1") == (sum(view_counts) + 2, {"sales": 1, "views": sum(view_counts)})

    @pytest.mark.parametrize("attempts", [1, 3])
    async def test_always_conflicting_transaction_runs_attempts_times(self, db: Database, attempts: int) -> None:
        async def cause_conflict(tx: ReadingTransaction) -> None:
            await _increment_counter(tx)
            await db.collection("counters").upsert("c", {"n": Increment(10)})

        with pytest.raises(VersionConflictError, match="counters"):
            await db.transact(cause_conflict, attempts=attempts)
        assert await db.transact(_increment_counter, attempts=1) == 10 * attempts + 1

    async def test_error_other_than_a_read_conflict_is_not_retried(self, db: Database) -> None:
        users, runs = db.collection("users"), []
        await users.create_index("email", unique=True)
        basis = await db.read_basis(records=[("users", "a")])
        await users.put("a", {"email": "a"})

        async def run(stage: Any, tx: ReadingTransaction) -> None:
            runs.append(await _increment_counter(tx))
            stage(tx)

        stages: list[Any] = [
            lambda tx: tx.put("users", "b", {"email": "a"}),
            lambda tx: tx.put("users", "a", {}, expected_version=7),
            lambda tx: tx.fence(basis),
        ]
        errors = await gather_outcomes(db.transact(partial(run, stage)) for stage in stages)
        assert [error.failure.predicate for error in errors] == ["unique", "version", "fence"]
        assert isinstance(errors[0], UniqueViolationError)
        assert runs == [1, 1, 1]

    async def test_conditions_without_writes_hold_on_the_state_that_was_read(self, db: Database) -> None:
        async def create_both() -> None:
            async with db.transaction() as tx:
                tx.put("c", "x", {})
                tx.put("c", "y", {})

        run_concurrent = call_once(create_both)

        async def check(tx: ReadingTransaction) -> bool:
            x = await tx.get("c", "x")
            await run_concurrent()
            tx.require("c", "y")
            return x is not None

        assert await db.transact(check)
        await db.collection("c").delete("y")
        with pytest.raises(ConditionalConflictError):
            await db.transact(check)

    async def test_transact_rejects_invalid_arguments_and_use_after_return(self, db: Database) -> None:
        invalid_options: list[Any] = [
            {"attempts": 0},
            {"transaction_id": "t"},
            {"transaction_id": "t", "payload": object()},
        ]
        for options in invalid_options:
            with pytest.raises(InvalidRequestError):
                await db.transact(_increment_counter, **options)

        async def return_transaction(tx: ReadingTransaction) -> ReadingTransaction:
            return tx

        with pytest.raises(InvalidRequestError, match="over"):
            await _increment_counter(await db.transact(return_transaction))
        with pytest.raises(InvalidRequestError, match="returns="):
            await db.transact(return_transaction, transaction_id="t", payload=None)
        assert await db.revision() == 0

    async def test_concurrent_and_later_duplicates_return_the_first_result(self, reopen: Reopen) -> None:
        db = await reopen()
        calls = (db.transact(_increment_counter, transaction_id="t", payload={"a": 1, "b": 2}) for _ in range(16))
        assert await gather_outcomes(calls) == [1] * 16
        db = await reopen()

        async def fail_if_called(tx: ReadingTransaction) -> int:
            raise AssertionError("The function of a duplicate transaction must not run.")

        assert await db.transact(fail_if_called, transaction_id="t", payload={"b": 2, "a": 1}) == 1
        with pytest.raises(IdempotencyConflictError):
            await db.transact(fail_if_called, transaction_id="t", payload={"a": 2, "b": 2})
        with pytest.raises(IdempotencyConflictError):
            await db.collection("counters").put("c", {"n": 1}, transaction_id="t")
        assert await read_stored(db, "counters", "c") == (1, {"n": 1})

    async def test_exactly_one_concurrent_payload_with_the_same_id_commits(self, db: Database) -> None:
        results = await gather_outcomes(
            db.transact(_increment_counter, transaction_id="t", payload=n) for n in range(8)
        )
        assert sorted(type(result).__name__ for result in results) == ["IdempotencyConflictError"] * 7 + ["int"]

    async def test_result_is_stored_even_without_writes(self, db: Database) -> None:
        async def read_count(tx: ReadingTransaction) -> Any:
            return await tx.count("counters") or None

        assert await db.transact(read_count, transaction_id="t", payload=None) is None
        assert await db.revision() == 0
        await db.transact(_increment_counter)
        assert await db.transact(read_count, transaction_id="t", payload=None) is None

    async def test_a_function_that_raises_writes_nothing_and_leaves_its_id_unused(self, db: Database) -> None:
        async def fail(tx: ReadingTransaction) -> None:
            raise LookupError(await _increment_counter(tx))

        with pytest.raises(LookupError):
            await db.transact(fail, transaction_id="t", payload=1)
        assert await db.transact(_increment_counter, transaction_id="t", payload=2) == 1

    @pytest.mark.parametrize("seed", range(2))
    async def test_random_transactions_match_a_serial_replay_in_commit_order(self, db: Database, seed: int) -> None:
        rng = random.Random(seed)
        if seed % 2:
            await db.collection("cells").create_index("n")

        async def run(name: str, steps: list[_Step], tx: ReadingTransaction) -> list[Any]:
            seen = [await _apply_to_store(tx, *step) for step in steps]
            tx.insert("order", name, {})
            return seen

        scripts = {
            str(n): [
                (rng.choice(_OPERATIONS), rng.choice("abcdefgh"), rng.randrange(6)) for _ in range(rng.randint(1, 4))
            ]
            for n in range(48)
        }
        results = await gather_outcomes(db.transact(partial(run, name, steps)) for name, steps in scripts.items())
        cells: dict[str, int] = {}
        async with db.watch(since=0, collections=["order"]) as feed:
            for _ in scripts:
                name = (await anext(feed)).changes[0].id
                assert results[int(name)] == [_apply_to_model(cells, *step) for step in scripts[name]]
        assert {record.id: record.value["n"] async for record in db.collection("cells").iterate()} == cells


type _Step = tuple[str, str, int]
_OPERATIONS = ["get", "count", "lowest", "put", "add", "delete"]


async def _apply_to_store(tx: ReadingTransaction, operation: str, id: str, n: int) -> Any:
    await anyio.sleep(0)
    if operation == "get":
        record = await tx.get("cells", id)
        return record and record.value["n"]
    if operation == "count":
        return await tx.count("cells", {"n": n})
    if operation == "lowest":
        return [record.id for record in (await tx.query("cells", [("n", ">=", n)], order_by="n", limit=1)).records]
    if operation == "delete":
        tx.delete("cells", id, missing_ok=True)
    else:
        tx.upsert("cells", id, {"n": n if operation == "put" else Increment(1)})
    return None


def _apply_to_model(cells: dict[str, int], operation: str, id: str, n: int) -> Any:
    if operation == "get":
        return cells.get(id)
    if operation == "count":
        return list(cells.values()).count(n)
    if operation == "lowest":
        return sorted((id for id in cells if cells[id] >= n), key=lambda id: (cells[id], id))[:1]
    if operation == "delete":
        cells.pop(id, None)
    else:
        cells[id] = n if operation == "put" else cells.get(id, 0) + 1
    return None
