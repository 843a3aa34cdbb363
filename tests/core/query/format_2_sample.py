"""Writes `format_2/`: a File store and its dump, from the time when a path did not enter a list.

Run it with a build of engine format 2. The stored records violate their constraints only through lists.
"""

import json
from datetime import date
from pathlib import Path

import anyio

from feltdb_async import CollectionContract, Contract, FieldContract, Increment, dump, open_db

DIRECTORY = Path(__file__).parent / "format_2"
DAY = date(2026, 5, 1)
ORDERS = {
    **{f"{n:02}": {"lines": [{"sku": "lamp", "qty": 1}, {"sku": f"part {n}", "qty": n}]} for n in range(20)},
    "dict": {"lines": {"sku": "lamp", "qty": 1}},
    "invalid": {"lines": [{"sku": "kettle", "qty": "two"}]},
}
ACCOUNTS = {
    **{f"{n:02}": {"logins": [{"email": f"{n}@example.com"}]} for n in range(20)},
    "dict": {"logins": {"email": "shared@example.com"}},
    "list": {"logins": [{"email": "shared@example.com"}, {"email": "own@example.com"}]},
    "other list": {"logins": [{"email": "shared@example.com"}]},
}
CONTRACT = Contract(
    1,
    {
        "orders": CollectionContract({"lines.qty": int}),
        "devices": CollectionContract({"ports.address": FieldContract(str, unique=True)}),
    },
)
EVENTS = {str(n): {"day": DAY, "place": {"city": "Bern"}, "name": f"name {n // 2}", "n": n / 10} for n in range(6)}
EVENT_QUERIES = [
    ([("day", "==", DAY)], ["name", "day", "-n"]),
    ([("place.city", "==", "Bern")], ["-place.city", "n"]),
    ([("day", ">=", DAY), ("n", "<", 1)], "-n"),
]


async def write_sample():
    async with open_db(DIRECTORY / "store") as db:
        await db.apply_contract(CONTRACT)
        await db.collection("orders").create_index("lines.sku")
        await db.collection("accounts").create_index("logins.email", unique=True)
        async with db.transaction() as tx:
            for name, records in [("orders", ORDERS), ("accounts", ACCOUNTS), ("events", EVENTS)]:
                for id, value in records.items():
                    tx.put(name, id, value)
            tx.put("devices", "a", {"ports": [{"address": "1"}, {"address": "2"}]})
        await db.collection("counters").upsert("a", {"stats.views": Increment(1)}, transaction_id="view")
        pages = [await db.collection("events").query(where, order_by=order, limit=3) for where, order in EVENT_QUERIES]
        (DIRECTORY / "cursors.json").write_text(json.dumps([page.next_cursor for page in pages], indent=2) + "\n")
        (DIRECTORY / "dump.jsonl").write_text("".join([chunk async for chunk in dump(db)]))


if __name__ == "__main__":
    anyio.run(write_sample)
