"""However a handle shuts down, no caller hangs, the cause is reported, and the backend is closed last."""

import asyncio
import time

import anyio
import pytest

from feltdb_async import FeltDBError, open_db
from feltdb_async.engine.background import BackgroundMaintenance
from feltdb_async.testing.conformance.database.base import gather_outcomes
from tests.support.backends import AsyncBackendAdapter, yield_to_tasks
from tests.support.waiting import wait_until


def test_cancelling_all_tasks_before_the_owner_task_starts_ends_them(backend, faulty_backend):
    async def hold_database_open():
        async with open_db(backend):
            await anyio.sleep_forever()

    async def main():
        user = asyncio.create_task(hold_database_open())
        await asyncio.sleep(0)
        other_tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in other_tasks:
            task.cancel()
        _, pending = await asyncio.wait(other_tasks, timeout=30)
        assert not pending
        assert user.cancelled()
        async with open_db(backend) as db:
            await db.collection("things").put("1", {})

    asyncio.run(main())
    assert not faulty_backend.is_open


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
def test_exit_exception_inside_the_actor_ends_the_program(backend, faulty_backend, kind):
    async def main():
        async with open_db(backend) as db:
            faulty_backend.faults["turn"] = kind()
            await gather_outcomes([db.collection("things").put("1", {})])
            await asyncio.sleep(30)

    with pytest.raises(kind):
        asyncio.run(main())
    assert not faulty_backend.is_open


@pytest.mark.anyio
async def test_maintenance_failure_is_logged_and_writes_continue(backend, caplog):
    readings = [time.time()]
    async with open_db(backend, clock=lambda: readings[0]) as db:
        await db.snapshot()
        readings.clear()
        await wait_until(lambda: "maintenance failed" in caplog.text)
        readings.append(time.time())
        assert (await db.collection("things").put("1", {})).version == 1


@pytest.mark.anyio
@pytest.mark.parametrize("read", [lambda db: db.collection("things").get("1"), lambda db: db.revision()])
async def test_async_backend_is_not_closed_during_a_read(faulty_backend, read):
    class SlowViewBackend(AsyncBackendAdapter):
        view_barrier = None
        waiting_view_count = 0

        async def view(self):
            if self.view_barrier:
                self.waiting_view_count += 1
                await self.view_barrier.wait()
                self.waiting_view_count -= 1
            return await super().view()

        async def close(self):
            self.view_count_at_close = self.waiting_view_count + len(self.open_views)
            await super().close()

    backend = SlowViewBackend(faulty_backend)
    db = await open_db(backend)
    backend.view_barrier = anyio.Event()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(gather_outcomes, [read(db)])
        await wait_until(lambda: backend.waiting_view_count)
        tasks.start_soon(db.close)
        for _ in range(10):
            await yield_to_tasks()
        backend.view_barrier.set()
    assert backend.view_count_at_close == 0


@pytest.mark.anyio
async def test_write_fails_if_background_task_cannot_start(monkeypatch):
    def fail_to_start(*arguments):
        raise RuntimeError("cannot start")

    monkeypatch.setattr(BackgroundMaintenance, "run", fail_to_start)
    with anyio.fail_after(30), pytest.raises(FeltDBError):
        async with open_db("memory://") as db:
            await db.collection("things").put("1", {})
