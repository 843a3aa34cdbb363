"""An endless or oversized argument is rejected quickly, with an error that names the limit."""

import itertools
import tracemalloc

import pytest
from pydantic import BaseModel

from feltdb_async import CollectionContract, InvalidRequestError, make_id, open_db
from feltdb_async.http import Keys
from feltdb_async.sync import OwnerPolicy, SyncServer, Table
from feltdb_async.work import AgentState

pytestmark = pytest.mark.anyio

MIB = 1024 * 1024


class Note(BaseModel):
    text: str = ""
    parts: dict[str, str] = {}


@pytest.fixture
async def db():
    async with open_db("memory://") as db:
        yield db


async def write_checkpoint(db, evidence):
    agents = AgentState(db)
    await agents.create("objective", id="task")
    await (await agents.acquire("task", owner="owner")).checkpoint(1, "summary", evidence=evidence)


ITERABLE_ARGUMENTS = {
    "ids": ("1", 10_000, lambda db, items: db.collection("notes").get_many(items)),
    "records": (("notes", "1"), 100_000, lambda db, items: db.read_basis(records=items)),
    "queries": (("notes", None), 100_000, lambda db, items: db.read_basis(queries=items)),
    "collections": ("notes", 100_000, lambda db, items: db.watch("now", items)),
    "unique": ("text", 100_000, lambda db, items: CollectionContract.from_model(Note, unique=items)),
    "scopes": ("admin", 1000, lambda db, items: Keys(db).create("ada", items)),
    "tables": (Table("t"), 100_000, lambda db, items: SyncServer.open(db, tables=items, policy=OwnerPolicy("owner"))),
    "evidence": ("text", 100_000, write_checkpoint),
}


@pytest.mark.parametrize("name", ITERABLE_ARGUMENTS)
async def test_iterable_is_not_consumed_past_its_limit(db, name):
    item, limit, call = ITERABLE_ARGUMENTS[name]
    items = itertools.repeat(item, limit + 10)
    with pytest.raises(InvalidRequestError, match=f"{name}.* {limit:,} "):
        await call(db, items)
    assert len(list(items)) == 9


OVERSIZED_CALLS = {
    "where list": lambda db, text: db.collection("notes").query([("text", "==", text)] * 100),
    "where dict": lambda db, text: db.collection("notes").count({f"field{index}": text for index in range(100)}),
    "where fields": lambda db, text: db.collection("notes").query([(f"a.{text}", "==", 1)] * 100),
    "read_basis": lambda db, text: db.read_basis(queries=[("notes", {"text": text})] * 100),
    "in": lambda db, text: db.collection("notes").query([("text", "in", [text] * 100)]),
    "typed in": lambda db, text: db.collection("notes", model=Note).query([("text", "in", [text] * 100)]),
    "changes": lambda db, text: db.collection("notes").upsert("1", {f"parts.p{index}": text for index in range(100)}),
    "typed changes": lambda db, text: db.collection("notes", model=Note).upsert(
        "1", {f"parts.p{index}": text for index in range(100)}
    ),
    "make_id": lambda db, text: make_id(*[text] * 100),
}


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("name", OVERSIZED_CALLS)
async def test_repeated_large_operand_is_rejected_before_it_is_copied_each_time(db, name):
    text = "x" * (4 * MIB)
    tracemalloc.start()
    try:
        with pytest.raises(InvalidRequestError, match=r"(33,554,432|16,777,216|1,024) bytes"):
            await OVERSIZED_CALLS[name](db, text)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 150 * MIB
