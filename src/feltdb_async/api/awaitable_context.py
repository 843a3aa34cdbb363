"""The result of a call that can be either awaited or used in `async with`."""

from collections.abc import Awaitable, Coroutine, Generator
from typing import TYPE_CHECKING, Any, Protocol


class _Closable(Protocol):
    def __aexit__(self, kind: Any, error: Any, traceback: Any, /) -> Awaitable[None]: ...


class AwaitableContext[R: _Closable](Coroutine[Any, Any, R]):
    """Opens a resource. After `await` the caller closes the resource, and `async with` closes it on exit.

    It is a coroutine, so that `asyncio.run`, `create_task` and `wait_for` accept it.
    """

    def __init__(self, coroutine: Coroutine[Any, Any, R], call_name: str) -> None:
        # Python's "never awaited" warning shows this name.
        coroutine.__qualname__ = call_name  # type: ignore[attr-defined]
        self._call_name = call_name
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, None, R]:
        return self._coroutine.__await__()

    def send(self, value: Any, /) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> R:
        self._resource = await self._coroutine
        return self._resource

    async def __aexit__(self, kind: Any, error: Any, traceback: Any) -> None:
        await self._resource.__aexit__(kind, error, traceback)

    def _format_usage(self) -> str:
        return (
            f"Write `async with {self._call_name}(...) as ...:`, or `await {self._call_name}(...)`, and use its result."
        )

    # Hidden from type checkers, so that they still report these mistakes.
    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name.startswith("_"):
                raise AttributeError(name)
            raise AttributeError(f"There is no {name!r} before the call is awaited. {self._format_usage()}")

        def _raise_usage_error(self, *details):
            self.close()
            raise TypeError(self._format_usage())

        __enter__ = __exit__ = __aiter__ = _raise_usage_error
