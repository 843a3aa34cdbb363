"""The driver for an `AsyncBackend`. Everything runs on the event loop.

Invariants:

- A backend's view runs one step at a time, however many tasks share it.
- The backend is closed only after every call to it has ended and every view is closed.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Final

import anyio

from feltdb_async.backends.base import Access, AsyncBackend, AsyncView, Batch
from feltdb_async.core.read_plan import PartialScan, ReadPlan, ReadStep, Scan, run_plan_async
from feltdb_async.engine.clock import StoreClock, read_monotonic_us
from feltdb_async.engine.driver import BackendDriver, OpenView, ViewLimiter, make_closed_error, to_read_error
from feltdb_async.engine.event_loop import Event, Loop

# A backend that reads from a cache may never suspend, and other tasks must still run.
_READS_PER_YIELD: Final = 16
_LISTEN_RETRY_SECONDS: Final = 1


class AsyncDriver(BackendDriver):
    def __init__(self, backend: AsyncBackend, clock: StoreClock, loop: Loop) -> None:
        self._backend = backend
        self._clock = clock
        self._loop = loop
        self._views: set[_AsyncView] = set()
        self._view_limiter = ViewLimiter(backend.max_views)
        self._is_opened = False
        self._is_closed = False
        self._read_count = 0
        self._active_call_count = 0
        self._calls_ended: Event = loop.Event()

    async def is_missing(self) -> bool:
        return await self._backend.is_missing()

    async def open(self, access: Access) -> None:
        await self._backend.open(access)
        self._is_opened = True

    async def close(self) -> None:
        self._is_closed = True
        if self._active_call_count:
            await self._calls_ended.wait()
        for view in list(self._views):
            await view.close()
        if self._is_opened:
            await self._backend.close()

    async def run_write_transaction(
        self,
        create_plan: Callable[[], ReadPlan[Batch]],
        is_single_write: bool = False,
    ) -> None:
        requested_us = read_monotonic_us()

        async def build_batch(view: AsyncView) -> Batch:
            return await run_plan_async(create_plan(), partial(self.execute_step, view, requested_us))

        await self._backend.turn(build_batch)

    async def get(self, key: bytes) -> bytes | None:
        await self.yield_if_due()
        await self._view_limiter.acquire()  # The backend's `get` may open a view.
        try:
            if self._is_closed:
                raise make_closed_error()
            return (await self._call_backend(partial(self._backend.get, [key])))[0]
        finally:
            self._view_limiter.release()

    async def open_view(self) -> OpenView:
        await self.yield_if_due()
        await self._view_limiter.acquire()
        try:
            if self._is_closed:
                raise make_closed_error()
            requested_us = read_monotonic_us()
            view = _AsyncView(self, self._loop, await self._call_backend(self._backend.view), requested_us)
        except BaseException:
            self._view_limiter.release()
            raise
        self._views.add(view)
        return view

    def unregister_view(self, view: _AsyncView) -> None:
        self._views.discard(view)
        self._view_limiter.release()

    async def verify_storage(self) -> None:
        await self.yield_if_due()
        await self._call_backend(self._backend.check)

    async def compact(self) -> None:
        await self.yield_if_due()
        await self._call_backend(self._backend.compact)

    async def get_size(self) -> int | None:
        await self.yield_if_due()
        return await self._call_backend(self._backend.size)

    async def wait_for_external_commit(self) -> None:
        try:
            await self._call_backend(self._backend.changed)
        except Exception:
            await anyio.sleep(_LISTEN_RETRY_SECONDS)  # Polling continues meanwhile.

    async def _call_backend[T](self, read: Callable[[], Awaitable[T]]) -> T:
        """Call the backend outside any view. `close` waits for such calls."""
        self._active_call_count += 1
        try:
            return await read()
        except Exception as error:
            raise to_read_error(error)  # noqa: B904
        finally:
            self._active_call_count -= 1
            if self._is_closed and not self._active_call_count:
                self._calls_ended.set()

    async def yield_if_due(self) -> None:
        self._read_count += 1
        if self._read_count % _READS_PER_YIELD == 0:
            await self._loop.checkpoint()
        if self._is_closed:
            raise make_closed_error()

    async def execute_step(self, view: AsyncView, requested_us: int, step: ReadStep) -> Any:
        """Return the result of `step`. `requested_us` is the monotonic time just before `view` was requested."""
        if step is None:
            return partial(self._clock.resolve_time, server_seconds=await view.now(), requested_us=requested_us)
        if isinstance(step, Scan):
            return await (view.scan_some(*step) if type(step) is PartialScan else view.scan(*step))
        if step:
            return await view.get(step)
        await self._loop.checkpoint()
        return []


class _AsyncView(OpenView):
    def __init__(self, driver: AsyncDriver, loop: Loop, view: AsyncView, requested_us: int) -> None:
        self._driver = driver
        self._loop = loop
        self._view = view
        self._requested_us = requested_us
        self._lock = anyio.Lock(fast_acquire=True)
        self._is_released = False
        self._is_closed = False

    async def run[T](self, plan: ReadPlan[T]) -> T:
        return await run_plan_async(plan, self._execute_step)

    async def _execute_step(self, step: ReadStep) -> Any:
        await self._driver.yield_if_due()
        async with self._lock:
            if self._is_released:
                raise make_closed_error()
            try:
                return await self._driver.execute_step(self._view, self._requested_us, step)
            except Exception as error:
                raise to_read_error(error)  # noqa: B904

    def release(self) -> None:
        if not self._is_released:
            self._is_released = True
            self._loop.spawn(self.close)

    async def close(self) -> None:
        self._is_released = True
        async with self._lock:
            if not self._is_closed:
                try:
                    # Its reads have succeeded, and there is no caller to report to.
                    with suppress(Exception):
                        await self._view.close()
                finally:
                    self._is_closed = True
                    self._driver.unregister_view(self)
