import os
import struct

import pytest

from feltdb_async import errors
from feltdb_async.backends.file import Disk, File, from_url
from tests.backends.file.support import (
    RecordingDisk,
    find_journal,
    open_backend,
    read_contents,
    read_files,
    read_stored,
    start_python,
    write_batch,
)

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and file modes")


def test_puts_and_deletes_survive_a_reopen_of_the_same_object(tmp_path):
    with open_backend(tmp_path) as store:
        write_batch(store, {b"a": b"1", b"empty": b"", b"large": bytes(range(256)) * 4000, b"gone": b"x"})
        write_batch(store, {b"a": b"2", b"gone": None, b"never": None})
    store.open("exclusive")
    assert read_contents(store) == {b"a": b"2", b"empty": b"", b"large": bytes(range(256)) * 4000}
    assert store.get_nowait(b"a") == b"2"
    store.close()
    store.close()
    with pytest.raises(errors.DatabaseClosedError):
        store.get_nowait(b"a")


def test_path_is_resolved_at_construction_and_not_accessed_until_open(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = File("data")
    monkeypatch.chdir(tmp_path.parent)
    assert store.location == str(tmp_path / "data")
    assert read_files(tmp_path) == {}


@pytest.mark.parametrize("path", ["", None, b"data", 3, "a\x00b"])
def test_invalid_path_is_rejected(path):
    with pytest.raises(errors.InvalidRequestError):
        File(path)


def test_file_url_round_trips_its_path(tmp_path):
    path = tmp_path / "a b?#%é"
    assert from_url(path.as_uri()).path == path


@pytest.mark.parametrize("url", ["file://", "file://data/x", "file:///x?mode=ro", "file:///x#y", "file://[/"])
def test_ambiguous_file_url_is_rejected(url):
    with pytest.raises(errors.InvalidRequestError):
        from_url(url)


def test_creation_flushes_every_parent_directory(tmp_path):
    flushed = []

    class FlushRecordingDisk(Disk):
        def flush_directory(self, directory):
            flushed.append(directory)

    with open_backend(tmp_path / "a" / "b", disk=FlushRecordingDisk()):
        assert flushed == [tmp_path.parent, tmp_path, tmp_path / "a", tmp_path / "a" / "b"]


@posix_only
def test_files_are_private_and_compaction_preserves_custom_mode(tmp_path):
    path = tmp_path / "store"
    with open_backend(path) as store:
        assert (path.stat().st_mode & 0o777, find_journal(path).stat().st_mode & 0o777) == (0o700, 0o600)
        find_journal(path).chmod(0o660)
        store.compact()
        assert find_journal(path).stat().st_mode & 0o777 == 0o660


def test_small_store_uses_little_space_and_reading_writes_nothing(tmp_path):
    with open_backend(tmp_path) as store:
        write_batch(store, {b"a": b"1"})
        assert store.size() < 40_000
    assert sum(map(len, read_files(tmp_path).values())) < 200
    disk = RecordingDisk()
    with open_backend(tmp_path, disk=disk) as store:
        write_batch(store, {})
    assert not {"write", "flush", "flush_directory", "truncate"} & set(disk.calls)


def test_directory_with_only_system_files_becomes_a_store(tmp_path):
    (tmp_path / "lost+found").mkdir()
    (tmp_path / ".gitkeep").touch()
    assert read_stored(tmp_path) == {}


@pytest.mark.parametrize("target", [".", "notes.txt", "notes.txt/below"])
def test_foreign_directory_or_regular_file_is_rejected_unmodified(tmp_path, target):
    (tmp_path / "notes.txt").write_bytes(b"mine")
    with pytest.raises(errors.UnsupportedDurableFormatError):
        read_stored(tmp_path / target)
    assert read_files(tmp_path) == {"notes.txt": b"mine"}


def test_newer_format_is_rejected_without_adding_a_file(tmp_path):
    (tmp_path / "journal-00000001.felt").write_bytes(b"FELTJRNL" + struct.pack("<I", 2) + b"?" * 99)
    before = read_files(tmp_path)
    with pytest.raises(errors.UnsupportedDurableFormatError, match="Upgrade"):
        read_stored(tmp_path)
    assert read_files(tmp_path) == before


def test_store_with_missing_journal_is_corrupt(tmp_path):
    read_stored(tmp_path)
    find_journal(tmp_path).unlink()
    before = read_files(tmp_path)
    with pytest.raises(errors.JournalCorruptionError, match="missing"):
        read_stored(tmp_path)
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("call", ["create", "write", "flush", "rename", "flush_directory"])
def test_failed_creation_releases_all_locks(tmp_path, call):
    disk = RecordingDisk()
    disk.fail(call, times=9)
    with pytest.raises(errors.ServiceUnavailableError, match="Input/output error"):
        File(tmp_path, disk=disk).open("exclusive")
    assert "draft.felt" not in read_files(tmp_path)
    assert read_stored(tmp_path) == {}


@pytest.mark.parametrize("modes", [("exclusive", "exclusive"), ("exclusive", "shared"), ("shared", "exclusive")])
def test_exclusive_access_conflicts_with_any_other_handle(tmp_path, modes):
    with open_backend(tmp_path, modes[0]), pytest.raises(errors.LocalStateLockedError, match='access="shared"'):
        File(tmp_path).open(modes[1])


@posix_only
def test_forked_child_does_not_affect_data_lock_or_compaction(tmp_path):
    code = """
        from feltdb_async.errors import FeltDBError
        def attempt(call):
            try:
                call()
            except FeltDBError as error:
                print(error.code, flush=True)
        store = File(sys.argv[1])
        store.open("exclusive")
        store.turn(lambda view: {b"a": b"1"})
        store.compact_step()
        if os.fork() == 0:
            attempt(lambda: store.turn(lambda view: {b"child": b""}))
            attempt(lambda: store.get_nowait(b"a"))
            store.close()
            sys.exit()
        os.wait()
        attempt(lambda: File(sys.argv[1]).open("exclusive"))
        while store.compact_step():
            store.turn(lambda view: {b"b": b"2"} if view.get([b"b"]) == [None] else {})
    """
    with start_python(code, tmp_path) as process:
        assert process.stdout.read().split() == ["DATABASE_CLOSED", "DATABASE_CLOSED", "STATE_LOCKED"]
    assert process.returncode == 0
    assert find_journal(tmp_path).name == "journal-00000002.felt"
    assert read_stored(tmp_path) == {b"a": b"1", b"b": b"2"}
