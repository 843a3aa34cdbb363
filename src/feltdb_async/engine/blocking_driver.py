"""The driver for a `BlockingBackend`.

Invariants:

- A write transaction is one job on the writer thread. The event loop never flushes or waits for the write lock.
- A read runs on the event loop while reads are fast and it would not block, and otherwise on the reader thread.
- Only one thread uses a backend's view at a time.
"""

import threading
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, Final

from anyio import WouldBlock

from feltdb_async.backends.base import Access, Batch, BlockingBackend, View
from feltdb_async.backends.file_lock import open_cancelled
from feltdb_async.core.read_plan import PartialScan, ReadPlan, ReadStep, Scan, run_plan, run_plan_async
from feltdb_async.engine.clock import StoreClock
from feltdb_async.engine.driver import BackendDriver, OpenView, ViewLimiter, make_closed_error, to_read_error
from feltdb_async.engine.event_loop import Loop
from feltdb_async.engine.gil_handoff import GilHandoff
from feltdb_async.engine.read_scheduler import SECONDS_PER_YIELD, ReadScheduler
from feltdb_async.engine.single_write_wait import SingleWriteWait
from feltdb_async.engine.worker_thread import Job, WorkerThread

_SECONDS_PER_SLICE: Final = 4 * SECONDS_PER_YIELD


class BlockingDriver(BackendDriver):
    def __init__(self, backend: BlockingBackend, clock: StoreClock, loop: Loop) -> None:
        self._backend = backend
        self._clock = clock
        self._writer = WorkerThread("feltdb-writer", loop)
        self._reader = WorkerThread("feltdb-reader", loop)
        # Verification reads the whole store, and must not delay other reads.
        self._verifier = WorkerThread("feltdb-checker", loop)
        self._gil_handoff = GilHandoff(loop)
        self._single_write_wait = SingleWriteWait(self._writer)
        self._views: set[_BlockingView] = set()
        self._view_limiter = ViewLimiter(backend.max_views)
        self._is_opened = False
        self._is_closed = False
        self._scheduler = ReadScheduler(loop)
        self.expect_write = self._single_write_wait.expect_write  # type: ignore[method-assign]
        self.get_nowait = backend.get_nowait  # type: ignore[method-assign]

    async def is_missing(self) -> bool:
        return await self._writer.submit(self._backend.is_missing).wait_for_result()

    async def open(self, access: Access) -> None:
        cancelled = threading.Event()

        def open_backend() -> None:
            with open_cancelled.set(cancelled):
                self._backend.open(access)
            self._is_opened = True

        try:
            await self._writer.submit(open_backend).wait_for_result()
        finally:
            cancelled.set()

    async def close(self) -> None:
        def close_backend() -> None:
            self._reader.join()
            self._verifier.join()
            if self._is_opened:
                self._backend.close()

        self._is_closed = True
        for view in list(self._views):
            view.release()
        self._reader.stop()
        self._verifier.stop()
        job = self._writer.submit(close_backend)
        self._writer.stop()
        try:
            await job.wait_for_result()
        finally:
            if not job.running.locked():
                self._writer.join()

    async def run_write_transaction(
        self,
        create_plan: Callable[[], ReadPlan[Batch]],
        is_single_write: bool = False,
    ) -> None:
        def build_batch(view: View) -> Batch:
            return run_plan(create_plan(), partial(_execute_step, view, self._clock))

        job = self._writer.submit(partial(self._backend.turn, build_batch))
        if not self._single_write_wait.wait_for_job(job, is_single_write and not self._gil_handoff.is_loop_busy):
            self._gil_handoff.monitor_job(job)
        await job.wait_for_result()

    async def get(self, key: bytes) -> bytes | None:
        if self._scheduler.seconds_since_yield > SECONDS_PER_YIELD or self.untimed_read_budget < 0:
            await self._scheduler.yield_to_loop()
            self._scheduler.seconds_since_yield = 0.0
        self.untimed_read_budget = 1
        if self._is_closed:
            raise make_closed_error()
        if not self._scheduler.is_slow:
            try:
                value, self.untimed_read_budget = self._scheduler.sample_point_read(self.get_nowait, key)
                return value
            except WouldBlock:
                pass
        job = self._reader.submit(partial(self._scheduler.run_timed, self._backend.get, [key]))
        return (await job.wait_for_result())[0]

    async def verify_storage(self) -> None:
        await self._call_on_worker(self._verifier, self._backend.check)

    async def check_scans(self) -> None:
        # Data in RAM was verified as it was loaded, and a backup must be able to save it from a corrupt file.
        if not self._backend.held_in_ram:
            await super().check_scans()

    async def compact(self) -> None:
        await self._call_on_worker(self._writer, self._backend.compact)

    async def get_size(self) -> int | None:
        return await self._call_on_worker(self._reader, self._backend.size)

    async def _call_on_worker[T](self, worker: WorkerThread, call: Callable[[], T]) -> T:
        if self._is_closed:
            raise make_closed_error()
        try:
            return await worker.submit(call).wait_for_result()
        except Exception as error:
            raise to_read_error(error)  # noqa: B904

    async def yield_if_due(self) -> None:
        if self._scheduler.seconds_since_yield > SECONDS_PER_YIELD:
            await self._scheduler.yield_to_loop()

    async def open_view(self) -> OpenView:
        # Yield before opening the view, so that concurrent short reads never hold views at the same time.
        await self.yield_if_due()
        await self._view_limiter.acquire()
        if self._is_closed:
            self._view_limiter.release()
            raise make_closed_error()
        view = _BlockingView(self._reader, self._scheduler, self._clock, self._unregister_view)
        self._views.add(view)
        try:
            await view.open(self._backend)
        except BaseException:
            view.release()
            raise
        return view

    def _unregister_view(self, view: _BlockingView) -> None:
        self._views.discard(view)
        self._view_limiter.release()


