"""Sync over loopback HTTP, durable on both sides, with the server in its own process.

Run it: python -m benchmarks.sync [--backend File|SQLiteWAL] [--rows N] [--rounds N]
"""

import argparse
import asyncio
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from benchmarks.driver import WrongResultError
from benchmarks.records import Value, make_record, make_record_id
from feltdb_async import Database, open_db
from feltdb_async.http import Keys
from feltdb_async.sync import OwnerPolicy, SyncClient, SyncServer, Table

BATCH_SIZE = 1000
TARGET_SHARE = 0.25
MAX_GROWTH = 2.0
SAMPLE_COUNT = 15
TIMED_PUSH_ROW_COUNT = 4000
TABLES = [Table("orders", bucket="customer")]
USER = make_record("")["customer"]
PREFIXES = {"File": "", "SQLiteWAL": "sqlite:///"}


async def sync_server(db: Database) -> SyncServer:
    return await SyncServer.open(db, tables=TABLES, policy=OwnerPolicy("customer"))


@contextmanager
def run_server(target: str) -> Iterator[str]:
    serve = ["serve", target, "--port", "0", "--sync", "benchmarks.sync:sync_server"]
    with subprocess.Popen(
        [sys.executable, "-m", "feltdb_async.cli", *serve], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            assert server.stderr
            yield server.stderr.readline().split()[-1]
        finally:
            server.terminate()


def make_batches(start: int, stop: int) -> list[dict[str, Value]]:
    return [
        {id: make_record(id) for id in map(make_record_id, range(first, min(first + BATCH_SIZE, stop)))}
        for first in range(start, stop, BATCH_SIZE)
    ]


async def time_call(work: Callable[[], Awaitable[object]]) -> float:
    started = perf_counter()
    await work()
    return perf_counter() - started


async def time_bulk_load(target: str, rows: int) -> float:
    loads = make_batches(0, rows)
    async with open_db(target) as db:
        orders = db.collection("orders")
        await orders.create_index("customer")
        started = perf_counter()
        for batch in loads:
            async with db.transaction() as tx:
                for id, value in batch.items():
                    tx.put(orders, id, value)
        return perf_counter() - started


async def fill_outbox(client: SyncClient, start: int, stop: int) -> None:
    """Each write is an outbox entry of its own, as if the app had made them one by one."""
    for batch in make_batches(start, stop):
        await client.mutate(*[{"table": "orders", "pk": id, "op": "insert", "columns": it} for id, it in batch.items()])


async def time_small_pull(writer: SyncClient, reader: SyncClient) -> float:
    """The median of pulls that each bring one changed row."""
    seconds = []
    for number in range(SAMPLE_COUNT):
        await writer.collection("orders").update(make_record_id(0), {"quantity": number + 100})
        await writer.push_once()
        seconds.append(await time_call(reader.pull_once))
        pulled = await reader.collection("orders").get(make_record_id(0))
        if pulled is None or pulled.value["quantity"] != number + 100:
            raise WrongResultError("a pull missed a change")
    return statistics.median(seconds)


async def time_outbox_drain(client: SyncClient) -> float:
    """Return the seconds until `sync` has emptied the outbox. The pull that follows is not timed."""
    started = perf_counter()
    async with client.events() as events, asyncio.TaskGroup() as tasks:
        tasks.create_task(client.sync())
        async for _ in events:
            if not await client.outbox_depth():
                break
        return perf_counter() - started


class Timings(NamedTuple):
    pushes: list[float]
    """The durations of the first pushes, when the outbox is longest."""
    drain: float
    first_pull: float
    small_pull: float


async def measure(directory: Path, backend: str, rows: int) -> Timings:
    server, first, second = [f"{PREFIXES[backend]}{directory}-{name}" for name in ("server", "writer", "reader")]
    async with open_db(server) as db:
        token = await Keys(db).create(USER, ["sync"])
    with run_server(server) as url:

        async def open_client(db: Database) -> SyncClient:
            return await SyncClient.open(db, url, token=token, tables=TABLES, buckets={"customer": USER})

        async with (
            open_db(first) as writer_db,
            open_db(second) as reader_db,
            await open_client(writer_db) as writer,
            await open_client(reader_db) as reader,
        ):
            await fill_outbox(writer, 0, rows + TIMED_PUSH_ROW_COUNT)
            pushes = []
            while await writer.outbox_depth() > rows:
                pushes.append(await time_call(writer.push_once))
            drain = await time_outbox_drain(writer)
            first_pull = await time_call(reader.sync)
            if await writer.rejections() or await reader.collection("orders").count() != rows + TIMED_PUSH_ROW_COUNT:
                raise WrongResultError("the reader is missing rows")
            first_pull *= rows / (rows + TIMED_PUSH_ROW_COUNT)
            return Timings(pushes, drain, first_pull, await time_small_pull(writer, reader))


async def run_round(directory: Path, backend: str, rows: int, small_row_count: int) -> dict[str, float]:
    bulk = await time_bulk_load(f"{PREFIXES[backend]}{directory / 'bulk'}", rows)
    short = await measure(directory / "few", backend, small_row_count)
    long = await measure(directory / "many", backend, rows)
    return {
        "Bulk load": bulk,
        "Draining the outbox": long.drain,
        "First pull": long.first_pull,
        "short push": statistics.median(short.pushes),
        "long push": statistics.median(long.pushes),
        "short pull": short.small_pull,
        "long pull": long.small_pull,
    }


def main(directory: str | None, backend: str, rows: int, rounds: int) -> bool:
    small_row_count, measurements = max(rows // 25, 1), []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory(dir=directory) as temporary:
            measurements.append(asyncio.run(run_round(Path(temporary), backend, rows, small_row_count)))
    seconds = {name: statistics.median(measurement[name] for measurement in measurements) for name in measurements[0]}
    print(f"{backend}, {rows:,} rows. Bulk load: {rows / seconds['Bulk load']:,.0f} a second.")
    met = []
    for name in "Draining the outbox", "First pull":
        share = seconds["Bulk load"] / seconds[name]
        met.append(share >= TARGET_SHARE)
        print(f"{name}: {rows / seconds[name]:,.0f} a second, {share:.2f} of bulk load (target {TARGET_SHARE}).")
    for name, kind in ("One push, by outbox", "push"), ("A pull of one row, by table", "pull"):
        small, large = seconds[f"short {kind}"], seconds[f"long {kind}"]
        met.append(large / small <= MAX_GROWTH)
        print(f"{name}: {small * 1000:.2f} ms at {small_row_count:,}, {large * 1000:.2f} ms at {rows:,}.")
    print("All targets are met." if all(met) else "A target is missed.")
    return all(met)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=PREFIXES, default="File")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--folder", dest="directory", help="The directory for the stores, on a real disk.")
    parser.add_argument("--rounds", type=int, default=3, help="The figures are their medians.")
    sys.exit(not main(**vars(parser.parse_args())))
