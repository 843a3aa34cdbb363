"""Sync through a real server on the loopback. The server has a thread of its own, so clients run on both loops."""

import socket
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from pathlib import Path

import anyio
import httpx
import pytest
import uvicorn
from anyio.from_thread import start_blocking_portal
from click.testing import CliRunner
from jsonschema import Draft202012Validator
from starlette.responses import Response

from feltdb_async import FeltDBError, Increment, InvalidRequestError, NotFoundError, open_db
from feltdb_async.cli.serve import serve
from feltdb_async.http import Keys, create_app
from feltdb_async.sync import IdentityChangedError, OwnerPolicy, SyncClient, SyncServer, Table, UnservedTableError
from tests.support.waiting import wait_until

pytestmark = pytest.mark.anyio

TABLES = [Table("todos", bucket="owner", attachments=("photo",))]
ADA = "ada é/%41"
PULL = {"buckets": [{"table": "todos", "params": {"owner": ADA}}], "cursor": "0", "schema_version": 1}


class ProxiedServer:
    """A server behind a proxy that logs each path, and can replace the app or only its response."""

    def __init__(self, portal):
        self._portal, self.paths, self.replacement_apps, self.replacement_responses, self.max_body_bytes = (
            portal,
            [],
            [],
            [],
            None,
        )
        self.active_request_count = 0

    @asynccontextmanager
    async def serve(self):
        async with open_db("memory://") as self.db:
            self.sync = await SyncServer.open(self.db, tables=TABLES, policy=OwnerPolicy("owner"))
            self.app = create_app(self.db, sync=self.sync)
            with socket.create_server(("127.0.0.1", 0)) as listener:
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
                server = uvicorn.Server(
                    uvicorn.Config(self.handle_request, interface="asgi3", log_config=None, lifespan="off")
                )
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(server.serve, [listener])
                    try:
                        yield self
                    finally:
                        server.should_exit = True

    async def handle_request(self, scope, receive, send):
        self.paths.append(scope["path"])
        app = self.replacement_apps.pop(0) if self.replacement_apps else self.app
        if self.max_body_bytes and int(dict(scope["headers"])[b"content-length"]) > self.max_body_bytes:
            app = Response("Too large", 413)
        if self.replacement_responses:
            await app(scope, receive, lambda _: anyio.lowlevel.checkpoint())
            app = self.replacement_responses.pop()
        self.active_request_count += 1
        try:
            await app(scope, receive, send)
        finally:
            self.active_request_count -= 1

    def call(self, function, *arguments):
        return self._portal.call(function, *arguments)

    def create_key(self, user=ADA, scope="sync"):
        return self.call(Keys(self.db).create, user, [scope])

    def get_todo(self, id):
        record = self.call(self.db.collection("todos").get, id)
        return record and record.value


@pytest.fixture
def proxy():
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(ProxiedServer(portal).serve()) as proxy:
        yield proxy


@pytest.fixture
async def connect(proxy):
    async with AsyncExitStack() as stack:

        async def connect(db=None, token=None, url=None, tables=TABLES):
            db = db or await stack.enter_async_context(open_db("memory://"))
            options = {"token": token or proxy.create_key(), "tables": tables, "buckets": {"owner": ADA}}
            return await stack.enter_async_context(await SyncClient.open(db, url or proxy.url, **options))

        yield connect


async def insert_todo(client, id="1", **columns):
    await client.collection("todos").insert(id, {"owner": ADA, **columns})


async def test_open_sends_nothing_and_one_push_transfers_every_value_type(proxy, connect):
    first, second = await connect(), await connect()
    columns = {"bytes": b"\0", "at": datetime(2020, 1, 1, tzinfo=UTC), "sum": Decimal("1.10"), "big": 2**70}
    await insert_todo(first, **columns)
    assert proxy.paths == []
    await first.push_once()
    assert proxy.paths == ["/v1/sync/push-extended"]
    await second.sync()
    assert (await second.collection("todos").get("1")).value == {"owner": ADA, **columns}


@pytest.mark.parametrize(
    "mutation",
    [
        {"conditions": [{}], "columns": {"n": 1}},
        {"defaults": {"n": 1}},
        {"transforms": {"stats": {"op": "patch", "changes": [{"path": ["n"], "op": "set", "value": 1}]}}},
    ],
    ids=["conditions", "defaults", "patch"],
)
async def test_extended_write_stays_queued_until_the_server_can_apply_it(proxy, connect, mutation):
    client, routes = await connect(), proxy.app.router.routes
    proxy.app.router.routes = [route for route in routes if route.path != "/v1/sync/push-extended"]
    await client.collection("todos").put("1", {"owner": ADA})
    await client.mutate({"table": "todos", "pk": "1", "op": "update", **mutation})
    for _ in range(6):
        with pytest.raises(UnservedTableError, match="Upgrade it"):
            await client.sync()
    assert (proxy.get_todo("1"), await client.outbox_depth()) == ({"owner": ADA}, 1)
    proxy.app.router.routes = routes
    await client.sync()
    assert (len(proxy.get_todo("1")), await client.rejections()) == (2, [])


