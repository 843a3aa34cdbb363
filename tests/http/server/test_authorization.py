import re

import anyio
import cbor2
import httpx
import pytest

from feltdb_async import CollectionContract, Contract, ForbiddenError
from feltdb_async.http.server import calls, commit_batches
from feltdb_async.http.server.app import ROUTES
from feltdb_async.work.leases import Leases
from feltdb_async.work.queue import Queue
from tests.support.in_process import (
    ADMIN_CALLS,
    CALLS_FOR_ANY_KEY,
    get_error_code,
    list_collection_calls,
    make_put,
    serve_in_process,
)

pytestmark = pytest.mark.anyio

CALLS = list_collection_calls("secret") | ADMIN_CALLS | CALLS_FOR_ANY_KEY
HIDDEN = "hidden-words"
# These routes accept a key of any scope, or authorize the content of their body, which other tests here cover.
FOR_ANY_KEY = re.compile("batch|calls|transactions|capabilities|openapi|snapshots|fences|contract|feed|collections$")


@pytest.fixture
async def served():
    async with serve_in_process("memory://") as served:
        await served.db.apply_contract(Contract(1, {"secret": CollectionContract(history=True)}))
        await served.db.collection("secret").put("1", {"n": 1, "text": HIDDEN})
        yield served


@pytest.mark.parametrize(
    "route", [it for it in ROUTES if it.path != "/health"], ids=lambda route: f"{route.method} {route.path}"
)
async def test_every_route_requires_an_active_key_with_the_right_scope(served, route):
    path = re.sub(r"\{id[^}]*\}", "1", route.path)
    path = re.sub(r"\{[^}]*(digest|hash|address)[^}]*\}", "0" * 64, path)
    path = re.sub(r"\{[^}]*\}", "secret", path)
    revoked, unrelated_token = await served.create_key("admin"), await served.create_key("write:other")
    await served.revoke(revoked)
    revision = await served.db.revision()
    for token in (None, revoked, unrelated_token[:-1] + "x"):
        response = await served.send(token, path, b"{}", "application/json", route.method)
        assert (response.status_code, response.json()["code"]) == (401, "AUTHENTICATION_REQUIRED")
    if "feed" in path:
        path += "?collection=secret"
    body = b'{"fields": ["n"]}' if "indexes" in path else b"{}"
    with anyio.fail_after(30):
        response = await served.send(unrelated_token, path, body, "application/json", route.method)
    assert response.status_code == 403 or (FOR_ANY_KEY.search(route.path) and response.status_code < 500), response.text
    assert HIDDEN not in response.text
    assert await served.db.revision() == revision


async def test_every_call_requires_an_active_key_with_the_right_scope(served):
    assert set(CALLS) == set(calls.CALLS)
    admin, revoked, unrelated_token = (
        await served.create_key("admin"),
        await served.create_key("admin"),
        await served.create_key("write:other"),
    )
    await served.revoke(revoked)
    for name, arguments in CALLS.items():
        for token in (None, revoked):
            assert (await served.send(token, "/v1/calls", cbor2.dumps([[None, name, *arguments]]))).status_code == 401
        for token in (unrelated_token, admin):
            ((snapshot_id, _, _),) = await served.call(token, "snapshot", 10**7)
            for snapshot in [snapshot_id] if name == "entries" else [None, snapshot_id]:
                result = await served.call(token, name, *arguments, snapshot=snapshot)
                assert get_error_code(result) == (
                    None if token is admin or name in CALLS_FOR_ANY_KEY else "FORBIDDEN"
                ), name
                assert token is admin or get_error_code(result) or "secret" not in repr(result)


async def test_client_of_older_engine_format_cannot_copy_entries(served):
    admin = await served.create_key("admin")
    ((snapshot, _, _),) = await served.call(admin, "snapshot", 10**7)
    result = await served.call(admin, "entries", *CALLS["entries"][:-1], snapshot=snapshot)
    assert get_error_code(result) == "INVALID_REQUEST"
    assert "this client reads up to 2" in repr(result)


def build_transactions(served, collection, id="1"):
    fence = {"store_id": served.db.deployment.store_id, "revision": 0}
    return [
        {"operations": [make_put(collection, id)]},
        {
            "operations": [make_put("other")],
            "conditions": [{"collection": collection, "id": id, "fields": {"text": ""}}],
        },
        {"conditions": [{"collection": collection, "id": id, "absent": True}]},
        {"fences": [fence | {"records": [[collection, id]]}]},
        {"fences": [fence | {"queries": [[collection, [["n", "==", 1]], []]]}]},
    ]


async def test_conditions_and_fences_reveal_nothing_outside_the_scopes(served):
    token = await served.create_key("write:other", "write-lease:mine", "write-queue:mine")
    for collection in ("secret", "_felt.leases", "_felt.queue.theirs", "_felt.content.chunks", "_felt.agent.tasks"):
        existing, missing = [
            await served.request(token, "/v1/batch", build_transactions(served, collection, id)) for id in "12"
        ]
        assert {get_error_code(result) for result in existing} == {"FORBIDDEN"}
        assert [it["message"] for it in existing] == [it["message"] for it in missing]
    assert await served.db.collection("other").get("1") is None


@pytest.mark.parametrize("collection", ["_felt.keys", "_felt.receipts", "_felt.sync", "_felt."])
async def test_admin_cannot_access_keys_or_idempotency_records_as_records(served, collection):
    admin = await served.create_key("admin")
    assert {
        get_error_code(it) for it in await served.request(admin, "/v1/batch", build_transactions(served, collection))
    } == {"FORBIDDEN"}
    for name, arguments in list_collection_calls(collection).items():
        assert get_error_code(await served.call(admin, name, *arguments)) == "FORBIDDEN", name
    assert await served.call(admin, "collections") == [["secret"]]
    assert "_felt" not in repr(await served.call(admin, "changes", 0, None, 0.0))


