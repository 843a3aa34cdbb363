"""Our backends, through the public API with default settings."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from benchmarks.records import Value
from feltdb_async import Database, File, Increment, SQLiteWAL, open_db

BACKENDS = {"File": File, "SQLiteWAL": SQLiteWAL}


class FeltStore:
    def __init__(self, db: Database) -> None:
        self.db = db
        self.records = db.collection("records")

    async def put(self, id: str, value: Value) -> None:
        await self.records.put(id, value)

    async def load(self, values: dict[str, Value]) -> None:
        async with self.db.transaction() as tx:
            for id, value in values.items():
                tx.put(self.records, id, value)

    async def get(self, id: str) -> Value | None:
        found = await self.records.get(id)
        return None if found is None else found.value

    async def scan(self, first: str, limit: int) -> list[Value]:
        page = await self.records.query([("$id", ">=", first)], limit=limit)
        return [found.value for found in page.records]

    async def increment(self, id: str) -> None:
        await self.records.update(id, {"quantity": Increment(1)})


@asynccontextmanager
async def open_store(backend: str, directory: Path, shared: bool = False) -> AsyncIterator[FeltStore]:
    options = {"access": "shared"} if shared else {}
    async with open_db(BACKENDS[backend](directory / "store"), **options) as db:
        yield FeltStore(db)
