import errno
import threading

import pytest

from feltdb_async import errors
from feltdb_async.backends.file import Disk, File
from tests.backends.file.support import (
    RecordingDisk,
    find_journal,
    open_backend,
    read_contents,
    read_files,
    read_stored,
    write_batch,
    write_files,
)

MIB = 1024 * 1024


def get_compaction_threads():
    return [thread for thread in threading.enumerate() if thread.name == "feltdb-compaction"]


def test_writes_between_compaction_steps_are_preserved(tmp_path):
    model = {b"%05d" % number: b"old" for number in range(3000)}
    with open_backend(tmp_path) as store:
        write_batch(store, dict(model))
        for step in range(12):
            store.compact_step()
            batch = {b"%05d" % step: b"new", b"%05d" % (2999 - step): None, b"z%d" % step: b""}
            write_batch(store, batch)
            model = {key: value for key, value in (model | batch).items() if value is not None}
        while store.compact_step():
            pass
    assert find_journal(tmp_path).name == "journal-00000002.felt"
    assert read_stored(tmp_path) == model


def test_journal_size_stays_bounded_under_repeated_overwrites(tmp_path):
    with open_backend(tmp_path) as store:
        for number in range(400):
            write_batch(store, {b"key": b"%05d" % number * 10_000})
            for thread in get_compaction_threads():
                assert thread.daemon
                thread.join()
            assert store.size() < 4 * MIB
    assert read_stored(tmp_path) == {b"key": b"00399" * 10_000}


def test_open_compacts_oversized_journal(tmp_path):
    with open_backend(tmp_path, auto_compact=False) as store:
        write_batch(store, {b"key": bytes(5 * MIB)})
        write_batch(store, {b"key": b"small"})
    with open_backend(tmp_path) as store:
        assert store.size() < 200
        assert read_contents(store) == {b"key": b"small"}


def test_close_aborts_compaction_and_leaves_no_temporary_file_or_thread(tmp_path):
    model = {b"%05d" % number: b"" for number in range(20_000)}
    with open_backend(tmp_path) as store:
        write_batch(store, model | {b"waste": bytes(3 * MIB)})
        write_batch(store, {b"waste": None})
    assert get_compaction_threads() == []
    with open_backend(tmp_path) as store:
        assert store.compact_step()
        assert "draft.felt" in read_files(tmp_path)
    assert "draft.felt" not in read_files(tmp_path)
    assert read_stored(tmp_path) == model


@pytest.mark.parametrize("access", File.access_modes)
@pytest.mark.parametrize(
    ("call", "skip"), [("create", 0), ("write", 0), ("write", 1), ("write", 2), ("flush", 0), ("rename", 0)]
)
def test_full_disk_fails_only_the_compaction(tmp_path, access, call, skip):
    disk = RecordingDisk()
    with open_backend(tmp_path, access, disk=disk) as store:
        write_batch(store, {b"a": b"1"})
        disk.fail(call, errno.ENOSPC, skip=skip)
        with pytest.raises(errors.StorageFullError):
            store.compact()
        assert "draft.felt" not in read_files(tmp_path)
        write_batch(store, {b"b": b"2"})
        store.compact()
    assert read_stored(tmp_path) == {b"a": b"1", b"b": b"2"}


def test_compaction_without_free_space_is_logged_and_commits_continue(tmp_path, caplog):
    class FullDisk(Disk):
        def free_bytes(self, directory):
            return 0

    with open_backend(tmp_path, disk=FullDisk()) as store:
        write_batch(store, {b"key": bytes(3 * MIB)})
        write_batch(store, {b"key": b"1"})
        for thread in get_compaction_threads():
            thread.join()
        write_batch(store, {b"key": b"2"})
    assert "second copy" in caplog.text
    assert read_stored(tmp_path) == {b"key": b"2"}


def test_commits_are_rejected_after_rename_flush_fails(tmp_path):
    disk = RecordingDisk()
    with open_backend(tmp_path, disk=disk) as store:
        write_batch(store, {b"a": b"1"})
        disk.fail("flush_directory")
        with pytest.raises(errors.StorageError):
            store.compact()
        with pytest.raises(errors.RecoveryRequiredError):
            write_batch(store, {b"b": b"2"})
    assert len(list(tmp_path.glob("journal-*"))) == 2
    assert read_stored(tmp_path) == {b"a": b"1"}


def test_crash_before_any_file_operation_keeps_every_acknowledged_commit(tmp_path):
    path, disk, images, acknowledged = tmp_path / "live", RecordingDisk(), [], 0
    path.mkdir()
    disk.before = lambda call: images.append((read_files(path), acknowledged))
    with open_backend(path, disk=disk) as store:
        for number in range(1, 7):
            write_batch(store, {b"n": b"%d" % number})
            acknowledged = number
            if number == 3:
                store.compact()
    assert [call for call in disk.calls if call in ("rename", "flush_directory")][-2:] == ["rename", "flush_directory"]
    for image, min_value in images:
        write_files(tmp_path / "copy", image)
        assert int(read_stored(tmp_path / "copy").get(b"n", 0)) in (min_value, min_value + 1)
        assert "draft.felt" not in read_files(tmp_path / "copy")
