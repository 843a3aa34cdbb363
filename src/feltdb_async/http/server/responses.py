"""Encoding a response as CBOR or JSON, a part at a time, so that it blocks neither the event loop nor memory."""

import os
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

import cbor2
from anyio.lowlevel import checkpoint

from feltdb_async.core.encoding.json_codec import to_json
from feltdb_async.core.read_plan import AdaptiveBatchSize
from feltdb_async.http.protocol.codec import CBOR

# A response that needs more stored bytes than this is streamed.
BUFFER_BYTES: Final = 8 * 1024 * 1024

_BYTES_PER_YIELD: Final = 64 * 1024


class ResponseFormat(NamedTuple):
    media_type: str
    encode: Callable[[Any], bytes]
    encode_items: Callable[[Sequence[Any]], bytes]
    """Encodes a list without its delimiters."""
    list_start: bytes
    separator: bytes
    list_end: bytes


def _encode_json(item: Any) -> bytes:
    return to_json(item).encode(errors="backslashreplace")


JSON_FORMAT: Final = ResponseFormat(
    "application/json", _encode_json, lambda items: _encode_json(items)[1:-1], b"[", b",", b"]"
)
CBOR_FORMAT: Final = ResponseFormat(
    CBOR, cbor2.dumps, lambda items: b"".join(map(cbor2.dumps, items)), b"\x9f", b"", b"\xff"
)


@dataclass(frozen=True, slots=True)
class StreamedList[T]:
    """A list whose items are produced in parts, while the response is sent."""

    parts: AsyncGenerator[Sequence[T]]

    def map_parts(self, convert: Callable[[Sequence[T]], Sequence[T]]) -> StreamedList[T]:
        async def iterate_parts() -> AsyncGenerator[Sequence[T]]:
            async with aclosing(self.parts):
                async for part in self.parts:
                    yield convert(part)

        return StreamedList(iterate_parts())


@dataclass(frozen=True, slots=True)
class _DeferredList:
    parts: AsyncGenerator[Sequence[Any]]
    convert: Callable[[Any], Any] | None


class DeferredParts:
    """The parts of a response that are encoded later. The response's content holds a placeholder for each.

    The placeholders must appear in the content in the order in which they were added.
    """

    def __init__(self) -> None:
        self._by_placeholder: dict[str, _DeferredList | Callable[[], Any]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_placeholder)

    def add_list[T](self, items: Sequence[T] | StreamedList[T], convert: Callable[[T], Any] | None = None) -> str:
        """Return the placeholder of a list. `convert` is applied to each item just before it is encoded."""

        async def yield_once(part: Sequence[T]) -> AsyncGenerator[Sequence[T]]:
            yield part

        return self._add(_DeferredList(items.parts if isinstance(items, StreamedList) else yield_once(items), convert))

    def add_value(self, get_value: Callable[[], Any]) -> str:
        """Return the placeholder of a value that is known only after the earlier lists have been encoded."""
        return self._add(get_value)

    def _add(self, part: _DeferredList | Callable[[], Any]) -> str:
        self._by_placeholder[placeholder := os.urandom(16).hex()] = part
        return placeholder

    async def encode(self, content: Any, format: ResponseFormat) -> AsyncGenerator[bytes]:
        rest = format.encode(content)
        for placeholder, part in self._by_placeholder.items():
            before, rest = rest.split(format.encode(placeholder))
            if isinstance(part, _DeferredList):
                yield before + format.list_start
                async with aclosing(_encode_items(part, format)) as chunks:
                    async for chunk in chunks:
                        yield chunk
                rest = format.list_end + rest
            else:
                yield before + format.encode(part())
        yield rest


async def _encode_items(deferred: _DeferredList, format: ResponseFormat) -> AsyncGenerator[bytes]:
    separator, batch_size, bytes_since_yield = b"", AdaptiveBatchSize(1), 0
    async with aclosing(deferred.parts) as parts:
        async for part in parts:
            start = 0
            while items := part[start : start + batch_size.count]:
                if bytes_since_yield > _BYTES_PER_YIELD:
                    bytes_since_yield = 0
                    await checkpoint()
                chunk = format.encode_items([*map(deferred.convert, items)] if deferred.convert else items)
                batch_size.adapt(len(items), len(chunk))
                start, bytes_since_yield = start + len(items), bytes_since_yield + len(chunk)
                yield separator + chunk
                separator = format.separator
