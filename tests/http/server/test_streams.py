"""The feed, content and monitoring routes, mounted in a host application."""

import json
import random
from contextlib import asynccontextmanager

import anyio
import httpx
import pytest
from fastapi import FastAPI

from feltdb_async import open_db
from feltdb_async.http import Keys, create_app
from feltdb_async.http.server.routes import events

pytestmark = pytest.mark.anyio


@pytest.fixture
async def db(anyio_backend):
    async with open_db("memory://") as db:
        yield db


@pytest.fixture
def host(db):
    host = FastAPI()
    host.mount("/db", create_app(db))
    return host


@pytest.fixture
async def http(host):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(host), base_url="http://host/db") as http:
        yield http


async def key(db, *scopes):
    return {"authorization": f"Bearer {await Keys(db).create('tester', scopes)}"}


@asynccontextmanager
async def follow_feed(host, headers, query=""):
    """Yield the stream's blocks as dicts. httpx's ASGI transport would wait for the stream to end."""
    sender, blocks = anyio.create_memory_object_stream(1000)
    gone = anyio.Event()

    async def receive():
        await gone.wait()
        return {"type": "http.disconnect"}

    async def send(message):
        for block in message.get("body", b"").decode().split("\n\n")[:-1]:
            sender.send_nowait(dict(line.split(": ", 1) for line in block.split("\n")))
        if message["type"] == "http.response.body" and not message.get("more_body"):
            sender.close()

    scope = {"type": "http", "method": "GET", "path": "/db/v1/feed", "query_string": query.encode()}
    scope["headers"] = [(name.encode(), value.encode()) for name, value in headers.items()]
    with sender, blocks, anyio.fail_after(30):
        async with anyio.create_task_group() as group:
            group.start_soon(host, scope, receive, send)
            await blocks.receive()
            yield blocks
            gone.set()


def ids(block):
    return [change["id"] for change in json.loads(block["data"])["changes"]]


async def test_a_stream_resumes_after_its_last_event_and_shows_only_the_keys_collections(db, host):
    reader = await key(db, "read:a")
    async with follow_feed(host, reader) as blocks:
        await db.collection("secret").put("hidden", {})
        await db.collection("a").put("one\n\ndata: x", {})
        first = await blocks.receive()
    assert ids(first) == ["one\n\ndata: x"]
    assert first["id"] == f"{db.deployment.store_id}:{await db.revision()}"
    await db.collection("a").put("two", {})
    async with follow_feed(host, reader | {"last-event-id": first["id"]}, "since=0") as blocks:
        assert ids(await blocks.receive()) == ["two"]


async def test_keep_alive_advances_the_position_past_hidden_commits(db, host, monkeypatch):
    monkeypatch.setattr(events, "KEEP_ALIVE_SECONDS", 0.01)
    async with follow_feed(host, await key(db, "read:a")) as blocks:
        await db.collection("secret").put("hidden", {})
        while not (block := await blocks.receive())["id"].endswith(f":{await db.revision()}"):
            pass
        assert block.keys() == {"", "id"}


async def test_revocation_ends_the_stream(db, host):
    async with follow_feed(host, await key(db, "read:a")) as blocks:
        await Keys(db).revoke((await Keys(db).list())[0].id)
        await db.collection("a").put("late", {})
        (last,) = [block async for block in blocks]
    assert (last["event"], json.loads(last["data"])["code"]) == ("error", "AUTHENTICATION_REQUIRED")


async def test_feed_that_cannot_start_returns_an_error_status(db, http):
    reader = await key(db, "read:a")
    for query, status in {
        "since=other:1": 410,
        "since=99": 410,
        "since=-1": 400,
        "collection=b": 403,
        "x=": 400,
    }.items():
        assert (await http.get(f"/v1/feed?{query}", headers=reader)).status_code == status, query


async def test_blob_downloads_whole_or_by_range_until_it_is_released(db, http):
    writer, reader = await key(db, "write-content"), await key(db, "read-content")
    data = random.Random(1).randbytes(2_500_000)
    assert (await http.post("/v1/content", content=data, headers=reader)).status_code == 403
    blob = (await http.post("/v1/content", content=data, headers=writer | {"content-type": "text/html"})).json()
    path = f"/v1/content/{blob['hash']}"
    whole = await http.get(path, headers=reader)
    assert whole.content == data
    assert whole.headers["content-type"] == "application/octet-stream"
    assert whole.headers["x-content-type-options"] == "nosniff"
    ranges = {"0-0": data[:1], "1048570-1048580": data[1048570:1048581], "-3": data[-3:], "2499998-": data[-2:]}
    for range_header, expected in ranges.items():
        part = await http.get(path, headers=reader | {"range": f"bytes={range_header}"})
        assert (part.status_code, part.content) == (206, expected)
    assert (await http.get(path, headers=reader | {"range": "bytes=2500000-"})).status_code == 416
    assert (await http.get(path, headers=await key(db, "write:*"))).status_code == 403
    assert (await http.post(f"{path}/release", headers=reader)).status_code == 403
    assert (await http.get(f"{path}/stat", headers=reader)).json() == blob | {"size": len(data), "references": 1}
    assert (await http.post(f"{path}/release", headers=writer)).json() == {"references": 0}
    assert (await http.get(path, headers=reader)).status_code == 404


async def test_health_needs_no_key_and_fails_with_the_store(db, http):
    assert (await http.get("/health")).json() == {"status": "ok"}
    await db.close()
    response = await http.get("/health")
    assert (response.status_code, response.json()) == (503, {"status": "unavailable"})


async def test_metrics_require_their_scope_and_use_route_templates_as_labels(db, http):
    assert (await http.get("/metrics", headers=await key(db, "write:*"))).status_code == 403
    for name in "private", "other":
        await http.get(f"/v1/content/{name}")
    text = (await http.get("/metrics", headers=await key(db, "metrics"))).text
    assert 'feltdb_request_seconds_count{method="GET",route="/v1/content/{hash}",status="401"} 2.0' in text
    assert "private" not in text


async def test_retried_release_with_an_idempotency_key_releases_one_reference(db, http):
    headers = {"Authorization": f"Bearer {await Keys(db).create('ada', ['write-content'])}"}
    for _ in range(2):
        hash = (await http.post("/v1/content", content=b"kept", headers=headers)).json()["hash"]
    for _ in range(2):
        released = await http.post(f"/v1/content/{hash}/release", headers={**headers, "Idempotency-Key": "once"})
        assert released.json() == {"references": 1}
    assert (await http.get(f"/v1/content/{hash}", headers=headers)).content == b"kept"
