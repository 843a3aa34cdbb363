"""Sample records, indexes, contracts, history and idempotency records, for tests of formats, dumps and backups."""

from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from uuid import UUID

from feltdb_async import CollectionContract, Contract, FieldContract, File, Increment, SQLiteWAL, open_db

DIRECTORY = Path(__file__).parent
WRITTEN_AT = datetime(2026, 1, 1, tzinfo=UTC)
TTL = timedelta(hours=1)
CONTRACT = Contract(
    1,
    {
        "people": CollectionContract({"email": FieldContract(str, unique=True)}, history=True),
        "audit": CollectionContract(append_only=True),
    },
)
VALUES = {
    "none": None,
    "bool": True,
    "int": -7,
    "huge int": 2**100,
    "float": 1.5,
    "negative zero": -0.0,
    "infinity": float("inf"),
    "nan": float("nan"),
    "text": "Zürich \x00 🙂",
    "long text": "long " * 1000,
    "bytes": b"\x00\xff",
    "list": [1, [2.0, "three"]],
    "dict": {"z": 1, "a": {"b": None}},
    "datetime": datetime(2001, 2, 3, 4, 5, 6, 7, timezone(timedelta(hours=5, minutes=30))),
    "date": date(1999, 12, 31),
    "decimal": Decimal("12.50"),
    "uuid": UUID(int=42),
}


def create_backend(directory, kind):
    return File(directory / "store") if kind == "file" else SQLiteWAL(directory / "store.db")


async def pay(db, amount=5):
    tx = db.transaction(transaction_id="pay")
    tx.upsert("accounts", "a", {"balance": Increment(amount)})
    tx.insert("audit", "1", {"amount": amount})
    return await tx.commit()


async def issue_ticket(db, ticket):
    async def issue(tx):
        tx.put("tickets", "1", {"code": ticket})
        return ticket

    return await db.transact(issue, transaction_id="ticket", payload={"seat": 1})


async def write_sample(backend):
    async with open_db(backend, clock=WRITTEN_AT.timestamp) as db:
        await write_records(db, TTL)


async def write_records(db, session_ttl):
    await db.apply_contract(CONTRACT)
    await db.collection("values").create_index("v")
    await db.collection("tickets").create_index("code", unique=True)
    async with db.transaction() as tx:
        for id, value in VALUES.items():
            tx.put("values", id, {"v": value})
    await pay(db)
    await issue_ticket(db, "first")
    # So that the File store has both a compacted part and commits after it.
    await db.compact()
    for n in range(3):
        await db.collection("emptied").put("gone", {"n": n})
    await db.collection("emptied").delete("gone")
    await db.collection("sessions").put("s", {"user": "a"}, ttl=session_ttl)
    people = db.collection("people")
    await people.put("a", {"email": "a@example.com"})
    await people.update("a", {"age": 36})
    await people.put("b", {"email": "b@example.com"})
    await people.delete("b")
