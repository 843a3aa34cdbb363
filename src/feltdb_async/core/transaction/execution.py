"""Executes a group of requests in order, against the stored state and the group's earlier writes.

Invariants:

- A request is validated completely before any of it is written, so a rejected request changes at most its reservation.
- A rejected request does not affect the other requests of its group.
- An idempotency record is written in the same batch as its commit.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Final

from feltdb_async.core.encoding.identifiers import parse_generation_time
from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.schema import keys
from feltdb_async.core.schema.catalog import CatalogCache
from feltdb_async.core.transaction.batch_state import BatchState
from feltdb_async.core.transaction.commit import commit_writes
from feltdb_async.core.transaction.constraints import enforce_constraints, reject_protected_writes
from feltdb_async.core.transaction.external_fields import externalize_fields
from feltdb_async.core.transaction.idempotency import create_idempotency_record, get_deletions, resolve_duplicate
from feltdb_async.core.transaction.prefetch import Prefetcher, PrefetchSize
from feltdb_async.core.transaction.procedure import run_procedure
from feltdb_async.core.transaction.read_validation import FenceValidator
from feltdb_async.core.transaction.recent_changes import RecentChanges
from feltdb_async.core.transaction.request import Outcome, Request
from feltdb_async.core.transaction.wait_queue import (
    cancel_reservation,
    check_reservations,
    create_time_reset_error,
    make_exclusive,
)
from feltdb_async.core.transaction.write_set import prepare_writes
from feltdb_async.errors import ConditionalConflictError, FeltDBError, IdempotencyUnverifiableError

# A batch accepts no further request once it holds about this many bytes. A small request can produce a copy of a large
# record: as its merged value, as a history entry, or in the error that reports a conflict.
_MAX_BATCH_BYTES: Final = 16 * 1024 * 1024
_BYTES_PER_BATCH_ENTRY: Final = 128


def execute_requests(
    catalogs: CatalogCache,
    read_size: PrefetchSize,
    recent_changes: RecentChanges,
    requests: Sequence[Request],
    results: list[Outcome | FeltDBError],
    durable_indexes: set[int],
) -> ReadPlan[BatchState]:
    """Execute as many of `requests` as fit in one batch, and return the state that holds their writes.

    The result of each is appended to `results`. At least one is executed, and the remaining ones are untouched.
    `durable_indexes` receives the indexes of the results that depend only on a stored idempotency record, and so remain
    valid if the batch fails.
    """
    prefetcher = Prefetcher(requests, read_size)
    state = yield from prefetcher.begin_batch(catalogs)
    validator: FenceValidator | None = None
    for index, request in enumerate(requests):
        if request.fences and validator is None:
            validator = FenceValidator(state, recent_changes, catalogs.epoch)
        if not prefetcher.is_loaded(index):
            yield from prefetcher.load(state, index)
        state.record_bytes += prefetcher.count_bytes(state, index)
        try:
            duplicate = None
            if request.transaction_id is not None:
                duplicate = yield from _find_duplicate(state, request, index, durable_indexes)
            if duplicate is None and state.record_bytes > _MAX_BATCH_BYTES:
                prefetcher.check_limit(state, index)
            results.append(duplicate or (yield from _execute_request(state, request, validator)))
        except FeltDBError as error:
            results.append(error.with_traceback(None))
        if state.record_bytes + len(state.batch) * _BYTES_PER_BATCH_ENTRY > _MAX_BATCH_BYTES:
            break
    return state


def _find_duplicate(
    state: BatchState, request: Request, index: int, durable_indexes: set[int]
) -> ReadPlan[Outcome | None]:
    assert request.transaction_id is not None
    key = keys.make_idempotency_key(request.transaction_id, request.principal)
    uncommitted = state.batch if key in state.batch else None
    if uncommitted is None:
        durable_indexes.add(index)
    outcome = yield from resolve_duplicate(
        state.cache[key], request.transaction_id, request.digest, state.catalog, state.now_us, uncommitted
    )
    if outcome is None:
        durable_indexes.discard(index)
        if state.metadata.reset_at_us:
            _reject_id_from_before_reset(state, request.transaction_id)
    return outcome


def _reject_id_from_before_reset(state: BatchState, transaction_id: str) -> None:
    """Reject a generated id whose idempotency record may have been erased early, while store time was ahead."""
    generated_us = parse_generation_time(transaction_id)
    if generated_us is not None and generated_us < state.metadata.reset_at_us:
        raise IdempotencyUnverifiableError(
            f"The generated transaction id {truncate_repr(transaction_id)} is from before store time was reset. "
            "Nothing was applied now; read the data to see what it did."
        )


def _check_fences(state: BatchState, request: Request, validator: FenceValidator) -> ReadPlan[None]:
    try:
        yield from validator.check_fences(request.fences, is_transact=request.reservation_id is not None)
    except ConditionalConflictError:
        if request.reservation_id:
            make_exclusive(state, request.reservation_id)
        raise


def _execute_request(state: BatchState, request: Request, validator: FenceValidator | None) -> ReadPlan[Outcome]:
    now_us = state.now_us
    if state.metadata.pending_shift_us:
        raise create_time_reset_error(request)
    if validator is not None:
        yield from _check_fences(state, request, validator)
    if state.cache[keys.RESERVATIONS] is not None:
        check_reservations(state, request)
    writes = prepare_writes(request, state.cache, now_us)
    bulk = unlogged = None
    if request.procedure is not None:
        writes, bulk, unlogged = yield from run_procedure(state, request.procedure, writes)
        state.record_bytes += sum([len(write.stored or b"") for write in writes])
    elif state.catalog.protected_collections:
        reject_protected_writes(state.catalog, writes)
    outcome = Outcome(state.metadata.revision, state.metadata.revision, (), result=request.result)
    if writes or bulk:
        external_writes = externalize_fields(writes)
        if state.catalog.constraints:
            principal = None if request.procedure is None else request.principal
            yield from enforce_constraints(state, chain(writes, bulk) if bulk else writes, principal)
        # The feed names only the ids that callers chose.
        logged_id = (
            None if request.transaction_id and parse_generation_time(request.transaction_id) else request.transaction_id
        )
        outcome.written = commit_writes(state, chain(writes, bulk) if bulk else writes, logged_id, request.principal)
        if external_writes:
            state.write_all(external_writes)
        outcome.state_after += 1
        if request.procedure is not None:
            # The outcome lists the caller's own operations, without the writes that the procedure added.
            own_collections = {op.collection for op in request.operations}
            outcome.written = [written for written in outcome.written if written[0] in own_collections]
        if len(request.operations) == 1 and outcome.written:
            outcome.expires_us = writes[0].expires_us
            outcome.merged = None if writes[0].body is request.operations[0].body else writes[0].body
    if unlogged:
        state.write_all(unlogged)
    if request.transaction_id is not None:
        idempotency_key = keys.make_idempotency_key(request.transaction_id, request.principal)
        if expired_record := state.cache[idempotency_key]:
            state.write_all(get_deletions(idempotency_key, expired_record))
        state.write_all(create_idempotency_record(request, outcome, writes, now_us).pack_entries(idempotency_key))
    if request.reservation_id is not None:
        yield from cancel_reservation(state, request.reservation_id)
    return outcome
