"""Timeouts, shutdown, shared connections and proxies, over real sockets."""

import asyncio
import signal
from contextlib import closing, suppress

import anyio
import httpx
import pytest
from starlette.responses import HTMLResponse

from feltdb_async import CursorExpiredError, FeltDBError, ForbiddenError, InvalidRequestError, open_db
from feltdb_async.api.internal import get_store
from feltdb_async.core.query.watch import Watch
from feltdb_async.http import Keys
from feltdb_async.http.server import connections, request_context
from feltdb_async.testing.conformance.database.base import gather_outcomes
from feltdb_async.work import Content
from tests.support.server_process import serve_in_task
from tests.support.waiting import wait_until

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def db():
    async with open_db("memory://") as db:
        yield db


@pytest.fixture
async def server(db):
    async with serve_in_task(db) as server:
        yield server


def intercept_requests(server, middleware):
    """Route later connections through `middleware(app, scope, receive, send)`."""
    app = server.host.config.loaded_app
    server.host.config.loaded_app = lambda *arguments: middleware(app, *arguments)


async def read_until_closed(server, first_bytes, repeated_bytes=b""):
    """Send `first_bytes`, then `repeated_bytes` periodically, and return what the server sent before it closed."""
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    writer.write(first_bytes)
    received = b""
    with closing(writer), suppress(ConnectionError), anyio.fail_after(30):
        while not reader.at_eof():
            with anyio.move_on_after(0.05) as timeout:
                received += await reader.read(65536)
            if timeout.cancelled_caught:
                writer.write(repeated_bytes)
    return received


async def test_stalled_and_trickling_connections_are_closed(server, monkeypatch):
    monkeypatch.setattr(connections, "HEADER_TIMEOUT_SECONDS", 1.0)
    monkeypatch.setattr(request_context, "BODY_TIMEOUT_SECONDS", 0.3)
    head = b"POST /v1/content HTTP/1.1\r\nHost: test\r\nContent-Length: 100000\r\n"
    authorized_head = head + f"Authorization: Bearer {server.token}\r\n\r\n".encode()
    expected_statuses = {
        (b"", b""): b"",
        (head, b""): b"",
        (head, b"X-Header: 1\r\n"): b"",
        (head + b"\r\n", b"x"): b"401",
        (b"GET /health HTTP/1.1\r\nHost: test\r\n\r\n", b"\r\n"): b"200",
        (authorized_head, b""): b"408",
        (authorized_head, b"x"): b"408",
    }
    responses = await gather_outcomes(read_until_closed(server, *request) for request in expected_statuses)
    assert [response[9:12] for response in responses] == [*expected_statuses.values()]


async def test_oversized_request_head_is_rejected(server):
    response = await read_until_closed(server, b"GET /health HTTP/1.1\r\nX-Header: " + b"x" * 66_000)
    assert response.startswith(b"HTTP/1.1 400")
    assert b"65,536 bytes" in response


async def test_client_that_stops_reading_is_disconnected_but_an_idle_feed_is_not(db, server, monkeypatch):
    monkeypatch.setattr(connections, "WRITE_TIMEOUT_SECONDS", 0.1)
    blob = await Content(db).put(bytes(20_000_000))
    async with server.create_http_client() as http, http.stream("GET", "/v1/feed") as feed:
        async with http.stream("GET", f"/v1/content/{blob.hash}") as download:
            monkeypatch.setattr(connections, "HEADER_TIMEOUT_SECONDS", 0.1)
            await wait_until(lambda: len(server.host.server_state.connections) == 1)
            with pytest.raises(httpx.TransportError):
                await download.aread()
        await db.collection("orders").put("1", {})
        lines = feed.aiter_lines()
        while not (line := await anext(lines)).startswith("data:"):
            pass
        assert "orders" in line


async def test_head_of_the_feed_leaves_the_connection_usable(server):
    async with server.create_http_client() as http:
        assert (await http.head("/v1/feed")).headers["content-type"].startswith("text/event-stream")
        assert (await http.get("/health")).status_code == 200
        assert len(server.host.server_state.connections) == 1


async def test_mounted_app_ends_its_event_streams_when_uvicorn_stops(programs, tmp_path):
    async with open_db(tmp_path / "store") as db:
        token = await Keys(db).create("ada", ["admin"])
    process = programs.start("mounted_app", tmp_path / "store")
    url = f"http://127.0.0.1:{process.stdout.readline().strip()}/db/v1/feed"
    client = httpx.AsyncClient(headers={"authorization": f"Bearer {token}"}, trust_env=False, timeout=30)
    async with client, client.stream("GET", url) as response:
        process.send_signal(signal.SIGTERM)
        with anyio.fail_after(30):
            assert (await response.aread()).startswith(b"id:")
    assert process.communicate(timeout=30)[0] == "closed\n"


