"""Outdated views of the in-memory table stay correct, and their cost is bounded."""

import random
import tracemalloc

import pytest

from feltdb_async import Memory
from tests.support.call_counter import count_calls
from tests.support.stores import make_store_spec


def write_batch(backend, batch):
    backend.turn(lambda view: batch)


@pytest.mark.parametrize("seed", range(4))
def test_views_keep_their_state_when_other_views_are_dropped_in_any_order(seed):
    generator, backend, state, views = random.Random(seed), Memory(), {}, []
    keys = [bytes([number]) for number in range(1, 13)]
    for step in range(400):
        batch = {key: generator.choice([None, b"%d" % step]) for key in generator.sample(keys, 3)}
        write_batch(backend, batch)
        state = {key: value for key, value in (state | batch).items() if value is not None}
        if generator.random() < 0.5:
            views.append((backend.view(), state))
        while views and generator.random() < len(views) / 24:
            del views[generator.randrange(len(views))]
        for view, expected in views:
            assert view.get(keys) == [*map(view.get_one, keys)] == [*map(expected.get, keys)]
            assert view.scan(b"", b"\xff", 100, False) == sorted(expected.items())


def test_batch_cost_does_not_depend_on_the_number_of_views():
    def count_batch_calls(view_count):
        backend, views = Memory(), []
        for index in range(view_count):
            views.append(backend.view())
            write_batch(backend, {b"counter": b"%d" % index})
        with count_calls() as counter:
            for index in range(20):
                write_batch(backend, {b"%d" % index: b"", b"counter": None if index % 2 else b""})
        return counter.call_count

    assert count_batch_calls(300) < 1.1 * count_batch_calls(1)


def test_values_are_freed_with_the_views_that_need_them():
    backend, value_bytes = Memory(), 100_000
    tracemalloc.start()
    try:
        oldest_view = backend.view()
        for _ in range(100):
            short_view = backend.view()
            for _ in range(3):
                write_batch(backend, {b"key": bytes(value_bytes)})
        assert tracemalloc.get_traced_memory()[0] < 8 * value_bytes
        assert oldest_view.get([b"key"]) == [None]
        del oldest_view, short_view
        assert tracemalloc.get_traced_memory()[0] < 2 * value_bytes
    finally:
        tracemalloc.stop()


@pytest.mark.anyio
@pytest.mark.parametrize("kind", ["memory", "file"])
async def test_query_on_old_snapshot_skips_newer_records_outside_the_event_loop(kind, tmp_path):
    record_count = 6000
    async with make_store_spec(kind, tmp_path).open() as db:
        await db.collection("items").put("old", {})
        async with db.snapshot() as snapshot:
            for start in range(0, record_count, 2000):
                async with db.transaction() as tx:
                    for index in range(start, start + 2000):
                        tx.put("items", str(index), {})
            with count_calls() as counter:
                page = await snapshot.collection("items").query(limit=10)
    assert [record.id for record in page.records] == ["old"]
    assert counter.call_count < record_count
