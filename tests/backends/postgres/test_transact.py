"""Store time and read validation where the clock and the commit log are on a server."""

import time
from datetime import UTC, datetime, timedelta

import pytest

from feltdb_async import Memory, Retention, open_db
from feltdb_async.testing import ManualClock
from tests.engine.test_fence_validation import check_concurrent_transact_calls, check_transact_that_outlasts_log
from tests.support.waiting import wait_until

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def test_durations_elapse_ahead_of_the_servers_clock_and_survive_a_reset(url):
    async with open_db(Memory(), clock=ManualClock(time.time() + 365 * 86_400)) as source_db:
        await source_db.collection("sessions").put("long", {}, ttl=3600)
        await source_db.backup(url)
    async with open_db(url) as first_db, open_db(url) as second_db:
        sessions = second_db.collection("sessions")
        await first_db.collection("sessions").put("short", {}, ttl=0.02)

        async def is_short_session_expired():
            return await sessions.get("short") is None

        await wait_until(is_short_session_expired)
        assert (await first_db.reset_time()).days in (364, 365)
        assert await is_short_session_expired()
        assert abs(await second_db.now() - datetime.now(UTC)) < timedelta(minutes=2)
        remaining = (await sessions.get("long")).expires_at - await second_db.now()
        assert timedelta(minutes=58) < remaining < timedelta(hours=1)


async def test_concurrent_transact_calls_cost_linear_work(url, monkeypatch):
    async with open_db(url) as db:
        await check_concurrent_transact_calls(db, monkeypatch)


@pytest.mark.parametrize("change", ["none", "new match"])
async def test_transact_outlasts_the_log(url, change):
    async with open_db(url, retention=Retention(commits=5)) as db:
        await check_transact_that_outlasts_log(db, change)