@pytest.mark.parametrize("first_call", ["push_once", "pull_once"])
@pytest.mark.parametrize("next_call", ["push_once", "pull_once"])
async def test_another_users_token_blocks_before_anything_is_applied_or_shown(proxy, connect, first_call, next_call):
    ada_client = await connect()
    await insert_todo(ada_client)
    await getattr(ada_client, first_call)()
    bob_client = await connect(ada_client.db, proxy.create_key("bob"))
    await insert_todo(bob_client, "2")
    depth, revision = await bob_client.outbox_depth(), proxy.call(proxy.db.revision)
    await getattr(bob_client, next_call)()
    assert (await bob_client.health()).soft_block_reason == "identity_changed"
    await bob_client.sync()
    assert (len(proxy.paths), await bob_client.outbox_depth(), proxy.call(proxy.db.revision)) == (2, depth, revision)
    assert await bob_client.collection("todos").count() == 2


async def test_reset_allows_sync_as_different_user(proxy, connect):
    ada_client = await connect()
    await ada_client.sync()
    bob_client = await connect(ada_client.db, proxy.create_key("bob"))
    await bob_client.sync()
    await bob_client.reset()
    await bob_client.set_bucket(owner="bob")
    await insert_todo(bob_client, owner="bob")
    await bob_client.sync()
    assert proxy.get_todo("1") == {"owner": "bob"}


async def test_http_failure_is_not_retried_and_preserves_outbox(proxy, connect):
    valid_client = await connect()
    await insert_todo(valid_client)
    pages = [Response("<h1>No</h1>", status, media_type="text/html") for status in (200, 302, 400, 401, 429, 502)]
    pages += [Response(body, 500, media_type="application/cbor") for body in (b"\xff", b"\x01", b"\xa0")]
    failing = [(valid_client, page, "REMOTE") for page in pages]
    failing += [(await connect(valid_client.db, "felt_wrong"), None, "AUTHENTICATION_REQUIRED")]
    failing += [(await connect(valid_client.db, proxy.create_key(scope="write:*")), None, "FORBIDDEN")]
    for client, page, code in failing:
        for _ in range(6):
            proxy.paths, proxy.replacement_apps = [], [page] if page else []
            with pytest.raises(FeltDBError) as raised:
                await client.sync()
            assert (raised.value.code, len(proxy.paths), await client.outbox_depth()) == (code, 1, 1)
    await valid_client.sync()
    assert proxy.get_todo("1") == {"owner": ADA}


async def test_write_with_lost_reply_applies_once(proxy, connect):
    client = await connect()
    await insert_todo(client, n=0)
    await client.sync()
    await client.collection("todos").update("1", {"n": Increment(1)})
    proxy.replacement_responses = [Response("Timed out", 504)]
    with pytest.raises(FeltDBError):
        await client.push_once()
    assert (proxy.get_todo("1")["n"], await client.outbox_depth()) == (1, 1)
    await client.push_once()
    assert (proxy.get_todo("1")["n"], await client.outbox_depth()) == (1, 0)


@pytest.mark.parametrize("rejected_by", ["proxy", "server"])
async def test_oversized_write_is_journaled_without_blocking_others(proxy, connect, rejected_by, monkeypatch):
    if rejected_by == "proxy":
        proxy.max_body_bytes = 10_000
    else:
        monkeypatch.setattr("feltdb_async.http.server.request_context.RequestContext.read_body.__defaults__", (10_000,))
    client = await connect()
    for id, size in ("1", 6000), ("2", 20_000), ("3", 6000):
        await insert_todo(client, id, text="x" * size)
    await client.sync()
    assert [bool(proxy.get_todo(id)) for id in "123"] == [True, False, True]
    assert (await client.outbox_depth(), len(await client.rejections())) == (0, 1)


