"""Serving jobs to a remote client that does not know of external fields.

Such a client runs its own queue code, which expects the payload, checkpoint and result in the job's record. Its writes
need no translation, because the commit moves large fields out. Its reads and its claims get them inline again.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from feltdb_async.core.encoding.values import decode
from feltdb_async.core.query.point_reads import ReadContext
from feltdb_async.core.read_plan import ReadPlan
from feltdb_async.core.schema.rows import unpack_live_row
from feltdb_async.core.transaction.external_fields import (
    EXTERNAL_PREFIXES,
    QUEUE_PREFIX,
    get_external_key,
    inline_fields,
    may_have_external_fields,
)
from feltdb_async.core.transaction.request import Operation, Outcome, Request
from feltdb_async.errors import FeltDBError
from feltdb_async.http.protocol.codec import EXTERNAL_FIELDS_PREFERENCE, make_outcome_unknown_error
from feltdb_async.http.server.authorization import AuthorizedStore
from feltdb_async.http.server.request_context import RequestContext


def needs_inline_fields(context: RequestContext) -> bool:
    return EXTERNAL_FIELDS_PREFERENCE not in context.request.headers.get("prefer", "")


def list_claimed_field_keys(store: AuthorizedStore, request: Request) -> list[bytes]:
    """Return the keys of the external records that the request's result can hold."""
    op = _get_claim_operation(request)
    if op is None or not store.scopes.allows(op.collection):
        return []
    return [get_external_key(op.collection, op.id, name) for name in EXTERNAL_PREFIXES]


async def inline_claimed_jobs(
    store: AuthorizedStore, requests: Sequence[Request], results: Sequence[Outcome | FeltDBError]
) -> list[Outcome | FeltDBError]:
    """Return `results`, with every field inline in the record that each successful claim returns."""
    inlined = [*results]
    for index, (request, result) in enumerate(zip(requests, results, strict=True)):
        op = _get_claim_operation(request)
        if op and isinstance(result, Outcome) and result.merged and may_have_external_fields(result.merged):
            try:
                merged = await store.read_records([op.key], partial(_inline_claimed_job, op.key, result.merged))
                inlined[index] = replace(result, merged=merged)
            except FeltDBError as error:
                inlined[index] = make_outcome_unknown_error(request.transaction_id, error)  # The claim is committed.
    return inlined


def _get_claim_operation(request: Request) -> Operation | None:
    """A claim is a single versioned update of a job. A client uses the result of no other write to a job."""
    if len(request.operations) != 1:
        return None
    op = request.operations[0]
    return op if op.kind == "update" and op.expected_version and op.collection.startswith(QUEUE_PREFIX) else None


def _inline_claimed_job(key: bytes, claimed_body: bytes, at: ReadContext) -> ReadPlan[bytes]:
    """If the claim is already lost, the external records may belong to another job with the same id."""
    (stored,) = yield [key]
    row = unpack_live_row(stored, at.now_us)
    if row is None or decode(row[2]).get("claim") != decode(claimed_body).get("claim"):
        return claimed_body
    return (yield from inline_fields(key, claimed_body))
