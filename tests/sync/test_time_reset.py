"""Sync's retention periods and conflict resolution after store time has been set back."""

from datetime import timedelta

import pytest

from feltdb_async import Increment
from feltdb_async.core.transaction.change_index import TOMBSTONES
from feltdb_async.sync import Table
from feltdb_async.sync.server.state import USERS
from tests.support.sync_pair import make_row, open_sync_pair, read_rows

pytestmark = pytest.mark.anyio

DAY = 86_400


class FastClock:
    """A stopped clock that is ten years ahead until it is corrected."""

    def __init__(self):
        self.seconds, self.error_seconds = 1_800_000_000, 3650 * DAY

    def __call__(self):
        return self.seconds + self.error_seconds

    async def correct(self, *databases):
        self.error_seconds = 0
        for db in databases:
            assert await db.reset_time() > timedelta(days=3649)


@pytest.mark.parametrize(("delay_days", "expected_reasons"), [(1, []), (11, ["OUTCOME_UNKNOWN"])])
async def test_push_with_unknown_outcome_applies_once(delay_days, expected_reasons):
    async with open_sync_pair(clock=(clock := FastClock())) as p:
        await p.replace_server(verdict_ttl=timedelta(days=10))
        await p.server_todos.put("a", make_row(n=0))
        await p.client.sync()
        await p.todos.update("a", {"n": Increment(1)})
        p.remote.on_push = p.remote.lose_reply
        with pytest.raises(ConnectionError):
            await p.client.sync()
        p.remote.on_push = None
        await clock.correct(p.db, p.server.db)
        clock.seconds += delay_days * DAY
        await p.client.sync()
        assert await read_rows(p.server_todos) == await read_rows(p.todos) == {"a": make_row(n=1)}
        assert [rejection.reason for rejection in await p.client.rejections()] == expected_reasons


async def test_later_write_wins_over_timestamp_from_wrong_clock():
    async with open_sync_pair(Table("todos", conflict="hlc"), clock=(clock := FastClock())) as p:
        await p.todos.insert("a", make_row(n=1))
        await p.client.sync()
        await clock.correct(p.db, p.server.db)
        clock.seconds += 1
        await p.todos.update("a", {"n": 2})
        await p.client.sync()
        assert await read_rows(p.server_todos) == await read_rows(p.todos) == {"a": make_row(n=2)}
        await p.server.db.verify()


async def test_tombstones_and_inactive_users_expire_on_time():
    async with open_sync_pair(clock=(clock := FastClock())) as p:
        await p.server_todos.put("a", make_row())
        await p.client.sync()
        await p.server_todos.delete("a")
        await clock.correct(p.server.db)
        for delay_days, expected_count in (29, 1), (1000, 0):
            clock.seconds += delay_days * DAY
            await p.server.reap()
            assert [await p.server.db.collection(name).count() for name in (TOMBSTONES, USERS)] == [expected_count] * 2
