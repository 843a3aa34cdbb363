"""Runs one action on the collection "users" of a shared store. Usage: contract_worker.py TARGET write|apply|die"""

import os
import sys

import anyio

from feltdb_async import CollectionContract, Contract, FieldContract, Increment, open_db

CONTRACT = Contract(1, {"users": CollectionContract({"n": FieldContract(int, unique=True)})})


async def main(target, action):
    async with open_db(target, access="shared") as db, anyio.create_task_group() as tasks:
        if action == "write":
            for _ in range(40):
                await db.collection("users").upsert("counter", {"n": Increment(1)})
            return
        tasks.start_soon(db.apply_contract, CONTRACT)
        if action == "die":
            # Each of these waits behind at most one step of the check.
            for _ in range(3):
                await db.collection("other").put("a", {})
            os._exit(9)


anyio.run(main, *sys.argv[1:])
