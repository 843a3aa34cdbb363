"""Tests of several backend objects and processes that open one store."""

import time
from concurrent.futures import Future
from threading import Event
from typing import Any

import pytest

from feltdb_async.backends import Access, Batch, View
from feltdb_async.errors import LocalStateLockedError
from feltdb_async.testing import counter
from feltdb_async.testing.conformance.backend.base import (
    BackendTestBase,
    MakeBackend,
    OpenHandle,
    StartCounterProcess,
    require_access,
)
from feltdb_async.testing.handle import TIMEOUT_SECONDS

EXCLUSIVE_ACCESS = "Broken rule: a second open raises LocalStateLockedError if either opener has exclusive access."
FRESH_VIEW = "Broken rule: a new view holds every batch whose turn has returned, whoever wrote it."
ONE_WRITER = "Broken rule: the turn excludes every other writer of the store, and sees their batches."


class SharingTests(BackendTestBase):
    def test_exclusive_store_rejects_a_second_opener(
        self, target: Any, make_backend: MakeBackend, opened: OpenHandle
    ) -> None:
        require_access(target, "exclusive")
        if make_backend() is target:
            pytest.skip("The store lives in one backend object.")
        first = opened("exclusive")
        for access in target.access_modes:
            _check_open_is_rejected(opened, access)
        first.store({b"a": b"1"})
        first.close()
        assert opened("exclusive").read_contents() == {b"a": b"1"}, "Broken rule: a failed open releases its locks."

    def test_a_shared_store_rejects_an_exclusive_opener(self, target: Any, opened: OpenHandle) -> None:
        require_access(target, "exclusive")
        require_access(target, "shared")
        opened("shared")
        _check_open_is_rejected(opened, "exclusive")

    def test_an_exclusive_store_rejects_another_process(
        self, target: Any, opened: OpenHandle, start_counting: StartCounterProcess
    ) -> None:
        require_access(target, "exclusive")
        start_counting("exclusive").wait_for_turns(1)
        _check_open_is_rejected(opened, "exclusive")

    def test_each_opener_sees_the_others_writes_at_once(self, target: Any, opened: OpenHandle) -> None:
        require_access(target, "shared")
        first, other = opened("shared"), opened("shared")
        for number, (writer, reader) in enumerate([(first, other), (other, first)] * 3):
            writer.store({b"a": (value := b"%d" % number)})
            if number < 3:
                assert reader.get([b"a"]) == [value], FRESH_VIEW
            assert reader.read_contents() == {b"a": value}, FRESH_VIEW

    def test_a_turn_excludes_other_openers(self, target: Any, opened: OpenHandle) -> None:
        require_access(target, "shared")
        first, other = opened("shared"), opened("shared")
        other_decided, other_turns = Event(), list[Future[None]]()

        def increment_and_signal(view: View) -> Batch:
            batch = counter.increment(view)
            other_decided.set()
            return batch

        def increment_during_other_turn(view: View) -> Batch:
            batch = counter.increment(view)
            if not other_turns:
                other_turns.append(other.start_turn(increment_and_signal))
                other_decided.wait(0.1)
            return batch

        # Check only the final count, since a backend may run both `decide` calls and then repeat one.
        first.turn(increment_during_other_turn)
        other_turns[0].result(TIMEOUT_SECONDS)
        assert first.get(counter.KEYS[:1]) == [b"2"], ONE_WRITER

    def test_racing_processes_lose_no_turn(
        self, target: Any, opened: OpenHandle, start_counting: StartCounterProcess
    ) -> None:
        require_access(target, "shared")
        handle, process = opened("shared"), start_counting("shared")
        process.wait_for_turns(1)
        delays = [0.2]

        def add_one_after_delay(view: View) -> Batch:
            """Give the other process time to commit after this read. A repeated call does not wait again."""
            batch = counter.increment(view)
            time.sleep(delays.pop() if delays else 0)
            return batch

        for _ in range(30):
            handle.turn(add_one_after_delay)
        acknowledged_count = 30 + process.kill()
        # This also checks that the killed process's write lock is released.
        handle.turn(counter.increment)
        with handle.view() as view:
            assert counter.read_counter(view) - 1 in (acknowledged_count, acknowledged_count + 1), ONE_WRITER


def _check_open_is_rejected(opened: OpenHandle, access: Access) -> None:
    try:
        opened(access)
    except LocalStateLockedError:
        return
    except Exception as error:
        raise AssertionError(EXCLUSIVE_ACCESS) from error
    raise AssertionError(EXCLUSIVE_ACCESS)
