"""Mixed load with churn, to check that resource use stays bounded: `python -m benchmarks.endurance File 600`.

Records are overwritten, sessions expire, jobs pass through a queue, and feeds and snapshots open and close. Each
task pauses between its operations, so that the latency is the store's and not a queue's.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import anyio
import psutil

from benchmarks.engines.feltdb import BACKENDS
from benchmarks.records import make_record, make_record_id
from benchmarks.report import format_table
from feltdb_async import Database, Increment, ReadingTransaction, open_db
from feltdb_async.work import Queue

RECORD_COUNT = 20_000
SAMPLE_COUNT = 10


class Churn:
    def __init__(self, db: Database) -> None:
        self.db = db
        self.records = db.collection("records")
        self.queue = Queue(db, "jobs", keep_finished=5)
        self.latencies: list[float] = []

    async def overwrite(self) -> None:
        id = make_record_id(random.randrange(RECORD_COUNT))
        await self.records.put(id, {**make_record(id), "quantity": random.randrange(1000)})

    async def read(self) -> None:
        await self.records.get(make_record_id(random.randrange(RECORD_COUNT)))
        await self.records.query([("quantity", ">=", random.randrange(1000))], order_by="quantity", limit=10)

    async def start_session(self) -> None:
        await self.db.collection("sessions").add(make_record("session"), ttl=5)

    async def do_job(self) -> None:
        await self.queue.enqueue(make_record("job"))
        if job := await self.queue.claim():
            await job.complete()

    async def transact(self) -> None:
        async def count(tx: ReadingTransaction) -> None:
            await tx.get("counters", id := str(random.randrange(4)))
            tx.upsert("counters", id, {"n": Increment(1)})

        await self.db.transact(count)

    async def watch(self) -> None:
        async with self.db.snapshot(), self.db.watch("now") as feed:
            with anyio.move_on_after(random.random()):
                async for _ in feed:
                    pass

    async def repeat(self, operation: Callable[[], Awaitable[None]], pause: float, timed: bool = True) -> None:
        while True:
            started = time.perf_counter()
            await operation()
            if timed:
                self.latencies.append(time.perf_counter() - started)
            await anyio.sleep(pause * 2 * random.random())


async def run(engine: str, seconds: float, directory: Path) -> None:
    process, rows = psutil.Process(), []
    async with open_db(BACKENDS[engine](directory / "store")) as db, anyio.create_task_group() as tasks:
        churn = Churn(db)
        await churn.records.create_index("quantity")
        for operation in [churn.overwrite] * 12 + [churn.read, churn.start_session, churn.do_job, churn.transact] * 2:
            tasks.start_soon(churn.repeat, operation, 0.015)
        tasks.start_soon(churn.repeat, churn.watch, 1, False)
        for sample in range(1, SAMPLE_COUNT + 1):
            await anyio.sleep(seconds / SAMPLE_COUNT)
            latencies, churn.latencies = churn.latencies, []
            percentiles = statistics.quantiles(latencies, n=100)
            sizes = process.memory_info().rss, await db.size() or 0
            rows.append(
                [f"{sample * seconds / SAMPLE_COUNT:.0f}", f"{len(latencies) * SAMPLE_COUNT / seconds:,.0f}"]
                + [f"{size / 2**20:.0f}" for size in sizes]
                + [str(len(process.open_files())), f"{percentiles[49] * 1000:.1f}", f"{percentiles[98] * 1000:.1f}"]
            )
        tasks.cancel_scope.cancel()
    print(
        format_table(
            ["Seconds", "Operations a second", "RAM, MiB", "Disk, MiB", "Open files", "p50, ms", "p99, ms"], rows
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.endurance", description=__doc__)
    parser.add_argument("engine", choices=BACKENDS)
    parser.add_argument("seconds", type=float, nargs="?", default=600)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=".") as directory:
        anyio.run(run, options.engine, options.seconds, Path(directory))


if __name__ == "__main__":
    main()
