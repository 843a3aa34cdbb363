"""Pauses a backend between the steps of a write, so that a test can read at each step deterministically.

A blocking backend is paused before each line of its own package, and an async one after each suspension. Work in
native code or on another thread counts as one step.
"""

import sys
import types
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Generator
from functools import partial
from types import CodeType, FrameType
from typing import Any, Final

import anyio
from anyio import to_thread

from feltdb_async.backends import AsyncBackend, AsyncView, Batch, BlockingBackend, View

type Pause = Callable[[], bool]
"""Blocks while a test reads. Returns False if the read has not finished, as when it needs a lock that is held."""

# The second visit to a line of a loop follows the first complete iteration. Later visits show nothing new.
_MAX_PAUSES_PER_LINE: Final = 2
_MAX_ASYNC_PAUSES: Final = 200


def run_blocking_turn(backend: BlockingBackend, decide: Callable[[View], Batch], pause: Pause) -> None:
    """Run a turn, and call `pause` between the steps that follow `decide`."""
    packages = {cls.__module__.partition(".")[0] for cls in type(backend).__mro__}
    visit_counts = Counter[tuple[CodeType, int]]()
    has_decided = is_read_blocked = False

    def decide_and_record(view: View) -> Batch:
        nonlocal has_decided
        batch = decide(view)
        has_decided = True
        return batch

    def trace_line(frame: FrameType, event: str, argument: object) -> Any:
        nonlocal is_read_blocked
        if has_decided:
            line = frame.f_code, frame.f_lineno
            visit_counts[line] += 1
            if visit_counts[line] <= _MAX_PAUSES_PER_LINE:
                is_read_blocked = not pause()
        return trace_line

    def trace_call(frame: FrameType, event: str, argument: object) -> Any:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in packages:
            return None
        if is_read_blocked:
            trace_line(frame, event, argument)
        # A function that is called under a lock that the read needs would wait at each line, and show nothing.
        return None if is_read_blocked else trace_line

    previous_tracer = sys.gettrace()
    sys.settrace(trace_call)
    try:
        backend.turn(decide_and_record)
    finally:
        sys.settrace(previous_tracer)


async def run_async_turn(backend: AsyncBackend, decide: Callable[[AsyncView], Awaitable[Batch]], pause: Pause) -> None:
    """Run a turn, and call `pause` on a thread between the steps that follow `decide`."""
    remaining_pause_count = 0

    async def decide_and_record(view: AsyncView) -> Batch:
        nonlocal remaining_pause_count
        batch = await decide(view)
        remaining_pause_count = _MAX_ASYNC_PAUSES
        return batch

    async def pause_after_decide() -> None:
        nonlocal remaining_pause_count
        if remaining_pause_count:
            remaining_pause_count -= 1
            with anyio.CancelScope(shield=True):
                await to_thread.run_sync(pause)

    await _interleave_calls(backend.turn(decide_and_record), pause_after_decide)


@types.coroutine
def _interleave_calls(
    coroutine: Coroutine[Any, Any, None], before_resume: Callable[[], Awaitable[None]]
) -> Generator[Any, Any]:
    """Drive `coroutine`, and await `before_resume()` each time that the event loop resumes it."""
    resume = partial(coroutine.send, None)
    while True:
        try:
            request = resume()
        except StopIteration:
            return
        try:
            resume = partial(coroutine.send, (yield request))
            yield from before_resume().__await__()
        except BaseException as error:
            resume = partial(coroutine.throw, error)
