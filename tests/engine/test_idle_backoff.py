"""Polling and maintenance become less frequent while a store is idle. Trio's mock clock skips the idle time."""

import math
import time

import anyio
import pytest
import trio
import trio.testing

from feltdb_async import Memory, open_db
from feltdb_async.backends import AsyncBackend
from tests.support.backends import AsyncViewAdapter


class SharedStore:
    def __init__(self):
        self.memory = Memory()
        self.committed = None


class CountingBackend(AsyncBackend):
    name, location, durable, access_modes = "counting", "counting://", False, ("shared",)

    def __init__(self, store):
        self.store = store
        self.open_views = set()
        self.view_count = 0

    async def open(self, access):
        pass

    async def close(self):
        pass

    async def view(self):
        self.view_count += 1
        return AsyncViewAdapter(self.store.memory.view(), self.open_views)

    async def turn(self, decide):
        batch = await decide(AsyncViewAdapter(self.store.memory.view(), set()))
        self.store.memory.turn(lambda view: batch)
        if self.store.committed is not None:
            self.store.committed.set()


class NotifyingBackend(CountingBackend):
    async def changed(self):
        self.store.committed = anyio.Event()
        await self.store.committed.wait()


def run_with_mock_clock(function):
    trio.run(function, clock=trio.testing.MockClock(autojump_threshold=0))


async def count_views(backend, seconds):
    view_count = backend.view_count
    await anyio.sleep(seconds)
    return backend.view_count - view_count


async def record_arrivals(db, arrival_times):
    async with db.watch("now") as feed:
        async for _ in feed:
            arrival_times.append(anyio.current_time())


@pytest.mark.parametrize(("poll_interval", "max_view_count"), [(None, 220), (1.0, 20)])
def test_polling_backs_off_while_idle_and_resumes_after_a_commit(poll_interval, max_view_count):
    store, arrival_times = SharedStore(), []
    backend = CountingBackend(store)
    backend.poll_interval = poll_interval or backend.poll_interval

    async def measure_delay(writer):
        start, arrival_count = anyio.current_time(), len(arrival_times)
        await writer.collection("items").put("1", {})
        while len(arrival_times) == arrival_count:
            await anyio.sleep(backend.poll_interval / 10)
        return arrival_times[-1] - start

    async def main():
        async with open_db(backend) as db, open_db(CountingBackend(store)) as writer, trio.open_nursery() as tasks:
            tasks.start_soon(record_arrivals, db, arrival_times)
            await anyio.sleep(200 * backend.poll_interval + 20)
            assert await count_views(backend, 100) <= max_view_count
            assert await measure_delay(writer) <= 20.01 * backend.poll_interval
            assert await measure_delay(writer) <= 1.01 * backend.poll_interval
            tasks.cancel_scope.cancel()

    run_with_mock_clock(main)


def test_commits_that_the_backend_reports_arrive_at_once_and_do_not_speed_up_polling():
    store, arrival_times = SharedStore(), []

    async def main():
        backend = NotifyingBackend(store)
        async with open_db(backend) as db, open_db(CountingBackend(store)) as writer, trio.open_nursery() as tasks:
            tasks.start_soon(record_arrivals, db, arrival_times)
            await anyio.sleep(10)
            for index in range(10):
                await writer.collection("items").put("1", {})
                commit_time = anyio.current_time()
                assert await count_views(backend, 1) < 12
                assert arrival_times[index:] == [commit_time]
            tasks.cancel_scope.cancel()

    run_with_mock_clock(main)


def test_store_without_subscribers_is_not_polled_and_its_maintenance_backs_off():
    async def main():
        async with open_db(backend := CountingBackend(SharedStore())):
            await anyio.sleep(30)
            assert await count_views(backend, 100) <= 11

    run_with_mock_clock(main)


@pytest.fixture
def mock_time(monkeypatch):
    """Make the engine's clocks follow trio's."""
    monkeypatch.setattr(time, "monotonic", trio.current_time)
    start = time.time()

    async def read_store_time(view):
        return start + trio.current_time()

    monkeypatch.setattr(AsyncViewAdapter, "now", read_store_time)
    monkeypatch.setattr("feltdb_async.engine.clock.read_monotonic_us", lambda: math.floor(trio.current_time() * 1e6))


def test_expiry_is_not_delayed_by_the_backoff(mock_time):
    async def main():
        async with open_db(CountingBackend(SharedStore())) as db:
            await anyio.sleep(60)
            await db.collection("items").put("1", {}, ttl=47)
            start = anyio.current_time()
            async with db.watch("now") as feed:
                assert (await anext(feed)).changes[0].op == "expire"
            assert anyio.current_time() - start < 47.6

    run_with_mock_clock(main)


def test_release_of_an_abandoned_snapshot_is_not_delayed_by_the_backoff(mock_time):
    async def main():
        async with open_db(backend := CountingBackend(SharedStore())) as db:
            await anyio.sleep(60)
            for max_age in (0.1, 1, 13):
                await db.snapshot(max_age=max_age)
                assert backend.open_views
                await anyio.sleep(max_age + 0.6)
                assert not backend.open_views

    run_with_mock_clock(main)
