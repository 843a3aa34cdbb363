"""Forks with a store open, as a preloading web server does. Usage: forks.py LOOP TARGET"""

import os
import queue
import sys
import threading
import warnings

import anyio
from anyio.from_thread import BlockingPortal

from feltdb_async import FeltDBError, open_db

loop, target = sys.argv[1:]
warnings.filterwarnings("ignore", "This process .* is multi-threaded")


async def serve(portals):
    async with BlockingPortal() as portal:
        portals.put(portal)
        await portal.sleep_until_stopped()


async def open_exclusive():
    return await open_db(target, access="exclusive")


def report(label, run, *call):
    try:
        run(*call)
    except FeltDBError as error:
        print(label, error.code, flush=True)
    else:
        print(label, "ok", flush=True)


def run_in_child(*call):
    anyio.run(*call, backend=loop)


portals = queue.Queue()
threading.Thread(target=lambda: anyio.run(serve, portals, backend=loop), daemon=True).start()
portal = portals.get()
db = portal.call(open_exclusive)
things = db.collection("things")
portal.call(things.put, "before", {})

if (child := os.fork()) == 0:
    report("child reads:", run_in_child, things.get, "before")
    report("child writes:", run_in_child, things.put, "child", {})
    report("child closes:", run_in_child, db.close)
    sys.exit()
print("child exits:", os.waitpid(child, 0)[1], flush=True)
report("second opener:", portal.call, open_exclusive)
report("parent writes:", portal.call, things.put, "after", {})

parent_alive, parent_end = os.pipe()
if os.fork() == 0:
    os.close(parent_end)
    os.read(parent_alive, 1)
    os._exit(0)
portal.call(db.close)
report("reopen beside a live child:", portal.call, open_exclusive)
