"""Snapshots and reads use a bounded number of backend views, and none of them pins an old view."""

import os
import random
from contextlib import AsyncExitStack, closing

import anyio
import pytest

from feltdb_async import DatabaseClosedError, ServiceUnavailableError, SQLiteWAL, open_db
from feltdb_async.engine import snapshots
from feltdb_async.testing import with_faults
from tests.support.backends import AsyncBackendAdapter, FaultInjectingBackend
from tests.support.waiting import wait_until

pytestmark = pytest.mark.anyio

MIB = 1024 * 1024


class LimitedBackend(AsyncBackendAdapter):
    """Shared access to `inner`, with at most eight views."""

    access_modes = ("shared",)
    max_views = 8

    async def view(self):
        view = await super().view()
        assert len(self.open_views) <= self.max_views
        return view


def count_descriptors():
    return len(os.listdir("/dev/fd"))


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_overlapping_transactions_at_different_revisions_use_few_descriptors(tmp_path):
    all_started, started_count = anyio.Event(), 0

    async def insert_record(tx, index):
        nonlocal started_count
        started_count += 1
        await all_started.wait()
        assert await tx.get("items", str(index)) is None
        tx.put("items", str(index), {})

    async with open_db(SQLiteWAL(tmp_path / "app.db")) as db:
        descriptor_count = count_descriptors()
        async with anyio.create_task_group() as tasks:
            for index in range(150):
                tasks.start_soon(db.transact, lambda tx, index=index: insert_record(tx, index))
                while started_count <= index:
                    await anyio.lowlevel.checkpoint()
                await db.collection("other").put("1", {"index": index})
            added_descriptor_count = count_descriptors() - descriptor_count
            all_started.set()
        assert await db.collection("items").count() == 150
    assert added_descriptor_count < 50


@pytest.mark.parametrize("kind", ["sqlite", "awaited"])
async def test_snapshots_beyond_the_view_limit_keep_their_state(kind, tmp_path, anyio_backend):
    generator = random.Random(f"{kind} {anyio_backend}")
    backend = SQLiteWAL(tmp_path / "app.db") if kind == "sqlite" else LimitedBackend(FaultInjectingBackend())

    async def read_state(source):
        items = source.collection("items")
        return [
            await items.get_many(map(str, range(0, 150, 4))),
            (await items.query(limit=400)).records,
            (await items.query(order_by="-$id", limit=3)).records,
            (await items.query([("rank", ">", 2)], order_by="-rank", limit=5)).records,
            await items.count({"rank": 1}),
        ]

    async with open_db(backend) as db, AsyncExitStack() as stack:
        await db.collection("items").create_index("rank")
        async with db.transaction() as tx:
            for index in range(100):
                tx.put("items", str(index), {"rank": index % 5, "data": bytes(600_000 if index in (50, 51, 52) else 0)})
        states = []
        for _ in range(26):
            async with db.transaction() as tx:
                tx.put("items", str(generator.randrange(60, 150)), {"rank": generator.randrange(5)})
                for index in generator.sample(range(50), 2):
                    tx.delete("items", str(index), missing_ok=True)
            states.append((await stack.enter_async_context(db.snapshot()), await read_state(db)))
        for snapshot, expected in states:
            assert await read_state(snapshot) == expected


async def test_concurrent_reads_stay_within_the_view_limit():
    async with open_db(LimitedBackend(FaultInjectingBackend())) as db, anyio.create_task_group() as tasks:
        await db.collection("items").put("1", {})

        async def count_items():
            assert await db.collection("items").count() == 1
            assert await db.collection("items").get("1")

        for _ in range(50):
            tasks.start_soon(count_items)


