"""Cancels a call at one chosen await, in each of the ways that a program can."""

import asyncio
import contextlib
import types

import anyio
import pytest

parametrize_cancellation = pytest.mark.parametrize(
    ("anyio_backend", "how"),
    [("trio", "scope"), ("asyncio", "scope"), ("asyncio", "task.cancel"), ("asyncio", "timeout")],
)


@types.coroutine
def _call_at_suspension(suspension_index, action, awaitable):
    """Await `awaitable`, and call `action` just before its suspension number `suspension_index`."""
    steps = awaitable.__await__()
    resume, value = steps.send, None
    while True:
        try:
            suspension = resume(value)
        except StopIteration as done:
            return done.value
        if suspension_index == 0:
            action()
        suspension_index -= 1
        try:
            resume, value = steps.send, (yield suspension)
        except BaseException as error:
            resume, value = steps.throw, error


async def cancel_at(suspension_index, how, awaitable):
    """Cancel `awaitable` at a suspension. Return whether it reached that one, and its result if it still returned."""
    reached, result = False, None

    async def run(cancel):
        nonlocal result

        def action():
            nonlocal reached
            reached = True
            cancel()

        result = await _call_at_suspension(suspension_index, action, awaitable)

    if how == "scope":
        with anyio.CancelScope() as scope:
            await run(scope.cancel)
    elif how == "timeout":
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                await run(lambda: timeout.reschedule(0))
    else:
        task = asyncio.Task(run(lambda: task.cancel()))  # Never eager, so `task` is bound before it runs.
        with contextlib.suppress(asyncio.CancelledError):
            await task
    return reached, result
