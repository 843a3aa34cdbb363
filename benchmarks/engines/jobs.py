"""Enqueues, claims and completes jobs, on the feltdb queue and on huey's SQLite storage.

huey deletes a job when it dequeues it, so it commits twice where we commit three times, and a worker that dies
loses its job. It is called below its task layer, through one thread.
"""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, Protocol

from msgspec import msgpack

from benchmarks.engines import open_engine
from benchmarks.records import Value
from benchmarks.workload import Trial


class JobQueue(Protocol):
    async def enqueue(self, payload: Value) -> Any: ...

    async def process_job(self) -> Value | None:
        """Claim and complete a job. Return its payload, or None if the queue is empty."""


class _FeltJobs:
    def __init__(self, queue: Any) -> None:
        self.enqueue = queue.enqueue
        self.queue = queue

    async def process_job(self) -> Value | None:
        job = await self.queue.claim()
        if job is None:
            return None
        await job.complete()
        return job.payload


class _HueyJobs:
    def __init__(self, storage: Any, thread: ThreadPoolExecutor) -> None:
        self._storage = storage
        self._thread = thread

    async def enqueue(self, payload: Value) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, self._storage.enqueue, msgpack.encode(payload))

    async def process_job(self) -> Value | None:
        data = await asyncio.get_running_loop().run_in_executor(self._thread, self._storage.dequeue)
        return None if data is None else msgpack.decode(data)


@asynccontextmanager
async def open_jobs(trial: Trial) -> AsyncIterator[JobQueue]:
    if trial.engine == "huey":
        from huey.storage import SqliteStorage

        storage = SqliteStorage(filename=str(trial.directory / "huey.db"), fsync=True, cache_mb=64)
        with ThreadPoolExecutor(1) as thread:
            yield _HueyJobs(storage, thread)
        storage.close()
    else:
        from feltdb_async.work import Queue

        async with open_engine(trial.engine, trial.directory) as store:
            yield _FeltJobs(Queue(store.db, "jobs"))
