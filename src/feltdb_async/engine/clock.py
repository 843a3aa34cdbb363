"""The store time of one handle.

Invariants:

- Store time is a monotonic clock plus an offset that only increases, so it never decreases or stops when the wall
  clock steps back. Only a reset, which the store's metadata records, discards the offset.
- It is never earlier than the time in the store's metadata.
- It follows the wall clock forward, but a jump is accepted only once it is confirmed, because expiry cannot be undone.
"""

import logging
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Final

from feltdb_async.core.schema.metadata import ClockReading, StoreMetadata
from feltdb_async.core.transaction.store_time import CLOCK_TOLERANCE_US, estimate_store_time

type Clock = Callable[[], float]
"""Seconds since the epoch, as `time.time` returns them."""

_JUMP_CONFIRMATION_US: Final = 10_000_000
# While store time is ahead, it runs slower by one part in this many (500 ppm, as NTP does). That absorbs small
# steps, and keeps a monotonic clock that is slightly fast from accumulating a lead.
_SLEW_DIVISOR: Final = 2000
# A smaller lead is explained by the delay between reading one clock and the other.
_MIN_RECORDED_LEAD_US: Final = 100_000

_logger = logging.getLogger("feltdb_async")

if sys.platform == "linux":

    def read_monotonic_us() -> int:
        """Read a system-wide monotonic clock that includes time spent suspended."""
        return time.clock_gettime_ns(time.CLOCK_BOOTTIME) // 1000

else:

    def read_monotonic_us() -> int:
        """Read a system-wide monotonic clock."""
        return time.monotonic_ns() // 1000


class StoreClock:
    """Computes the store time. It is thread-safe.

    A `clock` other than `time.time` belongs to a test, which moves it on purpose. Its jumps need no confirmation
    period, and while it is stopped, so is store time. If it has a `monotonic` method, that measures intervals.
    """

    def __init__(self, clock: Clock, location: str) -> None:
        self._clock = clock
        self._is_injected = clock is not time.time
        self._injected_monotonic: Clock | None = getattr(clock, "monotonic", None)
        self._location = location
        self._lock = threading.Lock()
        self._last_wall_us = self._last_monotonic_us = self._last_slewed_us = 0
        self._stopped_us = self._offset_us = 0
        self._max_lag_us = 0
        """How far store time may be behind a server's clock because every reading so far was out of date."""
        self._reset_at_us: int | None = None
        self._pending_jump: tuple[int, int] | None = None
        """The monotonic time at which a jump was first seen, and the lowest offset that it has implied since."""
        self._has_warned_of_lead = False

    def read_us(self) -> int:
        """Return a time for measuring timeouts. It follows an injected clock, and ignores steps of the system's."""
        if not self._is_injected:
            return read_monotonic_us()
        with self._lock:
            return self._read_clocks()[0]

    def resolve_time(
        self, metadata: StoreMetadata, server_seconds: float | None = None, requested_us: int = 0
    ) -> tuple[int, ClockReading | None]:
        """Return the store time, with the clock reading if store time is ahead of the wall clock.

        `server_seconds` is the reading of a backend that has its own clock, which replaces this host's wall clock.
        It was taken at some point since the monotonic time `requested_us`, so it may be that much out of date.
        """
        with self._lock:
            if server_seconds is None:
                wall_us, monotonic_us = self._read_clocks()
                max_age_us = 0
            else:
                wall_us, monotonic_us = round(server_seconds * 1_000_000), read_monotonic_us()
                max_age_us = monotonic_us - requested_us
            is_exact = self._injected_monotonic is not None and server_seconds is None
            slewed_us = monotonic_us if is_exact else monotonic_us - monotonic_us // _SLEW_DIVISOR
            if metadata.reset_at_us != self._reset_at_us:
                self._reset_at_us, self._pending_jump, self._last_slewed_us = metadata.reset_at_us, None, slewed_us
                self._offset_us = estimate_store_time(metadata, ClockReading(wall_us, monotonic_us)) - slewed_us
                self._max_lag_us = max_age_us
            now_us = slewed_us + self._offset_us
            if now_us < metadata.time_us:
                now_us = metadata.time_us
            # The slew, and the drift between the two clocks, grow with the interval since the last call.
            tolerance_us = (
                CLOCK_TOLERANCE_US + self._max_lag_us + 2 * (slewed_us - self._last_slewed_us) // _SLEW_DIVISOR
            )
            self._last_slewed_us = slewed_us
            if wall_us - now_us <= tolerance_us or (self._is_injected and server_seconds is None):
                self._pending_jump = None
                if max_age_us < self._max_lag_us:
                    self._max_lag_us = max_age_us
                if now_us < wall_us:
                    now_us = wall_us
            else:
                now_us = self._confirm_jump(wall_us, now_us, slewed_us)
            self._offset_us = now_us - slewed_us
        lead_us = now_us - wall_us - max_age_us
        if lead_us < _MIN_RECORDED_LEAD_US:
            self._has_warned_of_lead = False
            return now_us, None
        if lead_us > CLOCK_TOLERANCE_US and not self._has_warned_of_lead:
            self._warn_of_lead(lead_us)
        return now_us, ClockReading(wall_us, monotonic_us)

    def _read_clocks(self) -> tuple[int, int]:
        """Return the wall and monotonic times. An unexpected wall time is replaced by the median of three."""
        wall_us = round(self._clock() * 1_000_000)
        monotonic_us = read_monotonic_us()
        interval_us = monotonic_us - self._last_monotonic_us
        if not -CLOCK_TOLERANCE_US < wall_us - self._last_wall_us - interval_us < CLOCK_TOLERANCE_US:
            wall_us = sorted([wall_us, round(self._clock() * 1_000_000), round(self._clock() * 1_000_000)])[1]
        if self._is_injected and 0 <= (wall_interval_us := wall_us - self._last_wall_us) < interval_us:
            self._stopped_us += interval_us - wall_interval_us
        self._last_wall_us, self._last_monotonic_us = wall_us, monotonic_us
        if self._injected_monotonic is not None:
            return wall_us, round(self._injected_monotonic() * 1_000_000)
        return wall_us, monotonic_us - self._stopped_us

    def _confirm_jump(self, wall_us: int, now_us: int, slewed_us: int) -> int:
        """Return `now_us` until every reading of the confirmation period has been ahead, and then the new time."""
        if self._pending_jump is None:
            self._pending_jump = slewed_us, wall_us - slewed_us
            _logger.warning(
                "The clock jumped forward by %s. Store time at %s will follow if the jump lasts %d seconds.",
                _format_interval(wall_us - now_us),
                self._location,
                _JUMP_CONFIRMATION_US // 1_000_000,
            )
        first_seen_us, offset_us = self._pending_jump
        offset_us = min(offset_us, wall_us - slewed_us)
        if slewed_us - first_seen_us < _JUMP_CONFIRMATION_US:
            self._pending_jump = first_seen_us, offset_us
            return now_us
        self._pending_jump = None
        return max(now_us, slewed_us + offset_us)

    def _warn_of_lead(self, lead_us: int) -> None:
        self._has_warned_of_lead = True
        _logger.warning(
            "Store time at %s is %s ahead of the clock. Durations still elapse, but new timestamps are in the future. "
            "If the clock is correct, run `feltdb reset-time` or call `db.reset_time()`.",
            self._location,
            _format_interval(lead_us),
        )


def _format_interval(interval_us: int) -> str:
    return str(timedelta(seconds=round(interval_us / 1_000_000)))
