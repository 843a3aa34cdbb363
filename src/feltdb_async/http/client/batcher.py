"""Combines concurrent calls or commits into one HTTP request."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Final

import anyio
import cbor2

from feltdb_async.engine.driver import chain_error, make_closed_error
from feltdb_async.engine.event_loop import Event, Loop
from feltdb_async.errors import FeltDBError, ServiceUnavailableError, clone_error
from feltdb_async.http.client.transport import AttemptState, ProxyLimitError
from feltdb_async.http.protocol.codec import parse_error

_MAX_BATCH_ITEMS: Final = 1000
# With the list's two delimiters, a batch fits nginx's default limit of 1 MiB.
_MAX_BATCH_BYTES: Final = 1024 * 1024 - 2
_MAX_QUEUE_SECONDS: Final = 0.1


class _Batch:
    def __init__(self, done: Event) -> None:
        self.done = done
        self.items: list[bytes] = []
        self.size = 0
        self.has_cancelled_caller = False
        self.attempts = AttemptState()
        self.results: list[Any] = []
        self.failure: FeltDBError | None = None


class Batcher:
    """Sends an item immediately if a sender is available, and otherwise batches it with the items that follow.

    Invariants:

    - A detached task sends each batch, so cancelling one caller does not affect the others.
    - A cancelled caller may write the same record again. With `keep_order`, no later batch overtakes its batch.
    - Items that the server postponed are resent before new ones. Otherwise a task that repeats a slow read would be
      first in every batch, and would starve the others.
    """

    def __init__(
        self,
        loop: Loop,
        send: Callable[[bytes, AttemptState], Awaitable[Any]],
        *,
        keep_order: bool = False,
        max_concurrency: int = 2,
    ) -> None:
        self._loop = loop
        self._keep_order = keep_order
        self._max_concurrency = max_concurrency
        self._send = send
        self._pending: list[_Batch] = []
        self._postponed: list[_Batch] = []
        self._in_flight: list[_Batch] = []
        self._sender_count = 0

    def add(self, item: Any, is_resend: bool = False) -> tuple[_Batch, int]:
        encoded, queue = cbor2.dumps(item), self._postponed if is_resend else self._pending
        batch = queue[-1] if queue else None
        if batch is None or len(batch.items) >= _MAX_BATCH_ITEMS or batch.size + len(encoded) > _MAX_BATCH_BYTES:
            queue.append(batch := _Batch(self._loop.Event()))
            if self._sender_count < self._max_concurrency:
                self._sender_count += 1
                self._loop.spawn(self._send_all)
            elif not self._keep_order:
                self._loop.spawn(partial(self._send_if_delayed, batch, queue))
        batch.items.append(encoded)
        batch.size += len(encoded)
        return batch, len(batch.items) - 1

    async def submit(self, item: Any, is_resend: bool = False) -> tuple[Any, bool]:
        """Return the item's result, its error, or None if it was postponed; and whether an attempt got no response."""
        batch, index = self.add(item, is_resend)
        try:
            await batch.done.wait()
        except BaseException:
            batch.has_cancelled_caller = self._keep_order
            raise
        result = clone_error(batch.failure) if batch.failure else batch.results[index]
        return parse_error(result) if isinstance(result, dict) else result, batch.attempts.has_lost_response

    async def drain(self) -> None:
        for batch in [*self._in_flight, *self._postponed, *self._pending]:
            await batch.done.wait()

    async def _send_all(self) -> None:
        try:
            while queue := self._postponed or self._pending:
                await self._send_batch(queue.pop(0))
                await self._loop.checkpoint()  # Let the callers of that batch submit their next items.
        except BaseException:
            while queue := self._postponed or self._pending:
                self._complete_batch(queue.pop(), make_closed_error())
            raise
        finally:
            self._sender_count -= 1

    async def _send_if_delayed(self, batch: _Batch, queue: list[_Batch]) -> None:
        """Send `batch` beyond the concurrency limit if it stays queued, since long scans may occupy every sender."""
        with anyio.move_on_after(_MAX_QUEUE_SECONDS):
            await batch.done.wait()
        if batch in queue:
            queue.remove(batch)
            await self._send_batch(batch)

    async def _send_batch(self, batch: _Batch) -> None:
        predecessors = [earlier for earlier in self._in_flight if earlier.has_cancelled_caller]
        self._in_flight.append(batch)
        try:
            for earlier in predecessors:
                await earlier.done.wait()
            batch.results = await self._send_items(batch.items, batch.attempts)
            if len(batch.results) != len(batch.items):
                raise ValueError(f"received {len(batch.results)} results for {len(batch.items)} items")
        except FeltDBError as error:
            self._complete_batch(batch, error)
        except BaseException as error:
            batch.attempts.has_lost_response = True
            self._complete_batch(
                batch, chain_error(error, ServiceUnavailableError(f"The request was interrupted: {error!r}."))
            )
            if not isinstance(error, Exception):
                raise
        else:
            self._complete_batch(batch, None)
        finally:
            self._in_flight.remove(batch)

    async def _send_items(self, items: list[bytes], attempts: AttemptState) -> list[Any]:
        """Return each item's result or error. If a proxy rejects the size, only an item that exceeds it fails."""
        try:
            return [*await self._send(b"\x9f%b\xff" % b"".join(items), attempts)]
        except ProxyLimitError as error:
            if len(items) == 1:
                return [error]
        results: list[Any] = []
        for half in items[: len(items) // 2], items[len(items) // 2 :]:
            try:
                results += await self._send_items(half, attempts)
            except FeltDBError as error:
                results += [clone_error(error) for _ in half]
        return results

    def _complete_batch(self, batch: _Batch, failure: FeltDBError | None) -> None:
        batch.failure = failure
        batch.done.set()