async def test_snapshots_wait_for_a_view_after_commits_by_another_handle(monkeypatch):
    inner, revisions = FaultInjectingBackend(), []

    async def read_revision():
        async with db.snapshot() as snapshot:
            revisions.append(snapshot.revision)
            await wait_until(lambda: len(revisions) == 20)

    async with open_db(LimitedBackend(inner)) as db, open_db(LimitedBackend(inner)) as writer:
        held = []
        for index in range(6):
            held.append(await db.snapshot())
            await writer.collection("items").put(str(index), {})
        with monkeypatch.context() as patch:
            patch.setattr(snapshots, "_WAIT_TIMEOUT_SECONDS", 0.01)
            with pytest.raises(ServiceUnavailableError, match="hold 6 views"):
                await db.snapshot()
        async with anyio.create_task_group() as tasks:
            for _ in range(20):
                tasks.start_soon(read_revision)
            assert await db.collection("items").count() == 6
            assert not revisions
            await held[0].close()
    assert revisions == [6] * 20


async def test_closing_the_database_fails_a_snapshot_that_waits_for_a_view():
    inner = FaultInjectingBackend()
    async with open_db(LimitedBackend(inner)) as db, open_db(LimitedBackend(inner)) as writer:
        for index in range(6):
            await db.snapshot()
            await writer.collection("items").put(str(index), {})
        async with anyio.create_task_group() as tasks:

            async def close_database():
                await anyio.sleep(0.02)
                await db.close()

            tasks.start_soon(close_database)
            with anyio.fail_after(10), pytest.raises(DatabaseClosedError):
                await db.snapshot()


@pytest.mark.parametrize("older_snapshot_count", [1, 24])
@pytest.mark.parametrize("is_same_state", [True, False])
async def test_new_snapshot_does_not_use_the_failed_view_of_an_older_one(older_snapshot_count, is_same_state):
    backend = LimitedBackend(FaultInjectingBackend())
    backend.max_views = 32
    async with open_db(backend) as db:
        for index in range(older_snapshot_count):
            record = await db.collection("items").put("1", {"index": index})
            await db.snapshot()
        for view in backend.open_views:
            view.inner = None
        if not is_same_state:
            record = await db.collection("items").put("1", {})
        async with db.snapshot() as snapshot:
            assert await snapshot.collection("items").get("1") == record


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_wal_is_bounded_beside_overlapping_read_only_transactions(tmp_path):
    async def read_record(tx):
        await tx.get("items", "0")
        await anyio.sleep(0.005)

    async def read_repeatedly():
        while True:
            await db.transact(read_record)

    max_wal_bytes = 0
    async with open_db(SQLiteWAL(tmp_path / "app.db")) as db, anyio.create_task_group() as tasks:
        for _ in range(6):
            tasks.start_soon(read_repeatedly)
            await anyio.sleep(0.001)
        for index in range(160):
            await db.collection("items").put("1", {"data": bytes([index]) * (MIB // 2)})
            max_wal_bytes = max(max_wal_bytes, (tmp_path / "app.db-wal").stat().st_size)
        tasks.cancel_scope.cancel()
    assert max_wal_bytes < 64 * MIB


class FailoverBackend(LimitedBackend):
    max_views = 32
    epoch = 0

    def get_epoch(self):
        return self.epoch

    def fail_over(self, entries):
        """Replace the store's contents with `entries`, and make the open views fail."""
        self.epoch += 1
        self.inner.turn(lambda view: dict.fromkeys(read_entries(view)) | entries)
        for view in self.open_views:
            view.inner = None


def read_entries(view):
    return dict(view.scan(b"", b"\xff", 10_000, False))


@pytest.mark.parametrize("is_wrapped", [False, True])
async def test_snapshot_after_a_failover_does_not_show_the_lost_commits(is_wrapped):
    backend = FailoverBackend(FaultInjectingBackend())
    async with open_db(with_faults(backend) if is_wrapped else backend) as db:
        items = db.collection("items")
        for index in range(16):
            await items.put("1", {"index": index})
            await db.snapshot()
        with closing(backend.inner.view()) as view:
            replicated_entries = read_entries(view)
        for _ in range(3):
            await items.put("1", {"index": "lost"})
        backend.fail_over(replicated_entries)
        await db.snapshot()
        expected = await items.put("1", {"index": "acknowledged"})
        async with db.snapshot() as snapshot:
            assert await snapshot.collection("items").get("1") == expected
