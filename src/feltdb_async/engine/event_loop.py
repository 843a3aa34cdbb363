"""The event loop operations that anyio lacks, or that are too slow in anyio for a path that every call takes.

anyio starts tasks only inside a task group, which would tie a handle to the task that opened it. Its events and its
calls from other threads cost several times as much as the native ones.
"""

import asyncio
import contextvars
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import suppress
from typing import Any, Protocol

type _TaskBody = Callable[[], Coroutine[Any, Any, None]]


class Event(Protocol):
    def set(self) -> None: ...

    def is_set(self) -> bool: ...

    def wait(self) -> Awaitable[object]: ...


class Loop:
    """The event loop that a handle belongs to."""

    name: str
    Event: Callable[[], Event]
    checkpoint: Callable[[], Awaitable[None]]
    _schedule: Callable[[Callable[[], None]], object]

    def is_current(self) -> bool:
        """Return whether the caller runs on this loop."""
        raise NotImplementedError

    def spawn(self, function: _TaskBody, if_cancelled: Callable[[], None] = lambda: None) -> None:
        """Start a detached task with an empty context. It starts after this call returns, and must not raise.

        asyncio can cancel a task before its first line, and so before any `finally`. `if_cancelled` is
        called then too. trio always starts a task, and needs no such call.
        """
        raise NotImplementedError

    def call_from_thread(self, callback: Callable[[], None]) -> None:
        # A closed loop raises RuntimeError, and has no waiter left to wake.
        with suppress(RuntimeError):
            self._schedule(callback)


@types.coroutine
def _yield_once() -> Generator[None]:
    yield


class _AsyncioLoop(Loop):
    name = "asyncio"

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.Event = asyncio.Event
        self.checkpoint = _yield_once
        self._schedule = self._loop.call_soon_threadsafe
        self._tasks: set[asyncio.Task[None]] = set()

    def is_current(self) -> bool:
        try:
            return asyncio.get_running_loop() is self._loop
        except RuntimeError:
            return False

    def spawn(self, function: _TaskBody, if_cancelled: Callable[[], None] = lambda: None) -> None:
        def on_task_done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if task.cancelled():
                if_cancelled()
            else:
                task.exception()  # Only an exit exception gets here, and the loop has already propagated it.

        # Not `create_task`: an eager task factory would run `function` before this method returns.
        task = asyncio.Task(function(), loop=self._loop, name="feltdb_async", context=contextvars.Context())
        # The loop itself keeps only a weak reference.
        self._tasks.add(task)
        task.add_done_callback(on_task_done)


class _TrioLoop(Loop):
    name = "trio"

    def __init__(self) -> None:
        import trio

        self._token = token = trio.lowlevel.current_trio_token()
        self.Event = trio.Event
        self.checkpoint = trio.lowlevel.checkpoint
        self._current_token = trio.lowlevel.current_trio_token
        self._schedule = token.run_sync_soon
        self._spawn = trio.lowlevel.spawn_system_task

    def is_current(self) -> bool:
        try:
            return self._current_token() is self._token
        except RuntimeError:
            return False

    def spawn(self, function: _TaskBody, if_cancelled: Callable[[], None] = lambda: None) -> None:
        self._spawn(function, name="feltdb_async", context=contextvars.Context())


def get_running_loop() -> Loop:
    try:
        if asyncio.current_task() is not None:
            return _AsyncioLoop()
    except RuntimeError:
        pass
    return _TrioLoop()
