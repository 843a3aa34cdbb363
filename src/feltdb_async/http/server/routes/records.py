"""Routes for a single record, with HTTP conditional requests."""

from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any, Final
from urllib.parse import quote

from starlette.responses import Response

from feltdb_async.api.collection_codec import OMITTED, Ttl, validate_transaction_id
from feltdb_async.core.encoding.identifiers import format_record_name, generate_id
from feltdb_async.core.encoding.times import to_datetime
from feltdb_async.core.encoding.values import decode
from feltdb_async.core.transaction.history import StoredVersion
from feltdb_async.core.transaction.merge import to_literal_changes
from feltdb_async.core.transaction.request import Operation, OperationKind, Outcome
from feltdb_async.core.transaction.write_set import make_not_found_error
from feltdb_async.errors import (
    ConditionalConflictError,
    IdempotencyUnverifiableError,
    InvalidRequestError,
    UniqueViolationError,
)
from feltdb_async.http.protocol.transactions import get_collection_codec
from feltdb_async.http.server import large_reads
from feltdb_async.http.server.request_context import RequestContext
from feltdb_async.http.server.responses import DeferredParts
from feltdb_async.http.server.routes.declaration import (
    COLLECTION_PATH,
    Arguments,
    declare_route,
    get_store_reader,
    make_empty_response,
    parse_number,
    serialize_record,
)
from feltdb_async.http.server.routes.etags import build_etag, commit_if_match, require_etag
from feltdb_async.http.server.routes.headers import get_idempotency_key, is_etag_listed, parse_etags, parse_if_match

_RECORD_PATH: Final = COLLECTION_PATH + "/records/{id}"

type _Handler = Callable[[RequestContext, Arguments], Awaitable[Response]]


def _handle_preconditions(handler: _Handler) -> _Handler:
    """Respond to a failed header precondition with 412. A unique index violation keeps its status, 409."""

    @wraps(handler)
    async def serve(context: RequestContext, arguments: Arguments) -> Response:
        try:
            return await handler(context, arguments)
        except ConditionalConflictError as conflict:
            return context.respond_with_error(conflict, None if isinstance(conflict, UniqueViolationError) else 412)

    return serve


@_handle_preconditions
async def get_record(context: RequestContext, arguments: Arguments) -> Response:
    """Read a record."""
    codec, id = get_collection_codec(arguments["collection"]), arguments["id"]
    row = await get_store_reader(context, arguments).get(codec.encode_key(id))
    if row is None:
        raise make_not_found_error(codec.name, id)
    if required_etags := parse_if_match(context):
        require_etag(context, required_etags, codec.name, id, row)
    etag = build_etag(context, row)
    if is_etag_listed(etag, parse_etags(context, "if-none-match")):
        return make_empty_response(context, 304, etag=etag, vary="Accept")
    return context.respond(serialize_record(codec.decode_record(id, row)), 200, {"etag": etag})


@_handle_preconditions
async def put_record(context: RequestContext, arguments: Arguments) -> Response:
    """Create a record (201) or replace it (200). With `If-None-Match: *`, only create it."""
    headers, codec = context.request.headers, get_collection_codec(arguments["collection"])
    only_creates = headers.get("if-none-match") == "*" and "if-match" not in headers
    required_etags = [] if only_creates else _parse_write_conditions(context)
    kind: OperationKind = "insert" if only_creates else "put"
    op = codec.build_operation(kind, arguments["id"], await context.read_body(), ttl=_parse_ttl(arguments))
    outcome = await commit_if_match(context, op, required_etags, await get_idempotency_key(context))
    has_created = only_creates or any(change == "insert" for _, _, change, _ in outcome.written)
    return await _respond_to_write(context, op, outcome, 201 if has_created else 200)


@_handle_preconditions
async def update_record(context: RequestContext, arguments: Arguments) -> Response:
    """Merge top-level fields into a record."""
    codec, changes = get_collection_codec(arguments["collection"]), to_literal_changes(await context.read_body())
    op = codec.build_operation("update", arguments["id"], changes, ttl=_parse_ttl(arguments))
    return await _respond_to_write(context, op, await _change_existing_record(context, op), 200)


@_handle_preconditions
async def delete_record(context: RequestContext, arguments: Arguments) -> Response:
    """Delete a record."""
    op = get_collection_codec(arguments["collection"]).build_deletion(
        arguments["id"], missing_ok=False, expected_version=OMITTED
    )
    await _change_existing_record(context, op)
    return make_empty_response(context)


