"""Six mixes after the core workloads of the Yahoo! Cloud Serving Benchmark (Cooper et al., 2010).

The shares and key distributions are YCSB's. The records are our own, and an update replaces a whole one.
"""

import random
from collections import defaultdict
from functools import partial
from itertools import count, cycle

from benchmarks.driver import TASK_COUNT, WrongResultError, measure_warm_rate
from benchmarks.engines import PEERS, open_engine
from benchmarks.engines.base import Store
from benchmarks.records import make_record, make_record_id
from benchmarks.workload import Measurement, Trial, Workload

RECORD_COUNT = 20_000
ZIPF_EXPONENT = 0.99
MAX_SCAN_LENGTH = 100
STEP_COUNT = 100_000  # Drawn before the clock starts, and repeated if an engine exhausts them.
FIRST_QUANTITY = make_record("")["quantity"]


class Client:
    """The operations of the mixes. Each takes a rank, where 0 is the most popular record."""

    def __init__(self, engine: str, store: Store) -> None:
        self.engine = engine
        self.store = store
        generator = random.Random(0)
        self.ids = [
            make_record_id(number) for number in range(RECORD_COUNT)
        ]  # Inserts join when they are acknowledged.
        self.by_rank = generator.sample(
            range(RECORD_COUNT), RECORD_COUNT
        )  # So that popular records are not neighbours.
        self.lengths = cycle(generator.choices(range(1, MAX_SCAN_LENGTH + 1), k=STEP_COUNT))
        self.unused_numbers = count(RECORD_COUNT)
        # What each written record may hold. Of writes that overlap, any may be the last.
        self.quantities: dict[str, set[int]] = defaultdict(lambda: {FIRST_QUANTITY})

    async def read(self, rank: int) -> None:
        await self._read(self.ids[self.by_rank[rank]])

    async def read_latest(self, rank: int) -> None:
        await self._read(self.ids[-1 - rank])

    async def update(self, rank: int) -> None:
        id, quantity = self.ids[self.by_rank[rank]], next(self.unused_numbers)
        replaced = self.quantities[id].copy()
        await self.store.put(id, make_record(id) | {"quantity": quantity})
        self.quantities[id] = self.quantities[id] - replaced | {quantity}

    async def insert(self, _rank: int) -> None:
        id = make_record_id(next(self.unused_numbers))
        await self.store.put(id, make_record(id))
        self.ids.append(id)
        self.quantities[id] = {FIRST_QUANTITY}

    async def scan(self, rank: int) -> None:
        start, limit = self.by_rank[rank], next(self.lengths)
        actual = [value["order"] for value in await self.store.scan(self.ids[start], limit)]
        loaded = self.ids[start : min(start + limit, RECORD_COUNT)]  # Beyond these, inserts are under way.
        if actual[: len(loaded)] != loaded or len(actual) > limit:
            raise WrongResultError(f"{self.engine} returned {actual} for a scan of {limit} from {loaded[0]}")

    async def increment(self, rank: int) -> None:
        id = self.ids[self.by_rank[rank]]
        await self.store.increment(id)
        self.quantities[id] = {self.quantities[id].pop() + 1}

    async def check(self, reopened: Store) -> None:
        for id, quantities in self.quantities.items():
            actual = await reopened.get(id)
            if not any(actual == make_record(id) | {"quantity": quantity} for quantity in quantities):
                raise WrongResultError(f"{self.engine} lost a write to {id}: after a reopen it is {actual!r}")

    async def _read(self, id: str) -> None:
        value = await self.store.get(id)
        if value is None or value["order"] != id:
            raise WrongResultError(f"{self.engine} returned {value!r} for {id}")


async def measure(trial: Trial, percents: dict[str, int]) -> Measurement:
    generator = random.Random(1)
    ranks = generator.choices(
        range(RECORD_COUNT), [rank**-ZIPF_EXPONENT for rank in range(1, RECORD_COUNT + 1)], k=STEP_COUNT
    )

    async with open_engine(trial.engine, trial.directory) as store:
        client = Client(trial.engine, store)
        operations = generator.choices(
            [getattr(client, name) for name in percents], list(percents.values()), k=STEP_COUNT
        )
        next_operation, next_rank = cycle(operations).__next__, cycle(ranks).__next__
        await store.load({id: make_record(id) for id in client.ids})
        per_second = await measure_warm_rate(lambda: next_operation()(next_rank()), TASK_COUNT, trial)
    async with open_engine(trial.engine, trial.directory) as store:
        await client.check(store)
    return Measurement(per_second)


def make_workload(letter: str, peers: tuple[str, ...] = PEERS, **percents: int) -> Workload:
    shares = ", ".join(f"{percent}% {name.replace('_', ' ')}" for name, percent in percents.items())
    return Workload(
        title=f"YCSB {letter}: {shares}",
        measure=partial(measure, percents=percents),
        targets={"File": None, "SQLiteWAL": None},
        peers=peers,
    )


WORKLOADS = {
    "ycsb-a": make_workload("A", read=50, update=50),
    "ycsb-b": make_workload("B", read=95, update=5),
    "ycsb-c": make_workload("C", read=100),
    "ycsb-d": make_workload("D", read_latest=95, insert=5),
    "ycsb-e": make_workload("E", peers=tuple(peer for peer in PEERS if peer != "diskcache"), scan=95, insert=5),
    "ycsb-f": make_workload("F", read=50, increment=50),
}
