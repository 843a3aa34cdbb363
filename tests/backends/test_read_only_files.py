"""A read-only handle modifies no file, whatever state the store is in and whoever opens it meanwhile."""

import json
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from feltdb_async import JournalCorruptionError, LocalStateLockedError, ServiceUnavailableError, dump, open_db
from feltdb_async.backends.file.journal_format import MARKER_BYTES
from feltdb_async.backends.file_lock import FileLock
from feltdb_async.work import Queue
from tests.formats import archives, checks
from tests.support.stores import make_store_spec

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's file locks")]
each_kind = pytest.mark.parametrize("kind", ["file", "sqlite"])


def read_file_states(directory):
    paths = [directory, *directory.rglob("*")]
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


async def create_store(kind, directory, state):
    """Leave a store with one record in `directory`, closed or as its killed writer would."""
    live = directory if state == "closed" else directory.with_name("live")
    async with make_store_spec(kind, live).open() as db:
        await db.collection("items").put("1", {"count": 1})
        if state != "closed":
            shutil.copytree(live, directory)
    if state == "data files only":
        for pattern in ("*.lock", "*-lock", "*-access", "*-pulse", "*-shm"):
            for path in list(directory.rglob(pattern)):
                path.unlink()
    return make_store_spec(kind, directory)


@each_kind
@pytest.mark.parametrize("state", ["closed", "killed", "data files only"])
async def test_reading_modifies_no_file(tmp_path, kind, state):
    store = await create_store(kind, tmp_path / "store", state)
    expected_states = read_file_states(tmp_path / "store")
    async with store.open(read_only=True) as db:
        assert (await db.collection("items").get("1")).value == {"count": 1}
        assert (await db.verify()).records == 1
        assert await db.size() > 0
        assert await db.backup(tmp_path / "backup") == 1
    assert read_file_states(tmp_path / "store") == expected_states


READ_WITHOUT_WRITE_PERMISSION = """
import asyncio, os, sys
from feltdb_async import open_db

async def count_items(target):
    async with open_db(target, read_only=True) as db:
        return (await db.verify()).records

asyncio.run(count_items(sys.argv[1]))  # Imports every module while it is still readable.
if os.geteuid() == 0:
    os.seteuid(65534)
print([asyncio.run(count_items(target)) for target in sys.argv[1:]])
"""


@each_kind
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_store_in_read_only_directory_is_readable(kind, anyio_backend):
    # Another user cannot traverse the parents of tmp_path.
    with tempfile.TemporaryDirectory() as root:
        states = ["closed", "killed", "data files only"]
        stores = [await create_store(kind, Path(root, state, "store"), state) for state in states]
        async with (live := make_store_spec(kind, Path(root, "open"))).open() as writer:
            await writer.collection("items").put("1", {})
            for path in [Path(root), *Path(root).rglob("*")]:
                path.chmod(0o555 if path.is_dir() else 0o444)
            command = [sys.executable, "-c", READ_WITHOUT_WRITE_PERMISSION, *(it.target for it in [*stores, live])]
            result = subprocess.run(command, capture_output=True, text=True, check=False)
            for path in [Path(root), *Path(root).rglob("*")]:
                path.chmod(0o700)
        assert (result.stderr, result.stdout) == ("", "[1, 1, 1, 1]\n")


@each_kind
@pytest.mark.parametrize("state", ["closed", "killed"])
async def test_writers_come_and_go_during_snapshot(tmp_path, kind, state):
    store = await create_store(kind, tmp_path / "store", state)
    async with store.open(read_only=True) as db, db.snapshot() as snapshot:
        for count in (2, 3):
            async with open_db(store.target, access="exclusive") as writer:
                await writer.collection("items").put("1", {"count": count, "padding": bytes(count * 10_000)})
                await writer.compact()
                if count == 3:
                    assert (await db.collection("items").get("1")).value["count"] == count
            assert (await db.collection("items").get("1")).value["count"] == count
            assert (await snapshot.collection("items").get("1")).value == {"count": 1}


async def test_idle_reader_does_not_keep_wal_alive(tmp_path):
    store = await create_store("sqlite", tmp_path / "store", "closed")
    async with store.open(read_only=True) as db:
        async with store.open() as writer:
            await writer.collection("items").put("2", {})
        assert list(tmp_path.rglob("*-wal")) == []
        assert await db.collection("items").count() == 2


