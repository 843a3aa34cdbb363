"""Forks while a snapshot is open, which would not survive the loss of its connection. Usage: ... URL"""

import os
import sys
import warnings

import anyio
from anyio.from_thread import start_blocking_portal

from feltdb_async import FeltDBError, open_db

url = sys.argv[1]
warnings.filterwarnings("ignore", "This process .* is multi-threaded")


async def read_number(source):
    return (await source.collection("things").get("a")).value["n"]


async def run_child():
    try:
        await read_number(db)
    except FeltDBError as error:
        print("child:", error.code)
    await db.close()
    async with open_db(url) as own:
        print("child's own handle:", await read_number(own), flush=True)
        await own.collection("things").put("a", {"n": 2})


with start_blocking_portal() as portal, portal.wrap_async_context_manager(open_db(url)) as db:
    portal.call(db.collection("things").put, "a", {"n": 1})
    with portal.wrap_async_context_manager(db.snapshot()) as snapshot:
        if (pid := os.fork()) == 0:
            anyio.run(run_child)
            os._exit(0)
        os.waitpid(pid, 0)
        print("snapshot:", portal.call(read_number, snapshot))
    portal.call(db.collection("things").put, "a", {"n": 3})
    print("parent:", portal.call(read_number, db))
