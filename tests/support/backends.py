"""Backends that a test can observe, block and fail, built on the public interface."""

import threading
from contextlib import asynccontextmanager

import anyio
import anyio.lowlevel

from feltdb_async import Memory
from feltdb_async.backends import AsyncBackend, AsyncView
from feltdb_async.testing.conformance.database.base import gather_outcomes
from tests.support.waiting import wait_until


class FaultInjectingBackend(Memory):
    """Memory that can wait or fail at a stage: open, turn (before deciding), flush (after), read, close."""

    name = "fault-injecting"

    def __init__(self):
        super().__init__()
        self.faults = {}  # stage -> the error to raise there, once
        self.barriers = {}  # stage -> the Barrier to wait at there, once
        self.batches = []
        self.is_open = False

    def reach(self, stage):
        fault, barrier = self.faults.pop(stage, None), self.barriers.pop(stage, None)
        if barrier:
            barrier.reached.set()
            assert barrier.opened.wait(60)
        if fault:
            raise fault

    def open(self, access):
        self.reach("open")
        self.is_open = True

    def close(self):
        self.is_open = False
        self.reach("close")

    def view(self):
        self.reach("read")
        return super().view()

    view_nowait = view

    def get_nowait(self, key):
        self.reach("read")
        return super().get_nowait(key)

    def turn(self, decide):
        def decide_and_flush(view):
            batch = decide(view)
            self.reach("flush")
            self.batches.append(batch)
            return batch

        self.reach("turn")
        super().turn(decide_and_flush)


class Barrier:
    def __init__(self):
        self.reached = threading.Event()
        self.opened = threading.Event()


class AsyncBackendAdapter(AsyncBackend):
    """A `FaultInjectingBackend` store behind the async interface. Every call yields to the event loop."""

    name = "awaited"
    location = "awaited://"
    durable = False

    def __init__(self, inner):
        self.inner = inner
        self.open_views = set()

    async def open(self, access):
        await anyio.to_thread.run_sync(self.inner.open, access)

    async def close(self):
        await anyio.to_thread.run_sync(self.inner.close)

    async def view(self):
        await anyio.lowlevel.checkpoint()
        return AsyncViewAdapter(self.inner.view(), self.open_views)

    async def turn(self, decide):
        self.inner.reach("turn")
        batch = await decide(AsyncViewAdapter(Memory.view(self.inner), set()))
        await anyio.to_thread.run_sync(self.inner.turn, lambda view: batch)


class AsyncViewAdapter(AsyncView):
    """Fails if it is used by two tasks at once, used after its close, or closed twice."""

    def __init__(self, inner, open_views):
        self.inner = inner
        self.resource_guard = anyio.ResourceGuard()
        self.open_views = open_views
        open_views.add(self)

    async def _wait(self):
        assert self in self.open_views
        with self.resource_guard:
            await anyio.lowlevel.checkpoint()

    async def get(self, keys):
        await self._wait()
        return self.inner.get(keys)

    async def scan(self, start, stop, limit, reverse):
        await self._wait()
        return self.inner.scan(start, stop, limit, reverse)

    async def close(self):
        self.open_views.remove(self)


async def yield_to_tasks():
    """Give started tasks more steps than a write needs to reach the queue."""
    for _ in range(10):
        await anyio.lowlevel.checkpoint()


@asynccontextmanager
async def block_flush(db, faulty_backend):
    """Block a write of ("held", "1") in its flush, so that writes started in the block queue behind it."""
    barrier = faulty_backend.barriers["flush"] = Barrier()
    async with anyio.create_task_group() as tasks:
        try:
            tasks.start_soon(gather_outcomes, [db.collection("held").put("1", {})])
            await wait_until(barrier.reached.is_set)
            yield tasks
            await yield_to_tasks()
        finally:
            barrier.opened.set()


async def run_in_one_group(db, faulty_backend, calls, **faults):
    """Queue `calls` in order behind a blocked flush, inject `faults` into their batch, and return their outcomes."""
    results = [None] * len(calls)

    async def run(index):
        (results[index],) = await gather_outcomes([calls[index]])

    async with block_flush(db, faulty_backend) as tasks:
        for index in range(len(calls)):
            tasks.start_soon(run, index)
            await yield_to_tasks()
        faulty_backend.faults.update(faults)
    return results
