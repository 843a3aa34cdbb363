import errno
import random
import tracemalloc

import pytest

from feltdb_async import errors
from feltdb_async.backends.file import Disk, File, journal_format
from feltdb_async.backends.file.journal_format import FRAME_HEADER_BYTES, JOURNAL_HEADER_BYTES, MARKER_BYTES
from tests.backends.file.support import (
    RecordingDisk,
    find_journal,
    flip_bits,
    open_backend,
    read_contents,
    read_files,
    read_stored,
    write_batch,
    write_files,
)

FIRST_JOURNAL = "journal-00000001.felt"
BATCHES = [{b"a": b"one"}, {b"b": b"two"}, {b"c": b"six"}]
ALL_ENTRIES = {b"a": b"one", b"b": b"two", b"c": b"six"}
FRAME_BYTES = FRAME_HEADER_BYTES + 7 + MARKER_BYTES
JOURNAL_END = JOURNAL_HEADER_BYTES + 3 * FRAME_BYTES


@pytest.fixture
def crash_image(tmp_path):
    """The files of a store whose process stopped after three commits."""
    with open_backend(tmp_path) as store:
        for batch in BATCHES:
            write_batch(store, batch)
        return read_files(tmp_path)


def test_the_bytes_of_format_1_are_fixed(tmp_path):
    journal_bytes = bytes.fromhex(
        "46454c544a524e4c01000000010000000000000073616c7473616c74"
        "00000000000000003800000000000000000000000000000041984bb1"
        "73616c7473616c7401000000000000000700000000000000a0286a10416fa738"
        "a14161436f6e65"
        "73616c7473616c74010000000000000066656c743a656e64"
    )
    write_files(tmp_path, {FIRST_JOURNAL: journal_bytes})
    assert read_stored(tmp_path) == {b"a": b"one"}
    assert find_journal(tmp_path).read_bytes() == journal_bytes


@pytest.mark.parametrize("bits", [0x01, 0xFF])
@pytest.mark.parametrize("compacted", [False, True])
def test_any_flipped_byte_of_closed_store_returns_correct_data_or_raises(tmp_path, compacted, bits):
    with open_backend(tmp_path) as store:
        write_batch(store, BATCHES[0])
        if compacted:
            store.compact()
        write_batch(store, BATCHES[1] | BATCHES[2])
    image = read_files(tmp_path)
    for name, data in image.items():
        for offset in range(len(data)):
            corrupted = image | {name: flip_bits(data, offset, bits)}
            write_files(tmp_path, corrupted)
            try:
                assert read_stored(tmp_path) == ALL_ENTRIES
            except errors.JournalCorruptionError:
                assert read_files(tmp_path) == corrupted


def test_truncated_closed_journal_returns_correct_data_or_raises(tmp_path, crash_image):
    image = read_files(tmp_path)
    for size in range(JOURNAL_END - MARKER_BYTES):
        write_files(tmp_path, image | {FIRST_JOURNAL: image[FIRST_JOURNAL][:size]})
        with pytest.raises(errors.JournalCorruptionError):
            read_stored(tmp_path)
    write_files(tmp_path, image | {FIRST_JOURNAL: image[FIRST_JOURNAL][: JOURNAL_END - MARKER_BYTES]})
    assert read_stored(tmp_path) == ALL_ENTRIES


@pytest.mark.parametrize("filler", [b"", bytes(500), random.Random(1).randbytes(500)], ids=["short", "0", "junk"])
def test_a_torn_tail_loses_nothing_over_two_restarts(tmp_path, crash_image, filler):
    for size in range(JOURNAL_END - FRAME_BYTES, JOURNAL_END):
        write_files(tmp_path, crash_image | {FIRST_JOURNAL: crash_image[FIRST_JOURNAL][:size] + filler})
        with open_backend(tmp_path) as store:
            write_batch(store, {b"d": b""})
            image = read_files(tmp_path)
        write_files(tmp_path, image)
        expected = ALL_ENTRIES if size >= JOURNAL_END - MARKER_BYTES else BATCHES[0] | BATCHES[1]
        assert read_stored(tmp_path) == expected | {b"d": b""}


