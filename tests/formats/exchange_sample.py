"""The calls whose HTTP exchanges are recorded. They run one at a time, so their order is the same in a replay."""

import httpx
import pytest

from feltdb_async import ArrayRemove, ArrayUnion, CommitTime, Increment, errors, open_db
from feltdb_async.http import Keys
from feltdb_async.work import Content, Leases
from tests.formats import sample
from tests.formats.feature_sample import ORDERS, open_sync_client


async def run_clients(url, token):
    async with open_db(url, token=token) as db:
        await _write_records(db)
        await _read_records(db)
        await _run_transactions(db)
        await _use_reserved_collections(db)
    async with httpx.AsyncClient(base_url=f"{url}/v1", headers={"authorization": f"Bearer {token}"}) as client:
        await _use_plain_routes(client)
    await _sync_two_devices(url, token)


async def _write_records(db):
    await db.apply_contract(sample.CONTRACT)
    await db.collection("values").put("all", sample.VALUES | {"long text": ""}, ttl=3600)
    orders = db.collection("orders")
    await orders.create_index("address.city", "-total")
    for id, order in ORDERS.items():
        await orders.insert(id, order)
    changes = {"total": Increment(1), "tags": ArrayUnion("paid"), "paid_at": CommitTime(), "a.b": 1}
    await orders.update("1", changes)
    await orders.upsert("2", {"tags": ArrayRemove("new")}, transaction_id="untag")
    await orders.upsert("2", {"tags": ArrayRemove("new")}, transaction_id="untag")
    await orders.put_if_absent("1", {})
    await orders.update_if_version("1", 1, {"total": 0})
    await orders.delete("4")
    await db.collection("people").put("a", {"email": "a@example.com"})
    with pytest.raises(errors.ContractViolationError):
        await db.collection("people").put("b", {"email": 1})
    with pytest.raises(errors.NotFoundError):
        await orders.update("missing", {"total": 1})


async def _read_records(db):
    orders = db.collection("orders")
    await db.collection("values").get("all")
    await orders.get_many(["1", "missing"])
    page = await orders.query({"address.city": "Bern"}, order_by="-total", limit=1)
    await orders.query({"address.city": "Bern"}, order_by="-total", limit=1, cursor=page.next_cursor)
    await orders.count([("total", ">", 10)])
    await orders.indexes()
    await db.collection("people").history("a")
    await db.collections()
    await db.contract()
    async with db.snapshot() as snapshot:
        await snapshot.collection("orders").get("1")
        await db.revision()
    async with db.watch(since=0, collections=["orders", "people"]) as feed:
        await anext(feed)


async def _run_transactions(db):
    await sample.pay(db)
    with pytest.raises(errors.IdempotencyConflictError):
        await sample.pay(db, 6)
    await sample.issue_ticket(db, "first")
    await sample.issue_ticket(db, "second")
    basis = await db.read_basis(records=[("orders", "1")], queries=[("orders", {"total": 20})])
    async with db.transaction() as tx:
        tx.fence(basis)
        tx.require("orders", "3", fields={"total": 20})
        tx.update("orders", "3", {"total": 21}, expected_version=1)
    with pytest.raises(errors.ConditionalConflictError):
        async with db.transaction() as tx:
            tx.fence(basis)
            tx.delete("orders", "3")
    await db.collection("people").purge("a")
    await db.collection("orders").drop_index("address.city", "-total")


async def _use_reserved_collections(db):
    lease = await Leases(db).acquire("report", ttl=30)
    await lease.release()
    content = Content(db)
    await content.read((await content.put(b"a blob")).hash)
    await Keys(db).list()


async def _use_plain_routes(client):
    record_path = "/collections/users/records/ada"
    await client.put(
        record_path, json={"age": 36, "born": {"$felt.date": "1815-12-10"}}, headers={"if-none-match": "*"}
    )
    etag = (await client.get(record_path)).headers["etag"]
    await client.get(record_path, headers={"if-none-match": etag})
    for _ in range(2):
        await client.patch(record_path, json={"a.b": 1}, headers={"if-match": etag})
    await client.post("/collections/users/records", json={"age": 17}, headers={"idempotency-key": "add"})
    cursor = (await client.get("/collections/users/records?limit=1")).json()["next_cursor"]
    await client.get(f"/collections/users/records?limit=1&cursor={cursor}")
    await client.post("/collections/users/indexes", json={"fields": ["-age"]})
    await client.post("/collections/users/query", json={"where": [["age", ">=", 18]], "order_by": ["-age"]})
    await client.post("/collections/users/count", json={"where": [["age", "<", 18]]})
    fence = (await client.post("/fences", json={"records": [["users", "ada"]]})).json()
    update = {"op": "update", "collection": "users", "id": "ada", "changes": {"age": 1}}
    body = {"operations": [update | {"transforms": {"age": "increment"}}], "fences": [fence]}
    for _ in range(2):
        await client.post("/transactions", json=body, headers={"idempotency-key": "birthday"})
    blob_hash = (await client.post("/content", content=b"hello, world")).json()["hash"]
    await client.get(f"/content/{blob_hash}", headers={"range": "bytes=7-11"})
    await client.post(f"/content/{blob_hash}/release")
    await client.delete(record_path)
    await client.get(record_path)


async def _sync_two_devices(url, token):
    async with (
        open_db("memory://", clock=sample.WRITTEN_AT.timestamp) as phone_db,
        open_db("memory://", clock=sample.WRITTEN_AT.timestamp) as laptop_db,
        open_sync_client(phone_db, url, token=token) as phone,
        open_sync_client(laptop_db, url, token=token) as laptop,
    ):
        todos = phone.collection("todos")
        for id in ("milk", "bread", "tea"):
            await todos.insert(id, {"owner": "ada", "title": id})
        await phone.collection("notes").insert("n", {"owner": "ada", "text": "first"})
        await phone.attachments.attach("todos", "milk", "photo", b"a carton")
        await phone.sync()
        await laptop.sync()
        await laptop.attachments.read("todos", "milk", "photo")

        await todos.update("milk", {"title": "oat milk", "votes": Increment(1), "tags": ArrayUnion("dairy")})
        await todos.update("bread", {"owner": "bob"})
        await todos.delete("tea")
        await phone.sync()
        async with laptop.transaction() as tx:
            tx.update("todos", "bread", {"title": "rye"})
            tx.update("todos", "tea", {"title": "green tea"})
        await laptop.sync()
