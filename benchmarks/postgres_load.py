"""One writing process: `python -m benchmarks.postgres_load ENGINE LOOP SECONDS URL INDEX PROCESS_COUNT IS_POOLED`."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import count
from pathlib import Path
from typing import Any

import anyio

from benchmarks.driver import TASK_COUNT, WrongResultError, measure_warm_rate
from benchmarks.records import make_record, make_record_id
from benchmarks.workload import Trial

# Of the peer, over all its processes: one for each task.
CONNECTIONS = 64


@asynccontextmanager
async def open_engine(engine: str, url: str, process_count: int, is_pooled: bool) -> AsyncIterator[Any]:
    if engine == "psycopg":
        from benchmarks.engines.psycopg import open_store

        async with open_store(url, CONNECTIONS // process_count, is_pooled) as store:
            yield store
    else:
        from benchmarks.engines.feltdb import FeltStore
        from feltdb_async import open_db

        async with open_db(url) as db:
            yield FeltStore(db)


async def write(trial: Trial, url: str, index: int, process_count: int, is_pooled: bool) -> None:
    """One process's part. It starts, and later checks, when its parent says so."""
    numbers, ids = count(index, process_count), []

    async def put() -> None:
        ids.append(id := make_record_id(next(numbers)))
        await store.put(id, make_record(id))

    async def check() -> None:
        while ids:
            if (found := await store.get(id := ids.pop())) != make_record(id):
                raise WrongResultError(f"{trial.engine} acknowledged {id}, but after a reopen it is {found!r}")

    async with open_engine(trial.engine, url, process_count, is_pooled) as store:
        await anyio.to_thread.run_sync(input, "ready\n")
        per_second = await measure_warm_rate(put, TASK_COUNT // process_count, trial)
    input(f"{per_second}\n")
    async with open_engine(trial.engine, url, process_count, is_pooled) as store, anyio.create_task_group() as group:
        for _ in range(TASK_COUNT):
            group.start_soon(check)


if __name__ == "__main__":
    engine, loop, seconds, url, index, process_count, is_pooled = sys.argv[1:]
    trial = Trial(engine, Path(), float(seconds))
    anyio.run(write, trial, url, int(index), int(process_count), is_pooled == "1", backend=loop)
