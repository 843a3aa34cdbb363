"""Runs a function as a serializable transaction, with optimistic concurrency control and retries.

Each attempt reads a new snapshot, and commits with a fence over its read set. Only a fence failure that is newer than
the snapshot is retried. Every exit releases the snapshot and the call's reservation.
"""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Final, cast

import anyio

from feltdb_async.api.collection_codec import OMITTED, validate_transaction_id
from feltdb_async.api.internal import close_transaction, finish_transaction
from feltdb_async.api.read_basis import FencedReader
from feltdb_async.api.reservations import ReservationWaiter, WaitQueues, enclosing_calls
from feltdb_async.api.revalidation import commit_with_revalidation
from feltdb_async.api.serializable import ReadingTransaction
from feltdb_async.core.encoding.values import decode, encode, truncate_repr
from feltdb_async.core.store import SnapshotReader, Store
from feltdb_async.core.transaction.digest import compute_payload_digest
from feltdb_async.core.transaction.request import Outcome, Request
from feltdb_async.engine.deferred_writes import is_inside_transact
from feltdb_async.errors import (
    ConditionalConflictError,
    ConditionFailure,
    ContractUnsupportedError,
    IdempotencyUnverifiableError,
    InvalidRequestError,
    VersionConflictError,
)

SNAPSHOT_MAX_AGE_SECONDS: Final = 300
_SNAPSHOT_MAX_AGE_US: Final = SNAPSHOT_MAX_AGE_SECONDS * 1_000_000


class _Idempotency:
    """A transaction id, the digest of its payload, and the encoding of the result that is stored with it."""

    def __init__(self, transaction_id: str, payload: object, returns: Any) -> None:
        if payload is OMITTED:
            raise InvalidRequestError("transaction_id= requires payload=, the input that the id identifies.")
        self.transaction_id = transaction_id
        self.digest = compute_payload_digest(_encode_payload(payload))
        self._returns = returns

    def encode_result(self, value: object) -> bytes:
        if self._returns is None:
            return encode(value, "Without returns=, the function's result", is_stored=True)
        from feltdb_async.api.typed import encode_result

        return encode_result(value, self._returns)

    def decode_result(self, outcome: Outcome) -> Any:
        if outcome.result is None:
            raise IdempotencyUnverifiableError(
                f"The transaction id {truncate_repr(self.transaction_id)} was imported without its result. "
                "Nothing was applied now; read the data to see what it did."
            )
        if self._returns is None:
            return decode(outcome.result)
        from feltdb_async.api.typed import decode_result

        return decode_result(outcome.result, self._returns)


def _encode_payload(payload: object) -> bytes:
    try:
        return encode(payload, "payload")
    except InvalidRequestError:
        # The payload may contain models. Without pydantic, the original error is raised.
        with suppress(ContractUnsupportedError):
            from feltdb_async.api.typed import serialize_payload

            return encode(serialize_payload(payload), "payload")
        raise


async def run_transaction[T](
    store: Store,
    store_id: str,
    wait_queues: WaitQueues,
    function: Callable[[ReadingTransaction], Awaitable[T]],
    attempts: int,
    transaction_id: str | None,
    payload: object,
    returns: Any,
) -> T:
    if type(attempts) is not int or attempts < 1:
        raise InvalidRequestError(f"attempts must be an integer of at least 1, not {truncate_repr(attempts)}.")
    transaction_id = validate_transaction_id(transaction_id)
    idempotency = None if transaction_id is None else _Idempotency(transaction_id, payload, returns)
    waiter = ReservationWaiter(store, wait_queues)
    try:
        for attempt in range(1, attempts + 1):
            started_at = anyio.current_time()
            snapshot = await store.open_snapshot(_SNAPSHOT_MAX_AGE_US)
            reader = FencedReader(snapshot)
            tx = ReadingTransaction(store, store_id, transaction_id, reader, snapshot.now_us)
            try:
                if idempotency and (
                    duplicate := await snapshot.find_duplicate_outcome(idempotency.transaction_id, idempotency.digest)
                ):
                    return cast("T", idempotency.decode_result(duplicate))
                with is_inside_transact.set(True), enclosing_calls.set((*enclosing_calls.get(), waiter)):
                    value = await _call_function(function, tx)
                request = finish_transaction(tx)
            finally:
                close_transaction(tx)
                snapshot.release()
            if idempotency:
                request.transaction_id, request.digest = idempotency.transaction_id, idempotency.digest
                request.result = idempotency.encode_result(value)
            elif not (request.operations or request.conditions or request.fences):
                return value
            request.reservation_id = waiter.get_request_reservation_id()
            try:
                outcome = await commit_with_revalidation(store, request, reader, _SNAPSHOT_MAX_AGE_US)
            except ConditionalConflictError as conflict:
                if not _is_retryable(conflict.failure, request, snapshot):
                    raise
                last_conflict = conflict
                if attempt < attempts:
                    await waiter.wait(request, conflict.failure, anyio.current_time() - started_at)
            else:
                if outcome.binding is None:
                    waiter.reservation_id = ""  # The commit has released the reservation.
                return cast("T", idempotency.decode_result(outcome)) if idempotency else value
    finally:
        waiter.leave()
    raise VersionConflictError(
        f"The transaction conflicted on each of its {attempts} attempts. {last_conflict} Increase attempts=, or make "
        "the function shorter."
    ) from last_conflict


def _is_retryable(failure: ConditionFailure, request: Request, snapshot: SnapshotReader) -> bool:
    """Return whether the fence failed because of a change after `snapshot`, so that a retry can succeed."""
    expired_before = any(fence.first_expiry and fence.first_expiry[0] <= snapshot.now_us for fence in request.fences)
    return failure.predicate == "fence" and failure.expected >= snapshot.revision and not expired_before


def _call_function[T](function: Callable[[ReadingTransaction], Awaitable[T]], tx: ReadingTransaction) -> Awaitable[T]:
    awaitable = function(tx) if callable(function) else None
    if not inspect.isawaitable(awaitable):
        raise InvalidRequestError(
            f"The function passed to transact must be `async def fn(tx)`, not {truncate_repr(function)}."
        )
    return awaitable
