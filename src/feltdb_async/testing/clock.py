"""A manually controlled clock for tests."""

import time
from datetime import datetime, timedelta

from feltdb_async.errors import InvalidRequestError


class ManualClock:
    """A clock for `open_db(clock=...)` that changes only through `advance` and `set`.

    Args:
        start: The initial time, as seconds since the epoch or a `datetime` with a time zone. Defaults to the
            current time.

    Raises:
        InvalidRequestError: `start` is not a valid time.
    """

    def __init__(self, start: float | datetime | None = None) -> None:
        self._seconds = time.time() if start is None else _to_epoch_seconds(start)

    def __call__(self) -> float:
        return self._seconds

    def monotonic(self) -> float:
        """Return the clock's time in seconds. A store measures intervals with it, so `advance` affects those too."""
        return self._seconds

    def advance(self, by: float | timedelta) -> None:
        """Move the clock forward.

        Args:
            by: The interval, as seconds or a `timedelta`.

        Raises:
            InvalidRequestError: `by` is negative or not finite.
        """
        self.set(self._seconds + (by.total_seconds() if isinstance(by, timedelta) else by))

    def set(self, to: float | datetime) -> None:
        """Set the clock to a time that is not earlier than its current one.

        Args:
            to: Seconds since the epoch, or a `datetime` with a time zone.

        Raises:
            InvalidRequestError: `to` is not a valid time, or is earlier than the clock's time.
        """
        seconds = _to_epoch_seconds(to)
        if seconds < self._seconds:
            raise InvalidRequestError(
                f"Cannot move the ManualClock back from {self._seconds} to {seconds}: store time never decreases. "
                "Pass the earlier time as start."
            )
        self._seconds = seconds


def _to_epoch_seconds(timestamp: float | datetime) -> float:
    if isinstance(timestamp, datetime) and timestamp.tzinfo is not None:
        return timestamp.timestamp()
    if isinstance(timestamp, int | float) and 0 <= timestamp < float("inf"):
        return timestamp
    raise InvalidRequestError(
        f"A time must be seconds since the epoch or a datetime with a time zone, not {timestamp!r}."
    )
