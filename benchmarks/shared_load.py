"""One writer of a shared store.

Usage: python -m benchmarks.shared_load ENGINE LOOP SECONDS DIRECTORY PROCESS_INDEX PROCESSES
"""

import sys
from itertools import count
from pathlib import Path

import anyio

from benchmarks.driver import TASK_COUNT, WrongResultError, measure_rate
from benchmarks.engines import open_engine
from benchmarks.records import make_record, make_record_id
from benchmarks.workload import Trial


async def wait_at_barrier(report: object) -> None:
    """Print `report`, and wait for the parent, which replies once every process has reported."""
    await anyio.to_thread.run_sync(input, f"{report}\n")


async def write(trial: Trial, process_index: int, processes: int) -> None:
    numbers, ids = count(process_index, processes), []

    async def put() -> None:
        ids.append(id := make_record_id(next(numbers)))
        await store.put(id, make_record(id))

    async with open_engine(trial.engine, trial.directory, shared=True) as store:
        await wait_at_barrier("opened")
        await measure_rate(put, TASK_COUNT // processes, trial.warm_up_seconds)
        # A process that was starved of the lock would otherwise start late, and be timed with the store to itself.
        await wait_at_barrier("warm")
        await wait_at_barrier(float(await measure_rate(put, TASK_COUNT // processes, trial.seconds)))
    async with open_engine(trial.engine, trial.directory, shared=True) as store:
        for id in ids:
            if (actual := await store.get(id)) != make_record(id):
                raise WrongResultError(f"{trial.engine} acknowledged {id}, but after a reopen it is {actual!r}")


if __name__ == "__main__":
    engine, loop, seconds, directory, process_index, processes = sys.argv[1:]
    anyio.run(
        write, Trial(engine, Path(directory), float(seconds), loop), int(process_index), int(processes), backend=loop
    )
