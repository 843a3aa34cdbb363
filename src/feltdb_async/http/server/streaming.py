"""A response that is sent in chunks."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing

from anyio.lowlevel import checkpoint
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send


class ChunkedResponse(StreamingResponse):
    """Sends `first_chunks` and then `chunks`, which it closes even if the client disconnects.

    `before_chunk` is awaited before each of `chunks` is sent. If it raises, the response ends incomplete.
    """

    def __init__(
        self,
        chunks: AsyncGenerator[bytes],
        status: int,
        headers: dict[str, str],
        media_type: str,
        first_chunks: Sequence[bytes] = (),
        before_chunk: Callable[[], Awaitable[None]] = checkpoint,
    ) -> None:
        async def iterate_chunks() -> AsyncGenerator[bytes]:
            for chunk in first_chunks:
                yield chunk
                await checkpoint()
            async for chunk in chunks:
                await before_chunk()
                yield chunk

        self._chunks, self._all_chunks = chunks, iterate_chunks()
        super().__init__(self._all_chunks, status, {"x-content-type-options": "nosniff", **headers}, media_type)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._chunks), aclosing(self._all_chunks):
            if scope["method"] == "HEAD":
                await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
                await send({"type": "http.response.body"})
            else:
                await super().__call__(scope, receive, send)
