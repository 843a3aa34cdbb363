"""Routes for offline sync. A key's principal is the user, and the sync server's policy authorizes that user."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from functools import wraps
from typing import Any, Final, cast
from urllib.parse import parse_qsl, quote

import anyio
from starlette.responses import Response

from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.errors import FeltDBError, InvalidRequestError, NotFoundError
from feltdb_async.http.protocol.codec import USER_HEADER
from feltdb_async.http.protocol.size_estimate import BodyTooLargeError
from feltdb_async.http.server.request_context import Handler, RequestContext, Route
from feltdb_async.http.server.routing import decode_path_segment
from feltdb_async.http.server.streaming import ChunkedResponse
from feltdb_async.sync import BatchTooLargeError, IdentityChangedError, RefusedRequestError, SyncServer
from feltdb_async.work.waiting import run_in_background

# Below the idle timeout of common proxies.
WAIT_SECONDS = 25.0
_MAX_PULL_BYTES: Final = 1024 * 1024
_BINARY_MEDIA_TYPE: Final = "application/octet-stream"
_ADDRESS_FIELDS: Final = ("table", "pk", "column", "hash")


def _require_sync_user(handler: Callable[[RequestContext, SyncServer, str], Awaitable[Response]]) -> Handler:
    """Require the scope `sync`, verify the `Felt-User` header, and pass the sync server and the user to `handler`."""

    @wraps(handler)
    async def serve(context: RequestContext) -> Response:
        context.store.scopes.require_flag("sync")
        if (server := context.service.sync) is None:
            raise NotFoundError("This server syncs no tables. Start it with --sync, or create_app(db, sync=...).")
        user, expected_user = context.store.key.principal, context.request.headers.get(USER_HEADER)
        try:
            if expected_user is not None and decode_path_segment(expected_user) != user:
                raise IdentityChangedError(
                    f"The key belongs to the user {user!r}, but this client has synced as another user."
                )
            response = await handler(context, server, user)
        except FeltDBError as error:
            response = context.respond_with_error(error)
        response.headers[USER_HEADER] = quote(user, safe="")
        return response

    return serve


@_require_sync_user
async def push_mutations(context: RequestContext, server: SyncServer, user: str) -> Response:
    """Apply a batch of mutations, and return a verdict for each. A retry returns the same verdicts."""
    # A client retries a push indefinitely, unless a sync error code tells it that a retry cannot succeed.
    try:
        return context.respond(await server.push(user, await context.read_body()))
    except BodyTooLargeError as error:
        raise BatchTooLargeError(str(error)) from None
    except InvalidRequestError as error:
        raise RefusedRequestError(str(error)) from None


@_require_sync_user
async def pull_changes(context: RequestContext, server: SyncServer, user: str) -> Response:
    """Return one page of the changes in the buckets after the cursor."""
    return context.respond(await server.pull(user, await context.read_body(_MAX_PULL_BYTES)))


@_require_sync_user
async def wait_for_changes(context: RequestContext, server: SyncServer, user: str) -> Response:
    """Respond once this pull would return changes, or after 25 seconds with `news` false."""
    request, service, has_changes = await context.read_body(_MAX_PULL_BYTES), context.service, False

    async def cancel_on_disconnect() -> None:
        await context.request.receive()
        wait_scope.cancel()

    with service.open_wait_scope() as wait_scope, anyio.move_on_after(WAIT_SECONDS):
        async with run_in_background(cancel_on_disconnect):
            await server.wait(user, request)
            has_changes = True
    await service.keys.require_active(context.store.key.id)
    return context.respond({"news": has_changes})


@_require_sync_user
async def upload_attachment(context: RequestContext, server: SyncServer, user: str) -> Response:
    """Upload the attachment that a row references. This is idempotent."""
    async with aclosing(context.stream_body()) as body:
        await server.upload(user, *_parse_attachment_address(context), body)
    return context.respond({})


@_require_sync_user
async def download_attachment(context: RequestContext, server: SyncServer, user: str) -> Response:
    """Download the attachment that a row references."""
    chunks = server.download(user, *_parse_attachment_address(context))
    first = await anext(chunks, b"")  # Read before the status is sent, so that an error gets its own status.

    async def iterate_chunks() -> AsyncGenerator[bytes]:
        async with aclosing(cast("AsyncGenerator[bytes]", chunks)):
            yield first
            async for chunk in chunks:
                await context.service.keys.require_active(context.store.key.id)
                yield chunk

    return ChunkedResponse(
        iterate_chunks(), 200, {"x-request-id": context.id, "cache-control": "no-store"}, _BINARY_MEDIA_TYPE
    )


def _parse_attachment_address(context: RequestContext) -> tuple[str, str, str, str]:
    parameters = dict(parse_qsl(context.request.scope["query_string"].decode("latin-1"), errors="surrogateescape"))
    if parameters.keys() != {*_ADDRESS_FIELDS}:
        raise InvalidRequestError(
            f"The query parameters must be table, pk, column and hash, not {truncate_repr([*parameters])}."
        )
    return parameters["table"], parameters["pk"], parameters["column"], parameters["hash"]


def _make_object(*required: str, **types: Any) -> dict[str, Any]:
    properties = {name: it if isinstance(it, dict) else {"type": it} for name, it in types.items()}
    return {"type": "object", "properties": properties, "required": [*required]}


def _describe_operation(request: dict[str, Any], response: dict[str, Any]) -> dict[str, Any]:
    return {
        "parameters": [_USER_PARAMETER],
        "requestBody": {"required": True, "content": {"application/json": {"schema": request}}},
        "responses": {"200": {"description": "The response", "content": {"application/json": {"schema": response}}}},
    }


_USER_PARAMETER: Final = {
    "name": USER_HEADER,
    "in": "header",
    "schema": {"type": "string"},
    "description": "The user from this header of an earlier response. Another user's key gets IDENTITY_CHANGED.",
}
_MUTATION: Final = _make_object(
    *("mutation_id", "table", "pk", "op", "columns"),
    mutation_id="string",
    table="string",
    pk="string",
    op={"enum": ["insert", "update", "delete"]},
    columns="object",
    transforms="object",
    defaults="object",
    precondition="object",
    hlc="string",
)
_PUSH: Final = _make_object(
    *("batch", "schema_version"),
    batch=_make_object("atomic", "mutations", atomic="boolean", mutations={"type": "array", "items": _MUTATION}),
    last_mutation_id=["string", "null"],
    schema_version="integer",
    client_id="string",
)
_PULL: Final = _make_object(
    *("buckets", "cursor", "schema_version"),
    buckets={"type": "array", "items": _make_object("table", "params", table="string", params="object")},
    cursor="string",
    schema_version="integer",
    limit="integer",
    client_id="string",
)
_SIGNAL: Final = ["object", "null"]
_VERDICTS: Final = _make_object(verdicts="array", batch="object", signal=_SIGNAL)
_PAGE: Final = _make_object(rows="array", tombstones="array", cursor="string", has_more="boolean", signal=_SIGNAL)
_ATTACHMENT_PARAMETERS: Final = [
    _USER_PARAMETER,
    *[{"name": name, "in": "query", "required": True, "schema": {"type": "string"}} for name in _ADDRESS_FIELDS],
]
_BINARY: Final = {"content": {_BINARY_MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}}}
_DOWNLOAD_RESPONSES: Final = {"200": {"description": "The bytes", **_BINARY}}

ROUTES = [
    Route("POST", "/v1/sync/push", push_mutations, _describe_operation(_PUSH, _VERDICTS)),
    Route("POST", "/v1/sync/push-extended", push_mutations, _describe_operation(_PUSH, _VERDICTS)),
    Route("POST", "/v1/sync/pull", pull_changes, _describe_operation(_PULL, _PAGE)),
    Route("POST", "/v1/sync/wait", wait_for_changes, _describe_operation(_PULL, _make_object("news", news="boolean"))),
    Route(
        "PUT", "/v1/sync/attachment", upload_attachment, {"parameters": _ATTACHMENT_PARAMETERS, "requestBody": _BINARY}
    ),
    Route(
        "GET",
        "/v1/sync/attachment",
        download_attachment,
        {"parameters": _ATTACHMENT_PARAMETERS, "responses": _DOWNLOAD_RESPONSES},
    ),
]
