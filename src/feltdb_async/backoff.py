"""Exponential backoff with jitter, for every layer that retries or polls."""

import random
from dataclasses import dataclass
from typing import Final

# Keeps the power finite for any `retry_index`.
_MAX_EXPONENT: Final = 100


def add_jitter(seconds: float, jitter: float) -> float:
    """Shorten `seconds` by a random fraction of at most `jitter`, so that concurrent callers spread out."""
    return seconds * random.uniform(1 - jitter, 1)


@dataclass(frozen=True, slots=True)
class Backoff:
    """A delay that starts at `initial_seconds` and grows by `multiplier` with each retry, up to `max_seconds`."""

    initial_seconds: float
    max_seconds: float
    multiplier: float = 2.0
    jitter: float = 0.0
    """The largest fraction by which a delay is shortened at random, from 0 to 1."""

    def compute_delay(self, retry_index: int) -> float:
        """Return the seconds to wait before a retry. The first retry has `retry_index` 0."""
        seconds = self.initial_seconds * self.multiplier ** min(retry_index, _MAX_EXPONENT)
        return add_jitter(min(seconds, self.max_seconds), self.jitter)
