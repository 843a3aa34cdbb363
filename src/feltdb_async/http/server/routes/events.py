"""The feed, as server-sent events. An event's id is `STORE_ID:REVISION`, so that no other store resumes from it."""

import re
from collections.abc import AsyncGenerator
from dataclasses import asdict
from typing import Any, Final

import anyio
from starlette.responses import Response

from feltdb_async.api.feed import to_public_commit
from feltdb_async.core.encoding.json_codec import to_json
from feltdb_async.core.encoding.values import truncate_repr
from feltdb_async.core.query.feed import FeedPage
from feltdb_async.errors import CursorExpiredError, FeltDBError, InvalidRequestError
from feltdb_async.http.protocol.transactions import get_collection_codec
from feltdb_async.http.server.request_context import RequestContext, Route
from feltdb_async.http.server.streaming import ChunkedResponse

KEEP_ALIVE_SECONDS = 15.0

_POSITION: Final = re.compile(r"(?:(.+):)?([0-9]{1,18})")


async def follow_feed(context: RequestContext) -> Response:
    """Stream every commit that the key may read, once and in order, as server-sent events."""
    if unknown := set(context.request.query_params) - {"since", "collection"}:
        raise InvalidRequestError(
            f"The parameter {truncate_repr(min(unknown))} is unknown. This route takes: collection, since."
        )
    names = {get_collection_codec(name).name for name in context.request.query_params.getlist("collection")} or None
    since = await _get_start_revision(context)
    # Read the first page before the status is sent, so that an error gets its own status.
    page = await context.store.read_changes(since, names)
    headers = {"x-request-id": context.id, "cache-control": "no-store", "x-accel-buffering": "no"}
    return ChunkedResponse(_generate_events(context, names, since, page), 200, headers, "text/event-stream")


async def _get_start_revision(context: RequestContext) -> int:
    request = context.request
    start = request.headers.get("last-event-id") or request.query_params.get("since", "now")
    if start == "now":
        revision, _ = await context.store.get_position()
        return revision
    if not (position := _POSITION.fullmatch(start)):
        raise InvalidRequestError(
            f"since or Last-Event-ID must be an event id, a revision or 'now', not {truncate_repr(start)}."
        )
    if position[1] not in (None, context.service.store_id):
        raise CursorExpiredError(
            f"The event id {truncate_repr(start)} is from another store. Read the records again, and restart the feed."
        )
    return int(position[2])


async def _generate_events(
    context: RequestContext, names: set[str] | None, since: int, page: FeedPage
) -> AsyncGenerator[bytes]:
    service = context.service

    def format_id_line(revision: int) -> bytes:
        return f"id: {service.store_id}:{revision}\n".encode()

    # An id without data dispatches no event, but a client that reconnects resumes from it.
    yield format_id_line(since) + b"\n"
    keep_alive_at = anyio.current_time() + KEEP_ALIVE_SECONDS
    while not service.is_stopping:
        if page.commits:
            yield b"".join(
                format_id_line(commit.revision) + _format_data_line(asdict(to_public_commit(commit)))
                for commit in page.commits
            )
        if anyio.current_time() >= keep_alive_at:
            yield b": keep-alive\n" + format_id_line(page.revision) + b"\n"
            keep_alive_at = anyio.current_time() + KEEP_ALIVE_SECONDS
        await anyio.lowlevel.checkpoint()
        try:
            timeout = keep_alive_at - anyio.current_time()
            page = await service.wait_for_changes(context.store, page.revision, names, timeout)
        except FeltDBError as error:
            yield b"event: error\n" + _format_data_line(context.describe_error(error))
            return


def _format_data_line(content: Any) -> bytes:
    return f"data: {to_json(content)}\n\n".encode(errors="backslashreplace")


_STRING: Final = {"type": "string"}
_OPERATION: Final = {
    "parameters": [
        {"name": "since", "in": "query", "schema": _STRING, "description": "An event's id, a revision, or `now`."},
        {"name": "collection", "in": "query", "schema": {"type": "array", "items": _STRING}},
        {"name": "Last-Event-ID", "in": "header", "schema": _STRING, "description": "Overrides `since`."},
    ],
    "responses": {
        "200": {"description": "One event per commit.", "content": {"text/event-stream": {"schema": _STRING}}}
    },
}

ROUTES = [Route("GET", "/v1/feed", follow_feed, _OPERATION)]
