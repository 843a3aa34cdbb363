"""An open store whose files are deleted, renamed, replaced or copied loses no acknowledged write."""

import errno
import os
import shutil
import sqlite3
import stat
import subprocess
import sys
from contextlib import AsyncExitStack, closing

import pytest

from feltdb_async import File, Increment, LocalStateLockedError, RecoveryRequiredError, StorageWriteFailedError, open_db
from feltdb_async.backends.sqlite.checkpoints import MAX_WAL_BYTES
from tests.support.stores import DURABLE_KINDS, make_store_spec

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's file locks")]
each_kind = pytest.mark.parametrize("kind", DURABLE_KINDS)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


async def read_ids(store):
    async with store.open(create=False) as db:
        await db.verify()
        return [record.id for record in (await db.collection("items").query()).records]


async def assert_writes_are_rejected(db):
    for write in (lambda: db.collection("items").put("rejected", {}), db.compact):
        with pytest.raises(RecoveryRequiredError, match="while the store was open") as raised:
            await write()
        assert raised.value.committed is False


@each_kind
async def test_write_fails_after_directory_is_deleted(tmp_path, kind):
    async with make_store_spec(kind, tmp_path / "live").open() as db:
        await db.collection("items").put("first", {})
        shutil.rmtree(tmp_path / "live")
        await assert_writes_are_rejected(db)
    assert list(tmp_path.iterdir()) == []


def replace_directory(backup, live):
    shutil.rmtree(live)
    backup.rename(live)


def replace_each_file(backup, live):
    for path in read_files(live):
        path.unlink()
    shutil.copytree(backup, live, dirs_exist_ok=True)


def overwrite_data_file(backup, live):
    for path in (*live.glob("*-wal"), *live.glob("*-shm")):
        path.unlink()
    for path in (*backup.glob("*.db"), *backup.glob("*-answered"), *backup.glob("store/*.felt")):
        shutil.copyfile(path, live / path.relative_to(backup))


@each_kind
@pytest.mark.parametrize("restore", [replace_directory, replace_each_file, overwrite_data_file])
async def test_handle_does_not_modify_backup_restored_under_it(tmp_path, kind, restore):
    live, backup = tmp_path / "live", tmp_path / "backup"
    async with make_store_spec(kind, live).open() as db:
        await db.collection("items").put("first", {})
        await db.backup(make_store_spec(kind, backup).target)
        await db.collection("items").put("second", {})
        restore(backup, live)
        expected_files = read_files(live)
        await assert_writes_are_rejected(db)
    assert read_files(live) == expected_files
    assert await read_ids(make_store_spec(kind, live)) == ["first"]


async def test_write_fails_after_journal_is_overwritten_with_its_own_earlier_copy(tmp_path):
    async with open_db(tmp_path) as db:
        await db.collection("items").put("first", {})
        (journal,) = tmp_path.glob("journal-*")
        earlier_contents = journal.read_bytes()
        await db.collection("items").put("second", {})
        assert journal.stat().st_size == len(earlier_contents)
        journal.write_bytes(earlier_contents)
        await assert_writes_are_rejected(db)
    assert journal.read_bytes() == earlier_contents


@pytest.mark.parametrize("restore", [os.replace, shutil.copyfile])
async def test_write_fails_after_database_is_replaced_by_its_vacuum_copy(tmp_path, restore):
    store, database, copy = make_store_spec("sqlite", tmp_path), tmp_path / "store.db", tmp_path / "copy.db"
    async with store.open() as db:
        await db.collection("items").put("first", {})
        with closing(sqlite3.connect(database)) as connection:
            connection.execute("VACUUM INTO ?", [str(copy)])
        await db.collection("items").put("second", {})
        expected_contents = copy.read_bytes()
        restore(copy, database)
        await assert_writes_are_rejected(db)
    assert database.read_bytes() == expected_contents


