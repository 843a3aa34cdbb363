"""The 20 largest cities of a country, from an index over 34,006."""

import itertools
import random
from collections import defaultdict
from dataclasses import replace
from functools import partial

from benchmarks.driver import TASK_COUNT, WrongResultError, measure_warm_rate
from benchmarks.engines.cities import INDEXING_PEERS, PAGE_SIZE, load_cities, open_cities
from benchmarks.workload import Measurement, Target, Trial, Workload


async def measure(trial: Trial, tasks: int, with_orjson: bool = False) -> Measurement:
    cities, populations = load_cities(), defaultdict(list)
    for city in cities.values():
        populations[city["countrycode"]].append(city["population"])
    expected = {
        code: sorted(sizes, reverse=True)[:PAGE_SIZE] for code, sizes in populations.items() if len(sizes) >= PAGE_SIZE
    }
    countries = itertools.cycle(random.Random(0).sample(sorted(expected), len(expected)))

    async with open_cities(trial, with_orjson) as store:

        async def read() -> None:
            country = next(countries)
            if [city["population"] for city in await store.query_largest(country)] != expected[country]:
                raise WrongResultError(f"{trial.engine} gave a wrong page for {country}")

        await store.load(cities)
        del cities
        return Measurement(await measure_warm_rate(read, tasks, trial))


WORKLOAD = Workload(
    title=f"Indexed page of {PAGE_SIZE} cities",
    measure=partial(measure, tasks=1),
    targets={"File": Target(minimum=1.5, goal=3), "SQLiteWAL": Target(minimum=1, goal=2)},
    peers=INDEXING_PEERS,
)
# Here the peers overlap their SQL with the decoding, on a second core. No target is set for it.
CONCURRENT = replace(
    WORKLOAD,
    title=f"The same page, {TASK_COUNT} tasks",
    measure=partial(measure, tasks=TASK_COUNT),
    targets=dict.fromkeys(WORKLOAD.targets),
)
WITH_ORJSON = replace(
    CONCURRENT, title="The same page, with orjson for the peers", measure=partial(measure, tasks=1, with_orjson=True)
)