async def test_snapshot_fails_when_another_program_checkpoints_under_it(tmp_path):
    store = await create_store("sqlite", tmp_path / "store", "closed")
    async with store.open(read_only=True) as db, db.snapshot() as snapshot:
        with closing(sqlite3.connect(tmp_path / "store" / "store.db", autocommit=True)) as connection:
            connection.execute("CREATE TABLE other (value)")
            connection.execute("PRAGMA wal_checkpoint")
        with pytest.raises(ServiceUnavailableError, match="Another program modified"):
            await snapshot.collection("items").count()
        assert await db.collection("items").count() == 1


async def test_reader_is_rejected_while_writer_uses_deleted_wal(tmp_path):
    store = make_store_spec("sqlite", tmp_path)
    async with store.open():
        (tmp_path / "store.db-wal").unlink()
        with pytest.raises(LocalStateLockedError):
            await store.open(read_only=True)


async def test_store_that_lost_its_wal_is_corrupt(tmp_path):
    store = await create_store("sqlite", tmp_path / "store", "killed")
    (tmp_path / "store" / "store.db-wal").unlink()
    with pytest.raises(JournalCorruptionError):
        await store.open(read_only=True)


@pytest.mark.parametrize(("held_lock", "expected_count"), [(None, 1), ("writer.lock", 0), ("access.lock", 0)])
async def test_last_frame_without_marker_is_read_unless_its_writer_is_alive(tmp_path, held_lock, expected_count):
    store = await create_store("file", tmp_path / "store", "killed")
    (journal,) = tmp_path.glob("store/store/journal-*")
    journal.write_bytes(journal.read_bytes().rstrip(b"\0")[:-MARKER_BYTES])
    with closing(FileLock(journal.with_name(held_lock or "compaction.lock"))) as lock, lock:
        db = await store.open(read_only=True)
    async with db:
        assert await db.collection("items").count() == expected_count
        async with store.open() as writer:
            await writer.collection("items").put("2", {})
        assert await db.collection("items").count() == 2


@each_kind
async def test_released_store_is_read_without_upgrade(tmp_path, kind):
    target, _, _ = await archives.load_archive(f"{kind}-2", tmp_path / "released")
    expected_states = read_file_states(tmp_path / "released")
    async with open_db(target, read_only=True) as db:
        assert db.deployment.format_version == 2
        await checks.check_values(db.collection("values"))
        await checks.check_history(db.collection("people"))
        page = await db.collection("orders").query([("address.city", "==", "Bern")], order_by="-total")
        assert [record.id for record in page.records] == ["1", "2"]
        record_count = (await db.verify()).records
        assert [text async for text in dump(db)]
        await db.backup(f"sqlite:///{tmp_path}/copy.db")
        assert read_file_states(tmp_path / "released") == expected_states
        async with open_db(target) as writer:
            await writer.collection("items").put("after upgrade", {})
            assert await db.collection("items").get("after upgrade")
    async with open_db(f"sqlite:///{tmp_path}/copy.db", read_only=True) as copy:
        assert (await copy.verify()).records == record_count


RUN_COMMANDS = """
import json, sys
from feltdb_async.cli import main

for sys.argv[1:] in json.loads(sys.argv[1]):
    try:
        main()
    except SystemExit as error:
        assert not error.code, sys.argv
"""


@each_kind
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_commands_that_only_read_modify_no_file(tmp_path, kind, anyio_backend):
    store = make_store_spec(kind, tmp_path / "store")
    async with store.open() as db:
        await db.collection("items").put("1", {})
        await Queue(db, "mail").enqueue({})
    expected_states, target = read_file_states(tmp_path / "store"), store.target
    commands = [
        *[[name, target] for name in ("info", "verify", "dump")],
        *[[name, target, "items"] for name in ("query", "export")],
        *[[name, target, str(tmp_path / name)] for name in ("backup", "copy")],
        ["get", target, "items", "1"],
        ["index", "list", target, "items"],
        ["keys", "list", target],
        ["jobs", "counts", target],
        ["jobs", "list", target, "mail"],
    ]
    result = subprocess.run(
        [sys.executable, "-c", RUN_COMMANDS, json.dumps(commands)], capture_output=True, check=False
    )
    assert (result.returncode, result.stderr) == (0, b"")
    assert read_file_states(tmp_path / "store") == expected_states
