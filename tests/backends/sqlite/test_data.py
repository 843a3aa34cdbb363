import random
import sqlite3
import threading
import time
from contextlib import closing

import pytest
from anyio import WouldBlock

from feltdb_async import errors

MIB = 1024 * 1024
AFTER_LAST_KEY = b"\xff" * 2001


def put(store, batch):
    store.turn(lambda view: batch)


def get_wal_size(path):
    return path.with_name("app.db-wal").stat().st_size


def test_reads_match_dict_model_for_every_size_of_key_value_and_batch(open_store):
    rng = random.Random(1)
    keys = [rng.randbytes(rng.choice([1, 2, 30, 2000])) for _ in range(600)] + [b"\0", b"\0\0"]
    store, model = open_store(), {}
    for count in [1, 2, 9, 65, 257, 600] * 3:
        batch = {
            key: None if rng.random() < 0.3 else rng.randbytes(rng.choice([0, 4, 250, 975, 9000]))
            for key in rng.sample(keys, count)
        }
        put(store, batch)
        model = {key: value for key, value in (model | batch).items() if value is not None}
        requested_keys = rng.choices(keys, k=count)
        assert (
            store.get(requested_keys)
            == [store.get_nowait(key) for key in requested_keys]
            == [model.get(k) for k in requested_keys]
        )
        low, high = sorted(rng.sample(keys, 2))
        expected_pairs = sorted(pair for pair in model.items() if low <= pair[0] < high)
        with closing(store.view()) as view:
            assert view.scan(low, high, count, False) == expected_pairs[:count]
            assert view.scan(low, high, count, True) == expected_pairs[::-1][:count]
            assert view.scan(b"", AFTER_LAST_KEY, 1000, False) == sorted(model.items())
    store.check()


def test_large_value_is_not_read_on_event_loop_and_compact_reclaims_its_space(open_store):
    store, value = open_store(), b"v" * 16 * MIB
    put(store, {b"a": value, b"b": value[:MIB], b"c": value[:5000]})
    with pytest.raises(WouldBlock):
        store.get_nowait(b"a")
    assert store.get([b"a"]) == [value]
    put(store, {b"a": None, b"b": b"short"})
    assert store.size() > 16 * MIB
    store.compact()
    assert store.size() < 100_000
    assert store.get([b"a", b"b", b"c"]) == [None, b"short", value[:5000]]


def test_view_keeps_the_state_from_when_it_was_opened(open_store):
    store, other = open_store(), open_store()
    put(store, {b"k": b"0"})
    views = [store.view_nowait()]
    with pytest.raises(WouldBlock):
        store.view_nowait()
    for n in range(1, 12):
        put(other, {b"k": b"%d" % n})
        views.append(store.view())
    other.compact()
    assert [int(view.get([b"k"])[0]) for view in views] == list(range(12))
    for view in views:
        view.close()
    put(other, {b"k": b"new"})
    assert store.get([b"k"]) == [store.get_nowait(b"k")] == [b"new"]


def test_a_write_waits_for_another_programs_transaction(path, open_store):
    store = open_store()
    with closing(sqlite3.connect(path, isolation_level=None, check_same_thread=False)) as other:
        other.execute("BEGIN IMMEDIATE")
        release = threading.Timer(0.05, other.rollback)
        release.start()
        put(store, {b"k": b"v"})
        release.join()
    assert store.get([b"k"]) == [b"v"]


@pytest.mark.parametrize("target", [b"key-0150", b"short-0150", b"long-0150", b"key-0151"])
@pytest.mark.parametrize("byte", [b"\x00", b"z"])
def test_changed_byte_of_key_or_value_fails_every_read(path, open_store, target, byte):
    store = open_store()
    data = {b"key-%04d" % n: b"short-%04d" % n for n in range(300)} | {b"key-0151": b"long-0150" * 200}
    put(store, data)
    store.compact()
    store.close()
    path.write_bytes(path.read_bytes().replace(target, byte + target[1:]))
    key = b"key-0151" if target in (b"long-0150", b"key-0151") else b"key-0150"
    store = open_store()
    with closing(store.view()) as view:
        for read in (
            lambda: store.get_nowait(key),
            lambda: view.get([key]),
            lambda: view.scan(b"key-", b"key.", 1000, False),
            lambda: view.scan(b"key-", b"key.", 1000, True),
            lambda: store.turn(lambda view: view.get([key])),
            store.check,
        ):
            with pytest.raises(errors.JournalCorruptionError):
                read()


@pytest.mark.parametrize("corrupt", [lambda b: b[:4096] + bytes(len(b) - 4096), lambda b: b[:-4096]])
def test_a_malformed_database_is_corruption(path, open_store, corrupt):
    store = open_store()
    put(store, {b"%d" % n: b"v" * 100 for n in range(300)})
    store.close()
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(errors.JournalCorruptionError):
        open_store()


def test_wal_stays_bounded_while_views_always_overlap(path, open_store):
    store, other, stop = open_store(), open_store(), threading.Event()

    def hold_overlapping_views():
        view = other.view()
        while not stop.is_set():
            time.sleep(0.002)
            earlier, view = view, other.view()
            earlier.close()
        view.close()

    reader = threading.Thread(target=hold_overlapping_views)
    reader.start()
    try:
        max_wal_size = 0
        for n in range(500):
            put(store, {b"k": bytes([n % 256]) * (MIB // 4)})
            max_wal_size = max(max_wal_size, get_wal_size(path))
    finally:
        stop.set()
        reader.join()
    assert max_wal_size < 64 * MIB


def test_the_wal_shrinks_after_a_long_view_ends(path, open_store):
    store = open_store()
    with closing(store.view()) as view:
        for n in range(24):
            put(store, {b"k": bytes([n]) * MIB})
        assert view.get([b"k"]) == [None]
    assert get_wal_size(path) > 24 * MIB
    for n in range(150):
        put(store, {b"small": b"%d" % n})
    assert get_wal_size(path) <= 8 * MIB
