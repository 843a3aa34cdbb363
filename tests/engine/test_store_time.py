"""Store time under a clock that is wrong, steps back or jumps forward, and its reset."""

import logging
import time
from datetime import UTC, datetime, timedelta

import anyio
import pytest

from feltdb_async import (
    ConditionalConflictError,
    ForbiddenError,
    IdempotencyUnverifiableError,
    Increment,
    Memory,
    Retention,
    ServiceUnavailableError,
    dump,
    open_db,
    restore,
)
from feltdb_async.backends import AsyncBackend, AsyncView
from feltdb_async.core.encoding.identifiers import generate_transaction_id
from feltdb_async.core.maintenance import time_reset
from feltdb_async.core.transaction.request import Request
from feltdb_async.engine import clock as clock_module
from feltdb_async.engine import deferred_writes
from feltdb_async.http import Keys
from feltdb_async.testing import ManualClock
from feltdb_async.work import Content, Leases, Queue
from tests.support.server_process import serve_in_task
from tests.support.stores import ALL_KINDS, make_store_spec
from tests.support.waiting import wait_until

pytestmark = pytest.mark.anyio

DAY = 86_400
YEAR = 365 * DAY


class HostClocks:
    """Replaces the wall and monotonic clocks as the engine reads them, so that they count as the system's."""

    def __init__(self):
        self.wall_seconds, self.monotonic_seconds = 1_800_000_000, 5000
        self.next_errors = []

        def read_wall_clock():
            return self.wall_seconds + (self.next_errors.pop() if self.next_errors else 0)

        self.time = read_wall_clock

    def advance(self, seconds):
        self.wall_seconds += seconds
        self.monotonic_seconds += seconds

    def get_datetime(self):
        return datetime.fromtimestamp(self.wall_seconds, UTC)


@pytest.fixture
def host(monkeypatch):
    clocks = HostClocks()
    monkeypatch.setattr(clock_module, "time", clocks)
    monkeypatch.setattr(clock_module, "read_monotonic_us", lambda: round(clocks.monotonic_seconds * 1e6))
    return clocks


@pytest.fixture(params=ALL_KINDS)
def store(request, tmp_path):
    return make_store_spec(request.param, tmp_path)


async def move_store_time_ahead(store, host):
    async with store.open(clock=ManualClock(host.wall_seconds + YEAR)) as db:
        await db.collection("items").put("1", {})


async def start_durations(db, seconds):
    """Start a ttl, a lease, a job delay and an idempotency record."""
    await db.collection("sessions").put("1", {}, ttl=seconds)
    assert await Leases(db).acquire("report", ttl=seconds)
    await Queue(db, "emails").enqueue({}, delay=seconds)
    await db.collection("counters").upsert("1", {"count": Increment(1)}, transaction_id="increment")


async def get_elapsed_durations(db):
    counter = await db.collection("counters").upsert("1", {"count": Increment(1)}, transaction_id="increment")
    return [
        await db.collection("sessions").get("1") is None,
        await Leases(db).owner("report") is None,
        await Queue(db, "emails").claim() is not None,
        counter.value["count"] == 2,
    ]


def get_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


@pytest.mark.parametrize("is_injected", [False, True], ids=["system", "injected"])
@pytest.mark.parametrize("error_seconds", [YEAR, -YEAR])
async def test_one_outlying_reading_has_no_effect(store, host, is_injected, error_seconds):
    async with store.open(clock=(lambda: host.time()) if is_injected else host.time) as db:
        sessions = db.collection("sessions")
        await sessions.put("1", {}, ttl=30 * DAY)
        for call in (db.compact, db.reset_time, sessions.count, lambda: sessions.put("2", {})):
            host.next_errors.append(error_seconds)
            await call()
            assert not host.next_errors
        assert await sessions.count() == 2
        assert await db.now() == host.get_datetime()


async def test_forward_jump_is_followed_only_after_it_persists(store, host, caplog):
    async with store.open(clock=host.time) as db:
        sessions = db.collection("sessions")
        await sessions.put("1", {}, ttl=30 * DAY)
        for _ in range(3):
            host.wall_seconds += YEAR
            for _ in range(2):
                await db.compact()
                host.advance(4)
            host.wall_seconds -= YEAR
            assert await sessions.count() == 1
        assert "jumped forward by 365 days" in get_warnings(caplog)[0]
        host.wall_seconds += YEAR
        assert await sessions.count() == 1
        host.advance(11)
        assert await sessions.count() == 0
        assert abs(await db.now() - host.get_datetime()) < timedelta(seconds=0.01)


class ServerView(AsyncView):
    """Has the server's time from when it was opened, and then takes `latency_seconds` to arrive."""

    def __init__(self, view, host, latency_seconds):
        self._view, self._seconds = view, host.wall_seconds
        host.advance(latency_seconds)

    async def get(self, keys):
        return self._view.get(keys)

    async def scan(self, start, stop, limit, reverse):
        return self._view.scan(start, stop, limit, reverse)

    async def now(self):
        return self._seconds


