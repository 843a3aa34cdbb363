"""Implements `Queue.run`. Workers claim jobs, call the handler and store its outcome. One task extends all claims."""

import asyncio
import inspect
import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Final

import anyio

from feltdb_async.errors import (
    DatabaseClosedError,
    FeltDBError,
    InvalidRequestError,
    LeaseLostError,
    RecoveryRequiredError,
)
from feltdb_async.work.jobs import Job, validate_job_field
from feltdb_async.work.waiting import run_in_background, shield_release

type Handler = Callable[[Job[Any]], Awaitable[Any]]

_HEARTBEATS_PER_LEASE: Final = 3
_RETRY_DELAY_SECONDS: Final = 1.0

_HANDLER_USAGE: Final = "run takes a function `async def handler(job)`."

_log = logging.getLogger("feltdb_async")


class _NotAsyncError(Exception):
    """The handler would fail every job alike, so it stops the worker instead."""


class WorkerPool:
    def __init__(
        self, claim: Callable[[float, float], Awaitable[Job[Any] | None]], handler: Handler, lease_seconds: float
    ) -> None:
        self._claim = claim
        self._handler = _validate_handler(handler)
        self._lease_seconds = lease_seconds
        self._running: dict[Job[Any], anyio.CancelScope] = {}

    async def run(self, concurrency: int) -> None:
        async with run_in_background(*[self._run_worker] * concurrency):
            while True:
                await anyio.sleep(self._lease_seconds / _HEARTBEATS_PER_LEASE)
                async with anyio.create_task_group() as heartbeats:
                    for job, handler_scope in self._running.items():
                        heartbeats.start_soon(_send_heartbeat, job, handler_scope)

    async def _run_worker(self) -> None:
        while True:
            try:
                if job := await self._claim(self._lease_seconds, math.inf):
                    await self._process_job(job)
            except FeltDBError as error:
                # A full disk or a lost connection can be transient, but these errors are permanent.
                if error.status < 500 or isinstance(error, DatabaseClosedError | RecoveryRequiredError):
                    raise
                _log.warning("A queue worker could not reach its store, and will try again: %s", error)
                await anyio.sleep(_RETRY_DELAY_SECONDS)

    async def _process_job(self, job: Job[Any]) -> None:
        try:
            with anyio.CancelScope() as self._running[job], suppress(LeaseLostError):
                try:
                    awaitable = self._handler(job)
                    if not inspect.isawaitable(awaitable):
                        raise _NotAsyncError
                    result = validate_job_field(await awaitable, "result")
                except _NotAsyncError:
                    with shield_release():
                        await job.release()
                    raise InvalidRequestError(f"{_HANDLER_USAGE} This one is not async.") from None
                except (Exception, asyncio.CancelledError) as error:
                    # A handler that awaits a cancelled future raises this too, which counts as a failure.
                    if isinstance(error, asyncio.CancelledError) and _is_being_cancelled():
                        raise
                    _log.warning("%r failed.", job, exc_info=True)
                    await job.fail(error)
                else:
                    # If the handler has already ended the job, this raises `LeaseLostError`, which is suppressed.
                    await job.complete(result)
        except anyio.get_cancelled_exc_class():
            with shield_release():
                await job.release()
            raise
        finally:
            del self._running[job]


def _validate_handler(handler: Handler) -> Handler:
    try:
        # A ValueError means that Python cannot tell the signature.
        with suppress(ValueError):
            inspect.signature(handler, follow_wrapped=False).bind(None)
    except TypeError as error:
        raise InvalidRequestError(f"{_HANDLER_USAGE} This one cannot be called with a job: {error}.") from None
    return handler


def _is_being_cancelled() -> bool:
    if anyio.current_effective_deadline() == -math.inf:
        return True
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


async def _send_heartbeat(job: Job[Any], handler_scope: anyio.CancelScope) -> None:
    try:
        await job.heartbeat()
    except LeaseLostError:
        if not job.ending:
            _log.warning("%r lost its claim, so its handler is cancelled.", job)
            handler_scope.cancel()
    except FeltDBError as error:
        _log.warning("The heartbeat of %r failed: %s", job, error)
