"""One task of ours, beside stores called directly: with no thread and no await, but with every commit flushed."""

import itertools
import random
import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import replace

from msgspec import msgpack

from benchmarks.driver import WrongResultError, measure_blocking_rate, measure_warm_rate, measure_writes
from benchmarks.engines import open_engine
from benchmarks.engines.sql import GET, PUT, SETUP
from benchmarks.engines.threaded import ThreadedStore
from benchmarks.records import Value, make_record, make_record_id
from benchmarks.workload import Measurement, Trial, Workload
from benchmarks.workloads.reads import RECORD_COUNT

PEERS = ("sqlite3", "lmdb", "rocksdict")


class Sqlite3Store:
    """Has the blocking calls of a `ThreadedStore`, and the schema and settings of the other SQLite peers."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self.cursor = db.executescript(SETUP)

    def write(self, key: bytes, data: bytes) -> None:
        self.cursor.execute(PUT, (key, data))

    def write_many(self, items: list[tuple[bytes, bytes]]) -> None:
        self.cursor.execute("BEGIN").executemany(PUT, items).execute("COMMIT")

    def read(self, key: bytes) -> bytes | None:
        row = self.cursor.execute(GET, (key,)).fetchone()
        return row and row[0]


@asynccontextmanager
async def open_peer(trial: Trial) -> AsyncIterator[Sqlite3Store | ThreadedStore]:
    if trial.engine == "sqlite3":
        with closing(sqlite3.connect(trial.directory / "store.db", isolation_level=None)) as db:
            yield Sqlite3Store(db)
    else:
        async with open_engine(trial.engine, trial.directory) as store:
            yield store


async def measure_sequential_writes(trial: Trial) -> Measurement:
    if trial.engine not in PEERS:
        return await measure_writes(trial, tasks=1)
    numbers = itertools.count()

    def write() -> None:
        id = make_record_id(next(numbers))
        peer.write(id.encode(), msgpack.encode(make_record(id)))

    async with open_peer(trial) as peer:
        per_second = measure_blocking_rate(write, trial)
    async with open_peer(trial) as peer:
        for id in map(make_record_id, range(next(numbers))):
            if peer.read(id.encode()) != msgpack.encode(make_record(id)):
                raise WrongResultError(f"{trial.engine} acknowledged {id}, but after a reopen it is lost or changed")
    return Measurement(per_second)


async def measure_sequential_reads(trial: Trial) -> Measurement:
    ids = [make_record_id(number) for number in range(RECORD_COUNT)]
    shuffled = itertools.cycle(random.Random(0).sample(ids, RECORD_COUNT))

    def check(id: str, value: Value | None) -> None:
        if value is None or value["order"] != id:
            raise WrongResultError(f"{trial.engine} returned {value!r} for {id}")

    async def read() -> None:
        id = next(shuffled)
        check(id, await store.get(id))

    def read_directly() -> None:
        id = next(shuffled)
        data = peer.read(id.encode())
        check(id, None if data is None else msgpack.decode(data))

    if trial.engine in PEERS:
        async with open_peer(trial) as peer:
            peer.write_many([(id.encode(), msgpack.encode(make_record(id))) for id in ids])
            return Measurement(measure_blocking_rate(read_directly, trial))
    async with open_engine(trial.engine, trial.directory) as store:
        await store.load({id: make_record(id) for id in ids})
        return Measurement(await measure_warm_rate(read, 1, trial))


WRITES = Workload(
    title="One task commits, beside blocking calls",
    measure=measure_sequential_writes,
    targets={"File": None, "SQLiteWAL": None},
    peers=PEERS,
)
READS = replace(WRITES, title="One task reads, beside blocking calls", measure=measure_sequential_reads)
