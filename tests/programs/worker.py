"""Executes one JSON command per line, and prints its result. Usage: worker.py LOOP"""

import json
import os
import sys

import anyio

from feltdb_async import FeltDBError, Increment, open_db


class Commands:
    async def open(self, target, access):
        self.db = await open_db(target, access=access)
        return self.db.deployment.store_id

    async def close(self):
        await self.db.close()

    async def get(self, id):
        record = await self.db.collection("things").get(id)
        return record and record.value

    async def count(self, id, transaction_id=None):
        tx = self.db.transaction(transaction_id=transaction_id)
        tx.upsert("things", id, {"n": Increment(1)})
        return "duplicate" if (await tx.commit()).duplicate else "applied"

    async def claim(self, version):
        async with self.db.transaction() as tx:
            tx.put("things", "seat", {"pid": os.getpid()}, expected_version=version)
            tx.upsert("things", "claims", {"n": Increment(1)})
        return "won"


async def main():
    commands = Commands()
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            result = await getattr(commands, name)(*arguments)
        except FeltDBError as error:
            result = error.code
        print(json.dumps(result), flush=True)


anyio.run(main, backend=sys.argv[1])
