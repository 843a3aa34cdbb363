"""Increments one counter with `transact`. Usage: contender.py LOOP TARGET count|slow|stall"""

import json
import sys

import anyio

from feltdb_async import Increment, open_db


async def increment_counter(tx, delay=0):
    record = await tx.get("counters", "c")
    n = record.value["n"] + 1 if record else 1
    await anyio.sleep(delay)
    tx.put("counters", "c", {"n": n})
    return n


async def count(db, tasks=16, delay=0):
    """Increment the counter from `tasks` tasks, and print the values that the transactions returned."""
    counter_values = []

    async def increment_repeatedly():
        for _ in range(4):
            counter_values.append(await db.transact(lambda tx: increment_counter(tx, delay)))

    async with anyio.create_task_group() as group:
        for _ in range(tasks):
            group.start_soon(increment_repeatedly)
    print(json.dumps(counter_values), flush=True)


async def stall(db):
    """Cause conflicts until the transaction holds a reservation, then print "stalled" and hang."""
    pending_conflicts = [1, 2]

    async def conflict_then_hang(tx):
        await increment_counter(tx)
        if not pending_conflicts:
            print("stalled", flush=True)
            await anyio.sleep_forever()
        pending_conflicts.pop()
        await db.collection("counters").upsert("c", {"n": Increment(1)})

    await db.transact(conflict_then_hang)


async def main(target, mode):
    async with open_db(target, access="shared") as db:
        print("ready", flush=True)
        sys.stdin.readline()
        await {"count": count, "slow": lambda db: count(db, tasks=1, delay=0.03), "stall": stall}[mode](db)


anyio.run(main, *sys.argv[2:], backend=sys.argv[1])
