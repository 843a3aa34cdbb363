"""Reads by id, in a shuffled order, from a store that fits in every engine's cache."""

import itertools
import random

from benchmarks.driver import TASK_COUNT, WrongResultError, measure_warm_rate
from benchmarks.engines import open_engine
from benchmarks.records import make_record, make_record_id
from benchmarks.workload import Measurement, Target, Trial, Workload

RECORD_COUNT = 20_000


async def measure(trial: Trial) -> Measurement:
    ids = [make_record_id(number) for number in range(RECORD_COUNT)]
    shuffled = itertools.cycle(random.Random(0).sample(ids, RECORD_COUNT))

    async with open_engine(trial.engine, trial.directory) as store:

        async def read() -> None:
            id = next(shuffled)
            value = await store.get(id)
            if value is None or value["order"] != id:
                raise WrongResultError(f"{trial.engine} returned {value!r} for {id}")

        await store.load({id: make_record(id) for id in ids})
        return Measurement(await measure_warm_rate(read, TASK_COUNT, trial))


WORKLOAD = Workload(
    title=f"{TASK_COUNT} tasks, point reads",
    measure=measure,
    targets={"File": Target(minimum=6, goal=10), "SQLiteWAL": Target(minimum=2.5, goal=4)},
)
