import random
import shutil
import threading

import pytest
from anyio import WouldBlock

from feltdb_async import errors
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


def test_nowait_reads_raise_would_block_only_until_caught_up(tmp_path):
    with open_backend(tmp_path, "shared") as first, open_backend(tmp_path, "shared") as second:
        write_batch(first, {b"a": b"1"})
        assert first.get_nowait(b"a") == b"1"
        with pytest.raises(WouldBlock):
            second.get_nowait(b"a")
        with pytest.raises(WouldBlock):
            second.view_nowait()
        assert second.get([b"a"]) == [b"1"]
        assert second.get_nowait(b"a") == b"1"


def test_readers_neither_wait_for_a_flush_nor_see_its_frame(tmp_path):
    disk = RecordingDisk()
    seen = []
    with open_backend(tmp_path, "shared", disk=disk) as first, open_backend(tmp_path, "shared") as second:
        disk.before = lambda call: call == "flush" and seen.extend([first.get_nowait(b"a"), *second.get([b"a"])])
        write_batch(first, {b"a": b"1"})
        disk.before = lambda call: None
    assert seen == [None, None]


def test_commit_is_visible_to_all_handles_after_its_marker_write_fails(tmp_path):
    disk = RecordingDisk()
    with open_backend(tmp_path, "shared", disk=disk) as first, open_backend(tmp_path, "shared") as second:
        write_batch(first, {b"a": b"1"})
        disk.fail("write", skip=1)
        write_batch(first, {b"a": b"2"})
        assert first.get([b"a"]) == second.get([b"a"]) == [b"2"]
        write_batch(second, {b"b": b"3"})
    assert read_stored(tmp_path) == {b"a": b"2", b"b": b"3"}


@pytest.mark.parametrize("seed", range(5))
def test_handles_that_write_compact_and_reopen_in_any_order_agree(tmp_path, seed):
    rng, model = random.Random(seed), {}
    with (
        open_backend(tmp_path, "shared") as a,
        open_backend(tmp_path, "shared") as b,
        open_backend(tmp_path, "shared") as c,
    ):
        for step in range(400):
            store, action, key = rng.choice([a, b, c]), rng.random(), b"%d" % rng.randrange(20)
            if action < 0.3:
                model[key] = b"%d" % step * rng.choice([1, 3000])
                write_batch(store, {key: model[key]})
            elif action < 0.4:
                model.pop(key, None)
                write_batch(store, {key: None})
            elif action < 0.85:
                store.compact_step()
            elif action < 0.88:
                store.close()
                store.open("shared")
            else:
                assert read_contents(store) == model
                store.check()
    assert find_journal(tmp_path).name > "journal-00000003"
    assert read_stored(tmp_path) == model


def test_idle_handle_catches_up_after_compactions_and_keeps_its_views(tmp_path):
    with open_backend(tmp_path, "shared") as first, open_backend(tmp_path, "shared") as idle_store:
        write_batch(idle_store, {b"a": b"old"})
        view = idle_store.view()
        for batch in ({b"a": None}, {b"b": b"new"}):
            write_batch(first, batch)
            first.compact()
        assert read_contents(idle_store) == {b"b": b"new"}
        assert view.get([b"a", b"b"]) == [b"old", None]


def test_eight_processes_share_one_new_path_and_lose_no_update(tmp_path):
    code = """
        store = File(sys.argv[1])
        print(flush=True)
        sys.stdin.read()
        store.open("shared")
        def increment(view):
            global written_value
            written_value = int(view.get([b"n"])[0] or 0) + 1
            return {b"n": b"%d" % written_value, b"padding": bytes(20_000)}
        for _ in range(100):
            store.turn(increment)
            assert int(store.get([b"n"])[0]) >= written_value
        store.check()
        store.close()
    """
    path = tmp_path / "new" / "store"
    processes = [start_python(code, path) for _ in range(8)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    for process in processes:
        process.stdout.close()
    assert [process.wait() for process in processes] == [0] * 8
    assert read_stored(path)[b"n"] == b"800"


@pytest.mark.parametrize(
    ("action", "fatal_call", "recovered_entries"),
    [
        ("store.turn(lambda view: {b'late': b''})", "flush", {b"late": b""}),
        ("store.compact()", "flush", {}),
        ("store.compact()", "rename", {}),
        ("store.compact()", "flush_directory", {}),
    ],
)
def test_process_crash_during_write_does_not_affect_other_handles(tmp_path, action, fatal_call, recovered_entries):
    code = f"""
        disk = Disk()
        store = File(sys.argv[1], disk=disk)
        store.open("shared")
        disk.{fatal_call} = lambda *arguments: os._exit(9)
        {action}
    """
    disk = RecordingDisk()
    with open_backend(tmp_path, "shared", disk=disk) as store:
        write_batch(store, {b"a": b"1"})
        with start_python(code, tmp_path) as process:
            assert process.wait() == 9
        assert read_contents(store) == {b"a": b"1"}
        disk.calls.clear()
        write_batch(store, {b"b": b"2"})
        assert ("flush_directory" in disk.calls) == (fatal_call == "flush_directory")
    assert read_stored(tmp_path) == {b"a": b"1", b"b": b"2"} | recovered_entries
    assert [name for name in read_files(tmp_path) if name.startswith(("draft", "journal"))] == [
        find_journal(tmp_path).name
    ]


def test_follower_raises_on_corrupt_commit_instead_of_skipping_it(tmp_path):
    with open_backend(tmp_path, "shared") as first, open_backend(tmp_path, "shared") as second:
        write_batch(first, {b"a": b"value"})
        find_journal(tmp_path).write_bytes(find_journal(tmp_path).read_bytes().replace(b"value", b"VALUE"))
        with pytest.raises(errors.JournalCorruptionError):
            second.view()
        with pytest.raises(errors.JournalCorruptionError):
            write_batch(second, {b"b": b""})


def test_reader_sees_every_acknowledged_commit_during_compaction(tmp_path):
    acknowledged = [0]

    def write_repeatedly():
        for number in range(1, 600):
            write_batch(first, {b"n": b"%d" % number, b"padding": bytes(20_000)})
            acknowledged[0] = number

    with open_backend(tmp_path, "shared") as first, open_backend(tmp_path, "shared") as second:
        writer = threading.Thread(target=write_repeatedly)
        writer.start()
        try:
            while writer.is_alive():
                min_value = acknowledged[0]
                assert int(second.get([b"n"])[0] or 0) >= min_value
        finally:
            writer.join()
    assert acknowledged == [599]


def test_compaction_does_not_recreate_deleted_store(tmp_path):
    path = tmp_path / "store"
    with open_backend(path, "shared") as store:
        shutil.rmtree(path)
        with pytest.raises(errors.RecoveryRequiredError):
            store.compact()
    assert not path.exists()
