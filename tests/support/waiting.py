"""Waiting for a state, and cancelling a call at a chosen step."""

from inspect import isawaitable

import anyio
from anyio.lowlevel import checkpoint


async def wait_until(predicate):
    """Wait up to 30 s until `predicate`, which may be async, returns a true value."""
    with anyio.fail_after(30):
        while not (await result if isawaitable(result := predicate()) else result):
            await anyio.sleep(0.001)


async def cancel_after(step_count, call):
    """Cancel `call` after `step_count` event loop iterations. Return its result, or None if it was cancelled."""
    result = None

    async def run():
        nonlocal result
        result = await call()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run)
        for _ in range(step_count):
            await checkpoint()
        tasks.cancel_scope.cancel()
    return result
