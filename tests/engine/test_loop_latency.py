"""The event loop stays responsive. These tests count operations instead of measuring time."""

import gc
from types import SimpleNamespace

import anyio.lowlevel
import pytest

from feltdb_async.core.query import point_reads
from feltdb_async.core.schema.rows import unpack_live_row
from feltdb_async.engine import blocking_driver, gil_handoff
from feltdb_async.testing.conformance.database.queries import create_populated_collection
from tests.support.stores import make_store_spec

pytestmark = pytest.mark.anyio


def count_gc_tracked_members():
    gc.collect()
    return sum(len(container) for container in gc.get_objects() if type(container) in (list, tuple, dict, set))


@pytest.mark.parametrize("kind", ["memory", "file"])
async def test_garbage_collector_does_not_traverse_stored_records(kind, tmp_path):
    async with make_store_spec(kind, tmp_path).open() as db:
        await db.collection("things").create_index("n")
        before = count_gc_tracked_members()
        things = await create_populated_collection(db, [{"n": n} for n in range(20_000)])
        await things.put("last", {})  # Releases the last large request.
        assert count_gc_tracked_members() - before < 5000
        async with db.snapshot():
            await things.delete_where([("n", ">=", 0)])
            await things.put("last", {})
            assert count_gc_tracked_members() - before < 5000


async def test_gil_handoff_blocks_only_once_if_reacquiring_the_gil_is_slow(monkeypatch):
    now = 0.0

    class LongJob:
        def wait_blocking(self, seconds):
            nonlocal now
            now += seconds + 0.005
            return False

    monkeypatch.setattr(gil_handoff, "time", SimpleNamespace(perf_counter=lambda: now, process_time=lambda: now))
    assert not gil_handoff._wait_for_job(LongJob())
    assert 0 < now < 0.01


@pytest.mark.parametrize("kind", ["memory", "sqlite"])
async def test_other_tasks_run_between_the_large_values_of_one_read(kind, tmp_path, monkeypatch):
    unpacked_rows, observed_counts = [], set()
    monkeypatch.setattr(blocking_driver, "_SECONDS_PER_SLICE", 0)
    monkeypatch.setattr(
        point_reads,
        "unpack_live_row",
        lambda stored, now_us: unpacked_rows.append(1) or unpack_live_row(stored, now_us),
    )

    async def observe_progress():
        while True:
            observed_counts.add(len(unpacked_rows))
            await anyio.lowlevel.checkpoint()

    async with make_store_spec(kind, tmp_path).open() as db, anyio.create_task_group() as tasks:
        things = await create_populated_collection(db, [{"text": "x" * 1_100_000}] * 8)
        tasks.start_soon(observe_progress)
        assert all(await things.get_many([f"{n:05}" for n in range(8)]))
        tasks.cancel_scope.cancel()
    assert len(observed_counts & {*range(1, 8)}) >= 3  # trio may run one task twice in a row.