async def test_attachment_transfer_requires_stored_user(proxy, connect):
    first, second, third = await connect(), await connect(), await connect()
    id, photo = "a/b &+é%", bytes(range(256)) * 10_000
    await insert_todo(first, id)
    await first.attachments.attach("todos", id, "photo", photo)
    await first.push_once()
    await second.sync()
    with pytest.raises(NotFoundError):
        await second.attachments.read("todos", id, "photo")
    proxy.replacement_apps = [proxy.app, Response("No", 502)]
    await first.sync()
    assert len(await first.attachments.pending()) == 1
    await first.sync()
    assert await first.attachments.pending() == []
    assert await second.attachments.read("todos", id, "photo") == photo
    await third.sync()
    bob_client = await connect(third.db, proxy.create_key("bob"))
    with pytest.raises(IdentityChangedError):
        await bob_client.attachments.read("todos", id, "photo")
    assert (await bob_client.health()).soft_block_reason == "identity_changed"


async def test_rejected_request_preserves_error_code(connect):
    client = await connect(tables=[*TABLES, Table("other")])
    await client.collection("other").insert("1", {})
    with pytest.raises(UnservedTableError):
        await client.push_once()


async def test_run_wakes_on_server_change_and_cancellation_ends_long_poll(proxy, connect):
    client = await connect()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(partial(client.run, poll=None))
        await wait_until(lambda: "/v1/sync/wait" in proxy.paths)
        proxy.call(proxy.db.collection("todos").put, "1", {"owner": ADA})
        await wait_until(lambda: proxy.paths.count("/v1/sync/wait") == 2)
        assert await client.collection("todos").get("1")
        tasks.cancel_scope.cancel()
    await wait_until(lambda: not proxy.active_request_count)


async def test_closed_client_sends_nothing_and_preserves_outbox(proxy, connect):
    client = await connect()
    await insert_todo(client)
    await client.close()
    with pytest.raises(FeltDBError):
        await client.sync()
    assert (proxy.paths, await client.outbox_depth()) == ([], 1)


@pytest.mark.parametrize("url", ["./directory", "memory://", "http://", "nothing://x"])
async def test_open_rejects_invalid_remote_url(connect, url):
    with pytest.raises(InvalidRequestError):
        await connect(url=url)


def test_json_routes_match_openapi_schemas(proxy):
    with httpx.Client(
        base_url=proxy.url, headers={"authorization": f"Bearer {proxy.create_key()}"}, trust_env=False
    ) as http:
        paths = http.get("/v1/openapi.json").json()["paths"]

        def post_and_validate(route, body):
            response, operation = http.post(f"/v1/sync/{route}", json=body).json(), paths[f"/v1/sync/{route}"]["post"]
            for part, content in (operation["requestBody"], body), (operation["responses"]["200"], response):
                Draft202012Validator(part["content"]["application/json"]["schema"]).validate(content)
            return response

        id = "00000000-0000-4000-8000-000000000001"
        mutation = {"mutation_id": id, "table": "todos", "pk": "1", "op": "insert", "columns": {"owner": ADA}}
        assert post_and_validate("push", {"batch": {"atomic": False, "mutations": [mutation]}, "schema_version": 1})[
            "verdicts"
        ]
        assert post_and_validate("wait", PULL) == {"news": True}
        page = post_and_validate("pull", PULL)
        assert [row["pk"] for row in page["rows"]] == ["1"]
        proxy.call(proxy.app.state.service.end_waits)
        assert post_and_validate("wait", PULL | {"cursor": page["cursor"]}) == {"news": False}
        for route in ("push", "pull", "wait"):
            for body in ({}, [], None, {"batch": 1, "buckets": 1}):
                assert http.post(f"/v1/sync/{route}", json=body).status_code == 400


@pytest.mark.parametrize("factory", ["no_such_module:x", "os:sep", "builtins:str", "a b"])
def test_serve_rejects_invalid_sync_factory(factory, monkeypatch, tmp_path):
    async def create():
        async with open_db(tmp_path / "store"):
            pass

    anyio.run(create)
    monkeypatch.setattr(sys, "path", [*sys.path])
    result = CliRunner().invoke(serve, [str(tmp_path / "store"), "--port", "0", "--sync", factory])
    assert result.exit_code
    assert "--sync" in result.output + str(result.exception)


def test_shared_list_example_diverges_offline_and_converges():
    example = Path(__file__).parents[2] / "examples" / "shared_list.py"
    output = subprocess.run([sys.executable, example], capture_output=True, text=True, timeout=60, check=True).stdout
    lists = [line[19:] for line in output.splitlines()]
    assert lists[4] == "2 queued: 1 bread, 2 milk"
    assert lists[-2:] == ["0 queued: 1 bread, 1 eggs, 3 milk (bought)"] * 2


async def test_write_through_record_routes_grants_no_tombstone(proxy):
    async with open_db(proxy.url, token=proxy.create_key(scope="write:todos")) as db:
        await db.collection("todos").put("1", {"owner": ADA})
        await db.collection("todos").delete("1")
    assert proxy.call(proxy.sync.pull, ADA, PULL)["tombstones"] == []
