"""The context of one HTTP request: authentication, reading the body within limits, and building the response.

A key can be revoked while its request waits, so `confirm_key` must follow every wait.
"""

import logging
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Final

import anyio.to_thread
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from feltdb_async.core.encoding.interruptible_stream import LARGE_DOCUMENT_BYTES
from feltdb_async.core.encoding.json_codec import from_json
from feltdb_async.engine.driver import chain_error
from feltdb_async.errors import (
    CommitOutcomeUnknownError,
    DatabaseClosedError,
    FeltDBError,
    InvalidRequestError,
    ServiceUnavailableError,
)
from feltdb_async.http.protocol.codec import CBOR, expose_message, is_message_exposed, read_cbor, serialize_error
from feltdb_async.http.protocol.size_estimate import (
    UNCHECKED_BODY_BYTES,
    BodyTooLargeError,
    check_cbor_size,
    check_json_size,
)
from feltdb_async.http.server.authorization import AuthorizedStore
from feltdb_async.http.server.responses import BUFFER_BYTES, CBOR_FORMAT, JSON_FORMAT, DeferredParts, ResponseFormat
from feltdb_async.http.server.service import Service
from feltdb_async.http.server.streaming import ChunkedResponse
from feltdb_async.limits import MAX_TRANSACTION_BYTES, TARGET_READ_BYTES
from feltdb_async.work.waiting import run_in_background

# The largest transaction, plus the overhead of its framing or of base64.
MAX_BODY_BYTES: Final = MAX_TRANSACTION_BYTES * 3 // 2
# A body may pause for this long, or fall this far behind the minimum rate.
BODY_TIMEOUT_SECONDS = 20.0
_MIN_BODY_BYTES_PER_SECOND: Final = 1024
READ_TIMEOUT_SECONDS = 300.0

_log = logging.getLogger("feltdb_async")


class BodyTimeoutError(ServiceUnavailableError):
    """The request body arrived too slowly. Nothing was written, and the request may be sent again."""

    status = 408


