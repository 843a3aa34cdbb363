"""Makes a blocking key-value library a `Store`, at one trip to a thread per call."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from msgspec import msgpack

from benchmarks.records import Value, increment_encoded


class ThreadedStore(ABC):
    def __init__(self) -> None:
        # One thread measured faster than a pool for each of these libraries, for reads and for writes.
        self._threads = ThreadPoolExecutor(max_workers=1)

    @abstractmethod
    def write(self, key: bytes, data: bytes) -> None: ...

    @abstractmethod
    def write_many(self, items: list[tuple[bytes, bytes]]) -> None: ...

    @abstractmethod
    def read(self, key: bytes) -> bytes | None: ...

    def read_range(self, first: bytes, limit: int) -> list[bytes]:
        raise NotImplementedError(f"{type(self).__name__} cannot read a range of keys.")

    @abstractmethod
    def modify(self, key: bytes, change: Callable[[bytes], bytes]) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    async def put(self, id: str, value: Value) -> None:
        await self._call(self.write, id.encode(), msgpack.encode(value))

    async def load(self, values: dict[str, Value]) -> None:
        await self._call(self.write_many, [(id.encode(), msgpack.encode(value)) for id, value in values.items()])

    async def get(self, id: str) -> Value | None:
        data = await self._call(self.read, id.encode())
        return None if data is None else msgpack.decode(data)

    async def scan(self, first: str, limit: int) -> list[Value]:
        return [msgpack.decode(data) for data in await self._call(self.read_range, first.encode(), limit)]

    async def increment(self, id: str) -> None:
        await self._call(self.modify, id.encode(), increment_encoded)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._call(self.close)
        self._threads.shutdown()

    def _call(self, function: Callable[..., Any], *arguments: object) -> asyncio.Future[Any]:
        return asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)
