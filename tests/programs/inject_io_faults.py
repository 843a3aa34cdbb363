"""Fails one commit in each of many SQLiteWAL stores, at a later call each time, and ends without closing them.

Needs faults.c preloaded. Usage: inject_io_faults.py LOOP DIRECTORY FAILING_CALLS
"""

import json
import os
import sys
from itertools import count

import anyio

from feltdb_async import FeltDBError, Increment, open_db


async def pay(db):
    tx = db.transaction(transaction_id="pay")
    tx.upsert("things", "total", {"n": Increment(1)})
    tx.put("things", "note", {"text": "x" * 9000})
    return await tx.commit()


async def get_outcome(write):
    try:
        await write
    except FeltDBError as error:
        return [error.code, error.committed]
    return ["ok", True]


async def main(directory, failing_calls):
    os.environ |= {"FAIL_SUFFIX": "-wal", "BREAK_FOR": failing_calls}
    for call in count(1):
        target = f"sqlite:///{directory}/{call}.db"
        db = await open_db(target)
        await db.collection("things").put("total", {"n": 0})
        os.environ["BREAK_AT"] = str(call)
        code, committed = await get_outcome(pay(db))
        del os.environ["BREAK_AT"]
        # After a definite failure, another commit would overwrite the data that crash recovery must ignore.
        retry_code = (await get_outcome(pay(db)))[0] if committed == "unknown" else None
        print(json.dumps([target, code, committed, retry_code]), flush=True)
        if code == "ok":
            os._exit(0)


if __name__ == "__main__":
    anyio.run(main, *sys.argv[2:], backend=sys.argv[1])