class RequestContext:
    """One request. `authenticate` sets `store`, which is limited to the scopes of the request's key."""

    store: AuthorizedStore

    def __init__(self, service: Service, request: Request) -> None:
        self.service = service
        self.request = request
        self.id = os.urandom(8).hex()
        self._key_checked_at = time.monotonic()
        self._is_body_large = False
        self._logged_codes: set[str] = set()

    async def authenticate(self) -> None:
        headers = self.request.headers
        self.store = await self.service.authenticate(headers.get("authorization"))
        if headers.get("felt-store", self.service.store_id) != self.service.store_id:
            message = "The server now serves another store, such as a restored backup. Open the database again."
            raise expose_message(DatabaseClosedError(message))

    async def confirm_key(self) -> None:
        """Raise if the key has been revoked. Call it after every wait, before using the key again."""
        self._key_checked_at = await self.service.confirm_key(self.store, self._key_checked_at)

    async def stream_body(self) -> AsyncGenerator[bytes]:
        """Yield the body's chunks. Raise if they arrive too slowly, or if the key is revoked before the last."""
        seconds_left = BODY_TIMEOUT_SECONDS
        async with aclosing(self.request.stream()) as chunks:
            while True:
                deadline = anyio.current_time() + seconds_left
                with anyio.CancelScope(deadline=deadline) as timeout:
                    chunk = await anext(chunks, b"")
                if timeout.cancelled_caught:
                    raise BodyTimeoutError(
                        f"The request body paused for {BODY_TIMEOUT_SECONDS:g} seconds, or arrived at under "
                        f"{_MIN_BODY_BYTES_PER_SECOND:,} bytes per second."
                    )
                seconds_left = deadline - anyio.current_time() + len(chunk) / _MIN_BODY_BYTES_PER_SECOND
                seconds_left = min(seconds_left, BODY_TIMEOUT_SECONDS)
                await self.confirm_key()
                if not chunk:
                    return
                yield chunk

    async def read_body(self, limit: int = MAX_BODY_BYTES) -> Any:
        """Read at most `limit` bytes, and decode them as CBOR if `Content-Type` says so, or else as tagged JSON."""
        too_large_error = BodyTooLargeError(f"The body is over the limit of {limit:,} bytes.")
        declared_length = self.request.headers.get("content-length", "")
        if declared_length.isdecimal() and (len(declared_length) > 18 or int(declared_length) > limit):
            raise too_large_error
        chunks, size = [], 0
        async with aclosing(self.stream_body()) as stream:
            async for chunk in stream:
                chunks.append(chunk)
                if (size := size + len(chunk)) > limit:
                    raise too_large_error
        data = b"".join(chunks)
        chunks.clear()
        is_cbor = self.request.headers.get("content-type", "").startswith(CBOR)
        self._is_body_large = size > LARGE_DOCUMENT_BYTES
        return await self.process_body(partial(_decode_body, data, is_cbor))

    async def process_body[T](self, work: Callable[[], T]) -> T:
        """Return `work()`. For a large body it runs on a thread, so that it does not block other requests."""
        if not self._is_body_large:
            return work()
        async with self.store.parsing_lock:
            result = await anyio.to_thread.run_sync(work, limiter=self.service.parsing_limiter)
        await self.confirm_key()
        return result

    @asynccontextmanager
    async def limit_read_time(self) -> AsyncIterator[None]:
        """Cancel the block when the client disconnects, or after `READ_TIMEOUT_SECONDS`. Read the body first."""

        async def raise_on_disconnect() -> None:
            while (await self.request.receive())["type"] != "http.disconnect":
                pass
            raise ClientDisconnect

        with anyio.move_on_after(READ_TIMEOUT_SECONDS) as timeout:
            async with run_in_background(raise_on_disconnect):
                yield
        if timeout.cancelled_caught:
            message = f"The read exceeded the server's limit of {READ_TIMEOUT_SECONDS:g} seconds. Add an index."
            raise expose_message(ServiceUnavailableError(message))

    @property
    def format(self) -> ResponseFormat:
        return CBOR_FORMAT if self.request.headers.get("accept") == CBOR else JSON_FORMAT

    def get_headers(self) -> dict[str, str]:
        """Return the headers of a response whose format depends on `Accept`."""
        return {"x-request-id": self.id, "vary": "Accept"}

    def respond(self, content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
        format = self.format
        return Response(format.encode(content), status, self.get_headers() | (headers or {}), format.media_type)

    async def respond_streaming(self, content: Any, deferred: DeferredParts) -> Response:
        """Buffer the start of the response, so that an early error has its own status, and stream the rest."""
        if not deferred:
            return self.respond(content)
        format, headers = self.format, self.get_headers()
        chunks, buffered, size = deferred.encode(content, format), list[bytes](), 0
        try:
            async for chunk in chunks:
                buffered.append(chunk)
                if (size := size + len(chunk)) > BUFFER_BYTES:
                    break
            else:
                headers["content-length"] = str(size)
        except BaseException:
            await chunks.aclose()
            raise
        if size <= TARGET_READ_BYTES:
            return Response(b"".join(buffered), 200, headers, format.media_type)
        return ChunkedResponse(chunks, 200, headers, format.media_type, buffered, self.confirm_key)

    def describe_error(self, error: FeltDBError) -> dict[str, Any]:
        """Return the error as the client may see it. Log the first hidden error of each code in this request."""
        if not is_message_exposed(error) and error.code not in self._logged_codes:
            self._logged_codes.add(error.code)
            _log.error("The request %s failed.", self.id, exc_info=error)
        return serialize_error(error, self.id)

    def respond_with_error(self, error: FeltDBError, status: int | None = None) -> Response:
        return self.respond(self.describe_error(error), status or error.status, _ERROR_HEADERS.get(error.status))


_ERROR_HEADERS: Final = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}}


def wrap_exception(error: Exception, may_have_written: bool) -> FeltDBError:
    """Return the error that reports an unexpected exception to a client."""
    if isinstance(error, FeltDBError):
        return error
    error_class = CommitOutcomeUnknownError if may_have_written else ServiceUnavailableError
    return chain_error(error, error_class("The server raised an unexpected exception."))


def _decode_body(data: bytes, is_cbor: bool) -> Any:
    if len(data) > UNCHECKED_BODY_BYTES:
        (check_cbor_size if is_cbor else check_json_size)(data)
    if is_cbor:
        return read_cbor(data)
    try:
        return from_json(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"The body is not valid UTF-8 at byte {error.start:,}.") from None


type Handler = Callable[[RequestContext], Awaitable[Response]]


@dataclass(frozen=True, slots=True)
class Route:
    """A route and its OpenAPI metadata. The handler's docstring is the operation's description."""

    method: str
    path: str
    handler: Handler
    openapi_operation: dict[str, Any] = field(default_factory=dict)
    """Further fields of its OpenAPI operation, such as `requestBody`, `parameters` and `responses`."""


def create_endpoint(service: Service, handler: Handler) -> Callable[[Request], Awaitable[Response]]:
    """Wrap `handler` with authentication and error responses. Every route except `/health` uses this."""

    async def serve(request: Request) -> Response:
        context = RequestContext(service, request)
        try:
            await context.authenticate()
            return await handler(context)
        except ClientDisconnect:
            return context.respond_with_error(InvalidRequestError("The client disconnected before the request ended."))
        except Exception as error:
            return context.respond_with_error(
                wrap_exception(error, may_have_written=request.method not in ("GET", "HEAD"))
            )

    return serve
