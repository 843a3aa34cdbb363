"""Writes cities until it is killed, and prints each commit. Usage: write_cities.py LOOP TARGET ACCESS FILE"""

import json
import os
import sys
from pathlib import Path

import anyio

from feltdb_async import Increment, make_id, open_db

TASKS = 64
ACKNOWLEDGEMENT_BYTES = 64


async def write_cities(db, cities, on_commit):
    """One transaction per city: the city, and its share of its country's totals."""
    remaining_cities = iter(cities.items())

    async def write():
        for id, city in remaining_cities:
            async with db.transaction(transaction_id=make_id("city", id)) as tx:
                tx.insert("cities", id, city)
                totals = {"cities": Increment(1), "population": Increment(city["population"])}
                tx.upsert("countries", city["countrycode"], totals)
            on_commit(id, tx.result.duplicate)

    async with anyio.create_task_group() as tasks:
        for _ in range(TASKS):
            tasks.start_soon(write)


def print_acknowledgement(id, duplicate):
    os.write(1, f"{id} {duplicate}".ljust(ACKNOWLEDGEMENT_BYTES - 1).encode() + b"\n")


async def main(target, access, file):
    db = await open_db(target, access=access)
    await write_cities(db, json.loads(Path(file).read_text()), print_acknowledgement)
    await anyio.sleep_forever()


if __name__ == "__main__":
    anyio.run(main, *sys.argv[2:], backend=sys.argv[1])
