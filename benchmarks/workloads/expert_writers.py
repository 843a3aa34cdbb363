"""`writers`, beside the group commit that an expert would write by hand over aiosqlite."""

import asyncio
from typing import TYPE_CHECKING

from msgspec import msgpack

from benchmarks.driver import TASK_COUNT, Writer, check_written, measure_warm_rate, measure_writes
from benchmarks.engines import open_engine
from benchmarks.records import Value
from benchmarks.workload import Measurement, Trial, Workload

if TYPE_CHECKING:
    from aiosqlite import Connection

PEER = "aiosqlite"


class GroupCommit:
    """Commits all waiting writes in one statement, so a group costs one trip to the thread and one flush."""

    def __init__(self, db: Connection) -> None:
        self.db = db
        self.columns: list[str | bytes] = []
        self.futures: list[asyncio.Future[None]] = []
        self.has_work = asyncio.Event()

    async def put(self, id: str, value: Value) -> None:
        self.columns += id, msgpack.encode(value)
        self.futures.append(future := asyncio.get_running_loop().create_future())
        self.has_work.set()
        await future

    async def commit_groups(self) -> None:
        while await self.has_work.wait():
            self.has_work.clear()
            columns, futures, self.columns, self.futures = self.columns, self.futures, [], []
            placeholders = ",".join(["(?, ?)"] * len(futures))
            await self.db.execute_fetchall(f"INSERT OR REPLACE INTO records VALUES {placeholders}", columns)
            for future in futures:
                future.set_result(None)


async def measure(trial: Trial) -> Measurement:
    if trial.engine != PEER:
        return await measure_writes(trial, TASK_COUNT)
    async with open_engine(PEER, trial.directory) as store, asyncio.TaskGroup() as tasks:
        groups = GroupCommit(store.db)
        committer = tasks.create_task(groups.commit_groups())
        writer = Writer(groups)
        per_second = await measure_warm_rate(writer.write, TASK_COUNT, trial)
        committer.cancel()
    await check_written(trial, writer.count)
    return Measurement(per_second)


WORKLOAD = Workload(
    title=f"{TASK_COUNT} tasks, beside group commit written by hand",
    measure=measure,
    targets={"File": None, "SQLiteWAL": None},
    peers=(PEER,),
)
