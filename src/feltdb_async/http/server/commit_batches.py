"""Committing the remote client's batch of transactions, with a bound on the memory that their results use.

A small transaction can have a large result: the record that it merged into or conflicted with, or the stored result of
its transaction id. A batch whose results could exceed `BUFFER_BYTES` is committed in parts, as its response is sent.
So is a batch with many old fences, which lets other clients write in between.
"""

from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from typing import Any, Final

from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.core.schema.keys import make_idempotency_key
from feltdb_async.core.transaction.request import Outcome, Request
from feltdb_async.errors import ConditionalConflictError, FeltDBError, InvalidRequestError, get_conflicting_row
from feltdb_async.http.protocol.codec import RESEND_HEADER
from feltdb_async.http.protocol.results import serialize_outcome
from feltdb_async.http.protocol.transactions import parse_request
from feltdb_async.http.server.authorization import AuthorizedStore, count_old_commits
from feltdb_async.http.server.inline_jobs import inline_claimed_jobs, list_claimed_field_keys, needs_inline_fields
from feltdb_async.http.server.request_context import RequestContext
from feltdb_async.http.server.responses import BUFFER_BYTES, DeferredParts, StreamedList
from feltdb_async.limits import MAX_PAGE_RECORDS

# The results of this many transactions are bounded well enough by the size limit of a value.
_MAX_UNMEASURED_REQUESTS: Final = 4
_MAX_PART_COMMITS: Final = 200_000

type ParsedRequest = Request | FeltDBError


def read_batch(wire_objects: Any, store_id: str) -> list[ParsedRequest]:
    if type(wire_objects) is not list or len(wire_objects) > MAX_PAGE_RECORDS:
        raise InvalidRequestError(
            f"The body must be a list of at most {MAX_PAGE_RECORDS:,} transactions, not {truncate_repr(wire_objects)}."
        )
    return [_parse_or_get_error(wire_object, store_id) for wire_object in wire_objects]


def _parse_or_get_error(wire_object: object, store_id: str) -> ParsedRequest:
    try:
        return parse_request(wire_object, store_id)
    except InvalidRequestError as error:
        return error


async def commit_batch(context: RequestContext, batch: list[ParsedRequest], deferred: DeferredParts) -> Any:
    """Return each transaction's outcome as a list or its error as a map, or a placeholder for that list."""
    # A batch is never held on the server, where it would delay the rest of its client's writes.
    if RESEND_HEADER not in context.request.headers:
        for item in batch:
            if isinstance(item, Request):
                item.is_deferrable = False
    parts = await _split_batch(context.store, batch, needs_inline_fields(context))
    if len(parts) == 1:
        return await _commit_part(context, batch)

    async def commit_parts() -> AsyncGenerator[list[Any]]:
        for part in parts:
            yield await _commit_part(context, part)

    return deferred.add_list(StreamedList(commit_parts()))


async def _split_batch(store: AuthorizedStore, batch: list[ParsedRequest], inline: bool) -> list[list[ParsedRequest]]:
    if len(batch) <= _MAX_UNMEASURED_REQUESTS:
        return [batch]
    result_keys = [[*_iterate_result_keys(store, item, inline)] if isinstance(item, Request) else [] for item in batch]
    distinct_keys = {key for keys in result_keys for key in keys}
    sizes = Counter(await store.measure_entries([*distinct_keys]) if distinct_keys else {})
    has_fences = any(isinstance(item, Request) and item.fences for item in batch)
    revision, _ = await store.get_position() if has_fences else (0, 0)
    parts: list[list[ParsedRequest]] = [[]]
    part_bytes = part_commits = 0
    for item, keys in zip(batch, result_keys, strict=True):
        if part_bytes > BUFFER_BYTES or part_commits > _MAX_PART_COMMITS:
            parts.append([])
            part_bytes = part_commits = 0
        parts[-1].append(item)
        if isinstance(item, Request):
            part_commits += count_old_commits(item, revision)
            for op in item.operations:
                sizes[op.key] += len(op.body)
            part_bytes += max(map(sizes.__getitem__, keys), default=0)
            if item.result is not None and keys:
                sizes[keys[0]] += len(item.result)
    return parts


def _iterate_result_keys(store: AuthorizedStore, request: Request, inline: bool) -> Iterator[bytes]:
    """Yield the keys whose stored value the result can contain. The idempotency record's key is first."""
    if request.result is not None and request.transaction_id is not None:
        yield make_idempotency_key(request.transaction_id, store.principal)
    for op in request.operations:
        if (op.kind != "put" or op.expected_version is not None) and store.scopes.allows(op.collection, op.id):
            yield op.key
    for condition in request.conditions:
        if store.scopes.allows(condition.collection, condition.id):
            yield condition.key
    if inline:
        yield from list_claimed_field_keys(store, request)


async def _commit_part(context: RequestContext, part: list[ParsedRequest]) -> list[Any]:
    requests = [item for item in part if isinstance(item, Request)]
    try:
        await context.confirm_key()
        results = await context.store.commit_all(requests)
    except FeltDBError as error:
        # Earlier parts may be committed, so this is not the whole request's error.
        results = [error] * len(requests)
    if needs_inline_fields(context):
        results = await inline_claimed_jobs(context.store, requests, results)
    remaining_results = iter(results)
    return [_serialize_result(context, next(remaining_results) if isinstance(item, Request) else item) for item in part]


def _serialize_result(context: RequestContext, result: Outcome | FeltDBError) -> Any:
    if isinstance(result, Outcome):
        return serialize_outcome(result)
    result.__traceback__ = None  # It forms a cycle, which would keep the conflicting row until a garbage collection.
    row = get_conflicting_row(result) if isinstance(result, ConditionalConflictError) else None
    return {**context.describe_error(result), "found": row}