async def test_feed_hides_other_collections_and_other_principals_transaction_ids(served):
    writer, reader = await served.create_key("write:*", principal="bob"), await served.create_key("read:other")
    await served.commit(writer, transaction_id="bobs-id", operations=[make_put("other"), make_put("secret")])
    feed = repr(await served.call(reader, "changes", 0, None, 0.0))
    assert "other" in feed
    assert not re.search(f"secret|bobs-id|{HIDDEN}", feed)


async def test_transaction_id_does_not_expose_the_result_of_another_principal_or_a_wider_key(served):
    repeatable = {"transaction_id": "t", "digest": b"d", "result": HIDDEN}
    await served.commit(await served.create_key("admin"), operations=[make_put("secret")], **repeatable)
    assert await served.call(await served.create_key("admin", principal="bob"), "repeat", "t", b"d") == [None]
    narrow = await served.create_key("write:other")
    for result in (await served.call(narrow, "repeat", "t", b"d"), await served.commit(narrow, **repeatable)):
        assert get_error_code(result) == "FORBIDDEN"
        assert "secret" not in repr(result)


async def test_read_only_key_stores_no_idempotency_record(served):
    reader = await served.create_key("read:*")
    assert get_error_code(await served.commit(reader, transaction_id="t", digest=b"d", result="x")) is None
    assert await served.call(reader, "repeat", "t", b"d") == [None]


async def test_snapshot_is_usable_only_by_the_key_that_opened_it(served):
    ((snapshot_id, _, _),) = await served.call(await served.create_key("admin"), "snapshot", 10**7)
    result = await served.call(await served.create_key("write:other"), "get", *CALLS["get"], snapshot=snapshot_id)
    assert get_error_code(result) == "SNAPSHOT_EXPIRED"


async def test_reservations_cover_only_writable_records_and_are_limited_per_key(served):
    reader, writer = await served.create_key("read:secret"), await served.create_key("write:secret")
    claim = [[["secret", ""]], 60_000_000]
    await served.call(reader, "claim", "t", *claim)
    turns = await served.request(writer, "/v1/calls", [[None, "claim", f"t{n}", *claim] for n in range(300)])
    assert turns == [[True]] + [[False]] * 255 + [[True]] * 44
    await served.call(reader, "withdraw", "t0")
    assert await served.call(writer, "claim", "t1", *claim) == [False]


async def test_revocation_stops_a_waiting_batch(served):
    token = await served.create_key("read:secret")

    async def revoke_soon():
        await anyio.sleep(0.1)
        await served.revoke(token)

    wait = [None, "changes", await served.db.revision(), None, 10.0]
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(revoke_soon)
        response = await served.send(token, "/v1/calls", cbor2.dumps([wait, [None, "get", *CALLS["get"]]]))
    assert response.content.count(b"AUTHENTICATION_REQUIRED") >= 1
    assert HIDDEN.encode() not in response.content


async def test_revocation_stops_a_request_that_is_being_parsed_on_a_thread(served, monkeypatch):
    token, read_batch = await served.create_key("write:other"), commit_batches.read_batch

    def read_slowly(*arguments):
        anyio.from_thread.run(served.revoke, token)
        anyio.from_thread.run(anyio.sleep, 0.1)
        return read_batch(*arguments)

    monkeypatch.setattr(commit_batches, "read_batch", read_slowly)
    body = cbor2.dumps([{"operations": [make_put("other", "long", {"text": "x" * 200_000})]}])
    assert (await served.send(token, "/v1/batch", body)).status_code == 401
    assert await served.db.collection("other").get("long") is None


async def test_revocation_stops_a_request_with_a_delayed_body(served):
    token = await served.create_key("write:other")

    # httpx wraps `content=` in an async generator, and does not close it if the response comes before the body ends.
    class DelayedBody(httpx.AsyncByteStream):
        is_sent = False

        def __aiter__(self):
            return self

        async def __anext__(self):
            if self.is_sent:
                raise StopAsyncIteration
            await served.revoke(token)
            await anyio.sleep(0.1)
            self.is_sent = True
            return cbor2.dumps([{"operations": [make_put("other")]}])

    headers, body = {"authorization": f"Bearer {token}", "content-type": "application/cbor"}, DelayedBody()
    response = await served.http.send(httpx.Request("POST", "http://in-process/v1/batch", headers=headers, stream=body))
    assert (response.status_code, body.is_sent) == (401, True)


async def test_queue_scope_grants_only_that_queue(served):
    reader, db = await served.open_database("read-queue:mine"), await served.open_database("write-queue:mine")
    assert await Queue(reader, "mine").list("ready") == []
    await Queue(db, "mine").enqueue("work", key="k", delay=0.05)
    job = await Queue(db, "mine").claim(wait=10)
    await job.complete()
    assert (await Queue(reader, "mine").counts())["done"] == 1
    for forbidden_queue in (Queue(db, "mine2"), Queue(reader, "mine")):
        with pytest.raises(ForbiddenError):
            await forbidden_queue.enqueue("work")


async def test_lease_scope_grants_only_that_lease(served):
    token, leases = await served.create_key("write-lease:mine"), Leases(await served.open_database("write-lease:mine"))
    await Leases(served.db).acquire("theirs", ttl=60)
    await Leases(served.db).acquire("mine", ttl=0.1)
    async with leases.hold("mine", ttl=60) as lease:
        await lease.renew()
    with pytest.raises(ForbiddenError):
        await leases.owner("theirs")
    feed = repr(await served.call(token, "changes", 0, ["_felt.leases"], 0.0))
    assert "mine" in feed
    assert "theirs" not in feed
