"""Processes run random transactions while they are killed and stopped, and the history is then checked.

FELTDB_HISTORY_FAULTS sets the number of signals for each backend.
"""

import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import anyio
import pytest

from feltdb_async import open_db
from feltdb_async.core.transaction.read_validation import FenceValidator
from feltdb_async.core.transaction.request import Fence
from tests.history.checker import Transaction, find_anomalies, merge_events
from tests.history.workload import ACCOUNT_IDS, INITIAL_BALANCE, Workload, initialize_store, read_final_state
from tests.support.processes import LOOPS

FAULT_COUNT = int(os.environ.get("FELTDB_HISTORY_FAULTS", "2"))
FAULTS_PER_STORE = min(FAULT_COUNT, 20)
PROCESS_COUNT, COMMITS_BETWEEN_FAULTS = (4, 40) if FAULT_COUNT > 2 else (2, 30)


class Client:
    """A process that runs the workload."""

    def __init__(self, stack, store, directory, seed, number):
        name = f"s{seed}p{number}"
        self._log_path = directory / f"{name}.log"
        self._log_path.touch()
        arguments = [LOOPS[number % 2], store.target, self._log_path, name]
        command = [sys.executable, "-m", "tests.history.workload", *arguments]
        self.process = stack.enter_context(subprocess.Popen(command, cwd=Path(__file__).parents[2]))
        stack.callback(self.process.kill)

    def read_events(self):
        # The last line is empty, or was cut short by the kill.
        return map(json.loads, self._log_path.read_bytes().split(b"\n")[:-1])

    def count_commits(self):
        return self._log_path.read_bytes().count(b'"committed"')


def wait_for_commits(clients):
    """Wait until every client has made progress."""
    deadline = time.monotonic() + 120
    for client, initial_count in [(client, client.count_commits()) for client in clients]:
        while client.count_commits() < initial_count + COMMITS_BETWEEN_FAULTS:
            assert client.process.poll() is None, "a client exited"
            assert time.monotonic() < deadline, "a client made no progress"
            time.sleep(0.01)


