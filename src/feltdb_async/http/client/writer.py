"""Commits through a server, and reports an unknown outcome when the response is lost.

Invariants:

- Every write has a transaction id, so resending it is safe.
- After an attempt without a response, a copy of the request may still be in transit. A later rejection then proves that
  nothing was written only if the rejection is permanent. Any other is reported as an unknown outcome.
"""

import time
import weakref
from contextlib import AsyncExitStack, suppress
from typing import Any, Final

import anyio

from feltdb_async.backoff import add_jitter
from feltdb_async.core.encoding.identifiers import generate_transaction_id
from feltdb_async.core.schema.rows import Row
from feltdb_async.core.store import Store
from feltdb_async.core.transaction.merge import merge_changes
from feltdb_async.core.transaction.replay import RecordReplay
from feltdb_async.core.transaction.request import MERGE_KINDS, Outcome, Request
from feltdb_async.engine.deferred_writes import DeferredWrites, get_blocker
from feltdb_async.errors import (
    ConditionalConflictError,
    FeltDBError,
    IdempotencyConflictError,
    IdempotencyUnverifiableError,
    InvalidRequestError,
    NotFoundError,
    VersionConflictError,
)
from feltdb_async.http.client.batcher import Batcher
from feltdb_async.http.protocol.codec import make_outcome_unknown_error
from feltdb_async.http.protocol.results import parse_outcome
from feltdb_async.http.protocol.transactions import WireObject, serialize_request

_MAX_MERGE_ATTEMPTS: Final = 100
_MAX_UNRESOLVED_IDS: Final = 10_000


class RemoteWriter:
    def __init__(self, batcher: Batcher, reader: Store, store_id: str, server_now_us: int) -> None:
        self._batcher = batcher
        self._reader = reader
        self._store_id = store_id
        self._set_clock(server_now_us)
        self._deferred_writes = DeferredWrites()
        self._unresolved_ids: dict[str, None] = {}
        self._merge_locks: weakref.WeakValueDictionary[bytes, anyio.Lock] = weakref.WeakValueDictionary()

    def _set_clock(self, server_now_us: int) -> None:
        """Generated ids carry the server's time, however wrong this host's clock is."""
        self._clock_offset_us = server_now_us - time.time_ns() // 1000

    def _get_server_time_us(self) -> int:
        return time.time_ns() // 1000 + self._clock_offset_us

    async def commit(self, request: Request) -> Outcome:
        wire_request = serialize_request(request, self._store_id)
        if model_keys := {
            op.key for op in request.operations if op.kind in MERGE_KINDS and op.merge is not merge_changes
        }:
            return await self._commit_with_model_merge(request, wire_request, sorted(model_keys))
        return await self._send(request, wire_request)

    async def _send(self, request: Request, wire_request: WireObject) -> Outcome:
        try:
            return await self._send_with_id(request, wire_request)
        except IdempotencyUnverifiableError:
            if request.transaction_id is not None:
                raise
        # A newly generated id was rejected as too old, so one of the two clocks has jumped.
        _, server_now_us = await self._reader.get_position()
        self._set_clock(server_now_us)
        return await self._send_with_id(request, wire_request)

    async def _send_with_id(self, request: Request, wire_request: WireObject) -> Outcome:
        wire_request["transaction_id"] = id = request.transaction_id or generate_transaction_id(
            self._get_server_time_us()
        )
        result, has_lost_response = await self._batcher.submit(wire_request)
        if (blocker := get_blocker(result)) is not None:
            result, has_lost_response = await self._resend_deferred(request, wire_request, blocker, has_lost_response)
        if not isinstance(result, FeltDBError):
            self._unresolved_ids.pop(id, None)
            outcome = parse_outcome(result)
            if request.transaction_id is None:
                outcome.binding = None  # The caller sent it once, so an internal retry is not a duplicate.
            return outcome
        # A retry that failed before the idempotency check does not resolve the earlier unknown outcome.
        is_still_unresolved = id in self._unresolved_ids and (result.status >= 500 or result.status in (401, 403))
        if (
            result.committed == "unknown"
            or is_still_unresolved
            or (has_lost_response and not _is_permanent_rejection(result))
        ):
            self._unresolved_ids[id] = None
            if len(self._unresolved_ids) > _MAX_UNRESOLVED_IDS:
                del self._unresolved_ids[next(iter(self._unresolved_ids))]
            unknown_error = make_outcome_unknown_error(id, result)
            unknown_error.request_id = result.request_id
            raise unknown_error
        raise result

    async def _resend_deferred(
        self, request: Request, wire_request: WireObject, blocker: str, has_lost_response: bool
    ) -> tuple[Any, bool]:
        """Return the first response that is not a deferral, and whether any attempt got no response."""

        async def send() -> Any:
            nonlocal has_lost_response
            fields = wire_request if request.is_deferrable else wire_request | {"deferrable": False}
            response, is_attempt_lost = await self._batcher.submit(fields)
            has_lost_response |= is_attempt_lost
            if get_blocker(response) is not None:
                raise response
            return response

        response = await self._deferred_writes.resend(request, blocker, send)
        return response, has_lost_response

    async def _commit_with_model_merge(self, request: Request, wire_request: WireObject, keys: list[bytes]) -> Outcome:
        """Merge locally, because the server has no model, and make the commit conditional on the merged versions."""
        async with AsyncExitStack() as locks:
            for key in keys:
                await locks.enter_async_context(self._merge_locks.setdefault(key, anyio.Lock()))
            rows = await self._reader.get_many(keys)
            for attempt in range(_MAX_MERGE_ATTEMPTS):
                try:
                    self._merge_locally(request, wire_request, dict(zip(keys, rows, strict=True)))
                except InvalidRequestError:
                    id = request.transaction_id
                    if id is not None and (duplicate := await self._reader.find_duplicate_outcome(id, request.digest)):
                        return duplicate
                    raise
                try:
                    return await self._send(request, wire_request)
                except ConditionalConflictError as conflict:
                    await anyio.sleep(add_jitter(0.001 * attempt, jitter=1))
                    merged_from, rows = rows, await self._reader.get_many(keys)
                    if conflict.failure.predicate == "fence" or rows == merged_from:
                        raise
        raise VersionConflictError(
            f"A merge through a model conflicted with other writes in all {_MAX_MERGE_ATTEMPTS} attempts. Retry it."
        )

    def _merge_locally(self, request: Request, wire_request: WireObject, rows: dict[bytes, Row | None]) -> None:
        now_us = self._get_server_time_us()
        # The server decides whether a row has expired, so the replay ignores the expiry.
        replays = {key: RecordReplay(row and (row[0], 0, row[2]), now_us) for key, row in rows.items()}
        for op, wire_op in zip(request.operations, wire_request["operations"], strict=True):
            if op.key not in rows:
                continue
            row = rows[op.key]
            # The server rejects it too, because of the version condition, unless the request is a duplicate.
            with suppress(ConditionalConflictError, NotFoundError):
                replays[op.key].apply(op)
            if op.kind in MERGE_KINDS:
                wire_op |= {"merged": replays[op.key].get_value() or {}, "merged_from": row[0] if row else 0}


def _is_permanent_rejection(error: FeltDBError) -> bool:
    """Return whether every copy of the rejected request, including one still in transit, will be rejected too."""
    if not isinstance(error, ConditionalConflictError):
        return isinstance(error, IdempotencyConflictError)
    failure = error.failure
    if failure.predicate == "version":
        return bool(failure.actual > failure.expected)  # Versions only increase.
    return failure.predicate == "lease" or (failure.predicate == "fence" and failure.actual is not None)
