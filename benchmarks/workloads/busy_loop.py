"""Writers beside a task that computes: how much of its rate a store keeps when the GIL is seldom free."""

from time import perf_counter

import anyio
import anyio.lowlevel

from benchmarks.driver import TASK_COUNT, Writer, check_written, measure_rate, measure_warm_rate
from benchmarks.engines import open_engine
from benchmarks.workload import Measurement, Target, Trial, Workload

SLICE_SECONDS = 0.001


async def compute(seconds: float) -> None:
    deadline = perf_counter() + seconds
    while (now := perf_counter()) < deadline:
        while perf_counter() < now + SLICE_SECONDS:
            pass
        await anyio.lowlevel.checkpoint()


async def measure(trial: Trial) -> Measurement:
    async with open_engine(trial.engine, trial.directory) as store:
        writer = Writer(store)
        idle = await measure_warm_rate(writer.write, TASK_COUNT, trial)
        async with anyio.create_task_group() as group:
            group.start_soon(compute, trial.seconds)
            busy = await measure_rate(writer.write, TASK_COUNT, trial.seconds)
    await check_written(trial, writer.count)
    return Measurement(busy / idle, f"{busy:,.0f} of {idle:,.0f} per second")


WORKLOAD = Workload(
    title=f"{TASK_COUNT} writers beside a busy task, share of their idle rate",
    measure=measure,
    targets={"File": Target(minimum=0.15, goal=0.4), "SQLiteWAL": Target(minimum=0.15, goal=0.4)},
    is_share=True,
)