@each_kind
async def test_renamed_directory_keeps_working_and_its_replacement_is_not_modified(tmp_path, kind):
    live, renamed = tmp_path / "live", tmp_path / "renamed"
    async with make_store_spec(kind, live).open() as db, AsyncExitStack() as snapshots:
        await db.backup(make_store_spec(kind, tmp_path / "backup").target)
        live.rename(renamed)
        (tmp_path / "backup").rename(live)
        expected_files = read_files(live)
        # Each snapshot needs a connection of its own on SQLiteWAL.
        for index in range(3):
            await db.collection("items").put(str(index), {})
            snapshot = await snapshots.enter_async_context(db.snapshot())
            assert await snapshot.collection("items").count() == index + 1
        await snapshots.aclose()
        await db.compact()
        await db.verify()
        await db.collection("items").put("3", {})
    assert read_files(live) == expected_files
    assert await read_ids(make_store_spec(kind, renamed)) == ["0", "1", "2", "3"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_wal_stays_bounded_after_directory_is_renamed(tmp_path, anyio_backend):
    async with make_store_spec("sqlite", tmp_path / "live").open() as db:
        (tmp_path / "live").rename(tmp_path / "renamed")
        for index in range(48):
            await db.collection("items").put("large", {"data": bytes([index]) * 500_000})
        assert (tmp_path / "renamed" / "store.db-wal").stat().st_size < 2 * MAX_WAL_BYTES


SIDE_FILES = [
    *[(kind, f"store/{name}") for kind in ("file", "file-shared") for name in ("access.lock", "writer.lock", "*.lock")],
    *[("sqlite", f"store.db-{suffix}") for suffix in ("lock", "access", "pulse", "shm")],
]


@pytest.mark.parametrize(("kind", "pattern"), SIDE_FILES)
async def test_open_is_rejected_until_handles_with_deleted_side_file_are_closed(tmp_path, kind, pattern):
    store = make_store_spec(kind, tmp_path)
    async with AsyncExitStack() as held:
        handles = [await held.enter_async_context(store.open()) for _ in range(1 if kind == "file" else 2)]
        for path in list(tmp_path.glob(pattern)):
            path.unlink()
        # The first attempt creates the file again, which must not satisfy the second.
        for _ in range(2):
            with pytest.raises(LocalStateLockedError):
                await store.open()
        for expected_count, db in enumerate(handles * 2, 1):
            await db.collection("items").upsert("counter", {"count": Increment(1)})
            assert (await handles[0].collection("items").get("counter")).value == {"count": expected_count}
    async with store.open() as db:
        assert (await db.collection("items").get("counter")).value == {"count": expected_count}


@pytest.mark.parametrize(
    ("kind", "name"),
    [("file-shared", "store/witness.felt"), ("file-shared", "store/compaction.lock"), ("sqlite", "store.db-answered")],
)
async def test_deleting_side_file_that_coordinates_no_commits_has_no_effect(tmp_path, kind, name):
    store = make_store_spec(kind, tmp_path)
    async with store.open() as first:
        (tmp_path / name).unlink()
        async with store.open() as second:
            await second.collection("items").put("1", {})
            await first.collection("items").put("2", {})
            await first.compact()
    assert await read_ids(store) == ["1", "2"]


@pytest.mark.parametrize("pattern", ["store.db-wal", "store.db-*"])
@pytest.mark.parametrize("writes_again", [False, True])
async def test_commits_in_deleted_wal_are_saved(tmp_path, pattern, writes_again):
    store = make_store_spec("sqlite", tmp_path)
    async with store.open() as db:
        await db.collection("items").put("first", {})
        for path in list(tmp_path.glob(pattern)):
            path.unlink()
        with pytest.raises(LocalStateLockedError):
            await store.open()
        if writes_again:
            await assert_writes_are_rejected(db)
    assert await read_ids(store) == ["first"]


async def test_overlapping_compactions_lose_nothing_after_compaction_lock_is_deleted(tmp_path):
    first, second = (File(tmp_path, auto_compact=False) for _ in range(2))
    async with open_db(first, access="shared") as db, open_db(second, access="shared"):
        await db.collection("items").put("first", {})
        assert first.compact_step()
        (tmp_path / "compaction.lock").unlink()
        assert second.compact_step()
        with pytest.raises(StorageWriteFailedError, match="replaced during the compaction"):
            while first.compact_step():
                pass
    async with open_db(tmp_path) as db:
        assert await db.collection("items").count() == 1


OPEN_WITH_SQLITE = """
import sqlite3, sys
connection = sqlite3.connect(sys.argv[1])
connection.execute("SELECT count(*) FROM entries")
connection.close()
"""


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_copying_open_database_in_its_own_process_keeps_it_locked(tmp_path, anyio_backend):
    live = tmp_path / "live"
    async with make_store_spec("sqlite", live).open() as db:
        await db.collection("items").put("1", {})
        shutil.copytree(live, tmp_path / "first copy")
        subprocess.run([sys.executable, "-c", OPEN_WITH_SQLITE, live / "store.db"], check=True)
        await db.collection("items").put("2", {})
        # This copy is what the owner would leave behind if it were killed now.
        shutil.copytree(live, tmp_path / "second copy")
    assert await read_ids(make_store_spec("sqlite", tmp_path / "second copy")) == ["1", "2"]


async def test_reopening_beside_open_handle_leaks_no_descriptors(tmp_path):
    store, descriptor_counts = make_store_spec("sqlite", tmp_path), []
    async with store.open():
        for _ in range(4):
            async with store.open():
                pass
            descriptor_counts.append(len(os.listdir("/proc/self/fd")))
    assert descriptor_counts[-1] <= descriptor_counts[1]


@each_kind
async def test_store_is_created_where_directories_cannot_be_flushed(tmp_path, kind, monkeypatch):
    flush, rejected_descriptors = os.fsync, []

    def flush_regular_file(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            rejected_descriptors.append(descriptor)
            raise OSError(errno.EINVAL, "Invalid argument")
        flush(descriptor)

    monkeypatch.setattr(os, "fsync", flush_regular_file)
    store = make_store_spec(kind, tmp_path / "new")
    async with store.open() as db:
        await db.collection("items").put("first", {})
    assert rejected_descriptors
    assert await read_ids(store) == ["first"]


@each_kind
async def test_backup_saves_data_after_directory_is_deleted(tmp_path, kind):
    async with make_store_spec(kind, tmp_path / "live").open() as db:
        await db.collection("items").put("first", {})
        shutil.rmtree(tmp_path / "live")
        await db.backup(make_store_spec(kind, tmp_path / "backup").target)
    assert await read_ids(make_store_spec(kind, tmp_path / "backup")) == ["first"]
