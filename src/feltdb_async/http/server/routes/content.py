"""Routes that upload, download and release blobs."""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import asdict
from typing import Final

from starlette.responses import Response

from feltdb_async.errors import InvalidRequestError, NotFoundError
from feltdb_async.http.server.request_context import RequestContext, Route
from feltdb_async.http.server.routes.declaration import make_empty_response
from feltdb_async.http.server.routes.headers import get_idempotency_key, is_etag_listed, parse_etags, parse_if_match
from feltdb_async.http.server.streaming import ChunkedResponse
from feltdb_async.work.content import Blob, Content
from feltdb_async.work.content.blob_storage import BlobStorage

# A browser never executes this media type.
_BINARY_MEDIA_TYPE: Final = "application/octet-stream"
_ONE_RANGE: Final = re.compile(r"bytes=([0-9]{0,30})-([0-9]{0,30})")


async def put_blob(context: RequestContext) -> Response:
    """Store the body as a blob, and add one reference to it. A retry adds another reference."""
    async with aclosing(context.stream_body()) as body:
        blob = await _open_content(context, write=True).put(body)
    return context.respond(asdict(blob), 201)


async def get_blob(context: RequestContext) -> Response:
    """Download a blob, or one range of it."""
    content, request = _open_content(context), context.request
    blob = await _require_blob(context, content)
    etag = f'"{blob.hash}"'
    if (required_etags := parse_if_match(context)) and not is_etag_listed(etag, required_etags):
        return context.respond_with_error(InvalidRequestError(f"If-Match does not list the blob's ETag, {etag}."), 412)
    if is_etag_listed(etag, parse_etags(context, "if-none-match")):
        return make_empty_response(context, 304, etag=etag)
    headers = {"x-request-id": context.id, "etag": etag, "accept-ranges": "bytes"}
    byte_range = (
        _parse_range(request.headers.get("range", ""), blob.size)
        if request.headers.get("if-range", etag) == etag
        else None
    )
    start, stop = byte_range or (0, blob.size)
    if byte_range and start >= stop:
        response = context.respond_with_error(
            InvalidRequestError(f"The range is outside the blob's {blob.size:,} bytes."), 416
        )
        response.headers["content-range"] = f"bytes */{blob.size}"
        return response
    if byte_range:
        headers["content-range"] = f"bytes {start}-{stop - 1}/{blob.size}"
    headers["content-length"] = str(stop - start)
    chunks = content.stream(blob.hash, start, start if request.method == "HEAD" else stop)
    # Corruption in the first chunk gets an error status. Later corruption truncates the response.
    first = await anext(chunks, b"")

    async def iterate_chunks() -> AsyncGenerator[bytes]:
        async for chunk in chunks:
            yield chunk

    return ChunkedResponse(
        iterate_chunks(), 206 if byte_range else 200, headers, _BINARY_MEDIA_TYPE, [first], context.confirm_key
    )


async def stat_blob(context: RequestContext) -> Response:
    """Return a blob's size and reference count."""
    return context.respond(asdict(await _require_blob(context, _open_content(context))))


async def release_blob(context: RequestContext) -> Response:
    """Release one reference. The last release deletes the blob. A retry is safe only with an Idempotency-Key."""
    content, hash = _open_content(context, write=True), context.request.path_params["hash"]
    if (key := await get_idempotency_key(context)) is None:
        references = await content.release(hash)
    else:
        db = context.service.create_database(context.store)
        references = await db.transact(
            lambda tx: content.release(hash, tx=tx), transaction_id=key, payload=["release", hash]
        )
    return context.respond({"references": references})


def _open_content(context: RequestContext, *, write: bool = False) -> Content:
    db = context.service.create_database(context.store)
    # The store would reject the key too, but only after part of the body was read.
    context.store.scopes.require(BlobStorage(db).blobs.name, write=write)
    return Content(db)


async def _require_blob(context: RequestContext, content: Content) -> Blob:
    if blob := await content.stat(hash := context.request.path_params["hash"]):
        return blob
    raise NotFoundError(f"No blob has the hash {hash}.")


def _parse_range(header: str, size: int) -> tuple[int, int] | None:
    """Return (start, stop), or None for a header that RFC 9110 lets a server ignore, such as several ranges."""
    first, last = match.groups() if (match := _ONE_RANGE.fullmatch(header)) else ("", "")
    if not first:
        return (max(0, size - int(last)), size) if last else None
    if not last:
        return int(first), size
    return (int(first), min(int(last) + 1, size)) if int(first) <= int(last) else None


_HASH_PARAMETER: Final = {"name": "hash", "in": "path", "required": True, "schema": {"type": "string"}}
_RANGE_PARAMETER: Final = {"name": "Range", "in": "header", "schema": {"type": "string"}}
_BINARY: Final = {"content": {_BINARY_MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}}}
_STAT_RESPONSE: Final = {"description": "The blob's `hash`, `size` and `references`."}
_DOWNLOAD_RESPONSES: Final = {
    "200": {"description": "The whole blob.", **_BINARY},
    "206": {"description": "The range.", **_BINARY},
    "304": {"description": "If-None-Match lists its ETag."},
}
_RELEASE_RESPONSES: Final = {"200": {"description": "The remaining `references`."}}

ROUTES = [
    Route("POST", "/v1/content", put_blob, {"requestBody": _BINARY, "responses": {"201": _STAT_RESPONSE}}),
    Route(
        "GET",
        "/v1/content/{hash}",
        get_blob,
        {"parameters": [_HASH_PARAMETER, _RANGE_PARAMETER], "responses": _DOWNLOAD_RESPONSES},
    ),
    Route(
        "GET",
        "/v1/content/{hash}/stat",
        stat_blob,
        {"parameters": [_HASH_PARAMETER], "responses": {"200": _STAT_RESPONSE}},
    ),
    Route(
        "POST",
        "/v1/content/{hash}/release",
        release_blob,
        {"parameters": [_HASH_PARAMETER], "responses": _RELEASE_RESPONSES},
    ),
]
