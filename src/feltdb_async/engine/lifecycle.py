"""The state of a handle, from open to close.

Invariants:

- One detached task, the owner task, opens the backend, serves it and closes it. Callers only signal that task and
  wait for it, so cancelling a caller cannot leave the backend half open or half closed.
- A backend object has at most one open handle.
- A handle is usable only on the event loop, and in the process, that opened it.
"""

import math
import weakref
from collections.abc import Awaitable, Callable
from typing import Final

import anyio

from feltdb_async.backends.base import Backend
from feltdb_async.backends.fork import ForkLayer, register_fork_handlers
from feltdb_async.engine.driver import BackendDriver, chain_error, make_closed_error
from feltdb_async.engine.event_loop import Loop
from feltdb_async.errors import (
    DatabaseClosedError,
    FeltDBError,
    LocalStateLockedError,
    ServiceUnavailableError,
    StorageWriteFailedError,
    WrongEventLoopError,
)

# How long a program that exits without closing its handle waits for the backend to close.
_ABANDONED_CLOSE_TIMEOUT_SECONDS: Final = 2.0

_lifecycles_by_backend_id: weakref.WeakValueDictionary[int, Lifecycle] = weakref.WeakValueDictionary()
# A forked child keeps these alive, so that no finalizer in the child releases a resource of the parent.
_inherited_lifecycles: list[Lifecycle] = []


class Lifecycle:
    """Runs the owner task of one handle.

    Args:
        initialize: Opens `driver` and prepares the store. It is cancelled if the handle is closed meanwhile.
        serve: Runs while the handle is open, and returns after `stop_serving` is called.
        wake_waiters: Called once the handle is unusable, so that waiting tasks can raise the error.
    """

    def __init__(
        self,
        backend: Backend,
        driver: BackendDriver,
        loop: Loop,
        *,
        initialize: Callable[[], Awaitable[None]],
        serve: Callable[[], Awaitable[None]],
        stop_serving: Callable[[], None],
        wake_waiters: Callable[[], None],
    ) -> None:
        self.is_usable = True
        self._backend = backend
        self._driver = driver
        self._loop = loop
        self._initialize = initialize
        self._serve = serve
        self._stop_serving = stop_serving
        self._wake_waiters = wake_waiters
        self._is_inherited = False
        self._initialize_scope = anyio.CancelScope()
        self._ready = loop.Event()
        self._closed = loop.Event()
        self._failure: FeltDBError | None = None

    async def open(self) -> None:
        """Start the owner task, and wait until the store is ready or has failed to open."""
        if _lifecycles_by_backend_id.setdefault(id(self._backend), self) is not self:
            raise LocalStateLockedError(
                f"This {type(self._backend).__name__} object is already open. Close that handle, or create a "
                'second object and pass access="shared" to both.'
            )
        self._loop.spawn(self._run_owner_task, if_cancelled=self._mark_closed)
        try:
            await self._ready.wait()
        except BaseException:
            await self._shut_down()
            raise
        if self._closed.is_set():
            raise self._failure or make_closed_error()

    async def close(self) -> None:
        """Wait for the owner task to end. If it failed, the first call raises its error."""
        if self._is_inherited:
            return
        if not self._closed.is_set():
            if not self._loop.is_current():
                raise make_wrong_loop_error()
            await self._shut_down()
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def check_usable(self) -> None:
        """Raise `DatabaseClosedError` or `WrongEventLoopError` if the caller cannot use the handle."""
        if self.is_usable and self._loop.is_current():
            return
        if self._is_inherited:
            raise DatabaseClosedError(
                "This database was opened before the process forked. Call open_db in each worker instead."
            )
        if self._failure is not None:
            raise chain_error(self._failure, DatabaseClosedError(f"{self._failure} Open it again with open_db."))
        raise make_wrong_loop_error() if self.is_usable else make_closed_error()

    def mark_inherited(self) -> None:
        """Disable the handle in a forked child, without touching the backend."""
        self._is_inherited, self.is_usable = True, False
        _inherited_lifecycles.append(self)

    async def _shut_down(self) -> None:
        self.is_usable = False
        self._initialize_scope.cancel()
        self._stop_serving()
        with anyio.CancelScope(shield=True):
            await self._closed.wait()

    async def _run_owner_task(self) -> None:
        close_timeout = _ABANDONED_CLOSE_TIMEOUT_SECONDS
        try:
            with self._initialize_scope:
                await self._initialize()
                self._ready.set()
            if self._ready.is_set():
                await self._serve()
            close_timeout = math.inf
        except Exception as error:
            close_timeout = math.inf
            self._record_failure(error, ServiceUnavailableError, "continue to use" if self._ready.is_set() else "open")
        except GeneratorExit:
            # The event loop was discarded with this task still pending, so nothing can be awaited.
            close_timeout = 0
            raise
        finally:
            self.is_usable = False
            if close_timeout:
                self._wake_waiters()
                await self._close_driver(close_timeout)

    async def _close_driver(self, timeout: float) -> None:
        try:
            with anyio.move_on_after(timeout, shield=True):
                await self._driver.close()
        except Exception as error:
            self._record_failure(error, StorageWriteFailedError, "close")
        finally:
            self._mark_closed()

    def _record_failure(self, error: Exception, error_type: type[FeltDBError], action: str) -> None:
        """Record the first failure, wrapped in `error_type` unless it is already a `FeltDBError`."""
        if not isinstance(error, FeltDBError):
            message = f"Could not {action} the store at {self._backend.location}: {error!r}."
            error = chain_error(error, error_type(message))
        self._failure = self._failure or error

    def _mark_closed(self) -> None:
        if not self._closed.is_set():
            _lifecycles_by_backend_id.pop(id(self._backend), None)
            self._closed.set()
            self._ready.set()


def make_wrong_loop_error() -> WrongEventLoopError:
    return WrongEventLoopError(
        "This database was opened on another event loop. Open it on the loop that uses it, "
        "or submit the call to the loop that opened it."
    )


def _disable_inherited_handles() -> None:
    for lifecycle in _lifecycles_by_backend_id.values():
        lifecycle.mark_inherited()


register_fork_handlers(ForkLayer.ENGINE, after_in_child=_disable_inherited_handles)
