"""Read plans: how logic without I/O requests its reads.

A read plan is a generator. It yields a step and is sent that step's result:

- a list of keys, for their values (None for an absent key);
- a `Scan`, for its key-value pairs, or a `PartialScan`, which may stop after `TARGET_READ_BYTES` of values;
- `PAUSE`, an empty list of keys, which only lets other tasks run;
- `READ_TIME`, for a `TimeResolver`, which returns the store time for the store's metadata.

Invariants:

- All steps of a plan read one view, on whichever thread or task suits the backend.
- Other tasks can run only between two steps, so each step reads a bounded amount of data.
- A failed read is raised to the caller of `run_plan` or `run_plan_async`. It is never thrown into the plan.
"""

from bisect import bisect_left
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator
from itertools import accumulate, islice
from operator import itemgetter
from typing import Any, Final, NamedTuple

from feltdb_async.limits import TARGET_READ_BYTES

_INITIAL_BATCH_COUNT: Final = 4
_MAX_BATCH_COUNT: Final = 256
_MAX_BATCH_GROWTH: Final = 8
_TARGET_BATCH_BYTES: Final = 256 * 1024
_get_value = itemgetter(1)


class Scan(NamedTuple):
    """A step that reads up to `limit` pairs with `start <= key < stop`."""

    start: bytes
    stop: bytes
    limit: int
    reverse: bool = False


class PartialScan(Scan):
    """A `Scan` that may return fewer pairs once their values total `TARGET_READ_BYTES`."""

    __slots__ = ()


READ_TIME: Final = None
PAUSE: Final[list[bytes]] = []
type ReadStep = list[bytes] | Scan | None
type ReadPlan[T] = Generator[ReadStep, Any, T]


def run_plan[T](plan: ReadPlan[T], execute_step: Callable[[ReadStep], Any]) -> T:
    """Run `plan` to its end, sending it `execute_step(step)` for each step, and return its result."""
    step_result = None
    while True:
        try:
            step = plan.send(step_result)
        except StopIteration as end:
            result: T = end.value
            return result
        step_result = execute_step(step)


async def run_plan_async[T](plan: ReadPlan[T], execute_step: Callable[[ReadStep], Awaitable[Any]]) -> T:
    """Like `run_plan`, but await `execute_step(step)`."""
    step_result = None
    while True:
        try:
            step = plan.send(step_result)
        except StopIteration as end:
            result: T = end.value
            return result
        step_result = await execute_step(step)


def make_constant_plan[T](result: T) -> ReadPlan[T]:
    """Return a plan that has no steps and returns `result`."""
    return result
    yield


class AdaptiveBatchSize:
    """Adaptive read batch size. Targets 256 KiB and at most 256 entries per read."""

    __slots__ = ("count",)

    def __init__(self, first: int = _INITIAL_BATCH_COUNT) -> None:
        """`first` is the size of the first batch. Entry sizes are unknown at that point, so the default is small."""
        self.count = first

    def adapt(self, entry_count: int, total_bytes: int) -> None:
        """Choose the next `count`, given that the last batch had `entry_count` entries of `total_bytes` in all."""
        if entry_count:
            count_for_target = _TARGET_BATCH_BYTES * entry_count // (total_bytes + 1) or 1
            self.count = min(count_for_target, _MAX_BATCH_GROWTH * self.count, _MAX_BATCH_COUNT)

    def adapt_to_values(self, values: list[bytes | None]) -> int:
        """Call `adapt` for the result of a step that read a list of keys, and return its size in bytes."""
        total_bytes = sum(map(len, filter(None, values)))
        self.adapt(len(values), total_bytes)
        return total_bytes

    def iter_batches[T](self, items: Iterable[T]) -> Iterator[list[T]]:
        """Yield `items` in order, in lists of the current `count`. The caller adapts `count` after each list."""
        remaining_items = iter(items)
        while batch := list(islice(remaining_items, self.count)):
            yield batch


def visit_values[T](
    items: Iterable[T], make_key: Callable[[T], bytes], visit: Callable[[T, bytes | None], object]
) -> ReadPlan[None]:
    """Read `make_key(item)` for each of `items`, in adaptive batches, and call `visit(item, value)` in order."""
    batch_size = AdaptiveBatchSize()
    for batch in batch_size.iter_batches(items):
        values = yield [*map(make_key, batch)]
        batch_size.adapt_to_values(values)
        for item, value in zip(batch, values, strict=True):
            visit(item, value)


class RangeCursor:
    """Reads the keys from `start` up to `stop` in adaptive batches. The caller may narrow the range between reads."""

    __slots__ = ("batch_size", "reverse", "start", "stop")

    def __init__(self, start: bytes, stop: bytes, reverse: bool = False, first: int = _INITIAL_BATCH_COUNT) -> None:
        self.start = start
        self.stop = stop
        self.reverse = reverse
        self.batch_size = AdaptiveBatchSize(first)

    @property
    def is_finished(self) -> bool:
        return self.start >= self.stop

    def read_next(self, max_count: int = _MAX_BATCH_COUNT) -> ReadPlan[list[tuple[bytes, bytes]]]:
        """Return the next pairs, at most `max_count` of them, or an empty list at the end of the range."""
        if self.start >= self.stop:
            return []
        limit = min(max_count, self.batch_size.count)
        pairs: list[tuple[bytes, bytes]] = yield PartialScan(self.start, self.stop, limit, self.reverse)
        total_bytes = sum(map(len, map(_get_value, pairs)))
        self.batch_size.adapt(len(pairs), total_bytes)
        if total_bytes >= TARGET_READ_BYTES:  # The scan may have stopped early, so a short result is not the end.
            limit = 1 + bisect_left([*accumulate(map(len, map(_get_value, pairs)))], TARGET_READ_BYTES)
            pairs = pairs[:limit]
        self.advance_past(pairs, limit)
        return pairs

    def advance_past(self, pairs: list[tuple[bytes, bytes]], limit: int) -> None:
        """Remove `pairs` from the range. They are the result of scanning it with `limit`."""
        if len(pairs) < limit:
            self.start = self.stop
        elif self.reverse:
            self.stop = pairs[-1][0]
        else:
            self.start = pairs[-1][0] + b"\x00"
