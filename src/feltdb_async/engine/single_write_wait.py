"""Reduces the latency of sequential writes on a disk that flushes in less than `_MAX_JOB_SECONDS`.

Waking the caller through the event loop would add a quarter to the time of such a write, so the loop blocks on the
writer's job instead. Under load, a group has several requests and this does not apply.

A CPU core that was idle during a flush takes about 20 us to wake. So the loop wakes just before the job should end, and
wakes the writer thread when the caller resumes. Each thread is then already running when the other signals it.
"""

import math
from typing import Any, Final

from feltdb_async.engine.worker_thread import Job, WorkerThread

_MAX_JOB_SECONDS: Final = 0.0003
# A timer fires about 50 us late.
_WAKE_EARLY_SECONDS: Final = 0.000055


class SingleWriteWait:
    def __init__(self, writer: WorkerThread) -> None:
        self._writer = writer
        self._last_job: Job[Any] | None = None
        self._second_last_seconds = math.inf
        self._has_waited = False

    def wait_for_job(self, job: Job[Any], may_block: bool) -> bool:
        """Block on `job` if `may_block` and recent jobs were short. Return True if it ended. Call it for every job."""
        # The shorter of two jobs, so that one slow flush does not also slow down the next commit.
        last_seconds = math.inf if self._last_job is None else self._last_job.elapsed_seconds
        expected_seconds = min(last_seconds, self._second_last_seconds)
        self._last_job, self._second_last_seconds = job, last_seconds
        self._has_waited = (
            may_block
            and expected_seconds < _MAX_JOB_SECONDS
            and (job.wait_blocking(expected_seconds - _WAKE_EARLY_SECONDS) or job.wait_blocking(_MAX_JOB_SECONDS))
        )
        return self._has_waited

    def expect_write(self) -> None:
        if self._has_waited:
            self._writer.wake()
