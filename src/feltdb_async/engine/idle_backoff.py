"""The interval of a background task that runs less often the longer it has found nothing to do."""

import math

import anyio


class IdleBackoff:
    """The interval is a fraction of the idle time, so the delay that it adds stays small relative to that time."""

    def __init__(self, min_seconds: float, max_seconds: float, idle_fraction: float) -> None:
        self._min_seconds = min_seconds
        self._max_seconds = max_seconds
        self._idle_fraction = idle_fraction
        self._is_active = True
        self._idle_since = 0.0
        self._long_sleep: anyio.CancelScope | None = None

    def record_activity(self) -> None:
        """Return to the shortest interval, and end a longer sleep that is in progress."""
        self._is_active = True
        if self._long_sleep is not None:
            self._long_sleep.cancel()

    def shorten_sleep(self, max_seconds: float) -> None:
        """Make a longer sleep that is in progress end within `max_seconds`."""
        if self._long_sleep is not None and max_seconds < self._max_seconds:
            self._long_sleep.deadline = min(self._long_sleep.deadline, anyio.current_time() + max_seconds)

    async def sleep(self, max_seconds: float = math.inf) -> None:
        """Sleep for the current interval. `max_seconds` shortens it, but not below the shortest interval."""
        now = anyio.current_time()
        if self._is_active:
            self._is_active, self._idle_since = False, now
        seconds = min((now - self._idle_since) * self._idle_fraction, self._max_seconds, max_seconds)
        if seconds <= self._min_seconds:
            await anyio.sleep(self._min_seconds)
            return
        try:
            with anyio.CancelScope() as self._long_sleep:
                # Rounding lets the timers of many stores share one wake-up of the event loop.
                await anyio.sleep_until((now + seconds) // self._min_seconds * self._min_seconds)
        finally:
            self._long_sleep = None
