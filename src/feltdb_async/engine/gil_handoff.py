"""GIL handoff: keeps a busy event loop from starving the writer thread.

A thread that waits for the GIL requests it only after 5 ms without a switch. An event loop that is never idle releases
and reacquires the GIL at every poll, which restarts that interval, so the writer thread can wait for seconds. The loop
therefore blocks briefly on the writer's job. That delays other tasks, so:

- It blocks only once a job is overdue, and then for the next `_EAGER_HANDOFF_COUNT` jobs.
- It blocks for about `_MAX_BLOCK_SECONDS` at most, and only while the writer uses the CPU, not while it waits for I/O.
"""

import time
from typing import Any, Final

import anyio

from feltdb_async.engine.event_loop import Loop
from feltdb_async.engine.worker_thread import Job

# A job is overdue once the loop's thread has used this much CPU time since the job was submitted.
_OVERDUE_SECONDS: Final = 0.001
_SLICE_SECONDS: Final = 0.0003
# Measured in elapsed time, because reacquiring the GIL from a long job extends one slice to 5 ms.
_MAX_BLOCK_SECONDS: Final = 0.002
# A loop that was busy probably still is, so this many jobs get the GIL at once, without being overdue.
_EAGER_HANDOFF_COUNT: Final = 50


class GilHandoff:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._monitored_job: Job[Any] | None = None
        self._start_cpu_seconds = 0.0
        self._is_monitor_running = False
        self._remaining_eager_count = 0

    @property
    def is_loop_busy(self) -> bool:
        return self._remaining_eager_count > 0

    def monitor_job(self, job: Job[Any]) -> None:
        """Hand the GIL to `job`, which was just submitted: now if the loop is busy, and otherwise if it is overdue."""
        if self._remaining_eager_count:
            self._remaining_eager_count -= 1
            if _wait_for_job(job):
                return
            self._remaining_eager_count = 0
        self._monitored_job = job
        self._start_cpu_seconds = time.thread_time()
        if not self._is_monitor_running:
            self._is_monitor_running = True
            self._loop.spawn(self._run_monitor)

    async def _run_monitor(self) -> None:
        """One task monitors consecutive jobs, which costs less than a timer for each."""
        try:
            while self._monitored_job is not None:
                await anyio.sleep(_OVERDUE_SECONDS)
                job = self._monitored_job
                if not job.running.locked():
                    self._monitored_job = None
                elif time.thread_time() - self._start_cpu_seconds > _OVERDUE_SECONDS:
                    self._start_cpu_seconds = time.thread_time()
                    if _wait_for_job(job):
                        self._remaining_eager_count = _EAGER_HANDOFF_COUNT
        finally:
            self._is_monitor_running = False


def _wait_for_job(job: Job[Any]) -> bool:
    """Block the event loop while `job` uses the CPU, up to `_MAX_BLOCK_SECONDS`. Return True if the job ended."""
    deadline = time.perf_counter() + _MAX_BLOCK_SECONDS
    while time.perf_counter() < deadline:
        start_cpu_seconds = time.process_time()
        if job.wait_blocking(_SLICE_SECONDS):
            return True
        if time.process_time() - start_cpu_seconds < _SLICE_SECONDS / 4:
            break
    return False
