"""How store time is derived from a clock, and how it is carried from one handle to the next.

Store time never decreases, except by an explicit reset. So it is ahead of the wall clock after that clock steps
back. It then advances with a monotonic clock, and each batch stores the readings of both clocks in the metadata,
from which a handle that opens later computes how much time has passed.
"""

from collections.abc import Callable
from typing import Final

from feltdb_async.core.schema.metadata import ClockReading, StoreMetadata

CLOCK_TOLERANCE_US: Final = 2_000_000
"""Clocks that differ by less than this are treated as being in agreement."""

type TimeResolver = Callable[[StoreMetadata], tuple[int, ClockReading | None]]
"""Returns the store time for the metadata, with the clock reading if store time is ahead of the wall clock."""


def estimate_store_time(metadata: StoreMetadata, reading: ClockReading) -> int:
    """Return the store time for a handle that has no earlier reading. It may be too early, but not too late."""
    if reading.wall_us >= metadata.time_us or metadata.clock_reading is None:
        return max(reading.wall_us, metadata.time_us)
    # Either clock can overstate the interval: the wall clock if it was corrected, and the monotonic one if the
    # reading is from another host. A monotonic clock that decreased has restarted, so its value is a lower bound.
    wall_interval_us = reading.wall_us - metadata.clock_reading.wall_us
    monotonic_interval_us = reading.monotonic_us - metadata.clock_reading.monotonic_us
    if monotonic_interval_us < 0:
        monotonic_interval_us = reading.monotonic_us
    return metadata.time_us + max(0, min(wall_interval_us, monotonic_interval_us))


def is_stored_time_stale(
    metadata: StoreMetadata, now_us: int, reading: ClockReading | None, is_multi_host: bool
) -> bool:
    """Return True if a handle that opened now could compute a store time well before `now_us`."""
    if reading is None:
        return False
    if metadata.clock_reading is None:
        return now_us - reading.wall_us > CLOCK_TOLERANCE_US
    estimate_us = max(metadata.time_us, reading.wall_us) if is_multi_host else estimate_store_time(metadata, reading)
    return now_us - estimate_us > CLOCK_TOLERANCE_US
