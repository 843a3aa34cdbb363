"""Calls a store from concurrent tasks for a fixed time, and verifies the stored records."""

from array import array
from collections.abc import Awaitable, Callable
from time import perf_counter

import anyio

from benchmarks.engines import open_engine
from benchmarks.engines.base import Store
from benchmarks.records import make_record, make_record_id
from benchmarks.workload import Measurement, Trial

TASK_COUNT = 64


class WrongResultError(Exception):
    """An engine lost or changed a record, so its measurement is invalid."""


async def time_calls(operation: Callable[[], Awaitable[None]], tasks: int, seconds: float) -> array[float]:
    """Return each call's latency in seconds, including each task's last call, which ends after the deadline.

    One clock read ends a call, checks the deadline and starts the next call. Recording a latency therefore costs
    a subtraction and an append, and allocates no object that the garbage collector tracks.
    """
    latencies = array("d")
    deadline = perf_counter() + seconds

    async def repeat() -> None:
        started = perf_counter()
        while True:
            await operation()
            ended = perf_counter()
            latencies.append(ended - started)
            if ended > deadline:
                return
            started = ended

    async with anyio.create_task_group() as group:
        for _ in range(tasks):
            group.start_soon(repeat)
    return latencies


async def measure_rate(operation: Callable[[], Awaitable[None]], tasks: int, seconds: float) -> float:
    """Operations per second. One that is still running at the deadline finishes, but does not count."""
    return (len(await time_calls(operation, tasks, seconds)) - tasks) / seconds


async def measure_warm_rate(operation: Callable[[], Awaitable[None]], tasks: int, trial: Trial) -> float:
    """Return the operations per second after a warm-up, and store the latencies in `trial.latencies`."""
    await time_calls(operation, tasks, trial.warm_up_seconds)
    trial.latencies[:] = await time_calls(operation, tasks, trial.seconds)
    return (len(trial.latencies) - tasks) / trial.seconds


def measure_blocking_rate(operation: Callable[[], None], trial: Trial) -> float:
    """`measure_warm_rate` for a plain function, with no await between its calls."""
    latencies = trial.latencies
    for seconds in trial.warm_up_seconds, trial.seconds:
        del latencies[:]
        started = perf_counter()
        deadline = started + seconds
        while started <= deadline:
            operation()
            ended = perf_counter()
            latencies.append(ended - started)
            started = ended
    return (len(latencies) - 1) / trial.seconds


class Writer:
    """Commits records 0, 1, 2 and so on, one per call."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.count = 0

    async def write(self) -> None:
        id = make_record_id(self.count)
        self.count += 1
        await self.store.put(id, make_record(id))


async def measure_writes(trial: Trial, tasks: int) -> Measurement:
    async with open_engine(trial.engine, trial.directory) as store:
        writer = Writer(store)
        per_second = await measure_warm_rate(writer.write, tasks, trial)
    await check_written(trial, writer.count)
    return Measurement(per_second)


async def check_written(trial: Trial, count: int) -> None:
    """Reopen the store, and compare each of the first `count` records with what was sent."""
    ids = map(make_record_id, range(count))

    async def check(store: Store) -> None:
        for id in ids:
            if (actual := await store.get(id)) != make_record(id):
                raise WrongResultError(f"{trial.engine} acknowledged {id}, but after a reopen it is {actual!r}")

    async with open_engine(trial.engine, trial.directory) as store, anyio.create_task_group() as group:
        for _ in range(TASK_COUNT):
            group.start_soon(check, store)
