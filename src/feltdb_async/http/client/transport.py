"""The remote client's HTTP transport: sending one request, with retries."""

import io
import math
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any, Final, Self
from urllib.parse import urlsplit

import anyio
import anyio.to_thread
import httpx

from feltdb_async.backoff import Backoff
from feltdb_async.engine.driver import chain_error, make_closed_error
from feltdb_async.errors import InvalidRequestError, ServiceUnavailableError
from feltdb_async.http.protocol.codec import CBOR, RESEND_HEADER, parse_error, read_cbor

STORE_HEADER: Final = "Felt-Store"

_RETRY_BACKOFF: Final = Backoff(initial_seconds=0.05, max_seconds=2.0, jitter=0.25)
# Joining or decoding more than this at once would block the event loop.
_LARGE_RESPONSE_BYTES: Final = 4 * 1024 * 1024
NOT_SENT_ERRORS: Final = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout, httpx.UnsupportedProtocol)


class ProxyLimitError(InvalidRequestError):
    """A proxy rejected the request for its size, without forwarding it."""


class AttemptState:
    """The state that the attempts of one request share."""

    has_lost_response = False
    """Whether an attempt may have reached the server without a definite response."""


class _BytesStream(httpx.AsyncByteStream):
    """A request body. httpx uses an async generator, which a failed send leaves unclosed, and trio warns about it."""

    def __init__(self, body: bytes) -> None:
        self._unsent = [body]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if not self._unsent:
            raise StopAsyncIteration
        return self._unsent.pop()


class _ChunkStream(httpx.AsyncByteStream):
    """Like `_BytesStream`, for a body that is produced in chunks."""

    def __init__(self, chunks: AsyncIterable[bytes]) -> None:
        self._chunks = chunks

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(self._chunks)


class HttpTransport:
    def __init__(self, url: str, token: str, timeout: float, retries: int, verify: Any) -> None:
        if not _is_server_url(url):
            raise InvalidRequestError(
                "url must be http(s)://host[:port][/path], without credentials, query or fragment. Pass the key as "
                "token=."
            )
        self.location = url.rstrip("/")
        self.timeout = timeout
        self._retries = retries
        # A web framework's handlers can exhaust anyio's default limiter while they wait for these responses.
        self._decoding_threads = anyio.CapacityLimiter(1)
        self.headers = {"Authorization": f"Bearer {token}", "Content-Type": CBOR, "Accept": CBOR}
        self.headers[RESEND_HEADER] = "deferred"
        # A long call holds a connection, so their number is not capped. A proxy that the environment names must not
        # get the key of a plain-text connection.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=16, keepalive_expiry=4)
        is_https = urlsplit(url).scheme == "https"
        self._client = httpx.AsyncClient(verify=is_https and verify, limits=limits, trust_env=is_https)

    async def close(self) -> None:
        await self._client.aclose()

    async def send(
        self, path: str, body: bytes, headers: dict[str, str] | None = None, extra_timeout: float | None = 0
    ) -> httpx.Response:
        """Send one POST without retries, and return the response with its body read."""
        if self._client.is_closed:
            raise make_closed_error()
        timeout = httpx.Timeout(self.timeout, read=None if extra_timeout is None else self.timeout + extra_timeout)
        request = self._client.build_request(
            "POST", self.location + path, content=body, headers=self.headers | (headers or {}), timeout=timeout
        )
        request.stream = _BytesStream(body)
        return await _read_response(await self._client.send(request, stream=True))

    async def stream(
        self, method: str, path: str, headers: dict[str, str], body: AsyncIterable[bytes] | None = None
    ) -> httpx.Response:
        """Send one request without retries. The caller must read and close the response."""
        if self._client.is_closed:
            raise make_closed_error()
        request = self._client.build_request(
            method, self.location + path, content=body, headers=self.headers | headers, timeout=self.timeout
        )
        if body is not None:
            request.stream = _ChunkStream(body)
        return await self._client.send(request, stream=True)

    async def post(
        self,
        path: str,
        body: bytes,
        attempts: AttemptState,
        extra_timeout: float | None = 0,
        at_most_once: bool = False,
    ) -> Any:
        """Send a request with retries, and return its decoded response.

        Args:
            path: The route, relative to the server's URL.
            body: The CBOR request body.
            attempts: Records whether an attempt may have reached the server without a definite response.
            extra_timeout: Seconds to add to the read timeout, or None for no read timeout.
            at_most_once: Do not retry once an attempt may have reached the server.
        """
        for retries_left in range(self._retries, -1, -1):
            try:
                response = await self.send(path, body, extra_timeout=extra_timeout)
                decoded = await self._decode_response(response, len(body))
            except ProxyLimitError:
                raise
            except (httpx.HTTPError, InvalidRequestError, OSError, anyio.ClosedResourceError) as error:
                attempts.has_lost_response |= not isinstance(error, NOT_SENT_ERRORS)
                if not retries_left or (at_most_once and attempts.has_lost_response):
                    failure = ServiceUnavailableError(f"The server at {self.location} did not respond: {error!r}.")
                    raise chain_error(error, failure) from error
                await anyio.sleep(_RETRY_BACKOFF.compute_delay(self._retries - retries_left))
            else:
                if response.is_success:
                    return decoded
                attempts.has_lost_response |= decoded["committed"] == "unknown"
                raise parse_error(decoded)
        raise AssertionError

    async def _decode_response(self, response: httpx.Response, request_bytes: int) -> Any:
        """Decode the response. One that is not from a feltdb server, such as a proxy's error page, counts as lost."""
        if response.status_code == httpx.codes.REQUEST_ENTITY_TOO_LARGE:
            raise ProxyLimitError(
                f"A proxy in front of {self.location} rejected a request of {request_bytes:,} bytes with status 413. "
                "Raise the proxy's limit on the size of a request body, which is client_max_body_size in nginx."
            )
        if response.headers.get("content-type") != CBOR:
            raise httpx.DecodingError(f"the response (status {response.status_code}) is not from a feltdb server")
        if len(response.content) <= _LARGE_RESPONSE_BYTES:
            return read_cbor(response.content)
        return await anyio.to_thread.run_sync(read_cbor, response.content, limiter=self._decoding_threads)


def _is_server_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(httpx.URL(url).host) and parts.port != 0 and parts.username is None and not {"?", "#"} & {*url}
    except ValueError, httpx.InvalidURL:
        return False


async def _read_response(response: httpx.Response) -> httpx.Response:
    """Return the response with its body read."""
    try:
        if float(response.headers.get("content-length", math.inf)) <= _LARGE_RESPONSE_BYTES:
            await response.aread()
            return response
        body = io.BytesIO()
        async for chunk in response.aiter_raw():
            body.write(chunk)
        return httpx.Response(response.status_code, headers=response.headers, content=body.getvalue())
    except BaseException:
        await response.aclose()
        raise
    finally:
        # The response and its stream form a cycle, which would retain both bodies until a full garbage collection.
        response.stream = httpx.ByteStream(b"")
