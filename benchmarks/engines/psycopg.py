"""psycopg's async pool. Autocommit and a prepared statement make each upsert one round trip."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from msgspec import msgpack
from psycopg_pool import AsyncConnectionPool

from benchmarks.records import Value

CREATE = "CREATE TABLE records (id text PRIMARY KEY, value bytea NOT NULL)"
PUT = "INSERT INTO records VALUES (%s, %b) ON CONFLICT (id) DO UPDATE SET value = excluded.value"
GET = "SELECT value FROM records WHERE id = %s"


class PoolStore:
    def __init__(self, pool: AsyncConnectionPool, prepare: bool) -> None:
        self.pool = pool
        self.prepare = prepare

    async def put(self, id: str, value: Value) -> None:
        async with self.pool.connection() as connection:
            await connection.execute(PUT, (id, msgpack.encode(value)), prepare=self.prepare)

    async def get(self, id: str) -> Value | None:
        async with self.pool.connection() as connection:
            row = await (await connection.execute(GET, (id,), prepare=self.prepare)).fetchone()
        return row and msgpack.decode(row[0])


@asynccontextmanager
async def open_store(url: str, connections: int, is_pooled: bool) -> AsyncIterator[PoolStore]:
    async with AsyncConnectionPool(url, min_size=connections, kwargs={"autocommit": True}, open=False) as pool:
        await pool.wait()
        # PgBouncer before 1.21 cannot serve prepared statements in transaction mode.
        yield PoolStore(pool, prepare=not is_pooled)
