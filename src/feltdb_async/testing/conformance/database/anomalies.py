"""`transact` allows none of the ten anomalies that Martin Kleppmann's Hermitage suite names.

Each test forces the interleaving that would show the anomaly, by running a concurrent transaction in the
middle of another transaction's first attempt.
"""

from collections.abc import Awaitable, Callable
from typing import Any

import pytest

from feltdb_async import Database, ReadingTransaction
from feltdb_async.testing.conformance.database.base import ContractBase

type _Source = Database | ReadingTransaction


def call_once(action: Callable[[], Awaitable[Any]]) -> Callable[[], Awaitable[None]]:
    """Return a function that runs `action` on its first call, and does nothing on later calls."""
    pending_actions = [action]

    async def run() -> None:
        if pending_actions:
            await pending_actions.pop()()

    return run


async def _set_cells(db: Database, **numbers: int) -> None:
    async def write(tx: ReadingTransaction) -> None:
        for id, n in numbers.items():
            tx.put("cells", id, {"n": n})

    await db.transact(write)


async def _read_cell(tx: ReadingTransaction, id: str) -> Any:
    record = await tx.get("cells", id)
    return record and record.value["n"]


async def _read_cells(source: _Source, where: Any = None) -> dict[str, Any]:
    if isinstance(source, Database):
        return await source.transact(lambda tx: _read_cells(tx, where))
    return {record.id: record.value["n"] for record in (await source.query("cells", where)).records}


class AnomaliesContract(ContractBase):
    async def test_g0_the_writes_of_two_transactions_do_not_interleave(self, db: Database) -> None:
        run_concurrent = call_once(lambda: _set_cells(db, x=2, y=2))

        async def write(tx: ReadingTransaction) -> None:
            tx.put("cells", "x", {"n": 1})
            await run_concurrent()
            tx.put("cells", "y", {"n": 1})

        await db.transact(write)
        assert await _read_cells(db) == {"x": 1, "y": 1}

    async def test_g1a_an_aborted_write_is_never_read(self, db: Database) -> None:
        await _set_cells(db, x=0)

        async def abort(tx: ReadingTransaction) -> None:
            tx.put("cells", "x", {"n": 1})
            assert (await _read_cells(tx), await _read_cells(db)) == ({"x": 1}, {"x": 0})
            raise LookupError

        with pytest.raises(LookupError):
            await db.transact(abort)
        assert await _read_cells(db) == {"x": 0}

    async def test_g1b_an_intermediate_write_is_never_read(self, db: Database) -> None:
        await _set_cells(db, x=0)

        async def write_twice(tx: ReadingTransaction) -> None:
            tx.put("cells", "x", {"n": 1})
            assert (await _read_cells(tx), await _read_cells(db)) == ({"x": 1}, {"x": 0})
            tx.put("cells", "x", {"n": 2})

        await db.transact(write_twice)
        assert await _read_cells(db) == {"x": 2}

    async def test_g1c_no_circular_information_flow(self, db: Database) -> None:
        await _set_cells(db, x=0, y=0)
        seen = {}

        async def second(tx: ReadingTransaction) -> None:
            tx.put("cells", "y", {"n": 2})
            seen["x"] = await _read_cell(tx, "x")

        run_concurrent = call_once(lambda: db.transact(second))

        async def first(tx: ReadingTransaction) -> None:
            tx.put("cells", "x", {"n": 1})
            await run_concurrent()
            seen["y"] = await _read_cell(tx, "y")

        await db.transact(first)
        assert seen == {"x": 0, "y": 2}

    async def test_otv_a_transaction_that_was_observed_does_not_vanish(self, db: Database) -> None:
        await _set_cells(db, x=1, y=1)

        async def observe(tx: ReadingTransaction) -> list[Any]:
            x = await _read_cell(tx, "x")
            await _set_cells(db, x=2, y=2)
            return [x, await _read_cell(tx, "y"), await _read_cell(tx, "x")]

        assert await db.transact(observe) == [1, 1, 1]

    async def test_pmp_all_predicates_are_evaluated_on_one_snapshot(self, db: Database) -> None:
        await _set_cells(db, x=1, y=2)
        run_concurrent = call_once(lambda: _set_cells(db, x=2, y=3))

        async def delete_twos(tx: ReadingTransaction) -> None:
            twos = await _read_cells(tx, {"n": 2})
            await run_concurrent()
            assert await _read_cells(tx, [("n", "in", [2])]) == twos
            for id in twos:
                tx.delete("cells", id)

        await db.transact(delete_twos)
        assert await _read_cells(db) == {"y": 3}

    async def test_p4_no_update_is_lost(self, db: Database) -> None:
        await _set_cells(db, x=0)
        run_concurrent = call_once(lambda: db.transact(add_one))

        async def add_one(tx: ReadingTransaction) -> None:
            x = await _read_cell(tx, "x")
            await run_concurrent()
            tx.put("cells", "x", {"n": x + 1})

        await db.transact(add_one)
        assert await _read_cells(db) == {"x": 2}

    async def test_g_single_reads_are_not_skewed(self, db: Database) -> None:
        await _set_cells(db, x=50, y=50)
        run_concurrent, totals = call_once(lambda: _set_cells(db, x=10, y=90)), []

        async def copy_cell(tx: ReadingTransaction) -> None:
            x = await _read_cell(tx, "x")
            await run_concurrent()
            totals.append(x + await _read_cell(tx, "y"))
            tx.put("cells", "copy", {"n": x})

        await db.transact(copy_cell)
        assert totals == [100, 100]
        assert await _read_cells(db) == {"copy": 10, "x": 10, "y": 90}

    async def test_g2_item_writes_are_not_skewed(self, db: Database) -> None:
        await _set_cells(db, x=1, y=1)
        run_concurrent = call_once(lambda: db.transact(lambda tx: clear_if_both_are_set(tx, "y")))

        async def clear_if_both_are_set(tx: ReadingTransaction, id: str) -> None:
            are_both_set = await _read_cell(tx, "x") and await _read_cell(tx, "y")
            await run_concurrent()
            if are_both_set:
                tx.put("cells", id, {"n": 0})

        await db.transact(lambda tx: clear_if_both_are_set(tx, "x"))
        assert await _read_cells(db) == {"x": 1, "y": 0}

    @pytest.mark.parametrize("read", ["query", "count", "iterate"])
    async def test_g2_two_inserts_cannot_each_miss_the_other(self, db: Database, read: str) -> None:
        run_concurrent = call_once(lambda: db.transact(lambda tx: insert_if_none(tx, "y")))

        async def insert_if_none(tx: ReadingTransaction, id: str) -> None:
            where = [("n", ">", 0)]
            if read == "iterate":
                has_match = bool([record async for record in tx.iterate("cells", where)])
            else:
                has_match = bool(await (_read_cells(tx, where) if read == "query" else tx.count("cells", where)))
            await run_concurrent()
            if not has_match:
                tx.insert("cells", id, {"n": 1})

        await db.transact(lambda tx: insert_if_none(tx, "x"))
        assert await _read_cells(db) == {"y": 1}
