"""The example service, under uvicorn with four workers on one store."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

import httpx
import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs process groups and inherited sockets")

EXAMPLES = Path(__file__).parents[2] / "examples"


@contextmanager
def run_service(directory, workers):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "uvicorn", "order_service:app", "--app-dir", EXAMPLES, "--no-access-log"]
        command += ["--workers", str(workers), "--fd", str(listener.fileno()), "--timeout-worker-healthcheck", "60"]
        environment = os.environ | {"ORDERS_DB": f"sqlite:///{directory / 'orders.db'}"}
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        # A new connection for each request, so that they spread over the workers.
        limits = httpx.Limits(max_keepalive_connections=0)
        with (
            subprocess.Popen(
                command, env=environment, pass_fds=[listener.fileno()], stderr=subprocess.PIPE, start_new_session=True
            ) as server,
            httpx.Client(base_url=url, timeout=60, limits=limits, trust_env=False) as client,
        ):
            try:
                for _ in range(workers):
                    while b"startup complete" not in (line := server.stderr.readline()):
                        assert line and b"Traceback" not in line, line + server.stderr.read1()
                yield server, client
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(server.pid, signal.SIGKILL)


def post_order(client, user, key, item, quantity=1):
    headers = {"X-User": user, "Idempotency-Key": key}
    return client.post("/orders", headers=headers, json={"item": item, "quantity": quantity})


def call_concurrently(call, count):
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(call, range(count)))


def parse_events(lines):
    for line in lines:
        if line.startswith("id: "):
            id = line.removeprefix("id: ")
        elif line.startswith("data: "):
            yield id, json.loads(line.removeprefix("data: "))


# One test, since four workers take seconds to start.
def test_four_workers_serve_one_shop_and_stop_while_a_stream_is_open(tmp_path):
    with run_service(tmp_path, workers=4) as (server, client):
        check_stock_limit_and_pagination(client)
        check_idempotency_key_per_user(client)
        check_conditional_update(client)
        check_error_statuses(client)

        with client.stream("GET", "/events", headers={"X-User": "eve"}) as stream:
            post_order(client, "other", "1", "pen")
            created = [post_order(client, "eve", str(n), "pen").json() for n in range(3)]
            lines = stream.iter_lines()
            received = list(islice(parse_events(lines), 3))
            assert [data for _, data in received] == created
            server.terminate()
            server.wait(timeout=20)
            assert list(parse_events(lines)) == []
        assert b"Traceback" not in server.stderr.read()

    with (
        run_service(tmp_path, workers=1) as (_, client),
        client.stream("GET", "/events", headers={"X-User": "eve", "Last-Event-ID": received[0][0]}) as stream,
    ):
        assert list(islice(parse_events(stream.iter_lines()), 2)) == received[1:]
        assert post_order(client, "eve", "0", "pen").json() == created[0]


def check_stock_limit_and_pagination(client):
    client.put("/stock/lamp", json={"left": 45})
    responses = call_concurrently(lambda n: post_order(client, "ada", str(n), "lamp"), 64)
    assert sorted(response.status_code for response in responses) == [201] * 45 + [409] * 19
    assert client.get("/stock/lamp").json() == {"left": 0}

    pages = [client.get("/orders", headers={"X-User": "ada"}).json()]
    while cursor := pages[-1]["next_cursor"]:
        pages.append(client.get("/orders", headers={"X-User": "ada"}, params={"cursor": cursor}).json())
    assert [len(page["orders"]) for page in pages] == [20, 20, 5]
    listed = {order["id"]: order for page in pages for order in page["orders"]}
    assert listed == {response.json()["id"]: response.json() for response in responses if response.is_success}


def check_idempotency_key_per_user(client):
    client.put("/stock/pen", json={"left": 100})
    responses = call_concurrently(lambda n: post_order(client, f"user-{n % 2}", "key", "pen"), 16)
    assert {response.status_code for response in responses} == {201}
    assert len({response.text for response in responses}) == 2
    assert client.get("/stock/pen").json() == {"left": 98}
    reused = post_order(client, "user-0", "key", "pen", quantity=2)
    assert (reused.status_code, reused.json()["code"]) == (409, "IDEMPOTENCY_CONFLICT")


def check_conditional_update(client):
    path, user = f"/orders/{post_order(client, 'bob', 'key', 'pen').json()['id']}", {"X-User": "bob"}
    headers = user | {"If-Match": client.get(path, headers=user).headers["ETag"]}
    responses = call_concurrently(lambda n: client.patch(path, headers=headers, json={"note": str(n)}), 8)
    assert sorted(response.status_code for response in responses) == [200] + [412] * 7
    winner, current = next(response for response in responses if response.is_success), client.get(path, headers=user)
    assert (current.json(), current.headers["ETag"]) == (winner.json(), winner.headers["ETag"])
    assert client.patch(path, headers=user, json={"note": ""}).status_code == 428
    assert client.get(path, headers={"X-User": "ada"}).status_code == 404


def check_error_statuses(client):
    bad_cursor = client.get("/orders", headers={"X-User": "ada"}, params={"cursor": "nonsense"})
    assert (bad_cursor.status_code, bad_cursor.json()["code"]) == (400, "INVALID_REQUEST")
    unknown_event = client.get("/events", headers={"X-User": "ada", "Last-Event-ID": "1000000"})
    assert (unknown_event.status_code, unknown_event.json()["code"]) == (410, "CURSOR_EXPIRED")
