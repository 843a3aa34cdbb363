import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from feltdb_async import errors
from feltdb_async.backends.sqlite import SQLiteWAL, from_url

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX file semantics")


def read_files(path):
    return {file.name: file.read_bytes() for file in path.parent.iterdir()}


def test_url_names_relative_or_absolute_path_without_creating_files(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    assert from_url("sqlite:///app.db").location == str(path)
    assert from_url(f"sqlite:///{path}").location == str(path)
    assert read_files(path) == {}


@pytest.mark.parametrize(
    ("rest", "advice"),
    [
        ("app.db", "three slashes"),
        ("", "three slashes"),
        ("/", "three slashes"),
        (":memory:", "memory://"),
        ("/:memory:", "memory://"),
        ("/app.db?mode=ro", "query string"),
        ("/directory/", "path of a file"),
        ("/a\0b", "path of a file"),
    ],
)
def test_invalid_url_is_rejected_with_advice(rest, advice):
    with pytest.raises(errors.InvalidRequestError, match=advice):
        from_url(f"sqlite://{rest}")


@posix_only
def test_new_directories_and_files_are_private_and_names_are_literal(path, open_store):
    target = path.parent / "a" / "b" / "ü %41?mode=ro#.db"
    open_store(target).turn(lambda view: {b"k": b"v"})
    assert target.is_file()
    assert {file.stat().st_mode & 0o077 for file in path.parent.rglob("*")} == {0}


@posix_only
def test_a_symlink_shares_the_locks_of_its_target(path, open_store):
    link = path.with_name("link.db")
    link.symlink_to(path)
    open_store(link, "exclusive")
    with pytest.raises(errors.LocalStateLockedError, match='access="shared"'):
        open_store(path)


@pytest.mark.parametrize("journal_mode", ["DELETE", "WAL"])
def test_foreign_database_is_rejected_unmodified(path, open_store, journal_mode):
    with closing(sqlite3.connect(path)) as other:
        other.executescript(f"PRAGMA journal_mode = {journal_mode}; CREATE TABLE entries (key, value)")
    before = read_files(path)
    with pytest.raises(errors.UnsupportedDurableFormatError):
        open_store()
    assert read_files(path) == before


@pytest.mark.parametrize("text", [b"x", b"notes", b"notes\n" * 2000])
def test_non_database_file_is_rejected_unmodified(path, open_store, text):
    path.write_bytes(text)
    with pytest.raises(errors.UnsupportedDurableFormatError):
        open_store()
    assert read_files(path) == {"app.db": text}


def test_directory_is_rejected(path, open_store):
    path.mkdir()
    with pytest.raises(errors.UnsupportedDurableFormatError):
        open_store()
    assert list(path.parent.iterdir()) == [path]


def test_a_path_under_a_file_is_a_typed_error(path, open_store):
    path.write_bytes(b"x")
    with pytest.raises(errors.ServiceUnavailableError):
        open_store(path / "app.db")


def test_newer_format_is_rejected_unmodified(path, open_store):
    open_store().close()
    with closing(sqlite3.connect(path)) as newer:
        newer.execute("PRAGMA user_version = 2")
    before = read_files(path)
    with pytest.raises(errors.UnsupportedDurableFormatError, match="Upgrade"):
        open_store()
    assert read_files(path) == before


def test_eight_processes_open_one_new_path_at_once_and_lose_no_commit(start_program, open_store):
    program = """
        print("ready", flush=True)
        input()
        for _ in range(10):
            store = open_store()
            for _ in range(5):
                increment(store)
                assert store.get([b"n"]) != [None]
            store.close()
    """
    workers = [start_program(program) for _ in range(8)]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        print(file=worker.stdin, flush=True)
    assert [worker.communicate(timeout=60)[1] for worker in workers] == [""] * 8
    assert open_store().get([b"n"]) == [b"400"]


def test_commits_after_corrupt_wal_frame_are_reported_lost_until_mark_is_deleted(path, open_store, run_program):
    run_program("store = open_store()\nfor _ in range(100): increment(store)\nos._exit(0)")
    wal = path.with_name("app.db-wal")
    corrupted = bytearray(wal.read_bytes())
    corrupted[len(corrupted) // 2] ^= 1
    wal.write_bytes(corrupted)
    database = path.read_bytes()
    for _ in range(2):
        with pytest.raises(errors.JournalCorruptionError, match=r"100 were acknowledged.*delete .*-answered"):
            open_store()
    assert (path.read_bytes(), wal.read_bytes()) == (database, corrupted)
    path.with_name("app.db-answered").unlink()
    assert 0 < int(open_store().get([b"n"])[0]) < 100


@pytest.mark.parametrize("emptied", [False, True])
def test_older_or_truncated_database_is_rejected_unmodified(path, open_store, emptied):
    open_store().close()
    older = b"" if emptied else path.read_bytes()
    store = open_store()
    store.turn(lambda view: {b"k": b"v"})
    store.close()
    path.write_bytes(older)
    before = read_files(path)
    with pytest.raises(errors.JournalCorruptionError, match="older state"):
        open_store()
    assert read_files(path) == before


@pytest.mark.parametrize("tear", [lambda n: b"", lambda n: n[:20], lambda n: bytes(28), lambda n: n[:16] * 2])
def test_torn_high_water_mark_does_not_prevent_open(path, open_store, run_program, tear):
    run_program("increment(open_store()); os._exit(0)")
    mark_path = path.with_name("app.db-answered")
    mark_path.write_bytes(tear(mark_path.read_bytes()))
    assert open_store().get([b"n"]) == [b"1"]


def test_deleted_database_starts_empty_despite_stale_side_files(path, open_store, run_program):
    run_program("increment(open_store()); os._exit(0)")
    path.unlink()
    assert open_store().get([b"n"]) == [None]


def test_database_can_be_replaced_by_copy_of_another_store(path, open_store, run_program):
    run_program("store = open_store(); increment(store); store.close()")
    open_store(path.with_name("other.db")).close()
    shutil.copy(path.with_name("other.db"), path)
    assert open_store().get([b"n"]) == [None]


@posix_only
def test_database_deleted_while_open_is_not_recreated(path, open_store):
    open_store()
    path.unlink()
    with pytest.raises(errors.LocalStateLockedError, match="deleted"):
        open_store()


def test_a_backup_taken_through_sqlite_opens(path, open_store):
    open_store().turn(lambda view: {b"k": b"v" * 5000})
    with closing(sqlite3.connect(path)) as reader:
        reader.execute("VACUUM INTO ?", (str(path.with_name("backup.db")),))
    assert open_store(path.with_name("backup.db")).get([b"k"]) == [b"v" * 5000]


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_close_and_rejected_open_leak_no_descriptor(path):
    before = set(os.listdir("/proc/self/fd"))
    store = SQLiteWAL(path)
    for _ in range(2):
        store.open("exclusive")
        views = [store.view() for _ in range(12)]
        with pytest.raises(errors.LocalStateLockedError):
            SQLiteWAL(path).open("shared")
        store.close()
        with pytest.raises(errors.DatabaseClosedError):
            views[0].get([b"k"])
    assert set(os.listdir("/proc/self/fd")) <= before