async def add_record(context: RequestContext, arguments: Arguments) -> Response:
    """Create a record under a new id."""
    codec, value = get_collection_codec(arguments["collection"]), await context.read_body()
    key = validate_transaction_id(await get_idempotency_key(context))
    op = codec.build_operation("insert", generate_id(key, 0, context.store.principal), value, ttl=_parse_ttl(arguments))
    response = await _respond_to_write(context, op, await commit_if_match(context, op, [], key), 201)
    is_name_in_path = context.request.path_params["collection"] == codec.name
    query = "" if is_name_in_path else f"?collection={quote(codec.name, safe='')}"
    response.headers["location"] = f"records/{quote(op.id, safe='')}{query}"
    return response


async def get_history(context: RequestContext, arguments: Arguments) -> Response:
    """List a record's versions, oldest first, if the contract enables history."""
    key, deferred = get_collection_codec(arguments["collection"]).encode_key(arguments["id"]), DeferredParts()
    async with context.limit_read_time():
        versions = await large_reads.get_history(get_store_reader(context, arguments), key)
        return await context.respond_streaming({"history": deferred.add_list(versions, _serialize_version)}, deferred)


def _serialize_version(stored: StoredVersion) -> dict[str, Any]:
    return {
        "version": stored.version,
        "op": stored.op,
        "value": None if stored.body is None else decode(stored.body),
        "revision": stored.revision,
        "at": None if stored.at_us is None else to_datetime(stored.at_us),
        "principal": stored.principal,
    }


def _parse_write_conditions(context: RequestContext) -> list[str]:
    if "if-none-match" in context.request.headers:
        raise InvalidRequestError(
            "If-None-Match is allowed on a write only for PUT, with the value *, and without If-Match."
        )
    return parse_if_match(context)


async def _change_existing_record(context: RequestContext, op: Operation) -> Outcome:
    required_etags = _parse_write_conditions(context)
    try:
        return await commit_if_match(context, op, required_etags, await get_idempotency_key(context))
    except ConditionalConflictError as conflict:
        if conflict.failure.predicate == "missing":
            raise make_not_found_error(op.collection, op.id) from None
        raise


def _parse_ttl(arguments: Arguments) -> Ttl:
    return None if arguments.get("ttl") == "none" else parse_number(arguments, "ttl", float, OMITTED)


async def _respond_to_write(context: RequestContext, op: Operation, outcome: Outcome, status: int) -> Response:
    """Describe the written record. The value is included only after a merge, since otherwise the sender has it."""
    stored_row = await context.store.get(op.key) if outcome.binding else None
    if outcome.binding != "legacy-unverified":
        _, _, _, version = outcome.written[-1]
        row = version, outcome.expires_us, outcome.merged or op.body
    elif stored_row is not None:
        row = stored_row  # An imported idempotency record does not contain the original result.
    else:
        raise IdempotencyUnverifiableError(
            f"The transaction id was imported without its request, and {format_record_name(op.collection, op.id)} "
            "does not exist."
        )
    # An idempotency record may contain only part of the value, so the tag comes from the record if it is unchanged.
    etag = build_etag(context, stored_row if stored_row and stored_row[0] == row[0] else row)
    content = {"id": op.id, "version": row[0], "expires_at": to_datetime(row[1]) if row[1] else None}
    if op.kind == "update":
        content = serialize_record(get_collection_codec(op.collection).decode_record(op.id, row))
    return context.respond(content, status, {"etag": etag})


_WRITE_HEADERS: Final = ("If-Match", "Idempotency-Key")

ROUTES = [
    declare_route(
        "PUT",
        _RECORD_PATH,
        put_record,
        {200: "Written", 201: "Written"},
        "Value",
        (*_WRITE_HEADERS, "If-None-Match", "ttl"),
    ),
    declare_route(
        "GET",
        _RECORD_PATH,
        get_record,
        {200: "Record", 304: None},
        parameter_names=("If-Match", "If-None-Match", "snapshot"),
    ),
    declare_route("PATCH", _RECORD_PATH, update_record, {200: "Record"}, "Value", (*_WRITE_HEADERS, "ttl")),
    declare_route("DELETE", _RECORD_PATH, delete_record, {204: None}, parameter_names=_WRITE_HEADERS),
    declare_route(
        "POST", COLLECTION_PATH + "/records", add_record, {201: "Written"}, "Value", ("Idempotency-Key", "ttl")
    ),
    declare_route("GET", _RECORD_PATH + "/history", get_history, {200: "History"}, parameter_names=("snapshot",)),
]
