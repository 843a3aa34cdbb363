"""A thread that belongs to one handle, so that a saturated shared thread pool cannot delay the handle's commits."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from time import perf_counter
from typing import Any, Literal

from feltdb_async.engine.event_loop import Event, Loop


class Job[T]:
    """A call on a worker thread. It runs to completion even if its caller is cancelled."""

    __slots__ = ("_done", "_error", "_loop", "_value", "call", "elapsed_seconds", "running")

    def __init__(self, call: Callable[[], T], loop: Loop) -> None:
        self.call = call
        self.running = threading.Lock()
        """Held from submission until the call has ended."""
        self.running.acquire()
        self.elapsed_seconds = 0.0
        self._loop = loop
        self._done: Event | None = None
        self._error: BaseException | None = None

    def run(self) -> None:
        start_time = perf_counter()
        try:
            self._value = self.call()
        except BaseException as error:
            self._error = error
        self.elapsed_seconds = perf_counter() - start_time
        del self.call  # A retained job must not keep its batch alive.
        self.running.release()
        # Each thread writes before it reads, so one sees the other's write and no wake-up is lost.
        if self._done is not None:
            self._loop.call_from_thread(self._done.set)

    def wait_blocking(self, timeout: float) -> bool:
        """Block the calling thread for up to `timeout` seconds. Return True if the job ended."""
        has_ended = timeout > 0 and self.running.acquire(True, timeout)
        if has_ended:
            self.running.release()
        return has_ended

    async def wait_for_result(self) -> T:
        if self.running.locked():
            self._done = self._loop.Event()
            if self.running.locked():
                await self._done.wait()
        if self._error is not None:
            raise self._error
        return self._value


class WorkerThread:
    """Runs jobs in order. Its thread starts with the first job, and is a daemon."""

    def __init__(self, name: str, loop: Loop) -> None:
        self._name = name
        self._loop = loop
        self._jobs: SimpleQueue[Job[Any] | Literal["wake"] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def submit[T](self, call: Callable[[], T]) -> Job[T]:
        if self._thread is None:
            thread = threading.Thread(target=self._run_jobs, name=self._name, daemon=True)
            thread.start()
            self._thread = thread
        job = Job(call, self._loop)
        self._jobs.put(job)
        return job

    def wake(self) -> None:
        """Wake the thread without giving it a job."""
        self._jobs.put("wake")

    def stop(self) -> None:
        """End the thread after the jobs that are already queued."""
        self._jobs.put(None)

    def join(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def _run_jobs(self) -> None:
        while job := self._jobs.get():
            if job != "wake":
                job.run()
            del job
