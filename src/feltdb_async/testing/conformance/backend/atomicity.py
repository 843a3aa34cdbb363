"""Batches become visible all at once, whatever their size and their mix of puts and deletes."""

import time
from concurrent.futures import Future, wait
from typing import Final

from feltdb_async.backends import Batch
from feltdb_async.testing import counter
from feltdb_async.testing.conformance.backend.base import BackendTestBase
from feltdb_async.testing.handle import TIMEOUT_SECONDS, BackendHandle

ATOMICITY = "Broken rule: a batch is atomic, so no reader sees a part of it."
COMPLETE_BATCH = "Broken rule: a turn stores its whole batch, and a scan with a large limit returns all of it."

# A read that takes longer is assumed to need a lock that the paused writer holds.
_PAUSE_TIMEOUT_SECONDS: Final = 0.05
_MAX_PAUSED_SECONDS: Final = 10.0
_SAMPLE_SIZE: Final = 16


class AtomicityTests(BackendTestBase):
    def test_no_reader_sees_part_of_a_batch(self, handle: BackendHandle) -> None:
        _store_while_reading(handle, dict.fromkeys(counter.KEYS, b"0"))
        turns = [handle.start_turn(counter.increment) for _ in range(40)]
        while wait(turns[-1:], 0.0002).not_done:
            assert len(set(handle.get(counter.KEYS))) == 1, ATOMICITY
            pairs = handle.read_contents()
            assert len({pairs.get(key) for key in counter.KEYS}) == 1, ATOMICITY
        for turn in turns:
            turn.result()

    def test_deletes_commit_together_with_puts(self, handle: BackendHandle) -> None:
        handle.store({b"a": b"1", b"c": b"1"})
        _store_while_reading(handle, {b"a": None, b"b": b"2", b"c": None, b"d": b"2"})
        _store_while_reading(handle, {b"a": b"3", b"b": None, b"c": b"3", b"d": None})

    def test_a_batch_of_thousands_of_keys_is_not_split(self, handle: BackendHandle) -> None:
        keys = [b"%05d" % index for index in range(12_000)]
        # The engine deletes in bulk when it drops an index, and puts in bulk when it builds one.
        _store_while_reading(handle, dict.fromkeys(keys, b"v" * 100))
        assert len(handle.read_contents()) == len(keys), COMPLETE_BATCH
        _store_while_reading(handle, dict.fromkeys(keys))
        assert not handle.read_contents(), COMPLETE_BATCH


def _store_while_reading(handle: BackendHandle, batch: Batch) -> None:
    """Store `batch`, and check that a read between any two steps of the write sees all of it or none."""
    all_keys = list(batch)
    keys = [*all_keys[: -1 : max(len(all_keys) // _SAMPLE_SIZE, 1)], all_keys[-1]]
    old_values, new_values = handle.get(keys), [batch[key] for key in keys]
    reads: list[Future[list[bytes | None]]] = []
    deadline = time.monotonic() + _MAX_PAUSED_SECONDS

    def read_in_pause() -> bool:
        if time.monotonic() > deadline:
            return True
        # An unfinished read may have started before the last step, so it cannot replace a new one.
        if reads and not wait(reads[-1:], _PAUSE_TIMEOUT_SECONDS).done:
            return False
        reads.append(handle.start_get(keys))
        return bool(wait(reads[-1:], _PAUSE_TIMEOUT_SECONDS).done)

    turn = handle.start_turn(lambda view: dict(batch), read_in_pause)
    # These reads race with the steps that cannot be paused.
    results = []
    while wait([turn], 0.005).not_done and time.monotonic() < deadline + TIMEOUT_SECONDS:
        results.append(handle.get(keys))
    turn.result(0)
    for values in [*results, *(read.result(TIMEOUT_SECONDS) for read in reads)]:
        assert values in (old_values, new_values), f"{ATOMICITY} The batch had {len(batch):,} keys."
    assert handle.get(keys) == new_values, COMPLETE_BATCH