class ServerBackend(AsyncBackend):
    name, location, durable, networked = "server", "server://", False, True

    def __init__(self, host):
        self._host, self._memory, self.latency_seconds = host, Memory(), 0

    async def open(self, access):
        self._memory.open(access)

    async def close(self):
        self._memory.close()

    async def view(self):
        return ServerView(self._memory.view(), self._host, self.latency_seconds)

    async def turn(self, decide):
        batch = await decide(await self.view())
        self._memory.turn(lambda view: batch)


async def test_delayed_reading_of_a_servers_clock_is_neither_a_step_nor_a_jump(host, caplog, monkeypatch):
    monkeypatch.setattr("feltdb_async.engine.async_driver.read_monotonic_us", clock_module.read_monotonic_us)
    backend = ServerBackend(host)
    backend.latency_seconds = 5
    async with open_db(backend) as db:
        sessions = db.collection("sessions")
        for backend.latency_seconds in 0, 5, 0:
            await sessions.put("1", {}, ttl=DAY)
            assert await db.reset_time() == timedelta()
        assert await db.now() == host.get_datetime()
        assert get_warnings(caplog) == []
        host.wall_seconds += YEAR
        await db.compact()
        assert await sessions.count() == 1


async def test_suspension_is_not_a_jump(host):
    async with open_db(Memory(), clock=host.time) as db:
        await db.collection("sessions").put("1", {}, ttl=60)
        host.advance(1800)
        assert await db.collection("sessions").get("1") is None
        host.advance(7 * DAY)
        assert await db.now() == host.get_datetime()


@pytest.mark.parametrize("interruption", ["none", "reopen", "reboot", "restore"])
async def test_durations_elapse_while_store_time_is_ahead(store, host, caplog, interruption):
    await move_store_time_ahead(store, host)
    db = await store.open(clock=host.time, retention=Retention(transaction_ids=100))
    try:
        await start_durations(db, 100)
        assert ["365 days" in message and "reset-time" in message for message in get_warnings(caplog)] == [True]
        if interruption == "restore":
            await restore(restored := Memory(), dump(db))
            await db.close()
            db = await open_db(restored, clock=host.time)
        elif interruption == "reboot":
            host.monotonic_seconds = 0
        for seconds, expected in (98, False), (3, True):
            if interruption in ("reopen", "reboot"):
                await db.close()
                host.advance(seconds)
                db = await store.open(clock=host.time)
            else:
                host.advance(seconds)
            assert await get_elapsed_durations(db) == [expected] * 4
    finally:
        await db.close()


async def test_manual_clock_advances_store_time_that_is_ahead(store, host):
    await move_store_time_ahead(store, host)
    clock = ManualClock(host.wall_seconds)
    async with store.open(clock=clock, retention=Retention(transaction_ids=3600)) as db:
        await start_durations(db, 3600)
        clock.advance(3599)
        assert await get_elapsed_durations(db) == [False] * 4
        clock.advance(1)
        assert await get_elapsed_durations(db) == [True] * 4


@pytest.mark.parametrize("is_reopened", [False, True])
@pytest.mark.parametrize("remaining_error_seconds", [0, 100])
async def test_correcting_a_slow_clock_expires_nothing(store, host, is_reopened, remaining_error_seconds):
    async with store.open(clock=host.time) as db:
        await db.collection("sessions").put("1", {}, ttl=DAY)
    host.wall_seconds -= 50 * YEAR
    db = await store.open(clock=host.time)
    await db.collection("items").put("1", {})
    if is_reopened:
        await db.close()
    host.wall_seconds += 50 * YEAR - remaining_error_seconds
    host.advance(20)
    async with await store.open(clock=host.time) if is_reopened else db as db:
        assert await db.collection("sessions").count() == 1


async def test_expiry_is_final_on_every_open_handle_after_clock_steps_back(shared_store, host):
    async with shared_store.open(clock=host.time) as first_db, shared_store.open(clock=host.time) as second_db:
        lease = await Leases(second_db).acquire("report", ttl=0.1)
        await second_db.collection("sessions").put("1", {}, ttl=0.1)
        host.advance(0.15)
        assert await first_db.collection("sessions").get("1") is None
        host.wall_seconds -= 5
        assert await second_db.collection("sessions").get("1") is None
        with pytest.raises(ConditionalConflictError):
            async with second_db.transaction() as tx:
                tx.require_lease(lease)
                tx.put("reports", "1", {})


async def test_new_handle_agrees_with_idle_handle_after_clock_steps_back(shared_store, host):
    async with shared_store.open(clock=host.time) as first_db:
        await first_db.collection("items").put("1", {})
        host.advance(600)
        await first_db.now()
        host.wall_seconds -= 3600
        await first_db.compact()
        host.advance(60)
        async with shared_store.open(clock=host.time) as second_db:
            assert abs(await first_db.now() - await second_db.now()) < timedelta(seconds=0.1)


