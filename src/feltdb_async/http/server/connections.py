"""Limits on a connection, which apply before its key is known. uvicorn has none of these."""

import asyncio
import time
from typing import Final

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

# A complete request head must arrive this soon after the connection opens, or after the previous response.
HEADER_TIMEOUT_SECONDS = 20.0
# A client may read nothing of a response for this long.
WRITE_TIMEOUT_SECONDS = 60.0
MAX_HEAD_BYTES: Final = 64 * 1024


class LimitedHttpProtocol(HttpToolsProtocol):
    """An HTTP/1.1 connection whose owner calls `abort_if_stalled` periodically."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._progress_at = time.monotonic()
        self._unsent_bytes = 0
        self._bytes_without_body = 0

    def data_received(self, data: bytes | memoryview) -> None:
        """Count the bytes that the parser buffers: the request line, headers and trailers."""
        self._bytes_without_body += len(data)
        super().data_received(data)
        if self._bytes_without_body > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request head exceeds the limit of {MAX_HEAD_BYTES:,} bytes.")

    def on_body(self, body: bytes) -> None:
        self._bytes_without_body = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._bytes_without_body = 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._progress_at = time.monotonic()
        super().on_response_complete()

    def abort_if_stalled(self) -> None:
        now, unsent_bytes = time.monotonic(), self.transport.get_write_buffer_size()
        # The application limits the time of a request that it is handling, including the arrival of its body.
        is_handling_request = self.cycle is not None and not self.cycle.response_complete
        if unsent_bytes != self._unsent_bytes or (is_handling_request and not unsent_bytes):
            self._progress_at, self._unsent_bytes = now, unsent_bytes
        elif now - self._progress_at > (WRITE_TIMEOUT_SECONDS if unsent_bytes else HEADER_TIMEOUT_SECONDS):
            self.transport.abort()
