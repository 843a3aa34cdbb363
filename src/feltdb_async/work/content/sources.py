"""Splits a blob's source into fixed-size chunks."""

import inspect
import io
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from functools import partial
from typing import Final, Protocol

from anyio import to_thread

from feltdb_async.errors import InvalidRequestError

CHUNK_BYTES: Final = 1024 * 1024

Bytes = bytes | bytearray | memoryview


class BinaryFile(Protocol):
    def read(self, size: int, /) -> object: ...


type Source = Bytes | BinaryFile | Iterable[Bytes] | AsyncIterable[Bytes]


class ChunkReader:
    """Reads a source in chunks of `CHUNK_BYTES`. Only the last chunk is shorter, and it may be empty."""

    def __init__(self, source: Source) -> None:
        self._buffers: Iterator[object] | AsyncIterator[object]
        self._remainder = memoryview(b"")
        self._may_block = not isinstance(source, Bytes | list | tuple)
        if isinstance(source, Bytes):
            self._buffers = iter([source])
        elif isinstance(source, str | io.TextIOBase):
            raise _make_type_error(source)
        # A file is not iterated, since one without newlines would be read as a single buffer.
        elif inspect.iscoroutinefunction(read := getattr(source, "read", None)) and _takes_size(read):
            self._buffers = _AsyncReadIterator(read)
        elif isinstance(source, AsyncIterable):
            self._buffers = aiter(source)
        elif read is not None:
            self._buffers = iter(partial(read, CHUNK_BYTES), b"")
        elif isinstance(source, Iterable):
            self._buffers = iter(source)
        else:
            raise _make_type_error(source)

    async def read_next(self) -> bytes:
        chunk = bytearray()
        if isinstance(self._buffers, AsyncIterator):
            if not self._append(chunk, self._remainder):
                async for buffer in self._buffers:
                    if self._append(chunk, buffer):
                        break
        elif self._may_block:
            await to_thread.run_sync(self._fill, chunk, self._buffers)
        else:
            self._fill(chunk, self._buffers)
        return bytes(chunk)

    def _fill(self, chunk: bytearray, buffers: Iterator[object]) -> None:
        if not self._append(chunk, self._remainder):
            for buffer in buffers:
                if self._append(chunk, buffer):
                    return

    def _append(self, chunk: bytearray, buffer: object) -> bool:
        """Append as much of `buffer` as fits in `chunk`, save the remainder, and return whether `chunk` is full."""
        if not isinstance(buffer, Bytes):
            raise _make_type_error(buffer)
        view = memoryview(buffer)
        view = view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
        free_bytes = CHUNK_BYTES - len(chunk)
        chunk += view[:free_bytes]
        # An empty view would still keep the source from resizing a buffer that it reuses.
        self._remainder = view[free_bytes:] if len(view) > free_bytes else memoryview(b"")
        return len(chunk) == CHUNK_BYTES


class _AsyncReadIterator(AsyncIterator[object]):
    def __init__(self, read: Callable[[int], Awaitable[object]]) -> None:
        self._read = read

    async def __anext__(self) -> object:
        if (buffer := await self._read(CHUNK_BYTES)) == b"":
            raise StopAsyncIteration
        return buffer


def _takes_size(read: Callable[..., object]) -> bool:
    return bool(inspect.signature(read).parameters)


def _make_type_error(source: object) -> InvalidRequestError:
    return InvalidRequestError(
        f"A blob is made of bytes, not {type(source).__name__}. "
        'Pass bytes, an iterable of bytes, or a file opened with "rb".'
    )