async def call_with_store(store, function):
    async with store.open() as db:
        return await function(db)


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")
@pytest.mark.timeout(60 * FAULTS_PER_STORE)
@pytest.mark.parametrize("seed", range(-(-FAULT_COUNT // FAULTS_PER_STORE)))
def test_history_is_strictly_serializable_under_kills_stops_and_cancellation(shared_store, tmp_path, seed):
    generator, numbers = random.Random(seed), count()
    anyio.run(call_with_store, shared_store, initialize_store)
    with ExitStack() as stack:
        running, killed = [], []
        for fault_index in range(FAULTS_PER_STORE):
            while len(running) < PROCESS_COUNT:
                running.append(Client(stack, shared_store, tmp_path, seed, next(numbers)))
            wait_for_commits(running)
            client = generator.choice(running)
            if fault_index % 2:
                client.process.kill()
                killed.append(client)
                running.remove(client)
            else:
                client.process.send_signal(signal.SIGSTOP)
                # The long stop outlasts a reservation.
                time.sleep(1.2 if fault_index % 10 == 4 else generator.uniform(0.01, 0.1))
                client.process.send_signal(signal.SIGCONT)
        wait_for_commits(running)
    transactions = merge_events(event for client in killed + running for event in client.read_events())
    assert find_anomalies(transactions, anyio.run(call_with_store, shared_store, read_final_state)) == []
    errors = Counter(transaction.error for transaction in transactions.values())
    assert errors.keys() <= {None, "cancelled", "VERSION_CONFLICT"}
    print(f"{len(transactions)} transactions, {len(killed)} kills, errors: {dict(errors)}")


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    ("skipped_validation", "expected_kinds"),
    [
        ("nothing", set()),
        ("records", {"lost write", "dependency cycle", "wrong balance"}),
        ("queries", {"dependency cycle"}),
    ],
)
async def test_checker_detects_an_engine_that_skips_validation(monkeypatch, skipped_validation, expected_kinds):
    check_fence = FenceValidator.check_fence

    def check_part_of_fence(validator, fence, can_revalidate):
        records = () if skipped_validation == "records" else fence.records
        queries = () if skipped_validation == "queries" else fence.queries
        return check_fence(validator, Fence(fence.revision, records, queries), can_revalidate)

    monkeypatch.setattr(FenceValidator, "check_fence", check_part_of_fence)
    events = []
    async with open_db("memory://") as db:
        await initialize_store(db)
        workload = Workload(db, "seeded", events.append, lambda: len(events) // 100)
        # Which transactions overlap depends on timing, so a faulty engine gets more rounds if it needs them.
        for _ in range(20):
            await workload.run(transactions_per_task=50)
            kinds = {anomaly.kind for anomaly in find_anomalies(merge_events(events), await read_final_state(db))}
            if kinds >= expected_kinds:
                break
    assert kinds >= expected_kinds
    assert bool(kinds) == bool(expected_kinds)


def create_committed(id, start_ns=0, **fields):
    return Transaction(id, start_ns, start_ns + 10, "committed", **fields)


HISTORIES = {
    "write skew": (
        [create_committed("a", reads={"x": []}, appends=["y"]), create_committed("b", reads={"y": []}, appends=["x"])],
        {"x": ["b"], "y": ["a"]},
        ["dependency cycle"],
    ),
    "opposite write orders": (
        [create_committed("a", appends=["x", "y"]), create_committed("b", appends=["x", "y"])],
        {"x": ["a", "b"], "y": ["b", "a"]},
        ["dependency cycle"],
    ),
    "fractured read": (
        [create_committed("a", appends=["x", "y"]), create_committed("b", reads={"x": ["a"], "y": []})],
        {"x": ["a"], "y": ["a"]},
        ["dependency cycle"],
    ),
    "stale read": (
        [create_committed("a", appends=["x"]), create_committed("b", 11, reads={"x": []})],
        {"x": ["a"]},
        ["dependency cycle"],
    ),
    "concurrent read": (
        [create_committed("a", appends=["x"]), create_committed("b", 10, reads={"x": []})],
        {"x": ["a"]},
        [],
    ),
    "lost append": ([create_committed("a", appends=["x"])], {}, ["lost write"]),
    "lost transfer": ([create_committed("a", is_transferred=True)], {}, ["lost write"]),
    "half of an interrupted transaction": ([Transaction("a", 0, appends=["x", "y"])], {"x": ["a"]}, ["partial write"]),
    "applied after an error": ([Transaction("a", 0, 1, "aborted", appends=["x"])], {"x": ["a"]}, ["aborted write"]),
    "dirty read": (
        [Transaction("a", 0, 1, "aborted", appends=["x"]), create_committed("b", reads={"x": ["a"]})],
        {},
        ["incompatible read"],
    ),
    "applied twice": (
        [create_committed("a", appends=["x"])],
        {"x": ["a", "a"]},
        ["duplicate write", "dependency cycle"],
    ),
}


@pytest.mark.parametrize("source_balance", [INITIAL_BALANCE, INITIAL_BALANCE - 5])
def test_checker_compares_balances_with_the_ledger_and_the_total(source_balance):
    balances = [source_balance, INITIAL_BALANCE + 5, *[INITIAL_BALANCE] * (len(ACCOUNT_IDS) - 2)]
    final_state = {
        "lists": {},
        "accounts": {id: {"balance": balance} for id, balance in zip(ACCOUNT_IDS, balances, strict=True)},
        "ledger": {"a": {"source": ACCOUNT_IDS[0], "target": ACCOUNT_IDS[1], "amount": 5}},
    }
    transactions = {"a": create_committed("a", is_transferred=True), "b": create_committed("b", balances=balances)}
    expected_kinds = ["wrong balance"] * 2 if source_balance == INITIAL_BALANCE else []
    assert [anomaly.kind for anomaly in find_anomalies(transactions, final_state)] == expected_kinds


@pytest.mark.parametrize(("transactions", "lists", "expected_kinds"), HISTORIES.values(), ids=HISTORIES)
def test_checker_classifies_each_anomaly(transactions, lists, expected_kinds):
    final_state = {
        "lists": {id: {"items": items} for id, items in lists.items()},
        "accounts": {id: {"balance": INITIAL_BALANCE} for id in ACCOUNT_IDS},
        "ledger": {},
    }
    anomalies = find_anomalies({transaction.id: transaction for transaction in transactions}, final_state)
    assert [anomaly.kind for anomaly in anomalies] == expected_kinds
