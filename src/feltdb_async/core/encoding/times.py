"""Conversion between internal microseconds and the public types: `datetime`, and seconds or `timedelta`."""

from datetime import datetime, timedelta
from typing import Final

from feltdb_async.core.encoding.sort_keys import EPOCH
from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.errors import InvalidRequestError

type Duration = float | timedelta

# Keeps every expiry within the range of `datetime`.
_MAX_DURATION_SECONDS: Final = 1000 * 365 * 86400


NO_TIME: Final = (0, timedelta())


def to_datetime(time_us: int) -> datetime:
    return EPOCH + timedelta(0, 0, time_us)


def to_duration_us(duration: object, name: str) -> int:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(seconds, bool) or not isinstance(seconds, (int, float)) or not 0 < seconds <= _MAX_DURATION_SECONDS:
        raise InvalidRequestError(
            f"{name} must be a positive number of seconds or a timedelta, of at most 1,000 years, "
            f"not {truncate_repr(duration)}."
        )
    return max(1, round(seconds * 1_000_000))


def format_timestamp(time_us: int) -> str:
    """Return the time in the form of the sync protocol: RFC 3339, in UTC, with milliseconds."""
    return to_datetime(time_us).isoformat(timespec="milliseconds").replace("+00:00", "Z")
