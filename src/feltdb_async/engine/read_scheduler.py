"""Chooses whether a blocking backend's reads run on the event loop, and when they yield to other tasks."""

from collections.abc import Callable
from time import perf_counter
from typing import Final

from anyio import WouldBlock

from feltdb_async.engine.driver import to_read_error
from feltdb_async.engine.event_loop import Loop

# Reads that never suspend would monopolize the event loop, so they yield after about this much work.
SECONDS_PER_YIELD: Final = 0.0002
_SLOW_READ_SECONDS: Final = 0.0004
_SLOW_SECONDS_PER_ENTRY: Final = 0.00002
# The caller's time for each point read, which is not measured.
_POINT_READ_OVERHEAD_SECONDS: Final = 0.000002
# Timing a read costs a tenth as much as the read.
_READS_PER_SAMPLE: Final = 32
# A slow read raises the score and a fast one lowers it by one, so that a single outlier has no effect.
_SLOW_READ_PENALTY: Final = 5
_SLOW_SCORE_THRESHOLD: Final = 15
_MAX_SCORE: Final = 40


class ReadScheduler:
    def __init__(self, loop: Loop) -> None:
        self.is_slow = False
        """Recent reads were slow, so reads should run on the reader thread."""
        self.seconds_since_yield = 0.0
        self._loop = loop
        self._score = 0

    async def yield_to_loop(self) -> None:
        self.seconds_since_yield = 0.0
        await self._loop.checkpoint()

    def sample_point_read[T](self, read: Callable[[bytes], T], key: bytes) -> tuple[T, int]:
        """Time `read(key)` on the event loop. Return its result, and the number of reads that this sample covers."""
        start_time = perf_counter()
        try:
            value = read(key)
        except WouldBlock:
            raise
        except Exception as error:
            raise to_read_error(error)  # noqa: B904
        seconds = perf_counter() - start_time
        self._update_score(seconds, 0)
        read_count = 1 if self._score else _READS_PER_SAMPLE
        self.seconds_since_yield += read_count * (seconds + _POINT_READ_OVERHEAD_SECONDS)
        return value, read_count

    def run_timed[A, T](self, read: Callable[[A], T], argument: A) -> T:
        """Return `read(argument)`, run on the calling thread, and update the score from its duration."""
        start_time = perf_counter()
        try:
            result = read(argument)
        except Exception as error:
            raise to_read_error(error)  # noqa: B904
        seconds = perf_counter() - start_time
        if (self._score or seconds > _SLOW_READ_SECONDS) and isinstance(result, list):
            self._update_score(seconds, len(result))
        return result

    def _update_score(self, seconds: float, entry_count: int) -> None:
        is_slow_read = seconds > _SLOW_READ_SECONDS + entry_count * _SLOW_SECONDS_PER_ENTRY
        score = min(self._score + _SLOW_READ_PENALTY, _MAX_SCORE) if is_slow_read else max(self._score - 1, 0)
        self._score = score
        self.is_slow = score >= _SLOW_SCORE_THRESHOLD
