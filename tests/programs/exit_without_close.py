"""Writes, and exits without closing its store. Usage: exit_without_close.py LOOP TARGET ACCESS ENDING"""

import itertools
import signal
import sys

import anyio

from feltdb_async import open_db

loop, target, access, ending = sys.argv[1:]
handles = []


async def main():
    db = await open_db(target, access=access)
    handles.append(db)
    for n in itertools.count() if ending == "interrupt" else range(3):
        await db.collection("things").put(str(n), {})
        print(n, flush=True)
    if ending == "raise":
        raise ZeroDivisionError


# A process started in the background inherits an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
anyio.run(main, backend=loop)