class TestBlockedScan:
    @pytest.fixture
    async def running_scans(self, db, monkeypatch):
        """Make queries of the collection `large` run until cancelled, and list those in progress."""
        find, running_scans = get_store(db).find, []

        async def find_or_block(query):
            if query.collection != "large":
                return await find(query)
            running_scans.append(query)
            try:
                return await anyio.sleep_forever()
            finally:
                running_scans.pop()

        monkeypatch.setattr(get_store(db), "find", find_or_block)
        await db.collection("small").put("1", {})
        return running_scans

    async def test_calls_batched_with_a_scan_do_not_wait_for_it(self, server, running_scans):
        async with server.connect() as remote, anyio.create_task_group() as scans:
            results = []

            async def query_small():
                results.append(len((await remote.collection("small").query()).records))

            for _ in range(3):
                scans.start_soon(query_small)
                scans.start_soon(remote.collection("large").query)
            await wait_until(lambda: results == [1, 1, 1] and len(running_scans) == 3)
            scans.cancel_scope.cancel()

    async def test_scan_ends_when_its_client_disconnects(self, server, running_scans):
        async with server.create_http_client() as http, anyio.create_task_group() as requests:
            requests.start_soon(http.get, "/v1/collections/large/records")
            await wait_until(lambda: running_scans)
            requests.cancel_scope.cancel()
        await wait_until(lambda: not running_scans)

    async def test_scan_ends_at_the_time_limit(self, server, running_scans, monkeypatch):
        monkeypatch.setattr(request_context, "READ_TIMEOUT_SECONDS", 0.05)
        async with server.connect() as remote:
            with pytest.raises(FeltDBError, match=r"limit of 0\.05 seconds") as raised:
                await remote.collection("large").query()
        assert (raised.value.code, running_scans) == ("SERVICE_UNAVAILABLE", [])


class TestSharedPoll:
    async def test_idle_feeds_share_one_request_and_each_gets_its_own_commits(self, db, server):
        received, open_feeds = {f"c{number}": [] for number in range(40)}, []

        async def follow(name):
            async with remote.watch("now", [name]) as feed:
                open_feeds.append(name)
                async for commit in feed:
                    received[name] += [(change.collection, change.id) for change in commit.changes]

        async with server.connect() as remote, anyio.create_task_group() as tasks:
            for name in received:
                tasks.start_soon(follow, name)
            await wait_until(lambda: len(open_feeds) == len(received) and len(server.host.server_state.tasks) == 1)
            async with db.transaction() as tx:
                for name in received:
                    tx.put(name, "first", {})
            for name in received:
                await db.collection(name).put("second", {})
            await wait_until(lambda: sum(map(len, received.values())) >= 2 * len(received))
            await wait_until(lambda: len(server.host.server_state.tasks) == 1)
            tasks.cancel_scope.cancel()
        assert received == {name: [(name, "first"), (name, "second")] for name in received}

    async def test_feeds_at_different_revisions_miss_and_repeat_nothing(self, db, server):
        start_revision = await db.revision()

        async def write():
            for number in range(60):
                await db.collection("ab"[number % 2]).put(f"{number:02}", {})
                await anyio.sleep(0.001)

        async def read_ids(names, pause_seconds, count):
            ids = []
            async with remote.watch(start_revision, names) as feed:
                while len(ids) < count:
                    ids += [int(change.id) for change in (await anext(feed)).changes]
                    await anyio.sleep(pause_seconds)
            return ids

        async with server.connect() as remote:
            readers = [(["a"], 0, 30), (["b"], 0.005, 30), (["a", "b"], 0.002, 60), (None, 0, 60), (None, 0.003, 60)]
            with anyio.fail_after(30):
                _, *results = await gather_outcomes([write(), *(read_ids(*reader) for reader in readers)])
        assert results == [[*range(0, 60, 2)], [*range(1, 60, 2)], *[[*range(60)]] * 3]

    async def test_error_of_one_feed_does_not_end_another(self, db, server):
        token = await Keys(db).create("ada", ["read:a"])
        async with server.connect(token) as remote:
            revision = await db.revision()

            def wait_for_changes(since, name):
                return get_store(remote).wait_for_changes(Watch(since, frozenset([name])))

            async def fail_and_then_write():
                errors = await gather_outcomes(
                    [wait_for_changes(revision, "secret"), remote.watch(revision + 9, ["a"])]
                )
                await db.collection("a").put("1", {})
                return [*map(type, errors)]

            with anyio.fail_after(30):
                page, error_types = await gather_outcomes([wait_for_changes(revision, "a"), fail_and_then_write()])
        assert (len(page.commits), error_types) == (1, [ForbiddenError, CursorExpiredError])


async def test_write_over_a_proxys_size_limit_fails_alone_and_is_not_retried(db, server):
    rejected_sizes = []

    async def limit_body_size(app, scope, receive, send):
        if (size := int(dict(scope["headers"])[b"content-length"])) > 10_000:
            rejected_sizes.append(size)
            app = HTMLResponse("<h1>413 Request Entity Too Large</h1>", 413)
        await app(scope, receive, send)

    intercept_requests(server, limit_body_size)
    async with server.connect() as remote:
        orders = remote.collection("orders")
        with pytest.raises(InvalidRequestError, match="client_max_body_size") as raised:
            await orders.put("large", {"text": "x" * 20_000})
        assert (raised.value.committed, len(rejected_sizes)) == (False, 1)
        sizes = [4000, 4000, 4000, 20_000, 4000]
        results = await gather_outcomes(
            orders.put(str(index), {"text": "x" * size}) for index, size in enumerate(sizes)
        )
    assert [isinstance(result, InvalidRequestError) for result in results] == [size > 10_000 for size in sizes]
    assert await db.collection("orders").count() == 4
