"""The HTTP transport of a sync client. It never retries a request, because the sync client schedules retries."""

from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Final
from urllib.parse import quote, unquote, urlencode

import anyio
import cbor2
import httpx

from feltdb_async.errors import InvalidRequestError, NotFoundError
from feltdb_async.http.client.transport import NOT_SENT_ERRORS, HttpTransport
from feltdb_async.http.protocol.codec import CBOR, USER_HEADER, parse_error, read_cbor, reject_malformed
from feltdb_async.sync.errors import BatchTooLargeError, RemoteError, UnservedTableError
from feltdb_async.sync.protocol import Message, is_extended

_LONG_POLL_SECONDS: Final = 30.0
# A stopping server ends each long poll at once.
_SECONDS_BETWEEN_POLLS: Final = 0.5


class SyncRemote:
    def __init__(self, transport: HttpTransport) -> None:
        self._transport = transport
        self.user: str | None = None
        """The key's principal, once a response has reported it."""
        self._user_headers: dict[str, str] = {}

    def expect_user(self, user: str | None) -> None:
        """Make the server reject later requests unless the key's principal is `user`."""
        self._user_headers = {} if user is None else {USER_HEADER: quote(user, safe="")}

    async def push(self, request: Message) -> Message:
        if not any(map(is_extended, request["batch"]["mutations"])):
            return await self._post("push", request)
        # An older server would ignore the fields that it does not know. It lacks this route, and so applies nothing.
        try:
            return await self._post("push-extended", request)
        except NotFoundError as error:
            raise UnservedTableError(
                f"The server at {self._transport.location} does not accept conditions, model defaults or nested "
                f"changes. Upgrade it; the writes stay queued. Its response was: {error}"
            ) from error

    async def pull(self, request: Message) -> Message:
        return await self._post("pull", request)

    async def wait(self, request: Message) -> None:
        while not (await self._post("wait", request, _LONG_POLL_SECONDS))["news"]:
            await anyio.sleep(_SECONDS_BETWEEN_POLLS)

    async def upload(self, table: str, pk: str, column: str, hash: str, chunks: AsyncIterable[bytes]) -> None:
        address = {"table": table, "pk": pk, "column": column, "hash": hash}
        async with self._request_attachment("PUT", address, chunks) as response:
            await response.aread()
            self._parse_response(response)

    async def download(self, table: str, pk: str, column: str, hash: str) -> AsyncGenerator[bytes]:
        async with self._request_attachment(
            "GET", {"table": table, "pk": pk, "column": column, "hash": hash}
        ) as response:
            if not response.is_success or USER_HEADER not in response.headers:
                await response.aread()
                self._parse_response(response)
            self._record_user(response)
            async for chunk in response.aiter_bytes():
                yield chunk

    @asynccontextmanager
    async def _request_attachment(
        self, method: str, address: dict[str, str], body: AsyncIterable[bytes] | None = None
    ) -> AsyncIterator[httpx.Response]:
        path, headers = f"/v1/sync/attachment?{urlencode(address)}", {"Content-Type": "application/octet-stream"}
        with self._convert_network_errors():
            response = await self._transport.stream(method, path, headers | self._user_headers, body)
            try:
                yield response
            finally:
                with anyio.CancelScope(shield=True):
                    await response.aclose()

    async def close(self) -> None:
        await self._transport.close()

    async def _post(self, route: str, request: Message, extra_timeout: float = 0) -> Message:
        with self._convert_network_errors():
            response = await self._transport.send(
                f"/v1/sync/{route}", cbor2.dumps(request), self._user_headers, extra_timeout
            )
        if response.status_code == httpx.codes.REQUEST_ENTITY_TOO_LARGE and route.startswith("push"):
            raise BatchTooLargeError(
                f"A proxy in front of {self._transport.location} rejected the push with status 413."
            )
        return self._parse_response(response)

    @contextmanager
    def _convert_network_errors(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, OSError, anyio.ClosedResourceError) as error:
            failure = RemoteError(f"The server at {self._transport.location} did not respond: {error!r}.")
            failure.is_unsent = isinstance(error, NOT_SENT_ERRORS)
            raise failure from error

    def _parse_response(self, response: httpx.Response) -> Message:
        """Return the response's message, or raise its error. A proxy's error page raises `RemoteError`."""
        invalid_response_message = (
            f"The response from {self._transport.location} (status {response.status_code}) is not from a feltdb server."
        )
        if response.headers.get("content-type") != CBOR or (
            response.is_success and USER_HEADER not in response.headers
        ):
            raise RemoteError(invalid_response_message)
        try:
            with reject_malformed("The response"):
                content: Message = read_cbor(response.content)
                server_error = None if response.is_success else parse_error(content)
        except InvalidRequestError as error:
            raise RemoteError(invalid_response_message) from error
        self._record_user(response)
        if server_error is not None:
            raise server_error
        return content

    def _record_user(self, response: httpx.Response) -> None:
        if USER_HEADER in response.headers:
            self.user = unquote(response.headers[USER_HEADER])