async def test_reset_preserves_remaining_durations(store, host):
    await move_store_time_ahead(store, host)
    async with store.open(clock=host.time, retention=Retention(transaction_ids=100)) as db:
        await start_durations(db, 100)
        await db.collection("sessions").put("expired", {}, ttl=10)
        host.advance(50)
        assert abs(await db.reset_time() - timedelta(days=365)) < timedelta(seconds=1)
        assert await db.reset_time() == timedelta()
        assert await db.collection("sessions").get("expired") is None
        await db.verify()
    async with store.open(clock=host.time) as db:
        assert await db.now() == host.get_datetime()
        for seconds, expected in (49, False), (2, True):
            host.advance(seconds)
            assert await get_elapsed_durations(db) == [expected] * 4


async def test_reset_reaches_other_handles_and_keeps_their_lease_and_job(shared_store, host):
    await move_store_time_ahead(shared_store, host)
    async with shared_store.open(clock=host.time) as first_db, shared_store.open(clock=host.time) as second_db:
        lease = await Leases(second_db).acquire("report", ttl=60)
        await Queue(second_db, "emails").enqueue({})
        job = await Queue(second_db, "emails").claim(lease=60)
        await first_db.reset_time()
        await lease.renew()
        assert await first_db.now() == await second_db.now() == host.get_datetime()
        assert await Queue(first_db, "emails").claim() is None
        await job.heartbeat()


async def test_interrupted_reset_defers_writes_and_is_finished_by_maintenance(store, host, monkeypatch):
    await move_store_time_ahead(store, host)
    async with store.open(clock=host.time) as db:
        await db.collection("events").create_index("number", unique=True)
        async with db.transaction() as tx:
            for number in range(300):
                tx.put("events", str(number), {"number": number}, ttl=2 * YEAR + number)
        with monkeypatch.context() as patch:
            patch.setattr(
                "feltdb_async.engine.background.BackgroundMaintenance._run_round", lambda self: anyio.sleep_forever()
            )
            patch.setattr(deferred_writes, "_MAX_WAIT_SECONDS", 0.02)
            await db._store._actor.run_task(time_reset.start_time_reset)
            with pytest.raises(ServiceUnavailableError, match="being reset"):
                await db.collection("items").put("2", {})
            with pytest.raises(ServiceUnavailableError, match="being reset"):
                await anext(dump(db))
            await db.close()
    async with store.open(clock=host.time) as db:
        record = await db.collection("sessions").put("1", {}, ttl=3 * YEAR)
        await db.compact()
        assert await db.collection("sessions").get("1") == record
        async for event in db.collection("events").iterate():
            assert event.expires_at == host.get_datetime() + timedelta(seconds=2 * YEAR + event.value["number"])
        assert (await db.verify()).records == 302


async def test_generated_id_whose_idempotency_record_was_erased_is_not_applied_again_after_reset(host):
    request = Request((), 0, transaction_id=generate_transaction_id(host.wall_seconds * 1_000_000))
    async with open_db(Memory(), clock=host.time) as db:
        await db._store.commit(request)
        for seconds in YEAR, 0, -YEAR:
            host.wall_seconds += seconds
            host.advance(11)
            await db.compact()
        await db.reset_time()
        with pytest.raises(IdempotencyUnverifiableError, match="before store time was reset"):
            await db._store.commit(request)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_remote_reset_needs_an_admin_key_and_open_clients_keep_writing(tmp_path, host):
    store = make_store_spec("memory", tmp_path)
    await move_store_time_ahead(store, host)
    async with store.open(clock=host.time) as db, serve_in_task(db) as server:
        token = await Keys(db).create("writer", ["write:items"])
        async with server.connect() as admin_db, server.connect(token) as writer_db:
            with pytest.raises(ForbiddenError):
                await writer_db.reset_time()
            assert await admin_db.reset_time() == timedelta(days=365)
            record = await writer_db.collection("items").put("2", {}, ttl=60)
            assert record.expires_at == host.get_datetime() + timedelta(seconds=60)


async def test_ttl_elapses_by_the_real_clocks_while_store_time_is_ahead(store):
    async with store.open(clock=ManualClock(time.time() + YEAR)) as db:
        await db.collection("items").put("1", {})
    async with store.open() as db:
        sessions = db.collection("sessions")
        await sessions.put("short", {}, ttl=0.02)
        await sessions.put("long", {}, ttl=600)

        async def has_one_session():
            return await sessions.count() == 1

        await wait_until(has_one_session)


async def test_reset_preserves_the_order_of_jobs(host):
    async with open_db(Memory(), clock=host.time) as db:
        queue = Queue(db, "emails")
        for number in range(4):
            await queue.enqueue(number)
            host.advance(1000)
        host.wall_seconds -= 2500
        await db.reset_time()
        assert [(await queue.claim()).payload for _ in range(4)] == [0, 1, 2, 3]


async def test_blob_is_erased_at_its_last_release_after_a_reset(store, host):
    await move_store_time_ahead(store, host)
    async with store.open(clock=host.time) as db:
        content = Content(db)
        blob = await content.put(b"data")
        await db.reset_time()
        await content.release(blob.hash)
        assert await content.stat(blob.hash) is None
