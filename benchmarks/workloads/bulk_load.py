"""One task loads 34,006 cities into an empty, indexed store. The time is that of the whole load."""

from dataclasses import replace
from functools import partial
from time import perf_counter

from benchmarks.driver import WrongResultError
from benchmarks.engines.cities import INDEXING_PEERS, load_cities, open_cities
from benchmarks.workload import Measurement, Target, Trial, Workload

BATCH_SIZE = 1000


async def measure(trial: Trial, with_orjson: bool = False) -> Measurement:
    cities = list(load_cities().items())
    batches = [dict(cities[start : start + BATCH_SIZE]) for start in range(0, len(cities), BATCH_SIZE)]
    async with open_cities(trial, with_orjson) as store:
        started = perf_counter()
        for batch in batches:
            await store.load(batch)
        seconds = perf_counter() - started
    async with open_cities(trial) as store:
        if await store.count() != len(cities):
            raise WrongResultError(f"{trial.engine} lost cities")
    return Measurement(len(cities) / seconds)


WORKLOAD = Workload(
    title=f"Bulk load with one index, {BATCH_SIZE:,} per transaction",
    measure=measure,
    targets={"File": Target(minimum=0.7, goal=1.2), "SQLiteWAL": Target(minimum=0.4, goal=0.8)},
    peers=INDEXING_PEERS,
)
WITH_ORJSON = replace(
    WORKLOAD,
    title="The same load, with orjson for the peers",
    measure=partial(measure, with_orjson=True),
    targets=dict.fromkeys(WORKLOAD.targets),
)
