"""Checks that a history of `workload` transactions is strictly serializable and lost no write.

Every append is unique and nothing is removed, so a list's final value gives the order of its writes, and each read
shows which of them it followed. That yields the write-write, write-read and read-write dependencies. With real-time
order added, the history is strictly serializable if they form no cycle.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import NamedTuple

from tests.history.workload import ACCOUNT_IDS, INITIAL_BALANCE


@dataclass
class Transaction:
    id: str
    start_ns: int
    end_ns: int | None = None
    status: str = "unknown"
    error: str | None = None
    appends: list[str] = field(default_factory=list)
    reads: dict[str, list[str]] = field(default_factory=dict)
    is_transferred: bool = False
    balances: list[int] | None = None


class Anomaly(NamedTuple):
    kind: str
    detail: str


def merge_events(events):
    fields_by_id = defaultdict(dict)
    for event in events:
        fields_by_id[event["id"]] |= event
    return {id: Transaction(**fields) for id, fields in fields_by_id.items()}


def find_anomalies(transactions, final_state):
    lists = defaultdict(list, {id: value["items"] for id, value in final_state["lists"].items()})
    return [
        *check_appends(transactions, lists),
        *check_reads(transactions, lists),
        *check_dependencies(transactions, lists),
        *check_transfers(transactions, final_state["accounts"], final_state["ledger"]),
    ]


def check_appends(transactions, lists):
    for list_id, items in lists.items():
        for id, append_count in Counter(items).items():
            if append_count > 1:
                yield Anomaly("duplicate write", f"{id} is in {list_id} {append_count} times")
            if id not in transactions or list_id not in transactions[id].appends:
                yield Anomaly("unexpected write", f"{id} is in {list_id}, to which it never appended")
    for transaction in transactions.values():
        missing_ids = [list_id for list_id in transaction.appends if transaction.id not in lists[list_id]]
        is_applied = len(missing_ids) < len(transaction.appends)
        if transaction.status == "aborted" and is_applied:
            yield Anomaly("aborted write", f"{transaction.id} failed with {transaction.error}, but was applied")
        elif missing_ids and transaction.status == "committed":
            yield Anomaly("lost write", f"{transaction.id} was acknowledged, but is not in {missing_ids}")
        elif missing_ids and is_applied:
            yield Anomaly("partial write", f"{transaction.id} was applied, but is not in {missing_ids}")


def check_reads(transactions, lists):
    for transaction in transactions.values():
        for list_id, items in transaction.reads.items():
            if items != lists[list_id][: len(items)]:
                yield Anomaly("incompatible read", f"{transaction.id} read {items} from {list_id}: {lists[list_id]}")


def check_dependencies(transactions, lists):
    edges = {}
    for items in lists.values():
        edges |= dict.fromkeys(pairwise(items), "ww")
    for transaction in transactions.values():
        for list_id, items in transaction.reads.items():
            if items:
                edges[items[-1], transaction.id] = "wr"
            for next_writer_id in lists[list_id][len(items) : len(items) + 1]:
                if next_writer_id != transaction.id:
                    edges[transaction.id, next_writer_id] = "rw"
    edges |= dict.fromkeys(get_real_time_edges(transactions), "time")
    sorter = TopologicalSorter()
    for earlier, later in edges:
        sorter.add(later, earlier)
    try:
        sorter.prepare()
    except CycleError as error:
        steps = [f"{edge[0]} -{edges[edge]}->" for edge in pairwise(error.args[1]) if isinstance(edge[0], str)]
        yield Anomaly("dependency cycle", " ".join(steps))


def get_real_time_edges(transactions):
    """Order each transaction before those that started after it was acknowledged, through a chain of timestamps."""
    timestamps = set()
    for transaction in transactions.values():
        # A start sorts before an end at the same nanosecond, so that a tie orders nothing.
        timestamps.add(start := (transaction.start_ns, 0))
        yield start, transaction.id
        if transaction.status == "committed":
            timestamps.add(end := (transaction.end_ns, 1))
            yield transaction.id, end
    yield from pairwise(sorted(timestamps))


def check_transfers(transactions, accounts, ledger):
    expected_balances = dict.fromkeys(ACCOUNT_IDS, INITIAL_BALANCE)
    for id, entry in ledger.items():
        expected_balances[entry["source"]] -= entry["amount"]
        expected_balances[entry["target"]] += entry["amount"]
        if transactions[id].status != "unknown" and not transactions[id].is_transferred:
            yield Anomaly("aborted write", f"{id} reported no transfer, but is in the ledger")
    balances = {id: value["balance"] for id, value in accounts.items()}
    if balances != expected_balances or min(balances.values()) < 0:
        yield Anomaly("wrong balance", f"the balances are {balances}, and the ledger gives {expected_balances}")
    for transaction in transactions.values():
        if transaction.is_transferred and transaction.id not in ledger:
            yield Anomaly("lost write", f"{transaction.id} was acknowledged, but is not in the ledger")
        audited = transaction.balances
        if audited is not None and (sum(audited) != len(ACCOUNT_IDS) * INITIAL_BALANCE or min(audited) < 0):
            yield Anomaly("wrong balance", f"{transaction.id} read the balances {audited}")
