"""The server's memory does not grow with the size of a response."""

import json
import tracemalloc
from unittest.mock import AsyncMock

import anyio
import cbor2
import pytest

from feltdb_async import CollectionContract, Contract, Increment, open_db
from feltdb_async.api.internal import get_store
from feltdb_async.http import Keys, create_app
from feltdb_async.http.server import authorization, calls, commit_batches, large_reads, request_context
from feltdb_async.testing.conformance.database.base import gather_outcomes
from tests.support.in_process import get_error_code, make_put, make_record_key, serve_in_process
from tests.support.server_process import serve_in_task

pytestmark = pytest.mark.anyio

TEXT = "x" * 20_000
RECORD_COUNT = 500


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def small_buffer(monkeypatch):
    """Scale the limits down, so that 10 MB is a large response."""
    for module in (calls, commit_batches, request_context, large_reads):
        monkeypatch.setattr(module, "BUFFER_BYTES", 100_000)
    monkeypatch.setattr(request_context, "TARGET_READ_BYTES", 10_000)
    monkeypatch.setattr(large_reads, "_MAX_PASS_BYTES", 1_000_000)


@pytest.fixture
async def db():
    async with open_db("memory://") as db:
        async with db.transaction() as tx:
            for number in range(RECORD_COUNT):
                tx.put("docs", f"{number:03}", {"n": number, "text": f"{number % 7}{TEXT}"})
        yield db


async def measure_request(db, method, target, body):
    """Return the response's size and the peak of allocated memory. The response is discarded as it is sent."""
    app, token = create_app(db), await Keys(db).create("ada", ["write:*"])
    path, _, query = target.partition("?")
    headers = {"authorization": f"Bearer {token}", "content-type": "application/cbor", "accept": "application/cbor"}
    scope = {"type": "http", "method": method, "path": path, "query_string": query.encode()}
    scope["headers"] = [(name.encode(), value.encode()) for name, value in headers.items()]
    messages, response_bytes = [{"type": "http.request", "body": cbor2.dumps(body)}], 0

    async def receive():
        return messages.pop() if messages else await anyio.sleep_forever()

    async def send(message):
        nonlocal response_bytes
        assert message.get("status", 200) == 200
        response_bytes += len(message.get("body", b""))

    tracemalloc.start()
    try:
        await app(scope, receive, send)
        return response_bytes, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def build_find_call(order):
    return [[None, "find", "docs", [], order, False, 1000, None, False, []]]


FIRST_RECORD = {"collection": "docs", "id": "000"}
INCREMENT = {"op": "update", **FIRST_RECORD, "changes": {"n": 1}, "transforms": {"n": "increment"}}
LARGE_REQUESTS = {
    "get_many": ("POST", "/v1/calls", [[None, "get_many", [make_record_key("docs", "000")] * RECORD_COUNT]]),
    "find": ("POST", "/v1/calls", build_find_call([])),
    "page": ("GET", "/v1/collections/docs/records?limit=1000", None),
    "merges": ("POST", "/v1/batch", [{"operations": [INCREMENT]}] * RECORD_COUNT),
    "conflicts": ("POST", "/v1/batch", [{"conditions": [FIRST_RECORD | {"absent": True}]}] * RECORD_COUNT),
}


@pytest.mark.parametrize("name", LARGE_REQUESTS)
async def test_peak_memory_is_a_fraction_of_the_response(db, name):
    response_bytes, peak_bytes = await measure_request(db, *LARGE_REQUESTS[name])
    assert response_bytes > RECORD_COUNT * len(TEXT)
    assert peak_bytes < response_bytes / 3


async def test_peak_memory_of_a_history_is_a_fraction_of_the_response(db):
    await db.apply_contract(Contract(1, {"log": CollectionContract(history=True)}))
    await gather_outcomes(db.collection("log").put("a", {"text": TEXT}) for _ in range(RECORD_COUNT))
    response_bytes, peak_bytes = await measure_request(db, "GET", "/v1/collections/log/records/a/history", None)
    assert response_bytes > RECORD_COUNT * len(TEXT)
    assert peak_bytes < response_bytes / 3


