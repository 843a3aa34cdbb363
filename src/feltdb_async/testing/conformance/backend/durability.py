"""Tests of durability across a close, a killed process and a power failure."""

import sys
from typing import Any

import pytest

from feltdb_async.backends import Access
from feltdb_async.testing import counter, flush_trace
from feltdb_async.testing.conformance.backend.base import (
    BackendTestBase,
    MakeBackend,
    OpenHandle,
    StartCounterProcess,
    StartWorker,
)
from feltdb_async.testing.handle import TIMEOUT_SECONDS, BackendHandle

REOPEN = "Broken rule: a closed backend can be opened again, and has its data."
DURABLE = "Broken rule: a durable backend keeps every batch whose turn has returned."
FLUSHED = "Broken rule: a durable backend flushes each batch before its turn returns."
MISSING = "Broken rule: is_missing returns True only if there is no store, and creates nothing."
READ_ONLY = "Broken rule: as_read_only returns a backend that reads the same store."
ATOMIC_AFTER_KILL = "Broken rule: a batch is atomic, so a kill leaves all of it or none."


class DurabilityTests(BackendTestBase):
    def test_a_closed_backend_opens_again_with_its_data(self, handle: BackendHandle, access: Access) -> None:
        handle.store({b"kept": b"1", b"gone": b"1"})
        for value in b"2", b"":
            handle.store({b"kept": value, b"gone": None})
            handle.close()
            handle.open(access)
            assert handle.read_contents() == {b"kept": value}, REOPEN

    def test_new_backend_object_reads_durable_data_in_each_access_mode(self, target: Any, opened: OpenHandle) -> None:
        if not target.durable:
            pytest.skip("The backend does not declare that it is durable.")
        for number, access in enumerate([*target.access_modes] * 2):
            handle = opened(access)
            with handle.view() as view:
                assert counter.read_counter(view) == number, DURABLE
            handle.turn(counter.increment)
            handle.close()

    def test_read_only_backend_reads_stored_data(
        self, handle: BackendHandle, make_backend: MakeBackend, loop_name: str
    ) -> None:
        handle.store({b"a": b"1"})
        handle.close()
        backend = make_backend() if handle.backend.durable else handle.backend
        reader = BackendHandle(backend.as_read_only(), loop_name)
        try:
            modes = reader.backend.access_modes
            reader.open("shared" if "shared" in modes else modes[0])
            assert reader.read_contents() == {b"a": b"1"}, READ_ONLY
        finally:
            reader.release()

    def test_killed_process_leaves_no_lost_or_partial_batch(
        self, opened: OpenHandle, access: Access, start_counting: StartCounterProcess
    ) -> None:
        process = start_counting(access)
        process.wait_for_turns(25)
        acknowledged_count = process.kill()
        handle = opened(access)
        with handle.view() as view:
            assert counter.read_counter(view) in (acknowledged_count, acknowledged_count + 1), DURABLE
            assert len(set(view.get(counter.KEYS))) == 1, ATOMIC_AFTER_KILL
        handle.turn(counter.increment)

    def test_each_batch_is_flushed_before_its_turn_returns(
        self, target: Any, access: Access, start_worker: StartWorker, tmp_path_factory: pytest.TempPathFactory
    ) -> None:
        reason = "the backend is networked" if target.networked else flush_trace.get_strace_error()
        if reason:
            pytest.skip(f"A flush cannot be observed, because {reason}.")
        trace_path = tmp_path_factory.mktemp("strace") / "trace.txt"
        command = [*flush_trace.STRACE_COMMAND, f"--output={trace_path}", sys.executable, "-m", flush_trace.__name__]
        exit_code = start_worker(command, access).wait(TIMEOUT_SECONDS)
        assert exit_code == 0, "The backend failed in another process. See the captured stderr."
        try:
            violations = flush_trace.find_violations(trace_path.read_text(encoding="ascii", errors="replace"))
        except flush_trace.UnobservableFlushError as error:
            pytest.skip(f"A flush cannot be observed, because {error}.")
        assert not violations, f"{FLUSHED} {violations[0]} The trace is in {trace_path}."

    def test_is_missing_is_true_only_without_a_store(
        self, make_backend: MakeBackend, opened: OpenHandle, access: Access, loop_name: str
    ) -> None:
        def call_is_missing() -> object:
            unopened_handle = BackendHandle(make_backend(), loop_name)
            try:
                return unopened_handle.is_missing()
            finally:
                unopened_handle.release()

        # False is always allowed here. It only means that the backend cannot tell.
        result = call_is_missing()
        assert isinstance(result, bool), MISSING
        assert call_is_missing() is result, f"{MISSING} A second call had another result."
        handle = opened(access)
        handle.store({b"a": b"1"})
        if make_backend() is not handle.backend:
            assert call_is_missing() is False, f"{MISSING} The store was open elsewhere."
        handle.close()
        assert call_is_missing() is False, f"{MISSING} The store was closed."
        handle.open(access)
        assert handle.read_contents() == {b"a": b"1"}, f"{MISSING} The data changed."