@pytest.mark.parametrize("frame", range(3))
@pytest.mark.parametrize("offset_in_frame", [0, 8, 16, 23, FRAME_HEADER_BYTES + 3])
def test_corrupt_commit_is_reported_with_its_offset_in_bounded_memory(tmp_path, crash_image, frame, offset_in_frame):
    start = JOURNAL_HEADER_BYTES + frame * FRAME_BYTES
    image = {FIRST_JOURNAL: flip_bits(crash_image[FIRST_JOURNAL], start + offset_in_frame) + bytes(4_000_000)}
    write_files(tmp_path, image)
    tracemalloc.start()
    try:
        with pytest.raises(errors.JournalCorruptionError, match=f"offset {start}:"):
            read_stored(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()
    assert read_files(tmp_path) == image


def test_zeroed_range_over_several_frames_is_corruption(tmp_path, crash_image):
    start = JOURNAL_HEADER_BYTES + FRAME_BYTES - MARKER_BYTES
    data = crash_image[FIRST_JOURNAL]
    image = crash_image | {
        FIRST_JOURNAL: data[:start] + bytes(JOURNAL_END - MARKER_BYTES - start) + data[JOURNAL_END - MARKER_BYTES :]
    }
    write_files(tmp_path, image)
    with pytest.raises(errors.JournalCorruptionError):
        read_stored(tmp_path)
    assert read_files(tmp_path) == image


def test_lost_markers_are_restored_and_the_last_frame_is_first_rewritten_and_flushed(tmp_path, crash_image):
    data = bytearray(crash_image[FIRST_JOURNAL])
    for end in (JOURNAL_END, JOURNAL_END - FRAME_BYTES):
        data[end - MARKER_BYTES : end] = bytes(MARKER_BYTES)
    write_files(tmp_path, crash_image | {FIRST_JOURNAL: data})
    disk = RecordingDisk()
    with open_backend(tmp_path, disk=disk) as store:
        assert disk.calls[:4] == ["write", "truncate", "flush", "write"]
        assert read_contents(store) == ALL_ENTRIES
        assert find_journal(tmp_path).read_bytes() == crash_image[FIRST_JOURNAL][:JOURNAL_END]


@pytest.mark.parametrize("payload", [b"\x01", b"\xa1\x61a\x41b", b"\xa1\x41a\xd8\x23\x61x", b"\xa1"])
def test_frame_with_invalid_payload_is_corruption(tmp_path, crash_image, payload):
    salt = crash_image[FIRST_JOURNAL][JOURNAL_HEADER_BYTES:][:8]
    frame = journal_format.encode_frame_header(salt, 4, payload) + payload + journal_format.encode_marker(salt, 4)
    write_files(tmp_path, crash_image | {FIRST_JOURNAL: crash_image[FIRST_JOURNAL][:JOURNAL_END] + frame})
    with pytest.raises(errors.JournalCorruptionError):
        read_stored(tmp_path)


def test_check_detects_corruption_after_open(tmp_path, crash_image):
    with open_backend(tmp_path) as store:
        store.check()
        find_journal(tmp_path).write_bytes(
            flip_bits(find_journal(tmp_path).read_bytes(), JOURNAL_HEADER_BYTES + FRAME_HEADER_BYTES)
        )
        with pytest.raises(errors.JournalCorruptionError, match=f"offset {JOURNAL_HEADER_BYTES}:"):
            store.check()


def test_a_commit_is_a_write_a_flush_and_a_marker(tmp_path):
    disk = RecordingDisk()
    with open_backend(tmp_path, disk=disk) as store:
        write_batch(store, BATCHES[0])
        disk.calls.clear()
        write_batch(store, BATCHES[1])
        assert disk.calls == ["write", "flush", "write"]


@pytest.mark.parametrize("access", File.access_modes)
@pytest.mark.parametrize(
    ("call", "code", "error"),
    [
        ("write", errno.ENOSPC, errors.StorageFullError),
        ("write", errno.EIO, errors.StorageWriteFailedError),
        ("flush", errno.ENOSPC, errors.StorageFullError),
        ("flush", errno.EIO, errors.StorageSyncFailedError),
    ],
)
def test_failed_commit_is_rolled_back_and_later_commits_succeed(tmp_path, access, call, code, error):
    disk = RecordingDisk()
    with open_backend(tmp_path, access, disk=disk) as store:
        write_batch(store, BATCHES[0])
        disk.fail(call, code)
        with pytest.raises(error):
            write_batch(store, {b"rejected": b"x"})
        assert disk.calls[-2:] == ["truncate", "flush"]
        assert b"rejected" not in find_journal(tmp_path).read_bytes()
        write_batch(store, BATCHES[1])
        assert read_contents(store) == BATCHES[0] | BATCHES[1]
    assert read_stored(tmp_path) == BATCHES[0] | BATCHES[1]


def test_failed_rollback_rejects_all_later_writes(tmp_path):
    disk = RecordingDisk()
    with open_backend(tmp_path, disk=disk) as store:
        write_batch(store, BATCHES[0])
        disk.fail("flush", times=2)
        with pytest.raises(errors.DurabilityFailureError):
            write_batch(store, BATCHES[1])
        disk.calls.clear()
        with pytest.raises(errors.RecoveryRequiredError):
            write_batch(store, BATCHES[2])
        assert read_contents(store) == BATCHES[0]
    assert disk.calls == []
    assert read_stored(tmp_path) == BATCHES[0]


def test_short_writes_are_completed(tmp_path):
    class ShortWriteDisk(Disk):
        def write(self, handle, offset, data):
            return super().write(handle, offset, data[:5])

    with open_backend(tmp_path, disk=ShortWriteDisk()) as store:
        write_batch(store, BATCHES[0])
        store.compact()
        write_batch(store, BATCHES[1] | BATCHES[2])
    assert read_stored(tmp_path) == ALL_ENTRIES


@pytest.mark.parametrize(("keys", "length"), [(3, 700_000), (30, 70_000), (8192 * 2, 1), (70_000, 0)])
def test_large_batch_encodes_identically_in_chunks_and_round_trips(tmp_path, keys, length):
    batch = {b"%d" % number: b"v" * length for number in range(keys)}
    chunks = journal_format.encode_in_chunks(batch | {b"gone": None})
    assert len(chunks) > 1
    assert b"".join(chunks) == journal_format.encode_batch(batch | {b"gone": None})
    with open_backend(tmp_path) as store:
        write_batch(store, batch)
        write_batch(store, {b"next": b""})
    assert read_stored(tmp_path) == batch | {b"next": b""}
