"""A handle's read cache never returns a value that a commit has replaced."""

import tracemalloc
from contextlib import closing

MIB = 1024 * 1024


def put(store, batch):
    store.turn(lambda view: batch)


def increment(store):
    store.turn(lambda view: {b"n": b"%d" % (int(view.get([b"n"])[0] or 0) + 1)})


def test_a_repeated_read_sees_each_commit_of_any_process(open_store, run_program):
    store = open_store()
    for expected in (None, b"1"):
        assert [store.get_nowait(b"n"), store.get_nowait(b"n")] == [expected] * 2
        increment(store)
    assert store.get_nowait(b"n") == b"2"
    run_program("increment(open_store())")
    assert store.get_nowait(b"n") == b"3"
    increment(store)
    assert store.get_nowait(b"n") == b"4"


def test_commit_is_visible_if_writer_crashes_before_releasing_seqlock(open_store, start_program):
    store = open_store()
    assert store.get_nowait(b"n") is None
    writer = start_program("""
        from feltdb_async.backends.sqlite.seqlock import SeqlockCounter
        store = open_store()
        enter = SeqlockCounter.__enter__
        SeqlockCounter.__enter__ = lambda self: (enter(self), print("begun", flush=True), input())
        SeqlockCounter.__exit__ = lambda *details: os._exit(0)
        increment(store)
    """)
    assert writer.stdout.readline() == "begun\n"
    assert store.get_nowait(b"n") is None
    writer.communicate("\n", timeout=60)
    assert store.get_nowait(b"n") == b"1"


def test_read_cache_size_is_bounded(open_store):
    store, keys = open_store(), [b"%d" % number for number in range(400)]
    put(store, dict.fromkeys(keys, bytes(100_000)))
    tracemalloc.start()
    try:
        assert all(len(store.get_nowait(key)) == 100_000 for key in keys)
        assert all(len(store.get([key])[0]) == 100_000 for key in keys)
        assert tracemalloc.get_traced_memory()[1] < 20 * MIB
    finally:
        tracemalloc.stop()


def test_a_view_and_the_reads_after_a_later_commit_do_not_see_each_others_values(open_store):
    store, other = open_store(), open_store()
    put(store, {b"a": b"old", b"b": b"old"})
    with closing(store.view()) as view:
        assert view.get([b"a", b"a", b"none"]) == [b"old", b"old", None]
        put(other, {b"a": b"new", b"b": b"new", b"none": b"new"})
        assert store.get([b"a"]) == [b"new"]
        assert view.get([b"a", b"b"]) == [b"old", b"old"]
        assert [store.get_nowait(b"b"), store.get_nowait(b"none")] == [b"new", b"new"]


def test_read_too_large_to_cache_is_merged_with_cached_values(open_store):
    store = open_store()
    put(store, {b"small": b"1", b"large": bytes(MIB)})
    assert store.get([b"small"]) == [b"1"]
    assert store.get([b"large", b"small", b"none", b"large"]) == [bytes(MIB), b"1", None, bytes(MIB)]
