"""apsw's async API. With `async_run`, a query and its fetch are one trip to the connection's thread."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import Any

import apsw
import apsw.aio
from msgspec import msgpack

from benchmarks.engines.sql import GET, INCREMENT, PUT, SCAN, SETUP, SHARED_SETUP
from benchmarks.records import Value, increment_encoded


class ApswStore:
    def __init__(self, db: apsw.Connection) -> None:
        self.db = db

    async def put(self, id: str, value: Value) -> None:
        await self.db.execute(PUT, (id, msgpack.encode(value)))

    async def load(self, values: dict[str, Value]) -> None:
        await self.run_many(PUT, [(id, msgpack.encode(value)) for id, value in values.items()])

    async def run_many(self, sql: str, rows: list[tuple[Any, ...]]) -> None:
        async with self.db:
            await self.db.executemany(sql, rows)

    async def fetch(self, sql: str, parameters: tuple[Any, ...]) -> Any:
        return await self.db.async_run(lambda: self.db.execute(sql, parameters).fetchall())

    async def get(self, id: str) -> Value | None:
        data = await self.db.async_run(lambda: self.db.execute(GET, (id,)).get)
        return None if data is None else msgpack.decode(data)

    async def scan(self, first: str, limit: int) -> list[Value]:
        return [msgpack.decode(data) for (data,) in await self.fetch(SCAN, (first, limit))]

    async def increment(self, id: str) -> None:
        await self.db.execute(INCREMENT, (id,))


@asynccontextmanager
async def open_store(directory: Path, shared: bool = False) -> AsyncIterator[ApswStore]:
    # Under anyio.run, apsw would pick its AnyIO controller, which reads several times slower.
    apsw.async_controller.set(apsw.aio.AsyncIO)
    async with aclosing(await apsw.Connection.as_async(str(directory / "store.db"))) as db:
        # apsw pauses a script at each statement that returns a row, so read them all.
        await (await db.execute(SHARED_SETUP if shared else SETUP)).fetchall()
        await db.create_scalar_function("incremented", increment_encoded, 1)
        yield ApswStore(db)
