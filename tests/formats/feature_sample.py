"""Sample stores that hold one of everything that can be stored.

Every duration is a century, so the checks hold at any date. This module must also run under each released build, to
write that build's fixtures.
"""

from contextlib import asynccontextmanager, suppress
from datetime import timedelta

from feltdb_async import ArrayUnion, Increment, open_db
from feltdb_async.http import Keys
from feltdb_async.sync import OwnerPolicy, RemoteError, SyncClient, SyncServer, Table
from feltdb_async.work import AgentState, Content, Leases, Pin, Queue
from tests.formats import sample

CENTURY = timedelta(days=36_500)
LARGE_BLOB = bytes(range(256)) * 9000
LARGE_PAYLOAD = {"text": "x" * 100_000}
ORDERS = {
    "1": {"address": {"city": "Bern"}, "lines": [{"sku": "kettle"}, {"sku": "lamp"}], "tags": ["new"], "total": 30},
    "2": {"address": {"city": "Bern"}, "lines": [{"sku": "lamp"}], "tags": ["new", "gift"], "total": 10},
    "3": {"address": {"city": "Graz"}, "lines": {"sku": "kettle"}, "tags": [], "total": 20},
    "4": {"address.city": "literal key", "lines": [], "total": 5},
}
TABLES = [
    Table("todos", bucket="owner", attachments=("photo",), journal=True),
    Table("notes", conflict="hlc", soft_delete="deleted_at"),
]


def open_sync_server(db):
    return SyncServer.open(db, tables=TABLES, policy=OwnerPolicy("owner"), verdict_ttl=CENTURY, tombstone_ttl=CENTURY)


@asynccontextmanager
async def open_sync_client(db, remote, **options):
    async with await SyncClient.open(db, remote, tables=TABLES, buckets={"owner": "ada"}, **options) as client:
        yield client


def open_queue(db):
    return Queue(db, "emails", keep_finished=CENTURY, backoff=CENTURY, max_backoff=CENTURY)


async def count_view(db):
    """Increment a record whose merged value is too large for a compact idempotency record."""
    return await db.collection("pages").update("home", {"views": Increment(1)}, transaction_id="view")


async def write_stores(server_db, client_db):
    """Fill both stores, and return the generated values that the checks need."""
    await sample.write_records(server_db, CENTURY)
    await _write_indexes(server_db)
    await server_db.collection("pages").put("home", {"views": 0, "text": "x" * 3000})
    await count_view(server_db)
    await _write_agent_tasks(server_db)
    await _write_sync_state(server_db, client_db)
    keys, leases, content = Keys(server_db), Leases(server_db), Content(server_db)
    revoked_token = await keys.create("eve", ["admin"])
    await keys.revoke(revoked_token.split("_")[1])
    released_lease = await leases.acquire("released", ttl=CENTURY)
    await released_lease.release()
    await leases.acquire("held", ttl=CENTURY)
    await content.put(LARGE_BLOB)
    return {
        "job_ids": await _write_jobs(open_queue(server_db)),
        "large_job_id": await Queue(server_db, "reports").enqueue(LARGE_PAYLOAD),
        "token": await keys.create("shop", ["write:orders"]),
        "revoked_token": revoked_token,
        "lease_token": released_lease.token,
        "large_blob": (await content.put(LARGE_BLOB)).hash,
        "temporary_blob": (await content.put(b"temporary", keep=CENTURY)).hash,
    }


async def _write_indexes(db):
    orders = db.collection("orders")
    await orders.create_index("address.city", "-total")
    await orders.create_index("lines.sku")
    await orders.create_index("tags")
    await orders.create_index(("address.city",))
    for id, order in ORDERS.items():
        await orders.put(id, order)
    await db.collection("accounts").create_index("login.email", unique=True)
    await db.collection("accounts").put("b", {"login": {"email": "b@example.com"}})


async def _write_jobs(queue):
    job_ids = {}

    async def claim_new_job(name, lease=CENTURY, **options):
        job_ids[name] = await queue.enqueue({"name": name}, **options)
        return await queue.claim(lease=lease)

    await (await claim_new_job("done")).complete("sent")
    await (await claim_new_job("dead", max_attempts=1)).fail("The mailbox is full.")
    await (await claim_new_job("retrying")).fail("Try later.")
    await (await claim_new_job("running")).checkpoint({"sent": 3})
    await claim_new_job("abandoned", lease=0.001, priority=9)
    job_ids["ready"] = await queue.enqueue({"name": "ready"}, key="welcome")
    job_ids["urgent"] = await queue.enqueue({"name": "urgent"}, priority=5)
    job_ids["delayed"] = await queue.enqueue({"name": "delayed"}, delay=CENTURY)
    job_ids["cancelled"] = await queue.enqueue({"name": "cancelled"})
    await queue.cancel(job_ids["cancelled"])
    return job_ids


async def _write_agent_tasks(db):
    agents = AgentState(db)

    async def acquire_new_task(id):
        return await agents.acquire(await agents.create(f"The {id} task", id=id), owner="planner", ttl=CENTURY)

    running = await acquire_new_task("running")
    await running.checkpoint(1, "Approved", {"cents": 500}, evidence=[Pin("orders", "1", 1), "invoice.pdf"])
    await running.intend("notify")
    await running.settle("notify", {"sent": True})
    await running.intend("pay", {"cents": 500})
    await running.offer(to="auditor", note="Check the total")
    await (await acquire_new_task("blocked")).block("No invoice")
    await (await acquire_new_task("completed")).complete({"paid": True})
    await agents.cancel(await agents.create("The cancelled task", id="cancelled"))
    await agents.create("The ready task", id="ready")


async def _write_sync_state(server_db, client_db):
    server = await open_sync_server(server_db)
    connection = server.connect("ada")
    async with open_sync_client(client_db, connection) as client:
        todos, notes = client.collection("todos"), client.collection("notes")
        for id in ("milk", "bread", "deleted on the server", "deleted offline"):
            await todos.insert(id, {"owner": "ada", "title": id, "votes": 0})
        await notes.insert("n", {"owner": "ada", "text": "first"})
        await client.attachments.attach("todos", "bread", "photo", b"a loaf")
        await client.sync()

        async with open_db("memory://") as other_db, open_sync_client(other_db, server.connect("ada")) as other:
            await other.sync()
            await other.collection("todos").update("milk", {"title": "oat milk"})
            await other.sync()
        await server_db.collection("todos").delete("deleted on the server")
        await todos.update("bread", {"owner": "bob"})
        await client.sync()

        await _push_without_response(client, connection, todos)
        await todos.update("milk", {"tags": ArrayUnion("dairy"), "shop": "corner"})
        await todos.delete("deleted offline")
        await client.attachments.attach("todos", "milk", "photo", b"a carton")
        async with client.transaction() as tx:
            tx.insert("todos", "tea", {"owner": "ada", "title": "tea"})
            tx.update("notes", "n", {"text": "second"})
        await server_db.collection("todos").insert("jam", {"owner": "ada", "title": "jam"})


async def _push_without_response(client, connection, todos):
    """Leave an increment in the outbox that the server has already applied."""
    push = connection.push

    async def push_and_disconnect(request):
        await push(request)
        raise ConnectionError

    connection.push = push_and_disconnect
    await todos.update("milk", {"votes": Increment(1)})
    with suppress(ConnectionError, RemoteError):
        await client.push_once()