async def test_batch_of_calls_stops_at_its_byte_budget(db, monkeypatch):
    monkeypatch.setattr(calls, "BATCH_SECONDS", 60)
    response_bytes, _ = await measure_request(
        db, "POST", "/v1/calls", [[None, "get", make_record_key("docs", "000")]] * 500
    )
    assert 100_000 < response_bytes < 150_000


async def test_small_feed_pages_share_one_response(monkeypatch):
    monkeypatch.setattr(calls, "BATCH_SECONDS", 60)
    async with serve_in_process("memory://") as served:
        results = await served.request(
            await served.create_key("read:*"), "/v1/calls", [[None, "changes", 0, None, 0.0]] * 20
        )
    assert results == [[[[], 1]]] * 20


async def test_streamed_results_equal_those_of_the_local_store(db):
    await db.apply_contract(Contract(1, {"log": CollectionContract(history=True)}))
    for number in range(30):
        await db.collection("log").put("a", {"n": number, "text": TEXT})

    def start_reads(db):
        docs = db.collection("docs")
        return [
            docs.get_many(["001", "missing", *(f"{number:03}" for number in range(0, RECORD_COUNT, 9)), "001"]),
            docs.query([("n", "<", 40)], limit=20),
            docs.query([("n", "<", 120)], order_by="-text", limit=110),
            db.collection("log").history("a"),
            docs.get("002"),
        ]

    async def query_own_writes(tx):
        tx.put("docs", "001", {"n": -1})
        tx.delete("docs", "002")
        raise LookupError([(it.id, it.value) for it in (await tx.query("docs", order_by="n", limit=20)).records])

    def get_content(result):
        return (result.records, result.next_cursor) if hasattr(result, "next_cursor") else result

    async with serve_in_task(db) as server, server.connect() as remote:
        expected, actual = await gather_outcomes(start_reads(db)), await gather_outcomes(start_reads(remote))
        assert [*map(get_content, actual)] == [*map(get_content, expected)]
        staged_results = []
        for handle in db, remote:
            with pytest.raises(LookupError) as raised:
                await handle.transact(query_own_writes)
            staged_results.append(raised.value.args)
        assert staged_results[0] == staged_results[1]
        increments = await gather_outcomes(
            remote.collection("docs").update("000", {"n": Increment(1)}) for _ in range(30)
        )
        assert [record.value["n"] for record in increments] == [*range(1, 31)]


async def test_streamed_page_has_its_cursor_and_comes_from_one_snapshot(db):
    async with serve_in_task(db) as server, server.create_http_client() as http:
        async with http.stream("GET", "/v1/collections/docs/records?limit=499") as response:
            await db.collection("docs").delete("498")
            page = json.loads(await response.aread())
        last_page = (await http.get("/v1/collections/docs/records", params={"cursor": page["next_cursor"]})).json()
    assert "content-length" not in response.headers
    assert [record["value"]["n"] for record in page["records"] + last_page["records"]] == [*range(RECORD_COUNT)]


async def test_old_fences_cannot_hold_the_write_lock_for_a_whole_batch(monkeypatch):
    monkeypatch.setattr(authorization, "RECENT_COMMITS", 2)
    monkeypatch.setattr(authorization, "_MAX_FENCED_COMMITS", 50)
    monkeypatch.setattr(commit_batches, "_MAX_PART_COMMITS", 15)
    async with serve_in_process("memory://") as served:
        token, engine = await served.create_key("read:*", "write:other"), get_store(served.db)
        for _ in range(9):
            await served.commit(token, operations=[make_put("other")])
        fence = {"store_id": served.db.deployment.store_id, "revision": 0, "records": [["docs", "1"]]}
        results = [await served.commit(token, fences=[fence] * count) for count in (5, 6)]
        assert [*map(get_error_code, results)] == [None, "INVALID_REQUEST"]
        monkeypatch.setattr(engine, "commit_all", AsyncMock(wraps=engine.commit_all))
        assert {*map(get_error_code, await served.request(token, "/v1/batch", [{"fences": [fence]}] * 6))} == {None}
        assert [len(call.args[0]) for call in engine.commit_all.call_args_list] == [2, 2, 2]
