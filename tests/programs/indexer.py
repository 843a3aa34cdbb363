"""Works on the field "n" of "things" once a line arrives. Usage: indexer.py TARGET ACCESS build|stall|churn"""

import itertools
import sys
import time

import anyio

from feltdb_async import open_db
from feltdb_async.core.maintenance import index_build


def stall_third_build_step():
    step_numbers, build_index = itertools.count(1), index_build.build_index

    def build_or_stall(*arguments):
        if next(step_numbers) == 3:
            print("stalled", flush=True)
            time.sleep(600)
        return build_index(*arguments)

    index_build.build_index = build_or_stall


async def main(target, access, job):
    async with open_db(target, access=access) as db:
        things = db.collection("things")
        print("open", flush=True)
        sys.stdin.readline()
        if job == "churn":
            for n in itertools.count():
                await things.put(f"{n * 389 % 3000:05}", {"n": -n - 1})
                await things.delete(f"{n * 577 % 3000:05}", missing_ok=True)
                if n == 0:
                    print("churning", flush=True)
                if await things.indexes():
                    return
        if job == "stall":
            stall_third_build_step()
        print((await things.create_index("n", unique=True)).unique, flush=True)


anyio.run(main, *sys.argv[1:])
