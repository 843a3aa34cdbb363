"""Drives a blocking or async backend through blocking calls, so that each conformance test is written once.

As under the engine, `open`, `turn`, `compact` and `close` run on one thread or in one task, and reads come from
another. A blocking backend's `get` and `view` run on a second thread, one call at a time.
"""

import pickle
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any, Final

from anyio import to_thread
from anyio.from_thread import BlockingPortal, start_blocking_portal

from feltdb_async.backends import Access, AsyncBackend, AsyncView, Batch, BlockingBackend, View
from feltdb_async.testing.stepping import Pause, run_async_turn, run_blocking_turn

TIMEOUT_SECONDS: Final = 30.0
FULL_KEY_RANGE: Final = (b"", b"\xff" * 2001)

type _Job = tuple[Callable[[], Any], Future[Any]]


class BackendHandle:
    def __init__(self, backend: BlockingBackend | AsyncBackend, loop: str) -> None:
        self.backend = backend
        self._exit_stack = ExitStack()
        self._is_open = False
        if isinstance(backend, AsyncBackend):
            self.portal = self._exit_stack.enter_context(start_blocking_portal(loop))
            # A read that timed out must not keep the event loop running.
            self._exit_stack.callback(self.portal.call, self.portal.stop, True)
            self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
            self._exit_stack.callback(self.portal.start_task_soon(self._serve_jobs).result, TIMEOUT_SECONDS)
            self._exit_stack.callback(self._jobs.put, None)
        else:
            self._writer = self._exit_stack.enter_context(ThreadPoolExecutor(1))
            # An executor's thread is joined at exit, so a read that never returns would keep the process alive.
            self._reads: SimpleQueue[_Job | None] = SimpleQueue()
            start_thread(self._serve_reads)
            self._exit_stack.callback(self._reads.put, None)

    def release(self) -> None:
        with self._exit_stack:
            self.close()

    def open(self, access: Access) -> None:
        self._submit(partial(self.backend.open, access)).result(TIMEOUT_SECONDS)
        self._is_open = True

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._submit(self.backend.close).result(TIMEOUT_SECONDS)

    def compact(self) -> None:
        self._submit(self.backend.compact).result(TIMEOUT_SECONDS)

    def is_missing(self) -> object:
        return self._submit(self.backend.is_missing).result(TIMEOUT_SECONDS)

    def start_turn(self, decide: Callable[[View], Batch], pause: Pause | None = None) -> Future[None]:
        """Start a turn. `pause` is called between the steps in which the backend stores the batch."""
        backend = self.backend
        if isinstance(backend, BlockingBackend):
            return self._submit(lambda: run_blocking_turn(backend, decide, pause) if pause else backend.turn(decide))

        async def decide_on_thread(view: AsyncView) -> Batch:
            return await to_thread.run_sync(decide, _BlockingViewAdapter(view, self.portal))

        return self._submit(
            lambda: run_async_turn(backend, decide_on_thread, pause) if pause else backend.turn(decide_on_thread)
        )

    def turn(self, decide: Callable[[View], Batch]) -> None:
        self.start_turn(decide).result(TIMEOUT_SECONDS)

    def store(self, batch: Batch) -> None:
        self.turn(lambda view: dict(batch))

    def open_view(self) -> View:
        backend = self.backend
        if isinstance(backend, BlockingBackend):
            return self._submit_read(backend.view).result()
        return _BlockingViewAdapter(self.portal.call(backend.view), self.portal)

    def view(self) -> closing[View]:
        return closing(self.open_view())

    def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return self.start_get(keys).result()

    def start_get(self, keys: Sequence[bytes]) -> Future[list[bytes | None]]:
        backend = self.backend
        if isinstance(backend, BlockingBackend):
            return self._submit_read(partial(backend.get, keys))
        return self.portal.start_task_soon(backend.get, keys)

    def read_contents(self) -> dict[bytes, bytes]:
        with self.view() as view:
            return read_contents(view)

    def _submit(self, call: Callable[[], Any]) -> Future[Any]:
        if isinstance(self.backend, BlockingBackend):
            return self._writer.submit(call)
        self._jobs.put((call, future := Future[Any]()))
        return future

    def _submit_read[T](self, function: Callable[[], T]) -> Future[T]:
        self._reads.put((function, future := Future[T]()))
        return future

    def _serve_reads(self) -> None:
        while job := self._reads.get():
            _run_job(*job)
            # The job's result may be a view, which a backend may release only when it is dropped.
            del job

    async def _serve_jobs(self) -> None:
        while job := await to_thread.run_sync(self._jobs.get):
            call, future = job
            try:
                future.set_result(await call())
            except Exception as error:
                future.set_exception(error)


class _BlockingViewAdapter(View):
    def __init__(self, view: AsyncView, portal: BlockingPortal) -> None:
        self._view = view
        self._portal = portal

    def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return self._portal.call(self._view.get, keys)

    def scan(self, start: bytes, stop: bytes, limit: int, reverse: bool) -> list[tuple[bytes, bytes]]:
        return self._portal.call(self._view.scan, start, stop, limit, reverse)

    def scan_some(self, start: bytes, stop: bytes, limit: int, reverse: bool) -> list[tuple[bytes, bytes]]:
        return self._portal.call(self._view.scan_some, start, stop, limit, reverse)

    def close(self) -> None:
        self._portal.call(self._view.close)


def read_contents(view: View) -> dict[bytes, bytes]:
    return dict(view.scan(*FULL_KEY_RANGE, 100_000, False))


def start_thread[T](function: Callable[[], T]) -> Future[T]:
    """Call `function` on a daemon thread, so that a call that never returns cannot keep the process alive."""
    future = Future[T]()
    threading.Thread(target=_run_job, args=(function, future), daemon=True).start()
    return future


def _run_job[T](function: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)


@contextmanager
def load_worker_handle() -> Iterator[BackendHandle]:
    """In a test's worker process, open the backend whose factory the test sent to standard input."""
    sys.path[:], pickled_factory, access, loop = pickle.load(sys.stdin.buffer)
    handle = BackendHandle(pickle.loads(pickled_factory)(), loop)
    try:
        handle.open(access)
        yield handle
    finally:
        handle.release()
