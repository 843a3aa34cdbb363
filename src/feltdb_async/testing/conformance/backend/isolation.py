"""Tests of the isolation of views and turns within one backend object."""

from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from functools import partial
from threading import Event

import anyio
import anyio.lowlevel
import pytest

from feltdb_async.backends import AsyncBackend, Batch, View
from feltdb_async.testing import counter
from feltdb_async.testing.conformance.backend.base import BackendTestBase
from feltdb_async.testing.handle import FULL_KEY_RANGE, TIMEOUT_SECONDS, BackendHandle

SNAPSHOT_ISOLATION = "Broken rule: a view shows the instant at which it was taken, and no later write."
TURN_VIEW = "Broken rule: a turn's view holds every earlier batch."
FAILED_DECIDE = "Broken rule: an error from decide ends the turn and passes to the caller."
NONBLOCKING_READS = "Broken rule: reads do not wait for a turn to end."
ANY_THREAD = "Broken rule: a view can be opened, read and closed on different threads."
CONCURRENT_READS = "Broken rule: concurrent reads each get their own result."
CANCELLED = "Broken rule: a cancelled read leaves the backend usable."


class IsolationTests(BackendTestBase):
    def test_a_view_sees_no_later_write(self, handle: BackendHandle) -> None:
        with ExitStack() as open_views:
            views = []
            # No view is read before the last write, which catches one that starts at its first read.
            for value in b"1", b"2", b"3":
                handle.store({b"same": value, b"1": None, b"2": None, value: b"new"})
                views.append((open_views.enter_context(handle.view()), value))
            handle.store({b"same": None, b"later": b""})
            for view, value in views:
                _check_view(view, {b"same": value, value: b"new"})
            # This catches a view that starts a new transaction after each read.
            handle.store({b"same": b"4", b"1": b"4", b"2": None, b"3": None})
            for view, value in views:
                _check_view(view, {b"same": value, value: b"new"})

    def test_a_view_can_move_between_threads(self, handle: BackendHandle) -> None:
        handle.store({b"a": b"1"})
        # The opening thread stays alive, since a new thread could otherwise reuse its id.
        view = handle.open_view()
        try:
            self._call_with_timeout(partial(_check_view, view, {b"a": b"1"}), ANY_THREAD)
        finally:
            self._call_with_timeout(view.close, ANY_THREAD)

    def test_concurrent_reads_get_their_own_results(self, handle: BackendHandle) -> None:
        keys = [b"%d" % index for index in range(8)]
        handle.store({key: key for key in keys})
        backend, results = handle.backend, dict[bytes, object]()

        async def read_in_tasks(backend: AsyncBackend) -> None:
            async def read_key(key: bytes) -> None:
                results[key] = await backend.get([key])

            async with anyio.create_task_group() as tasks:
                for key in keys:
                    tasks.start_soon(read_key, key)

        def read_all_keys() -> None:
            if isinstance(backend, AsyncBackend):
                handle.portal.call(read_in_tasks, backend)
            else:
                # The engine reads on one thread, while the writer's thread reads in its turn.
                turn = handle.start_turn(lambda view: {key: view.get([key])[0] for key in keys})
                results.update({key: handle.get([key]) for key in keys})
                turn.result()

        self._call_with_timeout(read_all_keys, CONCURRENT_READS)
        assert results == {key: [key] for key in keys}, CONCURRENT_READS

    def test_a_turn_sees_every_earlier_batch(self, handle: BackendHandle) -> None:
        for number in range(1, 6):
            handle.turn(counter.increment)
            assert handle.get(counter.KEYS[:1]) == [b"%d" % number], TURN_VIEW

    def test_error_from_decide_propagates_and_ends_the_turn(self, handle: BackendHandle) -> None:
        error = LookupError("from decide")

        def fail(view: View) -> Batch:
            view.get([b"a"])
            raise error

        assert handle.start_turn(fail).exception(TIMEOUT_SECONDS) is error, FAILED_DECIDE
        assert wait([handle.start_turn(lambda view: {b"a": b"1"})], TIMEOUT_SECONDS).done, FAILED_DECIDE
        assert handle.read_contents() == {b"a": b"1"}, FAILED_DECIDE

    def test_reads_do_not_wait_for_a_turn(self, handle: BackendHandle) -> None:
        in_turn, may_finish = Event(), Event()

        def block_in_turn(view: View) -> Batch:
            in_turn.set()
            may_finish.wait()
            return {b"a": b"2"}

        handle.store({b"a": b"1"})
        with ThreadPoolExecutor(1) as reader:
            turn = handle.start_turn(block_in_turn)
            try:
                in_turn.wait(TIMEOUT_SECONDS)
                read = reader.submit(lambda: (handle.get([b"a"]), handle.read_contents()))
                assert wait([read], self.read_timeout_seconds).done, NONBLOCKING_READS
            finally:
                may_finish.set()
        turn.result(TIMEOUT_SECONDS)
        assert read.result() == ([b"1"], {b"a": b"1"}), SNAPSHOT_ISOLATION

    def test_a_cancelled_read_leaves_the_backend_usable(self, handle: BackendHandle) -> None:
        if not isinstance(backend := handle.backend, AsyncBackend):
            pytest.skip("The backend is not an AsyncBackend.")

        async def read_repeatedly() -> None:
            while True:
                assert await backend.get([b"a"]) == [b"1"], CANCELLED
                view = await backend.view()
                try:
                    assert await view.scan(*FULL_KEY_RANGE, 5, False) == [(b"a", b"1")], CANCELLED
                finally:
                    with anyio.CancelScope(shield=True):
                        await view.close()
                await anyio.lowlevel.checkpoint()

        async def cancel_at_each_step() -> None:
            for step_count in range(40):
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(read_repeatedly)
                    for _ in range(step_count):
                        await anyio.lowlevel.checkpoint()
                    tasks.cancel_scope.cancel()
                with anyio.move_on_after(self.read_timeout_seconds) as timeout_scope:
                    assert await backend.get([b"b", b"a"]) == [None, b"1"], CANCELLED
                assert not timeout_scope.cancelled_caught, CANCELLED

        handle.store({b"a": b"1"})
        try:
            handle.portal.call(cancel_at_each_step)
        except Exception as error:
            raise AssertionError(CANCELLED) from error
        handle.store({b"a": b"2"})
        assert handle.read_contents() == {b"a": b"2"}, CANCELLED


def _check_view(view: View, expected: dict[bytes, bytes]) -> None:
    """Check every way to read `view`, since a backend may implement each one separately."""
    keys = sorted({b"same", b"later", b"1", b"2", b"3", *expected})
    values = [expected.get(key) for key in keys]
    assert view.get(keys) == values, f"{SNAPSHOT_ISOLATION} Called get."
    with suppress(anyio.WouldBlock):
        assert view.get_nowait(keys) == values, f"{SNAPSHOT_ISOLATION} Called get_nowait."
    for reverse in False, True:
        pairs = sorted(expected.items(), reverse=reverse)
        assert view.scan(*FULL_KEY_RANGE, 100, reverse) == pairs, f"{SNAPSHOT_ISOLATION} Called scan with {reverse=}."
        assert view.scan_some(*FULL_KEY_RANGE, 100, reverse) == pairs, (
            f"{SNAPSHOT_ISOLATION} Called scan_some with {reverse=}."
        )
