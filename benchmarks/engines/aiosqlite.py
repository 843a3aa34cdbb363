"""aiosqlite. Autocommit and `execute_fetchall` make each call one trip to its thread, not two or three."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiosqlite
from msgspec import msgpack

from benchmarks.engines.sql import GET, INCREMENT, PUT, SCAN, SETUP, SHARED_SETUP
from benchmarks.records import Value, increment_encoded


class AiosqliteStore:
    def __init__(self, db: aiosqlite.Connection) -> None:
        self.db = db

    async def put(self, id: str, value: Value) -> None:
        await self.db.execute_fetchall(PUT, (id, msgpack.encode(value)))

    async def load(self, values: dict[str, Value]) -> None:
        await self.run_many(PUT, [(id, msgpack.encode(value)) for id, value in values.items()])

    async def run_many(self, sql: str, rows: list[tuple[Any, ...]]) -> None:
        await self.db.execute("BEGIN")
        await self.db.executemany(sql, rows)
        await self.db.commit()

    async def fetch(self, sql: str, parameters: tuple[Any, ...]) -> Any:
        return await self.db.execute_fetchall(sql, parameters)

    async def get(self, id: str) -> Value | None:
        rows = await self.db.execute_fetchall(GET, (id,))
        return msgpack.decode(rows[0][0]) if rows else None

    async def scan(self, first: str, limit: int) -> list[Value]:
        return [msgpack.decode(data) for (data,) in await self.fetch(SCAN, (first, limit))]

    async def increment(self, id: str) -> None:
        await self.db.execute_fetchall(INCREMENT, (id,))


@asynccontextmanager
async def open_store(directory: Path, shared: bool = False) -> AsyncIterator[AiosqliteStore]:
    async with aiosqlite.connect(directory / "store.db", isolation_level=None) as db:
        await db.executescript(SHARED_SETUP if shared else SETUP)
        await db.create_function("incremented", 1, increment_encoded)
        yield AiosqliteStore(db)
