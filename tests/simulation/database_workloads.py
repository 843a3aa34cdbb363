"""Transactions with ids, an index build, a compaction and a close, through `open_db`.

Transaction N adds the order N and rewrites its own row of another collection. Applying it twice would
raise their versions, and applying half of it would leave one without the other.
"""

import asyncio
import uuid
from dataclasses import dataclass, replace
from unittest.mock import patch

from feltdb_async import errors, open_db
from feltdb_async.core.maintenance import index_build

_FIRST_ORDER_COUNT = 40
_COLORS = ["red", "green", "blue"]


@dataclass
class Expectations:
    sent: frozenset = frozenset()
    acknowledged: frozenset = frozenset()
    rejected: frozenset = frozenset()
    indexed: bool = False

    def copy(self):
        return replace(self)


def _open_database(trial, machine):
    # With a stopped clock no maintenance becomes due, so its timing cannot change a run.
    return open_db(trial.start_process(machine), clock=lambda: 1_700_000_000)


def _make_orders(number):
    count = _FIRST_ORDER_COUNT if number == 0 else 1
    return {f"{number}-{line}": {"colour": _COLORS[(number + line) % 3]} for line in range(count)}


async def _send_transaction(db, expectations, number):
    tx = db.transaction(f"tx-{number}")
    for id, order in _make_orders(number).items():
        tx.put("orders", id, order)
    tx.put("payments", str(number), {"note": "paid " * 120})
    is_known_absent = number not in expectations.sent or number in expectations.rejected
    expectations.sent |= {number}
    expectations.rejected -= {number}
    try:
        result = await tx.commit()
    except errors.FeltDBError as error:
        if error.committed is False and is_known_absent:
            expectations.rejected |= {number}
        raise
    assert not (is_known_absent and result.duplicate)
    expectations.acknowledged |= {number}
    return result


async def _build_index(db, expectations):
    await db.collection("orders").create_index("colour")
    expectations.indexed = True


async def _verify_and_list_applied(db, expectations):
    """Verify the store against `expectations`, and return the numbers of the applied transactions."""
    await db.verify()
    payments = [record async for record in db.collection("payments").iterate()]
    orders = [record async for record in db.collection("orders").iterate()]
    applied = {int(record.id) for record in payments}
    assert expectations.acknowledged <= applied <= expectations.sent - expectations.rejected
    expected_orders = {id: order for number in applied for id, order in _make_orders(number).items()}
    assert {record.id: record.value for record in orders} == expected_orders
    assert {record.version for record in payments + orders} <= {1}
    assert await db.revision() == len(applied)
    for colour in _COLORS:
        page = await db.collection("orders").query({"colour": colour})
        assert list(page.records) == [record for record in orders if record.value["colour"] == colour]
        assert page.plan.index or not expectations.indexed
    return applied


async def _recover(trial, machine, expectations, *, crash_again):
    crashes = trial.record_crashes(machine, expectations) if crash_again else []
    async with _open_database(trial, machine) as db:
        trial.count_recovery(machine)
        applied = await _verify_and_list_applied(db, expectations)
        for number in sorted(expectations.sent):
            assert (await _send_transaction(db, expectations, number)).duplicate == (number in applied)
        await _build_index(db, expectations)
        await _send_transaction(db, expectations, len(expectations.sent))
        assert await _verify_and_list_applied(db, expectations) == expectations.sent
    if crash_again:
        crashed, crash_expectations = trial.rng.choice(crashes)
        await _recover(trial, trial.cut_power(crashed), crash_expectations, crash_again=False)


async def _run_workload_steps(trial, fault_rate):
    machine, expectations = trial.create_machine(), Expectations()
    machine.fault_rate = fault_rate
    crashes = trial.record_crashes(machine, expectations)

    async def send_as_a_group(db, *numbers):
        sending = [_send_transaction(db, expectations, number) for number in numbers]
        for outcome in await asyncio.gather(*sending, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome

    steps = [
        lambda db: _send_transaction(db, expectations, 0),
        lambda db: _build_index(db, expectations),
        lambda db: send_as_a_group(db, 1, 2),
        lambda db: db.compact(),
        lambda db: _send_transaction(db, expectations, 3),
    ]
    while steps:
        try:
            async with _open_database(trial, machine) as db:
                while steps:
                    await steps[0](db)
                    del steps[0]
        except (
            errors.StorageError,
            errors.ServiceUnavailableError,
            errors.DurabilityFailureError,
            errors.RecoveryRequiredError,
        ) as error:
            assert machine.faults
            trial.event_counts[error.code] += 1
    machine.before_change()
    for crashed, crash_expectations in crashes:
        killed_only = trial.rng.random() < 0.2
        await _recover(
            trial, crashed if killed_only else trial.cut_power(crashed), crash_expectations, crash_again=True
        )


def _run(trial, fault_rate):
    # A fixed store id makes the bytes reproducible, and small batches spread the build over several commits.
    with patch("uuid.uuid4", lambda: uuid.UUID(int=1)), patch.object(index_build, "_RECORDS_PER_BATCH", 1):
        asyncio.run(_run_workload_steps(trial, fault_rate))


def simulate_database(trial):
    _run(trial, 0)


def simulate_database_faults(trial):
    _run(trial, 0.05)
