"""Waiting for a write lock that its holder does not release, as when the holder is suspended."""

import threading
from contextlib import closing, contextmanager

import anyio
import pytest

from feltdb_async import InvalidRequestError, LocalStateLockedError, StorageWriteFailedError
from feltdb_async.backends.file_lock import FileLock
from tests.support.stores import SHARED_KINDS, make_store_spec

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("kind", SHARED_KINDS)]


@contextmanager
def hold_write_lock(directory):
    (path,) = *directory.glob("store/writer.lock"), *directory.glob("*-lock")
    with closing(FileLock(path)) as lock, lock:
        yield


def get_lock_threads():
    return [thread for thread in threading.enumerate() if thread.name == "feltdb-lock"]


async def test_write_fails_after_lock_timeout_and_handle_keeps_working(tmp_path, kind):
    store = make_store_spec(kind, tmp_path)
    async with store.open(lock_timeout=0.1) as db:
        items = db.collection("items")
        await items.put("before", {})
        with hold_write_lock(tmp_path):
            for _ in range(2):
                with pytest.raises(StorageWriteFailedError, match=r"lock_timeout=0\.1 s") as raised:
                    await items.put("rejected", {})
                assert raised.value.committed is False
            assert await items.count() == 1
            (lock_thread,) = get_lock_threads()
        lock_thread.join()
        # The wait that timed out has not kept the lock.
        async with store.open() as other:
            await other.collection("items").put("other", {})
        await items.put("after", {})
        assert await items.count() == 3


async def test_write_continues_when_lock_is_released_in_time(tmp_path, kind):
    async with make_store_spec(kind, tmp_path).open() as db:
        async with anyio.create_task_group() as tasks:
            with hold_write_lock(tmp_path):
                tasks.start_soon(db.collection("items").put, "1", {})
                while not get_lock_threads():
                    await anyio.sleep(0.005)
                assert await db.collection("items").count() == 0
        assert await db.collection("items").count() == 1


async def test_open_fails_after_lock_timeout(tmp_path, kind):
    store = make_store_spec(kind, tmp_path)
    async with store.open():
        with hold_write_lock(tmp_path), pytest.raises(LocalStateLockedError, match=r"lock_timeout=0\.05 s"):
            await store.open(lock_timeout=0.05)


async def test_open_is_cancelled_while_waiting_for_lock(tmp_path, kind):
    store = make_store_spec(kind, tmp_path)
    await (await store.open()).close()
    earlier_threads = set(threading.enumerate())
    with hold_write_lock(tmp_path), anyio.move_on_after(0.05) as scope:
        await store.open(lock_timeout=3600)
    assert scope.cancelled_caught
    assert set(threading.enumerate()) <= earlier_threads


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_close_does_not_wait_for_lock_timeout(tmp_path, kind, anyio_backend):
    store = make_store_spec(kind, tmp_path)
    db = await store.open(lock_timeout=3600)
    await db.collection("items").put("1", {})
    with hold_write_lock(tmp_path):
        await db.close()
    async with store.open() as db:
        assert await db.collection("items").count() == 1


@pytest.mark.parametrize("lock_timeout", [0, -1, None, "5"])
async def test_invalid_lock_timeout_is_rejected(tmp_path, kind, lock_timeout):
    with pytest.raises(InvalidRequestError, match="lock_timeout must be a positive number"):
        await make_store_spec(kind, tmp_path).open(lock_timeout=lock_timeout)
    assert list(tmp_path.iterdir()) == []