def _execute_step(view: View, clock: StoreClock, step: ReadStep) -> Any:
    if step is None:
        return clock.resolve_time
    if isinstance(step, Scan):
        return view.scan_some(*step) if type(step) is PartialScan else view.scan(*step)
    return view.get(step) if step else []


class _BlockingView(OpenView):
    """The event loop uses the backend's view only while the reader thread has no job for it."""

    def __init__(
        self,
        reader: WorkerThread,
        scheduler: ReadScheduler,
        clock: StoreClock,
        on_release: Callable[[_BlockingView], None],
    ) -> None:
        self._reader = reader
        self._scheduler = scheduler
        self._clock = clock
        self._on_release = on_release
        self._view: View | None = None
        self._last_job: Job[Any] | None = None
        self._is_released = False

    async def open(self, backend: BlockingBackend) -> None:
        try:
            if self._scheduler.is_slow:
                raise WouldBlock
            self._view = backend.view_nowait()
        except WouldBlock:
            await self._run_on_reader(self._open_on_thread, backend)
        except Exception as error:
            raise to_read_error(error)  # noqa: B904

    async def run[T](self, plan: ReadPlan[T]) -> T:
        scheduler = self._scheduler
        slice_start = perf_counter()

        # No local variable holds the view. A retained error retains this frame, and an open view slows every write.
        async def execute_step(step: ReadStep) -> Any:
            nonlocal slice_start
            if self._is_released:
                raise make_closed_error()
            if step is None:
                return self._clock.resolve_time
            is_on_loop = not step or (not scheduler.is_slow and self._is_usable_on_loop())
            result = scheduler.run_timed(self._read_nowait, step) if is_on_loop else None
            if result is None:
                result = await self._run_on_reader(self._read, step)
                slice_start = perf_counter()
            elif perf_counter() - slice_start > _SECONDS_PER_SLICE:
                await scheduler.yield_to_loop()
                slice_start = perf_counter()
            return result

        result = await run_plan_async(plan, execute_step)
        scheduler.seconds_since_yield += perf_counter() - slice_start
        return result

    def release(self) -> None:
        if not self._is_released:
            self._is_released = True
            self._on_release(self)
            if self._is_usable_on_loop():
                self._close()
            else:
                self._reader.submit(self._close)

    def _open_on_thread(self, backend: BlockingBackend) -> None:
        self._view = backend.view()

    def _read(self, step: ReadStep) -> Any:
        assert self._view is not None
        return _execute_step(self._view, self._clock, step)

    def _read_nowait(self, step: ReadStep) -> Any:
        """Return None if the step must run on the reader thread."""
        assert self._view is not None
        if not step or type(step) is not list:
            return _execute_step(self._view, self._clock, step)
        try:
            return self._view.get_nowait(step)
        except WouldBlock:
            return None

    def _is_usable_on_loop(self) -> bool:
        """Return whether the event loop may use the view."""
        if self._last_job is not None and self._last_job.running.locked():
            return False
        return self._view is None or not self._view.blocking

    async def _run_on_reader[A, T](self, read: Callable[[A], T], argument: A) -> T:
        self._last_job = job = self._reader.submit(partial(self._scheduler.run_timed, read, argument))
        return await job.wait_for_result()

    def _close(self) -> None:
        view, self._view, self._last_job = self._view, None, None
        if view is not None:
            try:  # noqa: SIM105 (faster than `suppress`, and every query runs it)
                view.close()
            except Exception:
                pass  # Its reads have succeeded, and there is no caller to report to.
