"""Random transactions, and the log of their invocations and results.

Usage: python -m tests.history.workload LOOP TARGET LOG_PATH NAME

An append transaction reads some lists and appends its own id to others. A transfer moves an amount between two
accounts and records that in a ledger. Each event is logged before the next operation starts, so after a kill the log
has every transaction that may have committed.
"""

import json
import random
import sys
import time
from functools import partial
from itertools import count

import anyio

from feltdb_async import ArrayUnion, FeltDBError, Increment, open_db

ACCOUNT_IDS = [f"account-{index}" for index in range(6)]
INITIAL_BALANCE = 100

TASK_COUNT = 6
DELAYS = [0, 0, 0.001, 0.004]
GROUP_COUNT = 3
LISTS_PER_GROUP = 3
# All processes move to new lists this often, which keeps the lists short and makes inserts race with queries.
GENERATION_NS = 100_000_000


async def initialize_store(db):
    await db.collection("lists").create_index("group")
    async with db.transaction() as tx:
        for account_id in ACCOUNT_IDS:
            tx.put("accounts", account_id, {"balance": INITIAL_BALANCE})


async def read_final_state(db):
    await db.verify()
    return {
        name: {record.id: record.value async for record in db.collection(name).iterate()}
        for name in ("lists", "accounts", "ledger")
    }


def get_list_ids(group):
    return [f"{group}/{index}" for index in range(LISTS_PER_GROUP)]


def get_group(list_id):
    return int(list_id.partition("/")[0])


def create_append_changes(list_id, transaction_id):
    return {"group": get_group(list_id), "tags": [{"group": get_group(list_id)}], "items": ArrayUnion(transaction_id)}


class Workload:
    def __init__(self, db, name, log_event, get_generation=lambda: time.monotonic_ns() // GENERATION_NS):
        self._db, self._log_event, self._get_generation = db, log_event, get_generation
        self._random = random.Random(name)
        self._ids = (f"{name}-{number}" for number in count())

    async def run(self, transactions_per_task=None):
        async def run_task():
            for _ in count() if transactions_per_task is None else range(transactions_per_task):
                await self._run_transaction()

        async with anyio.create_task_group() as tasks:
            for _ in range(TASK_COUNT):
                tasks.start_soon(run_task)

    async def _run_transaction(self):
        planners = [self._plan_append, self._plan_plain_append, self._plan_transfer, self._plan_audit]
        transaction_id = next(self._ids)
        (plan,) = self._random.choices(planners, weights=[10, 3, 4, 1])
        intent, execute = plan(transaction_id)
        self._log_event({"id": transaction_id, "start_ns": time.monotonic_ns(), **intent})
        timeout = self._random.uniform(0, 0.005) if self._random.random() < 0.1 else None
        with anyio.move_on_after(timeout):
            try:
                result = {"status": "committed", **await execute()}
            except FeltDBError as error:
                result = {"status": "aborted" if error.committed is False else "unknown", "error": error.code}
            self._log_event({"id": transaction_id, "end_ns": time.monotonic_ns(), **result})
            return
        self._log_event({"id": transaction_id, "error": "cancelled"})

    def _choose_group(self):
        return self._get_generation() * GROUP_COUNT + self._random.randrange(GROUP_COUNT)

    def _choose_list_ids(self, max_count):
        list_count = self._random.randint(0, max_count)
        return sorted({self._random.choice(get_list_ids(self._choose_group())) for _ in range(list_count)})

    def _plan_append(self, transaction_id):
        read_ids, appended_ids, group = self._choose_list_ids(2), self._choose_list_ids(2), self._choose_group()
        where = self._random.choice(
            [None, None, {"group": group}, {"tags.group": group}, [("group", ">=", group), ("group", "<", group + 1)]]
        )
        delay = self._random.choice(DELAYS)

        async def read_and_append(tx):
            reads = {}
            if where is not None:
                reads = {list_id: [] for list_id in get_list_ids(group)}
                reads |= {record.id: record.value["items"] async for record in tx.iterate("lists", where)}
            for list_id in read_ids:
                record = await tx.get("lists", list_id)
                reads[list_id] = record.value["items"] if record else []
            await anyio.sleep(delay)
            for list_id in appended_ids:
                changes = create_append_changes(list_id, transaction_id)
                if list_id in reads:
                    tx.put("lists", list_id, changes | {"items": [*reads[list_id], transaction_id]})
                else:
                    tx.upsert("lists", list_id, changes)
            return {"reads": reads}

        return {"appends": appended_ids}, partial(self._db.transact, read_and_append)

    def _plan_plain_append(self, transaction_id):
        appended_ids = self._choose_list_ids(2)

        async def append():
            async with self._db.transaction() as tx:
                for list_id in appended_ids:
                    tx.upsert("lists", list_id, create_append_changes(list_id, transaction_id))
            return {}

        return {"appends": appended_ids}, append

    def _plan_transfer(self, transaction_id):
        source_id, target_id = self._random.sample(ACCOUNT_IDS, 2)
        amount, delay = self._random.randint(1, INITIAL_BALANCE), self._random.choice(DELAYS)

        async def transfer(tx):
            balance = (await tx.get("accounts", source_id)).value["balance"]
            if balance < amount:
                return {}
            await anyio.sleep(delay)
            tx.put("accounts", source_id, {"balance": balance - amount})
            tx.update("accounts", target_id, {"balance": Increment(amount)})
            tx.insert("ledger", transaction_id, {"source": source_id, "target": target_id, "amount": amount})
            return {"is_transferred": True}

        return {}, partial(self._db.transact, transfer)

    def _plan_audit(self, transaction_id):
        async def audit(tx):
            return {"balances": [(await tx.get("accounts", id)).value["balance"] for id in ACCOUNT_IDS]}

        return {}, partial(self._db.transact, audit)


async def main(target, log_path, name):
    with open(log_path, "ab", buffering=0) as log:
        async with open_db(target, access="shared") as db:
            await Workload(db, name, lambda event: log.write(json.dumps(event).encode() + b"\n")).run()


if __name__ == "__main__":
    anyio.run(main, *sys.argv[2:], backend=sys.argv[1])
